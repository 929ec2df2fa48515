"""BLEU, ROUGE-L and CIDEr-D as the COCO caption benchmark computes and scales them, with no Java."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from statistics import fmean

Words = tuple[str, ...]

_ORDERS = range(1, 5)
_ROUGE_BETA, _CIDER_SIGMA = 1.2, 6.0

# The Penn Treebank's rules, as far as captions use them. Punctuation is dropped, but brackets are words.
_CLITIC = re.compile(r"(?<=\w)(?=n't\b|'(?:s|m|d|re|ve|ll)\b)|(?<=\bcan)(?=not\b)|(?<=\b(?:gon|wan))(?=na\b)")
_TOKEN = re.compile(
    r"-[lr][rsc]b-|(?<![\w'])'(?:s|m|d|re|ve|ll|n'|em|\d0s)(?!\w)|\b(?:[a-z]\.){2,}|\b(?:mrs?|ms|dr|st|jr|vs|etc)\."
    r"|[\u4e00-\u9fff]|[^\W\u4e00-\u9fff]+(?:(?:[-'/&.]|(?<=\d)[,:](?=\d))[^\W\u4e00-\u9fff]+)*"
    r"|[$%&#+=*/@<>]"
)
_SPELLINGS = str.maketrans(
    {
        "\u2019": "'",
        "(": " -lrb- ",
        ")": " -rrb- ",
        "[": " -lsb- ",
        "]": " -rsb- ",
        "{": " -lcb- ",
        "}": " -rcb- ",
    }
)


def tokenize(caption: str) -> Words:
    return tuple(_TOKEN.findall(_CLITIC.sub(" ", caption.lower().translate(_SPELLINGS))))


def caption_scores(captions: Sequence[str], references: Sequence[Sequence[str]]) -> dict[str, float]:
    found, truths = _tokenized(captions, references)
    return {
        **{f"bleu{order}": value for order, value in zip(_ORDERS, _bleu(found, truths), strict=True)},
        "rouge_l": fmean(map(_rouge_l, found, truths)),
        "cider": fmean(_cider(found, truths)),
    }


def cider_of_each(captions: Sequence[str], references: Sequence[Sequence[str]]) -> list[float]:
    return _cider(*_tokenized(captions, references))


def _tokenized(
    captions: Sequence[str], references: Sequence[Sequence[str]]
) -> tuple[list[Words], list[list[Words]]]:
    return list(map(tokenize, captions)), [list(map(tokenize, texts)) for texts in references]


def _grams(words: Words, order: int) -> Counter[Words]:
    return Counter(words[start : start + order] for start in range(len(words) - order + 1))


def _bleu(found: Sequence[Words], truths: Sequence[Sequence[Words]]) -> list[float]:
    """Over the whole set, against the reference length that is closest to each caption's."""
    precisions = []
    for order in _ORDERS:
        matched = total = 0
        for words, references in zip(found, truths, strict=True):
            grams, most = _grams(words, order), Counter[Words]()
            for reference in references:
                most |= _grams(reference, order) & grams
            matched = matched + most.total()
            total = total + grams.total()
        precisions.append(matched / max(total, 1))
    closest = sum(
        min((abs(len(reference) - len(words)), len(reference)) for reference in references)[1]
        for words, references in zip(found, truths, strict=True)
    )
    brevity = math.exp(min(1 - closest / max(sum(map(len, found)), 1), 0))
    return [brevity * math.prod(precisions[:order]) ** (1 / order) for order in _ORDERS]


def _rouge_l(words: Words, references: Sequence[Words]) -> float:
    common = [_common_subsequence(words, reference) for reference in references]
    if not max(common):
        return 0.0
    precision = max(common) / len(words)
    recall = max(
        length / max(len(reference), 1) for length, reference in zip(common, references, strict=True)
    )
    return (1 + _ROUGE_BETA**2) * precision * recall / (recall + _ROUGE_BETA**2 * precision)


def _common_subsequence(first: Words, second: Words) -> int:
    lengths = [0] * (len(second) + 1)
    for word in first:
        diagonal = 0
        for place, other in enumerate(second, 1):
            above = lengths[place]
            lengths[place] = diagonal + 1 if word == other else max(above, lengths[place - 1])
            diagonal = above
    return lengths[-1]


def _cider(found: Sequence[Words], truths: Sequence[Sequence[Words]]) -> list[float]:
    """An n-gram weighs less the more of the set's references use it, so a score depends on the whole set."""
    users = Counter(
        gram
        for references in truths
        for gram in {g for r in references for n in _ORDERS for g in _grams(r, n)}
    )

    def weighted(words: Words, order: int) -> dict[Words, float]:
        grams = _grams(words, order).items()
        return {gram: count * math.log(len(truths) / max(users[gram], 1)) for gram, count in grams}

    def likeness(ours: dict[Words, float], theirs: dict[Words, float]) -> float:
        shared = sum(
            min(weight, theirs[gram]) * theirs[gram] for gram, weight in ours.items() if gram in theirs
        )
        return shared and shared / math.hypot(*ours.values()) / math.hypot(*theirs.values())

    scores = []
    for words, references in zip(found, truths, strict=True):
        vectors = [weighted(words, order) for order in _ORDERS]
        scores.append(
            10
            * fmean(
                likeness(vector, weighted(reference, order))
                * math.exp(-((len(words) - len(reference)) ** 2) / (2 * _CIDER_SIGMA**2))
                for reference in references
                for order, vector in zip(_ORDERS, vectors, strict=True)
            )
        )
    return scores
