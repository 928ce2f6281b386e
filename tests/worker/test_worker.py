import json
import os
import signal
import subprocess
import sys

import pytest

from batchmap.model import Fate, Item
from batchmap.protocol.staging import Manifest, Staging
from batchmap.storage.local import LocalStorage
from batchmap.storage.paths import version_of
from tests.support.world import wait_until

ECHO = [sys.executable, "-c", "import json, sys; print(json.dumps(sys.argv[1:]))"]


class Container:
    def __init__(self, root):
        self.root = root
        self.staging = Staging(LocalStorage(), str(root / "token"))

    def give(self, *names):
        items = []
        for name in names:
            (path := self.root / name).write_text(name)
            items.append(Item(str(path), version_of(path.stat()), len(name)))
        return self.give_items(items)

    def give_items(self, items):
        self.items = items
        self.staging.write_manifest(Manifest("clips", items))
        return items

    def start(self, command, execution="one"):
        env = os.environ | {"BATCHMAP_MANIFEST": self.staging.manifest_uri, "CLOUD_RUN_EXECUTION": execution}
        return subprocess.Popen(
            command, env=env, cwd=self.root, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE
        )

    def exec(self, *command, **options):
        process = self.start(["batchmap", "exec", "--", *command], **options)
        return (*process.communicate(), process.returncode)

    def python(self, handler):
        process = self.start(
            [sys.executable, "-c", f"from batchmap import worker\n{handler}\nworker.run(handle)"]
        )
        return (*process.communicate(), process.returncode)

    def results(self):
        receipts = self.staging.read_receipts(len(self.items))
        return [receipts.results.get(index) for index in range(len(self.items))]

    def fates(self):
        return [verdict and verdict.fate for verdict in self.results()]


@pytest.fixture
def container(tmp_path):
    return Container(tmp_path)


def test_names_stay_text_in_the_command(container):
    names = ["{{ ds }}.mp4", "a,b c.mp4", "$(HOME).mp4", "[1].mp4", "動画.mp4", "{key};rm x"]
    items = container.give(*names)
    out, _, code = container.exec(*ECHO, "{path}", "to/{name}", "{print} ${path} %{key}")
    assert code == 0
    assert list(map(json.loads, out.splitlines())) == [
        [item.key, f"to/{name}", "{print} ${path} %{key}"] for item, name in zip(items, names, strict=True)
    ]


def test_a_name_cannot_pass_for_an_option(container):
    container.give("-rf.mp4")
    assert json.loads(container.exec(*ECHO, "{stem}.jpg", "--out={stem}")[0]) == ["./-rf.jpg", "--out=-rf"]


def test_it_goes_on_after_a_bad_file_and_a_second_try_skips_the_finished(container):
    container.give("a", "bad", "c")
    script = 'echo "$BATCHMAP_NAME"; [ "$BATCHMAP_NAME" != bad ] || { echo no moov atom >&2; exit 3; }'
    out, _, code = container.exec("sh", "-c", script)
    assert (out.split(), code) == (["a", "bad", "c"], 1)
    assert container.results()[1].error == "sh exited with code 3: no moov atom"
    out, _, code = container.exec("echo", "{name}")
    assert (out.split(), code) == (["bad"], 0)
    assert container.fates() == [Fate.DONE] * 3


def test_a_long_error_shows_that_its_start_was_cut(container):
    container.give("a")
    container.exec("sh", "-c", "seq 2000 >&2; exit 3")
    error = container.results()[0].error
    assert error.startswith("sh exited with code 3: …") and error.endswith("\n2000")


def test_another_execution_with_the_same_token_does_nothing(container):
    container.give("a")
    container.staging.take_ownership("one")
    out, error, code = container.exec("echo", "{name}", execution="two")
    assert (out, code) == ("", 1)
    assert "another execution owns it" in error


def test_a_withdrawn_launch_does_nothing_and_does_not_claim_success(container):
    container.give("a")
    container.staging.clear()
    assert container.exec("echo", "{name}")[::2] == ("", 1)
    assert not (container.root / "token").exists()


