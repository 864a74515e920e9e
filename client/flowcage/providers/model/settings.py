"""The provider's settings as checked, plain data."""

from collections.abc import Callable
from typing import Any, Literal, Self

from pydantic import ConfigDict, DirectoryPath, Field, ValidationError, model_validator

from flowcage.providers.agent_types import AgentType
from flowcage.seam.errors import misconfigured
from flowcage.seam.model import Frozen
from flowcage.seam.text import path_text


class McpServer(Frozen):
    """An MCP server whose tools children get: a `command` that speaks stdio, or the `url` of streamable HTTP.

    `api_key_env` names one of the host's environment variables. A command inherits it; a URL is sent its value as a
    bearer token.
    """

    model_config = ConfigDict(hide_input_in_errors=True)

    command: str | None = Field(default=None, min_length=1)
    args: tuple[str, ...] = ()
    env: dict[str, str] = Field(default_factory=dict, repr=False)
    url: str | None = Field(default=None, pattern=r"^https?://")
    api_key_env: str | None = None

    @model_validator(mode="after")
    def _has_one_transport(self) -> Self:
        if (self.command is None) == (self.url is None):
            raise ValueError("give either command or url")
        if self.url and (self.args or self.env):
            raise ValueError("args and env go with command, not with url")
        return self


class Settings(Frozen):
    model: str
    base_url: str | None
    api_key_env: str | None
    aliases: dict[str, str]
    allow: tuple[str, ...]
    output: Literal["tool", "native"]
    tools: tuple[Callable[..., Any], ...]
    mcp_servers: tuple[McpServer, ...]
    workspace: DirectoryPath | None
    edit_worktrees: bool
    agent_types: dict[str, AgentType]
    max_turns: int = Field(ge=1, strict=True)
    max_retries: int = Field(ge=0, strict=True)
    max_tokens: int | None = Field(ge=1, strict=True)
    temperature: float | None = Field(ge=0, le=2, strict=True)


def checked_settings(**given: Any) -> Settings:
    # As a path it would mean the working directory, and it is more likely an unset shell variable.
    if given["workspace"] == "":
        raise misconfigured("the workspace is an empty string: name a folder, such as '.'")
    try:
        settings = Settings(**given)
    except ValidationError as error:
        raise misconfigured("model provider: " + "; ".join(map(_explain, error.errors()))) from None
    if settings.edit_worktrees and settings.workspace is None:
        raise misconfigured("edit_worktrees needs a workspace: set it to a folder in a git repository")
    return settings


def _explain(fault: Any) -> str:
    if fault["type"] == "path_not_directory":
        return f"the workspace {fault['input']} is not a folder: create it, or name one that exists"
    return f"{path_text(fault['loc'])}: {fault['msg']}"
