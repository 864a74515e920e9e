"""Which tools a child may have, by its agent type's `tools` and by `disallowedTools`.

A rule is written as in Claude Code: `Read`, `Bash(git diff:*)`, `mcp__server`, `mcp__server__tool`, with `*` for any
text. Where a rule is finer than we can enforce, or unclear, the child gets less, never more.
"""

import difflib
import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from flowcage.providers.agent_types import AgentType
from flowcage.seam.agents import AgentRequest
from flowcage.seam.errors import ErrorCode, WorkflowError, invalid, misconfigured
from flowcage.seam.text import one_line

NO_TOOLS = "the model has no tools and no workspace, so a child knows only its prompt; --workspace DIR gives it files"

_OUR_NAMES = {
    "bash": "shell",
    "edit": "edit_file",
    "glob": "list_files",
    "grep": "search_files",
    "ls": "list_files",
    "multiedit": "edit_file",
    "read": "read_file",
    "write": "write_file",
}
_OTHERS_OF_CLAUDE_CODE = {"bashoutput", "killbash", "killshell", "lsp", "powershell", "skill", "task", "todowrite"}
# A rule about certain paths covers every tool that could reach them in the same way.
_SAME_REACH = ({"read_file", "search_files", "list_files"}, {"edit_file", "write_file"})


class ToolName(NamedTuple):
    name: str
    """For an MCP tool, what its server calls it."""
    server: str | None = None
    is_server_named_by_host: bool = False
    """If not, the project may know the server by another name than the one that it gives itself."""


Tools = Mapping[str, ToolName]
"""The tools, by the name that the model sees."""


def choose_tools(tools: Tools, request: AgentRequest, agent_type: AgentType, *, has_more: bool = False) -> list[str]:
    """The tools that the child may have. `has_more` says that MCP servers, not yet started, offer further ones."""
    kept, missing = set(tools) if agent_type.tools is None else set(), []
    for rule in agent_type.tools or ():
        allowed = _allowed(rule, tools)
        kept |= allowed
        if not allowed and not (has_more and not rule[:1].isupper()):
            missing.append(rule)
    if missing:
        request.warn(
            f"agent type '{request.agent_type}' runs without {', '.join(missing)}: "
            "the model provider has no such tools for it"
        )
    for rule in request.disallowed_tools:
        certain = _matching(_split(rule)[0], tools)
        if not certain:
            _refuse_a_typo(rule, tools, kept)
        in_doubt = _in_doubt(rule, tools, certain) & kept
        kept -= certain | in_doubt
        if in_doubt:
            request.warn(
                f"disallowedTools has {one_line(rule)}, which cannot be applied exactly, "
                f"so the child gets no {', '.join(sorted(in_doubt))} at all"
            )
    return [key for key in tools if key in kept]


def _refuse_a_typo(rule: str, tools: Tools, kept: set[str]) -> None:
    """Refuses a rule that nearly names one of the child's tools. A rule may name a tool that this provider lacks."""
    name = _split(rule)[0]
    if name in _OUR_NAMES or name in _OUR_NAMES.values() or name in _OTHERS_OF_CLAUDE_CODE or name.startswith("mcp__"):
        return
    known = sorted({spelling for key in kept for spelling in _names(key, tools[key])})
    for part in re.split(r"[./:]", name, maxsplit=3):
        if meant := difflib.get_close_matches(part, known, n=1, cutoff=0.75):
            raise invalid(f"disallowedTools has {one_line(rule, 80)!r}, which names no tool; did you mean {meant[0]}?")


def tools_to_approve(rules: Sequence[str], tools: Tools, *, has_more: bool = False) -> set[str]:
    """The tools that need approval. A rule that matches none is refused, or the tool it meant would run unasked."""
    held = set()
    for rule in rules:
        name, is_partial = _split(rule)
        if is_partial:
            raise misconfigured(f"approve has {one_line(rule)!r}, but takes whole tools: write only the tool's name")
        found = _matching(name, tools)
        # Only some runs and children have the tools for files.
        if not (found or has_more or our_name(name) in _OUR_NAMES.values()):
            known = ", ".join(tools) or "none"
            raise misconfigured(f"approve has {one_line(rule)!r}, which names no tool; the tools are: {known}")
        held |= found
    return held


def refuse_unenforceable(request: AgentRequest, agent_type: AgentType, child: str, fix: str) -> None:
    """Refuses restrictions on tools and turns, for a `child` that has tools and a loop of its own."""
    restrictions = []
    if agent_type.tools is not None:
        restrictions.append(f"the list of tools of agent type {request.agent_type!r}")
    if request.disallowed_tools:
        restrictions.append(f"disallowedTools ({one_line(', '.join(request.disallowed_tools))})")
    if agent_type.max_turns:
        restrictions.append(f"the maxTurns of agent type {request.agent_type!r}")
    if restrictions:
        raise WorkflowError(ErrorCode.AGENT_START, f"{' and '.join(restrictions)} cannot be enforced on {child}: {fix}")


def our_name(name: str) -> str:
    return _OUR_NAMES.get(name.lower(), name.lower())


def _allowed(rule: str, tools: Tools) -> set[str]:
    name, is_partial = _split(rule)
    if is_partial:
        return set()
    found = _matching(name, tools)
    if found or not name.startswith("mcp__"):
        return found
    # The rule's server may have another name here, or its tool be a function. Accept that if just one tool matches.
    found = {key for key, tool in tools.items() if tool.name.lower() == _server_and_tool(name)[1]}
    return found if len(found) == 1 and not tools[min(found)].is_server_named_by_host else set()


def _in_doubt(rule: str, tools: Tools, certain: set[str]) -> set[str]:
    """The tools that a rule may be meant to forbid, where it cannot be applied exactly."""
    name, is_partial = _split(rule)
    if name.startswith("mcp__") and not certain:
        pattern = _server_and_tool(name)[1]
        unsure = {key: tool for key, tool in tools.items() if not tool.is_server_named_by_host}
        return {
            key
            for key, tool in unsure.items()
            if any(fnmatchcase(own, pattern) if tool.server else own == pattern for own in _spellings(tool.name))
        }
    if not is_partial:
        return set()
    reach = next((reach for reach in _SAME_REACH if our_name(name) in reach), set())
    # A shell reaches every path.
    reach = reach and reach | {"shell"}
    return certain | {key for key, tool in tools.items() if our_name(tool.name) in reach}


def _matching(pattern: str, tools: Tools) -> set[str]:
    return {key for key, tool in tools.items() if any(fnmatchcase(name, pattern) for name in _names(key, tool))}


def _names(key: str, tool: ToolName) -> set[str]:
    names = {key.lower(), tool.name.lower(), our_name(tool.name)}
    if tool.server:
        names |= _spellings(f"mcp__{tool.server}") | _spellings(f"mcp__{tool.server}__{tool.name}")
    return names | {theirs for theirs, ours in _OUR_NAMES.items() if ours in names}


def _spellings(name: str) -> set[str]:
    """The ways to write `name` in a rule. Claude Code shows a server's `repo.delete` as `repo_delete`."""
    return {name.lower(), "".join(each if each.isalnum() or each == "-" else "_" for each in name.lower())}


def _split(rule: str) -> tuple[str, bool]:
    """The tool's name, and whether the rule is about only some of its uses."""
    name, _, uses = rule.strip().lower().partition("(")
    return name.strip(), uses not in ("", "*)", ")")


def _server_and_tool(name: str) -> tuple[str, str]:
    server, _, tool = name.removeprefix("mcp__").partition("__")
    return server, tool or "*"
