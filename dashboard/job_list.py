import re

from django.core.paginator import Paginator
from django.http import HttpRequest, HttpResponse

from accounts.models import User
from dashboard.pages import page, render_live
from jobs.access import Viewer
from jobs.describe import summarize_job
from jobs.search import JobFilters

ROWS = 50
_VIEWS = {"All": "", "Waiting": "queued,reserving", "Active": "starting,running,stopping", "Failed": "failed"}


@page
def job_list(request: HttpRequest, user: User) -> HttpResponse:
    filters = JobFilters.parse({key: request.GET.get(key) for key in JobFilters.model_fields})
    shown = Paginator(filters.matching(), ROWS).get_page(request.GET.get("page"))
    # While the pointer or the focus is in the table, the page asks for the rows that it already has.
    held = re.findall(r"[0-9]{1,18}", request.headers.get("Muster-Rows", ""))[:ROWS]
    rows, viewer = JobFilters().matching().filter(pk__in=held) if held else shown, Viewer(user)
    context = {
        "jobs": [summarize_job(job, viewer) for job in rows],
        "page": shown,
        "filters": filters,
        "filtered": filters != JobFilters(),
        "views": _VIEWS,
    }
    return render_live(request, "jobs/list.html", context)
