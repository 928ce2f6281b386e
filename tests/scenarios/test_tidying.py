"""`move_to=` and `delete_after=`, through whole runs."""

import os
import shutil
import subprocess
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from batchmap import Files, Ledger
from batchmap.core.plan import plan_run
from batchmap.doctor.files import check_tidying
from batchmap.errors import ConfigError
from batchmap.host import Host, own_run
from batchmap.selection import Selection
from batchmap.sources.archive import check_target
from batchmap.sources.spec import SourceSpec
from batchmap.storage.bucket import LARGE
from batchmap.testing.http import Fault
from tests.support.ageing import age
from tests.support.places import open_place
from tests.support.unprivileged import unprivileged

pytestmark = pytest.mark.long

WEEK = timedelta(days=7, minutes=1)


def on(*kinds):
    return pytest.mark.parametrize("place", kinds, indirect=True)


@pytest.fixture
def place(request, tmp_path):
    with open_place(getattr(request, "param", "local"), request, tmp_path) as opened:
        yield opened


@pytest.fixture
def url(tmp_path):
    return f"sqlite:///{tmp_path}/ledger.db"


def why(url, name):
    with Ledger(url) as ledger:
        return ledger.why("clips", name).verdict()


def fill(place, *names):
    for name in names:
        place.put(f"{place.inbox}/{name}", name.encode())


def refuse_bad(item):
    assert "bad" not in item.key


@on("gcs", "s3", "local", "two file systems")
def test_each_version_is_moved_and_replaces_nothing(place, url):
    name, pipeline = "a b/動画 #1+%41?.mp4", place.pipeline(url, move_to=place.archive, handler=refuse_bad)
    fill(place, name, "bad.mp4", "notes.txt")
    assert pipeline.run().done == 1
    assert place.contents(place.archive) == {name: name.encode()}
    assert f"Moved to {place.archive}/{name} at" in why(url, name)
    place.put(f"{place.inbox}/{name}", b"again")
    assert pipeline.run().done == 1
    assert set(place.contents(place.inbox)) == {"bad.mp4", "notes.txt"}
    archived = place.contents(place.archive)
    assert archived.pop(name) == name.encode()
    ((second, data),) = archived.items()
    assert data == b"again" and second.endswith(".mp4") and second in why(url, name)


def test_switching_on_takes_only_what_a_job_finished_and_the_pattern_selects(place, ledger_url, ledger):
    fill(place, "done.mp4", "bad.mp4", "imported.mp4", "skipped.mp4", "sub/outside.mp4", "changed.mp4")
    place.pipeline(ledger_url).discover()
    ledger.skip("clips", Selection(match="skipped*"), actor="me")
    ledger.import_done("clips", [f"{place.inbox}/imported.mp4"], actor="me")
    place.pipeline(ledger_url, handler=refuse_bad).run()
    ledger.import_done("clips", [f"{place.inbox}/bad.mp4"], actor="me")
    ledger.prune("clips", datetime.now(UTC) + timedelta(days=1))
    place.put(f"{place.inbox}/changed.mp4", b"newer")
    pipeline = place.pipeline(ledger_url, pattern="*.mp4", delete_after="7d", on_overwrite="ignore")
    pipeline.run()
    age(ledger_url, WEEK)
    before = place.contents(place.inbox)

    assert plan_run(pipeline, Host(), own_run()).to_tidy == 1
    assert place.contents(place.inbox) == before
    assert pipeline.run().ok
    assert before.keys() - place.contents(place.inbox).keys() == {"done.mp4"}
    for name in ("bad.mp4", "imported.mp4", "changed.mp4"):
        assert "no job of this pipeline finished" in why(ledger_url, name)
    assert "outside the pattern" in why(ledger_url, "outside.mp4")
    ledger.prune("clips", datetime.now(UTC) + timedelta(days=1))
    assert "Deleted at" in why(ledger_url, "done.mp4")


