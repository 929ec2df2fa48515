"""Chooses, from a long list, the questions that suit a photo, by what the teacher first said of it."""

import math
import random
import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from edge.datasets.examples import Example

SCOUTS = (
    "What is this?",
    "What is in the picture?",
    "Where is this?",
    "What is happening?",
    "What is in the background?",
    "Who is in the picture?",
)
_COMMON, _GENERAL, _STRAY = 0.06, 0.15, 0.1
"""A word in over the first share of the list says nothing of a photo. The others are the shares of a photo's
questions that are drawn from the list's most repeated, and from all of it, which teaches the answer no."""
_TRIES = 6
_DENIAL = re.compile(r"0|zero|none|nothing|nobody|nowhere|unknown|not? .*", re.IGNORECASE)


def _words(text: str) -> set[str]:
    return {word.removesuffix("s") for word in re.findall(r"[^\W\d]{3,}", text.lower())}


class QuestionSampler:
    """A list of up to `count` different questions is asked whole. An entry's answer shows its subject."""

    def __init__(self, listed: Sequence[Example], count: int) -> None:
        self._count, self._questions = count, [example.question for example in listed]
        repeats = Counter(self._questions)
        self.whole = len(repeats) <= count
        self.first = list(repeats) if self.whole else list(SCOUTS[: count // 5 + 1])
        self._general = [text for text, n in repeats.most_common(100) for _ in range(n)]
        self._words = [_words(" ".join([example.question, *example.answers[:1]])) for example in listed]
        self._about: dict[str, list[int]] = defaultdict(list)
        for index, words in enumerate(self._words):
            for word in words:
                self._about[word].append(index)
        most = max(_COMMON * len(listed), count)
        self._rarity = {
            w: math.log(most / len(found)) for w, found in self._about.items() if len(found) < most
        }

    def suited(self, answer: str) -> bool:
        """A drawn question may assume what is not there. A student would learn to give "no bird" and "0"."""
        return self.whole or not _DENIAL.fullmatch(answer)

    def follow_up(self, answers: Sequence[str], seed: str) -> list[str]:
        if self.whole:
            return []
        draw = random.Random(seed)
        seen = Counter(w for text in answers for w in _words(text) if w in self._rarity)
        subjects = sorted(seen)
        weights = [seen[word] * len(self._about[word]) ** 0.5 for word in subjects]

        def strangeness(index: int) -> float:
            return sum(self._rarity.get(word, 0) for word in self._words[index] - seen.keys())

        chosen = dict.fromkeys(self.first)
        for _ in range(10 * self._count):
            if (kind := draw.random()) < _GENERAL:
                question = draw.choice(self._general)
            elif kind < _GENERAL + _STRAY or not subjects:
                question = draw.choice(self._questions)
            else:
                found = self._about[draw.choices(subjects, weights)[0]]
                candidates = draw.choices(found, k=draw.randint(1, _TRIES))
                question = self._questions[min(candidates, key=strangeness)]
            chosen[question] = None
            if len(chosen) == self._count:
                break
        return list(chosen)[len(self.first) :]
