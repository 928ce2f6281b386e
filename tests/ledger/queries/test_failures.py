from datetime import timedelta

import pytest

from batchmap.errors import ConfigError
from batchmap.ledger.db import rows
from batchmap.ledger.work import claims, launches, settling
from batchmap.model import Fate, Outcome, Run, Verdict
from batchmap.records.status import worst_first
from batchmap.selection import Selection
from batchmap.text.error_kinds import group_of
from tests.support.ageing import age_runs
from tests.support.books import Books, listed, numbered
from tests.support.dumps import load_dump
from tests.support.round_trips import counted


def fail(books, reasons, **options):
    execution = books.launch(books.claim(files_per_job=len(reasons), max_jobs_limit=1)[0], **options)
    items = books.ledger.read(launches.items_of, execution)
    errors = [f"job exited with code 1: {item.key}: {why}" for item, why in zip(items, reasons, strict=True)]
    books.ledger.write(
        settling.settle, execution, Outcome.FAILED, None, [Verdict(Fate.FAILED, each) for each in errors]
    )


def keys(books, **filters):
    return sorted(item.key[-1] for item in books.ledger.export("clips", Selection.parse(**filters)))


def test_a_group_selects_exactly_its_files_also_those_that_wait_for_a_retry(books):
    books.see(numbered(9))
    fail(books, ["permission denied"] + ["invalid data"] * 6, max_attempts=1)
    fail(books, ["permission denied"], retry_delay=timedelta(hours=1))
    large, small = books.ledger.failures("clips")
    assert (large.files, small.files, small.failed, small.retrying) == (6, 2, 1, 1)
    assert keys(books, group=small.id) == ["0", "7"]
    assert keys(books, states="Retrying") == keys(books, states="retrying", group=small.id) == ["7"]
    assert books.ledger.requeue("clips", Selection(group=small.id), actor="ann").total == 2
    assert books.ledger.failures("clips") == [large]


def test_a_file_leaves_its_group_however_it_leaves_its_failure(books):
    books.see(numbered(5))
    fail(books, ["no luck"] * 4, max_attempts=1)
    fail(books, ["no luck"])
    books.work(books.claim())
    books.ledger.skip("clips", Selection(keys=("00000",)), actor="ann")
    books.ledger.import_done("clips", ["gs://b/00001"], actor="ann")
    books.see([listed("gs://b/00002", "2")])
    assert [(each.files, each.example_key) for each in books.ledger.failures("clips")] == [
        (1, "gs://b/00003")
    ]


def test_a_joined_group_selects_its_files_in_round_trips_that_do_not_grow(books):
    trips = []
    for start, size in ((0, 10), (10, 100)):
        books.see(numbered(start + size))
        names = (str(number).translate(str.maketrans("0123456789", "abcdefghij")) for number in range(size))
        fail(books, [f"no customer {size * 'x'}{name}" for name in names], max_attempts=1)
        with counted() as seen:
            (group,) = books.ledger.failures("clips")
        trips.append(seen.trips)
        assert group.files == len(keys(books, group=group.id)) == start + size
    assert trips[0] == trips[1]


@pytest.mark.parametrize("version", ["0001", "0002"])
def test_the_failures_of_a_released_ledger_are_grouped(ledger_url, ledger, version):
    load_dump(version, ledger_url)
    (group,) = ledger.failures("clips")
    assert (group.error, keys(Books(ledger), group=group.id)) == ("boom", ["3"])
    assert group.id == group_of("boom")


def test_text_that_is_no_id_is_refused():
    with pytest.raises(ConfigError, match="not the id of a failure group"):
        Selection.parse(group="permission denied")


def test_unhealthy_pipelines_are_flagged_and_come_first(ledger):
    killed = Books(ledger, "killed")
    killed.begin(run=Run("monday"))
    age_runs(ledger, timedelta(hours=3))
    for name in ("fine", "retries", "unlisted"):
        Books(ledger, name).see(numbered(2))
    fail(Books(ledger, "retries"), ["no luck"])
    ledger.write(claims.fail_step, "unlisted", Run("tuesday", "nightly"), "discovery", "Cannot list it.")
    found = worst_first(map(ledger.status, ledger.read(rows.pipeline_names)))
    assert [(each.name, [finding.code for finding in each.health]) for each in found] == [
        ("killed", ["failed-step"]),
        ("unlisted", ["failed-step"]),
        ("retries", ["retrying"]),
        ("fine", []),
    ]
    assert "run tuesday of DAG nightly" in found[1].warnings()[0]
