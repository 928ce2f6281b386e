import gzip
import json
from pathlib import Path

import pytest

from batchmap import ConfigError, Files, InOperator, Ledger
from batchmap.core.hand_over import HandOver
from batchmap.host import Host
from batchmap.model import Run, TaskRef
from tests.support.world import CONTAINER

pytestmark = pytest.mark.long

# It knows nothing of receipts, and fails if any of its files says so.
PLAIN = (
    'python -c \'import json, os, sys; keys = json.loads(os.environ["BATCHMAP_FILES"]); '
    'open(os.environ["RECORD"], "a").writelines(json.dumps(key) + "\\n" for key in keys); '
    'sys.exit(any(open(key).read() == os.environ.get("BAD") for key in keys))\''
)


@pytest.fixture
def run(airflow, world):
    def run(**env):
        env = {"ROOT": str(world.root), "RECORD": str(world.record), "COMMAND": PLAIN} | env
        return airflow.run(Path(__file__).with_name("dags") / "own_operator.py", env=env, timeout=120)

    return run


def test_the_example_checks_13_files(airflow, world):
    for key in world.add(13):
        Path(key).write_bytes(gzip.compress(b"fine"))
    env = {"CHECKSUMS_PATTERN": str(world.folder), "CHECKSUMS_STAGING": str(world.staging)}
    dag_file = Path(__file__).parents[2] / "dags/checksums_bash.py"
    result = airflow.run(dag_file, env=env | {"BATCHMAP_LEDGER": world.ledger_url}, timeout=120)
    assert result.ok, result.log
    assert "13 done in 3 jobs [5, 5, 3]" in result.xcom("report")["text"]


def test_only_a_failed_batch_runs_again_and_a_clear_repeats_nothing(run, world, airflow):
    good, bad = world.add(10), world.add(2) + world.add(1, "no")
    first = run(BAD="no", SLOTS="1")
    assert (first.state, first.states("work")) == ("failed", ["success", "success", "failed"]), first.log
    assert sorted(each["key"] for each in first.xcom("finished")) == good
    assert ".mp4" not in json.dumps(first.xcom("hand_out"))
    again = airflow.clear(first, "work", env={"BAD": "mended"})
    assert (again.state, again.states("work")) == ("success", ["skipped", "skipped", "success"]), again.log
    assert world.handled() == dict.fromkeys(good, 1) | dict.fromkeys(bad, 2)
    assert run().ok  # With nothing to do.


def test_a_retry_skips_finished_files_and_a_later_run_settles_a_dead_one(run, world):
    good, (bad,) = world.add(2), world.add(1, "fail")
    first = run(COMMAND=" ".join(CONTAINER) + " ", RETRIES="1", DIES="yes")
    assert first.states("work") == ["failed"], first.log
    assert (world.handled(), world.counts()) == (dict.fromkeys(good, 1) | {bad: 2}, {"running": 3})
    assert run(COMMAND="exit 99").state == "failed"  # Bash's code for a skip.
    assert world.counts() == {"done": 2, "pending": 1}


@pytest.mark.service
def test_a_task_without_a_slot_makes_way_for_the_retry_that_holds_it(run, world):
    keys = world.add(6, "no")  # Both batches fail, because either may be the first to start.
    result = run(BAD="no", SLOTS="1", RETRIES="1")
    assert result.states("work") == ["failed", "failed"], result.log
    assert world.handled() == dict.fromkeys(keys, 2)
    assert "rescheduling" in result.log.lower()


def test_the_operators_own_task_settles_its_batch(run, world):
    """This DAG has no report, so it fails if Airflow stops calling the `post_execute=` that is set at run time."""
    world.add(2)
    assert run(DIES="yes").ok
    assert world.counts() == {"done": 2}


def test_names_stay_text_in_an_operator_that_copies_them_and_defers(run, world):
    keys = [world.add(name=name)[0] for name in ("{{ ds }}.mp4", "{% x.json")]
    result = run(SHAPE="copying")
    assert result.ok, result.log
    assert (world.handled(), world.counts()) == (dict.fromkeys(keys, 1), {"done": 2})


@pytest.mark.parametrize(
    ("shape", "said"),
    [("product", "more than the batches"), ("kwargs", "expand_kwargs"), ("filtered", "0 tasks")],
)
def test_a_mapping_that_does_not_line_up_is_refused_before_the_claim(run, world, shape, said):
    world.add(2)
    assert said in run(SHAPE=shape).xcom("report", key="summary")["text"]
    assert world.counts() == {"pending": 2}


class Scheduler(Host):
    state = "running"

    def task_state(self, task):
        return self.state

    def run_has_ended(self, run):
        return True


def start(world, host, index=0, **options):
    steps = world.pipeline(runner=InOperator(staging=world.staging, poll_interval=0.01), **options).steps(
        host
    )
    steps.discover(Run("first"))
    batch = steps.claim(Run("first"))[index]
    return steps, HandOver(steps, batch.id, TaskRef("", "first", "work", index)).take(0.1)


@pytest.mark.parametrize("end", ["success", "skipped", "upstream_failed"])
def test_files_are_held_while_the_task_may_run_and_a_bare_state_is_no_proof(world, end):
    world.add(2)
    steps, _ = start(world, host := Scheduler())
    for host.state in ("running", "deferred", "up_for_retry", None):
        steps.discover(None)
        assert world.counts() == {"running": 2}
    host.state = end
    assert not steps.report(Run("first")).ok
    assert world.counts() == {"pending": 2}


def test_a_retry_gets_only_what_is_selected_today_and_a_slot_is_waited_for(world):
    keys = world.add(6)
    assert start(world, Scheduler())[1].keys == keys[:5]
    assert start(world, Scheduler(), 1, max_running_jobs=1)[1] is None
    assert start(world, Scheduler(), source=Files(f"{world.folder}/000[015].mp4"))[1].keys == keys[:2]


def test_outside_airflow_it_says_what_to_do(world):
    with pytest.raises(ConfigError, match="hand_out"):
        world.pipeline(runner=InOperator(staging=world.staging)).run()


def test_a_password_in_the_operators_own_command_is_not_stored(run, world):
    (key,) = world.add()
    secrets = "{{ conn.db.password }}+{{ var.json.shop.db_pass }}"  # Airflow itself masks only the first.
    command = f"batchmap exec -- sh -c 'echo \"refused $0\" >&2; exit 1' {secrets} {{path}}"
    result = run(
        COMMAND=command,
        AIRFLOW_CONN_DB="postgres://ann:hunter2-horse@db/db",
        AIRFLOW_VAR_SHOP='{"db_pass": "hunter2-cow"}',
    )
    assert not result.ok
    with Ledger(world.ledger_url) as ledger:
        story = "\n".join(ledger.why("clips", key).lines())
    assert "refused ***" in story and "hunter2" not in story
