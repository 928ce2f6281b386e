"""What trips someone on call. One browser, one server and one ledger on PostgreSQL serve all of these."""

import contextlib
import os
import re
import sys
import threading
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect
from sqlalchemy import text

from batchmap import CloudRun, Files, InTask, Ledger, Local, Pipeline
from batchmap.ledger.db.schema import executions
from batchmap.model import Fate, Run
from batchmap.runners.local_job import EXIT_CODE
from batchmap.web.app import local_app, local_server
from tests.scenarios.interfaces import command
from tests.support.books import Books, listed, numbered
from tests.support.places import open_place, size_of
from tests.support.world import wait_until
from tests.web.on_call import opened_by
from tests.web.pages import fill
from tests.web.phone import PHONE, cut_off

pytestmark = pytest.mark.service


@pytest.fixture(scope="module")
def site(postgres):
    url = postgres.create_database()
    with Ledger(url) as ledger, local_server(local_app(url, "ada"), 0) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        yield SimpleNamespace(
            ledger_url=url, ledger=ledger, server=server, url=f"http://127.0.0.1:{server.port}"
        )
        server.shutdown()


@pytest.fixture(scope="module")
def page(browser):
    with contextlib.closing(browser.new_context()) as context:
        yield context.new_page()


@pytest.fixture
def books(site, request):
    """A pipeline of the test's own."""
    return Books(site.ledger, re.sub(r"\W", "", request.node.name)[-40:].strip("_"))


@pytest.fixture
def visit(site, books, page):
    return lambda path="": page.goto(f"{site.url}/pipelines/{books.name}{path}")


def follow(control):
    """A click alone returns before the next page has its style sheet, on which spacing and layout depend."""
    with control.page.expect_navigation():
        control.click()


def choose(page, label):
    follow(page.get_by_role("link", name=label, exact=True).first)


def confirm(page, button):
    page.get_by_label("Reason").fill("asked for")
    follow(page.get_by_role("button", name=button, exact=True))


def offered(page):
    return page.locator("a.button").all_text_contents()


def ask(page, visit, name):
    visit("/file?key=nothing")
    page.get_by_label("Ask about another").fill(name)
    follow(page.get_by_role("button", name="Ask"))


def test_a_result_survives_back_and_a_second_tab_is_told_that_it_was_applied(books, page, visit):
    fill(books).ledger.pause(books.name, actor="bo", new=True)
    visit("/requeue?state=failed")
    expect(page.locator(".notice")).to_contain_text("is paused, so no file runs until it is resumed")
    form = page.locator("form.confirm").evaluate("form => form.outerHTML")
    confirm(page, "Requeue 2 files")
    result = f"Requeued 2 files of {books.name} that had failed."
    expect(page.locator("h1")).to_have_text(result)
    expect(page.locator(".notice")).to_contain_text("is paused")
    choose(page, "gs://b/00002")
    expect(page.locator(".verdict")).to_contain_text("in the queue. The pipeline is paused.")
    page.go_back()
    expect(page.locator("h1")).to_have_text(result)

    page.locator("main").evaluate("(main, form) => main.innerHTML = form", form)
    confirm(page, "Requeue 2 files")
    expect(page.locator("h1")).to_contain_text("This was already applied")


def test_a_preview_outlasts_a_restart(site, books, page, visit):
    fill(books)
    visit("/skip?state=failed")
    site.server.app = local_app(site.ledger_url, "ada")
    confirm(page, "Skip 2 files")
    expect(page.locator("h1")).to_contain_text("Skipped 2 files")


