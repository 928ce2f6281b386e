from datetime import UTC, datetime, timedelta

from batchmap.host import Host
from batchmap.model import Interval, Run, Tick
from batchmap.sources.spec import ANY_DATE

DAY = timedelta(1)


def tick_of(day):
    start = datetime(2026, 2, 28, tzinfo=UTC) + day * DAY
    return Tick(start, Interval(start, start + DAY), on_schedule=True)


class OnDay(Host):
    """A daily schedule without Airflow, at a day of March 2026. `{{ ds }}` is the day of the month.

    `{{ setting }}` is a Variable, which has that value.
    """

    def __init__(self, day, setting=""):
        self.now, self.setting = tick_of(day), setting
        super().__init__(Run(f"day-{day}", interval=self.now.interval))

    def calendar(self):
        return self

    def render(self, template, tick=None):
        return self.shape(template).replace(ANY_DATE, f"{(tick or self.now).date:%d}")

    def shape(self, template):
        return template.replace("{{ ds }}", ANY_DATE).replace("{{ setting }}", self.setting)

    def ticks_between(self, after, before):
        return [tick for tick in map(tick_of, range(400)) if after < tick.date < before]
