"""The inputs that pruning holds in memory."""

import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from edge.datasets.examples import Example, by_source
from edge.datasets.samples import decoded
from edge.runtime.errors import EdgeError
from edge.runtime.media import Media

_EACH_CLASS = 16


@dataclass(frozen=True)
class Samples:
    pixels: Tensor
    groups: list[list[Example]]
    """The examples about each row."""

    def __len__(self) -> int:
        return len(self.groups)


def load_samples(examples: Sequence[Example], media: Media, most: int) -> Samples:
    """Up to `most` sources in a seeded random order."""
    groups = list(by_source(examples).items())
    found = list(decoded(random.Random(0).sample(groups, min(most, len(groups))), media))
    if not found:
        raise EdgeError(f"none of the {media.noun}s can be read")
    return Samples(torch.from_numpy(np.stack([pixels for pixels, _ in found])), [group for _, group in found])


def whole_classes(examples: Sequence[Example], most: int) -> list[Example]:
    """About `most` examples, from few enough classes that each has several."""
    members = defaultdict(list)
    for example in random.Random(0).sample(examples, len(examples)):
        members[example.answers[0]].append(example)
    each = max(most // len(members), _EACH_CLASS)
    return [example for group in members.values() for example in group[:each]][:most]
