from dataclasses import replace
from datetime import timedelta
from itertools import pairwise
from zoneinfo import ZoneInfo

import pytest

from batchmap.ledger.queries import history
from batchmap.ledger.queries.selecting import MOST_MATCHED
from batchmap.ledger.work import launches, settling
from batchmap.model import Fate, Handle, Outcome, Run, TaskRef, Verdict
from batchmap.web import charts, views
from tests.support.books import Books, listed, numbered
from tests.web.pages import CLIPS, RUN, Html, Pages

MARKUP = "<script>alert(\"x\")</script><b a='{{ 7*7 }}'>&amp;"


@pytest.fixture
def ledger_url(tmp_path):
    """The ledger's own tests cover both databases."""
    return f"sqlite:///{tmp_path}/ledger.db"


def test_the_overview_shows_each_pipeline_and_what_holds_it_back(books, pages):
    Books(books.ledger, "empty").see([])
    books.ledger.pause("clips", actor="bo", reason="new image")
    page = pages.get("/")
    assert "2 done 2 running 1 pending 2 failed" in page.text
    assert "by bo: new image" in page.text
    assert "No files yet." in page.text
    assert pages.follow(page, "2 failed").keys == ["gs://b/00002", "gs://b/00003"]


@pytest.mark.parametrize("span", charts.SPANS)
def test_the_plot_shows_the_backlog_and_the_work_done(books, pages, span):
    labels = [each.get("aria-label") for each in pages.get(CLIPS, span=span).all("svg")]
    period = charts.SPANS[span].label
    assert f"Backlog over {period}: from 0 to 3" in labels
    assert f"2 files done in {period}" in labels


def test_a_run_leads_to_its_jobs_and_its_files(books, pages):
    timeline = pages.follow(pages.get(f"{CLIPS}/runs"), RUN.id)
    assert "3 jobs, from" in timeline.text
    assert [bar["class"] for bar in timeline.all("rect")] == ["succeeded", "failed", "running"]
    assert len(pages.follow(timeline, "This run's files").keys) == 6


def test_bars_lie_where_their_jobs_ran(books):
    first, second, live = books.ledger.read(history.timeline, "clips", RUN.id)
    at = [first.sent_at + timedelta(minutes=minutes) for minutes in (0, 10, 30, 40)]
    jobs = [
        replace(first, ended_at=at[1], finished_at=at[1]),
        replace(second, sent_at=at[1], ended_at=at[2], finished_at=at[2]),
        replace(live, sent_at=at[2]),
    ]
    chart = charts.timeline(jobs, now=at[3])
    assert [(bar.left, bar.width) for bar in chart.bars] == [(0, 25), (25, 50), (75, 25)]
    assert chart.ticks == [(0, "0s"), (25, "10m"), (50, "20m"), (75, "30m")]


def test_failures_are_grouped_and_lead_to_their_files(books, pages):
    page = pages.get(f"{CLIPS}/failures")
    assert page.text.count("boom") == 1
    assert pages.follow(page, "2 files").keys == ["gs://b/00002", "gs://b/00003"]
    assert "Would requeue 2 files" in pages.follow(page, "Requeue this group…").text


@pytest.mark.parametrize(
    ("query", "numbers"),
    [
        ({"q": " B/00003 "}, [3]),
        ({"q": "*[05]"}, [0, 5]),
        ({"q": "0_0"}, []),
        ({"state": ["pending", "done"]}, [0, 1, 6]),
        ({"error": "BOOM", "q": "2"}, [2]),
        ({"since": "1h", "until": "", "run": RUN.id}, range(6)),
        ({"until": "2020-01-01"}, []),
    ],
)
def test_search(books, pages, query, numbers):
    page = pages.get(f"{CLIPS}/files", **query)
    assert (page.status, page.keys) == (200, [f"gs://b/{number:05}" for number in numbers])


def test_the_next_page_keeps_the_filters(ledger, pages):
    wanted = numbered(views.FILES_A_PAGE + 3)
    Books(ledger).see([listed("gs://a/other"), *wanted])
    first = pages.get(f"{CLIPS}/files", q="gs://b/")
    second = pages.follow(first, "Next page")
    assert sorted(first.keys + second.keys) == [each.key for each in wanted]
    assert "Next page" not in second.links


@pytest.mark.parametrize("query", [{}, {"q": "gs://b/"}, {"q": "gs://b/**", "state": "pending"}, {"q": "0*"}])
def test_files_has_a_total_and_pages_both_ways(ledger, pages, query):
    Books(ledger).see(numbered(3 * views.FILES_A_PAGE + 1))
    seen = [pages.get(f"{CLIPS}/files", **query)]
    while "Next page" in seen[-1].links:
        seen.append(pages.follow(seen[-1], "Next page"))
    assert [len(page.keys) for page in seen] == [50, 50, 50, 1]
    assert all("151 files" in page.text for page in seen)
    assert "Files 101 to 150 of 151" in seen[2].text
    assert "Previous page" not in seen[0].links
    for earlier, later in pairwise(seen):
        assert pages.follow(later, "Previous page").keys == earlier.keys


