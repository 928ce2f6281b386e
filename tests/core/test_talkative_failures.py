import logging

import pytest

from batchmap import Local
from batchmap.core.driver import drive
from batchmap.errors import BatchmapError

TALKER = """
yes "reading a frame" | head -200 >&2
read cause < "$0"
[ -z "$cause" ] || { echo "error: $cause" >&2; exit 1; }
"""


def test_a_batchs_task_names_every_failed_file_with_its_cause_and_says_what_it_cut(world, caplog):
    causes = {}
    for number in range(15):
        world.add(script="")
        causes |= dict.fromkeys(world.add(script=(cause := f"no stream {number} found")), cause)
    runner = Local(["sh", "-c", TALKER, "{path}"], staging=world.staging, poll_interval=0.05)
    (driver,) = world.launch(world.pipeline(runner=runner, files_per_job=30))
    with caplog.at_level(logging.INFO), pytest.raises(BatchmapError) as error:
        driver.task_value(*drive([driver]), no_retry=BatchmapError)
    lines = {line.split()[0]: line for line in str(error.value).splitlines()}
    assert [key for key, cause in causes.items() if cause not in lines.get(key, "")] == []
    assert "The job's output, cut to its last" in caplog.text
