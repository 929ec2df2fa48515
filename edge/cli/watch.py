"""`edge run --every`: timed captions until the source ends, or until a signal ends a live one."""

import signal
import sys
from contextlib import closing
from itertools import chain, islice
from typing import Any

from edge.cli.output import print_timed
from edge.runtime.bundle import Bundle
from edge.runtime.errors import EdgeError, InputError
from edge.runtime.loader import load, require_known_task
from edge.runtime.media import Clips, media_of
from edge.runtime.media.sources import is_live, public_name


def watch(bundle: Bundle, source: str, every: float, form: str, options: dict[str, Any]) -> bool:
    """Returns whether all went well. It raises if there is no first caption."""
    require_known_task(bundle)
    media = media_of(bundle.manifest.preprocessing)
    if not isinstance(media, Clips) or bundle.manifest.task != "caption":
        raise EdgeError(f"--every needs a model of videos that writes captions, not {bundle.manifest.model}")
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with load(bundle.path, **options) as pipeline, closing(pipeline.watch(source, every)) as captions:
            first = list(islice(captions, 1))
            try:
                return print_timed(public_name(source), chain(first, captions), form)
            except InputError as error:
                print(f"error: {error}", file=sys.stderr)
                return False
    except KeyboardInterrupt:
        if not is_live(source):
            raise
        return True
    finally:
        signal.signal(signal.SIGTERM, previous)
