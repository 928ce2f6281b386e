"""A pipeline that does nothing is healthy only if it has nothing to do."""

from datetime import timedelta

import pytest

from batchmap import Files, InTask, Ledger
from batchmap.ledger.db.schema import pipelines
from tests.scenarios.interfaces import command
from tests.scenarios.jobs import status
from tests.support.ageing import age
from tests.support.days import OnDay
from tests.web.pages import Pages

pytestmark = pytest.mark.long

DAGS = """
from datetime import UTC, datetime, timedelta
from airflow.providers.common.compat.sdk import DAG
from batchmap import Files, InTask, Pipeline, tasks

clips = Pipeline("clips", source=Files({folder!r}), runner=InTask(print))
now = datetime.now(UTC)
with DAG("clips", **dict(start_date=datetime(2020, 1, 1, tzinfo=UTC)) | dict({arguments})):
    tasks.report(clips)(tasks.create_batches(clips)(tasks.discover(clips)()))
"""


def codes(world):
    return [each.code for each in status(world).health]


def run(world, pattern, **options):
    return world.pipeline(source=Files(pattern, **options), runner=InTask(lambda item: None)).run()


def test_a_pattern_that_matches_none_of_its_folders_files_is_a_finding_until_it_does(world):
    pattern = f"{world.folder}/*.mp4"
    run(world, pattern)
    assert codes(world) == []
    world.add(name="a.MP4")
    report = run(world, pattern)
    assert (report.ok, str(report).count("differ only in letter case"), codes(world)) == (
        True,
        1,
        ["no-match"],
    )
    assert "differ only in letter case" in Pages.local(world.ledger_url).get("/").text
    command(world, "pause", "clips")
    assert codes(world) == ["paused"]
    command(world, "resume", "clips")
    run(world, f"{world.folder}/*.MP4")
    assert codes(world) == []


def test_files_that_are_left_out_on_purpose_are_no_finding(world):
    world.add(name="draft.mp4")
    run(world, f"{world.folder}/*.mp4", exclude="draft*")
    assert codes(world) == []


@pytest.mark.parametrize(
    ("pattern", "found"), [("in/*.mp4", []), ("in", []), ("in/", []), ("other/*.mp4", ["no-match"])]
)
def test_an_empty_folder_of_a_bucket_with_other_files_is_no_finding(world, gcs, pattern, found):
    gcs.put("gs://b/other/a.txt", b"a")
    run(world, f"gs://b/{pattern}")
    assert codes(world) == found


@pytest.mark.parametrize(
    ("arguments", "days_to_finding"),
    [
        ("schedule='@hourly'", 2),
        pytest.param("schedule=timedelta(days=30)", 32, marks=pytest.mark.long),
        pytest.param("schedule=f'0 0 1 {(now.month + 2) % 12 + 1} *'", 500, marks=pytest.mark.long),
        pytest.param("schedule=None", None, marks=pytest.mark.long),
        pytest.param("schedule='@once'", None, marks=pytest.mark.long),
    ],
)
def test_a_schedule_that_has_stopped_is_a_finding(world, airflow, arguments, days_to_finding):
    (file := world.root / "dag.py").write_text(DAGS.format(folder=str(world.folder), arguments=arguments))
    assert airflow.run(file, env={"BATCHMAP_LEDGER": world.ledger_url}).ok
    quiet = timedelta(hours=20) if days_to_finding == 2 else timedelta(days=30)
    age(world.ledger_url, quiet)
    assert codes(world) == []
    age(world.ledger_url, timedelta(days=days_to_finding or 1000) - quiet)
    assert codes(world) == ["no-runs"] * bool(days_to_finding)
    page = Pages.local(world.ledger_url).get("/").text
    assert f"Last run: {status(world).last_run_at:%Y-%m-%d}" in page
    assert ("No run has started since" in page) == bool(days_to_finding)
    command(world, "pause", "clips")
    assert codes(world) == ["paused"]


def test_runs_that_pile_up_are_a_finding_until_the_named_command_is_run(world):
    run(world, world.folder)
    with Ledger(world.ledger_url) as ledger:
        ledger.write(lambda conn: conn.execute(pipelines.update().values(listings=60_000)))
    # A woken run makes several listings, so this many can come before there is anything to prune.
    assert codes(world) == []
    age(world.ledger_url, timedelta(days=91))
    (finding,) = status(world).health
    assert finding.fix in str(run(world, world.folder))
    command(world, *finding.fix.split()[1:], "--dry-run")
    assert codes(world) == ["unpruned"]
    command(world, *finding.fix.split()[1:], "--yes")
    assert codes(world) == []


@pytest.mark.parametrize(
    ("pattern", "name", "found"),
    [
        ("{{ ds }}-*.csv", "01-a.csv", []),
        ("*-{{ ds }}.csv", "a-01.csv", []),
        ("*/{{ ds }}/*.csv", "eu/01/a.csv", []),
        ("{{ ds }}/*.csv", "01/a.csv", []),
        ("{{ ds }}/*.csv", "02/a.CSV", ["no-match"]),
    ],
)
def test_the_files_of_other_days_are_no_finding(world, pattern, name, found):
    world.add(name=name)
    host = OnDay(2)
    world.pipeline(source=Files(f"{world.folder}/{pattern}")).steps(host).discover(host.run)
    assert codes(world) == found
