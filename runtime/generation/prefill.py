"""Turns prompts into the context that `step` attends to, without computing again what is cached."""

import hashlib
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain

import numpy as np

from edge.runtime.backends.contract import Backend, Tensor
from edge.runtime.errors import InputError
from edge.runtime.generation.kv_cache import Context, Placement, PrefixCache, aligned, total_length
from edge.runtime.processors.base import FIRST_PICTURE, PADDING, Prompt, Segment, Visual


@dataclass(eq=False)
class _Node:
    """A segment after a given prefix. Prompts that begin alike share their first nodes."""

    segment: Segment
    prefix: list["_Node"]
    key: bytes | None
    """For the cache. None if it is not worth keeping, or cannot be recognized."""
    context: Context | None = None
    children: dict[Hashable, "_Node"] = field(default_factory=dict)

    @property
    def prefix_contexts(self) -> list[Context]:
        return [node.context for node in self.prefix if node.context]


class Prefiller:
    """A prompt is always cut at the same places, so an answer does not depend on what was cached."""

    def __init__(self, backend: Backend, cache_bytes: int) -> None:
        self._backend, self._cache = backend, PrefixCache(cache_bytes)
        self._stage = stage = backend.stages["prefill"]
        self._pictures = Placement(backend, stage.inputs, {"pictures": "pictures"})
        self._prefix = Placement(backend, stage.inputs, stage.caches)
        self._max_segment = stage.max_lengths["tokens"]
        self._max_prompt = backend.stages["step"].max_lengths["tokens"]

    def segments(self, prompt: Prompt) -> list[Segment]:
        """What each call of `prefill` will read of a prompt. Raises if the prompt does not fit."""
        segments = [segment for segment in prompt.segments if segment.tokens]
        if self._stage.caches:
            segments = [part for segment in segments for part in self._split(segment)]
        else:
            visuals = [segment.visual for segment in segments if segment.visual]
            if len(visuals) > 1:
                raise InputError("this bundle takes one picture or clip at a time; export it again for more")
            segments = [Segment([*chain(*(segment.tokens for segment in segments))], *visuals)]
        if (length := sum(self._padded(len(segment.tokens)) for segment in segments)) > self._max_prompt:
            raise InputError(
                f"the prompt has {length:,} tokens, over this bundle's limit of {self._max_prompt:,}; "
                "send less, or export with a larger --set question_tokens"
            )
        return segments

    def run(self, prompts: Sequence[Sequence[Segment]]) -> list[list[Context]]:
        """For each prompt's segments, their contexts."""
        root = _Node(Segment([]), [], b"")
        paths = [self._path(root, segments) for segments in prompts]
        for depth in range(max(map(len, paths))):
            nodes = dict.fromkeys(path[depth] for path in paths if depth < len(path))
            todo = [node for node in nodes if not node.context]
            self.encode([*dict.fromkeys(node.segment.visual for node in todo if node.segment.visual)])
            for groups in self._calls(todo):
                self._prefill(groups)
        return [[node.context for node in path if node.context] for path in paths]

    def encode(self, visuals: Sequence[Visual]) -> None:
        """Fills in `encoded`. Those of one size go together, as do those of one batch on a GPU."""
        together: dict[tuple[int, int], list[Visual]] = defaultdict(list)
        for visual in visuals:
            visual.encoded = visual.encoded or self._cache.get(visual.key)
            if not visual.encoded:
                together[id(visual.batch) if visual.key is None else 0, visual.frames].append(visual)
        for alike in together.values():
            for start in range(0, len(alike), self._backend.batch_size):
                self._encode_batch(alike[start : start + self._backend.batch_size])

    def _split(self, segment: Segment) -> Iterator[Segment]:
        """Text that makes a segment too long for one call is cut from its front."""
        tokens = segment.tokens
        while len(tokens) > self._max_segment:
            cut = min(self._max_segment, [*tokens, FIRST_PICTURE].index(FIRST_PICTURE))
            if not cut:
                raise InputError(f"the clip takes over this bundle's limit of {self._max_segment:,} tokens")
            yield Segment(tokens[:cut])
            tokens = tokens[cut:]
        yield Segment(tokens, segment.visual)

    def _path(self, root: _Node, segments: Sequence[Segment]) -> list[_Node]:
        path: list[_Node] = []
        for index, segment in enumerate(segments):
            parent, name = path[-1] if path else root, (tuple(segment.tokens), id(segment.visual))
            if name not in parent.children:
                is_prefix = index < len(segments) - 1
                key = _key(parent.key, segment) if is_prefix else None
                parent.children[name] = _Node(segment, list(path), key, self._cache.get(key))
            path.append(parent.children[name])
        return path

    def _encode_batch(self, visuals: Sequence[Visual]) -> None:
        if visuals[0].key is None:
            pixels, rows = visuals[0].batch, [visual.row for visual in visuals]
        else:
            pixels, rows = np.stack([visual.pixels for visual in visuals]), list(range(len(visuals)))
        pictures = self._backend.keep({"pictures": self._run_encoder(pixels)})
        for visual, row in zip(visuals, rows, strict=True):
            visual.encoded = Context(pictures, row, visual.frames)
            self._cache.put(visual.key, visual.encoded)

    def _run_encoder(self, pixels: Tensor) -> Tensor:
        (name,) = self._backend.stages["encode"].inputs
        if self._backend.static_shapes:
            return self._backend.run("encode", {name: pixels})["pictures"]
        # A picture at a time keeps a CPU's work in its cache, and its memory small.
        batch_axes, picture = pixels.shape[:-3], pixels.shape[-3:]
        singles = pixels.reshape(-1, *[1] * len(batch_axes), *picture)
        encoded = np.stack([self._backend.run("encode", {name: single})["pictures"] for single in singles])
        return encoded.reshape(*batch_axes, *encoded.shape[-2:])

    def _calls(self, nodes: Sequence[_Node]) -> Iterator[list[list[_Node]]]:
        """For each call of `prefill`, equal groups of nodes. A group shares one row of `pictures`."""
        static, groups = self._backend.static_shapes, defaultdict(list)
        for node in nodes:
            # Padding changes the rounding, which INT8 can turn into other words. So it is a last resort.
            lengths = () if static else (len(node.segment.tokens), total_length(node.prefix_contexts))
            groups[id(node.segment.visual), lengths].append(node)
        if not static or not groups:
            yield from ([group] for group in groups.values())
            return
        # The backend pads both numbers of rows to powers of two, which must leave the groups as they are.
        max_rows = self._backend.batch_size
        whole_rows = 1 << (max_rows.bit_length() - 1)
        size = min(1 << (max(map(len, groups.values())) - 1).bit_length(), whole_rows)
        parts = [
            group[start : start + size] for group in groups.values() for start in range(0, len(group), size)
        ]
        filled = [part + part[-1:] * (size - len(part)) for part in parts]
        count = max_rows if size == 1 else whole_rows // size
        yield from (filled[start : start + count] for start in range(0, len(filled), count))

    def _prefill(self, groups: Sequence[Sequence[_Node]]) -> None:
        nodes = [node for group in groups for node in group]
        visuals = {row: group[0].segment.visual for row, group in enumerate(groups)}
        pictures = {row: [visual.encoded] for row, visual in visuals.items() if visual}
        prefixes = {row: node.prefix_contexts for row, node in enumerate(nodes)}
        # An axis is never empty. Where there is nothing, it holds one masked token or one unread picture.
        lengths = {
            "tokens": self._padded(max(len(node.segment.tokens) for node in nodes)),
            "frames": max([1, *map(total_length, pictures.values())]),
            "prefix": self._padded(max(1, *map(total_length, prefixes.values())), self._max_prompt),
        }
        tokens = np.full((len(nodes), lengths["tokens"]), PADDING, np.int32)
        for row, node in enumerate(nodes):
            tokens[row, : len(node.segment.tokens)] = node.segment.tokens
        binding = self._backend.bind("prefill", len(nodes), lengths, shared_rows=len(groups))
        self._backend.copy([binding.inputs["tokens"]], (), [tokens])
        self._pictures.write(binding.inputs, pictures)
        self._prefix.write(binding.inputs, prefixes)
        outputs = self._backend.keep(binding.run())
        for row, node in enumerate(nodes):
            node.context = node.context or Context(outputs, row, self._padded(len(node.segment.tokens)))
            self._cache.put(node.key, node.context)

    def _padded(self, length: int, limit: int | None = None) -> int:
        """A backend with static shapes is given few different lengths. One over the limit stays over it."""
        if not self._backend.static_shapes:
            return length
        return max(length, min(aligned(length), limit or self._max_segment))


def _key(prefix: bytes | None, segment: Segment) -> bytes | None:
    pixels = segment.visual.key if segment.visual else b""
    if prefix is None or pixels is None:
        return None
    return hashlib.sha256(repr((prefix, pixels, list(segment.tokens))).encode()).digest()
