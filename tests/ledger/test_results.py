from batchmap.ledger.work import settling
from batchmap.ledger.work.results import collect
from batchmap.model import Fate, Outcome, Run, Verdict
from batchmap.records.rows import csv_lines
from batchmap.selection import Selection
from tests.support.books import listed, numbered


def finish(books, batch, *made):
    """`made` has a result and an output for each item that is done. The others fail."""
    execution = books.launch(batch)
    verdicts = [Verdict(Fate.DONE, None, 1.0, *each) for each in made]
    verdicts += [Verdict(Fate.FAILED, "boom")] * (execution.item_count - len(made))
    assert books.ledger.write(settling.settle, execution, Outcome.FAILED, None, verdicts)


def results(books, run):
    return [
        (each.key, each.version, each.result, each.output) for each in books.ledger.results("clips", run=run)
    ]


def test_a_run_keeps_its_results_until_they_are_made_again(books):
    books.see([listed("a"), listed("b", minute=1)])
    finish(books, *books.claim("first"), ('{"rows": 3}', "gs://out/a"))
    first = [("a", "1", {"rows": 3}, "gs://out/a")]
    assert results(books, "first") == first

    books.see([listed("a", "2"), listed("b")])
    assert results(books, "first") == first
    for batch in books.claim("second"):
        finish(books, batch, ("0", None))
    books.ledger.requeue("clips", Selection(), actor="a person")
    assert results(books, "first") == []
    assert sorted(results(books, "second")) == [("a", "2", 0, None), ("b", "1", 0, None)]
    books.work(books.claim("third"))
    assert results(books, "second") == []
    assert {(item.result, item.output) for item in books.ledger.export("clips")} == {(None, None)}


def test_what_is_settled_after_its_run_was_collected_counts_for_the_next(books):
    books.see(numbered(2))
    early, late = books.claim("first", files_per_job=1)
    books.work([early])
    execution = books.launch(late)
    books.ledger.write(collect, "clips", Run("first"))
    books.settle(execution)
    books.claim("second")
    books.claim("third")
    assert [len(results(books, run)) for run in ("first", "second", "third")] == [1, 1, 0]


def test_the_story_and_the_export_show_them_as_text(books):
    books.see([listed("a")])
    finish(books, *books.claim(), ('"=1+1 動"', "gs://out/a/"))
    story = "\n".join(books.ledger.why("clips", "a").lines())
    assert "Output: gs://out/a/" in story
    assert 'Result: "=1+1 動"' in story
    assert list(csv_lines(books.ledger.export("clips")))[1].endswith(
        ',"""=1+1 動""",gs://out/a/,,,normal\r\n'
    )


def test_outputs_do_not_become_work_when_the_pattern_is_widened(books):
    books.see([listed("gs://b/a"), listed("gs://b/b", minute=1)])
    finish(books, *books.claim(), (None, "gs://b/out/a.webm"), (None, "gs://b/out/b/"))
    for version in "12":
        outputs = [listed("gs://b/out/a.webm", version), listed("gs://b/out/b/1.ts", version)]
        books.see([*outputs, listed("gs://b/out/b.mp4")])
        assert books.counts() == {"done": 2, "skipped": 2, "pending": 1}
