"""Data sets that come as one large file are unpacked once, into the cache."""

import hashlib
import logging
import shutil
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock

from edge.runtime.errors import EdgeError, one_line
from edge.runtime.folders import cache_folder, write_file

log = logging.getLogger(__name__)

_MAX_GROWTH, _ALWAYS_ALLOWED = 100, 1 << 26


def derived_folder(file: Path, write: Callable[[Path], None]) -> Path:
    """What `write` puts in an empty folder, kept until `file` or any of that changes."""
    status, root = file.stat(), cache_folder("archives")
    key = hashlib.sha256(repr((file.resolve(), status.st_size, status.st_mtime_ns)).encode())
    folder = root / key.hexdigest()[:16]
    record = folder.with_suffix(".sha256")
    root.mkdir(parents=True, exist_ok=True)
    with FileLock(root / ".lock"):
        if not (folder.is_dir() and record.is_file() and record.read_bytes() == _listing_digest(folder)):
            shutil.rmtree(folder, ignore_errors=True)
            with TemporaryDirectory(dir=root) as scratch:
                (draft := Path(scratch, "all")).mkdir()
                write(draft)
                draft.rename(folder)
            write_file(record, _listing_digest(folder))
    return folder


def _listing_digest(folder: Path) -> bytes:
    """Of each file's name, size and time of writing."""
    digest = hashlib.sha256()
    for path in sorted(filter(Path.is_file, folder.rglob("*"))):
        status = path.stat()
        digest.update(ascii((path.relative_to(folder), status.st_size, status.st_mtime_ns)).encode())
    return digest.hexdigest().encode()


def unpacked(archive: Path) -> Path:
    def write(folder: Path) -> None:
        with zipfile.ZipFile(archive) as file:
            size = sum(entry.file_size for entry in file.infolist())
            allowed = max(_MAX_GROWTH * archive.stat().st_size, _ALWAYS_ALLOWED)
            if size > min(allowed, shutil.disk_usage(folder).free):
                raise EdgeError(f"{archive} would unpack to {size:,} bytes; unpack it yourself")
            log.info("unpacking %s in %s", archive, cache_folder("archives"))
            file.extractall(folder)

    try:
        return derived_folder(archive, write)
    except (OSError, RuntimeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise EdgeError(f"cannot unpack {archive}: {one_line(error)}") from error
