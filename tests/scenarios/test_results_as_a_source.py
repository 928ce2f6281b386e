"""`Results`: what one pipeline finishes is the next one's work."""

import sys
from datetime import UTC, datetime
from pathlib import Path

import pytest

from batchmap import CloudRun, ConfigError, Files, InOperator, InTask, Items, Ledger, Local, Pipeline, Results
from batchmap.core.discovery import read_results
from batchmap.core.hand_over import HandOver
from batchmap.core.plan import plan_run
from batchmap.core.watch import Watch, Watched
from batchmap.doctor import examine
from batchmap.errors import LargeBacklog
from batchmap.host import Host
from batchmap.model import Run, TaskRef
from batchmap.policy.waking import Pacing
from batchmap.records.checks import Result
from batchmap.selection import Selection
from batchmap.worker import RetryLater

pytestmark = pytest.mark.long


class Chain:
    """`embed` makes a result and an output of each file, and `load` keeps what it is given."""

    def __init__(self, folder, url):
        self.folder, self.url, self.loaded = folder, url, []
        self.embed = self.first()

    def put(self, name, text="text"):
        (path := self.folder / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return str(path)

    def first(self, output="~/out/{relpath}.up", settings=None, **options):
        def embed(item):
            text = item.path.read_text()
            if output and output.endswith("/"):
                (item.out / "deep").mkdir()
                (item.out / "deep/part").write_text(text.upper())
            elif output:
                item.out.write_text(text.upper())
            return {"text": text}

        runner = InTask(embed, output=output and output.replace("~", str(self.folder)))
        return self.pipeline("embed", Files(f"{self.folder}/in/**", **options), runner, **settings or {})

    def pipeline(self, name, source, runner=None, **options):
        options = {"ledger": self.url, "retry_delay": 0, "files_per_job": 50} | options
        return Pipeline(name, source=source, runner=runner or InTask(self.loaded.append), **options)

    def load(self, runner=None, **options):
        return self.pipeline("load", Results(self.embed), runner, **options)

    def rows(self, name="load"):
        with Ledger(self.url) as ledger:
            return {item.key.rpartition("/")[2]: item for item in ledger.export(name)}

    def states(self, name="load"):
        return {key: item.state for key, item in self.rows(name).items()}

    def texts(self):
        return [item.result["text"] for item in self.loaded]


@pytest.fixture
def chain(tmp_path):
    return Chain(tmp_path, f"sqlite:///{tmp_path}/ledger.db")


@pytest.fixture
def on_each_database(tmp_path, ledger_url):
    return Chain(tmp_path, ledger_url)


def test_each_finished_version_is_loaded_once(on_each_database):
    chain, seen = on_each_database, []

    def load(item):
        with item.open() as file:
            seen.append(
                (item.key, item.result, item.output, item.path.read_text(), file.read(), item.relpath)
            )

    second = chain.load(InTask(load))
    assert second.run().ok  # Before the first stage has ever run.
    key = chain.put("a/b.txt", "one")
    chain.embed.run()
    assert second.run().ok and second.run().ok
    assert seen == [(key, {"text": "one"}, f"{chain.folder}/out/a/b.txt.up", "ONE", b"ONE", "a/b.txt")]

    for text in ("second", "the third"):
        chain.put("a/b.txt", text)
        chain.embed.run()
    assert second.run().ok and second.run().ok
    assert [each[3] for each in seen] == ["ONE", "THE THIRD"]


def test_a_job_on_cloud_run_reads_the_output_and_publishes_its_own(chain, gcs, cloud_run):
    gcs.put("gs://in/texts/a/b.txt", b"one")
    gcs.put("gs://in/texts/c.txt", b"two")
    gcs.put("gs://work/.keep", b"")

    def job(name, output, *command):
        exec_ = [sys.executable, "-m", "batchmap", "exec", "--output", output, "--", *command]
        cloud_run.add_job(name, exec_, env=gcs.env)
        where = {"region": "us-central1", "staging": "gs://work/staging", "endpoint": cloud_run.endpoint}
        return CloudRun(name, poll_interval=0.05, project="test-project", **where)

    def embed(item):
        item.out.write_text(item.path.read_text().upper())

    chain.pipeline("embed", Files("gs://in/texts/**"), InTask(embed, output="gs://work/up/{key_hash}")).run()
    copy = job("copy", "gs://work/copies/{reldir}/{stem}.copy", "cp", "{path}", "{out}")
    report = chain.pipeline("load", Results("embed"), copy).run()

    assert report.ok, report
    copies = {name: gcs.read(name) for name in gcs.names("gs://work/copies/")}
    assert copies == {"gs://work/copies/a/b.copy": b"ONE", "gs://work/copies/c.copy": b"TWO"}


def test_an_operator_is_handed_the_results(chain):
    chain.put("a", "one")
    chain.embed.run()
    steps, run = chain.load(InOperator(staging=chain.folder / "staging")).steps(), Run("run", "dag")
    steps.discover(run)
    (batch,) = steps.claim(run)

    (item,) = HandOver(steps, batch.id, TaskRef("dag", "run", "task", 0)).take(10).items
    assert (item.result, item.output) == ('{"text": "one"}', f"{chain.folder}/out/a.up")


def test_one_result_that_always_breaks_a_load_fails_alone(chain):
    table = {}

    def upsert(items):
        if any(item.result["text"] == "poison" for item in items):
            raise ValueError("invalid input syntax")
        table.update({item.name: item.result for item in items})

    for number in range(24):
        chain.put(f"{number}", "poison" if number == 5 else "fine")
    chain.embed.run()
    second = chain.load(InTask(upsert, batch=True), max_attempts=2)
    second.run()
    second.run()
    assert len(table) == 12  # One call that raised is no outage, so both halves were tried.
    for _ in range(6):
        second.run()

    assert chain.states() == {f"{number}": "failed" if number == 5 else "done" for number in range(24)}
    assert set(table) == {f"{number}" for number in range(24)} - {"5"}


def test_a_result_that_is_replaced_after_the_claim_is_never_launched(on_each_database):
    chain = on_each_database
    chain.put("a", "old")
    chain.embed.run()
    steps, run = chain.load().steps(), Run("slow")
    steps.discover(run)
    batches = steps.claim(run)
    chain.put("a", "the new")
    chain.embed.run()

    assert steps.see_through(batches, lambda _: None) == []
    assert steps.report(run).ok
    assert chain.load().run().ok
    assert chain.texts() == ["the new"]


def test_results_that_arrive_during_a_load_follow_it_however_often(chain):
    def load(item):
        chain.loaded.append(item)
        if len(chain.loaded) < 4:
            chain.put("a", "x" * (len(chain.loaded) + 1))
            chain.embed.run()
            assert second.discover().matched == 1
            assert not second.claim(f"beside {len(chain.loaded)}")

    chain.put("a", "x")
    chain.embed.run()
    second = chain.load(InTask(load))
    for _ in range(5):
        second.run()

    assert chain.texts() == ["x", "xx", "xxx", "xxxx"]
    assert len({item.idempotency_key for item in chain.loaded}) == 4


def test_a_discovery_that_began_earlier_still_records_a_newer_result(on_each_database):
    chain = on_each_database
    chain.put("a", "old")
    chain.embed.run()
    slow = chain.load().steps()
    listing = slow.begin_discovery(Run("slow")).listing
    chain.load().run()
    chain.put("a", "the new")
    chain.embed.run()
    with slow.ledger:
        assert read_results(slow.ledger, listing).new == 1
    chain.load().run()

    assert chain.texts() == ["old", "the new"]


def test_neither_pruning_nor_a_waiting_redo_hides_a_result(chain):
    chain.put("a", "one")
    chain.embed.run()
    with Ledger(chain.url) as ledger:
        assert ledger.prune("embed", datetime.now(UTC)).events
        ledger.requeue("embed", Selection(), actor="me")
    chain.load().run()

    assert chain.texts() == ["one"]


def test_a_new_upload_goes_before_a_redo_at_low_priority(chain):
    second = chain.load(files_per_job=1, max_jobs_limit=1)
    chain.put("a", "redone")
    chain.embed.run()
    second.run()
    with Ledger(chain.url) as ledger:
        ledger.requeue("embed", Selection(), actor="me", priority="low")
    chain.embed.run()
    second.discover()
    chain.put("b", "upload")
    chain.embed.run()
    second.run()
    second.run()

    assert chain.texts() == ["redone", "upload", "redone"]


def test_values_keep_their_scopes(chain):
    export = chain.pipeline("export", Items(["-1"]), InTask(lambda item: item.idempotency_key))
    export.run("monday")
    export.run("tuesday")
    assert chain.pipeline("load", Results(export)).run().ok

    with Ledger(chain.url) as ledger:
        assert sorted((each.scope, each.key) for each in ledger.export("load")) == [
            ("monday", "-1"),
            ("tuesday", "-1"),
        ]
    assert len({item.result for item in chain.loaded}) == 2


def test_folders_take_turns_by_the_first_pattern(chain):
    for name in ("big/1", "big/2", "big/3", "small/1"):
        chain.put(name, name.partition("/")[0])
    chain.embed.run()
    chain.load(fair_by="folder", files_per_job=2, max_jobs_limit=1).run()

    assert sorted(chain.texts()) == ["big", "small"]


@pytest.mark.parametrize("in_a_bucket", [False, True])
def test_a_folder_output_comes_as_a_folder(chain, gcs, in_a_bucket):
    gcs.create_bucket("out")
    for name in "abc":
        chain.put(name, name)
    chain.embed = chain.first(f"{'gs://out' if in_a_bucket else '~'}/parts/{{name}}/")
    chain.embed.run()
    found = []

    def load(item):
        files = (each for each in item.path.rglob("*") if each.is_file())
        found.extend((str(each.relative_to(item.path)), each.read_text()) for each in files)

    assert chain.load(InTask(load)).run().ok
    assert sorted(found) == [("deep/part", "A"), ("deep/part", "B"), ("deep/part", "C")]
    report = chain.pipeline("stream", Results("embed"), InTask(lambda item: item.url)).run()
    assert "is a folder" in str(report)


@pytest.mark.parametrize("read", [lambda item: item.path, lambda item: item.open()], ids=["path", "open"])
def test_only_a_missing_output_fails_and_nothing_is_gone(chain, read):
    keys = [chain.put(name) for name in "ab"]
    chain.embed.run()
    for path in (*keys, chain.folder / "out/b.up"):
        Path(path).unlink()
    chain.load(
        InTask(lambda items: [read(item) and None for item in items], batch=True), max_attempts=1
    ).run()

    assert chain.states() == {"a": "done", "b": "failed"}
    assert "out/b.up of embed is not there" in chain.rows()["b"].error


def test_a_path_needs_an_output(chain):
    chain.put("a")
    chain.embed = chain.first(output=None)
    chain.embed.run()

    with pytest.raises(ConfigError, match=r"\{path\} is the output of embed, which has published none"):
        chain.load(Local(["cat", "{path}"], staging=chain.folder / "staging")).run()
    assert "published no output" in str(chain.load(InTask(lambda item: item.path)).run())


def test_an_input_stays_until_every_later_stage_has_had_it(chain):
    key = Path(chain.put("a"))
    chain.embed = chain.first(move_to=chain.folder / "archive")
    second, third = chain.load(), chain.pipeline("index", Results("load"))
    second.run()
    third.run()

    for stage in (second, third):
        chain.embed.run()
        assert key.exists()
        with Ledger(chain.url) as ledger:
            assert f"The pipeline {stage.name} has yet to do" in ledger.why("embed", str(key)).verdict()
        stage.run()
    chain.embed.run()
    assert not key.exists()

    with Ledger(chain.url) as ledger:
        ledger.requeue("load", Selection(), actor="me")
    assert second.run().ok
    assert len(chain.loaded) == 3


def test_tidying_waits_for_a_stage_that_only_the_dag_knows(chain):
    key = Path(chain.put("a"))
    steps, run = chain.first(move_to=chain.folder / "archive").steps(), Run("first")
    steps.discover(run)
    steps.see_through(steps.claim(run))

    steps.tidy(run, beside=[chain.load()])
    assert key.exists()
    steps.tidy(run)
    assert not key.exists()


def test_an_output_is_not_tidied_before_its_result_is_loaded(chain):
    second = chain.load()
    second.run()
    chain.put("a")
    chain.embed.run()
    outputs = Files(f"{chain.folder}/out/*.up", move_to=chain.folder / "archive")
    sweep = chain.pipeline("sweep", outputs, InTask(lambda item: None))

    sweep.run()
    assert (chain.folder / "out/a.up").exists()
    second.run()
    sweep.run()
    assert not (chain.folder / "out/a.up").exists()


def test_a_first_run_is_checked_and_takes_start_from(chain):
    values = chain.pipeline("values", Items(range(101), once=True), InTask(lambda items: None, batch=True))
    values.run()
    small = {"files_per_job": 1, "max_jobs_limit": 1}

    with pytest.raises(LargeBacklog):
        chain.pipeline("load", Results(values), **small).run()
    assert chain.pipeline("load", Results(values), start_from=datetime.now(UTC), **small).run().ok
    assert not chain.loaded
    assert chain.pipeline("late", Results(values), start_from=datetime.now(UTC)).discover().skipped == 101

    with Ledger(chain.url) as ledger:
        ledger.requeue("values", Selection(keys=("7",)), actor="me")
    values.run()
    chain.pipeline("load", Results(values), **small).run()
    assert [item.key for item in chain.loaded] == ["7"]


def test_a_wrong_pipeline_is_refused_by_a_run_a_plan_and_doctor(chain):
    chain.put("a")
    chain.embed.run()
    chain.load().run()
    elsewhere = chain.pipeline("far", Items([]), ledger=f"sqlite:///{chain.folder}/other.db")
    wrong = {
        "names no pipeline that has run with this ledger, which has: embed": ("load", "embd"),
        "far has another": ("load", elsewhere),
        "embed <- load <- embed": ("embed", "load"),
    }
    for message, (name, earlier) in wrong.items():
        pipeline = chain.pipeline(name, Results(earlier))
        with pytest.raises(ConfigError, match=message):
            pipeline.run()
        with pytest.raises(ConfigError, match=message):
            plan_run(pipeline, Host(), Run("plan"))
        assert any(
            check.result is Result.FAILED and message in check.text() for check in examine(pipeline, Host())
        )
    with pytest.raises(ConfigError, match="its own results"):
        chain.pipeline("load", Results("load")).run()
    with pytest.raises(ConfigError, match="takes a Pipeline or its name"):
        Results(Files("/in/*"))


def test_a_name_that_only_the_dag_knows_is_no_error(chain):
    second, dag = chain.pipeline("load", Results("embed")), {"beside": [chain.embed]}

    assert not any(check.result is Result.FAILED for check in examine(second, Host(), **dag))
    assert not plan_run(second, Host(), Run("plan"), **dag).batches
    assert second.steps().discover(None, **dag).new == 0


def test_a_plan_and_doctor_leave_the_results_for_the_run(chain):
    assert not any(check.result is Result.FAILED for check in examine(chain.load(), Host()))
    assert not plan_run(chain.load(), Host(), Run("plan")).batches
    key = chain.put("a")
    chain.embed.run()

    (batch,) = plan_run(chain.load(), Host(), Run("plan")).batches
    assert [item.key for item in batch.items] == [key]
    assert any("1 finished file" in check.text() for check in examine(chain.load(), Host()))
    assert chain.load().run().ok
    with Ledger(chain.url) as ledger:
        assert ledger.why("load", "a").verdict().startswith("Done")
        assert (ledger.status("load").counts["done"], ledger.status("load").health) == (1, [])


def test_the_waker_wakes_once_for_new_results(on_each_database):
    chain = on_each_database
    watch = Watch(Watched.of(chain.load(), "dag", Host()), Pacing(), Host(), lambda *_: 0)
    assert watch.poll() is None
    for name in "ab":
        chain.put(name)
        chain.embed.run()
        assert watch.poll() == "results"
        chain.load().run()
        assert watch.poll() is None


def test_start_from_covers_keys_that_were_done_under_another_source(chain):
    chain.put("a")
    chain.embed.run()
    chain.pipeline("load", Files(f"{chain.folder}/in/**"), InTask(lambda item: None)).run()
    assert chain.load(start_from=datetime.now(UTC)).run().ok
    assert (chain.texts(), chain.states()) == ([], {"a": "done"})


def test_an_output_stays_while_its_loader_is_pointed_elsewhere_by_mistake(chain):
    chain.load().run()
    chain.put("a")
    chain.embed.run()
    chain.load().discover()
    (other := chain.pipeline("other", Items([]))).run()
    chain.pipeline("load", Results(other)).run()
    outputs = Files(f"{chain.folder}/out/*.up", move_to=chain.folder / "archive")
    chain.pipeline("sweep", outputs, InTask(lambda item: None)).run()
    assert chain.load(InTask(lambda item: item.path.read_text())).run().done == 1


def test_a_verdict_that_is_returned_without_brackets_finishes_nothing(chain):
    chain.put("a")
    chain.embed.run()
    chain.load(InTask(lambda items: [RetryLater for _ in items], batch=True)).run()
    assert chain.states() == {"a": "pending"}


def test_a_redo_that_has_begun_on_an_output_is_not_undone(on_each_database):
    chain = on_each_database
    chain.put("a")
    chain.first(settings={"release": "v1"}).run()
    with Ledger(chain.url) as ledger:
        ledger.requeue("embed", Selection(release="v1"), actor="ann")
        broken = InTask(lambda item: 1 / 0, output=f"{chain.folder}/out/{{relpath}}.up")
        chain.pipeline("embed", Files(f"{chain.folder}/in/**"), broken, release="v2").run()
        assert not ledger.requeue("embed", Selection(release="v2"), actor="ann", undo=True).changed
    assert chain.states("embed") == {"a": "pending"}


def test_a_requeue_by_release_leaves_new_uploads_and_names_what_is_running(on_each_database):
    chain, said = on_each_database, []

    def requeue(release):
        with Ledger(chain.url) as ledger:
            said.append(ledger.requeue("embed", Selection(release=release), actor="ann", priority="low"))

    chain.put("a"), chain.put("b")
    chain.first(None, {"release": "v1"}).run()
    chain.put("a", "a new upload")
    chain.first(None).discover()
    requeue("v1")
    assert said[0].changed == {"done": 1}

    chain.first(None, {"release": "v2", "files_per_job": 1, "max_jobs_limit": 1}).run()
    runner = InTask(lambda item: requeue("v2"))
    chain.pipeline("embed", Files(f"{chain.folder}/in/**"), runner, release="v2").run()
    assert said[1].left_running == 1


def test_an_import_into_a_later_stage_is_checked_against_the_first_source(chain):
    first = chain.pipeline("words", Items(["tea", "jam"], once=True), InTask(lambda item: 1))
    later = chain.pipeline("later", Results(first))
    chain.put("a")
    assert first.run().ok and later.discover().new == 2
    assert chain.embed.run().ok and chain.load().discover().new == 1
    with Ledger(chain.url) as ledger:
        assert ledger.import_done("later", ["tea"], actor="me").marked == 1
        with pytest.raises(ConfigError, match="outside the pattern"):
            ledger.import_done("load", ["a"], prefix="/elsewhere", actor="me")
    assert later.run().ok and [item.key for item in chain.loaded] == ["jam"]
