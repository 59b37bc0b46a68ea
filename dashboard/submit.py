import hashlib
import json

from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.http import require_POST

from accounts.models import User
from control.submit import submit
from dashboard.forms import DocumentForm, FieldsForm, YamlForm
from dashboard.pages import page
from muster.specs.errors import Refusal
from muster.specs.queue_paths import DEFAULT_QUEUE
from queues.tree import QueueTree, default_among

# It needs only a shell, and so little room that it starts beside anything.
EXAMPLE = """\
name: hello
{queue}command: |
  echo "Hello from task $MUSTER_ROLE-$MUSTER_INDEX. The gang is $MUSTER_HOSTS"
  sleep 1; echo "step 1 of 3"
  sleep 1; echo "step 2 of 3"
  sleep 1; echo "step 3 of 3"
roles:
  worker:
    replicas: 2
    resources: {{cpu: 100m, memory: 32Mi}}
"""


@page
def submit_page(request: HttpRequest, user: User) -> HttpResponse:
    if request.method != "POST":
        return _show(request, user)
    return _submit(request, user, (YamlForm if "yaml" in request.POST else FieldsForm)(request.POST))


@require_POST
@page
def run_example(request: HttpRequest, user: User) -> HttpResponse:
    example = _example(QueueTree.load().open_to(user))
    return _submit(request, user, YamlForm({"yaml": example, "nonce": request.POST.get("nonce")}))


def _example(queues: list[str]) -> str:
    needs_naming = queues and not default_among(queues)
    return EXAMPLE.format(queue=f"queue: {queues[0]}\n" if needs_naming else "")


def _submit(request: HttpRequest, user: User, form: DocumentForm) -> HttpResponse:
    if not form.is_valid():
        return _show(request, user, form, status=400)
    try:
        # Someone who goes back, edits the form and sends it again means a new job.
        key = hashlib.sha256(json.dumps(form.cleaned_data).encode()).hexdigest()
        jobs = submit(form.document(), user, idempotency_key=key)
    except Refusal as refusal:
        form.show(refusal)
        return _show(request, user, form, status=refusal.status)
    return redirect("job", jobs[0].pk) if len(jobs) == 1 else redirect("jobs")


def _show(
    request: HttpRequest, user: User, sent: DocumentForm | None = None, status: int = 200
) -> HttpResponse:
    queues = QueueTree.load().open_to(user)
    fields = sent if isinstance(sent, FieldsForm) else FieldsForm(initial={"queue": DEFAULT_QUEUE})
    fields.offer_queues(queues)
    text = sent if isinstance(sent, YamlForm) else YamlForm(initial={"yaml": _example(queues)})
    context = {"form": fields, "yaml_form": text, "on_yaml": text is sent}
    return render(request, "jobs/submit.html", context, status=status)
