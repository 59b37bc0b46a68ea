"""Compares each node with the server, for `muster doctor`. One script runs on both, as an owner."""

import os
import re
import shlex
import sys
import time
from base64 import b64decode
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from secrets import token_hex
from typing import NamedTuple

from muster.submitters.local.process.own_python import IMPORT_ROOT
from muster.submitters.local.process.short_commands import Completed
from muster.submitters.local.run_as import actions
from muster.submitters.local.run_as.accounts import OwnerAccount
from muster.submitters.protocol import Finding, Refused
from muster.submitters.slurm.attempt_folder import AttemptFolder
from muster.submitters.slurm.controller import Controller
from muster.submitters.slurm.nodes import why_unusable

WAIT_SECONDS = 20.0
CLOCK_SECONDS = 2.0
_UNFINISHED = ("PENDING", "CONFIGURING", "RUNNING", "COMPLETING")
# Two installs of one version can differ, so the code's checksum counts too.
_VERSION = """\
import pathlib, sys, zlib
sys.path.append(sys.argv[1])
import muster.submitters.local.supervisor
files = sorted(pathlib.Path(muster.__file__).parent.rglob("*.py"))
checksum = zlib.crc32(b"".join(file.read_bytes() for file in files))
print(f"Python {sys.version_info[0]}.{sys.version_info[1]} with Muster's code {checksum:08x}")
"""
_ALL_WELL = {
    "folders": "The state folder, the shared folders and the job folders are the server's",
    "python": "Muster's Python starts, and is the server's version",
    "uids": "Each account has the server's uid",
    "clocks": f"The clock is within {CLOCK_SECONDS:g} seconds of the server's",
}


class _Question(NamedTuple):
    name: str
    command: str
    """It prints the same line on a node as on the server."""
    problem: str
    """May have {found} and {wanted}, for those lines."""
    fix: str
    sound: str = r"found|[\d ]+"
    """What the server's own line has to look like."""


class _Problem(NamedTuple):
    name: str
    detail: str
    fix: str


class _Answer(NamedTuple):
    lines: Sequence[str]
    earliest: float
    """By the server's clock, it was written between these two times."""
    latest: float


def check_nodes(
    controller: Controller, owner: OwnerAccount, owners: Sequence[OwnerAccount]
) -> Iterator[Finding]:
    nodes = controller.nodes()
    unchecked = {name: why for name, node in nodes.items() if (why := why_unusable(node))}
    with ExitStack() as stack:
        trial = _Trial(controller, owner, stack)
        try:
            trial.folder.create(owner)
        except (Refused, OSError) as error:
            state_folder = controller.settings.state_folder
            fix = (
                f"Run `install -d -m 755 -o {os.getuid()} -g {os.getgid()} {state_folder}`, on a shared disk."
            )
            yield Finding.fault("folders", str(error), fix)
            return
        questions = [*trial.folder_questions(owners), _python_question()]
        questions += (_uid_question(one.name) for one in owners)
        script = "".join(
            f'printf "%s\\n" "$( ({question.command}) 2>&1 | tail -n 1)"\n' for question in questions
        )
        if (on_server := trial.shell(script)).code:
            detail = f"A check of the folders and accounts failed on the server: {on_server.last_error}"
            yield Finding.fault("folders", detail, "See that no shared folder hangs.")
            return
        wanted = on_server.output.splitlines()
        for question, line in zip(questions, wanted, strict=True):
            if not re.fullmatch(question.sound, line):
                fix = f"See that {owner.name} can use it, or correct shared_folders or job_folders."
                yield Finding.fault(question.name, f"On the server, {owner.name} gets: {line}", fix)
                return
        trial.ask([name for name in nodes if name not in unchecked], script)
        # A folder's entries may have changed meanwhile.
        later = trial.shell(script).output.splitlines()
    problems = defaultdict[_Problem, list[str]](list)
    for node, problem in sorted(trial.failures.items()):
        problems[problem].append(node)
    for node, answer in sorted(trial.answers.items()):
        for problem in _compare(questions, wanted, later, answer):
            problems[problem].append(node)
    for (name, detail, fix), names in problems.items():
        yield (Finding.warning if name == "clocks" else Finding.fault)(
            name, f"On {_some(names)}, {detail}", fix
        )
    for name in _ALL_WELL if trial.answers else ():
        if all(problem.name != name for problem in problems):
            yield Finding.ok(name, f"{_ALL_WELL[name]}, on {_some(sorted(trial.answers))}.")
    if unchecked := unchecked | trial.waiting:
        detail = f"Not checked: {_some([f'{node} ({why})' for node, why in unchecked.items()])}."
        yield Finding.warning(
            "nodes", detail, "Try again when they are up, and have a free core. See `sinfo -R`."
        )


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:10]) + (f" and {len(names) - 10} more" if names[10:] else "")


