"""Back ends that fail, workers that freeze, and edits that race with a pass."""

from datetime import timedelta

import pytest
from django.db import IntegrityError, transaction
from django.utils import timezone

import bus
from clusters.models import Cluster
from control import tasks
from control.execution import call_batches, driver, orphans
from control.execution.call_batches import BATCH
from control.leases import HeldLease
from control.maintenance.invariants import violations
from control.models import LastPass
from control.scheduling import passes as scheduling
from jobs.models import Allocation, Attempt, Job, Task
from muster.specs.errors import Conflict, Malformed
from muster.submitters.protocol import Refused, TaskReport, TurnedAway, Unreachable
from tests.support.documents import cluster, job


def raising(error):
    def fail(*_):
        raise error

    return fail


def failing_checks(pool):
    response = pool.admin.request("GET", "health/")
    failing = {check["name"]: check["detail"] for check in response.json()["checks"] if not check["ok"]}
    assert response.status_code == (503 if failing else 200)
    return failing


@pytest.fixture(autouse=True)
def repeat_at_once(monkeypatch):
    monkeypatch.setattr(driver, "REPEAT", timedelta())


@pytest.fixture
def during_plan(monkeypatch):
    """Do something once, between a pass's snapshot and its commit. Returns the snapshots planned."""

    def arrange(meddle):
        plan, snapshots = scheduling.plan, []

        def planning(snapshot):
            snapshots.append(snapshot)
            if len(snapshots) == 1:
                meddle()
            return plan(snapshot)

        monkeypatch.setattr(scheduling, "plan", planning)
        return snapshots

    return arrange


def test_an_unreachable_back_end_is_not_an_exit(pool, monkeypatch):
    running = pool.run(job(gpu=1), "running")["id"]
    with monkeypatch.context() as outage:
        outage.setattr(pool.submitter, "observe", raising(Unreachable("no route")))
        pool.observe()
        waiting = pool.admin.submit(job())
        pool.step()
        assert (pool.admin.job(running)["state"], pool.used()["gpu"]) == ("running", 1)
        assert pool.admin.job(waiting)["waiting"]["blockers"][0]["kind"] == "cluster_down"
        assert "no route" in failing_checks(pool)["cluster:lab"]
    pool.reach(waiting, "running")
    assert (len(pool.admin.job(running)["attempts"]), failing_checks(pool)) == (1, {})


@pytest.mark.parametrize("call", ["start", "stop", "forget", "logs"])
def test_a_call_that_fails_is_repeated(pool, monkeypatch, call):
    real, failures = getattr(pool.submitter, call), [Unreachable("timed out")] * 2
    monkeypatch.setattr(pool.submitter, call, lambda *a: raising(failures.pop())() if failures else real(*a))
    job_id = pool.run(job("echo hi; sleep 1000", gpu=1), "running")["id"]
    pool.admin.cancel(job_id)
    pool.until(lambda: Attempt.objects.get().cleaned)
    assert (failures, pool.used(), pool.admin.log(job_id)) == ([], {}, "hi\n")


def test_a_refusal_fails_the_job_in_the_back_ends_words(pool, monkeypatch):
    monkeypatch.setattr(pool.submitter, "start", raising(Refused("the image is invalid")))
    failed = pool.run(job(retries=3), "failed")
    assert failed["reason"] == "The cluster refused to start it: the image is invalid"
    assert (len(failed["attempts"]), pool.used()) == (1, {})


def test_a_job_that_has_run_outlasts_refusals_but_not_for_ever(pool, monkeypatch):
    monkeypatch.setattr("jobs.lifecycle.attempts.MOST_REFUSALS", 2)
    job_id = pool.run(job("sleep 0.5; exit 1", retries=1), "running")["id"]
    monkeypatch.setattr(pool.submitter, "start", raising(Refused("the registry's login has expired")))
    attempts = pool.reach(job_id, "failed")["attempts"]
    assert [attempt["outcome"] for attempt in attempts] == ["failed", "start_timeout", "failed"]


