"""What a Ray job must remember when a worker dies. It runs as an actor on the head node."""

from collections import Counter
from typing import Any


class Ledger:
    """Workers go through each part in order, and report each input's records as they come."""

    def __init__(self) -> None:
        self._done: Counter[int] = Counter()
        self._tries: Counter[int] = Counter()
        """By part, how many workers have started on its first unfinished input."""
        self._loads: Counter[int] = Counter()
        self._records: list[dict[str, Any]] = []

    def loading(self, part: int) -> int:
        """How many workers in a row died while they loaded the bundle for this part."""
        self._loads[part] += 1
        return self._loads[part] - 1

    def begin(self, part: int) -> tuple[int, int]:
        """How many of the part's inputs are done, and how many workers died with the next one in hand."""
        self._loads[part] = 0
        self._tries[part] += 1
        return self._done[part], self._tries[part] - 1

    def finish(self, part: int, first: int, results: list[list[dict[str, Any]]]) -> None:
        """Takes the records of the inputs from `first` on. Those reported before count once."""
        for index, records in enumerate(results, first):
            if index == self._done[part]:
                self._records += records
                self._done[part] += 1
                self._tries[part] = 1

    def take(self) -> list[dict[str, Any]]:
        """The records that have come since the last call."""
        records, self._records = self._records, []
        return records
