"""Making untrusted text safe to encode and to show."""

import re
from collections.abc import Iterable

_SURROGATE = re.compile("[\ud800-\udfff]")
# C0 and C1 controls except tab and newline, and the marks that reorder or break a line.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_LABEL_UNITS = 48
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))
LONG_TEXT = 1 << 18
"""From this length on, it is worth some work to make fewer copies of a text."""


def well_formed(text: str) -> str:
    """Replace lone surrogates, which UTF-8 cannot hold, with U+FFFD."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def printable(text: str) -> str:
    """Spell out the characters that a terminal would obey. Inside a JSON string the result is still JSON."""
    return _CONTROL.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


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
    line = prompt[: _LABEL_UNITS + 1].partition("\n")[0]
    units = line.encode("utf-16-le")
    if len(units) <= 2 * _LABEL_UNITS:
        return line
    return units[: 2 * (_LABEL_UNITS - 1)].decode("utf-16-le", "ignore") + "…"


def path_text(parts: Iterable[str | int]) -> str:
    """A position inside a JSON value, as in `phases[1].title`."""
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in parts).removeprefix(".")