def test_a_failing_call_is_shown_on_the_job_until_it_works(pool, monkeypatch):
    job_id = pool.run(job(), "running")["id"]
    with monkeypatch.context() as fault:
        fault.setattr(pool.submitter, "stop", raising(RuntimeError("It may not delete pods.")))
        pool.admin.cancel(job_id)
        pool.until(lambda: "may not" in pool.admin.job(job_id)["reason"])
        assert pool.admin.job(job_id)["reason"] == (
            "Cancelled by admin. The last call to its cluster failed: It may not delete pods."
        )
    assert pool.reach(job_id, "cancelled")["reason"] == "Cancelled by admin."


@pytest.mark.parametrize("passes", [True, False])
def test_a_restart_that_is_turned_away_is_tried_until_its_deadline(local_pool, monkeypatch, tmp_path, passes):
    pool = local_pool
    monkeypatch.setattr(pool.submitter, "restart", raising(TurnedAway("The quota is full.")))
    command = f"[ $MUSTER_INDEX = 0 ] && mkdir {tmp_path}/once && exit 1; sleep 1000"
    job_id = pool.admin.submit(job(command, replicas=2, role={"restart": "on_failure"}))
    pool.until(lambda: pool.admin.job(job_id)["reason"].endswith("failed: The quota is full."))
    assert [task["state"] for task in pool.admin.job(job_id)["tasks"]] == ["starting", "running"]
    if passes:
        monkeypatch.delattr(pool.submitter, "restart")
        pool.until(lambda: pool.admin.job(job_id)["reason"] == "Running 2 tasks.")
        pool.until(lambda: not Attempt.objects.get().restart_deadline)
    else:
        Attempt.objects.update(restart_deadline=timezone.now())
        assert pool.reach(job_id, "queued")["attempts"][0]["reason"].startswith(
            "1 task had not restarted after 10m, so the gang was taken back. The last call"
        )


def test_a_gang_that_does_not_start_in_time_is_taken_back_and_placed_elsewhere(pool, monkeypatch):
    with monkeypatch.context() as outage:
        outage.setattr(pool.submitter, "start", raising(Unreachable("stuck")))
        starting = pool.run(job(gpu=1), "starting")
        Attempt.objects.update(deadline=timezone.now())
        queued = pool.reach(starting["id"], "queued")
    assert queued["attempts"][0]["outcome"] == "start_timeout"
    assert queued["attempts"][0]["reason"] == (
        "1 task had not started after 10m, so the gang was taken back. "
        "The last call to its cluster failed: It did not answer."
    )
    assert pool.reach(starting["id"], "running")["tasks"][0]["node"] != starting["tasks"][0]["node"]


def test_a_start_that_makes_progress_gets_its_start_timeout_from_then(pool, monkeypatch):
    job_id = pool.admin.submit(job())
    pool.schedule()
    pool.drive()
    key = Attempt.objects.get().key

    def state_after_progress(minutes_ago):
        at = (timezone.now() - timedelta(minutes=minutes_ago)).timestamp()
        pulling = TaskReport(delay="pulling", progress_at=at)
        monkeypatch.setattr(pool.submitter, "observe", lambda: {key: {"worker-0": pulling}})
        Attempt.objects.update(deadline=timezone.now())
        pool.observe()
        return pool.admin.job(job_id)["state"]

    assert state_after_progress(minutes_ago=9) == "starting"
    assert timedelta() < Attempt.objects.get().deadline - timezone.now() <= timedelta(minutes=1)
    assert state_after_progress(minutes_ago=11) == "stopping"


def test_a_start_seen_late_does_not_lose_the_time_limit(pool):
    job_id = pool.admin.submit(job(time_limit="1h"))
    pool.schedule()
    pool.drive()
    Attempt.objects.update(deadline=timezone.now())
    pool.observe()
    assert pool.admin.job(job_id)["state"] == "running"
    Attempt.objects.update(deadline=timezone.now())
    assert pool.reach(job_id, "failed")["attempts"][0]["outcome"] == "time_limit"


