"""Question-guided attention over a photo's regions, and relations among the best at several scales."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from edge.cpp_ext.library import MAX_REGIONS, SCALES, SLOTS
from edge.cpp_ext.modules import RelationPooling
from edge.models.backbone import STRIDE, Backbone
from edge.models.base import Settings, Stage, Vocabulary, VqaModel, noise
from edge.runtime.errors import EdgeError

WORDS_PER_READ = 16


@dataclass(frozen=True)
class RelationSettings(Settings):
    width: int = 256
    """Of a region, and of the question's state."""
    top_regions: int = 6
    """How many regions take part in relations. 0 leaves relations out."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.width % 16 or not 16 <= self.width <= 2048:
            raise EdgeError(f"width must be a multiple of 16 up to 2048, not {self.width}")
        most = min(MAX_REGIONS, self.grid**2)
        if self.top_regions and not max(SCALES) <= self.top_regions <= most:
            raise EdgeError(f"top_regions must be 0, or from {max(SCALES)} to {most}, not {self.top_regions}")

    @property
    def grid(self) -> int:
        return math.ceil(self.image_size / STRIDE)


class Encoder(nn.Module):
    """The regions are the cells of the backbone's last feature map, projected to `width`."""

    def __init__(self, settings: RelationSettings) -> None:
        super().__init__()
        self.backbone = Backbone(settings.backbone, settings.dropped)
        if settings.width > self.backbone.channels:
            raise EdgeError(f"width must not exceed the backbone's {self.backbone.channels} channels")
        self.project = nn.Conv2d(self.backbone.channels, settings.width, 1)
        self.norm = nn.LayerNorm(settings.width, eps=1e-3)

    def forward(self, image: Tensor) -> Tensor:
        return self.norm(self.project(self.backbone(image)).flatten(2).transpose(1, 2))

    @torch.no_grad()
    def fit_projection(self, images: Iterable[Tensor]) -> None:
        """Principal components, half whitened. They need no labels, so they cannot overfit a small set."""
        cells = torch.cat([self.backbone(batch).flatten(2).transpose(1, 2).flatten(0, 1) for batch in images])
        variances, axes = torch.linalg.eigh(cells.T.cov().double())
        variances = variances[-self.project.out_channels :].clamp(min=1e-4 * float(variances[-1]) + 1e-12)
        weight = axes[:, -len(variances) :].T / variances[:, None] ** 0.25 / variances.sqrt().mean().sqrt()
        self.project.load_state_dict(
            {"weight": weight[..., None, None], "bias": -weight @ cells.mean(0).double()}
        )


