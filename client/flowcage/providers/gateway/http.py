"""The gateway's side of HTTP/1.1, on any connection. The other side is untrusted."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

import h11

from flowcage.seam.connections import Connection

_LONGEST_HEAD = 32_768
_READ_SECONDS = 60


class Exchange:
    """One request, and the answer to it. Once the client has gone, to answer does nothing."""

    def __init__(self, connection: Connection, http: h11.Connection, head: h11.Request) -> None:
        self.method, self.target = head.method.decode(), head.target.decode("latin-1")
        self.headers = {name.decode(): value.decode("latin-1") for name, value in head.headers}
        self.is_gone = False
        self.watcher: asyncio.Task[None] | None = None
        """It reads from the connection, so it must have ended before the next request is read."""
        self._connection = connection
        self._http = http

    @property
    def length(self) -> int | None:
        """Of the body, if the client has stated it."""
        return None if "transfer-encoding" in self.headers else int(self.headers.get("content-length", 0))

    @property
    def has_answered(self) -> bool:
        return self._http.our_state is not h11.SEND_RESPONSE

    async def read(self, most: int) -> bytearray | None:
        """The rest of the body, or `None` if that is longer than `most`. It is read to its end in either case."""
        if self._http.they_are_waiting_for_100_continue:
            await self._send(h11.InformationalResponse(status_code=100, headers=[]))
        body: bytearray | None = bytearray()
        async with asyncio.timeout(_READ_SECONDS):
            while self._http.their_state is h11.SEND_BODY:
                event = await _next_event(self._connection, self._http)
                if isinstance(event, h11.Data) and body is not None:
                    body += event.data
                    body = body if len(body) <= most else None
        return body

    @contextmanager
    def watching(self, on_gone: Callable[[], None]) -> Iterator[None]:
        async def watch() -> None:
            with suppress(OSError):
                if data := await self._connection.read():
                    self._http.receive_data(data)
                    return
            self.is_gone = True
            on_gone()

        self.watcher = task = asyncio.create_task(watch())
        try:
            yield
        finally:
            task.cancel()

    async def pass_on(self, piece: bytes) -> None:
        await self._send(*self._head(200, "text/event-stream"), h11.Data(data=piece))

    async def answer(self, status: int, kind: str, body: bytes, headers: Sequence[tuple[str, str]] = ()) -> None:
        """A whole answer, or the rest of a stream."""
        # A client that is still sending would not see the answer.
        await self.read(0)
        head = self._head(status, kind, *headers, ("content-length", str(len(body))))
        await self._send(*head, h11.Data(data=b"" if self.method == "HEAD" else body), h11.EndOfMessage())

    def _head(self, status: int, kind: str, *headers: tuple[str, str]) -> list[h11.Response]:
        if self.has_answered:
            return []
        return [h11.Response(status_code=status, headers=[("content-type", kind), *headers])]

    async def _send(self, *events: h11.Event) -> None:
        data = b"".join(self._http.send(event) or b"" for event in events)
        try:
            if not self.is_gone:
                await self._connection.write(data)
        except OSError:
            self.is_gone = True


async def _next_event(connection: Connection, http: h11.Connection) -> object:
    while (event := http.next_event()) is h11.NEED_DATA:
        http.receive_data(await connection.read())
    return event


async def serve(handle: Callable[[Exchange], Awaitable[None]], connection: Connection) -> None:
    """The connection breaks off if `handle` leaves an answer unfinished."""
    http = h11.Connection(h11.SERVER, max_incomplete_event_size=_LONGEST_HEAD)
    with suppress(h11.RemoteProtocolError, OSError):
        while isinstance(head := await _next_event(connection, http), h11.Request):
            await handle(exchange := Exchange(connection, http, head))
            if exchange.watcher is not None:
                await asyncio.wait([exchange.watcher])
            if not (http.our_state is http.their_state is h11.DONE):
                return
            http.start_next_cycle()
