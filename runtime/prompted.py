"""Answers and captions that a pretrained model writes. Its stages are:

encode(image or video) -> pictures       once for each input; a photo is a clip of one frame
prefill(tokens, pictures) -> context     each row of the pictures serves an equal group of the prompts
step(...)                                one token of beam search, repeated by the backend
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, islice
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from edge.runtime.backends.contract import Backend, Tensor
from edge.runtime.caption import Caption, Captioner, read_tokens, search
from edge.runtime.feeds.host import Batch, HostFeed
from edge.runtime.pipeline import Result
from edge.runtime.prompts import PADDING, Prompt
from edge.runtime.vqa import Answer, AskedPipeline, Place, tokenized

_PROMPTS_ON_A_CPU = 32
_LENGTH_STEP = 16
"""On a GPU, prompts are padded to a multiple of this, since each length has a graph of its own."""


@dataclass
class _Encoded:
    """The pictures of one kind in a batch, and the rows that they came from."""

    rows: list[int]
    pixels: Tensor
    pictures: Tensor = None
    turn: int = 0


class PromptedPipeline(AskedPipeline[Any], Captioner):
    """A question gets an `Answer`. No question gets a `Caption`, if the model has an instruction for that."""

    def __init__(self, backend: Backend, feed: HostFeed, tokenizer: Tokenizer, prompt: Prompt) -> None:
        super().__init__(backend, feed, tokenizer, [])
        self.prompt, tokenizer.encode_special_tokens = prompt, True
        self._picture_tokens = backend.stages["prefill"].inputs["pictures"].shape[-2]
        self._turns = 0

    def encode(self, pixels: Tensor) -> Tensor:
        if self.backend.device is not None:
            return self.run_encoder(pixels)["pictures"]
        # A picture at a time keeps a CPU's work in its cache, and its memory small.
        shape = (*(1,) * (pixels.ndim - 3), *pixels.shape[-3:])
        each = [self.run_encoder(x)["pictures"] for x in pixels.reshape(-1, *shape)]
        return np.stack(each).reshape(*pixels.shape[:-3], *each[0].shape[-2:])

    def prompt_tokens(self, question: str, seconds: float | None) -> list[int]:
        frames = self.feed.media.shape[0]
        return self.prompt.tokens(self.tokenizer, question, seconds, frames, self._picture_tokens)

    def write(
        self, pictures: Tensor, prompts: Sequence[Sequence[list[int]]], steps: int | None = None
    ) -> list[list[tuple[list[int], float]]]:
        """For each picture and each of its prompts, the tokens written and their log probability."""
        written: dict[Place, tuple[list[int], float]] = {}
        for rows, places in self._calls(prompts):
            asked = [prompts[place[0]][place[1]] if place else [0] for place in places]
            context = self.backend.run("prefill", {"tokens": self._padded(asked), "pictures": pictures[rows]})
            tokens, scores, _ = search(self.backend, context, steps, [bool(place) for place in places])
            results = zip(places, tokens.tolist(), scores.tolist(), strict=True)
            written |= {place: (ids, score) for place, ids, score in results if place}
        return [[written[row, column] for column in range(len(each))] for row, each in enumerate(prompts)]

    def _calls(
        self, prompts: Sequence[Sequence[list[int]]]
    ) -> Iterator[tuple[slice, Sequence[Place | None]]]:
        """For each call of `prefill`, its pictures and its prompts. None fills a group that is short."""
        order = [sorted(range(len(each)), key=[*map(len, each)].__getitem__) for each in prompts]
        if self.backend.device is None:
            # Padding changes the rounding, which INT8 can turn into other words. So lengths are not mixed.
            for row, columns in enumerate(order):
                for _, equal in groupby(columns, [*map(len, prompts[row])].__getitem__):
                    while part := [(row, column) for column in islice(equal, _PROMPTS_ON_A_CPU)]:
                        yield slice(row, row + 1), part
            return
        # The backend pads both numbers of rows to powers of two, which must leave the groups as they are.
        size, most = self.backend.batch_size, max(1, *map(len, prompts))
        whole = 1 << (size.bit_length() - 1)
        group = min(1 << (most - 1).bit_length(), whole)
        count = size if group == 1 else whole // group
        for first in range(0, len(prompts), count):
            rows = range(first, min(first + count, len(prompts)))
            for start in range(0, max(len(order[row]) for row in rows), group):
                yield (
                    slice(rows.start, rows.stop),
                    [
                        (row, order[row][column]) if column < len(order[row]) else None
                        for row in rows
                        for column in range(start, start + group)
                    ],
                )

    def _padded(self, prompts: Sequence[Sequence[int]]) -> np.ndarray:
        (most,), length = self.backend.stages["prefill"].inputs["tokens"].shape, max(map(len, prompts))
        if self.backend.device is not None:
            length = min(-(-length // _LENGTH_STEP) * _LENGTH_STEP, most)
        return np.array([[*ids, *[PADDING] * (length - len(ids))] for ids in prompts], np.int32)

    def _look(self, batch: Batch) -> list[_Encoded]:
        """Photos and clips go apart. Each kind is encoded when it is first asked about."""
        if len(batch.pixels.shape) == 4:
            return [_Encoded(list(range(len(batch.pixels))), batch.pixels)]
        clips = sorted(batch.seconds)
        photos = [row for row in range(len(batch.pixels)) if row not in batch.seconds.keys() | batch.errors]
        whole = len(clips) == len(batch.pixels)
        kinds = (photos, batch.pixels[photos, :1]), (clips, batch.pixels if whole else batch.pixels[clips])
        return [_Encoded(rows, pixels) for rows, pixels in kinds if rows]

    def _ask(self, batch: Batch, seen: list[_Encoded], questions: list[list[str]]) -> list[list[Any]]:
        def kind(row: int, column: int) -> type[Result]:
            return Caption if questions[row][column] == "" and self.prompt.instruction else Answer

        usable, faults = tokenized(
            batch, questions, lambda row, text: self.prompt_tokens(text, batch.seconds.get(row))
        )
        results = {place: kind(*place).failed(cause) for place, cause in faults.items()}
        prompts: list[dict[int, list[int]]] = [{} for _ in questions]
        for (row, column), ids in usable.items():
            prompts[row][column] = ids
        for part in seen:
            if any(prompts[row] for row in part.rows):
                written = self.write(self._pictures(part), [[*prompts[row].values()] for row in part.rows])
                for row, each in zip(part.rows, written, strict=True):
                    for column, (ids, score) in zip(prompts[row], each, strict=True):
                        results[row, column] = read_tokens(
                            kind(row, column), self.tokenizer, ids, score, self.prompt.end
                        )
        return [[results[row, column] for column in range(len(texts))] for row, texts in enumerate(questions)]

    def _pictures(self, part: _Encoded) -> Tensor:
        """On a GPU, `encode` has one buffer for its outputs, which holds the kind that came last."""
        if part.pictures is None or (self.backend.device is not None and part.turn != self._turns):
            self._turns += 1
            part.pictures, part.turn = self.encode(part.pixels), self._turns
        return part.pictures
