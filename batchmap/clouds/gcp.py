"""Credentials and error messages for Google's clients, which load only when first used."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from batchmap.errors import BatchmapError, ConfigError, Denied, NotThere, Throttled, Unavailable
from batchmap.host import Host

if TYPE_CHECKING:
    from google.auth.credentials import Credentials
    from google.auth.exceptions import GoogleAuthError
    from google.cloud.storage import Client

REQUEST_TIMEOUT = 60.0
BILLING_ROLE = "roles/serviceusage.serviceUsageConsumer"
_CONNECTIONS = 128
_STORAGE_URL = "https://storage.googleapis.com"
_LOG_IN = "gcloud auth application-default login"
# google-auth keeps only the reply's text. The status is in its JSON, or in the title of an error page.
_PASSING_REPLY = re.compile(r'("code":\s*|<title>Error )(429|5\d\d)\b')


def as_chain(impersonation_chain: str | Sequence[str] | None) -> list[str]:
    accounts = impersonation_chain.split(",") if isinstance(impersonation_chain, str) else impersonation_chain
    return [account.strip() for account in accounts or ()]


def billing_project(requester_pays: str | bool | None) -> str | None:
    """True is for S3, which needs no project."""
    return requester_pays if isinstance(requester_pays, str) else None


def is_emulator(endpoint: str | None) -> bool:
    return endpoint is not None and endpoint.startswith("http://")


@dataclass
class GoogleAccess:
    host: Host = field(default_factory=Host)
    conn_id: str | None = None
    impersonation_chain: Sequence[str] = ()
    # Pays for requests to Cloud Storage, as a Requester Pays bucket demands.
    billing_project: str | None = None

    def credentials(self, endpoint: str | None) -> tuple[Credentials, str | None]:
        """Credentials for an endpoint, and their project. Plain HTTP never gets a token."""
        from google.auth.credentials import AnonymousCredentials

        return (AnonymousCredentials(), None) if is_emulator(endpoint) else self._credentials

    @cached_property
    def _credentials(self) -> tuple[Credentials, str | None]:
        return self.host.google_credentials(self.conn_id, self.impersonation_chain)

    def account(self) -> str | None:
        """The service account that requests are made as, where the credentials say."""
        from google.auth.exceptions import GoogleAuthError
        from google.auth.transport.requests import Request

        if self.impersonation_chain:
            return self.impersonation_chain[-1]
        with suppress(BatchmapError, GoogleAuthError):
            credentials, _ = self.credentials(os.environ.get("STORAGE_EMULATOR_HOST"))
            if getattr(credentials, "service_account_email", None) == "default":  # Known after a refresh.
                credentials.refresh(Request())
            return getattr(credentials, "service_account_email", None)
        return None

    def storage_client(self, endpoint: str | None = None) -> Client:
        from google.auth.credentials import with_scopes_if_required
        from google.auth.transport.requests import AuthorizedSession
        from google.cloud.storage import Client
        from requests.adapters import HTTPAdapter

        # Or each client asks for the bucket's metadata, for tracing, which the object roles do not allow.
        os.environ.setdefault("DISABLE_GCS_PYTHON_CLIENT_OTEL_BUCKET_METADATA", "true")
        endpoint = endpoint or os.environ.get("STORAGE_EMULATOR_HOST")
        options = {"api_endpoint": endpoint} if endpoint else None
        credentials = with_scopes_if_required(self.credentials(endpoint)[0], Client.SCOPE)
        session = AuthorizedSession(credentials)
        for scheme in ("http://", "https://"):  # Beyond the default ten, each request would connect anew.
            session.mount(scheme, HTTPAdapter(pool_maxsize=_CONNECTIONS))
        session.configure_mtls_channel()
        # Read once. Otherwise each request scans every variable for proxies, twice, and a pod has hundreds.
        settings = session.merge_environment_settings(endpoint or _STORAGE_URL, {}, None, None, None)
        session.proxies, session.verify, session.trust_env = settings["proxies"], settings["verify"], False
        return Client(None, credentials, session, client_options=options)


@contextmanager
def explained(
    action: str, *, missing: str, role: str, hints: Mapping[int, str] | None = None
) -> Iterator[None]:
    """Turn a client's error into one message. Only `Unavailable` leaves the request's effect in doubt.

    `hints` adds a sentence for an HTTP status.
    """
    from google.api_core import exceptions as api
    from google.auth import exceptions as auth

    try:
        yield
    except api.GoogleAPICallError as error:
        hint = (hints or {}).get(error.code or 0, "")
        said = f"{hint} Google said: {error.code} {error.message}".lstrip()
        match error.code:
            case 404:
                raise NotThere(f"Cannot {action}: {missing}") from None
            case 401 | 403:
                raise Denied(
                    f"Cannot {action}: permission denied. Grant {role} to the service account, or choose "
                    f"another with gcp_conn_id= or impersonation_chain=. {said}"
                ) from None
            case 400:
                raise ConfigError(f"Cannot {action}: the request was rejected. {said}") from None
            case 429:
                raise Throttled(
                    f"Cannot {action}: over quota. Lower the limits or raise it. {said}"
                ) from None
        raise Unavailable(f"Cannot {action} just now. {said}") from None
    # Workload Identity Federation raises an OAuthError, which is no RefreshError.
    except (auth.DefaultCredentialsError, auth.RefreshError, auth.OAuthError) as error:
        if _is_passing(error):  # Without a token, the request was never sent.
            raise Throttled(
                f"Cannot {action} just now: Google gave no access token. {error.args[0]}"
            ) from None
        raise ConfigError(
            f"Cannot {action}: no usable Google credentials. Check gcp_conn_id= and impersonation_chain=, "
            f"or run `{_LOG_IN}`. {error.args[0]}",
            fix=_LOG_IN,
        ) from None
    except (api.RetryError, auth.TransportError, OSError) as error:
        raise Unavailable(f"Cannot {action} just now: {error}") from None


def _is_passing(error: GoogleAuthError) -> bool:
    """The metadata server's credentials and impersonated ones never set `retryable`."""
    from google.auth.exceptions import TransportError

    if isinstance(cause := error.__cause__, TransportError):
        # It carries the reply if there was one, such as the 404 for a machine with no service account.
        return getattr(cause.args[-1], "status", None) not in (400, 401, 403, 404)
    return bool(error.retryable or _PASSING_REPLY.search(str(error.args[1:])))
