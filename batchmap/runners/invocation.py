"""What a launch gives its job: the command and the environment variables."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise, takewhile
from typing import ClassVar, NamedTuple

from batchmap.errors import BatchmapError, ConfigError
from batchmap.host import Host
from batchmap.model import Item
from batchmap.protocol import FILES_VARIABLE, MANIFEST_VARIABLE, TOKEN_VARIABLE
from batchmap.text import count
from batchmap.text.braces import Pair, expressions_in, has_template, pairs_in, rewritten, without_templates

ITEM_PLACEHOLDER = "{item}"
JOINED = "{keys}"
SPREAD = "{keys...}"
# What people write between braces when they mean `{keys...}`.
_LIKE_SPREAD = re.compile(r" *(?:(?:\*|\.+)keys|keys *[.*]|\w+ *(?:\.{2,}|…)) *", re.IGNORECASE)
# Before a brace, these make it a variable of the shell or of ffmpeg, or escape it.
_NOT_OURS = ("$", "%", "\\")
_SCRIPT_OPTION = re.compile("-[a-z]{0,3}c")
_SHELL_OPTION = re.compile(r"[-+][-a-z]*|pipefail|errexit|nounset")
_SHELL = re.compile(r"(.*/)?(ba|da|a|z|k)?sh")
# Cloud Run's limit for one value, and the lowest among the runners.
LONGEST_ENV_VALUE = 32_768
OWN_VARIABLES = (MANIFEST_VARIABLE, FILES_VARIABLE, TOKEN_VARIABLE)
_EXEC = re.compile(r"\bbatchmap exec\b")


@dataclass(frozen=True)
class Launch:
    token: str
    manifest_uri: str
    items: Sequence[Item]
    # Whether the job is known to read the manifest, so that it can do without `BATCHMAP_FILES`.
    reads_manifest: bool = True
    # The source's login. Only a job on this machine may get it: a platform would store and show it.
    login: Callable[[], Mapping[str, str]] = dict

    def allow_leaving_out_files(self) -> None:
        """Raise unless the job can learn its files without the variable."""
        if not self.reads_manifest:
            raise ConfigError(
                f"This batch of {count(len(self.items), 'file')} does not fit in {FILES_VARIABLE}, and the job "
                "is not known to read the manifest. Lower files_per_job, shorten the runner's args= and "
                "env=, or set receipts=True on the runner if the job uses batchmap's worker."
            )

    def fill(self, text: str) -> str:
        """Put the batch's one item wherever an argument or a variable says `{item}`, and its keys for `{keys}`."""
        from batchmap.worker.placeholders import substitute

        def value(name: str) -> str:
            if name == "keys":
                return ",".join(item.key for item in self.items)
            if len(self.items) != 1:
                raise ConfigError(
                    f"args= or env= names {ITEM_PLACEHOLDER}, but this batch has {len(self.items)} items. "
                    "Set files_per_job=1 on the Pipeline."
                )
            return self.items[0].key

        return substitute(rewritten(text, _unescaped_spread), ["item", "keys"], value)


