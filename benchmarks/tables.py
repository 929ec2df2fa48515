"""Writes the suite's timings as a table and a plot."""

from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

Timing = dict[str, Any]

_HEAD = """# Speed

`python -m benchmarks.suite` writes this page. [Benchmarks](benchmarks.md#the-suite) has the method.

![Files in and text out, as a multiple of the fastest peer](speed.svg)

Rates are inputs a second. "Model" starts from decoded pixels, and the others from files.
"""
_COLUMNS = (
    "| Case | Batch | Model | Times the peer | Python | Times the peer | CLI | Server |"
    " Fastest peer, from files | Times eager | First result, s |\n" + "|---" * 11 + "|"
)


def _rates(timing: Timing, scope: str) -> tuple[float, dict[str, float]]:
    rates = {row["system"]: row["items_per_s"] for row in timing["rows"] if row["scope"] == scope}
    return rates.pop("edge"), rates


def _lead(timing: Timing, scope: str) -> float:
    ours, peers = _rates(timing, scope)
    return ours / max(peers.values(), default=float("nan"))


def _row(timing: Timing) -> str:
    python, peers = _rates(timing, "end-to-end")
    fastest, eager = max(peers, key=peers.__getitem__, default=None), peers.get("torch-eager")
    cells = [
        timing["case"],
        timing["batch"],
        _rates(timing, "model")[0],
        f"{_lead(timing, 'model'):.1f}",
        python,
    ]
    cells += [f"{_lead(timing, 'end-to-end'):.1f}", timing["cli"], timing["server"]]
    cells += [f"{fastest} {peers[fastest]:.3g}" if fastest else "", f"{python / eager:.1f}" if eager else ""]
    texts = (
        f"{cell:,.{2 - (cell >= 10) - (cell >= 100)}f}" if isinstance(cell, float) else cell for cell in cells
    )
    return f"| {' | '.join(map(str, texts))} | {timing['first_s']:.1f} |"


def write_pages(timings: Sequence[Timing], folder: Path) -> None:
    lines = [_HEAD]
    for (backend, hardware), own in groupby(timings, lambda t: (t["backend"], t["hardware"])):
        lines += [f"## The `{backend}` backend, on {hardware}\n", _COLUMNS, *map(_row, own), ""]
    (folder / "speed.md").write_text("\n".join(lines), encoding="utf-8")

    names = [f"{timing['case']} ({timing['backend']})" for timing in timings]
    rows = list(dict.fromkeys(names))
    axes = (figure := Figure((8, 1.2 + 0.25 * len(rows)), layout="constrained")).subplots()
    for label, marker, sizes in (
        ("batch 1", "o", [1]),
        ("batch 8", "s", range(2, 9)),
        ("large", "^", range(9, 1025)),
    ):
        points = [
            (_lead(t, "end-to-end"), rows.index(n))
            for t, n in zip(timings, names, strict=True)
            if t["batch"] in sizes
        ]
        axes.scatter([x for x, _ in points], [y for _, y in points], marker=marker, label=label, alpha=0.8)
    axes.axvline(1, color="grey")
    axes.set(yticks=range(len(rows)), yticklabels=rows, xlim=(0, None), ylim=(len(rows) - 0.5, -0.5))
    axes.set_xlabel("times the fastest peer, files in and text out")
    axes.grid(alpha=0.3)
    axes.legend()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "edge"}):
        figure.savefig(folder / "speed.svg", metadata={"Date": None})
