"""Compares `edge summarize` with plain TextRank, and times it.

python -m benchmarks.summaries FLICKR8K_FOLDER [SPLIT]

One caption of each photo is summarized, topic by topic. The photo's other captions are the references.
"""

import math
import resource
import sys
import time
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate, combinations, pairwise
from pathlib import Path
from statistics import fmean

import networkx

from edge.datasets.captions import read_captions, read_references
from edge.metrics.captions import tokenize
from edge.runtime.media import Images
from edge.summaries.album import Entry, summarize
from edge.summaries.topics import content_words


def plain_text_rank(texts: Sequence[str]) -> list[str]:
    """Best first, with the likeness of Mihalcea and Tarau (2004)."""
    words, graph = [set(content_words(tokenize(text))) for text in texts], networkx.empty_graph(len(texts))
    for a, b in combinations(range(len(texts)), 2):
        if shared := len(words[a] & words[b]):
            graph.add_edge(a, b, weight=shared / (math.log(len(words[a]) + 1) + math.log(len(words[b]) + 1)))
    ranks = networkx.pagerank(graph, max_iter=1000)
    return [texts[index] for index in sorted(ranks, key=lambda index: -ranks[index])]


def measures(summary: Sequence[str], references: Sequence[str]) -> tuple[float, float, float]:
    """The shares of the references' content words, and of their pairs, that occur; and of pairs repeated."""

    def units(texts: Sequence[str]) -> tuple[Counter[object], Counter[object]]:
        words = [content_words(tokenize(text)) for text in texts]
        return Counter(w for each in words for w in each), Counter(
            p for each in words for p in pairwise(each)
        )

    ours = units(summary)
    words, pairs = (
        sum(count for unit, count in wanted.items() if unit in told) / wanted.total()
        for told, wanted in zip(ours, units(references), strict=True)
    )
    return words, pairs, 1 - len(ours[1]) / max(ours[1].total(), 1)


def main(data: Path, split: str) -> None:
    many = [Entry(text) for texts in read_references(data).values() for text in texts][:10_000]
    start = time.perf_counter()
    summarize(many)
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    print(f"{len(many)} captions: {time.perf_counter() - start:.1f} s, {megabytes} MB")
    photos, rows = read_captions(data, split, Images(0)), {}
    for turn in range(5):
        others = {e.id: e.answers[:turn] + e.answers[turn + 1 :] for e in photos}
        for topic in summarize(Entry(e.answers[turn], e.id) for e in photos):
            ranked = plain_text_rank([entry.caption for entry in topic.entries])
            length = sum(len(tokenize(text)) for text in topic.summary)
            enough = 1 + sum(total < length for total in accumulate(len(tokenize(text)) for text in ranked))
            references = [text for entry in topic.entries for text in others[entry.input or ""]]
            systems = {"edge": topic.summary, "TextRank, as many sentences": ranked[: len(topic.summary)]}
            for name, summary in (systems | {"TextRank, as many words": ranked[:enough]}).items():
                rows.setdefault(name, []).append(measures(summary, references))
    print("| | Words covered | Pairs covered | Pairs repeated |\n|---|---|---|---|")
    for name, found in rows.items():
        print(
            f"| {name} |",
            " | ".join(f"{100 * fmean(column):.1f}" for column in zip(*found, strict=True)),
            "|",
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2] if len(sys.argv) > 2 else "test")
