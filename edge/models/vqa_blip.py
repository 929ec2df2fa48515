"""BLIP: a ViT reads the photo, one BERT reads the question beside it, and another writes the answer."""

from dataclasses import dataclass
from itertools import chain
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from edge.calibration.dense import Dense
from edge.models.base import Stage, Vocabulary, noise, require_range, synthetic_images
from edge.models.hub import Names, Saved
from edge.models.prompted import PromptedModel, PromptedSettings, example_tokens, tower_config, tower_settings
from edge.models.search import Decoder, Tensors
from edge.models.transformer import (
    Memory,
    Tower,
    VisionEncoder,
    hiding,
    pairs,
    remembered,
    seen_by_beams,
)
from edge.runtime.bundle import Preprocessing
from edge.runtime.prompts import PADDING, Prompt

_TOWER = {"hidden_size": 768, "num_hidden_layers": 12, "intermediate_size": 3072}
_VISION = _TOWER | {"num_attention_heads": 12, "layer_norm_eps": 1e-5, "image_size": 384, "patch_size": 16}
_TEXT = _TOWER | {"num_attention_heads": 8, "layer_norm_eps": 1e-12, "max_position_embeddings": 512}
_TEXT |= {"vocab_size": 30_524, "bos_token_id": 30_522, "sep_token_id": 102}
"""What a key that config.json leaves out means."""
_HEAD, _TIED = "text_decoder.cls.predictions", "text_decoder.bert.embeddings.word_embeddings.weight"


@dataclass(frozen=True)
class BlipSettings(PromptedSettings):
    backbone: str = "Salesforce/blip-vqa-base"
    image_size: int = 384
    start_token: int = 30_522
    end_token: int = 102

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("start_token", "end_token"):
            require_range(name, getattr(self, name), 0, self.words - 1)

    @property
    def preprocessing(self) -> Preprocessing:
        return Preprocessing(self.image_size, filter=self.filter)


class Words(nn.Module):
    def __init__(self, settings: BlipSettings) -> None:
        super().__init__()
        self.words = nn.Embedding(settings.words, settings.text_width)
        self.places = nn.Embedding(settings.positions, settings.text_width)
        self.norm = nn.LayerNorm(settings.text_width, settings.text_eps)

    def forward(self, tokens: Tensor, places: Tensor) -> Tensor:
        return self.norm(self.words(tokens) + self.places(places))


class Reader(nn.Module):
    """Gives the keys and values that each layer of the decoder finds in the question."""

    def __init__(self, settings: BlipSettings) -> None:
        super().__init__()
        shape = settings.shape("text", "bert")
        self.embed, self.tower = Words(settings), Tower(shape)
        self.photo, self.question = Memory(shape, settings.vision_width), Memory(shape, shape.width)

    def forward(self, tokens: Tensor, pictures: Tensor) -> tuple[Tensor, ...]:
        present = tokens != PADDING
        x = self.embed(tokens.clamp(min=0), torch.arange(tokens.shape[1], device=tokens.device))
        x, _ = self.tower(x, hiding(present[:, None, None], x), memories=self.photo(pictures))
        return present.int(), *chain.from_iterable(self.question(x))


class Writer(Decoder):
    def __init__(self, settings: BlipSettings) -> None:
        super().__init__()
        shape = settings.shape("text", "bert")
        self.layers = shape.layers
        self.start, self.end, self.state = settings.start_token, settings.end_token, {}
        self.context, self.caches = remembered(shape)
        self.embed, self.tower, self.turn = Words(settings), Tower(shape), Dense(shape.width, shape.width)
        self.classify = Dense(shape.width, settings.words, norm=nn.LayerNorm(shape.width, shape.eps))

    def forward(self, token: Tensor, visible: Tensor, given: Tensors) -> tuple[Tensor, Tensors]:
        x = self.embed(token, visible[:, 0].int().sum(2))
        pasts = [[pair] for pair in pairs(given, "said", self.layers)]
        memories = pairs(given, "asked", self.layers)
        asked = hiding(given["present"][:, None, None] > 0, x)
        x, made = self.tower(x, hiding(seen_by_beams(visible), x), pasts, memories, asked)
        return x, dict(zip(self.caches, made, strict=True))

    def logits(self, hidden: Tensor) -> Tensor:
        return self.classify(nn.functional.gelu(self.turn(hidden)))


