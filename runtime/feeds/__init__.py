"""Feeds decode and resize inputs in the background, while the backend works on the batch before."""

import logging
from importlib.util import find_spec
from pkgutil import resolve_name

from edge.runtime.errors import EdgeError, one_line
from edge.runtime.feeds.host import HostFeed
from edge.runtime.media import Clips, Images, Media

log = logging.getLogger(__name__)

_DALI_FEEDS: dict[type[Media], str] = {Images: "dali_images:DaliImageFeed", Clips: "dali_clips:DaliClipFeed"}


def open_feed(name: str, media: Media, batch_size: int, device: int | None) -> HostFeed:
    """`auto` is DALI where there is a GPU and DALI works, and the host feed elsewhere."""
    if name not in ("auto", "dali", "host"):
        raise EdgeError(f"unknown feed {name!r}; choose from auto, dali, host")
    if name == "dali" and type(media) not in _DALI_FEEDS:
        raise EdgeError(f"the dali feed does not read {media.noun}s")
    if name == "dali" or (
        name == "auto" and device is not None and type(media) in _DALI_FEEDS and _has_dali()
    ):
        try:
            return resolve_name(f"{__name__}.{_DALI_FEEDS[type(media)]}")(media, batch_size, device)
        except Exception as error:  # A GPU library can fail in any way.
            if name == "dali":
                raise EdgeError(f"the dali feed cannot run: {one_line(error)}") from error
            log.warning("not using the dali feed: %s", one_line(error))
    return HostFeed(media)


def _has_dali() -> bool:
    return bool(find_spec("nvidia") and find_spec("nvidia.dali"))
