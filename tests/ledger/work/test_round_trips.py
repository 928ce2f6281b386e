"""No write to the ledger costs a round trip for each row."""

from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta

import pytest

from batchmap import Files, Ledger
from batchmap.core.discovery import Discoverer
from batchmap.errors import BatchmapError
from batchmap.host import Host
from batchmap.ledger.work import claims, following, lanes, launches, listings, periods, settling, tidying
from batchmap.ledger.work.queue import Demand
from batchmap.limits import Limits
from batchmap.model import Discovery, Fate, Interval, Outcome, Period, Run, Tick, Verdict
from batchmap.policy.definition import Definition
from batchmap.sources.spec import SourceSpec
from tests.support.books import EPOCH, Books, listed
from tests.support.round_trips import counted

HOUR = timedelta(hours=1)
ON_A_SERVER = [pytest.mark.service, pytest.mark.postgresql]


def files(books, count, version="1"):
    """Each in a folder of its own, and of another size."""
    return [listed(f"gs://{books.name}/{n:05}/a", version, n, minute=n) for n in range(count)]


def hours(books, count):
    spans = [Interval(EPOCH + n * HOUR, EPOCH + (n + 1) * HOUR) for n in range(count)]
    return [
        Period("", span, f"gs://{books.name}/{n:05}/*", Tick(span.start, span))
        for n, span in enumerate(spans)
    ]


def one_batch(books, count, run=None, **source):
    books.see(files(books, count), run=run, **source)
    return books.claim(run, files_per_job=count)[0]


def settling_results(books, count, measured):
    execution = books.launch(one_batch(books, count))
    verdicts = [Verdict(Fate.DONE, None, 1.0, str(n), f"gs://out/{n}") for n in range(count)]
    with measured():
        books.ledger.write(settling.settle, execution, Outcome.SUCCEEDED, None, verdicts)
    assert [(each.result, each.output) for each in rows(books)] == [
        (n, f"gs://out/{n}") for n in range(count)
    ]


