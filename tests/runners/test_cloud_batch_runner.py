import pytest

from batchmap import ConfigError
from batchmap.core.driver import drive
from batchmap.model import Outcome
from tests.runners.harnesses import JOB
from tests.support.world import wait_until


@pytest.fixture
def harness(on_cloud_batch):
    return on_cloud_batch


def test_the_job_asks_for_the_machine_that_was_named(harness):
    harness.add("a")
    harness.service.secrets[secret := "projects/p/secrets/s/versions/latest"] = "hunter2"
    harness.service.add_image("bare:1", ["false"], args=["unused"])
    runner = harness.runner(
        "bare:1",
        command=JOB,
        args=["--fast"],
        name="My_Render",
        machine_type="N1-standard-8 ",
        cpus=8,
        memory_gb="30",
        boot_disk_gb=200,
        gpu="nvidia-tesla-t4",
        gpu_count=2,
        spot=True,
        service_account="render@p.iam.gserviceaccount.com",
        network="projects/host/global/networks/shared",
        subnetwork="jobs",
        external_ip=False,
        secrets={"GREETING": secret},
        labels={"team": "video"},
        timeout="2h",
    )
    assert harness.pipeline(runner).run().ok
    assert [(note["args"], note["greeting"]) for note in harness.notes()] == [(["--fast"], "hunter2")]
    (job,) = harness.service.jobs
    assert "/jobs/my-render-" in job.name
    allocation, task = job.spec.allocation_policy, job.spec.task_groups[0].task_spec
    policy, (interface,) = allocation.instances[0].policy, allocation.network.network_interfaces
    assert (policy.machine_type, policy.provisioning_model.name) == ("n1-standard-8", "SPOT")
    assert [(gpu.type_, gpu.count) for gpu in policy.accelerators] == [("nvidia-tesla-t4", 2)]
    assert allocation.instances[0].install_gpu_drivers
    assert policy.boot_disk.size_gb == 200
    assert (task.compute_resource.cpu_milli, task.compute_resource.memory_mib) == (8000, 30720)
    assert task.max_run_duration.total_seconds() == 7200
    assert allocation.service_account.email == "render@p.iam.gserviceaccount.com"
    assert interface.network == "projects/host/global/networks/shared"
    assert interface.subnetwork == "projects/test-project/regions/us-central1/subnetworks/jobs"
    assert interface.no_external_ip_address
    assert job.spec.labels == allocation.labels == {"team": "video"}


def test_a_secret_is_masked_whatever_its_variable_is_called(harness):
    harness.add("a")
    harness.service.secrets[secret := "projects/p/secrets/s/versions/latest"] = "hunter2"
    harness.service.add_image("loud:1", ["batchmap", "exec", "--", "sh", "-c", 'echo "bad $KEY" >&2; exit 1'])
    report = harness.pipeline(harness.runner("loud:1", secrets={"KEY": secret})).run()
    assert report.failures[0].error.endswith("bad ***")


@pytest.mark.parametrize(("retries", "outcome"), [(0, Outcome.PREEMPTED), (1, Outcome.SUCCEEDED)])
def test_a_preemption_uses_no_attempt_and_repeats_no_finished_file(harness, retries, outcome):
    finished, interrupted = harness.add("a"), harness.add("b", "hang")
    pipeline = harness.pipeline(harness.runner(spot=True, preemption_retries=retries), max_attempts=1)
    (driver,) = harness.start(pipeline)
    wait_until(lambda: interrupted in harness.handled())
    assert harness.service.preempt(harness.service.jobs[0]) == 1
    harness.release()
    drive([driver])
    assert harness.execution(driver).outcome is outcome
    assert pipeline.run().ok
    assert harness.handled() == {finished: 1, interrupted: 2}
    assert harness.counts() == {"done": 2}


def test_with_a_task_per_file_a_crash_costs_only_its_own_file_and_batch_does_not_retry_it(harness):
    harness.service.page_size = 1
    keys = [harness.add("a"), harness.add("b", "crash"), harness.add("c")]
    report = harness.pipeline(harness.runner(task_per_file=True), max_attempts=1).run()
    assert "exit code 137" in str(report)
    assert harness.handled() == dict.fromkeys(keys, 1)
    assert harness.counts() == {"done": 2, "failed": 1}


def test_a_job_that_gets_no_vm_uses_no_attempt(harness):
    harness.add("a")
    harness.service.never_start = True
    assert "RESOURCE_POOL_EXHAUSTED" in str(harness.pipeline(max_attempts=1).run())
    assert harness.counts() == {"pending": 1}


def test_a_deleted_job_is_not_a_success(harness):
    harness.add("a", "hang")
    (driver,) = harness.start(harness.pipeline(max_attempts=1))
    harness.service.delete(harness.service.jobs[0])
    drive([driver])
    assert harness.execution(driver).outcome is Outcome.UNKNOWN
    assert harness.counts() == {"pending": 1}


@pytest.mark.parametrize(
    "options",
    [
        {"name": "9 lives"},
        {"memory_gb": "16GB"},
        {"gpu_count": 0},
        {"preemption_retries": 11},
        {"external_ip": False},
        {"secrets": {"KEY": "hunter2"}},
        {"command": "python job.py"},
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_setting_that_cannot_work_is_named(harness, options):
    with pytest.raises(ConfigError, match=f"{next(iter(options))}=") as refusal:
        harness.runner(**options)
    assert "hunter2" not in str(refusal.value)
