"""For editors, which fetch them without a token."""

from django.http import HttpRequest, JsonResponse
from django.views.decorators.http import require_safe

from muster.specs.schemas import job_schema, queues_schema


@require_safe
def of_a_job(request: HttpRequest) -> JsonResponse:
    return JsonResponse(job_schema())


@require_safe
def of_the_queues(request: HttpRequest) -> JsonResponse:
    return JsonResponse(queues_schema())
