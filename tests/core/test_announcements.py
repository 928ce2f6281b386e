"""Discovery from a bucket's notifications, through the official clients."""

import shutil
import time
from threading import Barrier

import pytest

from batchmap import ConfigError, Files, Ledger, PubSub
from batchmap.core import announcements
from batchmap.core.plan import plan_run
from batchmap.errors import LargeBacklog
from batchmap.host import Host
from batchmap.ledger.work import launches
from batchmap.model import Run
from batchmap.testing import Fault
from tests.support.announced import SUBSCRIPTION, TOPIC, Announced
from tests.support.days import OnDay

pytestmark = pytest.mark.long

HOUR = 3600


@pytest.fixture(scope="module")
def empty_ledger(tmp_path_factory):
    """Creating one takes longer than most of these tests."""
    path = tmp_path_factory.mktemp("empty") / "ledger.db"
    with Ledger(f"sqlite:///{path}") as ledger:
        ledger.upgrade()
    return path


@pytest.fixture
def bucket(gcs, pubsub, tmp_path, empty_ledger):
    return Announced(gcs, pubsub, f"sqlite:///{shutil.copy(empty_ledger, tmp_path)}")


@pytest.fixture
def on_each_database(gcs, pubsub, ledger_url):
    return Announced(gcs, pubsub, ledger_url)


def started(bucket, *args, **options):
    pipeline = bucket.pipeline(*args, **options)
    assert bucket.run(pipeline)[2]
    return pipeline


def once_at(fake, operation, action):
    """Act between the work of the next such request and its reply."""

    def hook(name):
        if name == operation:
            fake.on_request = None
            return Fault(before_reply=action)

    fake.on_request = hook


def test_after_the_first_listing_a_run_reads_only_what_was_announced(on_each_database):
    bucket = on_each_database
    old, pipeline = bucket.put_unannounced("in/old.mp4"), bucket.pipeline()
    assert bucket.run(pipeline)[1:] == ([old], True)
    bucket.pubsub.repeat = 1
    bucket.put("in/a.mp4")
    new = [bucket.put(f"in/{name}.mp4") for name in ("a", "b/../é ?#%2F&")]
    bucket.gcs.delete(bucket.put("in/brief.mp4")[0])
    assert bucket.run(pipeline)[1:] == (new, False)
    assert bucket.unacknowledged == []

    bucket.gcs.edit_metadata(old[0])
    assert bucket.run(pipeline)[1:] == ([], False)
    bucket.gcs.requests.clear()
    assert bucket.run(pipeline)[1] == bucket.gcs.requests == []


def test_a_late_message_finds_the_present_version(bucket):
    pipeline = started(bucket)
    bucket.put("in/a.mp4")
    last = bucket.put_unannounced("in/a.mp4")
    assert bucket.run(pipeline)[1:] == ([last], False)


def test_a_dropped_message_is_made_up_for_by_relist_and_reported(on_each_database):
    bucket = on_each_database
    pipeline = started(bucket)
    lost = bucket.put_unannounced("in/a.mp4", created=time.time() - HOUR / 2)
    on_its_way = bucket.put_unannounced("in/b.mp4")
    assert bucket.run(pipeline)[1:] == ([], False)
    bucket.an_hour_passes()
    report, worked, _ = bucket.run(pipeline)
    assert worked == [lost, on_its_way]
    assert "found 1 file that no message had announced" in str(report)
    assert not bucket.run(pipeline)[2]
    bucket.an_hour_passes()
    assert bucket.run(pipeline)[2] and bucket.findings() == []


def test_useless_messages_are_counted_and_dropped(bucket):
    pipeline = started(bucket, files={"exclude": "tmp"})
    for name in ("", "..", "in/a\n.mp4", "in/a\0.mp4", f"in/{'x' * 1024}.mp4"):
        bucket.pubsub.publish(TOPIC, {"bucketId": "b", "objectId": name})
    bucket.pubsub.publish(TOPIC, data=b"\xff")
    bucket.pubsub.publish(TOPIC, {"bucketId": "b/in", "objectId": "a.mp4"})
    bucket.pubsub.publish(TOPIC, {"bucketId": "other", "objectId": "in/a.mp4"})
    for name in ("out/a.mp4", "in/a.txt", "in/tmp/a.mp4", "in/.gcsfuse_tmp/a.mp4", "in/a.mp4/"):
        bucket.put(name)
    good = bucket.put("in/a.mp4")
    report, worked, listed = bucket.run(pipeline)
    assert (worked, listed, bucket.unacknowledged) == ([good], False, [])
    assert "Messages dropped: 1 for another bucket, 7 malformed, 5 outside the pattern." in str(report)


