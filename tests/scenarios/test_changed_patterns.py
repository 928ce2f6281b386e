"""Only what the pipeline selects today is launched."""

import os
import subprocess
import time

import pytest

from batchmap import ConfigError, Files
from tests.scenarios.daily import Daily
from tests.scenarios.jobs import add_to, deploy, once, rows, status

pytestmark = pytest.mark.long

# A first listing of over 100 files is then refused.
ONE_A_RUN = {"files_per_job": 1, "max_jobs_limit": 1}


@pytest.fixture(autouse=True)
def quick_job(world):
    deploy(world)


def over(world, pattern, **options):
    return world.pipeline(source=Files(f"{world.folder}/{pattern}"), **options)


def test_a_corrected_pattern_runs_only_its_own_files_and_the_others_return_with_the_old_one(world):
    archive, inbox = add_to(world, "archive", 101), add_to(world, "inbox", 3)
    with pytest.raises(ConfigError, match="104 files"):
        over(world, "**/*.txt", **ONE_A_RUN).run()

    report = over(world, "inbox/*.txt").run()
    assert world.handled() == once(inbox)
    assert (report.ok, report.waiting) == (True, 0)
    assert {(row.state, row.error) for key, row in rows(world).items() if key in archive} == {
        ("skipped", "Outside the pattern.")
    }
    assert (status(world).outside, status(world).backlog_files) == (101, 0)

    assert over(world, "**/*.txt", files_per_job=101).run().ok
    assert world.handled() == once(archive + inbox)
    assert (status(world).outside, status(world).health) == (0, [])


def test_going_back_to_a_refused_pattern_is_refused_again(world):
    add_to(world, "archive", 101)
    inbox = add_to(world, "inbox", 1)
    for _ in range(2):
        with pytest.raises(ConfigError, match="start_from="):
            over(world, "**/*.txt", **ONE_A_RUN).run()
        assert over(world, "inbox/*.txt", **ONE_A_RUN).run().ok
    assert world.handled() == once(inbox)


def test_a_pattern_narrowed_after_the_claim_launches_no_file_outside_it(world):
    add_to(world, "archive", 2)
    inbox = add_to(world, "inbox", 2)
    wide = over(world, "**")
    wide.discover("edited")
    assert [len(batch.items) for batch in wide.claim("edited")] == [4]
    over(world, "inbox/*").run("edited")
    assert over(world, "inbox/*").run().ok
    assert world.handled() == once(inbox)
    assert world.counts() == {"done": 2, "skipped": 2}


@pytest.mark.service
def test_a_batch_cleared_after_an_edit_of_the_dag_launches_no_file_outside_the_pattern(world, airflow):
    add_to(world, "archive", 2)
    inbox = add_to(world, "inbox", 2)
    dag = Daily(airflow, world, "**")
    world.cloud_run.fail("run", status=403)
    refused = dag.run()
    assert not refused.ok

    dag.edit("inbox/*")
    airflow.clear(refused, "run_batch")
    assert set(world.handled()) <= set(inbox)
    assert dag.run().ok
    assert world.handled() == once(inbox)


@pytest.mark.service
def test_a_changed_variable_in_the_pattern_leaves_the_old_folders_files_out(world, airflow):
    old, new = add_to(world, "old", 3), add_to(world, "new", 1)
    dag = Daily(airflow, world, "{{ var.value.FOLDER }}/*", **ONE_A_RUN)
    for folder in ("old", "new"):
        airflow.set_variable("FOLDER", folder)
        assert dag.run().ok
    assert world.handled() == once([old[0], *new])
    assert status(world).outside == 2


