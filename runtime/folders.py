"""Writes files and folders whole or not at all."""

import ctypes
import os
import shutil
import uuid
from collections.abc import Collection, Mapping
from pathlib import Path

from edge.cpp_ext.build import cache_root
from edge.runtime.errors import EdgeError

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def cache_folder(kind: str) -> Path:
    """Where results that can be made again are kept. The folder may not exist yet."""
    return cache_root() / kind


def write_file(path: Path, data: bytes) -> None:
    """Replaces `path` in one step, so that no reader sees a part of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = _draft_of(path)
    try:
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def require_replaceable(folder: Path, ours: Collection[str], kind: str) -> None:
    """Refuses a destination that cannot be written, or holds things and none of them `ours`."""
    if folder.exists() and not ours and (not folder.is_dir() or any(folder.iterdir())):
        raise EdgeError(f"{folder} exists and is not a {kind}; choose another --out")
    if os.path.ismount(folder.resolve()) or folder.resolve() == Path.cwd():
        raise EdgeError(
            f"a {kind}'s folder is replaced whole, which cannot be done to a mount point or the current "
            f"folder; choose an --out inside it, such as {folder / kind}"
        )
    parent = next(path for path in folder.resolve().parents if path.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise EdgeError(f"cannot write in {parent}; choose another --out")


def write_folder(folder: Path, files: Mapping[str, bytes], outdated: Collection[str]) -> None:
    """Replaces `folder` in one step with one that holds `files`.

    What it held before is carried over, except for the relative paths in `outdated`.
    """
    folder = folder.resolve()
    draft = _draft_of(folder)

    def is_outdated(parent: str, names: list[str]) -> list[str]:
        return [name for name in names if Path(parent, name).relative_to(folder).as_posix() in outdated]

    try:
        if folder.exists():
            shutil.copytree(folder, draft, symlinks=True, ignore=is_outdated)
        for name, data in files.items():
            if (draft / name).exists():
                raise EdgeError(f"{folder / name} was not written by edge; move it or choose another --out")
            write_file(draft / name, data)
        if folder.exists():
            _exchange(draft, folder)
        else:
            draft.rename(folder)
    except OSError as error:
        raise EdgeError(f"cannot write {folder}: {error.strerror or error}") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")


def _exchange(new: Path, old: Path) -> None:
    """Swaps two folders: atomically where the file system can, else by renames that keep both."""
    swap = getattr(ctypes.CDLL(None), "renameat2", None)
    if swap and swap(_AT_FDCWD, bytes(new), _AT_FDCWD, bytes(old), _RENAME_EXCHANGE) == 0:
        return
    aside = old.rename(new.with_suffix(".previous"))
    try:
        new.rename(old)
    except BaseException:
        aside.rename(old)
        raise
    aside.rename(new)
