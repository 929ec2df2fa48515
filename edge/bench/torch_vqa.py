"""A question answerer as one PyTorch call, which is faster there than stage by stage."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor, nn

from edge.bench.systems import Steps, question_ids
from edge.bench.workload import Workload
from edge.models.base import VqaModel
from edge.runtime.feeds.host import HostFeed
from edge.runtime.feeds.prefetch import prefetch
from edge.runtime.tasks.vqa import VqaPipeline
from edge.runtime.text import pad


class _Unrolled(nn.Module):
    """The stages as one module, whose unrolled GRU `torch.compile` can fuse."""

    def __init__(self, model: VqaModel) -> None:
        super().__init__()
        stages = model.stages()
        self.encode, self.answer = stages["encode"].module, stages["answer"].module
        self.read = stages["read"].module if "read" in stages else None
        self.width = stages["read"].example(1)["state"].shape[1] if self.read else 0

    def forward(self, image: Tensor, tokens: Tensor) -> Tensor:
        regions = self.encode(image)
        question = self.read(regions.new_zeros(len(tokens), self.width), tokens) if self.read else tokens
        return self.answer(question, regions, torch.arange(len(tokens), device=tokens.device))[0]


def vqa_steps(model: VqaModel, compiled: bool, ours: VqaPipeline, feed: HostFeed, work: Workload) -> Steps:
    device, dtype = model.device, next(model.parameters()).dtype
    encode = model.stages()["encode"].module

    def eager(image: Tensor, tokens: Tensor) -> Tensor:
        return model.logits(tokens, encode(image)).argmax(1)

    network: Callable[[Tensor, Tensor], Tensor] = eager
    if compiled:
        network = torch.compile(
            _Unrolled(model), dynamic=False, mode=None if device.type == "cpu" else "reduce-overhead"
        )

    def tokens_of(questions: list[str]) -> Tensor:
        ids = question_ids(ours, questions)
        return torch.from_numpy(np.hstack(ours.split(ids)) if compiled else pad(ids)).to(device)

    @torch.no_grad()
    def choose(image: Tensor, tokens: Tensor) -> list[int]:
        return network(image.to(dtype) if image.is_floating_point() else image, tokens).tolist()

    def answer(requests: Iterator[tuple[str, str]]) -> Iterator[str]:
        for batch, questions in prefetch(feed, requests, work.batch):
            indices = choose(torch.as_tensor(batch.pixels, device=device), tokens_of(questions))
            yield from (ours.labels[index] for index in indices)

    image, tokens = torch.from_numpy(work.pixels).to(device), tokens_of(work.questions)
    if compiled:
        # Each width of question is compiled here, and not while it is timed.
        for width in {tokens_of([question]).shape[1] for _, question in work.requests}:
            choose(image, tokens.new_ones(work.batch, width))
    return {"model": lambda: choose(image, tokens), "end-to-end": work.end_to_end(answer)}
