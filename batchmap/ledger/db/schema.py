"""The ledger's tables. A change here needs a migration, and a test compares the two."""

from __future__ import annotations

from datetime import UTC, datetime
from typing import Any

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    CheckConstraint,
    Column,
    DateTime,
    Float,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    TypeDecorator,
    false,
    text,
)
from sqlalchemy.engine import Dialect

from batchmap.model import State


class Utc(TypeDecorator):  # type: ignore[type-arg]
    """SQLite keeps no zone and PostgreSQL answers in the session's, so both are brought to UTC."""

    impl = DateTime(timezone=True)
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.astimezone(UTC)

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and (value.astimezone(UTC) if value.tzinfo else value.replace(tzinfo=UTC))


# SQLite numbers rows itself only in a column spelt INTEGER.
Id = BigInteger().with_variant(Integer(), "sqlite")
# Byte order, as listings have, so that a page of keys is one range of the index.
Key = Text().with_variant(Text(collation="C"), "postgresql")
Json = JSON(none_as_null=True)

metadata = MetaData()


def _counter(name: str) -> Column[int]:
    return Column(name, Integer, nullable=False, server_default="0")


def _partial(name: str, *columns: str, where: str, **options: Any) -> Index:
    return Index(name, *columns, postgresql_where=text(where), sqlite_where=text(where), **options)


# One row. Batch ids carry it, so a task that reaches another ledger fails.
identity = Table("batchmap_identity", metadata, Column("id", Text, primary_key=True))

# Every write first locks its pipeline's row.
pipelines = Table(
    "batchmap_pipelines",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("name", Text, nullable=False, unique=True),
    Column("paused_at", Utc),
    Column("pause_note", Text),
    # As last used, to explain the queue to someone who has only the ledger.
    Column("source", Json),
    Column("limits", Json),
    # Listings started so far. Counting orders them exactly, where a clock could tie or step back.
    _counter("listings"),
    # Executions that have finished an item so far. `Results` reads on by this number, which pruning leaves alone.
    _counter("results_made"),
    Column("listed_at", Utc),
    # A sentence for each of the first few entries that the last listing had to leave out.
    Column("unlisted", Json),
    # The layout of the definition by which items were last sorted into lanes.
    Column("layout", Text),
    # The names of the queues, with the one that last got a job at the end.
    Column("served", Json),
    # As of the last claim, for the health check.
    Column("max_wait_seconds", Float),
    # The limits' Variables as the last claim read them, to tell a failed look-up from a deleted one.
    Column("variables", Json),
    # With events=: when messages were last taken, and when the last complete listing began. Emptying the second
    # makes the next run list everything.
    Column("pulled_at", Utc),
    Column("relisted_at", Utc),
    Column("events_trouble", Json),
    # While files that were done earlier are being given to-dos: the last key that was scanned.
    Column("tidy_scan", Text),
    # What the last listing said, if the pattern matched none of the files in its folder.
    Column("no_match", Text),
    # By the schedule of the DAG that ran last. Empty if it has none.
    Column("next_run_at", Utc),
    # What `listings` was at the last pruning.
    _counter("pruned_listings"),
)

sources = Table(
    "batchmap_sources",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("pipeline_id", ForeignKey(pipelines.c.id), nullable=False),
    Column("key", Text, nullable=False),
    Column("spec", Json, nullable=False),
    Column("listing_hints", Json),
    Column("first_listed_at", Utc),
    # Of the first listing that found anything.
    Column("first_listing_size", BigInteger),
    # Whether a large first listing is refused, because no start_from= was given for this source.
    Column("guarded", Boolean, nullable=False),
    Column("start_from", Text),
    Column("cutoff", Utc),
    Column("cutoff_closed_at", Utc),
    Column("first_launch_at", Utc),
    # When its last listing began.
    Column("used_at", Utc),
    # For `Results`: how far it has read.
    Column("position", Json),
    # Since when it has asked for deletions, with no edit that could have made more of them due.
    Column("deleting_since", Utc),
    Index("batchmap_sources_by_key", "pipeline_id", "key", unique=True),
)

