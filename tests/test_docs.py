"""The manual's examples run, its links lead somewhere, and its copies of the code are current."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import batchmap
from batchmap import tasks
from batchmap.testing.airflow import isolated_environment
from tests.support import api_page
from tests.support.examples import examples, printed_lines

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]


class PageRunner:
    def __init__(self, airflow_home):
        self.env, self.process = isolated_environment(airflow_home), None

    def run(self, page, folder, log):
        self.process = self.process or subprocess.Popen(
            [sys.executable, "-P", ROOT / "tests/support/examples.py"],
            env=self.env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        try:
            print(json.dumps([page, folder, log], default=str), file=self.process.stdin, flush=True)
            return int(self.process.stdout.readline())
        except BaseException:  # After a timeout, the late answer must not pass for the next page's.
            self.stop()
            raise

    def stop(self):
        if process := self.process:
            self.process = None
            with process:
                os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture(scope="module")
def runner(tmp_path_factory):
    runner = PageRunner(tmp_path_factory.mktemp("airflow"))
    yield runner
    runner.stop()


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
@pytest.mark.long
def test_the_examples_run(page, runner, tmp_path):
    (folder := tmp_path / "empty").mkdir()
    exit_code = runner.run(page, folder, tmp_path / "log")
    log = (tmp_path / "log").read_text()
    assert exit_code == 0, log
    assert [line for line in printed_lines(page) if not re.search(line, log)] == [], log


def test_a_page_fails_when_its_example_does(runner, tmp_path):
    (page := tmp_path / "page.md").write_text("```sh\ntouch made\n```\n```python\nopen('missing')\n```\n")
    assert runner.run(page, tmp_path, tmp_path / "log") == 1
    assert (tmp_path / "made").exists() and "FileNotFoundError" in (tmp_path / "log").read_text()


SAFE_MODE = """
```python
from inspect import signature
from pathlib import Path

from airflow.configuration import conf
from airflow.utils.file import might_contain_dag

settings = {"conf": conf} if "conf" in signature(might_contain_dag).parameters else {}
print("Passed over:", [file.name for file in Path().glob("*.py") if not might_contain_dag(str(file), True, **settings)])
```
"""


@pytest.mark.long
def test_airflows_safe_mode_loads_every_dag_as_it_is_printed(runner, tmp_path):
    for page in PAGES:
        for number, example in enumerate(examples(page)):
            if re.search(r"\b(DAG|admin_dag)\(", example.code):
                (tmp_path / f"{page.stem}-{number}.py").write_text(example.code)
    assert list(tmp_path.glob("inspecting-*.py"))
    (tmp_path / "unmarked.py").write_text("from batchmap import tasks\ndag = tasks.admin_dag()\n")
    (page := tmp_path / "page.md").write_text(SAFE_MODE)
    runner.run(page, tmp_path, tmp_path / "log")
    assert "Passed over: ['unmarked.py']" in (tmp_path / "log").read_text()


def test_a_dag_file_that_is_shown_is_the_one_that_a_test_runs():
    tests = "".join(path.read_text() for path in ROOT.glob("tests/**/test_*.py"))
    shown = [each for page in PAGES for each in examples(page) if (each.file or "").startswith("dags/")]
    assert shown
    for example in shown:
        assert example.code == (ROOT / example.file).read_text(), f"Copy {example.file} into its page again."
        assert Path(example.file).name in tests


def test_every_page_reads_whole_without_the_site():
    assert [page.name for page in PAGES if re.search(r"^(--8<--|:::) ", page.read_text(), re.M)] == []


def test_the_api_page_is_current_and_complete():
    text = api_page.PAGE.read_text()
    assert text == api_page.text(), "Run `python -m tests.support.api_page`."
    public = {*batchmap.__all__, *tasks.__all__} - {"Batch", "Item"}  # Those two are only ever returned.
    assert [name for name in public if f"### `{name}`" not in text] == []


def without_blocks(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", without_blocks(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(link, start):
    path, _, anchor = link.partition("#")
    target = start.parent / path if path else start
    return target.exists() and (not anchor or anchor in anchors(target))


def test_every_relative_link_and_anchor_resolves():
    links = [
        (page, link) for page in PAGES for link in re.findall(r"\]\((?!\w+:)(.*?)\)", without_blocks(page))
    ]
    assert links
    assert [(page.name, link) for page, link in links if not leads_somewhere(link, page)] == []


def test_every_page_that_the_code_names_exists():
    files = [path for folder in ("batchmap", "benchmarks", "dags") for path in (ROOT / folder).rglob("*.py")]
    links = {link for path in files for link in re.findall(r"docs/[\w/-]+\.md(?:#[\w-]+)?", path.read_text())}
    assert [link for link in links if not leads_somewhere(link, ROOT / "README.md")] == []


def test_every_module_on_the_architecture_page_exists():
    paths = re.findall(r"`([\w/]+/(?:\w+\.\w+)?)`", (ROOT / "ARCHITECTURE.md").read_text())
    places = (ROOT, ROOT / "batchmap", ROOT / "batchmap/ledger")
    assert paths
    assert [path for path in paths if not any((place / path).exists() for place in places)] == []


def test_every_finding_is_on_the_monitoring_page():
    codes = re.findall(
        r'\(\s*"([\w-]+)",\s+(?:Result|result|")', (ROOT / "batchmap/ledger/queries/health.py").read_text()
    )
    assert codes
    assert [code for code in codes if f"`{code}`" not in (ROOT / "docs/monitoring.md").read_text()] == []


def test_every_page_is_in_the_navigation():
    listed = set(re.findall(r"[\w/-]+\.md", (ROOT / "mkdocs.yml").read_text()))
    assert listed == {str(page.relative_to(ROOT / "docs")) for page in ROOT.glob("docs/**/*.md")}


@pytest.mark.parametrize("name", ["start_on_upload.py", "transcode_then_thumbnail.py"])
def test_a_dag_that_the_manual_offers_for_copying_sets_retries(name):
    assert 'default_args={"retries": 2}' in (ROOT / "dags" / name).read_text()
