"""What the providers whose children are programs have in common: a folder, agent types, and perhaps a model."""

import os
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext
from dataclasses import replace
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Annotated, Self

from pydantic import PlainValidator

from flowcage.providers.agent_types import READER, AgentType, AgentTypes, apply_agent_type, check_agent_types
from flowcage.providers.checks import existing_folder
from flowcage.providers.model.provider import ModelProvider
from flowcage.providers.placement import Place
from flowcage.providers.process import Command, command_words, find_command, inherited_environment
from flowcage.seam.agents import AgentRequest
from flowcage.seam.errors import ErrorCode, WorkflowError, misconfigured
from flowcage.seam.keys import Redactor
from flowcage.seam.providers import Provider
from flowcage.seam.text import one_line
from flowcage.seam.workspace import Workspace, WorkspaceView

if TYPE_CHECKING:
    from flowcage.models.clients import ModelClient
    from flowcage.providers.configured_models import ConfiguredModels
    from flowcage.providers.gateway.gateway import Gateway

UNKNOWN_AGENT_MB = 400
"""What an agent that no preset describes is taken to need, until it has started. The largest that was measured."""
CANNOT_RUN = (126, 127)
"""The exit codes of a shell that cannot start a program."""
_SCRIPTS = (".py", ".js", ".mjs", ".cjs", ".ts", ".sh", ".rb", ".pl", ".jar")
NEEDS_A_KEY = "An agent needs an API key: a subscription's login cannot be metered, or kept out of the workspace"


def _is_a_program(word: str, folder: Path) -> bool:
    path = os.path.join(folder, word)  # noqa: PTH118
    return os.path.isfile(path) and (word.endswith(_SCRIPTS) or ("/" in word and os.access(path, os.X_OK)))  # noqa: PTH113


def _is_a_model_provider(model: object) -> object:
    if model is None or isinstance(model, ModelProvider):
        return model
    raise ValueError("must be a ModelProvider, as in ModelProvider('openai:gpt-5.5'), which holds the key")


Model = Annotated[ModelProvider, PlainValidator(_is_a_model_provider)]


