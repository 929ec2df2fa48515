"""Runs stages in plain PyTorch, with INT8 simulated. The accuracy check uses it; users do not."""

from collections.abc import Mapping

import torch

from edge.models.base import Model, Stage
from edge.models.lowering import describe, run_stage
from edge.runtime.backends.contract import Backend, Tensor
from edge.runtime.bundle import StageSpec
from edge.runtime.feeds.host import HostFeed
from edge.runtime.gpu import require_gpu
from edge.runtime.vqa import VqaPipeline


def torch_device(index: int) -> torch.device:
    """That GPU, or the CPU on a machine with none."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    require_gpu(index)
    return torch.device("cuda", index)


class ReferenceBackend(Backend):
    name = "reference"
    batch_size = 8

    def __init__(self, stages: Mapping[str, Stage]) -> None:
        self._stages = dict(stages)
        self.stages = {
            name: StageSpec("", describe(stage.example(1)), {}, 0) for name, stage in stages.items()
        }

    def run(self, stage: str, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return run_stage(self._stages[stage], {name: inputs[name] for name in self.stages[stage].inputs})

    def close(self) -> None:
        self._stages.clear()


def reference_pipeline(model: Model, stages: Mapping[str, Stage]) -> VqaPipeline:
    feed = HostFeed(model.settings.image_size)
    return VqaPipeline(ReferenceBackend(stages), feed, model.vocabulary.tokenizer, model.vocabulary.labels)
