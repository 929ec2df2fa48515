"""`/v1/predict`: one uploaded file, and questions about it."""

from dataclasses import dataclass
from typing import Any

from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.requests import Request

from edge.runtime.errors import one_line
from edge.runtime.tasks.question import Question
from edge.runtime.tasks.records import as_record
from edge.serving.model import ServedModel, is_server_fault
from edge.serving.worker import Job

MAX_QUESTIONS = 64
_FIELDS = ("model", "question", "choice", "choices", "focus")


@dataclass(frozen=True)
class Upload:
    data: bytes
    model: str | None
    questions: list[Question]
    focus: bool


async def read_upload(request: Request) -> Upload:
    data, fields = await _file_and_fields(request)
    if unknown := [name for name in fields if name not in _FIELDS]:
        raise HTTPException(400, f"{unknown[0][:100]} is not supported; the fields are {', '.join(_FIELDS)}")
    if repeated := [name for name in ("model", "choices", "focus") if len(set(fields.get(name, ()))) > 1]:
        raise HTTPException(400, f"{repeated[0]} is given more than once; send one")
    model, listed, focus = (fields.get(name, [""])[0] for name in ("model", "choices", "focus"))
    if focus.lower() not in ("true", "false", ""):
        raise HTTPException(400, "focus must be true or false")
    texts = fields.get("question", [""])
    if len(texts) > MAX_QUESTIONS:
        raise HTTPException(422, f"ask at most {MAX_QUESTIONS} questions in a request")
    choices = [*fields.get("choice", []), *filter(None, map(str.strip, listed.split("|")))]
    return Upload(data, model, [Question(text, choices) for text in texts], focus.lower() == "true")


async def predict(upload: Upload, model: ServedModel) -> dict[str, Any]:
    """Raises unless at least one question gets a result."""
    if not any(question.text for question in upload.questions) and model.pipeline.question_use == "required":
        raise HTTPException(422, f"{model.name} needs a question")
    if choices := upload.questions[0].choices:
        model.pipeline.require_supported(Question(choices=choices))
    results = await model.submit(Job([upload.data], upload.questions), len(upload.data))
    if all(result.error for result in results):
        raise HTTPException(500 if is_server_fault(results[0]) else 422, results[0].error)
    records = [
        ({"question": question.text} if question.text else {}) | as_record(result, upload.focus)
        for question, result in zip(upload.questions, results, strict=True)
    ]
    return {"model": model.name, "results": records}


async def _file_and_fields(request: Request) -> tuple[bytes, dict[str, list[str]]]:
    """The file is a form's `file`, or else the whole body. Other fields may also be in the query."""
    fields, files = {key: request.query_params.getlist(key) for key in request.query_params}, []
    if not request.headers.get("content-type", "").lower().startswith("multipart/"):
        return await request.body(), fields
    try:
        async with request.form(max_files=1) as form:
            for key, value in form.multi_items():
                if isinstance(value, UploadFile):
                    files.append(await value.read())
                else:
                    fields.setdefault(key, []).append(value)
    except ValueError as error:
        raise HTTPException(400, f"the form is malformed: {one_line(error)}") from error
    if not files:
        raise HTTPException(422, "upload the image or video as the form's file; the server reads no path")
    return files[0], fields
