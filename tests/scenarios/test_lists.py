"""A list selects the rows that it names: no more, and none dropped without a word."""

import pytest

from batchmap import Items, Ledger
from tests.scenarios.interfaces import admin, command
from tests.web.pages import CLIPS, Pages

DAYS = ["monday", "tuesday", "wednesday"]


def states(world):
    with Ledger(world.ledger_url) as ledger:
        return {(item.key, item.scope): item.state for item in ledger.export("clips")}


def changed_by(world, action):
    before = states(world)
    action()
    return {row: state for row, state in states(world).items() if before[row] != state}


@pytest.fixture
def exported(world):
    """Orders failed on Thursday, and is done for the days before. Returns the export of that one row."""
    pipeline = world.pipeline(source=Items(["Orders"]), max_attempts=1)
    world.deploy(command=["true"])
    for day in DAYS:
        assert pipeline.run(day).ok
    world.deploy(command=["batchmap", "exec", "--", "false"])
    assert not pipeline.run("thursday").ok
    assert world.counts() == {"done": 3, "failed": 1}
    return command(world, "ls", "clips", "--state", "failed", "--csv")


def test_an_exported_row_requeues_and_skips_only_itself(world, exported):
    def apply(action, rows=exported, code=0):
        return command(world, action, "clips", "--from-file", "-", "--yes", input=rows, code=code)

    assert changed_by(world, lambda: apply("requeue")) == {("Orders", "thursday"): "pending"}
    world.pipeline(source=Items(["Orders"])).discover("friday")
    assert changed_by(world, lambda: apply("skip")) == {("Orders", "thursday"): "skipped"}
    assert "Orders (sunday)" in apply("requeue", exported.replace("thursday", "sunday"), code=1)
    assert "Requeued 4 files" in apply("requeue", "Orders\n")


def test_a_row_pasted_into_the_admin_dag_requeues_only_itself(world, exported, airflow):
    form = {"action": "requeue", "keys": exported, "who": "ann"}
    assert admin(airflow, world, **form).ok
    assert changed_by(world, lambda: admin(airflow, world, **form, apply=True)) == {
        ("Orders", "thursday"): "pending"
    }


def test_the_pages_button_requeues_only_its_own_interval(world, exported):
    pages = Pages.local(world.ledger_url)
    preview = pages.follow(pages.get(f"{CLIPS}/file", key="Orders"), "Requeue…")
    assert changed_by(world, lambda: pages.confirm(preview)) == {("Orders", "thursday"): "pending"}
    assert "only for thursday" in preview.text


@pytest.mark.parametrize("values", [["Files", "Users"], ["Files"], ["Users", "name,rank", "Teams"]])
@pytest.mark.parametrize(("action", "state"), [(["skip", "--from-file"], "skipped"), (["import"], "done")])
def test_a_value_that_looks_like_a_header_is_kept(world, values, action, state):
    world.pipeline(source=Items(values, once=True)).discover()
    command(world, action[0], "clips", *action[1:], "-", "--yes", input="\n".join(values))
    assert world.counts() == {state: len(values)}


def test_the_admin_dag_keeps_it_too_and_says_when_it_takes_a_header(world, airflow):
    world.pipeline(source=Items(["Files", "Users"], once=True)).discover()
    assert admin(airflow, world, action="skip", keys="Files\nUsers").xcom("admin")["total"] == 2
    assert "'Name' was taken for a header" in admin(airflow, world, action="skip", keys="Name\nUsers").log


def test_a_preview_says_what_it_took_for_a_header_and_how_to_keep_it(world):
    def preview(names):
        return command(world, "import", "clips", "-", "--prefix", "gs://b/", "--dry-run", input=names)

    said = preview("Files\nUsers\n")
    assert "'Files' was taken for a header" in said
    assert "Would mark 1 file" in said
    said = preview("key\nFiles\nUsers\n")
    assert "header" not in said
    assert "Would mark 2 files" in said