periods = Table(
    "batchmap_periods",
    metadata,
    Column("id", Id, primary_key=True),
    Column("pipeline_id", ForeignKey(pipelines.c.id), nullable=False),
    Column("source_id", ForeignKey(sources.c.id), nullable=False),
    # What a dated pattern became, and the text that its keys start with.
    Column("pattern", Text, nullable=False),
    Column("prefix", Key, nullable=False),
    Column("date", Utc, nullable=False),
    Column("interval_start", Utc),
    Column("interval_end", Utc),
    Column("on_schedule", Boolean, nullable=False),
    Column("was_listed", Boolean, nullable=False, server_default=false()),
    Column("changed_at", Utc),
    # When it is next listed. Empty means by the next run.
    Column("next_look_at", Utc),
    Column("error", Text),
    Index("batchmap_periods_by_pattern", "source_id", "pattern", unique=True),
    Index("batchmap_periods_by_date", "pipeline_id", "date"),
    _partial("batchmap_periods_failing", "source_id", where="error IS NOT NULL"),
    Index("batchmap_periods_due", "source_id", "next_look_at"),
    Index("batchmap_periods_by_prefix", "pipeline_id", "prefix"),
    Index("batchmap_periods_latest", "source_id", "on_schedule", "date"),
)

# With events=: a name to recheck, because no further message may announce it. One is a file younger than min_age=.
looks = Table(
    "batchmap_looks",
    metadata,
    Column("pipeline_id", Integer, primary_key=True),
    Column("key", Key, primary_key=True),
    Column("due_at", Utc, nullable=False),
    # Only a listing with a higher number started after it was noted.
    Column("listing", Integer, nullable=False),
)

routes = Table(
    "batchmap_routes",
    metadata,
    Column("pipeline_id", ForeignKey(pipelines.c.id), primary_key=True),
    Column("name", Text, primary_key=True),
    Column("writes_receipts", Boolean),
    # The job that it last saw write them. Another route may use the same one.
    Column("job", Text),
    # The ids of the items that failed for the first time since its last success.
    Column("streak", Json),
    Column("broken_since", Utc),
    # Why its last execution did nothing at all.
    Column("stall", Text),
)

lanes = Table(
    "batchmap_lanes",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("pipeline_id", ForeignKey(pipelines.c.id), nullable=False),
    Column("layout", Text, nullable=False),
    Column("route", Text, nullable=False),
    Column("scope", Text, nullable=False),
    Column("interval_start", Utc),
    # With fair_by=, for each priority: when the lane last got a job, and the last share that had an item taken.
    Column("turns", Json),
    Index("batchmap_lanes_by_layout", "pipeline_id", "layout", "scope", "interval_start"),
)

runs = Table(
    "batchmap_runs",
    metadata,
    Column("id", Id, primary_key=True),
    Column("pipeline_id", ForeignKey(pipelines.c.id), nullable=False),
    Column("dag_id", Text, nullable=False),
    Column("name", Text, nullable=False),
    Column("process", Text),
    Column("started_at", Utc, nullable=False),
    Column("interval_start", Utc),
    Column("interval_end", Utc),
    Column("discovered_at", Utc),
    Column("claimed_at", Utc),
    # When its results were handed on. What its executions finish after that is credited to another run.
    Column("collected_at", Utc),
    # Until the tasks after `finished` have had its results: how that stands, and which tasks they are.
    Column("hand_off", Text),
    Column("consumers", Json),
    Column("source_id", Integer),
    # The request to reprocess that was carried out, and the last batch from before it.
    Column("reprocess", Text),
    Column("superseded_batch", BigInteger, nullable=False, server_default="0"),
    _counter("new_items"),
    _counter("moved"),
    _counter("deleted"),
    Column("discovery_note", Text),
    Column("claim_note", Text),
    Index("batchmap_runs_by_name", "pipeline_id", "name", "dag_id", unique=True),
    Index("batchmap_runs_by_pipeline", "pipeline_id", "id"),
    Index("batchmap_runs_by_dag", "pipeline_id", "dag_id", "id"),
    Index("batchmap_runs_by_claim", "pipeline_id", "claimed_at"),
    _partial("batchmap_runs_handing_off", "pipeline_id", where="hand_off IS NOT NULL"),
)
# For each step of a run, the columns of its proof and its note.
STEPS = {"discovery": ("discovered_at", "discovery_note"), "claim": ("claimed_at", "claim_note")}

