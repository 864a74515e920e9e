"""What a function or an MCP server supplies for a script's tool."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any

from flowcage.seam.model import Frozen

Invocation = Callable[[], Awaitable[Any]]
"""One call of a tool, with arguments that have been checked."""


class BadArguments(Exception):
    """The arguments do not fit the tool. The script is told why."""


@dataclass(frozen=True)
class ToolDefinition:
    """What a tool takes and gives, and the way to call it."""

    description: str
    input_schema: dict[str, Any]
    output_schema: dict[str, Any] | None
    bind: Callable[[dict[str, Any]], Awaitable[Invocation]]
    """Checks the arguments without calling the tool, and raises `BadArguments`."""


class ToolServer(Frozen):
    """The base of `McpServer`, whose connection the core does not load."""

    def secrets(self) -> list[str]:
        """The keys that it is given, which its results must not pass on."""
        raise NotImplementedError

    def connect(self, on_lost: Callable[[], object]) -> AbstractAsyncContextManager[Mapping[str, ToolDefinition]]:
        """Gives all its tools, by its own names for them. `on_lost` is called if a call finds the connection closed."""
        raise NotImplementedError
