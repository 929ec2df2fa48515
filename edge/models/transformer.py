"""One transformer block, for vision encoders, BERT and Llama alike."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate, pairwise

import torch
from torch import Tensor, nn

from edge.calibration.dense import Dense
from edge.models.backbone import Normalize

Pair = tuple[Tensor, Tensor]
"""Keys and values, each `(rows, heads, tokens, width)`."""

_HIDDEN = -30_000.0
"""Added to the score of a key that may not be seen. FP16 holds it."""


@dataclass(frozen=True)
class Shape:
    width: int
    layers: int
    heads: int
    inner: int
    eps: float
    kind: str
    """`vit` and `siglip` normalize before each part and `bert` after it. `llama` is gated, with no biases."""
    key_heads: int = 0
    """Fewer than `heads`, if groups of those share their keys."""

    @property
    def head(self) -> tuple[int, int]:
        """How many heads keys have, and how wide each is."""
        return self.key_heads or self.heads, self.width // self.heads


def hiding(seen: Tensor, like: Tensor) -> Tensor:
    """What `attend` adds to its scores, from whether each key may be seen."""
    return torch.where(seen, 0.0, _HIDDEN).to(like.dtype)


def attend(query: Tensor, parts: Sequence[Pair], bias: Tensor | None) -> Tensor:
    """One softmax over the keys of all the parts, which are not copied. Gives `(rows, tokens, width)`."""
    rows, heads, tokens, width = query.shape
    key_heads = parts[0][0].shape[1]
    if len(parts) == 1 and not torch.compiler.is_exporting():
        keys, values = (
            x.repeat_interleave(heads // key_heads, 1) if key_heads < heads else x for x in parts[0]
        )
        mixed = nn.functional.scaled_dot_product_attention(query, keys, values, bias)
        return mixed.transpose(1, 2).flatten(2)
    query = (query * width**-0.5).reshape(rows, key_heads, -1, width)
    each = [query @ keys.transpose(2, 3) for keys, _ in parts]
    scores = torch.cat(each, 3) if len(parts) > 1 else each[0]
    if bias is not None:
        scores = scores + (bias.repeat(1, 1, heads // key_heads, 1) if key_heads < heads else bias)
    weights, ends = scores.softmax(3), pairwise(accumulate((part.shape[3] for part in each), initial=0))
    shares = [weights[..., start:end] for start, end in ends] if len(parts) > 1 else [weights]
    mixed = reduce(torch.add, (share @ values for share, (_, values) in zip(shares, parts, strict=True)))
    return mixed.reshape(rows, heads, tokens, width).transpose(1, 2).flatten(2)


def by_head(x: Tensor, width: int) -> Tensor:
    return x.unflatten(2, (-1, width)).transpose(1, 2)


class RmsNorm(nn.Module):
    """In FP32, since a Llama's states would overflow FP16 when squared."""

    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(width)), eps

    def forward(self, x: Tensor) -> Tensor:
        exact = x.float()
        return (exact / (exact.pow(2).mean(-1, keepdim=True) + self.eps).sqrt()).to(x.dtype) * self.weight


class Memory(nn.Module):
    """For each layer of a tower, the keys and values of what it attends across to."""

    def __init__(self, shape: Shape, inputs: int) -> None:
        super().__init__()
        self.width = shape.head[1]
        self.layers = nn.ModuleList(Dense(inputs, 2 * shape.width) for _ in range(shape.layers))

    def forward(self, x: Tensor) -> list[Pair]:
        halves = (layer(x).chunk(2, 2) for layer in self.layers)
        return [(by_head(keys, self.width), by_head(values, self.width)) for keys, values in halves]


