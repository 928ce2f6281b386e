"""What reaches a job, and what the ledger keeps of its runner."""

import json
import subprocess
from itertools import count

import pytest

from batchmap import CloudRun, Local
from batchmap.errors import ConfigError
from batchmap.host import Host
from batchmap.model import Item, Run
from batchmap.protocol.staging import key_cost
from batchmap.runners.base import Runner
from batchmap.runners.invocation import Launch
from batchmap.text.masking import masked


class Rendering(Host):
    def render_setting(self, text):
        if "{{." in text:
            raise ConfigError("Cannot render it.")
        return text.replace("{{ run_id }}", "tonight").replace("{{ conn.db.password }}", "hunter2")


class OwnRunner(CloudRun):
    pass


def launch_of(runner, *keys, reads_manifest=False):
    token = "a" * 24
    items = [Item(key, "1", 1) for key in keys]
    return Launch(token, runner.staging_for(token).manifest_uri, items, reads_manifest)


def cloud(kind=CloudRun, **options):
    return kind("work", region="r", project="p", staging="gs://work/staging", **options).on(Rendering())


def test_our_runners_are_stored_by_a_short_kind_and_released_paths_still_work(harness):
    runner = harness.runner().on(Host())
    settings = runner.settings()
    assert settings["kind"] in ("local", "cloud_run", "cloud_batch", "emr", "in_task")
    released = settings | {"kind": f"batchmap.runners.{settings['kind']}:{type(runner).__name__}"}
    del released["receipts"]
    assert Runner.restore(released, Host()).settings() == settings


def test_a_subclass_keeps_its_path_and_receipts_are_restored():
    assert cloud(OwnRunner).settings()["kind"].endswith("test_launching:OwnRunner")
    assert Runner.restore(cloud(receipts=False).settings(), Host()).receipts is False
    with pytest.raises(ConfigError, match="True or False"):
        cloud(receipts="no")


@pytest.mark.parametrize("name", ["a" * 90, '動画 "{{`$\\}}'])
@pytest.mark.parametrize("program", ["true", "spark-submit"])
def test_as_many_keys_as_there_is_room_for_reach_an_emr_step_and_its_driver(on_emr, aws, name, program):
    aws.emr.hold_start = True
    runner = on_emr.runner([program, "{{ run_id }}"] if program == "true" else [program])
    runner = runner.on(Rendering(Run("run", "dag")))
    keys, numbers = [], count()
    while sum(map(key_cost, [*keys, key := f"s3://in/{next(numbers)}{name}"])) <= runner.room_for_keys():
        keys.append(key)
    runner.launch(launch_of(runner, *keys))
    lists = [word.partition("=")[2] for word in aws.emr.steps[0].args if "BATCHMAP_FILES=" in word]
    if program == "spark-submit":
        written = lists[1].replace("{{", "$").replace("}}", "")
        lists[1] = subprocess.check_output(["bash", "-c", f'printf %s "{written}"'], text=True)
    assert len(keys) > 20
    assert [json.loads(each) for each in lists] == [keys] * len(lists)


def test_a_job_that_needs_the_list_is_not_launched_without_it(faulty):
    runner = faulty.runner().on(Host(Run("run", "dag")))
    with pytest.raises(ConfigError, match="does not fit in BATCHMAP_FILES"):
        runner.launch(launch_of(runner, *(f"{number:090}" for number in range(500))))
    assert not faulty.service.count(faulty.launch_operation)


def test_templates_are_rendered_before_the_item_is_filled_in():
    runner = cloud(args=["{{ run_id }}/{item}", "-p{{ conn.db.password }}"], env={"RUN": "{{ run_id }}"})
    launch = launch_of(runner, "{{ run_id }}.mp4")
    assert runner.command_for(launch) == ["tonight/{{ run_id }}.mp4", "-phunter2"]
    assert runner.environment(launch)["RUN"] == "tonight"
    assert masked("tonight: hunter2", runner.known_secrets()) == "tonight: ***"


@pytest.mark.parametrize(
    ("variable", "is_secret"),
    [(".db_pass", True), (".get('db_pwd')", True), ("['openai_key']", True), (".passes", False)],
)
def test_a_variable_in_the_command_is_a_secret_by_the_end_of_its_name(variable, is_secret):
    class WithVariable(Host):
        def render_setting(self, text):
            return "sixteen-or-more-characters"

    runner = cloud(args=[f"{{{{ var.value{variable} }}}}"]).on(WithVariable())
    assert bool(runner.known_secrets()) == is_secret


def test_braces_that_are_no_template_are_refused_with_the_remedy(tmp_path):
    runner = Local(["echo", "{{.Id}}"], staging=tmp_path).on(Rendering())
    with pytest.raises(ConfigError, match="endraw"):
        runner.launch(launch_of(runner, "a"))
    assert runner.environment_values() == {}


@pytest.mark.parametrize(
    ("args", "reads_manifest", "expected"),
    [
        (["{Item}"], True, None),
        (["--in", "{key}"], False, None),
        (["gs://out/{ ds }/"], False, None),
        (["\\{key}", "\\{item}", "{id}", "{}"], False, ["{key}", "{item}", "{id}", "{}"]),
        (["ffprobe", "{path}"], True, ["ffprobe", "{path}"]),
        (["batchmap", "exec", "{path}", "\\{ext}"], False, ["batchmap", "exec", "{path}", "\\{ext}"]),
    ],
)
def test_a_placeholder_that_nothing_would_fill_is_refused(args, reads_manifest, expected):
    runner = cloud(args=args)
    launch = launch_of(runner, "a", reads_manifest=reads_manifest)
    if expected:
        assert runner.command_for(launch) == expected
    else:
        with pytest.raises(ConfigError, match=r"\{item\}"):
            runner.command_for(launch)


def test_only_a_refused_cancel_of_a_queued_execution_is_reported(on_cloud_run, cloud_run):
    cloud_run.start_delay, cloud_run.refuse_queued_cancel = 600, True
    runner = on_cloud_run.runner().on(Host())
    handle = runner.launch(launch_of(runner, "a"))
    assert runner.cancel(handle) is False
    cloud_run.cancel(handle.name)
    cloud_run.wait_idle()
    assert runner.cancel(handle) is True
