"""What `edge run` prints. Users' text stays text in each form."""

import html
import json
import sys
from collections.abc import Iterable
from typing import Any

from edge.runtime.caption import Caption
from edge.runtime.classify import Label
from edge.runtime.pipeline import Result


def print_result(name: str, question: str | None, result: Result, as_json: bool, alone: bool) -> None:
    """`question` is None for a task that takes none. If the result is `alone`, only its text is printed."""
    asked = {} if question is None else {"question": question}
    if as_json:
        print(json.dumps({"input": name, **asked, **_fields(result)}))
    elif result.error:
        print(_printable(f"error: {name}: {result.error}"), file=sys.stderr)
    else:
        print("\t".join(map(_printable, [result.text] if alone else [name, *asked.values(), result.text])))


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
            print(json.dumps({"input": name, **times, **_fields(caption)}))
        elif caption.error:
            print(_printable(f"error: {name} at {_clock(start)}: {caption.error}"), file=sys.stderr)
        elif form == "vtt":
            print(
                f"{_clock(start)} --> {_clock(end)}\n{html.escape(_printable(caption.text), quote=False)}\n"
            )
        else:
            print(_clock(start), _clock(end), _printable(caption.text), sep="\t")
        if caption.dropped and form != "json":
            print(f"dropped {caption.dropped} frames before {_clock(start)}", file=sys.stderr)
        sys.stdout.flush()
    return whole


def _fields(result: Result) -> dict[str, Any]:
    if result.error:
        return {"error": result.error}
    index = {"index": result.index} if isinstance(result, Label) else {}
    cut = {"truncated": True} if result.truncated else {}
    return {"output": result.text, "score": round(result.score, 4), **index, **cut}


def _clock(seconds: float) -> str:
    minutes, milliseconds = divmod(round(1000 * seconds), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"


def _printable(text: str) -> str:
    """Escapes what would break a line or steer a terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
