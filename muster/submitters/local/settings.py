"""The settings of a local cluster, as written in the clusters file."""

from typing import Annotated, Literal, Self

from pydantic import model_validator

from muster.specs.clusters import DeclaredClusterSpec
from muster.specs.document import InvalidParts
from muster.specs.errors import Problem
from muster.specs.fields import Environment, Line, matching

_JOB_FOLDERS_RULE = "Write a folder for each account, such as ~/muster-jobs or /scratch/{user}/muster."
JobFolders = Annotated[Line, matching(r"~/.+|/.*\{user\}.*", _JOB_FOLDERS_RULE)]


class LocalSettings(DeclaredClusterSpec):
    env: Environment = {}
    run_as: Literal["server", "owner"] = "server"
    job_folders: JobFolders = "~/muster-jobs"

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if self.run_as == "owner" and self.trust_users:
            raise InvalidParts(Problem("trust_users", "With run_as: owner nobody needs trust. Remove this."))
        if self.run_as != "owner" and "job_folders" in self.model_fields_set:
            raise InvalidParts(Problem("job_folders", "This needs run_as: owner."))
        return self
