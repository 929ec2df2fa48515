"""Checks that another Python, such as an emulated one, gives the answers that this one gives.

python .ci/same_answers.py PYTHON [ARGUMENT...]

The arguments are those of `edge run`. With none, every stored bundle runs on made-up photos or clips.
"""

import json
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

ROOT = Path(__file__).parents[1]
SCORE_TOLERANCE = 0.05
"""Another CPU rounds floats differently, which moves an INT8 activation by a step here and there."""


def stored_runs(scratch: Path) -> Iterator[list[str]]:
    sys.path.insert(0, str(ROOT))
    from tests.conftest import COLOURS, picture
    from tests.videos import write_video

    for kind in ("photos", "clips"):
        (scratch / kind).mkdir()
    for seed, colour in enumerate(COLOURS):
        picture(colour, seed).save(scratch / f"photos/{colour}.jpg", quality=92)
        write_video(scratch / f"clips/{colour}.mp4", [np.asarray(picture(colour, n)) for n in range(3)])
    for archive in sorted((ROOT / "tests/stored").glob("*.tar.xz")):
        shutil.unpack_archive(archive, scratch / archive.name)
    for path in sorted(scratch.rglob("manifest.json")):
        manifest = json.loads(path.read_bytes())
        inputs = scratch / ("clips" if manifest["preprocessing"].get("frames") else "photos")
        question = ["--question", "What colour is it?"] if manifest["task"] == "vqa" else []
        yield [str(path.parent), str(inputs), *question]


def results(python: str, arguments: Sequence[str]) -> list[dict[str, Any]]:
    command = [python, "-m", "edge", "run", *arguments, "--backend=cpu", "--json"]
    return [json.loads(line) for line in subprocess.check_output(command, cwd=ROOT).splitlines()]


def compare(python: str, arguments: Sequence[str]) -> None:
    pairs = list(zip(results(sys.executable, arguments), results(python, arguments), strict=True))
    gaps = [abs(here.get("score", 0) - there.get("score", 0)) for here, there in pairs]
    for (here, there), gap in zip(pairs, gaps, strict=True):
        if here["output"] != there["output"] or gap > SCORE_TOLERANCE:
            sys.exit(f"the answers differ:\n{here}\n{there}")
    print(f"{arguments[0]}: the same {len(pairs)} answers, with scores within {max(gaps):.4f}")


def main(python: str, *arguments: str) -> None:
    with TemporaryDirectory() as scratch:
        for run in [list(arguments)] if arguments else stored_runs(Path(scratch)):
            compare(python, run)


if __name__ == "__main__":
    main(*sys.argv[1:])
