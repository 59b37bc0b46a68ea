from typing import Any

import yaml
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.views.decorators.http import require_POST

from accounts.models import User
from control.explaining import explained_job
from dashboard.pages import is_refetch, page, render_live
from jobs.access import Viewer, cancel_job
from jobs.describe import describe_event
from jobs.holds import hold_job, may_release, release_job
from muster.specs import replies
from muster.specs.job import JobSpec
from muster.specs.quantities import MEMORY, format_bytes, parse_bytes

MOST_TASKS = 200
MOST_TABS = 8
MOST_EVENTS = 100


@page
def job_page(request: HttpRequest, user: User, job_id: int) -> HttpResponse:
    row, job = explained_job(job_id, viewer := Viewer(user))
    trusted = viewer.manages(row)
    latest = row.events.select_related("actor").order_by("-pk")[:MOST_EVENTS]
    context = {
        "job": job,
        "trusted": trusted,
        "may_release": row.held_by and may_release(row, viewer),
        "tasks": sorted(job.tasks, key=lambda task: task.state != "failed")[:MOST_TASKS],
        "events": [describe_event(event, trusted=trusted) for event in reversed(latest)],
        "log": _chosen_log(request, job),
        "document": _as_yaml(row.spec) if trusted and not is_refetch(request) else "",
    }
    return render_live(request, "jobs/job.html", context)


@require_POST
@page
def cancel(request: HttpRequest, user: User, job_id: int) -> HttpResponse:
    cancel_job(job_id, Viewer(user))
    return redirect("job", job_id)


@require_POST
@page
def hold(request: HttpRequest, user: User, job_id: int) -> HttpResponse:
    hold_job(job_id, Viewer(user))
    return redirect("job", job_id)


@require_POST
@page
def release(request: HttpRequest, user: User, job_id: int) -> HttpResponse:
    release_job(job_id, Viewer(user))
    return redirect("job", job_id)


def _chosen_log(request: HttpRequest, job: replies.Job) -> dict[str, Any] | None:
    """The one in the URL, or else that of the task which failed the job, or else the first."""
    if not job.tasks:
        return None
    names, numbers = [task.name for task in job.tasks], [str(attempt.number) for attempt in job.attempts]
    blamed = job.reason.partition(" ")[0] if job.state != "succeeded" else None
    task = next(name for name in (request.GET.get("task"), blamed, names[0]) if name in names)
    attempt = next(number for number in (request.GET.get("attempt"), numbers[-1]) if number in numbers)
    return {
        "task": task,
        "attempt": attempt,
        "tasks": dict.fromkeys([*names[:MOST_TABS], task]),
        "attempts": dict.fromkeys([*numbers[-MOST_TABS:], attempt]),
    }


def _as_yaml(spec: JobSpec) -> str:
    data = spec.model_dump(mode="json", exclude_defaults=True)
    for role in data["roles"].values():
        memory = role.get("resources", {}).get(MEMORY)
        # The text can be submitted again, so a rounded amount will not do.
        if memory and parse_bytes(format_bytes(memory)) == memory:
            role["resources"][MEMORY] = format_bytes(memory)
    return yaml.safe_dump(data, sort_keys=False, allow_unicode=True, width=float("inf"))
