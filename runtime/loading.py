"""From a bundle's path to a pipeline."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from tokenizers import Tokenizer

from edge.runtime.backends.contract import Backend, Options
from edge.runtime.backends.selection import open_backend
from edge.runtime.blank import BlankPipeline
from edge.runtime.bundle import LABELS, TOKENIZER, Bundle, Manifest
from edge.runtime.caption import CaptionPipeline
from edge.runtime.classify import ClassifyPipeline
from edge.runtime.errors import EdgeError
from edge.runtime.feeds import open_feed
from edge.runtime.feeds.host import HostFeed
from edge.runtime.media import media_of
from edge.runtime.pipeline import Pipeline
from edge.runtime.prompted import PromptedPipeline
from edge.runtime.prompts import Prompt
from edge.runtime.vqa import VqaPipeline

log = logging.getLogger(__name__)

_PIPELINES: dict[str, type[Pipeline[Any]]] = {
    "vqa": VqaPipeline,
    "caption": CaptionPipeline,
    "classify": ClassifyPipeline,
    "blank": BlankPipeline,
}


def require_known_task(bundle: Bundle) -> None:
    if (task := bundle.manifest.task) not in _PIPELINES:
        raise EdgeError(f"{bundle.path} is for the task {task!r}, which this edge does not run; upgrade edge")


def question_use(manifest: Manifest) -> Literal["required", "optional", "refused"]:
    if issubclass(_PIPELINES[manifest.task], VqaPipeline):
        return "required"
    return "optional" if manifest.prompt else "refused"


def make_pipeline(
    task: str,
    prompt: Prompt | None,
    backend: Backend,
    feed: HostFeed,
    tokenizer: Tokenizer,
    labels: Sequence[str],
) -> Pipeline[Any]:
    if prompt:
        return PromptedPipeline(backend, feed, tokenizer, prompt)
    return _PIPELINES[task](backend, feed, tokenizer, labels)


def load(
    path: str | Path,
    *,
    backend: str = "auto",
    device: int = 0,
    batch_size: int | None = None,
    feed: str = "auto",
    kernels: bool = True,
) -> Any:
    """The pipeline for a bundle's task, on the named backend or the first that answers its probe correctly.

    `device` is the GPU's index. `feed` is `auto`, `dali`, `nvidia` or `host`. Without `kernels`, a GPU
    backend never tries the C++ kernels.
    """
    bundle = Bundle(path)
    manifest = bundle.manifest
    require_known_task(bundle)
    if manifest.random_weights:
        log.warning("%s has random weights: it is for timing, and its answers mean nothing", path)
    tokenizer = Tokenizer.from_buffer(bundle.read(TOKENIZER))
    labels = json.loads(bundle.read(LABELS))
    runner = open_backend(bundle, backend, Options(device, batch_size, kernels))
    try:
        inputs = open_feed(feed, media_of(manifest.preprocessing), runner.batch_size, runner.device)
    except BaseException:
        runner.close()
        raise
    log.info("%s backend, %s, %s feed", runner.name, bundle.variant(runner.variant).precision, inputs.name)
    return make_pipeline(manifest.task, manifest.prompt, runner, inputs, tokenizer, labels)
