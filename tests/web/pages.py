"""Asking for pages without a browser, and a small ledger for them to show."""

from html.parser import HTMLParser

from werkzeug import Request
from werkzeug.test import Client

from batchmap.model import Fate, Run
from batchmap.web.app import ROUTES, local_app, respond
from tests.support.books import numbered

CLIPS = "/pipelines/clips"
RUN = Run("scheduled__2026-01-01T00:00:00+00:00", "clips_dag")


def fill(books, run=RUN):
    """gs://b/00000 and 1 are done, 2 and 3 failed, 4 and 5 are running, and 6 waits."""
    books.see(numbered(7), run=run, pattern="gs://b/*")
    done, failed, running = books.claim(run, files_per_job=2, max_jobs_limit=3)
    for batch, fate in ((done, Fate.DONE), (failed, Fate.FAILED)):
        books.work([batch], fate, max_attempts=1)
    books.launch(running)
    return books


def every_route():
    """(method, path) for all of the site's routes."""
    for rule in ROUTES.iter_rules():
        for action in ("requeue", "skip", "undo", "unskip") if "action" in rule.arguments else [None]:
            values = {"name": "clips", "file": "style.css", "action": action}
            path = ROUTES.bind("").build(rule.endpoint, {name: values[name] for name in rule.arguments})
            yield from ((method, path) for method in sorted(rule.methods))


class Html(HTMLParser):
    def __init__(self, response):
        super().__init__()
        self.status = response.status_code
        self.headers = response.headers
        self.elements = []
        self.links = {}
        self._words = []
        self._link = None
        self.feed(response.text)
        self.text = " ".join("".join(self._words).split())

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))
        if tag == "a":
            self._link = (len(self._words), dict(attributes)["href"])

    def handle_endtag(self, tag):
        if tag == "a":
            start, href = self._link
            self.links.setdefault("".join(self._words[start:]), href)

    def handle_data(self, data):
        self._words.append(data)

    def all(self, tag):
        return [attributes for name, attributes in self.elements if name == tag]

    def field(self, name):
        return next(each["value"] for each in self.all("input") if each["name"] == name)

    @property
    def keys(self):
        return sorted(text for text in self.links if text.startswith("gs://"))


class Pages:
    def __init__(self, app):
        self.client = Client(app)

    @classmethod
    def local(cls, ledger_url, **options):
        return cls(local_app(ledger_url, "ada", **options))

    @classmethod
    def seen_by(cls, visitor, ledger_url):
        def app(request):
            return respond(request, visitor, "/", request.path, lambda: (ledger_url, "the test"))

        return cls(Request.application(app))

    def get(self, path, headers=None, **query):
        return Html(self.client.get(path, query_string=query or None, headers=headers))

    def follow(self, page, label):
        return self.get(page.links[label])

    def confirm(self, preview, headers=None, path=None, **form):
        form = {"ticket": preview.field("ticket"), "reason": "new codec"} | form
        address = path or preview.all("form")[0]["action"]
        return Html(self.client.post(address, data=form, headers=headers, follow_redirects=True))
