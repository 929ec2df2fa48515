"""Takes steps in order, each within its time limit, and saves each result as it comes."""

import fcntl
import json
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.gpu.shell import BenchmarkError, Shell

Result = dict[str, Any]
FINAL = ("passed", "failed", "timed out")
"""A step with any other status, such as "not run" or "interrupted", is tried again by the next call."""
_WORTH_STARTING = 1 / 3
"""The share of its limit that must be left of the budget for a step to start."""


@dataclass(frozen=True)
class Step:
    name: str
    limit_s: float
    run: Callable[[Shell, Result], None]
    """Adds what it finds to the result, which is kept even if it then fails."""
    obstacle: str | None = None
    """Why this host cannot take the step."""


class Results:
    """Each step's last result, by its name."""

    def __init__(self, folder: Path) -> None:
        self.path, self.log = folder / "results.json", folder / "log.txt"
        try:
            self.steps: dict[str, Result] = json.loads(self.path.read_bytes()) if self.path.exists() else {}
        except ValueError as error:
            raise BenchmarkError(f"{self.path} is damaged ({error}); delete it to start again") from error

    def status(self, name: str) -> str | None:
        return self.steps.get(name, {}).get("status")

    def save(self, name: str, result: Result) -> None:
        self.steps[name] = result
        self._write()

    def reopen(self, names: Iterable[str]) -> None:
        """Has these steps taken again. They keep their places in the table."""
        for name in self.steps.keys() & set(names):
            self.steps[name]["status"] = "to repeat"
        self._write()

    def _write(self) -> None:
        draft = self.path.with_suffix(".partial")
        draft.write_text(json.dumps(self.steps, indent=1))
        draft.replace(self.path)


@contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Two calls at once would spoil each other's timings, and overwrite each other's results."""
    with (folder / ".lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BenchmarkError(f"another call is using {folder}; wait for it to end") from None
        yield


def run_steps(
    steps: Sequence[Step],
    results: Results,
    environment: Mapping[str, str],
    end: float,
    labels: Mapping[str, object],
    report: Callable[[str], None],
) -> list[str]:
    """Takes the steps that have no final result, until `end` by `time.monotonic`. Returns those left.

    `labels` go into each result, and `report` gets each step's name once its result is saved.
    """
    pending = [step for step in steps if results.status(step.name) not in FINAL]
    first = True
    for index, step in enumerate(pending):
        left_s = end - time.monotonic()
        if step.obstacle:
            result = {"status": "not run", "cause": step.obstacle}
        elif not first and left_s < _WORTH_STARTING * step.limit_s:
            return [step.name for step in pending[index:]]
        else:
            result = _attempt(
                step, Shell(results.log, environment, time.monotonic() + min(step.limit_s, left_s))
            )
            # A step that had a whole call to itself would fare no better in the next, and block the rest.
            if result["status"] == "timed out" and left_s < step.limit_s and not first:
                result["status"] = "interrupted"
            first = False
        results.save(step.name, result | dict(labels))
        report(step.name)
        if result["status"] == "interrupted":
            return [step.name for step in pending[index:]]
    return []


def _attempt(step: Step, shell: Shell) -> Result:
    result: Result = {"status": "passed"}
    start = time.monotonic()
    try:
        step.run(shell, result)
    except subprocess.TimeoutExpired:
        result["status"] = "timed out"
    except (BenchmarkError, OSError, ValueError, KeyError) as error:  # The last two are unreadable output.
        result |= {"status": "failed", "cause": str(error)}
    return result | {"seconds": round(time.monotonic() - start, 1)}
