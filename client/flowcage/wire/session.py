"""The host's end of one runner's stream."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from contextlib import suppress

import anyio
import grpc

from flowcage.sandbox.base import SandboxInstance
from flowcage.seam.clock import Clock
from flowcage.seam.errors import ErrorCode, WorkflowError, unavailable
from flowcage.seam.limits import MIB, Limits
from flowcage.seam.text import one_line
from flowcage.wire import messages as m
from flowcage.wire.endpoint import METHOD, WINDOW_BYTES, Stream, open_endpoint
from flowcage.wire.frames import FrameReader, FrameWriter
from flowcage.wire.generated import runner_pb2 as pb
from flowcage.wire.messages import violation
from flowcage.wire.protocol import Protocol
from flowcage.wire.watchdog import watch

_BACKLOG_BYTES = 4 * MIB
# gRPC buffers a whole message before it looks at its size, so the relay has to count for it.
_UNDELIVERED_BYTES = pb.FRAME_BYTES + 2 * WINDOW_BYTES
_FRAME_OVERHEAD = 1024
_CANCEL_SECONDS = 0.005
_LINGER_SECONDS = 0.005


class Session:
    """Relays an instance's bytes to a gRPC server of its own. One task reads the stream, and one writes it."""

    def __init__(self, limits: Limits, clock: Clock) -> None:
        loop = asyncio.get_running_loop()
        self.ended: asyncio.Future[WorkflowError | None] = loop.create_future()
        """Why the session ended, or `None` if we closed it."""
        self.removed: asyncio.Future[None] = loop.create_future()
        """Done once nothing is left of the instance."""
        self.sent = 0
        """How many messages it has sent, apart from pings."""
        self._limits = limits
        self._clock = clock
        self._protocol = Protocol()
        self._batch: asyncio.Future[list[m.RunnerMessage]] = loop.create_future()
        self._handled = asyncio.Event()
        self._stream: asyncio.Future[Stream] = loop.create_future()
        self._reader = FrameReader(limits.max_value_bytes, limits.max_log_bytes)
        self._writer = FrameWriter()
        self._has_items = asyncio.Event()
        self._has_room = asyncio.Event()
        self._pings: dict[int, asyncio.Future[None]] = {}
        self._undelivered = 0

    def send(self, message: m.HostMessage, *, linger: bool = False) -> None:
        """With `linger`, it waits a moment for others to share its frame, which costs as much as ten calls."""
        self._protocol.send(message)
        self.sent += not isinstance(message, m.Ping)
        if not linger:
            self._has_items.set()
        elif not self._writer.backlog:
            asyncio.get_running_loop().call_later(_LINGER_SECONDS, self._has_items.set)
        self._writer.add(message)

    def receive(self) -> asyncio.Future[list[m.RunnerMessage]]:
        """The next frame's messages, which never come once the session has `ended`. Nothing is read until `handled`."""
        return self._batch

    def handled(self) -> None:
        self._batch = asyncio.get_running_loop().create_future()
        self._handled.set()

    @property
    def has_open_requests(self) -> bool:
        return bool(self._protocol.open_requests)

    @property
    def congested(self) -> bool:
        return self._writer.backlog > _BACKLOG_BYTES

    async def wait_for_room(self) -> None:
        while self.congested:
            self._has_room.clear()
            await self._has_room.wait()

    def ping(self) -> asyncio.Future[None]:
        """Done once the runner has acted on all that was sent before, and we on all that it answered."""
        # Unguessable, so that a runner must read to answer.
        nonce = secrets.randbits(32)
        self._pings[nonce] = asyncio.get_running_loop().create_future()
        self.send(m.Ping(nonce))
        return self._pings[nonce]

    def warm_up(self) -> None:
        """Use idle time to run the runner's code once, both ends of the stream included."""
        self.send(m.Rehearse())
        self.ping()

    def close(self, error: WorkflowError | None = None) -> None:
        if not self.ended.done():
            self.ended.set_result(error)

    def cancel(self) -> None:
        """Close, but tell the runner first: if it is idle, that stops it even when the kill cannot get through."""
        self._writer = FrameWriter()
        self.send(m.Cancel())
        asyncio.get_running_loop().call_later(_CANCEL_SECONDS, self.close)

    async def serve(self, instance: SandboxInstance, on_ready: Callable[[], None]) -> None:
        """Run until the session has ended. The caller owns the instance."""
        async with open_endpoint(self._accept) as (from_server, to_server), anyio.create_task_group() as tasks:
            tasks.start_soon(self._guarded, self._relay_up, instance, to_server)
            tasks.start_soon(self._guarded, self._relay_down, from_server, instance)
            tasks.start_soon(self._guarded, self._watch, instance)
            tasks.start_soon(self._guarded, self._read_frames, instance, on_ready)
            tasks.start_soon(self._guarded, self._write_frames)
            await asyncio.shield(self.ended)
            tasks.cancel_scope.cancel()

    async def _watch(self, instance: SandboxInstance) -> None:
        await watch(instance, self._limits, self._clock, self._stream, self.ping, lambda: self.sent)

    async def _guarded(self, work: Callable[..., Awaitable[None]], *arguments: object) -> None:
        try:
            await work(*arguments)
        except WorkflowError as error:
            self.close(error)

    async def _accept(self, method: str, stream: Stream) -> None:
        version = dict(stream.invocation_metadata() or ()).get("flowcage-protocol", "unknown")
        if self._stream.done():
            self.close(violation("it opened a second stream"))
        elif method != METHOD:
            self.close(violation(f"it called the unknown method {one_line(method)}"))
        elif version != str(pb.VERSION):
            message = (
                f"the runner speaks protocol version {one_line(str(version), 20)} and this flowcage speaks version "
                f"{pb.VERSION}; build a matching image with `flowcage image build`"
            )
            self.close(unavailable(message))
        else:
            self._stream.set_result(stream)
        await asyncio.shield(self.ended)

    async def _relay_up(self, instance: SandboxInstance, to_server: asyncio.StreamWriter) -> None:
        while data := await instance.read():
            self._undelivered += len(data)
            if self._undelivered > _UNDELIVERED_BYTES:
                raise violation(f"it sent a frame of over {pb.FRAME_BYTES} bytes, or a flood that is not frames")
            to_server.write(data)
            # If gRPC has hung up, the other direction reports it.
            with suppress(OSError):
                await to_server.drain()
        raise await instance.diagnose() or WorkflowError(
            ErrorCode.SANDBOX_DIED, "the connection to the sandbox was lost"
        )

    async def _relay_down(self, from_server: asyncio.StreamReader, instance: SandboxInstance) -> None:
        with suppress(OSError):
            while data := await from_server.read(MIB):
                # If the runner is gone, the other direction finds out why.
                with suppress(OSError):
                    await instance.write(data)
        raise violation("what it sent is not gRPC")

    async def _read_frames(self, instance: SandboxInstance, on_ready: Callable[[], None]) -> None:
        stream = await asyncio.shield(self._stream)
        await instance.seal()
        on_ready()
        while True:
            try:
                frame = await stream.read()
            except grpc.aio.BaseError:
                break
            if not isinstance(frame, bytes):
                break
            # Not reset, or one small frame now and then would pay for any flood of HTTP/2's own frames.
            self._undelivered = max(0, self._undelivered - 2 * len(frame) - _FRAME_OVERHEAD)
            await self._hand_over(self._reader.read(frame))
            await self.wait_for_room()
        raise violation("its stream ended without a result, or held a frame that gRPC refused")

    async def _hand_over(self, received: list[m.RunnerMessage]) -> None:
        for message in received:
            self._protocol.receive(message)
        batch: list[m.RunnerMessage] = [message for message in received if not isinstance(message, m.Pong)]
        if batch and not self._batch.done():
            self._handled.clear()
            self._batch.set_result(batch)
            await self._handled.wait()
        for message in received:
            if isinstance(message, m.Pong):
                answered = self._pings.pop(message.nonce)
                if not answered.done():
                    answered.set_result(None)

    async def _write_frames(self) -> None:
        stream = await asyncio.shield(self._stream)
        # If the stream is broken, the reader reports it.
        with suppress(grpc.aio.BaseError):
            while await self._has_items.wait():
                frame = self._writer.next_frame() if self._writer.backlog else None
                if not self._writer.backlog:
                    self._has_items.clear()
                if frame is not None:
                    await stream.write(frame)
                    self._has_room.set()
