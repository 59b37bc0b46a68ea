"""Runs a short command, as the current Unix user."""

import subprocess
from collections.abc import Mapping, Sequence
from typing import NamedTuple

_TIMED_OUT = 124


class Completed(NamedTuple):
    code: int
    output: str
    errors: str

    @property
    def timed_out(self) -> bool:
        return self.code == _TIMED_OUT

    @property
    def last_error(self) -> str:
        return self.errors.strip().rpartition("\n")[2].removeprefix("Error: ")


def run_to_end(argv: Sequence[str], env: Mapping[str, str], seconds: float) -> Completed:
    try:
        done = subprocess.run(
            argv,
            env=env,
            cwd="/",
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=seconds,
            start_new_session=True,
        )
    except subprocess.TimeoutExpired:
        return Completed(_TIMED_OUT, "", f"it did not answer in {seconds:g} seconds")
    except OSError as error:
        return Completed(126, "", str(error))
    return Completed(done.returncode, done.stdout, done.stderr)
