"""The photos that the main job is asked about."""

from pathlib import Path

from benchmarks.gpu.shell import ROOT, BenchmarkError

CAT = ROOT / "examples/cat.jpg"
_MOST = 15


def photos_in(folder: Path) -> list[Path]:
    """The first few JPEGs, which every peer can decode."""
    photos = sorted(path for path in folder.resolve().iterdir() if path.suffix.lower() in (".jpg", ".jpeg"))
    if not photos:
        raise BenchmarkError(f"there are no JPEG files in {folder}")
    return photos[:_MOST]
