"""Batches: many jobs take no more SQL statements than a few, and one that fails delays no other."""

import threading
from functools import partial
from types import SimpleNamespace

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from bus import Work, pacing
from bus.single_flight import SingleFlight
from clusters.models import Cluster
from control import tasks
from control.execution import driver, orphans
from control.monitoring import observer
from control.monitoring.attempt_progress import AttemptProgress
from control.scheduling import passes
from jobs.logs.writer import LogWriter
from jobs.models import Attempt
from tests.support.documents import cluster, job
from tests.support.wait import eventually


def test_the_life_of_twenty_jobs_takes_the_queries_of_two(clock, pool):
    def queries_for(count):
        ids = [reply["id"] for reply in pool.admin.ok("POST", "jobs/", [job("sleep 5")] * count)]
        pool.schedule()
        with CaptureQueriesContext(connection) as queries:
            for _ in range(2):
                pool.drive()
                pool.observe()
                clock.advance("5s")
            pool.drive()
            taken = len(queries)
        assert set(pool.states(*ids)) == {"succeeded"}
        return taken

    few, many = queries_for(2), queries_for(20)
    # The observer's heartbeat may add its queries to either count.
    assert many <= few + 6


def test_a_report_that_cannot_be_applied_holds_up_no_other(pool, monkeypatch, caplog):
    first, broken, last = (pool.admin.submit(job("true")) for _ in range(3))
    advance = AttemptProgress.advance

    def failing(progress):
        advance(progress)
        assert progress.job.pk != broken

    with monkeypatch.context() as patch:
        patch.setattr(AttemptProgress, "advance", failing)
        pool.step()
    assert pool.states(first, broken, last) == ["succeeded", "starting", "succeeded"]
    assert "could not be applied" in caplog.text
    pool.step()
    assert [event["kind"] for event in pool.admin.events(broken)].count("succeeded") == 1


def test_calls_during_a_run_make_one_more_run():
    flight, done, go_on = SingleFlight(), [], threading.Event()
    threads = [
        threading.Thread(target=flight.run, args=[lambda: (done.append("first"), go_on.wait())]),
        threading.Thread(target=flight.run, args=[lambda: done.append("second")]),
    ]
    threads[0].start()
    eventually(lambda: done)
    threads[1].start()
    eventually(lambda: flight.has_waiting_call)
    flight.run(lambda: done.append("third"))
    go_on.set()
    for thread in threads:
        thread.join()
    assert done == ["first", "second"]


def test_a_slow_run_is_not_waited_for_beyond_max_wait():
    flight, done = SingleFlight(), []
    flight.run(lambda: flight.run(lambda: done.append("beside"), max_wait=0))
    assert done == ["beside"]


def test_a_busy_loop_rests_and_one_that_was_quiet_does_not(monkeypatch):
    now, rests, pacer = [1000.0], [], pacing.Pacer()

    def sleep(seconds):
        rests[-1] = round(seconds, 3)
        now[0] += seconds

    monkeypatch.setattr(pacing, "time", SimpleNamespace(monotonic=lambda: now[0], sleep=sleep))
    for quiet, work in [(0, 0.015)] * 4 + [(0, 5), (1, 0.015)]:
        now[0] += quiet
        with pacer.round():
            now[0] += work
        rests.append(0)
        pacer.rest()
    assert rests == [0, 0, 0.02, 0.06, 0.1, 0]


def test_a_back_end_that_hangs_takes_three_worker_threads_at_most(pool, monkeypatch):
    hanging, most, cluster_id = [], [], Cluster.objects.get().pk
    pool.run(job("true"))

    def more_work_arrives():
        pool.admin.submit(job())
        if batch := passes.run_passes(will_start=True):
            driver.make_calls(batch)
        driver.drive(cluster_id)
        tasks.clean_up(cluster_id)

    def hang(call, *_):
        hanging.append(call)
        most[:] = max(most, hanging, key=len)
        more_work_arrives()
        hanging.pop()

    for call in ("start", "forget"):
        monkeypatch.setattr(pool.submitter, call, partial(hang, call))
    more_work_arrives()
    assert most == ["start", "start", "forget"]


