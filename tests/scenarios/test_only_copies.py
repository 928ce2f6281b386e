"""Publishing and moving destroy nothing that is nowhere else, and say that all is there only when it is."""

import json
import os
import shutil
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path

import boto3
import pytest

from batchmap import CloudRun, Files, InTask, Ledger, Local, Pipeline
from batchmap.selection import Selection
from batchmap.testing import FakeCloudRun

pytestmark = pytest.mark.long

LEDGER = "sqlite:///ledger.db"


@pytest.fixture(autouse=True)
def in_its_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    Path("in").mkdir()
    Path("in/a.txt").write_text("first")


def pipeline(runner, pattern="in/*.txt", **options):
    return Pipeline("notes", source=Files(pattern, **options), runner=runner, ledger=LEDGER, retry_delay=0)


def writing(*names, output="out/{stem}/"):
    """A name that starts with `_` is an empty file."""

    def handle(item):
        for name in names:
            (item.out / name).parent.mkdir(exist_ok=True)
            (item.out / name).write_text("" if name.startswith("_") else item.path.read_text())

    return pipeline(InTask(handle, output=output))


def copying():
    return pipeline(InTask(lambda item: item.out.write_text(item.path.read_text()), output="out/{name}"))


def with_mounts(mounts, *command, **env):
    """Run it with mounts that no other process sees."""
    unshare = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("This machine allows no mounts")
    script = f'{mounts} && exec "$@"'
    return subprocess.run(
        [*unshare, "sh", "-c", script, "sh", *command], env=os.environ | env, capture_output=True, text=True
    )


@pytest.mark.parametrize("how", ["edited", "replaced", "deleted and written"])
def test_a_local_output_that_was_changed_by_hand_stays(how):
    assert copying().run().ok
    if how == "deleted and written":
        Path("out/a.txt").unlink()
    Path("mended" if how == "replaced" else "out/a.txt").write_text("FIRST")
    if how == "replaced":
        Path("mended").replace("out/a.txt")
    with Ledger(LEDGER) as ledger:
        ledger.requeue("notes", Selection(states=("done",)), actor="me")
    report = copying().run()
    assert Path("out/a.txt").read_text() == "FIRST"
    assert not report.ok and "batchmap did not write it" in str(report)


def test_a_folder_with_a_file_that_was_changed_by_hand_stays_whole():
    notes = writing("1.txt", "2.txt", "_SUCCESS")
    assert notes.run().ok
    Path("out/a/2.txt").write_text("mended")
    Path("in/a.txt").write_text("second")
    report = notes.run()
    assert [Path("out/a", name).read_text() for name in ("1.txt", "2.txt", "_SUCCESS")] == [
        "first",
        "mended",
        "",
    ]
    assert not report.ok


def test_a_file_that_was_changed_by_hand_is_not_deleted_as_stale():
    assert writing("1.txt", "2.txt").run().ok
    Path("out/a/2.txt").write_text("mended")
    Path("in/a.txt").write_text("second")
    assert writing("1.txt").run().ok
    assert [Path("out/a", name).read_text() for name in ("1.txt", "2.txt")] == ["second", "mended"]


@pytest.mark.parametrize("how", ["restored with other times", "noted by an older worker"])
def test_an_unchanged_local_output_is_still_replaced(how):
    assert copying().run().ok
    os.utime("out/a.txt", (1, 1))
    if how == "noted by an older worker":
        (note,) = Path("out/.batchmap-outputs").glob("?" * 32)
        labels = json.loads(note.read_text())
        note.write_text(
            json.dumps(
                {f"batchmap-{each}": labels[f"batchmap-{each}"] for each in ("owner", "input", "pipeline")}
            )
        )
    Path("in/a.txt").write_text("second")
    assert copying().run().ok
    assert Path("out/a.txt").read_text() == "second"


def states_of(gcs, folder):
    """What a reader would find before each request."""
    states = []

    def look(operation):
        states.append({name.removeprefix(folder) for name in gcs.names(folder) if ".batchmap" not in name})

    gcs.on_request = look
    return states