class KeysUse(NamedTuple):
    """Where a runner's arguments and variables hold `{keys}` or `{keys...}`, outside templates. False if nowhere."""

    words: Sequence[str]
    values: Sequence[str]

    def __bool__(self) -> bool:
        return bool(self.joined or self.spreads)

    @property
    def joined(self) -> list[str]:
        return [text for text in (*self.words, *self.values) if _uses_keys(text)]

    @property
    def spreads(self) -> int:
        return self.words.count(SPREAD)

    def check(self, *, task_per_file: bool, runs_for_each_file: bool) -> None:
        if self and (task_per_file or runs_for_each_file):
            culprit = "task_per_file=True" if task_per_file else "batchmap exec"
            raise ConfigError(
                f"{JOINED} and {SPREAD} are the whole batch, so with {culprit} it would be processed once for "
                "each file. Use one or the other. For a job to each file, set files_per_job=1."
            )
        if not runs_for_each_file:  # `batchmap exec` checks its own placeholders.
            _refuse_guesses([*(word for word in self.words if word != SPREAD), *self.values])
        if any(script != JOINED and _uses_keys(script) for script in _scripts(self.words)):
            raise ConfigError(
                f"{JOINED} is inside a script, where a file's name could run as code. Pass it in env=, "
                "such as {'FILES': '{keys}'}, and have the script read that variable."
            )

    def obstacle(self, key: str) -> str | None:
        """Why the program would misread this key."""
        if "," in key and self.joined:
            return (
                f"Its name holds a comma, so it cannot go in {JOINED}. Rename it, or use {SPREAD} in args=."
            )
        options = takewhile(lambda word: word != "--", self.words)
        if key.startswith("-") and any(word.startswith((JOINED, SPREAD)) for word in options):
            return "It starts with a dash, so it would pass for an option. Put '--' before the keys in args=."
        return None


