"""What a script's `agentType` names: a system prompt, with a model and tools to go with it."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError
from pydantic.dataclasses import dataclass

from flowcage.project.folders import named_files, search_folders
from flowcage.seam.agents import AgentRequest
from flowcage.seam.errors import WorkflowError, invalid, misconfigured
from flowcage.seam.text import clip, path_text

FOLDER = ".claude/agents"
MODEL_TIERS = ("haiku", "sonnet", "opus", "fable")
"""Names that Claude Code scripts give as `model`. A provider that lacks one uses its default."""

_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)^---[ \t]*$", re.DOTALL | re.MULTILINE)
_TOP_LEVEL_KEY = re.compile(r"^([A-Za-z][\w-]*)[ \t]*:(?=\s)", re.MULTILINE)
# A rule such as `Bash(git add, git commit)` is one tool.
_TOOL = re.compile(r"[^\s,(]+(?:\([^)]*\))?")
_KEYS_THAT_ACT = {"model", "tools"}
_KEYS_THAT_DESCRIBE = {"name", "description", "color"}


@dataclass(frozen=True, config=ConfigDict(extra="forbid", defer_build=True))
class AgentType:
    prompt: str
    """The child's system prompt. May be empty."""
    model: str | None = None
    """Used when the call names no model."""
    tools: tuple[str, ...] | None = None
    """The only tools that the child should have. `None` is all of the provider's."""


AgentTypes = Mapping[str, AgentType | Mapping[str, Any]]

_READING_TOOLS = ("Read", "Glob", "Grep")
BUILT_IN = {
    "general-purpose": AgentType(""),
    "Explore": AgentType(
        "You explore a code base to answer a question. Search and read, and change nothing. "
        "Report what you found, with the file and line of each finding.",
        tools=_READING_TOOLS,
    ),
    "Plan": AgentType(
        "You plan a change to a code base. Read what the change touches, and change nothing. "
        "Answer with ordered steps, the files that each one affects, and the risks.",
        tools=_READING_TOOLS,
    ),
}


def check_agent_types(configured: AgentTypes | None) -> dict[str, AgentType]:
    """A provider's `agent_types` setting, whose entries may be plain data, or `CONFIG_INVALID`."""
    if configured is None:
        return {}
    try:
        return TypeAdapter(dict[str, AgentType]).validate_python(configured)
    except ValidationError as error:
        faults = "; ".join(f"{path_text(('agent_types', *fault['loc']))}: {fault['msg']}" for fault in error.errors())
        raise misconfigured(f"{faults}. Each name takes {{prompt, model?, tools?: [NAME, ...]}}") from None


def find_agent_type(
    name: str,
    configured: Mapping[str, AgentType] | None,
    project: Path,
    warn: Callable[[str], None] | None = None,
) -> AgentType:
    """The host's own definition, else the nearest `.claude/agents/NAME.md`, else a built-in one.

    `warn` is told of settings in the file that have no effect here.
    """
    configured = configured or {}
    if name in configured:
        return configured[name]
    files = named_files(search_folders(project, FOLDER), (".md",))
    if name in files:
        return _read_definition(files[name], warn)
    if name in BUILT_IN:
        return BUILT_IN[name]
    known = ", ".join(sorted({*configured, *files, *BUILT_IN}))
    raise invalid(
        f"agent(): unknown agentType {clip(name, 200)!r}; the known ones are {known}. Add one as {FOLDER}/NAME.md"
    )


def requested_agent_type(request: AgentRequest, configured: Mapping[str, AgentType], project: Path) -> AgentType:
    """The call's agent type, or one that changes nothing. The call's own model replaces the type's."""
    name = request.agent_type
    found = AgentType("") if name is None else find_agent_type(name, configured, project, request.warn)
    return found if request.model is None else replace(found, model=request.model)


def _read_definition(path: Path, warn: Callable[[str], None] | None) -> AgentType:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise _unusable(path, f"it cannot be read ({error.strerror})") from error
    except UnicodeDecodeError as error:
        raise _unusable(path, "it is not UTF-8 text; save it as UTF-8") from error
    header = _FRONT_MATTER.match(text)
    if header is None:
        if text.lstrip().startswith("---"):
            raise _unusable(path, "its front matter never ends; close it with a line of ---")
        return AgentType(text.strip())

    # Entry by entry, because descriptions in real files are often not YAML.
    _, *pieces = _TOP_LEVEL_KEY.split(header[1])
    entries = dict(zip(pieces[::2], pieces[1::2], strict=True))
    if warn and (unused := entries.keys() - _KEYS_THAT_ACT - _KEYS_THAT_DESCRIBE):
        warn(f"{path} has settings that flowcage does not apply: {', '.join(sorted(unused))}")
    model, tools = (_entry_value(path, key, entries.get(key, "")) for key in ("model", "tools"))
    if not isinstance(model, str):
        raise _unusable(path, "model must be one name")
    return AgentType(
        text[header.end() :].strip(),
        model=None if model in ("", "inherit") else model,
        tools=_tool_names(path, tools),
    )


def _entry_value(path: Path, key: str, written: str) -> object:
    import yaml

    if written.strip() == "*":
        return "*"
    try:
        # BaseLoader builds strings, lists and dicts, and nothing else.
        return yaml.load(f"{key}:{written}", yaml.BaseLoader)[key]
    except yaml.YAMLError as error:
        raise _unusable(path, f"its {key} entry is not YAML; write it as `{key}: NAME`") from error


def _tool_names(path: Path, tools: object) -> tuple[str, ...] | None:
    if tools in ("", "*", ["*"]):
        return None
    if isinstance(tools, str):
        return tuple(_TOOL.findall(tools))
    if isinstance(tools, list) and all(isinstance(tool, str) for tool in tools):
        return tuple(tools)
    raise _unusable(path, "tools must be names, separated by commas or in a list")


def _unusable(path: Path, reason: str) -> WorkflowError:
    return misconfigured(f"the agent type in {path} is unusable: {reason}")
