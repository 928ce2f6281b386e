import gzip
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest

from batchmap import Files
from batchmap.errors import Denied, NotThere, Unreadable
from batchmap.storage import storage_for
from batchmap.storage.bucket import LARGE, SLICES_AT_ONCE
from batchmap.storage.place import Retained
from batchmap.testing import FakeAws, FakeGcs
from batchmap.testing.http import Fault
from tests.sources.test_files import listing

pytestmark = pytest.mark.long

LABELS = {"batchmap-owner": "me"}
only_gcs = pytest.mark.parametrize("cloud", ["gs"], indirect=True)


@pytest.fixture(scope="module")
def data():
    return os.urandom(LARGE // 100 + 7) * 100


@pytest.fixture
def file(data, tmp_path):
    (tmp_path / "made").write_bytes(data)
    return tmp_path / "made"


class Cloud:
    def __init__(self, fake, scheme, scratch):
        self.fake, self.root, self.scratch = fake, f"{scheme}://films/", scratch
        self.key = f"{self.root}a b/é#1.mp4"
        fake.create_bucket("films")
        self.storage = storage_for(self.key)
        self.outputs = self.storage.outputs(self.root)

    def record(self, data=None):
        if data is not None:
            self.fake.put(self.key, data)
        (file,) = listing(Files(self.root))
        self.version, self.size = file.version, file.size
        self.fake.requests.clear()

    def fetch(self):
        return self.storage.fetch(self.key, self.version, self.scratch, self.size)

    def put(self, file, labels=LABELS, replace=False):
        return self.outputs.put(self.key, file, labels, replace=replace)

    def at(self, operation, number, action):
        seen = count(1)
        self.fake.on_request = lambda each: action() if each == operation and next(seen) == number else None


@pytest.fixture(params=["gs", "s3"])
def cloud(request, monkeypatch, tmp_path):
    with {"gs": FakeGcs, "s3": FakeAws}[request.param]() as fake:
        for name, value in fake.env.items():
            monkeypatch.setenv(name, value)
        yield Cloud(fake, request.param, tmp_path)


def test_a_small_file_costs_one_request_each_way(cloud):
    cloud.record(b"small")
    path = cloud.fetch()
    assert cloud.put(path, replace=True)
    assert [each.operation for each in cloud.fake.requests] == ["download", "upload"]


def test_slices_arrive_side_by_side_and_one_that_breaks_off_is_mended(cloud, data):
    cloud.record(data)
    together, seen = threading.Barrier(4, timeout=30), count()

    def meet(operation):
        if operation == "download" and 1 <= next(seen) <= 4 and together.wait() == 0:
            return Fault(cut_after=100_000)

    cloud.fake.on_request = meet
    assert cloud.fetch().read_bytes() == data
    assert not together.broken


@pytest.mark.parametrize("change", ["overwritten", "shortened", "deleted"])
def test_a_version_that_goes_during_the_download_is_gone(cloud, data, change):
    cloud.record(data)

    def go():
        if change == "deleted":
            cloud.fake.delete(cloud.key)
        else:
            cloud.fake.put(cloud.key, data[::-1] if change == "overwritten" else b"short")

    cloud.at("download", 3, go)
    assert cloud.fetch() is None


def test_a_version_that_goes_before_the_first_slice_is_gone(cloud, data):
    cloud.record(data)
    cloud.at("download", 1, lambda: Fault(before_reply=lambda: cloud.fake.put(cloud.key, b"other")))
    assert cloud.fetch() is None


def test_a_refused_slice_and_a_wrong_checksum_are_told_apart(cloud, data):
    cloud.record(data)
    cloud.at("download", 3, lambda: Fault(status=403))
    with pytest.raises(Denied):
        cloud.fetch()
    cloud.fake.corrupt(cloud.key)
    with pytest.raises(Unreadable, match="checksum"):
        cloud.fetch()


@only_gcs
def test_gzip_encoding_stays_and_is_not_sliced(cloud, data):
    packed = gzip.compress(data, 0)
    blob = cloud.storage.blob(cloud.key)
    blob.content_encoding = "gzip"
    blob.upload_from_string(packed)
    cloud.record()
    assert cloud.fetch().read_bytes() == packed
    assert [each.operation for each in cloud.fake.requests] == ["get", "download"]


def test_of_two_racing_outputs_one_is_published_whole_with_its_labels(cloud, data, file):
    rivals = [LABELS, {"batchmap-owner": "you"}]
    with ThreadPoolExecutor() as pool:
        won = list(pool.map(lambda labels: cloud.put(file, labels), rivals))
    assert sorted(won) == [False, True]
    assert cloud.outputs.labels(cloud.key) == rivals[won.index(True)]
    assert cloud.fake.read(cloud.key) == data
    assert cloud.fake.names(cloud.root) == [cloud.key]


@only_gcs
@pytest.mark.parametrize("lost", ["upload_part", "join_parts", "move"])
def test_an_output_replaces_its_earlier_self_despite_a_lost_reply(cloud, data, file, lost):
    cloud.fake.put(cloud.key, "earlier")
    cloud.fake.fail(lost, drop=True, after=True)
    assert cloud.put(file, replace=True)
    assert cloud.fake.read(cloud.key) == data
    assert cloud.fake.names(cloud.root) == [cloud.key]
    assert cloud.storage.client.bucket("films").get_blob("a b/é#1.mp4").content_type == "video/mp4"


@only_gcs
@pytest.mark.parametrize("refused", ["start_parts", "upload_part", "move"])
def test_a_refused_upload_stops_at_once_and_leaves_nothing(cloud, file, refused):
    cloud.fake.fail(refused, status=403, times=None)
    with pytest.raises(Denied, match="objectUser"):
        cloud.put(file)
    assert cloud.fake.count(refused) <= SLICES_AT_ONCE
    assert not cloud.fake.names(cloud.root)
    assert not cloud.fake.unfinished_uploads


@only_gcs
def test_a_draft_is_moved_and_not_copied(cloud, file):
    assert cloud.put(file)
    assert (cloud.fake.count("move"), cloud.fake.count("copy")) == (1, 0)


@only_gcs
def test_a_bucket_that_retains_its_objects_keeps_no_second_copy(cloud, data, file):
    cloud.fake.retain("films", 3600)
    assert cloud.put(file)
    assert sorted(len(cloud.fake.read(each)) for each in cloud.fake.names(cloud.root)) == [0, len(data)]
    with pytest.raises(Retained, match="retention policy"):
        cloud.put(file, replace=True)


def test_a_missing_bucket_is_named(cloud, file):
    root = cloud.root.replace("films", "flims")
    with pytest.raises(NotThere, match="flims"):
        cloud.storage.outputs(root).put(f"{root}a", file, LABELS, replace=False)


@only_gcs
def test_a_signal_does_not_wait_for_the_slices(cloud, data):
    cloud.record(data)
    released, main = threading.Event(), threading.get_ident()
    held = []

    def interrupt():
        signal.pthread_kill(main, signal.SIGINT)
        held.append(released.wait(30))

    cloud.at("download", 2, interrupt)
    with pytest.raises(KeyboardInterrupt):
        cloud.fetch()
    assert not held
    released.set()