def _bert_names(ours: str, theirs: str, memory: str) -> Names:
    layer = f"{theirs}.encoder.layer.#"
    block: Names = {
        "qkv": tuple(f"{layer}.attention.self.{part}" for part in ("query", "key", "value")),
        "mix": f"{layer}.attention.output.dense",
        "mixed": f"{layer}.attention.output.LayerNorm",
        "ask": f"{layer}.crossattention.self.query",
        "gather": f"{layer}.crossattention.output.dense",
        "gathered": f"{layer}.crossattention.output.LayerNorm",
        "up": f"{layer}.intermediate.dense",
        "down": f"{layer}.output.dense",
        "done": f"{layer}.output.LayerNorm",
    }
    return {
        **{f"{ours}.tower.#.{part}": name for part, name in block.items()},
        f"reader.{memory}.layers.#": (
            f"{layer}.crossattention.self.key",
            f"{layer}.crossattention.self.value",
        ),
        f"{ours}.embed.words": f"{theirs}.embeddings.word_embeddings",
        f"{ours}.embed.places": f"{theirs}.embeddings.position_embeddings",
        f"{ours}.embed.norm": f"{theirs}.embeddings.LayerNorm",
    }


class VqaBlip(PromptedModel):
    """Answers questions about a photo in its own words. It is pretrained, accurate and large."""

    name, task, architecture = "vqa_blip", "vqa", "BlipForQuestionAnswering"
    defaults = BlipSettings()
    special_tokens = ("[CLS]", "[SEP]")
    names: ClassVar[Names] = {
        "vision.embed": "vision_model.embeddings.patch_embedding",
        "vision.first": "vision_model.embeddings.class_embedding",
        "vision.places": "vision_model.embeddings.position_embedding",
        "vision.tower.#.qkv.norm": "vision_model.encoder.layers.#.layer_norm1",
        "vision.tower.#.qkv": "vision_model.encoder.layers.#.self_attn.qkv",
        "vision.tower.#.mix": "vision_model.encoder.layers.#.self_attn.projection",
        "vision.tower.#.up.norm": "vision_model.encoder.layers.#.layer_norm2",
        "vision.tower.#.up": "vision_model.encoder.layers.#.mlp.fc1",
        "vision.tower.#.down": "vision_model.encoder.layers.#.mlp.fc2",
        "vision.norm": "vision_model.post_layernorm",
        **_bert_names("reader", "text_encoder", "photo"),
        **_bert_names("decoder", "text_decoder.bert", "question"),
        "decoder.turn": f"{_HEAD}.transform.dense",
        "decoder.classify.norm": f"{_HEAD}.transform.LayerNorm",
        "decoder.classify.weight": f"{_HEAD}.decoder.weight|{_TIED}",
        "decoder.classify.bias": f"{_HEAD}.decoder.bias|{_HEAD}.bias",
    }

    def __init__(self, settings: BlipSettings, vocabulary: Vocabulary) -> None:
        super().__init__(settings, vocabulary)
        first, last = map(self.token, self.special_tokens)
        self.vision = VisionEncoder(settings.shape("vision", "vit"), settings.image_size, settings.patch)
        self.reader, self.decoder = Reader(settings), Writer(settings)
        self.prompt = Prompt(settings.end_token, settings.question_tokens, photo=[first, "$question", last])

    @classmethod
    def read_config(cls, saved: Saved) -> dict[str, Any]:
        vision, text = _VISION | saved.config["vision_config"], _TEXT | saved.config["text_config"]
        saved.require(vision, hidden_act="gelu")
        saved.require(text, hidden_act="gelu", is_decoder=True)
        ends = {"start_token": text["bos_token_id"], "end_token": text["sep_token_id"]}
        return tower_settings("vision", vision) | tower_settings("text", text) | ends

    def their_config(self) -> dict[str, Any]:
        ends = {"bos_token_id": self.settings.start_token, "sep_token_id": self.settings.end_token}
        text = tower_config("text", self.settings) | ends
        return {
            "vision_config": tower_config("vision", self.settings),
            "text_config": text,
            "tie_word_embeddings": False,
        }

    def first_stages(self) -> tuple[Stage, Stage]:
        def image(rows: int) -> Tensors:
            return {"image": synthetic_images(rows, self.settings.image_size)}

        def question(rows: int) -> Tensors:
            tokens = example_tokens(self.reader.embed.words, rows, 9 + rows)
            return {"tokens": tokens, "pictures": noise(rows, *self.vision.places.shape) / 2}

        lengths = {"tokens": self.settings.question_tokens + 2}
        open_axes = self.decoder.open_axes() | {"tokens": (0, "tokens")}
        return (
            Stage(self.vision, image, ("pictures",)),
            Stage(
                self.reader,
                question,
                tuple(self.decoder.context),
                dense="prompt",
                lengths=lengths,
                open=open_axes,
            ),
        )
