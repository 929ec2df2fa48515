"""A result as JSON, the same from the command line, the server and a cluster."""

from typing import Any

from edge.runtime.blank import Filling
from edge.runtime.caption import Caption
from edge.runtime.classify import Label
from edge.runtime.pipeline import Result


def as_record(result: Result, focus: bool = False) -> dict[str, Any]:
    if result.error:
        return {"error": result.error}
    record: dict[str, Any] = {"output": result.text, "score": round(result.score, 4)}
    if isinstance(result, Label):
        record["index"] = result.index
    if isinstance(result, Filling) and result.video_share is not None:
        record["video_share"] = round(result.video_share, 4)
    if isinstance(result, Caption) and result.topics:
        record["topics"] = [{"words": words, "share": round(share, 4)} for words, share in result.topics]
    if result.truncated:
        record["truncated"] = True
    if focus and result.focus:
        parts = result.focus._asdict().items()
        record["focus"] = {
            key: part.astype(float).round(4).tolist() for key, part in parts if part is not None
        }
    return record
