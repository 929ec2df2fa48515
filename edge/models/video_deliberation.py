"""A recurrent decoder drafts each word, and a deliberator refines the draft from frames and earlier words."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from edge.cpp_ext.library import MAX_WIDTH
from edge.cpp_ext.modules import SparseAttention
from edge.models.backbone import Backbone
from edge.models.base import Vocabulary, require_range
from edge.models.captioning import END, PAD, CaptionModel, CaptionSettings
from edge.models.search import Decoder, Tensors
from edge.runtime.bundle import Preprocessing
from edge.runtime.errors import EdgeError

ATTENTIONS = ("dense", "explicit", "implicit")
_DROPOUT = 0.5


@dataclass(frozen=True)
class DeliberationSettings(CaptionSettings):
    frames: int = 8
    features: int = 0
    """The width of precomputed frame features. A model that takes them has no backbone."""
    width: int = 512
    attention: str = "explicit"
    threshold: float = 0.0
    """With explicit attention, scores under this get no weight."""
    deliberate: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range("frames", self.frames, 1, 128)
        require_range("features", self.features, 0, 65_536)
        require_range("threshold", self.threshold, -1000, 1000)
        if self.width % 16 or not 16 <= self.width <= MAX_WIDTH:
            raise EdgeError(f"width must be a multiple of 16 up to {MAX_WIDTH}, not {self.width}")
        if self.attention not in ATTENTIONS:
            raise EdgeError(f"unknown attention {self.attention!r}; choose from {', '.join(ATTENTIONS)}")

    @property
    def preprocessing(self) -> Preprocessing:
        return Preprocessing(self.image_size, frames=self.frames, features=self.features)


class Encoder(nn.Module):
    """A vector for each frame."""

    def __init__(self, settings: DeliberationSettings) -> None:
        super().__init__()
        self.frames = settings.frames
        self.backbone = None if settings.features else Backbone(settings.backbone, settings.dropped)
        self.channels = self.backbone.channels if self.backbone else settings.features
        self.norm = nn.LayerNorm(self.channels)

    def forward(self, video: Tensor) -> Tensor:
        if self.backbone is None:
            return self.norm(video)
        return self.norm(self.backbone(video).mean((2, 3))).reshape(-1, self.frames, self.channels)


class Prefill(nn.Module):
    """The frames at the decoder's width, and what their mean adds to the draft's gates at every step."""

    mean: Tensor

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.project, self.summarize = nn.Linear(channels, width), nn.Linear(width, 4 * width, bias=False)
        self.norm, self.dropout = nn.LayerNorm(width), nn.Dropout(_DROPOUT)
        self.register_buffer("mean", torch.zeros(channels))

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        features = features - self.mean
        if self.training:  # Frames are alike, so a feature is dropped from all of them or from none.
            features = features * self.dropout(torch.ones_like(features[:, :1]))
        frames = self.norm(self.project(features))[:, None]
        return frames, self.summarize(frames.mean(2))


class Attention(nn.Module):
    def __init__(self, settings: DeliberationSettings) -> None:
        super().__init__()
        width, kind = settings.width, settings.attention
        self.query = nn.Linear(width, width)
        self.attend = SparseAttention(settings.threshold if kind == "explicit" else -math.inf)
        self.filter = nn.Linear(2 * width, 2 * width) if kind == "implicit" else None

    def forward(self, draft: Tensor, memory: Tensor, *visible: Tensor) -> Tensor:
        """Each beam is a query, and `memory` is both the keys and the values."""
        context = self.attend(self.query(draft)[:, None], memory, memory, *visible)[:, 0]
        return nn.functional.glu(self.filter(torch.cat([context, draft], 2))) if self.filter else context


def lstm(gates: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
    width = cell.shape[2]
    write, keep, read = gates[..., width:].sigmoid().split(width, 2)
    cell = keep * cell + write * gates[..., :width].tanh()
    return read * cell.tanh(), cell


class DeliberationDecoder(Decoder):
    start, end = PAD, END
    banned: Tensor

    def __init__(self, settings: DeliberationSettings, words: int) -> None:
        super().__init__()
        self.width = width = settings.width
        self.context = {"frames": (1, settings.frames, width), "summary": (1, 4 * width)}
        self.state = {"state": (4 if settings.deliberate else 2) * width}
        self.caches = {"refined": (1, width)} if settings.deliberate else {}
        self.embed, self.draft = nn.Embedding(words, width // 2), nn.Linear(width // 2 + width, 4 * width)
        self.look = Attention(settings)
        if settings.deliberate:
            self.recall, self.gate = Attention(settings), nn.Linear(3 * width, width)
            self.refine = nn.Linear(3 * width, 4 * width)
        else:
            self.merge = nn.Linear(2 * width, width)
        self.classify, self.dropout = nn.Linear(width, words), nn.Dropout(_DROPOUT)
        self.register_buffer("banned", -1e4 * (torch.arange(words) < END), persistent=False)

    def forward(self, token: Tensor, visible: Tensor, given: Tensors) -> tuple[Tensor, Tensors]:
        draft, cell, *second = given["state"].split(self.width, 2)
        word = self.dropout(self.embed(token)).to(draft.dtype)
        draft, cell = lstm(self.draft(torch.cat([word, draft], 2)) + given["summary"], cell)
        visual = self.look(draft, given["frames"])
        if not second:
            return draft + self.merge(torch.cat([draft, visual], 2)).tanh(), {
                "state": torch.cat([draft, cell], 2)
            }
        text = self.recall(draft, given["refined"], visible)
        share = self.gate(torch.cat([draft, visual, text], 2)).sigmoid()
        context = text + share * (visual - text)
        refined, deep = lstm(self.refine(torch.cat([draft, context, second[0]], 2)), second[1])
        return draft + refined, {
            "state": torch.cat([draft, cell, refined, deep], 2),
            "refined": refined[:, None],
        }

    def logits(self, hidden: Tensor) -> Tensor:
        return self.classify(self.dropout(hidden)) + self.banned


class VideoDeliberation(CaptionModel):
    """Describes a clip in one sentence."""

    name = "video_deliberation"
    defaults = DeliberationSettings()

    encoder: Encoder
    prefill: Prefill
    decoder: DeliberationDecoder

    def __init__(self, settings: DeliberationSettings, vocabulary: Vocabulary) -> None:
        super().__init__(settings, vocabulary)
        self.encoder = encoder = Encoder(settings).requires_grad_(False)
        self.feature_shape = (settings.frames, encoder.channels)
        self.prefill = Prefill(encoder.channels, settings.width)
        self.decoder = DeliberationDecoder(settings, vocabulary.tokenizer.get_vocab_size())

    @property
    def readout(self) -> nn.Linear:
        return self.prefill.project

    def readout_inputs(self, maps: Tensor) -> Tensor:
        return self.encoder.norm(maps.mean((2, 3))) - self.prefill.mean

    @torch.no_grad()
    def start_from(self, features: Tensor, counts: Tensor) -> None:
        self.prefill.mean.copy_(features.mean((0, 1)))
        self.decoder.classify.bias.copy_((counts + 1).log() - counts.sum().log())
