"""Trains a captioner on cached features and then, if it asks, together with its backbone."""

import logging
import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from edge.datasets.captions import read_captions, read_official_validation
from edge.datasets.examples import Example, by_source
from edge.metrics.captions import caption_scores
from edge.models.base import Vocabulary
from edge.models.captioning import END, CaptionModel, CaptionSettings
from edge.models.hardware import mixed_precision
from edge.models.reference import caption_features
from edge.models.vocabulary import caption_vocabulary
from edge.runtime.errors import EdgeError
from edge.runtime.feeds.host import HostFeed
from edge.runtime.text import pad
from edge.training.features import Features, encode_sources
from edge.training.loop import Schedule, batches_by_length, fit
from edge.training.trainer import Trainer, hold_out

log = logging.getLogger(__name__)

Texts = dict[Path, list[list[int]]]
"""By input, the tokens of each of its captions."""

_SAMPLED, _MOST_HELD_OUT = 2000, 512
_JOINT_IMAGES, _JOINT_SLOWER, _JOINT_SHORTER = 16, 30, 4


class CaptionTrainer(Trainer):
    settings: CaptionSettings

    def schedule(self) -> Schedule:
        captions = sum(len(example.answers) for example in self.training)
        return Schedule.for_set(captions, self.settings.epochs, batch_size=128, learning_rate=3e-3)

    def _read(self, paths: Sequence[Path]) -> tuple[list[Example], list[Example]]:
        media = self.settings.media
        examples = [example for path in paths for example in read_captions(path, "train", media)]
        self._adopt_features(examples)
        validation = [example for path in paths for example in read_official_validation(path, media)]
        return (examples, validation[:_MOST_HELD_OUT]) if validation else hold_out(examples)

    def vocabulary(self) -> Vocabulary:
        return caption_vocabulary([text for example in self.training for text in example.answers])

    def fit(self, model: CaptionModel, schedule: Schedule, fresh: bool = True) -> dict[str, Any]:
        features = encode_sources(model, list(by_source([*self.training, *self.held_out])))
        texts = _tokenized(model, self.training, features)
        held_out = _readable(self.held_out, features)
        if not texts:
            raise EdgeError(f"no caption with a readable {model.settings.media.noun} is left to train on")
        rows, tokens = _flat(texts, features)
        if cut := sum(ids[-1] != END for ids in tokens):
            log.info("%d of %d captions are learnt only up to max_words", cut, len(tokens))
        if fresh:
            joined = [[token for ids in each for token in ids] for each in texts.values()]
            model.start_from(features.take(rows.unique()[:_SAMPLED]), joined)
        lengths = torch.tensor(list(map(len, tokens)))

        def deal() -> list[Tensor]:
            return batches_by_length(torch.arange(len(tokens)), lengths, schedule.batch_size, pooled=16)

        def loss(batch: Tensor) -> Tensor:
            with mixed_precision(model.device):
                targets = _padded([tokens[index] for index in batch.tolist()], model)
                return model.loss(features.take(rows[batch]).to(model.device), targets)

        def describe() -> str:
            return f", held-out CIDEr {_tuned(model, held_out, features)['cider']:.3f}" if held_out else ""

        run = features.key, model.settings, schedule
        fit(model, schedule, deal, loss, describe, self._resume_file(*run))
        if fresh and model.joint:
            _fit_jointly(model, texts, schedule, self._resume_file(*run, "joint"))
            features = encode_sources(model, list(by_source(held_out))) if held_out else features
        return {"captions": len(tokens), "held_out": _tuned(model, held_out, features) if held_out else None}


def _fit_jointly(model: CaptionModel, texts: Texts, schedule: Schedule, resume: Path) -> None:
    """It comes second, since an untrained decoder's gradients would spoil the backbone."""
    log.info("training the backbone too")
    sources = list(texts)
    epochs = math.ceil(schedule.epochs / _JOINT_SHORTER)
    schedule = replace(schedule, epochs=epochs, learning_rate=schedule.learning_rate / _JOINT_SLOWER)
    model.backbone.to(memory_format=torch.channels_last).requires_grad_(True)

    def deal() -> Sequence[Tensor]:
        return torch.randperm(len(sources)).split(_JOINT_IMAGES)

    with closing(HostFeed(model.settings.media)) as feed:

        def loss(batch: Tensor) -> Tensor:
            chosen = [sources[index] for index in batch.tolist()]
            pixels = torch.from_numpy(feed.submit(chosen)().pixels).to(model.device)
            owners = [row for row, source in enumerate(chosen) for _ in texts[source]]
            with mixed_precision(model.device):
                features = model.encoder.eval()(pixels)[owners]  # BatchNorm keeps its statistics.
                return model.loss(features, _padded([ids for s in chosen for ids in texts[s]], model))

        fit(model, schedule, deal, loss, str, resume)


def score_features(model: CaptionModel, examples: Sequence[Example], features: Features) -> dict[str, float]:
    rows = torch.tensor([features.rows[example.source] for example in examples if example.source])
    return caption_scores(caption_features(model, features.take(rows)), [e.answers for e in examples])


def _tuned(model: CaptionModel, held_out: Sequence[Example], features: Features) -> dict[str, float]:
    """Tunes the model on these examples, and scores it on them."""
    rows, tokens = _flat(_tokenized(model, held_out, features), features)
    if tokens:
        model.tune(features.take(rows[:_SAMPLED]).to(model.device), _padded(tokens[:_SAMPLED], model))
    return score_features(model, held_out, features)


def _readable(examples: Sequence[Example], features: Features) -> list[Example]:
    return [example for example in examples if example.source in features.rows]


def _tokenized(model: CaptionModel, examples: Sequence[Example], features: Features) -> Texts:
    """A caption that is over `max_words` teaches no ending."""
    texts, most = {}, model.settings.max_words
    for source, group in by_source(_readable(examples, features)).items():
        encodings = model.vocabulary.tokenizer.encode_batch([text for e in group for text in e.answers])
        if usable := [[*encoding.ids, END][:most] for encoding in encodings if encoding.ids]:
            texts[source] = usable
    return texts


def _flat(texts: Texts, features: Features) -> tuple[Tensor, list[list[int]]]:
    """Each caption's row of features, and its tokens."""
    rows = [features.rows[source] for source, each in texts.items() for _ in each]
    return torch.tensor(rows), [ids for each in texts.values() for ids in each]


def _padded(tokens: Sequence[Sequence[int]], model: CaptionModel) -> Tensor:
    return torch.from_numpy(pad(tokens)).long().to(model.device)
