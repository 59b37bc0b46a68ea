"""The submit page: its two forms, their errors, and conversion between them."""

import subprocess
from pathlib import Path

import pytest
from django.core.files.uploadedfile import SimpleUploadedFile
from hypothesis import example, given, settings
from hypothesis import strategies as st

from dashboard.submit.job_forms import JobForm
from jobs.models import Job
from muster.specs.job import JobSpec
from muster.specs.limits import Limits
from muster.specs.yaml_parser import as_yaml, parse_document
from tests.support.documents import cluster, job

FORM = {
    "nonce": "n",
    "name": "resnet",
    "command": "echo a\r\necho b",
    "role0-name": "",
    "role0-replicas": "2",
    "role0-gpu": "1",
}
EVERY_KEY = """
name: all
queue: default
framework: pytorch
command: [python, -c, "print('a b')"]
setup: [uv, sync]
env: {V: 1.10, ON: on, EMPTY: "", SPACED: " x ", QUOTED: "'x'", LINES: "a\\nb", "#": "null"}
time_limit: 1h30m15s
on_time_limit: requeue
stop_signal: usr1
not_before: 2099-03-08T09:00Z
grace: 2m
gang: {timeout: 5m, on_timeout: fail}
preemption: never
nodes: [n-0, n-1]
roles:
  master:
  worker:
    replicas: 2
    max_replicas: 3
    resize_after: 1m
    resources: {gpu: 0.5, memory: 1234567890, fpga: 0}
    command: |
      echo one
      echo two
    env: {A: b}
    restart: on_failure
"""


@pytest.fixture
def pages(pool):
    return pool.admin.browser()


def test_the_form_becomes_a_job_once_however_often_it_is_sent(pool, pages):
    form = FORM | {
        "env": "# rates\r\nLR = 0.1\r\n\r\nexport TAG='a=b c'\r\n",
        "role0-memory": " 2 GiB ",
        "time_limit": "2h",
    }
    assert pages.post("/submit/", form).url == pages.post("/submit/", form).url
    spec = pool.admin.job(Job.objects.get().pk)["spec"]
    assert (spec["command"], spec["env"], spec["time_limit"]) == (
        "echo a\necho b",
        {"LR": "0.1", "TAG": "a=b c"},
        7200,
    )
    assert spec["roles"]["worker"]["resources"] == {"gpu": 1, "memory": 2 * 2**30}
    pages.post("/submit/", form | {"name": "edited"})
    assert Job.objects.count() == 2


@pytest.mark.parametrize(
    ("field", "typed", "status", "expected_text"),
    [
        ("role0-memory", "512m", 400, "Did you mean 512Mi?"),
        ("role0-replicas", "two", 400, "Write a whole number."),
        ("role0-gpu", "8", 422, "no node of the cluster lab has more than 4"),
        ("role0-gpu_model", "H100, A100,", 422, "No GPU of the cluster lab matches 'H100' or 'A100'"),
        ("role0-name", "my role", 400, "is not allowed here"),
        ("role0-more", "restrat: never", 400, "Did you mean 'restart'?"),
        ("role0-more", "resources: {gpu: 2}", 400, "'resources.gpu' is in its own field too."),
        ("more", "grace: [", 400, "Not valid YAML"),
        ("queue", "nowhere", 422, "There is no queue"),
        ("time_limit", "soon", 400, "is not a duration"),
        ("env", "LR 0.1", 400, "Write NAME=value"),
        ("env", "DATA=$HOME/data", 400, "DATA: Nothing expands '$HOME' here."),
        ("sweep", "LR=1..5", 400, "LR: '1..5' would be one value."),
        ("sweep", "LR=1,1", 400, "LR: '1' is given twice."),
        ("sweep", "LR=range(0)", 400, "LR: This range has no values."),
        ("sweep", "model.lr=1,2", 400, "cannot name a variable"),
        ("max_parallel", "0", 400, "greater than or equal to 1"),
        ("name", "", 400, "This is required."),
        ("command", " ", 400, "This is required"),
    ],
)
def test_an_error_stands_at_its_field_and_what_was_typed_is_kept(pages, field, typed, status, expected_text):
    response = pages.post("/submit/", FORM | {"workdir": "/keep/me", field: typed})
    form = response.context["form"]
    errors = form.roles[0].errors if field.startswith("role0") else form.errors
    assert response.status_code == status
    assert expected_text in errors[field.removeprefix("role0-")][0]
    assert typed in response.text
    assert "/keep/me" in response.text
    assert not Job.objects.exists()


