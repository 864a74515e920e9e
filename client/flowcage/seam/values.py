"""JSON values as they cross the sandbox's boundary, within the size limits."""

import codecs
import json
import math
import re
from decimal import Decimal
from itertools import accumulate
from typing import Any

from flowcage.seam.errors import ErrorCode, WorkflowError
from flowcage.seam.limits import Limits
from flowcage.seam.text import LONG_TEXT, decoded_size, path_text

_CHUNK = 1 << 18
_NOT_STRUCTURE = bytes(byte for byte in range(256) if byte not in b"[]{},")
_DEPTH_STEP = {ord("["): 1, ord("{"): 1, ord("]"): -1, ord("}"): -1}
_ASCII = bytes(range(128))
_NEVER_JSON = re.compile(rb"[\x00-\x08\x0b\x0c\x0e-\x1f]|\\[\x80-\xff]")
# Undoes the encoder's escapes of ASCII characters. A NUL stands in for the backslash until the others are undone.
_ASCII_ESCAPES = (("\\\\", "\0"), *((json.dumps(char)[1:-1], char) for char in '"\t\n\r\x7f'), ("\0", "\\"))
_SIX_BYTES_ESCAPED = bytes(byte for byte in range(128) if len(json.dumps(chr(byte))) == 8)


class Rounded(ValueError):
    """A value holds an integer that JavaScript would round."""


def too_large(what: str, setting: str, limit: int) -> WorkflowError:
    message = f"{what} is over the limit {setting} ({limit}): send less, or raise that limit"
    return WorkflowError(ErrorCode.SIZE_LIMIT, message, limit=setting)


def measure(text: bytes | bytearray, most_values: int) -> tuple[int, int]:
    """Count the values and the nesting of compact JSON without parsing it, which could take 25 times its size.

    Stops once the count is over `most_values`. For malformed text, the figures bound what a parser would build.
    """
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    values, depth, deepest, in_string, previous = 1, 0, 0, False, b""
    for start in range(0, len(unescaped), _CHUNK):
        pieces = unescaped[start : start + _CHUNK].split(b'"')
        # A quote stays in each string's place, so that `["a"]` does not look empty.
        outside = b'"' * in_string + b'"'.join(pieces[in_string::2])
        in_string ^= len(pieces) % 2 == 0
        outside += b'"' * in_string
        marks = outside.translate(None, _NOT_STRUCTURE)
        joined, previous = previous + outside, outside[-1:]
        values += len(marks) - marks.count(b"]") - marks.count(b"}") - joined.count(b"[]") - joined.count(b"{}")
        depths = list(accumulate(map(_DEPTH_STEP.__getitem__, marks.replace(b",", b"")), initial=depth))
        depth, deepest = depths[-1], max(deepest, max(depths))
        if values > most_values + 1 or min(depths) < 0:
            break
    return values, deepest


def check_shape(text: bytes | bytearray, limits: Limits, what: str) -> None:
    if len(text) <= min(limits.max_json_depth, limits.max_json_values):
        return
    values, depth = measure(text, limits.max_json_values)
    if values > limits.max_json_values:
        raise too_large(f"the number of values in {what}", "max_json_values", limits.max_json_values)
    if depth > limits.max_json_depth:
        raise too_large(f"the nesting of {what}", "max_json_depth", limits.max_json_depth)


def decode(text: bytes | bytearray, limits: Limits, what: str) -> Any:
    """Parse untrusted JSON. Raises `ValueError` if it is malformed, and `SIZE_LIMIT` if it is over a limit."""
    check_shape(text, limits, what)
    # One emoji makes Python hold a whole text at four bytes a character, so such a text is parsed from ASCII escapes.
    # Without that, test_host_memory.py's largest flood adds 261 MiB to the host, not 201. The bound is 256.
    if len(text) > LONG_TEXT and _escaping_is_smaller(text):
        return _DECODER.decode(_escaped(text))
    return _DECODER.decode(text.decode())


def _escaping_is_smaller(text: bytes | bytearray) -> bool:
    return len(text) + 2 * len(text.translate(None, _ASCII)) < decoded_size(text)


