"""API tokens. Only a hash is stored, so a token is shown once."""

from knox.auth import TokenAuthentication
from knox.models import AuthToken
from rest_framework.exceptions import AuthenticationFailed

from accounts.models import User
from muster.specs import replies
from muster.specs.errors import NotFound, quoted


class BearerAuthentication(TokenAuthentication):  # type: ignore[misc]
    def authenticate_credentials(self, token: bytes) -> tuple[User, AuthToken]:
        # knox would crash on bytes that are not text.
        if not token.isalnum():
            raise AuthenticationFailed("Invalid token.")
        user, found = super().authenticate_credentials(token)
        return user, found


def owner_of(token: bytes) -> User | None:
    try:
        return BearerAuthentication().authenticate_credentials(token)[0]
    except AuthenticationFailed:
        return None


def create_token(user: User) -> replies.NewToken:
    stored, token = AuthToken.objects.create(user)
    return replies.NewToken(id=stored.token_key, created_at=stored.created, token=token)


def list_tokens(user: User) -> list[replies.Token]:
    stored = AuthToken.objects.filter(user=user).order_by("created")
    return [replies.Token(id=token.token_key, created_at=token.created) for token in stored]


def revoke_token(user: User, token_id: str) -> None:
    deleted, _ = AuthToken.objects.filter(user=user, token_key=token_id).delete()
    if not deleted:
        raise NotFound.at("", f"{user.username} has no token with the id {quoted(token_id)}.")
