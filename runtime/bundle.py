"""The bundle: the folder that export writes and the runtime reads. docs/formats.md describes it."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from edge.runtime.errors import DamagedError, EdgeError, one_line
from edge.runtime.folders import require_replaceable, write_folder
from edge.runtime.prompts import Prompt

FORMAT, VERSION = "edge-bundle", 2
MANIFEST, REPORT, ENGINES = "manifest.json", "report.html", "engines"
TOKENIZER, LABELS = "tokenizer.json", "labels.json"
TORCH = "torch"
"""The subfolder that only PyTorch reads. A deployment on the other backends may leave it out."""


@dataclass(frozen=True)
class TensorSpec:
    dtype: str
    shape: tuple[int, ...]
    """The shape of one row. Every tensor has a batch axis in front of it."""
    open: tuple[int, str] | None = None
    """An axis of the row that may be shorter than `shape` says, and the name of its length."""

    def shape_at(self, lengths: Mapping[str, int]) -> tuple[int, ...]:
        if self.open is None:
            return self.shape
        axis, name = self.open
        return (*self.shape[:axis], lengths[name], *self.shape[axis + 1 :])


@dataclass(frozen=True)
class GraphSpec:
    file: str
    inputs: dict[str, TensorSpec]
    outputs: dict[str, TensorSpec]


@dataclass(frozen=True)
class KernelSpec:
    operator: str
    inputs: list[str]
    outputs: dict[str, TensorSpec]
    attributes: dict[str, float]


Cut = list[GraphSpec | KernelSpec]


@dataclass(frozen=True)
class StageSpec(GraphSpec):
    tolerance: float
    """The largest relative error that the stage may show on the probe."""
    cut: Cut = field(default_factory=list)
    """If it uses our operators: the same work as a run of graphs and kernels, joined by tensor names."""
    shared: str = ""
    """An input of which each row serves an equal group of the other inputs' rows."""
    unordered: tuple[str, ...] = ()
    """The outputs whose rows are sets of vectors, in an order that rounding may change."""

    def lengths(self, inputs: Mapping[str, Any]) -> dict[str, int]:
        """Of the open axes, in these inputs."""
        found = ((self.inputs[name].open, value) for name, value in inputs.items())
        return {axis[1]: value.shape[1 + axis[0]] for axis, value in found if axis}

    @property
    def pieces(self) -> list[GraphSpec]:
        return [step for step in self.cut if isinstance(step, GraphSpec)]


@dataclass(frozen=True)
class Variant:
    precision: str
    stages: dict[str, StageSpec]
    probe: str

    @property
    def graphs(self) -> list[GraphSpec]:
        return [graph for stage in self.stages.values() for graph in (stage, *stage.pieces)]


@dataclass(frozen=True)
class Preprocessing:
    """What every feed does to an upright RGB image. Normalization is part of the graph."""

    image_size: int
    resize: str = "stretch"
    filter: str = "bilinear"
    frames: int = 0
    """How many frames are taken from a clip, evenly spaced in time. 0 for a model of still images."""
    features: int = 0
    """If the model takes each frame's features in place of its pixels, how many."""
    photos: bool = False
    """Whether a model of clips also takes photos, and is told how long each clip is."""
    regions: int = 0
    """If the features are those of a photo's regions, how many regions are taken."""

    @property
    def images(self) -> int:
        """What one input weighs, in pictures."""
        return 1 if self.features else self.frames or 1


@dataclass(frozen=True)
class Manifest:
    task: str
    model: str
    settings: dict[str, Any]
    preprocessing: Preprocessing
    random_weights: bool
    variants: dict[str, Variant]
    prompt: Prompt | None = None


