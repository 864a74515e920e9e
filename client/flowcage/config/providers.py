"""The `[providers.NAME]` tables."""

import dataclasses
import pkgutil
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_type_hints

from pydantic import BeforeValidator, Field, PlainValidator, ValidationInfo, create_model

from flowcage.config.tables import FilePath, Table, refuse_unknown_keys
from flowcage.providers.acp.permissions import Permissions
from flowcage.providers.agent_types import AgentTypes
from flowcage.providers.model.settings import ProviderSettings
from flowcage.seam.errors import describe, misconfigured
from flowcage.seam.providers import ProviderLike


def _is_command(command: object) -> object:
    if isinstance(command, str) or (isinstance(command, list) and all(isinstance(word, str) for word in command)):
        return command
    raise ValueError("must be a string, or a list of strings")


_Command = Annotated[str | list[str], BeforeValidator(_is_command)]


class McpServerTable(Table):
    command: str | None = None
    args: list[str] | None = None
    env: dict[str, str] | None = Field(default=None, repr=False)
    url: str | None = None
    api_key_env: str | None = None
    name: str | None = None


def _optional_keys(settings: Any, *, without: tuple[str, ...]) -> Any:
    """A table with a key for each field of `settings`."""
    types = get_type_hints(settings, include_extras=True)
    names = [field.name for field in dataclasses.fields(settings) if field.name not in without]
    keys: dict[str, Any] = {name: (types[name] | None, Field(default=None, repr=False)) for name in names}
    return create_model("Keys", __base__=Table, **keys)


if TYPE_CHECKING:

    class _ModelKeys(Table):
        base_url: str | None = None

else:
    # An API key does not belong in a file, and agent types have a table of their own.
    _ModelKeys = _optional_keys(ProviderSettings, without=("api_key", "agent_types"))


class ModelTable(_ModelKeys):
    """Here are only the settings that are written otherwise in TOML than in Python."""

    model: str
    aliases: dict[str, str] | None = None
    allow: list[str] | None = None
    approve: list[str] | None = None
    prices: dict[str, dict[str, float]] | None = None
    tools: list[str] | None = None
    mcp_servers: list[McpServerTable] | None = None
    workspace: FilePath | None = None

    def build(self, agent_types: AgentTypes) -> ProviderLike:
        from flowcage.providers.model import ModelProvider

        settings = self.given()
        settings["tools"] = [_import_tool(name) for name in self.tools or ()]
        settings["mcp_servers"] = [server.given() for server in self.mcp_servers or ()]
        return ModelProvider(**settings, agent_types=agent_types)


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


class CommandTable(Table):
    command: _Command
    cwd: FilePath | None = None
    enforces_restrictions: bool | None = None
    workspace_only: bool | None = None

    def build(self, agent_types: AgentTypes) -> ProviderLike:
        from flowcage.providers.command import CommandProvider

        return CommandProvider(**{"cwd": Path.cwd(), **self.given()}, agent_types=agent_types)


class AcpTable(Table):
    acp_command: _Command
    cwd: FilePath | None = None
    env: dict[str, str] | None = Field(default=None, repr=False)
    permissions: Permissions | None = None
    max_processes: int | None = None
    enforces_restrictions: bool | None = None

    def build(self, agent_types: AgentTypes) -> ProviderLike:
        from flowcage.providers.acp import AcpProvider

        settings = {"cwd": Path.cwd(), **self.given()}
        return AcpProvider(settings.pop("acp_command"), **settings, agent_types=agent_types)


AnyProviderTable = ModelTable | CommandTable | AcpTable
KINDS: dict[str, type[AnyProviderTable]] = {"model": ModelTable, "command": CommandTable, "acp_command": AcpTable}


def _by_its_keys(table: object, info: ValidationInfo) -> AnyProviderTable:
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
    return kind.model_validate(table, context=info.context)


ProviderTable = Annotated[AnyProviderTable, PlainValidator(_by_its_keys)]
