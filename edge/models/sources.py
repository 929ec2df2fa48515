"""Checkpoints that users need not train: the package's starters, and seeded weights for timing."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from edge.models import model_class
from edge.models.base import Vocabulary, VqaModel, synthetic_images
from edge.models.captioning import SPECIAL_TOKENS
from edge.models.checkpoint import Checkpoint, load_checkpoint, read_vocabulary
from edge.runtime.errors import EdgeError

STARTERS = Path(__file__).parent / "starters"
_STARTER_OF_TASK = {"vqa": "vqa_relation", "classify": "classify_resnet"}
_MADE_UP_WORDS = 10_000


def default_checkpoint(name: str, changes: Mapping[str, str]) -> Checkpoint:
    """The starter or, for another backbone, the model as it was published."""
    cls = model_class(name)
    settings = cls.defaults.changed(changes)
    if (settings.backbone, settings.revision) != (cls.defaults.backbone, cls.defaults.revision):
        if published := cls.pretrained(settings):
            return Checkpoint(published)
    elif "backbone" in changes or "revision" in changes:
        changes = {key: value for key, value in changes.items() if key not in ("backbone", "revision")}
    return load_checkpoint(starter_folder(name), name, changes)


def starter_folder(name: str) -> Path:
    if not (STARTERS / name).is_dir():
        raise EdgeError(f"{name} comes with no weights; train it with `edge train` and pass --checkpoint")
    return STARTERS / name


def random_checkpoint(name: str, changes: Mapping[str, str]) -> Checkpoint:
    """The real architecture, with seeded weights. Nothing is downloaded."""
    cls = model_class(name)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = cls(replace(cls.defaults.changed(changes), revision=""), _vocabulary(cls.task)).eval()
    if model.settings.preprocessing.features:
        model.settings = replace(model.settings, backbone="")
        return Checkpoint(model, random_weights=True)
    model.settings = replace(model.settings, backbone=model.backbone.architecture)
    images = synthetic_images(16, model.settings.image_size, seed=1)
    model.backbone.randomize(images)
    if isinstance(model, VqaModel):
        model.adapt_encoder([images])
    return Checkpoint(model, random_weights=True)


def _vocabulary(task: str) -> Vocabulary:
    """That of the task's starter or, for captions, as many words as a public set has."""
    if task != "caption":
        return read_vocabulary(lambda file: (STARTERS / _STARTER_OF_TASK[task] / file).read_bytes())
    words = [*SPECIAL_TOKENS, *(f"w{index}" for index in range(len(SPECIAL_TOKENS), _MADE_UP_WORDS))]
    return Vocabulary(Tokenizer(WordLevel({word: index for index, word in enumerate(words)}, "<unk>")), [])
