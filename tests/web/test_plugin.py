"""The plugin in the installed Airflow's own server."""

import contextlib
import re
import subprocess
import sys
from urllib.parse import quote, unquote, urlencode, urljoin, urlsplit

import pytest
from playwright.sync_api import expect
from sqlalchemy.engine import make_url

from batchmap import Ledger
from batchmap.model import Run
from batchmap.selection import Selection
from batchmap.testing import AirflowHome, FakeCloudRun
from batchmap.testing.airflow import isolated_environment
from deployment.api import direct_session
from deployment.settings import AIRFLOW_2
from tests.support.books import Books
from tests.web import on_call
from tests.web.airflow_server import AirflowServer
from tests.web.night import JAPANESE, Night
from tests.web.on_call import fail_three, find_and_requeue, next_run_does, open_from_the_menu, opened_by
from tests.web.pages import RUN, Html, every_route, fill
from tests.web.phone import PHONE, cut_off, reach_by_keyboard

pytestmark = pytest.mark.service

LOAD_PLUGINS = """
import sys
from airflow import plugins_manager
plugins_manager.ensure_plugins_loaded()
print("loaded", *sorted(name for name in sys.modules if name.startswith("batchmap")))
sys.modules["batchmap.web.app"] = None  # As if a library were broken.
(info,) = [each for each in plugins_manager.get_plugin_info() if each["name"] == "batchmap"]
print("mounted", info["flask_blueprints"] + info.get("fastapi_apps", []))
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with AirflowServer(tmp_path_factory.mktemp("airflow")).running() as running:
        yield running


@contextlib.contextmanager
def connection_to(server, ledger_url):
    """The connection is in Airflow's database, where tasks find it too."""
    admin, url = server.api("admin"), make_url(ledger_url)
    connection = {"conn_type": "sqlite", "host": url.database}
    if url.host:
        connection = {"conn_type": "postgres", "host": url.host, "port": url.port, "schema": url.database}
        connection |= {"login": url.username, "password": url.password or ""}
    admin.request("POST", "/connections", json=connection | {"connection_id": "batchmap_ledger"})
    with Ledger(ledger_url) as ledger:
        yield ledger
    admin.request("DELETE", "/connections/batchmap_ledger")


@pytest.fixture
def connected(server, world):
    with connection_to(server, world.ledger_url) as ledger:
        yield ledger


def ask(server, user, path, form=None):
    session = server.api(user)._session
    url = f"{server.url}/batchmap{path}"
    return Html(session.post(url, form) if form else session.get(url, allow_redirects=False))


def test_loading_the_plugin_imports_none_of_the_page_and_survives_a_broken_one(server):
    env = isolated_environment(server.home)
    ran = subprocess.run([sys.executable, "-c", LOAD_PLUGINS], env=env, capture_output=True, text=True)
    loaded = re.search("^loaded (.*)", ran.stdout, re.MULTILINE)[1].split()
    web = {"batchmap.web", "batchmap.web.plugin"}
    assert web <= set(loaded) <= {*web, "batchmap", "batchmap.errors", "batchmap.provider"}
    assert "mounted []" in ran.stdout


def test_without_a_ledger_the_page_names_the_connection(server):
    page = ask(server, "admin", "/")
    assert (page.status, "Create the Airflow connection batchmap_ledger" in page.text) == (503, True)


@pytest.mark.parametrize("headers", [{}, {"Accept": "text/html"}, {"Cookie": "_token=stale; session=stale"}])
def test_every_route_refuses_without_a_login(server, connected, headers):
    fill(Books(connected))
    routes = [*every_route(), ("GET", "/docs"), ("GET", "/openapi.json")]
    assert {("GET", "/"), ("GET", "/static/style.css"), ("POST", "/pipelines/clips/requeue")} < set(routes)
    for method, path in routes:
        with direct_session() as session:
            url = f"{server.url}/batchmap{path}"
            answer = session.request(method, url, headers=headers, allow_redirects=False)
        if answer.is_redirect:
            assert urlsplit(answer.headers["Location"]).path.rstrip("/").endswith("/login"), (method, path)
        else:
            assert answer.status_code in (401, 403), (method, path)


