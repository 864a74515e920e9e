"""Making untrusted text safe to encode and to show."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

_SURROGATE = re.compile("[\ud800-\udfff]")
# C0 and C1 controls except tab and newline, and the marks that reorder or break a line.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# Python calls these printable, and a screen shows nothing: fillers, joiners and variation selectors.
_BLANK = re.compile("[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\U000e0100-\U000e01ef]")
LABEL_UNITS = 48
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))
LONG_TEXT = 1 << 18
"""From this length on, it is worth some work to make fewer copies of a text."""


def well_formed(text: str) -> str:
    """Replace lone surrogates, which UTF-8 cannot hold, with U+FFFD."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def printable(text: str) -> str:
    """Spell out the characters that a terminal would obey. Inside a JSON string the result is still JSON."""
    return text if text.isprintable() else _CONTROL.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def exact_json(value: object, indent: int | None = None) -> str:
    """JSON in which no character is invisible, for a person who is to agree to it."""

    def shown(char: str) -> str:
        return char if char.isprintable() and not _BLANK.match(char) else json.dumps(char)[1:-1]

    return re.sub(r"[^\n -~]", lambda found: shown(found[0]), json.dumps(value, ensure_ascii=False, indent=indent))


def one_line(text: str, width: int = 200) -> str:
    """`printable`, on a single line of about `width` characters."""
    return printable(clip(text, width)).replace("\n", "\\n").replace("\t", " ")


def clip(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


def decoded_size(text: bytes | bytearray) -> int:
    """What `text` would take as a `str`, in which one emoji makes every character four bytes wide."""
    if text.isascii():
        return len(text)
    leads = text.translate(None, _CONTINUATION_BYTES)
    return len(leads) * (4 if re.search(b"[\xf0-\xff]", leads) else 2 if re.search(b"[\xc4-\xef]", leads) else 1)


def default_label(prompt: str) -> str:
    """The prompt's first line, cut to 48 UTF-16 units without splitting a character."""
    line = prompt[: LABEL_UNITS + 1].partition("\n")[0]
    units = line.encode("utf-16-le")
    if len(units) <= 2 * LABEL_UNITS:
        return line
    return units[: 2 * (LABEL_UNITS - 1)].decode("utf-16-le", "ignore") + "…"


def path_text(parts: Iterable[str | int]) -> str:
    """A position inside a JSON value, as in `phases[1].title`."""
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in parts).removeprefix(".")


def faults_text(faults: Iterable[Mapping[str, Any]], *within: str) -> str:
    """The `errors()` of a pydantic validation on one line, each after its position, if it has one."""
    placed = ((path_text((*within, *fault["loc"])), fault["msg"].removeprefix("Value error, ")) for fault in faults)
    return "; ".join(f"{position}: {fault}" if position else fault for position, fault in placed)


def as_json(value: Any) -> str:
    """For a model, which reads other scripts better, and for fewer tokens, when they are not escaped."""
    return well_formed(json.dumps(value, ensure_ascii=False))


def encodable(value: Any) -> Any:
    """A copy of a JSON value in which half an emoji, as from a script's `slice`, cannot break a message's UTF-8."""
    return json.loads(as_json(value))