@pytest.mark.parametrize("fault", ["deleted", "denied", "pushes", "cannot acknowledge"])
def test_without_its_subscription_a_run_lists_and_says_so(bucket, fault):
    pipeline, pubsub = started(bucket), bucket.pubsub
    match fault:
        case "deleted":
            pubsub.delete_subscription(SUBSCRIPTION)
        case "denied":
            pubsub.deny(SUBSCRIPTION)
        case "pushes":
            pubsub.create_subscription(SUBSCRIPTION, TOPIC, pushConfig={"pushEndpoint": "https://a.invalid"})
        case "cannot acknowledge":
            pubsub.fail("acknowledge", status=403)
    file = bucket.put("in/a.mp4")
    report, worked, listed = bucket.run(pipeline)
    assert (worked, listed, bucket.findings()) == ([file], True, ["no-events"])
    assert SUBSCRIPTION in str(report)

    meanwhile = bucket.put("in/b.mp4")
    pubsub.allow(SUBSCRIPTION)
    pubsub.create_subscription(SUBSCRIPTION, TOPIC)
    assert bucket.run(pipeline)[1] == [meanwhile]
    assert not bucket.run(pipeline)[2] and bucket.findings() == []


def test_removing_events_ends_their_findings(bucket):
    bucket.pubsub.delete_subscription(SUBSCRIPTION)
    started(bucket)
    assert bucket.findings() == ["no-events"]
    started(bucket, files={"events": None})
    assert bucket.findings() == []


def test_a_name_that_cannot_be_read_is_left_to_a_listing(bucket):
    pipeline = started(bucket)
    files = [bucket.put(f"in/{name}.mp4") for name in "ab"]
    bucket.gcs.fail("get", status=403)
    assert bucket.run(pipeline)[1:] == (files, True)
    assert bucket.unacknowledged == []


def test_nothing_is_acknowledged_before_it_is_committed(bucket):
    pipeline, pending = started(bucket), []
    bucket.put("in/a.mp4")

    def count_pending(operation):
        if operation == "acknowledge":
            with Ledger(bucket.url) as ledger:
                pending.append(ledger.counts("clips")["pending"])

    bucket.pubsub.on_request = count_pending
    assert (pipeline.discover().new, pending) == (1, [1])


def test_an_edit_of_the_source_lists_again(bucket):
    first = started(bucket)
    mov = bucket.put("in/a.mov")
    assert bucket.run(first)[1:] == ([], False)
    second = bucket.pipeline("gs://b/in/*.mov")
    assert bucket.run(second)[1:] == ([mov], True)
    mp4 = bucket.put("in/a.mp4")
    assert bucket.run(second)[1:] == ([], False)
    assert bucket.run(first)[1:] == ([mp4], True)


@pytest.mark.parametrize("seen_by", ["a message", "a listing"])
def test_a_young_file_runs_once_it_is_old_enough(on_each_database, seen_by):
    bucket = on_each_database
    pipeline = bucket.pipeline(files={"min_age": "10m", "events": PubSub(SUBSCRIPTION, relist="1d")})
    if seen_by == "a message":
        bucket.run(pipeline)
    file = (bucket.put if seen_by == "a message" else bucket.put_unannounced)("in/a.mp4")
    for _ in range(2):
        report, worked, _ = bucket.run(pipeline)
        assert not worked and "younger than min_age=" in str(report)
    assert bucket.unacknowledged == []
    bucket.an_hour_passes()
    file = bucket.put_unannounced("in/a.mp4", created=time.time() - HOUR)
    assert bucket.run(pipeline)[1:] == ([file], False)
    gets = bucket.gcs.count("get")
    bucket.run(pipeline)
    assert bucket.gcs.count("get") == gets


def test_an_appendable_object_runs_when_it_is_finalized(bucket):
    pipeline = started(bucket)
    bucket.gcs.append("gs://b/in/a.mp4", "x")
    assert bucket.run(pipeline)[1:] == ([], False)
    bucket.gcs.finalize("gs://b/in/a.mp4")
    assert len(bucket.run(pipeline)[1]) == 1


