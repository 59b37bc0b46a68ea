import pytest
from django.test import Client

from jobs.models import Job
from tests.documents import job

FORM = {"nonce": "n", "name": "resnet", "command": "echo a\r\necho b", "replicas": "2", "gpu": "1"}


@pytest.fixture
def pages(pool):
    return pool.admin.browser()


def test_the_form_becomes_a_job_once_however_often_it_is_sent(pool, pages):
    form = FORM | {
        "env": "# rates\r\nLR = 0.1\r\n\r\nexport TAG='a=b c'\r\n",
        "memory": " 2 GiB ",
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
    ("field", "typed", "status", "said"),
    [
        ("memory", "512m", 400, "Did you mean 512Mi?"),
        ("replicas", "two", 400, "Write a whole number."),
        ("gpu", "8", 422, "no node of the cluster lab has more than 4"),
        ("time_limit", "soon", 400, "is not a duration"),
        ("env", "LR 0.1", 400, "Write NAME=value"),
        ("name", "", 400, "This is required."),
        ("command", " ", 400, "The command is empty."),
    ],
)
def test_an_error_stands_at_its_field_and_what_was_typed_is_kept(pages, field, typed, status, said):
    response = pages.post("/submit/", FORM | {"workdir": "/keep/me", field: typed})
    assert response.status_code == status
    assert said in response.context["form"].errors[field][0]
    assert typed in response.text
    assert "/keep/me" in response.text
    assert not Job.objects.exists()


def test_bad_yaml_is_kept_and_stays_text(pages):
    response = pages.post("/submit/", {"nonce": "n", "yaml": "name: </textarea><b>\nroles: ["})
    assert (response.status_code, response.context["on_yaml"]) == (400, True)
    assert "name: &lt;/textarea&gt;&lt;b&gt;" in response.text
    assert "Line 3" in response.text


def test_the_example_runs_for_a_user_with_several_queues_and_no_default(pool):
    pool.queues({"name": "a"}, {"name": "b"})
    pool.user("ada").browser().post("/submit/example/", {"nonce": "n"})
    assert Job.objects.get().queue.path == "root.a"


def test_empty_says_which_kind(pool, pages):
    assert "Run the example" in pages.get("/jobs/").text
    pool.admin.submit(job())
    assert "No jobs match" in pages.get("/jobs/?search=nothing").text
    assert "Did you mean" in pages.get("/jobs/?state=runing").text


def test_the_job_page_opens_on_the_log_of_the_task_that_failed(pool, pages):
    roles = {"a": {"command": "sleep 1000"}, "b": {"command": "exit 1"}}
    job_id = pool.run({"name": "x", "roles": roles}, "failed")["id"]
    assert pages.get(f"/jobs/{job_id}/").context["log"]["task"] == "b-0"
    assert pages.get(f"/jobs/{job_id}/?task=a-0&attempt=x").context["log"]["task"] == "a-0"


def test_the_document_on_the_job_page_can_be_submitted_again(pool, pages):
    first = pool.admin.submit(job("a\nb", memory=1234567890, env={"V": "1.10", "E": ""}, time_limit="90m"))
    again = pool.admin.submit(pages.get(f"/jobs/{first}/").context["document"])
    assert pool.admin.job(again)["spec"] == pool.admin.job(first)["spec"]


@pytest.mark.parametrize("url", ["/jobs/", "/jobs/{id}/", "/submit/"])
def test_pages_need_a_sign_in_and_say_that_the_cluster_is_simulated(pool, pages, url):
    url = url.format(id=pool.admin.submit(job()))
    assert Client().get(url).url == f"/sign-in/?next={url}"
    assert Client().get(url, headers={"HX-Request": "true"}).status_code == 401
    assert "is simulated" in pages.get(url).text


def test_cancel_needs_the_right_to_it_and_a_csrf_token(pool, pages):
    job_id = pool.admin.submit(job())
    url, forged = f"/jobs/{job_id}/cancel/", Client(enforce_csrf_checks=True)
    forged.cookies = pages.cookies
    assert (pool.user("eve").browser().post(url).status_code, forged.post(url).status_code) == (403, 403)
    assert (pages.get(url).status_code, pool.admin.job(job_id)["state"]) == (405, "queued")
    pages.post(url)
    assert pool.admin.job(job_id)["state"] == "cancelled"


def test_the_form_takes_gpu_models_and_a_preemption_mode(make_pool):
    pool = make_pool(
        {
            "name": "lab",
            "submitter": "simulated",
            "nodes": [{"name": "n", "resources": {"gpu": 1}, "gpu_model": "A100"}],
        }
    )
    fields = {"nonce": "1", "name": "x", "command": "true", "gpu": "0.5", "preemption": "anytime"}
    assert pool.admin.browser().post("/submit/", fields | {"gpu_model": "H100, A100,"}).status_code == 302
    spec = pool.admin.job(1)["spec"]
    assert (spec["roles"]["worker"]["gpu_model"], spec["preemption"]) == (["H100", "A100"], "anytime")
    refused = pool.admin.browser().post("/submit/", fields | {"gpu_model": "H100"})
    assert "No GPU of the cluster lab matches" in refused.context["form"].errors["gpu_model"][0]
