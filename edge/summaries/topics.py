"""Finds topics in texts, and names each by its top words."""

import re
import warnings
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from sklearn.decomposition import NMF, LatentDirichletAllocation
from sklearn.exceptions import ConvergenceWarning
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS, CountVectorizer, TfidfVectorizer

from edge.runtime.text import WORD

_NAMING_WORDS = 3


def content_words(words: Sequence[str]) -> list[str]:
    """Without the commonest English ones, unless there are no others."""
    return [word for word in words if word not in ENGLISH_STOP_WORDS] or list(words)


def text_vectors(texts: Sequence[str]) -> tuple[Any, np.ndarray]:
    """A sparse row of unit length for each text, and the word of each column."""
    vectorizer = TfidfVectorizer(analyzer=_words_of)
    return vectorizer.fit_transform(texts), vectorizer.get_feature_names_out()


def phrase_table(texts: Sequence[str]) -> Any:
    """A sparse row for each text, with a 1 for each of its words and of its pairs of neighbours."""

    def phrases(text: str) -> list[str]:
        return [*(words := _words_of(text)), *map(" ".join, pairwise(words))]

    return CountVectorizer(analyzer=phrases, binary=True).fit_transform(texts)


def latent_topics(documents: Sequence[Sequence[str]], count: int) -> tuple[list[str], np.ndarray, list[str]]:
    """By latent Dirichlet allocation: the words, `(topics, words)` probabilities, and the topics' names."""
    vectorizer = CountVectorizer(analyzer=content_words)
    counts, words = vectorizer.fit_transform(documents), vectorizer.get_feature_names_out()
    weights = LatentDirichletAllocation(count, max_iter=15, random_state=0).fit(counts).components_
    return list(words), weights / weights.sum(1, keepdims=True), [_name(row, words) for row in weights]


def topic_of_each(texts: Sequence[str], count: int) -> list[str]:
    """The name of each text's main topic. On texts of one sentence, factoring does better than LDA."""
    vectors, words = text_vectors(texts)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        factors = NMF(min(count, *vectors.shape), init="nndsvda", max_iter=60, random_state=0)
        mixes = factors.fit_transform(vectors) * np.linalg.norm(factors.components_, axis=1)
    main = mixes.argmax(1)
    names = {topic: _name(np.ravel(vectors[main == topic].sum(0)), words) for topic in set(main)}
    return [names[topic] for topic in main]


def _name(weights: np.ndarray, words: np.ndarray) -> str:
    best = np.argsort(-weights, kind="stable")[:_NAMING_WORDS]
    return ", ".join(words[best[weights[best] > 0]])


def _words_of(text: str) -> list[str]:
    return content_words(re.findall(WORD, text.casefold()) or [text])
