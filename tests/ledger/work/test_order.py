"""Fair shares, priorities, and the place in the queue that `why` gives."""

import random
from collections import Counter, defaultdict
from dataclasses import replace
from datetime import timedelta

import pytest

from batchmap.admin.form import Form
from batchmap.errors import ConfigError
from batchmap.host import Host
from batchmap.ledger.work import claims, listings
from batchmap.ledger.work.launches import NoLaunch
from batchmap.ledger.work.queue import Demand
from batchmap.limits import Limits
from batchmap.model import Fate, Interval, Period, Run
from batchmap.policy.definition import Condition, Definition
from batchmap.selection import Selection
from batchmap.sources.spec import SourceSpec
from tests.support.books import EPOCH, keys, listed, sizes

PLAIN = Definition(SourceSpec(shape="gs://b/**"), start_from="all")
FAIR = replace(PLAIN, fair_by="folder")
ROUTES = {"mov": Condition(match="*.mov"), "avi": Condition(match="*.avi")}


def files(folder, number, ending="mp4", version="1"):
    return [listed(f"gs://b/{folder}/{n:05}.{ending}", version, minute=n) for n in range(number)]


def upload(books, definition, found, day=None):
    interval = day and Interval(EPOCH + timedelta(day), EPOCH + timedelta(day + 1))
    books.definition = definition
    books.see(
        found, books.ledger.write(listings.begin_listing, books.name, definition, None, Period("", interval))
    )


def folders(batches):
    return Counter(key.split("/")[3] for key in keys(batches))


def requeue(books, folder, priority=None, **options):
    selection = Selection(match=f"gs://b/{folder}/**")
    return books.ledger.requeue(books.name, selection, actor="me", priority=priority, **options)


def priority_of(books, folder):
    return books.ledger.why(books.name, f"{folder}/00000.mp4").chapters[0].item.priority


def test_five_files_behind_another_folders_50000_run_next_and_no_job_is_idle(books):
    upload(books, FAIR, files("big", 50_000))
    assert folders(books.claim()) == {"big": 25}
    upload(books, FAIR, files("small", 5))
    batches = books.claim()
    assert (folders(batches), sizes(batches)) == ({"big": 20, "small": 5}, [5] * 5)
    assert [key for key in keys(batches) if "big" in key] == [each.key for each in files("big", 45)[25:]]


def test_with_more_folders_than_places_each_has_a_turn_before_any_has_two(books):
    upload(books, FAIR, [file for folder in range(110) for file in files(folder, 3)])
    order = [key.split("/")[3] for _ in range(9) for key in keys(books.claim())]
    assert len(set(order[:110])) == 110
    assert order[110:220] == order[:110]


def test_folders_named_for_the_time_do_not_keep_the_turn_from_coming_round(books):
    upload(books, FAIR, files("00", 50))
    taken = Counter()
    for run in range(1, 12):
        upload(books, FAIR, [*files(f"{run:02}a", 1), *files(f"{run:02}b", 1)])
        taken += folders(books.claim(files_per_job=2, max_jobs_limit=1))
    assert taken["00"] > 1


def test_a_folder_on_another_route_gets_its_turn_also_with_one_job_a_run(books):
    routed = replace(FAIR, routes=ROUTES)
    upload(books, routed, files("big", 100) + files("big", 100, "avi"))
    upload(books, routed, files("small", 5, "mov"))
    assert folders(batch for _ in range(3) for batch in books.claim(max_jobs_limit=1))["small"] == 5


def test_a_later_days_folder_does_not_wait_for_an_earlier_days_backlog(books):
    dated = replace(FAIR, source=SourceSpec(shape="gs://b/*/<date>/*", by_interval=True))
    upload(books, dated, files("big/1", 100), day=1)
    upload(books, dated, files("small/2", 5), day=2)
    today = Period("", Interval(EPOCH + timedelta(3), EPOCH + timedelta(4)))
    claim = books.ledger.write(claims.claim, books.name, Run("third"), dated, Demand(Limits(), today))
    assert folders(claim.batches) == {"big": 20, "small": 5}


def test_fairness_is_switched_on_and_off_for_files_that_wait(books):
    upload(books, PLAIN, files("big", 100))
    upload(books, PLAIN, files("small", 30))
    books.definition = FAIR
    assert folders(books.claim(max_jobs_limit=2)) == {"big": 5, "small": 5}
    books.definition = PLAIN
    assert keys(books.claim(max_jobs_limit=2)) == [each.key for each in files("big", 15)[5:]]


def test_a_run_that_claims_again_fills_up_without_what_it_has_tried(books):
    upload(books, FAIR, [file for folder in range(8) for file in files(folder, 1)] + files("big", 9))
    first = books.work(books.claim("same", max_jobs_limit=1), Fate.UNTOUCHED)
    again = books.claim("same")
    assert (keys(again[:1]), len(keys(again)), len(set(keys(again)))) == (keys(first), 17, 17)


