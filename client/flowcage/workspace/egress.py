"""`allow_hosts`: a CONNECT proxy on the host, which the workspace reaches through relay.js and one stream.

A frame holds a kind, a connection id, a length and that many bytes. Each side may have `_WINDOW` unacknowledged data
frames on a connection, which bounds its buffers. The relay is untrusted, so the host enforces that limit.
"""

import asyncio
import base64
import socket
import struct
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from pathlib import Path

from flowcage.sandbox.runner import DENO_FLAGS
from flowcage.seam.errors import WorkflowError, unavailable
from flowcage.seam.text import one_line
from flowcage.seam.workspace import Warn
from flowcage.workspace.allowlist import Allowlist, parse_target
from flowcage.workspace.instance import STDOUT, Stream, WorkspaceInstance

_READY, _OPEN, _DATA, _ACK, _END, _CLOSE = range(6)
_HEADER = struct.Struct(">BII")
_PORT = 31280
_WINDOW = 8
_PIECE = 65536
_MOST_CONNECTIONS = 256
_MOST_RESTARTS = 20
_LONGEST_REQUEST = 16384
_SECONDS = 60
_LOOPBACK = ("localhost", "127.0.0.1", "::1")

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
    url = f"http://127.0.0.1:{_PORT}"
    usual = {"https_proxy": url, "http_proxy": url, "no_proxy": "" if lists_loopback else ",".join(_LOOPBACK)}
    # Java reads no such variable, and Maven 3.9 and 4 pass over Java's settings unless they are told not to.
    java = {
        **{f"{scheme}.proxyHost": "127.0.0.1" for scheme in ("https", "http")},
        **{f"{scheme}.proxyPort": str(_PORT) for scheme in ("https", "http")},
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
    def __init__(
        self, instance: WorkspaceInstance, allow_hosts: Sequence[str], warn: Warn, before_connecting: Hook
    ) -> None:
        self._before_connecting = before_connecting
        self._instance = instance
        self._allowlist = Allowlist(allow_hosts)
        self._warn = warn
        self._serving: asyncio.Task[None] | None = None
        self.variables = _variables(self._allowlist) if allow_hosts else {}

    async def start(self) -> None:
        if self.variables:
            self._serving = asyncio.create_task(self._serve(await self._start_relay()))

    async def _start_relay(self) -> "_Relay":
        source = base64.b64encode(Path(__file__).with_name("relay.js").read_bytes()).decode()
        program = (f"--allow-net=127.0.0.1:{_PORT}", f"data:text/javascript;base64,{source}")
        relay = _Relay(self._allowlist, self._warn, self._before_connecting)
        relay.stream = await self._instance.spawn_deno(
            ["run", *DENO_FLAGS, *program, str(_PORT), str(_WINDOW), str(_PIECE)], relay
        )
        try:
            await asyncio.wait([relay.ready, relay.finished], timeout=_SECONDS, return_when=asyncio.FIRST_COMPLETED)
            if not relay.ready.done():
                raise unavailable(f"the relay for allow_hosts did not start: {one_line(relay.error_text, 500)}")
        except BaseException:
            await relay.aclose()
            raise
        return relay

    async def _serve(self, relay: "_Relay") -> None:
        """Restart the relay whenever it ends, since a command such as `pkill deno` may kill it."""
        with suppress(WorkflowError):
            for _ in range(_MOST_RESTARTS):
                try:
                    await asyncio.wait([relay.finished])
                finally:
                    await relay.aclose()
                relay = await self._start_relay()
            await relay.aclose()
        self._warn("the workspace can no longer reach allow_hosts: its relay was killed")

    async def aclose(self) -> None:
        if self._serving is not None:
            self._serving.cancel()
            await asyncio.wait([self._serving])


class _Relay:
    """The host's end of one relay."""

    stream: Stream

    def __init__(self, allowlist: Allowlist, warn: Warn, before_connecting: Hook) -> None:
        self.before_connecting = before_connecting
        self.allowlist = allowlist
        self.warn = warn
        self.ready = asyncio.get_running_loop().create_future()
        self.finished = asyncio.get_running_loop().create_future()
        self.error_text = ""
        self._buffer = bytearray()
        self._connections: dict[int, _Connection] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def received(self, channel: int, data: bytes) -> None:
        if channel != STDOUT:
            self.error_text = (self.error_text + data.decode(errors="replace"))[:1000]
            return
        if not self.finished.done():
            self._buffer += data
        while len(self._buffer) >= _HEADER.size and not self.finished.done():
            kind, number, size = _HEADER.unpack_from(self._buffer)
            if size > _PIECE:
                self.ended()
                return
            end = _HEADER.size + size
            if len(self._buffer) < end:
                return
            self._handle(kind, number, bytes(self._buffer[_HEADER.size : end]))
            del self._buffer[:end]

    def _handle(self, kind: int, number: int, data: bytes) -> None:
        connection = self._connections.get(number)
        if kind == _READY and not self.ready.done():
            self.ready.set_result(None)
        elif kind == _OPEN and connection is None and len(self._tasks) < 2 * _MOST_CONNECTIONS:
            connection = self._connections[number] = _Connection(self, number)
            one_too_many = len(self._tasks) >= _MOST_CONNECTIONS
            task = asyncio.create_task(self._serve_connection(number, connection, one_too_many))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        elif kind == _OPEN or (connection is not None and not connection.receive(kind, data)):
            self.ended()

    async def _serve_connection(self, number: int, connection: "_Connection", one_too_many: bool) -> None:
        with suppress(OSError, WorkflowError):
            if one_too_many:
                self.warn(f"the workspace was refused a connection: it has {_MOST_CONNECTIONS} open")
            else:
                await connection.serve()
        del self._connections[number]
        with suppress(OSError):
            await self.send(_CLOSE, number)

    async def send(self, kind: int, number: int, data: bytes = b"") -> None:
        await self.stream.write(_HEADER.pack(kind, number, len(data)) + data)

    def ended(self) -> None:
        if not self.finished.done():
            self.finished.set_result(None)

    async def aclose(self) -> None:
        self.ended()
        self.stream.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)


