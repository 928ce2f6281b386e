"""Files that match a glob."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import filterfalse
from typing import TYPE_CHECKING, Any, Literal, cast

from batchmap.clouds.aws import AwsAccess
from batchmap.clouds.gcp import GoogleAccess, as_chain, billing_project
from batchmap.errors import ConfigError
from batchmap.host import Host
from batchmap.limits import bare
from batchmap.model import ANY_VERSION, Item, Mismatch, Page, Period, Run, Tick
from batchmap.sources.archive import as_delay, as_folder, check_target
from batchmap.sources.base import Source
from batchmap.sources.companions import checked_ready_when
from batchmap.sources.patterns import (
    DATE_VARIABLE,
    TEMPLATE,
    Pattern,
    as_globs,
    escape,
    normalise,
    refuse_missing_name,
    unescape,
)
from batchmap.sources.pubsub import PubSub, key_in
from batchmap.sources.spec import SourceSpec
from batchmap.storage import GCS, LOCAL, UNKNOWN, checked, parse, service_of, storage_for
from batchmap.text import printable, unquoted
from batchmap.text.times import Duration, parse_duration

if TYPE_CHECKING:
    from batchmap.clouds.pubsub import Subscription
    from batchmap.storage.gcs import GcsStorage
    from batchmap.storage.place import Storage

log = logging.getLogger(__name__)

# Seconds for which an upload may stall and still go on, where the service shows it as a whole file.
_LONGEST_PAUSE = 300.0
_NAMES_SHOWN = 5


class Files(Source):
    """Files in Cloud Storage, S3, an SFTP server or a local folder that match a glob.

    Args:
        pattern: Such as `gs://bucket/videos/**/*.mp4`. `*` stays in one folder and `**` crosses them.
            A folder with no wildcard, or a `Path`, means every file in it. In a DAG it may hold
            templates, such as `gs://logs/{{ ds }}/*.json`.
        exclude: Globs to leave out, relative to the pattern's fixed folder. One with no slash
            applies at any depth.
        min_age: Leave a file until it is this old, for writers that are not atomic. By default 0, but 5
            minutes on SFTP without `ready_when`.
        ready_when: A file waits until these companions lie beside it: a name such as `{stem}.json`,
            `{name}.done` or `_SUCCESS`, or a list of them. Files with such names are never items.
        on_overwrite: Whether a new version of a finished file is new work.
        events: A `PubSub` subscription to the bucket's notifications. Runs then look only at the
            names that it announces, and list everything just now and then.
        requester_pays: For a Requester Pays bucket: the Google Cloud project to bill, or True for S3.
        move_to: A folder in the same service, outside the pattern. Each finished file is moved there, and
            keeps its path below the pattern's fixed folder.
        delete_after: Instead, delete each file this long after it was done, such as "30d". At least 7 days.
        gcp_conn_id: An Airflow connection. By default `google_cloud_default` if it exists, and
            otherwise Google's default credentials.
        impersonation_chain: A service account to act as, or a chain of them.
        aws_conn_id: The same for S3. By default `aws_default` if it exists, and otherwise boto3's chain.
        conn_id: The Airflow connection that holds the login for an `sftp://` pattern.
        endpoint: Another address for the storage service, such as a fake's.
    """

    def __init__(
        self,
        pattern: str | os.PathLike[str],
        *,
        exclude: str | Sequence[str] = (),
        min_age: Duration | None = None,
        ready_when: str | Sequence[str] | None = None,
        on_overwrite: Literal["rerun", "ignore"] = "rerun",
        events: PubSub | None = None,
        requester_pays: str | bool = False,
        move_to: str | os.PathLike[str] | None = None,
        delete_after: Duration | None = None,
        gcp_conn_id: str | None = None,
        impersonation_chain: str | Sequence[str] | None = None,
        aws_conn_id: str | None = None,
        conn_id: str | None = None,
        endpoint: str | None = None,
    ) -> None:
        if on_overwrite not in ("rerun", "ignore"):
            raise ConfigError(f"on_overwrite= is {on_overwrite!r}. Use 'rerun' or 'ignore'.")
        written = pattern.strip() if isinstance(pattern, str) else escape(os.fspath(pattern))
        self.pattern = normalise(written)
        refuse_missing_name(written, "The pattern")
        self.exclude = as_globs(exclude)
        if any(map(TEMPLATE.search, self.exclude)):
            raise ConfigError("exclude= cannot hold a template. Put the template in the pattern.")
        self.min_age = None if min_age is None else parse_duration(min_age, "min_age=").total_seconds()
        self.ready_when = checked_ready_when(ready_when, self.pattern)
        self.on_overwrite = on_overwrite
        if not isinstance(events, PubSub | None):
            raise ConfigError(
                f"events= is {events!r}. Use PubSub('projects/my-project/subscriptions/uploads'), from batchmap."
            )
        self.events = events
        self.requester_pays = checked_payer(requester_pays, self.pattern)
        self.move_to, self.delete_after = as_folder(move_to), as_delay(delete_after)
        self.conn_id = conn_id
        self._refuse_what_the_service_lacks(self.pattern)
        if move_to is not None:
            if not self.move_to:
                raise ConfigError("move_to= is empty. Give a folder, or leave it out to move nothing.")
            refuse_missing_name(unquoted(move_to), "move_to=")
        if self.move_to and self.delete_after is not None:
            raise ConfigError(
                "Give move_to= or delete_after=, not both. To empty an archive, give its bucket a lifecycle rule."
            )
        if self.move_to and not TEMPLATE.search(self.pattern + self.move_to):
            selected = SourceSpec(self.pattern, self.pattern, tuple(self.exclude), move_to=self.move_to)
            check_target(selected, follow_links=False)
        self.gcp_conn_id = gcp_conn_id
        self.impersonation_chain = as_chain(impersonation_chain)
        self.aws_conn_id = aws_conn_id
        self.endpoint = endpoint

    def __repr__(self) -> str:
        return f"Files({self.pattern!r})"

    def spec(self, host: Host) -> SourceSpec:
        shape = (
            normalise(host.calendar().shape(self.pattern)) if TEMPLATE.search(self.pattern) else self.pattern
        )
        by_interval = bool(DATE_VARIABLE.search(self.pattern))
        self._refuse_what_the_service_lacks(shape)
        pause = _LONGEST_PAUSE if service_of(shape).shows_uploads and not self.ready_when else 0.0
        is_template = TEMPLATE.search(move_to := self.move_to or "")
        spec = SourceSpec(
            self.pattern,
            shape,
            tuple(self.exclude),
            pause if self.min_age is None else self.min_age,
            self.on_overwrite,
            by_interval,
            ready_when=self.ready_when,
            subscription=self.events.subscription if self.events else None,
            relist=self.events.relist.total_seconds() if self.events else None,
            requester_pays=self.requester_pays,
            move_to=as_folder(unescape(host.calendar().shape(move_to))) if is_template else self.move_to,
            delete_after=self.delete_after,
        )
        if spec.move_to:
            check_target(spec, follow_links=True)
        return spec

    def period(self, host: Host, run: Run | None, tick: Tick | None = None) -> Period:
        interval = tick.interval if tick else run.interval if run else None
        if not (tick or (TEMPLATE.search(self.pattern) and self.spec(host).is_dated)):
            return Period(interval=interval)
        calendar = host.calendar()
        return Period("", interval, normalise(calendar.render(self.pattern, tick)), tick or calendar.now)

    def pages(self, host: Host, hints: dict[str, Any], period: Period | None = None) -> Iterator[Page]:
        from batchmap.sources.listing import pages

        pattern = self._rendered(host, period.pattern if period else None)
        return pages(self.storage(host, pattern.root), pattern, hints)

    def google(self, host: Host) -> GoogleAccess:
        return GoogleAccess(
            host, self.gcp_conn_id, self.impersonation_chain, billing_project(self.requester_pays)
        )

    def subscription(self, host: Host) -> Subscription | None:
        from batchmap.clouds.pubsub import Subscription

        events = self.events
        return Subscription(events.subscription, self.google(host), events.endpoint) if events else None

    key_in = staticmethod(key_in)

    def looker(self, host: Host) -> Callable[[Pattern, Sequence[str]], Page]:
        """Reads what keys hold now, as a listing would show them. One that cannot be read is `unlisted`."""
        from batchmap.sources.listing import page_of_keys

        return partial(page_of_keys, cast("GcsStorage", self.storage(host, GCS.scheme)))

    def finder(self, host: Host) -> Callable[[Item], bool | None]:
        storage = cache(partial(self.storage, host))

        def is_there(item: Item) -> bool:
            its = storage(service_of(item.key).scheme)
            return (
                bool(its.current(item.key))
                if item.version == ANY_VERSION
                else its.has(item.key, item.version)
            )

        return is_there

    def storage(self, host: Host, uri: str) -> Storage:
        # endpoint= is for the pattern's own service, unless the pattern is local or a template names that.
        is_own = service_of(self.pattern) in (service_of(uri), LOCAL, UNKNOWN)
        endpoint = self.endpoint if is_own else None
        aws = AwsAccess(host, self.aws_conn_id, endpoint, requester_pays=bool(self.requester_pays))
        return storage_for(uri, self.google(host), aws, endpoint=endpoint, host=host, conn_id=self.conn_id)

    def explain_no_match(self, host: Host) -> str | None:
        from batchmap.sources.listing import nearby

        pattern = self._rendered(host)
        sample = nearby(self.storage(host, pattern.root), pattern)
        # Companions may well arrive first.
        if not (keys := list(filterfalse(pattern.companions.is_companion, sample))):
            return None
        shown = ", ".join(keys[:_NAMES_SHOWN]) + (", …" if len(keys) > _NAMES_SHOWN else "")
        asked = pattern.root + pattern.glob.removesuffix("{,/**}")
        hint = printable(f"Nothing matched {asked}, but there are files: {shown}. {_advise(pattern, keys)}")
        # A template below the folder, such as a date in the name, is meant to leave out its other files.
        is_picky = TEMPLATE.search(self.pattern) and not self.pattern.endswith(f"/{pattern.glob}")
        # Nor are files that exclude= leaves out a sign of a mistake.
        own = (key.removeprefix(pattern.root) for key in keys if key.startswith(pattern.folder))
        return hint if is_picky or all(map(pattern.includes, own)) else Mismatch(hint)

    def _refuse_what_the_service_lacks(self, pattern: str) -> None:
        if TEMPLATE.match(pattern):  # It comes here again once rendered.
            return
        if self.events:
            checked(pattern, "events")
        if self.requester_pays:
            checked(pattern, "requester_pays")
        if (service := service_of(pattern)).has_buckets and self.conn_id:
            raise ConfigError(f"conn_id= is not for {service.name}. Use gcp_conn_id= or aws_conn_id=.")
        if service.shows_uploads and self.on_overwrite == "ignore":
            raise ConfigError(
                f"In {service.name} a paused upload looks like a whole file, and with on_overwrite='ignore' "
                "its rest would never run. Remove that."
            )
        if (self.move_to or self.delete_after) and not service.can("tidy"):
            raise ConfigError(
                f"Files in {service.name} cannot be moved or deleted. Remove move_to= and delete_after=."
            )

    def _rendered(self, host: Host, period: str | None = None) -> Pattern:
        if not TEMPLATE.search(self.pattern):
            return Pattern.parse(self.pattern, self.exclude, self.ready_when)
        text = period or normalise(host.calendar().render(self.pattern))
        pattern = Pattern.parse(text, self.exclude, self.ready_when)
        log.info("Listing %s%s", pattern.root, pattern.glob)
        # A day without files has no folder. The one that a Variable or param names must exist, like any other.
        may_be_missing = (spec := self.spec(host)).is_dated and pattern.root.startswith(spec.fixed_folder)
        return replace(pattern, fixed_root=spec.fixed_folder) if may_be_missing else pattern


# An id or a number. Old ids start with a domain and a colon.
_PROJECT = re.compile(r"[a-z0-9][a-z0-9.:-]*")


def checked_payer(typed: object, pattern: str) -> str | bool | None:
    """A project, True for S3, or None if the bucket's owner pays."""
    text = bare(typed)
    if text in ("", "false", "none", "no", "0"):
        return None
    is_yes = text in ("true", "yes", "1")
    if (is_yes and service_of(pattern).bills_a_project) or not _PROJECT.fullmatch(text):
        raise ConfigError(
            f"requester_pays= is {typed!r}. For Cloud Storage, give the id of the project to bill, such as "
            "'my-project'. For S3, give True."
        )
    return is_yes or text


def _advise(pattern: Pattern, keys: list[str]) -> str:
    if any(key.startswith(pattern.root) and pattern.includes(key.removeprefix(pattern.root)) for key in keys):
        return "exclude= leaves out every match."
    doubled = "//" in parse(pattern.root).rest
    return {
        "root": "Remove the doubled slash."
        if doubled
        else f"None is under {pattern.root}: check that prefix.",
        "case": "Some differ only in letter case; a pattern such as *.{mp4,MP4} takes both.",
        "depth": "Some match in subfolders: * stays in one folder, and **/ crosses them.",
        None: "Check the pattern in Files().",
    }[pattern.near_miss(keys)]