class Invocation:
    """The part of a `Runner` that fills in templates and placeholders, and knows how many keys fit."""

    most_arguments: ClassVar[int | None] = None
    # Whether its settings may hold `{keys}` and `{keys...}`.
    takes_keys: ClassVar[bool] = False
    host = Host()

    def __init__(self, env: Mapping[str, object] | None) -> None:
        self.env = _checked_env(env or {})

    @property
    def _runs_for_each_file(self) -> bool:
        """Only `batchmap exec` fills in a placeholder such as {path}, so it must be the job's entrypoint."""
        return self._names_exec or any(
            _has_placeholder(word.replace(ITEM_PLACEHOLDER, "")) for word in self.words
        )

    @property
    def _names_exec(self) -> bool:
        return bool(_EXEC.search(" ".join(self.words)))

    @property
    def words(self) -> list[str]:
        """The command and its arguments, as written."""
        return []

    @property
    def _settings(self) -> list[str]:
        """All that may hold a template or a placeholder."""
        return [*self.words, *self.env.values()]

    @property
    def needs_batches_of_one(self) -> bool:
        return any(ITEM_PLACEHOLDER in text for text in self._settings)

    def room_for_keys(self) -> int | None:
        """A batch fits in `BATCHMAP_FILES` if the `key_cost` of its keys adds up to no more. None is no limit."""
        rooms = [
            # Half is left for what the templates become.
            (LONGEST_ENV_VALUE - len(text.encode()))
            // (text.count(JOINED) * (2 if has_template(text) else 1))
            for text in self._settings
            if JOINED in text
        ]
        return max(min([LONGEST_ENV_VALUE - len("[]"), *rooms]), 0)

    @property
    def keys_use(self) -> KeysUse:
        settings = (self.words, self.env.values()) if self.takes_keys else ((), ())
        return KeysUse(*(list(map(without_templates, each)) for each in settings))

    def most_keys(self) -> int | None:
        """How many fit in the arguments."""
        if not (self.most_arguments and (spreads := self.keys_use.spreads)):
            return None
        return max((self.most_arguments - len(self.words)) // spreads + 1, 1)

    def unfit_keys(self, keys: Sequence[str]) -> dict[str, str]:
        """Those that `{keys}` or `{keys...}` cannot bring to the job as they are, each with the reason."""
        from batchmap.protocol.staging import key_cost

        if not (use := self.keys_use):
            return {}
        room = self.room_for_keys()

        def reason(key: str) -> str | None:
            if room is not None and key_cost(key) > room:
                return "Its name is too long for the job, even alone. Rename it, or shorten args= and env=."
            if syntax := self._rewritten_in(key):
                return f"Its name holds {syntax}, which the service may rewrite on its way to the job. Rename it."
            return use.obstacle(key)

        return {key: why for key in keys if (why := reason(key))}

    def _rewritten_in(self, key: str) -> str | None:
        """The part of the key, if any, that the service would take for syntax of its own."""
        return None

    def environment(self, launch: Launch) -> dict[str, str]:
        from batchmap.protocol.staging import files_value

        env = {name: self._filled(value, launch) for name, value in self.env.items()}
        env |= {MANIFEST_VARIABLE: launch.manifest_uri, TOKEN_VARIABLE: launch.token}
        files = files_value([item.key for item in launch.items])
        if len(files) <= LONGEST_ENV_VALUE:
            return env | {FILES_VARIABLE: files}
        launch.allow_leaving_out_files()
        return env

    def command_for(self, launch: Launch) -> list[str]:
        """The command and its arguments, as this launch's job gets them."""
        if not self._names_exec:
            keys = [item.key for item in launch.items]
            filled = (keys if word == SPREAD else [self._filled(word, launch)] for word in self.words)
            return [word for words in filled for word in words]

        def only_item(pair: Pair) -> str | None:
            is_item = pair.inside == "item" and pair.before not in _NOT_OURS
            return pair.filled(launch.fill(ITEM_PLACEHOLDER)) if is_item else None

        # The other placeholders and the escapes are for the worker, which checks them itself.
        return [rewritten(self.rendered(word), only_item) for word in self.words]

    def _filled(self, setting: str, launch: Launch) -> str:
        from batchmap.worker.placeholders import lookalikes

        for text, name in lookalikes(without_templates(setting)):
            is_known = text == ITEM_PLACEHOLDER or (text == JOINED and self.takes_keys)
            if not is_known and (remedy := self._stray_placeholder(name, launch)):
                raise ConfigError(
                    f"args= or env= holds {text}, which would reach the job as that text. {remedy} "
                    f"If the braces are meant for the program, write \\{text}."
                )
        return launch.fill(self.rendered(setting))

    def _stray_placeholder(self, name: str, launch: Launch) -> str | None:
        """What to do about something that looks like a placeholder, or None if it may pass."""
        from batchmap.worker.placeholders import NAMES, is_spelt_like

        is_the_workers = name != "item" and name in NAMES
        if is_spelt_like(name, ["item"]) and not is_the_workers:
            return f"Write {ITEM_PLACEHOLDER}."
        # The job needs no placeholder to find its files, so the braces may be its own.
        if launch.reads_manifest:
            return None
        remedy = f"The placeholders there are {ITEM_PLACEHOLDER}, {JOINED} and {SPREAD}."
        return remedy + " If it is for batchmap's worker, set receipts=True." * is_the_workers

    def rendered(self, setting: str) -> str:
        """For a launch. Fill in items only afterwards, so that no file's name is taken for a template."""
        if not has_template(setting):
            return _without_nul(setting)
        # Within a block, an expression may mean nothing by itself.
        parts = expressions_in(setting) if self._is_output(setting) and "{%" not in setting else []
        try:
            text, *values = map(self.host.render_setting, (setting, *parts))
        except ConfigError as error:
            raise ConfigError(
                f"{error} A runner's command, args= and env= are Airflow templates. If the braces are meant "
                "for the program, put them between {% raw %} and {% endraw %}."
            ) from None
        for part, value in zip(parts, values, strict=True):
            if not value.strip():
                raise ConfigError(
                    f"In the output {setting!r}, {part} came out empty, so outputs would go to the wrong "
                    "place. Give it a value."
                )
        return _without_nul(text)

    def _is_output(self, setting: str) -> bool:
        """Whether it is `Local`'s `output=`, or the `--output` of `batchmap exec`."""
        is_option = setting.startswith("--output=") or ("--output", setting) in pairwise(self.words)
        return setting == getattr(self, "output", None) or (is_option and _has_placeholder(setting))

    def environment_values(self) -> dict[str, str]:
        """The rendered variables, for `secrets_in`. A value that cannot be rendered here stays as written.

        Each expression is there too, named by its own text, so `{{ conn.db.password }}` is a secret anywhere.
        """
        values = self.env | {each: each for setting in self._settings for each in expressions_in(setting)}
        for name, value in values.items():
            with suppress(BatchmapError):
                values[name] = self.rendered(value)
        return {name: value for name, value in values.items() if name in self.env or name != value}


def checked_arguments(arguments: Sequence[object], setting: str) -> list[str]:
    if isinstance(arguments, str | Mapping | set):
        raise ConfigError(f"{setting} must be a list, such as ['ffprobe', '{{path}}']: no shell splits it.")
    for each in (given := list(arguments)):
        if isinstance(each, bytes | list | tuple | set | dict | None):
            what = "None" if each is None else f"a {type(each).__name__}"
            raise ConfigError(
                f"{setting} holds {what}, which the program would get in Python's spelling. "
                "Give text for each argument, or leave it out."
            )
    return list(map(str, given))


def _without_nul(text: str) -> str:
    if "\0" in text:
        raise ConfigError(
            "The command, args= or env= holds a NUL character, which no program can be given. Remove it."
        )
    return text


def _scripts(words: Sequence[str]) -> Iterator[str]:
    """The words that an interpreter may run. With no program named first, the image's entrypoint may be a shell."""
    yield from (word for option, word in pairwise(words) if _SCRIPT_OPTION.fullmatch(option))
    for start in (0, *(position for position, word in enumerate(words, 1) if _SHELL.fullmatch(word))):
        options = list(takewhile(_SHELL_OPTION.fullmatch, words[start:]))
        if any(re.fullmatch("-[a-z]*c[a-z]*", each) for each in options):
            yield from words[start + len(options) :][:1]


def _unescaped_spread(pair: Pair) -> str | None:
    """`substitute` drops the backslash only before the worker's placeholders, so it would stay before these."""
    return pair.prefix + pair.text if pair.before == "\\" and _LIKE_SPREAD.fullmatch(pair.inside) else None


def _refuse_guesses(texts: Iterable[str]) -> None:
    for pair in (pair for text in texts for pair in pairs_in(text) if pair.before not in _NOT_OURS):
        is_about_keys = pair.inside.strip(" ").lower() == "keys" or _LIKE_SPREAD.fullmatch(pair.inside)
        if is_about_keys and (found := f"{{{pair.inside}}}") != JOINED:
            raise ConfigError(
                f"args= or env= holds {found} where it would reach the job as that text. Write {JOINED} for the "
                f"keys joined by commas, or {SPREAD} as a whole argument for one argument each. "
                f"If the braces are meant for the program, write \\{found}."
            )


# Most settings hold no placeholder, and then parsing a DAG file does without the worker's module.
def _has_placeholder(text: str) -> bool:
    if "{" not in text:
        return False
    from batchmap.worker.placeholders import has_placeholder

    return has_placeholder(text)


def _uses_keys(text: str) -> bool:
    if JOINED not in text:
        return False
    from batchmap.worker.placeholders import uses

    return uses(text, "keys")


def _checked_env(env: Mapping[str, object]) -> dict[str, str]:
    if not isinstance(env, Mapping):
        raise ConfigError("env= must be a dict of names and values, such as {'SECRET_NAME': 'api-key'}.")
    for name, value in env.items():
        if name in OWN_VARIABLES:
            raise ConfigError(f"env= sets {name}, which batchmap sets itself. Choose another name.")
        if not re.fullmatch("[^=\0]+", str(name)):
            raise ConfigError(
                f"env= has the name {name!r}. Write {{'NAME': 'value'}}, with no = in the name."
            )
        if not isinstance(value, str | int | float) and not hasattr(value, "__fspath__"):
            raise ConfigError(
                f"env= gives {name} a {type(value).__name__}. Give one text value for all jobs."
            )
    return {name: str(value) for name, value in env.items()}