batches = Table(
    "batchmap_batches",
    metadata,
    Column("id", Id, primary_key=True),
    Column("pipeline_id", ForeignKey(pipelines.c.id), nullable=False),
    Column("run_id", ForeignKey(runs.c.id), nullable=False),
    Column("route", Text, nullable=False, server_default=""),
    Column("state", Text, nullable=False),
    Column("source_id", Integer),
    Column("claimed_at", Utc, nullable=False),
    Column("lease_until", Utc, nullable=False),
    Column("task_id", Text),
    Column("map_index", Integer),
    # Item ids: all that were claimed, and those that this batch has not finished.
    Column("members", Json, nullable=False),
    Column("unfinished", Json, nullable=False),
    # Once a job has worked on it: those that have failed. Its later executions cost them no further attempt.
    Column("blamed", Json),
    _counter("done"),
    _counter("skipped"),
    _counter("put_off"),
    _counter("priority"),
    # How many it gave up because the source no longer selected them.
    _counter("dropped"),
    CheckConstraint("state IN ('claimed', 'launched', 'released', 'cancelled')", name="batchmap_batch_state"),
    Index("batchmap_batches_by_run", "run_id"),
    Index("batchmap_batches_by_pipeline", "pipeline_id", "id"),
    _partial("batchmap_batches_unlaunched", "pipeline_id", where="state = 'claimed'"),
    # A pruned batch's id must not come back: XCom may still hold it.
    sqlite_autoincrement=True,
)

# The `credited_to` of an execution whose results no run has taken yet.
UNCREDITED = 0

executions = Table(
    "batchmap_executions",
    metadata,
    Column("token", Text, primary_key=True),
    Column("pipeline_id", ForeignKey(pipelines.c.id), nullable=False),
    Column("batch_id", ForeignKey(batches.c.id), nullable=False),
    Column("number", Integer, nullable=False),
    # Item ids in the manifest's order.
    Column("members", Json, nullable=False),
    Column("runner", Json, nullable=False),
    Column("job", Text),
    Column("release", Text),
    Column("max_attempts", Integer, nullable=False),
    Column("retry_seconds", Float, nullable=False),
    Column("created_at", Utc, nullable=False),
    # Set just before the request goes out. While it is empty, nothing can have started.
    Column("sent_at", Utc),
    Column("quota_scope", Text),
    _counter("throttles"),
    Column("handle", Text),
    Column("url", Text),
    Column("log_url", Text),
    Column("deadline", Utc),
    Column("checked_at", Utc),
    Column("missing_since", Utc),
    Column("cancel_reason", Text),
    # Why no one can move it on, and from when that counts as needing a person.
    Column("problem", Text),
    Column("problem_at", Utc),
    Column("ended_at", Utc),
    # When the job itself stopped, if its runner could tell. `ended_at` is when that was recorded.
    Column("finished_at", Utc),
    # The try of its Airflow task whose log tells of it.
    Column("task_try", Integer),
    Column("outcome", Text),
    Column("error", Text),
    Column("cleared_at", Utc),
    # The run whose results it counts for, if that is not its own. UNCREDITED until a run takes it.
    Column("credited_to", BigInteger),
    Index("batchmap_executions_by_batch", "batch_id", "number", unique=True),
    Index("batchmap_executions_by_time", "sent_at"),
    _partial("batchmap_executions_one_live", "batch_id", where="ended_at IS NULL", unique=True),
    _partial("batchmap_executions_credited", "credited_to", where="credited_to IS NOT NULL"),
    _partial("batchmap_executions_open", "pipeline_id", where="cleared_at IS NULL"),
)

