"""Frames to items and back. No I/O.

`json_format` is pure Python and took half of the host's time per call. Our messages hold only strings, numbers,
lists and messages, for which the canonical JSON is the fields themselves; a test holds both directions to that.
"""

import json
from collections import deque
from collections.abc import Sequence
from typing import Any, TypedDict

from google.protobuf.message import Message

from flowcage.seam.errors import ErrorCode, WorkflowError
from flowcage.seam.limits import MIB
from flowcage.seam.text import one_line
from flowcage.seam.values import measure, too_large
from flowcage.wire.generated import runner_pb2 as pb

_FRAME_VALUES = pb.FRAME_ITEMS * (pb.CLOCK_NUMBERS + 16)
_FRAME_DEPTH = 6
_PART_LENGTH = MIB // 4
_ITEM_OVERHEAD = 256
_FIELD_NAMES = {
    field.json_name: field.name
    for message in pb.DESCRIPTOR.message_types_by_name.values()
    for field in message.fields
    if field.json_name != field.name
}

Received = tuple[str, pb.RunnerItem, bytes]
"""An item's kind, the item, and its whole text as UTF-8."""


class Turn(TypedDict, total=False):
    key: str
    readings: Sequence[float]


class Reply(TypedDict, total=False):
    """`pb.Reply` as its JSON. There is one per call, and a detour through the message cost a tenth of the call."""

    id: int
    code: str
    refused: bool
    spent: int
    turn: Turn


def violation(what: str) -> WorkflowError:
    return WorkflowError(ErrorCode.PROTOCOL_VIOLATION, f"the sandbox broke the protocol and was stopped: {what}")


class FrameReader:
    """Parses a runner's frames, trusting nothing in them, and joins the parts of long texts."""

    def __init__(self, max_value_bytes: int, max_log_bytes: int) -> None:
        self._max_value_bytes = max_value_bytes
        self._longest = max(max_value_bytes, max_log_bytes, 4 * pb.ERROR_LENGTH)
        self._parts = bytearray()
        self._finished = False

    def read(self, frame: bytes) -> list[Received]:
        received: list[Received] = []
        for item in _parse(frame).items:
            kind, text = item.WhichOneof("kind"), item.text.encode()
            if self._finished:
                raise violation("it went on after its result")
            if kind is None or (kind == "part" and not text):
                raise violation("it sent an empty item")
            if len(self._parts) + len(text) > self._longest:
                raise too_large("a text from the sandbox", "max_value_bytes", self._max_value_bytes)
            if kind == "part":
                self._parts += text
                continue
            if self._parts:
                text, self._parts = b"".join((self._parts, text)), bytearray()
            self._finished = kind in ("completed", "failed")
            received.append((kind, item, text))
        return received


def _parse(frame: bytes) -> pb.RunnerFrame:
    if len(frame) > 512:
        values, depth = measure(frame, _FRAME_VALUES)
        if values > _FRAME_VALUES or depth > _FRAME_DEPTH:
            raise violation("it sent a frame with too many values")
    try:
        data = _DECODER.decode(frame.decode())
        if not 0 < len(data["items"]) <= pb.FRAME_ITEMS:
            raise ValueError(f"a frame holds 1 to {pb.FRAME_ITEMS} items")
        return pb.RunnerFrame(**data)
    # The parsers meet hostile input with many kinds of exception, and all mean the same here.
    except Exception as error:
        raise violation(f"it sent a malformed frame ({one_line(str(error))})") from None


class FrameWriter:
    """Holds the host's unsent items, and packs them into frames of bounded size."""

    def __init__(self) -> None:
        self._items: deque[tuple[dict[str, Any], str]] = deque()
        self._offset = 0
        self.backlog = 0
        """Roughly how many bytes are waiting."""

    def add(self, item: pb.HostItem, text: str) -> None:
        # Converted now, since a message takes a kilobyte for as long as it waits.
        self._append(_fields(item), text)

    def add_reply(self, reply: Reply, text: str) -> None:
        self._append({"reply": reply}, text)

    def _append(self, item: dict[str, Any], text: str) -> None:
        self._items.append((item, text))
        self.backlog += len(text) + _ITEM_OVERHEAD

    def next_frame(self) -> bytes:
        items: list[dict[str, object]] = []
        size = 0
        while self._items and size < _PART_LENGTH:
            item, text = self._items[0]
            piece = text[self._offset : self._offset + _PART_LENGTH]
            self._offset += len(piece)
            size += len(piece)
            if self._offset < len(text):
                item = {"part": {}}
            else:
                self._items.popleft()
                self._offset = 0
                size += _ITEM_OVERHEAD
            items.append({**item, "text": piece})
        self.backlog -= size
        return _ENCODER.encode({"items": items}).encode()


def _fields(message: Message) -> dict[str, Any]:
    return {field.json_name: _fields(value) if field.message_type else value for field, value in message.ListFields()}


def _with_field_names(fields: dict[str, Any]) -> dict[str, Any]:
    if _FIELD_NAMES.keys().isdisjoint(fields):
        return fields
    return {_FIELD_NAMES.get(name, name): value for name, value in fields.items()}


_DECODER = json.JSONDecoder(object_hook=_with_field_names)
_ENCODER = json.JSONEncoder(separators=(",", ":"), default=list)
