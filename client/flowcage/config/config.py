"""`Config`: the settings of a whole flowcage.toml, and the engine that they describe."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, Self

from pydantic import BeforeValidator, Field, PlainValidator, ValidationInfo, model_validator

from flowcage.config.providers import ProviderTable
from flowcage.config.sandboxes import SandboxTable
from flowcage.config.tables import Table, path_from_file, refuse_unknown_keys, table_of
from flowcage.config.tools import ToolServerTable, ToolTable
from flowcage.config.workspaces import WorkspaceTable
from flowcage.project.links import refuse_links_at_store
from flowcage.providers.agent_types import BUILT_IN, AgentType, check_agent_types
from flowcage.runs import is_url, refuse_a_switch
from flowcage.seam.errors import WorkflowError, misconfigured
from flowcage.seam.limits import Limits
from flowcage.seam.providers import ProviderLike
from flowcage.seam.text import one_line
from flowcage.seam.tools import ScriptTool

if TYPE_CHECKING:
    from flowcage.engine.engine import Engine


class AgentTypeTable(table_of(AgentType)):  # type: ignore[misc]
    prompt: str | None = None
    tools: list[str] | None = None
    disallowed_tools: list[str] | None = None


def _has_known_limits(table: object) -> object:
    refuse_unknown_keys(table, Limits.model_fields)
    return table


def _store_or_false(written: object, info: ValidationInfo) -> Path | str | Literal[False]:
    if written is True:
        raise ValueError("must be a path in quotes, or false; leave it out for the default")
    if isinstance(written, str):
        try:
            refuse_a_switch(written)
        except WorkflowError as error:
            raise ValueError(error.message) from None
        if is_url(written):
            return written
    return False if written is False else path_from_file(written, info)


class Config(Table):
    """The validated settings of a file. No tool is imported and nothing is started until `engine()` is called."""

    providers: dict[str, ProviderTable] = Field(default_factory=dict)
    agent_types: dict[str, AgentTypeTable] = Field(default_factory=dict)
    tools: dict[str, ToolTable] = Field(default_factory=dict)
    tool_servers: dict[str, ToolServerTable] = Field(default_factory=dict)
    limits: Annotated[Limits, BeforeValidator(_has_known_limits)] = Field(default_factory=Limits)
    sandbox: SandboxTable = Field(default_factory=SandboxTable)
    workspace: WorkspaceTable = Field(default_factory=WorkspaceTable)
    store: Annotated[Path | str | Literal[False] | None, PlainValidator(_store_or_false)] = Field(None, repr=False)
    """A `str` is a URL, which may hold a password."""

    @model_validator(mode="after")
    def _has_prompts(self) -> Self:
        for name, table in self.agent_types.items():
            if table.prompt is None and name not in BUILT_IN:
                raise ValueError(f"agent_types.{one_line(name, 80)}.prompt: is required")
        return self

    @model_validator(mode="after")
    def _has_the_servers_of_its_tools(self) -> Self:
        for name, table in self.tools.items():
            if table.server is not None and table.server not in self.tool_servers:
                raise ValueError(f"tools.{one_line(name, 80)}.server: add [tool_servers.{one_line(table.server, 80)}]")
        for name in self.tool_servers.keys() - {table.server for table in self.tools.values()}:
            raise ValueError(
                f"tool_servers.{one_line(name, 80)}: scripts get only the tools that are listed, so add a "
                "[tools.NAME] table with this server for each"
            )
        return self

    def engine(self, providers: Mapping[str, ProviderLike] | None = None) -> "Engine":
        """Build a new engine, to use in `async with`. Your own `providers` come before the file's."""
        from flowcage.engine.engine import Engine

        own = dict(providers or {})
        configured = {name: self.build_provider(name) for name in self.providers if name not in own}
        if not own and not configured:
            raise misconfigured("no provider is configured: add a [providers.NAME] table to flowcage.toml, or pass one")
        if isinstance(self.store, Path):
            refuse_links_at_store(self.store)
        return Engine(
            own | configured,
            limits=self.limits,
            sandbox=self.sandbox.build(),
            store=self.store or None,
            workspace=self.workspace.build(),
            tools=self.build_tools(),
        )

    def build_tools(self) -> list[ScriptTool]:
        """Import the functions that scripts may call. No MCP server is started."""
        return [table.build(name, self.tool_servers) for name, table in self.tools.items()]

    def build_provider(self, name: str) -> ProviderLike:
        return self.providers[name].build(self.agent_types_for(name, is_default=name == next(iter(self.providers))))

    def agent_types_for(self, provider: str, *, is_default: bool) -> dict[str, AgentType]:
        """A provider that is there for some agent types need not have the models that the default's types name."""
        types = self.build_agent_types()
        if is_default or all(each.provider != provider for each in types.values()):
            return types
        return {name: each for name, each in types.items() if each.provider or each.model is None}

    def build_agent_types(self) -> dict[str, AgentType]:
        return check_agent_types({name: table.given() for name, table in self.agent_types.items()})

    def with_limits(self, changes: Mapping[str, int | None]) -> "Config":
        limits = Limits.model_validate(self.limits.model_dump(exclude_unset=True) | dict(changes))
        return self.model_copy(update={"limits": limits})
