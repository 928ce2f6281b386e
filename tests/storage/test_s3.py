import json

import pytest

from batchmap import ConfigError, Unavailable
from batchmap.clouds.aws import AwsAccess
from batchmap.host import Host
from batchmap.sources import listing
from batchmap.sources.patterns import Pattern
from batchmap.storage.s3 import S3Storage
from tests.deployment.loopback import make_certificate, over_https


class NoCredentials(Host):
    def aws_session(self, conn_id, region):
        raise AssertionError("Plain HTTP must not get real credentials")


@pytest.fixture
def access(aws):
    aws.page_size = 2
    aws.create_bucket("work")
    return AwsAccess(NoCredentials(), endpoint=aws.endpoint)


def versions(access, pattern):
    pages = listing.pages(S3Storage(access), Pattern.parse(pattern), {})
    return {key: version for page in pages for key, version in page.versions.items()}


def test_a_create_only_write_keeps_the_first_content(access):
    storage = S3Storage(access)
    assert storage.read("s3://work/t/owner") is None
    storage.write("s3://work/t/owner", b"first", create_only=True)
    storage.write("s3://work/t/owner", b"second", create_only=True)
    assert storage.read("s3://work/t/owner") == b"first"


def test_a_folder_is_listed_across_pages_and_deleted_without_its_neighbour(aws, access):
    for name in ["t/0.done", "t/1.done", "t/2.done", "t2/0.done"]:
        aws.put(f"s3://work/{name}")
    storage = S3Storage(access)
    names = list(storage.names("s3://work/t"))
    assert names == ["0.done", "1.done", "2.done"]
    storage.delete("s3://work/t", [*names, "absent"])
    assert aws.names("s3://work/") == ["s3://work/t2/0.done"]


@pytest.mark.parametrize("name", ["a b+c.mp4", "100%25 #1?.mp4", "日本語.mp4", "x//{{ ds }}&<.mp4"])
def test_a_listed_version_is_fetched(aws, access, tmp_path, name):
    key = f"s3://work/in/{name}"
    aws.put(key, "content")
    ((listed, version),) = versions(access, "s3://work/in/**").items()
    assert listed == key
    assert S3Storage(access).has(key, version)
    assert S3Storage(access).fetch(key, version, tmp_path).read_text() == "content"


@pytest.mark.parametrize("replacement", ["other", "same", None])
def test_a_replaced_or_deleted_version_is_not_fetched(aws, access, tmp_path, replacement):
    key = "s3://work/a.mp4"
    aws.put(key, "same", created=1_700_000_000)
    version = versions(access, key)[key]
    aws.delete(key) if replacement is None else aws.put(key, replacement)
    assert not S3Storage(access).has(key, version)
    assert S3Storage(access).fetch(key, version, tmp_path) is None


def test_a_listing_starts_after_a_name(aws, access):
    for name in "abcde":
        aws.put(f"s3://work/in/{name}")
    pages = S3Storage(access).raw_pages("s3://work/in/", after="in/b")
    assert [entry["Key"] for page in pages for entry in page] == ["in/c", "in/d", "in/e"]


def test_trouble_never_reads_as_not_there(aws, access):
    storage = S3Storage(access)
    with pytest.raises(ConfigError, match="bucket does not exist"):
        storage.read("s3://absent/owner")
    aws.fail("download", status=502, times=None)
    storage.client = access.client("s3", retry=False)
    with pytest.raises(Unavailable):
        storage.read("s3://work/owner")
    aws.deny("work")
    with pytest.raises(ConfigError, match="s3:GetObject"):
        storage.has("s3://work/a.mp4", "etag@1")


def test_a_tls_error_within_a_body_is_not_the_files_fault(aws, access, tmp_path, monkeypatch):
    aws.put(key := "s3://work/a.mp4", content := bytes(200_000) + b"!")
    version, faults = versions(access, key)[key], [True]
    monkeypatch.setenv("AWS_CA_BUNDLE", str(certificate := make_certificate(tmp_path)))
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "testing")

    def garbles(data):
        return data.endswith(b"!") and faults and faults.pop()

    with over_https(aws.endpoint, certificate, garbles) as endpoint:
        storage = S3Storage(AwsAccess(endpoint=endpoint))
        assert storage.fetch(key, version, tmp_path).read_bytes() == content
        assert not faults
        faults += [True] * 100
        with pytest.raises(Unavailable):
            storage.fetch(key, version, tmp_path)
        with pytest.raises(Unavailable):
            storage.read(key)


def test_an_error_that_is_not_boto3s_own_is_not_the_files_fault(aws, tmp_path, monkeypatch):
    """For credentials that stay expired, it raises a RuntimeError."""
    stale = {"Version": 1, "AccessKeyId": "a", "SecretAccessKey": "b", "Expiration": "2020-01-01T00:00:00Z"}
    (tmp_path / "config").write_text(f"[default]\ncredential_process = echo '{json.dumps(stale)}'")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name, raising=False)
    with over_https(aws.endpoint, make_certificate(tmp_path)) as endpoint:
        storage = S3Storage(AwsAccess(endpoint=endpoint))
        with pytest.raises(Unavailable, match="still expired"):
            storage.fetch("s3://work/a.mp4", "etag@1", tmp_path)
        with pytest.raises(Unavailable, match="still expired"):
            storage.outputs("s3://work/").labels("s3://work/a.webm")


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("in/{a,b}*.mp4", ["in/a1.mp4", "in/b1.mp4"]),
        ("in/{a,sub/a}*.mp4", ["in/a1.mp4", "in/sub/a2.mp4"]),
        ("in/{sub,other}/a*.mp4", ["in/other/a3.mp4", "in/sub/a2.mp4"]),
        ("top*", ["top.mp4"]),
    ],
)
def test_a_directory_bucket_is_listed_by_folder_and_each_file_once(aws, access, pattern, expected):
    bucket = "s3://work--use1-az4--x-s3/"
    for name in ["top", "in/a1", "in/b1", "in/c1", "in/sub/a2", "in/other/a3"]:
        aws.put(f"{bucket}{name}.mp4")
    pages = listing.pages(S3Storage(access), Pattern.parse(bucket + pattern), {})
    assert sorted(key.removeprefix(bucket) for page in pages for key in page.versions) == expected
