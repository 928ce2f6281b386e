"""Running each batch as a process on this machine."""

from __future__ import annotations

import fcntl
import os
import shlex
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

from batchmap.errors import ConfigError
from batchmap.model import Ending, Handle, Outcome
from batchmap.protocol import EXECUTION_VARIABLE, FILES_VARIABLE
from batchmap.protocol.platforms import environment_with
from batchmap.records.checks import Check, Result
from batchmap.runners.base import Runner
from batchmap.runners.invocation import (
    ITEM_PLACEHOLDER,
    Launch,
    checked_arguments,
)
from batchmap.runners.local_job import (
    CANCELLED,
    EXIT_CODE,
    LOCK,
    LOG,
    PID,
    is_locked,
    kill_leftovers,
    tail,
    written_at,
)
from batchmap.storage import parse, refuse_mistyped_scheme
from batchmap.text.braces import has_template, without_templates
from batchmap.text.masking import masked, secrets_in
from batchmap.text.times import Duration
from batchmap.worker.addresses import Output
from batchmap.worker.command import missing_program, wrong_output
from batchmap.worker.placeholders import wrong_placeholder


class Local(Runner):
    """Run a command once for each file, without a shell. Each batch is a process of its own.

    Args:
        command: The program and its arguments, with placeholders such as `{path}`.
        output: Where to publish what the command writes to `{out}`, such as `out/{reldir}/{stem}.webm`.
            With a slash at the end, `{out}` is a folder.
        staging: A folder for manifests and receipts. By default, in the user's state folder.
        env: Added to the command's environment.
        timeout: The longest a batch may run.
        poll_interval: The shortest time between polls.
        launch_grace: How long to look for a launch that a crash interrupted before launching again.
    """

    remote = False
    receipts = True
    longest_poll_interval = 0.2

    def __init__(
        self,
        command: Sequence[object],
        *,
        output: str | os.PathLike[str] | None = None,
        staging: str | os.PathLike[str] | None = None,
        env: Mapping[str, object] | None = None,
        timeout: Duration | None = None,
        poll_interval: Duration = 0.02,
        launch_grace: Duration = 2,
    ) -> None:
        from platformdirs import user_state_path

        self.command = checked_arguments(command, "Local's command")
        self.machine = socket.gethostname()
        if not self.command:
            raise ConfigError("Local's command is empty. Give one such as ['ffprobe', '{path}'].")
        if problem := wrong_placeholder(list(map(without_templates, self.command))):
            raise ConfigError(problem)
        self.output = None if output is None else os.fspath(output)
        # A command or output with a template is checked at the launch, once it is rendered.
        if not any(map(has_template, self.command)) and (problem := wrong_output(self.command, self.output)):
            raise ConfigError(problem)
        if self.output is not None and not has_template(self.output):
            Output(self.output)
        if parse(str(staging)).scheme:
            raise ConfigError(f"staging= is {staging!r}, but Local needs a folder on this machine.")
        refuse_mistyped_scheme(
            str(staging), "staging=", remedy="Local cannot use a bucket, so give a plain path."
        )
        super().__init__(
            staging=str(Path(staging or user_state_path("batchmap")).expanduser().absolute()),
            env=env,
            timeout=timeout,
            poll_interval=poll_interval,
            launch_grace=launch_grace,
        )

    def __repr__(self) -> str:
        return f"Local({self.command[0]!r})"

    @property
    def words(self) -> list[str]:
        return self.command if self.output is None else [*self.command, self.output]

    @property
    def needs_batches_of_one(self) -> bool:
        """The command runs once for each file, so only the environment is shared."""
        return any(ITEM_PLACEHOLDER in value for value in self.env.values())

    def checks(self) -> Iterator[Check]:
        if problem := missing_program(self.command):
            raise ConfigError(
                problem, fix=f"export PATH=FOLDER:$PATH  # With {shlex.quote(self.command[0])}."
            )
        yield Check("job", Result.OK, f"{self.command[0]} is installed here.")

    def room_for_keys(self) -> None:
        return None

    def launch(self, launch: Launch) -> Handle:
        command = [self.rendered(word) for word in self.command]
        template = self.output and self.rendered(self.output)
        if (
            problem := missing_program(command)
            or wrong_placeholder(command)
            or wrong_output(command, template)
        ):
            raise ConfigError(f"Local cannot start. {problem}")
        if template is not None:
            Output(template)
        folder = self._folder(launch.token)
        env = self.environment(replace(launch, reads_manifest=True)) | {EXECUTION_VARIABLE: launch.token}
        inherited = environment_with(launch.login())
        inherited.pop(FILES_VARIABLE, None)
        try:
            with (folder / LOCK).open("w") as lock, (folder / LOG).open("a") as output:
                # The job inherits the lock, so it is held exactly as long as the job lives.
                fcntl.flock(lock, fcntl.LOCK_EX)
                process = subprocess.Popen(
                    [sys.executable, "-P", "-m", "batchmap.runners.local_job", template or "", *command],
                    env=inherited | env,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    pass_fds=[lock.fileno()],
                    start_new_session=True,
                )
        except OSError as error:
            raise ConfigError(f"Local cannot start a job in {folder}: {error.strerror}.") from None
        threading.Thread(target=process.wait, daemon=True).start()  # Leave no zombie.
        return Handle(launch.token)

    def find(self, token: str, sent_at: datetime) -> Handle | None:
        folder = self._folder(token)
        return Handle(token) if is_locked(folder) or (folder / PID).exists() else None

    def handle_of(self, owner: str) -> Handle:
        return Handle(owner)

    def poll(self, handle: Handle) -> Ending | None:
        folder = self._folder(handle.name)
        # In this order, so that a job that dies in between has its leftovers killed before it counts as ended.
        is_live = is_locked(folder) and not (folder / EXIT_CODE).exists()
        if kill_leftovers(folder) or is_live:
            return None
        if not (folder / LOCK).exists():
            return Ending(Outcome.UNKNOWN, f"The job's folder {folder} has been removed.")
        code, output = tail(folder / EXIT_CODE), tail(folder / LOG)
        output = masked(output, secrets_in(os.environ) | self.known_secrets())
        ended = partial(Ending, output=output, at=written_at(folder / EXIT_CODE))
        if code == "0":
            return ended(Outcome.SUCCEEDED)
        if (folder / CANCELLED).exists():
            return ended(Outcome.CANCELLED, "The job was cancelled.")
        if not (folder / PID).exists():
            return Ending(Outcome.NEVER_STARTED, f"The job never started. {output}".strip())
        return ended(Outcome.FAILED, f"The job exited with code {code}." if code else "The job was killed.")

    def cancel(self, handle: Handle) -> bool:
        folder = self._folder(handle.name)
        # The job watches for this file. Its age tells `poll` when to stop waiting for the job to end itself.
        with suppress(FileNotFoundError, FileExistsError):
            if is_locked(folder):
                (folder / CANCELLED).touch(exist_ok=False)
        return True

    def _stray_placeholder(self, name: str, launch: Launch) -> str:
        return "Put placeholders in the command, or have the program read BATCHMAP_KEY."

    def _folder(self, token: str) -> Path:
        folder = Path(self.staging, token)
        if self.machine != socket.gethostname() and not folder.exists():
            raise ConfigError(
                f"This Local job was started on {self.machine}, whose staging= folder is not visible here. "
                "Run the pipeline on that machine, or use a cloud runner."
            )
        return folder

    def _arguments(self) -> dict[str, Any]:
        return {"program": self.command[0], "machine": self.machine}

    @classmethod
    def _from_arguments(cls, arguments: dict[str, Any]) -> Local:
        machine = arguments.pop("machine")
        runner = cls([arguments.pop("program")], **arguments)
        runner.machine = machine
        return runner
