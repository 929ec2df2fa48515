"""The rows that `step` works on together. Each has its own position, and comes and goes between steps."""

from collections.abc import Mapping, Sequence
from itertools import groupby

import numpy as np

from edge.runtime.backends.contract import Backend, Binding, Tensor
from edge.runtime.generation.kv_cache import Context, Placement, aligned, total_length

_ALL = slice(None)
_FIRST_STEPS = 64
"""A reply gets cache slots for this many tokens at first, and twice as many each time that it fills them."""


class StepBatch:
    """It owns the KV cache, which `step` reads in place. That is moved only when its shape must change."""

    def __init__(self, backend: Backend) -> None:
        self._backend, self._stage = backend, backend.stages["step"]
        stage = self._stage
        self.beams, self.max_steps = stage.inputs["tokens"].shape
        context = [name for name in stage.inputs if name not in stage.state and name not in stage.caches]
        self._context = Placement(backend, stage.inputs, {name: name for name in context})
        self._everything = Placement(backend, stage.inputs, {name: name for name in [*context, *stage.state]})
        self._generated = Placement(backend, stage.inputs, {name: name for name in stage.caches})
        self._binding: Binding | None = None
        self._lengths = {"tokens": 0, "slots": 0}
        self._rows: list[object | None] = []
        """The owner of each row, or None for a row that is free."""
        self.positions: dict[object, int] = {}
        """By owner, how many tokens its row has read."""
        self._stored_positions: list[int] = []
        """What the `position` input holds."""
        self._prompt_lengths: dict[object, int] = {}
        self._steps_wanted: dict[object, int] = {}

    def row(self, owner: object) -> int:
        return self._rows.index(owner)

    @property
    def rows(self) -> Sequence[object | None]:
        return self._rows

    @property
    def inputs(self) -> Mapping[str, Tensor]:
        assert self._binding, "no row has joined"
        return self._binding.inputs

    def join(
        self, contexts: Mapping[object, Sequence[Context]], steps: int, start_tokens: Sequence[int]
    ) -> None:
        """Gives a row to each owner, none of which will take more than `steps`."""
        self._prompt_lengths |= {owner: total_length(pieces) for owner, pieces in contexts.items()}
        self._steps_wanted |= dict.fromkeys(contexts, min(steps, _FIRST_STEPS))
        reused = self._rows.count(None) >= len(contexts) and self._fits()
        if not reused:
            self._rebind(len(contexts))
        free_rows = [row for row, owner in enumerate(self._rows) if owner is None]
        for row, owner in zip(free_rows, contexts, strict=False):
            self._rows[row], self.positions[owner] = owner, 0
            if reused:
                self._backend.clear(list(self.inputs.values()), slice(row, row + 1))
                self._stored_positions[row] = 0
        self._context.write(self.inputs, dict(zip(free_rows, contexts.values(), strict=False)))
        self._set_tokens(dict(zip(free_rows, start_tokens, strict=False)))

    def leave(self, owner: object) -> None:
        self._rows[self.row(owner)] = None
        del self.positions[owner], self._prompt_lengths[owner], self._steps_wanted[owner]
        if not self.positions:
            self._binding, self._rows, self._lengths = None, [], dict.fromkeys(self._lengths, 0)

    def force(self, owner: object, position: int, token: int) -> None:
        """Makes a row read `token` next, at `position`. It forgets its later tokens, and its beams."""
        row, self.positions[owner] = self.row(owner), position
        self._set_tokens({row: token})
        self._backend.clear([self.inputs["ancestry"]], slice(row, row + 1))

    def step(self) -> Mapping[str, Tensor]:
        """Reads one token in every row, and gives the stage's outputs."""
        for owner, position in self.positions.items():
            if position == self._steps_wanted[owner]:
                self._steps_wanted[owner] *= 2
                if not self._fits():
                    self._rebind()
        if not self._backend.static_shapes and 2 * len(self.positions) <= len(self._rows):
            self._rebind()
        assert self._binding
        inputs, backend = self.inputs, self._backend
        # A free row runs on, and starts again before it would pass the end of its tokens.
        stored = zip(self._rows, self._stored_positions, strict=True)
        positions = [self.positions.get(owner, position % self.max_steps) for owner, position in stored]
        if positions != self._stored_positions:
            backend.copy([inputs["position"]], (), [np.array(positions, np.int32)[:, None]])
        self._stored_positions = [position + 1 for position in positions]
        outputs = self._binding.run()
        state = self._stage.state
        backend.copy([inputs[name] for name in state], (), [outputs[name] for name in state.values()])
        self._append_to_caches(outputs)
        self.positions = {owner: position + 1 for owner, position in self.positions.items()}
        return outputs

    def _append_to_caches(self, outputs: Mapping[str, Tensor]) -> None:
        """A cache is `(rows, heads, slots, width)`, with a slot for each step and beam."""
        if not (pairs := self._stage.caches):
            return
        caches, new = [self.inputs[name] for name in pairs], [outputs[x] for x in pairs.values()]
        start = 0
        for position, run in groupby(map(self.positions.get, self._rows)):
            rows = slice(start, start := start + len(list(run)))
            if position is not None:
                slots = slice(position * self.beams, (position + 1) * self.beams)
                self._backend.copy(caches, (rows, _ALL, slots), new, (rows,))

    def _set_tokens(self, tokens: Mapping[int, int]) -> None:
        """Fills each row's history with one token. `step` reads only the latest of it."""
        for _, run in groupby(enumerate(tokens), lambda pair: pair[1] - pair[0]):
            consecutive = [row for _, row in run]
            filled = np.empty((len(consecutive), self.beams, self.max_steps), np.int32)
            filled[:] = np.array([tokens[row] for row in consecutive])[:, None, None]
            to = slice(consecutive[0], consecutive[-1] + 1)
            self._backend.copy([self.inputs["tokens"]], (to,), [filled])

    def _needed_lengths(self) -> dict[str, int]:
        """Of the axes that are dynamic. The others are as long as they can be."""
        needed = {
            "tokens": max(self._prompt_lengths.values()),
            "slots": max(self._steps_wanted.values()) * self.beams,
        }
        limits = self._stage.max_lengths
        return {name: min(aligned(length), limits.get(name, 0)) for name, length in needed.items()}

    def _fits(self) -> bool:
        return all(length <= self._lengths[name] for name, length in self._needed_lengths().items())

    def _rebind(self, spare_rows: int = 0) -> None:
        """Moves the rows that are in use to inputs of the shape that they need now."""
        old_rows = {owner: row for row, owner in enumerate(self._rows) if owner is not None}
        old = self._backend.keep(self.inputs) if self._binding else {}
        self._lengths, self._rows = self._needed_lengths(), [*old_rows, *[None] * spare_rows]
        self._stored_positions = [self._stored_positions[row] for row in old_rows.values()] + [0] * spare_rows
        self._binding = self._backend.bind("step", len(self._rows), self._lengths)
        prompts = [[Context(old, row, self._prompt_lengths[owner])] for owner, row in old_rows.items()]
        replies = [[Context(old, row, self.positions[owner] * self.beams)] for owner, row in old_rows.items()]
        self._everything.write(self.inputs, dict(enumerate(prompts)))
        self._generated.write(self.inputs, dict(enumerate(replies)))