def test_in_a_burst_a_stop_goes_first_and_no_call_is_made_twice(pool, monkeypatch):
    running = pool.run(job(), "running")["id"]
    pool.admin.ok("POST", "jobs/", [job(cpu=0.1, memory="8Mi")] * (BATCH + 10))
    pool.schedule()
    pool.admin.cancel(running)
    calls = []

    def start_while_more_messages_arrive(launch, _):
        calls.append(launch.gang.key)
        pool.drive()

    monkeypatch.setattr(pool.submitter, "stop", lambda *_: calls.append("stop"))
    monkeypatch.setattr(pool.submitter, "start", start_while_more_messages_arrive)
    monkeypatch.setattr(driver, "REPEAT", timedelta(hours=1))
    pool.drive()
    assert (calls[0], len(calls[1:]), len(set(calls[1:]))) == ("stop", BATCH + 10, BATCH + 10)


def test_on_a_slow_cluster_a_stop_does_not_wait_for_a_whole_batch_of_starts(pool, monkeypatch):
    running = pool.run(job(), "running")["id"]
    pool.admin.ok("POST", "jobs/", [job()] * 3)
    pool.schedule()
    calls = []
    monkeypatch.setattr(driver, "SLOW_SECONDS", 0)
    monkeypatch.setattr(pool.submitter, "stop", lambda *_: calls.append("stop"))
    monkeypatch.setattr(
        pool.submitter, "start", lambda *_: (calls.append("start"), pool.admin.cancel(running))
    )
    pool.drive()
    assert calls == ["start", "stop", "start", "start"]


def test_a_chore_that_is_reported_before_the_launch_is_stored_is_still_done(pool, monkeypatch):
    tended, start = [], pool.submitter.start
    pool.admin.submit(job())
    pool.schedule()
    waiting = {Attempt.objects.get().key: {"worker-0": TaskReport(admitted=True, chore="release")}}

    def start_and_be_observed(*arguments):
        start(*arguments)
        monkeypatch.setattr(pool.submitter, "observe", lambda: waiting)
        pool.observe()
        pool.drive()

    monkeypatch.setattr(pool.submitter, "start", start_and_be_observed)
    monkeypatch.setattr(pool.submitter, "tend", tended.append)
    pool.drive()
    pool.observe()
    pool.drive()
    assert tended == list(waiting)


def test_gangs_at_the_end_of_a_slow_batch_do_not_time_out_before_their_launch(clock, make_pool, monkeypatch):
    pool = make_pool(cluster("simulated", start_timeout="30s"))
    start = pool.submitter.start

    def slow_start(*arguments):
        call_batches.renew_locks()
        clock.advance("6s")
        pool.observe()
        start(*arguments)

    clock.advance("1m")
    pool.admin.ok("POST", "jobs/", [job()] * 8)
    monkeypatch.setattr(pool.submitter, "start", slow_start)
    pool.settle()
    assert list(Attempt.objects.values_list("outcome", flat=True)) == [""] * 8


def test_copying_logs_does_not_keep_the_lease_of_an_observer_that_hangs(clock, pool):
    job_id = pool.run(job("sleep 1; echo one; sleep 40; echo two; sleep 1000"), "running")["id"]
    clock.advance("2s")
    (observer := pool.observers[0]).look()
    clock.advance("1m")
    observer.copy_logs()
    assert pool.admin.log(job_id) == "one\ntwo\n"
    assert HeldLease.acquire("observer.lab")


def test_another_worker_takes_over_the_launch_of_one_that_died_within_ten_seconds(clock, pool):
    job_id = pool.admin.submit(job())
    assert scheduling.run_passes(will_start=True)
    pool.step()
    assert pool.admin.state(job_id) == "starting"
    clock.advance("10s")
    pool.step()
    assert pool.admin.state(job_id) == "running"


def test_a_slow_launch_keeps_its_lock_but_one_that_hangs_does_not(clock, pool, monkeypatch):
    taken_over, start = [], pool.submitter.start

    def slow_start(*arguments):
        for seconds in range(5, 25, 5):
            if seconds == 15:
                monkeypatch.setattr(call_batches, "LONGEST_CALL_SECONDS", 0)
            call_batches.renew_locks()
            clock.advance("5s")
            if call_batches.due_attempts(clock.now()).exists():
                taken_over.append(seconds)
        start(*arguments)

    job_id = pool.admin.submit(job())
    monkeypatch.setattr(pool.submitter, "start", slow_start)
    tasks.schedule()
    assert taken_over == [15, 20]
    assert Attempt.objects.get(job=job_id).due_at is None