def _private_folder(owner: OwnerAccount) -> Path:
    """The server may be unable to look below a home."""
    return Path(owner.entry.pw_dir) if owner.job_folders.startswith("~") else owner.parent_of_homes


def _python_question() -> _Question:
    command = shlex.join([sys.executable, "-I", "-c", _VERSION, IMPORT_ROOT])
    fix = f"Install the same Muster in {sys.prefix} there, or mount that folder."
    problem = "Muster's Python says '{found}', but on the server '{wanted}'."
    return _Question("python", command, problem, fix, sound="Python .*")


def _uid_question(account: str) -> _Question:
    problem = f"the uid of {account} is '{{found}}', but on the server {{wanted}}."
    return _Question("uids", f"id -u -- {shlex.quote(account)}", problem, "Give it the server's uid there.")


def _compare(
    questions: Sequence[_Question], wanted: Sequence[str], later: Sequence[str], answer: _Answer
) -> Iterator[_Problem]:
    *lines, clock = answer.lines
    for index, (question, found, right) in enumerate(zip(questions, lines, wanted, strict=True)):
        if found not in (right, *later[index : index + 1]):
            detail = question.problem.replace("{wanted}", right).replace("{found}", found[:200])
            yield _Problem(question.name, detail, question.fix)
    if (off := max(float(clock) - answer.latest, answer.earliest - float(clock))) > CLOCK_SECONDS:
        way = "ahead of" if float(clock) > answer.latest else "behind"
        fix = "Run `timedatectl set-ntp true` on each machine, or install chrony."
        yield _Problem("clocks", f"the clock is about {off:.0f} seconds {way} the server's.", fix)


