"""Reads images, clips, or features of them. Training and every feed go through here."""

from edge.runtime.media.kinds import (
    Clips,
    Features,
    FrameFeatures,
    Images,
    Media,
    PhotosOrClips,
    RegionFeatures,
    Timed,
    media_of,
    read_video,
)

__all__ = [
    "Clips",
    "Features",
    "FrameFeatures",
    "Images",
    "Media",
    "PhotosOrClips",
    "RegionFeatures",
    "Timed",
    "media_of",
    "read_video",
]
