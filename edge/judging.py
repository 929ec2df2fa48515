"""Compares quantized models with the float model, and searches for the layers to leave in float."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import cycle, islice
from statistics import fmean

import numpy as np

from edge.backends.reference import ReferenceBackend, reference_pipeline
from edge.calibration.plan import Plan, Precision
from edge.calibration.search import BudgetError, Check, search
from edge.datasets.decoding import Sample
from edge.datasets.examples import Example
from edge.models.base import Model, Stage
from edge.models.lowering import lower_stages
from edge.progress import track
from edge.runtime.backends.contract import Tensor
from edge.runtime.errors import EdgeError
from edge.tasks import task_named

log = logging.getLogger(__name__)

_STOCK_EACH, _MOST_QUESTIONS = 6, 4096


class _Remembering(ReferenceBackend):
    """Takes what `encode` gives from `encoded`, or else adds it there."""

    def __init__(self, stages: Mapping[str, Stage], encoded: list[dict[str, Tensor]]) -> None:
        super().__init__(stages, 1)
        self._encoded, self._calls = encoded, 0

    def run(self, stage: str, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        if stage != "encode":
            return super().run(stage, inputs)
        if self._calls == len(self._encoded):
            self._encoded.append(super().run(stage, inputs))
        self._calls += 1
        return self._encoded[self._calls - 1]


class Judge:
    """Every model gets the same inputs and questions."""

    def __init__(self, model: Model, samples: Sequence[Sample]) -> None:
        self._model, self._task, self._samples = model, task_named(model.task), []
        stock, count = cycle(self._task.stock_questions), min(len(self._task.stock_questions), _STOCK_EACH)
        for pixels, examples in samples:
            asked = [e for e in examples if e.question or e.answers][: _MOST_QUESTIONS // len(samples)]
            self._samples.append((pixels, asked or [Example(None, text) for text in islice(stock, count)]))
        self._examples = [example for _, examples in self._samples for example in examples]
        self._encoded: dict[object, list[dict[str, Tensor]]] = {}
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
        runner: Mapping[str, Stage] | ReferenceBackend
        runner = stages = lower_stages(self._model, target, plan, simulate=True)
        if plan and self._model.prompt:  # Most of the time goes on an encoder that a search seldom changes.
            key = target, *plan.targets[target].float_layers_of("encode")
            self._encoded = {key: self._encoded.get(key, [])}
            runner = _Remembering(stages, self._encoded[key])
        with reference_pipeline(self._model, runner) as pipeline:
            results = pipeline.stream(
                (pixels, [e.question for e in examples]) for pixels, examples in self._samples
            )
            groups = track(results, "checking accuracy", len(self._samples))
            return [None if answer.error else answer.text for answers in groups for answer in answers]

    def _compare(self, found: Sequence[str | None]) -> Check:
        pairs = zip(found, self._expected, strict=True)
        same = [agreed for a, b in pairs if b is not None for agreed in self._task.unchanged(a, b)]
        if not same:
            raise EdgeError("the float model gives a result for none of the held-out inputs")
        labelled = [index for index, example in enumerate(self._examples) if example.answers]
        allowed = self._model.changes_per_point or self._task.changes_per_point
        check = Check(len(same), 100 * fmean(same), changes_per_point=allowed)
        if not labelled:
            return check
        examples = [self._examples[index] for index in labelled]
        before, after = (
            self._task.points([side[i] for i in labelled], examples) for side in (self._expected, found)
        )
        chance = self._task.chance(np.subtract(before, after).tolist())
        return replace(check, float_accuracy=fmean(before), accuracy=fmean(after), chance=chance)
