"""What a model declares, so that training, export and the backends need not know its name."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar

import torch
from tokenizers import Tokenizer
from torch import Tensor, nn

from edge.models.backbone import Backbone
from edge.runtime.errors import EdgeError


@dataclass(frozen=True)
class Settings:
    """What `--set` changes. A model adds its own fields."""

    backbone: str = "timm/resnet50.a1_in1k"
    revision: str = "main"
    """The hub revision of the backbone's weights. Empty when the checkpoint holds them itself."""
    image_size: int = 224

    def __post_init__(self) -> None:
        if not 64 <= self.image_size <= 1024:
            raise EdgeError(f"image_size must be from 64 to 1024, not {self.image_size}")

    def changed(self, changes: Mapping[str, str]) -> "Settings":
        current, parsed = asdict(self), {}
        for key, text in changes.items():
            if key not in current:
                raise EdgeError(f"unknown setting {key!r}; choose from {', '.join(current)}")
            try:
                parsed[key] = type(current[key])(text)
            except ValueError:
                raise EdgeError(f"{key} takes a value such as {current[key]}, not {text!r}") from None
        return replace(self, **parsed)


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: Tokenizer
    labels: list[str]


@dataclass(frozen=True)
class Stage:
    """A pure tensor function. Its outputs have as many rows as its first input."""

    module: nn.Module
    example: Callable[[int], dict[str, Tensor]]
    """Synthetic inputs by name, in the order that the module takes them, for a number of rows."""
    outputs: tuple[str, ...]
    int8: bool = False
    """Whether its convolutions are quantized. Such a stage takes the images alone."""
    own_rows: tuple[str, ...] = ()
    """The inputs whose number of rows is independent of the others'."""


class Model(nn.Module, ABC):
    """It is built with untrained weights and no download. Loading them is the checkpoint's job."""

    name: ClassVar[str]
    task: ClassVar[str]
    defaults: ClassVar[Settings]

    def __init__(self, settings: Any, vocabulary: Vocabulary) -> None:
        super().__init__()
        self.settings, self.vocabulary = settings, vocabulary

    @property
    def backbone(self) -> Backbone:
        return next(module for module in self.modules() if isinstance(module, Backbone))

    @abstractmethod
    def stages(self) -> dict[str, Stage]:
        """The stages that the task's pipeline calls."""


class VqaModel(Model):
    """A question answerer whose `encode` stage is frozen in training, so that its outputs can be cached."""

    task = "vqa"

    @abstractmethod
    def adapt_encoder(self, images: Iterable[Tensor]) -> None:
        """Fits the encoder to batches of uint8 images, before training starts."""

    @abstractmethod
    def logits(self, tokens: Tensor, regions: Tensor, seen: Tensor | None = None) -> Tensor:
        """Scores every answer. If only some questions have regions, `seen` holds their rows."""


def as_tuple(outputs: Tensor | tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return outputs if isinstance(outputs, tuple) else (outputs,)


def synthetic_images(count: int, size: int, seed: int = 0) -> Tensor:
    """uint8 `(count, size, size, 3)` clouds, with detail at every scale as photos have."""
    random = torch.Generator().manual_seed(seed)
    image = torch.zeros(count, 3, size, size)
    for cells in (2, 4, 8, 16, 32, 64):
        grey, colour = (torch.randn(count, channels, cells, cells, generator=random) for channels in (1, 3))
        image += nn.functional.interpolate(grey + colour / 2, size, mode="bilinear") / cells**0.3
    return (118 + 55 * image).clamp(0, 255).byte().permute(0, 2, 3, 1).contiguous()