# The manifest and receipts of an execution that runs in its own task, until it is settled.
staging = Table(
    "batchmap_staging",
    metadata,
    Column("token", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    Column("data", LargeBinary, nullable=False),
    Column("written_at", Utc, nullable=False),
)

# Items and events are written by the million, so they go without foreign keys, which cost a look-up a row.
items = Table(
    "batchmap_items",
    metadata,
    Column("id", Id, primary_key=True),
    Column("pipeline_id", Integer, nullable=False),
    Column("scope", Key, nullable=False),
    Column("key", Key, nullable=False),
    Column("version", Text, nullable=False),
    # Only a listing with a higher number started after this version was written.
    Column("listing", Integer, nullable=False),
    Column("claimed_version", Text),
    Column("size", BigInteger, nullable=False),
    Column("modified_at", Utc, nullable=False),
    Column("queued_at", Utc, nullable=False),
    Column("updated_at", Utc, nullable=False),
    Column("interval_start", Utc),
    Column("interval_end", Utc),
    Column("state", Text, nullable=False),
    # The batch that holds it while it runs, and afterwards the last one that did.
    Column("batch_id", BigInteger),
    _counter("attempts"),
    # Set from a failure until the item leaves the queue.
    Column("retry_at", Utc),
    Column("max_batch", Integer),
    # Like `attempts`, but refused downloads count too, and an outage gives none back.
    _counter("failures"),
    # How many of its versions in a row were written while its own job ran.
    Column("rewrites", Integer),
    _counter("lane_id"),
    _counter("priority"),
    # With fair_by=, a hash of its folder. It is set together with the lane.
    Column("share", BigInteger, nullable=False, server_default="0"),
    Column("reason", Text),
    # The key of the first companion that it lacks.
    Column("awaits", Key),
    # From the last time that it was done: JSON, and an address.
    Column("result", Text),
    Column("output", Text),
    # A `Doubt` about that time, which keeps the file from being deleted.
    Column("doubt", Text),
    # Of that time too: the pipeline's `results_made`, and the item's priority. A new version empties the number,
    # which withdraws the result.
    Column("result_number", BigInteger),
    Column("result_priority", Integer),
    # Of its latest attempt.
    Column("release", Text),
    # JSON. While it waits because of a requeue, or a person has skipped it: how it stood before.
    Column("before_requeue", Text),
    # Since when its job has been putting it off.
    Column("put_off_at", Utc),
    # How many earlier uploads of this name made outputs that a later one must not replace.
    Column("earlier_uploads", Integer),
    # JSON. For each companion named after it: the version that a job was last given, and the version of this
    # file that was first given that one. The second is null once the file has been moved or deleted.
    Column("served", Text),
    # When this version was moved or deleted. Whatever has its name afterwards is a new upload.
    Column("tidied_at", Utc),
    Column("moved_to", Text),
    # The last error, or why it was skipped.
    Column("error", Text),
    # The signature of that error, while the item is failed or retrying. `text/error_groups.py` joins them.
    Column("failure_group", Text),
    # What `queued_at` first was, once the item has been queued again.
    Column("found_at", Utc),
    # It was imported as done, so its output may be there under the pipeline's old name or its own old address.
    Column("imported", Boolean),
    CheckConstraint(
        f"state IN ({', '.join(repr(str(state)) for state in State)})", name="batchmap_item_state"
    ),
    Index("batchmap_items_by_key", "pipeline_id", "scope", "key", unique=True),
    # Finds a key's rows in every data interval. Files have no scope, so they do not pay for it.
    _partial("batchmap_items_scoped", "pipeline_id", "key", where="scope > ''"),
    # With the size, the backlog's bytes are summed without reading the table.
    Index("batchmap_items_queue", "pipeline_id", "state", "queued_at", "modified_at", "id", "size"),
    _partial("batchmap_items_retries", "pipeline_id", "retry_at", "id", where="retry_at IS NOT NULL"),
    _partial(
        "batchmap_items_lanes",
        *("pipeline_id", "priority", "lane_id", "retry_at", "share", "queued_at", "modified_at", "id"),
        where="state = 'pending'",
    ),
    _partial(
        "batchmap_items_failures",
        *("pipeline_id", "failure_group", "state", "updated_at"),
        where="failure_group IS NOT NULL",
    ),
    _partial("batchmap_items_outputs", "pipeline_id", "output", where="output IS NOT NULL"),
    _partial("batchmap_items_reasons", "pipeline_id", "reason", "state", where="reason IS NOT NULL"),
    _partial("batchmap_items_archived", "pipeline_id", "moved_to", where="moved_to IS NOT NULL"),
    _partial(
        "batchmap_items_results", "pipeline_id", "result_number", "id", where="result_number IS NOT NULL"
    ),
    _partial("batchmap_items_releases", "pipeline_id", "release", "state", where='"release" IS NOT NULL'),
    _partial("batchmap_items_doubts", "pipeline_id", "doubt", where="doubt IS NOT NULL"),
    _partial("batchmap_items_awaited", "pipeline_id", "awaits", where="awaits IS NOT NULL"),
    _partial("batchmap_items_awaiting", "pipeline_id", "key", where="awaits IS NOT NULL"),
)

# The files that are there and are named like a companion.
companions = Table(
    "batchmap_companions",
    metadata,
    Column("id", Id, primary_key=True),
    Column("pipeline_id", Integer, nullable=False),
    Column("key", Key, nullable=False),
    Column("version", Text, nullable=False),
    Column("listing", Integer, nullable=False),
    Column("modified_at", Utc),
    Index("batchmap_companions_by_key", "pipeline_id", "key", unique=True),
)

events = Table(
    "batchmap_events",
    metadata,
    Column("id", Id, primary_key=True),
    Column("pipeline_id", Integer, nullable=False),
    Column("item_id", BigInteger, nullable=False),
    Column("at", Utc, nullable=False),
    # A Fate, or overwritten, returned, pardoned, requeued or skipped.
    Column("kind", Text, nullable=False),
    Column("version", Text, nullable=False),
    Column("size", BigInteger, nullable=False),
    Column("token", Text),
    Column("seconds", Float),
    Column("detail", Text),
    Column("actor", Text),
    Column("release", Text),
    Column("result", Text),
    Column("output", Text),
    Index("batchmap_events_by_item", "item_id"),
    Index("batchmap_events_by_time", "pipeline_id", "kind", "at"),
)

# A finished version that is still to be moved or deleted.
todos = Table(
    "batchmap_todos",
    metadata,
    Column("id", Id, primary_key=True),
    Column("pipeline_id", Integer, nullable=False),
    Column("item_id", BigInteger, nullable=False),
    Column("version", Text, nullable=False),
    Column("size", BigInteger, nullable=False),
    Column("done_at", Utc, nullable=False),
    # Its wait counts from here: when it was done or, if later, when the DAG asked for tidying.
    Column("since", Utc),
    # What another pipeline still needs it for, as last found.
    Column("held_by", Text),
    Column("held_for", Text),
    # Of its last try: when it began, and where the file was to go. A deletion has no target.
    Column("tried_at", Utc),
    Column("target", Text),
    # The run that is working on it now.
    Column("run_id", BigInteger),
    Column("error", Text),
    Column("needs_person", Boolean),
    Index("batchmap_todos_by_item", "item_id"),
    Index("batchmap_todos_queue", "pipeline_id", "tried_at", "since"),
    # A slow run must not take another to-do for the one that it began.
    sqlite_autoincrement=True,
)

# A person's preview, or a change that was carried out, so that repeating the request changes nothing.
requests = Table(
    "batchmap_requests",
    metadata,
    Column("pipeline_id", ForeignKey(pipelines.c.id), primary_key=True),
    Column("id", Text, primary_key=True),
    Column("at", Utc, nullable=False),
    Column("result", Json, nullable=False),
)
