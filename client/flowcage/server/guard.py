"""What every request passes, in this order: its Host, its Origin, its token, its scope, and the size of its body."""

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
PATIENCE_SECONDS = 30.0
"""For a whole body to arrive, and for a client to take the next piece of a reply."""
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


def host_names(given: Collection[str]) -> frozenset[str]:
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

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            # No route takes a WebSocket.
            return await self.app(scope, receive, send)

        async def send_guarded(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            with anyio.move_on_after(PATIENCE_SECONDS) as waiting:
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
        headers = Headers(scope=scope)
        self._check_place(headers)
        if scope["method"] in ("GET", "HEAD") and scope["path"].removeprefix(scope.get("root_path", "")) in self.public:
            return receive
        if self.token is not None and not bears(headers.get("authorization", ""), self.token):
            raise _unauthorized("send the server's token in the header Authorization: Bearer TOKEN")
        scope[SCOPE_KEY] = None if self.find_scope is None else await _scope_of(Request(scope), self.find_scope)
        unread = [{"type": "http.request", "body": await _body(Request(scope, receive))}]

        async def receive_again() -> Message:
            return unread.pop() if unread else await receive()

        return receive_again

    def _check_place(self, headers: Headers) -> None:
        # Another site's page can point its own name at this address, and is then of the same origin.
        host = headers.get("host", "").lower()
        if not ((found := re.fullmatch(rf"({_NAME})(?::\d+)?", host)) and found[1] in self.hosts):
            advice = "if it should, add the name with --allow-host, or hosts="
            raise HTTPException(403, f"this server does not answer to the Host {one_line(host, 80)!r}; {advice}")
        # A service that mounts us may go by a cookie, which a browser adds to any site's request.
        if (origin := headers.get("origin")) is not None and origin.lower() not in (
            f"http://{host}",
            f"https://{host}",
        ):
            raise HTTPException(403, f"a page of another Origin, {one_line(origin, 80)!r}, may not use this server")


async def _scope_of(request: Request, find: FindScope) -> str:
    """Whatever goes wrong in `find`, the request never gets to see every scope."""
    found = find(request) if inspect.iscoroutinefunction(find) else await run_sync(find, request)
    name = await found if inspect.isawaitable(found) else found
    if name is None or name == "":
        raise _unauthorized("this service does not know who you are")
    if not isinstance(name, str):
        raise TypeError(f"the function in create_app(scope=...) must give a name or None, not {type(name).__name__}")
    return name


async def _body(request: Request) -> bytes:
    body = bytearray()
    with anyio.move_on_after(PATIENCE_SECONDS) as waiting:
        async for piece in request.stream():
            body += piece
            if len(body) > MOST_BODY_BYTES:
                raise HTTPException(413, f"a body may have {MOST_BODY_BYTES:,} bytes; send less")
    if waiting.cancelled_caught:
        raise HTTPException(408, f"the body did not arrive in {PATIENCE_SECONDS:g} s")
    try:
        check_shape(body, Limits(), "the body")
    except WorkflowError:
        raise HTTPException(413, "the body has too many values, or nests too deeply; send less") from None
    return bytes(body)


def _unauthorized(message: str) -> HTTPException:
    return HTTPException(401, message, {"www-authenticate": 'Bearer realm="flowcage"'})
