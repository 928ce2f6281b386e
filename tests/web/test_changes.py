from datetime import UTC, timedelta

import pytest

from batchmap.ledger.db.database import count_rows
from batchmap.ledger.db.schema import requests
from batchmap.ledger.queries.status import now
from batchmap.model import Fate, Run
from batchmap.web.page_request import EVERY_DAG, Visitor
from tests.support.books import Books
from tests.support.world import wait_until
from tests.web.pages import CLIPS, RUN, Pages, every_route, fill

UNCHANGED = {"done": 2, "failed": 2, "running": 2, "pending": 1}
REQUEUE = f"{CLIPS}/requeue"


@pytest.fixture
def ledger_url(tmp_path):
    return f"sqlite:///{tmp_path}/ledger.db"


@pytest.fixture
def user(ledger_url):
    def with_rights(name="bo", read=(EVERY_DAG,), edit=(EVERY_DAG,)):
        def is_authorized(method, dag_id):
            return bool({dag_id, EVERY_DAG} & set(read if method == "GET" else edit))

        return Pages.seen_by(Visitor(name, UTC, is_authorized), ledger_url)

    return with_rights


def test_a_preview_changes_nothing_and_confirming_records_who_and_why(books, pages):
    preview = pages.follow(pages.get(f"{CLIPS}/files", q="*[1-4]", since="1d"), "Requeue these…")
    assert preview.keys == ["gs://b/00001", "gs://b/00002", "gs://b/00003"]
    assert "1 running file" in preview.text
    assert "1 finished file will run again" in preview.text
    assert books.counts() == UNCHANGED
    assert "Requeued 3 files" in pages.confirm(preview).text
    assert books.counts() == {"done": 1, "running": 2, "pending": 4}
    assert "Requeued by ada. new codec" in pages.get(f"{CLIPS}/file", key="00002").text


def test_a_waiting_file_is_given_the_priority_that_was_previewed(books, pages):
    preview = pages.follow(pages.get(f"{CLIPS}/file", key="00006"), "Prioritize…")
    assert "Would give 1 file of clips high priority" in preview.text
    assert "Gave 1 file of clips low priority" in pages.confirm(pages.follow(preview, "Low")).text
    assert "It has low priority" in pages.get(f"{CLIPS}/file", key="00006").text
    pages.confirm(pages.follow(pages.get(f"{CLIPS}/files", state="pending"), "Prioritize these…"))
    assert "Prioritize" not in pages.get(f"{CLIPS}/file", key="00006").text
    assert "with low priority" in pages.follow(pages.get(REQUEUE, all="1"), "Low").text
    assert "is not a priority" in pages.get(REQUEUE, state="done", priority="top").text


def test_skipping_one_file_from_its_story(books, pages):
    pages.confirm(pages.follow(pages.get(f"{CLIPS}/file", key="00002"), "Skip…"))
    assert pages.get(f"{CLIPS}/files", state="skipped").keys == ["gs://b/00002"]


@pytest.mark.parametrize(
    ("path", "offered"),
    [
        ("file?key=00000", ["Requeue"]),
        ("file?key=00002", ["Skip", "Requeue"]),
        ("file?key=00004", []),
        ("file?key=00006", ["Skip", "Prioritize"]),
        ("files?state=done", ["Requeue"]),
        ("files?state=running", []),
        ("files?state=pending&state=running", ["Skip", "Prioritize"]),
        ("files?q=*[06]", ["Skip", "Requeue"]),
    ],
)
def test_only_what_would_change_something_is_offered(books, pages, path, offered):
    page = pages.get(f"{CLIPS}/{path}")
    buttons = [label for label in page.links if label.endswith("…")]
    assert [label.split()[0].rstrip("…") for label in buttons] == offered
    assert all(pages.follow(page, label).field("ticket") for label in buttons)


def test_a_file_that_finishes_after_the_preview_is_left_alone(books, pages):
    preview = pages.get(REQUEUE, state="done")
    previewed = books.ledger.read(now)
    wait_until(lambda: books.ledger.read(now) > previewed)
    books.work(books.claim())
    assert pages.confirm(preview).keys == preview.keys
    assert pages.get(f"{CLIPS}/files", state="done").keys == ["gs://b/00006"]


def test_a_stale_preview_says_what_it_left_out_and_leads_to_a_new_one(books, pages):
    preview = pages.get(REQUEUE, state="failed")
    previewed = books.ledger.read(now)
    wait_until(lambda: books.ledger.read(now) > previewed)
    pages.confirm(pages.get(f"{CLIPS}/skip", key="00002"))  # By its name alone.
    books.work(books.claim(), Fate.FAILED, max_attempts=1)
    result = pages.confirm(preview)
    assert result.keys == ["gs://b/00003"]
    assert "Left out: 1 file of the preview" in result.text
    assert pages.follow(result, "Preview again").keys == ["gs://b/00006"]
    assert pages.confirm(preview, ticket="too old").links["Preview again"] == "?state=failed"


def test_a_resent_form_runs_nothing_twice(books, pages):
    preview = pages.get(REQUEUE, state="failed")
    pages.confirm(preview)
    books.work(books.claim())
    again = pages.confirm(preview).text
    assert ("already applied" in again, "Requeued" in again) == (True, False)
    assert books.counts() == {"done": 5, "running": 2}


