"""Feeds decode and resize images in the background, while the backend works on the batch before."""

import logging
from importlib.util import find_spec

from edge.runtime.errors import EdgeError, one_line
from edge.runtime.feeds.host import HostFeed

log = logging.getLogger(__name__)


def open_feed(name: str, image_size: int, batch_size: int, device: int | None) -> HostFeed:
    """`auto` is DALI where there is a GPU and DALI works, and the host feed elsewhere."""
    if name not in ("auto", "dali", "host"):
        raise EdgeError(f"unknown feed {name!r}; choose from auto, dali, host")
    if name == "dali" or (name == "auto" and device is not None and _has_dali()):
        try:
            from edge.runtime.feeds.dali import DaliFeed

            return DaliFeed(image_size, batch_size, device)
        except Exception as error:  # A GPU library can fail in any way.
            if name == "dali":
                raise EdgeError(f"the dali feed cannot run: {one_line(error)}") from error
            log.warning("not using the dali feed: %s", one_line(error))
    return HostFeed(image_size)


def _has_dali() -> bool:
    return bool(find_spec("nvidia") and find_spec("nvidia.dali"))