class Reader(nn.Module):
    """A GRU over the question's words. It is not an nn.GRU, which `torch.compile` refuses."""

    def __init__(self, words: int, width: int) -> None:
        super().__init__()
        self.width = width
        self.embed, self.dropout = nn.Embedding(words, width // 2), nn.Dropout(0.15)
        self.from_word, self.from_state = nn.Linear(width // 2, 3 * width), nn.Linear(width, 3 * width)
        nn.init.normal_(self.embed.weight, std=0.3)

    def forward(self, state: Tensor, tokens: Tensor) -> Tensor:
        """Reads a fixed number of words, unrolled, since a CUDA graph cannot hold a loop."""
        parts, words = [2 * self.width, self.width], self.from_word(self.embed(tokens))
        for word, present in zip(words.split(1, 1), (tokens > 0).split(1, 1), strict=True):
            word_gates, word_new = word.flatten(1).split(parts, 1)
            state_gates, state_new = self.from_state(state).split(parts, 1)
            reset, keep = (word_gates + state_gates).sigmoid().split(self.width, 1)
            new = (word_new + reset * state_new).tanh()
            state = torch.where(present, new + keep * (state - new), state)
        return state

    def whole(self, tokens: Tensor) -> Tensor:
        """The state after each question's last word, from PyTorch's own GRU kernel."""
        words = self.dropout(self.embed(tokens))
        weights = [self.from_word.weight, self.from_state.weight, self.from_word.bias, self.from_state.bias]
        start = words.new_zeros(1, len(words), self.width)
        states, _ = torch.gru(words, start, weights, True, 1, 0.0, self.training, False, batch_first=True)
        return states[torch.arange(len(tokens), device=tokens.device), (tokens > 0).sum(1) - 1]


class Relations(nn.Module):
    """Pools every pair, triple and quadruple of the best regions, each weighted by its attention."""

    lead: Tensor

    def __init__(self, width: int, count: int, regions: int) -> None:
        super().__init__()
        # Each backend orders ties in its own way, so earlier regions get a slight lead.
        self.register_buffer("lead", torch.arange(regions, 0, -1, dtype=torch.int32), persistent=False)
        self.count, inner = count, width // 4
        self.slots = nn.Linear(width, SLOTS * inner, bias=False)
        self.bias = nn.Linear(width, len(SCALES) * inner)
        self.pool = RelationPooling(count)
        self.out = nn.Linear(len(SCALES) * inner, width)

    def forward(self, regions: Tensor, scores: Tensor, attention: Tensor, question: Tensor) -> Tensor:
        best = (scores.float() + 1e-5 * self.lead.float()).topk(self.count).indices
        chosen = regions.gather(1, best[..., None].expand(-1, -1, regions.shape[2]))
        chosen = chosen * attention.gather(1, best)[..., None]
        projections = self.slots(chosen).unflatten(2, (SLOTS, -1))
        return self.out(
            self.pool(projections, self.bias(question).unflatten(1, (len(SCALES), -1))).flatten(1)
        )


class Answerer(nn.Module):
    boxes: Tensor

    def __init__(self, settings: RelationSettings, labels: int) -> None:
        super().__init__()
        width = settings.width
        corners = torch.cartesian_prod(*[torch.arange(settings.grid)] * 2)
        self.register_buffer(
            "boxes", torch.cat([corners, corners + 1], 1) / settings.grid - 0.5, persistent=False
        )
        self.place = nn.Linear(4, width, bias=False)
        self.region_key, self.question_key = nn.Linear(width, width // 4), nn.Linear(width, width // 4)
        self.relevance = nn.Linear(width // 4, 1, bias=False)
        self.relations = (
            Relations(width, settings.top_regions, len(corners)) if settings.top_regions else None
        )
        self.visual, self.gate, self.language = (nn.Linear(width, width) for _ in range(3))
        self.classify = nn.Linear(width, labels)
        self.feature_dropout, self.dropout = nn.Dropout(0.3), nn.Dropout(0.4)

    def forward(self, state: Tensor, regions: Tensor, owner: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        logits = self.logits(state, regions.index_select(0, owner)).float()
        score, index = logits.softmax(1).topk(1)
        return index[:, 0].int(), score[:, 0], logits

    def logits(self, question: Tensor, regions: Tensor, seen: Tensor | None = None) -> Tensor:
        """What the photo says is added to what the question suggests, so either can be learnt alone."""
        fused = self.language(question)
        if seen is None:
            fused = fused + self._look(question, regions)
        elif len(seen):
            fused = fused.index_add(0, seen, self._look(question[seen], regions))
        return self.classify(self.dropout(fused.relu()))

    def _look(self, question: Tensor, regions: Tensor) -> Tensor:
        if self.training:
            regions = regions * self.feature_dropout(torch.ones_like(regions[:, :1]))
        regions = regions + self.place(self.boxes)
        joint = self.region_key(regions).relu() * self.question_key(question).relu()[:, None]
        scores = self.relevance(joint).flatten(1)
        attention = scores.softmax(1)
        evidence = self.visual((attention[:, None] @ regions).flatten(1))
        if self.relations:
            evidence = evidence + self.relations(regions, scores, attention, question)
        return self.dropout(evidence) * self.gate(question).sigmoid()


class VqaRelation(VqaModel):
    """Answers questions about a photo, from a fixed list of answers."""

    name = "vqa_relation"
    defaults = RelationSettings()

    def __init__(self, settings: RelationSettings, vocabulary: Vocabulary) -> None:
        super().__init__(settings, vocabulary)
        self.encoder = Encoder(settings).requires_grad_(False)
        self.reader = Reader(vocabulary.tokenizer.get_vocab_size(), settings.width)
        self.answerer = Answerer(settings, len(vocabulary.labels))

    @property
    def readout(self) -> nn.Conv2d:
        return self.encoder.project

    def adapt_encoder(self, images: Iterable[Tensor]) -> None:
        self.encoder.fit_projection(images)

    def logits(self, tokens: Tensor, regions: Tensor, seen: Tensor | None = None) -> Tensor:
        return self.answerer.logits(self.reader.whole(tokens), regions, seen)

    def stages(self) -> dict[str, Stage]:
        settings = self.settings

        def words(rows: int) -> dict[str, Tensor]:
            tokens = (1000 * noise(rows, WORDS_PER_READ)).int() % self.reader.embed.num_embeddings
            tokens[:, WORDS_PER_READ // 2 :] = 0
            return {"state": torch.zeros(rows, settings.width), "tokens": tokens}

        def features(rows: int) -> dict[str, Tensor]:
            state, regions = (
                noise(rows, settings.width).tanh() / 2,
                noise(rows, settings.grid**2, settings.width),
            )
            return {"state": state, "regions": regions, "owner": torch.arange(rows, dtype=torch.int32)}

        return {
            "encode": self.encode_stage(self.encoder, "regions"),
            "read": Stage(self.reader, words, ("next_state",)),
            "answer": Stage(self.answerer, features, ("index", "score", "logits"), own_rows=("regions",)),
        }
