"""ResNet-50's ImageNet accuracy after our calibration, with every convolution in INT8 (simulated).

python benchmarks/imagenet.py FOLDER

FOLDER holds calibration/ (photos), val/ (224 x 224 crops) and val_map.txt (each crop's name and class).
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import timm
import torch
from torch import Tensor, nn

from edge.calibration.int8 import TARGETS
from edge.calibration.lower import lower
from edge.calibration.statistics import observe
from edge.models.backbone import Normalize
from edge.runtime.images import model_pixels


def batches(paths: list[Path]) -> tuple[Tensor, ...]:
    return torch.from_numpy(np.stack([model_pixels(path, 224) for path in paths])).split(8)


@torch.no_grad()
def main(folder: Path) -> None:
    net = timm.create_model("resnet50.a1_in1k", pretrained=True)
    model = nn.Sequential(Normalize(net.pretrained_cfg["mean"], net.pretrained_cfg["std"]), net).eval()
    statistics = observe(
        model, [(batch,) for batch in batches(sorted((folder / "calibration").iterdir())[::2])]
    )
    names, classes = zip(*map(str.split, (folder / "val_map.txt").read_text().splitlines()), strict=True)
    images, labels = batches([folder / "val" / name for name in names]), torch.tensor([*map(int, classes)])
    variants = {
        name: lower(model, replace(target, dtype=torch.float32), statistics)
        for name, target in TARGETS.items()
    }
    for name, variant in {"FP32": model, **variants}.items():
        found = torch.cat([variant(batch).argmax(1) for batch in images])
        print(
            f"{name:5} top-1 {100 * (found == labels).float().mean():.1f} on {len(labels)} images", flush=True
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
