"""What a tool is to the agent loop, and how a Python function becomes one."""

import re
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import pydantic_ai
from pydantic import PydanticUserError, ValidationError
from pydantic_ai.tools import ToolDefinition
from pydantic_core import to_json

from flowcage.providers.capture import CAPTURE_TOOL
from flowcage.providers.model.tool_errors import ToolError
from flowcage.seam.errors import describe, misconfigured
from flowcage.seam.text import path_text

_PORTABLE_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
_CLAUDE_CODE_NAMES = {
    "Edit": "edit_file",
    "Glob": "list_files",
    "Grep": "search_files",
    "LS": "list_files",
    "MultiEdit": "edit_file",
    "Read": "read_file",
    "Write": "write_file",
}


@dataclass(frozen=True)
class Tool:
    definition: ToolDefinition
    run: Callable[[dict[str, Any]], Awaitable[str]]


def function_tool(function: Callable[..., Any]) -> Tool:
    """The schema comes from the type hints, and the descriptions from the docstring."""
    if not _PORTABLE_NAME.fullmatch(getattr(function, "__name__", "")):
        raise misconfigured(f"the tool {function!r} needs a name of at most 64 ASCII characters: define it with def")
    try:
        described = pydantic_ai.Tool(function, takes_ctx=False)
    except (pydantic_ai.UserError, PydanticUserError, NameError) as error:
        reason = describe(error).partition("\n")[0]
        raise misconfigured(f"the tool {function.__name__} needs parameters of JSON types ({reason})") from None
    signature = described.function_schema

    async def run(arguments: dict[str, Any]) -> str:
        try:
            checked = signature.validator.validate_json(to_json(arguments))
        except ValidationError as error:
            faults = (f"{path_text(fault['loc']) or '(root)'}: {fault['msg']}" for fault in error.errors())
            raise ToolError("invalid arguments: " + "; ".join(faults)) from None
        # The second argument is an agent's context, which a function with `takes_ctx=False` never sees.
        result = await signature.call(checked, cast(Any, None))
        return result if isinstance(result, str) else to_json(result, fallback=str).decode()

    return Tool(described.tool_def, run)


def by_name(tools: Iterable[Tool]) -> dict[str, Tool]:
    named: dict[str, Tool] = {}
    for tool in tools:
        name = tool.definition.name
        if name in named or name == CAPTURE_TOOL:
            raise misconfigured(f"the tool name {name} is already taken: rename that tool, or leave it out")
        named[name] = tool
    return named


def narrow(tools: dict[str, Tool], wanted: Sequence[str]) -> tuple[dict[str, Tool], list[str]]:
    """Those of `tools` that an agent type lists, and the names in its list that match none."""
    ours = {name: name if name in tools else _from_claude_code(name) for name in wanted}
    kept = {name: tool for name, tool in tools.items() if name in ours.values()}
    return kept, [name for name in wanted if ours[name] not in tools]


def _from_claude_code(name: str) -> str:
    return name.split("__", 2)[-1] if name.startswith("mcp__") else _CLAUDE_CODE_NAMES.get(name, name)
