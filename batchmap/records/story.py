"""What happened to one file, and the same in plain words."""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import UTC, datetime, tzinfo

from batchmap.model import Outcome, Reason, State
from batchmap.policy.needs import Hold
from batchmap.records.rows import ExecutionRecord, ItemRecord
from batchmap.sources.archive import target_of
from batchmap.sources.patterns import matcher
from batchmap.sources.spec import SourceSpec
from batchmap.storage.paths import address_of, key_of
from batchmap.text import count, file_size, printable
from batchmap.text.error_kinds import gist_of
from batchmap.text.times import show_duration, show_moment

_WORDS = {
    "found": "Found",
    "overwritten": "Overwritten",
    "returned": "Listed again",
    "launched": "Launched",
    "done": "Done",
    "pruned": "It had been done by this time. The history before that was pruned",
    "gone": "Deleted or replaced before it ran",
    "failed": "Failed",
    "crashed": "The job died while working on it",
    "suspect": "Its job failed without saying which file was at fault, so no attempt was used",
    "blocked": "Its job could not read it or write its output, so no attempt was used",
    "untouched": "Its job ended without finishing it, so no attempt was used",
    "pardoned": "Its attempts were given back, because the job was failing on every file",
    "requeued": "Requeued",
    "prioritized": "Its priority was changed",
    "undone": "Its requeue was undone",
    "unskipped": "Its skip was undone",
    "later": "Put off by its job, so no attempt was used",
    "skipped": "Skipped",
    "imported": "Imported as already done",
    "moved": "Moved",
    "deleted": "Deleted by delete_after=",
    "missed": "Not moved or deleted, because that version was no longer there",
}
# Said instead of "untouched", where no job ran at all.
_NO_JOB: dict[str | None, str] = {
    Outcome.REFUSED: "Its launch was refused, so no attempt was used",
    Outcome.NEVER_STARTED: "Its job never started, so no attempt was used",
}
_PRIORITIES = {
    "high": " It has high priority.",
    "low": " It has low priority, so files that arrive meanwhile go first.",
}
_NEAR_MISSES = {
    "root": " It is not under {}.",
    "case": " It differs only in letter case.",
    "depth": " It is in a subfolder: * stays in one folder, and **/ crosses them.",
    None: "",
}


@dataclass(frozen=True)
class Event:
    at: datetime
    # A `Fate`, or found, overwritten, returned, launched, pardoned, requeued, prioritized, undone or unskipped.
    kind: str
    # None where the ledger no longer knows it.
    version: str | None = None
    size: int | None = None
    seconds: float | None = None
    # The error, or a person's reason.
    detail: str | None = None
    actor: str | None = None
    execution: ExecutionRecord | None = None
    # Of a finished item: its result as JSON, and the address of its output.
    result: str | None = None
    output: str | None = None
    release: str | None = None

    @property
    def words(self) -> str:
        """One sentence, without the detail and the execution."""
        outcome = self.execution.outcome if self.execution and self.kind == "untouched" else None
        actor = "its job" if self.kind == "skipped" and self.actor is None else self.actor
        tells_version = self.version and self.kind in ("found", "overwritten", "done", "failed", "crashed")
        parts = [
            _NO_JOB.get(outcome) or _WORDS.get(self.kind, self.kind),
            f" by {actor}" if actor else "",
            f" after {show_duration(self.seconds)}" if self.seconds is not None else "",
            f" (version {self.version}, {file_size(self.size or 0)})" if tells_version else "",
        ]
        return f"{''.join(parts)}."

    @property
    def said(self) -> str:
        """The detail, or else the error of a job that did not finish the item."""
        job = self.execution if self.kind not in ("done", "gone") else None
        return self.detail or (job and job.error) or ""

    def cause(self, key: str) -> str | None:
        """The gist of an error of several lines, which may well start with a program's banner."""
        return gist_of(self.said, key) if self.execution and "\n" in self.said.strip() else None


