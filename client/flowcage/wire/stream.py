"""The server's end of a connection that carries one gRPC stream. No I/O.

h2 speaks HTTP/2. On top of that, gRPC only puts a flag and a length before each message.
"""

import struct

from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.exceptions import H2Error
from h2.settings import SettingCodes

from flowcage.seam.errors import unavailable
from flowcage.seam.text import one_line
from flowcage.wire.generated import runner_pb2 as pb
from flowcage.wire.messages import violation

_SERVICE = pb.DESCRIPTOR.services_by_name["Dispatcher"]
METHOD = f"/{_SERVICE.full_name}/{_SERVICE.methods[0].name}"
_PREFIX = struct.Struct(">BI")
# What a runner may send ahead of the message that is being read.
_WINDOW_BYTES = 1 << 19
_HTTP2_FRAME_BYTES = 1 << 15
# HTTP/2's own frames are small and slow to parse, so a runner may send only this much that is not messages.
_MOST_OVERHEAD_BYTES = 2 * _HTTP2_FRAME_BYTES
_OVERHEAD_PER_MESSAGE = 128
_PARSED_AT_ONCE = 1 << 15


class GrpcStream:
    """`receive_data` and `next_message` raise the `WorkflowError` that must end the session."""

    def __init__(self) -> None:
        self._h2 = H2Connection(H2Configuration(client_side=False))
        self._id = 0
        self._has_ended = False
        self._received = bytearray()
        self._unacknowledged = 0
        self._overhead = 0
        self._unsent = memoryview(b"")
        self._acknowledgements = bytearray()
        self._h2.initiate_connection()
        self._h2.update_settings(
            {SettingCodes.INITIAL_WINDOW_SIZE: _WINDOW_BYTES, SettingCodes.MAX_FRAME_SIZE: _HTTP2_FRAME_BYTES}
        )
        self._h2.increment_flow_control_window(_WINDOW_BYTES)
        # A client may use the larger size in the very bytes that acknowledge it.
        self._h2.max_inbound_frame_size = _HTTP2_FRAME_BYTES

    @property
    def is_open(self) -> bool:
        return bool(self._id)

    @property
    def is_sending(self) -> bool:
        """Whether a part of the last message still waits for the runner's window."""
        return bool(self._unsent)

    @property
    def has_received_more(self) -> bool:
        """Whether `next_message` has anything to do."""
        return bool(self._received) or self._has_ended or self._unacknowledged > _WINDOW_BYTES // 4

    @property
    def has_data_to_send(self) -> bool:
        return bool(self._acknowledgements or self._unsent)

    def receive_data(self, data: bytes) -> None:
        for start in range(0, len(data), _PARSED_AT_ONCE):
            piece = data[start : start + _PARSED_AT_ONCE]
            self._overhead += len(piece)
            try:
                for event in self._h2.receive_data(piece):
                    self._handle(event)
            # The parsers of headers let a few of Python's own errors through.
            except (H2Error, ValueError) as error:
                raise violation(f"what it sent is not gRPC ({one_line(str(error))})") from None
            self._acknowledgements += self._h2.data_to_send()
            if max(self._overhead, len(self._acknowledgements)) > _MOST_OVERHEAD_BYTES:
                raise violation("it sent a flood that is not frames")

    def next_message(self) -> bytes | None:
        """`None` until a whole one has come. Only asking for a message that is not whole lets the runner send more."""
        received = self._received
        if len(received) >= _PREFIX.size:
            is_compressed, size = _PREFIX.unpack_from(received)
            # A small compressed frame could inflate to any size.
            if is_compressed or size > pb.FRAME_BYTES:
                raise violation(f"it sent a frame that is compressed, or of over {pb.FRAME_BYTES} bytes")
            if len(received) >= (end := _PREFIX.size + size):
                message = bytes(received[_PREFIX.size : end])
                del received[:end]
                self._allow_overhead(size)
                return message
        if self._has_ended:
            raise violation("its stream ended without a result")
        if self._unacknowledged:
            self._h2.acknowledge_received_data(self._unacknowledged, self._id)
            self._acknowledgements += self._h2.data_to_send()
            self._unacknowledged = 0
        return None

    def send(self, message: bytes) -> None:
        """Not while it `is_sending`."""
        self._unsent = memoryview(_PREFIX.pack(0, len(message)) + message)
        self._allow_overhead(len(message))

    def data_to_send(self) -> bytes:
        h2 = self._h2
        while self._unsent and not self._has_ended:
            size = min(h2.local_flow_control_window(self._id), h2.max_outbound_frame_size)
            if size <= 0:
                break
            h2.send_data(self._id, self._unsent[:size])
            self._unsent = self._unsent[size:] or memoryview(b"")
        data = b"".join((self._acknowledgements, h2.data_to_send()))
        self._acknowledgements.clear()
        return data

    def _allow_overhead(self, message_size: int) -> None:
        # Not reset, or one small message now and then would pay for any flood.
        self._overhead = max(0, self._overhead - _OVERHEAD_PER_MESSAGE - message_size // 256)

    def _handle(self, event: events.Event) -> None:
        if isinstance(event, events.DataReceived):
            self._received += event.data
            self._unacknowledged += event.flow_controlled_length
            self._overhead = max(0, self._overhead - len(event.data))
        elif isinstance(event, events.RequestReceived):
            self._accept(event)
        elif isinstance(event, events.StreamEnded | events.StreamReset | events.ConnectionTerminated):
            self._has_ended = True

    def _accept(self, request: events.RequestReceived) -> None:
        headers = {header[0]: header[1] for header in request.headers}
        method, version = headers.get(b":path", b"").decode(), headers.get(b"flowcage-protocol", b"unknown").decode()
        if self._id:
            raise violation("it opened a second stream")
        if method != METHOD:
            raise violation(f"it called the unknown method {one_line(method)}")
        if version != str(pb.VERSION):
            raise unavailable(
                f"the runner speaks protocol version {one_line(version, 20)} and this flowcage speaks version "
                f"{pb.VERSION}; build a matching image with `flowcage image build`"
            )
        self._id = request.stream_id
        self._h2.send_headers(self._id, [(":status", "200"), ("content-type", "application/grpc+json")])
