"""Which run owes which results, given what the host says of the runs before it."""

from datetime import UTC, datetime, timedelta

import pytest

from batchmap.host import HandOff
from batchmap.ledger import NotFound
from batchmap.ledger.db.rows import known_pipeline
from batchmap.ledger.db.schema import batches, events, executions, runs
from batchmap.ledger.work import claims, results
from batchmap.ledger.work.results import unreceived
from batchmap.model import Interval, Run
from tests.support.books import EPOCH, listed

LOAD = {"finished": None, "load": ["finished"]}
OTHER = {"announce": None}


class Runs:
    def __init__(self, books):
        self.books, self.ledger = books, books.ledger

    def begin(self, name, *keys, dag="dag", consumers=LOAD, version="1", **limits):
        run = Run(name, dag)
        self.books.see([listed(key, version) for key in keys])
        if consumers:
            self.ledger.write(results.owe, "clips", run, consumers)
        return run, self.books.claim(run, **limits)

    def do(self, name, *keys, most=None, consumers=LOAD, **options):
        """A run up to `finished`. Returns what that hands on."""
        run, claimed = self.begin(name, *keys, consumers=consumers, **options)
        self.books.work(claimed)
        self.ledger.write(results.collect, "clips", run, consumers, most)
        return sorted(each.key for each in self.ledger.read(results.handed_on, "clips", run).values())

    def debt(self, name):
        (debt,) = (each for each in self.ledger.read(results.debts, "clips") if each.run.id == name)
        return debt

    def end(self, name, standing):
        self.ledger.write(results.record_hand_off, self.debt(name), standing)

    def held(self):
        def read(conn):
            return len(unreceived(conn, known_pipeline(conn, "clips").id, range(100)))

        return self.books.ledger.read(read)

    def findings(self):
        return [each.code for each in self.books.ledger.status("clips").health]


@pytest.fixture
def dag(books):
    return Runs(books)


def test_stranded_results_move_on_until_a_run_has_received_them(dag, books):
    books.work(dag.begin("1", "a")[1])
    dag.end("1", HandOff.STRANDED)
    assert (dag.held(), dag.findings()) == (1, ["not-handed-on"])
    assert dag.do("2", "b") == ["a", "b"]
    dag.end("2", HandOff.STRANDED)
    assert (dag.do("3"), dag.held()) == (["a", "b"], 2)
    dag.end("3", HandOff.RECEIVED)
    assert (dag.do("4"), dag.held(), dag.findings()) == ([], 0, [])


def test_a_job_that_outlives_a_stopped_run_is_handed_on(dag, books):
    execution = books.launch(*dag.begin("1", "a")[1])
    dag.end("1", HandOff.STRANDED)
    assert dag.do("2") == []
    books.settle(execution)
    assert dag.held() == 1
    assert dag.do("3") == ["a"]


def test_a_run_that_was_marked_successful_before_finished_has_received_nothing(dag, books):
    books.work(dag.begin("1", "a")[1])
    dag.end("1", HandOff.RECEIVED)
    assert dag.do("2") == ["a"]


def test_a_failed_consumer_keeps_its_results_until_they_are_made_again(dag):
    dag.do("1", "a")
    dag.end("1", HandOff.FAILED)
    assert (dag.do("2"), dag.held(), dag.findings()) == ([], 1, ["consumer-failed"])
    assert dag.do("3", "a", version="2") == ["a"]
    dag.end("3", HandOff.RECEIVED)
    assert (dag.held(), dag.findings()) == (0, [])


def test_a_consumer_that_may_have_been_stopped_gets_one_more_run(dag):
    dag.do("1", "a")
    dag.end("1", HandOff.FAILED_OR_STOPPED)
    assert dag.do("2") == ["a"]
    dag.end("2", HandOff.FAILED_OR_STOPPED)
    assert (dag.do("3"), dag.findings()) == ([], ["consumer-failed"])


def test_a_new_result_waits_while_an_older_one_may_still_be_loaded(dag):
    dag.do("1", "a")
    assert dag.do("2", "a", "b", version="2", files_per_job=1) == ["b"]
    dag.end("2", HandOff.RECEIVED)
    assert (dag.do("3"), dag.held()) == ([], 1)
    dag.end("1", HandOff.RECEIVED)
    assert dag.do("4") == ["a"]


