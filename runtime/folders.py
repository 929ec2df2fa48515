"""Writes files and folders whole or not at all."""

import ctypes
import fcntl
import glob
import os
import shutil
import uuid
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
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


class Draft:
    """A folder that is being written, and that no reader sees yet."""

    def __init__(self, folder: Path, target: Path, outdated: Collection[str]) -> None:
        self.folder, self._target, self._outdated = folder, target, outdated
        self.names: list[str] = []

    def path(self, name: str) -> Path:
        """Where to write a new file."""
        if name not in self._outdated and os.path.lexists(self._target / name):
            raise EdgeError(f"{self._target / name} was not written by edge; move it or choose another --out")
        self.names.append(name)
        (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        return path

    def write(self, name: str, data: bytes) -> None:
        self.path(name).write_bytes(data)


@contextmanager
def replacing_folder(folder: Path, outdated: Collection[str]) -> Iterator[Draft]:
    """If the block succeeds, the draft replaces `folder` in one step.

    What the folder held before is carried over, except for the relative paths in `outdated`.
    """
    folder = folder.resolve()
    draft = Draft(_draft_of(folder), folder, outdated)

    def is_outdated(parent: str, names: list[str]) -> list[str]:
        return [name for name in names if Path(parent, name).relative_to(folder).as_posix() in outdated]

    try:
        _remove_abandoned_drafts(folder)
        draft.folder.mkdir(parents=True)
        with _locked(draft.folder):
            yield draft
            for name in draft.names:
                with (draft.folder / name).open("rb") as file:
                    os.fsync(file.fileno())
            if folder.exists():
                shutil.copytree(folder, draft.folder, symlinks=True, ignore=is_outdated, dirs_exist_ok=True)
                _exchange(draft.folder, folder)
            else:
                draft.folder.rename(folder)
    except OSError as error:
        raise EdgeError(f"cannot write {folder}: {error.strerror or error}") from error
    finally:
        shutil.rmtree(draft.folder, ignore_errors=True)


def write_folder(folder: Path, files: Mapping[str, bytes], outdated: Collection[str]) -> None:
    with replacing_folder(folder, outdated) as draft:
        for name, data in files.items():
            draft.write(name, data)


def _remove_abandoned_drafts(folder: Path) -> None:
    """A writer that was killed leaves its draft, which may hold gigabytes. A live one has it locked."""
    for draft in folder.parent.glob(f".{glob.escape(folder.name)}.{'[0-9a-f]' * 8}.partial"):
        with suppress(OSError), _locked(draft) as is_ours:
            if is_ours:
                shutil.rmtree(draft)


@contextmanager
def _locked(folder: Path) -> Iterator[bool]:
    """False if another process holds the lock, or the file system has no locks."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            yield False
        else:
            yield True
    finally:
        os.close(descriptor)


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
