"""`edge run --every`: timed captions until the source ends, or until a signal ends a live one."""

import signal
import sys
from contextlib import closing
from itertools import chain, islice

from edge.cli.printing import print_timed
from edge.runtime.caption import Captioner
from edge.runtime.errors import InputError
from edge.runtime.sources import is_live, public_name


def watch(pipeline: Captioner, source: str, every: float, form: str) -> bool:
    """Returns whether all went well. It raises if there is no first caption."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with closing(pipeline.watch(source, every)) as captions:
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
