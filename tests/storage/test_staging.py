import errno
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from batchmap.errors import BatchmapError
from batchmap.storage import storage_for


def test_without_hard_links_racing_writers_agree_on_the_first(tmp_path, monkeypatch):
    def link(*arguments):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    def write(number):
        storage.write(uri := f"{tmp_path}/{number // 8}", b"%d" % number, create_only=True)
        return storage.read(uri)

    monkeypatch.setattr(os, "link", link)
    storage = storage_for(str(tmp_path))
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(write, range(160)))) == 20
    assert len(list(tmp_path.iterdir())) == 20


def test_a_folder_that_cannot_be_removed_is_logged_and_a_flat_bucket_is_not(gcs, caplog):
    gcs.create_bucket("work")
    storage = storage_for("gs://work")
    storage.remove_folder("gs://work/token")
    assert not caplog.text
    gcs.deny("work")
    storage.remove_folder("gs://work/token")
    assert "gs://work/token may be left behind" in caplog.text


def test_a_policy_that_fails_a_write_as_a_precondition_is_not_taken_for_success(gcs):
    gcs.create_bucket("work")
    gcs.fail("upload", status=412, times=None)
    with pytest.raises(BatchmapError, match=r"Cannot write staging files.* 412"):
        storage_for("gs://work").write("gs://work/token/0.done", b"{}")
