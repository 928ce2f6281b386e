from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import pytest

from batchmap import ConfigError, Items, Local, Pipeline
from batchmap.host import Host
from batchmap.model import Interval, Run
from tests.sources.test_files import listing


def day(number):
    start = datetime(2026, 3, number, tzinfo=UTC)
    return Run(f"day-{number}", interval=Interval(start, start + timedelta(1)))


@pytest.fixture
def exporting(tmp_path, ledger_url):
    """A pipeline that appends each value and its date to a file. `fail-VALUE` makes that value fail."""
    script = f'cd {tmp_path}; echo "$BATCHMAP_KEY $BATCHMAP_DS" >> record; [ ! -e "fail-$BATCHMAP_KEY" ]'
    runner = Local(["sh", "-c", script], staging=tmp_path / "staging")

    def build(source, **options):
        return Pipeline("export", source=source, runner=runner, ledger=ledger_url, retry_delay=0, **options)

    return build


def record(tmp_path):
    return sorted(line.strip() for line in (tmp_path / "record").read_text().splitlines())


def test_values_keep_their_order_and_become_text():
    values = ["b", "a", "b", 7, date(2026, 3, 1), {"z": 1, "a": "動"}, Decimal(5)]
    for source in (Items(values), Items(lambda: iter(values))):
        assert [file.key for file in listing(source)] == [
            "b",
            "a",
            "7",
            "2026-03-01",
            '{"a": "動", "z": 1}',
            "5",
        ]


@pytest.mark.parametrize("values", ["Account", None, [""], [None], ["x" * 3000], [object()], [b"a"]])
def test_values_that_cannot_work_are_refused(values):
    with pytest.raises(ConfigError, match=r"Items\(\)"):
        listing(Items(lambda: values))


def test_each_interval_does_every_value_once_and_carries_its_own_date(exporting, tmp_path):
    pipeline = exporting(Items(["a", "b"]))
    (tmp_path / "fail-b").touch()
    assert not pipeline.steps(Host(day(1))).run(day(1)).ok
    (tmp_path / "fail-b").unlink()
    assert pipeline.steps(Host(day(2))).run(day(2)).batch_sizes == [2, 1]
    same_interval = Run("again", interval=day(2).interval)
    assert pipeline.steps(Host(same_interval)).run(same_interval).claimed == 0
    assert record(tmp_path) == [
        "a 2026-03-01",
        "a 2026-03-02",
        "b 2026-03-01",
        "b 2026-03-01",
        "b 2026-03-02",
    ]


@pytest.mark.parametrize(("once", "done"), [(False, [2, 2]), (True, [2, 0])])
def test_without_an_interval_the_run_is_the_scope(exporting, once, done):
    assert [exporting(Items(["a", "b"], once=once)).run().done for _ in done] == done


def test_a_run_takes_its_own_interval_first_and_leaves_one_that_is_about_to_be_claimed(exporting):
    steps = exporting(Items(["a", "b", "c"]), files_per_job=2, max_jobs_limit=1).steps()
    for number in (1, 2, 3):
        steps.discover(day(number))

    def days(batches):
        return [[item.interval.start.day for item in batch.items] for batch in batches]

    assert days(steps.claim(day(2))) == [[2, 2]]
    roomy = exporting(Items(["a", "b", "c"]), max_jobs_limit=9).steps()
    assert days(roomy.claim(day(3))) == [[3, 3, 3], [2]]


def test_a_list_longer_than_a_run_starves_no_value_and_says_so(exporting, tmp_path):
    pipeline = exporting(Items(["a", "b", "-1"]), files_per_job=1, max_jobs_limit=2)
    reports = [pipeline.steps(Host(day(number))).run(day(number)) for number in (1, 2)]
    assert "1 value of this run did not fit MAX_JOBS_LIMIT" in str(reports[0])
    assert "-1 2026-03-01" in record(tmp_path)


def test_a_value_has_no_path_and_is_passed_as_it_is(tmp_path):
    def run(*command):
        runner = Local(command, staging=tmp_path / "staging")
        return Pipeline(
            command[0], source=Items([-1]), runner=runner, ledger=f"sqlite:///{tmp_path}/l.db"
        ).run()

    assert "not a file" in run("cat", "{path}").failures[0].error
    assert run("test", "{item}", "-eq", "-1").ok