def test_a_glob_that_matches_very_many_is_counted_only_so_far(ledger, pages):
    Books(ledger).see(numbered(MOST_MATCHED + 200))
    first = pages.get(f"{CLIPS}/files", q="*")
    second = pages.follow(first, "Next page")
    assert "Over 10,000 files" in first.text
    assert "Over 10,000 files" in second.text
    assert "10,200 files" in pages.get(f"{CLIPS}/files", q="b/").text


def test_a_job_leads_to_its_own_files(books, pages):
    timeline = pages.get(f"{CLIPS}/run", id=RUN.id)
    jobs = [pages.get(link["href"]).keys for link in timeline.all("a") if "batch=" in link["href"]]
    assert jobs == [[f"gs://b/{n:05}", f"gs://b/{n + 1:05}"] for n in (0, 2, 4)]


def test_airflows_runs_and_tasks_lead_to_their_own_files(ledger, pages):
    def keys(**query):
        answer = pages.get("/dag-run", **{"dag": RUN.dag_id, "run": RUN.id} | query)
        return [key[-1] for key in pages.get(answer.headers["Location"]).keys]

    books = Books(ledger)
    books.see(numbered(4), run=RUN)
    for index, batch in enumerate(books.claim(RUN, files_per_job=1, max_jobs_limit=3)):
        books.work([batch], task=TaskRef(RUN.dag_id, RUN.id, "run_batch", index))
    books.work(books.claim(Run(RUN.id, "second_dag")))
    assert keys() == keys(task="report", index="{MAP_INDEX}") == ["0", "1", "2"]
    assert keys(dag="second_dag") == ["3"]
    assert "No files are on record" in pages.get("/dag-run", dag="other", run=RUN.id).text
    assert pages.get("/dag-run", dag="\0").status == 400

    Books(ledger, "stills").see([], run=RUN)
    assert keys(task="run_batch", index=1) == ["1"]
    choice = pages.get("/dag-run", dag=RUN.dag_id, run=RUN.id)
    assert len(pages.follow(choice, "Files of clips").keys) == 3
    assert "0 files" in pages.follow(choice, "Files of stills").text


def test_a_search_within_a_group_stays_within_it(books, pages):
    group = pages.follow(pages.get(f"{CLIPS}/failures"), "2 files")
    assert pages.get(f"{CLIPS}/files", q="b/", group=group.field("group")).keys == group.keys


def test_a_story_tells_the_error_and_the_run(books, pages):
    story = pages.follow(pages.get(f"{CLIPS}/files"), "gs://b/00002")
    assert "after 1 attempt" in story.text
    assert "boom" in story.text
    assert pages.follow(story, RUN.id).status == 200


def test_a_search_that_finds_nothing_leads_to_the_reason(books, pages):
    page = pages.get(f"{CLIPS}/files", q="sub/a.mp4")
    story = pages.follow(page, "Ask what became of “sub/a.mp4”")
    assert "does not match the pattern gs://b/*" in story.text


def test_an_idle_pipeline_has_words_for_each_empty_view(ledger, pages):
    Books(ledger).see([], run=RUN)
    assert "No files yet." in pages.get(CLIPS).text
    assert "No file matches." in pages.get(f"{CLIPS}/files").text
    assert "No failures" in pages.get(f"{CLIPS}/failures").text
    assert "launched no jobs" in pages.get(f"{CLIPS}/run", id=RUN.id).text


def test_an_empty_ledger_says_so_and_a_missing_one_is_not_created(ledger, pages, tmp_path):
    ledger.upgrade()
    assert "No pipelines to show" in pages.get("/").text
    page = Pages.local(f"sqlite:///{tmp_path}/typo.db").get("/")
    assert f"looks for the ledger at {tmp_path}/typo.db" in page.text
    page = Pages.local(f"sqlite:///{tmp_path}/typo/ledger.db").get("/")
    assert (page.status, "There is no ledger at" in page.text) == (503, True)
    assert not (tmp_path / "typo.db").exists()


def test_times_are_shown_and_read_in_the_zone(books, ledger_url):
    pages = Pages.local(ledger_url, zone=ZoneInfo("Asia/Tokyo"))
    assert "modified 2026-01-01 09:00:00 JST" in pages.get(f"{CLIPS}/file", key="00000").text
    assert "since 2020-05-06 07:00:00 JST" in pages.get(f"{CLIPS}/files", since="2020-05-06 7:00").text