@on("gcs", "s3", "local")
def test_deleting_follows_what_the_dag_says_today(place, url):
    fill(place, "a.mp4")
    place.pipeline(url, delete_after="30d").run()
    assert f"first run after {datetime.now(UTC) + timedelta(days=30):%Y-%m}" in why(url, "a.mp4")
    age(url, 5 * WEEK)
    old, run = place.pipeline(url, delete_after="30d").steps(), own_run()
    old.discover(run)
    place.pipeline(url).run()
    old.tidy(run)
    with Ledger(url) as ledger:
        place.pipeline(url, delete_after="7d").run()
        age(url, WEEK)
        ledger.pause("clips", actor="me")
        place.pipeline(url, delete_after="7d").run()
        assert place.contents(place.inbox)
        ledger.resume("clips")
    place.pipeline(url, delete_after="7d").run()
    assert place.contents(place.inbox) == {}


@on("gcs", "s3")
def test_a_denied_move_is_a_finding_and_is_tried_again(place, url):
    fill(place, "a.mp4")
    pipeline = place.pipeline(url, move_to=place.archive)
    assert [check.result for check in check_tidying(pipeline.source, Host())] == ["ok", "ok"]
    assert place.contents(place.archive) == {}
    place.fake.deny("archive")
    removing, moving = check_tidying(pipeline.source, Host())
    assert (removing.result, moving.result) == ("ok", "FAILED") and "archive" in moving.fix
    report = pipeline.run()
    assert report.done == 1 and not report.ok and "1 finished file could not be moved" in str(report)
    assert "permission denied" in why(url, "a.mp4")
    place.fake.allow("archive")
    report = pipeline.run()
    assert report.ok and not report.claimed
    assert (place.contents(place.inbox), place.contents(place.archive)) == ({}, {"a.mp4": b"a.mp4"})
    place.fake.deny("uploads")
    assert next(check_tidying(pipeline.source, Host())).result == "FAILED"


@on("gcs", "s3")
@pytest.mark.parametrize("corrected", [True, False])
def test_a_mistyped_bucket_is_forgotten_once_the_dag_changes(place, url, corrected):
    fill(place, "a.mp4")
    assert "Correct move_to=" in str(place.pipeline(url, move_to=place.archive.replace("iv", "vi")).run())
    assert place.pipeline(url, move_to=place.archive if corrected else None).run().ok
    assert list(place.contents(place.archive if corrected else place.inbox)) == ["a.mp4"]


@on("gcs")
def test_a_requeue_or_another_run_during_the_move_changes_nothing(place, ledger_url, ledger):
    fill(place, "a.mp4")
    pipeline, meanwhile = place.pipeline(ledger_url, move_to=place.archive), []

    def interfere(operation):
        if operation == "copy" and not meanwhile:
            meanwhile.append(ledger.requeue("clips", Selection(), actor="me"))
            meanwhile.append(pipeline.run())

    place.fake.on_request = interfere
    assert pipeline.run().ok
    assert (meanwhile[0].total, meanwhile[0].left_tidied, meanwhile[1].ok) == (0, 1, True)
    assert place.fake.count("copy") == 1
    preview = ledger.requeue("clips", Selection(), actor="me", dry_run=True)
    assert preview.total == 0 and "put it back under its name" in preview.lines()[-1]


def test_a_file_that_is_requeued_first_stays_until_it_is_done_again(place, url):
    fill(place, "a.mp4")
    place.pipeline(url, delete_after="7d").run()
    age(url, WEEK)
    steps, run = place.pipeline(url, delete_after="7d").steps(), own_run()
    steps.discover(run)
    assert steps.ledger.requeue("clips", Selection(), actor="me").total == 1
    steps.tidy(run)
    assert place.contents(place.inbox)
    assert place.pipeline(url, delete_after="7d").run().done == 1
    assert place.contents(place.inbox)
    age(url, WEEK)
    place.pipeline(url, delete_after="7d").run()
    assert place.contents(place.inbox) == {}


