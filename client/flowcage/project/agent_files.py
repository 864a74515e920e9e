"""Agent definitions as Claude Code keeps them: Markdown files, with settings in their front matter."""

import difflib
import functools
import re
import textwrap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any, get_args

from flowcage.project.folders import NAME, Folder
from flowcage.seam.agents import Effort
from flowcage.seam.errors import WorkflowError, misconfigured
from flowcage.seam.text import one_line

READING_TOOLS = ("Read", "Glob", "Grep")

_MOST_BYTES = 1 << 20
# Settings are parsed on the event loop, so each must be short.
_LONGEST_SETTING = 16_000
_FRONT_MATTER = re.compile(r"\s*---+[^\S\n]*\n(.*?)^---+[^\S\n]*$", re.DOTALL | re.MULTILINE)
_ENTRY = re.compile(r"""^["']?([A-Za-z][\w-]*)["']?[^\S\n]*:""", re.MULTILINE)
# A line that was meant as a restriction, however it is indented or punctuated.
_RESTRICTION = re.compile(
    r"""^[^\w\n#]*((?:(?:dis)?allowed[-_ ]?)?tools|isolation|max[-_ ]?turns|permission[-_ ]?mode)[^\w\n]{0,4}?[:=：]""",
    re.MULTILINE | re.IGNORECASE,
)
# A line of dashes, also as an editor joins or replaces them.
_DASHES = re.compile(r"^[^\S\n]*[-‐-―−+=]+[^\S\n]*$", re.MULTILINE)
# The lines at the top that are not prose: blank, indented, bare punctuation, a list's items, or `key: value`.
_HEADER_LIKE = re.compile(r"\W*$|```\w+$|[ \t-]|[^\w#]*+\w[\w-]*+(?: \w+)?\W{0,4}?[:=：]")
# A rule such as `Bash(git add, git commit)` is one tool.
_TOOL = re.compile(r"""[^\s,;，、("']+(?:[ \t]*\([^)]*\))?""")
_TOOL_NAME = re.compile(r"[\w*]([\w*./:-]*[\w*])?", re.ASCII)
_APPLIED_KEYS = {"model", "effort", "tools", "disallowedtools", "isolation", "maxturns"}
_RESTRICTING_KEYS = ("tools", "disallowedtools", "isolation", "maxturns", "permissionmode")
# Claude Code's permission modes that take no tool away.
_OTHER_PERMISSION_MODES = ("", "default", "acceptedits", "auto", "bypasspermissions", "delegate", "dontask", "manual")
_DESCRIPTIVE_KEYS = {"name", "description", "color"}


class _Unusable(Exception):
    pass


@dataclass(frozen=True)
class AgentFile:
    path: Path
    plugin_root: Path | None
    duplicate: Path | None = None
    """Another file in its folder that claims the same name."""


def agent_files(folders: Sequence[Folder]) -> dict[str, AgentFile]:
    """Map each agent name in `folders` to its file. A script's text is only looked up here, never used as a path."""
    found: dict[str, AgentFile] = {}
    for folder in folders:
        by_name: dict[str, AgentFile] = {}
        by_file: dict[str, AgentFile] = {}
        for path in folder.files((".md",), deep=True):
            file, below = AgentFile(path, folder.plugin_root), path.relative_to(folder.path).parts[:-1]
            name = _declared_name(path)
            if name is not None:
                first = by_name.setdefault(folder.qualified(name), file)
                if first is not file:
                    by_name[folder.qualified(name)] = AgentFile(first.path, first.plugin_root, path)
                if folder.plugin:
                    by_name.setdefault(folder.qualified(*below, name), file)
            if NAME.fullmatch(path.stem) and not (below and path.stem == "README"):
                by_file.setdefault(folder.qualified(path.stem), file)
        found = by_file | by_name | found
    return found


def _declared_name(path: Path) -> str | None:
    try:
        status = path.stat()
        return _name_in(path, (status.st_ino, status.st_size, status.st_ctime_ns))
    except OSError:
        return None


@functools.lru_cache(maxsize=4096)
def _name_in(path: Path, version: object) -> str | None:
    """Read the `name` in a file's front matter. `version` is only part of the cache's key.

    A broken file still claims its name, so that its fault is reported and no other agent is used in its place.
    """
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        text = file.read(_MOST_BYTES).lstrip()
    header = _FRONT_MATTER.match(text)
    damaged = text if text.startswith("---") else _top_lines(text) if _DASHES.match(text) else ""
    _, entries = _entries(header[1] if header and header[1].strip() else damaged)
    written = next((value for key, value in entries if key.lower() == "name"), "")
    name = written.partition("\n")[0].partition(" #")[0].strip().strip("\"'“”‘’„")
    return name if NAME.fullmatch(name) else None