@pytest.mark.parametrize(
    ("shape", "key", "folder"),
    [
        ("gs://b/in/**/*.mp4", "gs://b/in/acme/2026/a.mp4", "acme"),
        ("gs://b/in/**/*.mp4", "gs://b/in/a.mp4", ""),
        ("gs://b/in", "gs://b/in/acme/a.mp4", "acme"),
        ("gs://b/in/", "gs://b/in/acme/a.mp4", "acme"),
        ("gs://b/in/shop-*/*.mp4", "gs://b/in/shop-7/a.mp4", "shop-7"),
        ("gs://b/{acme,globex}/**", "gs://b/globex/x/a.mp4", "globex"),
        ("gs://b/in/<date>/**", "gs://b/in/2026-01-02/acme/a.mp4", "acme"),
        ("gs://b/in/day=<date>", "gs://b/in/day=2026-01-02/acme/a.mp4", "acme"),
        ("gs://b/in/*/<date>/*", "gs://b/in/acme/2026-01-02/a.mp4", "acme"),
        ("/in (1)/**", "/in (1)/a\nb/c.mp4", "a\nb"),
    ],
)
def test_the_folder_is_the_first_that_the_pattern_leaves_open(shape, key, folder):
    assert SourceSpec(shape=shape).folder_of(key) == folder


@pytest.mark.parametrize("definition", [PLAIN, FAIR])
def test_high_goes_first_and_low_takes_only_the_jobs_that_are_left(books, definition):
    upload(books, definition, files("old", 40) + files("new", 27) + files("urgent", 3))
    assert requeue(books, "old", " Low ").headline == "Gave 40 files of clips low priority."
    assert requeue(books, "urgent", "high", dry_run=True).total == requeue(books, "urgent", "high").total == 3
    assert requeue(books, "urgent", "high").total == requeue(books, "old").total == 0
    assert [set(folders([batch])) for batch in books.claim()] == [{"urgent"}] + [{"new"}] * 4
    assert folders(books.claim()) == {"new": 7, "old": 15}
    assert requeue(books, "old", "normal").left_running == 15
    upload(books, definition, files("new", 28))
    assert folders(books.claim())["old"] >= 24


@pytest.mark.parametrize(("priority", "overwritten"), [("low", "normal"), ("high", "high")])
def test_a_priority_lasts_through_failures_until_the_file_is_finished(books, priority, overwritten):
    upload(books, PLAIN, files("a", 1))
    requeue(books, "a", priority)
    books.work(books.claim(), Fate.FAILED)
    assert priority_of(books, "a") == priority
    requeue(books, "a")
    assert priority_of(books, "a") == priority
    upload(books, PLAIN, files("a", 1, version="2"))
    assert priority_of(books, "a") == overwritten

    requeue(books, "a", priority)
    execution = books.launch(*books.claim())
    upload(books, PLAIN, files("a", 1, version="3"))
    books.settle(execution)
    assert (books.counts(), priority_of(books, "a")) == ({"pending": 1}, overwritten)

    requeue(books, "a", priority)
    books.work(books.claim(), Fate.FAILED, max_attempts=1)
    requeue(books, "a")
    assert priority_of(books, "a") == "normal"
    requeue(books, "a", priority)
    books.work(books.claim())
    upload(books, PLAIN, files("a", 1, version="4"))
    assert priority_of(books, "a") == "normal"


def test_low_retries_wait_for_new_files_and_keep_their_priority_outside_the_pattern(books):
    upload(books, PLAIN, files("old", 5))
    requeue(books, "old", "low")
    books.work(books.claim(), Fate.FAILED)
    upload(books, PLAIN, files("new", 50))
    assert folders(books.claim()) == {"new": 25}
    upload(books, replace(PLAIN, source=SourceSpec(shape="gs://b/new/*")), [])
    upload(books, PLAIN, [])
    assert (folders(books.claim()), folders(books.claim())) == ({"new": 25}, {"old": 5})


@pytest.mark.parametrize(("failing", "other"), [("high", "normal"), ("normal", "low"), ("high", "low")])
def test_files_that_fail_for_ever_do_not_shut_out_a_lower_priority(books, failing, other):
    upload(books, PLAIN, files("unreadable", 1) + files("fine", 1))
    requeue(books, "unreadable", failing)
    requeue(books, "fine", other)
    taken = [folders(books.work(books.claim(max_jobs_limit=1), Fate.BLOCKED)) for _ in range(3)]
    assert taken[0] == {"unreadable": 1}
    assert {"fine": 1} in taken


