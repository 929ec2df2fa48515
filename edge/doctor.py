"""`edge doctor`: what this machine has, what will be used, and the remedy for each gap."""

import platform
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path

from edge.cpp_ext.build import KernelError, find_nvcc
from edge.cpp_ext.library import load_library
from edge.runtime.backends.contract import Options
from edge.runtime.backends.selection import AUTO, BACKENDS, open_backend, ruled_out
from edge.runtime.bundle import Bundle
from edge.runtime.engines import is_rtx, tensorrt
from edge.runtime.errors import DamagedError, EdgeError, one_line
from edge.runtime.feeds import open_feed
from edge.runtime.gpu import Gpu, call
from edge.runtime.machine import usable_cores
from edge.runtime.media import Clips, Images, Media, media_of

_TEGRA = Path("/etc/nv_tegra_release")
_BASE = ("onnxruntime", "numpy", "pillow", "av", "cuda-bindings")
_EXTRAS = {"export": "torch", "summarize": "scikit-learn", "serve": "fastapi", "ray": "ray"}


@dataclass(frozen=True)
class Finding:
    subject: str
    state: str
    remedy: str | None = None
    failed: bool = False
    """Something that is installed does not work."""


def examine(bundle: Bundle | None, device: int) -> Iterator[Finding]:
    board = f", {_TEGRA.read_text().partition(', GCID')[0].lstrip('# ')}" if _TEGRA.exists() else ""
    system = f"Python {platform.python_version()}, {usable_cores()} {platform.machine()} cores{board}"
    yield Finding("edge", f"{_version('edge') or 'from source'} on {system}")
    yield Finding("base", ", ".join(f"{name} {_version(name) or 'missing'}" for name in _BASE))
    for extra, package in _EXTRAS.items():
        found, remedy = _version(package), f"if you need it, pip install '.[{extra}]'"
        yield Finding(f"{extra} extra", f"{package} {found or 'is missing'}", None if found else remedy)
    yield (gpu := _gpu(device))
    yield (engines := _tensorrt())
    yield _kernels()
    if bundle:
        probes = []
        for name in BACKENDS:
            probes.append(probe := _probe(bundle, name, device, gpu))
            yield probe
        working = [name for name, probe in zip(BACKENDS, probes, strict=True) if "passes" in probe.state]
    else:
        usable = {"tensorrt": not engines.remedy, "cuda": bool(find_spec("triton"))}
        working = [*(name for name, there in usable.items() if there and not gpu.remedy), "cpu"]
    chosen = next((name for name in AUTO if name in working), None)
    yield Finding("will use", f"the {chosen} backend" if chosen else "no backend", failed=not chosen)
    for media in [media_of(bundle.manifest.preprocessing)] if bundle else [Images(224), Clips(224, 8)]:
        yield _feed(media, None if chosen in ("cpu", None) else device)


def _version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def _gpu(device: int) -> Finding:
    try:
        with closing(Gpu(device)) as gpu:
            driver, (major, minor) = call("cuDriverGetVersion") // 1000, gpu.capability
    except EdgeError as error:
        return Finding("GPU", str(error), "install NVIDIA's driver, or give the container --gpus all")
    state = f"{gpu.name}, compute capability {major}.{minor}, CUDA {driver} driver"
    if driver < int((_version("cuda-bindings") or "0").partition(".")[0]):
        return Finding("GPU", state, f"pip install 'cuda-bindings=={driver}.*'")
    return Finding("GPU", state + ", shared memory" * gpu.integrated)


def _tensorrt() -> Finding:
    on_board = "sudo apt install nvidia-jetpack, and make the venv with --system-site-packages"
    remedy = on_board if _TEGRA.exists() else "pip install '.[gpu]'"
    try:
        found = tensorrt().__version__
    except Exception as error:  # Its import fails in many ways where its libraries are missing.
        return Finding("TensorRT", one_line(error).partition(";")[0], remedy)
    old = tuple(map(int, found.split(".")[:2])) < ((1, 4) if is_rtx() else (10, 3))
    return Finding(
        "TensorRT", "RTX " * is_rtx() + found + ", which is too old" * old, remedy if old else None
    )


def _kernels() -> Finding:
    try:
        load_library()
    except KernelError as error:
        remedy = (
            "python -m edge.cpp_ext build" if find_nvcc() else "install the CUDA toolkit, then build them"
        )
        return Finding("C++ kernels", str(error).partition(";")[0], remedy)
    return Finding("C++ kernels", "built; a GPU backend uses each where it measures faster")


def _probe(bundle: Bundle, name: str, device: int, gpu: Finding) -> Finding:
    if cause := ruled_out(bundle, name) or (name != "cpu" and "capability" not in gpu.state and "no GPU"):
        return Finding(f"{name} backend", f"not tried: {cause}")
    start = time.perf_counter()
    try:
        open_backend(bundle, name, Options(device, batch_size=1)).close()
    except EdgeError as error:
        damaged = isinstance(error.__cause__, DamagedError)
        remedy = "copy the bundle again" if damaged else "mend any gap above, or choose another --backend"
        return Finding(f"{name} backend", str(error), remedy, failed=True)
    return Finding(f"{name} backend", f"passes the probe, in {time.perf_counter() - start:.1f} s")


def _feed(media: Media, device: int | None) -> Finding:
    with closing(open_feed("auto", media, 1, device)) as feed:
        slow = feed.name == "host" and device is not None and type(media) in (Images, Clips)
    package = "nvidia-nvimgcodec-tegra-cu12" if _TEGRA.exists() else "'.[gpu]' or '.[nvidia]'"
    possible = slow and (isinstance(media, Images) or not _TEGRA.exists())
    remedy = f"to decode on the GPU, pip install {package}" if possible else None
    return Finding("will use", f"the {feed.name} feed for {media.noun}s", remedy)