def test_roles_are_added_and_removed_and_must_differ(pages):
    two = pages.post("/submit/", FORM | {"action": "add"}).context["form"]
    assert list(two.document()["roles"]) == ["worker", "master"]
    assert "Two roles have this name" in pages.post("/submit/", two.data | {"role1-name": "worker"}).text
    one_role = pages.post("/submit/", two.data | {"action": "remove role0"}).context["form"]
    assert one_role.document()["roles"] == {"master": {}}


def test_yaml_to_form_and_back_and_a_clone_lose_nothing(pool, pages):
    form = pages.post("/submit/", {"yaml": EVERY_KEY, "action": "form"}).context["form"]
    assert (form.text("env"), form.roles[1].text("gpu")) == (
        "V=1.10\nON=on\nEMPTY=\nSPACED=' x '\nQUOTED=\"'x'\"",
        "0.5",
    )
    assert form.text("command") == """["python", "-c", "print('a b')"]"""
    again = pages.post("/submit/", form.data | {"action": "yaml"}).context["form"].text("yaml")
    first = pool.admin.submit(EVERY_KEY)
    pages.post("/submit/", pages.get(f"/submit/?clone={first}").context["form"].data)
    copies = (
        first + 1,
        pool.admin.submit(again),
        pool.admin.submit(pages.get(f"/jobs/{first}/").context["document"]),
    )
    assert [pool.admin.job(copy)["spec"] for copy in copies] == [pool.admin.job(first)["spec"]] * 3


TEXT = st.text(
    st.characters(exclude_categories=["Cs"], exclude_characters="\0") | st.sampled_from(" \n\r'\"=#:~$,\\A["),
    max_size=8,
)


@given(command=TEXT, value=TEXT)
@example(command="\u2028", value="\x85")
@settings(deadline=None)
def test_any_text_survives_both_conversions(command, value):
    document = {
        "name": "x",
        "command": f"a{command}",
        "env": {"K": value},
        "sweep": {"grid": {"S": [value, f"{value}{command}x"], "T": [command]}, "max_parallel": "2"},
        "roles": {"w": {"env": {"L": value}}},
    }
    converted = parse_document(as_yaml(JobForm.showing(document).document()).encode(), Limits())
    assert JobSpec.parse(converted) == JobSpec.parse(document)


@pytest.mark.parametrize(
    ("typed", "expected_text"),
    [
        ("name: </textarea><b>\nroles: [", "Line 3"),
        ("- name: </textarea><b>\n- name: second", "The form holds one job."),
    ],
)
def test_yaml_that_cannot_become_a_form_is_kept_and_stays_text(pages, typed, expected_text):
    response = pages.post("/submit/", {"yaml": typed, "action": "form"})
    assert (response.status_code, response.context["on_yaml"], expected_text in response.text) == (
        400,
        True,
        True,
    )
    assert "name: &lt;/textarea&gt;&lt;b&gt;" in response.text


@pytest.mark.parametrize(
    ("encoding", "opens"), [("utf-8", True), ("utf-8-sig", True), ("utf-16", False), ("cp1252", False)]
)
def test_a_file_opens_as_it_was_saved(pages, encoding, opens):
    file = SimpleUploadedFile("job.yaml", "# café\r\nname: x\r\n".encode(encoding))
    response = pages.post("/submit/", FORM | {"action": "open", "file": file})
    if opens:
        assert response.context["form"].text("yaml") == "# café\nname: x\n"
    else:
        assert ("Save the file as UTF-8" in response.text, "resnet" in response.text) == (True, True)


def test_the_verdict_needs_no_name_or_command_and_stores_nothing(pool, pages):
    pool.run(job(gpu=4, time_limit="1h"), "running")
    for tasks, gpus, expected_text in (
        (1, 4, "Starts now."),
        (2, 4, "Estimated start"),
        (1, 5, "Can never fit."),
        (1, "x", "Not ready"),
    ):
        form = {"action": "preview", "role0-name": "", "role0-replicas": tasks, "role0-gpu": gpus}
        assert expected_text in pages.post("/submit/", form).text
    assert Job.objects.count() == 1


