"""Which tools each child gets."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from pathlib import Path

from flowcage.providers.agent_types import AgentType
from flowcage.providers.folders import HostFolder, WorkspaceFolder
from flowcage.providers.model.file_tools import FileTools, shell_tool
from flowcage.providers.model.settings import ProviderSettings
from flowcage.providers.model.subfolder import starting_in
from flowcage.providers.model.tools import ChildTool, by_name, function_tool
from flowcage.providers.placement import Place
from flowcage.providers.tool_rules import NO_TOOLS, ToolName, choose_tools, tools_to_approve
from flowcage.seam.agents import AgentRequest
from flowcage.seam.keys import Redactor

_NO_KEYS = Redactor([])
"""For tools that write nothing, or are made only for their names."""


class Toolbox:
    """The tools that the host has configured. `read_folder` is the folder on the host that children may read."""

    def __init__(self, settings: ProviderSettings) -> None:
        self.read_folder = None if settings.workspace is None else Path(settings.workspace).resolve()
        self._edit_worktrees = settings.edit_worktrees
        self._functions = [function_tool(function) for function in settings.tools]
        self._readers = _host_tools(self.read_folder, _NO_KEYS, editable=False) if self.read_folder else []
        self._servers = [(server, server.read_key()) for server in settings.servers()]
        self.keys = [key for server, _ in self._servers for key in server.secrets()]
        # A clash of names should fail now, not in the first child that gets a worktree.
        most_file_tools = (
            _host_tools(self.read_folder, _NO_KEYS, editable=self._edit_worktrees) if self.read_folder else []
        )
        named = by_name([*self._functions, *most_file_tools])
        self._approve = settings.approve
        tools_to_approve(self._approve, self._names(named), has_more=bool(self._servers))

    @asynccontextmanager
    async def open(
        self, place: Place, agent_type: AgentType, redactor: Redactor
    ) -> AsyncIterator[dict[str, ChildTool]]:
        """Starts the MCP servers, and gives one child's tools. Its agent type and its call can only take some away."""
        async with AsyncExitStack() as stack:
            tools = self._own_tools(place.request, place.folder, redactor)
            for server, key in self._servers:
                from flowcage.providers.model.mcp import mcp_tools

                tools += await stack.enter_async_context(mcp_tools(server, key, redactor))
            named = by_name(tools)
            held = tools_to_approve(self._approve, self._names(named))
            chosen = choose_tools(self._names(named), place.request, agent_type)
            yield {name: replace(named[name], needs_approval=name in held) for name in chosen}

    def vet(self, request: AgentRequest, agent_type: AgentType) -> None:
        """Raises and warns as `open` would, except about MCP tools, which are not known until their server starts."""
        named = by_name(self._own_tools(request, self.read_folder, _NO_KEYS))
        if not (named or self._servers):
            request.warn(NO_TOOLS)
        choose_tools(self._names(named), request, agent_type, has_more=bool(self._servers))

    def _names(self, tools: dict[str, ChildTool]) -> dict[str, ToolName]:
        given = {server.name for server, _ in self._servers if server.name}
        return {
            key: ToolName(tool.listed_name or key, tool.server, tool.server in given) for key, tool in tools.items()
        }

    def _own_tools(self, request: AgentRequest, folder: Path | None, redactor: Redactor) -> list[ChildTool]:
        """The functions and the file tools."""
        if request.workspace is not None:
            files = FileTools(starting_in(WorkspaceFolder(request.workspace), request.cwd), redactor)
            shell = shell_tool(request.workspace, redactor, request.cwd)
            return [*self._functions, shell, *files.tools(editable=True)]
        if folder is None or (request.isolation is None and request.cwd is None):
            return [*self._functions, *self._readers]
        if request.isolation is None:
            return [*self._functions, *_host_tools(folder, redactor, editable=False, cwd=request.cwd)]
        if not self._edit_worktrees:
            request.warn("a child can read its worktree but not change it: set edit_worktrees to allow that")
        if self._functions or self._servers:
            request.warn("isolation: 'worktree' moves only the file tools, not the host's functions or MCP servers")
        return [*self._functions, *_host_tools(folder, redactor, editable=self._edit_worktrees, cwd=request.cwd)]


def _host_tools(folder: Path, redactor: Redactor, *, editable: bool, cwd: str | None = None) -> list[ChildTool]:
    return FileTools(starting_in(HostFolder(folder), cwd), redactor).tools(editable=editable)