@dataclass(frozen=True)
class Whereabouts:
    """Where a finished file went, or what will become of it."""

    # When it was moved or deleted. `moved_to` is None for a deleted file.
    tidied_at: datetime | None = None
    moved_to: str | None = None
    # Whether a job finished the version that was last listed.
    was_processed: bool = True
    # Whether that version was no longer there when its turn came.
    was_missed: bool = False
    # Why the last try failed.
    error: str | None = None
    hold: Hold | None = None
    due_at: datetime | None = None

    def words(self, item: ItemRecord, source: SourceSpec, zone: tzinfo) -> str:
        if self.tidied_at:
            went = f"Moved to {self.moved_to}" if self.moved_to else "Deleted"
            again = " A new file under its name will run." if source.reruns_overwrites else ""
            return f"{went} at {show_moment(self.tidied_at, zone)}.{again}"
        verb = "moved" if source.move_to else "deleted"
        if not self.was_processed:
            return f"It will not be {verb}, because no job of this pipeline finished this version."
        if not source.selects(item.key, item.version, item.scope):
            return f"It will not be {verb}, because it is outside the pattern."
        if self.error:
            return f"It could not be {verb}, and later runs try again. {self.error}"
        if self.was_missed:
            return f"It was not {verb}, because that version was no longer there."
        if self.hold:
            return f"It stays in place. {self.hold.words()}"
        if target := target_of(source, item.key):
            return f"It is waiting to be moved to {key_of(target)}."
        return f"The first run after {show_moment(self.due_at or item.updated_at, zone)} will delete it."


@dataclass(frozen=True)
class Chapter:
    """One row of a key. A file has one; a value of `Items` has one for each data interval."""

    item: ItemRecord
    # Oldest first.
    events: list[Event]
    # How many older events were left out.
    earlier_events: int = 0
    # The run that holds it or last did, unless that was pruned.
    run_id: str | None = None
    # For a pending item that has not failed: its position in the queue, and which run from now should
    # take it. Both count from 1.
    place: int | None = None
    runs_away: int | None = None
    reason: Reason | None = None
    # While it is failed or retrying.
    failure_group: str | None = None
    # Each companion that it waits for, and any file whose name differs from that only in letter case.
    lacks: dict[str, str | None] = field(default_factory=dict)
    # Those of them that are there, but were left behind when an earlier upload was moved or deleted.
    spent: list[str] = field(default_factory=list)
    # Its last output had no bytes.
    made_nothing: bool = False
    whereabouts: Whereabouts | None = None

    @property
    def untold_error(self) -> str:
        """Its last error, if no event still has it."""
        is_told = self.item.state == State.SKIPPED or self.item.error in [each.detail for each in self.events]
        return "" if is_told else self.item.error or ""