def test_a_pass_leaves_its_starts_to_the_driver_while_a_call_to_the_cluster_hangs(pool, monkeypatch):
    batches = []

    def hanging_start(*_):
        pool.admin.submit(job())
        batches.append(scheduling.run_passes(will_start=True))

    pool.admin.submit(job())
    monkeypatch.setattr(pool.submitter, "start", hanging_start)
    tasks.schedule()
    assert (batches, call_batches.due_attempts(timezone.now()).count()) == ([None], 1)


def test_absence_counts_only_in_a_listing_begun_after_the_launch(pool, monkeypatch):
    job_id, observe = pool.admin.submit(job()), pool.submitter.observe
    pool.schedule()
    with monkeypatch.context() as race:
        race.setattr(pool.submitter, "observe", lambda: (observe(), pool.drive())[0])
        pool.observe()
    assert len(pool.reach(job_id, "running")["attempts"]) == 1

    pool.submitter.forget(Attempt.objects.get().key)
    pool.until(lambda: pool.admin.job(job_id)["attempts"][0]["outcome"] == "node_lost")


def test_a_task_that_is_listed_under_another_name_counts_as_lost(pool, monkeypatch):
    job_id = pool.run(job(), "running")["id"]
    listing = {Attempt.objects.get().key: {"other": TaskReport(started_at=1)}}
    monkeypatch.setattr(pool.submitter, "observe", lambda: listing)
    pool.observe()
    assert Attempt.objects.get(job=job_id).outcome == "node_lost"


def test_a_task_that_will_not_die_keeps_its_gpu_and_health_says_so(pool, monkeypatch):
    monkeypatch.setattr(pool.submitter, "stop", lambda key, grace: None)
    job_id = pool.run(job(gpu=1), "running")["id"]
    pool.admin.cancel(job_id)
    pool.step()
    assert failing_checks(pool) == {}
    Attempt.objects.update(stop_after=timezone.now() - timedelta(minutes=5))
    pool.step()
    assert pool.used()["gpu"] == 1
    assert f"job {job_id}" in failing_checks(pool)["stopping"]


def test_tasks_that_muster_does_not_know_are_reported_and_stopped(pool):
    pool.run(job(), "running")
    Job.objects.all().delete()
    pool.observe()
    assert "belong to no open attempt" in failing_checks(pool)["invariants"]
    orphans.clear(Cluster.objects.get().pk)
    pool.observe()
    assert (pool.submitter.observe(), failing_checks(pool)) == ({}, {})


def test_a_job_cancelled_during_a_pass_is_skipped(pool, during_plan):
    job_id = pool.admin.submit(job())
    during_plan(lambda: pool.admin.cancel(job_id))
    pool.schedule()
    assert (pool.admin.job(job_id)["state"], Attempt.objects.count()) == ("cancelled", 0)


def test_a_quota_lowered_during_a_pass_is_planned_again(pool, during_plan):
    job_id = pool.admin.submit(job(gpu=2))
    during_plan(lambda: pool.queues({"name": "default", "max": {"gpu": 1}}))
    pool.schedule()
    assert Attempt.objects.count() == 0
    pool.schedule()
    assert pool.admin.job(job_id)["waiting"]["blockers"][0]["kind"] == "never_fits"


def test_a_pass_that_another_has_overtaken_commits_nothing_and_starts_again(pool, during_plan):
    def overtake():
        urgent.append(pool.admin.submit(job(replicas=2, gpu=4, priority=1)))
        pool.schedule()

    job_id, urgent = pool.admin.submit(job(gpu=4)), []
    passes = during_plan(overtake)
    pool.schedule()
    assert (len(passes), pool.states(*urgent, job_id)) == (3, ["starting", "reserving"])


