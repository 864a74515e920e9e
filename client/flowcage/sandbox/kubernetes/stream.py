"""A process's stdio and exit status, carried by one exec WebSocket. Each message starts with its channel."""

import json
from contextlib import suppress
from typing import TYPE_CHECKING

import anyio

from flowcage.sandbox.runner import StderrTail

if TYPE_CHECKING:
    from aiohttp import ClientWebSocketResponse

_STDIN, _STDOUT, _STDERR, _STATUS = b"\0", 1, 2, 3
# The API server holds a whole message in memory.
_MESSAGE_BYTES = 256 * 1024
_KEEP_ALIVE_SECONDS = 20


class ExecStream:
    def __init__(self, socket: "ClientWebSocketResponse[bool]") -> None:
        self._socket = socket
        self.stderr = StderrTail()
        self.ended = False
        self.exit_status: int | None = None
        self.failure: str | None = None
        """Why the cluster could not run the process or follow it to its end."""

    async def read(self) -> bytes:
        """Return the next bytes of stdout, or `b""` at the end. Stderr is collected in `stderr`."""
        while not self.stderr.flooded:
            piece = await self.next_piece()
            if piece is None:
                break
            channel, data = piece
            if channel == _STDOUT:
                return data
            self.stderr.add(data)
        return b""

    async def next_piece(self) -> tuple[int, bytes] | None:
        """Return the next channel number and bytes, of stdout or stderr, or `None` at the end."""
        while not self.ended:
            message = await self._receive()
            # Every other kind of message reports that the connection is over.
            if not isinstance(message, bytes):
                self.ended = True
            elif len(message) > 1 and message[0] in (_STDOUT, _STDERR):
                return message[0], message[1:]
            elif len(message) > 1 and message[0] == _STATUS:
                self._record_status(message[1:])
        return None

    async def write(self, data: bytes | memoryview) -> None:
        for start in range(0, len(data), _MESSAGE_BYTES):
            await self._socket.send_bytes(_STDIN + data[start : start + _MESSAGE_BYTES])

    async def close(self) -> None:
        """Call this once the session is closed. Otherwise aiohttp may log that the connection was left open."""
        await self._socket.close()

    async def _receive(self) -> object:
        while True:
            with suppress(TimeoutError):
                return (await self._socket.receive(_KEEP_ALIVE_SECONDS)).data
            # A busy or idle script sends nothing, and a load balancer would close the idle connection. So send a ping.
            # No pong is awaited, unlike with aiohttp's own heartbeat: the server sends none while stdin is full.
            with suppress(OSError), anyio.move_on_after(1):
                await self._socket.ping()

    def _record_status(self, data: bytes) -> None:
        status = json.loads(data)
        if status.get("status") == "Success":
            self.exit_status = 0
        elif status.get("reason") == "NonZeroExitCode":
            self.exit_status = int(status["details"]["causes"][0]["message"])
        else:
            self.failure = status.get("message")
