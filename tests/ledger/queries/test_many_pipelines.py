"""The overview asks about all pipelines at once, and tells of each what its own status does."""

from dataclasses import replace
from datetime import timedelta

from batchmap.host import HandOff
from batchmap.ledger.db.schema import items, pipelines
from batchmap.ledger.queries import status
from batchmap.ledger.work import claims, launches, results
from batchmap.model import Fate, Run
from tests.support.ageing import age
from tests.support.books import Books, listed, numbered
from tests.support.round_trips import counted
from tests.support.scans import cost_of
from tests.web.pages import Pages


def failing(books, files):
    books.see(numbered(10 + files), run=Run("first", "dag"))
    books.work(books.claim(files_per_job=1, max_jobs_limit=10), Fate.FAILED)
    books.ledger.write(claims.fail_step, books.name, Run("last"), "discovery", f"No {files}.")


def behind(books, files):
    books.see(numbered(files + 2))
    for _ in range(files + 2):
        books.claim(max_jobs_limit=0)
    own = pipelines.update().where(pipelines.c.name == books.name).values(max_wait_seconds=files * 60)
    books.ledger.write(lambda conn: conn.execute(own))


def edited(books, files):
    books.see(numbered(files), run=Run("first", "dag"), pattern="gs://b/*")
    waiting = [listed(f"gs://c/{number}.mp4") for number in range(files)]
    books.see(waiting, run=Run("first", "other"), pattern="gs://c/*.mp4", ready_when=("{stem}.json",))


def stranded(books, files):
    books.see(numbered(files), pattern="gs://b/*", delete_after=86400 * 7.0)
    books.ledger.write(results.owe, books.name, run := Run("first", "dag"), {"finished": None})
    books.work(books.claim(run))
    books.ledger.write(
        results.record_hand_off, *books.ledger.read(results.debts, books.name), HandOff.STRANDED
    )
    books.ledger.write(
        lambda conn: conn.execute(items.update().filter_by(state="done").values(doubt="unproven"))
    )


def stuck(books, files):
    books.see(numbered(files))
    books.ledger.write(launches.mark_stuck, books.launch(*books.claim()), f"No {files}.")
    books.ledger.pause(books.name, actor="ann")


def test_more_pipelines_in_trouble_cost_no_more_statements(ledger, ledger_url):
    statements, names = [], []
    for files in (1, 2):
        for trouble in (failing, behind, edited, stranded, stuck):
            names.append(f"{trouble.__name__}-{files}")
            trouble(Books(ledger, names[-1]), files)
        age(ledger_url, timedelta(hours=1))
        with counted() as seen:
            page = Pages.local(ledger_url).get("/")
        assert page.text.count("Last run: ") == len(names)
        statements.append(len(seen.statements))
    assert statements[0] == statements[1]

    def timeless(each):
        health = [replace(its, title=its.title.partition("The longest wait")[0]) for its in each.health]
        return replace(each, now=None, oldest_waiting_seconds=None, tidying=None, health=health)

    together = ledger.read(status.overview, names)
    assert list(map(timeless, together)) == [timeless(ledger.status(each.name)) for each in together]
    assert {each.name[:-2]: [its.code for its in each.health] for each in together} == {
        "failing": ["failed-step", "broken", "retrying"],
        "behind": ["overdue", "no-jobs", "behind"],
        "edited": ["companions", "clash", "outside"],
        "stranded": ["kept", "not-handed-on"],
        "stuck": ["stuck", "paused"],
    }


def test_a_large_pipeline_is_not_read_again_for_each_small_one(ledger, ledger_url):
    Books(ledger, "large").see(numbered(3000))
    ledger.write(lambda conn: conn.execute(items.update().values(state="done")))
    if not ledger.file:
        ledger.write(lambda conn: conn.exec_driver_sql("ANALYZE"))

    def cost_beside(small):
        for number in range(small):
            Books(ledger, f"small-{number}").see([])
        ledger.disconnect()
        return cost_of(lambda: Pages.local(ledger_url).get("/"), ledger_url)

    assert cost_beside(2) * 2 > cost_beside(8)
