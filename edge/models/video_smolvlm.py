"""SmolVLM2: SigLIP turns each frame into a few tokens, and a Llama reads them within the prompt."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from edge.calibration.dense import Dense
from edge.models.base import Stage, Vocabulary, noise, require_range, synthetic_images
from edge.models.hub import Names, Saved
from edge.models.prompted import PromptedModel, PromptedSettings, example_tokens, tower_config, tower_settings
from edge.models.search import Decoder, Tensors
from edge.models.transformer import (
    RmsNorm,
    Shape,
    Tower,
    VisionEncoder,
    hiding,
    pairs,
    remembered,
    seen_by_beams,
)
from edge.runtime.bundle import Preprocessing
from edge.runtime.errors import EdgeError
from edge.runtime.prompts import FIRST_PICTURE, PADDING, PICTURE, Piece, Prompt

_VISION = {"hidden_size": 1152, "num_hidden_layers": 12, "num_attention_heads": 16, "intermediate_size": 3072}
_VISION |= {"image_size": 224, "patch_size": 32}
_TEXT = {"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32, "intermediate_size": 11_008}
_TEXT |= {"vocab_size": 32_000, "max_position_embeddings": 2048}
_EITHER = {"layer_norm_eps": 1e-6, "rms_norm_eps": 1e-6, "rope_theta": 10_000.0}
"""What a key that config.json leaves out means."""
_SPARE_TOKENS = 64
"""What a prompt may need besides its frames and its question, with room for the times of a long video."""


@dataclass(frozen=True)
class SmolSettings(PromptedSettings):
    backbone: str = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
    image_size: int = 512
    max_tokens: int = 64
    filter: str = "lanczos"
    vision_eps: float = 1e-6
    text_width: int = 576
    text_layers: int = 30
    text_heads: int = 9
    text_inner: int = 1536
    text_eps: float = 1e-5
    words: int = 49_280
    positions: int = 8192
    key_heads: int = 3
    rope_theta: float = 100_000.0
    shuffle: int = 4
    """So many patches, each way, become one token."""
    frames: int = 8
    instruction: str = "Give a one-sentence caption for the provided $medium."
    """What `caption` asks. `$medium` is "image" or "video"."""

    keep_calibration: ClassVar = (*PromptedSettings.keep_calibration, "frames", "instruction")

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range("frames", self.frames, 1, 64)
        if self.image_size // self.patch % self.shuffle or self.text_heads % self.key_heads:
            raise EdgeError("shuffle must divide the patches, and key_heads the heads")
        if not self.instruction.strip():
            raise EdgeError("the instruction has no words")
        if self.prompt_tokens + self.max_tokens > self.positions:
            raise EdgeError(f"the frames, question and text need over the model's {self.positions} positions")

    @property
    def preprocessing(self) -> Preprocessing:
        return Preprocessing(self.image_size, filter=self.filter, frames=self.frames, photos=True)

    @property
    def picture_tokens(self) -> int:
        return (self.image_size // self.patch // self.shuffle) ** 2

    @property
    def prompt_tokens(self) -> int:
        return self.frames * (self.picture_tokens + 16) + self.question_tokens + _SPARE_TOKENS

    @property
    def llama(self) -> Shape:
        return replace(self.shape("text", "llama"), key_heads=self.key_heads)


class Encoder(nn.Module):
    """uint8 `(rows, frames, size, size, 3)` to `(rows, frames, tokens, width)`."""

    def __init__(self, settings: SmolSettings) -> None:
        super().__init__()
        self.vision = VisionEncoder(settings.shape("vision", "siglip"), settings.image_size, settings.patch)
        self.shuffle, self.side = settings.shuffle, self.vision.side // settings.shuffle
        self.project = Dense(settings.vision_width * self.shuffle**2, settings.text_width, bias=False)

    def forward(self, video: Tensor) -> Tensor:
        x = self.vision(video)
        x = x.reshape(-1, self.side, self.shuffle, self.side, self.shuffle * x.shape[2]).transpose(2, 3)
        return self.project(x.reshape(*video.shape[:2], self.side**2, self.shuffle * x.shape[4]))


class Llama(Decoder):
    """As a `Decoder`, it starts from the prompt's last token."""

    waves: Tensor

    def __init__(self, settings: SmolSettings, start: int, end: int) -> None:
        super().__init__()
        shape = settings.llama
        (_, width), self.layers = shape.head, shape.layers
        self.start, self.end, self.state = start, end, {}
        self.context, self.caches = remembered(shape)
        self.words, self.tower = nn.Embedding(settings.words, shape.width), Tower(shape)
        self.classify = Dense(shape.width, settings.words, False, RmsNorm(shape.width, shape.eps))
        rates = 1 / settings.rope_theta ** (torch.arange(0, width, 2) / width)
        angles = torch.arange(settings.prompt_tokens + settings.max_tokens)[:, None] * rates
        waves = torch.cat([angles.cos(), angles.cos(), -angles.sin(), angles.sin()], 1)
        self.register_buffer("waves", waves, persistent=False)

    def forward(self, token: Tensor, visible: Tensor, given: Tensors) -> tuple[Tensor, Tensors]:
        x, present = self.words(token), given["present"][:, None, None].expand(-1, -1, token.shape[1], -1)
        seen = torch.cat([present > 0, seen_by_beams(visible)], 3)
        pasts = zip(pairs(given, "asked", self.layers), pairs(given, "said", self.layers), strict=True)
        x, made = self.tower(
            x, hiding(seen, x), list(pasts), waves=_waves_at(self.waves, seen.int().sum(3) - 1)
        )
        return x, dict(zip(self.caches, made, strict=True))

    def logits(self, hidden: Tensor) -> Tensor:
        return self.classify(hidden)


