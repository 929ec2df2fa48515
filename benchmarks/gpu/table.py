"""Puts the results of `python -m benchmarks.gpu` in the docs.

python -m benchmarks.gpu.table [RESULTS]
"""

import argparse
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from benchmarks.gpu.runner import Result, Results
from benchmarks.gpu.shell import ROOT, BenchmarkError

_SECTION = re.compile(r"(?<=<!-- GPU table -->\n).*(?=<!-- end of GPU table -->)", re.DOTALL)
_SPEED_COLUMNS = (
    "Step",
    "Backend, feed",
    "Batch",
    "Scope",
    "Inputs a second",
    "Fastest peer",
    "Times that peer",
)
_SHOWN_ANSWERS, _SHOWN_FAILURES = 8, 5


def render(results: Mapping[str, Result]) -> str:
    """Markdown. Steps are listed under the hardware that took them."""
    blocks = []
    for hardware in dict.fromkeys(result["hardware"] for result in results.values()):
        own = {name: result for name, result in results.items() if result["hardware"] == hardware}
        blocks.append(f"On {hardware}:")
        if speeds := [(name, *row) for name, result in own.items() for row in _speeds(result)]:
            blocks.append(_table(_SPEED_COLUMNS, speeds))
        outcomes = [(name, r["status"], r.get("seconds", ""), findings(r)) for name, r in own.items()]
        blocks.append(_table(("Step", "Status", "Seconds", "Findings"), outcomes))
        for result in own.values():
            if lines := result.get("lines"):
                blocks.append("\n".join(f"    {line}" for line in lines))
    return "\n\n".join(blocks) + "\n"


def describe(name: str, result: Result) -> str:
    """What is printed when a step ends."""
    took = f" in {result['seconds']:.0f} s" if "seconds" in result else ""
    lines = [f"{name}: {result['status']}{took}. {findings(result)}".rstrip()]
    for _, batch, scope, rate, peer, ratio in _speeds(result):
        lines.append(f"  batch {batch}, {scope}: {rate} a second" + f", {ratio} times {peer}" * bool(peer))
    return "\n".join(lines)


def findings(result: Result) -> str:
    found = [result["cause"]] if "cause" in result else []
    if "agreement" in result:
        answers = ", ".join(list(result["answers"].values())[:_SHOWN_ANSWERS])
        found.append(f"{result['agreement']:.0%} of the answers are the cpu backend's ({answers})")
        found.append(f"`edge run` took {result['run_seconds']} s")
    if "tests" in result:
        found.append(", ".join(f"{count} {outcome}" for outcome, count in sorted(result["tests"].items())))
        found += [f"{test}: {cause}" for test, cause in list(result["failures"].items())[:_SHOWN_FAILURES]]
    if "bench" in result:
        peers = dict.fromkeys(row["system"] for row in result["bench"]["rows"] if row["system"] != "edge")
        found.append(f"peers: {', '.join(peers) or 'none'}")
        found += [f"without {peer}: {cause}" for peer, cause in result["bench"]["skipped"].items()]
    return "; ".join(filter(None, found))


def _speeds(result: Result) -> Iterator[tuple[object, ...]]:
    bench = result.get("bench", {"rows": []})
    for batch, scope in dict.fromkeys((row["batch"], row["scope"]) for row in bench["rows"]):
        rows = (row for row in bench["rows"] if (row["batch"], row["scope"]) == (batch, scope))
        rates = {row["system"]: row["items_per_s"] for row in rows}
        ours, fastest = rates.pop("edge"), max(rates, key=rates.__getitem__, default="")
        ratio = f"{ours / rates[fastest]:.2f}" if fastest else ""
        rate = f"{ours:,.0f}" if ours >= 100 else f"{ours:.3g}"
        yield f"{bench['backend']}, {bench['feed']}", batch, scope, rate, fastest, ratio


def _table(columns: tuple[str, ...], rows: Iterable[tuple[object, ...]]) -> str:
    def line(cells: tuple[object, ...]) -> str:
        texts = (str(cell).replace("|", r"\|").replace("<", "&lt;") for cell in cells)
        return f"| {' | '.join(texts)} |"

    return "\n".join([line(columns), "|---" * len(columns) + "|", *map(line, rows)])


def publish(results: Results, page: Path) -> None:
    if not results.steps:
        raise BenchmarkError(f"there are no results in {results.path}; run `python -m benchmarks.gpu` first")
    if any(result["rehearsal"] for result in results.steps.values()):
        raise BenchmarkError(f"{results.path} is from a rehearsal, and holds no GPU's figures")
    text, found = _SECTION.subn(lambda _: f"\n{render(results.steps)}\n", page.read_text("utf-8"))
    if not found:
        raise BenchmarkError(f"{page} has lost the comments that mark its GPU table")
    page.write_text(text, "utf-8")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu.table", description=__doc__.splitlines()[0])
    parser.add_argument("results", type=Path, nargs="?", default=ROOT / "results/gpu", help="their folder")
    try:
        publish(Results(parser.parse_args().results), ROOT / "docs/benchmarks.md")
    except (BenchmarkError, OSError) as error:
        parser.exit(2, f"error: {error}\n")


if __name__ == "__main__":
    main()
