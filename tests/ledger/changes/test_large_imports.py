"""A list of any length is imported in flat memory, and in short turns at the pipeline's lock."""

import io
import tracemalloc

import pytest

from batchmap import ConfigError
from batchmap.admin.key_lists import KeyFile
from batchmap.ledger.changes.importing import import_keys


def saved(count, last=b""):
    return io.BytesIO(b"".join(b"gs://b/%0200d\n" % number for number in range(count)) + last)


@pytest.mark.long
def test_a_preview_of_a_longer_list_needs_no_more_memory(books):
    books.see([], pattern="gs://b/*")
    peaks = []
    for count in (10_000, 30_000):
        file = saved(count)
        tracemalloc.start()
        keys = KeyFile(file, "The list", lambda key: False)
        assert import_keys(books.ledger, "clips", keys, None, "ann", None, True).added == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 2_000_000  # Half of what the list grew by.


def test_repeats_count_once_and_a_bad_last_key_marks_nothing(books):
    keys = [f"gs://b/{number}" for number in range(2501)]
    with pytest.raises(ConfigError, match="not a whole URI"):
        import_keys(books.ledger, "clips", [*keys, "z"], None, "ann", None, False)
    assert books.counts() == {}
    result = import_keys(books.ledger, "clips", keys * 2, None, "ann", None, False)
    assert (result.added, result.already_done, books.counts()) == (2501, 0, {"done": 2501})


def test_the_encoding_must_fit_the_end_of_the_file_too():
    keys = KeyFile(saved(6000, "gs://b/café\nTotal: 6001".encode("cp1252")), "The list", lambda key: False)
    assert [list(keys)[-1] for _ in range(2)] == ["gs://b/café"] * 2
    assert "taken for a total" in keys.remarks[0]
