"""Trains a captioner on cached features."""

import logging
import math
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from edge.backends.reference import reference_pipeline
from edge.datasets.captions import read_captions, read_official_validation
from edge.datasets.examples import Example, by_source
from edge.metrics.captions import caption_scores
from edge.models.base import Vocabulary
from edge.models.captioning import END, PAD, CaptionModel
from edge.runtime.caption import CaptionPipeline
from edge.runtime.errors import EdgeError, InputError
from edge.runtime.media import FrameFeatures, open_features
from edge.runtime.text import pad
from edge.training.features import Features, encode_sources
from edge.training.loop import Schedule, batches_by_length, fit
from edge.training.speed import mixed_precision
from edge.training.trainer import Trainer, hold_out
from edge.training.vocabulary import caption_vocabulary

log = logging.getLogger(__name__)

_BATCH, _LEAST_UPDATES = 128, 300
_SMOOTHING, _SCORING_BATCH, _SAMPLED = 0.1, 50, 2000


class CaptionTrainer(Trainer):
    def schedule(self) -> Schedule:
        """Three epochs, or enough more that a small set gets its updates."""
        batches = math.ceil(sum(len(example.answers) for example in self.training) / _BATCH)
        return Schedule(max(3, _LEAST_UPDATES // batches), _BATCH, learning_rate=3e-3)

    def _read(self, paths: Sequence[Path]) -> tuple[list[Example], list[Example]]:
        wanted = isinstance(self.settings.media, FrameFeatures)
        examples = [
            example for path in paths for example in read_captions(path, "train", self.settings.media)
        ]
        if width := self.settings.preprocessing.features or _feature_width(examples):
            changes: dict[str, Any] = {"features": width, "backbone": "", "revision": ""}
            self.settings = replace(self.settings, **changes)
        validation = [example for path in paths for example in read_official_validation(path, wanted)]
        return (examples, validation) if validation else hold_out(examples)

    def vocabulary(self) -> Vocabulary:
        return caption_vocabulary([text for example in self.training for text in example.answers])

    def fit(self, model: CaptionModel, schedule: Schedule, fresh: bool = True) -> dict[str, Any]:
        features = encode_sources(model, list(by_source([*self.training, *self.held_out])))
        rows, tokens = _tokenized(model, self.training, features)
        lengths, device = torch.tensor(list(map(len, tokens))), next(model.parameters()).device
        held_out, scores = [e for e in self.held_out if e.source in features.rows], {}
        if fresh:
            words = model.vocabulary.tokenizer.get_vocab_size()
            counts = torch.tensor([token for row in tokens for token in row]).bincount(minlength=words)
            model.start_from(features.take(rows.unique()[:_SAMPLED]), counts)

        def loss(batch: Tensor) -> Tensor:
            targets = torch.from_numpy(pad([tokens[index] for index in batch.tolist()])).long().to(device)
            with mixed_precision(device):
                hidden = model.hidden(features.take(rows[batch]).to(device), targets)
                logits = model.decoder.logits(hidden[targets != PAD])
            # An unknown word is never written, so there is nothing to learn where one stands.
            wanted = targets[targets != PAD] - END
            return nn.functional.cross_entropy(
                logits[:, END:].float(), wanted, ignore_index=-1, label_smoothing=_SMOOTHING
            )

        def describe() -> str:
            scores.update(score_features(model, held_out, features) if held_out else {})
            return f", held-out CIDEr {scores['cider']:.3f}" if scores else ""

        def deal() -> list[Tensor]:
            return batches_by_length(torch.arange(len(tokens)), lengths, schedule.batch_size, pooled=16)

        fit(model, schedule, deal, loss, describe, self._resume_file(features.key, model.settings, schedule))
        describe()
        return {"captions": len(tokens), "held_out": scores or None}


def score_features(model: CaptionModel, examples: Sequence[Example], features: Features) -> dict[str, float]:
    rows = torch.tensor([features.rows[example.source] for example in examples if example.source])
    return caption_scores(caption_features(model, features.take(rows)), [e.answers for e in examples])


def caption_features(model: CaptionModel, features: Tensor) -> list[str]:
    """The float model's captions, from what its encoder gave."""
    stages = model.stages()
    stages["encode"] = replace(stages["encode"], module=nn.Identity())
    with closing(reference_pipeline(model, stages)) as pipeline:
        assert isinstance(pipeline, CaptionPipeline)
        return [c.text for part in features.split(_SCORING_BATCH) for c in pipeline.infer(part.numpy())]


def _tokenized(
    model: CaptionModel, examples: Sequence[Example], features: Features
) -> tuple[Tensor, list[list[int]]]:
    """Each caption's row of features, and its tokens. One that is over `max_words` teaches no ending."""
    pairs = [
        (features.rows[e.source], text) for e in examples if e.source in features.rows for text in e.answers
    ]
    encodings = model.vocabulary.tokenizer.encode_batch([text for _, text in pairs])
    usable = [(row, e.ids) for (row, _), e in zip(pairs, encodings, strict=True) if e.ids]
    if not usable:
        raise EdgeError(f"no caption with a readable {model.settings.media.noun} is left to train on")
    most = model.settings.max_words
    if long := sum(len(ids) > most for _, ids in usable):
        log.info(
            "%d of %d captions are learnt up to their first %d words (max_words)", long, len(usable), most
        )
    return torch.tensor([row for row, _ in usable]), [[*ids, END][:most] for _, ids in usable]


def _feature_width(examples: Sequence[Example]) -> int:
    """That of the first readable file, if the examples name `.npy` files. Otherwise 0."""
    kinds = {source.suffix.lower() == FrameFeatures.suffixes for source in by_source(examples)}
    if len(kinds) > 1:
        raise EdgeError("the data mixes videos and .npy features; a model learns from one kind")
    for source in by_source(examples) if True in kinds else ():
        with suppress(InputError):
            return open_features(source).shape[1]
    if True in kinds:
        raise EdgeError(
            f"none of the feature files, such as {examples[0].source}, holds (frames, width) numbers"
        )
    return 0
