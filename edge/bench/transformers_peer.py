"""A pretrained model under transformers' `generate`."""

from collections.abc import Iterator
from typing import Any

import torch
import transformers

from edge.bench.systems import Steps, fixed_length, prompts_of
from edge.bench.workload import Workload
from edge.models.saved_model import their_keys
from edge.models.vlm import VisionLanguageModel
from edge.runtime.feeds.host import Batch
from edge.runtime.feeds.prefetch import prefetch
from edge.runtime.machine import keep_freed_memory
from edge.runtime.processors.base import FIRST_PICTURE, Prompt
from edge.runtime.tasks.chat import ChatPipeline


def transformers_steps(
    compiled: bool, model: VisionLanguageModel, ours: ChatPipeline, work: Workload
) -> Steps:
    """FP16 on a GPU and FP32 on a CPU. It gets our pixels and tokens, which spares it its processor."""
    on_gpu = ours.backend.device is not None
    device = torch.device("cuda", ours.backend.device or 0) if on_gpu else torch.device("cpu")
    peer = as_transformers(model).to(device, torch.float16 if on_gpu else torch.float32)
    options: dict[str, Any] = {"do_sample": False, "num_beams": model.settings.beams, "use_cache": True}
    blip = model.task == "vqa"
    if compiled:
        for name in ("vision_model", "text_encoder", "text_decoder") if blip else ("model.vision_model",):
            peer.get_submodule(name).compile()
        # With this cache, `generate` compiles its step on a GPU. BLIP's decoder takes no such cache.
        options |= {} if blip else {"cache_implementation": "static"}
    keep_freed_memory()
    normalize = model.vision_transformer.normalize.to(device)

    def tensors(batch: Batch, questions: list[str]) -> dict[str, torch.Tensor]:
        pixels = torch.as_tensor(
            batch.pixels if blip or batch.seconds else batch.pixels[:, :1], device=device
        )
        rows = [_token_ids(prompt, peer.config) for prompt in prompts_of(ours, batch, questions)]
        side = "right" if blip else "left"
        ids = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), True, -1, side).to(device)
        values = normalize(pixels).unflatten(0, pixels.shape[:-3]).to(peer.dtype)
        return {"input_ids": ids.clamp(min=0), "attention_mask": (ids >= 0).long(), "pixel_values": values}

    @torch.no_grad()
    def generate(inputs: dict[str, torch.Tensor], least: int, most: int) -> list[list[int]]:
        written = peer.generate(**inputs, **options, min_new_tokens=least, max_new_tokens=most)
        return written[:, 1 if blip else inputs["input_ids"].shape[1] :].tolist()

    def answer(requests: Iterator[tuple[str, str]]) -> Iterator[str]:
        for batch, questions in prefetch(ours.feed, requests, work.batch):
            yield from ours.tokenizer.decode_batch(
                generate(tensors(batch, questions), 0, model.settings.max_tokens)
            )

    ready, length = tensors(work.first, work.questions), fixed_length(ours)
    return {"model": lambda: generate(ready, length, length), "end-to-end": work.end_to_end(answer)}


def _token_ids(prompt: Prompt, config: Any) -> list[int]:
    tokens = [token for segment in prompt.segments for token in segment.tokens]
    tokens += [] if prompt.last_token is None else [prompt.last_token]
    return [config.image_token_id if token <= FIRST_PICTURE else token for token in tokens]


@torch.no_grad()
def as_transformers(model: VisionLanguageModel) -> Any:
    """The same weights in transformers' own class, so that nothing is downloaded."""
    kind = getattr(transformers, model.architecture)
    peer = kind(kind.config_class(**model.their_config())).eval()
    theirs = peer.state_dict()
    for key, weight in model.named_parameters():
        names = [next(name for name in choices if name in theirs) for choices in their_keys(key, model.names)]
        parts = weight.flatten().split([theirs[name].numel() for name in names])
        for name, part in zip(names, parts, strict=True):
            target = theirs[name].permute(0, 2, 3, 1) if theirs[name].ndim == 4 else theirs[name]
            target.copy_(part.reshape(target.shape))
    return peer