@on("s3", "local")
def test_a_name_that_comes_back_with_the_same_version_is_new_work(place, ledger_url):
    pipeline, key = place.pipeline(ledger_url, move_to=place.archive), f"{place.inbox}/a.mp4"
    is_local = key.startswith("/")
    for data in (b"one", b"two", b"six") if is_local else (b"one", b"one"):
        if is_local:
            place.put(key, data)
            os.utime(key, (1e9, 1e9))
        else:
            place.put(key, data, 1e9)
        assert pipeline.run().done == 1
        assert place.contents(place.inbox) == {}
    assert sorted(place.contents(place.archive).values()) == (
        [b"one", b"six", b"two"] if is_local else [b"one"]
    )


@on("s3")
def test_the_same_bytes_uploaded_during_the_copy_stay(place, url):
    key, pipeline = f"{place.inbox}/a.mp4", place.pipeline(url, move_to=place.archive)
    place.put(key, b"same", 1e9)
    again = Fault(before_reply=lambda: place.put(key, b"same"))
    place.fake.on_request = lambda operation: again if operation == "upload" else None
    pipeline.run()
    place.fake.on_request = None
    assert place.contents(place.inbox) == place.contents(place.archive) == {"a.mp4": b"same"}
    assert pipeline.run().done == 1


@on("gcs", "s3")
def test_a_large_copy_keeps_its_metadata_and_survives_a_lost_reply(place, url):
    key, data = f"{place.inbox}/a.mp4", bytes(LARGE + 1 if place.inbox[0] == "s" else 100)
    pipeline = place.pipeline(url, move_to=place.archive)
    storage = pipeline.source.storage(Host(), key)
    place.fake.fail("delete", drop=True, after=True)
    if key.startswith("gs"):
        place.fake.rewrite_bytes = 30
        blob = storage.blob(key)
        blob.metadata = {"owner": "ann"}
        blob.upload_from_string(data, "video/mp4")
        assert pipeline.run().ok and place.fake.count("copy") == 4
        copy = storage.bucket("archive").get_blob("old/a.mp4")
        assert (copy.content_type, copy.metadata["owner"]) == ("video/mp4", "ann")
    else:
        details = {"ContentType": "video/mp4", "Metadata": {"owner": "ann"}}
        storage.client.put_object(Bucket="uploads", Key="in/a.mp4", Body=data, **details)
        assert pipeline.run().ok
        copy = storage.client.head_object(Bucket="archive", Key="old/a.mp4")
        assert (copy["ContentType"], copy["Metadata"]["owner"], copy["ETag"][-3:]) == (
            "video/mp4",
            "ann",
            '-2"',
        )
    assert (place.contents(place.inbox), place.contents(place.archive)) == ({}, {"a.mp4": data})


@on("local", "two file systems")
def test_a_file_that_is_open_for_writing_stays(place, url):
    fill(place, "a.mp4")
    pipeline = place.pipeline(url, move_to=place.archive)
    with Path(place.inbox, "a.mp4").open("ab") as writer:
        report = pipeline.run()
        assert report.ok and "open for writing" in str(report)
        writer.write(b" and more")
    assert pipeline.run().done == 1
    assert (place.contents(place.inbox), place.contents(place.archive)) == ({}, {"a.mp4": b"a.mp4 and more"})


def test_a_link_is_archived_as_its_contents_and_what_it_leads_to_stays(place, url, tmp_path):
    (tmp_path / "real").write_bytes(b"real")
    Path(place.inbox, "a.mp4").symlink_to("../real")
    fill(place, "b.mp4")
    Path(place.archive).mkdir()
    Path(place.archive, "b.mp4").symlink_to(f"{place.inbox}/b.mp4")
    assert place.pipeline(url, move_to=place.archive).run().ok
    assert sorted(place.contents(place.archive).values()) == [b"b.mp4", b"real"]
    assert (tmp_path / "real").exists() and not list(Path(place.inbox).iterdir())


