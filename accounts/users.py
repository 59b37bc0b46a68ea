"""Creating, finding and changing users."""

from collections.abc import Iterable

from django.contrib.auth.models import Group
from django.contrib.auth.password_validation import validate_password
from django.core.exceptions import ValidationError
from django.db import transaction

from accounts.documents import NewUser, UserChanges
from accounts.models import User
from muster.specs import replies
from muster.specs.errors import Conflict, Forbidden, Malformed, NotFound, quoted


def require_admin(actor: User, to: str) -> None:
    if not actor.is_superuser:
        raise Forbidden.at("", f"Only a site admin may {to}.")


def user_managed_by(actor: User, username: str) -> User:
    if username != actor.username:
        require_admin(actor, "manage another user")
    if user := User.objects.filter(username=username).first():
        return user
    raise NotFound.at("", f"There is no user {quoted(username)}.")


def create_user(new: NewUser, *, actor: User) -> User:
    require_admin(actor, "create users")
    user = User(username=new.username, is_superuser=new.is_admin)
    # Hashing is slow, so it is done before the transaction takes the write lock.
    _set_password(user, new.password)
    with transaction.atomic():
        if taken := User.objects.filter(username__iexact=new.username).first():
            raise Conflict.at("username", f"There is already a user {taken.username}.")
        user.save()
        _set_groups(user, new.groups)
    return user


def change_user(user: User, changes: UserChanges, *, actor: User) -> User:
    if changes.model_fields_set - {"password"}:
        require_admin(actor, "change a user's groups or standing")
    changed: dict[str, object] = {"is_superuser": changes.is_admin, "is_active": changes.is_active}
    if changes.password is not None:
        _set_password(user, changes.password)
        changed["password"] = user.password
    with transaction.atomic():
        User.objects.filter(pk=user.pk).update(**{k: v for k, v in changed.items() if v is not None})
        if not User.objects.filter(is_superuser=True, is_active=True).exists():
            raise Conflict.at("", f"{user.username} is the last site admin. Make another one first.")
        if changes.groups is not None:
            _set_groups(user, changes.groups)
    return User.objects.get(pk=user.pk)


def describe_user(user: User) -> replies.User:
    return replies.User(
        username=user.username,
        groups=sorted(group.name for group in user.groups.all()),
        is_admin=user.is_superuser,
        is_active=user.is_active,
    )


def _set_password(user: User, password: str | None) -> None:
    if password is not None:
        try:
            validate_password(password, user)
        except ValidationError as error:
            raise Malformed.at("password", " ".join(error.messages)) from None
    user.set_password(password)


def _set_groups(user: User, names: Iterable[str]) -> None:
    user.groups.set([Group.objects.get_or_create(name=name)[0] for name in names])
