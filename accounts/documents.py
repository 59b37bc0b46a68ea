from typing import Annotated

from pydantic import BeforeValidator, Field

from muster.specs.document import Document
from muster.specs.fields import Text, at_most_characters, matching, one_or_many

_NAME = matching(
    r"[A-Za-z0-9_][A-Za-z0-9_.@+-]{0,149}",
    "Use up to 150 letters, digits and . @ + - _, starting with a letter or digit.",
)
_GroupName = Annotated[Text, _NAME]
_Groups = Annotated[list[_GroupName], Field(max_length=1000), BeforeValidator(one_or_many)]
_Password = Annotated[Text, at_most_characters(1000)]


class NewUser(Document):
    username: Annotated[Text, _NAME]
    groups: _Groups = []
    password: _Password | None = Field(None, repr=False)
    is_admin: bool = False


class UserChanges(Document):
    groups: _Groups | None = None
    password: _Password | None = Field(None, repr=False)
    is_admin: bool | None = None
    is_active: bool | None = None


class GroupMembers(Document):
    name: _GroupName
    members: Annotated[list[Text], Field(max_length=10_000)] = []
