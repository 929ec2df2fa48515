"""What each block costs."""

import copy
import time
from collections import defaultdict
from functools import partial
from statistics import fmean

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from edge.models.base import Model, synthetic_images
from edge.pruning.blocks import fuse_within_blocks

_ROUNDS, _IMAGES = 15, {"cpu": 2, "cuda": 64}


@torch.no_grad()
def block_shares(model: Model) -> dict[str, float]:
    """Each droppable block's share of the backbone's time on this device, but at most that of its arithmetic.

    A block that waits on memory takes a larger share in float than it will in INT8.
    """
    backbone, device = copy.deepcopy(model.backbone), next(model.parameters()).device
    images, names = (
        synthetic_images(_IMAGES[device.type], model.settings.image_size).to(device),
        backbone.droppable(),
    )
    with FlopCounterMode(display=False) as counter:
        backbone(images[:1])
    work = {name: sum(counter.get_flop_counts()[f"Backbone.net.{name}"].values()) for name in names}
    marks: dict[str, list[float]] = defaultdict(list)

    def mark(name: str, *_: Tensor | nn.Module) -> None:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        marks[name].append(time.perf_counter())

    fuse_within_blocks(backbone)
    for name, part in {"": backbone, **{name: backbone.net.get_submodule(name) for name in names}}.items():
        part.register_forward_pre_hook(partial(mark, name))
        part.register_forward_hook(partial(mark, name))
    for _ in range(_ROUNDS):
        backbone.to(memory_format=torch.channels_last)(images)
    # Shares are taken within a round and blocks of one layer are alike, so a busy machine moves them little.
    spans = {
        name: torch.tensor(times, dtype=torch.float64).view(-1, 2).diff()[:, 0]
        for name, times in marks.items()
    }
    layers = defaultdict(list)
    for name in names:
        layers[name.partition(".")[0]].append(float((spans[name] / spans[""]).median()))
    return {n: min(fmean(layers[n.partition(".")[0]]), work[n] / counter.get_total_flops()) for n in names}
