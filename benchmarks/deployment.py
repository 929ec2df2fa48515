"""What the server and Ray cost beside `edge run`, and whether the server stays right under load.

python -m benchmarks.deployment {server,soak,ray} VQA_BUNDLE PHOTOS
"""

import argparse
import random
import subprocess
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from timeit import timeit
from typing import Any

import psutil

import edge
from benchmarks import clients
from edge.datasets.files import files_in
from edge.datasets.questions import STOCK_QUESTIONS
from edge.runtime.media import Images

_CLIENTS, _ROUNDS = 64, 3


def server(bundle: Path, requests: clients.Requests, count: int) -> None:
    with clients.server(bundle) as (port, _), clients.manifest(requests, "image", count) as rows:
        for _ in range(_ROUNDS):
            direct = clients.time_command(bundle, rows)[1]
            served = clients.rate(clients.time_server(port, requests, count, _CLIENTS))
            print(f"edge run {direct:.1f}/s, {_CLIENTS} clients {served:.1f}/s: {served / direct:.0%}")
        with edge.load(bundle, prefix_cache=0) as vqa:
            for _ in range(_ROUNDS):
                alone = [timeit(lambda r=request: vqa.answer(*r), number=1) for request in requests]  # type: ignore[misc]
                times = clients.time_server(port, requests, len(requests), 1)
                added = median(end - start - own for (start, end), own in zip(times, alone, strict=True))
                print(
                    f"batch 1: {1000 * median(alone):.2f} ms in Python; the server adds {1000 * added:.2f} ms"
                )


def soak(bundle: Path, requests: clients.Requests, count: int) -> None:
    """One request in ten is bad, in one of four ways."""
    with edge.load(bundle) as vqa:
        good = [(Path(file).read_bytes(), text, 200, vqa.answer(file, text).text) for file, text in requests]
    photo = good[0][0]
    bad = [(b"", "Why?", 422, "empty"), (photo[:999], "Why?", 422, "image"), (photo, "?", 422, "no words")]
    bad += [(photo, "a" * 5000, 422, "limit")]
    cases = [random.Random(number).choice(bad if number % 10 == 9 else good) for number in range(count)]
    wrong, megabytes = [], []
    with clients.server(bundle) as (port, pid):

        def check(number: int, status: int, found: Any) -> None:
            *_, expected, text = cases[number]
            right = (
                text == found["results"][0]["output"] if status == 200 else text in found["error"]["message"]
            )
            wrong.extend([number] * (status != expected or not right))
            if number % (count // 10) == count // 10 - 1:
                megabytes.append(psutil.Process(pid).memory_info().rss >> 20)

        times = clients.send_all(port, (clients.http_request(*case[:2]) for case in cases), _CLIENTS, check)
    print(f"{len(times)} answered, {len(wrong)} wrongly; MB at each tenth: {megabytes}")


def ray(bundle: Path, requests: clients.Requests, count: int) -> None:
    with clients.manifest(requests, "image", count) as rows:
        for options in ([], ["--ray"]):
            with TemporaryDirectory() as out:
                start = time.perf_counter()
                subprocess.run(
                    [*clients.EDGE, "run", bundle, f"--manifest={rows}", f"--output={out}", *options],
                    check=True,
                )
                print(f"{count} inputs {options}: {time.perf_counter() - start:.1f} s")


def main() -> None:
    studies = {"server": (server, 1000), "soak": (soak, 20_000), "ray": (ray, 20_000)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=studies)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--count", type=int)
    options = parser.parse_args()
    files, (study, count) = files_in(options.photos, Images.suffixes), studies[options.study]
    requests = [
        (file, STOCK_QUESTIONS[n % len(STOCK_QUESTIONS)]) for n, file in zip(range(128), files, strict=False)
    ]
    study(options.bundle, requests, options.count or count)


if __name__ == "__main__":
    main()
