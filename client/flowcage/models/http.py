"""The HTTP client under a vendor's library. It decides what goes with a request, and reads what a 200 really holds."""

import functools
import json
import os
import ssl
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from typing import Any

import httpx2
from anyio.lowlevel import RunVar

from flowcage.models.endpoints import Endpoint
from flowcage.models.errors import status_of
from flowcage.models.receipts import read_into_receipt
from flowcage.seam.cleanup import uninterrupted
from flowcage.seam.context_variables import ReleasingVar

NO_KEY = "flowcage-sends-no-key"
"""The vendors' libraries insist on a key, and would otherwise look for one in the environment."""
_CONNECT_SECONDS = 10
_PIECE_BYTES = 32_768
_KEY_HEADERS = {"authorization": "Bearer {}", "x-api-key": "{}"}


@dataclass
class Unstreamed:
    """The whole reply of a server that was asked for a stream."""

    response: httpx2.Response | None = None


_unstreamed: ReleasingVar[Unstreamed] = ReleasingVar("unstreamed")


@contextmanager
def keeping_unstreamed() -> Iterator[Unstreamed]:
    """Keeps the reply of a server that ignores a request for a stream.

    The block's next request gets that same reply, so it can be read as a whole one without being paid for twice.
    """
    kept = Unstreamed()
    token = _unstreamed.set(kept)
    try:
        yield kept
    finally:
        _unstreamed.reset(token)


class HttpClient(httpx2.AsyncClient):
    """The HTTP client for one endpoint. It serves any event loop, each with its own connections."""

    def __init__(self, endpoint: Endpoint, extra_headers: Mapping[str, str]) -> None:
        self.pools = _Pools()
        # `models.send` enforces the timeouts.
        super().__init__(transport=self.pools, timeout=None, event_hooks={"response": [read_into_receipt]})
        self._key = endpoint.key
        self._key_header = "x-api-key" if endpoint.vendor == "anthropic" else "authorization"
        self._extra_headers = extra_headers
        # Headers that the libraries add from the environment may be credentials. They go only with their vendor's key.
        added = {
            "OPENAI_API_KEY": ["openai-organization", "openai-project", *_header_names("OPENAI_CUSTOM_HEADERS")],
            "ANTHROPIC_API_KEY": _header_names("ANTHROPIC_CUSTOM_HEADERS"),
        }
        self._unwanted = {name for source, names in added.items() if source != endpoint.key_source for name in names}

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        kept = _unstreamed.get()
        if kept is not None and kept.response is not None:
            return kept.response
        self._set_headers(request.headers)
        request.extensions = {**request.extensions, "timeout": {"connect": _CONNECT_SECONDS}}
        response = await super().send(request, **options)
        if response.status_code != 200 or "event-stream" in response.headers.get("content-type", ""):
            return response
        try:
            body = (await response.aread()).strip()
        finally:
            await uninterrupted(response.aclose())
        if body.startswith((b"data:", b"event:", b":")):
            return response
        status, content = _real_status(body)
        headers = {name: value for name, value in response.headers.items() if name.startswith("retry-after")}
        response = httpx2.Response(
            status, headers=headers | {"content-type": "application/json"}, content=content, request=request
        )
        if status != 200 or kept is None:
            return response
        kept.response = response
        return _as_chat_stream(response)

    def _set_headers(self, headers: httpx2.Headers) -> None:
        for name, value in list(headers.items()):
            if name in self._unwanted or NO_KEY in value:
                del headers[name]
        if self._key and self._key_header in self._unwanted:
            headers[self._key_header] = _KEY_HEADERS[self._key_header].format(self._key)
        headers.update(self._extra_headers)


def _real_status(body: bytes) -> tuple[int, bytes]:
    """Gives the status and body that a reply with status 200 should have had.

    Gateways send 200 before they know the outcome, and servers under load send 200 and nothing.
    """
    try:
        value = json.loads(body or b"null")
    except (ValueError, RecursionError):
        value = body[:1000].decode(errors="replace")
    if isinstance(value, dict) and value and not value.get("error"):
        return 200, body
    error = value.get("error") if isinstance(value, dict) else None
    if not error:
        error = f"the server sent status 200 and no reply{f', only: {value}' if value else ''}"
    if not isinstance(error, dict):
        error = {"message": str(error)}
    return status_of(error) or 502, json.dumps({"error": error}).encode()


def _as_chat_stream(response: httpx2.Response) -> httpx2.Response:
    """Turns a whole chat completion into a stream, in which pydantic-ai tolerates odd fields."""
    reply = response.json()
    match reply:
        case {"choices": [{"message": dict(message)} as choice, *_]}:
            calls = [call | {"index": index} for index, call in enumerate(message.get("tool_calls") or ())]
            chunk = reply | {"choices": [choice | {"delta": message | {"tool_calls": calls}}]}
            return httpx2.Response(200, text=f"data: {json.dumps(chunk)}\n\n", request=response.request)
    return response


@dataclass
class _Pool:
    transport: httpx2.AsyncHTTPTransport
    users: int = 0
    """How many `in_use` blocks are open."""


class _Pools(httpx2.AsyncBaseTransport):
    """All requests on one event loop share their connections, which are closed when nobody needs them any more."""

    def __init__(self) -> None:
        self.proxy: httpx2.Proxy | None = None
        self.uses_tls = True
        self._pool: RunVar[_Pool | None] = RunVar("model_connections", None)

    def new_transport(self) -> httpx2.AsyncHTTPTransport:
        limits = httpx2.Limits(max_connections=None, max_keepalive_connections=None)
        return httpx2.AsyncHTTPTransport(verify=_tls_context(self.uses_tls), proxy=self.proxy, limits=limits)

    @asynccontextmanager
    async def in_use(self) -> AsyncIterator[None]:
        pool = self._pool.get()
        if pool is None or not pool.users:
            pool = _Pool(self.new_transport())
            self._pool.set(pool)
        pool.users += 1
        try:
            yield
        finally:
            pool.users -= 1
            if not pool.users:
                await uninterrupted(pool.transport.aclose())

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        pool = self._pool.get()
        assert pool is not None, "a request is made inside in_use()"
        if self.uses_tls and isinstance(request.stream, httpx2.ByteStream) and len(request.content) > _PIECE_BYTES:
            request.stream = _InPieces(request.content)
        return await pool.transport.handle_async_request(request)


class _InPieces(httpx2.AsyncByteStream):
    """A long body. Written at once, it is copied whole to TLS's buffer, which stays that large for the connection."""

    def __init__(self, body: bytes) -> None:
        self._body = body

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for start in range(0, len(self._body), _PIECE_BYTES):
            yield self._body[start : start + _PIECE_BYTES]


@functools.cache
def _tls_context(is_used: bool) -> ssl.SSLContext:
    """One TLS context for all requests, because loading the certificates costs more than a request.

    httpx wants one for plain HTTP too, and gets one that trusts nobody.
    """
    return httpx2.create_ssl_context() if is_used else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def _header_names(variable: str) -> list[str]:
    lines = os.environ.get(variable, "").lower().split("\n")
    return [line.partition(":")[0].strip() for line in lines if ":" in line]
