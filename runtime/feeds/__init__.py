"""Feeds decode and resize inputs in the background, while the backend works on the batch before."""

import logging
from importlib.util import find_spec
from pkgutil import resolve_name

from edge.runtime.errors import EdgeError, one_line
from edge.runtime.feeds.host import HostFeed
from edge.runtime.media import Clips, Images, Media

log = logging.getLogger(__name__)

_FEEDS: dict[str, dict[type[Media], tuple[str, str]]] = {
    "dali": {Images: ("DaliImageFeed", "nvidia.dali"), Clips: ("DaliClipFeed", "nvidia.dali")},
    "nvidia": {Images: ("NvidiaImageFeed", "nvidia.nvimgcodec"), Clips: ("NvidiaClipFeed", "PyNvVideoCodec")},
}
"""In the order that `auto` tries them: by media, the class and the package that it needs."""


def open_feed(name: str, media: Media, batch_size: int, device: int | None) -> HostFeed:
    """On a GPU, `auto` is the first feed that decodes a test file as the host does."""
    if name not in ("auto", "host", *_FEEDS):
        raise EdgeError(f"unknown feed {name!r}; choose from auto, {', '.join(_FEEDS)}, host")
    if name in _FEEDS and type(media) not in _FEEDS[name]:
        raise EdgeError(f"the {name} feed does not read {media.noun}s")
    for candidate, kinds in _FEEDS.items():
        cls, package = kinds.get(type(media), ("", ""))
        if name == candidate or (name == "auto" and device is not None and cls and _installed(package)):
            try:
                return resolve_name(f"{__name__}.{candidate}:{cls}")(media, batch_size, device)
            except Exception as error:  # A GPU library can fail in any way.
                if name == candidate:
                    raise EdgeError(f"the {name} feed cannot run: {one_line(error)}") from error
                log.warning("not using the %s feed: %s", candidate, one_line(error))
    return HostFeed(media)


def _installed(package: str) -> bool:
    return bool(find_spec(package.partition(".")[0]) and find_spec(package))
