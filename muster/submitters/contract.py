"""The tests that every submitter passes. It needs pytest.

    class TestMine(SubmitterContract):
        @pytest.fixture
        def connect(self, tmp_path):
            return lambda: MySubmitter(settings, context)

Each call of `connect` gives a new instance on the same back end, as a restart of Muster does.
The back end needs one node and a POSIX shell. One that runs commands can add `StopContract`.
"""

import re
import shlex
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

import pytest

from muster.specs.frameworks import render
from muster.specs.job import JobSpec
from muster.specs.launch import Gang, Home, Launch, Member
from muster.submitters.protocol import Cause, Observation, Submitter, Unreachable

Connect = Callable[[], Submitter]


def as_run(launch: Launch, run: int) -> Launch:
    """Return the launch with this run number for every task, as Muster renders it for a restart."""
    return replace(
        launch, tasks=[replace(task, member=replace(task.member, run=run)) for task in launch.tasks]
    )


class Harness:
    """Drives a submitter as Muster does, and removes whatever a test started."""

    def __init__(self, connect: Connect, patience: float, account: str = "") -> None:
        self._connect, self._patience, self._account = connect, patience, account
        self._jobs: dict[str, tuple[JobSpec, Gang]] = {}
        self._followed: dict[str, tuple[bytes, str | None]] = {}
        self.submitter = connect()

    def launch(
        self, command: str | list[str], replicas: int = 1, restart: object = "never", **job: object
    ) -> Launch:
        roles = {"w": {"replicas": replicas, "restart": restart}}
        spec = JobSpec.parse({"name": "contract", "command": command, "roles": roles} | job)
        node = self.submitter.nodes()[0].name
        members = [Member(role="w", index=index, node=node) for index in range(replicas)]
        gang = Gang(key=uuid.uuid4().hex, job_id=len(self._jobs) + 1, attempt=1, members=members)
        self._jobs[gang.key] = spec, gang
        return self._render(gang.key)

    def _render(self, key: str) -> Launch:
        spec, gang = self._jobs[key]
        home = Home(job_id=gang.job_id, label=key, account=self._account) if self._account else None
        return replace(render(spec, gang, self.submitter.addresses(gang)), home=home)

    def start(self, command: str | list[str], replicas: int = 1, **job: object) -> Launch:
        self.submitter.start(launch := self.launch(command, replicas, **job), {})
        return launch

    def start_with_setup(self, setup: str, command: str, replicas: int = 1, **job: object) -> Launch:
        if not self.submitter.runs_setup:
            pytest.skip("The submitter runs no setup.")
        return self.start(command, replicas, setup=setup, **job)

    def restart_muster(self) -> None:
        self.submitter.close()
        self.submitter = self._connect()

    def until(self, key: str, condition: Callable[[Observation], bool]) -> Observation:
        deadline = time.monotonic() + self._patience
        while not condition(tasks := self.submitter.observe().get(key, {})):
            assert time.monotonic() < deadline, f"Gave up waiting. Last seen: {tasks}"
            # Like Muster's driver, try again if the back end does not answer.
            with suppress(Unreachable):
                if any(task.chore for task in tasks.values()) and self.submitter.tend(key):
                    self.submitter.release(self._render(key), {})
            self.submitter.wait(0.1)
        return tasks

    def until_started(self, key: str) -> Observation:
        return self.until(key, lambda tasks: bool(tasks) and all(task.started_at for task in tasks.values()))

    def until_gone(self, key: str) -> Observation:
        return self.until(key, lambda tasks: all(task.gone for task in tasks.values()))

    def until_printed(self, key: str, text: str) -> None:
        self.until(key, lambda tasks: "w-0" in tasks and text in self.follow(key))

    def follow(self, key: str) -> str:
        """Read the first task's log so far, and keep it: a back end may remove a stopped task's log."""
        data, cursor = self._followed.get(key, (b"", None))
        while (page := self.submitter.logs(key, "w-0", cursor, 65536)).data:
            data, cursor = data + page.data, page.cursor
        self._followed[key] = data, cursor
        return data.decode()

    def log(self, key: str, task: str = "w-0", size: int = 65536) -> str:
        data, cursor = b"", None
        while (page := self.submitter.logs(key, task, cursor, size)).data:
            assert len(page.data) <= size
            data, cursor = data + page.data, page.cursor
        return data.decode()

    def close(self) -> None:
        for key in self._jobs:
            self.submitter.stop(key, 0)
            self.until_gone(key)
            self.submitter.forget(key)
        self.submitter.close()


