"""`pytest --record FILE` adds each outcome to a file as it comes, and leaves out what has passed there."""

import json
from pathlib import Path
from typing import Any


def read_record(path: Path) -> dict[str, dict[str, str]]:
    """Each test's last outcome. A line that a kill cut short is left out."""
    lines = path.read_text().splitlines() if path.exists() else []
    return {entry["test"]: entry for entry in (json.loads(line) for line in lines if line.endswith('"}'))}


class Recorder:
    def __init__(self, path: Path) -> None:
        self._path = path

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.when == "call" or not report.passed:
            crash = getattr(report.longrepr, "reprcrash", None)
            message = (crash.message if crash else report.longreprtext).partition("\n")[0]
            entry = {"test": report.nodeid, "outcome": report.outcome, "message": message}
            with self._path.open("a") as file:
                file.write(f"\n{json.dumps(entry)}")


def pytest_addoption(parser: Any) -> None:
    parser.addoption("--record", type=Path)


def pytest_configure(config: Any) -> None:
    if not hasattr(config, "workerinput"):  # xdist's workers send their reports to the main process.
        config.pluginmanager.register(Recorder(config.option.record))


def pytest_collection_modifyitems(config: Any, items: list[Any]) -> None:
    passed = {
        name
        for name, entry in read_record(Path(config.option.record)).items()
        if entry["outcome"] == "passed"
    }
    items[:] = [item for item in items if item.nodeid not in passed]
