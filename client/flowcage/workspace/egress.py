"""`allow_hosts`: a CONNECT proxy on the host, which the workspace reaches through its relay."""

import asyncio
import re
import socket
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

from flowcage.seam.connections import Connection
from flowcage.seam.errors import unavailable
from flowcage.seam.text import one_line
from flowcage.seam.workspace import Warn
from flowcage.workspace.allowlist import Allowlist, parse_target
from flowcage.workspace.relay import PROXY_PORT, Relay

_PIECE = 65536
_LONGEST_REQUEST = 16384
_SECONDS = 60
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_TO_THE_LOOPBACK = re.compile(r"\S+ (?:http://)?127\.0\.0\.1:([0-9]{5})[/ ]")
_ESTABLISHED = b"HTTP/1.1 200 Connection established\r\n\r\n"

Hook = Callable[[], Awaitable[None]]


class HostRefused(Exception):
    pass


async def addresses_for(allowlist: Allowlist, request_line: str) -> tuple[list[str], int]:
    """Return the allowed addresses and the port of a request, or raise `HostRefused`.

    The proxy connects to exactly these addresses, so a second lookup cannot give a different one.
    """
    method, target, *_ = (*request_line.split(" "), "")
    if method != "CONNECT":
        raise HostRefused(f"{one_line(target.partition('?')[0], 100)}: only HTTPS is allowed")
    try:
        host, port = parse_target(target)
    except ValueError:
        raise HostRefused(f"{one_line(target, 100)}: it is not a host") from None
    if not allowlist.allows_name(host, port):
        raise HostRefused(f"{one_line(target, 300)}: it is not in allow_hosts")
    found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    addresses = list(dict.fromkeys(str(entry[4][0]) for entry in found))
    if allowed := [address for address in addresses if allowlist.allows_address(address, port)]:
        return allowed, port
    raise HostRefused(f"{target}: it is at the private address {addresses[0]}, which is not itself in allow_hosts")


def _variables(allowlist: Allowlist) -> dict[str, str]:
    """What makes programs use the proxy."""
    # A listed loopback address means the host's, and not the workspace's own.
    lists_loopback = any(host in _LOOPBACK for host, _ in allowlist.targets)
    url = f"http://127.0.0.1:{PROXY_PORT}"
    usual = {"https_proxy": url, "http_proxy": url, "no_proxy": "" if lists_loopback else ",".join(_LOOPBACK)}
    # Java reads no such variable, and Maven 3.9 and 4 pass over Java's settings unless they are told not to.
    java = {
        **{f"{scheme}.proxyHost": "127.0.0.1" for scheme in ("https", "http")},
        **{f"{scheme}.proxyPort": str(PROXY_PORT) for scheme in ("https", "http")},
        "http.nonProxyHosts": "" if lists_loopback else "localhost|127.*|[::1]",
        "aether.connector.http.useSystemProperties": "true",
        "aether.transport.apache.useSystemProperties": "true",
    }
    return {
        **usual,
        **{name.upper(): value for name, value in usual.items()},
        "JAVA_TOOL_OPTIONS": " ".join(f"-D{name}={value}" for name, value in java.items()),
        "NODE_USE_ENV_PROXY": "1",
        "YARN_HTTPS_PROXY": url,
    }


class Proxy:
    def __init__(self, relay: Relay, allow_hosts: Sequence[str], warn: Warn, before_connecting: Hook) -> None:
        self._before_connecting = before_connecting
        self._relay = relay
        self._allowlist = Allowlist(allow_hosts)
        self._warn = warn
        self.variables = _variables(self._allowlist) if allow_hosts else {}

    async def start(self) -> None:
        if self.variables and not await self._relay.open_port(PROXY_PORT, self._serve):
            raise unavailable(f"allow_hosts needs the port {PROXY_PORT} in the workspace, and it is taken")

    async def _serve(self, connection: Connection) -> None:
        request = b""
        async with asyncio.timeout(_SECONDS):
            while b"\r\n\r\n" not in request:
                if len(request) > _LONGEST_REQUEST or not (data := await connection.read()):
                    return
                request += data
        line, rest = request.partition(b"\r\n")[0].decode("latin-1"), request.partition(b"\r\n\r\n")[2]
        found = _TO_THE_LOOPBACK.match(line)
        if not (found and int(found[1]) != PROXY_PORT and (handler := self._relay.handlers.get(int(found[1])))):
            await self._tunnel(connection, line, rest)
        # With a loopback address in allow_hosts, an agent sends even its requests for the gateway here.
        elif line.startswith("CONNECT "):
            await connection.write(_ESTABLISHED)
            await handler(_Reread(connection, rest))
        else:
            await handler(_Reread(connection, request))

    async def _tunnel(self, connection: Connection, line: str, first: bytes) -> None:
        try:
            async with asyncio.timeout(_SECONDS):
                addresses, port = await addresses_for(self._allowlist, line)
                await self._before_connecting()
                reader, writer = await _connect(addresses, port)
        except HostRefused as refusal:
            self._warn(f"the workspace was refused {refusal}")
            await _reply(connection, "403 Forbidden", f"flowcage refused {refusal}\n")
            return
        except OSError as error:
            reason = error.strerror or "timed out"
            await _reply(connection, "502 Bad Gateway", f"flowcage could not connect: {reason}\n")
            return
        writer.write(first)
        upload = asyncio.create_task(_upload(connection, writer))
        try:
            await connection.write(_ESTABLISHED)
            while data := await reader.read(_PIECE):
                await connection.write(data)
        finally:
            upload.cancel()
            writer.transport.abort()


class _Reread(Connection):
    """A connection that first gives again what has been read from it."""

    def __init__(self, connection: Connection, read: bytes) -> None:
        self._connection = connection
        self._read = read

    async def read(self) -> bytes:
        read, self._read = self._read, b""
        return read or await self._connection.read()

    async def write(self, data: bytes) -> None:
        await self._connection.write(data)


async def _reply(connection: Connection, status: str, text: str) -> None:
    body = text.encode()
    await connection.write(b"HTTP/1.1 %s\r\nContent-Length: %d\r\n\r\n%s" % (status.encode(), len(body), body))


async def _upload(connection: Connection, writer: asyncio.StreamWriter) -> None:
    try:
        while data := await connection.read():
            writer.write(data)
            await writer.drain()
        writer.write_eof()
    except OSError:
        # This ends the download too, after what has already come.
        writer.transport.abort()


async def _connect(addresses: list[str], port: int) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    for address in addresses[:-1]:
        with suppress(OSError):
            async with asyncio.timeout(10):
                return await asyncio.open_connection(address, port)
    return await asyncio.open_connection(addresses[-1], port)