@dataclass(frozen=True)
class Story:
    pipeline: str
    # The ledger's spelling, where the name asked for led to one file.
    key: str
    now: datetime
    # Newest first. Empty if the ledger does not hold the key.
    chapters: list[Chapter] = field(default_factory=list)
    earlier_chapters: int = 0
    # Why it was never picked up: "ambiguous", "unknown name", or what `SourceSpec.absence_of` gives.
    absence: str | None = None
    # Some of the keys that end with an ambiguous name, or that hold an unknown one.
    candidates: list[str] = field(default_factory=list)
    source: SourceSpec = field(default_factory=SourceSpec)
    listed_at: datetime | None = None
    cutoff: datetime | None = None
    paused: bool = False
    # How many candidates were left out. For a name that is not ambiguous, at least that many.
    more_candidates: int = 0
    # What was asked for, if that was not a key but where a file was moved to, or its output.
    asked_for: str | None = None

    @property
    def lead(self) -> str:
        """How what was asked for leads to the file, if it was not the file's own name."""
        if not (self.asked_for and self.chapters):
            return ""
        went = self.chapters[0].whereabouts
        is_archive = went and went.moved_to == self.asked_for
        return f"{self.asked_for} is {'where this file was moved' if is_archive else 'output of this file'}."

    @property
    def rest_of_candidates(self) -> str:
        number = f"{self.more_candidates:,} " * (self.absence == "ambiguous")
        return f"and {number}more" if self.more_candidates else ""

    def verdict(self, zone: tzinfo = UTC, chapter: Chapter | None = None) -> str:
        """Where the file stands and what comes next: in `chapter`, or else in the newest."""
        if not self.chapters:
            like = self.candidates and self.absence != "ambiguous"
            return self._why_absent(zone) + (" These keys have its name in them:" if like else "")
        chapter = chapter or self.chapters[0]
        item, when = chapter.item, show_moment(chapter.item.updated_at, zone)
        done = f"Done at {when}{', with an empty output' * chapter.made_nothing}."
        match item.state:
            case State.DONE if chapter.whereabouts:
                return f"{done} {chapter.whereabouts.words(item, self.source, zone)}"
            case State.DONE:
                return f"{done} It runs again only if it is requeued{self._or_overwritten()}."
            case State.FAILED if chapter.reason is Reason.REWRITTEN:
                return f"Stopped at {when}, because it keeps changing under its own job."
            case State.FAILED if chapter.reason is Reason.OUTAGE:
                return f"Failed at {when}, while the job looked broken. It runs again once another file succeeds."
            case State.FAILED:
                return (
                    f"Failed at {when}, after {count(item.attempts, 'attempt')}. "
                    f"It waits until it is requeued{self._or_overwritten() or ' or overwritten'}."
                )
            case State.RUNNING:
                return f"Running: run {chapter.run_id} has held it since {when}."
            case State.GONE:
                what = "that version, or a companion," if self.source.ready_when else "that version"
                return f"Gone: {what} was not there at {when}. If a listing finds it again, it runs."
            case State.SKIPPED if chapter.reason is Reason.OUTSIDE:
                return (
                    f"Outside the pattern since {when}: the pipeline now takes {self.source}. "
                    "It waits again if the pattern takes it back, or a run reaches its date."
                )
            case State.SKIPPED if chapter.reason is Reason.OUTPUT:
                return "Skipped: this pipeline wrote it, or moved it there. It runs only if it is requeued."
            case State.SKIPPED if self.cutoff and chapter.reason is Reason.CUTOFF:
                return (
                    f"Skipped: it was last modified at {show_moment(item.modified_at, zone)}, before the "
                    f"start_from= cut-off of {show_moment(self.cutoff, zone)}. Requeue it to run it."
                )
            case State.SKIPPED:
                return f"Skipped at {when}. It runs only if it is requeued{self._or_overwritten()}."
        waiting = self._why_waiting(chapter, zone) + _PRIORITIES.get(item.priority, "")
        return waiting + (" The pipeline is paused." if self.paused else "")

    def lines(self, zone: tzinfo = UTC) -> list[str]:
        """The whole story, safe for a terminal or a log."""
        lines = list(filter(None, [self.key, self.lead]))
        if not self.chapters:
            lines += [
                self.verdict(zone),
                *(f"  {key}" for key in (*self.candidates, self.rest_of_candidates) if key),
            ]
        for chapter in self.chapters:
            lines += [
                *(["", f"For {chapter.item.scope}:"] if chapter.item.scope else []),
                self.verdict(zone, chapter),
                *(f"    {line}" for line in _quoted(chapter.untold_error)),
                *_labelled({"Release": chapter.item.release, "Failure group": chapter.failure_group}),
                "",
                *(
                    [f"({count(chapter.earlier_events, 'earlier event')} left out)"]
                    * bool(chapter.earlier_events)
                ),
                *(line for event in chapter.events for line in _told(event, self.key, zone)),
            ]
        if self.earlier_chapters:
            lines += ["", f"({count(self.earlier_chapters, 'earlier interval')} left out)"]
        return [printable(line) for line in lines]

    def _or_overwritten(self) -> str:
        if self.source.results_of:
            return f" or {self.source.results_of} finishes it again"
        return " or overwritten" if self.source.pattern and self.source.reruns_overwrites else ""

    def _why_waiting(self, chapter: Chapter, zone: tzinfo) -> str:
        item = chapter.item
        if chapter.lacks:
            hints = [
                *(
                    f" {near} is there, but differs in letter case."
                    for near in chapter.lacks.values()
                    if near
                ),
                *(
                    f" {key} is there, but is left from an earlier upload of this name. Upload or touch it again."
                    for key in chapter.spent
                ),
                *map(self.source.companions.hint, chapter.lacks),
            ]
            return (
                f"Waiting since {show_moment(item.queued_at, zone)} for {' and '.join(chapter.lacks)}, which "
                f"ready_when= asks for. This uses no attempt.{''.join(hints)}"
            )
        if item.retry_at and chapter.reason is Reason.LATER:
            return (
                f"Waiting: put off by its job until {show_moment(item.retry_at, zone)}. This uses no attempt."
            )
        if item.retry_at:
            used = f"Waiting for a retry, with {count(item.attempts, 'attempt')} used."
            later = f"A run may take it from {show_moment(item.retry_at, zone)}."
            return f"{used} {'The next run may take it.' if item.retry_at <= self.now else later}"
        # It has no place if a run claimed it while the story was read.
        place = f", number {chapter.place:,} in the queue" if chapter.place else ""
        runs = {None: "", 1: " The next run should take it."}.get(
            chapter.runs_away, f" About {chapter.runs_away or 0:,} runs to go."
        )
        return f"Waiting since {show_moment(item.queued_at, zone)}{place}.{runs}"

    def _about_the_name(self, zone: tzinfo) -> str:
        """What can be said of a name that has no folder, and may not even be a file's whole name."""
        name, pattern = self.key, self.source.fixed_pattern
        if pattern and "." in name.rpartition("/")[2]:
            endings = pattern.tails(name.count("/") + 1)
            if not matcher(endings)(name):
                case = " It differs only in letter case." * bool(matcher(endings, ignore_case=True)(name))
                return f"If that is a file's whole name, it does not match the pattern {self.source.pattern}.{case}"
            if excluded := [
                each for each in self.source.exclusions_of(pattern.root + name) if "/" not in each
            ]:
                return f"If that is a file's whole name, exclude= leaves it out ({', '.join(excluded)})."
        if not self.listed_at:
            return "No listing of this pipeline has completed."
        more = " With its whole path or URI, there may be more to say." if pattern else ""
        return f"The last listing ended at {show_moment(self.listed_at, zone)}.{more}"

    def _why_absent(self, zone: tzinfo) -> str:
        source = self.source
        match self.absence:
            case "ambiguous":
                what = "led to that address" if self.asked_for else "have that name"
                return f"Several files {what}. Give the whole key."
            case "unknown name":
                return f"The ledger has no file of that name. {self._about_the_name(zone)}"
            case "pattern" if pattern := source.fixed_pattern:
                hint = _NEAR_MISSES[pattern.near_miss([address_of(self.key)])].format(pattern.root)
                return f"Never picked up: it does not match the pattern {source.pattern}.{hint}"
            case "companion":
                return (
                    f"Never picked up: it is named like a companion (ready_when= has {', '.join(source.ready_when)}), "
                    "and those are not items."
                )
            case "scrap":
                return "Never picked up: the name is one that a tool uses for a marker or an unfinished copy."
            case "excluded":
                rules = ", ".join(source.exclusions_of(address_of(self.key)))
                return f"Never picked up: exclude= leaves it out ({rules})."
            case _ if earlier := source.results_of:
                return (
                    f"Not picked up yet: {earlier} had not finished it by the last run. Ask why of {earlier}."
                )
            case _ if not self.listed_at:
                return "Not listed yet: no listing of this pipeline has completed."
        return (
            f"Not listed yet: the last listing, which ended at {show_moment(self.listed_at, zone)}, did not record "
            "it. Either it arrived since"
            + (" and no run has had its message, " if self.source.subscription else ", ")
            + (f"it was younger than min_age= ({show_duration(source.min_age)}), " if source.min_age else "")
            + "or nothing has exactly this key."
        )


def _told(event: Event, key: str, zone: tzinfo) -> list[str]:
    lines = [
        *filter(None, [event.cause(key)]),
        *_quoted(event.said),
        *_labelled({"Output": event.output, "Result": event.result, "Release": event.release}),
    ]
    if job := event.execution:
        dag = f" of DAG {job.dag_id}" if job.dag_id else ""
        how = ", ".join(filter(None, [job.outcome or "live", job.cancel_reason]))
        index = "" if job.map_index in (None, -1) else f", map index {job.map_index}"
        attempt = f", try {job.task_try}" if job.task_try else ""
        lines += [
            f"Run {job.run_id}{dag}, execution {job.name} ({how})",
            *_labelled(
                {"Airflow's log": job.task_id and f"task {job.task_id}{index}{attempt}", "Log": job.log_url}
            ),
        ]
    return [f"{show_moment(event.at, zone)}  {event.words}", *(f"    {line}" for line in lines)]


def _labelled(facts: dict[str, str | None]) -> list[str]:
    return [f"{label}: {text}" for label, text in facts.items() if text]


def _quoted(text: str) -> list[str]:
    return [f"> {line}" for line in text.splitlines()]
