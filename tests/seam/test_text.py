"""Untrusted text, made safe to encode and to show."""

import json
import sys
import unicodedata

from hypothesis import given
from hypothesis import strategies as st

from flowcage.seam.text import decoded_size, default_label, one_line, printable, well_formed
from tests.support.strategies import broken_texts, seeded, texts


@seeded
@given(broken_texts)
def test_well_formed_replaces_lone_surrogates_and_nothing_else(text):
    assert well_formed(text).encode() == text.replace("\ud83d", "\ufffd").encode()


@seeded
@given(broken_texts)
def test_printable_leaves_no_control_character_and_keeps_json_valid(text):
    shown = printable(text).replace("\n", "").replace("\t", "")
    assert not {unicodedata.category(character) for character in shown} & {"Cc", "Cs", "Zl", "Zp"}
    assert "\u202e" not in shown
    assert json.loads(printable(json.dumps(text, ensure_ascii=False))) == text


@seeded
@given(broken_texts, st.integers(1, 20))
def test_one_line_is_one_bounded_line(text, width):
    line = one_line(text, width)
    assert len(line.splitlines()) <= 1
    assert len(line) <= 6 * width


@seeded
@given(st.integers(0, 50), texts)
def test_a_default_label_is_the_longest_start_of_the_first_line_that_fits(padding, text):
    def units(text):
        return len(text.encode("utf-16-le")) // 2

    prompt = "x" * padding + text
    line = prompt.partition("\n")[0]
    cut = max((line[:end] for end in range(48) if units(line[:end]) <= 47), key=len)
    assert default_label(prompt) == (line if units(line) <= 48 else cut + "…")


@seeded
@given(texts)
def test_decoded_size_is_what_the_characters_take_in_memory(text):
    once, twice = ((text * copies).encode().decode() for copies in (2, 3))
    assert decoded_size(text.encode()) == sys.getsizeof(twice) - sys.getsizeof(once)
