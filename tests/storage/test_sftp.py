"""SFTP as a source, against OpenSSH."""

import asyncio
import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path
from urllib.request import urlopen

import asyncssh
import pytest
from click.testing import CliRunner

from batchmap import CloudRun, Files, InTask, Ledger, Local, Pipeline
from batchmap.cli import main
from batchmap.errors import ConfigError, Denied, NotThere, Unavailable
from batchmap.host import Host, own_run
from batchmap.model import Run
from batchmap.report import Tally
from tests.support.days import OnDay
from tests.support.sshd import Sshd, make_key
from tests.support.world import wait_until

LARGE = bytes(range(256)) * 48_000
PASSPHRASE = "correct-horse-battery"


class Partner:
    """A server with a drop folder, and the login for it in this process's environment."""

    def __init__(self, server, root, monkeypatch):
        self.server, self._monkeypatch = server, monkeypatch
        (self.drop, self.ledger) = root / "drop", f"sqlite:///{root}/ledger.db"
        self.drop.mkdir()
        self.url = f"{server.url}{self.drop}"
        self.login = {"login": server.user, "key_file": str(server.key_file), "host_key": server.host_key}
        self.set(**self.login)
        self.seen = []

    def set(self, **fields):
        for name, value in fields.items():
            self._monkeypatch.setenv(f"BATCHMAP_SOURCE_{name.upper()}", value)

    def forget_login(self):
        for name in self.login:
            self._monkeypatch.delenv(f"BATCHMAP_SOURCE_{name.upper()}")

    def put(self, name, data=b"rows"):
        (path := self.drop / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
        return path

    def pages(self, glob="**", **options):
        return list(Files(f"{self.url}/{glob}", **options).pages(Host(), {}))

    def names(self, glob="**", **options):
        keys = (key for page in self.pages(glob, **options) for key in page.versions)
        return sorted(key.removeprefix(f"{self.url}/") for key in keys)

    def read(self, item):
        self.seen.append(item.path.read_bytes())

    def stream(self, item):
        self.seen.append(item.open().read())

    def pipeline(self, runner=None, glob="**/*.csv", **options):
        source = Files(f"{self.url}/{glob}", **{"min_age": 0} | options)
        return Pipeline(
            "drop", source=source, runner=runner or InTask(self.read), ledger=self.ledger, retry_delay=0
        )

    def rows(self):
        with Ledger(self.ledger) as ledger:
            return list(ledger.items("drop").items)

    def states(self):
        return [(each.state, each.attempts) for each in self.rows()]


@pytest.fixture
def partner(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
    with Sshd(tmp_path / "sshd") as server:
        yield Partner(server, tmp_path, monkeypatch)


class TestSettings:
    @pytest.mark.parametrize(
        "start",
        [
            "sftp://ann:hunter2@",
            "sftp://ann:hun/ter2@",
            "sftp://a@b.c:hunter2 //@",
            "sftp:/ann:hunter2@",
            "sftp://ann:/hunter2@",
            "sftp://ann:12/hunter2@",
        ],
    )
    def test_a_password_in_the_pattern_is_refused_and_not_shown(self, start):
        with pytest.raises(ConfigError, match=r"password.*conn_id=") as refused:
            Files(f"{start}127.0.0.1/drop/*.csv")
        assert "ter2" not in str(refused.value)

    @pytest.mark.parametrize(
        "setting",
        [
            lambda url: Files(f"{url}/*", move_to=f"{url}-old"),
            lambda url: Files(f"{url}/*", move_to="/old"),
            lambda url: Files("/in/*", move_to=url),
            lambda url: Files(f"{url}/*", delete_after="30d"),
            lambda url: Files(f"{url}/*", on_overwrite="ignore"),
            lambda url: InTask(print, output=url + "/{name}"),
            lambda url: Local(["true"], staging=url),
            lambda url: CloudRun(job="work", region="us-central1", staging=url),
        ],
    )
    def test_what_it_cannot_do_is_refused(self, setting):
        with pytest.raises(ConfigError, match=r"(?i)sftp"):
            setting("sftp://127.0.0.1/drop")

    @pytest.mark.parametrize("server", ["127.0.0.1:drop", "ann@", ":22"])
    def test_an_address_without_a_plain_host(self, server):
        with pytest.raises(ConfigError, match="must start with sftp://host/"):
            list(Files(f"sftp://{server}/*.csv").pages(Host(), {}))

    def test_only_using_it_needs_the_extra(self):
        script = (
            "import sys; sys.modules['asyncssh'] = None; from batchmap import Files; from batchmap.host import Host;"
            "source = Files('sftp://127.0.0.1:1/*.csv'); print('built'); list(source.pages(Host(), {}))"
        )
        ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
        assert ended.stdout == "built\n" and "needs batchmap's 'sftp' extra. Run:" in ended.stderr


@pytest.mark.service
class TestLogin:
    def test_a_refused_key(self, partner, tmp_path):
        make_key(tmp_path / "other")
        partner.set(key_file=str(tmp_path / "other"), password="hunter2")
        with pytest.raises(ConfigError, match=r"refused the login.*BATCHMAP_SOURCE_") as refused:
            partner.names()
        assert "hunter2" not in str(refused.value)

    def test_none_at_all_is_not_tried(self, partner):
        partner.forget_login()
        with pytest.raises(ConfigError, match=r"conn_id=.*BATCHMAP_SOURCE_"):
            partner.names()
        assert partner.server.connections == 0

    def test_the_host_key_is_unknown_then_known_then_changed(self, partner, tmp_path):
        partner.set(host_key="")
        with pytest.raises(ConfigError, match=r"host key.*ssh-keyscan"):
            partner.names()
        (tmp_path / "home/.ssh").mkdir(parents=True)
        line = f"[127.0.0.1]:{partner.server.port} {partner.server.host_key}\n"
        (tmp_path / "home/.ssh/known_hosts").write_text(line)
        assert partner.names() == []
        make_key(partner.server.folder / "host")
        with pytest.raises(ConfigError, match="host key"):
            partner.names()
        partner.set(no_host_key_check="true")
        assert partner.names() == []

    @pytest.mark.parametrize("kind", ["ed25519", "ecdsa"])
    def test_a_given_host_key_is_always_checked(self, partner, kind):
        make_key(partner.server.folder / "host", kind=kind)
        partner.set(no_host_key_check="true")
        with pytest.raises(ConfigError, match="host key"):
            partner.names()

    def test_a_host_key_as_airflow_or_keyscan_writes_it(self, partner):
        key = make_key(partner.server.folder / "host", kind="rsa")
        for written in (key.split()[1], f"{key} a comment", f"# a banner\n127.0.0.1 {key}\n"):
            partner.set(host_key=written)
            assert partner.names() == []

    def test_a_key_as_text_with_a_passphrase(self, partner):
        make_key(partner.server.key_file, PASSPHRASE)
        partner.set(key_file="", private_key=partner.server.key_file.read_text())
        with pytest.raises(ConfigError, match="Passphrase must be"):
            partner.names()
        partner.set(private_key_passphrase=PASSPHRASE)
        assert partner.names() == []

    @pytest.mark.parametrize("field", ["private_key", "key_file", "host_key", "conn_timeout"])
    def test_a_field_that_makes_no_sense(self, partner, field):
        partner.set(**{field: "nonsense"})
        with pytest.raises(ConfigError, match="BATCHMAP_SOURCE_"):
            partner.names()

    def test_the_user_in_the_pattern_and_the_port_in_the_login(self, partner):
        partner.put("a.csv")
        partner.url = f"sftp://{partner.server.user}@127.0.0.1{partner.drop}"
        partner.set(login="", port=str(partner.server.port))
        assert partner.names() == ["a.csv"]

    def test_a_password(self, partner):
        """OpenSSH checks only those of the system's accounts, so this is the library's server."""

        class Server(asyncssh.SSHServer):
            def password_auth_supported(self):
                return True

            def validate_password(self, username, password):
                return password == "hunter2"

        async def list_there():
            keys = [str(partner.server.folder / "host")]
            async with asyncssh.listen(
                "127.0.0.1", 0, server_factory=Server, server_host_keys=keys, sftp_factory=True, config=None
            ) as server:
                partner.url = f"sftp://127.0.0.1:{server.get_port()}{partner.drop}"
                return await asyncio.to_thread(partner.names)

        partner.put("a.csv")
        partner.set(key_file="", password="hunter2\n")
        assert asyncio.run(list_there()) == ["a.csv"]


@pytest.mark.service
class TestListing:
    def test_patterns(self, partner):
        for name in ("a.csv", "b.txt", "c.csv.filepart", "x/é #?%41@.csv", "x/y/d.csv", "old/e.csv"):
            partner.put(name)
        os.mkfifo(partner.drop / "pipe.csv")
        assert partner.names("*") == ["a.csv", "b.txt"]
        assert partner.names("**/*.csv", exclude="old") == ["a.csv", "x/y/d.csv", "x/é #?%41@.csv"]
        assert partner.names("x/y") == partner.names("x/y/d.csv") == ["x/y/d.csv"]

    def test_links_give_each_file_once(self, partner, tmp_path):
        partner.put("x/a.csv")
        partner.put("../far/b.csv")
        partner.put("../c.csv")
        links = {"x/up": "..", "also": "x", "latest.csv": "x/a.csv", "far": "../far", "c.csv": "../c.csv"}
        for name, target in (links | {"broken.csv": "nowhere", "loop.csv": "loop.csv"}).items():
            (partner.drop / name).symlink_to(target)
        assert partner.names("**/*.csv") == ["c.csv", "far/b.csv", "x/a.csv"]

    @pytest.mark.parametrize("exclude", [(), "x", "x/*.csv"])
    def test_links_count_as_they_do_on_a_disk(self, partner, exclude):
        for name in ("x/a.csv", "x/b.txt", "../far/deep/c.csv", "../d.csv"):
            partner.put(name)
        links = {"z": "../far/deep", "far": "../far", "also": "x", "a": "x/a.csv", "d": "../d.csv", "e": "d"}
        for made, (name, target) in enumerate(links.items(), 1_700_000_000):
            (partner.drop / name).symlink_to(target)
            os.utime(partner.drop / name, (made, made), follow_symlinks=False)
        pages = Files(partner.drop, exclude=exclude).pages(Host(), {})
        on_disk = sorted(key.removeprefix(f"{partner.drop}/") for page in pages for key in page.versions)
        assert partner.names(exclude=exclude) == on_disk and "z/c.csv" in on_disk

    @pytest.mark.parametrize("mode", [0, 0o444])
    def test_what_cannot_be_listed_is_reported_and_the_rest_goes_on(self, partner, mode):
        partner.put("a.csv")
        partner.put(os.fsdecode(b"caf\xe9.csv"))
        partner.put("closed/b.csv").parent.chmod(mode)
        try:
            pages = partner.pages()
            with pytest.raises(Denied, match="closed"):
                partner.pages("closed/*")
        finally:
            (partner.drop / "closed").chmod(0o700)
        assert [key for page in pages for key in page.versions] == [f"{partner.url}/a.csv"]
        said = " ".join(sentence for page in pages for sentence in page.unlisted)
        assert "closed" in said and "UTF-8" in said

    def test_a_missing_folder_is_an_error_and_a_near_miss_is_explained(self, partner):
        with pytest.raises(NotThere, match="starts at the server's root"):
            partner.names("typo/*.csv")
        partner.put("a.CSV")
        assert "letter case" in partner.pipeline().discover().hint

    def test_a_day_without_a_folder_is_listed_again_later(self, partner):
        pipeline = partner.pipeline(glob="{{ ds }}/*.csv")
        assert pipeline.steps(host := OnDay(1)).run(host.run).ok
        partner.put("01/a.csv", b"late")
        partner.put("02/a.csv", b"on time")
        partner.put("03/a.csv", b"early")
        assert pipeline.steps(host := OnDay(2)).run(host.run).ok
        assert sorted(partner.seen) == [b"late", b"on time"]

    def test_a_day_without_a_folder_on_a_host_that_a_template_names(self, partner):
        source = Files(f"sftp://{{{{ setting }}}}{partner.drop}/{{{{ ds }}}}/*")
        assert list(source.pages(OnDay(1, f"127.0.0.1:{partner.server.port}"), {})) == []

    @pytest.mark.parametrize("folders", [1, 200])
    def test_ten_thousand_files_cost_no_request_each(self, partner, folders):
        for number in range(10_000):
            partner.put(f"{number % folders}/{number}.csv", b"")
        assert len(partner.names()) == 10_000
        # A request for a file would hold its path. OpenSSH sends 100 names in one answer.
        assert partner.server.bytes_from_clients < 10_000 * 15
        assert partner.server.connections == 1
        assert folders > 1 or partner.server.turns < 150


@pytest.mark.service
class TestUploadsInProgress:
    @pytest.mark.parametrize("how", ["read", "stream"])
    @pytest.mark.parametrize("offset", [0, len(LARGE)], ids=["preallocated", "growing"])
    def test_one_that_changes_during_the_download_is_not_handed_over(self, partner, how, offset):
        path = partner.put("a.csv", LARGE)

        def write_more():
            with path.open("r+b") as file:
                file.seek(offset)
                file.write(b"more")

        partner.server.after(1 << 20, write_more)
        pipeline = partner.pipeline(InTask(getattr(partner, how)))
        assert pipeline.run().done == 0 and partner.seen == []
        assert pipeline.run().done == 1 and partner.seen == [path.read_bytes()]

    @pytest.mark.parametrize("skew", [-3600, 0, 3600])
    def test_a_write_in_the_second_of_the_listing_is_not_missed(self, partner, skew):
        """The file has its whole size from the start, so its last write leaves the version as it was."""
        time.sleep(1 - time.time() % 1)
        second = int(time.time())
        path = partner.put("a.csv", b"half\0\0\0\0")
        os.utime(path, (second + skew,) * 2)

        def finish():
            path.write_bytes(b"halfhalf")
            os.utime(path, (second + skew,) * 2)

        (writer := threading.Timer(0.9, finish)).start()
        partner.pipeline().run()
        writer.join()
        assert partner.seen == [b"halfhalf"]

    def test_one_that_paused_runs_again_though_its_time_is_kept(self, partner):
        for data in (b"half", b"half and the rest"):
            os.utime(partner.put("a.csv", data), (1_700_000_000,) * 2)
            assert partner.pipeline().run().done == 1
        assert partner.seen[-1] == b"half and the rest"

    def test_by_default_one_that_may_only_have_paused_is_left_for_later(self, partner):
        partner.put("young.csv", b"young")
        os.utime(partner.put("old.csv", b"old"), (time.time() - 600,) * 2)
        os.utime(partner.put("ahead.csv", b"ahead"), (time.time() + 60,) * 2)
        Pipeline(
            "drop", source=Files(f"{partner.url}/*"), runner=InTask(partner.read), ledger=partner.ledger
        ).run()
        assert partner.seen == [b"old"]


@pytest.mark.service
class TestFaults:
    @pytest.mark.parametrize("how", ["read", "stream"])
    @pytest.mark.parametrize(("fault", "said"), [("drop", "connection"), ("go_silent", "did not answer")])
    def test_a_download_that_breaks_off_uses_no_attempt(self, partner, fault, said, how):
        partner.put("a.csv", LARGE)
        partner.set(conn_timeout="2")
        partner.server.after(1 << 20, getattr(partner.server, fault))
        pipeline = partner.pipeline(InTask(getattr(partner, how)))
        assert not pipeline.run().ok
        assert partner.states() == [("pending", 0)] and said in partner.rows()[0].error
        partner.server.is_silent = False
        assert pipeline.run().ok and partner.seen == [LARGE]

    @pytest.mark.parametrize("fault", ["drop", "go_silent"])
    def test_a_listing_that_breaks_off_is_no_short_listing(self, partner, fault):
        for number in range(1000):
            partner.put(f"{number % 5}/{number}.csv")
        partner.set(conn_timeout="2")
        partner.server.after(30_000, getattr(partner.server, fault))
        with pytest.raises(Unavailable):
            partner.names()

    @pytest.mark.parametrize(("key", "said"), [("client.pub", "refused the login"), ("host", "host key")])
    def test_a_login_that_stops_working_loses_nothing_and_is_not_hammered(self, partner, key, said):
        for number in range(40):
            partner.put(f"{number}.csv")
        source, runner = Files(f"{partner.url}/*", min_age=0), InTask(partner.read, jobs=4)
        pipeline = Pipeline("drop", source=source, runner=runner, ledger=partner.ledger, files_per_job=40)
        steps = pipeline.steps()
        steps.discover(run := Run("first"))
        make_key(partner.server.folder / "other")
        (partner.server.folder / f"other{Path(key).suffix}").replace(partner.server.folder / key)
        (batch,) = steps.claim(run)
        driver = steps.driver(batch.id)
        wait_until(lambda: isinstance(driver.move(), Tally))
        assert partner.states() == [("pending", 0)] * 40
        assert all(said in each.error for each in partner.rows())
        assert partner.server.connections <= 3

    def test_a_connection_that_was_closed_while_idle_is_made_again(self, partner):
        version = f"4-{int(partner.put('a.csv').stat().st_mtime)}"
        storage = Files(partner.url).storage(Host(), partner.url)
        assert storage.has(f"{partner.url}/a.csv", version)
        partner.server.drop()
        time.sleep(0.5)
        assert storage.has(f"{partner.url}/a.csv", version)

    def test_an_unreadable_file_fails_alone(self, partner):
        partner.put("a.csv").chmod(0)
        partner.put("b.csv")
        partner.pipeline().run()
        assert sorted(partner.states()) == [("done", 0), ("pending", 1)]


@pytest.mark.service
class TestRunners:
    def test_in_task_side_by_side_with_companions_and_urls(self, partner):
        for number in range(6):
            partner.put(f"{number}.csv", b"%d" % number * 300_000)
            partner.put(f"{number}.json" if number else "other.txt", b"%d" % number)

        def check(item):
            with urlopen(item.url) as served:
                assert served.read() == item.path.read_bytes() == item.companions[0].read_bytes() * 300_000

        report = partner.pipeline(InTask(check, jobs=4), ready_when="{stem}.json").run()
        assert report.ok and report.done == 5

    def test_in_task_asks_for_the_login_only_in_the_tasks_own_thread(self, partner):
        class LikeAirflow(Host):
            def login(self, conn_id):
                return super().login(conn_id) if threading.current_thread() is threading.main_thread() else {}

        partner.put("a.csv"), partner.put("b.csv")
        run = own_run()
        assert partner.pipeline(InTask(partner.read, jobs=2)).steps(LikeAirflow(run)).run(run).done == 2

    def test_a_container_has_its_own_login(self, partner, world):
        partner.put("a.csv", b"ok")
        pipeline = partner.pipeline(world.runner())
        assert not pipeline.run().ok
        assert partner.states() == [("pending", 0)] and "BATCHMAP_SOURCE_" in partner.rows()[0].error

        env = {name: value for name, value in os.environ.items() if name.startswith("BATCHMAP_SOURCE_")}
        command = ["batchmap", "exec", "--", "cp", "{path}", str(world.root / "copy")]
        world.cloud_run.add_job("work", command, env=env | {"HOME": os.environ["HOME"]})
        assert pipeline.run().ok and (world.root / "copy").read_bytes() == b"ok"

    def test_the_commands(self, partner, tmp_path):
        def batchmap(*arguments):
            result = CliRunner().invoke(main, arguments, env={"BATCHMAP_LEDGER": partner.ledger})
            assert result.exit_code == 0, result.output
            return result.output

        os.utime(partner.put("x/a.csv"), (time.time() - 600,) * 2)
        run = ["run", "drop", f"{partner.url}/**.csv", "--output", f"{tmp_path}/out/{{relpath}}"]
        batchmap(*run, "--", "cp", "{path}", "{out}")
        assert (tmp_path / "out/x/a.csv").read_bytes() == b"rows"
        assert "Done at" in batchmap("why", "drop", "a.csv")
        batchmap("requeue", "drop", "--yes", f"{partner.url}/x/a.csv")
        assert partner.states() == [("pending", 0)]


DAG = """
from airflow.providers.common.compat.sdk import DAG
from batchmap import Files, InTask, Local, Pipeline, tasks

def size(item):
    return len(item.path.read_bytes())

runners = {{"here": InTask(size, jobs=2), "local": Local(["sh", "-c", 'env > "$1" && cat "$0"', "{{path}}", {env!r}])}}
with DAG("drop", schedule=None):
    for name, runner in runners.items():
        tasks.process(Pipeline(name, source=Files({pattern!r}, conn_id="partner", min_age=0), runner=runner))
"""


@pytest.mark.service
class TestInAirflow:
    @pytest.fixture
    def dag_file(self, partner, tmp_path):
        partner.forget_login()
        partner.put("a.csv")
        partner.put("b.csv")
        pattern = f"sftp://127.0.0.1{partner.drop}/*.csv"
        (tmp_path / "drop.py").write_text(DAG.format(pattern=pattern, env=str(tmp_path / "env")))
        return tmp_path / "drop.py"

    @pytest.fixture
    def connection(self, partner):
        make_key((server := partner.server).key_file, PASSPHRASE)
        extra = {"private_key": server.key_file.read_text(), "private_key_passphrase": PASSPHRASE}
        fields = {"conn_type": "sftp", "host": "127.0.0.1", "port": server.port, "login": server.user}
        return fields | {"extra": extra | {"host_key": server.host_key, "no_host_key_check": False}}

    def test_the_connection_serves_the_task_and_local_and_is_stored_nowhere(
        self, airflow, partner, dag_file, connection, tmp_path
    ):
        airflow.set_connection("partner", connection)
        run = airflow.run(dag_file, env={"BATCHMAP_LEDGER": partner.ledger, "HOME": os.environ["HOME"]})
        assert run.ok, run.log
        assert run.xcom("here.report")["done"] == run.xcom("local.report")["done"] == 2
        kept = b"".join(path.read_bytes() for path in (*tmp_path.glob("ledger.db*"), tmp_path / "env"))
        for secret in (PASSPHRASE, connection["extra"]["private_key"].splitlines()[3]):
            assert secret.encode() not in kept and secret not in run.log

    def test_doctor(self, partner, dag_file, connection, tmp_path):
        def doctor(connection):
            env = {"AIRFLOW_CONN_PARTNER": json.dumps(connection), "AIRFLOW_HOME": str(tmp_path / "airflow")}
            env |= {"BATCHMAP_LEDGER": partner.ledger}
            command = ["batchmap", "doctor", dag_file]
            return subprocess.run(command, env=os.environ | env, capture_output=True, text=True).stdout

        assert f"{partner.drop}/a.csv" in doctor(connection)
        said = " ".join(doctor(connection | {"host": "localhost"}).split())
        assert "is for localhost" in said and "mkdir" not in said and "chmod" not in said