class _Trial:
    """Small jobs, and the files that they look for. `stack` removes both."""

    def __init__(self, controller: Controller, owner: OwnerAccount, stack: ExitStack) -> None:
        self.controller, self.settings, self.owner, self.stack = controller, controller.settings, owner, stack
        self.name = f"muster-doctor-{token_hex(6)}"
        self.folder = AttemptFolder(self.settings.state_folder, owner.name, self.name)
        stack.callback(self.folder.remove)
        self.answers: dict[str, _Answer] = {}
        self.failures: dict[str, _Problem] = {}
        self.waiting: dict[str, str] = {}

    def shell(self, script: str) -> Completed:
        return actions.run(self.owner.name, ["/bin/sh", "-c", script], self.settings.command_env)

    def folder_questions(self, owners: Sequence[OwnerAccount]) -> Iterator[_Question]:
        """A node has to see a new file in each folder. Where none can be made, the same inode and entries."""
        own = self.owner.parent_of_homes
        writable = [Path(self.owner.entry.pw_dir), own, self.folder.path]
        others = {_private_folder(other): other.name for other in owners if other.name != self.owner.name}
        for folder, account in others.items():
            # New homes have the same entries, and on machines from one image even the same inode.
            file, env = str(folder / f".{self.name}"), self.settings.command_env
            self.stack.callback(actions.run, account, ["rm", "-f", file], env)
            actions.run(account, ["touch", file], env)
        places = {
            folder: [folder, *(place for place in writable if folder in place.parents)]
            for folder in (*map(Path, self.settings.shared_folders), *filter(os.path.isdir, others))
        }
        # The owner's job folder is made with their first job.
        places[own] = [own, *own.parents]
        markers = {place: f"{place}/.{self.name}" for its_places in places.values() for place in its_places}
        listed = shlex.join(markers.values())
        self.stack.callback(self.shell, f"rm -f {listed}")
        made = self.shell(f'for file in {listed}; do touch "$file" && echo "$file"; done').output.splitlines()
        for folder, its_places in places.items():
            if marker := next((markers[place] for place in its_places if markers[place] in made), None):
                command = f"test -e {shlex.quote(marker)} && echo found"
            else:
                path = shlex.quote(str(folder))
                command = f"stat -L --printf '%u %i ' {path} && LC_ALL=C ls -A {path} 2>/dev/null | cksum"
            fix = "Mount the server's folder there, or correct shared_folders or job_folders."
            yield _Question("folders", command, f"{folder} is not the server's folder.", fix)

    def ask(self, nodes: Sequence[str], script: str) -> None:
        """Run the script on each node, and wait for a bounded time."""
        polled_at = time.time()
        self.stack.callback(self.shell, f"scancel --user={self.owner.entry.pw_uid} --name={self.name}")
        refusal = self._submit(nodes, script).last_error
        submitted_at = time.time()
        waiting, deadline = dict.fromkeys(nodes, ""), time.monotonic() + WAIT_SECONDS
        while waiting and time.monotonic() < deadline:
            time.sleep(0.1)
            listed = self.controller.jobs()
            jobs = {job.comment: job for job in listed.by_id.values() if job.uid == self.owner.entry.pw_uid}
            before, polled_at = polled_at, time.time()
            for node in list(waiting):
                job = jobs.get(f"{self.name}:{node}")
                if text := self.folder.read(node):
                    lines = b64decode(text).decode(errors="replace").splitlines()
                    self.answers[node] = _Answer(lines, before, time.time())
                elif listed.asked_at < submitted_at or (job and job.state in _UNFINISHED):
                    waiting[node] = f"its job is {job.state}, for {job.reason}" if job else ""
                    continue
                elif refusal and not job:
                    fix = f"Let {self.owner.name} use the partition, or correct sbatch_options."
                    self.failures[node] = _Problem("jobs", f"Slurm refuses a job. {refusal}", fix)
                else:
                    detail = f"a job of {self.owner.name} left nothing in {self.settings.state_folder}."
                    fix = (
                        "Mount the server's folder there. If it is, see slurmd's log, and the account there."
                    )
                    self.failures[node] = _Problem("folders", detail, fix)
                del waiting[node]
        self.waiting = waiting

    def _submit(self, nodes: Sequence[str], script: str) -> Completed:
        # The answer is a JSON string, which is what the folder reads safely.
        job = f"""umask 022
            text=$({{ {script} date +%s.%N; }} | base64 -w 0)
            echo "\\"$text\\"" >{shlex.quote(str(self.folder.path))}/"$SLURMD_NODENAME"
        """
        sbatch = [
            *("sbatch", *self.settings.sbatch_options, f"--partition={self.settings.partition}"),
            *(f"--job-name={self.name}", "--nodes=1", "--ntasks=1", "--mem=128", "--no-requeue"),
            # With a deadline, Slurm drops the job even if this process is killed.
            *("--time=1", "--deadline=now+5minutes", "--chdir=/", "--output=/dev/null", f"--wrap={job}"),
        ]
        pinned = f'{shlex.join(sbatch)} --nodelist="$node" --comment={self.name}:"$node"'
        return self.shell(f"for node in {shlex.join(nodes)}; do {pinned}; done")
