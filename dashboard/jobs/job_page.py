"""The page of one job, its buttons, and the views for its log and output files."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from django.contrib import messages
from django.http import HttpRequest, HttpResponse, HttpResponseBase, StreamingHttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.http import require_POST

from accounts.models import User
from api.attachment_response import download
from control.admission.job_edits import edit_job
from control.execution.outputs import list_outputs, remove_outputs
from control.execution.task_streams import submitter_for_streams
from control.previews.wait_explanation import recently_explained_job
from dashboard.common.live_parts import live, outsiders_together
from dashboard.common.page_helpers import is_refetch, page, parse_query, refusal_page, render_live
from dashboard.jobs.job_charts import timeline, usage_charts
from dashboard.jobs.metric_charts import metric_chart
from dashboard.submit.job_forms import typed_document
from jobs.access import Viewer, find_job
from jobs.lifecycle.holds import hold_job, may_release, release_job
from jobs.lifecycle.idle_jobs import extend_job
from jobs.logs.reader import choose_task, whole_log
from jobs.logs.search import search_attempt
from jobs.models import Job
from jobs.queries import metrics
from jobs.queries.describe import describe_event, describe_job, with_tasks_of
from jobs.queries.readings import HistoryQuery, usage_history
from muster.specs import replies
from muster.specs.errors import Problem, Refusal
from muster.specs.streams import exec_command
from muster.specs.yaml_parser import as_yaml

MOST_TASKS = 64
MOST_CELLS = 1000
MOST_TABS = 8
MOST_EVENTS = 100
MOST_FILES = 100
MOST_METRICS = 12
_EDITABLE = {"priority": "Priority", "queue": "Queue", "time_limit": "Time limit"}


@page
@live(lambda job_id: outsiders_together(find_job(job_id).owner_id))
def job_page(request: HttpRequest, user: User, job_id: int) -> HttpResponse:
    viewer, refetch = Viewer(user), is_refetch(request)
    # The first load leaves out the start estimate, and the first update brings it. An estimate runs the
    # scheduler, and so takes longer the larger the pool is.
    row, job = recently_explained_job(job_id, viewer) if refetch else _as_stored(job_id, viewer)
    trusted, attempt = viewer.manages(row), _chosen_attempt(request, job)
    tasks = with_tasks_of(attempt.number if attempt else None, row, job, viewer).tasks
    log = _chosen_log(request, job, attempt, tasks) if attempt and tasks else None
    task = choose_task(row, log["task"], log["attempt"]) if log else None
    latest = row.events.select_related("actor").order_by("-pk")[:MOST_EVENTS]
    context = {
        "job": job,
        "trusted": trusted,
        "reads_metrics": trusted and not row.simulated and not row.workload,
        "administers": viewer.administers(job.queue),
        "may_rerun": row.owner_id == user.pk and job.finished and not (row.workload or row.arrival),
        "may_release": row.held_by and may_release(row, viewer),
        "awaits_outlook": job.waiting and not refetch and not job.held_by,
        "tasks": sorted(tasks, key=lambda task: task.state != "failed")[:MOST_TASKS],
        "task_count": len(tasks),
        "elastic": row.job_class.elastic_role,
        "named_nodes": row.job_class.nodes,
        "requeues": trusted and row.spec.on_time_limit == "requeue",
        "cells": tasks[:MOST_CELLS],
        "task_states": dict(Counter(task.state for task in tasks)),
        "started": sum(task.state != "starting" for task in job.tasks),
        "timeline": timeline(job),
        "events": [describe_event(event, trusted=trusted) for event in reversed(latest)],
        "log": log,
        "log_expired": task and task.log.expired,
        "ports": [(task.name, *port) for task in job.tasks for port in task.ports.items()][:MOST_TABS],
        "exec_command": _exec_command(row, job, user, log["task"]) if log else None,
        "after": row.spec.earlier_ids if trusted else [],
        **({"metrics": _metrics(request, row), "links": metrics.links_of(row)} if trusted else {}),
        **(_usage(request, row, job, log) if log else {}),
    }
    if trusted and not refetch:
        context["document"] = as_yaml(typed_document(row.spec))
        if task and (text := request.GET.get("find", "")):
            context["search"] = search_attempt(task, text, resume_at=request.GET.get("resume") or None)
    return render_live(request, "jobs/job.html", context)


def _exec_command(row: Job, job: replies.Job, user: User, shown_task: str) -> str | None:
    """For the job's owner, while the task whose log is shown runs on a cluster that can be entered."""
    running = (task.name for task in job.tasks if task.state == "running")
    if row.owner_id != user.pk or job.state == "stopping" or shown_task not in running:
        return None
    try:
        submitter_for_streams(row, user)
    except Refusal:
        return None
    return exec_command(job.id, shown_task, is_only_task=len(job.tasks) == 1)


