"""Chooses the words that a model reads and the answers that it may give."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

from edge.datasets.examples import Example
from edge.metrics.vqa import normalize
from edge.models.base import Vocabulary
from edge.runtime.errors import EdgeError

MAX_WORDS, MAX_ANSWERS = 16_000, 3_000
_SMALL_SET = 2_000
"""Up to this many questions, every word and answer is kept. Beyond it, only those that recur."""


def build_vocabulary(examples: Sequence[Example]) -> Vocabulary:
    least = 1 if len(examples) <= _SMALL_SET else 3
    tokenizer = Tokenizer(models.WordLevel(unk_token="<unk>"))
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFKC(), normalizers.Lowercase()])
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"\p{Han}|[^\W\p{Han}]+"), "removed", invert=True)
    words: Counter[str] = Counter()
    answers: dict[str, float] = defaultdict(float)
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for example in examples:
        pieces = tokenizer.pre_tokenizer.pre_tokenize_str(
            tokenizer.normalizer.normalize_str(example.question)
        )
        words.update(word for word, _ in pieces)
        for answer in example.answers:
            answers[normalize(answer)] += 1 / len(example.answers)
            spellings[normalize(answer)][answer] += 1
    known = ["<pad>", "<unk>", *(word for word, count in words.most_common(MAX_WORDS) if count >= least)]
    tokenizer.model = models.WordLevel({word: index for index, word in enumerate(known)}, unk_token="<unk>")
    ranked = sorted(answers, key=lambda key: -answers[key])[:MAX_ANSWERS]
    labels = [
        spellings[key].most_common(1)[0][0] for key in ranked if least == 1 or answers[key] > least - 0.01
    ]
    if len(labels) < 2:
        raise EdgeError("training needs at least two different answers that recur")
    return Vocabulary(tokenizer, labels)
