"""Maps the status of a YARN application and its containers to task reports."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from muster.specs.job import task_name
from muster.specs.reply_text import the_nodes
from muster.submitters.protocol import Cause, Exit, Refused, TaskReport
from muster.submitters.yarn import service_spec
from muster.submitters.yarn.applications import Application, refusal_in
from muster.submitters.yarn.attempt_records import AttemptRecord
from muster.submitters.yarn.attempt_status import AttemptStatus, ContainerStatus
from muster.submitters.yarn.job_resolver import MASTER

MASTER_TASK = task_name(MASTER, 0)
SUBMIT_SECONDS = 60
"""If YARN has no application after this long, the process that was to submit it is taken to have died."""
_OVER_A_LIMIT = {
    -103: "was killed by YARN for using more virtual memory than it may",
    -104: "was killed by YARN for using more memory than it asked for",
    -109: "was killed by YARN for the size of its logs",
}
_BY_YARN = {-100: "YARN took its container back", -101: "its node's disks failed", -102: "YARN preempted it"}
_CANNOT_RUN = (126, 127)
_NO_IMAGE = re.compile(r"manifest unknown|pull access denied|is not trusted|Image name .* doesn't match")
_TIMESTAMPS = re.compile(r"\[\d{4}-[\d\- :.]+\]|\[\w{3} \w{3} \d\d [\d:]+ [^\]]*\]")


def master_log(attempt: AttemptStatus) -> bytes:
    if not (application := attempt.application):
        return b""
    return f"[muster] This task is the application master of {application.id}.\n".encode()


def task_reports(record: AttemptRecord, attempt: AttemptStatus) -> dict[str, TaskReport]:
    ending = _end_of_application(record, attempt)
    names = [task for _, task in service_spec.instances(record.submission)]
    reports = {task: _report(record, attempt, task, ending) for task in names}
    not_started = not record.addresses or not all(
        report.started_at or report.exit or report.run for report in reports.values()
    )
    if not_started and not record.stop_at and (record.addresses or attempt.ready_addresses(record)):
        reports[names[0]] = replace(reports[names[0]], chore="release")
    elif not record.stop_at and attempt.past_setup():
        reports[names[0]] = replace(reports[names[0]], chore="end setup")
    if record.submission.lists_master:
        reports[MASTER_TASK] = _master(record, attempt, reports)
    return reports


def _report(record: AttemptRecord, attempt: AttemptStatus, task: str, ending: Exit | None) -> TaskReport:
    run, probed = record.runs.get(task, 0), attempt.tasks.get(task)
    status = probed.wrapper_files.status if probed else {}
    if max(status.get("run", 0), 0) != run:
        status = {}
    end = Exit(**status["exit"] | {"cause": Cause(status["exit"]["cause"])}) if "exit" in status else None
    # Without addresses nothing of the job has run, so only the application's end is waited for.
    has_left = bool(probed and probed.left_at) or bool(ending and not record.addresses)
    if has_left and not end:
        if record.stop_at:
            # The wrapper was killed with the application, which may have been long before this poll.
            at = (probed and probed.left_at) or record.submission.at
            end = Exit(cause=Cause.STOPPED, at=min(at, ending.at) if ending else at)
        else:
            end = ending or _end_of_container(probed, was_started=bool(record.addresses))
    is_gone = bool(end and (has_left or status.get("holds")))
    waits = not (end or status.get("started_at"))
    return TaskReport(
        run=run,
        started_at=status.get("started_at"),
        setting_up="setup" in status and not end,
        exit=end,
        gone=is_gone,
        gone_at=status.get("gone_at") if is_gone else None,
        left_running=tuple(status.get("left_running", ())),
        log_end=str(probed.wrapper_files.log_end if probed else 0),
        admitted=bool(waits and probed and probed.reachable),
        delay=_delay(attempt.application, probed, record.submission.nodes) if waits else "",
        node=probed.container.node if probed else "",
    )


def _master(record: AttemptRecord, attempt: AttemptStatus, others: Mapping[str, TaskReport]) -> TaskReport:
    """Report the application master. It ends after every container, even one kept for a restart."""
    application = attempt.application
    ends = [report.gone_at or report.exit.at for report in others.values() if report.exit and report.gone]
    is_over = len(ends) == len(others) and (
        not record.addresses or all(probed.left_at for probed in attempt.tasks.values())
    )
    started_at = application.launched_at if application and application.state != "ACCEPTED" else None
    end = Exit(cause=Cause.STOPPED, at=max(ends) + 0.001) if is_over else None
    return TaskReport(
        started_at=started_at,
        exit=end,
        gone=is_over,
        gone_at=end.at if end else None,
        log_end=str(len(master_log(attempt))),
        delay="" if started_at or is_over else _delay(application, None),
        node=application.master.node if application and application.master else "",
    )


def _delay(application: Application | None, probed: ContainerStatus | None, nodes: Sequence[str] = ()) -> str:
    if probed:
        return probed.problem or ("" if probed.address else "its container is being prepared")
    if not application:
        return "YARN does not list its application yet"
    if application.state == "RUNNING":
        return "YARN has not given it a container" + (f" on {the_nodes(nodes)}" if nodes else "")
    return f"YARN has not started the application master. {_plain(application.diagnostics)}".strip()


def _end_of_application(record: AttemptRecord, attempt: AttemptStatus) -> Exit | None:
    if not (application := attempt.application):
        if record.addresses and attempt.tasks:
            return Exit(
                cause=Cause.LOST, at=attempt.at, message="the ResourceManager no longer knows its application"
            )
        if attempt.at > record.submission.at + SUBMIT_SECONDS:
            return Exit(cause=Cause.TURNED_AWAY, at=attempt.at, message="YARN has no application for it")
        return None
    if application.is_live:
        return None
    at, words = application.finished_at or attempt.at, _plain(application.diagnostics)
    if application.final_status in ("KILLED", "ENDED"):
        return Exit(
            cause=Cause.WITHDRAWN,
            at=at,
            message=f"its application was stopped in YARN: {words}".rstrip(".: "),
        )
    if application.state == "FAILED" and not application.launched_at:
        refusal = refusal_in(words)
        return Exit(
            cause=Cause.REFUSED if isinstance(refusal, Refused) else Cause.TURNED_AWAY,
            at=at,
            message=str(refusal),
        )
    # Only a task's own exit is ever a success, whatever the final status is.
    message = (
        f"its application is {application.state} with the final status {application.final_status}: {words}"
    )
    return Exit(
        cause=Cause.LOST if record.addresses else Cause.TURNED_AWAY, at=at, message=message.rstrip(".: ")
    )


def _end_of_container(probed: ContainerStatus | None, *, was_started: bool) -> Exit | None:
    if not (probed and probed.end and (at := probed.left_at)):
        return None
    code, diagnostics = probed.end[0], _plain(probed.end[1])
    if code in _OVER_A_LIMIT:
        return Exit(cause=Cause.EXITED, at=at, code=137, message=_OVER_A_LIMIT[code], last_output=diagnostics)
    words = _BY_YARN.get(code or 0, "its container ended" + (f" with the status {code}" if code else ""))
    message = f"{words}: {diagnostics}".rstrip(".: ")
    if was_started:
        return Exit(cause=Cause.LOST, at=at, message=message)
    if code in _CANNOT_RUN:
        why = next(
            reversed(re.findall(r"\S+: (?:not found|Permission denied|No such file[\w ]*)", diagnostics)), ""
        )
        message = f"its container needs bash, base64 and the cluster's python. {why}".strip()
    permanent = code in _CANNOT_RUN or _NO_IMAGE.search(diagnostics)
    return Exit(cause=Cause.REFUSED if permanent else Cause.TURNED_AWAY, at=at, message=message)


def _plain(diagnostics: str) -> str:
    return " ".join(_TIMESTAMPS.sub(" ", diagnostics).split())
