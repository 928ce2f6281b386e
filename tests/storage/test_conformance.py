"""What every service must do. A test is skipped only where the registry says that the service lacks the ability.

A new service is one entry in `PLACES`: a function that gives a `Place`.
"""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import pytest

from batchmap import ConfigError, Files, PubSub
from batchmap.errors import NotThere
from batchmap.host import Host
from batchmap.storage import SERVICES, service_of, storage_for
from batchmap.storage.place import Chore, VersionGone
from batchmap.storage.read_ahead import ReadAhead, Recent
from batchmap.worker.addresses import Output
from tests.sources.test_files import listing
from tests.support.days import OnDay
from tests.support.sshd import Sshd


class Place(NamedTuple):
    # An empty folder, with its final slash.
    root: str
    # These take an address, and do not go through batchmap.
    put: Callable[[str, bytes], object]
    delete: Callable[[str], object]
    # A folder whose bucket, or which itself, does not exist.
    absent: str


def on_disk(root, folder):
    """For a service whose `root` is this folder."""

    def put(uri, data):
        (path := Path(folder, uri.removeprefix(root))).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)

    folder.mkdir(exist_ok=True)
    return Place(root, put, lambda uri: Path(folder, uri.removeprefix(root)).unlink(), f"{root}absent/")


def in_bucket(scheme, fake):
    fake.create_bucket("work")
    return Place(f"{scheme}work/top/", fake.put, fake.delete, f"{scheme}absent/")


def over_sftp(request, folder):
    server = Sshd(folder.with_name("sshd")).__enter__()
    request.addfinalizer(server.__exit__)
    for name, value in {
        "LOGIN": server.user,
        "KEY_FILE": server.key_file,
        "HOST_KEY": server.host_key,
    }.items():
        request.getfixturevalue("monkeypatch").setenv(f"BATCHMAP_SOURCE_{name}", str(value))
    return on_disk(f"{server.url}{folder}/", folder)


# By the service's scheme.
PLACES = {
    "": lambda request, folder: on_disk(f"{folder}/", folder),
    "gs://": lambda request, folder: in_bucket("gs://", request.getfixturevalue("gcs")),
    "s3://": lambda request, folder: in_bucket("s3://", request.getfixturevalue("aws")),
    "sftp://": over_sftp,
}
MARKS = {"sftp://": pytest.mark.service}


@pytest.fixture(
    params=[pytest.param(each, marks=MARKS.get(each.scheme, ())) for each in SERVICES],
    ids=lambda service: service.scheme.removesuffix("://") or "local",
)
def place(request, tmp_path):
    return PLACES[request.param.scheme](request, tmp_path / "top")


@pytest.fixture
def storage(place):
    return storage_for(place.root)


def needs(place, ability):
    if not (service := service_of(place.root)).can(ability):
        pytest.skip(f"{service.name} does not declare {ability!r}")


def upload(place, name, data):
    place.put(key := place.root + name, data)
    return next(file for file in listing(Files(place.root)) if file.key == key)


def streamed(storage, file, start=0, length=100):
    return bytes(ReadAhead(storage, file.key, file.version, Recent()).read(start, length))


@pytest.mark.parametrize("name", ["a.mp4", "day/a b+100%25 #1?é.mp4"])
@pytest.mark.parametrize("data", [b"0123456789", b""])
def test_a_listed_version_is_described_fetched_and_streamed(place, storage, tmp_path, name, data):
    file = upload(place, name, data)
    assert (file.version, file.size) == storage.current(file.key)[:2]
    assert file.size == len(data) and file.modified.tzinfo
    assert storage.has(file.key, file.version)
    path = storage.fetch(file.key, file.version, tmp_path, file.size)
    assert (path.name, path.read_bytes()) == (name.rpartition("/")[2], data)
    assert streamed(storage, file, 2, 3) == data[2:5]


@pytest.mark.parametrize("change", ["replaced", "deleted"])
def test_no_other_version_is_ever_read(place, storage, tmp_path, change):
    file = upload(place, "a.mp4", b"first")
    opened = ReadAhead(storage, file.key, file.version, Recent())
    place.put(file.key, b"the second") if change == "replaced" else place.delete(file.key)
    assert (storage.current(file.key) is None) == (change == "deleted")
    assert not storage.has(file.key, file.version)
    assert storage.fetch(file.key, file.version, tmp_path, file.size) is None
    with pytest.raises(VersionGone):
        opened.read(0, 5)
    with pytest.raises(VersionGone):
        streamed(storage, file)