@pytest.mark.parametrize(
    ("work", "ids", "function"),
    [
        (Work.SCHEDULE, [], "control.scheduling.passes.run_passes"),
        (Work.NOTIFY, [], "control.notifier.notify"),
        (Work.PROVISION, [1], "control.execution.autoscaler.provision"),
        (Work.TAKE_IN, [1], "control.admission.external_jobs.take_in"),
        (Work.CLEAR_ORPHANS, [1], "control.execution.orphans.clear"),
    ],
)
def test_a_backlog_of_one_kind_of_work_takes_two_workers_at_most(work, ids, function, monkeypatch):
    begun, go_on = [], threading.Event()
    monkeypatch.setattr(function, lambda *_, **__: begun.append(work) or not go_on.wait())
    task = getattr(tasks, work.name.lower())
    workers = [threading.Thread(target=task.run, args=ids) for _ in range(5)]
    try:
        for count, worker in enumerate(workers, 1):
            worker.start()
            eventually(
                lambda count=count: sum(worker.is_alive() for worker in workers) == min(count, 2) and begun
            )
        assert len(begun) == 1
    finally:
        go_on.set()
    for worker in workers:
        worker.join()
    assert len(begun) == 2


def test_a_log_that_cannot_be_stored_holds_up_no_other_and_is_not_lost(pool, monkeypatch):
    broken, sound = (pool.admin.submit(job("echo hello")) for _ in range(2))
    commit = LogWriter.commit

    def failing(writers):
        commit(writers)
        assert broken not in [writer.log.task.attempt.job_id for writer in writers]

    with monkeypatch.context() as patch:
        patch.setattr(LogWriter, "commit", failing)
        pool.settle()
        assert (pool.states(broken, sound), pool.admin.log(sound)) == (["succeeded"] * 2, "hello\n")
    pool.step()
    assert pool.admin.log(broken) == "hello\n"


def test_nodes_that_cannot_be_stored_hold_up_no_report(pool, monkeypatch):
    job_id = pool.admin.submit(job("true"))
    pool.schedule()
    pool.drive()
    monkeypatch.setattr(observer, "store_nodes", lambda *_: 1 / 0)
    pool.start(cluster("simulated"))
    assert pool.admin.state(job_id) == "succeeded"


def test_an_orphan_that_cannot_be_stopped_holds_up_no_other(pool, monkeypatch):
    forgotten = []
    Cluster.objects.update(orphans=["broken", "sound"])
    monkeypatch.setattr(pool.submitter, "stop", lambda key, grace: 1 / (key != "broken"))
    monkeypatch.setattr(pool.submitter, "forget", forgotten.append)
    orphans.clear(Cluster.objects.get().pk)
    assert forgotten == ["sound"]


def test_a_back_end_keeps_a_job_only_between_its_attempts(pool, monkeypatch):
    kept = []
    monkeypatch.setattr(
        pool.submitter, "keep_job", lambda key: kept.append(Attempt.objects.get(key=key).job_id)
    )
    monkeypatch.setattr(pool.submitter, "kept_jobs", lambda: list(kept))
    monkeypatch.setattr(pool.submitter, "drop_job", kept.remove)
    once, twice = pool.admin.submit(job("true")), pool.admin.submit(job("exit 1", retries=1))
    pool.until(lambda: (pool.admin.state(once), pool.admin.state(twice)) == ("succeeded", "failed"))
    waiting = pool.admin.submit(job("true") | {"not_before": "2100-01-01T00:00:00Z"})
    assert kept == [twice]
    kept += [waiting, 1000]
    orphans.clear(Cluster.objects.get().pk)
    assert kept == [waiting]
