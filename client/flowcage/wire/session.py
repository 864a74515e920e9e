"""The host's end of one runner's stream."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from contextlib import suppress

import anyio
import grpc

from flowcage.sandbox.base import Box
from flowcage.seam.errors import ErrorCode, WorkflowError, unavailable
from flowcage.seam.limits import MIB, Limits, stall_seconds
from flowcage.seam.text import one_line
from flowcage.wire.endpoint import METHOD, WINDOW_BYTES, Stream, open_endpoint
from flowcage.wire.frames import FrameReader, FrameWriter, Received, Reply, violation
from flowcage.wire.generated import runner_pb2 as pb

_BACKLOG_BYTES = 4 * MIB
# gRPC buffers a whole message before it looks at its size, so the relay has to count for it.
_UNDELIVERED_BYTES = pb.FRAME_BYTES + 2 * WINDOW_BYTES
_FRAME_OVERHEAD = 1024
_HEARTBEAT_SECONDS = 15.0
_FAREWELL_SECONDS = 0.005
_LINGER_SECONDS = 0.005
_CPU_SAMPLE_SECONDS = 3.0
_CPU_SLACK_SECONDS = 2
_BUSY_CORE_SHARE = 0.005

Receiver = Callable[[list[Received]], Awaitable[None]]


async def _expect_nothing(items: list[Received]) -> None:
    raise violation(f"it sent '{items[0][0]}' out of turn")


class Session:
    """Relays a box's bytes to a gRPC server of its own. One task reads the stream, and one writes it."""

    def __init__(self, limits: Limits) -> None:
        loop = asyncio.get_running_loop()
        self.receiver: Receiver = _expect_nothing
        """Gets each frame's items. A `WorkflowError` from it ends the session."""
        self.ended: asyncio.Future[WorkflowError | None] = loop.create_future()
        """Why the session ended, or `None` if we closed it."""
        self.removed: asyncio.Future[None] = loop.create_future()
        """Done once nothing is left of the box."""
        self._limits = limits
        self._stream: asyncio.Future[Stream] = loop.create_future()
        self._reader = FrameReader(limits.max_value_bytes, limits.max_log_bytes)
        self._writer = FrameWriter()
        self._has_items = asyncio.Event()
        self._has_room = asyncio.Event()
        self._pings: dict[int, asyncio.Future[None]] = {}
        self._undelivered = 0

    def send(self, item: pb.HostItem, text: str = "") -> None:
        self._writer.add(item, text)
        self._has_items.set()

    def reply(self, reply: Reply, text: str, *, linger: bool) -> None:
        """With `linger`, it waits a moment for others to share its frame, which costs as much as ten calls."""
        if not linger:
            self._has_items.set()
        elif not self._writer.backlog:
            asyncio.get_running_loop().call_later(_LINGER_SECONDS, self._has_items.set)
        self._writer.add_reply(reply, text)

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
        self.send(pb.HostItem(ping=pb.Ping(nonce=nonce)))
        return self._pings[nonce]

    def warm_up(self) -> None:
        """Use idle time to run the runner's code once, both ends of the stream included."""
        self.send(pb.HostItem(rehearse=pb.Empty()))
        self.ping()

    def close(self, error: WorkflowError | None = None) -> None:
        if not self.ended.done():
            self.ended.set_result(error)

    def cancel(self) -> None:
        """Close, but tell the runner first: if it is idle, that stops it even when the kill cannot get through."""
        self._writer = FrameWriter()
        self.send(pb.HostItem(cancel=pb.Empty()))
        asyncio.get_running_loop().call_later(_FAREWELL_SECONDS, self.close)

    async def serve(self, box: Box, on_ready: Callable[[], None]) -> None:
        """Run until the session has ended. The caller owns the box."""
        async with open_endpoint(self._accept) as (from_server, to_server), anyio.create_task_group() as tasks:
            tasks.start_soon(self._guarded, self._relay_up, box, to_server)
            tasks.start_soon(self._guarded, self._relay_down, from_server, box)
            tasks.start_soon(self._guarded, self._watch, box)
            tasks.start_soon(self._guarded, self._read_frames, box, on_ready)
            tasks.start_soon(self._guarded, self._write_frames)
            await asyncio.shield(self.ended)
            tasks.cancel_scope.cancel()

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

    async def _relay_up(self, box: Box, to_server: asyncio.StreamWriter) -> None:
        while data := await box.read():
            self._undelivered += len(data)
            if self._undelivered > _UNDELIVERED_BYTES:
                raise violation(f"it sent a frame of over {pb.FRAME_BYTES} bytes, or a flood that is not frames")
            to_server.write(data)
            # If gRPC has hung up, the other direction reports it.
            with suppress(OSError):
                await to_server.drain()
        raise await box.diagnose() or WorkflowError(ErrorCode.SANDBOX_DIED, "the connection to the sandbox was lost")

    async def _relay_down(self, from_server: asyncio.StreamReader, box: Box) -> None:
        with suppress(OSError):
            while data := await from_server.read(MIB):
                # If the runner is gone, the other direction finds out why.
                with suppress(OSError):
                    await box.write(data)
        raise violation("what it sent is not gRPC")

    async def _read_frames(self, box: Box, on_ready: Callable[[], None]) -> None:
        stream = await asyncio.shield(self._stream)
        await box.seal()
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
            await self._dispatch(self._reader.read(frame))
            await self.wait_for_room()
        raise violation("its stream ended without a result, or held a frame that gRPC refused")

    async def _dispatch(self, received: list[Received]) -> None:
        items = [entry for entry in received if entry[0] != "pong"]
        if items:
            await self.receiver(items)
        if len(items) == len(received):
            return
        for nonce in (item.pong.nonce for kind, item, _ in received if kind == "pong"):
            if nonce not in self._pings:
                raise violation("it answered a ping that was never sent")
            if not (answered := self._pings.pop(nonce)).done():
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

    async def _watch(self, box: Box) -> None:
        """End a session that stalls. The pings also keep idle connections open through proxies."""
        patience = stall_seconds(self._limits)
        beat = min(_HEARTBEAT_SECONDS, patience / 4)
        answer: asyncio.Future[Stream] | asyncio.Future[None] = self._stream
        silence = 0.0
        # Counted in beats, not by the clock: time in which our own loop was blocked is not the runner's fault.
        while silence < patience or await self._still_computing(box) or answer.done():
            await asyncio.sleep(beat)
            silence += beat
            if answer.done():
                answer, silence = self.ping(), 0.0
        raise await box.diagnose() or violation(
            f"it did not answer for {patience:g} s; if the machine is only overloaded, raise stall_timeout_ms"
        )

    async def _still_computing(self, box: Box) -> bool:
        """On a crowded machine `cpu_seconds` can outlast the default patience. A timeout that was set is final."""
        if self._limits.stall_timeout_ms is not None:
            return False
        before = await box.cpu_time()
        await asyncio.sleep(_CPU_SAMPLE_SECONDS)
        after = await box.cpu_time()
        # The kernel's limit is per process, so it would not end a runner that can start new ones.
        within_limit = after <= self._limits.cpu_seconds + _CPU_SLACK_SECONDS
        return within_limit and after - before >= _BUSY_CORE_SHARE * _CPU_SAMPLE_SECONDS
