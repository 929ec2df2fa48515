"""Finds training photos that suit a question which came without one.

"What animal is this? giraffe" teaches the visual side nothing alone. But some photos' own questions and
answers mention giraffes, and they look alike. Paired with photos that look like those, it does.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from edge.datasets.examples import Example
from edge.metrics.vqa import answer_type, score
from edge.training.features import Features

CANDIDATES = 12
_MAX_PHOTOS = 10_000
_ANSWER_WEIGHT, _MENTION_BONUS = 2.0, 0.15


def borrow_photos(orphans: Sequence[Example], pictured: Sequence[Example], features: Features) -> Tensor:
    """`CANDIDATES` rows of `features` for each orphan.

    Where looks cannot settle the answer they are random, which keeps the model from trusting a photo
    more than its few questions with photos justify.
    """
    mentions: dict[int, set[str]] = defaultdict(set)
    for example in pictured:
        agreed = [answer for answer in set(example.answers) if score(answer, example.answers) > 0.5]
        if example.source and (len(mentions) < _MAX_PHOTOS or features.rows[example.source] in mentions):
            mentions[features.rows[example.source]] |= _stems([example.question, *agreed])
    rows = torch.tensor(list(mentions))
    random = torch.Generator().manual_seed(0)
    candidates = rows[torch.randint(len(rows), (len(orphans), CANDIDATES), generator=random)]
    if not orphans or len(rows) < 10 * CANDIDATES:
        return candidates

    looks = torch.cat([features.take(part).mean(1) for part in rows.split(256)])
    looks = nn.functional.normalize(looks - looks.mean(0))
    photos_of: dict[str, list[int]] = defaultdict(list)
    for photo, stems in enumerate(mentions.values()):
        for stem in stems:
            photos_of[stem].append(photo)
    typical = {stem: _typical_look(looks[photos]) for stem, photos in photos_of.items()}

    for index, example in enumerate(orphans):
        named = sorted(_stems(example.answers) & typical.keys())
        if named and answer_type(example) == "other":
            asked = [typical[stem] for stem in sorted(_stems([example.question]) & typical.keys())]
            fit = looks @ torch.stack([*asked, *(_ANSWER_WEIGHT * typical[stem] for stem in named)]).sum(0)
            for stem in named:
                fit[photos_of[stem]] += _MENTION_BONUS
            candidates[index] = rows[fit.topk(CANDIDATES).indices]
    return candidates


def _typical_look(looks: Tensor) -> Tensor:
    """The photos' mean direction, scaled by how alike they are: long for "giraffe", near zero for "the"."""
    total, count = looks.sum(0), len(looks)
    pairs = count * (count - 1)
    likeness = (total @ total - count) / (pairs + 6)  # The mean cosine, shrunk when the pairs are few.
    return nn.functional.normalize(total, dim=0) * likeness.clamp(min=0).sqrt()


def _stems(texts: Iterable[str]) -> set[str]:
    return {word.removesuffix("s") for text in texts for word in re.findall(r"\w+", text.lower())}
