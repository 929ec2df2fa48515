"""Runs a step's commands, up to a deadline."""

import os
import shlex
import signal
import subprocess
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile

ROOT = Path(__file__).parents[2]


class BenchmarkError(Exception):
    """Its message is one line for the user."""


@dataclass
class Shell:
    log: Path
    """Every command is added to this file, with all that it prints."""
    environment: Mapping[str, str]
    deadline: float
    """By `time.monotonic`."""
    stdout: str = ""
    """What the last command printed, even if it failed or was stopped."""
    status: int = 0
    """The exit status of the last command that ended."""

    def run(self, *command: object, check: bool = True, **variables: str) -> str:
        """Returns its standard output. Past the deadline, it is killed with its children."""
        arguments = list(map(str, command))
        with self.log.open("ab", buffering=0) as log, TemporaryFile() as stdout:
            log.write(f"\n$ {shlex.join(arguments)}\n".encode())
            start = log.tell()
            process = subprocess.Popen(
                arguments,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=log,
                cwd=ROOT,
                env={**self.environment, **variables},
                start_new_session=True,
            )
            try:
                self.status = status = process.wait(max(self.deadline - time.monotonic(), 0))
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                errors = self.log.read_bytes()[start:].decode(errors="replace")
                stdout.seek(0)
                log.write(printed := stdout.read())
                self.stdout = printed.decode(errors="replace")
        if check and status:
            ending = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            last_line = (errors.strip() or self.stdout.strip()).splitlines()[-1:]
            raise BenchmarkError(": ".join([str(ending), *last_line]))
        return self.stdout
