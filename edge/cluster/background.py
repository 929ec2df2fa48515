"""Chores that must go on while the main thread is busy, and must finish when it is interrupted."""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager


@contextmanager
def repeating(chore: Callable[[], object], pauses: Iterable[float]) -> Iterator[Callable[[], None]]:
    """Does `chore` after each pause, and once more when the block ends, however it ends.

    It runs in a thread of its own, where no signal cuts it short. The block gets a function that raises the
    chore's error, if it has had one.
    """
    ended = threading.Event()

    def loop() -> None:
        for seconds in pauses:
            if ended.wait(seconds):
                break
            chore()
        chore()

    def raise_if_failed() -> None:
        if running.done():
            running.result()

    with ThreadPoolExecutor(1) as pool:
        try:
            running = pool.submit(loop)
            yield raise_if_failed
        finally:
            ended.set()
    running.result()
