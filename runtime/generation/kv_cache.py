"""Moves rows of context, which for a transformer are keys and values, into the inputs of a stage."""

from collections import OrderedDict, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from edge.runtime.backends.contract import Backend, Index, Tensor
from edge.runtime.bundle import TensorSpec

ALIGNMENT = 16
"""Padded lengths are multiples of this. Vector sums then round alike, however much padding follows."""

Tensors = Mapping[str, Tensor]


class Context(NamedTuple):
    """One row of a stage's outputs, which were kept with `Backend.keep`."""

    tensors: Tensors
    row: int
    length: int = 0
    """How much of the dynamic axis it fills, in the tensors that have one."""


def aligned(length: int) -> int:
    return -(-length // ALIGNMENT) * ALIGNMENT


def total_length(contexts: Iterable[Context]) -> int:
    return sum(context.length for context in contexts)


@dataclass
class _Move:
    """Consecutive rows that go from one place to another in one copy."""

    first: Context
    row: int
    offset: int
    count: int = 1

    def continues_with(self, context: Context, row: int, offset: int) -> bool:
        expected = self.first.row + self.count, self.first.length, self.row + self.count, self.offset
        return (
            context.tensors is self.first.tensors and (context.row, context.length, row, offset) == expected
        )


class Placement:
    """Which outputs of one stage fill which inputs of another."""

    def __init__(self, backend: Backend, specs: Mapping[str, TensorSpec], sources: Mapping[str, str]) -> None:
        """`specs` describe the inputs, and `sources` gives the output for each input that is filled."""
        self._backend, self._sources = backend, sources
        self._names_by_axis: dict[int | None, list[str]] = defaultdict(list)
        for name in sources:
            self._names_by_axis[next(iter(specs[name].dynamic_axes), None)].append(name)

    def write(self, inputs: Tensors, rows: Mapping[int, Sequence[Context]]) -> None:
        """Puts each row's contexts one after another, along the dynamic axis."""
        for move in _moves(rows):
            source = move.first
            to, of = (slice(start, start + move.count) for start in (move.row, source.row))
            for axis, names in self._names_by_axis.items():
                self._backend.copy(
                    [inputs[name] for name in names],
                    _index(to, axis, move.offset, source.length),
                    [source.tensors[self._sources[name]] for name in names],
                    _index(of, axis, 0, source.length),
                )


def _moves(rows: Mapping[int, Sequence[Context]]) -> list[_Move]:
    moves: list[_Move] = []
    latest: dict[int, _Move] = {}
    for row, contexts in rows.items():
        offset = 0
        for context in contexts:
            if offset in latest and latest[offset].continues_with(context, row, offset):
                latest[offset].count += 1
            else:
                moves.append(move := _Move(context, row, offset))
                latest[offset] = move
            offset += context.length
    return moves


def _index(rows: slice, axis: int | None, start: int, length: int) -> Index:
    return (rows,) if axis is None else (rows, *[slice(None)] * axis, slice(start, start + length))


class PrefixCache:
    """The latest encoded pictures and prefilled prefixes, up to a number of bytes.

    Rows that were computed together share their memory, so they are counted and dropped together.
    """

    def __init__(self, max_bytes: int) -> None:
        self._room = max_bytes
        self._contexts: dict[Hashable, Context] = {}
        self._keys_by_block: OrderedDict[int, list[Hashable]] = OrderedDict()

    def get(self, key: Hashable) -> Context | None:
        if context := self._contexts.get(key):
            self._keys_by_block.move_to_end(id(context.tensors))
        return context

    def put(self, key: Hashable, context: Context) -> None:
        if key is None or key in self._contexts:
            return
        if id(context.tensors) not in self._keys_by_block:
            self._room -= _bytes(context)
        self._keys_by_block.setdefault(id(context.tensors), []).append(key)
        self._contexts[key] = context
        while self._room < 0:
            _, keys = self._keys_by_block.popitem(last=False)
            dropped = [self._contexts.pop(old) for old in keys]
            self._room += _bytes(dropped[0])


def _bytes(context: Context) -> int:
    return sum(tensor.nbytes for tensor in context.tensors.values())