class _Contract:
    patience = 60.0
    account = ""
    """The Unix account of the jobs' owner, for a back end that needs one."""

    @pytest.fixture
    def harness(self, connect: Connect) -> Iterator[Harness]:
        yield (harness := Harness(connect, self.patience, self.account))
        harness.close()


class SubmitterContract(_Contract):
    def test_nodes_and_devices_have_unique_names(self, harness: Harness) -> None:
        nodes = harness.submitter.nodes()
        assert len({node.name for node in nodes}) == len(nodes) > 0
        for node in nodes:
            assert set(node.capacity) == {"cpu", "memory"}
            assert len({(device.kind, device.address) for device in node.devices}) == len(node.devices)

    def test_readings_are_of_its_own_devices_and_tasks(self, harness: Harness) -> None:
        harness.until_started(key := harness.start("sleep 600").gang.key)
        readings, nodes = harness.submitter.usage(), harness.submitter.nodes()
        devices = {(node.name, device.kind, device.address) for node in nodes for device in node.devices}
        assert {
            (reading.node, reading.kind, reading.address) for reading in readings.devices if not reading.fault
        } <= devices
        assert all(0 <= (reading.utilization or 0) <= 100 for reading in readings.devices)
        assert {(reading.key, reading.task) for reading in readings.tasks} <= {(key, "w-0")}

    def test_every_task_is_listed_as_soon_as_start_returns(self, harness: Harness) -> None:
        key = harness.start("sleep 600", replicas=3).gang.key
        assert set(harness.submitter.observe()[key]) == {"w-0", "w-1", "w-2"}
        assert not any(task.exit or task.gone for task in harness.until_started(key).values())

    @pytest.mark.parametrize("code", [0, 3])
    def test_the_exit_code_is_true(self, harness: Harness, code: int) -> None:
        task = harness.until_gone(harness.start(f"exit {code}").gang.key)["w-0"]
        assert task.exit is not None
        assert task.started_at is not None
        assert (task.exit.cause, task.exit.code) == (Cause.EXITED, code)
        assert task.started_at <= task.exit.at <= (task.gone_at or task.exit.at)

    def test_a_failure_comes_with_its_last_output(self, harness: Harness) -> None:
        task = harness.until_gone(harness.start("echo no such shard; exit 1").gang.key)["w-0"]
        assert task.exit is not None
        assert "no such shard" in task.exit.last_output

    def test_repeated_and_simultaneous_starts_run_once(self, harness: Harness) -> None:
        launch = harness.launch("echo ran")
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda _: harness.submitter.start(launch, {}), range(4)))
        first = harness.until_gone(launch.gang.key)
        harness.submitter.start(launch, {})
        assert harness.until_gone(launch.gang.key) == first
        assert harness.log(launch.gang.key) == "ran\n"

    def test_stop_ends_every_task_and_is_safe_to_repeat(self, harness: Harness) -> None:
        key = harness.start("sleep 600", replicas=2).gang.key
        harness.until_started(key)
        harness.submitter.stop(key, 5)
        harness.submitter.stop(key, 5)
        tasks = harness.until_gone(key)
        assert [task.exit and task.exit.cause for task in tasks.values()] == [Cause.STOPPED] * 2

    @pytest.mark.parametrize("ending", ["stop", "forget"])
    def test_a_late_start_runs_nothing(self, harness: Harness, ending: str) -> None:
        launch = harness.launch("echo ran")
        key = launch.gang.key
        harness.submitter.stop(key, 0) if ending == "stop" else harness.submitter.forget(key)
        harness.restart_muster()
        harness.submitter.start(launch, {})
        assert not any(task.started_at for task in harness.until_gone(key).values())
        assert harness.log(key) == ""

    def test_a_stopped_attempt_restarts_no_task(self, harness: Harness) -> None:
        launch = harness.start("echo ran; exit 1", restart="on_failure")
        key = launch.gang.key
        before = harness.until_gone(key)
        harness.submitter.stop(key, 0)
        harness.submitter.restart(as_run(launch, 1), "w-0", {})
        assert harness.until_gone(key) == before

    def test_a_new_instance_adopts_running_and_ended_tasks(self, harness: Harness) -> None:
        running, ending = harness.start("sleep 600").gang.key, harness.start("sleep 1; exit 7").gang.key
        before = harness.until_started(running)
        harness.restart_muster()
        end = harness.until_gone(ending)["w-0"].exit
        assert end is not None
        assert end.code == 7
        assert harness.submitter.observe()[running] == before

    def test_restart_runs_one_task_again_and_continues_its_log(self, harness: Harness) -> None:
        launch = harness.start("echo ran; exit 1", replicas=2, restart="on_failure")
        key = launch.gang.key
        before = harness.until_gone(key)
        again = as_run(launch, 1)
        harness.submitter.restart(again, "w-0", {})
        harness.submitter.restart(again, "w-0", {})
        after = harness.until(key, lambda tasks: tasks["w-0"].run == 1 and tasks["w-0"].gone)
        assert after["w-1"] == before["w-1"]
        assert harness.log(key).count("ran\n") == 2

    def test_logs_come_in_bounded_pages_and_stay_apart(self, harness: Harness) -> None:
        key = harness.start("echo first line; echo second line", replicas=2).gang.key
        harness.until_gone(key)
        assert harness.log(key, "w-0", size=7) == harness.log(key, "w-1") == "first line\nsecond line\n"

    def test_addresses_are_stable_and_never_shared(self, harness: Harness) -> None:
        gangs = [harness.launch("sleep 600", replicas=3).gang for _ in range(3)]
        before = [harness.submitter.addresses(gang) for gang in gangs]
        harness.restart_muster()
        assert [harness.submitter.addresses(gang) for gang in gangs] == before
        assert len({address for addresses in before for address in addresses.values()}) == 9

    def test_addresses_do_not_depend_on_the_order_of_members(self, harness: Harness) -> None:
        gang = harness.launch("sleep 600", replicas=3).gang
        reordered = replace(gang, members=list(reversed(gang.members)))
        assert harness.submitter.addresses(reordered) == harness.submitter.addresses(gang)

    def test_a_forgotten_attempt_is_not_listed_even_after_a_late_launch(self, harness: Harness) -> None:
        launch = harness.start("exit 0")
        key = launch.gang.key
        harness.until_gone(key)
        harness.submitter.forget(key)
        harness.submitter.forget(key)
        assert set(harness.submitter.addresses(launch.gang)) == {"w-0"}
        harness.submitter.start(launch, {})
        assert key not in harness.submitter.observe()

    def test_setup_comes_before_the_command_and_shares_its_log(self, harness: Harness) -> None:
        key = harness.start_with_setup("echo installed", "echo ran; exit 3").gang.key
        task = harness.until_gone(key)["w-0"]
        assert task.exit is not None
        assert (task.exit.cause, task.exit.code, task.setting_up) == (Cause.EXITED, 3, False)
        assert re.findall("installed|ran", harness.log(key)) == ["installed", "ran"]

    def test_no_command_runs_after_a_setup_that_failed(self, harness: Harness) -> None:
        key = harness.start_with_setup("echo no such package; exit 3", "echo ran", replicas=2).gang.key
        tasks = harness.until(key, lambda tasks: any(task.exit for task in tasks.values()))
        end = next(task.exit for task in tasks.values() if task.exit)
        assert (end.cause, end.code) == (Cause.SETUP_FAILED, 3)
        assert "no such package" in end.last_output
        assert "ran" not in harness.log(key, "w-0") + harness.log(key, "w-1")

    def test_a_task_in_setup_has_started_and_a_new_instance_can_stop_it(self, harness: Harness) -> None:
        key = harness.start_with_setup("echo installing; sleep 600", "echo ran", grace=3600).gang.key
        harness.until_printed(key, "installing")
        harness.restart_muster()
        assert harness.until_started(key)["w-0"].setting_up
        harness.submitter.stop(key, 3600)
        end = harness.until_gone(key)["w-0"].exit
        assert end is not None
        assert end.cause == Cause.STOPPED


