"""What every page shares."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from django.contrib.auth.views import redirect_to_login
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.views.decorators.cache import never_cache

from accounts.models import User
from clusters.models import Cluster
from muster.specs.errors import Refusal


def page(view: Callable[..., HttpResponse]) -> Callable[..., HttpResponse]:
    """The view gets the signed-in user after the request, and a refusal becomes a page."""

    @wraps(view)
    def guarded(request: HttpRequest, **arguments: Any) -> HttpResponse:
        if not isinstance(request.user, User):
            # A redirect would be followed, and the sign-in form swapped into the middle of the page.
            return (
                HttpResponse(status=401)
                if is_refetch(request)
                else redirect_to_login(request.get_full_path())
            )
        try:
            return view(request, request.user, **arguments)
        except Refusal as refusal:
            return render(request, "refused.html", {"problems": refusal.problems}, status=refusal.status)

    return never_cache(guarded)


def is_refetch(request: HttpRequest) -> bool:
    return "HX-Request" in request.headers


def render_live(request: HttpRequest, template: str, context: dict[str, Any]) -> HttpResponse:
    """One URL serves the page, or only its live part."""
    return render(request, f"{template}#live" if is_refetch(request) else template, context)


def simulated_clusters(request: HttpRequest) -> dict[str, Any]:
    return {"simulated_clusters": Cluster.objects.filter(active=True, simulated=True)}