def test_sigterm_stops_the_program_and_leaves_its_file_unfinished(container):
    container.give("a", "b")
    polite = "trap 'exit 0' TERM; touch ready; while :; do sleep 0.05; done"
    process = container.start(["batchmap", "exec", "sh", "-c", polite])
    wait_until((container.root / "ready").exists)
    process.send_signal(signal.SIGTERM)
    process.communicate()
    assert process.returncode == 143
    assert container.fates() == [None, None]
    assert container.staging.read_receipts(2).in_progress == {0}


@pytest.mark.parametrize(
    "body",
    [
        "try: os.kill(os.getpid(), 15); time.sleep(60)\n except BaseException: pass",
        "try: os.kill(os.getpid(), 15); time.sleep(60)\n finally: exit(0)",
        "signal.signal(15, lambda *_: exit(0)); os.kill(os.getpid(), 15); time.sleep(60)",
    ],
)
def test_a_handler_that_swallows_sigterm_proves_nothing(container, body):
    container.give("a")
    assert container.python(f"import os, signal, time\ndef handle(item):\n {body}")[2] == 143
    assert container.fates() == [None]


@pytest.mark.parametrize(
    "handler", ["async def handle(item): yield", "def handle(item): yield", "handle = None"]
)
def test_a_handler_that_can_do_no_file_is_a_startup_error(container, handler):
    container.give("a")
    assert container.python(handler)[2] == 1
    assert "handler" in container.staging.read_receipts(1).startup_error


def test_a_handler_that_swallows_a_failed_download_is_not_done(container, gcs):
    container.give_items([Item("gs://b/a", gcs.put("gs://b/a", b"a"), 1)])
    gcs.fail("download", status=403)
    assert container.python("def handle(item):\n try: item.path\n except Exception: pass")[2] == 1
    assert container.fates() == [Fate.BLOCKED]


def test_a_refused_download_is_the_cause_whatever_the_handler_raises_then(container, gcs):
    gcs.create_bucket("b")
    container.give_items([Item("gs://b/a", gcs.put("gs://b/a", b"a"), 1)])
    gcs.fail("download", status=403)
    handler = "def handle(item):\n try: item.path\n except Exception: raise ValueError('no video')"
    assert container.python(handler)[2] == 1
    assert container.fates() == [Fate.BLOCKED]


def test_sigterm_reaches_what_a_shell_has_started(container):
    container.give("a")
    child = "trap 'touch stopped; exit' TERM; touch ready; for _ in $(seq 600); do sleep 0.05; done"
    process = container.start(["batchmap", "exec", "sh", "-c", 'sh -c "$1"; true', "sh", child])
    wait_until((container.root / "ready").exists)
    process.send_signal(signal.SIGTERM)
    process.communicate()
    assert (container.root / "stopped").exists()


@pytest.mark.parametrize(
    "handler",
    [
        "async def work(item): 1 / 0\nhandle = lambda item: work(item)",
        "import asyncio\nasync def handle(item): raise asyncio.CancelledError",
        "async def work(item): yield\nhandle = lambda item: work(item)",
        "class Work:\n def __call__(self, item): yield\nhandle = Work()",
        "import contextlib\n@contextlib.contextmanager\ndef handle(item): yield",
        "import concurrent.futures as f\nhandle = lambda item: f.ThreadPoolExecutor().submit(int, 'x')",
        "def handle(item): exit(2)",
    ],
)
def test_a_handler_that_did_not_do_its_work_is_not_done(container, handler):
    container.give("a")
    assert container.python(handler)[2] == 1
    assert container.fates() == [Fate.FAILED]


def test_exactly_the_recorded_generation_is_downloaded_and_then_deleted(container, gcs):
    uris = ["gs://b/a #1?.mp4", "gs://b/replaced.mp4", f"gs://b/{'長' * 300}.mp4"]
    container.give_items([Item(uri, gcs.put(uri, b"first"), 5) for uri in uris])
    gcs.put(uris[1], b"second")
    handler = """
seen = []
def handle(item):
    assert not any(path.exists() for path in seen)
    seen.append(item.path)
    print(item.path.read_text(), item.path.suffix)
"""
    out, error, code = container.python(handler)
    assert (out.splitlines(), code) == (["first .mp4"] * 2, 0), error
    assert container.fates() == [Fate.DONE, Fate.GONE, Fate.DONE]