def _escaped(text: bytes | bytearray) -> str:
    """Return the same JSON in ASCII, without ever holding all of it at four bytes a character."""
    if _NEVER_JSON.search(text.replace(b"\\\\", b"")):
        raise ValueError("it holds a control character or a bad escape")
    pieces = []
    for piece in codecs.iterdecode((bytes(text[at : at + _CHUNK]) for at in range(0, len(text), _CHUNK)), "utf-8"):
        piece = _ENCODER.encode(piece)[1:-1]
        for escape, character in _ASCII_ESCAPES:
            piece = piece.replace(escape, character)
        pieces.append(piece)
    return "".join(pieces)


def encode(value: Any, limits: Limits, what: str, *, exact: bool = False) -> str:
    """Return `value` as ASCII JSON. Raises `ValueError` if it is not JSON, and `SIZE_LIMIT` if it is over a limit.

    `exact` also refuses an integer that JavaScript would round.
    """
    if not isinstance(value, str):
        _check_plain(value, limits, what, exact)
    elif 6 * len(value) > limits.max_value_bytes and _text_size(value) > limits.max_value_bytes:
        raise too_large(what, "max_value_bytes", limits.max_value_bytes)
    text = _ENCODER.encode(value)
    # Escapes make the text longer than the value's own UTF-8, which is what the limit is about.
    if len(text) > limits.max_value_bytes and not isinstance(value, str):
        unescaped = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
        if _text_size(unescaped) > limits.max_value_bytes:
            raise too_large(what, "max_value_bytes", limits.max_value_bytes)
    return text


def refuse_rounding(value: Any, limits: Limits, what: str) -> None:
    """Raise `Rounded` if `value`, which was parsed within `limits`, holds an integer that JavaScript would round."""
    _check_plain(value, limits, what, exact=True)


def read_scalar(written: str) -> Any:
    """Parse typed text as a number, boolean or null if JavaScript would print that the same. Otherwise keep it."""
    word = written.strip()
    if re.fullmatch(r"true|false|null|0|-?[1-9][0-9]{0,15}", word):
        value = json.loads(word)
        if abs(value or 0) <= 2**53:
            return value
    # JavaScript prints a fraction below 0.000001 with an exponent.
    is_fraction = re.fullmatch(r"-?(?!0\.0{6})[0-9]+\.[0-9]*[1-9]", word) and f"{Decimal(repr(float(word))):f}" == word
    return float(word) if is_fraction else written


def _text_size(text: str) -> int:
    return sum(charged_size(text[at : at + _CHUNK].encode(errors="replace")) for at in range(0, len(text), _CHUNK))


def charged_size(text: bytes) -> int:
    """Return the length of `text`, counting a control character as the six bytes that it takes in JSON."""
    return 6 * len(text) - 5 * len(text.translate(None, _SIX_BYTES_ESCAPED))


def _check_plain(root: Any, limits: Limits, what: str, exact: bool) -> None:
    """Raise unless `root` is plain JSON within the limits.

    `json` alone would turn a key of 1 into "1", and names no path when it refuses a value.
    """
    path: list[str | int] = []
    room = limits.max_json_values

    def refuse(found: str) -> ValueError:
        return ValueError(f"{what} is not JSON: {path_text(path) or 'the value'} {found}")

    def visit(value: Any) -> None:
        nonlocal room
        room -= 1
        if room < 0:
            raise too_large(f"the number of values in {what}", "max_json_values", limits.max_json_values)
        if exact and isinstance(value, int) and abs(value) > 2**53:
            where = path_text(path) or "the value"
            raise Rounded(f"{what}: {where} is an integer over 2^53, which JavaScript rounds; pass it as a string")
        if value is None or isinstance(value, str | int):
            return
        if isinstance(value, float):
            if not math.isfinite(value):
                raise refuse(f"is {value}")
            return
        if not isinstance(value, dict | list | tuple):
            raise refuse(f"is of type {type(value).__name__}")
        if len(path) >= limits.max_json_depth:
            raise too_large(f"the nesting of {what} (or a cycle)", "max_json_depth", limits.max_json_depth)
        is_object = isinstance(value, dict)
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if is_object and not isinstance(key, str):
                raise refuse(f"has the key {key!r}, which is not a string")
            path.append(key)
            visit(item)
            path.pop()

    visit(root)


def _finite(literal: str) -> float:
    number = float(literal)
    if not math.isfinite(number):
        raise ValueError(f"{literal[:40]} is not a finite number")
    return number


_DECODER = json.JSONDecoder(parse_float=_finite, parse_constant=_finite)
_ENCODER = json.JSONEncoder(separators=(",", ":"))
