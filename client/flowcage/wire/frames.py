"""Frames to messages and back. No I/O.

`json_format` is pure Python and took half of the host's time per call. Our messages hold only strings, numbers,
lists and messages, for which the canonical JSON is the fields themselves; a test holds both directions to that.
"""

import json
from collections import deque
from collections.abc import Callable
from typing import Any

from google.protobuf.message import Message

from flowcage.seam.errors import WorkflowError
from flowcage.seam.limits import MIB
from flowcage.seam.text import one_line
from flowcage.seam.values import measure, too_large
from flowcage.wire import messages as m
from flowcage.wire.generated import runner_pb2 as pb
from flowcage.wire.messages import violation

_FRAME_VALUES = pb.FRAME_ITEMS * (pb.CLOCK_NUMBERS + 16)
_FRAME_DEPTH = 6
_PART_LENGTH = MIB // 4
_ITEM_OVERHEAD = 256
# On average. No cap counts parts, and each costs the host far more than it costs a runner.
_LEAST_PART_BYTES = 1 << 14
_FIELD_NAMES = {
    field.json_name: field.name
    for message in pb.DESCRIPTOR.message_types_by_name.values()
    for field in message.fields
    if field.json_name != field.name
}


class FrameReader:
    """Parses a runner's frames, trusting nothing in them, and joins the parts of long texts."""

    def __init__(self, max_value_bytes: int, max_log_bytes: int) -> None:
        self._max_value_bytes = max_value_bytes
        self._longest = max(max_value_bytes, max_log_bytes, 4 * pb.ERROR_LENGTH)
        self._parts = bytearray()
        self._part_count = 0

    @property
    def unfinished_bytes(self) -> int:
        return len(self._parts)

    def read(self, frame: bytes) -> list[m.RunnerMessage]:
        received: list[m.RunnerMessage] = []
        for item in _parse(frame).items:
            kind, text = item.WhichOneof("kind"), item.text.encode()
            if kind is None or (kind == "part" and not text):
                raise violation("it sent an empty item")
            if len(self._parts) + len(text) > self._longest:
                raise too_large("a text from the sandbox", "max_value_bytes", self._max_value_bytes)
            if kind == "part":
                self._parts += text
                self._part_count += 1
                if self._part_count > 8 + len(self._parts) // _LEAST_PART_BYTES:
                    raise violation("it cut a text into too many parts")
                continue
            if self._parts:
                text, self._parts, self._part_count = b"".join((self._parts, text)), bytearray(), 0
            received.append(_READERS[kind](getattr(item, kind), text))
        return received


def _read_call(call: pb.Call, prompt: bytes) -> m.Call:
    fields = _given(call)
    request_id, label, phase = fields.pop("id", 0), fields.pop("label", None), fields.pop("phase", None)
    stall_ms, timeout_ms = fields.pop("stall_ms", None), fields.pop("timeout_ms", None)
    return m.Call(request_id, prompt, fields, label, phase, stall_ms, timeout_ms)


def _given(message: Message) -> dict[str, Any]:
    return {field.name: value for field, value in message.ListFields()}


_READERS: dict[str, Callable[[Any, bytes], m.RunnerMessage]] = {
    "prepared": lambda _, text: m.Prepared(text),
    "call": _read_call,
    "shell": lambda shell, text: m.Shell(**{"id": 0, **_given(shell)}, command=text),
    "tool": lambda tool, text: m.Tool(**{"id": 0, **_given(tool)}, arguments=text),
    "ask": lambda ask, text: m.Ask(**{"id": 0, **_given(ask)}, text=text),
    "sleep": lambda sleep, _: m.Sleep(sleep.id, sleep.ms),
    "unsleep": lambda sleep, _: m.Unsleep(sleep.id),
    "load": lambda load, text: m.Load(load.id, text, load.by_path),
    "phase": lambda _, text: m.Phase(text),
    "log": lambda _, text: m.Log(text),
    "surplus": lambda _, text: m.Surplus(text),
    "dropped": lambda dropped, text: m.Dropped(text, dropped.in_pipeline, dropped.index, dropped.stage),
    "clock": lambda turn, _: m.Clock(turn.key, list(turn.readings)),
    "taken": lambda taken, _: m.Taken(taken.id),
    "pong": lambda ping, _: m.Pong(ping.nonce),
    "completed": lambda completed, text: m.Completed(text, completed.nothing),
    "failed": lambda failed, text: m.Failed(text, failed.code, failed.limit, failed.request),
}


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
    """Holds the host's unsent messages, and packs them into frames of bounded size."""

    def __init__(self) -> None:
        self._items: deque[tuple[dict[str, Any], str]] = deque()
        self._offset = 0
        self.backlog = 0
        """Roughly how many bytes are waiting."""

    def add(self, message: m.HostMessage) -> None:
        item, text = _reply_item(message) if isinstance(message, m.Reply) else _item(message)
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


def _reply_item(reply: m.Reply) -> tuple[dict[str, Any], str]:
    """Written directly, since there is one for each call, and a detour through protobuf cost a tenth of it."""
    fields: dict[str, Any] = {"id": reply.id, "spent": reply.spent}
    if reply.turn:
        fields["turn"] = {"key": reply.turn, "readings": reply.readings}
    error = reply.answer
    if isinstance(error, WorkflowError):
        fields |= {"code": error.code, "refused": reply.refused, "limit": error.limit or ""}
    return {"offer" if isinstance(reply, m.Offer) else "reply": fields}, str(reply.answer)


def _item(message: m.Rehearse | m.Prepare | m.Go | m.Ping | m.Cancel) -> tuple[dict[str, Any], str]:
    match message:
        case m.Rehearse():
            return {"rehearse": {}}, ""
        case m.Cancel():
            return {"cancel": {}}, ""
        case m.Ping():
            return {"ping": {"nonce": message.nonce}}, ""
        case m.Prepare():
            limits = pb.RunnerLimits(**_namesakes(pb.RunnerLimits, message.limits))
            prepare = pb.Prepare(filename=message.filename, refuse_header=message.refuse_header, limits=limits)
            return {"prepare": _fields(prepare)}, message.script
        case m.Go():
            go = pb.Go(
                dialect=pb.Dialect(**_namesakes(pb.Dialect, message.dialect)),
                max_total_agents=message.max_total_agents,
                budget=message.budget,
                seed=message.seed,
                turn=pb.Turn(key=m.FIRST_TURN, readings=message.readings),
            )
            return {"go": _fields(go)}, message.args_json


def _namesakes(kind: type[Message], source: object) -> dict[str, Any]:
    return {name: getattr(source, name) for name in kind.DESCRIPTOR.fields_by_name}


def _fields(message: Message) -> dict[str, Any]:
    return {field.json_name: _fields(value) if field.message_type else value for field, value in message.ListFields()}


def _with_field_names(fields: dict[str, Any]) -> dict[str, Any]:
    if _FIELD_NAMES.keys().isdisjoint(fields):
        return fields
    return {_FIELD_NAMES.get(name, name): value for name, value in fields.items()}


_DECODER = json.JSONDecoder(object_hook=_with_field_names)
_ENCODER = json.JSONEncoder(separators=(",", ":"), default=list)
