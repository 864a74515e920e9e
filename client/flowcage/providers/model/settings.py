"""The provider's settings. Its constructor and its table in flowcage.toml are both made from `ProviderSettings`."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    ConfigDict,
    Field,
    SkipValidation,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
    with_config,
)

from flowcage.models.settings import AS_TUPLE, CatalogSettings, Count, settings_error
from flowcage.project.links import refuse_home
from flowcage.providers.agent_types import AgentTypes
from flowcage.seam.errors import misconfigured, nearest, needs_extra
from flowcage.seam.keys import Redactor, keys_among, read_key
from flowcage.seam.text import one_line
from flowcage.seam.tool_definitions import ToolDefinition, ToolServer


class McpServer(ToolServer):
    """An MCP server, for children or for scripts: a `command` that speaks stdio, or the `url` of streamable HTTP.

    `api_key_env` names one of the host's environment variables. A command inherits it; a URL is sent its value as a
    bearer token. `name` replaces the name that the server gives itself, and `cwd` is where a command starts.

    Its fields are also the keys of `[[providers.NAME.mcp_servers]]` and `[tool_servers.NAME]` in flowcage.toml.
    """

    model_config = ConfigDict(hide_input_in_errors=True)

    command: str | None = Field(default=None, min_length=1)
    args: tuple[str, ...] = ()
    env: dict[str, str] = Field(default_factory=dict, repr=False)
    cwd: Path | None = None
    url: str | None = Field(default=None, pattern=r"^https?://")
    api_key_env: str | None = None
    name: str | None = Field(default=None, pattern=r"^[A-Za-z0-9_-]{1,32}$")

    @model_validator(mode="before")
    @classmethod
    def _has_known_keys(cls, given: object) -> object:
        for key in given if isinstance(given, dict) else ():
            if key not in cls.model_fields:
                meant = nearest(str(key), cls.model_fields)
                raise ValueError(f"unknown key {one_line(str(key), 80)!r}; did you mean {meant!r}?")
        return given

    @field_validator("cwd")
    @classmethod
    def _starts_at_the_config_file(cls, cwd: Path | None, info: ValidationInfo) -> Path | None:
        return info.context / cwd.expanduser() if cwd and isinstance(info.context, Path) else cwd

    @model_validator(mode="after")
    def _has_one_transport(self) -> Self:
        if (self.command is None) == (self.url is None):
            raise ValueError("give either command or url")
        if self.url and (self.args or self.env or self.cwd):
            raise ValueError("args, env and cwd go with command, not with url")
        return self

    def read_key(self) -> str | None:
        return read_key(self.api_key_env, "an MCP server") if self.api_key_env else None

    def secrets(self) -> list[str]:
        return [os.environ.get(self.api_key_env or "", "").strip(), *keys_among(self.env)]

    def connect(self, on_lost: Callable[[], object]) -> AbstractAsyncContextManager[Mapping[str, ToolDefinition]]:
        with needs_extra("mcp", "a tool of an MCP server"):
            from flowcage.providers.mcp_script_tools import script_tools

        return script_tools(self, self.read_key(), Redactor(self.secrets()), on_lost)


@with_config(ConfigDict(extra="forbid", hide_input_in_errors=True))
@dataclass(frozen=True, repr=False)
class ProviderSettings(CatalogSettings):
    _: KW_ONLY
    output: Literal["tool", "native"] = "tool"
    """How a schema is answered: by a call to `structured_output`, or by the API's own JSON Schema mode."""
    tools: Annotated[Sequence[Callable[..., Any]], AS_TUPLE] = ()
    """Functions, plain or async, that every child may call. They run on the host."""
    mcp_servers: Annotated[Sequence[McpServer | Mapping[str, Any]], AS_TUPLE] = ()
    """Servers whose tools every child may call. Each child has a session, or a process, of its own."""
    workspace: Path | str | None = None
    """A folder that every child may list, read and search."""
    edit_worktrees: bool = False
    """Lets a child with `isolation: 'worktree'` write files in its worktree."""
    agent_types: SkipValidation[AgentTypes | None] = None
    """What a script's `agentType` may name, besides the files in `.claude/agents/`."""
    max_turns: Count = 50
    """The most replies that one child may ask of its model."""
    approve: Annotated[Sequence[str], AS_TUPLE] = ()
    """Tools whose every call waits until a person agrees."""

    def __post_init__(self) -> None:
        super().__post_init__()
        # As a path it would mean the working directory, and it is more likely an unset shell variable.
        if self.workspace == "":
            raise misconfigured("the workspace is an empty string: name a folder, such as '.'")
        if self.workspace is not None and not Path(self.workspace).is_dir():
            raise misconfigured(f"the workspace {self.workspace} is not a folder: create it, or name one that exists")
        if self.workspace is not None:
            refuse_home(Path(self.workspace))
        if self.edit_worktrees and self.workspace is None:
            raise misconfigured("edit_worktrees needs a workspace: set it to a folder in a git repository")

    def servers(self) -> list[McpServer]:
        try:
            return [McpServer.model_validate(entry) for entry in self.mcp_servers]
        except ValidationError as error:
            raise settings_error(error, "mcp_servers") from None


def checked_settings(given: dict[str, Any]) -> ProviderSettings:
    try:
        return TypeAdapter(ProviderSettings).validate_python(given)
    except ValidationError as error:
        raise settings_error(error) from None