def test_high_files_on_a_broken_route_do_not_hold_the_others_up(books):
    routed = replace(PLAIN, routes=ROUTES)
    upload(books, routed, files("a", 40, "mov"))
    requeue(books, "a", "high")
    books.work(books.claim(), Fate.FAILED)
    assert books.ledger.status(books.name).broken_since
    assert books.ledger.why(books.name, "a/00039.mov").chapters[0].runs_away is None
    upload(books, routed, files("b", 5))
    assert folders(batch for _ in range(2) for batch in books.claim(max_jobs_limit=1))["b"] == 5


def test_a_mistyped_priority_changes_nothing(books):
    upload(books, PLAIN, files("a", 1))
    books.work(books.claim())
    with pytest.raises(ConfigError, match="'hihg' is not a priority"):
        requeue(books, "a", "hihg")
    assert books.counts() == {"done": 1}


@pytest.mark.parametrize(
    ("definition", "jobs", "fate"),
    [(PLAIN, 3, Fate.DONE), (FAIR, 3, Fate.DONE), (FAIR, 1, Fate.FAILED), (PLAIN, 3, Fate.FAILED)],
)
def test_why_gives_the_place_and_the_run_in_which_claims_take_each_file(books, definition, jobs, fate):
    chance, limits = random.Random(jobs), {"files_per_job": 2, "max_jobs_limit": jobs}
    for _ in range(3):
        names = (
            f"{chance.choice('aaabbcde')}/{chance.random()}.{chance.choice(['mp4', 'mov'])}"
            for _ in range(16)
        )
        found = [listed(f"gs://b/{name}", minute=chance.randrange(99)) for name in names]
        upload(books, replace(definition, routes=ROUTES), found)
    books.work(books.claim(files_per_job=2, max_jobs_limit=3), fate)
    books.claim(**limits)
    requeue(books, "b", "low")
    requeue(books, "c", "high")
    waiting = list(books.ledger.export(books.name, Selection(states=("pending",))))
    told = {
        each.key: books.ledger.why(books.name, each.key).chapters[0] for each in waiting if not each.retry_at
    }
    assert len(told) > 30

    taken = [(key, run) for run in range(1, 30) for key in keys(books.claim(**limits))]
    assert {key: chapter.runs_away for key, chapter in told.items()} == {
        k: run for k, run in taken if k in told
    }
    errors = {told[key].place - place for place, (key, _) in enumerate(taken, 1) if key in told}
    # While retries are taking turns with it, each of their jobs is counted as a full one.
    assert errors <= ({0} if fate is Fate.DONE else {0, 1})


def test_the_admin_form_applies_the_priority_that_it_previewed(books):
    upload(books, PLAIN, files("a", 2))
    fields = defaultdict(lambda: None, action="requeue", state="pending", priority="HIGH ")
    preview = Form(fields, books.ledger, Host(), "me", "first").answer()
    assert "Would give 2 files of clips high priority." in preview.lines
    assert priority_of(books, "a") == "normal"
    Form(fields | {"apply": True}, books.ledger, Host(), "me", "second").answer()
    assert priority_of(books, "a") == "high"


def redo(books):
    upload(books, PLAIN, files("old", 40))
    requeue(books, "old", "low")


@pytest.mark.parametrize(
    ("woken_runs", "slots", "jobs"), [(16, 3, 2), (16, 1, 1), (16, 9, 5), (16, None, 5), (1, 5, 5)]
)
def test_low_priority_leaves_a_slot_only_where_a_run_could_come_for_it(books, woken_runs, slots, jobs):
    redo(books)
    assert len(books.claim(woken_runs=woken_runs, max_running_jobs=slots)) == jobs


def test_a_new_file_takes_the_free_slot_and_the_next_to_come_free_stays_free(books):
    redo(books)
    limits = {"woken_runs": 16, "max_jobs_limit": 3, "max_running_jobs": 3}
    first, second = books.claim(**limits)
    assert books.claim(**limits) == []
    upload(books, PLAIN, files("new", 1))
    assert folders(books.claim(**limits)) == {"new": 1}
    books.work([first])
    assert books.claim(**limits) == []
    books.work([second])
    assert folders(books.claim(**limits)) == {"old": 5}


def test_low_priority_leaves_one_of_the_active_runs(books):
    redo(books)
    limits = {"woken_runs": 2, "max_jobs_limit": 2, "max_running_jobs": 9}
    assert len(books.claim(**limits)) == 2
    upload(books, PLAIN, files("new", 1))
    assert folders(books.claim(**limits)) == {"new": 1}


def test_a_low_batch_that_launches_again_leaves_the_free_slot(books):
    redo(books)
    limits = {"woken_runs": 16, "max_jobs_limit": 2, "max_running_jobs": 2}
    (failed,) = books.work(books.claim(**limits), Fate.FAILED, retry_delay=timedelta(hours=1))
    other = books.launch(*books.claim(**limits))
    assert books.intend(failed, max_running=2, woken_runs=16) is NoLaunch.NO_SLOT
    books.settle(other)
    assert books.intend(failed, max_running=2, woken_runs=16).item_count == 5