def _as_stored(job_id: int, viewer: Viewer) -> tuple[Job, replies.Job]:
    return (row := find_job(job_id)), describe_job(row, viewer)


def _usage(request: HttpRequest, row: Job, job: replies.Job, log: dict[str, Any]) -> dict[str, Any]:
    task = log["task"] if request.GET.get("task") == log["task"] else None
    history = usage_history(row, HistoryQuery(task=task, attempt=log["attempt"]))
    return {"history": history, "charts": usage_charts(job, history), "charted_task": task}


def _metrics(request: HttpRequest, row: Job) -> dict[str, Any]:
    if not (readings := metrics.readings_of([row])):
        return {}
    names = metrics.names_in([row])
    shown = metrics.metrics_of(row, names if request.GET.get("metrics") == "all" else names[:MOST_METRICS])
    charts = {name: metric_chart(name, {row.pk: metric.curve}) for name, metric in shown.items()}
    return {
        "charts": [(shown[name], chart, [(chart.lines[0], "")]) for name, chart in charts.items()],
        "count": len(names),
        "notes": readings[row.pk].notes,
        "outdated": metrics.count_outdated([row], readings),
    }


def _chosen_attempt(request: HttpRequest, job: replies.Job) -> replies.Attempt | None:
    """The attempt named in the URL, or else the latest."""
    named = (attempt for attempt in job.attempts if str(attempt.number) == request.GET.get("attempt"))
    return next(named, job.attempts[-1] if job.attempts else None)


def _chosen_log(
    request: HttpRequest, job: replies.Job, attempt: replies.Attempt, tasks: list[replies.Task]
) -> dict[str, Any]:
    """The log of the task named in the URL, or else of the task that ended the attempt, or else the first."""
    names, numbers = [task.name for task in tasks], [listed.number for listed in job.attempts]
    blamed = attempt.reason.split() if attempt.outcome != "succeeded" else []
    task = next(name for name in (request.GET.get("task"), *blamed, names[0]) if name in names)
    return {
        "task": task,
        "attempt": attempt.number,
        "tasks": dict.fromkeys([*names[:MOST_TABS], task]),
        "attempts": dict.fromkeys([*numbers[-MOST_TABS:], attempt.number]),
    }


def _button_view(act: Callable[[HttpRequest, int, Viewer], object]) -> Callable[..., HttpResponseBase]:
    """A POST view that runs `act`. If the job's state no longer allows it, the job's page says so."""

    @require_POST
    @page
    def view(request: HttpRequest, user: User, job_id: int) -> HttpResponse:
        try:
            act(request, job_id, Viewer(user))
        except Refusal as refusal:
            if refusal.status in (403, 404):
                raise
            messages.error(request, str(refusal))
        return redirect("job", job_id)

    return view


hold = _button_view(lambda _, job_id, viewer: hold_job(job_id, viewer))
release = _button_view(lambda _, job_id, viewer: release_job(job_id, viewer))
extend = _button_view(lambda _, job_id, viewer: extend_job(job_id, viewer))
remove = _button_view(
    lambda request, job_id, viewer: remove_outputs(job_id, request.POST.get("path"), viewer)
)


@require_POST
@page
def edit(request: HttpRequest, user: User, job_id: int) -> HttpResponse:
    """Apply the Edit form. static/js/job_edit.js sends it, and shows a refusal inside the form."""
    typed = {key: text for key in _EDITABLE if (text := request.POST.get(key, "").strip())}
    try:
        edit_job(job_id, typed, Viewer(user))
    except Refusal as refusal:
        labelled = (
            Problem(_EDITABLE.get(problem.field, ""), problem.message) for problem in refusal.problems
        )
        return refusal_page(request, type(refusal)(*labelled))
    return HttpResponse(status=204)


@page
def download_log(request: HttpRequest, user: User, job_id: int) -> StreamingHttpResponse:
    job, query = Viewer(user).managed_job(job_id, to="read the logs of"), parse_query(request, HistoryQuery)
    task = choose_task(job, query.task, query.attempt)
    name = f"job-{job_id}-attempt-{task.attempt.number}-{task.name}" if task else f"job-{job_id}"
    pages = whole_log(task.log) if task else ()
    return download(map(str.encode, pages), f"{name}.log", "text/plain; charset=utf-8")


@page
def outputs(request: HttpRequest, user: User, job_id: int) -> HttpResponse:
    context: dict[str, Any] = {"job_id": job_id}
    (viewer := Viewer(user)).managed_job(job_id, to="read the outputs of")
    try:
        files = list_outputs(job_id, viewer, MOST_FILES + 1)
        context |= {"files": files[:MOST_FILES], "more": len(files) > MOST_FILES}
    except Refusal as refusal:
        context["problem"] = str(refusal)
    return render(request, "jobs/outputs.html", context)