def settling_failures(books, count, measured):
    execution = books.launch(one_batch(books, count))
    fates = [Fate.FAILED, Fate.SKIPPED, Fate.REJECTED, Fate.GONE, Fate.DONE]
    verdicts = [Verdict(fates[n % 5], f'"{n}" \\ 動' if n % 5 < 3 else None) for n in range(count)]
    with measured():
        books.ledger.write(settling.settle, execution, Outcome.FAILED, None, verdicts)
    states = ["pending", "skipped", "failed", "gone", "done"] * (count // 5)
    assert [each.state for each in rows(books)] == states
    assert [each.error for each in rows(books)] == [each.error for each in verdicts]


def claiming(books, count, measured):
    books.see(files(books, count))
    with measured():
        claimed = books.claim(files_per_job=1, max_jobs_limit=count)
    assert [batch.items[0].key for batch in claimed] == [file.key for file in files(books, count)]
    assert books.launch(claimed[-1]).item_count == 1


def failing_unfit_keys(books, count, measured):
    batch = one_batch(books, count)
    unfit = {item.key: f"{item.key} cannot be given to the job." for item in batch.items}
    with measured():
        books.ledger.write(launches.revise_batch, books.name, batch.id, books.definition, (), unfit, ())
    assert {each.key: each.error for each in rows(books)} == unfit


def listing_overwritten_files(books, count, measured):
    books.work([one_batch(books, count)])
    with measured():
        books.see(files(books, count, "2"))
    assert [(each.state, each.version, each.size) for each in rows(books)] == [
        ("pending", "2", n) for n in range(count)
    ]


def importing_and_listing(books, count, measured):
    found = files(books, count)
    with measured():
        books.ledger.import_done(books.name, [file.key for file in found], actor="ann")
        books.see(found)
    assert [(each.state, each.size) for each in rows(books)] == [("done", n) for n in range(count)]


def sorting_by_folder(books, count, measured):
    books.see(files(books, count), pattern=f"gs://{books.name}/**")
    books.definition = replace(books.definition, fair_by="folder")
    with measured():
        claimed = books.claim(files_per_job=count)
    assert len(claimed[0].items) == count


def tidying_up(books, count, measured):
    run = Run("run")
    books.work([one_batch(books, count, run, pattern=f"gs://{books.name}/**", move_to="gs://old")])
    turn = tidying.Round(books.name, run, books.definition.source, EPOCH, (), {})
    with measured():
        chores = books.ledger.write(tidying.take, turn, count, again=False, after=None).wanted
        endings = [tidying.ChoreEnding(each, "moved", each.target) for each in chores[::2]]
        endings += [tidying.ChoreEnding(e, "failed", error=BatchmapError(e.key)) for e in chores[1::2]]
        books.ledger.write(tidying.record, turn, endings)
    assert len({each.target for each in chores}) == count
    assert chores[-2].target in "".join(books.ledger.why(books.name, chores[-2].key).lines())


def recording_periods(books, count, measured):
    listing, history = replace(books.begin(), period=hours(books, count)[-1]), hours(books, count)
    write, ended = books.ledger.write, {each.pattern: Discovery() for each in history[::2]}
    with measured():
        write(periods.add_periods, listing, history[::2])
        write(periods.record_periods, listing, history)
        write(periods.record_periods_listed, listing, ended)
    assert books.ledger.read(periods.periods_due, listing)[: count // 2 - 1] == history[-3::-2]


def following_many_intervals(books, count, measured):
    for period, file in zip(hours(books, count), files(books, count), strict=True):
        books.see([file], replace(books.begin(), period=period))
    books.work(books.claim(files_per_job=count))
    name, definition = f"after-{books.name}", Definition(SourceSpec(results_of=books.name, by_interval=True))
    write = books.ledger.write
    listing = write(listings.begin_listing, name, definition, None, Period())
    edited, demand = replace(definition, fair_by="folder"), Demand(Limits(max_jobs_limit=5))
    with measured():
        write(following.read_on, listing)
        claim = write(claims.claim, name, Run("run"), edited, demand)
    intervals = [item.interval for batch in claim.batches for item in batch.items]
    assert sorted(intervals) == [each.interval for each in hours(books, 5)]
    assert books.ledger.counts(name)["pending"] == count - 5


def rows(books):
    return sorted(books.ledger.export(books.name), key=lambda item: item.key)


@pytest.fixture(
    params=["sqlite", *(pytest.param(each, marks=ON_A_SERVER) for each in ("psycopg2", "pg8000"))]
)
def url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/ledger.db"
    _, _, rest = request.getfixturevalue("postgres").create_database().partition("://")
    return f"postgresql+{request.param}://{rest}"


WRITES = [
    settling_results,
    settling_failures,
    claiming,
    failing_unfit_keys,
    listing_overwritten_files,
    importing_and_listing,
    sorting_by_folder,
    tidying_up,
    recording_periods,
    following_many_intervals,
]


@pytest.mark.parametrize("write", WRITES)
def test_more_rows_take_no_more_round_trips(url, write):
    trips = []

    @contextmanager
    def measured():
        with counted() as seen:
            yield
        # SQLite runs in this process, so there an executemany is as one statement.
        trips.append(len(seen.statements) if url.startswith("sqlite") else seen.trips)

    with Ledger(url) as ledger:
        assert ledger.id  # Or creating the tables would be counted.
        for count in (10, 40):
            write(Books(ledger, f"of-{count}"), count, measured)
    # Tidying also asks each other pipeline whether it needs the files, and there is one more the second time.
    assert trips[1] <= trips[0] + (10 if write is tidying_up else 0)


def test_an_edit_sorts_a_large_backlog_a_part_at_a_time(books):
    books.see(files(books, 2501), pattern="gs://clips/**")
    listing = books.begin(pattern="gs://elsewhere/**")
    assert books.counts() == {"skipped": 2500, "pending": 1}
    assert not books.ledger.write(lanes.sort_more, books.name, Definition())  # Of a run from before the edit.
    Discoverer(books.ledger, listing, Files("gs://elsewhere/**"), Host(), bool)
    assert books.counts() == {"skipped": 2501}
