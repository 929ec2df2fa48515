"""A timm ResNet that takes uint8 pixels, and where its weights come from."""

import json
from collections.abc import Iterable
from pathlib import Path

import safetensors.torch
import timm
import torch
from timm.models import ResNet
from torch import Tensor, nn

from edge.models.hub import download
from edge.runtime.errors import EdgeError, one_line

STRIDE = 32
_WEIGHTS = "model.safetensors"


class Normalize(nn.Module):
    """uint8 `(N, H, W, 3)` to normalized `(N, 3, H, W)`. The frames of clips become rows."""

    mean: Tensor
    gain: Tensor

    def __init__(self, mean: list[float], std: list[float]) -> None:
        super().__init__()
        self.register_buffer("mean", 255 * torch.tensor(mean))
        self.register_buffer("gain", 1 / (255 * torch.tensor(std)))

    def forward(self, image: Tensor) -> Tensor:
        # Constants as long as a row let ONNX Runtime work in vectors, not on 3 values at a time.
        mean, gain = (constant.repeat(image.shape[-2], 1) for constant in (self.mean, self.gain))
        return ((image.to(mean.dtype) - mean) * gain).flatten(0, -4).permute(0, 3, 1, 2)


class Backbone(nn.Module):
    """`source` is a timm name, with or without `timm/`, or a folder that timm saved a model in.

    `dropped` names blocks to leave out, between commas. With `classes`, it also holds a head, `net.fc`.
    """

    def __init__(self, source: str, dropped: str = "", classes: int = 0) -> None:
        super().__init__()
        self._loaded: Path | None = None
        self._folder = Path(source) if Path(source, "config.json").is_file() else None
        try:
            saved = json.loads((self._folder / "config.json").read_bytes()) if self._folder else {}
            self.architecture: str = saved.get("architecture", source.removeprefix("timm/"))
            if not timm.is_model(self.architecture):
                raise ValueError("timm has no such model")
            net = timm.create_model(self.architecture, num_classes=classes)
        except (ValueError, RuntimeError) as error:
            raise EdgeError(f"unknown backbone {source!r}: {one_line(error)}") from error
        if not isinstance(net, ResNet):
            raise EdgeError(
                f"the backbone {source!r} is not a ResNet; choose one such as timm/resnet18.a1_in1k"
            )
        self.config = config = {**vars(net)["pretrained_cfg"], **saved.get("pretrained_cfg", {}), **saved}
        self._repository = config.get("hf_hub_id")
        self.normalize = Normalize(config["mean"], config["std"])
        self.net, self.channels = net, net.num_features
        self.drop(filter(None, map(str.strip, dropped.split(","))))

    def forward(self, image: Tensor) -> Tensor:
        return self.net.forward_features(self.normalize(image))

    def levels(self, image: Tensor) -> list[Tensor]:
        """The feature maps at strides 4 to 32."""
        net = self.net
        maps = [net.maxpool(net.act1(net.bn1(net.conv1(self.normalize(image)))))]
        for name in ("layer1", "layer2", "layer3", "layer4"):
            maps.append(net.get_submodule(name)(maps[-1]))
        return maps[1:]

    def blocks(self) -> dict[str, nn.Module]:
        """The residual blocks that are left, in order, by names such as `layer3.4`."""
        named = self.net.named_modules()
        return {name: part for name, part in named if name.count(".") == 1 and hasattr(part, "downsample")}

    def droppable(self) -> list[str]:
        """The blocks whose output has their input's shape."""
        return [name for name, block in self.blocks().items() if block.downsample is None]

    def drop(self, names: Iterable[str]) -> None:
        """The other blocks keep their names, and so their pretrained weights."""
        for name in names:
            if name not in self.droppable():
                raise EdgeError(f"cannot drop {name!r}; choose from {', '.join(self.droppable()) or 'none'}")
            self.net.set_submodule(name, nn.Identity())

    def load_pretrained(self, revision: str) -> str:
        """Loads the weights. Returns the hub commit that they came from, or nothing for a folder."""
        path = self._folder / _WEIGHTS if self._folder else self._download(revision)
        try:
            weights, ours = safetensors.torch.load_file(path), self.net.state_dict()
            # A head for other classes keeps its own weights.
            fitting = {k: weights.get(k, w) for k, w in ours.items() if k.startswith("fc.")}
            weights |= {k: w if w.shape == ours[k].shape else ours[k] for k, w in fitting.items()}
            self.net.load_state_dict({key: value for key, value in weights.items() if key in ours})
        except (OSError, RuntimeError, safetensors.SafetensorError) as error:
            raise EdgeError(f"cannot load the backbone from {path}: {one_line(error)}") from error
        self._loaded = path
        return "" if self._folder else path.parent.name

    def as_published(self) -> set[str]:
        """The keys of its state that `load_pretrained`, or the constructor, would give again."""
        published = safetensors.torch.load_file(self._loaded) if self._loaded else {}
        state = self.net.state_dict()
        same = (
            key for key in state.keys() & published.keys() if torch.equal(state[key].cpu(), published[key])
        )
        return {*(f"net.{key}" for key in same), *(f"normalize.{key}" for key in self.normalize.state_dict())}

    @torch.no_grad()
    def randomize(self, images: Tensor) -> None:
        """Makes an untrained network behave like a trained one: live branches, and activations near 1."""
        for norm in self.modules():
            if isinstance(norm, nn.BatchNorm2d):
                norm.weight.clamp_(min=0.2)
                norm.bias.fill_(0.1)
                norm.momentum = None
        self.train()(images)
        self.eval()

    def _download(self, revision: str) -> Path:
        if not self._repository or not (path := download(self._repository, _WEIGHTS, revision)):
            raise EdgeError(f"the hub has no weights for {self.architecture}; choose another backbone")
        return path
