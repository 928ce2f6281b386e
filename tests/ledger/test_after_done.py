"""Seeded months of uploads, edits and runs that end early, for pipelines that share and tidy their folders.

`Estate` holds the rules. A script is a list of calls to it, so the one that a failure prints can be cut down by hand.
"""

import os
from random import Random

import pytest

from tests.support.estate import GLOBS, READS, STEMS, Estate
from tests.support.memory_cloud import SteppedLedger

pytestmark = pytest.mark.long

SEEDS = int(os.environ.get("BATCHMAP_TEST_ESTATES", "12"))
EVENTS = 26
LAYOUTS = [
    [["encode", "publish"], ["scan", "index"]],
    [["encode", "index", "scan", "publish"]],
    [["scan", "encode"], ["index", "publish"]],
]
FLAWS = [""] * 10 + ["fails encode", "fails scan", *["empties encode", "empties publish"] * 2]
APART = [["encode"], ["scan"], ["publish"]]
# A few seeds would seldom bring these about. Each follows a first delivery, which `encode` has finished.
SELDOM = {
    "deleting is switched on late": [("pass_days", 8), ("edit", "encode", "*.mp4", "delete"), ("start", 0)],
    "companions are tidied as files": [("edit", "scan", "*", "move"), ("deliver", "b"), ("start", 1)],
    "a moved name is back before its companion": [
        ("edit", "encode", "*.mp4", "move"),
        ("start", 0),
        ("deliver", "a", "video first"),
        ("start", 0),
    ],
}


def script_for(seed):
    random = Random(seed)
    choice, names = random.choice, list(READS)
    # Each seed leans to one way of tidying, or few would keep a setting for long enough to delete.
    ways = [None, "move", "delete", *[["move", "delete"][seed % 2]] * 3]

    def edit(name):
        return "edit", name, choice([*GLOBS[name], GLOBS[name][0]]), choice(ways)

    def deliver(order):
        return "deliver", choice(STEMS), order, choice(FLAWS)

    def run():
        return "start", random.randrange(2)

    def all_run():
        return [("start", 0), ("start", 1)]

    def begin():
        return "start", random.randrange(2), random.randint(1, 12)

    def overtake(stem):
        """The new video comes while the last one may still be there, and has time to be tidied."""
        calls = [("deliver", stem), ("start", 0), ("deliver", stem, "video first"), *all_run(), ("start", 0)]
        return [*calls, ("catch_up",)]

    events = [
        (5, lambda: [deliver("both"), run()]),
        (1, lambda: [deliver("video first"), run(), ("catch_up",)]),
        (2, lambda: overtake(choice(STEMS))),
        (2, lambda: [deliver("companion first"), run(), ("catch_up",)]),
        (1, lambda: [("overwrite_under_a_job", stem := choice(STEMS)), ("deliver", stem)]),
        (3, all_run),
        (2, lambda: [deliver("both"), begin()]),
        (3, lambda: [deliver("both"), begin(), ("time_out", 0)]),
        (2, lambda: [("go_on", random.randrange(2), random.randint(1, 6))]),
        (2, lambda: [deliver("both"), (*run(), None, True)]),
        (3, lambda: [("clear", random.randrange(6), choice(["batches", "finished", "load"]))]),
        (3, lambda: [edit(choice(names))]),
        (2, lambda: [("requeue", choice(names), choice(STEMS), choice([None, "low"]))]),
        (1, lambda: [deliver("both"), ("start", 0), ("requeue_and_undo", choice(STEMS))]),
        (
            2,
            lambda: [
                ("index_goes_down",),
                deliver("both"),
                *all_run(),
                *all_run(),
                ("index_goes_down", False),
            ],
        ),
        (1, lambda: [("skip", choice(names), choice(STEMS))]),
        (1, lambda: [("pause", choice(names))]),
        (2, lambda: [("resume",)]),
        (5, lambda: [("pass_days", choice([2, 4, 8, 8, 8, 40])), run()]),
    ]
    weights, makers = zip(*events, strict=True)
    script = [*map(edit, names), *(("deliver", stem) for stem in STEMS)]
    script += [call for make in random.choices(makers, weights, k=EVENTS) for call in make()]
    script += [deliver("both") for _ in STEMS]  # These are sure to meet the end's long wait.
    return choice(LAYOUTS), [name for name in names if random.random() < 0.6], script


@pytest.fixture
def play(ledger_url, tmp_path_factory):
    """One ledger serves every script, so that its statements are compiled once."""
    ledger = SteppedLedger(ledger_url)

    def play(dags, loaded, script):
        assert ledger.id
        ledger.empty()
        estate = Estate(tmp_path_factory.mktemp("estate"), ledger, ledger_url, dags, loaded)
        print(dags, loaded)
        for action, *arguments in script:
            print(f"{(action, *arguments)},")
            getattr(estate, action)(*arguments)
        estate.settle()
        return estate

    yield play
    ledger.disconnect()


@pytest.mark.timeout(75 * SEEDS)
def test_nothing_is_lost_after_it_is_done(play):
    for seed in range(SEEDS):
        print("Seed", seed)
        play(*script_for(seed))


@pytest.mark.parametrize("case", SELDOM)
def test_what_seeds_seldom_reach(play, case):
    play(APART, [], [("deliver", "a"), ("start", 0), *SELDOM[case]])


@pytest.mark.parametrize("tidies", ["move", "delete"])
def test_another_pipeline_leaves_a_file_until_its_new_companion_has_been_looked_for(play, tidies):
    script = [("edit", "scan", "*.mp4", tidies), ("deliver", "a"), ("start", 0)]
    script += [("deliver", "a", "video first"), ("start", 0), ("start", 1), ("catch_up",)]
    play(APART, [], [*script, ("pass_days", 8), ("start", 1)])


def test_a_waiting_file_keeps_its_companion_however_long_it_waits(play):
    script = [("edit", "scan", "*", "move"), ("deliver", "a"), ("start", 0), ("requeue", "encode", "a")]
    play(APART, [], [*script, ("pass_days", 40), ("start", 1)])