def test_the_sweep_finds_what_no_message_announced(pool, monkeypatch):
    sent = []
    monkeypatch.setattr(bus, "nudge", lambda *message: sent.append(message))
    pool.admin.ok("POST", "jobs/", [job()] * 3)
    pool.schedule()
    LastPass.objects.update(ended_at=timezone.now() - timedelta(minutes=1))
    assert "scheduler" in failing_checks(pool)
    sent.clear()
    tasks.reconcile.run()
    assert sent == [(bus.Work.DRIVE, Cluster.objects.get().pk), (bus.Work.SCHEDULE,), (bus.Work.NOTIFY,)]


def test_passes_that_keep_failing_fail_the_health_check(clock, pool, monkeypatch):
    pool.schedule()
    clock.advance("1m")
    with monkeypatch.context() as broken:
        broken.setattr(scheduling, "plan", raising(ZeroDivisionError()))
        with pytest.raises(ZeroDivisionError):
            scheduling.run_passes()
    assert "scheduler" in failing_checks(pool)
    scheduling.run_passes()
    assert "scheduler" not in failing_checks(pool)


def test_the_database_refuses_to_give_a_device_out_twice(pool):
    pool.run(job(gpu=1), "running")
    second = Allocation.objects.get(resource="gpu")
    second.pk = None
    with pytest.raises(IntegrityError), transaction.atomic():
        second.save()


@pytest.mark.parametrize(
    ("corrupt", "said"),
    [
        (lambda: Job.objects.update(state="succeeded"), "should have given back"),
        (lambda: Task.objects.filter(index=1).delete(), "1 of its 2 tasks placed"),
        (
            lambda: Allocation.objects.filter(resource="gpu").update(released_at=timezone.now()),
            "but needs 1 GPU",
        ),
        (lambda: Allocation.objects.filter(resource="cpu").update(amount=99_000), "has given out 198 CPUs"),
    ],
)
def test_the_invariant_checker_notices(pool, corrupt, said):
    pool.run(job(replicas=2, gpu=1), "running")
    corrupt()
    assert said in " ".join(violations())


def test_a_submitter_that_cannot_load_breaks_only_its_own_cluster(make_pool):
    pool = make_pool(cluster("simulated"), {"name": "odd", "submitter": "simulatd"})
    pool.run(job("exit 0"))
    assert "Did you mean 'simulated'" in failing_checks(pool)["cluster:odd"]
    assert "is broken" in pool.admin.refused(422, "POST", "jobs/", job(cluster="odd"))


def test_a_cluster_with_unfinished_jobs_cannot_be_dropped(pool):
    job_id = pool.run(job(), "running")["id"]
    with pytest.raises(Conflict, match="'lab' is no longer listed, but has unfinished jobs"):
        pool.start(cluster("simulated", name="other"))
    pool.admin.cancel(job_id)
    pool.reach(job_id, "cancelled")
    pool.start(cluster("simulated", name="other"))
    assert (pool.run(job("exit 0"))["cluster"], pool.admin.job(job_id)["cluster"]) == ("other", "lab")


def test_redeclaring_a_machine_never_gives_a_running_tasks_gpu_to_another(local_pool):
    holder = local_pool.run(job(gpu=4), "running")["id"]
    local_pool.start(cluster("local") | {"nodes": [{"name": "renamed", "resources": {"cpu": 8, "gpu": 4}}]})
    second = local_pool.admin.submit(job(gpu=1, memory="8Mi"))
    local_pool.step()
    assert local_pool.admin.job(second)["state"] == "queued"
    local_pool.admin.cancel(holder)
    assert local_pool.reach(second, "running")["tasks"][0]["node"] == "renamed"


@pytest.mark.parametrize(
    ("entries", "said"),
    [
        (
            [cluster("local", trust_user=True)],
            r"clusters\[0\].trust_user: Unknown key. Did you mean 'trust_users'",
        ),
        ([cluster("local"), cluster("simulated")], r"clusters\[1\].name: There are two clusters named lab"),
        ([{"name": "k", "submitter": "yarn"}], r"clusters\[0\].url: This is required"),
        ([{"submitter": "local"}], r"clusters\[0\].name: This is required"),
    ],
)
def test_a_bad_clusters_file_changes_nothing(pool, entries, said):
    with pytest.raises(Malformed, match=said):
        pool.start(*entries)
    assert pool.admin.get("clusters/")["results"][0]["state"] == "up"
