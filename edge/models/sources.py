"""Checkpoints that users need not train: the package's starters, and seeded weights for timing."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch

from edge.models import model_class
from edge.models.base import VqaModel, synthetic_images
from edge.models.checkpoint import Checkpoint, read_vocabulary
from edge.runtime.errors import EdgeError

STARTERS = Path(__file__).parent / "starters"
_STARTER_OF_TASK = {"vqa": "vqa_relation"}


def starter_folder(name: str) -> Path:
    if not (STARTERS / name).is_dir():
        raise EdgeError(f"{name} comes with no weights; train it with `edge train` and pass --checkpoint")
    return STARTERS / name


def random_checkpoint(name: str, changes: Mapping[str, str]) -> Checkpoint:
    """The real architecture, with the vocabulary of the task's starter. Nothing is downloaded."""
    cls = model_class(name)
    vocabulary = read_vocabulary(lambda file: (STARTERS / _STARTER_OF_TASK[cls.task] / file).read_bytes())
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = cls(replace(cls.defaults.changed(changes), revision=""), vocabulary).eval()
    model.settings = replace(model.settings, backbone=model.backbone.architecture)
    images = synthetic_images(16, model.settings.image_size, seed=1)
    model.backbone.randomize(images)
    if isinstance(model, VqaModel):
        model.adapt_encoder([images])
    return Checkpoint(model, random_weights=True)
