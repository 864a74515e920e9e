"""Frames are protobuf's canonical JSON in both directions, and a damaged one is only ever a violation."""

import json
from unittest.mock import patch

import pytest
from google.protobuf import json_format
from google.protobuf.descriptor import FieldDescriptor as Field
from hypothesis import given
from hypothesis import strategies as st

from flowcage import WorkflowError
from flowcage.wire import frames
from flowcage.wire.frames import FrameReader, FrameWriter
from flowcage.wire.generated import runner_pb2 as pb
from tests.seam.strategies import damaged, json_values, seeded, texts

SCALARS = {
    Field.TYPE_STRING: texts,
    Field.TYPE_BOOL: st.booleans(),
    Field.TYPE_UINT32: st.integers(0, 2**32 - 1),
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
    return json_format.MessageToJson(pb.RunnerFrame(items=items), indent=None, ensure_ascii=False).encode()


def reader():
    return FrameReader(max_value_bytes=1 << 20, max_log_bytes=1 << 20)


runner_items = items_of(pb.RunnerItem, "part")
runner_batches = st.tuples(st.lists(items_of(pb.RunnerItem, "part", "completed", "failed"), max_size=4), runner_items)


@seeded
@given(runner_batches)
def test_the_reader_reads_what_json_format_writes(batch):
    items = [*batch[0], batch[1]]
    assert reader().read(canonical(items)) == [(item.WhichOneof("kind"), item, item.text.encode()) for item in items]


@seeded
@given(st.lists(texts.filter(bool), max_size=5), runner_items)
def test_the_reader_joins_parts_across_frames(parts, item):
    joining = reader()
    for part in parts:
        assert joining.read(canonical([pb.RunnerItem(part=pb.Empty(), text=part)])) == []
    assert joining.read(canonical([item]))[0][2].decode() == "".join(parts) + item.text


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
    assert received == "PROTOCOL_VIOLATION" or all(
        item.WhichOneof("kind") == kind and item.text.encode() == text for kind, item, text in received
    )


@pytest.mark.parametrize(("fields", "message"), [(frames.Reply, pb.Reply), (frames.Turn, pb.Turn)])
def test_a_reply_that_is_written_directly_has_the_protocols_fields(fields, message):
    assert list(fields.__annotations__) == [field.json_name for field in message.DESCRIPTOR.fields]


@seeded
@given(st.lists(items_of(pb.HostItem, "part"), max_size=5), st.integers(1, 20) | st.just(1000))
def test_the_writer_writes_what_json_format_would_in_bounded_parts(items, part_length):
    writer, rebuilt, held = FrameWriter(), [], ""
    for item in items:
        bare = pb.HostItem()
        bare.CopyFrom(item)
        bare.ClearField("text")
        writer.add(bare, item.text)
    with patch.object(frames, "_PART_LENGTH", part_length):
        while writer.backlog:
            for written in json.loads(writer.next_frame())["items"]:
                item = json_format.ParseDict(written, pb.HostItem())
                assert {"text": ""} | written == {"text": ""} | json_format.MessageToDict(item)
                assert len(item.text) <= part_length
                held += item.text
                if not item.HasField("part"):
                    item.text, held = held, ""
                    rebuilt.append(item)
    assert rebuilt == items
