"""Beam search as one pure step, for every generative model and backend. One beam is greedy search.

Nothing large moves. A cache has a slot for each step and beam, and a beam sees the slots of its ancestors
through a mask. What the picture gave is stored once, and all its beams attend to it.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from edge.models.base import Stage, noise

Tensors = dict[str, Tensor]

_NEVER, _LEAST_LOGPROB = -1e9, -1e4
_PROGRESS = ("position", "tokens", "ancestry", "scores")


class Decoder(nn.Module, ABC):
    """Reads one token for each of `K` beams. Its state and its caches start as zeros."""

    start: int | None
    """What it reads first. If None, the prompt's last token, which the generator puts in `tokens`."""
    end: int
    context: Mapping[str, tuple[int | None, ...]]
    """What `prefill` gives, by the shape of one row. None is the length of the prompt's `attention_mask`."""
    state: Mapping[str, int]
    """What a beam carries to its next step, `(B, K, width)`, by width."""
    caches: Mapping[str, tuple[int, int]]
    """What every step adds a slot to, `(B, heads, slots, width)`, by heads and width."""

    @abstractmethod
    def forward(self, token: Tensor, visible: Tensor, given: Tensors) -> tuple[Tensor, Tensors]:
        """What `logits` takes, with the next state and each cache's new slots by name.

        token: `(B, K)`; visible: bool `(B, 1, K, slots)`; given: the context, the state and the caches
        """

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor:
        """Scores every token."""

    def dynamic_axes(self) -> dict[str, dict[int, str]]:
        """Of the context, as a `Stage` declares them."""
        return {name: {shape.index(None): "tokens"} for name, shape in self.context.items() if None in shape}

    def teacher_forced(self, context: Tensors, tokens: Tensor) -> Tensor:
        """For training: the hidden vector from which each of `(B, T)` tokens is to be predicted."""
        rows, like = len(tokens), next(iter(context.values()))
        given = context | {name: like.new_zeros(rows, 1, width) for name, width in self.state.items()}
        given |= {name: like.new_zeros(rows, heads, 1, width) for name, (heads, width) in self.caches.items()}
        visible, outputs = torch.arange(tokens.shape[1], device=tokens.device) > 0, []
        previous = nn.functional.pad(tokens[:, :-1], (1, 0), value=self.start)
        for slots, token in enumerate(previous.split(1, 1), 1):
            hidden, new = self(token, visible[None, None, None, :slots], given)
            given |= new | {name: torch.cat([given[name], new[name]], 2) for name in self.caches}
            outputs.append(hidden)
        return torch.cat(outputs, 1)