@pytest.mark.parametrize("last", ["_SUCCESS", "_ANY_EMPTY_FILE", "a.done", "manifest.json", "master.m3u8"])
def test_what_says_that_a_folder_is_whole_comes_last(gcs, last):
    gcs.create_bucket("out")
    names = {
        *(f"part-{number}" for number in range(16)),
        *(f"{number}/index.m3u8" for number in range(8)),
        last,
    }
    states = states_of(gcs, "gs://out/a/")
    assert writing(*sorted(names), output="gs://out/{stem}/").run().ok
    assert len(gcs.names("gs://out/a/")) == len(names) + 1
    # The last request is its own upload.
    assert states[-1] == names - {last}


def test_a_master_playlist_comes_after_those_beside_it(gcs):
    def handle(item):
        (item.out / "all.m3u8").write_text("0.m3u8")
        for number in range(16):
            (item.out / f"{number}.m3u8").write_text("0.ts")

    gcs.create_bucket("out")
    states = states_of(gcs, "gs://out/a/")
    assert pipeline(InTask(handle, output="gs://out/{stem}/")).run().ok
    assert states[-1] == {f"{number}.m3u8" for number in range(16)}


def test_a_folder_never_looks_whole_while_it_holds_two_tries(gcs):
    gcs.create_bucket("out")
    old, new = ({"part-0", f"part-{each}", "index.m3u8", "_SUCCESS"} for each in ("old", "new"))
    assert writing(*old, output="gs://out/{stem}/").run().ok
    Path("in/a.txt").write_text("second")
    notes = writing(*new, output="gs://out/{stem}/")
    gcs.fail("upload", status=403)
    assert not notes.run().ok
    assert not {"gs://out/a/_SUCCESS", "gs://out/a/index.m3u8"} & set(gcs.names("gs://out/"))
    with Ledger(LEDGER) as ledger:
        ledger.requeue("notes", Selection(states=("pending",)), actor="me")
    states = states_of(gcs, "gs://out/a/")
    assert notes.run().done == 1
    assert states[-1] == new - {"_SUCCESS"}


@pytest.fixture
def s3(aws):
    for bucket in ("uploads", "archive"):
        aws.create_bucket(bucket)
    keys = {"aws_access_key_id": "testing", "aws_secret_access_key": "testing"}
    return boto3.client("s3", "us-east-1", endpoint_url=aws.endpoint, **keys)


@pytest.mark.parametrize("denied", ["nothing", "reading tags", "writing tags"])
def test_a_large_file_leaves_s3_only_when_its_copy_has_its_tags(aws, s3, denied):
    s3.put_object(Bucket="uploads", Key="a.txt", Body=bytes(64 << 20), Tagging="keep=7%20years")
    notes = pipeline(InTask(lambda item: None), "s3://uploads/*.txt", move_to="s3://archive")
    if denied == "reading tags":
        aws.fail("download", status=403, times=None)
    elif denied == "writing tags":  # The only upload after the copy has appeared.
        aws.on_request = lambda _: aws.fail("upload", status=403) if aws.names("s3://archive/") else None
    reports = [notes.run(), notes.run()]
    if denied != "nothing":
        assert aws.names("s3://uploads/") == ["s3://uploads/a.txt"]
        assert all(not each.ok and "s3:PutObjectTagging" in str(each) for each in reports)
    aws.on_request = None
    aws.heal()
    assert notes.run().ok
    assert (aws.names("s3://uploads/"), aws.names("s3://archive/")) == ([], ["s3://archive/a.txt"])
    assert s3.get_object_tagging(Bucket="archive", Key="a.txt")["TagSet"] == [
        {"Key": "keep", "Value": "7 years"}
    ]


def test_a_move_in_s3_keeps_the_expiry_and_the_redirect(s3):
    details = {"Expires": datetime(2040, 1, 1, tzinfo=UTC), "WebsiteRedirectLocation": "/b.txt"}
    s3.put_object(Bucket="uploads", Key="a.txt", **details)
    assert pipeline(InTask(lambda item: None), "s3://uploads/*.txt", move_to="s3://archive").run().ok
    copy = s3.head_object(Bucket="archive", Key="a.txt")
    assert {name: copy.get(name) for name in details} == details