@pytest.mark.parametrize(("on_overwrite", "runs"), [("rerun", 1), ("ignore", 0)])
def test_on_overwrite_keeps_its_meaning(bucket, on_overwrite, runs):
    bucket.put("in/a.mp4")
    pipeline = started(bucket, files={"on_overwrite": on_overwrite})
    again = bucket.put("in/a.mp4")
    assert bucket.run(pipeline)[1:] == ([again] * runs, False)


@pytest.mark.parametrize("was_empty", [False, True])
def test_announced_files_meet_the_first_run_guard_and_start_from(bucket, was_empty):
    limits = {"files_per_job": 1, "max_jobs_limit": 1}
    if was_empty:
        started(bucket, **limits)
    bucket.gcs.put_many(((f"gs://b/in/{n}.mp4", 1) for n in range(101)), created=time.time() - 2 * HOUR)
    with pytest.raises(LargeBacklog):
        bucket.pipeline(**limits).run()
    bucket.put_unannounced("in/old.mp4", created=time.time() - 2 * HOUR)
    new, pipeline = bucket.put("in/new.mp4"), bucket.pipeline(start_from="1h", **limits)
    assert bucket.run(pipeline)[1] == [new]
    bucket.an_hour_passes()
    assert bucket.run(pipeline)[1:] == ([], True)


def test_a_slow_recheck_never_puts_an_old_version_back(on_each_database):
    bucket, versions = on_each_database, []
    pipeline = started(bucket)
    bucket.put("in/a.mp4")
    once_at(
        bucket.gcs, "get", lambda: (versions.append(bucket.put("in/a.mp4")), bucket.pipeline().discover())
    )
    assert bucket.run(pipeline)[1] == versions
    assert bucket.run(pipeline)[1:] == ([], False)


def test_a_version_that_lost_a_race_to_an_older_one_is_rechecked(on_each_database):
    bucket = on_each_database
    pipeline = started(bucket)
    slow = pipeline.steps().begin_discovery(None)
    bucket.put_unannounced("in/a.mp4")
    pages = list(pipeline.source.pages(Host(), {}))
    last = bucket.put("in/a.mp4")
    once_at(bucket.gcs, "get", lambda: slow.compare(slow.listing, pages))
    pipeline.discover()
    assert bucket.unacknowledged == []
    assert bucket.run(pipeline)[1:] == ([last], False)


def test_a_file_found_replaced_at_its_launch_is_rechecked(bucket):
    pipeline = started(bucket)
    bucket.put("in/a.mp4")
    pipeline.discover()
    last = bucket.put_unannounced("in/a.mp4")
    steps, run = pipeline.steps(), Run("finds it gone")
    steps.discover(run)
    (batch,) = steps.claim(run)
    steps.ledger.write(launches.revise_batch, "clips", batch.id, steps.definition, batch.items, {}, ())
    assert bucket.run(pipeline)[1:] == ([last], False)


def test_a_plan_takes_no_message(bucket):
    pipeline = started(bucket)
    file = bucket.put("in/a.mp4")
    bucket.pubsub.requests.clear()
    assert plan_run(pipeline, Host(), Run("plan")).found.new == 1
    assert bucket.pubsub.requests == []
    assert bucket.run(pipeline)[1:] == ([file], False)


def test_two_pipelines_on_one_subscription_miss_nothing_and_are_told(on_each_database):
    bucket = on_each_database
    first, second = started(bucket), started(bucket, name="other")
    for name in "ab":
        file = bucket.put(f"in/{name}.mp4")
        assert bucket.run(first)[1] == bucket.run(second)[1] == [file]
    assert bucket.findings() == bucket.findings("other") == ["shared-subscription"]

    bucket.pubsub.create_subscription(f"{SUBSCRIPTION}-2", TOPIC)
    second = started(bucket, name="other", files={"events": PubSub(f"{SUBSCRIPTION}-2")})
    assert not bucket.run(first)[2] and not bucket.run(second)[2]
    bucket.an_hour_passes()
    bucket.run(first)
    assert bucket.findings() == bucket.findings("other") == []


def test_a_renamed_pipeline_keeps_the_subscription(bucket):
    started(bucket)
    assert not bucket.run(started(bucket, name="renamed"))[2]


