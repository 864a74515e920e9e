"""A file as a model is shown it, and writing its changes back without harm to what it was not shown.

A model sees no line endings, no byte order mark, no bytes that are not UTF-8, no keys and no end of a very long line.
"""

import codecs
import io
import re
from collections.abc import Hashable, Sequence
from difflib import SequenceMatcher
from itertools import islice

from flowcage.providers.folders import MAX_FILE_BYTES
from flowcage.providers.model.tools import ToolError
from flowcage.seam.keys import REDACTED, Redactor
from flowcage.seam.text import clip

MAX_OUTPUT = 40_000
_LONGEST_LINE = MAX_OUTPUT - 100
# Comparing more lines than this can take minutes.
_MOST_LINES_COMPARED = 2000
_RETURNS = re.compile(rb"(?<!\r)\r++\n")


def as_text(line: bytes) -> str:
    return line.decode("utf-8-sig", "replace").rstrip("\r\n")


def numbered_lines(data: bytes, start_line: int, count: int | None = None) -> str:
    shown, room = [], MAX_OUTPUT
    for number, line in islice(enumerate(io.BytesIO(data), 1), start_line - 1, count and start_line - 1 + count):
        shown.append(f"{number}\t{clip(as_text(line), _LONGEST_LINE)}")
        room -= len(shown[-1]) + 1
        if room < 0:
            shown[-1] = f"[more follows: read on with start_line={number}]"
            break
    return "\n".join(shown) or f"[the file ends before line {start_line}]"


def refuse_redacted(text: str, redactor: Redactor) -> None:
    if redactor.has_redacted and REDACTED in text:
        raise ToolError(
            f"{REDACTED} stands for a key that you may not see, so it cannot be written: leave its line alone"
        )


def rewritten(data: bytes, content: str, path: str, redactor: Redactor) -> bytes:
    """The new bytes of a file that has `data`. Each line of `content` that is unchanged keeps its old bytes."""
    mark = codecs.BOM_UTF8 if data.startswith(codecs.BOM_UTF8) or content.startswith("\ufeff") else b""
    old = list(io.BytesIO(data.removeprefix(mark)))
    new = list(io.BytesIO(content.encode().removeprefix(mark)))
    seen = [redactor.text(clip(as_text(line), _LONGEST_LINE)) for line in old]
    wanted = [_body(line).decode() for line in new]
    is_regular = len(_endings(old)) <= 1 and seen == [_body(line).decode(errors="surrogateescape") for line in old]
    places = [0] * len(new) if is_regular else _align(seen, wanted, path)

    known, ascii_only = set(seen), not is_utf8(data)
    for at, (text, place) in enumerate(zip(wanted, places, strict=True)):
        if not is_regular and seen[place] == text:
            new[at] = _body(old[place]) + _ending(new[at])
        elif not (is_regular and text in known):
            _refuse_damage(text, path, redactor, ascii_only=ascii_only)
            if len(text) >= _LONGEST_LINE // 2 and text.endswith("…"):
                raise ToolError(f"a line of {path} was too long to show whole: change it with edit_file")
    # The model cannot see whether the file ends with a line break, so that changes only if it replaces every line.
    if new and not known.isdisjoint(wanted):
        new[-1] = _body(new[-1]) + (_ending(new[-1]) or b"\n") * old[-1].endswith(b"\n")
    result = mark + _with_endings(new, old, places)
    _check_new_size(path, len(result))
    return result


def replaced(
    data: bytes, old_text: str, new_text: str, path: str, redactor: Redactor, *, everywhere: bool = False
) -> bytes:
    """The new bytes of a file that has `data`, with `old_text` replaced and its line endings kept."""
    if REDACTED not in old_text:
        _refuse_damage(new_text, path, redactor, ascii_only=not is_utf8(data))
    plain, old, new = data, old_text.encode(), new_text.encode()
    if has_returns := b"\r\n" in data:
        plain, old, new = (_RETURNS.sub(b"\n", text) for text in (data, old, new))
    count = plain.count(old)
    if count != 1 and not (everywhere and count):
        raise ToolError(f"old_text occurs {count} times in {path}: copy a passage that occurs exactly once")
    _check_new_size(path, len(data) + count * (len(new) - len(old)))
    edited = plain.replace(old, new)
    if not has_returns:
        return edited
    if plain.replace(b"\n", b"\r\n") == data:
        return edited.replace(b"\n", b"\r\n")
    lines = list(io.BytesIO(edited))
    return _with_endings(lines, list(io.BytesIO(data)), _align(list(io.BytesIO(plain)), lines, path))


def _refuse_damage(text: str, path: str, redactor: Redactor, *, ascii_only: bool) -> None:
    refuse_redacted(text, redactor)
    if ascii_only and not text.isascii():
        raise ToolError(f"{path} is not UTF-8, so only ASCII can be written into it: edit around its other characters")


def _align(old: Sequence[Hashable], new: Sequence[Hashable], path: str) -> list[int]:
    """For each new line, the index of the old one that it is, that it replaces, or that it was added beside."""
    shorter = min(len(old), len(new))
    head = next((at for at in range(shorter) if old[at] != new[at]), shorter)
    tail = next((at for at in range(shorter - head) if old[-1 - at] != new[-1 - at]), shorter - head)
    before, after = old[head : len(old) - tail], new[head : len(new) - tail]
    if max(len(before), len(after)) <= _MOST_LINES_COMPARED or not (before and after):
        blocks = [block[1:] for block in SequenceMatcher(None, before, after).get_opcodes()]
    elif len(before) == len(after):
        blocks = [(0, len(before), 0, len(after))]
    else:
        raise ToolError(f"{path} has line endings or bytes that so large a change would lose: make smaller edits")
    middle = [
        max(0, head + min(start + step, end - 1)) for start, end, first, last in blocks for step in range(last - first)
    ]
    return [*range(head), *middle, *range(len(old) - tail, len(old))]


def _with_endings(new: list[bytes], old: list[bytes], places: list[int]) -> bytes:
    """Joins the `new` lines. A bare line feed becomes the ending that the old line at that place has."""
    usual = next((_ending(line) for line in old if line.endswith(b"\n")), b"\n")

    def ended(line: bytes, place: int) -> bytes:
        if not old or _ending(line) != b"\n":
            return line
        return _body(line) + (_ending(old[place]) if old[place].endswith(b"\n") else usual)

    return b"".join(map(ended, new, places))


def _endings(lines: list[bytes]) -> set[bytes]:
    return {_ending(line) for line in lines if line.endswith(b"\n")}


def _body(line: bytes) -> bytes:
    return line.rstrip(b"\r\n")


def _ending(line: bytes) -> bytes:
    return line[len(_body(line)) :]


def _check_new_size(path: str, size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise ToolError(f"{path} would be larger than {MAX_FILE_BYTES >> 20} MiB")


def is_utf8(data: bytes) -> bool:
    return data.decode(errors="replace").encode() == data


def confirmation(path: str, before: bytes, after: bytes) -> str:
    """The result of a write. A model that tried to change only line endings is told that nothing changed."""
    if before and before == after:
        return f"{path} is unchanged: a rewrite keeps a file's line endings, its last one and its byte order mark"
    return f"wrote {path}"
