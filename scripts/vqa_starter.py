"""Makes a pruned `vqa_relation` checkpoint the starter, less the rarest answers, to keep it within 5 MB.

python scripts/vqa_starter.py CHECKPOINT
"""

import sys
from dataclasses import replace
from pathlib import Path

from edge.models.checkpoint import load_checkpoint
from edge.models.sources import STARTERS
from edge.models.vqa_relation import VqaRelation

ANSWERS = 1750


def main(source: str) -> None:
    checkpoint = load_checkpoint(Path(source), "vqa_relation")
    model = checkpoint.model
    assert isinstance(model, VqaRelation)
    model.vocabulary = replace(model.vocabulary, labels=model.vocabulary.labels[:ANSWERS])
    for weight in model.answerer.classify.parameters():
        weight.data = weight.data[:ANSWERS].clone()
    checkpoint.save(STARTERS / model.name)


if __name__ == "__main__":
    main(*sys.argv[1:])
