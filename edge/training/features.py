"""Runs the frozen encoder once over each input, and keeps its outputs on disk for later epochs and runs."""

import hashlib
import json
import logging
import math
import random
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from filelock import FileLock
from torch import Tensor

from edge.calibration.fuse import fuse
from edge.models.base import Model, VqaModel
from edge.runtime.errors import EdgeError
from edge.runtime.feeds.host import Batch, HostFeed
from edge.runtime.folders import cache_folder, write_file
from edge.runtime.pipeline import batches
from edge.runtime.progress import track

log = logging.getLogger(__name__)

_ADAPT_IMAGES, _BATCH, _SAVE_EVERY = 384, 8, 32


@dataclass(frozen=True)
class Features:
    values: np.ndarray
    """FP16, mapped from disk, with a row for each source."""
    rows: dict[Path, int]
    """Only the sources that could be read."""
    key: str

    def take(self, rows: Tensor) -> Tensor:
        return torch.from_numpy(self.values[rows.numpy()]).float()


@torch.no_grad()
def encode_sources(model: Model, sources: Sequence[Path], adapt_on: Sequence[Path] = ()) -> Features:
    """Adapts the model's encoder to any `adapt_on`, then encodes `sources`. It resumes if stopped."""
    key, noun = _cache_key(model, sources, adapt_on), model.settings.media.noun
    folder = cache_folder("features") / key
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"):
        if adapt_on and isinstance(model, VqaModel):
            _adapt(model, adapt_on, folder / "encoder.safetensors")
        stage, device = model.stages()["encode"], model.device
        encoder, record = fuse(stage.module), folder / "progress.json"
        shape = (len(sources), *encoder(*(x.to(device) for x in stage.example(1).values())).shape[1:])
        progress: dict[str, Any] = {"done": 0, "errors": {}}
        progress |= json.loads(record.read_bytes()) if record.exists() else {}
        # Appended rather than mapped, so that a full disk is an error and not a crash.
        with (folder / "features.f16").open("ab") as file:
            file.truncate(progress["done"] * 2 * math.prod(shape[1:]))
            todo = sources[progress["done"] :]
            log.info("encoding %d %ss (%d are cached in %s)", len(todo), noun, progress["done"], folder)
            decoded = track(
                _decode(model, todo), "encoding batches", math.ceil(len(todo) / _batch_size(model))
            )
            for step, (batch, paths) in enumerate(decoded, 1):
                file.write(encoder(torch.from_numpy(batch.pixels).to(device)).half().cpu().numpy().tobytes())
                progress["errors"] |= {
                    str(progress["done"] + row): cause for row, cause in batch.errors.items()
                }
                progress["done"] += len(paths)
                if step % _SAVE_EVERY == 0 or progress["done"] == len(sources):
                    file.flush()
                    write_file(record, json.dumps(progress).encode())
    for row, cause in progress["errors"].items():
        log.warning("skipping %s: %s", sources[int(row)], cause)
    rows = {path: row for row, path in enumerate(sources) if str(row) not in progress["errors"]}
    return Features(np.memmap(folder / "features.f16", np.float16, "r", shape=shape), rows, key)


def _adapt(model: VqaModel, images: Sequence[Path], saved: Path) -> None:
    encoder, device = model.stages()["encode"].module, model.device
    if not saved.exists():
        log.info("fitting the encoder to the images")
        pixels = []
        for batch, _ in _decode(model, random.Random(0).sample(images, min(len(images), _ADAPT_IMAGES))):
            pixels += [image for row, image in enumerate(batch.pixels) if row not in batch.errors]
        if not pixels:
            raise EdgeError(f"none of the images can be read, such as {images[0]}: {batch.errors[0]}")
        before = {name: value.clone() for name, value in encoder.state_dict().items()}
        model.adapt_encoder(batch.to(device) for batch in torch.from_numpy(np.stack(pixels)).split(_BATCH))
        changed = {
            k: v.half().cpu() for k, v in encoder.state_dict().items() if not torch.equal(v, before[k])
        }
        write_file(saved, safetensors.torch.save(changed))
    encoder.load_state_dict(safetensors.torch.load_file(saved), strict=False)


def _decode(model: Model, sources: Sequence[Path]) -> Iterator[tuple[Batch, list[Path]]]:
    with closing(HostFeed(model.settings.media)) as feed:
        yield from batches(feed, ((path, path) for path in sources), _batch_size(model))


def _batch_size(model: Model) -> int:
    """Small on a CPU, whose caches a few images fill."""
    images = _BATCH if next(model.parameters()).is_cpu else 16 * _BATCH
    return max(images // model.settings.preprocessing.images, 1)


def _cache_key(model: Model, sources: Sequence[Path], adapt_on: Sequence[Path]) -> str:
    encoder, chosen = model.stages()["encode"].module, set(adapt_on)
    digest = hashlib.sha256(f"{model.settings.preprocessing} {encoder}".encode())
    for weight in (value for key, value in encoder.state_dict().items() if ".fc." not in key):
        digest.update(weight.cpu().numpy().tobytes())
    for path in sources:
        stamp = (status.st_size, status.st_mtime_ns) if path.is_file() and (status := path.stat()) else None
        digest.update(repr((path.resolve(), stamp, path in chosen)).encode())
    return digest.hexdigest()[:24]
