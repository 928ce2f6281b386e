"""How Pub/Sub answers pulls, on a topic and a subscription of the test's own."""

import secrets
import time
from contextlib import ExitStack

import pytest
from google.pubsub_v1 import PublisherClient, SubscriberClient

from batchmap.chunks import chunks
from batchmap.clouds.gcp import GoogleAccess
from batchmap.clouds.pubsub import Subscription

pytestmark = [pytest.mark.service, pytest.mark.timeout(1800)]

BACKLOG = 3000


@pytest.fixture
def backlog(project, request):
    endpoint = None
    if project.endpoint:  # Beside a fake Cloud Run, there is no project to make a topic in.
        fake = request.getfixturevalue("pubsub")
        endpoint, fake.time_scale = fake.endpoint, 0
    how = {
        "host": endpoint or "pubsub.googleapis.com",
        "credentials": GoogleAccess().credentials(endpoint)[0],
    }
    publisher, subscriber = (
        kind(transport=kind.get_transport_class("rest")(**how))
        for kind in (PublisherClient, SubscriberClient)
    )
    own = f"batchmap-test-{secrets.token_hex(4)}"
    topic, name = (f"projects/{project.project}/{kind}/{own}" for kind in ("topics", "subscriptions"))
    with ExitStack() as cleanup:
        publisher.create_topic(name=topic)
        cleanup.callback(publisher.delete_topic, topic=topic)
        subscriber.create_subscription(name=name, topic=topic)
        cleanup.callback(subscriber.delete_subscription, subscription=name)
        for some in chunks(range(BACKLOG), 1000):
            publisher.publish(topic=topic, messages=[{"attributes": {"n": str(n)}} for n in some])
        yield Subscription(name, GoogleAccess(), endpoint)


def test_a_backlog_and_then_its_end_are_answered_before_a_run_gives_up(backlog, record_property):
    seen, replies, began = set(), [], time.monotonic()
    try:
        for messages in backlog.drain():
            replies.append(f"{len(messages)} in {time.monotonic() - began:.1f} s")
            seen.update(each.attributes["n"] for each in messages)
            backlog.acknowledge(messages)
            began = time.monotonic()
    finally:
        last = f"then none in {time.monotonic() - began:.1f} s"
        record_property("pulls", ", ".join([*replies[:10], f"{len(replies)} replies in all", last]))
    assert len(seen) == BACKLOG
