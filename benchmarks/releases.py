"""This checkout beside another, each with its own bundle, taking turns. Files in and text out, from Python.

python -m benchmarks.releases OTHER_CHECKOUT OTHER_BUNDLE BUNDLE INPUTS COUNT [QUESTION]

Each turn is a new process, which warms up on other inputs and sees no input twice.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from statistics import median

_TURNS = 3
_TIMED = """
import json, pathlib, sys, time
import edge

bundle, folder, count, question = sys.argv[1:]
count = int(count)
requests = [(file, [question]) for file in sorted(pathlib.Path(folder).iterdir())]
with edge.load(bundle, backend="cpu") as model:
    list(model.stream(requests[-max(count // 8, 1) :]))
    start = time.perf_counter()
    results = [found for request in requests[:count] for found in model.stream([request])]
    middle = time.perf_counter()
    results += model.stream(requests[count : 2 * count])
    end = time.perf_counter()
assert len(results) == 2 * count and not any(result.error for (result,) in results)
print(json.dumps({"one at a time": count / (middle - start), "streamed": count / (end - middle)}))
"""


def rates(checkout: Path, bundle: str, *arguments: str) -> dict[str, float]:
    command = [sys.executable, "-c", _TIMED, str(Path(bundle).resolve()), *arguments]
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    return json.loads(subprocess.check_output(command, cwd=checkout, env=environment))


def main(other: str, other_bundle: str, bundle: str, inputs: str, count: str, question: str = "") -> None:
    sides = {"other": (Path(other).resolve(), other_bundle), "this": (Path(__file__).parents[1], bundle)}
    arguments = str(Path(inputs).resolve()), count, question
    turns = [{name: rates(*side, *arguments) for name, side in sides.items()} for _ in range(_TURNS)]
    for way in turns[0]["this"]:
        theirs, ours = (median(turn[name][way] for turn in turns) for name in sides)
        print(
            f"{way}: {ours:.3g} inputs a second against {theirs:.3g}, {ours / theirs:.2f} times", flush=True
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
