"""The `[providers.NAME]` tables."""

import pkgutil
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import PlainValidator, ValidationInfo

from flowcage.config.tables import FilePath, refuse_unknown_keys, table_of
from flowcage.providers.acp.provider import AcpProvider, AcpSettings
from flowcage.providers.agent_types import AgentTypes
from flowcage.providers.command import CommandProvider, CommandSettings
from flowcage.providers.model.settings import McpServer, ProviderSettings
from flowcage.providers.process import Command
from flowcage.seam.errors import describe, misconfigured
from flowcage.seam.providers import ProviderLike


# An API key does not belong in a file, and agent types have a table of their own.
class ModelTable(table_of(ProviderSettings, without=("api_key", "agent_types"))):  # type: ignore[misc]
    model: str
    aliases: dict[str, str] | None = None
    allow: list[str] | None = None
    approve: list[str] | None = None
    prices: dict[str, dict[str, float]] | None = None
    tools: list[str] | None = None
    mcp_servers: list[McpServer] | None = None
    workspace: FilePath | None = None

    def build(self, agent_types: AgentTypes) -> ProviderLike:
        from flowcage.providers.model import ModelProvider

        tools = [_import_tool(name) for name in self.tools or ()]
        return ModelProvider(**self.given() | {"tools": tools}, agent_types=agent_types)


def _import_tool(name: str) -> Callable[..., Any]:
    try:
        tool: object = pkgutil.resolve_name(name)
    except Exception as error:
        raise misconfigured(
            f"cannot import the tool {name!r} ({describe(error)}): "
            "write MODULE:FUNCTION, and install the module or add its folder to PYTHONPATH"
        ) from error
    if not callable(tool):
        raise misconfigured(f"the tool {name!r} is not a function: write MODULE:FUNCTION")
    return tool


class CommandTable(table_of(CommandSettings, without=("agent_types",))):  # type: ignore[misc]
    cwd: FilePath | None = None

    def build(self, agent_types: AgentTypes) -> ProviderLike:
        return CommandProvider(**self.given(), agent_types=agent_types)


class AcpTable(table_of(AcpSettings, without=("command", "agent_types"))):  # type: ignore[misc]
    acp_command: Command
    cwd: FilePath | None = None

    def build(self, agent_types: AgentTypes) -> ProviderLike:
        settings = self.given()
        return AcpProvider(settings.pop("acp_command"), **settings, agent_types=agent_types)


AnyProviderTable = ModelTable | CommandTable | AcpTable
KINDS: dict[str, type[AnyProviderTable]] = {"model": ModelTable, "command": CommandTable, "acp_command": AcpTable}


def _provider_table(table: object, info: ValidationInfo) -> AnyProviderTable:
    """Validate a table as the kind of provider that its keys name."""
    if isinstance(table, AnyProviderTable):
        return table
    if not isinstance(table, dict):
        raise ValueError("must be a table: each provider has a name, as in [providers.main]")
    refuse_unknown_keys(table, [key for kind in KINDS.values() for key in kind.model_fields])
    named = [key for key in KINDS if key in table]
    if len(named) != 1:
        raise ValueError(f"give exactly one of {', '.join(KINDS)}")
    kind = KINDS[named[0]]
    if foreign := [key for key in table if key not in kind.model_fields]:
        raise ValueError(f"{foreign[0]} does not go with {named[0]}; the keys that do: {', '.join(kind.model_fields)}")
    checked: AnyProviderTable = kind.model_validate(table, context=info.context)
    return checked


ProviderTable = Annotated[AnyProviderTable, PlainValidator(_provider_table)]
