"""What is timed. A system turns a workload into steps, each of which works through one batch."""

from collections.abc import Callable
from typing import Any

import numpy as np

from edge.bench.workload import Workload
from edge.runtime.backends.graphs import GraphBackend
from edge.runtime.feeds.host import Batch
from edge.runtime.pipeline import Pipeline, UnaskedPipeline
from edge.runtime.prompted import PromptedPipeline
from edge.runtime.vqa import VqaPipeline

Steps = dict[str, Callable[[], object]]
"""By scope: `model` has its tensors on the device already, and `end-to-end` goes from files to text."""


def question_ids(pipeline: VqaPipeline, questions: list[str]) -> list[list[int]]:
    return [pipeline.question_ids(question) for question in questions]


def prompts_of(pipeline: PromptedPipeline, batch: Batch, questions: list[str]) -> list[list[int]]:
    return [pipeline.prompt_tokens(text, batch.seconds.get(row)) for row, text in enumerate(questions)]


def fixed_length(pipeline: PromptedPipeline) -> int:
    """How many tokens every system writes in the `model` scope."""
    return min(
        20 if pipeline.prompt.instruction else 3, pipeline.backend.stages["step"].inputs["tokens"].shape[1]
    )


def pipeline_steps(pipeline: Pipeline[Any], work: Workload) -> Steps:
    return {"model": _model_step(pipeline, work), "end-to-end": work.end_to_end(pipeline.stream)}


def bare_engine_steps(pipeline: Pipeline[Any], work: Workload) -> Steps:
    """As `pipeline_steps`, but the model scope only launches the engines' graphs, with no copy in or out."""
    steps, backend = pipeline_steps(pipeline, work), pipeline.backend
    assert isinstance(backend, GraphBackend)
    backend.replay_log = []
    steps["model"]()  # Shows what is launched, and leaves real inputs in the buffers.
    calls, backend.replay_log = backend.replay_log, None

    def launch() -> None:
        with backend.gpu.current():
            for stage, extent in calls:
                backend.replay(stage, extent)
            backend.gpu.synchronize()

    return steps | {"model": launch}


def _model_step(pipeline: Pipeline[Any], work: Workload) -> Callable[[], object]:
    backend = pipeline.backend
    (spec,) = backend.stages["encode"].inputs.values()
    pixels = backend.upload(work.pixels.astype(spec.dtype))
    if isinstance(pipeline, UnaskedPipeline):
        return lambda: pipeline.infer(pixels)
    if isinstance(pipeline, PromptedPipeline):
        prompts = [[tokens] for tokens in prompts_of(pipeline, work.first, work.questions)]
        return lambda: pipeline.write(pipeline.encode(pixels), prompts, fixed_length(pipeline))
    assert isinstance(pipeline, VqaPipeline)
    pieces = pipeline.split(question_ids(pipeline, work.questions))
    owner, *tokens = map(backend.upload, (np.arange(work.batch, dtype=np.int32), *pieces))
    return lambda: pipeline.choose(pipeline.run_encoder(pixels)["regions"], tokens, owner)
