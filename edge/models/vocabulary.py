"""Chooses the words that a model reads or writes, and the answers that it may give."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from edge.datasets.examples import Example
from edge.metrics.vqa import normalize
from edge.models import blanks
from edge.models.base import Vocabulary
from edge.models.captioning import SPECIAL_TOKENS
from edge.runtime.errors import EdgeError
from edge.runtime.text import BLANK

MAX_WORDS, MAX_ANSWERS = 16_000, 3_000
_SMALL_SET = 2_000
"""Up to this many texts, every word and answer is kept. Beyond it, only those that recur."""
_LETTERS = r"[^\W\p{Han}]+"


def question_vocabulary(examples: Sequence[Example]) -> Vocabulary:
    questions = [example.question for example in examples]
    return Vocabulary(_tokenizer(questions, _LETTERS, SPECIAL_TOKENS[:2]), _answers(examples))


def blank_vocabulary(examples: Sequence[Example]) -> Vocabulary:
    """A run of underscores is one token, unless it is a single one inside a word."""
    blank = normalizers.Replace(Regex(r"_{2,}|(?<!\w)_(?!\w)"), f" {BLANK} ")
    sentences = [example.question for example in examples]
    return Vocabulary(_tokenizer(sentences, _LETTERS, blanks.SPECIAL_TOKENS, blank), _answers(examples))


def _answers(examples: Sequence[Example]) -> list[str]:
    answers: dict[str, float] = defaultdict(float)
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for example in examples:
        for answer in example.answers:
            answers[normalize(answer)] += 1 / len(example.answers)
            spellings[normalize(answer)][answer] += 1
    least, ranked = _least_count(len(examples)), sorted(answers, key=lambda key: -answers[key])[:MAX_ANSWERS]
    labels = [
        spellings[key].most_common(1)[0][0] for key in ranked if least == 1 or answers[key] > least - 0.01
    ]
    if len(labels) < 2:
        raise EdgeError("training needs at least two different answers that recur")
    return labels


def caption_vocabulary(captions: Sequence[str]) -> Vocabulary:
    """Words keep their apostrophes and hyphens, so that spaces alone join them into a sentence."""
    tokenizer = _tokenizer(captions, rf"{_LETTERS}(?:['\u2019-]{_LETTERS})*", SPECIAL_TOKENS)
    if tokenizer.get_vocab_size() == len(SPECIAL_TOKENS):
        raise EdgeError("training needs captions with words that recur")
    unspaced = decoders.Replace(Regex(r"(?<=\p{Han}) (?=\p{Han})"), "")
    tokenizer.decoder = decoders.Sequence([decoders.WordPiece(cleanup=False), decoders.Fuse(), unspaced])
    return Vocabulary(tokenizer, [])


def _tokenizer(
    texts: Sequence[str], word: str, special: Sequence[str], *more: normalizers.Normalizer
) -> Tokenizer:
    tokenizer = Tokenizer(models.WordLevel(unk_token="<unk>"))
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFKC(), normalizers.Lowercase(), *more])
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(rf"\p{{Han}}|{word}"), "removed", invert=True)
    split, clean = tokenizer.pre_tokenizer.pre_tokenize_str, tokenizer.normalizer.normalize_str
    counts = Counter(piece for text in texts for piece, _ in split(clean(text)))
    least = _least_count(len(texts))
    known = dict.fromkeys([*special, *(piece for piece, n in counts.most_common(MAX_WORDS) if n >= least)])
    tokenizer.model = models.WordLevel({piece: index for index, piece in enumerate(known)}, unk_token="<unk>")
    return tokenizer


def _least_count(texts: int) -> int:
    return 1 if texts <= _SMALL_SET else 3