def test_an_announced_file_joins_its_own_period_and_waits_for_that_period(on_each_database):
    bucket = on_each_database
    pipeline = bucket.pipeline("gs://b/in/{{ ds }}/*.mp4")

    def claimed_on(day):
        lists, steps = bucket.gcs.count("list"), pipeline.steps(OnDay(day))
        run = Run(f"run-{time.monotonic()}", interval=OnDay(day).run.interval)
        steps.discover(run)
        items = [item for batch in steps.claim(run) for item in batch.items]
        days = {item.key.removeprefix("gs://b/in/"): item.interval.start.day for item in items}
        return days, bucket.gcs.count("list") > lists

    assert claimed_on(1) == claimed_on(2) == ({}, True)
    for day in ("00", "01", "02", "03"):
        bucket.put(f"in/{day}/a.mp4")
    assert claimed_on(2) == ({"01/a.mp4": 1, "02/a.mp4": 2}, False)
    assert claimed_on(3) == ({"03/a.mp4": 3}, True)


def test_a_template_that_becomes_another_place_is_refused():
    class ToS3(OnDay):
        def shape(self, template):
            return "s3://b/*"

    with pytest.raises(ConfigError, match="only with Cloud Storage"):
        Files("{{ var.value.place }}/*", events=PubSub(SUBSCRIPTION)).spec(ToS3(1))


def test_short_and_empty_replies_do_not_end_a_run_early(bucket):
    pipeline = started(bucket)
    bucket.pubsub.short_replies = bucket.pubsub.shuffle = True
    bucket.gcs.put_many((f"gs://b/in/{n}.mp4", 1) for n in range(40))
    assert (pipeline.discover().new, bucket.unacknowledged) == (40, [])


def test_a_steady_stream_does_not_keep_a_run_from_ending(bucket):
    pipeline = started(bucket)
    bucket.put("in/a.mp4")
    bucket.pubsub.on_request = lambda operation: bucket.put(f"in/{time.monotonic()}.mp4") and None
    assert 1 < pipeline.discover().new < 10


def test_when_time_runs_out_a_listing_finds_the_rest_and_their_messages_are_dropped(bucket, monkeypatch):
    pipeline = started(bucket)
    bucket.pubsub.replies = [(10, 0)]
    bucket.gcs.put_many((f"gs://b/in/{n}.mp4", 1) for n in range(200))
    once_at(bucket.gcs, "list", lambda: bucket.put("in/late.mp4"))
    with monkeypatch.context() as hurried:
        hurried.setattr(announcements, "_SECONDS_A_RUN", 0)
        found = pipeline.discover().new
    assert found >= 200 and [each["objectId"] for each in bucket.unacknowledged] == ["in/late.mp4"]
    bucket.gcs.requests.clear()
    assert found + pipeline.discover().new == 201 and len(bucket.gcs.requests) <= 1


def test_a_listing_of_a_dated_pattern_drops_no_message(bucket, monkeypatch):
    pipeline = bucket.pipeline("gs://b/in/{{ ds }}/*.mp4")
    monkeypatch.setattr(announcements, "_SECONDS_A_RUN", 0)
    bucket.pubsub.replies = [(1, 0)]
    bucket.gcs.put_many((f"gs://b/in/01/{n}.mp4", 1) for n in range(3))
    pipeline.steps(OnDay(2)).discover(None)
    assert len(bucket.unacknowledged) == 2


def test_messages_that_a_listing_has_covered_cost_no_request(on_each_database):
    bucket = on_each_database
    pipeline = started(bucket, files={"ready_when": "{stem}.json"})
    for drop in (1, 0):  # An overwrite sends two messages.
        bucket.pubsub.drop = drop
        bucket.gcs.put_many((f"gs://b/in/{n}.{kind}", 1) for n in range(20) for kind in ("mp4", "json"))
    bucket.pubsub.fail("pull", status=504)
    assert pipeline.discover().new == 20
    bucket.gcs.requests.clear()
    found = pipeline.discover()
    assert (found.messages, found.dropped, bucket.gcs.requests, bucket.unacknowledged) == (80, {}, [], [])


