"""What Google's runners share: credentials, the project, the endpoint and staging."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar, TypeVar, cast

from batchmap.clouds.gcp import GoogleAccess, as_chain, explained, is_emulator
from batchmap.errors import ConfigError
from batchmap.runners.base import Runner, checked_staging
from batchmap.runners.invocation import checked_arguments
from batchmap.storage import GCS

Client = TypeVar("Client")

EMULATED_PROJECT = "test-project"


class GoogleRunner(Runner):
    # The environment variable that points an unchanged production DAG at a fake.
    endpoint_variable: ClassVar[str]
    takes_keys = True

    def __init__(
        self,
        *,
        region: str,
        staging: str | os.PathLike[str],
        project: str | None,
        args: Sequence[object] | None,
        gcp_conn_id: str | None,
        impersonation_chain: str | Sequence[str] | None,
        endpoint: str | None,
        **for_any_runner: Any,
    ) -> None:
        self.region = region.strip().lower()
        self.args = None if args is None else checked_arguments(args, "args=")
        self.gcp_conn_id = gcp_conn_id
        self.impersonation_chain = as_chain(impersonation_chain)
        self.endpoint = endpoint or os.environ.get(self.endpoint_variable)
        self._project = project
        super().__init__(staging=checked_staging(staging, GCS, self.endpoint), **for_any_runner)

    @property
    def words(self) -> list[str]:
        return self.args or []

    @cached_property
    def google(self) -> GoogleAccess:
        return GoogleAccess(self.host, self.gcp_conn_id, self.impersonation_chain)

    @cached_property
    def project(self) -> str:
        if self._project or is_emulator(self.endpoint):
            return self._project or EMULATED_PROJECT
        with explained(
            "find the project", missing="set project=.", role="roles/iam.serviceAccountTokenCreator"
        ):
            project = self.google.credentials(self.endpoint)[1]
        if not project:
            raise ConfigError("The Google credentials name no project. Set project= on the runner.")
        return project

    @property
    def location(self) -> str:
        return f"projects/{self.project}/locations/{self.region}"

    @property
    def _time_limit(self) -> dict[str, int] | None:
        """`timeout`, for a request."""
        return {"seconds": max(round(self.timeout.total_seconds()), 1)} if self.timeout else None

    def client(self, kind: type[Client]) -> Client:
        if kind not in self._clients:
            self._clients[kind] = kind(  # type: ignore[call-arg]
                credentials=self.google.credentials(self.endpoint)[0],
                transport="rest",
                client_options={"api_endpoint": self.endpoint} if self.endpoint else None,
            )
        return cast(Client, self._clients[kind])

    @cached_property
    def _clients(self) -> dict[type, object]:
        return {}

    def _arguments(self) -> dict[str, Any]:
        return {
            "region": self.region,
            "project": self.project,
            "task_per_file": self.task_per_file,
            "gcp_conn_id": self.gcp_conn_id,
            "impersonation_chain": self.impersonation_chain,
            "endpoint": self.endpoint,
        }
