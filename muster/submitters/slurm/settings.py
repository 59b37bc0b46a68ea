"""The settings of a Slurm cluster, as written in the clusters file."""

import os
from typing import Annotated

from pydantic import BeforeValidator, field_validator

from muster.specs.clusters import ClusterSpec
from muster.specs.fields import AbsolutePath, Environment, Line, matching, one_or_many
from muster.specs.importers.sbatch.values import minutes
from muster.submitters.local.settings import JobFolders

_Option = Annotated[Line, matching(r"--[a-z-]+(=.*)?", "Write a long option, such as --account=lab.")]


class SlurmSettings(ClusterSpec):
    partition: Annotated[Line, matching(r"[^\s,]+", "Name one partition.")]
    state_folder: AbsolutePath
    """A folder of the server's account that every node mounts at this path."""
    shared_folders: Annotated[list[AbsolutePath], BeforeValidator(one_or_many)] = ["/home"]
    """Folders that are the same on the server and on every node. A job can run in place below them."""
    job_folders: JobFolders = "~/muster-jobs"
    env: Environment = {}
    slurm_conf: AbsolutePath | None = None
    sbatch_options: Annotated[list[_Option], BeforeValidator(one_or_many)] = []

    @field_validator("dcgm_exporters")
    @classmethod
    def _no_exporters(cls, urls: list[str]) -> list[str]:
        if urls:
            raise ValueError("Slurm picks the GPUs, so each job reads its own. Remove this.")
        return urls

    @field_validator("sbatch_options")
    @classmethod
    def _readable_time(cls, options: list[str]) -> list[str]:
        _seconds_in(options)
        return options

    @property
    def sbatch_time(self) -> int:
        """The seconds of a --time among the options, or 0."""
        return _seconds_in(self.sbatch_options)

    @property
    def command_env(self) -> dict[str, str]:
        """All the variables of a Slurm command. Any other, such as SBATCH_GRES, could change what it does."""
        env = {name: os.environ[name] for name in ("PATH", "SLURM_CONF") if name in os.environ}
        return env | ({"SLURM_CONF": self.slurm_conf} if self.slurm_conf else {})


def _seconds_in(options: list[str]) -> int:
    times = [value for name, _, value in (option.partition("=") for option in options) if name == "--time"]
    return 60 * minutes(times[-1]) if times else 0
