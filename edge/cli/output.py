"""What `edge run` prints. Users' text stays text in each form."""

import html
import json
import sys
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from edge.runtime.tasks.records import as_record
from edge.runtime.tasks.results import Caption
from edge.runtime.text import clock


def print_record(record: dict[str, Any], as_json: bool, alone: bool) -> None:
    """If the result is `alone`, its input and question are not repeated."""
    if as_json:
        print(json.dumps(record), flush=True)
    elif "error" in record:
        print(printable(f"error: {record['input']}: {record['error']}"), file=sys.stderr)
    else:
        cells = [record[key] for key in (*("input", "question") * (not alone), "output") if key in record]
        print("\t".join(map(printable, cells + _details(record))), flush=True)
        if "unknown_words" in record:
            _warn_of_unknown_words(tuple(record["unknown_words"]))


def print_timed(name: str, captions: Iterable[Caption], form: str) -> bool:
    """Prints each caption as it comes, as `text`, `json` or `vtt`. Returns whether none failed."""
    whole = True
    for number, caption in enumerate(captions):
        start, end = caption.start or 0.0, caption.end or 0.0
        whole &= not caption.error
        if form == "vtt" and number == 0:
            print("WEBVTT\n")
        if form == "json":
            times = {"start": round(start, 3), "end": round(end, 3), "dropped": caption.dropped}
            print(json.dumps({"input": name, **times, **as_record(caption)}))
        elif caption.error:
            print(printable(f"error: {name} at {clock(start)}: {caption.error}"), file=sys.stderr)
        elif form == "vtt":
            print(f"{clock(start)} --> {clock(end)}\n{html.escape(printable(caption.text), quote=False)}\n")
        else:
            print(clock(start), clock(end), printable(caption.text), sep="\t")
        if caption.dropped and form != "json":
            print(f"dropped {caption.dropped} frames before {clock(start)}", file=sys.stderr)
        sys.stdout.flush()
    return whole


@lru_cache(maxsize=1024)
def _warn_of_unknown_words(words: tuple[str, ...]) -> None:
    """Once, though a question may be asked of many inputs."""
    print(printable(f"warning: the model does not know these words: {', '.join(words)}"), file=sys.stderr)


def _details(record: dict[str, Any]) -> list[str]:
    share = [f"video {record['video_share']:.0%}"] if "video_share" in record else []
    choices = [f"{text} ({probability:.0%})" for text, probability in record.get("choices", {}).items()]
    return [
        *choices,
        *share,
        *(f"{topic['words']} ({topic['share']:.0%})" for topic in record.get("topics", [])),
    ]


def printable(text: str) -> str:
    """Escapes what would break a line or steer a terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
