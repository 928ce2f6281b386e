"""A run, a page and pruning do not read through the ledger's history."""

from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import count

import pytest

from batchmap import Files, InTask, Ledger, Pipeline
from batchmap.host import HandOff
from batchmap.ledger.db.rows import lock_pipeline
from batchmap.ledger.queries import outlook, status
from batchmap.ledger.work import listings, periods, rechecks, recording, results
from batchmap.model import Discovery, Interval, Period, Run, Tick
from batchmap.policy.definition import Definition
from batchmap.sources.spec import SourceSpec
from tests.support.books import EPOCH, Books, listed, numbered
from tests.support.scans import add_history, cost_of
from tests.web.pages import Pages

NAMES = ["clips", "stopped", "other"]
CONSUMERS = {"finished": None, "load": ["finished"]}
RUNS = 1500


def begin(url):
    with Ledger(url) as ledger:
        for name in NAMES:
            Books(ledger, name).see(numbered(1), run=Run("first", name))
            ledger.write(results.owe, name, Run("first", name), CONSUMERS)


@pytest.mark.long
def test_runs_and_pages_cost_no_more_with_five_times_the_history(ledger_url, tmp_path):
    (folder := tmp_path / "in").mkdir()
    pipeline = Pipeline("clips", source=Files(folder), runner=InTask(lambda item: 1), ledger=ledger_url)
    pages, numbers = Pages.local(ledger_url), count()

    def run(dag_id):
        (folder / (name := str(next(numbers)))).touch()
        steps, run = pipeline.steps(), Run(name, dag_id, Interval(EPOCH, EPOCH))
        steps.discover(run)
        steps.see_through(steps.claim(run, consumers=CONSUMERS if dag_id else None))
        assert steps.collect(run, CONSUMERS if dag_id else None).done == 1
        assert steps.results(run)
        with steps.ledger as ledger:
            assert ledger.read(status.gauges, "clips")["failed_files"] == 0
            for debt in ledger.read(results.debts, "clips") if dag_id else ():
                ledger.write(results.record_hand_off, debt, HandOff.RECEIVED)

    def get(path):
        assert pages.client.get(path).status_code in (200, 302)

    def look_ahead():
        with Ledger(ledger_url) as ledger:
            ledger.read(outlook.outlook_of, "stopped", (), None)

    views = ("", "/runs", "/files", "/failures", "/run?id=first")
    paths = ["/", "/dag-run?dag=clips&run=first", *(f"/pipelines/stopped{view}" for view in views)]
    works = {"by hand": partial(run, ""), "run": partial(run, "clips"), "waker": look_ahead}
    works |= {path: partial(get, path) for path in paths}

    def costs():
        run("clips")
        return {name: cost_of(work, ledger_url) for name, work in works.items()}

    begin(ledger_url)
    add_history(ledger_url, NAMES, RUNS)
    young = costs()
    add_history(ledger_url, ["clips", "other"], 4 * RUNS)
    old = costs()
    assert {name: (young[name], cost) for name, cost in old.items() if cost > 1.2 * young[name] + 100} == {}


def test_pruning_costs_no_more_a_run_with_eight_times_as_many(ledger_url):
    def cost_a_run(runs):
        def prune():
            with Ledger(ledger_url) as ledger:
                assert ledger.prune("clips", datetime.now(UTC)).runs >= runs - 1

        add_history(ledger_url, ["clips", "other"], 2 * runs)
        return cost_of(prune, ledger_url) / runs

    begin(ledger_url)
    assert cost_a_run(300) * 1.3 > cost_a_run(2400)


def test_a_run_does_not_read_through_its_periods(ledger_url):
    source = SourceSpec(shape="gs://b/*/*.mp4", ready_when=("{stem}.json",), subscription="uploads")
    late, definition = ["gs://b/00007/a.mp4", "gs://b/00030/a.json", "gs://b/none/\udcff"], Definition(source)

    def hour(number):
        span = Interval(EPOCH + timedelta(hours=number), EPOCH + timedelta(hours=number + 1))
        return Period("", span, f"gs://b/{number:05}/*.mp4", Tick(span.start, span))

    history = list(map(hour, range(4000)))
    with Ledger(ledger_url) as ledger:
        listing = ledger.write(listings.begin_listing, "clips", definition, None, history[-1])
        ledger.write(periods.add_periods, listing, history)
        ledger.write(recording.record, listing, [listed(late[0])])
        ledger.write(periods.record_periods_listed, listing, {each.pattern: Discovery() for each in history})
        ledger.write(rechecks.finish_relist, listing, rechecks.Relist.OWED)
    add_history(ledger_url, ["clips"], 1)  # It also analyses the tables.

    def run():
        with Ledger(ledger_url) as ledger:
            assert ledger.read(periods.period_history, listing).latest_start == history[-1].tick.date
            ledger.write(periods.record_periods, listing, history[-1:])
            assert hour(7) in ledger.read(periods.periods_due, listing)
            assert ledger.read(periods.periods_that_may_hold, listing, late, late[1:2]) == [
                hour(30),
                hour(7),
            ]
            ledger.write(periods.record_periods_listed, listing, {history[-1].pattern: Discovery()})
            assert ledger.write(rechecks.decide_relist, listing, None) is rechecks.Relist.TIME
            ledger.write(lambda conn: periods.watch_for_return(conn, lock_pipeline(conn, "clips"), late[:1]))

    run()  # PostgreSQL's first reader also goes through the index entries of replaced rows.
    assert cost_of(run, ledger_url) < len(history) / 4