def undecodable(files: dict[str, AgentFile]) -> list[Path]:
    """The files that cannot be read as text, so that their `name` is unknown."""
    paths = []
    for path in {file.path for file in files.values() if _declared_name(file.path) is None}:
        try:
            _text(path)
        except _Unusable:
            paths.append(path)
    return sorted(paths)


def read_agent_file(file: AgentFile, warn: Callable[[str], None]) -> dict[str, Any]:
    """Read the fields of an `AgentType`. A restriction that is unclear, or that flowcage cannot apply, is an error."""
    fields, unused = _read(file.path)
    if file.duplicate:
        if _restrictions(fields) != _restrictions(_read(file.duplicate)[0]):
            raise _unusable(file.path, f"{file.duplicate} has the same name and other restrictions; rename one")
        warn(f"{file.path} and {file.duplicate} give the same name, and the first is used")
    if unused:
        warn(f"{file.path} has settings that flowcage does not apply: {', '.join(sorted(unused))}")
    if file.plugin_root:
        fields["prompt"] = fields["prompt"].replace("${CLAUDE_PLUGIN_ROOT}", str(file.plugin_root))
    return fields


def _read(path: Path) -> tuple[dict[str, Any], list[str]]:
    try:
        return _parse(_text(path))
    except _Unusable as error:
        raise _unusable(path, str(error)) from None


def _restrictions(fields: dict[str, Any]) -> tuple[object, ...]:
    return fields.get("tools"), fields.get("disallowed_tools", ()), fields.get("isolation"), fields.get("max_turns")


def _top_lines(text: str) -> str:
    return "".join(f"{line}\n" for line in takewhile(_HEADER_LIKE.match, text[:_LONGEST_SETTING].split("\n")))


def _unusable(path: Path, reason: str) -> WorkflowError:
    return misconfigured(f"the agent type in {path} is unusable: {reason}")


def _text(path: Path) -> str:
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise _Unusable("it is over 1 MiB; shorten it")
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise _Unusable(f"it cannot be read ({error.strerror})") from None
    except UnicodeDecodeError:
        raise _Unusable("it is not UTF-8 text; save it as UTF-8") from None
    # UTF-16 with no byte order mark decodes, and would hide its front matter.
    if "\0" in text:
        raise _Unusable("it holds a NUL byte, so it is not UTF-8 text; save it as UTF-8")
    return text


def _entries(front_matter: str) -> tuple[str, list[tuple[str, str]]]:
    """Split front matter into the text before its first entry, and the key and raw value of each entry.

    It is not parsed as a whole, because descriptions in real files are often not valid YAML.
    """
    before, *pieces = _ENTRY.split(textwrap.dedent(front_matter))
    return before, list(zip(pieces[::2], pieces[1::2], strict=True))


def _parse(text: str) -> tuple[dict[str, Any], list[str]]:
    if not re.search(r"\w", text):
        raise _Unusable("it is empty, so it would give every tool; write its definition, or remove it")
    header = _FRONT_MATTER.match(text)
    if header is None:
        if text.lstrip().startswith("---"):
            raise _Unusable("its front matter never ends; close it with a line of ---")
        if stray := _RESTRICTION.search(text if "---" in text or _DASHES.search(text) else _top_lines(text)):
            raise _Unusable(f"{stray[1]} would have no effect; begin the file with its front matter's line of ---")
        return {"prompt": text.strip()}, []

    if stray := _RESTRICTION.search(_top_lines(text[header.end() :])):
        raise _Unusable(f"{stray[1]} would have no effect below the front matter; put it between the two lines of ---")
    values, unused = _settings(header[1])
    tools = _tool_names("tools", values.get("tools", ""))
    if tools is not None and "*" in tools:
        tools = None
    if values.get("permissionmode") == "plan":
        tools = tuple(tool for tool in (READING_TOOLS if tools is None else tools) if tool in (*READING_TOOLS, "LS"))
    model, turns = values.get("model", ""), values.get("maxturns", "")
    if not isinstance(model, str):
        raise _Unusable("model must be one name")
    if not (isinstance(turns, str) and re.fullmatch(r"([1-9][0-9]{0,8})?", turns)):
        raise _Unusable("maxTurns must be a positive whole number")
    if values.get("isolation", "") not in ("", "worktree"):
        raise _Unusable("isolation must be worktree, or be left out")
    if values.get("effort", "") not in ("", *get_args(Effort)):
        unused.append("effort")
        del values["effort"]
    fields = {
        "prompt": text[header.end() :].strip(),
        "model": None if model in ("", "inherit") else model,
        "tools": tools,
        "disallowed_tools": _tool_names("disallowedTools", values.get("disallowedtools", "")) or (),
        "isolation": values.get("isolation") or None,
        "max_turns": int(turns) if turns else None,
        "effort": values.get("effort") or None,
    }
    return fields, unused