class Bundle:
    """An opened bundle. Each file's size is checked at once, and its hash when it is read."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        if not (self.path / MANIFEST).is_file():
            raise EdgeError(f"{self.path} is not a bundle: it has no {MANIFEST}; make one with `edge export`")
        try:
            document = json.loads((self.path / MANIFEST).read_bytes())
            if document["format_version"] > VERSION:
                raise EdgeError(
                    f"{self.path} has bundle format {document['format_version']}, and this edge reads "
                    f"up to {VERSION}; upgrade edge"
                )
            self.manifest = _parse(document)
            self._files = {name: (int(f["bytes"]), str(f["sha256"])) for name, f in document["files"].items()}
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise self._damaged(MANIFEST, f"is unreadable ({one_line(error)})") from error
        for name in self._files:
            if not _is_inside(name):
                raise self._damaged(name, "is outside the bundle")
            if PurePosixPath(name).parts[0] != TORCH or (self.path / TORCH).exists():
                self._locate(name)
        for variant in self.manifest.variants.values():
            for name in (variant.probe, *(graph.file for graph in variant.graphs)):
                self._locate(name)

    def variant(self, name: str) -> Variant:
        if name not in self.manifest.variants:
            raise EdgeError(f"{self.path} has no {name} variant; export it again without --target")
        return self.manifest.variants[name]

    def digest(self, name: str) -> str:
        return self._files[name][1]

    def read(self, name: str) -> bytes:
        data = self._locate(name).read_bytes()
        self._check(name, [data])
        return data

    def checked_path(self, name: str) -> Path:
        """For a file that is too large to hold beside what is made of it."""
        with (path := self._locate(name)).open("rb") as file:
            self._check(name, iter(partial(file.read, 1 << 20), b""))
        return path

    def _check(self, name: str, blocks: Iterable[bytes]) -> None:
        digest = hashlib.sha256()
        for block in blocks:
            digest.update(block)
        if digest.hexdigest() != self.digest(name):
            raise self._damaged(name, "does not match its hash")

    def _locate(self, name: str) -> Path:
        if name not in self._files:
            raise self._damaged(name, "is not among the manifest's files")
        path = self.path / name
        if not path.is_file():
            raise self._damaged(name, "is missing")
        if path.stat().st_size != self._files[name][0]:
            raise self._damaged(name, f"has {path.stat().st_size} bytes, not {self._files[name][0]}")
        return path

    def _damaged(self, name: str, fault: str) -> DamagedError:
        return DamagedError(f"the bundle {self.path} is damaged: {name} {fault}; copy or export it again")


def check_destination(path: Path) -> set[str]:
    """Refuses a place where a bundle may not be written. Returns what an earlier bundle there owns."""
    try:
        document = json.loads((path / MANIFEST).read_bytes())
        owned = {MANIFEST, REPORT, ENGINES, *document["files"]} if document["format"] == FORMAT else set()
    except (OSError, ValueError, KeyError, TypeError):
        owned = set()
    require_replaceable(path, owned, "bundle")
    return owned


def write_bundle(path: Path, manifest: Manifest, files: Mapping[str, bytes], report: str) -> Bundle:
    listing = {name: {"bytes": len(d), "sha256": hashlib.sha256(d).hexdigest()} for name, d in files.items()}
    document = {"format": FORMAT, "format_version": VERSION, **asdict(manifest), "files": listing}
    unlisted = {REPORT: report.encode(), MANIFEST: json.dumps(document, indent=1).encode()}
    path = path.resolve()
    write_folder(path, {**files, **unlisted}, check_destination(path))
    return Bundle(path)


def _is_inside(name: str) -> bool:
    path = PurePosixPath(name)
    return bool(path.parts) and not path.is_absolute() and ".." not in path.parts


def _parse(document: dict[str, Any]) -> Manifest:
    def tensors(specs: dict[str, Any]) -> dict[str, TensorSpec]:
        return {
            name: TensorSpec(spec["dtype"], tuple(spec["shape"]), spec.get("open") and tuple(spec["open"]))
            for name, spec in specs.items()
        }

    def step(spec: dict[str, Any]) -> GraphSpec | KernelSpec:
        if "file" in spec:
            return GraphSpec(spec["file"], tensors(spec["inputs"]), tensors(spec["outputs"]))
        return KernelSpec(spec["operator"], spec["inputs"], tensors(spec["outputs"]), spec["attributes"])

    def stage(spec: dict[str, Any]) -> StageSpec:
        ports = tensors(spec["inputs"]), tensors(spec["outputs"])
        cut = [step(entry) for entry in spec["cut"]]
        unordered = tuple(spec.get("unordered", ()))
        return StageSpec(spec["file"], *ports, spec["tolerance"], cut, spec.get("shared", ""), unordered)

    variants = {
        name: Variant(spec["precision"], {key: stage(s) for key, s in spec["stages"].items()}, spec["probe"])
        for name, spec in document["variants"].items()
    }
    plain = {key: document[key] for key in ("task", "model", "settings", "random_weights")}
    prompt = Prompt(**document["prompt"]) if document.get("prompt") else None
    preprocessing = Preprocessing(**document["preprocessing"])
    return Manifest(**plain, preprocessing=preprocessing, variants=variants, prompt=prompt)
