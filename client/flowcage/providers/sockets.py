"""Serving a child's program that runs on the host. In a workspace, the view's `listen` does that."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial

from flowcage.seam.cleanup import uninterrupted
from flowcage.seam.connections import Connection, Handler

_PIECE = 65536

Accept = Callable[[asyncio.StreamReader, asyncio.StreamWriter], None]


@asynccontextmanager
async def serving(
    start: Callable[[Accept], Awaitable[asyncio.Server]], handler: Handler
) -> AsyncIterator[asyncio.Server]:
    """Its connections end with the block."""
    tasks: set[asyncio.Future[None]] = set()

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        task = asyncio.ensure_future(handler(_Socket(reader, writer)))
        tasks.add(task)
        task.add_done_callback(tasks.discard)
        task.add_done_callback(lambda _: writer.close())

    server = await start(accept)
    try:
        yield server
    finally:
        server.close()
        for task in tasks:
            task.cancel()
        await uninterrupted(asyncio.gather(*tasks, return_exceptions=True))


@asynccontextmanager
async def listen_on_loopback(handler: Handler) -> AsyncIterator[int]:
    async with serving(partial(asyncio.start_server, host="127.0.0.1", port=0), handler) as server:
        yield server.sockets[0].getsockname()[1]


class _Socket(Connection):
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    async def read(self) -> bytes:
        return await self._reader.read(_PIECE)

    async def write(self, data: bytes) -> None:
        self._writer.write(data)
        await self._writer.drain()