def test_links_do_not_hide_an_archive_inside_the_pattern(place, url, tmp_path):
    fill(place, "a.mp4")
    (tmp_path / "alias").symlink_to(place.inbox)
    with pytest.raises(ConfigError, match="inside the pattern"):
        place.pipeline(url, move_to=tmp_path / "alias").run()
    Path(place.inbox, "old").symlink_to(place.archive)
    pipeline = place.pipeline(url, move_to=place.archive)
    pipeline.run()
    assert "inside the pattern" in str(pipeline.run())
    assert list(place.contents(place.archive)) == ["a.mp4"]


def test_a_backlog_gets_only_its_time(place, url):
    fill(place, *(f"{number}.mp4" for number in range(100)))
    first = place.pipeline(url)
    first.limits["files_per_job"] = 100
    first.run()
    steps, run = place.pipeline(url, move_to=place.archive).steps(), own_run()
    steps.discover(run)
    steps.tidy(run, seconds=0)
    assert 0 < len(place.contents(place.archive)) < 100
    steps.tidy(run)
    assert len(place.contents(place.archive)) == 100


@pytest.mark.parametrize(
    ("shape", "move_to", "is_inside"),
    [
        ("gs://b/in/**/*.mp4", "gs://b/in/done", True),
        ("gs://b/in/*.mp4", "gs://b/in", True),
        ("gs://b/in", "gs://b/in/done", True),
        ("gs://b/**.{mp4,mov}", "gs://b/done", True),
        ("gs://b/in/[0-9]?/*.mp4", "gs://b/in", True),
        ("gs://b/logs/<date>/*.json", "gs://b/logs", True),
        ("gs://b/logs/<date>/**", "gs://b/logs/2026-done", True),
        ("gs://b/logs/<date>/*.json", "gs://b/logs/done", False),
        ("gs://b/in/*.mp4", "gs://b/in/done", False),
        ("gs://b/in/**", "gs://b/in-done", False),
        ("gs://b/in/**", "gs://b/in/left-out", False),
    ],
)
def test_a_target_inside_the_pattern_is_refused(shape, move_to, is_inside):
    spec = SourceSpec(shape, shape, ("left-out",), move_to=move_to)
    if is_inside:
        with pytest.raises(ConfigError, match="inside the pattern"):
            check_target(spec, follow_links=False)
    else:
        check_target(spec, follow_links=False)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"move_to": "gs://b/in/done"}, "inside the pattern"),
        ({"move_to": "s3://a/done"}, "Both must be"),
        ({"move_to": "archive/videos"}, "Both must be"),
        ({"move_to": "gs://a/{reldir}"}, "plain folder"),
        ({"move_to": "gs://"}, "Give a folder"),
        ({"move_to": True}, "Give a folder"),
        ({"move_to": "gs://a", "delete_after": "7d"}, "not both"),
        ({"delete_after": 30}, "'30d'"),
        ({"delete_after": "30"}, "'30d'"),
        ({"delete_after": "+30"}, "Give it a unit"),
        ({"delete_after": "6M"}, "'6 months'"),
        ({"delete_after": False}, "not a duration"),
        ({"delete_after": "-1d"}, "not a duration"),
    ],
)
def test_bad_settings_are_refused(options, said):
    with pytest.raises(ConfigError, match=said):
        Files("gs://b/in/**", **options)


def test_settings_are_taken_as_people_type_them():
    assert Files("gs://b/in/**", move_to=' "GS://a/Old/" ', delete_after=" ").move_to == "gs://a/Old"
    assert Files("gs://b/in/**", delete_after=" '30 Days' ").delete_after == 30 * 86400


def test_the_command_reports_a_folder_that_it_may_not_write_and_then_catches_up(place, url):
    fill(place, "a.mp4")
    Path(place.archive).mkdir(0o555)
    words = ["run", "clips", place.inbox, "--ledger", url, "--move-to", place.archive, "--", "cat", "{path}"]
    denied = subprocess.run(unprivileged("python", "-m", "batchmap", *words), capture_output=True, text=True)
    assert denied.returncode == 1 and "Permission denied" in denied.stdout, denied.stdout + denied.stderr
    assert list(place.contents(place.inbox)) == ["a.mp4"]
    Path(place.archive).chmod(0o755)
    assert subprocess.run(["python", "-m", "batchmap", *words]).returncode == 0
    assert list(place.contents(place.archive)) == ["a.mp4"]


