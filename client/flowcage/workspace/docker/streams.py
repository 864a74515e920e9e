"""A container's attached streams, as a workspace's `Stream` and `Receiver`."""

import asyncio
from contextlib import suppress

from flowcage.sandbox.docker.attach import Demultiplexer
from flowcage.sandbox.docker.self_report import REPORT_BYTES, REPORT_END
from flowcage.seam.errors import unavailable
from flowcage.seam.limits import MIB
from flowcage.workspace.instance import STDOUT, Receiver, Stream


class ReportReader:
    """A receiver that takes a `reporting` command's report off the stream, and passes on the rest."""

    def __init__(self, receiver: Receiver) -> None:
        self._receiver = receiver
        self._seen = b""
        self._complete = False
        self._over = asyncio.Event()

    def received(self, channel: int, data: bytes) -> None:
        if channel == STDOUT and not self._over.is_set():
            self._seen, end, data = (self._seen + data).partition(REPORT_END)
            self._complete = bool(end)
            if end or len(self._seen) > REPORT_BYTES:
                self._over.set()
        if data:
            self._receiver.received(channel, data)

    def ended(self) -> None:
        self._over.set()
        self._receiver.ended()

    async def text(self) -> str:
        await self._over.wait()
        if not self._complete:
            raise unavailable("the workspace's container ended as it started: check that its image has a working sh")
        return self._seen.decode(errors="replace")


class Attached(Stream):
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, receiver: Receiver) -> None:
        self._writer = writer
        self._reading = asyncio.create_task(self._read(reader, receiver))
        self._reading.add_done_callback(lambda _: writer.transport.abort())
        self._reading.add_done_callback(lambda _: receiver.ended())

    @staticmethod
    async def _read(reader: asyncio.StreamReader, receiver: Receiver) -> None:
        streams = Demultiplexer()
        with suppress(OSError):
            while data := await reader.read(MIB):
                for channel, piece in streams.feed(data):
                    receiver.received(channel, piece)

    async def write(self, data: bytes | memoryview) -> None:
        if self._writer.is_closing():
            raise BrokenPipeError
        self._writer.write(data)
        await self._writer.drain()

    def close(self) -> None:
        self._writer.transport.abort()
        self._reading.cancel()
