"""Four ways to fill the blank in a sentence about a clip. They differ in how words and frames meet."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from edge.models.base import Stage, Vocabulary, VqaModel, best_label, noise, require_range
from edge.models.layers import (
    Attention,
    ClipSettings,
    PooledEncoder,
    PooledModel,
    Projection,
    lstm,
    require_width,
)
from edge.runtime.text import BLANK

SPECIAL_TOKENS = ("<pad>", "<unk>", BLANK)
_BLANK_ID, _DROPOUT = SPECIAL_TOKENS.index(BLANK), 0.3


@dataclass(frozen=True)
class BlankSettings(ClipSettings):
    width: int = 256
    max_words: int = 48
    """The longest sentence that a bundle takes."""

    keep_calibration: ClassVar = ("max_words",)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_width(self.width)
        require_range("max_words", self.max_words, 2, 256)


class Sentence(NamedTuple):
    words: Tensor
    """`(B, T, width)`: at each word, the text up to it read forward, and the text from it read backward."""
    sentinels: Tensor
    """The same shape: what the memory knows there with no picture."""
    attention_mask: Tensor
    blank: Tensor
    """Both bool `(B, T)`."""

    def at_blank(self, values: Tensor) -> Tensor:
        return self.blank[:, None].to(values.dtype) @ values


class Reader(nn.Module):
    """An LSTM for each direction, stepped together. A fifth gate gives the sentinel."""

    def __init__(self, words: int, width: int) -> None:
        super().__init__()
        self.side = side = width // 2
        self.embed, self.dropout = nn.Embedding(words, side), nn.Dropout(_DROPOUT)
        self.from_word = nn.Parameter(torch.randn(2, 1, side, 4 * side) / (3 * side) ** 0.5)
        self.from_state = nn.Parameter(torch.randn(2, side, 4 * side) / (3 * side) ** 0.5)
        self.bias, self.fifth = nn.Parameter(torch.zeros(2, 1, 1, 4 * side)), nn.Linear(side + width, width)

    def forward(self, tokens: Tensor) -> Sentence:
        embedded, attention_mask = self.dropout(self.embed(tokens)), tokens > 0
        gates = _both_ways(embedded, embedded) @ self.from_word + self.bias
        # Read backward, the padding comes first. With its gates at zero, it leaves the state at zero.
        gates = torch.where(_both_ways(*[attention_mask[..., None].to(gates.dtype)] * 2) > 0, gates, 0)
        hidden = cell = torch.zeros_like(gates[:, :, 0, : self.side])
        outputs, cells = list[Tensor](), list[Tensor]()
        for step in gates.unbind(2):
            hidden, cell = lstm(step + hidden @ self.from_state, cell)
            outputs.append(hidden)
            cells.append(cell)
        words, memory = (torch.cat([*_both_ways(*torch.stack(x, 2))], 2) for x in (outputs, cells))
        sentinels = self.fifth(torch.cat([embedded.to(words.dtype), words], 2)).sigmoid() * memory.tanh()
        return Sentence(words, sentinels, attention_mask, tokens == _BLANK_ID)


def _both_ways(forward: Tensor, backward: Tensor) -> Tensor:
    return torch.stack([forward, backward.flip(1)])


class Meeting(nn.Module, ABC):
    outputs: ClassVar[tuple[str, ...]] = ("attention",)

    @abstractmethod
    def forward(self, sentence: Sentence, frames: Tensor) -> tuple[Tensor, ...]:
        """What the word is chosen from, `(B, 1, width)`, and then `outputs`."""


class Hierarchical(Meeting):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.word_level, self.question_level, self.reread = (Attention(width) for _ in range(3))

    def forward(self, sentence: Sentence, frames: Tensor) -> tuple[Tensor, ...]:
        words, visible = sentence.words[:, None], sentence.attention_mask[:, None, None]
        frames, question = frames + self.word_level(frames, words, visible), sentence.at_blank(sentence.words)
        seen, weights = self.question_level.with_weights(question, frames[:, None])
        return question + seen + self.reread(question + seen, words, visible), weights[:, 0]


class Choice(nn.Module):
    """Additive attention: `(B, Q, N)` weights for `(B, Q, width)` queries over `(B, Q or 1, N, width)`."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.query, self.key = nn.Linear(width, width // 4), nn.Linear(width, width // 4, bias=False)
        self.score = nn.Linear(width // 4, 1, bias=False)

    def scores(self, queries: Tensor, options: Tensor) -> Tensor:
        return self.score((self.query(queries)[:, :, None] + self.key(options)).tanh())[..., 0]

    def forward(self, query: Tensor, *options: Tensor) -> Tensor:
        """The options, each `(B, 1, width)`, fused. Their mean weight is 1."""
        stacked = torch.cat(options, 1)
        return len(options) * self.scores(query, stacked[:, None]).softmax(2) @ stacked


class Multimodal(Hierarchical):
    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.frame_level, self.video_level, self.fuse = Attention(width), Attention(width), Choice(width)

    def forward(self, sentence: Sentence, frames: Tensor) -> tuple[Tensor, ...]:
        by_question, weights = super().forward(sentence, frames)
        rewritten = sentence.words + self.frame_level(sentence.words, frames[:, None])
        recalled = self.video_level(
            frames.mean(1, True), rewritten[:, None], sentence.attention_mask[:, None, None]
        )
        here = sentence.at_blank(sentence.words)
        by_video = sentence.at_blank(rewritten) + recalled
        return here + self.fuse(here, by_question - here, by_video - here), weights


class Adaptive(Meeting):
    outputs = ("attention", "video_share")

    def __init__(self, width: int) -> None:
        super().__init__()
        self.choose, self.update = Choice(width), nn.Linear(width, width)
        self.recall, self.join = Attention(width), nn.Linear(2 * width, width)

    def forward(self, sentence: Sentence, frames: Tensor) -> tuple[Tensor, ...]:
        words, sentinels = sentence.words, sentence.sentinels
        on_frames, on_sentinel = (
            self.choose.scores(words, x) for x in (frames[:, None], sentinels[:, :, None])
        )
        looks, language = torch.cat([on_frames, on_sentinel], 2).softmax(2).split([frames.shape[1], 1], 2)
        attended = looks @ frames + language * sentinels
        updated, here = words + self.update(attended).tanh(), sentence.at_blank(words + attended)
        place = torch.arange(words.shape[1], device=words.device, dtype=torch.int32)[:, None]
        offset = place.T - sentence.at_blank(place.to(words.dtype))[:, 0]
        sides = torch.stack([offset <= 0, (offset >= 0) & sentence.attention_mask], 1)[:, None]
        left, right = self.recall(here.expand(-1, 2, -1), updated[:, None], sides).split(1, 1)
        weights, share = sentence.at_blank(on_frames).softmax(2), 1 - sentence.at_blank(language)
        return here + self.sides(here, left, right), weights[:, 0], share[:, 0, 0]

    def sides(self, here: Tensor, left: Tensor, right: Tensor) -> Tensor:
        return self.join(torch.cat([left, right], 2))


class Fusion(Adaptive):
    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.join = Choice(width)  # type: ignore[assignment]

    def sides(self, here: Tensor, left: Tensor, right: Tensor) -> Tensor:
        return self.join(here, left, right)


class Filler(Projection):
    def __init__(self, channels: int, width: int, vocabulary: Vocabulary, meeting: Meeting) -> None:
        super().__init__(channels, width)
        self.reader, self.meeting = Reader(vocabulary.tokenizer.get_vocab_size(), width), meeting
        self.classify = nn.Sequential(
            nn.LayerNorm(width), nn.Dropout(_DROPOUT), nn.Linear(width, len(vocabulary.labels))
        )

    def forward(self, tokens: Tensor, regions: Tensor, owner: Tensor) -> tuple[Tensor, ...]:
        logits, *shown = self.scores(tokens, regions.index_select(0, owner))
        return *best_label(logits), *shown

    def scores(self, tokens: Tensor, features: Tensor) -> tuple[Tensor, ...]:
        fused, *shown = self.meeting(self.reader(tokens), self.frames(features) / 4)
        return self.classify(fused[:, 0]), *shown


class BlankModel(PooledModel, VqaModel):
    task = "blank"
    defaults = BlankSettings()
    meeting: ClassVar[type[Meeting]]

    def __init__(self, settings: BlankSettings, vocabulary: Vocabulary) -> None:
        super().__init__(settings, vocabulary)
        self.encoder = PooledEncoder(settings)
        self.filler = Filler(self.encoder.channels, settings.width, vocabulary, self.meeting(settings.width))

    def logits(self, tokens: Tensor, regions: Tensor, seen: Tensor | None = None) -> Tensor:
        return self.filler.scores(tokens, regions)[0]

    def stages(self) -> dict[str, Stage]:
        def example(rows: int) -> dict[str, Tensor]:
            length, known = self.settings.max_words, self.filler.reader.embed.num_embeddings
            tokens = ((1000 * noise(rows, length)).int() % known).clamp(min=_BLANK_ID + 1) % known
            tokens[:, length // 4], tokens[:, length // 2 + 1 :] = _BLANK_ID, 0
            owner = torch.arange(rows, dtype=torch.int32)
            return {"tokens": tokens, "regions": noise(rows, *self.feature_shape), "owner": owner}

        outputs = ("index", "score", "logits", *self.meeting.outputs)
        return {
            "encode": self.encode_stage(self.encoder, "regions"),
            "answer": Stage(self.filler, example, outputs, own_rows=("regions",)),
        }


class BlankHierarchical(BlankModel):
    """Fills a blank. The words update the video, and the video then updates the sentence."""

    name, meeting = "blank_hierarchical", Hierarchical


class BlankMultimodal(BlankModel):
    """Fills a blank. As blank_hierarchical, fused with the same from the video's side."""

    name, meeting = "blank_multimodal", Multimodal


class BlankAdaptive(BlankModel):
    """Fills a blank, and says how much it relied on the video."""

    name, meeting = "blank_adaptive", Adaptive


class BlankFusion(BlankModel):
    """Fills a blank. As blank_adaptive, with attention over the two sides of the blank."""

    name, meeting = "blank_fusion", Fusion
