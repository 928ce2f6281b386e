"""The fake Pub/Sub and the bucket's notifications, through the official clients."""

from datetime import timedelta
from threading import Event, Timer

import pytest

from batchmap import ConfigError, Files, PubSub
from batchmap.clouds.gcp import GoogleAccess
from batchmap.clouds.pubsub import Subscription, Unanswered
from batchmap.errors import Denied, NotThere
from batchmap.testing import FakeGcs, FakePubSub, Fault

NAME, TOPIC = "projects/p/subscriptions/uploads", "projects/p/topics/uploads"


@pytest.fixture
def pubsub(pubsub):
    pubsub.time_scale, pubsub.replies = 0, [(1000, 0)]
    pubsub.create_subscription(NAME, TOPIC)
    return pubsub


@pytest.fixture
def subscription(pubsub):
    return Subscription(NAME, GoogleAccess(), pubsub.endpoint)


def test_a_message_comes_again_until_it_is_acknowledged(pubsub, subscription):
    pubsub.publish(TOPIC, {"a": "é"})
    first = subscription.pull(30)
    assert [message.attributes for message in first] == [{"a": "é"}]
    assert subscription.pull(30) == []
    subscription.hold(first, 0)
    assert len(subscription.pull(30)) == 1
    pubsub.pass_deadlines()
    last = subscription.pull(30)
    subscription.acknowledge(first)
    assert pubsub.unacknowledged(NAME) == [{"a": "é"}]
    subscription.acknowledge(last)
    assert pubsub.unacknowledged(NAME) == []


def test_an_empty_pull_is_held_until_a_message_comes(pubsub, subscription):
    pubsub.hold, pubsub.time_scale = 60, 1
    Timer(0.1, pubsub.publish, [TOPIC, {"a": "1"}]).start()
    assert len(subscription.pull(30)) == 1


def test_a_pull_that_was_given_up_keeps_a_message_until_its_deadline(pubsub, subscription):
    pubsub.hold, pubsub.time_scale, has_replied = 60, 1, Event()
    pubsub.on_request = lambda _: Fault(before_reply=has_replied.set)
    with pytest.raises(Unanswered):
        subscription.pull(0.2)
    pubsub.publish(TOPIC)
    assert has_replied.wait(30)
    pubsub.hold = 0
    assert subscription.pull(30) == []
    pubsub.pass_deadlines()
    assert len(subscription.pull(30)) == 1


def test_replies_are_as_small_as_the_recorded_ones(pubsub, subscription):
    pubsub.replies = FakePubSub().replies
    for _ in range(3000):
        pubsub.publish(TOPIC)
    assert [len(subscription.pull(30)) for _ in range(4)] == [775, 249, 38, 25]


def test_more_ids_than_one_request_holds_are_acknowledged(pubsub, subscription):
    for _ in range(3000):
        pubsub.publish(TOPIC)
    subscription.acknowledge([message for _ in range(3) for message in subscription.pull(30)])
    assert pubsub.unacknowledged(NAME) == []


def test_messages_are_dropped_repeated_and_shuffled(pubsub, subscription):
    pubsub.drop, pubsub.repeat, pubsub.shuffle = 0.2, 1, True
    for number in range(100):
        pubsub.publish(TOPIC, {"n": str(number)})
    numbers = [int(message.attributes["n"]) for message in subscription.pull(30)]
    assert len(numbers) == 2 * len(set(numbers)) == 2 * (100 - pubsub.dropped)
    assert pubsub.dropped and numbers != sorted(numbers)


def test_a_subscription_is_described_denied_and_deleted(pubsub, subscription):
    assert subscription.describe().expiration_policy.ttl == timedelta(days=31)
    pubsub.create_subscription(NAME, TOPIC, expirationPolicy={})
    assert (subscription.describe().topic, subscription.describe().expiration_policy.ttl) == (
        TOPIC,
        timedelta(0),
    )
    assert subscription.may_consume()
    pubsub.deny(NAME)
    assert not subscription.may_consume()
    with pytest.raises(Denied, match=r"roles/pubsub\.subscriber"):
        subscription.pull(30)
    pubsub.allow(NAME)
    pubsub.delete_subscription(NAME)
    with pytest.raises(NotThere, match="expired"):
        subscription.pull(30)


@pytest.mark.parametrize(("versioning", "gone"), [(False, "OBJECT_DELETE"), (True, "OBJECT_ARCHIVE")])
def test_a_bucket_announces_its_changes(pubsub, versioning, gone):
    with FakeGcs() as gcs:
        gcs.notify("gs://b/in/", pubsub, TOPIC, versioning=versioning)
        gcs.put("gs://b/elsewhere")
        first, second = gcs.put("gs://b/in/a"), gcs.put("gs://b/in/a")
        gcs.edit_metadata("gs://b/in/a")
        gcs.delete("gs://b/in/a")
    events = pubsub.unacknowledged(NAME)
    assert [(event["eventType"], event["objectGeneration"]) for event in events] == [
        ("OBJECT_FINALIZE", first),
        ("OBJECT_FINALIZE", second),
        (gone, first),
        ("OBJECT_METADATA_UPDATE", second),
        (gone, second),
    ]
    assert (events[1]["overwroteGeneration"], events[2]["overwrittenByGeneration"]) == (first, second)


def test_the_storage_client_configures_notifications(pubsub):
    with FakeGcs() as gcs:
        gcs.pubsub = pubsub
        gcs.create_bucket("b")
        bucket = GoogleAccess().storage_client(gcs.endpoint).bucket("b")
        bucket.notification("uploads", "proj-1", event_types=["OBJECT_FINALIZE"]).create()
        pubsub.create_subscription(NAME, "projects/proj-1/topics/uploads")
        bucket.blob("a").upload_from_string("x")
        bucket.blob("a").delete()
        (listed,) = bucket.list_notifications()
        listed.delete()
        gcs.put("gs://b/later")
    assert [event["objectId"] for event in pubsub.unacknowledged(NAME)] == ["a"]


@pytest.mark.parametrize("typed", [f" {NAME}\n", f"'{NAME}'", f"//pubsub.googleapis.com/{NAME}", f"/{NAME}/"])
def test_a_name_is_taken_as_people_type_it(typed):
    assert PubSub(typed).subscription == NAME


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (lambda: PubSub(TOPIC), "is a topic"),
        (lambda: PubSub("uploads"), "full name"),
        (lambda: PubSub(NAME, relist="often"), "relist="),
        (lambda: Files("gs://b/*", events=NAME), r"Use PubSub\("),
        (lambda: Files("s3://b/*", events=PubSub(NAME)), "only with Cloud Storage"),
        (lambda: Files("/data/*", events=PubSub(NAME)), "only with Cloud Storage"),
    ],
)
def test_what_cannot_work_is_refused(make, said):
    with pytest.raises(ConfigError, match=said):
        make()
