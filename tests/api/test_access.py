"""Every route, as each kind of caller."""

import pytest

from api.urls import urlpatterns
from tests.documents import archive, cluster, job
from tests.pool import Caller

CALLERS = ("nobody", "deactivated", "outsider", "teammate", "owner", "lead", "admin")
ANYONE, SIGNED_IN = set(CALLERS), set(CALLERS[2:])
TEAM, MANAGERS, ADMINS = set(CALLERS[3:]), set(CALLERS[4:]), set(CALLERS[5:])
SELF, SITE_ADMIN = {"owner", "admin"}, {"admin"}
TREE = {"name": "team", "submitters": "@team", "admins": "lead", "queues": [{"name": "a"}]}

ROUTES = [
    ("GET", "jobs/", None, SIGNED_IN),
    ("POST", "jobs/", job(queue="team.a"), TEAM),
    ("GET", "jobs/<int:job_id>/", None, SIGNED_IN),
    ("GET", "jobs/<int:job_id>/events/", None, SIGNED_IN),
    ("GET", "jobs/<int:job_id>/logs/", None, MANAGERS),
    ("POST", "jobs/<int:job_id>/cancel/", None, MANAGERS),
    ("POST", "jobs/preview/", job(queue="team.a"), TEAM),
    ("POST", "jobs/<int:job_id>/hold/", None, MANAGERS),
    ("POST", "jobs/<int:job_id>/release/", None, MANAGERS),
    ("POST", "jobs/<int:job_id>/extend/", None, MANAGERS),
    ("GET", "jobs/<int:job_id>/usage/", None, SIGNED_IN),
    ("GET", "usage/", None, SIGNED_IN),
    ("PATCH", "jobs/<int:job_id>/", {"priority": 3}, ADMINS),
    ("POST", "nodes/<str:name>/drain/", None, SITE_ADMIN),
    ("POST", "nodes/<str:name>/resume/", None, SITE_ADMIN),
    ("GET", "queues/", None, SIGNED_IN),
    ("GET", "queues/<str:path>/", None, SIGNED_IN),
    ("PATCH", "queues/<str:path>/", {"max_jobs": 1}, ADMINS),
    ("GET", "queue-tree/", None, SIGNED_IN),
    ("PUT", "queue-tree/", {"queues": [TREE]}, ADMINS),
    ("GET", "queue-changes/", None, SIGNED_IN),
    ("GET", "clusters/", None, SIGNED_IN),
    ("GET", "nodes/", None, SIGNED_IN),
    ("GET", "health/", None, ANYONE - {"deactivated"}),
    ("GET", "schema/", None, ANYONE - {"deactivated"}),
    ("GET", "docs/", None, ANYONE - {"deactivated"}),
    ("GET", "me/", None, SIGNED_IN),
    ("GET", "users/", None, SITE_ADMIN),
    ("POST", "users/", {"username": "new"}, SITE_ADMIN),
    ("GET", "users/<str:username>/", None, SELF),
    ("PATCH", "users/<str:username>/", {"password": "a long password"}, SELF),
    ("PATCH", "users/<str:username>/", {"is_admin": True}, SITE_ADMIN),
    ("PATCH", "users/<str:username>/", {"groups": ["leads"]}, SITE_ADMIN),
    ("GET", "users/<str:username>/tokens/", None, SELF),
    ("POST", "users/<str:username>/tokens/", None, SELF),
    ("DELETE", "users/<str:username>/tokens/<str:token_id>/", None, SELF),
    ("POST", "users/<str:username>/sign-in-link/", None, SELF),
    ("POST", "users/<str:username>/cli-login/", None, SITE_ADMIN),
    ("GET", "jobs/<int:job_id>/outputs/", None, MANAGERS),
    ("GET", "jobs/<int:job_id>/outputs/<path:path>", None, MANAGERS),
    ("GET", "jobs/<int:job_id>/outputs.tar", None, MANAGERS),
    ("GET", "sweeps/", None, SIGNED_IN),
    ("GET", "sweeps/<int:sweep_id>/", None, SIGNED_IN),
    ("POST", "sweeps/<int:sweep_id>/cancel/", None, MANAGERS),
    ("POST", "sweeps/<int:sweep_id>/rerun/", None, {"owner"}),
    ("GET", "limits/", None, SIGNED_IN),
    ("POST", "uploads/", archive({"a": "b"}), SIGNED_IN),
    ("POST", "uploads/missing/", {"sha256": []}, SIGNED_IN),
    ("GET", "attempt/code/", None, set()),
    ("GET", "secrets/", None, SIGNED_IN),
    ("PUT", "secrets/<str:name>/", {"value": "abc"}, SIGNED_IN),
    ("DELETE", "secrets/<str:name>/", None, SIGNED_IN),
    ("GET", "notifications/", None, SIGNED_IN),
    ("POST", "notifications/read/", None, SIGNED_IN),
    ("POST", "notifications/test/", None, SIGNED_IN),
    ("GET", "notifications/settings/", None, SIGNED_IN),
    ("PATCH", "notifications/settings/", {"kinds": []}, SIGNED_IN),
    ("GET", "schema/job.json", None, ANYONE),
    ("GET", "schema/queues.json", None, ANYONE),
]
# What those who are let in are told here, where the cluster is simulated and nobody has a secret.
LET_IN_BUT = {"/outputs": 404, "cli-login": 409, "DELETE secrets": 404}


