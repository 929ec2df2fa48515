"""Calibrates a model on the user's images, and holds INT8 to an accuracy budget on others."""

import hashlib
import logging
import random
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice

import numpy as np
import torch

from edge.backends.reference import reference_pipeline
from edge.calibration.int8 import TARGETS
from edge.calibration.observers import OBSERVERS
from edge.calibration.plan import Plan, Precision
from edge.calibration.search import BudgetError, Check, measure_sensitivity, search
from edge.calibration.statistics import observe
from edge.datasets.examples import STOCK_QUESTIONS, Example, by_image
from edge.metrics.vqa import accuracy
from edge.models.base import Model, synthetic_images
from edge.models.lowering import lower_stages
from edge.progress import track
from edge.runtime.errors import EdgeError, InputError
from edge.runtime.images import model_pixels

log = logging.getLogger(__name__)

MIN_IMAGES, CALIBRATION_IMAGES, CHECK_IMAGES = 16, 64, 256
_BATCH = 8

Photo = tuple[np.ndarray, list[Example]]


@dataclass(frozen=True)
class Budget:
    max_drop: float = 1.0
    observer: str = "mse"
    targets: Collection[str] = tuple(TARGETS)

    def __post_init__(self) -> None:
        if self.observer not in OBSERVERS:
            raise EdgeError(f"unknown observer {self.observer!r}; choose from {', '.join(OBSERVERS)}")
        if not self.max_drop >= 0:
            raise EdgeError(f"--max-drop must be 0 or more, not {self.max_drop}")


def calibrate(
    model: Model, data: Sequence[Example], held_out: Sequence[Example] | None, budget: Budget
) -> Plan:
    """Observes images of `data` and checks on others: those of `held_out`, or else a part of `data`."""
    seen: set[bytes] = set()
    photos = _usable_photos(data, model.settings.image_size, seen)
    if held_out is None:
        pool = list(islice(photos, CALIBRATION_IMAGES + CHECK_IMAGES))
        _require(len(pool), 2 * MIN_IMAGES, "calibration")
        count = min(CALIBRATION_IMAGES, len(pool) // 2)
        observed, checked = pool[:count], pool[count:]
    else:
        observed = list(islice(photos, CALIBRATION_IMAGES))
        _require(len(observed), MIN_IMAGES, "calibration")
        checked = list(islice(_usable_photos(held_out, model.settings.image_size, seen), CHECK_IMAGES))
        _require(len(checked), MIN_IMAGES, "the accuracy check, apart from those that calibrate,")
    plan = _observe(model, torch.from_numpy(np.stack([pixels for pixels, _ in observed])), budget)
    judge = _Judge(model, checked)
    return replace(plan, targets={target: judge.search(plan, target) for target in budget.targets})


def calibrate_synthetic(model: Model, budget: Budget) -> Plan:
    """For random weights, whose accuracy means nothing: every layer is INT8."""
    return _observe(model, synthetic_images(MIN_IMAGES, model.settings.image_size, seed=2), budget)


def stored_plan(plan: Plan | None, budget: Budget) -> Plan:
    """A checkpoint's calibration, if the loss that was measured with it is within the budget."""
    remedy = "give images with --calib, or labelled questions with --data"
    if plan is None:
        raise EdgeError(f"the checkpoint has no INT8 calibration for these settings; {remedy}")
    for target in budget.targets:
        check = plan.targets[target].check if target in plan.targets else None
        if not check or not check.holds(budget.max_drop):
            raise EdgeError(
                f"the stored {target} calibration ({check or 'unchecked'}) is not within --max-drop "
                f"{budget.max_drop:g}; {remedy}"
            )
    return plan


def _observe(model: Model, images: torch.Tensor, budget: Budget) -> Plan:
    log.info("calibrating on %d images", len(images))
    batches = [(batch,) for batch in images.to(next(model.parameters()).device).split(_BATCH)]
    modules = {name: stage.module for name, stage in model.stages().items() if stage.int8}
    try:
        stages = {name: observe(module, batches, budget.observer) for name, module in modules.items()}
    except ValueError as error:
        raise EdgeError(f"cannot calibrate: {error}; the weights may be damaged") from error
    targets = {target: Precision({}, [], None) for target in budget.targets}
    for name, module in modules.items():
        for target, noise in measure_sensitivity(module, stages[name], budget.targets, batches).items():
            targets[target].sensitivity.update({f"{name}/{layer}": value for layer, value in noise.items()})
    return Plan(budget.observer, len(images), budget.max_drop, stages, targets)


class _Judge:
    """Compares quantized models with the float model, on the same questions."""

    def __init__(self, model: Model, photos: Sequence[Photo]) -> None:
        stock = cycle(STOCK_QUESTIONS)
        self._model, self._photos = model, []
        for pixels, examples in photos:
            asked = [e for e in examples if e.question] or [Example(None, text) for text in islice(stock, 6)]
            self._photos.append((pixels, asked))
        self._examples = [example for _, examples in self._photos for example in examples]
        self._expected = self._predict("cpu", None)

    def search(self, plan: Plan, target: str) -> Precision:
        precision = plan.targets[target]

        def check(float_layers: Sequence[str]) -> Check:
            candidate = replace(plan, targets={target: replace(precision, float_layers=list(float_layers))})
            result = self._compare(self._predict(target, candidate))
            log.info("%s variant with %d layers in float: %s", target, len(float_layers), result)
            return result

        ranked = sorted(precision.sensitivity, key=lambda layer: -precision.sensitivity[layer])
        try:
            return Precision(precision.sensitivity, *search(ranked, check, plan.max_drop))
        except BudgetError as error:
            raise EdgeError(f"{error}; raise --max-drop, or export without --int8") from error

    def _predict(self, target: str, plan: Plan | None) -> list[str | None]:
        with reference_pipeline(
            self._model, lower_stages(self._model, target, plan, simulate=True)
        ) as pipeline:
            results = pipeline.stream(
                (pixels, [e.question for e in examples]) for pixels, examples in self._photos
            )
            groups = track(results, "checking accuracy", len(self._photos))
            return [None if answer.error else answer.text for answers in groups for answer in answers]

    def _compare(self, found: Sequence[str | None]) -> Check:
        same = [a == b for a, b in zip(found, self._expected, strict=True) if b is not None]
        if not same:
            raise EdgeError("the float model answers none of the held-out questions")
        labelled = [index for index, example in enumerate(self._examples) if example.answers]
        examples = [self._examples[index] for index in labelled]
        scores = [
            accuracy([side[i] for i in labelled], examples)["accuracy"]
            for side in (self._expected, found)
            if labelled
        ]
        return Check(len(same), 100 * sum(same) / len(same), *scores)


def _usable_photos(examples: Sequence[Example], size: int, seen: set[bytes]) -> Iterator[Photo]:
    """In a seeded random order, without those that are damaged, blank or in `seen`."""
    groups = list(by_image(examples).items())
    random.Random(0).shuffle(groups)
    for path, group in groups:
        try:
            pixels = model_pixels(path, size)
        except InputError as error:
            log.warning("skipping %s: %s", path, error)
            continue
        digest = hashlib.sha256(pixels.tobytes()).digest()
        if digest not in seen and pixels.std((0, 1)).max() >= 2:
            seen.add(digest)
            yield pixels, group


def _require(found: int, needed: int, purpose: str) -> None:
    if found < needed:
        raise EdgeError(
            f"{purpose} needs {needed} or more different images that are not blank, and found {found}; "
            "give a few hundred like those that the model will see"
        )