class ProgramProvider(Provider):
    """With a `model`, its children reach that through the gateway, and hold no key."""

    can_go_on = False
    can_restrict_tools = False
    program_mb = UNKNOWN_AGENT_MB

    def __init__(
        self, name: str, cwd: str | os.PathLike[str] | None, agent_types: AgentTypes | None, model: ModelProvider | None
    ) -> None:
        self._name = name
        self._cwd = existing_folder(cwd)
        self.agent_types = types = check_agent_types(agent_types)
        self._catalog = catalog = model.catalog if model else None
        if catalog is not None:
            self.reports_costs = True
            catalog.check_models_of(types)
            _require_forwardable(catalog)

    @property
    def identity(self) -> str:
        return self._name if self._catalog is None else f"{self._name}, with {self._catalog.identity}"

    @property
    def model_names(self) -> tuple[str, ...]:
        return tuple(self.models)

    @property
    def models(self) -> dict[str, str]:
        return self._catalog.models if self._catalog else {}

    @property
    def folder(self) -> Path:
        return self._cwd

    @property
    def has_prices(self) -> bool | None:
        return self._catalog.has_prices if self._catalog else None

    def check_prices(self) -> None:
        if self._catalog is not None:
            self._catalog.check_prices()

    def check_agent_type(self, name: str, agent_type: AgentType) -> None:
        if self._catalog is not None:
            self._catalog.check_agent_type(name, agent_type)

    def agent_type_digest(self, request: AgentRequest) -> str:
        return apply_agent_type(request, self.agent_types, self._cwd)[1].digest()

    def workspace_for(self, workspace: Workspace | None) -> Workspace | None:
        return workspace.for_agents() if workspace and self._catalog else workspace

    @asynccontextmanager
    async def for_run(self) -> AsyncIterator[Self]:
        async with self._catalog.keeping_connections() if self._catalog else nullcontext():
            yield self

    def _set_command(self, command: Command, *, workspace_only: bool, search_path: str | None = None) -> None:
        """Keeps its words for a workspace, and finds it on the host unless it must not run there."""
        self._words = command_words(command)
        self._host_command = () if workspace_only else find_command(command, self._cwd, search_path)

    def _words_for(self, place: Place) -> tuple[str, ...]:
        """Its command. A call's `cwd` must not choose which `agent.py` runs, so such a file is named in full."""
        view = place.request.workspace
        words = self._host_command if view is None else self._words
        if place.request.cwd is None:
            return words
        start = PurePath(place.folder or "") if view is None else PurePath(view.folder, self._own_folder_in(view) or "")
        return tuple(str(start / word) if _is_a_program(word, self._cwd) else word for word in words)

    def _require_a_place(self, request: AgentRequest, kind: str) -> None:
        if request.workspace is None and not self._host_command:
            raise misconfigured(f"the {kind} is workspace_only, and this run has no workspace: give the engine one")

    def _apply_agent_type(self, request: AgentRequest) -> tuple[AgentRequest, AgentType]:
        """With a `model`, the request then names one by what its server calls it."""
        self.vet_thread(request.thread)
        request, agent_type = apply_agent_type(request, self.agent_types, self._cwd)
        # A worktree on the host confines nothing, so there the restriction is refused like any other.
        if request.agent_type == READER and not self.can_restrict_tools and request.workspace is not None:
            request, agent_type = replace(request, isolation="worktree"), replace(agent_type, tools=None)
        if self._catalog is not None:
            upstream = self._catalog.choose(request)
            name = upstream.client.endpoint.name
            if self._catalog.find(name) is not upstream:
                name = next(alias for alias, each in self._catalog.upstreams.items() if each is upstream)
            request = replace(request, model=name, provider=None)
        return request, agent_type

    def _folder_in(self, view: WorkspaceView, request: AgentRequest) -> str | None:
        return self._own_folder_in(view) if request.cwd is None else request.cwd

    def _own_folder_in(self, view: WorkspaceView) -> str | None:
        original, cwd = view.original.resolve(), self._cwd.resolve()
        return str(cwd.relative_to(original)) if cwd.is_relative_to(original) else None

    @asynccontextmanager
    async def _gateway(self, request: AgentRequest, agent_type: AgentType) -> AsyncIterator["Gateway | None"]:
        """For a program that starts again after an interruption."""
        if self._catalog is None:
            yield None
            return
        from flowcage.providers.gateway.gateway import Gateway, Rules
        from flowcage.providers.gateway.log import GatewayLog

        log = GatewayLog(request, self._redactor(request))
        await log.begin(agent_type.prompt, self._conversation_identity(request, agent_type))
        gateway = Gateway(request, self._catalog, log, Rules())
        async with gateway.serving():
            yield gateway

    def _conversation_identity(self, request: AgentRequest, agent_type: AgentType) -> str:
        return f"{self._name} {self.models.get(str(request.model), request.model)} {agent_type.digest()}"

    def _redactor(self, request: AgentRequest) -> Redactor:
        redactor = Redactor.for_environment(request.workspace.env if request.workspace else {})
        return redactor.adding(self._catalog.keys if self._catalog else ())

    def _host_environment(self, request: AgentRequest, cwd: Path, gateway: "Gateway | None") -> dict[str, str]:
        """With a gateway, the program inherits neither the model's key nor a proxy for the loopback."""
        inherited = inherited_environment(request, cwd)
        if gateway is None or self._catalog is None:
            return inherited
        kept = {name: value for name, value in inherited.items() if value.strip() not in self._catalog.keys}
        direct = ",".join(filter(None, (kept.get("no_proxy") or kept.get("NO_PROXY"), "127.0.0.1")))
        return kept | {"no_proxy": direct, "NO_PROXY": direct} | gateway.variables


@asynccontextmanager
async def admitted(request: AgentRequest, estimate_mb: int) -> AsyncIterator[Callable[[], None]]:
    """Waits for memory in the child's workspace, if it has one. Call what it gives once the agent has started."""
    if request.workspace is None:
        yield lambda: None
        return
    async with AsyncExitStack() as stack:
        async with request.report.between_turns():
            with request.report.waiting():
                request.report.activity("waiting for memory in the workspace")
                note_started = await stack.enter_async_context(request.workspace.admit(estimate_mb))
        request.report.activity("starting the agent")
        yield note_started


def not_in_the_workspace(program: str, said: str) -> WorkflowError:
    return WorkflowError(
        ErrorCode.AGENT_START,
        f"{one_line(program)} cannot run inside the workspace ({one_line(said.strip()[-300:], 300)}). A workspace "
        "that is made from an image needs the program in that image, and any other needs in read_only its folder, "
        "and that of its Python or Node",
    )


def _require_forwardable(catalog: "ConfiguredModels") -> None:
    for upstream in catalog.upstreams.values():
        client = upstream.client
        if (client.endpoint.key or "").startswith("sk-ant-oat") or _is_a_chatgpt_login(client):
            raise misconfigured(f"{client.endpoint.key_source} holds a subscription's login. {NEEDS_A_KEY}")
    client = next(iter(catalog.upstreams.values())).client
    if not client.spoken_apis:
        raise misconfigured(
            f"an agent's requests cannot be forwarded to {client}: name a model of anthropic, deepseek, openai or "
            "openrouter, or give the address of a compatible server as base_url"
        )


def _is_a_chatgpt_login(client: "ModelClient") -> bool:
    """Its token is a JWT, as a proxy's own key may also be."""
    endpoint = client.endpoint
    return endpoint.vendor == "openai" and not endpoint.is_elsewhere and (endpoint.key or "").startswith("eyJ")
