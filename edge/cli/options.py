"""The options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from edge.runtime.errors import EdgeError

BundlePath = Annotated[Path, Argument(metavar="BUNDLE", help="A folder that `edge export` wrote.")]
Inputs = Annotated[list[str] | None, Argument(metavar="[FILE|DIR]...", help="Images, videos or folders.")]
Questions = Annotated[list[str] | None, Option("--question", "-q", help="Asked of every input. Repeatable.")]
Manifest = Annotated[Path | None, Option(help="A ROWS file that lists the inputs, and any questions.")]
ModelName = Annotated[str, Option("--model", help="One of `edge models`.")]
Changes = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change a model's setting.")]
Regions = Annotated[str | None, Option(help="For vqa_relation: grid, faster_rcnn or precomputed.")]
Backend = Annotated[str, Option(help="auto, tensorrt, cuda, cpu or torch-tensorrt.")]
Feed = Annotated[str, Option(help="What decodes inputs: auto, dali, nvidia or host.")]
Device = Annotated[int, Option(help="The GPU's index.")]
BatchSize = Annotated[int | None, Option(help="The most inputs in a batch. By default the backend chooses.")]
Kernels = Annotated[bool, Option(help="On a GPU, use the C++ kernels where they measure faster.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
MaxDrop = Annotated[
    float,
    Option(help="Points of accuracy that INT8 may lose. It also bounds how many outputs change."),
]
Observer = Annotated[str, Option(help="How ranges are chosen: mse, max, percentile or entropy.")]
SourceCheckpoint = Annotated[
    Path | None, Option(help="From `train` or `prune`, or a pretrained model's folder or hub name.")
]
TrainingData = Annotated[list[Path], Option(help="A data file or a folder. Repeatable.")]
CheckpointPath = Annotated[Path, Option(help="The folder for the new checkpoint.")]
Epochs = Annotated[int | None, Option(help="By default, the task's own.")]
TrainingBatch = Annotated[int | None, Option(help="By default, the task's own.")]
LearningRate = Annotated[float | None, Option(help="By default, the task's own.")]


def load_options(
    backend: str, feed: str, kernels: bool, batch_size: int | None, device: int
) -> dict[str, Any]:
    return {"backend": backend, "feed": feed, "kernels": kernels, "batch_size": batch_size, "device": device}


def parse_changes(changes: list[str] | None, regions: str | None = None) -> dict[str, str]:
    for change in changes or []:
        if "=" not in change:
            raise EdgeError(f"--set takes KEY=VALUE, not {change!r}")
    return dict(change.split("=", 1) for change in changes or []) | ({"regions": regions} if regions else {})
