"""The HTTP client under a vendor's library. It decides what goes with a request, and reads what a 200 really holds."""

import asyncio
import functools
import json
import os
import ssl
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import httpx2
from anyio.lowlevel import RunVar

from flowcage.models.endpoints import Endpoint
from flowcage.models.errors import status_of
from flowcage.models.receipts import read_into_receipt
from flowcage.seam.cleanup import uninterrupted

NO_KEY = "flowcage-sends-no-key"
"""The vendors' libraries insist on a key, and would otherwise look for one in the environment."""
_CONNECT_SECONDS = 10
_KEY_HEADERS = {"authorization": "Bearer {}", "x-api-key": "{}"}


@dataclass
class Unstreamed:
    """The whole reply of a server that was asked for a stream."""

    response: httpx2.Response | None = None


_unstreamed: ContextVar[Unstreamed] = ContextVar("unstreamed")


@contextmanager
def keeping_unstreamed() -> Iterator[Unstreamed]:
    """For a request for a stream. Once a whole reply has come, it answers the block's next request."""
    token = _unstreamed.set(kept := Unstreamed())
    try:
        yield kept
    finally:
        _unstreamed.reset(token)


class HttpClient(httpx2.AsyncClient):
    """Serves any event loop, each with its own connections."""

    def __init__(self, endpoint: Endpoint, extra_headers: Mapping[str, str]) -> None:
        self.pools = _Pools()
        # `send` has the limits on time.
        super().__init__(transport=self.pools, timeout=None, event_hooks={"response": [read_into_receipt]})
        self._key = endpoint.key
        self._key_header = "x-api-key" if endpoint.vendor == "anthropic" else "authorization"
        self._extra_headers = extra_headers
        # What the libraries add from the environment may be credentials: it goes with its vendor's key alone.
        added = {
            "OPENAI_API_KEY": ["openai-organization", "openai-project", *_header_names("OPENAI_CUSTOM_HEADERS")],
            "ANTHROPIC_API_KEY": _header_names("ANTHROPIC_CUSTOM_HEADERS"),
        }
        self._unwanted = {name for source, names in added.items() if source != endpoint.key_source for name in names}

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        kept = _unstreamed.get(None)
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
        status, content = _meaning(body)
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


def _meaning(body: bytes) -> tuple[int, bytes]:
    """Gateways send 200 before they know the outcome, and servers under load send 200 and nothing."""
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
    """pydantic-ai refuses a whole chat completion for any odd field, but takes the same reply as a stream."""
    match reply := response.json():
        case {"choices": [{"message": dict(message)} as choice, *_]}:
            calls = [call | {"index": index} for index, call in enumerate(message.get("tool_calls") or ())]
            chunk = reply | {"choices": [choice | {"delta": message | {"tool_calls": calls}}]}
            return httpx2.Response(200, text=f"data: {json.dumps(chunk)}\n\n", request=response.request)
    return response


@dataclass
class _Pool:
    transport: httpx2.AsyncHTTPTransport
    users: set[object] = field(default_factory=set)
    """One for each open `in_use` block, and each `keep_until` that is not done."""


class _Pools(httpx2.AsyncBaseTransport):
    """All requests on one event loop share their connections, which are closed when nobody needs them any more."""

    def __init__(self) -> None:
        self.proxy: httpx2.Proxy | None = None
        self._pool: RunVar[_Pool | None] = RunVar("model_connections", None)
        self._closing: set[asyncio.Task[None]] = set()

    def new_transport(self) -> httpx2.AsyncHTTPTransport:
        limits = httpx2.Limits(max_connections=None, max_keepalive_connections=None)
        return httpx2.AsyncHTTPTransport(verify=_tls_context(), proxy=self.proxy, limits=limits)

    @asynccontextmanager
    async def in_use(self, keep_until: asyncio.Future[None] | None) -> AsyncIterator[None]:
        pool = self._pool.get()
        if pool is None or not pool.users:
            self._pool.set(pool := _Pool(self.new_transport()))
        if keep_until is not None and keep_until not in pool.users:
            pool.users.add(keep_until)
            keep_until.add_done_callback(functools.partial(self._leave, pool))
        pool.users.add(block := object())
        try:
            yield
        finally:
            if closing := self._leave(pool, block):
                await uninterrupted(closing)

    def _leave(self, pool: _Pool, user: object) -> asyncio.Task[None] | None:
        """Also called outside any task, where a `RunVar` does not work."""
        pool.users.remove(user)
        if pool.users:
            return None
        self._closing.add(closing := asyncio.create_task(pool.transport.aclose()))
        closing.add_done_callback(self._closing.discard)
        return closing

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        pool = self._pool.get()
        assert pool is not None, "a request is made inside in_use()"
        return await pool.transport.handle_async_request(request)


@functools.cache
def _tls_context() -> ssl.SSLContext:
    """Shared, because loading the certificates costs more than all the rest of a request."""
    return httpx2.create_ssl_context()


def _header_names(variable: str) -> list[str]:
    lines = os.environ.get(variable, "").lower().split("\n")
    return [line.partition(":")[0].strip() for line in lines if ":" in line]