class Block(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape, width, llama = shape, shape.width, shape.kind == "llama"

        def norm(after: bool) -> nn.Module:
            if after != (shape.kind == "bert"):
                return nn.Identity()
            return RmsNorm(width, shape.eps) if llama else nn.LayerNorm(width, shape.eps)

        self.parts = [width, *[shape.head[0] * shape.head[1]] * 2]
        self.qkv = Dense(width, sum(self.parts), not llama, norm(False))
        self.mix, self.mixed = Dense(width, width, not llama), norm(True)
        if shape.kind == "bert":
            self.ask, self.gather, self.gathered = Dense(width, width), Dense(width, width), norm(True)
        self.up = Dense(width, (2 if llama else 1) * shape.inner, not llama, norm(False))
        self.down, self.done = Dense(shape.inner, width, not llama), norm(True)

    def forward(
        self,
        x: Tensor,
        bias: Tensor | None,
        past: Sequence[Pair],
        memory: Pair | None,
        memory_bias: Tensor | None,
        waves: Sequence[Tensor],
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The next states, and the keys and values of `x`. `waves` are the rotary cosines and sines."""
        query, keys, values = (by_head(y, self.shape.head[1]) for y in self.qkv(x).split(self.parts, 2))
        if waves:
            query, keys = (y * waves[0] + torch.cat(y.chunk(2, 3)[::-1], 3) * waves[1] for y in (query, keys))
        x = self.mixed(x + self.mix(attend(query, [*past, (keys, values)], bias)))
        return self._think(self._attend_across(x, memory, memory_bias) if memory else x), keys, values

    def output_shapes(self, x: Tensor) -> list[Sequence[int]]:
        heads, width = self.shape.head
        return [x.shape, *[(x.shape[0], heads, x.shape[1], width)] * 2]

    def _attend_across(self, x: Tensor, memory: Pair, bias: Tensor | None) -> Tensor:
        """Each row of the memory serves an equal group of the rows of `x`, and is not repeated for them."""
        query = by_head(self.ask(x).reshape(memory[0].shape[0], -1, x.shape[2]), self.shape.head[1])
        return self.gathered(x + self.gather(attend(query, [memory], bias).reshape(x.shape)))

    def _think(self, x: Tensor) -> Tensor:
        inner, kind = self.up(x), self.shape.kind
        if kind == "llama":
            gate, inner = inner.chunk(2, 2)
            return x + self.down(nn.functional.silu(gate) * inner)
        inner = nn.functional.gelu(inner, approximate="tanh" if kind == "siglip" else "none")
        return self.done(x + self.down(inner))


class Tower(nn.ModuleList):
    def __init__(self, shape: Shape) -> None:
        super().__init__(Block(shape) for _ in range(shape.layers))

    def forward(
        self,
        x: Tensor,
        bias: Tensor | None = None,
        pasts: Sequence[Sequence[Pair]] = (),
        memories: Sequence[Pair] = (),
        memory_bias: Tensor | None = None,
        waves: Sequence[Tensor] = (),
    ) -> tuple[Tensor, list[Tensor]]:
        """The last states, and each layer's keys and values in turn. `bias` spans the pasts and then `x`."""
        made: list[Tensor] = []
        for layer, block in enumerate(self):
            past, memory = pasts[layer] if pasts else (), memories[layer] if memories else None
            x, *pair = block(x, bias, past, memory, memory_bias, waves)
            made += pair
        return x, made


class VisionEncoder(nn.Module):
    """uint8 `(..., size, size, 3)` to `(pictures, tokens, width)`. A `vit` puts a class token first."""

    def __init__(self, shape: Shape, size: int, patch: int) -> None:
        super().__init__()
        self.patch, self.side = patch, size // patch
        self.normalize, self.embed = Normalize([0.5] * 3, [0.5] * 3), nn.Linear(3 * patch**2, shape.width)
        self.first = nn.Parameter(torch.zeros(1, 1, shape.width)) if shape.kind == "vit" else None
        self.places = nn.Parameter(torch.zeros(self.side**2 + (self.first is not None), shape.width))
        self.tower, self.norm = Tower(shape), nn.LayerNorm(shape.width, shape.eps)

    def forward(self, image: Tensor) -> Tensor:
        grid = (
            self.normalize(image)
            .permute(0, 2, 3, 1)
            .reshape(-1, self.side, self.patch, self.side, 3 * self.patch)
        )
        x = self.embed(grid.transpose(2, 3).reshape(-1, self.side**2, 3 * self.patch**2))
        if self.first is not None:
            x = torch.cat([self.first.expand(x.shape[0], -1, -1), x], 1)
        return self.norm(self.tower(x + self.places)[0])


def remembered(shape: Shape) -> tuple[dict[str, tuple[int | None, ...]], dict[str, tuple[int, int]]]:
    """A decoder's `context` and `caches`: the keys and values of what was `asked`, and of what it `said`."""
    heads, width = shape.head
    asked = dict.fromkeys(_pair_names("asked", shape.layers), (heads, None, width))
    return {"present": (None,), **asked}, dict.fromkeys(_pair_names("said", shape.layers), shape.head)


def _pair_names(prefix: str, layers: int) -> list[str]:
    return [f"{prefix}_{kind}_{layer}" for layer in range(layers) for kind in ("keys", "values")]


def pairs(given: dict[str, Tensor], prefix: str, layers: int) -> list[Pair]:
    names = _pair_names(prefix, layers)
    return [(given[keys], given[values]) for keys, values in zip(names[::2], names[1::2], strict=True)]


def seen_by_beams(visible: Tensor) -> Tensor:
    """In a step, each beam sees the slots of its ancestors, and then its own new token."""
    beam = torch.arange(visible.shape[2], device=visible.device)
    return torch.cat([visible, (beam[:, None] == beam).expand(visible.shape[0], 1, -1, -1)], 3)
