"""The training loop. It saves its state after each epoch, and a run that was stopped goes on from there."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from edge.runtime.errors import EdgeError
from edge.runtime.progress import track
from edge.training.cache import load_tensors, save_tensors

log = logging.getLogger(__name__)

_LEAST_UPDATES = 300


@dataclass(frozen=True)
class Schedule:
    epochs: int
    batch_size: int
    learning_rate: float
    seed: int = 0

    def __post_init__(self) -> None:
        if not (self.epochs >= 1 and self.batch_size >= 1 and self.learning_rate > 0):
            raise EdgeError("the epochs, the batch size and the learning rate must be positive")

    @classmethod
    def for_set(cls, examples: int, epochs: int, batch_size: int, learning_rate: float) -> "Schedule":
        """With those epochs, or enough more that a small set gets its updates."""
        return cls(max(epochs, _LEAST_UPDATES // math.ceil(examples / batch_size)), batch_size, learning_rate)

    def changed(self, *values: Any) -> "Schedule":
        """With each field in turn replaced, unless its value is None."""
        return Schedule(
            *(old if new is None else new for old, new in zip(astuple(self), values, strict=True))
        )

    def gentler(self, seed: int) -> "Schedule":
        """For a head that is trained already."""
        return Schedule(math.ceil(self.epochs / 12), self.batch_size, self.learning_rate / 10, seed)


def fit(
    model: nn.Module,
    schedule: Schedule,
    epoch_batches: Callable[[], Sequence[Any]],
    loss_of: Callable[[Any], Tensor],
    describe_progress: Callable[[], str],
    resume: Path,
) -> None:
    """Each epoch has its own seed, so a resumed run ends with the weights of an unbroken one."""
    trained = _trained(model)
    optimizer = torch.optim.AdamW(trained.values(), weight_decay=0.1, fused=True)
    for epoch in range(_restore(resume, model, optimizer), schedule.epochs):
        torch.manual_seed(schedule.seed * 100_003 + epoch)
        batches, total = epoch_batches(), 0.0
        model.train()
        for step, batch in enumerate(track(batches, f"epoch {epoch + 1}", len(batches))):
            done = (epoch + (step + 0.5) / len(batches)) / schedule.epochs
            optimizer.param_groups[0]["lr"] = schedule.learning_rate * min(done / 0.1, (1 - done) / 0.9)
            optimizer.zero_grad()
            loss = loss_of(batch)
            loss.backward()
            nn.utils.clip_grad_norm_(trained.values(), 1.0)
            optimizer.step()
            total += loss.item() / len(batches)
        if not math.isfinite(total):
            raise EdgeError("training diverged; lower --learning-rate")
        model.eval()
        _save(resume, epoch + 1, model, optimizer)
        log.info("epoch %d of %d: loss %.3f%s", epoch + 1, schedule.epochs, total, describe_progress())
    model.eval()


def batches_by_length(indices: Tensor, lengths: Tensor, size: int, pooled: int) -> list[Tensor]:
    """In random order. Sorting `pooled` batches at a time by length spares most of the padding."""
    pools = indices[torch.randperm(len(indices))].split(pooled * size)
    batches = torch.cat([pool[lengths[pool].argsort(stable=True)] for pool in pools]).split(size)
    return [batches[index] for index in torch.randperm(len(batches)).tolist()]


def _trained(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def _save(path: Path, epochs: int, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    """The buffers go too, since BatchNorm learns its statistics in them."""
    tensors = {"epochs": torch.tensor(epochs), **dict(model.named_buffers())}
    for name, weight in _trained(model).items():
        tensors[name] = weight
        tensors |= {f"{name}/{key}": value for key, value in optimizer.state[weight].items()}
    save_tensors(path, tensors)


@torch.no_grad()
def _restore(path: Path, model: nn.Module, optimizer: torch.optim.Optimizer) -> int:
    """Returns the number of epochs that are done."""
    if (tensors := load_tensors(path)) is None:
        return 0
    for name, buffer in model.named_buffers():
        buffer.copy_(tensors[name])
    for name, weight in _trained(model).items():
        weight.copy_(tensors[name])
        state = {key.removeprefix(f"{name}/"): v for key, v in tensors.items() if key.startswith(f"{name}/")}
        optimizer.state[weight] = {  # The fused optimizer needs them laid out as the weight is.
            key: torch.empty_like(weight).copy_(value) if value.ndim else value.to(weight.device, copy=True)
            for key, value in state.items()
        }
    log.info("resuming after epoch %d", tensors["epochs"])
    return int(tensors["epochs"])