def _settings(front_matter: str) -> tuple[dict[str, object], list[str]]:
    """Return the values that apply, under keys in lower case with no `-` or `_`, and the keys that have no effect."""
    before, entries = _entries(front_matter)
    _refuse_stray_restriction(before.replace(",", "\n"))
    values: dict[str, object] = {}
    unused = []
    for spelt, written in entries:
        key = re.sub("[-_]", "", spelt.lower())
        key = "tools" if key == "allowedtools" else key
        if not written.lstrip().startswith(("|", ">")) and key != "mcpservers":
            _refuse_stray_restriction(written.partition("\n")[2])
        if key in values:
            raise _Unusable(f"it sets {spelt} twice; keep one")
        mode = str(_value(spelt, written)).lower() if key == "permissionmode" else ""
        if key in _APPLIED_KEYS:
            values[key] = _value(spelt, written)
        elif key == "permissionmode" and mode not in _OTHER_PERMISSION_MODES:
            if mode != "plan":
                raise _Unusable(f"its {spelt} is not known; for a child that only reads, write `{spelt}: plan`")
            values[key] = mode
        elif key == "hooks" and re.search("PreToolUse|PermissionRequest", written):
            raise _Unusable("its hooks guard its tools, and flowcage runs no hooks; use tools or disallowedTools")
        elif re.search("tool|^permissions?$|^readonly$|^deny$|^disallow", key):
            raise _Unusable(f"{spelt} looks like a restriction, and is not known; write tools or disallowedTools")
        elif key != "permissionmode" and difflib.get_close_matches(key, _RESTRICTING_KEYS, cutoff=0.8):
            raise _Unusable(f"{spelt} looks like a misspelt restriction; correct it, or remove it")
        elif key not in _DESCRIPTIVE_KEYS:
            unused.append(spelt)
    return values, unused


def _refuse_stray_restriction(text: str) -> None:
    if stray := _RESTRICTION.search(text):
        raise _Unusable(f"{stray[1]} is not an entry of its own; write `{stray[1]}: ...` at the start of a line")


def _value(key: str, written: str) -> object:
    import yaml

    if len(written) > _LONGEST_SETTING:
        raise _Unusable(f"its {key} entry is over {_LONGEST_SETTING:,} characters; shorten it")
    if written.strip() == "*":
        return "*"
    try:
        # BaseLoader builds strings, lists and dicts, and nothing else.
        return yaml.load("value: " + written.replace("\t", " ").replace("\xa0", " "), yaml.BaseLoader)["value"]
    except (yaml.YAMLError, RecursionError):
        raise _Unusable(f"its {key} entry is not YAML; write it as `{key}: NAME`") from None


def _tool_names(key: str, tools: object) -> tuple[str, ...] | None:
    if tools == "":
        return None
    listed = tools if isinstance(tools, list) else [tools]
    if not all(isinstance(each, str) for each in listed):
        raise _Unusable(f"{key} must be names, separated by commas or in a list")
    text = ", ".join(map(str, listed))
    # An unclosed `Bash(git diff` would be read as plain `Bash`, which grants all of it.
    if "(" in _TOOL.sub("", text):
        raise _Unusable(f"{key} has a bracket that is not closed, or follows no name; write `Bash(git diff:*)`")
    rules = split_rules([text])
    if unclear := unclear_rule(rules):
        raise _Unusable(f"{key} has {unclear}")
    return rules


def unclear_rule(rules: Iterable[str]) -> str | None:
    """Describe the first rule whose name no tool could have, with the fix. Such a rule would forbid nothing."""
    for rule in rules:
        if not _TOOL_NAME.fullmatch(rule.partition("(")[0].strip()):
            return (
                f"{one_line(rule, 80)!r}, which is no tool's name; write plain names with commas, as in `Bash, Write`"
            )
    return None


def split_rules(written: Iterable[str]) -> tuple[str, ...]:
    """Split texts into single rules. One text may hold several, as `Bash, Write` does."""
    return tuple(rule for text in written for rule in _TOOL.findall(text))
