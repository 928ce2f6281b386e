"""Keeping secrets out of the text that is stored and shown. The rule for names extends Airflow's."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from os.path import commonprefix
from pathlib import Path
from urllib.parse import quote, quote_plus, unquote

# Names further variables that hold secrets, and the paths of files that do, one on each line.
MASK_VARIABLE = "BATCHMAP_MASK"
# These count anywhere in a name, with or without a separator.
_SECRET_PART = re.compile(
    "access_?key|api_?key|auth_?header|authorization|bearer|connection_?string|dsn|keyfile_?dict|passphrase"
    "|passwd|password|private_?key|proxies|proxy|secret|service_?account|service_?key|token|webhook_?url"
)
# These count only as a whole name: KUBE_CONFIG_PATH is no secret.
_SECRET_NAME = re.compile(
    "(.*__)?(app_?key|certificate|credential|keytab|kube_?config|oauth|routing_?key|thumbprint|write_?key)"
    "|.+_(pass|pwd)"
)
# A password may hold / and @, but what follows a port is a path.
_URL_PASSWORD = re.compile(r"(://[^/:\s\[]*:)(?!\d+/)((?:(?!://)\S)+)@")
# A line of a file such as .env.
_SETTING = re.compile(r"""^(?:export )?([\w.-]+) *[=:] *["']?(.*?)["']?$""", re.MULTILINE)
# Masking a shorter value would riddle ordinary words.
_SHORTEST = 5
# From this length on, a value under a name such as OPENAI_KEY, or inside a secret's JSON, is one.
_LONG = 16
# Python cuts a long value in its messages, so this much of a secret's start is masked without the rest.
_START = 24
# Airflow's stock password, and a switch such as TOKENIZERS_PARALLELISM=false.
_NO_SECRETS = ("airflow", "false")
# No secret, despite its name: it names the launch's folder, which errors must be able to show.
_LAUNCH_TOKEN = "BATCHMAP_TOKEN"


def secrets_in(env: Mapping[str, str]) -> frozenset[str]:
    return _cached_secrets(tuple(env.items()))


def masked(text: str, secrets: frozenset[str], is_a_tail: bool = False) -> str:
    """Replace each secret by `***`, all in one pass, as one may hold another.

    Cut a text only afterwards. One that has already lost its beginning may start with the end of a secret,
    so with `is_a_tail` that much more is dropped.
    """
    forms = _forms(secrets)
    starts = "|".join(re.escape(form[:_START]) for form in forms)
    kept, end = [], 0
    for found in re.finditer(f"(?={starts})", text) if forms else ():
        if (at := found.start()) >= end:
            kept.append(text[end:at])
        here = [form for form in forms if text.startswith(form[:_START], at)]
        shown = (commonprefix([form, text[at : at + len(form)]]) for form in here)  # noqa: RUF071
        end = max(end, at + max(map(len, shown)))
    text = _URL_PASSWORD.sub(r"\1***@", "***".join([*kept, text[end:]]))
    return text[len(forms[0]) :] if is_a_tail and forms else text


def hidden_in(text: str, redacted: str) -> frozenset[str]:
    """What another masker, such as Airflow's, has replaced by `***`."""
    found = text != redacted and re.fullmatch(
        "(.+?)".join(map(re.escape, redacted.split("***"))), text, re.DOTALL
    )
    return frozenset(each for each in (found.groups() if found else ()) if len(each) >= _SHORTEST)


@lru_cache(maxsize=4)  # A worker masks a line for every file, and its environment seldom changes.
def _cached_secrets(variables: tuple[tuple[str, str], ...]) -> frozenset[str]:
    named = dict(variables).get(MASK_VARIABLE, "").splitlines()
    found = set(_secrets(("secret" if name in named else name, value) for name, value in variables))
    return frozenset(found.union(*(_secrets_of_file(path) for path in named if path.startswith("/"))))


def _secrets_of_file(path: str) -> Iterator[str]:
    with suppress(OSError):  # Then the program cannot read it either, as when it is a sidecar's.
        text = Path(path).read_text("utf-8", errors="replace")
        yield from _secrets([("secret", text)])
        yield from _secrets_inside(dict(_SETTING.findall(text)))


@lru_cache(maxsize=4)
def _forms(secrets: frozenset[str]) -> list[str]:
    """Every spelling of the secrets. Longest first, since one secret may begin another."""
    return sorted({form for secret in secrets for form in _spellings(secret)}, key=len, reverse=True)


def _secrets(variables: Iterable[tuple[str, str]]) -> Iterator[str]:
    for name, value in variables:
        found = [form for _, word in _URL_PASSWORD.findall(value) for form in (word, unquote(word))]
        # A name may be a template's expression, whose braces would hide its ending.
        plain = re.sub(r"\W", "_", name.strip().lower()).rstrip("_")
        is_a_key = plain.endswith("_key") and len(value) >= _LONG and not name.startswith("BATCHMAP_")
        if name != _LAUNCH_TOKEN and (
            is_a_key or _SECRET_PART.search(plain) or _SECRET_NAME.fullmatch(plain)
        ):
            found.append(value.strip())
            with suppress(ValueError, RecursionError):
                found += _secrets_inside(json.loads(value))
        yield from (each for each in found if len(each) >= _SHORTEST and each.lower() not in _NO_SECRETS)


def _secrets_inside(data: object, name: str = "") -> Iterator[str]:
    """A program that parses a secret's JSON shows its parts in another spelling."""
    if isinstance(data, str):
        yield from _secrets([("secret" if len(data) >= _LONG else name, data)])
    elif isinstance(data, dict | list):
        for key, each in data.items() if isinstance(data, dict) else ((name, each) for each in data):
            yield from _secrets_inside(each, key)


def _spellings(secret: str) -> set[str]:
    """As it is, and as an error shows it inside a repr, JSON or a URL."""
    data = secret.encode(errors="replace")
    escaped = (repr(secret)[1:-1], repr(data)[2:-1], json.dumps(secret)[1:-1])
    return {secret, *escaped, quote(data, safe=""), quote_plus(data)}