def test_a_container_in_another_language_can_write_receipts(container):
    container.give("a", "b", "c")
    script = 'cd "$(dirname "$BATCHMAP_MANIFEST")"; echo one > owner; : > 0.done; echo broken > 1.failed; : > 7.done'
    container.start(["sh", "-c", script]).communicate()
    assert container.fates() == [Fate.DONE, Fate.FAILED, None]
    assert container.results()[1].error == "broken"


def test_the_idempotency_key_follows_the_version():
    keys = [
        Item("a", version, size).idempotency_key("clips") for version, size in (("1", 1), ("1", 2), ("2", 1))
    ]
    assert keys[0] == keys[1] != keys[2]


def test_started_by_hand_it_says_what_is_missing():
    result = subprocess.run(["batchmap", "exec", "true"], capture_output=True, text=True)
    assert result.returncode == 1
    assert "BATCHMAP_MANIFEST is not set" in result.stderr


@pytest.mark.parametrize(("budget", "most_ahead"), [("0", 0), ("15", 1), ("35", 3), ("1MB", 4)])
def test_files_are_fetched_ahead_within_the_budget(container, gcs, monkeypatch, budget, most_ahead):
    monkeypatch.setenv("BATCHMAP_PREFETCH", budget)
    container.give_items([Item(f"gs://b/{n}", gcs.put(f"gs://b/{n}", b"%d" % n * 10), 10) for n in range(5)])
    handler = """
import threading
def handle(item):
    assert item.path.read_text() == item.name * 10
    for thread in threading.enumerate():
        if "download" in thread.name:
            thread.join()
    print(len(list(item.path.parents[1].glob("*/*"))) - 1)
"""
    out, error, code = container.python(handler)
    assert (code, max(map(int, out.split()))) == (0, most_ahead), error
    assert gcs.count("download") == 5


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["touch", "{out}"], "Add --output"),
        (["--output", "out/{name}", "true"], "has no {out}"),
        (["--output", "out/a", "touch", "{out}"], "no placeholder"),
    ],
)
def test_a_wrong_output_is_a_startup_error(container, arguments, said):
    container.give("a")
    container.start(["batchmap", "exec", *arguments]).communicate()
    assert said in container.staging.read_receipts(1).startup_error


def test_a_commands_result_is_json_or_its_file_fails(container):
    container.give("json", "text", "nothing", "huge")
    script = 'case $0 in json) echo "[1, 2]";; text) echo ok;; huge) seq 500000;; esac > "$1"'
    assert container.exec("sh", "-c", script, "{name}", "{result}")[2] == 1
    verdicts = container.results()
    assert [each.fate for each in verdicts] == ["done", "rejected", "done", "rejected"]
    assert [each.result for each in verdicts] == ["[1,2]", None, None, None]
    assert ("not JSON" in verdicts[1].error, verdicts[2].error, "larger" in verdicts[3].error) == (
        True,
        None,
        True,
    )


def test_a_manifests_source_may_be_missing_or_say_more_than_is_known(container):
    container.give("a")
    document = json.loads((path := container.root / "token/manifest.json").read_text())
    path.write_text(json.dumps(document | {"source": {"shape": "/in/*", "newer": 1}}))
    assert container.staging.read_manifest().source.shape == "/in/*"
    del document["source"]
    path.write_text(json.dumps(document))
    assert container.exec("echo", "{name}")[::2] == ("a\n", 0)


def test_an_output_is_published_where_there_is_no_dev_fd(container):
    """As on AWS Lambda."""
    hidden = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs none /dev && exec "$@"',
        "sh",
    ]
    if sys.platform != "linux" or subprocess.run([*hidden, "true"], capture_output=True).returncode:
        pytest.skip("/dev cannot be hidden here")
    container.give("a")
    job = "from batchmap import worker; worker.run(lambda item: item.out.touch(), output='out/{name}')"
    container.start([*hidden, sys.executable, "-c", job]).communicate()
    assert container.fates() == [Fate.DONE]
