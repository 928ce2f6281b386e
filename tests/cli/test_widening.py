"""A command changes no more than was meant."""

import io

import pytest

from batchmap.ledger.queries import status
from tests.support.books import numbered
from tests.support.world import wait_until


def test_a_file_that_arrives_during_the_question_is_left_out(batchmap, books):
    class SlowAnswer(io.BytesIO):
        def read1(self, size=-1):
            books.see(numbered(2))
            return super().read1(size)

    books.see(numbered(1))
    seen = books.ledger.read(status.now)
    wait_until(lambda: books.ledger.read(status.now) > seen)
    assert "Skipped 1 file" in batchmap("skip", "clips", "--all", input=SlowAnswer(b"y\n"))
    assert books.counts() == {"skipped": 1, "pending": 1}


def test_what_unset_shell_variables_leave_is_refused(batchmap, books):
    books.see(numbered(1))
    assert "It is empty" in batchmap("--ledger", "", "skip", "clips", "--all", "--yes", code=2)
    assert "not a state" in batchmap("skip", "clips", "--state", ",", "--match", "*", "--yes", code=1)
    assert books.counts() == {"pending": 1}


@pytest.mark.parametrize("option", ["--exclude", "--delete-after", "--fair-by"])
def test_a_run_with_an_empty_option_does_not_start(batchmap, option):
    assert "It is empty" in batchmap("run", "clips", "*.mp4", option, "", "--", "cat", "{path}", code=2)


@pytest.mark.parametrize(
    "typed",
    [
        "skip --contains 2026 --contains mp4",
        "skip --from-file - --from-file -",
        "cancel --execution one --execution two",
    ],
)
def test_a_repeated_filter_is_not_dropped(batchmap, books, typed):
    books.see(numbered(1))
    assert "more than once" in batchmap(*typed.split(), "clips", "--yes", code=2)
    assert books.counts() == {"pending": 1}


@pytest.mark.parametrize("command", ["doctor", "plan"])
def test_a_ledger_that_would_be_ignored_is_refused(batchmap, command):
    assert "Leave --ledger out" in batchmap("--ledger", "sqlite:///other.db", command, "dag.py", code=2)
