"""Where Inductor and Triton keep what they compile. They trust its files, so cut ones must go."""

import json
import os
import shutil
from contextlib import suppress
from pathlib import Path

from torch._inductor.runtime.cache_dir_utils import default_cache_dir

from edge.runtime.folders import cache_folder, write_file

_SIZES = "sizes.json"


def use_compile_cache() -> None:
    """PyTorch would use a temporary folder, and so compile again after each reboot."""
    if os.environ.get("TORCHINDUCTOR_CACHE_DIR") not in (None, default_cache_dir()):
        return
    with suppress(OSError):
        (folder := cache_folder("compiled")).mkdir(parents=True, exist_ok=True)
        _remove_damaged(folder)
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder)
        os.environ.setdefault("TRITON_CACHE_DIR", str(folder / "triton"))


def record_sizes() -> None:
    """After compiling, for the next process to check the files against."""
    folder = cache_folder("compiled")
    if os.environ.get("TORCHINDUCTOR_CACHE_DIR") == str(folder):
        with suppress(OSError):
            write_file(folder / _SIZES, json.dumps(_sizes(folder)).encode())


def _remove_damaged(folder: Path) -> None:
    """A file's folder goes with it, since the files of one kernel name each other."""
    sizes = _sizes(folder)
    try:
        recorded = json.loads((folder / _SIZES).read_bytes())
        damaged = {Path(name).parent for name, size in recorded.items() if sizes.get(name, 0) < size}
    except FileNotFoundError:
        return
    except ValueError:
        damaged = {Path(name).parent for name in sizes}
    for entry in damaged & {Path(name).parent for name in sizes}:
        shutil.rmtree(folder / entry, ignore_errors=True)


def _sizes(folder: Path) -> dict[str, int]:
    """Of the files in its subfolders. Drafts are left out, since another process may be compiling."""
    sizes = {}
    for path in folder.glob("*/**/*"):
        name = str(path.relative_to(folder))
        with suppress(OSError):
            if path.is_file() and ".tmp" not in name and "tmp." not in name:
                sizes[name] = path.stat().st_size
    return sizes
