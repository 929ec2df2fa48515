"""The bundles that the steps run. Each is exported when it is first needed, and kept."""

from dataclasses import dataclass
from pathlib import Path

from benchmarks.gpu.host import EDGE, Host
from benchmarks.gpu.shell import Shell

MAIN_EXPORT = (*EDGE, "export", "--model=vqa_relation", "--int8")
_SMALL_RESNET = ("backbone=test_resnet", "image_size=96", "width=32")
_SMALL_TRANSFORMER = (
    "image_size=64",
    *(
        f"{side}_{size}"
        for side in ("vision", "text")
        for size in ("layers=1", "width=48", "heads=3", "inner=64")
    ),
)
_SMALL = {"vqa_blip": _SMALL_TRANSFORMER, "video_smolvlm": (*_SMALL_TRANSFORMER, "frames=2")}


@dataclass(frozen=True)
class Starter:
    """The main job's model, with its real weights. The INT8 one may have been staged."""

    int8: bool = True

    def export(self, host: Host, shell: Shell) -> Path:
        staged = host.work / "staged/model/bundle"
        main = staged if staged.exists() else _exported(host, shell, "main", *MAIN_EXPORT)
        if self.int8:
            return main
        command = (*EDGE, "export", "--model=vqa_relation", f"--checkpoint={main / 'torch'}", _target(host))
        return _exported(host, shell, "main-float", *command)


@dataclass(frozen=True)
class Seeded:
    """A real architecture with seeded weights, which needs no download. In a rehearsal it is tiny."""

    model: str
    precision: str = "int8"
    settings: tuple[str, ...] = ()

    def export(self, host: Host, shell: Shell) -> Path:
        small = _SMALL.get(self.model, _SMALL_RESNET) if host.rehearsal else ()
        command = [*EDGE, "export", f"--model={self.model}", "--random-weights"]
        command += [f"--set={setting}" for setting in (*self.settings, *small)]
        if self.precision != "fp16":
            command.append(f"--{self.precision}")
        if not (host.rehearsal and self.precision == "fp8"):  # FP8 cannot be exported for a CPU alone.
            command.append(_target(host))
        return _exported(host, shell, "-".join([self.model, self.precision, *self.settings]), *command)


def _target(host: Host) -> str:
    return "--target=cpu" if host.rehearsal else "--target=gpu"


def _exported(host: Host, shell: Shell, name: str, *command: str) -> Path:
    """Export writes a bundle whole or not at all, so one that exists is finished."""
    if not (folder := host.work / "bundles" / name).exists():
        shell.run(*command, f"--out={folder}")
    return folder