def test_a_viewer_reads_and_only_an_admin_requeues(server, connected):
    books = fill(Books(connected))
    requeue = "/pipelines/clips/requeue"
    for method, path in every_route():
        if method == "GET":
            query = urlencode({"key": "gs://b/00002", "id": RUN.id})
            allowed = not path.endswith(("/requeue", "/skip", "/undo", "/unskip"))
            assert ask(server, "viewer", f"{path}?{query}").status == (200 if allowed else 403), path
    form = {"ticket": ask(server, "admin", f"{requeue}?state=failed").field("ticket"), "reason": "réparé"}
    refusal = ask(server, "viewer", requeue, form)
    assert (refusal.status, "the right to edit clips_dag" in refusal.text) == (403, True)
    assert ask(server, "admin", requeue, form | {"ticket": ""}).status == 403
    assert books.counts()["failed"] == 2

    assert "Requeued 2 files" in ask(server, "admin", requeue, form).text
    event = connected.why("clips", "00002").chapters[0].events[-1]
    assert (event.kind, event.actor, event.detail) == ("requeued", "admin", "réparé")


def test_a_pipeline_may_have_a_name_in_any_script(server, connected):
    fill(Books(connected, "動画"))
    link = ask(server, "viewer", "/").links["動画"]
    assert "2 failed" in Html(server.api("viewer")._session.get(urljoin(server.url, link))).text


if AIRFLOW_2:  # Airflow 3's default auth manager has no rights to single DAGs.

    def test_rights_to_one_dag_reach_only_its_pipeline(server, connected):
        for name, run in {"clips": RUN, "theirs": Run("r", "their_dag"), "no_dag": Run("r")}.items():
            fill(Books(connected, name), run)
        assert {"clips", "theirs", "no_dag"} & set(ask(server, "clipper", "/").links) == {"clips"}
        assert ask(server, "clipper", "/pipelines/clips/requeue?state=failed").status == 200
        assert ask(server, "clipper", "/pipelines/theirs").status == 404


def visit(page, server, user, path):
    page.goto(server.url + path)
    on_call.log_in(page, user, server.password)


def test_an_admin_requeues_three_failed_files_in_chromium(server, connected, world, page):
    failed = fail_three(world)
    visit(page, server, "admin", "/")
    site = open_from_the_menu(page)
    find_and_requeue(site, failed)
    expect(site.locator(".events .requeued")).to_contain_text("Requeued by admin")
    next_run_does(world, failed)

    # The login ends between a preview and its confirmation.
    site.get_by_role("link", name="Files", exact=True).click()
    site.get_by_role("link", name="Requeue these").click()
    site.get_by_role("link", name="Preview for every file").click()
    site.get_by_label("Reason").fill("new codec")
    page.context.clear_cookies()
    site.get_by_role("button", name="Requeue 5 files").click()
    expect(site.get_by_role("alert")).to_contain_text("Nothing was changed")
    site.get_by_role("link", name="Log in").click()
    on_call.log_in(page, "admin", server.password)
    expect(page.locator("h1")).to_contain_text("Would requeue 5 files")
    assert world.counts() == {"done": 5}


RETRIED_DAG = """
from pathlib import Path

from airflow.providers.common.compat.sdk import DAG

from batchmap import Files, InTask, Pipeline, tasks


def flaky(item):
    if not (mark := Path({mark!r})).exists():
        mark.touch()
        raise OSError("The disk was busy")


with DAG("retried", schedule=None, default_args={{"retries": 1, "retry_delay": 0}}):
    tasks.process(Pipeline("retried", source=Files({folder!r}), runner=InTask(flaky)))
"""


def write_log(server, run, task, attempt, text):
    """dag.test() keeps no logs, and for a missing one the server would go and ask the worker."""
    folder = server.home / f"logs/dag_id={run.dag_id}/run_id={run.run_id}/task_id={task.task_id}"
    folder /= f"map_index={task.map_index}" if task.map_index >= 0 else ""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"attempt={attempt}.log").write_text(f"{text}\n")


