"""Data sets that come as zip files are unpacked once, into the cache."""

import hashlib
import logging
import shutil
import zipfile
import zlib
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock

from edge.runtime.errors import EdgeError, one_line
from edge.runtime.folders import cache_folder

log = logging.getLogger(__name__)

_MAX_GROWTH, _ALWAYS_ALLOWED = 100, 1 << 26


def unpacked(archive: Path) -> Path:
    try:
        status, root = archive.stat(), cache_folder("archives")
        key = hashlib.sha256(repr((archive.resolve(), status.st_size, status.st_mtime_ns)).encode())
        folder = root / key.hexdigest()[:16]
        root.mkdir(parents=True, exist_ok=True)
        with FileLock(root / ".lock"), zipfile.ZipFile(archive) as file:
            if not folder.exists():
                size = sum(entry.file_size for entry in file.infolist())
                if size > min(
                    max(_MAX_GROWTH * status.st_size, _ALWAYS_ALLOWED), shutil.disk_usage(root).free
                ):
                    raise EdgeError(f"{archive} would unpack to {size:,} bytes; unpack it yourself")
                log.info("unpacking %s in %s", archive, folder)
                with TemporaryDirectory(dir=root) as scratch:
                    file.extractall(Path(scratch, "all"))
                    Path(scratch, "all").rename(folder)
        return folder
    except (OSError, RuntimeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise EdgeError(f"cannot unpack {archive}: {one_line(error)}") from error
