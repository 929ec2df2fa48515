"""Trains each form of video_deliberation with each seed, and scores it in FP32 on the test videos.

python benchmarks/deliberation.py MSRVTT_FOLDER
"""

import argparse
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

from edge.backends.reference import torch_device
from edge.datasets.captions import read_captions
from edge.datasets.examples import by_source
from edge.models.captioning import CaptionModel
from edge.models.video_deliberation import VideoDeliberation
from edge.training.captions import CaptionTrainer, score_features
from edge.training.features import encode_sources
from edge.training.speed import keep_freed_memory

FORMS = {
    "baseline": {"deliberate": "false", "attention": "dense"},
    "deliberation": {"attention": "dense"},
    "explicit": {"attention": "explicit"},
    "implicit": {"attention": "implicit"},
}


def train_and_score(data: Path, changes: dict[str, str], seed: int) -> dict[str, float]:
    with TemporaryDirectory() as scratch:
        trainer = CaptionTrainer([data], VideoDeliberation.defaults.changed(changes), Path(scratch, "out"))
        model = trainer.new_model(VideoDeliberation, seed).to(torch_device(0))
        assert isinstance(model, CaptionModel)
        trainer.fit(model, replace(trainer.schedule(), seed=seed))
    examples = read_captions(data, "test")
    return score_features(model, examples, encode_sources(model, list(by_source(examples))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=list(FORMS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--width", default="256")
    options = parser.parse_args()
    keep_freed_memory()
    print("| Form | CIDEr by seed | Mean CIDEr | BLEU-4 | ROUGE-L |\n|---|---|---|---|---|")
    for form in options.forms:
        runs = [
            train_and_score(options.data, FORMS[form] | {"width": options.width}, seed)
            for seed in range(options.seeds)
        ]
        means = (f"{fmean(run[key] for run in runs):.3f}" for key in ("cider", "bleu4", "rouge_l"))
        print(
            "|", " | ".join([form, ", ".join(f"{run['cider']:.3f}" for run in runs), *means]), "|", flush=True
        )


if __name__ == "__main__":
    main()
