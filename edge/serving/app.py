"""The routes."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import ValidationError
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.responses import HTMLResponse, JSONResponse, Response

from edge.runtime.bundle import Manifest
from edge.runtime.errors import NOT_FINITE, one_line
from edge.runtime.loader import question_use
from edge.runtime.tasks.records import as_record
from edge.runtime.tasks.results import Result
from edge.serving.batcher import Batcher
from edge.serving.chat import Chat
from edge.serving.gate import Gate, Limits, Load, refusal
from edge.serving.metrics import Counting, Metrics

MAX_QUESTIONS = 64
_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; connect-src 'self'; "
    "img-src blob: data:; media-src blob:; frame-ancestors 'none'"
)


@dataclass(frozen=True)
class Served:
    name: str
    manifest: Manifest
    batcher: Batcher

    def describe(self) -> dict[str, Any]:
        pipeline, plain = self.batcher.pipeline, {"object": "model", "created": 0, "owned_by": "edge"}
        return plain | {
            "id": self.name,
            "task": self.manifest.task,
            "input": pipeline.feed.media.noun,
            "question": question_use(self.manifest),
            "backend": pipeline.backend.name,
            "random_weights": self.manifest.random_weights,
        }

    async def run(self, data: bytes, questions: list[str]) -> list[Result]:
        """Raises unless at least one question gets a result."""
        if len(questions) > MAX_QUESTIONS:
            raise HTTPException(422, f"ask at most {MAX_QUESTIONS} questions in a request")
        if not any(questions) and question_use(self.manifest) == "required":
            raise HTTPException(422, f"{self.name} needs a question")
        try:
            results = await asyncio.wrap_future(self.batcher.submit(data, questions))
        except Exception as error:
            raise HTTPException(500, "the model failed; the server's log has the cause") from error
        if all(result.error for result in results):
            raise HTTPException(500 if results[0].error == NOT_FINITE else 422, results[0].error)
        return results


def make_app(models: Mapping[str, Served], limits: Limits, load: Load, metrics: Metrics) -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.add_middleware(Gate, limits, load)
    app.add_middleware(Counting, metrics)
    page = Path(__file__).with_name("page.html").read_bytes()

    def chosen(name: str | None) -> Served:
        if not name and len(models) == 1:
            return next(iter(models.values()))
        if name is None or name not in models:
            raise HTTPException(404 if name else 422, f"name one of these models: {', '.join(models)}")
        return models[name]

    @app.exception_handler(HTTPException)
    async def refuse(_: Request, error: HTTPException) -> Response:
        return refusal(error.status_code, error.detail)

    @app.post("/v1/predict")
    async def predict(request: Request) -> Response:
        data, fields = await _upload(request)
        model, questions = chosen(fields.get("model", [None])[-1]), fields.get("question", [""])
        focus, results = fields.get("focus") == ["true"], await model.run(data, questions)
        records = [
            ({"question": question} if question else {}) | as_record(result, focus)
            for question, result in zip(questions, results, strict=True)
        ]
        return JSONResponse({"model": model.name, "results": records})

    @app.post("/v1/chat/completions")
    async def complete(request: Request) -> Response:
        try:
            chat = Chat.model_validate_json(await request.body())
        except ValidationError as error:
            fault = error.errors()[-1]
            raise HTTPException(
                400, f"{'.'.join(map(str, fault['loc'])) or 'body'}: {fault['msg']}"
            ) from None
        model = chosen(chat.model)
        # A chat always has some text, even for a model that only captions or classifies.
        question = "" if question_use(model.manifest) == "refused" else chat.question()
        return chat.reply(model.name, *await model.run(chat.picture(), [question]))

    @app.get("/v1/models")
    async def list_models() -> Response:
        return JSONResponse({"object": "list", "data": [model.describe() for model in models.values()]})

    @app.get("/health")
    async def health() -> Response:
        return JSONResponse({"status": "ok"})

    @app.get("/metrics")
    async def read_metrics() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/")
    async def home() -> Response:
        return HTMLResponse(page, headers={"Content-Security-Policy": _POLICY})

    return app


async def _upload(request: Request) -> tuple[bytes, dict[str, list[Any]]]:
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
