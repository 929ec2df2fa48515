"""From a bundle's path to a pipeline."""

import json
import logging
from pathlib import Path

from tokenizers import Tokenizer

from edge.runtime.backends.contract import Options
from edge.runtime.backends.selection import open_backend
from edge.runtime.bundle import LABELS, TOKENIZER, Bundle
from edge.runtime.errors import EdgeError
from edge.runtime.feeds import open_feed
from edge.runtime.vqa import VqaPipeline

log = logging.getLogger(__name__)

PIPELINES = {"vqa": VqaPipeline}


def load(
    path: str | Path,
    *,
    backend: str = "auto",
    device: int = 0,
    batch_size: int | None = None,
    feed: str = "auto",
    kernels: bool = True,
) -> VqaPipeline:
    """Opens a bundle on the named backend, or on the first that answers the bundle's probe correctly.

    `device` is the GPU's index. `feed` is `auto`, `dali` or `host`. Without `kernels`, a GPU backend never
    tries the C++ kernels.
    """
    bundle = Bundle(path)
    manifest = bundle.manifest
    if manifest.task not in PIPELINES:
        raise EdgeError(
            f"{path} is for the task {manifest.task!r}, which this edge does not run; upgrade edge"
        )
    if manifest.random_weights:
        log.warning("%s has random weights: it is for timing, and its answers mean nothing", path)
    tokenizer = Tokenizer.from_buffer(bundle.read(TOKENIZER))
    labels = json.loads(bundle.read(LABELS))
    runner = open_backend(bundle, backend, Options(device, batch_size, kernels))
    try:
        images = open_feed(feed, manifest.preprocessing.image_size, runner.batch_size, runner.device)
    except BaseException:
        runner.close()
        raise
    log.info("%s backend, %s, %s feed", runner.name, bundle.variant(runner.variant).precision, images.name)
    return PIPELINES[manifest.task](runner, images, tokenizer, labels)
