"""What someone on call does in the browser, whichever host serves the page."""

import sys
from collections import Counter

from playwright.sync_api import expect

from deployment.settings import AIRFLOW_2
from tests.web.night import KINDS

FIXED_JOB = """
import json, os
from batchmap import worker
with open(os.environ["RECORD"], "a") as record:
    worker.run(lambda item: print(json.dumps(item.key), file=record, flush=True))
"""


def log_in(page, user, password):
    page.locator("input[name=username]").fill(user)
    page.locator("input[name=password]").fill(password)
    page.locator("[type=submit]").click()


def open_from_the_menu(page):
    page.get_by_role("link", name="batchmap").first.click()
    return page if AIRFLOW_2 else page.frame_locator("iframe[title=batchmap]")


def opened_by(link):
    """The tab that a plain click opens."""
    with link.page.context.expect_page() as opened:
        link.click()
    return opened.value


def find_the_kind_of_error(site, night, kind):
    """From the Pipelines page to the story of one file of that kind."""
    videos = site.locator("section", has=site.get_by_role("link", name="videos", exact=True))
    expect(videos).to_contain_text("needs attention")
    videos.get_by_role("link", name="See the failures").click()
    expect(site.locator("section h2")).to_have_text([f"{files} files" for _, files in KINDS.values()])
    expect(site.locator(".gist")).to_contain_text([words for words, _ in KINDS.values()])
    example = site.locator("section", has_text=KINDS[kind][0]).locator("a.key")
    assert example.text_content() in night.keys[kind]
    example.click()
    expect(site.locator(".events .gist")).to_contain_text(KINDS[kind][0])
    expect(site.locator(".events .gist")).not_to_contain_text("--enable")
    expect(site.locator(".events pre")).to_be_hidden()
    site.get_by_text("The whole error").click()
    expect(site.locator(".events pre")).to_be_visible()


def requeue_the_group(site, kind):
    words, files = KINDS[kind]
    site.get_by_role("link", name="Failures", exact=True).click()
    site.locator("section", has_text=words).get_by_role("link", name="Requeue this group").click()
    site.get_by_label("Reason").fill("pads to an even size now")
    site.get_by_role("button", name=f"Requeue {files} files").click()
    expect(site.locator("h1")).to_contain_text(f"Requeued {files} files")


def fail_three(world):
    world.add(2)
    failed = [world.add(script="fail", name=f"tuesday/{name}.mp4")[0] for name in ("a", "b & <c>", "d 100%")]
    assert not world.pipeline(max_attempts=1).run().ok
    assert world.counts() == {"done": 2, "failed": 3}
    return failed


def find_and_requeue(page, failed):
    """`page` is a tab or a frame that shows the overview."""
    page.get_by_role("link", name="clips", exact=True).click()
    page.get_by_role("link", name="Failures", exact=True).click()
    expect(page.locator(".gist")).to_contain_text("moov atom not found")
    page.get_by_role("link", name="3 files").click()
    expect(page.locator("td a.key")).to_have_text(failed[::-1])

    page.get_by_role("link", name=failed[1]).click()
    expect(page.locator(".verdict")).to_contain_text("after 1 attempt")
    expect(page.locator(".events pre")).to_contain_text("moov atom not found")

    page.get_by_role("link", name="Files", exact=True).click()
    page.get_by_label("Name or glob").fill("tuesday/*.mp4")
    page.get_by_role("button", name="Search").click()
    expect(page.locator("main")).to_contain_text("matching tuesday/*.mp4")
    page.get_by_role("link", name="Requeue these").click()
    expect(page.locator(".keys a")).to_have_text(failed)
    page.get_by_label("Reason").fill("fixed the demuxer")
    page.get_by_role("button", name="Requeue 3 files").click()
    expect(page.locator("h1")).to_contain_text("Requeued 3 files")

    page.get_by_role("link", name=failed[2]).click()
    expect(page.locator(".events .requeued")).to_contain_text("fixed the demuxer")


def next_run_does(world, keys):
    """The files stay as they are, since an overwrite would run them anyway. The job is what gets fixed."""
    before = world.handled()
    world.deploy(command=[sys.executable, "-c", FIXED_JOB])
    assert world.pipeline().run().ok
    assert world.handled() - before == Counter(keys)
    assert world.counts() == {"done": 5}
