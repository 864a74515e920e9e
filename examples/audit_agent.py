"""The child for audit.js when there is no model: real checks, with the standard library alone.

flowcage starts it once for each `agent()` call, with the prompt on stdin. It takes its task from FLOWCAGE_PHASE and its
paths from the prompt's "- " lines, and prints JSON that fits the call's schema.
"""

from __future__ import annotations

import ast
import json
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

ROOT = Path.cwd().resolve()
CODE = re.compile(r"^ *```.*?^ *```|`[^`\n]*`", re.DOTALL | re.MULTILINE)
RELATIVE_LINK = re.compile(r"\]\((?![a-z]+:|/)([^)#\s]+)[^)\n]*\)")
CONFLICT_MARKER = re.compile(r"^(<{7}|>{7}) ", re.MULTILINE)

Finding = tuple[int, str, str]  # line, rule, detail


def is_inside(path: Path) -> bool:
    return path.resolve().is_relative_to(ROOT)


def confined(name: str) -> Path:
    """The script wrote the prompt, so a path in it is untrusted."""
    path = ROOT / name
    if not is_inside(path) or not path.exists():
        sys.exit(f"{name} is not a file or folder inside {ROOT}")
    return path


def audited_files(path: Path) -> Iterator[str]:
    if path.is_file() and path.suffix in (".py", ".md") and is_inside(path):
        yield path.relative_to(ROOT).as_posix()
    elif path.is_dir():
        for entry in sorted(path.iterdir()):
            if not entry.name.startswith(".") and not entry.is_symlink():
                yield from audited_files(entry)


def check_python(text: str) -> Iterator[Finding]:
    try:
        module = ast.parse(text)
    except SyntaxError as error:
        yield error.lineno or 1, "syntax", error.msg
        return
    if module.body and ast.get_docstring(module) is None:
        yield 1, "docstring", "the module does not say what it is for"
    for node in ast.walk(module):
        if isinstance(node, ast.ExceptHandler) and node.type is None:
            yield node.lineno, "bare-except", "this also catches KeyboardInterrupt"


def check_markdown(text: str, folder: Path) -> Iterator[Finding]:
    prose = CODE.sub(lambda code: "\n" * code[0].count("\n"), text)
    for link in RELATIVE_LINK.finditer(prose):
        target = folder / unquote(link[1])
        if not (is_inside(target) and target.exists()):
            yield line_of(link), "broken-link", f"{link[1]} is not in the repository"


def check(path: Path) -> Iterator[Finding]:
    text = read(path)
    for marker in CONFLICT_MARKER.finditer(text):
        yield line_of(marker), "conflict-marker", "a merge was left unfinished"
    yield from check_python(text) if path.suffix == ".py" else check_markdown(text, path.parent)


def read(path: Path) -> str:
    return path.read_text(encoding="utf-8-sig", errors="replace")


def line_of(found: re.Match[str]) -> int:
    return found.string.count("\n", 0, found.start()) + 1


def answer(phase: str | None, items: list[str]) -> dict[str, object]:
    if phase == "List":
        return {"files": sorted({file for name in items for file in audited_files(confined(name))})}
    if phase == "Check":
        return {
            "findings": [
                {"file": name, "line": line, "rule": rule, "detail": detail}
                for name in items
                for line, rule, detail in check(confined(name))
            ]
        }
    if phase == "Confirm":
        name, line, rule = items[0].rsplit(":", 2)
        path = confined(name)
        return {
            "confirmed": any(finding[:2] == (int(line), rule) for finding in check(path)),
            "quote": "".join(read(path).split("\n")[int(line) - 1 : int(line)]).strip(),
        }
    sys.exit(f"this command is the child of audit.js, which has no phase {phase!r}")


if __name__ == "__main__":
    bullets = re.findall(r"^- (.+)$", sys.stdin.buffer.read().decode(), re.MULTILINE)
    json.dump(answer(os.environ.get("FLOWCAGE_PHASE"), bullets), sys.stdout)
