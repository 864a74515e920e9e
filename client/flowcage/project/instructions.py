"""What a project tells its agents, in `CLAUDE.md` or `AGENTS.md`."""

import posixpath
import re
from collections.abc import Awaitable, Callable

from flowcage.seam.text import clip, one_line

MOST_BYTES = 1 << 20
_MOST_CHARACTERS = 40_000
_MOST_IMPORTS = 32
_CODE = re.compile(r"```.*?(?:```|\Z)|`[^`\n]*`", re.DOTALL)
_IMPORT = re.compile(r"(?<!\S)@([\w./~-]*[\w~-])")

Read = Callable[[str], Awaitable[bytes]]
"""Reads the file at a path relative to the project's folder. Raises `OSError`."""


async def read_instructions(read: Read, warn: Callable[[str], None]) -> str:
    """Join the instruction files, and those that they import with `@path`, into one text with a heading for each."""
    texts: dict[str, str] = {}

    async def load(name: str) -> None:
        try:
            texts[name] = (await read(name)).decode("utf-8-sig").strip()
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            pass
        except OSError as error:
            warn(f"children are not shown {one_line(name)}: {one_line(error.strerror or str(error))}")
        except UnicodeDecodeError:
            warn(f"children are not shown {one_line(name)}: it is not UTF-8 text; save it as UTF-8")

    for name in ("CLAUDE.md", ".claude/CLAUDE.md"):
        await load(name)
    if not texts:
        await load("AGENTS.md")
    await load("CLAUDE.local.md")

    tried, waiting = set(texts), list(texts)
    while waiting:
        importer = waiting.pop(0)
        for written in _IMPORT.findall(_CODE.sub("", texts.get(importer, ""))):
            name = posixpath.normpath(posixpath.join(posixpath.dirname(importer), written))
            if written.startswith("~") or name.startswith(("/", "../")):
                warn(f"children are not shown what {importer} imports from outside the workspace")
            elif name not in tried and len(tried) >= _MOST_IMPORTS:
                warn(f"children are shown only the first {_MOST_IMPORTS} files of the project's instructions")
            elif name not in tried:
                tried.add(name)
                waiting.append(name)
                await load(name)

    whole = "\n\n".join(f"Contents of {name}:\n\n{text}" for name, text in texts.items() if text)
    if len(whole) > _MOST_CHARACTERS:
        warn(f"children are shown only the first {_MOST_CHARACTERS:,} characters of {', '.join(texts)}")
    return clip(whole, _MOST_CHARACTERS)
