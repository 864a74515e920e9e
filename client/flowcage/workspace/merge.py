"""A three-way merge of one file.

git finds the differences. `git merge-file` is not used: it refuses edits to neighbouring lines, and before git 2.44 it
has no patience diff, without which it confuses two functions that have the same body.
"""

import io
import re
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple, TypeVar

from flowcage.workspace.git import Git
from flowcage.workspace.trees import REGULAR, Entry

T = TypeVar("T")
_HUNK_HEADER = re.compile(rb"^@@ -(\d+)(?:,(\d+))? \+(\d+)(?:,(\d+))? @@", re.MULTILINE)


class Conflict(Exception):
    pass


class Hunk(NamedTuple):
    """`lines` take the place of the old lines from `start` up to `end`, counted from 0."""

    start: int
    end: int
    lines: tuple[bytes, ...]

    @property
    def is_in_place(self) -> bool:
        """Whether it only changes lines, and adds or removes none."""
        return len(self.lines) == self.end - self.start

    def touches(self, other: "Hunk") -> bool:
        return self.start <= other.end and other.start <= self.end


class Text(NamedTuple):
    oid: str
    lines: tuple[bytes, ...]


async def merge_file(git: Git, base: Entry | None, ours: Entry | None, theirs: Entry | None) -> Entry | None:
    """`ours` with the change from `base` to `theirs`, or `Conflict`. `None` stands for no file."""
    with suppress(Conflict):
        return _changed_side(base, ours, theirs)
    if not (base and ours and theirs and all(side.mode in REGULAR for side in (base, ours, theirs))):
        raise Conflict
    mode = _changed_side(base.mode, ours.mode, theirs.mode)
    with suppress(Conflict):
        return _changed_side(*(side._replace(mode=mode) for side in (base, ours, theirs)))
    old, mine, new = [await read_text(git, side) for side in (base, ours, theirs)]
    # If taking the change out and putting it back gives the same file, the change is there already.
    with suppress(Conflict):
        if await _merge(git, old, await _merge(git, new, mine, old, undoing=True), new) == mine:
            return ours._replace(mode=mode)
    merged = await _merge(git, old, mine, new)
    return Entry(mode, merged.oid, sum(map(len, merged.lines)))


def _changed_side(base: T, ours: T, theirs: T) -> T:
    if ours == base:
        return theirs
    if theirs in (base, ours):
        return ours
    raise Conflict


async def read_text(git: Git, entry: Entry) -> Text:
    """Raises `Conflict` for what has no lines to merge."""
    if entry.mode not in REGULAR or b"\0" in (content := await git("cat-file", "blob", entry.oid)):
        raise Conflict
    return Text(entry.oid, tuple(io.BytesIO(content)))


async def find_hunks(git: Git, old: Text, new: Text) -> list[Hunk]:
    def span(first: bytes, count: bytes) -> tuple[int, int]:
        length = int(count or 1)
        # An empty range is named by the line before it.
        start = int(first) - 1 if length else int(first)
        return start, start + length

    headers = _HUNK_HEADER.findall(await git("diff", "--patience", "--text", "-U0", old.oid, new.oid))
    return [Hunk(*span(*header[:2]), new.lines[slice(*span(*header[2:]))]) for header in headers]


async def _merge(git: Git, base: Text, ours: Text, theirs: Text, *, undoing: bool = False) -> Text:
    mine = set(await find_hunks(git, base, ours))
    hunks = sorted(mine.union(await find_hunks(git, base, theirs)))
    for first, second in pairwise(hunks):
        if first.touches(second):
            # Added lines have no place but between their neighbours, so those must be as they were.
            is_unanchored = not undoing and any(each.start == each.end for each in {first, second} - mine)
            if second.start < first.end or is_unanchored or not (first.is_in_place or second.is_in_place):
                raise Conflict
    lines: list[bytes] = []
    done = 0
    for hunk in hunks:
        lines += (*base.lines[done : hunk.start], *hunk.lines)
        done = hunk.end
    lines += base.lines[done:]
    if not all(line.endswith(b"\n") for line in lines[:-1]):
        raise Conflict
    return Text(await git.text("hash-object", "-w", "--stdin", stdin=b"".join(lines)), tuple(lines))