def test_a_clone_names_its_cluster_only_if_that_was_a_choice(make_pool):
    pool = make_pool(cluster("simulated"), cluster("simulated", name="far"))
    clones = (
        pool.admin.browser().get(f"/submit/?clone={pool.admin.submit(job(cluster=name))}")
        for name in (None, "far")
    )
    assert [clone.context["form"].text("cluster") for clone in clones] == ["", "far"]


def test_the_example_runs_for_a_user_with_several_queues_and_no_default(pool):
    pool.queues({"name": "a"}, {"name": "b"})
    pool.user("ada").browser().post("/submit/example/", {"nonce": "n"})
    assert Job.objects.get().queue.path == "root.a"


@pytest.mark.slow
@pytest.mark.parametrize("call", ["cli", "api"])
def test_the_equivalent_calls_work_in_a_shell(pages, shared_server, settings, needs, call):
    needs("curl", "Install curl.")
    settings.MUSTER_PUBLIC_URL, command = shared_server.url, "cat <<EOF\n$HOME `id` it's\nEOF"
    script = pages.post("/submit/", FORM | {"command": command, "name": call, "action": "preview"}).context[
        call
    ]
    path = f"{Path(shared_server.program[0]).parent}:{shared_server.env['PATH']}"
    env = {"PATH": path, "MUSTER_URL": shared_server.url, "MUSTER_TOKEN": shared_server.token}
    subprocess.run(["sh", "-c", script], env=env, check=True, capture_output=True)
    [submitted] = shared_server.client.jobs(search=call)
    assert shared_server.client.job(submitted.id).spec["command"] == command


@pytest.mark.parametrize(
    ("typed", "expected_text"),
    [
        ({"role0-gpu": "x"}, "<p>GPUs each: "),
        ({"role1-name": "ps", "role1-memory": "512m"}, "<p>Memory each (ps): "),
        ({"role0-name": "my role"}, "<p>Role (my role): "),
        ({"role0-more": "restart: x"}, "<p>Other keys of the role, as YAML: restart: "),
        ({"time_limit": "soon"}, "<p>Time limit: "),
        ({"sweep": "LR=1,1"}, "<p>Sweep: LR: "),
        ({"max_parallel": "2"}, "<p>Sweep: This is required."),
        ({"sweep": "LR=1,2", "max_parallel": "x"}, "<p>Jobs at once: "),
        ({"sweep": "A=1", "more": "sweep: {max_failed_jobs: x}"}, "as YAML: sweep.max_failed_jobs: "),
        ({"env": "MUSTER_ROLE=x"}, "Note: Environment: MUSTER_ROLE was dropped"),
        ({"yaml": "name: x\ncommand: ls\ntime_limit: soon\nroles: {w: }"}, "<p>time_limit: "),
    ],
)
def test_the_verdict_names_a_field_as_the_tab_does(pages, typed, expected_text):
    assert expected_text in pages.post("/submit/", FORM | typed | {"action": "preview"}).text


def test_the_server_refuses_a_large_file_and_keeps_the_form(pages):
    file = SimpleUploadedFile("weights.pt", b"#" * (Limits().document_size + 1))
    response = pages.post("/submit/", FORM | {"action": "open", "file": file})
    assert (response.status_code, response.context["form"].text("name")) == (413, "resnet")
    assert "weights.pt was not opened. The document is larger than 1 MiB" in response.text


def test_a_document_is_told_that_nothing_expands_its_variables(local_pool):
    ran = local_pool.run(job('echo "$DATA"', env={"DATA": "$HOME/data", "PRICE": "5$"}))
    assert local_pool.admin.log(ran["id"]) == "$HOME/data\n"
    assert ran["notes"] == ["env.DATA keeps $HOME as text. To expand it, set DATA in a shell command."]


def test_a_time_is_read_in_the_typists_zone_and_never_in_a_guessed_one(pages):
    form = FORM | {"not_before": "2099-03-08 09:00"}
    for zone in ("", "../x", "Nowhere"):
        assert "has no time zone" in pages.post("/submit/", form | {"zone": zone}).text
    pages.post("/submit/", form | {"zone": "Asia/Tokyo"})
    assert Job.objects.get().not_before.isoformat() == "2099-03-08T00:00:00+00:00"


def test_a_repeated_submit_with_a_relative_time_gives_the_same_job(clock, pages):
    for _ in range(2):
        assert pages.post("/submit/", FORM | {"not_before": "+2h", "zone": "UTC"}).status_code == 302
        clock.advance("5s")
    assert Job.objects.count() == 1