def test_a_listing_follows_the_pattern_and_gives_companions(place):
    for name in ("a.mp4", "a.json", "b.mov", "day/c.mp4", "tmp/d.mp4"):
        place.put(place.root + name, b"x")

    def names(glob, **options):
        return sorted(
            file.key.removeprefix(place.root) for file in listing(Files(place.root + glob, **options))
        )

    assert names("**/*.mp4", exclude="tmp") == ["a.mp4", "day/c.mp4"]
    assert names("*.mp4", ready_when="{stem}.json") == ["a.json", "a.mp4"]
    assert names("day") == ["day/c.mp4"]
    assert f"{place.root}a.mp4" in Files(f"{place.root}*.avi").explain_no_match(Host())


def test_a_missing_bucket_or_folder_is_no_empty_listing(place):
    with pytest.raises(NotThere):
        listing(Files(f"{place.absent}*.mp4"))


def test_only_a_date_may_leave_a_template_without_its_folder(place):
    def keys(template, setting):
        return [key for page in Files(template).pages(OnDay(1, setting), {}) for key in page.versions]

    assert keys("{{ setting }}/{{ ds }}/*", place.root.rstrip("/")) == []
    around, _, absent = place.absent.rstrip("/").rpartition("/")
    for rest in ("*", "{{ ds }}/*"):
        with pytest.raises(NotThere):
            keys(f"{around}/{{{{ setting }}}}/{rest}", absent)


def test_staging_keeps_the_first_create_only_write_and_is_cleared(place, storage):
    needs(place, "stage")
    folder = f"{place.root}token"
    assert (storage.read(f"{folder}/owner"), storage.names(folder)) == (None, {})
    for data in (b"first", b"second"):
        storage.write(f"{folder}/owner", data, create_only=True)
        storage.write(f"{folder}/note", data)
    storage.write(f"{folder}2/note", b"a neighbour")
    assert [storage.read(f"{folder}/{name}") for name in ("owner", "note")] == [b"first", b"second"]
    assert {name: entry.size for name, entry in storage.names(folder).items()} == {"owner": 5, "note": 6}
    storage.delete(folder, ["owner", "note", "absent"])
    storage.remove_folder(folder)
    assert (storage.names(folder), list(storage.names(f"{folder}2"))) == ({}, ["note"])


def test_an_output_appears_with_its_labels_and_replaces_only_when_told_to(place, storage, tmp_path):
    needs(place, "outputs")
    store, uri = storage.outputs(place.root), f"{place.root}day/deep/a.txt"
    (file := tmp_path / "made").write_text("made")

    def owner():
        return store.labels(uri).get("batchmap-owner")  # A service may add labels of its own.

    assert store.labels(uri) is None
    assert store.put(uri, file, {"batchmap-owner": "me"}, replace=False)
    assert not store.put(uri, file, {"batchmap-owner": "you"}, replace=False)
    assert owner() == "me"
    assert store.put(uri, file, {"batchmap-owner": "you"}, replace=True)
    assert (owner(), store.below(f"{place.root}day/")) == ("you", [uri])
    place.put(uri, b"someone else's")
    assert owner() is None
    for _ in range(2):
        store.remove(uri)
    assert store.labels(uri) is None


def test_a_move_replaces_nothing_and_can_be_repeated(place, storage):
    needs(place, "tidy")
    theirs, file = upload(place, "old/a.mp4", b"theirs"), upload(place, "a.mp4", b"ours")
    chore, mover = Chore(1, file.key, file.version, file.size, theirs.key), storage.mover()
    mover.check(place.root, "removal")
    mover.check(f"{place.root}old", "archive")
    moved = mover.move(chore)
    assert {each.key: each.size for each in listing(Files(place.root))} == {theirs.key: 6, moved: 4}
    assert mover.move(chore._replace(resumed=True)) == moved


def test_only_the_finished_version_is_moved_or_deleted(place, storage):
    needs(place, "tidy")
    old, new = upload(place, "a.mp4", b"first"), upload(place, "a.mp4", b"the second")
    mover = storage.mover()
    assert mover.move(Chore(1, old.key, old.version, old.size, f"{place.root}old/a.mp4")) is None
    assert not mover.remove_version(Chore(1, old.key, old.version, old.size, None))
    assert listing(Files(place.root)) == [new]
    assert mover.remove_version(Chore(2, new.key, new.version, new.size, None))
    assert listing(Files(place.root)) == []


USES = {
    "stage": lambda root: storage_for(root).read(f"{root}owner"),
    "outputs": lambda root: Output(f"{root}{{name}}"),
    "tidy": lambda root: Files(root, delete_after="7d"),
    "events": lambda root: Files(root, events=PubSub("projects/ours/subscriptions/uploads")),
    "requester_pays": lambda root: Files(root, requester_pays="ours"),
}


def test_exactly_what_is_not_declared_is_refused(place):
    refused = set()
    for ability, use in USES.items():
        try:
            use(place.root)
        except ConfigError:
            refused.add(ability)
    assert refused == USES.keys() - service_of(place.root).abilities
