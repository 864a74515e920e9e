"""The `[providers.NAME]` tables."""

from typing import Annotated, Any

from pydantic import PlainValidator, ValidationInfo

from flowcage.config.tables import FilePath, refuse_unknown_keys, table_of
from flowcage.config.tools import import_tool
from flowcage.models.settings import CatalogSettings
from flowcage.providers.acp.provider import AcpProvider, AcpSettings
from flowcage.providers.agent_types import AgentTypes
from flowcage.providers.coding.provider import CodingAgentProvider, CodingAgentSettings
from flowcage.providers.command import CommandProvider, CommandSettings
from flowcage.providers.model.provider import ModelProvider
from flowcage.providers.model.settings import McpServer, ProviderSettings
from flowcage.providers.process import Command
from flowcage.providers.programs import NEEDS_A_KEY
from flowcage.seam.errors import WorkflowError, misconfigured
from flowcage.seam.providers import ProviderLike


# An API key does not belong in a file.
class CatalogTable(table_of(CatalogSettings, without=("api_key",))):  # type: ignore[misc]
    """The keys that set up a model. In the table of a program, they set up the one that it reaches by the gateway."""

    model: str | None = None
    aliases: dict[str, str] | None = None
    allow: list[str] | None = None
    allow_fields: list[str] | None = None
    prices: dict[str, dict[str, float]] | None = None

    def model_settings(self) -> dict[str, Any]:
        return {key: value for key, value in self.given().items() if key in CatalogTable.model_fields}

    def with_its_model(self) -> dict[str, Any]:
        """A program's settings, with a `ModelProvider` in the place of these keys."""
        own = {key: value for key, value in self.given().items() if key not in CatalogTable.model_fields}
        if self.model is None:
            return own
        try:
            return own | {"model": ModelProvider(**self.model_settings())}
        except WorkflowError as error:
            raise misconfigured(f"{error}. {NEEDS_A_KEY}") if "needs an API key" in error.message else error from None


# Agent types have a table of their own.
class ModelTable(CatalogTable, table_of(ProviderSettings, without=("api_key", "agent_types"))):  # type: ignore[misc]
    model: str
    approve: list[str] | None = None
    tools: list[str] | None = None
    mcp_servers: list[McpServer] | None = None
    workspace: FilePath | None = None

    def build(self, agent_types: AgentTypes) -> ProviderLike:
        tools = [import_tool(name) for name in self.tools or ()]
        return ModelProvider(**self.given() | {"tools": tools}, agent_types=agent_types)


class CommandTable(CatalogTable, table_of(CommandSettings, without=("model", "agent_types"))):  # type: ignore[misc]
    cwd: FilePath | None = None

    def build(self, agent_types: AgentTypes) -> ProviderLike:
        return CommandProvider(**self.with_its_model(), agent_types=agent_types)


class AcpTable(CatalogTable, table_of(AcpSettings, without=("command", "model", "agent_types"))):  # type: ignore[misc]
    acp_command: Command
    cwd: FilePath | None = None

    def build(self, agent_types: AgentTypes) -> ProviderLike:
        settings = self.with_its_model()
        return AcpProvider(settings.pop("acp_command"), **settings, agent_types=agent_types)


class AgentTable(CatalogTable, table_of(CodingAgentSettings, without=("model", "agent_types"))):  # type: ignore[misc]
    program: str | None = None
    cwd: FilePath | None = None

    def build(self, agent_types: AgentTypes) -> ProviderLike:
        if self.model is None:
            raise misconfigured(f"the agent {self.agent!r} needs a model, as in --model openai:gpt-5.5. {NEEDS_A_KEY}")
        return CodingAgentProvider(**self.with_its_model(), agent_types=agent_types)


AnyProviderTable = ModelTable | CommandTable | AcpTable | AgentTable
_PROGRAMS: dict[str, type[AnyProviderTable]] = {"command": CommandTable, "acp_command": AcpTable, "agent": AgentTable}
KINDS: dict[str, type[AnyProviderTable]] = {"model": ModelTable, **_PROGRAMS}


def _provider_table(table: object, info: ValidationInfo) -> AnyProviderTable:
    """Validate a table as the kind of provider that its keys name."""
    if isinstance(table, AnyProviderTable):
        return table
    if not isinstance(table, dict):
        raise ValueError("must be a table: each provider has a name, as in [providers.main]")
    refuse_unknown_keys(table, [key for kind in KINDS.values() for key in kind.model_fields])
    named = [key for key in _PROGRAMS if key in table] or [key for key in KINDS if key in table]
    if len(named) != 1:
        raise ValueError(f"give a model, or exactly one of {', '.join(_PROGRAMS)}, which may have a model too")
    kind = KINDS[named[0]]
    without_a_model = set() if "model" in table else CatalogTable.model_fields.keys() - {"model"}
    keys = [key for key in kind.model_fields if key not in without_a_model]
    if foreign := [key for key in table if key not in keys]:
        raise ValueError(f"{foreign[0]} does not go with {named[0]}; the keys that do: {', '.join(keys)}")
    checked: AnyProviderTable = kind.model_validate(table, context=info.context)
    return checked


ProviderTable = Annotated[AnyProviderTable, PlainValidator(_provider_table)]
