"""Credentials and error messages for boto3, which loads only when first used."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, cached_property
from importlib.util import find_spec
from typing import Any

from batchmap.clouds.gcp import REQUEST_TIMEOUT, is_emulator
from batchmap.errors import ConfigError, Denied, NotThere, Throttled, Unavailable, missing_extra
from batchmap.host import Host

EMULATED_REGION = "us-east-1"
CONNECTIONS = 32
_ATTEMPTS = 5
_THROTTLED = {"Throttling", "ThrottlingException", "RequestLimitExceeded", "SlowDown"}
# A cluster has room again when a step ends. Only the text tells it from EMR's other ValidationExceptions.
_CLUSTER_FULL = "Maximum number of active steps"
_DENIED = {"AccessDenied", "AccessDeniedException", "UnrecognizedClientException", "ExpiredTokenException"}
_PASSING = {"RequestTimeout", "ConditionalRequestConflict", "InternalServerError", "InternalServerException"}
# Clients may be shared between threads, but the session that makes them may not.
_SESSION_LOCK = threading.Lock()


def endpoint_for(service: str, endpoint: str | None) -> str | None:
    variables = (f"AWS_ENDPOINT_URL_{service.upper()}", "AWS_ENDPOINT_URL")
    return endpoint or next(filter(None, map(os.environ.get, variables)), None)


@dataclass
class AwsAccess:
    host: Host = field(default_factory=Host)
    conn_id: str | None = None
    endpoint: str | None = None
    region: str | None = None
    # Agrees to the charges of a Requester Pays bucket.
    requester_pays: bool = False

    def client(self, service: str, *, retry: bool = True) -> Any:
        """Without `retry`, each call sends exactly one request.

        The endpoint is `endpoint`, else the connection's, else the environment's. One on plain HTTP gets
        real credentials only if the connection names it.
        """
        require_boto3()
        from botocore.config import Config

        given = {} if is_emulator(self.endpoint) else self._client_options(service)
        from_connection = None if self.endpoint else given.get("endpoint_url")
        endpoint = from_connection or endpoint_for(service, self.endpoint)
        is_fake = is_emulator(endpoint) and not from_connection
        config = Config(
            retries={"mode": "standard", "total_max_attempts": _ATTEMPTS},
            connect_timeout=REQUEST_TIMEOUT,
            read_timeout=REQUEST_TIMEOUT,
            max_pool_connections=CONNECTIONS,
        )
        if given.get("config") and not is_fake:
            config = config.merge(given["config"])
        if not retry:  # Whatever the connection says, or a lost reply would start a second cluster or step.
            config = config.merge(Config(retries={"mode": "standard", "total_max_attempts": 1}))
        session = _dummy_session() if is_fake else self._session
        with _SESSION_LOCK:
            client = session.client(
                service, self.region, endpoint_url=endpoint, verify=given.get("verify"), config=config
            )
        if self.requester_pays:
            client.meta.events.register("before-parameter-build.s3", _agree_to_pay)
        return client

    @cached_property
    def _client_options(self) -> Callable[[str], Mapping[str, Any]]:
        return self.host.aws_client_options(self.conn_id)

    @cached_property
    def _session(self) -> Any:
        return self.host.aws_session(self.conn_id, self.region)


def _agree_to_pay(params: dict[str, Any], model: Any, **_: object) -> None:
    if model.input_shape and "RequestPayer" in model.input_shape.members:
        params["RequestPayer"] = "requester"


def require_boto3() -> None:
    if find_spec("boto3") is None:
        raise missing_extra("aws", "S3 or EMR")


@cache
def _dummy_session() -> Any:
    from boto3 import Session

    return Session(aws_access_key_id="testing", aws_secret_access_key="testing", region_name=EMULATED_REGION)


@contextmanager
def ignoring(*codes: str) -> Iterator[None]:
    """`suppress`, by the service's error code."""
    from botocore.exceptions import ClientError

    try:
        yield
    except ClientError as error:
        if error.response.get("Error", {}).get("Code") not in codes:
            raise


@contextmanager
def explained(action: str, *, missing: str, permission: str, if_denied: str = "") -> Iterator[None]:
    """Turn boto3's error into one message. Only `Unavailable` leaves the request's effect in doubt."""
    require_boto3()
    from botocore import exceptions as boto
    from urllib3.exceptions import HTTPError

    try:
        yield
    except boto.ClientError as error:
        details = error.response.get("Error", {})
        code, status = details.get("Code"), error.response["ResponseMetadata"]["HTTPStatusCode"]
        said = f"AWS said: {code}: {details.get('Message')}"
        if code in _THROTTLED or status == 429 or _CLUSTER_FULL in said:
            raise Throttled(f"Cannot {action}: over quota. Lower the limits or raise it. {said}") from None
        if code in _PASSING or status >= 500:
            raise Unavailable(f"Cannot {action} just now. {said}") from None
        if code in _DENIED or status in (401, 403):
            said = f"{if_denied} {said}".lstrip()
            raise Denied(
                f"Cannot {action}: permission denied. Allow {permission}, or choose other credentials "
                f"with aws_conn_id=. {said}"
            ) from None
        if status == 404:
            raise NotThere(f"Cannot {action}: {missing}") from None
        raise ConfigError(f"Cannot {action}: the request was rejected. {said}") from None
    except (boto.NoCredentialsError, boto.PartialCredentialsError, boto.ProfileNotFound) as error:
        raise ConfigError(
            f"Cannot {action}: no usable AWS credentials. Check aws_conn_id=, or run `aws configure`. {error}",
            fix="aws configure",
        ) from None
    except (boto.NoRegionError, boto.InvalidRegionError):
        raise ConfigError(f"Cannot {action}: no AWS region. Set region=, such as 'us-east-1'.") from None
    except boto.ParamValidationError as error:
        raise ConfigError(f"Cannot {action}. {error}") from None
    except (boto.BotoCoreError, OSError, HTTPError) as error:  # boto3 wraps no TLS error within a body.
        raise Unavailable(f"Cannot {action} just now: {error}") from None
