"""What the Terraform would make, on the fakes."""

import re
import sys
from contextlib import ExitStack

from batchmap.testing import FakeCloudRun, FakeGcs, FakePubSub
from batchmap.testing.roles import PERMISSIONS
from tests.terraform.configuration import AIRFLOW, Configuration

FAKED_GRANTS = r"google_(storage_bucket|cloud_run_v2_job|pubsub_\w+)_iam_member"


class Cloud(ExitStack):
    def __init__(self, folder, without=None):
        super().__init__()
        self.folder, self.without, self.terraform = folder, without, Configuration(folder)
        self.names = self.terraform.given

    def __enter__(self):
        self.gcs = self.enter_context(FakeGcs())
        self.pubsub = self.enter_context(FakePubSub(time_scale=0))
        self.cloud_run = self.enter_context(FakeCloudRun(grace_period=1))
        self._create()
        self._grant()
        fakes = (self.gcs, self.pubsub, self.cloud_run)
        self.airflow_env = {key: value for fake in fakes for key, value in fake.env_of(AIRFLOW).items()}
        return self

    def _create(self):
        terraform, value = self.terraform, self.terraform.value
        for bucket in terraform.resources("google_storage_bucket").values():
            self.gcs.create_bucket(value(bucket["name"]))
        for each in terraform.resources("google_storage_notification").values():
            prefix = f"gs://{value(each['bucket'])}/{value(each['object_name_prefix'])}"
            self.gcs.notify(
                prefix, self.pubsub, value(each["topic"]), payload_format=value(each["payload_format"])
            )
        for address, each in terraform.resources("google_pubsub_subscription").items():
            ttl = value(each["expiration_policy"][0]["ttl"])
            name, expiry = terraform.look_up(f"{address}.id"), {"ttl": ttl} if ttl else {}
            self.pubsub.create_subscription(name, value(each["topic"]), expirationPolicy=expiry)
        (job,) = terraform.resources("google_cloud_run_v2_job").values()
        task = job["template"][0]["template"][0]
        account = terraform.value(task["service_account"].replace(".email", ".member")).partition(":")[2]
        self.cloud_run.add_job(
            value(job["name"]),
            [sys.executable, self.folder / "worker/main.py"],
            project=self.names["project"],
            region=value(job["location"]),
            env=self.gcs.env_of(account),
            max_retries=task["max_retries"],
            timeout=float(value(task["timeout"]).removesuffix("s")),
        )

    def _grant(self):
        for address, body in self.terraform.resources(FAKED_GRANTS).items():
            if address == self.without:
                continue
            if own := re.search(r"google_project_iam_custom_role\.\w+", body["role"]):
                # The fakes know only predefined roles, so one with just these permissions stands in.
                wanted = set(map(self.terraform.value, self.terraform.blocks[own[0]]["permissions"]))
                body = body | {
                    "role": next(f'"{role}"' for role in PERMISSIONS if PERMISSIONS[role] == wanted)
                }
            grant = {key: self.terraform.value(value) for key, value in body.items()}
            if "bucket" in grant:
                fake, on = self.gcs, grant["bucket"]
            elif "location" in grant:
                fake = self.cloud_run
                on = f"projects/{self.names['project']}/locations/{grant['location']}/jobs/{grant['name']}"
            else:
                fake, on = self.pubsub, grant.get("topic") or grant["subscription"]
            fake.grant(grant["member"].removeprefix("serviceAccount:"), grant["role"], on)