def test_a_priority_has_its_own_words_keeps_the_wait_shows_in_the_list_and_is_reset(site, books, page, visit):
    def item():
        return books.ledger.why(books.name, "00006").chapters[0].item

    fill(books)
    before = item()
    visit("/file?key=00006")
    choose(page, "Prioritize…")
    confirm(page, "Give 1 file high priority")
    expect(page.locator("h1")).to_have_text(f"Gave 1 file of {books.name} high priority.")
    assert item().queued_at == before.queued_at
    choose(page, "Files")
    expect(page.locator("tr", has_text="high priority").locator("a.key")).to_have_text("gs://b/00006")
    assert "High priority." in command(site, "ls", books.name, "00006")
    choose(page, "gs://b/00006")
    expect(page.locator(".events .prioritized")).to_contain_text("Now high. asked for")
    expect(page.locator("main")).not_to_contain_text(re.compile("requeue", re.IGNORECASE))
    choose(page, "Reset priority…")
    confirm(page, "Give 1 file normal priority")
    expect(page.locator("h1")).to_contain_text("Gave")
    assert item() == before


def test_a_skip_is_undone_from_the_story(books, page, visit):
    fill(books)
    visit("/skip?key=00002")
    confirm(page, "Skip 1 file")
    choose(page, "gs://b/00002")
    choose(page, "Undo skip…")
    confirm(page, "Undo the skip of 1 file")
    choose(page, "gs://b/00002")
    expect(page.locator(".verdict")).to_contain_text("Failed at")
    assert offered(page) == ["Skip…", "Requeue…"]


@pytest.fixture(params=["gcs", "s3"])
def place(request, tmp_path):
    with open_place(request.param, request, tmp_path) as opened:
        yield opened


def test_a_bucket_file_is_found_by_its_archive_and_output(
    site, books, page, visit, cloud_run, place, tmp_path
):
    key, archived, output = (
        f"{place.inbox}/take  2.mp4",
        f"{place.archive}/take  2.mp4",
        f"{place.archive}-out/take  2.webm",
    )
    place.put(key, b"film")
    job = ["exec", "--output", f"{place.archive}-out/{{stem}}.webm", "--", "cp", "{path}", "{out}"]
    cloud_run.add_job("copy", [sys.executable, "-m", "batchmap", *job], env=place.fake.env, max_retries=0)
    runner = CloudRun(
        "copy", region="us-central1", poll_interval=0.02, staging=tmp_path, endpoint=cloud_run.endpoint
    )
    source = Files(f"{place.inbox}/*.mp4", move_to=f"{place.archive}/")
    pipeline = Pipeline(books.name, source=source, runner=runner, ledger=site.ledger_url)
    assert pipeline.run().done == 1
    assert pipeline.run().ok

    for address, lead in ((archived, "is where this file was moved"), (output, "is output of this file")):
        ask(page, visit, address)
        # inner_text is what a person would copy.
        assert page.locator("h1").inner_text() == key
        assert f"{address} {lead}" in page.locator(".notice").inner_text()
        assert f"{address} {lead}" in command(site, "why", books.name, address)
    assert f"Moved to {archived} at" in page.locator(".verdict").inner_text()
    assert f"Output: {output}" in page.locator(".events .done").inner_text()
    assert (place.fake.read(archived), place.fake.read(output), offered(page)) == (b"film", b"film", [])

    # The console itself is out of reach, so the browser is given a page in its place.
    page.context.route(re.compile("^https://"), lambda route: route.fulfill(body="console"))
    with opened_by(page.get_by_role("link", name="Logs")) as console:
        expect(console.locator("body")).to_have_text("console")
        assert cloud_run.executions[0].short_name in console.url
    choose(page, "Files")
    assert (page.locator("td a.key").inner_text(), offered(page)) == (key, [])
    choose(page, "Runs")
    page.locator("td a.key").last.click()
    expect(page.locator("[data-label=Took]")).to_have_text(re.compile(r"\d"))


def test_a_name_that_is_not_utf_8_has_a_story(site, books, page, visit, tmp_path):
    (path := tmp_path / os.fsdecode(b"caf\xe9 1.mp4")).write_text("film")
    assert (
        Pipeline(books.name, source=Files(tmp_path), runner=InTask(size_of), ledger=site.ledger_url).run().ok
    )
    visit("/files")
    page.locator("td a.key").click()
    expect(page.locator(".verdict")).to_contain_text("Done at")
    choose(page, "Requeue…")
    confirm(page, "Requeue 1 file")
    expect(page.locator("h1")).to_contain_text("Requeued 1 file")
    for name in (path.name, str(path), path.as_uri()):
        assert "Requeued by ada" in command(site, "why", books.name, name)
        assert path.as_uri() in command(site, "ls", books.name, name)
    assert "Not listed yet" in command(site, "why", books.name, f"{path}2")


