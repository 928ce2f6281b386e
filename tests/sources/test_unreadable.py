"""Which refusals are one file's own, and which say nothing about it."""

from pathlib import Path

import pytest

from batchmap import ConfigError, Files
from batchmap.clouds.aws import AwsAccess
from batchmap.errors import Unreadable
from batchmap.host import Host
from batchmap.model import Item
from batchmap.storage import storage_for
from batchmap.testing import FakeAws
from tests.sources.test_files import listing
from tests.support.unprivileged import run_python


@pytest.fixture(params=["gs", "s3"])
def bucket(request):
    fake = request.getfixturevalue({"gs": "gcs", "s3": "aws"}[request.param])
    fake.put(key := f"{request.param}://work/a b.mp4", "video")
    return fake, key


def fetch(key, scratch):
    (file,) = listing(Files(key))
    return storage_for(key).fetch(key, file.version, scratch)


def test_an_object_with_a_customer_key_is_there_but_unreadable(bucket, tmp_path):
    fake, key = bucket
    fake.encrypt(key)
    with pytest.raises(Unreadable, match="customer-supplied key"):
        fetch(key, tmp_path)
    items = [Item(key, listing(Files(key))[0].version, 5), Item(key, "1", 5)]
    assert list(map(Files(key).finder(Host()), items)) == [True, False]


@pytest.mark.parametrize("status", [400, 403])
def test_another_refusal_is_not_the_objects_fault(bucket, tmp_path, status):
    fake, key = bucket
    fake.fail("download", status=status)
    with pytest.raises(ConfigError):
        fetch(key, tmp_path)


def test_a_download_that_does_not_fit(bucket, tmp_path):
    if not Path("/dev/full").exists():
        pytest.skip("It needs a device that is always full")
    (tmp_path / "a b.mp4").symlink_to("/dev/full")
    with pytest.raises(Unreadable, match="does not fit on the job's disk"):
        fetch(bucket[1], tmp_path)


def test_a_download_that_fails_its_checksum(gcs, tmp_path):
    gcs.put("gs://work/a", "video")
    gcs.corrupt("gs://work/a")
    with pytest.raises(Unreadable, match="checksum"):
        fetch("gs://work/a", tmp_path)


def test_an_s3_download_that_fails_its_checksum(aws, tmp_path):
    aws.put("s3://work/a", "video")
    aws.corrupt("s3://work/a")
    with pytest.raises(Unreadable, match="checksum"):
        fetch("s3://work/a", tmp_path)


@pytest.mark.parametrize("storage_class", ["GLACIER", "DEEP_ARCHIVE"])
def test_an_archived_object(aws, tmp_path, storage_class):
    aws.put("s3://work/a", "video")
    aws.archive("s3://work/a", storage_class)
    with pytest.raises(Unreadable, match="archived"):
        fetch("s3://work/a", tmp_path)


def test_a_link_to_itself_is_not_there(tmp_path):
    (path := tmp_path / "a").symlink_to("a")
    assert not storage_for(str(path)).has(str(path), "1-1")
    assert storage_for(str(path)).fetch(str(path), "1-1", tmp_path) is None


def test_an_output_folder_with_a_closed_subfolder_is_not_taken_for_a_smaller_one(tmp_path):
    (closed := tmp_path / "closed").mkdir(mode=0)
    script = """
import sys
from batchmap.errors import Denied
from batchmap.storage import storage_for
try:
    print(storage_for(sys.argv[1]).outputs(sys.argv[1]).below(sys.argv[1]))
except Denied as error:
    print(error)
"""
    try:
        assert f"Permission denied ({closed})" in run_python(script, f"{tmp_path}/")
    finally:
        closed.chmod(0o700)


def test_an_s3_name_that_no_database_takes_is_named(aws):
    for name in ("a", "b\0c"):
        aws.put(f"s3://work/{name}")
    (page,) = Files("s3://work").pages(Host(), {})
    assert list(page.versions) == ["s3://work/a"]
    assert "s3://work/b\\x00c" in page.unlisted[0]


def test_the_fake_frees_the_name_of_a_versioned_bucket():
    for _ in range(2):
        with FakeAws() as aws:
            client = AwsAccess(endpoint=aws.endpoint).client("s3")
            client.create_bucket(Bucket="versioned")
            client.put_bucket_versioning(Bucket="versioned", VersioningConfiguration={"Status": "Enabled"})
            assert aws.names("s3://versioned/") == []
            for name in "aab":
                aws.put(f"s3://versioned/{name}")
            aws.delete("s3://versioned/b")
            assert aws.names("s3://versioned/") == ["s3://versioned/a"]
