"""Long results are read a few at a time."""

import json
import tracemalloc

import pytest

from batchmap.ledger.work import settling
from batchmap.model import Fate, Outcome, Verdict
from tests.support.books import numbered

SIZE = 60_000


def finish(books, results):
    books.see(numbered(len(results)))
    (batch,) = books.claim("run", files_per_job=len(results))
    verdicts = [Verdict(Fate.DONE, None, 1.0, each and json.dumps(each)) for each in results]
    books.ledger.write(settling.settle, books.launch(batch), Outcome.SUCCEEDED, None, verdicts)


def peak_of(work):
    tracemalloc.start()
    try:
        return work(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("ledger_url", ["sqlite"], indirect=True)
def test_an_export_holds_few_of_them_and_a_list_holds_each_once(books):
    finish(books, ["x" * SIZE] * 600)
    whole = 600 * SIZE
    written, peak = peak_of(lambda: sum(len(each.result) for each in books.ledger.export("clips")))
    assert (written, peak < whole / 2) == (whole, True)
    results, peak = peak_of(lambda: books.ledger.results("clips", run="run"))
    assert (len(results), peak < 1.3 * whole) == (600, True)


def test_long_and_short_results_keep_their_order(books):
    made = [[None, str(number), str(number) * 5000][number % 3] for number in range(210)]
    finish(books, made)
    assert [each.result for each in books.ledger.results("clips", run="run")] == made
    assert [each.result for each in books.ledger.export("clips")] == made[::-1]
