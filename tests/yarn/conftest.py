import os
from pathlib import Path

import pytest

from control.backends.submitters import close_submitters
from tests.dashboard.conftest import browser, new_page, page  # noqa: F401
from tests.support.services import lacking
from tests.yarn.hadoop import PATIENCE, Hadoop


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and (hadoop := (item.funcargs or {}).get("started_hadoop")):
        report.sections.append(("Hadoop's warnings", hadoop.warnings()))
    return report


@pytest.fixture(scope="session")
def started_hadoop(tmp_path_factory, needs):
    needs("java", "Install Java 11 or later.")
    if not any((jars := Path(os.environ.get("TEST_HADOOP", ".venv/hadoop")).absolute()).glob("*.jar")):
        lacking("Run `make hadoop`.")
    hadoop = Hadoop(tmp_path_factory.mktemp("hadoop"), jars)
    try:
        hadoop.start()
        yield hadoop
    finally:
        hadoop.close()


@pytest.fixture
def hadoop(started_hadoop, monkeypatch):
    monkeypatch.setattr("tests.support.wait.PATIENCE", PATIENCE)
    yield started_hadoop
    close_submitters()
    for application in started_hadoop.live():
        started_hadoop.kill_application(application)
    try:
        started_hadoop.wait_until_empty()
    finally:
        # Or every later test would wait in vain for what this one left.
        started_hadoop.kill_containers()


@pytest.fixture
def on_yarn(make_pool, hadoop):
    return lambda **keys: make_pool(hadoop.cluster(**keys))