@pytest.mark.parametrize(
    ("path", "status", "words"),
    [
        ("/files?state=finished", 400, "'finished' is not a state"),
        ("/files?since=03/04/2026", 400, "Write it year first"),
        ("/files?since=1h&until=2h", 400, "Nothing lies between"),
        ("/files?since=0001-01-01T00:00%2B09:00", 400, "since is"),
        ("/files?since=99999999999d", 400, "since is"),
        ("/files?q=%00", 400, "not text"),
        (f"/files?q={'a' * 3000}", 400, "Shorten it"),
        ("/files?q={1..9999}", 400, "Simplify it"),
        ("/files?run=nope", 400, "has no run 'nope'"),
        (f"/files?after={'9' * 30}", 400, "must be a number"),
        ("/file", 400, "The key is empty"),
        ("/run?id=nope", 404, "has no run 'nope'"),
        ("/run?id=%00", 400, "not text"),
        ("?span=1y", 400, "must be one of"),
        ("/requeue?since=2999-01-01", 400, "in the future"),
        ("x", 404, "no pipeline 'clipsx'"),
        ("/nothing", 404, "no such page"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_input_is_explained(books, pages, path, status, words):
    page = pages.get(CLIPS + path)
    assert page.status == status
    assert words in page.text


def test_a_bad_filter_keeps_what_was_typed(books, pages):
    page = pages.get(f"{CLIPS}/files", q=MARKUP, since="soon")
    assert (page.field("q"), page.field("since")) == (MARKUP, "soon")
    assert not page.all("script")


def fail_one(ledger, key, run, handle, error):
    books = Books(ledger)
    books.see([listed(key)], run=run, pattern=f"gs://b/{MARKUP}/*")
    (batch,) = books.claim(run)
    execution = books.intend(batch, max_attempts=1)
    ledger.write(launches.mark_sent, execution, None)
    ledger.write(launches.store_handle, execution, handle)
    ledger.write(
        settling.settle,
        ledger.read(launches.execution_of, execution.token),
        Outcome.FAILED,
        error,
        [Verdict(Fate.FAILED, error)],
    )


def test_a_group_lists_and_requeues_exactly_its_files(ledger, pages):
    for number in range(8):
        key, cause = f"gs://b/{number}.mp4", "permission denied" if number < 2 else "invalid data"
        fail_one(
            ledger, key, Run(f"run-{number}"), Handle("job"), f"ffmpeg exited with code 1: {key}: {cause}"
        )
    story = pages.get(f"{CLIPS}/file", key="0.mp4")
    group = pages.follow(story, "Files that failed in the same way")
    assert group.keys == pages.follow(pages.get(f"{CLIPS}/failures"), "2 files").keys
    assert pages.confirm(pages.follow(group, "Requeue these…")).keys == ["gs://b/0.mp4", "gs://b/1.mp4"]
    assert Books(ledger).counts() == {"pending": 2, "failed": 6}


def test_names_and_errors_stay_text_on_every_page(ledger, pages):
    key = f"gs://b/{MARKUP} #?%41+é\u202e4pm.exe"
    shown = key.replace("\u202e", "\\u202e")
    fail_one(
        ledger, key, Run(MARKUP, MARKUP), Handle(MARKUP, "javascript:alert(1)", "data:text/html,x"), MARKUP
    )
    story = pages.follow(pages.get(f"{CLIPS}/files"), shown)
    assert "after 1 attempt" in story.text
    preview = pages.follow(story, "Requeue…")
    seen = [story, preview, pages.follow(story, MARKUP)]
    seen += [pages.get(path) for path in ("/", CLIPS, f"{CLIPS}/files", f"{CLIPS}/failures", f"{CLIPS}/runs")]
    seen += [pages.confirm(preview, reason=MARKUP), pages.get(f"{CLIPS}/file", key=key)]
    for page in seen:
        assert page.status == 200
        assert MARKUP in page.text
        assert "\u202e" not in page.text
        assert not page.all("script") + page.all("b")
        assert all(link["href"].startswith("/") for link in page.all("a"))
        assert "default-src 'none'" in page.headers["Content-Security-Policy"]


def test_a_web_address_from_the_ledger_is_a_link(ledger, pages):
    logs = "https://logs.example/?a=1&b=%22"
    fail_one(ledger, "gs://b/a", RUN, Handle("job", None, logs), "boom")
    assert pages.get(f"{CLIPS}/file", key="a").links["Logs"] == logs


def test_links_and_assets_follow_a_url_prefix(books, pages):
    page = Html(pages.client.get(CLIPS, base_url="http://localhost/under/here"))
    addresses = [each["href"] for each in page.all("a") + page.all("link")]
    assert all(address.startswith("/under/here/") for address in addresses)
    assets = [pages.client.get(each["href"].removeprefix("/under/here")) for each in page.all("link")]
    assert [each.mimetype for each in assets] == ["image/svg+xml", "text/css"]
