"""Ports on a view's loopback that the host serves. relay.js carries all their connections over one stream.

A frame holds a kind, a number, a length and that many bytes. The number is a port or a connection. Each side may have
`_WINDOW` unacknowledged data frames on a connection, which bounds its buffers. The relay is untrusted, so the host
enforces that limit.
"""

import asyncio
import base64
import itertools
import struct
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from flowcage.sandbox.runner import DENO_FLAGS
from flowcage.seam.cleanup import uninterrupted
from flowcage.seam.connections import Connection, Handler
from flowcage.seam.errors import WorkflowError, unavailable
from flowcage.seam.text import one_line
from flowcage.seam.workspace import Warn
from flowcage.workspace.instance import STDOUT, Stream, WorkspaceInstance

PROXY_PORT = 31280
# Below the ports that Linux hands out by itself.
_OTHER_PORTS = range(PROXY_PORT + 1, 32768)
_LISTEN, _OPEN, _DATA, _ACK, _END, _CLOSE, _UNLISTEN = range(7)
_HEADER = struct.Struct(">BII")
_WINDOW = 8
_ACKED = _WINDOW // 2
"""How many frames one acknowledgement is for."""
_PIECE = 65536
_MOST_CONNECTIONS = 256
_MOST_RESTARTS = 20
_SECONDS = 60


class Relay:
    """One view's ports. Its process starts with the first of them."""

    def __init__(self, instance: WorkspaceInstance, warn: Warn) -> None:
        self.handlers: dict[int, Handler] = {}
        """By port."""
        self._instance = instance
        self._warn = warn
        self._ports = itertools.cycle(_OTHER_PORTS)
        self._process: _Process | None = None
        self._starting = asyncio.Lock()
        self._keeper: asyncio.Task[None] | None = None

    async def open_port(self, port: int, handler: Handler) -> bool:
        """Returns false if a program in the view has that port."""
        process = await self._running()
        if port in self.handlers or not await process.listen(port):
            return False
        self.handlers[port] = handler
        return True

    @asynccontextmanager
    async def listen(self, handler: Handler) -> AsyncIterator[int]:
        for port in itertools.islice(self._ports, len(_OTHER_PORTS)):
            if await self.open_port(port, handler):
                break
        else:
            raise unavailable(f"the workspace's programs have taken all ports from {PROXY_PORT} to {port}")
        try:
            yield port
        finally:
            del self.handlers[port]
            assert self._process is not None
            await uninterrupted(self._process.unlisten(port))

    async def _running(self) -> "_Process":
        async with self._starting:
            if self._process is None or self._process.finished.done():
                self._process = await self._start()
                self._keeper = self._keeper or asyncio.create_task(self._keep_running())
            return self._process

    async def _start(self) -> "_Process":
        source = base64.b64encode(Path(__file__).with_name("relay.js").read_bytes()).decode()
        program = ("--allow-net=127.0.0.1", f"data:text/javascript;base64,{source}", str(_WINDOW), str(_PIECE))
        process = _Process(self.handlers, self._warn)
        process.stream = await self._instance.spawn_deno(["run", *DENO_FLAGS, *program], process)
        try:
            for port in list(self.handlers):
                await process.listen(port)
        except BaseException:
            await process.aclose()
            raise
        return process

    async def _keep_running(self) -> None:
        """Restart the process whenever it ends, since a command such as `pkill deno` may kill it."""
        with suppress(WorkflowError):
            for _ in range(_MOST_RESTARTS):
                process = await self._running()
                try:
                    await asyncio.wait([process.finished])
                finally:
                    await process.aclose()
        self._warn("the workspace can no longer reach allow_hosts or a model: its relay was killed")

    async def aclose(self) -> None:
        if self._keeper is not None:
            self._keeper.cancel()
            await asyncio.wait([self._keeper])
        if self._process is not None:
            await self._process.aclose()


