"""Which tools each child gets."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Any

from flowcage.providers.model.editing import Editor
from flowcage.providers.model.keys import Redactor, read_key
from flowcage.providers.model.settings import Settings
from flowcage.providers.model.tools import Tool, by_name, function_tool, narrow
from flowcage.providers.model.workspace import Workspace
from flowcage.providers.worktree import working_directory
from flowcage.seam.agents import AgentRequest
from flowcage.seam.errors import ErrorCode, WorkflowError


class Toolbox:
    def __init__(self, settings: Settings) -> None:
        self.workspace = settings.workspace and settings.workspace.resolve()
        self._edit_worktrees = settings.edit_worktrees
        self._functions = [function_tool(function) for function in settings.tools]
        self._readers = self._file_tools(self.workspace, editable=False) if self.workspace else []
        self._servers = [
            (server, read_key(server.api_key_env, "an MCP server") if server.api_key_env else None)
            for server in settings.mcp_servers
        ]
        self.keys = [key for _, key in self._servers]
        # A clash of names should fail now, not in the first child that gets a worktree.
        most_file_tools = self._file_tools(self.workspace, editable=self._edit_worktrees) if self.workspace else []
        by_name([*self._functions, *most_file_tools])

    @asynccontextmanager
    async def open(
        self, request: AgentRequest, only: Sequence[str] | None, redactor: Redactor
    ) -> AsyncIterator[dict[str, Tool]]:
        """`only` is the agent type's list, which can take tools away but never add one."""
        async with AsyncExitStack() as stack:
            tools = [*self._functions, *(await self._enter_worktree(request, stack) or self._readers)]
            for server, key in self._servers:
                from flowcage.providers.model.mcp_tools import mcp_tools

                tools += await stack.enter_async_context(mcp_tools(server, key, redactor))
            named = by_name(tools)
            if only is not None:
                named, missing = narrow(named, only)
                if missing:
                    request.warn(
                        f"agent type '{request.agent_type}' runs without {', '.join(missing)}: "
                        "the model provider has no such tools for it"
                    )
            yield named

    async def _enter_worktree(self, request: AgentRequest, stack: AsyncExitStack) -> list[Tool]:
        if request.isolation is None:
            return []
        if self.workspace is None:
            raise WorkflowError(
                ErrorCode.AGENT_START,
                "isolation: 'worktree' needs a workspace: give the model provider one that is in a git repository",
            )
        folder = await stack.enter_async_context(working_directory(self.workspace, request))
        if not self._edit_worktrees:
            request.warn("a child can read its worktree but not change it: set edit_worktrees to allow that")
        if self._functions or self._servers:
            request.warn("isolation: 'worktree' moves only the file tools, not the host's functions or MCP servers")
        return self._file_tools(folder, editable=self._edit_worktrees)

    @staticmethod
    def _file_tools(folder: Path, *, editable: bool) -> list[Tool]:
        functions: list[Callable[..., Any]] = Workspace(folder).tools + (Editor(folder).tools if editable else [])
        return [function_tool(function) for function in functions]