def test_companions_stay(place, url):
    fill(place, "a.mp4", "a.json")
    assert place.pipeline(url, pattern="**", ready_when="{stem}.json", move_to=place.archive).run().done == 1
    assert (list(place.contents(place.inbox)), list(place.contents(place.archive))) == (["a.json"], ["a.mp4"])


def test_a_name_that_comes_back_waits_until_its_own_companion_is_written_anew(place, ledger_url, ledger):
    read = []
    pipeline = place.pipeline(
        ledger_url,
        pattern="*.{mp4,mov}",
        ready_when=["{stem}.json", "_SUCCESS"],
        move_to=place.archive,
        handler=lambda item: read.append((item.path.name, item.companions[0].read_text())),
    )
    fill(place, "a.mp4", "a.json", "_SUCCESS")
    assert pipeline.run().done == 1
    fill(place, "a.mp4", "a.mov")
    assert "a.mp4 waits for a.json to be written anew" in str(pipeline.run())
    assert read == [("a.mp4", "a.json"), ("a.mov", "a.json")]
    assert "a.json is there, but is left from an earlier upload" in why(ledger_url, "a.mp4")
    ledger.requeue("clips", Selection(match="a.mp4"), actor="me", priority="high")
    assert pipeline.run().done == 0
    place.put(f"{place.inbox}/a.json", b"second")
    assert pipeline.run().done == 1
    place.put(f"{place.inbox}/a.json", b"third, and ahead of its file")
    fill(place, "a.mp4")
    assert pipeline.run().done == 1
    assert read[2:] == [("a.mp4", "second"), ("a.mp4", "third, and ahead of its file")]


def test_a_marker_is_not_spent_while_its_file_cannot_be_moved(place, ledger_url, ledger):
    pipeline = place.pipeline(ledger_url, ready_when="{name}.done", move_to=place.archive)
    fill(place, "a.mp4", "a.mp4.done", "b.mp4", "b.mp4.done")
    shutil.rmtree(place.archive, ignore_errors=True)
    Path(place.archive).write_text("A file is in the way, so no move is ever recorded.")
    assert pipeline.run().done == 2
    place.put(f"{place.inbox}/a.mp4", b"another upload")
    ledger.requeue("clips", Selection(match="b.mp4"), actor="me")
    assert pipeline.run().done == 2


def test_an_inbox_that_was_emptied_is_not_taken_for_a_typo(place, url):
    fill(place, "notes.txt")
    pipeline = place.pipeline(url, move_to=place.archive)
    assert "Nothing matched" in str(pipeline.run())
    fill(place, "a.mp4")
    assert pipeline.run().done == 1
    assert pipeline.run().notes == []


def test_a_file_stays_until_every_pipeline_that_selects_it_has_finished_it(place, ledger_url, ledger):
    thumbs = place.pipeline(ledger_url, "thumbs", "*.mp4", handler=refuse_bad)
    clips = place.pipeline(ledger_url, move_to=place.archive)
    thumbs.run()
    fill(place, "a.mp4", "bad.mp4", "sub/own.mp4")
    assert clips.run().done == 3
    assert set(place.contents(place.inbox)) == {"a.mp4", "bad.mp4"}
    assert "The pipeline thumbs has yet to do" in why(ledger_url, "a.mp4")
    assert thumbs.run().done == 1
    assert plan_run(clips, Host(), own_run()).to_tidy == 1
    ledger.pause("thumbs", actor="me")
    assert clips.run().ok
    assert set(place.contents(place.inbox)) == {"bad.mp4"}
    ledger.skip("thumbs", Selection(match="bad.mp4"), actor="me")
    assert clips.run().ok
    assert place.contents(place.inbox) == {}
