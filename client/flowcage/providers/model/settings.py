"""The provider's settings. Its constructor and its table in flowcage.toml are both made from `ProviderSettings`."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence, Set, ValuesView
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    SkipValidation,
    TypeAdapter,
    ValidationError,
    model_validator,
    with_config,
)

from flowcage.project.links import refuse_home
from flowcage.providers.agent_types import AgentTypes
from flowcage.seam.errors import WorkflowError, misconfigured
from flowcage.seam.model import Frozen
from flowcage.seam.text import faults_text

if TYPE_CHECKING:
    from pydantic_ai.models import Model

    ModelSpec = str | Model[Any]
else:
    # The router checks it, since importing pydantic-ai needs the extra.
    ModelSpec = Any


class McpServer(Frozen):
    """An MCP server whose tools children get: a `command` that speaks stdio, or the `url` of streamable HTTP.

    `api_key_env` names one of the host's environment variables. A command inherits it; a URL is sent its value as a
    bearer token. `name` replaces the name that the server gives itself.
    """

    model_config = ConfigDict(hide_input_in_errors=True)

    command: str | None = Field(default=None, min_length=1)
    args: tuple[str, ...] = ()
    env: dict[str, str] = Field(default_factory=dict, repr=False)
    url: str | None = Field(default=None, pattern=r"^https?://")
    api_key_env: str | None = None
    name: str | None = Field(default=None, pattern=r"^[A-Za-z0-9_-]{1,32}$")

    @model_validator(mode="after")
    def _has_one_transport(self) -> Self:
        if (self.command is None) == (self.url is None):
            raise ValueError("give either command or url")
        if self.url and (self.args or self.env):
            raise ValueError("args and env go with command, not with url")
        return self


_Dollars = Annotated[float, Field(ge=0, le=1e9, strict=True)]


class Price(Frozen):
    """In US dollars for a million tokens. Cached tokens cost as much as other input, unless it says otherwise."""

    input: _Dollars
    output: _Dollars
    cache_read: _Dollars | None = None
    cache_write: _Dollars | None = None


def _sendable(headers: Mapping[str, str]) -> Mapping[str, str]:
    for name, value in headers.items():
        if not (re.fullmatch(r"[A-Za-z0-9_-]+", name) and re.fullmatch(r"[!-~]([ -~]*[!-~])?", value)):
            raise ValueError("a header needs a plain name, and a value of printable ASCII with no space at its ends")
    return headers


# So that a set or a generator will do too.
_AS_TUPLE = BeforeValidator(lambda items: tuple(items) if isinstance(items, Set | Iterator | ValuesView) else items)
_Count = Annotated[int, Field(ge=1, strict=True)]
_Seconds = Annotated[float, Field(gt=0, le=86_400, strict=True)]


@with_config(ConfigDict(extra="forbid", hide_input_in_errors=True))
@dataclass(frozen=True, repr=False)
class ProviderSettings:
    model: ModelSpec
    """The default: `VENDOR:NAME`, a pydantic-ai `Model`, or with `base_url` a bare name."""
    _: KW_ONLY
    base_url: str | None = None
    """Where the default model's vendor is served. It is sent no key unless `api_key_env` or `api_key` gives one."""
    api_key_env: str | None = None
    """The environment variable with that vendor's key, in place of its usual one."""
    api_key: str | None = None
    extra_headers: Annotated[Mapping[str, str], AfterValidator(_sendable)] | None = None
    """Added to each request to the default model's vendor, as `extra_body` is."""
    extra_body: Mapping[str, JsonValue] | None = None
    aliases: Mapping[str, ModelSpec] | None = None
    """Names that a script may give as `model`, each with the model that it stands for."""
    allow: Annotated[Sequence[str], _AS_TUPLE] = ()
    """Further specs that a script may ask for."""
    output: Literal["tool", "native"] = "tool"
    """How a schema is answered: by a call to `structured_output`, or by the API's own JSON Schema mode."""
    tools: Annotated[Sequence[Callable[..., Any]], _AS_TUPLE] = ()
    """Functions, plain or async, that every child may call. They run on the host."""
    mcp_servers: Annotated[Sequence[McpServer | Mapping[str, Any]], _AS_TUPLE] = ()
    """Servers whose tools every child may call. Each child has a session, or a process, of its own."""
    workspace: Path | str | None = None
    """A folder that every child may list, read and search."""
    edit_worktrees: bool = False
    """Lets a child with `isolation: 'worktree'` write files in its worktree."""
    agent_types: SkipValidation[AgentTypes | None] = None
    """What a script's `agentType` may name, besides the files in `.claude/agents/`."""
    max_turns: _Count = 50
    """The most replies that one child may ask of its model."""
    max_retries: Annotated[int, Field(ge=0, strict=True)] = 8
    """How often one request is repeated after a rate limit or an outage."""
    max_tokens: _Count | None = None
    """The most output tokens in one reply. By default the server decides."""
    temperature: Annotated[float, Field(ge=0, le=2, strict=True)] | None = None
    context_window: _Count | None = None
    """In tokens, for the models of the default's vendor. By default, what pydantic-ai knows of each."""
    max_silence_seconds: _Seconds = 600
    """The longest wait for the next piece of a reply."""
    max_request_seconds: _Seconds = 3600
    approve: Annotated[Sequence[str], _AS_TUPLE] = ()
    """Tools whose every call waits until a person agrees."""
    prices: Mapping[str, Mapping[str, Any]] | None = None
    """For each model's name, `input`, `output` and perhaps `cache_read` and `cache_write`: US dollars for a million
    tokens. They come before those of genai-prices."""
    max_concurrent_requests: _Count | None = None
    """For each model, over all runs, as is `max_tokens_per_minute`."""
    max_tokens_per_minute: _Count | None = None
    """Input and output together."""

    def __post_init__(self) -> None:
        # As a path it would mean the working directory, and it is more likely an unset shell variable.
        if self.workspace == "":
            raise misconfigured("the workspace is an empty string: name a folder, such as '.'")
        if self.workspace is not None and not Path(self.workspace).is_dir():
            raise misconfigured(f"the workspace {self.workspace} is not a folder: create it, or name one that exists")
        if self.workspace is not None:
            refuse_home(Path(self.workspace))
        if self.edit_worktrees and self.workspace is None:
            raise misconfigured("edit_worktrees needs a workspace: set it to a folder in a git repository")
        if self.api_key is not None and self.api_key_env is not None:
            raise misconfigured("give api_key or api_key_env, not both")

    def checked_prices(self) -> dict[str, Price]:
        try:
            return TypeAdapter(dict[str, Price]).validate_python(self.prices or {})
        except ValidationError as error:
            raise _refusal(error, "prices") from None

    def servers(self) -> list[McpServer]:
        try:
            return [McpServer.model_validate(entry) for entry in self.mcp_servers]
        except ValidationError as error:
            raise _refusal(error, "mcp_servers") from None


def checked_settings(given: dict[str, Any]) -> ProviderSettings:
    try:
        return TypeAdapter(ProviderSettings).validate_python(given)
    except ValidationError as error:
        raise _refusal(error) from None


def _refusal(error: ValidationError, *within: str) -> WorkflowError:
    return misconfigured(f"model provider: {faults_text(error.errors(), *within)}")