def test_the_same_bytes_that_arrive_while_a_deletion_is_repeated_run_again(aws, s3):
    def upload_again(operation):
        if operation == "delete":
            aws.on_request = None
            aws.put("s3://uploads/a.txt", "same")

    aws.put("s3://uploads/a.txt", "same", created=1_700_000_000)
    aws.fail("delete", status=503)
    aws.on_request = upload_again
    notes = pipeline(InTask(lambda item: None), "s3://uploads/*.txt", move_to="s3://archive")
    assert [notes.run().done for _ in range(3)] == [1, 1, 0]


def test_a_folder_that_is_mounted_as_its_own_archive_is_refused():
    Path("archive").mkdir()
    run = ["batchmap", "run", "notes", "in/*.txt", "--move-to", "archive", "--", "sh", "-c", "echo >> ran"]
    runs = [with_mounts("mount --bind in archive", *run, BATCHMAP_LEDGER=LEDGER) for _ in range(2)]
    assert Path("ran").read_text() == "\n"
    assert all(each.returncode == 1 and "inside the pattern" in each.stdout for each in runs)
    assert {each.name: each.read_text() for each in Path("in").iterdir()} == {"a.txt": "first"}


@pytest.mark.parametrize("platform", ["KUBERNETES_SERVICE_HOST", "AWS_BATCH_JOB_ID"])
def test_a_container_on_another_platform_does_not_publish_to_its_own_disk(gcs, tmp_path, platform):
    gcs.create_bucket("work")
    if tmp_path.stat().st_dev not in (Path("/").stat().st_dev, Path("/tmp").stat().st_dev):
        pytest.skip("The temporary folder is a volume")
    elsewhere = [
        "env",
        "-u",
        "CLOUD_RUN_EXECUTION",
        f"{platform}=127.0.0.1",
        sys.executable,
        "-m",
        "batchmap",
    ]
    with FakeCloudRun(env=gcs.env) as cloud:
        command = [*elsewhere, "exec", "--output", f"{tmp_path}/out/{{name}}", "--", "cp", "{path}", "{out}"]
        cloud.add_job("copy", command, max_retries=0)
        where = {"region": "us-central1", "staging": "gs://work/b", "endpoint": cloud.endpoint}
        report = pipeline(CloudRun("copy", poll_interval=0.05, **where)).run()
    assert (report.done, Path("out").exists()) == (0, False)
    assert "would be lost when the job ends" in str(report)


def test_a_pod_does_not_publish_to_a_volume_in_memory(gcs):
    gcs.create_bucket("work")
    Path("out").mkdir()
    command = ["batchmap", "exec", "--output", "out/{name}", "--", "cp", "{path}", "{out}"]
    env = {"BATCHMAP_MANIFEST": "gs://work/token/manifest.json", "KUBERNETES_SERVICE_HOST": "127.0.0.1"}
    assert "would be lost when the job ends" in with_mounts("mount -t tmpfs none out", *command, **env).stderr


def test_a_pipeline_that_runs_wholly_in_a_pod_publishes_there(monkeypatch):
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    assert pipeline(Local(["cp", "{path}", "{out}"], output="out/{name}")).run().done == 1


NO_LINKS = """
import errno, os

def link(*arguments, **options):
    raise OSError(errno.EPERM, os.strerror(errno.EPERM))

os.link = link
"""


def test_staging_needs_no_hard_links(tmp_path):
    Path("sitecustomize.py").write_text(NO_LINKS)
    run = ["batchmap", "run", "notes", "in/*.txt", "--", "cp", "{path}", "copy"]
    env = os.environ | {"PYTHONPATH": str(tmp_path), "BATCHMAP_LEDGER": LEDGER}
    ended = subprocess.run(run, env=env, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    assert Path("copy").read_text() == "first"