class _Connection:
    def __init__(self, relay: _Relay, number: int) -> None:
        self._relay = relay
        self._number = number
        self._inbox: asyncio.Queue[bytes] = asyncio.Queue(_WINDOW + 1)
        self._credit = asyncio.BoundedSemaphore(_WINDOW)
        self._closed = asyncio.Event()

    def receive(self, kind: int, data: bytes) -> bool:
        """Handle a frame from the relay. Returns False if it breaks the flow control."""
        try:
            if kind in (_DATA, _END):
                self._inbox.put_nowait(data)
            elif kind == _ACK:
                self._credit.release()
            else:
                self._closed.set()
        except (asyncio.QueueFull, ValueError):
            return False
        return True

    async def _read(self) -> bytes:
        if data := await self._inbox.get():
            await self._relay.send(_ACK, self._number)
        return data

    async def _write(self, data: bytes) -> None:
        await self._credit.acquire()
        await self._relay.send(_DATA, self._number, data)

    async def serve(self) -> None:
        try:
            async with asyncio.timeout(_SECONDS):
                request = b""
                while b"\r\n\r\n" not in request:
                    if len(request) > _LONGEST_REQUEST:
                        return
                    data = await self._read()
                    if not data:
                        return
                    request += data
                line = request.partition(b"\r\n")[0].decode("latin-1")
                addresses, port = await addresses_for(self._relay.allowlist, line)
                await self._relay.before_connecting()
                reader, writer = await _connect(addresses, port)
        except HostRefused as refusal:
            self._relay.warn(f"the workspace was refused {refusal}")
            await self._reply("403 Forbidden", f"flowcage refused {refusal}\n")
            return
        except OSError as error:
            await self._reply("502 Bad Gateway", f"flowcage could not connect: {error.strerror or 'timed out'}\n")
            return
        writer.write(request.partition(b"\r\n\r\n")[2])
        upload = asyncio.create_task(self._upload(writer))
        ends = [asyncio.create_task(self._download(reader)), asyncio.create_task(self._closed.wait())]
        try:
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in (upload, *ends):
                task.cancel()
            writer.transport.abort()

    async def _reply(self, status: str, text: str) -> None:
        body = text.encode()
        await self._write(b"HTTP/1.1 %s\r\nContent-Length: %d\r\n\r\n%s" % (status.encode(), len(body), body))

    async def _upload(self, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError):
            while data := await self._read():
                writer.write(data)
                await writer.drain()
            writer.write_eof()

    async def _download(self, reader: asyncio.StreamReader) -> None:
        with suppress(OSError):
            await self._write(b"HTTP/1.1 200 Connection established\r\n\r\n")
            while data := await reader.read(_PIECE):
                await self._write(data)


async def _connect(addresses: list[str], port: int) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    for address in addresses[:-1]:
        with suppress(OSError):
            async with asyncio.timeout(10):
                return await asyncio.open_connection(address, port)
    return await asyncio.open_connection(addresses[-1], port)
