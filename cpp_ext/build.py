"""Compiles the kernels with nvcc. setup.py runs this file too, so it needs only the standard library."""

import hashlib
import os
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

SOURCES = Path(__file__).parent / "csrc"
ARCHITECTURES = (80, 87, 90)
"""Code for 8.0 also runs on 8.6 and 8.9. The driver compiles the last one's PTX for any newer GPU."""


class KernelError(RuntimeError):
    """The kernel library cannot be built, found or launched."""


def cache_root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "edge")  # noqa: PTH111
    return Path(os.environ.get("EDGE_CACHE") or default)


def library_name() -> str:
    """It holds the sources' hash, so a library built from other sources is never loaded."""
    files = sorted(path for path in SOURCES.rglob("*") if path.suffix in (".h", ".cu", ".cuh"))
    return f"libedge_kernels-{hashlib.sha256(b''.join(map(Path.read_bytes, files))).hexdigest()[:16]}.so"


def cached_library() -> Path:
    return cache_root() / "kernels" / library_name()


def find_nvcc() -> str | None:
    """In $CUDA_HOME if that is set, and otherwise on the PATH or where CUDA installs itself."""
    if home := os.environ.get("CUDA_HOME"):
        return shutil.which("nvcc", path=Path(home, "bin"))
    return shutil.which("nvcc") or shutil.which("nvcc", path="/usr/local/cuda/bin")


def compile_library(target: Path, architectures: Sequence[int] | None = None) -> Path:
    """The CUDA runtime is linked in, so the library needs only the driver."""
    nvcc = find_nvcc()
    if not nvcc:
        raise KernelError("nvcc was not found; install the CUDA toolkit, 12.6 or later, or set CUDA_HOME")
    chosen = sorted(architectures or ARCHITECTURES)
    if chosen[0] < 80:
        raise KernelError(f"the kernels need compute capability 8.0 or later, not {chosen[0] / 10}")
    command = [
        nvcc,
        "-std=c++17",
        "-O3",
        "--shared",
        "--threads=0",
        "-Xcompiler=-fPIC",
        f"-I{SOURCES / 'platform'}",
    ]
    command += [f"-gencode=arch=compute_{number},code=sm_{number}" for number in chosen]
    command += [
        f"-gencode=arch=compute_{chosen[-1]},code=compute_{chosen[-1]}",
        str(SOURCES / "edge_kernels.cu"),
    ]
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        draft = Path(scratch, target.name)
        result = subprocess.run([*command, "-o", str(draft)], capture_output=True, text=True)
        if result.returncode:
            raise KernelError(f"nvcc failed: {result.stderr.strip()}")
        return draft.replace(target)