def test_an_answer_from_before_the_run_was_collected_again_is_ignored(dag):
    dag.do("1", "a")
    stale = dag.debt("1")._replace(collected_at=EPOCH)
    dag.ledger.write(results.record_hand_off, stale, HandOff.RECEIVED)
    assert dag.held() == 1


def test_only_a_dag_with_the_same_consumers_takes_another_dags_results(dag):
    dag.do("1", "a")
    dag.end("1", HandOff.STRANDED)
    assert dag.do("2", dag="plain", consumers=None) == []
    assert dag.do("3", dag="other", consumers=OTHER) == []
    assert dag.do("4", dag="renamed") == ["a"]


@pytest.mark.parametrize("standing", [HandOff.STRANDED, HandOff.FAILED])
def test_a_dag_that_loses_its_consumers_owes_nothing(dag, standing):
    dag.do("0", consumers=None)
    dag.do("1", "a")
    dag.end("1", standing)
    dag.do("0", consumers=None)  # An old run that was cleared says nothing about today's DAG.
    assert dag.held() == 1
    dag.do("2", consumers=None)
    assert (dag.held(), dag.findings(), dag.do("3")) == (0, [], [])


def test_stranded_results_do_not_take_a_run_over_what_can_be_mapped(dag):
    dag.do("1", "a", "b")
    dag.end("1", HandOff.STRANDED)
    assert dag.do("2", "c", "d", most=3) == ["a", "b"]
    dag.end("2", HandOff.RECEIVED)
    assert (dag.held(), dag.do("3", most=3)) == (2, ["c", "d"])


def test_reprocessing_a_run_keeps_what_it_has_yet_to_hand_on(dag):
    dag.do("1", "a")
    dag.ledger.write(
        claims.reprocess,
        "clips",
        Run("1", "dag", Interval(EPOCH, EPOCH + timedelta(days=1))),
        "",
        "true",
    )
    assert dag.do("1") == ["a"]


def test_pruning_spares_what_is_owed(dag, books):
    def age_and_prune():
        def age(conn):
            conn.execute(runs.update().values(started_at=EPOCH, claimed_at=EPOCH))
            conn.execute(batches.update().values(claimed_at=EPOCH))
            conn.execute(executions.update().values(ended_at=EPOCH, cleared_at=EPOCH))
            conn.execute(events.update().values(at=EPOCH))

        books.ledger.write(age)
        return books.ledger.prune("clips", datetime.now(UTC)).runs

    dag.do("1", "a", "b")
    dag.end("1", HandOff.STRANDED)
    dag.do("2")
    dag.end("2", HandOff.FAILED)
    dag.do("3", "b", version="2")
    dag.end("3", HandOff.RECEIVED)
    dag.do("4")
    assert age_and_prune() == 1
    assert [each.key for each in books.ledger.results("clips", run="2")] == ["a"]
    dag.end("2", HandOff.RECEIVED)
    assert age_and_prune() == 2


def test_a_run_that_outlives_its_pruned_list_says_so(dag, books):
    dag.do("idle")
    dag.do("1", "a")
    dag.end("1", HandOff.RECEIVED)
    assert books.ledger.prune("clips", datetime.now(UTC) + timedelta(hours=1)).runs == 0
    assert books.ledger.results("clips", run="idle") == []
    with pytest.raises(NotFound, match="pruned"):
        books.ledger.results("clips", run="1")
    for read, *item in [(results.handed_on,), (results.one_handed_on, ("", "a"))]:  # A cleared consumer.
        with pytest.raises(NotFound, match="pruned"):
            books.ledger.read(read, "clips", Run("1", "dag"), *item)
    books.ledger.write(results.collect, "clips", Run("1", "dag"), LOAD)  # `finished` was cleared too.
    assert books.ledger.read(results.handed_on, "clips", Run("1", "dag")) == {}


def test_what_runs_outside_airflow_finish_goes_to_the_dags_next_run(dag):
    assert dag.do("1", "a") == ["a"]
    dag.end("1", HandOff.RECEIVED)
    assert dag.do("by hand", "b", dag="", consumers=None) == ["b"]
    assert dag.do("by hand again", "c", dag="", consumers=None) == ["c"]
    assert (dag.held(), dag.findings()) == (2, ["not-handed-on"])
    assert dag.do("2", "d") == ["b", "c", "d"]
