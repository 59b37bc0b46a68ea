import errno
import os

from muster.submitters.local.state import log_spool
from tests.submitters.support import OnCluster
from tests.support.wait import eventually

LIMIT = 64 * 1024
# Whole segments are dropped, so a little more than the limit stays.
MOST_ON_DISK = LIMIT * 1.25


def on_disk(folder):
    return sum(path.stat().st_size for path in folder.rglob("*.log"))


def pages(read):
    found, cursor = [], None
    while (page := read(cursor)).data:
        found.append(page)
        cursor = page.cursor
    return found


class TestLongOutput(OnCluster):
    def test_a_task_that_prints_without_end_cannot_fill_the_disk(self, cluster, tmp_path):
        harness = cluster(log_size=LIMIT)
        key = harness.start("yes").gang.key
        eventually(lambda: int(harness.submitter.observe()[key]["w-0"].log_end or 0) > 20 * LIMIT)
        harness.submitter.stop(key, 600)
        harness.until_gone(key)
        assert LIMIT <= on_disk(tmp_path) <= MOST_ON_DISK

    def test_the_start_and_the_end_are_kept_and_the_gap_is_counted(self, cluster):
        harness = cluster(log_size=LIMIT)
        key = harness.start("seq 50000").gang.key
        report = harness.until_gone(key)["w-0"]
        found = pages(lambda cursor: harness.submitter.logs(key, "w-0", cursor, 1000))
        [gap] = [page.skipped for page in found if page.skipped]
        printed = "".join(f"{number}\n" for number in range(1, 50001)).encode()
        assert b"".join(page.data for page in found) == printed[: LIMIT // 2] + printed[LIMIT // 2 + gap :]
        assert found[-1].cursor == report.log_end == str(len(printed))


def test_many_short_runs_cannot_fill_the_disk(tmp_path):
    for _ in range(100):
        log_spool.LogSpool(tmp_path, LIMIT).write(b"x" * 3000)
    assert LIMIT <= on_disk(tmp_path) <= MOST_ON_DISK


def test_a_full_disk_leaves_a_gap_and_the_log_goes_on(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    log = log_spool.LogSpool(tmp_path, LIMIT)
    log.write(b"before\n")
    with monkeypatch.context() as patch:
        patch.setattr(os, "open", full)
        log.write(b"lost\n")
    log.write(b"after\n")
    assert log_spool.read(tmp_path, 0, LIMIT) == (0, b"before\n")
    assert log_spool.read(tmp_path, 7, LIMIT) == (12, b"after\n")
