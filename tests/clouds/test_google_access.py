"""Google's credentials and storage client, in the ways that their libraries really behave."""

import gzip
import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest
from google.auth import compute_engine, identity_pool, impersonated_credentials
from google.auth.exceptions import TransportError
from google.oauth2.credentials import Credentials

from batchmap.clouds.gcp import GoogleAccess, explained
from batchmap.errors import ConfigError, Throttled, Unavailable
from batchmap.host import GOOGLE_SCOPES, Host
from batchmap.storage.gcs import GcsStorage

ACCOUNT = "work@theirs.iam.gserviceaccount.com"
CONTENT = bytes(range(256)) * 400


@contextmanager
def serving(handler):
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def impersonated():
    return impersonated_credentials.Credentials(Credentials("dummy"), ACCOUNT, GOOGLE_SCOPES)


def federated():
    return identity_pool.Credentials(
        audience="pool",
        subject_token_type="urn:ietf:params:oauth:token-type:jwt",
        token_url="http://127.0.0.1/token",
        credential_source={"file": __file__},
    )


@pytest.mark.parametrize(
    ("credentials", "status", "kind"),
    [
        (federated, 503, Throttled),
        (federated, 400, ConfigError),
        (impersonated, 429, Throttled),
        (impersonated, 503, Throttled),
        (impersonated, 403, ConfigError),
        (compute_engine.Credentials, None, Throttled),
        (compute_engine.Credentials, 503, Throttled),
        (compute_engine.Credentials, 404, ConfigError),
    ],
)
def test_only_a_refused_token_is_a_wrong_setting(monkeypatch, credentials, status, kind):
    def transport(*args, **kwargs):
        if status is None:
            raise TransportError("Connection reset")
        return SimpleNamespace(
            status=status, headers={}, data=json.dumps({"error": {"code": status}}).encode()
        )

    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    with pytest.raises(kind), explained("run", missing="", role=""):
        credentials().refresh(transport)


@pytest.mark.parametrize(
    ("chain", "project"),
    [
        ([], "ours"),
        (["hop@between.iam.gserviceaccount.com", ACCOUNT], "theirs"),
        (["1-compute@developer.gserviceaccount.com"], None),
    ],
)
def test_the_project_is_that_of_the_impersonated_account(monkeypatch, tmp_path, chain, project):
    key = dict.fromkeys(["client_id", "client_secret", "refresh_token"], "dummy") | {
        "type": "authorized_user"
    }
    (tmp_path / "key.json").write_text(json.dumps(key))
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "key.json"))
    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "ours")
    assert Host().google_credentials(None, chain)[1] == project


def test_a_gzip_encoded_object_is_fetched_as_stored(gcs, tmp_path):
    gcs.create_bucket("work")
    blob = GoogleAccess().storage_client(gcs.endpoint).bucket("work").blob("a.json.gz")
    blob.content_encoding = "gzip"
    blob.upload_from_string(packed := gzip.compress(CONTENT))
    path = GcsStorage(GoogleAccess(), gcs.endpoint).fetch(
        "gs://work/a.json.gz", str(blob.generation), tmp_path
    )
    assert path.read_bytes() == packed


def test_no_client_asks_for_the_bucket(gcs, monkeypatch):
    monkeypatch.delenv("DISABLE_GCS_PYTHON_CLIENT_OTEL_BUCKET_METADATA", raising=False)
    gcs.put("gs://work/t/a", "content")
    storage = GcsStorage(GoogleAccess(), gcs.endpoint)
    assert list(storage.names("gs://work/t")) == ["a"]
    assert storage.read("gs://work/t/a") == b"content"
    assert gcs.count("get_bucket") == 0


@pytest.mark.parametrize(("no_proxy", "proxied"), [("", True), ("127.0.0.1", False)])
def test_the_storage_client_follows_the_proxy_variables(gcs, monkeypatch, no_proxy, proxied):
    asked = []

    class Proxy(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(404)

    gcs.put("gs://work/a", "content")
    with serving(Proxy) as proxy:
        monkeypatch.setenv("http_proxy", proxy)
        monkeypatch.setenv("no_proxy", no_proxy)
        monkeypatch.delenv("NO_PROXY", raising=False)
        data = GcsStorage(GoogleAccess(), gcs.endpoint).read("gs://work/a")
    assert (bool(asked), data) == ((True, None) if proxied else (False, b"content"))


def test_the_storage_client_trusts_the_named_certificates(gcs, monkeypatch, tmp_path):
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "company.pem"))
    assert GoogleAccess().storage_client(gcs.endpoint)._http.verify == str(tmp_path / "company.pem")


@contextmanager
def slow_service(monkeypatch, portions):
    """Each reply takes ten minutes by the client's clock, and breaks off after the next portion."""
    starts, clock = [], time.monotonic

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            start = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").rstrip("-"))
            starts.append(start)
            self.send_response(206 if start else 200)
            self.send_header("Content-Length", str(len(CONTENT) - start))
            self.end_headers()
            self.wfile.write(CONTENT[start : start + portions[len(starts) - 1]])

    monkeypatch.setattr(time, "monotonic", lambda: clock() + 600 * len(starts))
    with serving(Handler) as endpoint:
        yield GcsStorage(GoogleAccess(), endpoint), starts


def test_a_long_download_resumes_where_it_broke_off(monkeypatch, tmp_path):
    with slow_service(monkeypatch, [40_960] * 3) as (storage, starts):
        assert storage.fetch("gs://work/a", "1", tmp_path).read_bytes() == CONTENT
    assert starts == [0, 40_960, 81_920]


@pytest.mark.parametrize("portions", [[0], [40_960, 0]])
def test_a_download_that_gets_nowhere_is_given_up(monkeypatch, tmp_path, portions):
    with slow_service(monkeypatch, portions) as (storage, starts), pytest.raises(Unavailable):
        storage.fetch("gs://work/a", "1", tmp_path)
    assert len(starts) == len(portions)