class Prefill(nn.Module):
    """Gives each layer's keys and values for the prompt. It stays in float: in INT8 it costs 6% of CIDEr."""

    waves: Tensor

    def __init__(self, llama: Llama) -> None:
        super().__init__()
        self.words, self.tower = llama.words, llama.tower
        self.register_buffer("waves", llama.waves, persistent=False)

    def forward(self, tokens: Tensor, pictures: Tensor) -> tuple[Tensor, ...]:
        seen = pictures.flatten(1, 2)
        wanted = (FIRST_PICTURE - tokens).clamp(0, seen.shape[1] - 1).reshape(seen.shape[0], -1, 1).long()
        x = self.words(tokens.clamp(min=0))
        x = torch.where(
            tokens[..., None] <= FIRST_PICTURE,
            seen.gather(1, wanted.expand(-1, -1, x.shape[2])).reshape(x.shape),
            x,
        )
        places = torch.arange(tokens.shape[1], device=tokens.device)
        earlier = hiding(places <= places[:, None], x)[None, None]
        return (tokens != PADDING).int(), *self.tower(x, earlier, waves=_waves_at(self.waves, places))[1]


def _waves_at(waves: Tensor, places: Tensor) -> list[Tensor]:
    return list(nn.functional.embedding(places, waves).chunk(2, -1))


def _spelt(number: int) -> str:
    """From 1 to 69, as the model read it in training."""
    small = "one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen"
    names = ["", *f"{small} seventeen eighteen nineteen".split()]
    if number < 20:
        return names[number]
    return f"{('twenty', 'thirty', 'forty', 'fifty', 'sixty')[number // 10 - 2]}-{names[number % 10]}".rstrip(
        "-"
    )