class _Process:
    """The host's end of one relay.js."""

    stream: Stream

    def __init__(self, handlers: Mapping[int, Handler], warn: Warn) -> None:
        self.finished = asyncio.get_running_loop().create_future()
        self._handlers = handlers
        self._warn = warn
        self._error_text = ""
        self._buffer = bytearray()
        self._asked: dict[int, asyncio.Future[bool]] = {}
        """The ports that it has been asked to listen on, until it answers."""
        self._connections: dict[int, _Connection] = {}
        self._tasks: dict[asyncio.Task[None], int] = {}
        """Each with the port of the connection that it serves."""

    async def listen(self, port: int) -> bool:
        self._asked[port] = answer = asyncio.get_running_loop().create_future()
        with suppress(OSError):
            await self.send(_LISTEN, port)
        await asyncio.wait([answer, self.finished], timeout=_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        if not answer.done():
            raise unavailable(f"the relay to the workspace's loopback did not start: {one_line(self._error_text, 500)}")
        return bool(answer.result())

    async def unlisten(self, port: int) -> None:
        """Also ends the port's connections."""
        tasks = [task for task, served in self._tasks.items() if served == port]
        for task in tasks:
            task.cancel()
        # A relay that a command has stopped reads nothing, and must not hold up the host.
        with suppress(OSError, TimeoutError):
            async with asyncio.timeout(1):
                await self.send(_UNLISTEN, port)
        if tasks:
            await asyncio.wait(tasks)

    def received(self, channel: int, data: bytes) -> None:
        if channel != STDOUT:
            self._error_text = (self._error_text + data.decode(errors="replace"))[:1000]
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
        if kind in (_LISTEN, _UNLISTEN):
            if answer := self._asked.pop(number, None):
                answer.set_result(kind == _LISTEN)
        elif kind == _OPEN and connection is None and len(self._connections) < 2 * _MOST_CONNECTIONS:
            self._open(number, int.from_bytes(data[:2]))
        elif kind == _OPEN or (connection is not None and not connection.receive(kind, data)):
            self.ended()

    def _open(self, number: int, port: int) -> None:
        handler = self._handlers.get(port)
        if len(self._connections) >= _MOST_CONNECTIONS:
            self._warn(f"the workspace was refused a connection: it has {_MOST_CONNECTIONS} open")
            handler = None
        connection = self._connections[number] = _Connection(self, number)
        task = asyncio.create_task(self._serve(handler, connection))
        self._tasks[task] = port

        def close(served: asyncio.Task[None]) -> None:
            del self._tasks[served]
            if not self.finished.done():
                closing = asyncio.create_task(self._close(number))
                self._tasks[closing] = 0
                closing.add_done_callback(self._tasks.pop)

        task.add_done_callback(close)

    @staticmethod
    async def _serve(handler: Handler | None, connection: Connection) -> None:
        with suppress(OSError, WorkflowError):
            if handler is not None:
                await handler(connection)

    async def _close(self, number: int) -> None:
        with suppress(OSError):
            await self.send(_CLOSE, number)
        del self._connections[number]

    async def send(self, kind: int, number: int, data: bytes = b"") -> None:
        # Half a frame would break all the other connections too.
        await asyncio.shield(self.stream.write(_HEADER.pack(kind, number, len(data)) + data))

    def ended(self) -> None:
        if not self.finished.done():
            self.finished.set_result(None)

    async def aclose(self) -> None:
        self.ended()
        self.stream.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)


class _Connection(Connection):
    def __init__(self, process: _Process, number: int) -> None:
        self._process = process
        self._number = number
        self._inbox: asyncio.Queue[bytes] = asyncio.Queue()
        self._credit = asyncio.Semaphore(_WINDOW)
        self._unacknowledged = self._frames_read = 0
        self._has_ended = self._is_broken = False

    def receive(self, kind: int, data: bytes) -> bool:
        """Handle a frame from the relay. Returns False if it breaks the flow control."""
        if kind == _ACK:
            self._unacknowledged -= _ACKED
            for _ in range(_ACKED):
                self._credit.release()
        elif kind == _DATA and data:
            self._inbox.put_nowait(data)
        else:
            if not self._has_ended:
                self._inbox.put_nowait(b"")
            self._has_ended = True
            if kind == _CLOSE and not self._is_broken:
                self._is_broken = True
                self._credit.release()
        return self._unacknowledged >= 0 and self._inbox.qsize() <= _WINDOW + 1

    async def read(self) -> bytes:
        if self._has_ended and self._inbox.empty():
            data = b""
        elif data := await self._inbox.get():
            self._frames_read += 1
            if self._frames_read % _ACKED == 0:
                await self._process.send(_ACK, self._number)
        if self._is_broken and not data:
            raise ConnectionResetError
        return data

    async def write(self, data: bytes) -> None:
        for at in range(0, len(data), _PIECE):
            if not self._is_broken:
                await self._credit.acquire()
            if self._is_broken:
                raise ConnectionResetError
            self._unacknowledged += 1
            await self._process.send(_DATA, self._number, data[at : at + _PIECE])
