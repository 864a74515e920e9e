"""The user's ignore rules that are in no .gitignore file of the folder, as one list that is relative to the folder."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from flowcage.workspace.git import Git


async def outer_ignore_rules(git: Git, prefix: str) -> str:
    """`prefix` is the folder's path in its repository. Of two rules that match, the later one wins, as in git."""
    parts = PurePosixPath(prefix).parts
    top = git.folder.parents[len(parts) - 1] if parts else git.folder
    configuration = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    personal = await git.optional("config", "--path", "core.excludesFile")
    files = [
        (configuration / "git/ignore" if personal is None else top / personal, parts),
        (git.folder / await git.text("rev-parse", "--git-path", "info/exclude"), parts),
    ]
    for depth in range(len(parts)):
        # Like git, follow no link that a repository could have brought.
        if not (file := top.joinpath(*parts[:depth], ".gitignore")).is_symlink():
            files.append((file, parts[depth:]))
    return "".join(f"{rule}\n" for file, way in files for line in _lines(file) for rule in translate(line, way))


def _lines(file: Path) -> list[str]:
    with suppress(OSError):
        if file.is_file():
            return re.split(r"\r?\n", os.fsdecode(file.read_bytes()).removeprefix("\ufeff"))
    return []


def translate(rule: str, way: Sequence[str]) -> list[str]:
    """Return the rules that mean in a folder what `rule` means above it. `way` is the names that lead down to it."""
    rule = re.sub(r"(?<!\\) +$", "", rule)
    if not rule or rule.startswith("#"):
        return []
    sign = "!" * rule.startswith("!")
    pattern = rule.removeprefix(sign)
    if not way or "/" not in pattern.removesuffix("/"):
        return [rule]
    rests = {tuple(pattern.removeprefix("/").removesuffix("/").split("/"))}
    for name in way:
        rests = {rest for parts in rests for rest in _after(parts, name)}
    return [f"{sign}/{'/'.join(rest)}{'/' * pattern.endswith('/')}" for rest in sorted(rests) if rest]


def _after(parts: tuple[str, ...], name: str) -> Iterator[tuple[str, ...]]:
    """Yield what may be left of a pattern once it has matched the folder `name`."""
    for at, part in enumerate(parts):
        if part != "**":
            if fnmatchcase(name, re.sub(r"\\(.)", r"[\1]", part.replace("[^", "[!"))):
                yield parts[at + 1 :]
            return
        yield parts[at:]