def test_a_pull_that_times_out_is_not_taken_for_no_messages(bucket):
    pipeline, file = started(bucket), bucket.put("in/a.mp4")
    bucket.pubsub.fail("pull", status=504, times=None)
    assert bucket.run(pipeline)[1:] == ([file], True)


def test_slow_pulls_find_every_file_in_the_first_run(bucket):
    pipeline = started(bucket)
    bucket.gcs.put_many((f"gs://b/in/{n}.mp4", 1) for n in range(30))
    bucket.pubsub.replies, bucket.pubsub.time_scale = [(20, 0.1), (20, 2.5)], 1
    bucket.pubsub.requests.clear()
    lists = bucket.gcs.count("list")
    assert (pipeline.discover().new, bucket.gcs.count("list"), bucket.unacknowledged) == (30, lists, [])


def test_a_woken_run_pulls_only_until_it_has_an_upload(bucket):
    pipeline = started(bucket)
    bucket.pubsub.replies = [(1, 0)]
    for name in ("in/notes.txt", "in/a.mp4", "in/b.mp4"):
        bucket.put(name)
    bucket.pubsub.requests.clear()
    assert pipeline.steps().discover(Run("upload__1")).new == 1
    assert (bucket.pubsub.count("pull"), len(bucket.unacknowledged)) == (2, 1)


@pytest.mark.parametrize("run_id", ["upload__1", "backlog__1"])
def test_a_woken_run_takes_a_burst_and_leaves_a_silence_to_its_waker(bucket, run_id):
    pipeline = started(bucket)
    bucket.pubsub.replies = [(14, 0)]
    bucket.gcs.put_many((f"gs://b/in/{n}.mp4", 1) for n in range(40))
    bucket.pubsub.on_request = lambda _: None if bucket.unacknowledged else Fault(status=504)
    lists = bucket.gcs.count("list")
    assert (pipeline.steps().discover(Run(run_id)).new, bucket.gcs.count("list")) == (40, lists)


def test_names_are_read_side_by_side(bucket):
    pipeline, together = started(bucket), Barrier(20, timeout=60)
    bucket.gcs.put_many((f"gs://b/in/{n}.mp4", 1) for n in range(20))
    bucket.gcs.on_request = lambda operation: Fault(before_reply=together.wait)
    assert pipeline.discover().new == 20


def test_a_companions_message_frees_its_file_and_its_deletion_holds_it(on_each_database):
    bucket = on_each_database
    pipeline = started(bucket, files={"ready_when": "{stem}.json"})
    late = bucket.put("in/late.mp4")
    bucket.put("in/early.json")
    bucket.put("in/deleted.json")
    report, worked, listed = bucket.run(pipeline)
    assert (worked, listed) == ([], False) and "dropped" not in str(report)

    bucket.put("in/late.json")
    early = bucket.put("in/early.mp4")
    bucket.gcs.delete("gs://b/in/deleted.json")
    bucket.put("in/deleted.mp4")
    assert pipeline.discover().new == 2
    assert bucket.run(pipeline)[1:] == ([early, late], False)

    bucket.gcs.delete("gs://b/in/deleted.mp4")
    pipeline.discover()
    with Ledger(bucket.url) as ledger:
        assert ledger.counts("clips")["gone"] == 1


def test_a_slow_recheck_of_a_deleted_companion_does_not_hide_its_return(bucket):
    pipeline = started(bucket, files={"ready_when": "_SUCCESS"})
    bucket.gcs.delete(bucket.put("in/_SUCCESS")[0])
    once_at(bucket.gcs, "get", lambda: (bucket.put("in/_SUCCESS"), pipeline.discover()))
    pipeline.discover()
    file = bucket.put("in/a.mp4")
    assert bucket.run(pipeline)[1:] == ([file], False)


def test_a_companion_reaches_an_earlier_period_whose_names_start_otherwise(on_each_database):
    bucket = on_each_database
    pipeline = bucket.pipeline("gs://b/in/{{ ds }}/cam*.mp4", files={"ready_when": "_SUCCESS"})
    bucket.put("in/01/cam1.mp4")
    assert [pipeline.steps(OnDay(day)).discover(None).new for day in (1, 2)] == [0, 0]
    bucket.put("in/01/_SUCCESS")
    lists = bucket.gcs.count("list")
    assert (pipeline.steps(OnDay(2)).discover(None).new, bucket.gcs.count("list")) == (1, lists)
