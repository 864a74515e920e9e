"""The public face of the model provider."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Any, Literal

from flowcage.providers.agent_types import AgentTypes, check_agent_types
from flowcage.providers.model.routing import Router
from flowcage.providers.model.settings import McpServer, checked_settings
from flowcage.seam.agents import AgentRequest, Child
from flowcage.seam.errors import needs_extra


class ModelProvider:
    """Answers each `agent()` call with a language model in a tool loop. docs/models.md is the manual.

    Args:
        model: The default, as `deepseek:NAME`, `openai:NAME` or `anthropic:NAME`; with `base_url`, also a bare name.
        base_url: Where the default model's vendor is served. It is sent no key unless `api_key_env` is set.
        api_key_env: The environment variable with that key, in place of the vendor's usual one.
        aliases: Names that a script may give as `model`, each with the spec that it stands for.
        allow: Further specs that a script may ask for.
        output: How a schema is answered: by a call to `structured_output`, or by the API's own JSON Schema mode.
        tools: Functions, plain or async, that every child may call. They run on the host.
        mcp_servers: Servers whose tools every child may call. Each child has a session, or a process, of its own.
        workspace: A folder that every child may list, read and search.
        edit_worktrees: Lets a child with `isolation: 'worktree'` write files in its worktree.
        agent_types: What a script's `agentType` may name, besides the files in `.claude/agents/`.
        max_turns: The most replies that one child may ask of its model.
        max_retries: How often one request is repeated after a rate limit or an outage.
        max_tokens: The most output tokens in one reply. By default the server decides.
        temperature: By default the server decides.

    Raises:
        WorkflowError: `CONFIG_INVALID`, for a bad setting, a missing key or a missing extra. Nothing is contacted.
    """

    def __init__(
        self,
        model: str,
        *,
        base_url: str | None = None,
        api_key_env: str | None = None,
        aliases: Mapping[str, str] | None = None,
        allow: Sequence[str] = (),
        output: Literal["tool", "native"] = "tool",
        tools: Sequence[Callable[..., Any]] = (),
        mcp_servers: Sequence[McpServer | Mapping[str, Any]] = (),
        workspace: Path | str | None = None,
        edit_worktrees: bool = False,
        agent_types: AgentTypes | None = None,
        max_turns: int = 50,
        max_retries: int = 8,
        max_tokens: int | None = None,
        temperature: float | None = None,
    ) -> None:
        settings = checked_settings(
            model=model,
            base_url=base_url,
            api_key_env=api_key_env,
            aliases={} if aliases is None else aliases,
            allow=allow,
            output=output,
            tools=tools,
            mcp_servers=mcp_servers,
            workspace=workspace,
            edit_worktrees=edit_worktrees,
            agent_types=check_agent_types(agent_types),
            max_turns=max_turns,
            max_retries=max_retries,
            max_tokens=max_tokens,
            temperature=temperature,
        )
        self._router = Router(settings)
        with needs_extra("models", "the model provider"):
            from flowcage.providers.model.launcher import Launcher

            self._launcher = Launcher(settings, self._router)

    @property
    def model_names(self) -> tuple[str, ...]:
        """What a script may give as `model`: the default, then the aliases, then the allowed specs."""
        return tuple(self._router.endpoints)

    def open(self, request: AgentRequest) -> AbstractAsyncContextManager[Child]:
        """Entering refuses a model, agent type or isolation that the host has not provided for."""
        return self._launcher.open(request)
