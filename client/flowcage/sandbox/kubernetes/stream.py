"""A process's stdio and exit status, carried by one exec WebSocket. Each message starts with its channel."""

import asyncio
import json
from contextlib import suppress
from typing import TYPE_CHECKING

from flowcage.sandbox.runner import StderrTail

if TYPE_CHECKING:
    from aiohttp import ClientWebSocketResponse

_STDIN, _STDOUT, _STDERR, _STATUS = b"\0", b"\1", b"\2", b"\3"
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
        while not self.ended and not self.stderr.flooded:
            message = await self._receive()
            # Every other kind of message reports that the connection is over.
            if not isinstance(message, bytes):
                self.ended = True
                break
            channel, data = message[:1], message[1:]
            if channel == _STDOUT and data:
                return data
            if channel == _STDERR:
                self.stderr.add(data)
            elif channel == _STATUS and data:
                self._record_status(data)
        return b""

    async def write(self, data: bytes) -> None:
        for start in range(0, len(data), _MESSAGE_BYTES):
            await self._socket.send_bytes(_STDIN + data[start : start + _MESSAGE_BYTES])

    async def _receive(self) -> object:
        while True:
            with suppress(TimeoutError):
                return (await self._socket.receive(_KEEP_ALIVE_SECONDS)).data
            # The engine's heartbeat pauses while a script is busy, and a load balancer would cut the idle line.
            # No pong is awaited, unlike with aiohttp's own heartbeat: the server sends none while stdin is full.
            with suppress(OSError):
                await asyncio.wait_for(self._socket.ping(), 1)

    def _record_status(self, data: bytes) -> None:
        status = json.loads(data)
        if status["status"] == "Success":
            self.exit_status = 0
        elif status.get("reason") == "NonZeroExitCode":
            self.exit_status = int(status["details"]["causes"][0]["message"])
        else:
            self.failure = status.get("message")
