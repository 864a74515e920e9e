"""The middleware that checks each request: its Host, its Origin, its token, its scope, and the size of its body."""

import inspect
import re
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass

import anyio
from anyio.to_thread import run_sync
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from flowcage.listening import LOOPBACK, bears
from flowcage.seam.errors import WorkflowError, invalid
from flowcage.seam.limits import MIB, Limits
from flowcage.seam.text import one_line
from flowcage.seam.values import check_shape
from flowcage.server.replies import refusal

FindScope = Callable[[Request], Awaitable[str | None] | str | None]
SCOPE_KEY = "flowcage.scope"
MOST_BODY_BYTES = 8 * MIB
_NAME = r"[a-z0-9_.-]+|\[[0-9a-f:.]+\]"
_HEADERS = {
    # With Trusted Types and no policy, not even our own script can turn a string into markup.
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'",
    "cache-control": "no-store",
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "same-origin",
    "x-content-type-options": "nosniff",
}


@dataclass
class Bounds:
    """How much of the server its clients may take up."""

    patience_seconds: float = 30
    """How long a whole body may take to arrive, and a client to take the next piece of a reply."""
    stream_seconds: float = 300
    """How long one stream of events stays open."""
    streams: int = 256
    """How many streams and waiting requests may be open in all."""
    streams_per_scope: int = 32
    events_before_first_page: int = 4000
    """With more events than this left to read, a run's page is sent without them, and filled in later."""


def host_names(given: Collection[str]) -> frozenset[str]:
    """Check the names by which the server may be reached, and add those of loopback."""
    if isinstance(given, str):
        raise invalid(f"hosts is a list of names: [{given!r}]")
    for name in given:
        if not (isinstance(name, str) and re.fullmatch(_NAME, name.lower())):
            raise invalid(f"a host is one name or address with no scheme, port or wildcard, not {name!r}")
    return frozenset(name.lower() for name in (*LOOPBACK, *given))


@dataclass
class Guard:
    app: ASGIApp
    token: str | None
    find_scope: FindScope | None
    hosts: frozenset[str]
    public: frozenset[str]
    bounds: Bounds

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            # No route takes a WebSocket.
            return await self.app(scope, receive, send)

        async def send_guarded(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            with anyio.move_on_after(self.bounds.patience_seconds) as waiting:
                await send(message)
            if waiting.cancelled_caught:
                serving.cancel()

        with anyio.CancelScope() as serving:
            try:
                receive = await self._admit(scope, receive)
            except HTTPException as error:
                await refusal(error)(scope, receive, send_guarded)
            except ClientDisconnect:
                pass
            else:
                await self.app(scope, receive, send_guarded)
        return None

    async def _admit(self, scope: Scope, receive: Receive) -> Receive:
        """Raise `HTTPException` unless the request may pass. Returns a `receive` that gives its body again."""
        headers = Headers(scope=scope)
        self._check_host_and_origin(headers)
        if scope["method"] in ("GET", "HEAD") and scope["path"].removeprefix(scope.get("root_path", "")) in self.public:
            return receive
        if self.token is not None and not bears(headers.get("authorization", ""), self.token):
            raise _unauthorized("send the server's token in the header Authorization: Bearer TOKEN")
        scope[SCOPE_KEY] = None if self.find_scope is None else await _scope_of(Request(scope), self.find_scope)
        body = await _read_body(Request(scope, receive), self.bounds.patience_seconds)
        unread = [{"type": "http.request", "body": body}]

        async def receive_again() -> Message:
            return unread.pop() if unread else await receive()

        return receive_again

    def _check_host_and_origin(self, headers: Headers) -> None:
        # This stops DNS rebinding: another site can point its own name at this address, and then has the same origin.
        host = headers.get("host", "").lower()
        found = re.fullmatch(rf"({_NAME})(?::\d+)?", host)
        if not (found and found[1] in self.hosts):
            advice = "if it should, add the name with --allow-host, or hosts="
            raise HTTPException(403, f"this server does not answer to the Host {one_line(host, 80)!r}; {advice}")
        # This stops cross-site requests: a service that mounts the app may trust a cookie, which a browser adds to them
        # too.
        origin = headers.get("origin")
        if origin is not None and origin.lower() not in (
            f"http://{host}",
            f"https://{host}",
        ):
            raise HTTPException(403, f"a page of another Origin, {one_line(origin, 80)!r}, may not use this server")


async def _scope_of(request: Request, find: FindScope) -> str:
    """Find the request's scope. It never returns `None`, which would let the request see every scope."""
    found = find(request) if inspect.iscoroutinefunction(find) else await run_sync(find, request)
    name = await found if inspect.isawaitable(found) else found
    if name is None or name == "":
        raise _unauthorized("this service does not know who you are")
    if not isinstance(name, str):
        raise TypeError(f"the function in create_app(scope=...) must give a name or None, not {type(name).__name__}")
    return name


async def _read_body(request: Request, seconds: float) -> bytes:
    body = bytearray()
    with anyio.move_on_after(seconds) as waiting:
        async for piece in request.stream():
            body += piece
            if len(body) > MOST_BODY_BYTES:
                raise HTTPException(413, f"a body may have {MOST_BODY_BYTES:,} bytes; send less")
    if waiting.cancelled_caught:
        raise HTTPException(408, f"the body did not arrive in {seconds:g} s")
    try:
        check_shape(body, Limits(), "the body")
    except WorkflowError:
        raise HTTPException(413, "the body has too many values, or nests too deeply; send less") from None
    return bytes(body)


def _unauthorized(message: str) -> HTTPException:
    return HTTPException(401, message, {"www-authenticate": 'Bearer realm="flowcage"'})