def _saving_program(check: str = "true", signal: str = "TERM") -> str:
    """A shell command that prints a line at each `signal`, then takes a while to save if `check` passes."""
    save = f"echo signalled; sleep 0.3 && {check} && echo saved; exit 0"
    return shlex.join(["sh", "-c", f"trap '{save}' {signal}; echo ready; while :; do sleep 0.1 & wait; done"])


class StopContract(_Contract):
    """Tests that a stop lets a program save its work. Each grace is longer than the harness waits."""

    def _stop_when_ready(self, harness: Harness, command: str, **job: object) -> list[str]:
        key = harness.start(command, 1, grace=3600, **job).gang.key
        harness.until_printed(key, "ready")
        harness.submitter.stop(key, 3600)
        end = harness.until_gone(key)["w-0"].exit
        assert end is not None
        assert end.cause == Cause.STOPPED
        # Some shells name the signal that ended a command.
        return [
            line
            for line in harness.follow(key).splitlines()
            if not re.search("Terminated|User defined", line)
        ]

    def test_a_jobs_own_signal_reaches_the_program_and_spares_its_shell(self, harness: Harness) -> None:
        if not harness.submitter.sends_stop_signal:
            pytest.skip("The submitter sends only SIGTERM.")
        script = f"{_saving_program(signal='USR1')} | tee /dev/null; echo went on"
        assert self._stop_when_ready(harness, script, stop_signal="USR1") == ["ready", "signalled", "saved"]

    @pytest.mark.parametrize(
        "script",
        [
            "{} | tee /dev/null; echo went on",
            "{} & pid=$!; trap 'sleep 0.1; kill $pid 2>/dev/null; wait; exit' TERM; wait",
        ],
        ids=["pipe", "forwarding-trap"],
    )
    def test_a_program_is_signalled_once_and_saves(self, harness: Harness, script: str) -> None:
        log = self._stop_when_ready(harness, script.format(_saving_program()))
        assert log == ["ready", "signalled", "saved"]

    def test_a_helper_outlives_the_save_and_a_trap_follows_it(self, harness: Harness) -> None:
        program = _saving_program('grep -q "^State:.S" /proc/$HELPER/status')
        script = f"trap 'echo tidied; exit' TERM; sleep 600 & HELPER=$! {program}; echo went on"
        assert self._stop_when_ready(harness, script) == ["ready", "signalled", "saved", "tidied"]

    def test_a_program_without_a_handler_ends_its_script(self, harness: Harness) -> None:
        script = "sh -c 'echo ready; exec sleep 600' | cat; echo went on"
        assert self._stop_when_ready(harness, script) == ["ready"]

    def test_a_second_stop_hurries_the_first(self, harness: Harness) -> None:
        script = "trap 'echo signalled' TERM; echo ready; while :; do sleep 0.1 & wait; done"
        key = harness.start(script, grace=3600).gang.key
        harness.until_printed(key, "ready")
        harness.submitter.stop(key, 3600)
        harness.until_printed(key, "signalled")
        harness.submitter.stop(key, 0)
        end = harness.until_gone(key)["w-0"].exit
        assert end is not None
        assert end.cause == Cause.STOPPED
