"""The part of the page that shows what a run changed in its workspace."""

import re
from collections.abc import Iterator
from itertools import groupby
from xml.etree.ElementTree import Element

from flowcage.report.markup import opened, tag
from flowcage.seam.text import clip, one_line
from flowcage.seam.workspace import Changes

_MOST_FILES = 200
_LONGEST_PATCH = 20_000
_LOOKS = {"+": "added", "-": "removed", " ": "same"}


def changes_section(changes: Changes, *, open_files: int = 0) -> Element:
    """Draw a run's changes. With more files than `open_files`, they start folded."""

    def note(kind: str, title: str, lines: tuple[str, ...]) -> Element | None:
        return tag(kind, clip("\n".join([title, *map(one_line, lines)]), _LONGEST_PATCH)) if lines else None

    # No line of a file's content matches this, since each begins with +, - or a space.
    patches = re.split(rb"^diff --git ", changes.patch, maxsplit=_MOST_FILES + 1, flags=re.MULTILINE)[1:]
    hidden = len(patches) > _MOST_FILES
    return tag(
        "section.changes",
        tag("h2", "Changes"),
        None if changes.files else tag("p.quiet", "No file was changed."),
        note("div.text.alarm", "Changed files that tools run or trust by themselves:", changes.sensitive),
        note("div.text.alarm", "Left out of the patch:", changes.left_out),
        [_file(patch, is_open=len(patches) <= open_files) for patch in patches[:_MOST_FILES]],
        tag("p.quiet", f"{len(changes.files):,} files in all; `flowcage diff` shows every one.") if hidden else None,
        note("div.text", "Branches that the run made or moved:", changes.branches),
        note("div.text", "Output that git ignores, which `flowcage fetch` gets:", changes.ignored),
    )


def _file(patch: bytes, *, is_open: bool) -> Element:
    names, _, text = patch.decode(errors="replace").partition("\n")
    # The header names the same path twice.
    name = names[: len(names) // 2].replace("a/", "", 1)
    if name.startswith('"'):
        # git writes a name that is not plain ASCII as a C string.
        name = name[1:-1].encode().decode("unicode_escape").encode("latin-1").decode(errors="replace")
    text, is_binary, _ = text.partition("\nGIT binary patch\n")
    hunks = text.partition("\n@@")[2]
    added, removed = hunks.count("\n+"), hunks.count("\n-")
    size = "binary" if is_binary else f"+{added:,} −{removed:,}"
    summary = tag("summary", tag("bdi", one_line(name)), tag("span.quiet", size))
    return tag("details.card", summary, tag("div.text.patch", _coloured(text)), data_key=name, **opened(is_open))


def _coloured(text: str) -> Iterator[Element]:
    """Draw a file's hunks, after any header lines that say that it is new, deleted or has another mode."""
    head, found, hunks = text.partition("\n@@")
    notes = [line for line in head.split("\n") if line and not line.startswith(("index ", "--- ", "+++ "))]
    lines = [*notes, *(clip(f"@@{hunks}", _LONGEST_PATCH).removesuffix("\n").split("\n") if found else ())]
    for look, alike in groupby(lines, lambda line: _LOOKS.get(line[:1], "quiet")):
        yield tag(f"div.{look}", "\n".join(alike))
    if len(hunks) > _LONGEST_PATCH:
        yield tag("div.alarm", "The rest of this file's changes is left out here; `flowcage diff` has all of them.")
