"""The way from a bucket to its subscription. No check takes a message."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Mapping
from datetime import timedelta
from functools import partial
from typing import Any

from batchmap.clouds import commands
from batchmap.clouds.pubsub import Subscription
from batchmap.errors import Denied, NotThere
from batchmap.host import Host
from batchmap.records.checks import Check, Result
from batchmap.sources.files import Files
from batchmap.sources.patterns import TEMPLATE, Pattern
from batchmap.storage import parse, service_of
from batchmap.text.times import show_duration

_DELETED = "_deleted-topic_"
_NEVER = "--expiration-period=never"
_AGENT = "@gs-project-accounts.iam.gserviceaccount.com"
_PUBLISHERS = {"roles/pubsub.publisher", "roles/pubsub.editor", "roles/pubsub.admin"}


def check_events(source: Files, host: Host) -> Iterator[Check]:
    if (subscription := source.subscription(host)) is None:
        return
    name = subscription.name

    def grant(role: str) -> str:
        binding = commands.binding(source.google(host).account(), role)
        return _gcloud("pubsub", "subscriptions", "add-iam-policy-binding", name, *binding)

    found = None
    try:
        found = subscription.describe()
    except NotThere as error:
        yield Check("subscription", Result.FAILED, str(error), _create(name, "TOPIC"))
        return
    except Denied:
        yield Check(
            "subscription",
            Result.UNCHECKED,
            "Its topic, expiry and filter, and so the bucket's notification, cannot be seen. Runs do not need to.",
            grant("roles/pubsub.viewer"),
        )
    if subscription.may_consume():
        yield Check("subscription", Result.OK, f"This account may pull from {name}.")
    else:
        yield Check(
            "subscription",
            Result.FAILED,
            f"This account may not pull from {name}{'' if found else ', or it does not exist'}.",
            grant("roles/pubsub.subscriber"),
        )
    if found and found.topic == _DELETED:
        yield Check(
            "subscription",
            Result.FAILED,
            "Its topic was deleted, so it gets no messages.",
            _anew(name, "TOPIC"),
        )
    elif found:
        yield from _check_settings(name, found)
        yield from _check_notification(source, host, subscription, found.topic)


def _check_settings(name: str, found: Any) -> Iterator[Check]:
    update = partial(_gcloud, "pubsub", "subscriptions", "update", name)
    sinks = (found.push_config.push_endpoint, found.bigquery_config.table, found.cloud_storage_config.bucket)
    if found.detached or any(sinks):
        yield Check(
            "subscription",
            Result.FAILED,
            "It sends its messages elsewhere, or was detached. Give PubSub() a pull subscription of its own.",
            _create("NEW_NAME", found.topic),
        )
    if found.filter:
        yield Check(
            "subscription",
            Result.WARNING,
            f"It has the filter {found.filter}. A file whose message that leaves out waits for relist=.",
            _anew(name, found.topic),
        )
    if "retry_policy" in found or found.dead_letter_policy.dead_letter_topic:
        yield Check(
            "subscription",
            Result.WARNING,
            "It has a retry policy or a dead-letter topic. A waker looks at messages and gives them back, so they "
            "would come late or not at all, and their files would wait for relist=.",
            update("--clear-retry-policy", "--clear-dead-letter-policy"),
        )
    # No policy means the default, and a policy with no time means never.
    if ttl := found.expiration_policy.ttl if "expiration_policy" in found else timedelta(days=31):
        yield Check(
            "subscription",
            Result.WARNING,
            f"It is deleted after {show_duration(ttl.total_seconds())} without use, as when the DAG is paused.",
            update(_NEVER),
        )


def _check_notification(source: Files, host: Host, subscription: Subscription, topic: str) -> Iterator[Check]:
    from batchmap.storage.gcs import GcsStorage

    fixed, *templated = TEMPLATE.split(source.pattern)
    if not service_of(fixed).can("events") or (templated and fixed.count("/") < 3):
        yield Check("notification", Result.UNCHECKED, "A template names the bucket.")
        return
    pattern = Pattern.parse(f"{fixed}*" if templated else fixed, ready_when=source.ready_when)
    bucket, folder = parse(pattern.root).bucket, parse(pattern.root).name
    in_bucket = ("storage", "buckets", "notifications")
    storage = GcsStorage(source.google(host), source.endpoint)
    try:
        with storage.serving("source", pattern.root):
            configurations = storage.notifications(bucket)
    except Denied:
        yield Check(
            "notification",
            Result.UNCHECKED,
            f"This account may not see them, and runs do not need to. One must publish to {topic}.",
            _gcloud(*in_bucket, "list", f"gs://{bucket}"),
        )
        return
    prefixes = tuple(each.get("object_name_prefix", "") for each in configurations if _announces(each, topic))
    if left_out := [each for each in pattern.prefixes if not parse(each).name.startswith(prefixes)]:
        options = (
            f"--topic={topic}",
            "--payload-format=none",
            *([f"--object-prefix={folder}"] if folder else []),
        )
        yield Check(
            "notification",
            Result.FAILED,
            f"No notification announces all uploads under {left_out[0]} to {topic}, so they wait for relist=.",
            _gcloud(*in_bucket, "create", f"gs://{bucket}", *options),
        )
    else:
        yield Check("notification", Result.OK, f"gs://{bucket} announces uploads to {topic}.")
        yield _check_publisher(subscription, topic, bucket)


def _announces(configuration: Mapping[str, Any], topic: str) -> bool:
    (project, _, name), (its_project, _, its_name) = (
        each.split("/")[-3:] for each in (topic, configuration["topic"])
    )
    # Either may name the project by its number.
    is_same = name == its_name and (project == its_project or project.isdigit() != its_project.isdigit())
    return is_same and "OBJECT_FINALIZE" in (configuration.get("event_types") or ["OBJECT_FINALIZE"])


def _check_publisher(subscription: Subscription, topic: str, bucket: str) -> Check:
    try:
        members = subscription.members_on(topic, _PUBLISHERS)
    except Denied:
        return Check(
            "notification",
            Result.UNCHECKED,
            "This account may not see whether Cloud Storage's service agent has roles/pubsub.publisher on the topic.",
            _gcloud("pubsub", "topics", "get-iam-policy", topic),
        )
    if any(member.endswith(_AGENT) for member in members):
        return Check("notification", Result.OK, "Cloud Storage may publish to the topic.")
    binding = commands.binding(f"service-BUCKET_PROJECT_NUMBER{_AGENT}", "roles/pubsub.publisher")
    return Check(
        "notification",
        Result.WARNING,
        f"The topic gives Cloud Storage no right to publish. Unless its project does, gs://{bucket} announces "
        "nothing.",
        _gcloud("pubsub", "topics", "add-iam-policy-binding", topic, *binding),
    )


def _create(name: str, topic: str) -> str:
    return _gcloud("pubsub", "subscriptions", "create", name, f"--topic={topic}", _NEVER)


def _anew(name: str, topic: str) -> str:
    return f"{_gcloud('pubsub', 'subscriptions', 'delete', name)} && {_create(name, topic)}"


def _gcloud(*words: str) -> str:
    return shlex.join(["gcloud", *words])
