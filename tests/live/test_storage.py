"""The conformance suite of storage services, and what large files and holds rely on, in one bucket."""

import os
from inspect import getmembers, isfunction, signature

import pytest

from batchmap.storage import storage_for
from batchmap.storage.bucket import LARGE
from batchmap.storage.place import Chore, Retained
from tests.storage import test_conformance
from tests.storage.test_conformance import Place, storage, upload  # noqa: F401 - a fixture

pytestmark = [pytest.mark.service, pytest.mark.timeout(1800)]

# They make up a bucket's name, which in the real service could be someone else's.
_LEFT_OUT = (
    test_conformance.test_a_missing_bucket_or_folder_is_no_empty_listing,
    test_conformance.test_only_a_date_may_leave_a_template_without_its_folder,
)

globals().update(
    (name, test)
    for name, test in getmembers(test_conformance, isfunction)
    if name.startswith("test_") and "place" in signature(test).parameters and test not in _LEFT_OUT
)


@pytest.fixture
def place(root):
    blob = storage_for(root).blob
    return Place(
        f"{root}/", lambda uri, data: blob(uri).upload_from_string(data), lambda uri: blob(uri).delete(), ""
    )


def test_a_large_file_is_downloaded_in_slices(place, tmp_path):
    file = upload(place, "a.mp4", data := os.urandom(LARGE))
    assert storage_for(file.key).fetch(file.key, file.version, tmp_path, file.size).read_bytes() == data


def test_a_large_output_is_moved_into_place_with_its_labels_and_over_nothing(place, tmp_path):
    store, uri = storage_for(place.root).outputs(place.root), f"{place.root}a.mp4"
    (file := tmp_path / "made").write_bytes(os.urandom(LARGE))
    assert store.put(uri, file, {"batchmap-owner": "me"}, replace=False)
    assert not store.put(uri, file, {"batchmap-owner": "you"}, replace=False)
    assert (store.labels(uri)["batchmap-owner"], store.below(place.root)) == ("me", [uri])


def test_a_hold_refuses_a_deletion_and_shows_in_the_metadata(place):
    file = upload(place, "a.mp4", b"x")
    service = storage_for(file.key)
    blob = service.blob(file.key)
    blob.temporary_hold = True
    blob.patch()
    try:
        with pytest.raises(Retained, match="temporary hold"):
            service.mover().remove_version(Chore(1, file.key, file.version, file.size, None))
    finally:
        if blob.exists():
            blob.temporary_hold = False
            blob.patch()
