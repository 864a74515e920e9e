"""Serving MCP over stdio, or over streamable HTTP."""

import hmac
import ipaddress
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from flowcage.seam.errors import misconfigured, needs_extra

with needs_extra("mcp", "the MCP server"):
    import uvicorn
    from mcp.server import Server
    from mcp.server.stdio import stdio_server
    from mcp.server.transport_security import TransportSecuritySettings
    from starlette.datastructures import Headers
    from starlette.responses import PlainTextResponse
    from starlette.types import ASGIApp, Receive, Scope, Send

TOKEN_VARIABLE = "FLOWCAGE_MCP_TOKEN"
_SHORTEST_TOKEN = 16
_LOOPBACK = ("127.0.0.1", "localhost", "[::1]")


async def serve_stdio(server: Server[Any]) -> None:
    """Until stdin closes. Meanwhile, whatever else is written to stdout goes to stderr."""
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
    """Checks `address`, which is `[HOST:]PORT`, and binds it. Any address but loopback needs a `token`."""

    def __init__(self, address: str, token: str | None) -> None:
        if token is not None and not (len(token) >= _SHORTEST_TOKEN and all("!" <= letter <= "~" for letter in token)):
            raise misconfigured(
                f"{TOKEN_VARIABLE} must be {_SHORTEST_TOKEN} or more ASCII characters with no spaces; "
                "make one with `openssl rand -hex 32`"
            )
        ip, port = _parse(address)
        if token is None and not ip.is_loopback:
            raise misconfigured(
                f"anyone who can reach {ip} could run agents at your cost: "
                f"set {TOKEN_VARIABLE} to a secret for clients to send, or listen on 127.0.0.1"
            )
        try:
            family = socket.AF_INET6 if ip.version == 6 else socket.AF_INET
            self._socket = socket.create_server((str(ip), port), family=family)
        except OSError as error:
            raise misconfigured(f"cannot listen on {address}: {error.strerror}; choose another address") from error
        self._token = token
        self._host = f"[{ip}]" if ip.version == 6 else str(ip)
        self.url = f"http://{self._host}:{self._socket.getsockname()[1]}/mcp"

    async def serve(self, server: Server[Any]) -> None:
        """Until cancelled."""
        hosts = [host + port for host in (*_LOOPBACK, self._host) for port in ("", ":*")]
        security = TransportSecuritySettings(
            # A page that rebinds its name to this address has no token, and a proxy passes on a name of its own.
            validate_host=self._token is None,
            allowed_hosts=hosts,
            allowed_origins=[f"http://{host}{port}" for host in _LOOPBACK for port in ("", ":*")],
        )
        app: ASGIApp = server.streamable_http_app(transport_security=security)
        if self._token is not None:
            app = _behind_token(app, self._token)
        await _Uvicorn(uvicorn.Config(app, log_config=None, access_log=False, ws="none")).serve([self._socket])


class _Uvicorn(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are left to the owner of the engine: uvicorn would wait for every run to finish."""
        yield


def _parse(address: str) -> tuple[ipaddress.IPv4Address | ipaddress.IPv6Address, int]:
    host, _, port = address.rpartition(":")
    try:
        if 0 <= int(port) <= 65535:
            return ipaddress.ip_address("127.0.0.1" if host in ("", "localhost") else host.strip("[]")), int(port)
    except ValueError:
        pass
    raise misconfigured(f"--http takes PORT or IP:PORT, such as 8765, 0.0.0.0:8765 or [::1]:8765, not {address!r}")


def _behind_token(app: ASGIApp, token: str) -> ASGIApp:
    """The SDK's own check needs an OAuth issuer to point clients to, and a shared secret has none."""

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            scheme, _, sent = Headers(scope=scope).get("authorization", "").partition(" ")
            if not (scheme.lower() == "bearer" and hmac.compare_digest(sent.encode(), token.encode())):
                reason = f"send the server's {TOKEN_VARIABLE} in the header Authorization: Bearer TOKEN"
                await PlainTextResponse(reason, 401, {"www-authenticate": 'Bearer realm="flowcage"'})(
                    scope, receive, send
                )
                return
        await app(scope, receive, send)

    return guarded
