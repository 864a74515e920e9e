"""What a tool is to the agent loop, and how a Python function becomes one."""

import re
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, count
from typing import Any, cast

import pydantic_ai
from pydantic import PydanticUserError, ValidationError
from pydantic_ai.tools import ToolDefinition
from pydantic_core import to_json

from flowcage.providers.capture import CAPTURE_TOOL
from flowcage.providers.model.tool_errors import ToolError
from flowcage.seam.errors import describe, misconfigured
from flowcage.seam.text import faults_text

_PORTABLE_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")


@dataclass(frozen=True)
class ChildTool:
    definition: ToolDefinition
    run: Callable[[dict[str, Any]], Awaitable[str]]
    server: str | None = None
    """The MCP server that offers it."""
    listed_name: str | None = None
    """Its name there, which the model's name for it may differ from."""
    aliases: Mapping[str, Mapping[str, str | None]] = field(default_factory=dict)
    """Other names by which a model may call it, each with the arguments to rename, or with `None` to drop."""
    needs_approval: bool = False
    is_built_in: bool = False


def function_tool(function: Callable[..., Any]) -> ChildTool:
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
            raise ToolError(f"invalid arguments: {faults_text(error.errors())}") from None
        # The second argument is an agent's context, which a function with `takes_ctx=False` never sees.
        result = await signature.call(checked, cast(Any, None))
        return result if isinstance(result, str) else to_json(result, fallback=str).decode()

    return ChildTool(described.tool_def, run)


def by_name(tools: Sequence[ChildTool]) -> dict[str, ChildTool]:
    """The host cannot rename an MCP server's tool, so one whose name is shared gets its server's name before it."""
    uses = Counter([CAPTURE_TOOL, *(tool.definition.name for tool in tools)])
    named: dict[str, ChildTool] = {}
    for tool in tools:
        name = tool.definition.name
        if tool.server is not None and uses[name] > 1:
            longer = portable_name(f"{tool.server[:24]}__{name}")
            numbered = (f"{longer[:58]}_{number}" for number in count(2))
            name = next(free for free in chain([longer], numbered) if free not in uses and free not in named)
        elif name in named or name == CAPTURE_TOOL:
            raise misconfigured(f"the tool name {name} is already taken: rename that tool, or leave it out")
        named[name] = replace(tool, definition=replace(tool.definition, name=name))
    return named


def portable_name(name: str) -> str:
    """MCP allows dots in a name, and more length, than the model APIs do."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)[:64]