def test_each_attempt_links_to_the_log_of_its_own_try(server, connected, world, login, new_page):
    world.add(name="a.mp4")
    dag = server.home / "dags" / "retried.py"
    dag.parent.mkdir(exist_ok=True)
    dag.write_text(RETRIED_DAG.format(mark=str(world.root / "mark"), folder=str(world.folder)))
    with AirflowHome(server.home) as airflow:
        run = airflow.run(dag)
    assert run.ok, run.log
    (task,) = (each for each in run.tasks if each.map_index == 0)
    for attempt in (1, 2):
        write_log(server, run, task, attempt, f"The words of try {attempt}")

    page = new_page(storage_state=login)
    page.goto(f"{server.url}/batchmap/pipelines/retried/file?key=a.mp4")
    first, second = page.get_by_role("link", name="Task log").all()
    if (
        AIRFLOW_2
    ):  # An earlier try's comes as a file. The grid cannot show two, as dag.test() records only one.
        file = page.request.get(urljoin(server.url, first.get_attribute("href"))).text()
        assert ("The words of try 1" in file, "try 2" in file) == (True, False)
        assert "tab=logs" in second.get_attribute("href")
    else:
        expect(opened_by(first).get_by_text("The words of try 1")).to_be_visible()
        expect(opened_by(second).get_by_text("The words of try 2")).to_be_visible()


def test_a_viewer_follows_a_link_through_the_login_and_has_the_menu_entry(server, connected, page):
    fill(Books(connected))
    visit(page, server, "viewer", "/batchmap/pipelines/clips/file?key=00002")
    expect(page.locator(".verdict")).to_contain_text("after 1 attempt")
    page.get_by_role("link", name="Back to Airflow").click()
    page.wait_for_url(lambda url: "batchmap" not in url)
    expect(open_from_the_menu(page).get_by_role("link", name="2 failed")).to_be_visible()


@pytest.mark.parametrize("cookie", ["", "_token=stale; session=stale"])
@pytest.mark.parametrize(("method", "place"), [("POST", "document"), ("GET", "iframe")])
def test_an_ended_login_gets_a_page(server, cookie, method, place):
    headers = {"Accept": "text/html", "Cookie": cookie, "Sec-Fetch-Dest": place}
    with direct_session() as session:
        page = Html(session.request(method, f"{server.url}/batchmap/pipelines/clips/skip", headers=headers))
    assert (page.status, "Your login has ended" in page.text) == (401, True)


@pytest.fixture(scope="class")
def night(server, postgres, tmp_path_factory):
    url = postgres.create_database()
    with FakeCloudRun() as cloud_run, connection_to(server, url) as ledger:
        night = Night(tmp_path_factory.mktemp("night"), cloud_run, url)
        with AirflowHome(server.home) as airflow:
            night.run = airflow.run(night.write_dag(server.home / "dags"))
        for task in night.run.tasks:
            write_log(server, night.run, task, 1, f"The log of {task.task_id} number {task.map_index}")
        night.run_the_others()
        night.ledger = ledger
        assert ledger.counts("videos")["failed"] == 40, night.run.log
        yield night


@pytest.fixture(scope="module")
def login(server, browser):
    with contextlib.closing(browser.new_context()) as context:
        visit(page := context.new_page(), server, "admin", "/batchmap/")
        expect(page.get_by_role("link", name="Back to Airflow")).to_be_visible()
        return context.storage_state()


