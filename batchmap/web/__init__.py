"""The web page. Every Airflow process imports `plugin`, so this file imports none of the page's libraries."""

from importlib.util import find_spec

from batchmap.errors import missing_extra


def require_web_extra() -> None:
    if not all(map(find_spec, ("jinja2", "werkzeug"))):
        raise missing_extra("web", "The web page")
