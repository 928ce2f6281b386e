"""`Results` never passes on what was made of a version that has since been replaced."""

import pytest

from batchmap import Files, InTask, Ledger, Results
from batchmap.core.steps import Steps
from batchmap.host import Host
from batchmap.model import Run
from batchmap.selection import Selection
from batchmap.worker import Reject, Skip
from tests.scenarios.test_results_as_a_source import Chain

pytestmark = pytest.mark.long


@pytest.fixture
def chain(tmp_path, ledger_url):
    return Chain(tmp_path, ledger_url)


def first_stage(chain, handler, **options):
    return chain.pipeline("embed", Files(f"{chain.folder}/in/**", **options), InTask(handler), max_attempts=1)


def raising(chain, error):
    def handler(item):
        raise error("Nothing in it.")

    return first_stage(chain, handler)


@pytest.mark.parametrize("is_queued", [False, True], ids=["unread", "queued"])
@pytest.mark.parametrize("error", [Skip, Reject, ValueError])
def test_an_old_result_is_not_loaded_when_the_new_version_makes_none(chain, error, is_queued):
    chain.put("a", "old")
    chain.put("b", "other")
    chain.embed.run()
    if is_queued:
        Steps(chain.load(), Host()).discover(Run("earlier"))
    chain.put("a", "the new one")
    raising(chain, error).run()
    assert chain.load().run().ok
    assert chain.texts() == ["other"]
    assert chain.states() == {"b": "done"} | ({"a": "gone"} if is_queued else {})

    chain.put("a", "mended")
    chain.embed.run()
    assert chain.load().run().ok
    assert chain.texts() == ["other", "mended"]


def test_a_redo_of_the_same_version_that_fails_leaves_its_result(chain, ledger_url):
    chain.put("a", "good")
    chain.embed.run()
    with Ledger(ledger_url) as ledger:
        ledger.requeue("embed", Selection(states=("done",)), actor="ann")
    assert not raising(chain, ValueError).run().ok
    assert chain.load().run().ok
    assert chain.texts() == ["good"]


def test_an_overwrite_that_is_ignored_leaves_the_result(chain):
    for text in ("first", "the second"):
        chain.put("a", text)
        chain.first(on_overwrite="ignore").run()
    assert chain.load().run().ok
    assert chain.texts() == ["first"]


def test_a_job_that_was_overtaken_by_an_upload_passes_nothing_on(chain):
    def overtaken(item):
        chain.put("a", "the new one")
        Steps(chain.embed, Host()).discover(Run("meanwhile"))
        return {"text": "old"}

    chain.put("a", "old")
    first_stage(chain, overtaken).run()
    assert chain.load().run().ok
    assert chain.texts() == []


def test_a_job_that_edits_its_input_passes_its_result_on_once_that_is_allowed(chain):
    def edit(item):
        item.path.write_text(item.path.read_text() + "+")
        return {"text": "edited"}

    chain.put("a")
    for _ in range(3):
        first_stage(chain, edit).run()
    assert chain.states("embed") == {"a": "failed"}
    first_stage(chain, edit, on_overwrite="ignore").run()
    assert chain.load().run().ok
    assert chain.texts() == ["edited"]


def test_a_third_stage_does_not_load_what_was_made_of_a_withdrawn_result(chain):
    second = chain.pipeline("second", Results(chain.embed), InTask(lambda item: item.result))
    third = chain.pipeline("load", Results(second))
    chain.put("a", "old")
    chain.put("b", "other")
    assert chain.embed.run().ok and second.run().ok
    chain.put("a", "the new one")
    raising(chain, Skip).run()
    assert second.run().ok and third.run().ok
    assert chain.texts() == ["other"]

    chain.put("a", "mended")
    assert chain.embed.run().ok and second.run().ok and third.run().ok
    assert chain.texts() == ["other", "mended"]
