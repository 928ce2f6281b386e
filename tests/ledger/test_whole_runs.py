"""Seeded weeks of whole runs, with faults that come and go, and enough files to trip an outage.

`Season` checks each run. Here the faults are chosen, and then stopped: every file must end.
"""

import os
from random import Random

import pytest

from tests.support.memory_cloud import AILMENTS, SteppedLedger
from tests.support.memory_files import DATE, LISTING_FAULTS, selects
from tests.support.seasons import STAGINGS, Season

pytestmark = pytest.mark.long

SEEDS = int(os.environ.get("BATCHMAP_TEST_SEASONS", "12"))
DAYS_OF_FAULTS = 12
# For the hundred or so files of a season. Without receipts, bad files must be found by halving batches.
RUNS_TO_END, RUNS_TO_END_WITHOUT_RECEIPTS = 30, 60
PATTERNS = [f"/in/{DATE}/*", f"/in/{DATE}/*.mp4", "/in/*/*", "/in/*/*.mov"]


class Mischief:
    """What people, jobs and storage do between runs."""

    def __init__(self, season, seed):
        self.season, self.cloud, self.random = season, season.cloud, Random(seed)
        self.bad_share = self.random.choice([0, 0.1, 0.5])
        self.sure_ailment = AILMENTS[-1 - seed % len(AILMENTS)]
        self.away = {}

    def day(self):
        season, random = self.season, self.random
        self.arrive(season.today, random.choice([0, 2, 4, 16]))
        chances = {
            self.arrive_late: 0.5,
            self.change_a_job: 0.5,
            self.change_the_listing: 0.3,
            self.change_the_downloads: 0.2,
            self.edit_the_dag: 0.25,
            self.overwrite: 0.2,
            self.take_away_or_return: 0.25,
            self.act_by_hand: 0.5,
            self.change_priorities: 0.5,
        }
        for event, chance in chances.items():
            if random.random() < chance:
                event()
        self.leave_less_to_chance()
        if random.random() < 0.9:
            self.run(season.today)
        if season.first_dated_day and random.random() < 0.25:
            self.run(random.randint(season.first_dated_day, season.today))
        season.next_day()

    def leave_less_to_chance(self):
        """A few seeds would seldom bring these about."""
        if self.season.today == 4:
            self.arrive(4, 12)
            for staging in STAGINGS.values():
                self.afflict(staging, self.sure_ailment)
        elif self.season.today == DAYS_OF_FAULTS - 2:
            self.arrive(1, 2)
            self.cloud.unlistable = {1: self.random.choice(LISTING_FAULTS)}
            self.season.edit(PATTERNS[0], self.season.has_route)

    def run(self, day):
        random = self.random
        options = {
            "retries": random.choice([0, 0, 2]),
            "dies_after": random.choice([None] * 12 + ["listing", "claim", "launch"]),
            "edit_after_claim": random.choice(PATTERNS) if random.random() < 0.15 else None,
        }
        print(f"Day {self.season.today}, for {day}:", self.season.pattern, options, self.cloud.ailments)
        self.season.run(day, **options)

    def arrive(self, day, number):
        for _ in range(number):
            key = self.season.add(day, self.random.choice(["mp4", "mov"]))
            if self.random.random() < self.bad_share:
                self.cloud.bad_keys.add(key)

    def some_keys(self, most):
        """An import speaks of whichever version is listed first, so imported files stay as they are."""
        keys = [
            key for key, version in self.cloud.files.items() if (key, version) not in self.season.imported
        ]
        return self.random.sample(keys[-20:], min(most, len(keys)))

    def arrive_late(self):
        self.arrive(self.random.randint(1, self.season.today), 2)

    def change_a_job(self):
        staging = self.random.choice(list(STAGINGS.values()))
        if not self.cloud.ailments.pop(staging, None):
            self.afflict(staging, self.random.choice(["broken", *AILMENTS]))

    def afflict(self, staging, ailment):
        # From a job that has never written receipts, an exit code is all the proof there can be.
        if ailment != "exits with 0" or staging in self.season.have_written_receipts:
            self.cloud.ailments[staging] = ailment

    def change_the_listing(self):
        day = self.random.randint(max(self.season.today - 2, 1), self.season.today)
        self.cloud.unlistable = {} if self.cloud.unlistable else {day: self.random.choice(LISTING_FAULTS)}

    def change_the_downloads(self):
        if self.cloud.writes_receipts:
            self.cloud.undownloadable = set(self.some_keys(self.random.choice([0, 2, 12])))

    def change_priorities(self):
        for key in self.some_keys(8) if self.season.rows() else ():
            self.season.give_priority(key, self.random.choice(["high", "low", "low"]))

    def edit_the_dag(self):
        self.season.fair_by = self.random.choice([None, "folder", "folder"])
        self.season.edit(self.random.choice(PATTERNS), self.random.random() < 0.7)

    def overwrite(self):
        for key in self.some_keys(3):
            self.season.write(key)

    def take_away_or_return(self):
        for key, version in self.away.items():
            self.season.write(key, version=version)
        self.away = {} if self.away else {key: self.season.delete(key) for key in self.some_keys(5)}

    def act_by_hand(self):
        season, rows = self.season, self.season.rows()
        for key in self.some_keys(3) if rows else ():
            action = self.random.choice([season.skip, season.requeue, season.import_done])
            if action != season.import_done or selects(season.listed_pattern, key):
                action(key)


def run_until_all_have_ended(season):
    """Bad files stay bad. Undownloadable ones stay so too, and may hold back only themselves."""
    most = RUNS_TO_END if season.cloud.writes_receipts else RUNS_TO_END_WITHOUT_RECEIPTS
    for number in range(1, most + 1):
        report, rows = season.run(), season.rows()
        season.next_day()
        unseen = [key for key in season.owed() if not season.is_seen(key, rows)]
        waiting = {key for key, row in rows.items() if row.state in ("pending", "running")}
        if not unseen and waiting <= season.cloud.undownloadable:
            if any(rows[key].failures > 1 and rows[key].reason for key in waiting):
                assert not report.ok, "A run is green while files cannot be downloaded"
            print(f"All ended in {number} runs")
            return
    pytest.fail(f"After {most} runs, {unseen} are not found and {sorted(waiting)} have not ended")


def live_through(season, seed):
    cloud, mischief = season.cloud, Mischief(season, seed)
    for _ in range(DAYS_OF_FAULTS):
        mischief.day()

    cloud.ailments, cloud.unlistable = {}, {}
    season.edit(PATTERNS[0] if seed % 3 else season.pattern, season.has_route)
    run_until_all_have_ended(season)
    cloud.undownloadable = set()
    for extension in ("mp4", "mov"):  # Only a success shows that a broken job has been mended.
        season.add(season.today, extension)
    run_until_all_have_ended(season)

    rows = season.rows()
    for key in season.owed():
        file, row = (key, cloud.files[key]), rows[key]
        if file in cloud.proved | season.imported:
            assert row.state == "done", key
        else:
            assert row.state == ("skipped" if file in cloud.skipped else "failed"), key
            assert row.reason != "outage", f"{key} did not get its attempts back"
    assert season.run().ok


@pytest.mark.timeout(75 * SEEDS)
def test_every_run_keeps_the_rules_and_every_file_ends(ledger_url):
    """One ledger serves every seed, so that its statements are compiled once."""
    ledger = SteppedLedger(ledger_url)
    try:
        for seed in range(SEEDS):
            print("Seed", seed)
            live_through(Season(ledger, ledger_url, PATTERNS[0], True, writes_receipts=seed % 4 != 3), seed)
    finally:
        ledger.disconnect()