@pytest.mark.service
def test_two_dags_with_one_pipeline_name_keep_to_their_own_files_and_are_told(world, airflow):
    prod_files, dev_files = add_to(world, "prod", 3), add_to(world, "dev", 1)
    dev_record = world.root / "dev-record"
    deploy(world, "dev-work", RECORD=str(dev_record))
    prod = Daily(airflow, world, "prod/**", "prod", files_per_job=2, max_jobs_limit=1)
    dev = Daily(airflow, world, "dev/**", "dev", job="dev-work")
    assert prod.run().ok
    run = dev.run()
    assert dev_record.read_text() == f'"{dev_files[0]}"\n'
    assert prod.run().ok
    assert world.handled() == once(prod_files)
    for told in (run.xcom("report")["text"], dev.doctor().log):
        assert f"DAG dev on {world.folder}/dev/**; DAG prod on {world.folder}/prod/**" in told


def test_a_running_pipeline_pointed_at_a_full_folder_asks_first(world):
    first = add_to(world, "first", 1)
    assert over(world, "first/*", **ONE_A_RUN).run().ok
    add_to(world, "migrated", 101)
    with pytest.raises(ConfigError, match=r"101 files.*start_from="):
        over(world, "migrated/*", **ONE_A_RUN).run()

    (world.folder / "migrated/upload.txt").write_text("ok")
    assert over(world, "migrated/*", start_from="3h", **ONE_A_RUN).run().ok
    assert world.handled() == once([*first, f"{world.folder}/migrated/upload.txt"])
    assert world.counts() == {"done": 2, "skipped": 101}


def test_an_empty_first_listing_does_not_use_up_the_guard(world):
    assert world.pipeline(**ONE_A_RUN).run().ok
    world.add(101)
    with pytest.raises(ConfigError, match=r"101 files.*start_from="):
        world.pipeline(**ONE_A_RUN).run()
    assert not world.handled()


def test_an_empty_first_listing_does_not_use_up_start_from(world):
    pipeline = world.pipeline(start_from="3h")
    assert pipeline.run().ok
    _, _, upload = world.add(3)
    os.utime(upload)
    assert pipeline.run().ok
    assert (world.handled(), world.counts()) == ({upload: 1}, {"done": 1, "skipped": 2})


def test_a_start_from_left_in_the_dag_skips_no_upload_to_a_new_folder(world):
    keys = add_to(world, "first", 1)
    os.utime(keys[0], (time.time() + 60,) * 2)  # Young enough, however slowly the run starts.
    assert over(world, "first/*", start_from="1s").run().ok
    keys += add_to(world, "second", 1)
    os.utime(keys[1])
    time.sleep(1.1)
    assert over(world, "second/*", start_from="1s").run().ok
    assert world.handled() == once(keys)


def batchmap_run(folder, *arguments):
    command = ["batchmap", "run", "clips", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=60)


def test_a_ledger_among_the_files_is_no_item(world):
    keys = world.add(2)
    (elsewhere := world.root / "elsewhere").mkdir()
    note = ["sh", "-c", 'echo "\\"$0\\"" >> "$1"', "{path}", world.record]
    done = batchmap_run(elsewhere, "../in/**", "--ledger", "sqlite:///../in/ledger.db", "--", *note)
    assert done.returncode == 0, done.stderr
    assert world.handled() == once(keys)


def test_a_command_that_edits_its_input_is_stopped_the_second_time(world):
    keys = world.add(3)
    edit = ["sh", "-c", 'echo "\\"$0\\"" >> "$1"; echo more >> "$0"', "{path}", world.record]
    options = ["--ledger", world.ledger_url, "--files-per-job", "1", "--max-jobs", "2", "--drain"]
    done = batchmap_run(world.root, "in/*", *options, "--", *edit)
    assert world.handled() == dict.fromkeys(keys, 2)
    assert done.returncode == 1
    assert "changed while its own job ran" in done.stdout + done.stderr
    assert "on_overwrite" in done.stdout + done.stderr

    assert not world.pipeline(source=Files(f"{world.folder}/*")).run().ok
    assert world.pipeline(source=Files(f"{world.folder}/*", on_overwrite="ignore")).run().ok
    assert (world.counts(), world.handled()) == ({"done": 3}, dict.fromkeys(keys, 2))
