"""These tests use the fakes, unless the variables below say otherwise, as `python -m tests.live` sets them.

All four name a project. The bucket alone, at any endpoint, replaces only the fake storage.
"""

import os
import secrets
from functools import partial

import pytest

from batchmap.clouds.gcp import GoogleAccess
from batchmap.storage.bucket import split
from tests.live.endpoints import NEEDS
from tests.live.project import Project, ProjectFolder, ProjectHarness
from tests.runners import test_conformance
from tests.runners.harnesses import JOB
from tests.support.world import wait_until

VARIABLES = [f"BATCHMAP_TEST_{name}" for name in ("PROJECT", "REGION", "JOB", "BUCKET")]
_FOR_JOBS = ("STORAGE_EMULATOR_HOST", "NO_GCE_CHECK", "GOOGLE_APPLICATION_CREDENTIALS")


@pytest.fixture
def project(request, monkeypatch):
    *others, bucket = (os.environ.get(name, "").strip() for name in VARIABLES)
    bucket = bucket.removeprefix("gs://").strip("/")
    # tests/conftest.py removes the fakes' own variables.
    storage = os.environ.get("BATCHMAP_TEST_STORAGE_ENDPOINT")
    # Passing on the fakes would look like passing on the project.
    if any(others) != all(others) or ((storage or any(others)) and not bucket):
        usage = f"Set all of {', '.join(VARIABLES)}, or only the last, or none."
        pytest.exit(usage, returncode=pytest.ExitCode.USAGE_ERROR)
    if not bucket:
        request.getfixturevalue("gcs").create_bucket(bucket := "live")
    elif storage:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", storage)
    if all(others):
        return Project(*others, bucket, os.environ.get("BATCHMAP_TEST_RUN_ENDPOINT") or None)
    cloud_run = request.getfixturevalue("cloud_run")
    cloud_run.container_env.update({name: os.environ[name] for name in _FOR_JOBS if name in os.environ})
    cloud_run.add_job("work", JOB, max_retries=0)
    return Project("test-project", "us-central1", "work", bucket, cloud_run.endpoint)


@pytest.fixture
def root(project):
    """A new folder in the bucket, deleted afterwards."""
    uri = f"gs://{project.bucket}/batchmap-test-{secrets.token_hex(8)}"
    yield uri
    for blob in list(GoogleAccess().storage_client().list_blobs(project.bucket, prefix=f"{split(uri)[1]}/")):
        blob.delete()


@pytest.fixture(autouse=True)
def _skip_what_the_endpoint_lacks(request):
    """Never on Cloud Storage itself or on the fake, where a difference is what these tests are for."""
    if os.environ.get("BATCHMAP_TEST_STORAGE_ENDPOINT") and (probe := NEEDS.get(request.node.name)):
        bucket, name = split(f"{request.getfixturevalue('root')}/probe")
        if lack := probe(GoogleAccess().storage_client().bucket(bucket).blob(name)):
            pytest.skip(f"The endpoint {lack}.")


@pytest.fixture
def patiently(monkeypatch):
    """A real container may take minutes to start."""
    wait = partial(wait_until, timeout=600)
    monkeypatch.setattr(test_conformance, "wait_until", wait)
    return wait


@pytest.fixture
def harness(tmp_path, root, project, patiently):
    return ProjectHarness(tmp_path, root, project)


@pytest.fixture
def place(root):
    return ProjectFolder(root)
