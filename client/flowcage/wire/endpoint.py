"""A gRPC server for one runner, which nobody else can reach."""

import asyncio
import logging
import os
import tempfile
import threading
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path
from typing import Any, TypeAlias, cast
from urllib.parse import quote

import anyio
import grpc

from flowcage.sandbox.descriptors import require_descriptors
from flowcage.seam.limits import MIB
from flowcage.wire.generated import runner_pb2 as pb

_SERVICE = pb.DESCRIPTOR.services_by_name["Dispatcher"]
METHOD = f"/{_SERVICE.full_name}/{_SERVICE.methods[0].name}"
WINDOW_BYTES = 2 * MIB
# The whole path of a Unix socket has about 100 bytes.
_LONGEST_PARENT = 80
_OPTIONS = (
    ("grpc.max_receive_message_length", pb.FRAME_BYTES),
    ("grpc.max_send_message_length", -1),
    # Two, so that a second stream reaches us and is reported, not just reset.
    ("grpc.max_concurrent_streams", 2),
    # No compression: a small frame could inflate to any size.
    ("grpc.compression_enabled_algorithms_bitset", 1),
    # A fixed window, so that what gRPC buffers for a runner has a known bound.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", WINDOW_BYTES),
    # A busy script cannot answer gRPC's own pings. The session has its own, and its own deadlines.
    ("grpc.keepalive_time_ms", 2**31 - 1),
    ("grpc.http2.settings_timeout", 2**31 - 1),
    ("grpc.enable_channelz", 0),
)

_FORK_SUPPORT = "GRPC_ENABLE_FORK_SUPPORT"
_making_a_server = threading.Lock()
_grpc_has_started = threading.Event()

Stream: TypeAlias = "grpc.aio.ServicerContext[bytes, bytes]"
OnStream = Callable[[str, Stream], Awaitable[None]]


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """grpcio wakes every event loop for each event. Older releases let the loops that lose the race log an error."""
    lost_a_race = isinstance(record.exc_info, tuple) and record.exc_info[0] is BlockingIOError
    return not (lost_a_race and "PollerCompletionQueue._handle_events" in str(record.msg))


logging.getLogger("asyncio").addFilter(_is_worth_logging)


def _new_server(service: grpc.GenericRpcHandler) -> grpc.aio.Server:
    """gRPC's fork handlers print warnings wherever `subprocess` forks, and serve only a child that goes on using gRPC.

    It reads its settings once, for the first server, so the program's children need not inherit ours.
    """
    with _making_a_server, ExitStack() as stack:
        if not _grpc_has_started.is_set() and _FORK_SUPPORT not in os.environ:
            os.environ[_FORK_SUPPORT] = "0"
            stack.callback(os.environ.pop, _FORK_SUPPORT, None)
        server = grpc.aio.server(handlers=[service], options=_OPTIONS)
        _grpc_has_started.set()
        return server


def _socket_parent() -> str:
    folder = tempfile.gettempdir()
    return folder if len(os.fsencode(folder)) <= _LONGEST_PARENT else "/tmp"


class _AnyMethod(grpc.GenericRpcHandler):
    def __init__(self, on_stream: OnStream) -> None:
        self._on_stream = on_stream
        self.handlers: set[asyncio.Task[Any]] = set()

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> "grpc.RpcMethodHandler[Any, Any]":
        async def handle(_: object, stream: Stream) -> None:
            task = cast("asyncio.Task[Any]", asyncio.current_task())
            self.handlers.add(task)
            task.add_done_callback(self.handlers.discard)
            await self._on_stream(handler_call_details.method, stream)

        return grpc.stream_stream_rpc_method_handler(handle)


@asynccontextmanager
async def open_endpoint(on_stream: OnStream) -> AsyncIterator[tuple[asyncio.StreamReader, asyncio.StreamWriter]]:
    """Yield the only connection that the server will ever have.

    grpcio cannot serve an existing pipe, hence the socket. Its path is gone as soon as we are connected.
    """
    service = _AnyMethod(on_stream)
    require_descriptors()
    server = _new_server(service)
    try:
        with tempfile.TemporaryDirectory(prefix="flowcage-", dir=_socket_parent()) as folder:
            path = Path(folder, "s")
            server.add_insecure_port(f"unix:{quote(os.fsencode(path))}")
            await server.start()
            require_descriptors()
            reader, writer = await asyncio.open_unix_connection(path)
        try:
            yield reader, writer
        finally:
            writer.transport.abort()
    finally:
        with anyio.CancelScope(shield=True):
            await server.stop(None)
            # stop() can return with a stream's last operations in flight, and the loop may be about to close.
            if service.handlers:
                await asyncio.wait(service.handlers)