class Step(nn.Module):
    """Extends the best beams by a token. A search starts from zeros, and beams are ranked best first.

    A beam's score is the sum of its tokens' log probabilities. One that has ended repeats the end token for
    free, so the search is `done` once the best has ended, and more steps leave the best as it is.

    It also gives the first beam's `logprobs`. From those the host can choose a token itself, and write it
    over the graph's choice.
    """

    def __init__(self, decoder: Decoder, beams: int) -> None:
        super().__init__()
        self.decoder, self.beams = decoder, beams
        self.names = (*decoder.state, *decoder.caches, *decoder.context)

    def forward(
        self, position: Tensor, tokens: Tensor, ancestry: Tensor, scores: Tensor, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        """`ancestry[b, k, t]` is the beam that beam `k` grew from at step `t`. Each row has a `position`."""
        decoder, given = self.decoder, dict(zip(self.names, tensors, strict=True))
        now, started = position[..., None], position > 0
        previous_step = (now - 1).clamp(min=0).long().expand(-1, self.beams, 1)
        last, parent = tokens.gather(2, previous_step)[..., 0], ancestry.gather(2, previous_step)[..., 0]
        # The state is put in order here, not in the step before. So every float output is a smooth function
        # of the inputs, and backends that break a near tie differently can still be compared.
        given |= {name: _pick(given[name], parent) for name in decoder.state}
        token = last if decoder.start is None else torch.where(started, last, decoder.start)
        hidden, new = decoder(token, self._visible_slots(ancestry, now, given), given)
        logprobs = decoder.logits(hidden).float().log_softmax(2)

        scores, token, parent = self._best_extensions(
            logprobs, scores, started, started & (last == decoder.end)
        )
        is_now = torch.arange(tokens.shape[2], device=tokens.device, dtype=torch.int32) == now
        tokens = torch.where(is_now, token[..., None], _pick(tokens, parent))
        ancestry = torch.where(is_now, parent[..., None], _pick(ancestry, parent))
        done = (token[:, 0] == decoder.end).int()
        carried = (new[name] for name in (*decoder.state, *decoder.caches))
        return (
            position + 1,
            tokens,
            ancestry,
            scores,
            done,
            *carried,
            logprobs[:, 0].clamp(min=_LEAST_LOGPROB),
        )

    def _visible_slots(self, ancestry: Tensor, now: Tensor, given: Tensors) -> Tensor:
        """Slot `t * K + k` holds what beam `k` read at step `t`."""
        cache_slots = (given[name].shape[2] for name in self.decoder.caches)
        slot = torch.arange(next(cache_slots, self.beams), device=ancestry.device, dtype=torch.int32)
        step = torch.div(slot, self.beams, rounding_mode="trunc")
        by_ancestor = ancestry.index_select(2, step) == slot - step * self.beams
        return (by_ancestor & (step < now))[:, None]

    def _best_extensions(
        self, logprobs: Tensor, scores: Tensor, started: Tensor, ended: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Their scores, their new tokens, and the beams that they extend."""
        beam = torch.arange(self.beams, device=scores.device, dtype=torch.int32)
        gains, candidates = logprobs.topk(min(self.beams, logprobs.shape[2]))
        ended, width = ended[..., None], gains.shape[2]
        gains = torch.where(ended, torch.where(beam[:width] == 0, 0.0, _NEVER), gains)
        candidates = torch.where(ended, self.decoder.end, candidates.int())
        scores = torch.where(started | (beam == 0), scores, _NEVER)
        scores, chosen = (scores[..., None] + gains).flatten(1).topk(self.beams)
        parent = torch.div(chosen.int(), width, rounding_mode="trunc")
        return scores, candidates.flatten(1).gather(1, chosen), parent


def step_stage(decoder: Decoder, beams: int, length: int, growing: bool = False) -> Stage:
    """The stage that the generator repeats, for at most `length` tokens.

    If the caches are `growing`, they need slots only for the steps so far.
    """

    def example(rows: int) -> Tensors:
        steps = min(length, 4 + rows) if growing else length
        counting = torch.arange(rows * beams * length, dtype=torch.int32).view(rows, beams, length)
        shapes: dict[str, tuple[int, ...]] = {name: (beams, width) for name, width in decoder.state.items()}
        shapes |= {name: (heads, beams * steps, width) for name, (heads, width) in decoder.caches.items()}
        shapes |= {name: tuple(n or 9 + rows for n in shape) for name, shape in decoder.context.items()}
        inputs = {
            "position": torch.full((rows, 1), (min(length, 4) if growing else length) - 1, dtype=torch.int32),
            "tokens": counting % 2 + max(decoder.end - 1, 0),
            "ancestry": counting // 2 % beams,
            "scores": -4 - noise(rows, beams).abs(),
            **{name: noise(rows, *shape) / 2 for name, shape in shapes.items()},
        }
        if "attention_mask" in inputs:
            inputs["attention_mask"] = (inputs["attention_mask"] > -0.5).int()
        return inputs

    state = {name: f"next_{name}" for name in (*_PROGRESS, *decoder.state)}
    caches = {name: f"new_{name}" for name in decoder.caches}
    outputs = [*state.values(), *caches.values(), "logprobs"]
    outputs.insert(len(_PROGRESS), "done")
    growing_axes = {name: {1: "slots"} for name in caches if growing}
    return Stage(
        Step(decoder, beams),
        example,
        tuple(outputs),
        exact=("scores",),
        dynamic_axes=decoder.dynamic_axes() | growing_axes,
        lengths={"slots": beams * length},
        state=state,
        caches=caches,
    )


def _pick(values: Tensor, beams: Tensor) -> Tensor:
    return values.gather(1, beams.long()[..., None].expand(-1, -1, values.shape[2]))
