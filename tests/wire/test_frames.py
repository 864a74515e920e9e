"""Frames are protobuf's canonical JSON in both directions, and a damaged one is only ever a violation."""

import json
import re
from dataclasses import asdict
from unittest.mock import patch

from google.protobuf import json_format
from google.protobuf.descriptor import FieldDescriptor as Field
from hypothesis import given
from hypothesis import strategies as st

from flowcage import Limits, WorkflowError
from flowcage.seam.dialects import HARNESS
from flowcage.wire import frames
from flowcage.wire import messages as m
from flowcage.wire.frames import FrameReader, FrameWriter
from flowcage.wire.generated import runner_pb2 as pb
from tests.support.strategies import damaged, json_values, seeded, texts

SCALARS = {
    Field.TYPE_STRING: texts,
    Field.TYPE_BOOL: st.booleans(),
    Field.TYPE_UINT32: st.integers(0, 2**32 - 1),
    Field.TYPE_UINT64: st.integers(0, 2**64 - 1),
    Field.TYPE_DOUBLE: st.floats(allow_nan=False, allow_infinity=False),
}


def contents(field):
    """Any value that the .proto allows, so a field of a new type fails here until it is thought about."""
    if field.message_type:
        return st.fixed_dictionaries({}, optional={inner.name: contents(inner) for inner in field.message_type.fields})
    return st.lists(SCALARS[field.type], max_size=3) if field.is_repeated else SCALARS[field.type]


def items_of(message, *left_out):
    kinds = [field for field in message.DESCRIPTOR.oneofs_by_name["kind"].fields if field.name not in left_out]
    fields = st.one_of([st.fixed_dictionaries({kind.name: contents(kind), "text": texts}) for kind in kinds])
    return fields.map(lambda chosen: message(**chosen))


def canonical(items):
    """But for a uint64, which the protocol writes as a number."""
    text = json_format.MessageToJson(pb.RunnerFrame(items=items), indent=None, ensure_ascii=False)
    return re.sub(r'("(?:ms|stallMs|timeoutMs)": )"(\d+)"', r"\1\2", text).encode()


def reader():
    return FrameReader(max_value_bytes=1 << 20, max_log_bytes=1 << 20)


runner_items = items_of(pb.RunnerItem, "part")
# The fields of a message that have another name than the item's.
RENAMED = {"key": "turn"}
TEXTLESS = ("sleep", "unsleep", "clock", "taken", "pong")


def assert_same(message, item, text):
    kind = item.WhichOneof("kind")
    fields = asdict(message)
    fields |= fields.pop("options", {})
    assert type(message).__name__.lower() == kind
    assert [value for value in fields.values() if isinstance(value, bytes)] == [text.encode()] * (kind not in TEXTLESS)
    for field, value in getattr(item, kind).ListFields():
        if (kind, field.name) != ("unsleep", "ms"):
            assert fields[RENAMED.get(field.name, field.name)] == value


@seeded
@given(st.lists(runner_items, min_size=1, max_size=5))
def test_the_reader_reads_what_json_format_writes(items):
    for message, item in zip(reader().read(canonical(items)), items, strict=True):
        assert_same(message, item, item.text)


@seeded
@given(st.lists(texts.filter(bool), max_size=5), runner_items)
def test_the_reader_joins_parts_across_frames(parts, item):
    joining = reader()
    for part in parts:
        assert joining.read(canonical([pb.RunnerItem(part=pb.Empty(), text=part)])) == []
    assert_same(joining.read(canonical([item]))[0], item, "".join(parts) + item.text)


KINDS = [field.json_name for field in pb.RunnerItem.DESCRIPTOR.fields]
NAMES = ["id", "ms", "label", "readings", "byPath", "code", "self"]
mistyped_items = st.dictionaries(
    st.sampled_from(KINDS), json_values | st.dictionaries(st.sampled_from(NAMES), json_values), max_size=2
)


@seeded
@given(
    damaged(runner_items.map(lambda item: canonical([item])))
    | mistyped_items.map(lambda item: json.dumps({"items": [item]}).encode())
    | json_values.map(lambda value: json.dumps(value).encode())
)
def test_any_other_frame_is_a_violation_or_a_batch_of_sound_items(frame):
    try:
        received = reader().read(frame)
    except WorkflowError as error:
        received = error.code
    assert received == "PROTOCOL_VIOLATION" or all(isinstance(message, m.RunnerMessage) for message in received)


def host_messages(text):
    """Each with the item that it must become."""
    limits = Limits(memory_mb=99)
    runner_limits = {name: getattr(limits, name) for name in pb.RunnerLimits.DESCRIPTOR.fields_by_name}
    dialect = {"options": HARNESS.options}
    go = {"dialect": dialect, "max_total_agents": 7, "budget": 9, "seed": "", "turn": {"key": "start", "readings": [1]}}
    refusal = WorkflowError("SIZE_LIMIT", text, limit="max_value_bytes")
    refused = {"id": 2, "code": "SIZE_LIMIT", "refused": True, "limit": "max_value_bytes"}
    return [
        (m.Rehearse(), {"rehearse": {}}),
        (
            m.Prepare(text, "a.js", True, limits),
            {"prepare": {"filename": "a.js", "refuse_header": True, "limits": runner_limits}, "text": text},
        ),
        (m.Go(text, HARNESS, 7, 9, "", [1]), {"go": go, "text": text}),
        (
            m.Reply(1, text, 5, False, "k", [2, 1]),
            {"reply": {"id": 1, "spent": 5, "turn": {"key": "k", "readings": [2, 1]}}, "text": text},
        ),
        (m.Reply(2, refusal, refused=True), {"reply": refused, "text": text}),
        (m.Ping(4), {"ping": {"nonce": 4}}),
        (m.Cancel(), {"cancel": {}}),
    ]


@seeded
@given(texts, st.integers(1, 20) | st.just(1000))
def test_the_writer_writes_what_json_format_reads_in_bounded_parts(text, part_length):
    writer, rebuilt, held = FrameWriter(), [], ""
    for message, _ in host_messages(text):
        writer.add(message)
    with patch.object(frames, "_PART_LENGTH", part_length):
        while writer.backlog:
            for written in json.loads(writer.next_frame())["items"]:
                item = json_format.ParseDict(written, pb.HostItem())
                assert len(item.text) <= part_length
                held += item.text
                if not item.HasField("part"):
                    item.text, held = held, ""
                    rebuilt.append(item)
    assert rebuilt == [pb.HostItem(**fields) for _, fields in host_messages(text)]