def test_the_files_that_wait_for_companions_are_listed(site, books, page, visit, tmp_path):
    for name in ("a.mp4", "a.json", "b.mp4"):
        (tmp_path / name).touch()
    source = Files(f"{tmp_path}/*.mp4", ready_when="{stem}.json")
    Pipeline(books.name, source=source, runner=InTask(size_of), ledger=site.ledger_url).discover()
    visit()
    choose(page, "1 waiting for companions")
    expect(page.locator("tbody td:first-child")).to_have_text([re.compile(r"b\.mp4\s+Waits for b\.json")])
    assert re.findall(r"\w\.mp4", command(site, "ls", books.name, "--state", "unready")) == ["b.mp4"]


def test_a_name_that_14_files_have_leads_to_them_all(site, books, page, visit):
    books.see([listed(f"gs://b/{number}/clip.mp4") for number in range(14)])
    assert "and 4 more" in command(site, "why", books.name, "clip.mp4", code=1)
    assert "and more" in command(site, "why", books.name, "clip")
    visit("/file?key=clip.mp4")
    choose(page, "and 4 more")
    expect(page.locator("td a.key")).to_have_count(14)


def test_files_has_a_pager_at_each_end_and_knows_its_last_page(books, page, visit):
    books.see(numbered(60))
    visit("/files")
    top, bottom = page.get_by_role("link", name="Next page").all()
    assert top.bounding_box()["y"] < page.locator("table").bounding_box()["y"] < bottom.bounding_box()["y"]
    visit("/files?after=1")
    expect(page.locator(".empty")).to_have_text("This is past the last page.")
    choose(page, "Previous page")
    expect(page.locator("td a.key").last).to_have_text("gs://b/00000")


def test_a_long_name_fits_a_phone(site, new_page):
    name = "customer_uploads_" * 5 + "transcoded"
    fill(Books(site.ledger, name))
    page = new_page(**PHONE)
    for path in ("/", *(f"/pipelines/{name}{view}" for view in ("", "/files", "/requeue?state=failed"))):
        page.goto(site.url + path)
        assert cut_off(page) == [], path
    confirm(page, "Requeue 2 files")
    expect(page.locator("h1")).to_contain_text("Requeued")
    assert cut_off(page) == []


def test_a_job_that_is_recorded_late_shows_its_true_time_or_none(site, books, page, visit, tmp_path):
    (tmp_path / "a.txt").touch()
    runner = Local(["test", "-e", "{path}"], staging=tmp_path / "staging")
    pipeline = Pipeline(books.name, source=Files(f"{tmp_path}/*.txt"), runner=runner, ledger=site.ledger_url)
    steps = pipeline.steps(None)
    steps.discover(run := Run("killed"))
    steps.driver(steps.claim(run)[0].id).move()
    (ending,) = wait_until(lambda: list(tmp_path.glob(f"staging/*/{EXIT_CODE}")))
    # As if all this had been two minutes ago.
    os.utime(ending, (ending.stat().st_mtime - 120,) * 2)
    earlier = executions.update().values(sent_at=executions.c.sent_at - text("interval '2 minutes'"))
    site.ledger.write(lambda conn: conn.execute(earlier.filter_by(token=ending.parent.name)))
    assert pipeline.run().ok
    visit("/run?id=killed")
    expect(page.locator("tbody .badge")).to_have_text("succeeded")
    expect(page.locator("[data-label=Took]")).to_have_text(re.compile(r"^[\d.]+s\s*$"))

    books.see(numbered(1))
    books.work(books.claim("untimed"), Fate.CRASHED)
    visit("/run?id=untimed")
    expect(page.locator("[data-label=Took]")).to_have_text("\N{EN DASH}")