class TestABadNight:
    """One ledger on PostgreSQL, one DAG run and one login serve all of these."""

    @pytest.fixture
    def page(self, night, login, new_page):
        return new_page(storage_state=login, viewport={"width": 2200, "height": 1000})

    def test_unhealthy_pipelines_are_flagged_and_come_first(self, server, page):
        page.goto(f"{server.url}/batchmap/")
        expect(page.locator("h1")).to_have_text("3 of 4 pipelines need attention")
        expect(page.locator("h2")).to_have_text(["uploads", "thumbnails", "videos", "archive"])
        uploads, thumbnails, _, archive = page.locator("section").all()
        expect(uploads.locator(".notice.bad")).to_contain_text("The discovery did not complete")
        expect(thumbnails.locator(".notice")).to_contain_text("40 files")
        expect(archive.locator(".notice")).to_have_count(0)
        thumbnails.get_by_role("link", name="See the failures").click()
        expect(page.locator(".gist")).to_contain_text("ValueError: moov atom not found")

    def test_a_name_is_found_as_people_type_it_and_can_always_be_asked_about(self, server, page, night):
        def search(text):
            page.goto(f"{server.url}/batchmap/")
            page.get_by_label("Find a file in videos").fill(text)
            page.keyboard.press("Enter")
            return page.locator("td a.key")

        expect(search("[1080p]")).to_have_text([night.keys["good"][0]])
        expect(search(JAPANESE)).to_have_text([night.keys["good"][1]])
        expect(search("notes.MP4")).to_have_text([night.keys["good"][2]])
        page.get_by_role("link", name="Ask what became of").click()
        expect(page.locator("h1")).to_have_text("notes.MP4")
        expect(page.locator(".verdict")).to_contain_text("The ledger has no file of that name")
        page.get_by_label("Ask about another").fill("meeting notes.mp4")
        page.keyboard.press("Enter")
        expect(page.locator(".verdict")).to_contain_text("Done at")

    def test_a_dag_run_and_its_task_lead_to_their_files_and_back(self, server, page, night):
        def files_of(task_id, map_index=-1):
            """As Airflow's own pages link to them."""
            dag, run = night.run.dag_id, night.run.run_id
            if AIRFLOW_2:
                mapped = {"map_index": map_index} if map_index >= 0 else {}
                query = {"dag_run_id": run, "task_id": task_id or "videos.report", "tab": "details"} | mapped
                page.goto(f"{server.url}/dags/{dag}/grid?{urlencode(query)}")
            else:
                task = f"/tasks/{task_id}/mapped/{map_index}" if task_id else ""
                page.goto(f"{server.url}/dags/{dag}/runs/{quote(run)}{task}")
            page.get_by_role("link", name="Files", exact=True).click()
            return page if AIRFLOW_2 else page.frame_locator("iframe[title=Files]")

        expect(files_of(None).locator("h1")).to_have_text("48 files")
        site = files_of("videos.run_batch", 1)
        expect(site.locator("h1")).to_have_text("24 files")
        of_the_task = site.locator("td a.key").all_text_contents()

        site.get_by_role("link", name="The run's jobs").click()
        with opened_by(site.get_by_role("link", name="DAG run")) as tab:
            assert night.run.run_id in unquote(tab.url)
        # The console itself is out of reach, so the browser is given a page in its place.
        page.context.route(re.compile("^https://"), lambda route: route.fulfill(body="console"))
        console = opened_by(site.get_by_role("link", name="Logs", exact=True).first)
        expect(console.locator("body")).to_have_text("console")
        assert any(each.short_name in console.url for each in night.cloud_run.executions)
        site.get_by_role("link", name="24 files").last.click()
        expect(site.locator("td a.key")).to_have_text(of_the_task)

    def test_every_view_can_be_read_on_a_phone_by_touch_and_keyboard(self, server, night, login, new_page):
        page = new_page(storage_state=login, **PHONE)
        page.goto(f"{server.url}/batchmap/")
        taps = ["uploads", "See the runs", ".key >> nth=0", "batchmap", "videos", "Runs", night.run.run_id]
        taps += ["24 files", "Failures", "24 files", night.keys["cut"][0], "Requeue…"]
        for label in taps:
            for summary in page.locator("summary").all():
                summary.tap()
            assert cut_off(page) == [], page.url
            link = (
                page.locator(f"a{label}")
                if label[0] == "."
                else page.get_by_role("link", name=label, exact=True)
            )
            with page.expect_navigation():
                link.first.tap()
        assert cut_off(page) == [], page.url

        page.goto(f"{server.url}/batchmap/")
        for label in ("uploads", "See the runs"):
            with page.expect_navigation():
                reach_by_keyboard(page, label)
        expect(page.locator("tbody tr").first).to_contain_text("does not exist")

    def test_someone_on_call_finds_the_error_and_its_log_and_requeues_that_group(self, server, page, night):
        page.goto(f"{server.url}/")
        site = open_from_the_menu(page)
        on_call.find_the_kind_of_error(site, night, "odd")
        (event,) = night.ledger.why("videos", site.locator("h1").text_content()).chapters[0].events[1:]
        with opened_by(site.get_by_role("link", name="Task log")) as log:
            expect(
                log.get_by_text(f"The log of videos.run_batch number {event.execution.map_index}")
            ).to_be_visible()

        on_call.requeue_the_group(site, "odd")
        waiting = night.ledger.export("videos", Selection(states=("pending",)))
        assert sorted(item.key for item in waiting) == sorted(night.keys["odd"])
        assert [group.files for group in night.ledger.failures("videos")] == [24, 6]
