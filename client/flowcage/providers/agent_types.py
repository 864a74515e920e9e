"""What a script's `agentType` names: a system prompt, with a model, tools and restrictions to go with it."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from flowcage.project.agent_files import (
    READING_TOOLS,
    agent_files,
    read_agent_file,
    split_rules,
    unclear_rule,
    undecodable,
)
from flowcage.project.folders import search_folders
from flowcage.project.links import real
from flowcage.project.plugins import plugin_folders
from flowcage.seam.agents import AgentRequest
from flowcage.seam.agents import AgentType as AgentType
from flowcage.seam.errors import invalid, misconfigured
from flowcage.seam.text import clip, faults_text

FOLDER = ".claude/agents"
_MODEL_TIERS = ("haiku", "sonnet", "opus", "fable")
# As in opus, opus[1m], claude-3-5-haiku-latest and us.anthropic.claude-sonnet-4-5-20250929-v1:0.
_CLAUDE_MODEL = re.compile(
    rf"(?:(?:\w+\.)?anthropic[./:])?(?:claude-(?:[\d.]+-)*)?({'|'.join(_MODEL_TIERS)})(?:[-@][\w.:@-]+)?(?:\[1m\])?"
)


AgentTypes = Mapping[str, AgentType | Mapping[str, Any]]

READER = "flowcage:reader"
"""The built-in workflows rely on it, so only the host may change it, and no file of a project."""
BUILT_IN = {
    "general-purpose": AgentType(""),
    "Explore": AgentType(
        "You explore a code base to answer a question. Search and read, and change nothing. "
        "Report what you found, with the file and line of each finding.",
        tools=READING_TOOLS,
    ),
    # In a private workspace, a program that cannot be held to these tools gets a worktree instead.
    READER: AgentType("You read code to do your task, and change nothing.", tools=READING_TOOLS),
    "Plan": AgentType(
        "You plan a change to a code base. Read what the change touches, and change nothing. "
        "Answer with ordered steps, the files that each one affects, and the risks.",
        tools=READING_TOOLS,
    ),
}


def claude_tier(model: str | None) -> str | None:
    """The tier, such as `sonnet`, of one of Claude's model names, or `None` for any other name.

    A provider that has neither the model nor its tier uses its default model.
    """
    found = _CLAUDE_MODEL.fullmatch(model.lower()) if model else None
    return found[1] if found else None


def check_agent_types(configured: AgentTypes | None) -> dict[str, AgentType]:
    """Validate a provider's `agent_types` setting, whose entries may be dicts. Raises `CONFIG_INVALID`."""
    if configured is None:
        return {}
    if isinstance(configured, Mapping):
        configured = {name: _on_its_built_in(name, given) for name, given in configured.items()}
    try:
        return TypeAdapter(dict[str, AgentType]).validate_python(configured)
    except ValidationError as error:
        faults = faults_text(error.errors(), "agent_types")
        raise misconfigured(
            f"{faults}. Each name takes {{prompt, model?, tools?, disallowed_tools?, isolation?, max_turns?, effort?, "
            "provider?}"
        ) from None


def _on_its_built_in(name: str, given: AgentType | Mapping[str, Any]) -> AgentType | Mapping[str, Any]:
    """An entry with no prompt changes the built-in type of its name, which keeps its restrictions."""
    if name in BUILT_IN and isinstance(given, Mapping) and "prompt" not in given:
        return {**vars(BUILT_IN[name]), **given}
    return given


def find_agent_type(
    name: str,
    configured: Mapping[str, AgentType] | None,
    project: Path,
    warn: Callable[[str], None] | None = None,
    script: str | None = None,
    confined_to: Sequence[Path] | None = None,
) -> AgentType:
    """Look up an agent type: in `configured`, then in the nearest file, then in plugins, then among the built-in ones.

    `warn` is told of settings in the file that have no effect here. `script` is the file of the script that asks.
    With `confined_to`, only those folders are searched, and not `project`, their parents or the home folder.
    """
    configured = configured or {}
    if name in configured:
        return configured[name]
    if name == READER:
        return BUILT_IN[name]
    projects, confined = ([project], False) if confined_to is None else (confined_to, True)
    files = agent_files([found for each in projects for found in search_folders(each, FOLDER, confined=confined)])
    if name not in files and name not in BUILT_IN:
        files |= agent_files(
            [found for each in projects for found in plugin_folders("agents", each, script, confined=confined)]
        )
    if name in files:
        return AgentType(**read_agent_file(files[name], warn or (lambda _: None)))
    if name in BUILT_IN:
        return BUILT_IN[name]
    known = clip(", ".join(sorted({*configured, *files, *BUILT_IN})), 2000)
    if unread := undecodable(files):
        fix = f"It may be in {unread[0]}, which is unreadable or not UTF-8 text; save it as UTF-8"
    elif ":" in name:
        fix = "Run the script from its plugin's folder, install the plugin in Claude Code, or add it to agent_types"
    else:
        fix = f"Add one as {FOLDER}/NAME.md"
    raise invalid(f"agent(): unknown agentType {clip(name, 200)!r}; the known ones are {known}. {fix}")


def apply_agent_type(
    request: AgentRequest, configured: Mapping[str, AgentType], project: Path
) -> tuple[AgentRequest, AgentType]:
    """Return the request with its agent type's options filled in, and that type.

    A call that names no type gets `general-purpose`. The call's own model and effort win, and restrictions add up.
    """
    name = request.agent_type
    found = request.definition or BUILT_IN["general-purpose"]
    if name is not None and request.definition is None:
        # Search the user's folder and never the run's copy, where a child could rewrite a sibling's restrictions.
        if request.workspace is not None and not real(project).is_relative_to(real(request.workspace.original)):
            project = request.workspace.original
        found = find_agent_type(name, configured, project, request.warn, request.filename, request.confined_to)
    model = found.model if request.model is None else request.model
    applied = replace(
        request,
        model=None if model == "inherit" else model,
        effort=request.effort or found.effort,
        isolation=request.isolation or found.isolation,
        disallowed_tools=tuple(dict.fromkeys(split_rules((*found.disallowed_tools, *request.disallowed_tools)))),
    )
    if unclear := unclear_rule(applied.disallowed_tools):
        raise invalid(f"agent(): disallowedTools has {unclear}")
    return applied, found
