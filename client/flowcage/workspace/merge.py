"""A three-way merge of one file.

git finds the differences. `git merge-file` is not used: it refuses edits to neighbouring lines, and before git 2.44 it
has no patience diff, without which it confuses two functions that have the same body.
"""

import io
import re
from bisect import bisect, bisect_left
from collections import Counter
from contextlib import suppress
from math import inf
from typing import NamedTuple, TypeVar

from flowcage.seam.limits import MIB
from flowcage.workspace.git import Git
from flowcage.workspace.trees import REGULAR, Entry

T = TypeVar("T")
_LARGEST_TO_SEPARATE = MIB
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


class Text(NamedTuple):
    oid: str
    lines: tuple[bytes, ...]


async def merge_file(git: Git, base: Entry | None, ours: Entry | None, theirs: Entry | None) -> Entry | None:
    """Apply the change from `base` to `theirs` to `ours`, or raise `Conflict`. `None` stands for no file."""
    with suppress(Conflict):
        return _changed_side(base, ours, theirs)
    if not (base and ours and theirs and all(side.mode in REGULAR for side in (base, ours, theirs))):
        raise Conflict
    mode = _changed_side(base.mode, ours.mode, theirs.mode)
    with suppress(Conflict):
        return _changed_side(*(side._replace(mode=mode) for side in (base, ours, theirs)))
    old, mine, new = [await read_text(git, side) for side in (base, ours, theirs)]
    by_us, by_them = await find_hunks(git, old, mine), await find_hunks(git, old, new)
    if await _has_change(git, mine, old, new, by_us):
        return ours._replace(mode=mode)
    for hunk in set(by_them).difference(by_us):
        for edit in _touching(by_us, hunk.start, hunk.end):
            # An insertion is located only by its neighbouring lines, so those must be unchanged.
            if hunk.start == hunk.end or not (hunk.is_in_place or edit.is_in_place):
                raise Conflict
    merged = _merge(old, mine, by_us, by_them)
    return Entry(mode, await git.text("hash-object", "-w", "--stdin", stdin=merged), len(merged))


async def without_change(git: Git, old: Entry | None, changed: Entry | None, last: Entry | None) -> Entry | None:
    """Return `last` without the change from `old` to `changed` that it builds on, or whole if they are intertwined."""
    if changed == last:
        return old
    if all(side and 0 <= side.size <= _LARGEST_TO_SEPARATE for side in (old, changed, last)):
        with suppress(Conflict):
            return await merge_file(git, changed, old, last)
    return last


def _changed_side(base: T, ours: T, theirs: T) -> T:
    if ours == base:
        return theirs
    if theirs in (base, ours):
        return ours
    raise Conflict


async def read_text(git: Git, entry: Entry) -> Text:
    """Read a file's lines. Raises `Conflict` if it is binary, or not a regular file."""
    if entry.mode not in REGULAR:
        raise Conflict
    content = await git("cat-file", "blob", entry.oid)
    if b"\0" in content:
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


async def _has_change(git: Git, ours: Text, base: Text, theirs: Text, by_us: list[Hunk]) -> bool:
    """Whether `ours` already has their change: it is as near to `theirs` as to `base`, and each hunk can be undone."""
    since, undoing = await find_hunks(git, theirs, ours), await find_hunks(git, theirs, base)
    if _size(since) > _size(by_us) or not set(since).isdisjoint(undoing):
        return False
    try:
        _merge(theirs, ours, since, undoing)
    except Conflict:
        return False
    return True


def _size(hunks: list[Hunk]) -> int:
    return sum(hunk.end - hunk.start + len(hunk.lines) for hunk in hunks)


def _merge(base: Text, ours: Text, by_us: list[Hunk], by_them: list[Hunk]) -> bytes:
    """Apply both sides' hunks. Raises `Conflict` if our edits make it unclear where one of their hunks belongs."""
    in_base, in_ours = Counter(base.lines), Counter(ours.lines)
    edited = {at for hunk in by_us for at in range(hunk.start, hunk.end)}
    unique = [at for at, line in enumerate(base.lines) if in_base[line] == 1]
    # A diff can match a line with certainty only if each side has it once. Between such anchors it guesses.
    anchors = [at for at in unique if in_ours[base.lines[at]] == 1 and at not in edited]
    moved = {base.lines[at] for at in unique if at in edited and in_ours[base.lines[at]]}
    shared = set(by_them).intersection(by_us)

    for hunk in set(by_them) - shared:
        if hunk.start == hunk.end and not all(edit.is_in_place for edit in _touching(by_us, hunk.start, hunk.end)):
            raise Conflict
        start, end = (hunk.start, hunk.end) if hunk.start < hunk.end else (max(hunk.start - 1, 0), hunk.end + 1)
        above, below = _around(anchors, start, end)
        is_anchored = bisect_left(anchors, start) < bisect_left(anchors, end)
        # A line belongs to the heading above it, unless one below is nearer, as it is to a decorator.
        heading, follower = _around(unique, start, end)
        reach = below if follower - end < start - heading - 1 else end
        neighbours = {*base.lines[max(hunk.start - 1, 0) : hunk.start], *base.lines[hunk.end : hunk.end + 1]}
        target = set(base.lines[hunk.start : hunk.end]) or neighbours
        new_lines = {line for line in hunk.lines if not in_base[line]}
        for edit in _touching(by_us, above + 1, below):
            lines = {*base.lines[edit.start : edit.end], *edit.lines}
            has_lookalike = not is_anchored and edit.start <= reach and (target <= lines or neighbours <= lines)
            would_arrive_twice = edit not in shared and not new_lines.isdisjoint(lines)
            if has_lookalike or would_arrive_twice or not moved.isdisjoint(lines):
                raise Conflict
    return _patched(base, {*by_us, *by_them})


def _around(numbers: list[int], start: int, end: int) -> tuple[float, float]:
    """Return the last of the sorted `numbers` before `start`, and the first from `end` on."""
    before, after = bisect_left(numbers, start), bisect_left(numbers, end)
    return numbers[before - 1] if before else -inf, numbers[after] if after < len(numbers) else inf


def _touching(hunks: list[Hunk], start: float, end: float) -> list[Hunk]:
    return hunks[bisect_left(hunks, start, key=lambda hunk: hunk.end) : bisect(hunks, end, key=lambda hunk: hunk.start)]


def _patched(base: Text, hunks: set[Hunk]) -> bytes:
    lines: list[bytes] = []
    done = 0
    for hunk in sorted(hunks):
        if hunk.start < done:
            raise Conflict
        lines += (*base.lines[done : hunk.start], *hunk.lines)
        done = hunk.end
    lines += base.lines[done:]
    if not all(line.endswith(b"\n") for line in lines[:-1]):
        raise Conflict
    return b"".join(lines)
