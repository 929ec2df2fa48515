"""The steps, in order of value."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.gpu.bundles import Seeded, Starter
from benchmarks.gpu.host import Host
from benchmarks.gpu.measurements import Measurements
from benchmarks.gpu.runner import Step

_INT8, _FP16 = Starter(), Starter(int8=False)
_INT8_ENGINES = ("tensorrt", "int8-convolutions")
_PLAIN = ("--feed=host", "--no-kernels")


def all_steps(host: Host, photos: Sequence[Path], batch: int) -> list[Step]:
    """The first two compile as little as they can: one batch size, one form of each stage, and one peer."""
    measure = Measurements(host, photos, batch)
    both = sorted({1, batch})

    def step(name: str, limit_s: int, run: Callable[..., None], *needs: str, **arguments: Any) -> Step:
        return Step(name, limit_s, partial(run, **arguments), host.obstacle(*needs))

    def answers(name: str, backend: str, bundle: Starter, *needs: str) -> Step:
        return step(name, 240, measure.answers, *needs, backend=backend, bundle=bundle, options=_PLAIN)

    def bench(
        name: str, backend: str, bundle: Starter | Seeded, *needs: str, limit_s: int = 300, **changes: Any
    ) -> Step:
        usual = {"backend": backend, "bundle": bundle, "batches": [batch], "peers": ["torch-eager"]}
        return step(name, limit_s, measure.bench, *needs, **usual | changes)

    def transformer(name: str, backend: str, bundle: Seeded, rows: int, *needs: str) -> Step:
        batches, peers = [min(rows, batch)], ["transformers"]
        return bench(name, backend, bundle, "transformers", *needs, limit_s=540, batches=batches, peers=peers)

    clip_batches = [min(64, batch)]
    return [
        answers("answers", "cuda", _INT8),
        bench("headline", "cuda", _INT8, peers=["torch-eager", "torch-compile"], options=_PLAIN),
        answers("answers-tensorrt-int8", "tensorrt", _INT8, *_INT8_ENGINES),
        answers("answers-tensorrt-fp16", "tensorrt", _FP16, "tensorrt"),
        step("tests", 480, measure.tests, "pytest"),
        bench("tensorrt-int8", "tensorrt", _INT8, *_INT8_ENGINES, batches=both),
        bench("tensorrt-fp16", "tensorrt", _FP16, "tensorrt", batches=both),
        step("kernels", 300, measure.kernels, "gpu", "nvcc"),
        step("feed-nvidia", 120, measure.feed, "gpu", "nvidia-nvimgcodec", "nvcc", decoder="nvidia"),
        step("feed-dali", 120, measure.feed, "gpu", "nvidia-dali", decoder="dali"),
        answers("second-start", "cuda", _INT8),
        bench("all-peers", "cuda", _INT8, limit_s=540, batches=both, peers=[]),
        transformer("blip-int8", "cuda", Seeded("vqa_blip"), 64),
        transformer("blip-tensorrt", "tensorrt", Seeded("vqa_blip"), 64, "tensorrt"),
        transformer("smolvlm-int8", "cuda", Seeded("video_smolvlm"), 16, "av"),
        transformer("smolvlm-tensorrt", "tensorrt", Seeded("video_smolvlm"), 16, "tensorrt", "av"),
        step("memcheck", 240, measure.sanitizer, "gpu", "nvcc", "compute-sanitizer", tool="memcheck"),
        step("racecheck", 240, measure.sanitizer, "gpu", "nvcc", "compute-sanitizer", tool="racecheck"),
        transformer("blip-fp8", "cuda", Seeded("vqa_blip", "fp8"), 64, "fp8"),
        transformer("smolvlm-fp8", "cuda", Seeded("video_smolvlm", "fp8"), 16, "fp8", "av"),
        bench("unpruned", "cuda", Seeded("vqa_relation")),
        bench("video", "cuda", Seeded("video_deliberation"), "av", batches=clip_batches),
        bench(
            "video-tensorrt-fp16",
            "tensorrt",
            Seeded("video_deliberation", "fp16"),
            "tensorrt",
            "av",
            batches=clip_batches,
        ),
        bench("caption-nic", "cuda", Seeded("caption_nic")),
        bench("caption-topic", "cuda", Seeded("caption_topic")),
        bench("blank", "cuda", Seeded("blank_fusion"), "av", batches=clip_batches),
        bench("faster-rcnn", "cuda", Seeded("vqa_relation", settings=("regions=faster_rcnn",))),
    ]
