"""Measuring, parsing and writing JSON agree with the standard library, within the limits."""

import json
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from flowcage import Limits, WorkflowError
from flowcage.seam import values
from tests.support.strategies import broken_texts, damaged, json_values, seeded

LIMITS = Limits()
chunk_sizes = st.integers(1, 9) | st.just(1 << 18)


def compact(value):
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode()


def shape(value):
    if not isinstance(value, dict | list):
        return 1, 0
    inner = [shape(item) for item in (value.values() if isinstance(value, dict) else value)]
    return 1 + sum(count for count, _ in inner), 1 + max((depth for _, depth in inner), default=0)


def outcome(work):
    try:
        return work()
    except ValueError:
        return ValueError
    except WorkflowError as error:
        return error.code


@seeded
@given(json_values, chunk_sizes)
def test_measure_is_exact_wherever_the_chunks_are_cut(value, chunk):
    with patch.object(values, "_CHUNK", chunk):
        assert values.measure(compact(value), 10**6) == shape(value)


@seeded
@given(json_values, st.integers(1, 12), st.integers(1, 4), chunk_sizes)
def test_both_directions_refuse_exactly_what_is_over_a_limit(value, most_values, most_depth, chunk):
    limits, (count, depth) = Limits(max_json_values=most_values, max_json_depth=most_depth), shape(value)
    expected = "SIZE_LIMIT" if count > most_values or depth > most_depth else value
    with patch.object(values, "_CHUNK", chunk):
        assert outcome(lambda: values.decode(compact(value), limits, "it")) == expected
        assert outcome(lambda: json.loads(values.encode(value, limits, "it"))) == expected


@seeded
@given(damaged(json_values.map(compact)))
def test_damaged_text_is_refused_or_parsed_as_json_would_and_never_measured_too_small(text):
    parsed = outcome(lambda: values.decode(text, LIMITS, "it"))
    if parsed is not ValueError:
        assert parsed == json.loads(text)
        assert all(found >= real for found, real in zip(values.measure(text, 10**6), shape(parsed), strict=True))


@seeded
@given(damaged(json_values.map(compact)), chunk_sizes)
def test_escaping_a_long_text_does_not_change_what_it_means(text, chunk):
    with patch.object(values, "_CHUNK", chunk):
        assert outcome(lambda: json.loads(values._escaped(text))) == outcome(lambda: json.loads(text.decode()))


def test_a_long_text_with_one_emoji_is_parsed_whole():
    value = {"😀": ['é "quoted" \\ \n \x7f', "x" * 300_000]}
    assert values.decode(compact(value), LIMITS, "it") == value


@seeded
@given(st.lists(broken_texts) | broken_texts | json_values)
def test_a_value_survives_the_round_trip(value):
    assert values.decode(values.encode(value, LIMITS, "it").encode("ascii"), LIMITS, "it") == value


@pytest.mark.parametrize(("character", "size"), [("x", 1), ("\n", 1), ("é", 2), ("😀", 4), ("\x01", 6)])
def test_a_text_is_measured_in_utf8_and_a_control_character_as_its_escape(character, size):
    limits = Limits(max_value_bytes=120)
    assert json.loads(values.encode(character * (120 // size), limits, "it")) == character * (120 // size)
    assert outcome(lambda: values.encode(character * (120 // size + 1), limits, "it")) == "SIZE_LIMIT"


@pytest.mark.parametrize("text", [b"NaN", b"[-Infinity]", b"1e999", b"9" * 5000, b'"\xed\xa0\x80"', b""])
def test_what_json_cannot_hold_is_not_parsed(text):
    assert outcome(lambda: values.decode(text, LIMITS, "it")) is ValueError


@pytest.mark.parametrize(
    ("value", "fault"), [({"a": [0, float("nan")]}, r"a\[1\] is nan"), ({1: 2}, "key 1"), ([b""], "bytes")]
)
def test_what_json_cannot_hold_is_named_by_its_path(value, fault):
    with pytest.raises(ValueError, match=fault):
        values.encode(value, LIMITS, "it")
