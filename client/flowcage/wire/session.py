"""The host's end of one runner's stream."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from contextlib import suppress

import anyio

from flowcage.sandbox.base import SandboxInstance
from flowcage.seam.clock import Clock
from flowcage.seam.errors import ErrorCode, WorkflowError
from flowcage.seam.limits import MIB, Limits
from flowcage.wire import messages as m
from flowcage.wire.frames import FrameReader, FrameWriter
from flowcage.wire.protocol import Protocol, State
from flowcage.wire.stream import GrpcStream
from flowcage.wire.watchdog import watch

_BACKLOG_BYTES = 4 * MIB
_CANCEL_SECONDS = 0.005
_LINGER_SECONDS = 0.005


class Session:
    """Serves gRPC on an instance's stdin and stdout. One task reads them, and one writes."""

    def __init__(self, limits: Limits, clock: Clock) -> None:
        self._loop = loop = asyncio.get_running_loop()
        self.ended: asyncio.Future[WorkflowError | None] = loop.create_future()
        """Why the session ended, or `None` if we closed it."""
        self.removed: asyncio.Future[None] = loop.create_future()
        """Done once nothing is left of the instance."""
        self.pid: int | None = None
        """Of the instance, if that shares this process's memory."""
        self.is_held_up = False
        """Set while the run waits for its store or for memory. Frames are left unread, which is not silence."""
        self.sent = 0
        """How many messages it has sent, apart from pings."""
        self._limits = limits
        self._clock = clock
        self._protocol = Protocol()
        self._batch: asyncio.Future[list[m.RunnerMessage]] = loop.create_future()
        self._pongs_behind_batch: list[m.Pong] = []
        self._stream = GrpcStream()
        self._connected: asyncio.Future[None] = loop.create_future()
        self._reader = FrameReader(limits.max_value_bytes, limits.max_log_bytes)
        self._writer = FrameWriter()
        self._are_items_due = False
        self._may_write = asyncio.Event()
        self._has_room = asyncio.Event()
        self._pings: dict[int, asyncio.Future[None]] = {}

    def send(self, message: m.HostMessage, *, linger: bool = False) -> None:
        """With `linger`, it waits a moment for others to share its frame, which costs as much as ten calls."""
        self._protocol.send(message)
        self.sent += not isinstance(message, m.Ping)
        if not linger:
            self._send_items()
        elif not self._writer.backlog:
            self._loop.call_later(_LINGER_SECONDS, self._send_items)
        self._writer.add(message)

    def receive(self) -> asyncio.Future[list[m.RunnerMessage]]:
        """The next frame's messages, which never come once the session has `ended`. Nothing is read until `handled`."""
        return self._batch

    def handled(self) -> None:
        self._batch = self._loop.create_future()
        self._note_pongs()
        if self._stream.has_received_more:
            # Not at once, so that other runs get their turn.
            self._loop.call_soon(self._hand_over)

    @property
    def unfinished_bytes(self) -> int:
        """Of a long text that is still arriving. Each of its parts gives a running script's run an empty batch."""
        return self._reader.unfinished_bytes

    @property
    def has_open_requests(self) -> bool:
        return bool(self._protocol.open_requests)

    @property
    def congested(self) -> bool:
        return self._writer.backlog > _BACKLOG_BYTES and not self.ended.done()

    async def wait_for_room(self) -> None:
        while self.congested:
            self._has_room.clear()
            await self._has_room.wait()

    def ping(self) -> asyncio.Future[None]:
        """Done once the runner has acted on all that was sent before, and we on all that it answered."""
        # Unguessable, so that a runner must read to answer.
        nonce = secrets.randbits(32)
        self._pings[nonce] = self._loop.create_future()
        self.send(m.Ping(nonce))
        return self._pings[nonce]

    def warm_up(self) -> None:
        """Use idle time to run the runner's code once, both ends of the stream included."""
        self.send(m.Rehearse())
        self.ping()

    def close(self, error: WorkflowError | None = None) -> None:
        if not self.ended.done():
            self.ended.set_result(error)
            self._has_room.set()
            if self._batch.done():
                # It may hold a long result.
                self._batch = self._loop.create_future()

    def cancel(self) -> None:
        """Close, but tell the runner first: if it is idle, that stops it even when the kill cannot get through."""
        self._writer = FrameWriter()
        self.send(m.Cancel())
        self._loop.call_later(_CANCEL_SECONDS, self.close)

    async def serve(self, instance: SandboxInstance, on_ready: Callable[[], None]) -> None:
        """Run until the session has ended. The caller owns the instance."""
        self.pid = instance.pid
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._guarded, self._read, instance, on_ready)
            tasks.start_soon(self._guarded, self._write, instance)
            tasks.start_soon(self._guarded, self._watch, instance)
            await asyncio.shield(self.ended)
            tasks.cancel_scope.cancel()

    async def _watch(self, instance: SandboxInstance) -> None:
        await watch(
            instance,
            self._limits,
            self._clock,
            self._connected,
            self.ping,
            lambda: self.sent,
            lambda: self.is_held_up,
        )

    async def _guarded(self, work: Callable[..., Awaitable[None]], *arguments: object) -> None:
        try:
            await work(*arguments)
        except WorkflowError as error:
            self.close(error)

    async def _read(self, instance: SandboxInstance, on_ready: Callable[[], None]) -> None:
        """It never stops reading, since a runner that cannot write does not read either. HTTP/2 holds that back."""
        while data := await instance.read():
            self._stream.receive_data(data)
            if self._stream.is_open and not self._connected.done():
                self._connected.set_result(None)
                await instance.seal()
                on_ready()
            self._hand_over()
        raise await instance.diagnose() or WorkflowError(
            ErrorCode.SANDBOX_DIED, "the connection to the sandbox was lost"
        )

    def _hand_over(self) -> None:
        """Parses frames, up to the first that has something for the run."""
        try:
            while not (self._batch.done() or self.congested or self.ended.done()):
                frame = self._stream.next_message()
                if frame is None:
                    break
                batch: list[m.RunnerMessage] = []
                for message in self._reader.read(frame):
                    self._protocol.receive(message)
                    if isinstance(message, m.Pong):
                        self._pongs_behind_batch.append(message)
                    else:
                        batch.append(message)
                if batch or (self.unfinished_bytes and self._protocol.state is State.RUNNING):
                    self._batch.set_result(batch)
                else:
                    self._note_pongs()
        except WorkflowError as error:
            self.close(error)
        if self._stream.has_data_to_send:
            self._may_write.set()

    def _note_pongs(self) -> None:
        while self._pongs_behind_batch:
            answered = self._pings.pop(self._pongs_behind_batch.pop(0).nonce)
            if not answered.done():
                answered.set_result(None)

    def _send_items(self) -> None:
        self._are_items_due = True
        self._may_write.set()

    async def _write(self, instance: SandboxInstance) -> None:
        stream = self._stream
        while True:
            was_congested = self.congested
            if self._are_items_due and self._writer.backlog and stream.is_open and not stream.is_sending:
                stream.send(self._writer.next_frame())
            self._are_items_due &= self._writer.backlog > 0
            if data := stream.data_to_send():
                # If the runner is gone, the reader finds out why.
                with suppress(OSError):
                    await instance.write(data)
            if was_congested and not self.congested:
                self._has_room.set()
                self._hand_over()
            if not (data and (self._are_items_due or stream.is_sending)):
                await self._may_write.wait()
                self._may_write.clear()
