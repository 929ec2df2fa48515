"""Trains a question answerer on cached features, then calibrates it."""

import hashlib
import logging
import random
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from edge.datasets.examples import Example, by_image
from edge.metrics.vqa import accuracy, normalize, score
from edge.models import model_class
from edge.models.base import VqaModel
from edge.models.checkpoint import Checkpoint, check_destination
from edge.quantize import CHECK_IMAGES, Budget, calibrate
from edge.runtime.errors import EdgeError, InputError
from edge.runtime.text import pad, token_ids
from edge.training.borrowing import CANDIDATES, borrow_photos
from edge.training.features import Features, encode_images
from edge.training.loop import Schedule, fit
from edge.training.vocabulary import build_vocabulary

log = logging.getLogger(__name__)

_HELD_OUT_SHARE, _BORROW_SHARE, _MAX_REPEATS = 0.15, 0.5, 3


def train(
    name: str,
    changes: Mapping[str, str],
    examples: Sequence[Example],
    out: Path,
    schedule: Schedule,
    budget: Budget,
    device: torch.device,
) -> None:
    check_destination(out)
    cls = model_class(name)
    images = list(by_image(examples))
    if not images:
        raise EdgeError("training needs questions with an image column")
    spared = set(random.Random(0).sample(images, min(int(_HELD_OUT_SHARE * len(images)), CHECK_IMAGES)))
    torch.manual_seed(schedule.seed)
    model = cls(
        cls.defaults.changed(changes), build_vocabulary([e for e in examples if e.image not in spared])
    )
    if not isinstance(model, VqaModel):
        raise EdgeError(f"{name} cannot be trained on questions and answers")
    revision = model.backbone.load_pretrained(model.settings.revision or "main")
    source = model.settings.backbone if revision else model.backbone.architecture
    model.settings = replace(model.settings, backbone=source, revision=revision)
    model.to(device).eval()

    features = encode_images(model, images, [image for image in images if image not in spared])
    usable = [e for e in examples if e.image is None or e.image in features.rows]
    training = _Questions(model, [e for e in usable if e.image not in spared], features)
    held_out = _Questions(model, [e for e in usable if e.image in spared], features)
    run = hashlib.sha256(repr((features.key, model.settings, schedule, usable)).encode()).hexdigest()[:12]
    resume = out.resolve().with_name(f"{out.resolve().name}.{run}.resume")
    fit(model, schedule, _Epochs(training, schedule.batch_size), training.loss, held_out.describe, resume)

    for weight in model.parameters():
        if weight.requires_grad:
            weight.data = weight.data.half().float()  # Halves the checkpoint, before anything is measured.
    record = {**asdict(schedule), "questions": len(training.examples), "held_out": held_out.accuracy()}
    Checkpoint(model, None, record).save(out)
    try:
        plan = calibrate(model, training.examples, held_out.examples, budget)
    except EdgeError as error:
        log.warning("the checkpoint has no INT8 calibration, so export will need --calib: %s", error)
    else:
        Checkpoint(model, plan, record).save(out)
    resume.unlink()


class _Questions:
    """Examples in the model's terms. A batch is their indices, and each one's row of features or -1."""

    def __init__(self, model: VqaModel, examples: Sequence[Example], features: Features) -> None:
        self.model, self.features = model, features
        self.examples: list[Example] = []
        self.tokens: list[list[int]] = []
        for example in examples:
            try:
                self.tokens.append(token_ids(model.vocabulary.tokenizer, example.question))
                self.examples.append(example)
            except InputError as error:
                log.warning("skipping %.60r: %s", example.question, error)
        self.rows = torch.tensor([features.rows[e.image] if e.image else -1 for e in self.examples])
        labels = {normalize(label): index for index, label in enumerate(model.vocabulary.labels)}
        self.targets = [
            {labels[normalize(a)]: score(a, e.answers) for a in set(e.answers) if normalize(a) in labels}
            for e in self.examples
        ]

    def logits(self, indices: Tensor, rows: Tensor) -> Tensor:
        device = next(self.model.parameters()).device
        tokens = torch.from_numpy(pad([self.tokens[index] for index in indices.tolist()]))
        seen = (rows >= 0).nonzero()[:, 0]
        return self.model.logits(
            tokens.to(device), self.features.take(rows[seen]).to(device), seen.to(device)
        )

    def loss(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        """Cross-entropy, with each answer weighted by the accuracy that it would earn."""
        logits = self.logits(*batch)
        targets = np.zeros(logits.shape, np.float32)
        for target, index in zip(targets, batch[0].tolist(), strict=True):
            target[list(self.targets[index])] = list(self.targets[index].values())
        return torch.nn.functional.cross_entropy(logits, torch.from_numpy(targets).to(logits.device))

    @torch.no_grad()
    def accuracy(self) -> dict[str, Any] | None:
        if not self.examples:
            return None
        parts = torch.arange(len(self.examples)).split(256)
        best = torch.cat([self.logits(part, self.rows[part]).argmax(1) for part in parts])
        return accuracy([self.model.vocabulary.labels[index] for index in best.tolist()], self.examples)

    def describe(self) -> str:
        return f", held-out accuracy {result['accuracy']:.1f}" if (result := self.accuracy()) else ""


class _Epochs:
    """Deals out one epoch's batches. Questions with photos repeat if those without would swamp them."""

    def __init__(self, questions: _Questions, batch_size: int) -> None:
        self._rows, self._batch_size = questions.rows, batch_size
        self._lengths = torch.tensor([len(tokens) for tokens in questions.tokens])
        learnable = torch.tensor([bool(target) for target in questions.targets])
        pictured, self._orphans = (
            (learnable & has).nonzero()[:, 0] for has in (self._rows >= 0, self._rows < 0)
        )
        if not len(pictured):
            raise EdgeError("no question with a readable image is left to train on")
        repeats = min(max(len(self._orphans) // len(pictured), 1), _MAX_REPEATS)
        self._indices = torch.cat([pictured.repeat(repeats), self._orphans])
        orphans = [questions.examples[index] for index in self._orphans.tolist()]
        self._candidates = borrow_photos(orphans, questions.examples, questions.features)

    def __call__(self) -> list[tuple[Tensor, Tensor]]:
        rows, count = self._rows.clone(), len(self._orphans)
        borrowed = self._candidates[torch.arange(count), torch.randint(CANDIDATES, (count,))]
        rows[self._orphans] = borrowed.where(torch.rand(count) < _BORROW_SHARE, -1)
        # Sorting a few batches at a time by length spares most of the padding.
        pools = self._indices[torch.randperm(len(self._indices))].split(3 * self._batch_size)
        batches = torch.cat([pool[self._lengths[pool].argsort(stable=True)] for pool in pools]).split(
            self._batch_size
        )
        return [(batches[index], rows[batches[index]]) for index in torch.randperm(len(batches)).tolist()]