@pytest.fixture
def people(pool):
    pool.queues(TREE)
    people = {name: pool.user(name, "team") for name in ("owner", "teammate", "deactivated")}
    pool.admin.ok("PATCH", "users/deactivated/", {"is_active": False})
    return (
        people
        | {name: pool.user(name) for name in ("outsider", "lead")}
        | {"nobody": Caller(None), "admin": pool.admin}
    )


def test_every_route_is_in_the_table():
    assert {str(route.pattern) for route in urlpatterns} - {""} == {route for _, route, _, _ in ROUTES}


@pytest.mark.parametrize(
    ("method", "route", "body", "allowed"), ROUTES, ids=[f"{r[0]} {r[1]}" for r in ROUTES]
)
def test_who_may_call_what(pool, people, method, route, body, allowed):
    route = route.replace("<int:job_id>", str(people["owner"].submit(job())))
    if "<int:sweep_id>" in route:
        [swept] = people["owner"].ok("POST", "jobs/", job(sweep={"grid": {"A": 1}}))
        route = route.replace("<int:sweep_id>", str(swept["sweep"]))
    let_in = [status for part, status in LET_IN_BUT.items() if part in f"{method} {route}"] or (200, 201, 204)
    if route.endswith("extend/"):
        pool.settle()
    route = route.replace("<str:name>", "n-0" if "nodes" in route else "A").replace("<path:path>", "a")
    for node in ("n-0", "n-1"):
        pool.admin.ok("POST", f"nodes/{node}/drain/")
    route = route.replace("<str:path>", "team.a").replace("<str:username>", "owner")
    pool.schedule()
    for name in CALLERS:
        token_id = pool.admin.ok("POST", "users/owner/tokens/")["id"]
        status = people[name].request(method, route.replace("<str:token_id>", token_id), body).status_code
        assert status in (
            let_in if name in allowed else (403,) if name in SIGNED_IN or not allowed else (401,)
        ), name


def test_only_those_who_may_read_the_logs_see_the_spec_and_the_error(pool, people):
    job_id = people["owner"].submit(job("echo KeyError: s3cret; exit 3", env={"KEY": "s3cret"}))
    pool.reach(job_id, "failed")
    for name in SIGNED_IN:
        pages = people[name].browser()
        routes = [
            "/api/v1/jobs/",
            f"/api/v1/jobs/{job_id}/",
            f"/api/v1/jobs/{job_id}/events/",
            "/jobs/",
            f"/jobs/{job_id}/",
            f"/jobs/{job_id}/?find=KeyError",
            f"/submit/?clone={job_id}",
        ]
        assert ["s3cret" in pages.get(route).text for route in routes] == [name in MANAGERS] * 7, name
        assert "s3cret" not in pages.get("/").text or name == "owner"
        assert pages.get(f"/jobs/{job_id}/log/").status_code == (200 if name in MANAGERS else 403)
    seen = people["teammate"].job(job_id)
    assert (seen["reason"], seen["spec"]) == ("worker-0 exited with code 3.", None)


def test_a_local_cluster_takes_only_admins_jobs_unless_it_trusts_users(make_pool):
    pool = make_pool(cluster("local"))
    assert "trust_users: true" in pool.user("ada").refused(403, "POST", "jobs/", job())
    assert pool.admin.submit(job())


def test_a_pages_cookie_reads_the_api_but_cannot_write(pool):
    pages = pool.admin.browser()
    assert pages.get("/api/v1/jobs/").status_code == 200
    assert pages.post("/api/v1/jobs/", job(), content_type="application/json").status_code == 401


def test_only_admins_get_the_health_checks(pool, people):
    pool.schedule()
    assert people["nobody"].get("health/") == people["lead"].get("health/") == {"status": "ok"}
    assert {"scheduler", "cluster:lab", "invariants"} <= {
        one["name"] for one in pool.admin.get("health/")["checks"]
    }


@pytest.mark.parametrize("header", ["Bearer", "Bearer wrong", "Bearer a b", "Bearer \xff\xfe", "Basic YTpi"])
def test_a_bad_token_gets_401_and_advice(pool, header):
    assert "Bearer TOKEN" in Caller(None).refused(401, "GET", "jobs/", headers={"Authorization": header})