class VideoSmolvlm(PromptedModel):
    """Describes a clip or a photo, and answers questions about it. It is pretrained."""

    name, task, architecture = "video_smolvlm", "caption", "SmolVLMForConditionalGeneration"
    defaults = SmolSettings()
    changes_per_point = 10  # One word in eleven is a near tie, which any rounding may tip.
    special_tokens = (
        "<|im_start|>",
        "<fake_token_around_image>",
        "<global-img>",
        "<end_of_utterance>",
        ":",
        "<image>",
    )
    names: ClassVar[Names] = {
        "encoder.vision.embed": "model.vision_model.embeddings.patch_embedding",
        "encoder.vision.places": "model.vision_model.embeddings.position_embedding.weight",
        "encoder.vision.tower.#.qkv.norm": "model.vision_model.encoder.layers.#.layer_norm1",
        "encoder.vision.tower.#.qkv": tuple(
            f"model.vision_model.encoder.layers.#.self_attn.{part}_proj" for part in "qkv"
        ),
        "encoder.vision.tower.#.mix": "model.vision_model.encoder.layers.#.self_attn.out_proj",
        "encoder.vision.tower.#.up.norm": "model.vision_model.encoder.layers.#.layer_norm2",
        "encoder.vision.tower.#.up": "model.vision_model.encoder.layers.#.mlp.fc1",
        "encoder.vision.tower.#.down": "model.vision_model.encoder.layers.#.mlp.fc2",
        "encoder.vision.norm": "model.vision_model.post_layernorm",
        "encoder.project": "model.connector.modality_projection.proj",
        "decoder.words": "model.text_model.embed_tokens",
        "decoder.tower.#.qkv.norm": "model.text_model.layers.#.input_layernorm",
        "decoder.tower.#.qkv": tuple(f"model.text_model.layers.#.self_attn.{part}_proj" for part in "qkv"),
        "decoder.tower.#.mix": "model.text_model.layers.#.self_attn.o_proj",
        "decoder.tower.#.up.norm": "model.text_model.layers.#.post_attention_layernorm",
        "decoder.tower.#.up": tuple(f"model.text_model.layers.#.mlp.{part}_proj" for part in ("gate", "up")),
        "decoder.tower.#.down": "model.text_model.layers.#.mlp.down_proj",
        "decoder.classify.norm": "model.text_model.norm",
        "decoder.classify": "lm_head|model.text_model.embed_tokens",
    }

    decoder: Llama

    def __init__(self, settings: SmolSettings, vocabulary: Vocabulary) -> None:
        super().__init__(settings, vocabulary)
        first, around, whole, end, colon, _ = map(self.token, self.special_tokens)
        self.encoder, self.decoder = Encoder(settings), Llama(settings, colon, end)
        picture: list[Piece] = [around, whole, PICTURE, around]
        intro = (
            f"User: You are provided the following series of {_spelt(settings.frames)} frames "
            "from a $duration [H:MM:SS] video.\n"
        )
        clip: list[Piece] = [first]
        for frame in range(settings.frames):
            clip += [f"{'' if frame else intro}\nFrame from ${{time{frame}}}:", *picture]
        self.prompt = Prompt(
            end,
            settings.question_tokens,
            photo=[first, "User:", *picture, "$question", end, "\nAssistant"],
            clip=[*clip, "\n\n$question", end, "\nAssistant"],
            instruction=settings.instruction,
        )

    @classmethod
    def read_config(cls, saved: Saved) -> dict[str, Any]:
        vision = _EITHER | _VISION | saved.config["vision_config"]
        text = _EITHER | _TEXT | saved.config["text_config"]
        text |= text.get("rope_parameters") or {}
        saved.require(vision, hidden_act="gelu_pytorch_tanh")
        saved.require(text, model_type="llama", hidden_act="silu", rope_type="default", rope_scaling=None)
        heads = text["num_attention_heads"]
        saved.require(text, attention_bias=False, mlp_bias=False, head_dim=text["hidden_size"] // heads)
        return {
            **tower_settings("vision", vision),
            **tower_settings("text", text, "rms_norm_eps"),
            "key_heads": text.get("num_key_value_heads") or heads,
            "rope_theta": float(text["rope_theta"]),
            "shuffle": saved.config.get("scale_factor", 2),
        }

    def their_config(self) -> dict[str, Any]:
        settings = self.settings
        text = tower_config("text", settings, "rms_norm_eps") | {"eos_token_id": self.prompt.end}
        text |= {"num_key_value_heads": settings.key_heads, "rope_theta": settings.rope_theta}
        return {
            "vision_config": tower_config("vision", settings),
            "text_config": text | {"model_type": "llama"},
            "scale_factor": settings.shuffle,
            "image_token_id": self.token("<image>"),
            "pad_token_id": 0,
        }

    def first_stages(self) -> tuple[Stage, Stage]:
        settings = self.settings
        size, each = settings.image_size, settings.picture_tokens

        def video(rows: int) -> Tensors:
            frames = min(rows, settings.frames)
            return {"video": synthetic_images(rows * frames, size).view(rows, frames, size, size, 3)}

        def prompt(rows: int) -> Tensors:
            frames = min(rows, settings.frames)
            tokens = example_tokens(self.decoder.words, rows, frames * each + 16)
            tokens[:, 0] = self.token(self.special_tokens[0])
            tokens[:, 5:-11] = FIRST_PICTURE - torch.arange(frames * each)
            return {"tokens": tokens, "pictures": noise(rows, frames, each, settings.text_width)}

        lengths = {"frames": settings.frames, "tokens": settings.prompt_tokens}
        framed = dict.fromkeys(("video", "pictures") if settings.frames > 1 else (), (0, "frames"))
        open_axes = self.decoder.open_axes() | framed | {"tokens": (0, "tokens")}
        return (
            Stage(self.encoder, video, ("pictures",), lengths=lengths, open=framed),
            Stage(
                Prefill(self.decoder), prompt, tuple(self.decoder.context), lengths=lengths, open=open_axes
            ),
        )
