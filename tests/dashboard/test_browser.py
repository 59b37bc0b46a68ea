"""The pages in real Chromium, against a real server."""

import os
import re
import signal
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.documents import job, until
from tests.waiting import PATIENCE

pytestmark = pytest.mark.slow

MARKUP = "<img src=x onerror=alert(1)><script>alert(2)</script>"
LOOPBACK_ONLY = [
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--disable-quic",
]
# Pages also refetch on a timer. Without that one, whatever changes was pushed.
NO_POLLING = "{ const every = setInterval; window.setInterval = (work, ms) => ms > 1000 || every(work, ms); }"


@pytest.fixture
def page(needs):
    chromium = needs(os.environ.get("CHROMIUM", "chromium"), "Install chromium, or set CHROMIUM to its path.")
    expect.set_options(timeout=PATIENCE * 1000)
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=chromium, args=LOOPBACK_ONLY) as browser,
    ):
        page, faults = browser.new_page(), []
        page.add_init_script(NO_POLLING)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        yield page
        assert faults == []


@contextmanager
def without_reloading(page):
    expect(page.locator("#connection")).to_have_text("Live")
    page.evaluate("window.sameDocument = true")
    yield
    assert page.evaluate("window.sameDocument")


def test_sign_in_submit_and_watch_a_gang_wait_start_print_and_finish(server, page, tmp_path):
    second_line, end = tmp_path / "second", tmp_path / "end"
    server.client.create_user("ada", password="correct horse")
    server.client.edit_queue("default", {"max": {"gpu": 2}})
    holder = server.reach(server.client.submit(job(gpu=1)).id, "running")

    page.goto(f"{server.url}/submit/")
    page.get_by_label("Username").fill("ada")
    page.get_by_label("Password").fill("correct horse")
    page.get_by_role("button", name="Sign in").click()
    command = f"echo rank $RANK; {until(second_line)}; printf '10%%\\r100%%\\n'; {until(end)}"
    for label, text in {"Name": "ddp", "Command": command, "Workers": "2", "GPUs each": "8"}.items():
        page.get_by_label(label, exact=True).fill(text)
    page.get_by_label("Framework").select_option("pytorch")
    page.get_by_role("button", name="Submit").click()
    expect(page.get_by_role("alert").first).to_contain_text(
        "needs 16 GPUs, but the queue root.default allows at most 2"
    )
    page.get_by_label("GPUs each").fill("1")
    page.get_by_role("button", name="Submit").click()

    state, log = page.locator("#job-state"), page.locator("#log")
    with without_reloading(page):
        expect(page.locator("#reason")).to_contain_text("Needs 2 GPUs, and the quota has 1 of 2 left")
        server.client.cancel(holder.id)
        expect(state).to_have_text("Running")
        expect(page.locator("#tasks tbody .state")).to_have_text(["Running", "Running"])
        expect(log).to_have_text("rank 0")
        second_line.touch()
        expect(log).to_have_text("rank 0\n100%")
        end.touch()
        expect(state).to_have_text("Succeeded")
    page.get_by_label("Tasks").get_by_role("link", name="worker-1").click()
    expect(log).to_have_text("rank 1\n100%")


def test_the_printed_link_and_one_click_run_the_example(server, page):
    page.goto(server.link)
    page.get_by_role("button", name="Run the example").click()
    expect(page.locator("#job-state")).to_have_text("Succeeded")
    expect(page.locator("#log")).to_contain_text("step 3 of 3")
    page.get_by_role("link", name="API").click()
    expect(page.get_by_text("/api/v1/queue-tree/").first).to_be_visible()


def test_names_and_logs_stay_text_and_cancel_asks_first(server, page):
    page.goto(server.link)
    with without_reloading(page):
        server.client.submit(job(f"echo '{MARKUP}'; sleep 1000", name=MARKUP, gpu=2))
        expect(page.locator("#job-1")).to_contain_text("Running")
    page.get_by_role("link", name=MARKUP).click()
    expect(page.locator("#log")).to_have_text(MARKUP)
    expect(page.get_by_role("heading", level=1)).to_have_text(MARKUP)
    expect(page.locator("main img, main script")).to_have_count(0)

    page.get_by_role("button", name="Cancel", exact=True).click()
    expect(page.locator("#confirm")).to_contain_text("frees 2 GPUs")
    page.get_by_role("button", name="Cancel the job").click()
    expect(page.locator("#job-state")).to_have_text("Cancelled")


def test_rows_hold_still_under_the_pointer_and_their_states_stay_live(server, page):
    first = server.client.submit(job())
    page.goto(server.link)
    rows = page.locator("tbody tr")
    with without_reloading(page):
        rows.first.hover()
        server.client.submit(job())
        server.client.cancel(first.id)
        expect(rows.first).to_contain_text("Cancelled")
        expect(rows).to_have_count(1)
        page.get_by_role("heading", name="Jobs").hover()
        expect(rows).to_have_count(2)


def test_a_page_marks_itself_stale_and_catches_up_on_what_it_missed(server, page, tmp_path):
    gate = tmp_path / "gate"
    job_id = server.client.submit(job(f"echo before; {until(gate)}; echo MemoryError; exit 1")).id
    page.goto(server.link)
    page.goto(f"{server.url}/jobs/{job_id}/")
    with without_reloading(page):
        expect(page.locator("#log")).to_have_text("before")
        # A frozen server, like a sleeping laptop, leaves the socket open and silent.
        server.process.send_signal(signal.SIGSTOP)
        gate.touch()
        expect(page.locator("#connection")).to_have_text(re.compile(r"Reconnecting, last update \d+ s ago"))
        server.stop(signal.SIGKILL)
        server.start()
        expect(page.locator("#reason")).to_have_text("worker-0 exited with code 1: MemoryError")
        expect(page.locator("#log")).to_have_text("before\nMemoryError")


def test_the_yaml_tab_keeps_a_refused_document(server, page):
    page.goto(server.link)
    page.get_by_role("link", name="New job").click()
    page.get_by_label("YAML").check()
    typed = "name: x\ncommand: echo hi\nroles:\n  w: {replcas: 2}\n"
    page.get_by_label("Job document").fill(typed)
    page.get_by_role("button", name="Submit").click()
    expect(page.get_by_role("alert")).to_have_text("roles.w.replcas: Unknown key. Did you mean 'replicas'?")
    expect(page.get_by_label("Job document")).to_have_value(typed)


def test_a_waiting_gang_shows_its_placeholders_and_estimate_live_and_can_be_held(server, page):
    client = server.client
    first, _ = (
        server.reach(client.submit(job(gpu=4, time_limit=limit)).id, "running") for limit in ("1h", "3h")
    )
    gang = server.reach(client.submit(job(replicas=8, gpu=1)).id, "reserving")
    page.goto(server.link)
    page.goto(f"{server.url}/jobs/{gang.id}/")
    outlook, state = page.locator("#outlook"), page.locator("#job-state")
    with without_reloading(page):
        expect(outlook).to_contain_text("has enough for 0 of 8 tasks")
        client.cancel(first.id)
        expect(outlook).to_contain_text("has enough for 4 of 8 tasks")
        expect(outlook).to_contain_text(re.compile("Estimated start: in (3h|2h 5)"))
        expect(outlook).to_contain_text("It would start now if submitted with 4 worker tasks")
    page.get_by_role("button", name="Hold").click()
    expect(page.locator("#reason")).to_contain_text("It is held by admin.")
    expect(state).to_have_text("Queued")
    page.get_by_role("button", name="Release").click()
    expect(state).to_have_text("Reserving")
