"""Doctor follows the way from the bucket to the subscription."""

import pytest

from batchmap import Files, PubSub
from batchmap.doctor import examine
from batchmap.doctor.events import check_events
from batchmap.errors import Unavailable
from batchmap.host import Host
from batchmap.records.checks import Result
from tests.support.announced import SUBSCRIPTION, TOPIC, Announced

FAILED, WARNING, UNCHECKED = Result.FAILED, Result.WARNING, Result.UNCHECKED


@pytest.fixture
def troubles(gcs, pubsub):
    def check(pattern="gs://b/in/**", prefix="in/", topic=TOPIC, event_types=(), **fields):
        gcs.notify(f"gs://b/{prefix}", pubsub, topic, event_types=event_types)
        pubsub.create_subscription(SUBSCRIPTION, TOPIC, **{"expirationPolicy": {}} | fields)
        return lambda: [
            (each.result, each.fix)
            for each in check_events(Files(pattern, events=PubSub(SUBSCRIPTION)), Host())
            if each.result != Result.OK
        ]

    yield check
    assert pubsub.count("pull") == 0


@pytest.mark.parametrize(
    "set_up",
    [
        {},
        {"prefix": "", "event_types": ["OBJECT_FINALIZE"]},
        {"topic": "projects/123456/topics/uploads"},
        {"pattern": "gs://b/in/{{ ds }}/*.mp4"},
    ],
)
def test_a_sound_set_up_passes(troubles, set_up):
    assert troubles(**set_up)() == []


@pytest.mark.parametrize(
    ("set_up", "result", "command"),
    [
        (
            {"prefix": "in/2026/"},
            FAILED,
            f"create gs://b --topic={TOPIC} --payload-format=none --object-prefix=in/",
        ),
        ({"pattern": "gs://b/{in,out}/**"}, FAILED, "notifications create gs://b"),
        ({"topic": "projects/q/topics/uploads"}, FAILED, "notifications create"),
        ({"event_types": ["OBJECT_DELETE"]}, FAILED, "notifications create"),
        (
            {"expirationPolicy": {"ttl": "86400s"}},
            WARNING,
            f"update {SUBSCRIPTION} --expiration-period=never",
        ),
        ({"filter": 'attributes.eventType = "X"'}, WARNING, "subscriptions delete"),
        ({"retryPolicy": {"minimumBackoff": "10s"}}, WARNING, "--clear-retry-policy"),
        ({"deadLetterPolicy": {"deadLetterTopic": "projects/p/topics/dead"}}, WARNING, "--clear-dead-letter"),
        ({"pushConfig": {"pushEndpoint": "https://a.invalid"}}, FAILED, "subscriptions create NEW_NAME"),
        ({"pattern": "gs://{{ var.value.bucket }}/in/**"}, UNCHECKED, ""),
    ],
)
def test_a_wrong_setting_comes_with_its_command(troubles, set_up, result, command):
    (found,) = troubles(**set_up)()
    assert found[0] == result and command in (found[1] or "")


@pytest.mark.parametrize(
    ("spoil", "result", "command"),
    [
        (
            lambda pubsub: pubsub.delete_subscription(SUBSCRIPTION),
            FAILED,
            f"create {SUBSCRIPTION} --topic=TOPIC",
        ),
        (lambda pubsub: pubsub.delete_topic(TOPIC), FAILED, "--topic=TOPIC"),
        (
            lambda pubsub: pubsub.deny(SUBSCRIPTION, "pubsub.subscriptions.consume"),
            FAILED,
            "pubsub.subscriber",
        ),
        (lambda pubsub: pubsub.deny(SUBSCRIPTION, "pubsub.subscriptions.get"), UNCHECKED, "pubsub.viewer"),
        (lambda pubsub: pubsub.deny(TOPIC, "pubsub.topics.publish"), WARNING, "pubsub.publisher"),
        (lambda pubsub: pubsub.deny(TOPIC, "pubsub.topics.getIamPolicy"), UNCHECKED, "get-iam-policy"),
    ],
)
def test_what_is_missing_or_denied_comes_with_its_command(troubles, pubsub, spoil, result, command):
    check = troubles()
    spoil(pubsub)
    (found,) = check()
    assert found[0] == result and command in found[1]


def test_an_account_that_may_only_read_objects_cannot_see_notifications(troubles, gcs):
    gcs.fail("list_notifications", status=403)
    assert troubles()() == [(UNCHECKED, "gcloud storage buckets notifications list gs://b")]


@pytest.mark.parametrize("operation", ["get_subscription", "test_permissions", "get_topic_policy"])
def test_a_timeout_is_not_taken_for_an_answer(troubles, pubsub, operation):
    check = troubles()
    pubsub.fail(operation, status=504)
    with pytest.raises(Unavailable, match="just now"):
        check()


def test_doctor_includes_these_checks(gcs, pubsub, tmp_path):
    pipeline = Announced(gcs, pubsub, f"sqlite:///{tmp_path}/ledger.db").pipeline()
    assert {"subscription", "notification"} <= {check.code for check in examine(pipeline, Host())}
