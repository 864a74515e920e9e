"""Serving MCP over stdio, or over streamable HTTP."""

import sys
from typing import Any

from flowcage.seam.errors import needs_extra

with needs_extra("mcp", "the MCP server"):
    import uvicorn
    from mcp.server import Server
    from mcp.server.stdio import stdio_server
    from mcp.server.transport_security import TransportSecuritySettings
    from starlette.datastructures import Headers
    from starlette.responses import PlainTextResponse
    from starlette.types import ASGIApp, Receive, Scope, Send

    from flowcage.listening import LOOPBACK, Address, Uvicorn, bears, check_token

TOKEN_VARIABLE = "FLOWCAGE_MCP_TOKEN"


async def serve_stdio(server: Server[Any]) -> None:
    """Serve until stdin closes. Meanwhile, anything else that is written to stdout goes to stderr."""
    try:
        async with stdio_server() as (reader, writer):
            await server.run(reader, writer, server.create_initialization_options())
    except* BrokenPipeError:
        # The client left while an answer was on its way. The SDK's buffer still holds it, and Python 3.13 and later
        # would report the failed flush when that buffer is freed.
        sys.unraisablehook = _report_unless_broken_pipe


def _report_unless_broken_pipe(unraisable: "sys.UnraisableHookArgs") -> None:
    if unraisable.exc_type is not BrokenPipeError:
        sys.__unraisablehook__(unraisable)


class HttpListener:
    """Serves MCP over HTTP at `address`, which is `[IP:]PORT` and is bound at once. Each request needs `token`."""

    def __init__(self, address: str, token: str) -> None:
        check_token(token, TOKEN_VARIABLE)
        place = Address(address)
        self._socket = place.listen()
        self._token = token
        self.url = f"http://{place.host}:{self._socket.getsockname()[1]}/mcp"

    async def serve(self, server: Server[Any]) -> None:
        """Serve until cancelled."""
        security = TransportSecuritySettings(
            # The token already stops DNS rebinding, and a proxy may pass on any Host.
            validate_host=False,
            allowed_origins=[f"http://{host}{port}" for host in LOOPBACK for port in ("", ":*")],
        )
        app = _behind_token(server.streamable_http_app(transport_security=security), self._token)
        await Uvicorn(uvicorn.Config(app, log_config=None, access_log=False, ws="none")).serve([self._socket])


def _behind_token(app: ASGIApp, token: str) -> ASGIApp:
    """Require a bearer token. The MCP SDK's own check needs an OAuth issuer, and a shared secret has none."""

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and not bears(Headers(scope=scope).get("authorization", ""), token):
            reason = f"send the server's {TOKEN_VARIABLE} in the header Authorization: Bearer TOKEN"
            await PlainTextResponse(reason, 401, {"www-authenticate": 'Bearer realm="flowcage"'})(scope, receive, send)
            return
        await app(scope, receive, send)

    return guarded
