"""Objects under a retention policy or a hold."""

import pytest

from batchmap import Files, InTask, Ledger, Pipeline
from batchmap.errors import Denied
from batchmap.records.checks import Result
from batchmap.storage import storage_for
from batchmap.storage.place import Chore, Retained


@pytest.fixture(params=["retention policy", "temporary hold"])
def cause(request):
    return request.param


@pytest.fixture
def keep(gcs, cause):
    def change(uri, is_kept=True):
        if cause == "temporary hold":
            gcs.hold(uri, is_kept)
        else:
            gcs.retain(uri.split("/")[2], 3600 * is_kept)

    return change


@pytest.fixture
def url(tmp_path):
    return f"sqlite:///{tmp_path}/ledger.db"


def test_an_output_that_cannot_be_replaced_fails_its_file_and_no_other(gcs, keep, cause, url):
    gcs.create_bucket("out")
    runner = InTask(lambda item: item.out.write_text(item.version) and None, output="gs://out/{name}")
    pipeline = Pipeline("clips", source=Files("gs://in/*"), runner=runner, ledger=url)
    first = gcs.put("gs://in/a", "x")
    assert pipeline.run().done == 1
    keep("gs://out/a")
    gcs.put("gs://in/a", "y")
    gcs.put("gs://in/b", "y")
    assert pipeline.run().done == 1
    with Ledger(url) as ledger:
        (row,) = (each for each in ledger.export("clips") if each.key == "gs://in/a")
    assert row.attempts == 1 and cause in row.error and "Grant" not in row.error
    assert gcs.read("gs://out/a") == first.encode()


def test_tidying_waits_for_a_file_that_cannot_be_removed(gcs, keep, cause, url):
    gcs.create_bucket("archive")
    gcs.put("gs://in/a", "x")
    keep("gs://in/a")
    source = Files("gs://in/*", move_to="gs://archive/")
    pipeline = Pipeline("clips", source=source, runner=InTask(lambda item: None), ledger=url)
    report = pipeline.run()
    with Ledger(url) as ledger:
        (finding,) = ledger.status("clips").health
    assert report.ok and finding.result is Result.WARNING and cause in str(finding)
    assert gcs.names("gs://archive/") == []
    keep("gs://in/a", False)
    assert pipeline.run().ok
    assert (gcs.names("gs://in/"), gcs.names("gs://archive/")) == ([], ["gs://archive/a"])


def test_a_deletion_names_what_refused_it(gcs, keep, cause):
    chore = Chore(1, "gs://in/a", gcs.put("gs://in/a", "x"), 1, None)
    mover = storage_for(chore.key).mover()
    keep(chore.key)
    with pytest.raises(Retained, match=cause):
        mover.remove_version(chore)
    keep(chore.key, False)
    gcs.fail("delete", status=403)
    with pytest.raises(Denied, match="objectUser"):
        mover.remove_version(chore)
