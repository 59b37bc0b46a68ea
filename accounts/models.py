from functools import cached_property

from django.contrib.auth.models import AbstractUser


class User(AbstractUser):
    """A site admin is a superuser. Django's permissions and staff flag are not used."""

    @cached_property
    def principals(self) -> frozenset[str]:
        """The names by which a queue's `submitters` and `admins` can mean this user."""
        return frozenset([self.username, *(f"@{group.name}" for group in self.groups.all())])
