import re
from collections import Counter
from datetime import timedelta
from importlib.metadata import version
from pathlib import Path

import pytest

from batchmap import Ledger
from batchmap.selection import Selection
from tests.support.ageing import age

pytestmark = pytest.mark.long

DAG_FILE = Path(__file__).parents[2] / "dags" / "admin.py"


@pytest.fixture
def admin(airflow, world):
    return lambda **form: airflow.run(DAG_FILE, conf=form, env={"BATCHMAP_LEDGER": world.ledger_url})


def test_find_three_failures_and_redo_exactly_those(admin, airflow, world):
    world.add(2)
    names = ["bad-{{ ds }}.mp4", "bad-{% raw.mp4", "bad-3.sh"]
    bad = [key for name in names for key in world.add(script="fail", name=name)]
    pipeline = world.pipeline(max_attempts=1)
    assert not pipeline.run().ok

    listing = admin(action="ls", state="failed")
    assert listing.xcom("admin") == {"shown": 3, "more": False}
    assert all(key in listing.log for key in bad)
    stories = admin(action="why", pipeline="clips", keys="\n".join(names)).xcom("admin")
    assert [(story["key"], story["verdict"][:6]) for story in stories] == [(key, "Failed") for key in bad]

    form = {"action": "requeue", "match": "bad-*", "reason": "{{ 6 * 7 }}", "who": "ann"}
    assert "Would requeue 3 files" in admin(**form).log
    assert world.counts() == {"done": 2, "failed": 3}
    applied = admin(**form, apply=True)
    assert applied.xcom("admin")["changed"] == {"failed": 3}
    with Ledger(world.ledger_url) as ledger:
        event = ledger.why("clips", bad[0]).chapters[0].events[-1]
    assert event.detail == "{{ 6 * 7 }}"
    # Airflow 3 knows who triggered the run, and its word counts for more than the form's.
    user = "ann" if version("apache-airflow").startswith("2.") else "dag_test"
    assert event.actor == f"{user} (run {applied.run_id} of batchmap_admin)"

    before = world.handled()
    pipeline.run()
    assert world.handled() - before == Counter(bad)
    cleared = airflow.clear(applied)
    assert (cleared.ok, "already applied" in cleared.log, "Requeued" in cleared.log) == (True, True, False)
    assert world.counts() == {"done": 2, "failed": 3}


def test_status_is_the_default_and_skip_takes_keys(admin, world):
    keys = world.add(2)
    world.pipeline().discover()
    assert admin(action="skip", keys=keys[0], who="ann").ok
    assert admin(action="skip", keys=keys[0], who="ann", apply=True).ok
    status = admin()
    assert re.search(r"PENDING +RUNNING +DONE +FAILED +SKIPPED.*\n.*clips +1 +0 +0 +0 +1", status.log)
    assert status.xcom("admin")[0]["backlog_files"] == 1


def test_a_requeue_by_release_is_previewed_and_undone(admin, world):
    world.add(2)
    assert world.pipeline(release="v1").run().ok
    with Ledger(world.ledger_url) as ledger:
        ledger.requeue("clips", Selection(), actor="ann")
    assert re.search(r"0000.mp4 +v1", admin(action="ls").log)
    form = {"action": "requeue", "release": "v1", "undo": True, "who": "ann"}
    assert "a requeue or a skip can be undone" in admin(action="prune", undo=True).log
    assert "Would undo the requeue of 2 files" in admin(**form).log
    assert world.counts() == {"pending": 2}
    assert "Undid the requeue of 2 files" in admin(**form, apply=True).log
    assert world.counts() == {"done": 2}


def test_old_history_is_pruned(admin, world):
    world.add(2)
    assert world.pipeline().run().ok
    age(world.ledger_url, timedelta(days=91))
    assert admin(action="prune", apply=True).xcom("admin")["events"] == 2
    with Ledger(world.ledger_url) as ledger:
        assert ledger.why("clips", "0000.mp4").chapters[0].events[-1].kind == "pruned"


@pytest.mark.parametrize(
    ("form", "message"),
    [
        ({}, "Give a filter"),
        ({"match": "*.mov", "apply": False}, "No file of clips matches"),
        ({"state": "pending", "who": "ann"}, "You have no preview"),
        ({"state": "pending", "glob": "*.mov"}, "no field 'glob'"),
        ({"state": "pending", "list_uri": "gs://b/some.csv"}, "does not use the field List to import"),
        (
            {"action": "import", "pipeline": "clips", "keys": "/a", "match": "b"},
            "does not use the field Glob",
        ),
    ],
)
def test_a_doubtful_form_fails_and_changes_nothing(admin, world, form, message):
    world.add()
    world.pipeline().discover()
    run = admin(**{"action": "skip", "apply": True} | form)
    assert not run.ok
    assert message in run.log
    assert world.counts() == {"pending": 1}