def test_no_filter_asks_first_and_no_match_offers_no_button(books, pages):
    question = pages.get(REQUEUE, q=" ")
    assert not question.all("form")
    assert "Would requeue 4 files" in pages.follow(question, "Preview for every file").text
    assert not pages.get(REQUEUE, q="nothing").all("form")


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        ({"ticket": ""}, 403),
        ({"ticket": "made.up.ticket"}, 403),
        ({"headers": {"Sec-Fetch-Site": "cross-site"}}, 403),
        ({"headers": {"Sec-Fetch-Site": "same-site"}}, 403),
        ({"path": f"{CLIPS}/skip"}, 403),
        ({"reason": "  "}, 400),
        ({"reason": "a\x00"}, 400),
        ({"reason": "a" * 200_000}, 413),
    ],
)
def test_a_form_that_is_not_the_previews_own_changes_nothing(books, pages, sent, status):
    assert pages.confirm(pages.get(REQUEUE, state="failed"), **sent).status == status
    assert books.counts() == UNCHANGED


def test_a_ticket_is_for_one_user_one_pipeline_and_one_day(books, user):
    other = fill(Books(books.ledger, "other"))
    preview = user().get(REQUEUE, state="failed")
    assert user("cy").confirm(preview).status == 403
    assert user().confirm(preview, path="/pipelines/other/requeue").status == 403
    assert user().confirm(preview, path=f"{REQUEUE}?state=failed&priority=high").status == 403
    yesterday = books.ledger.read(now) - timedelta(hours=25)
    books.ledger.write(lambda conn: conn.execute(requests.update().values(at=yesterday)))
    assert "from the last 24 hours" in user().confirm(preview).text
    assert books.counts() == other.counts() == UNCHANGED
    assert user().confirm(user().get(REQUEUE, state="failed")).status == 200
    assert books.ledger.read(count_rows, requests) == 1


def test_a_form_whose_address_has_lost_its_filter_still_changes_only_what_was_shown(books, pages):
    assert pages.confirm(pages.get(REQUEUE, key="00002"), path=REQUEUE).keys == ["gs://b/00002"]
    assert books.counts() == UNCHANGED | {"failed": 1, "pending": 2}


def test_a_reader_is_offered_no_change_and_can_make_none(books, user):
    preview, reader = user().get(REQUEUE, state="failed"), user(edit=())
    for path in ("files", "failures", "file?key=00002"):
        assert not [label for label in reader.get(f"{CLIPS}/{path}").links if "Requeue" in label]
    assert "the right to edit clips_dag" in reader.get(REQUEUE, state="failed").text
    assert reader.confirm(preview).status == 403
    assert books.counts() == UNCHANGED


def test_a_pipeline_is_hidden_from_those_who_may_not_read_its_dag(books, user):
    fill(Books(books.ledger, "theirs"), Run("r", "their_dag"))
    fill(Books(books.ledger, "no_dag"), Run("r"))
    pages = user(read=["their_dag"], edit=["their_dag"])
    assert {"clips", "theirs", "no_dag"} & set(pages.get("/").links) == {"theirs"}
    assert {"clips", "theirs", "no_dag"} <= set(user().get("/").links)
    assert "No files are on record" in pages.get("/dag-run", dag=RUN.dag_id, run=RUN.id).text
    for method, path in every_route():
        if path.startswith(CLIPS):
            assert pages.client.open(path, method=method).status_code == 404, path


def test_a_shared_pipeline_is_read_through_any_dag_and_changed_through_all(books, user):
    books.see([], run=Run("r", "second_dag"))
    one, both = ["clips_dag"], ["clips_dag", "second_dag"]
    assert user(read=one, edit=one).get(CLIPS).status == 200
    assert user(read=one, edit=one).get(REQUEUE, state="failed").status == 403
    assert user(read=one, edit=both).get(REQUEUE, state="failed").status == 200


def test_only_a_reader_of_every_dag_is_told_where_the_ledger_is(user):
    assert "ledger.db" in user().get("/").text
    assert "ledger.db" not in user(read=["clips_dag"]).get("/").text


@pytest.mark.parametrize(
    ("host", "status"),
    [
        ("localhost:9000", 200),
        ("127.0.0.1:8765", 200),
        ("other.example", 400),
        ("localhost.other.example:8765", 400),
        ("127.0.0.1.other.example", 400),
    ],
)
def test_the_local_page_answers_only_to_its_own_names(books, pages, host, status):
    assert pages.get("/", headers={"Host": host}).status == status


def test_a_release_is_found_from_the_status_redone_and_called_off(books, pages):
    release = "<b>v1</b> & {{ 2 }}"
    books.work(books.claim(), release=release)
    found = pages.follow(pages.get(CLIPS), release)
    assert found.keys == ["gs://b/00006"]
    assert "Undo" not in found.text
    pages.confirm(pages.follow(found, "Requeue these…"))
    story = pages.get(f"{CLIPS}/file", key="00006")
    assert f"Release: {release}" in story.text
    preview = pages.follow(pages.follow(story, release), "Undo requeue…")
    assert "will run again" not in preview.text
    assert pages.confirm(preview, path=f"{CLIPS}/requeue").status == 403
    assert "Undid the requeue of 1 file of clips (1 done again)." in pages.confirm(preview).text
    assert books.counts() == {"done": 3, "failed": 2, "running": 2}
    unknown = pages.get(f"{CLIPS}/files", release="v3")
    assert f"It has: {release}." in unknown.text
    assert unknown.field("release") == "v3"
