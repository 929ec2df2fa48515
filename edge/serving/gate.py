"""What a request must pass before it is parsed: the key or the origin, the size limit, and the queue."""

import asyncio
import hmac
import ipaddress
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_PUBLIC = ("/", "/health")
_UPLOAD_SECONDS, _FULL_BODIES = 120, 16
_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}


@dataclass(frozen=True)
class Limits:
    api_key: str | None = None
    max_body: int = 64 << 20
    max_queue: int = 256
    """Requests that are being received, waiting or running."""


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def refusal(status: int, cause: str) -> JSONResponse:
    """In OpenAI's form, which its clients turn into exceptions."""
    headers = {429: {"Retry-After": "1"}, 401: {"WWW-Authenticate": "Bearer"}}.get(status)
    text = cause.encode(errors="backslashreplace").decode()
    return JSONResponse(
        {"error": {"message": text, "type": _TYPES.get(status, "invalid_request_error")}}, status, headers
    )


@dataclass
class Load:
    requests: int = 0
    bytes: int = 0


class Gate:
    def __init__(self, app: ASGIApp, limits: Limits, load: Load) -> None:
        self._app, self._limits, self._load = app, limits, load

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if scope["type"] == "http":
                self._require_allowed(scope["path"], Headers(scope=scope))
            if scope.get("method") != "POST":
                return await self._app(scope, receive, send)
            await self._admit(scope, receive, send)
        except HTTPException as error:
            await refusal(error.status_code, error.detail)(scope, receive, send)

    def _require_allowed(self, path: str, headers: Headers) -> None:
        if key := self._limits.api_key:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            right = scheme.lower() == "bearer" and hmac.compare_digest(given.encode("latin-1"), key.encode())
            if not right and path not in _PUBLIC:
                raise HTTPException(401, "send the server's API key as `Authorization: Bearer KEY`")
            return
        # With no key, a web page could otherwise reach the server through a browser on this machine.
        host = headers.get("host", "localhost")
        try:
            local = is_loopback(urlsplit(f"//{host}").hostname)
        except ValueError:
            local = False
        if not local or headers.get("origin", f"http://{host}").partition("://")[2] != host:
            raise HTTPException(403, "a server that other hosts or sites may call needs --api-key")

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._require_size(int(Headers(scope=scope).get("content-length", 0)))
        if self._load.requests >= self._limits.max_queue:
            raise HTTPException(429, "the queue is full; try again")
        chunks: list[bytes] = []
        self._load.requests += 1
        try:
            if await asyncio.wait_for(self._receive(receive, chunks), _UPLOAD_SECONDS):
                whole = [{"type": "http.request", "body": (body := b"".join(chunks))}]
                chunks[:] = [body]

                async def again() -> Message:
                    return whole.pop() if whole else await receive()

                await self._app(scope, again, send)
        except asyncio.TimeoutError:
            raise HTTPException(408, f"the upload took over {_UPLOAD_SECONDS} s") from None
        finally:
            self._load.requests -= 1
            self._load.bytes -= sum(map(len, chunks))

    async def _receive(self, receive: Receive, chunks: list[bytes]) -> bool:
        """False if the client has gone."""
        size = 0
        while (message := await receive())["type"] == "http.request":
            chunks.append(chunk := message.get("body", b""))
            self._load.bytes += len(chunk)
            self._require_size(size := size + len(chunk))
            if self._load.bytes > _FULL_BODIES * self._limits.max_body:
                raise HTTPException(429, "the queue is full of large uploads; try again")
            if not message.get("more_body"):
                return True
        return False

    def _require_size(self, size: int) -> None:
        if size > self._limits.max_body:
            raise HTTPException(413, f"the request is over the limit of {self._limits.max_body:,} bytes")
