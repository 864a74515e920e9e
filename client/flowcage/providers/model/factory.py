"""Assembling one child from the provider's settings and the script's request."""

import importlib
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path

from flowcage.models.account import Account
from flowcage.models.breakpoints import Candidates
from flowcage.models.catalog import Upstream, connect, find_endpoints
from flowcage.models.endpoints import Endpoint
from flowcage.providers import briefing
from flowcage.providers.agent_types import AgentType, apply_agent_type, check_agent_types, claude_tier
from flowcage.providers.capture import Capture
from flowcage.providers.heartbeat import busy
from flowcage.providers.model.context import Conversation
from flowcage.providers.model.failures import Streaks
from flowcage.providers.model.loop import ModelChild
from flowcage.providers.model.requester import Requester, request_parameters
from flowcage.providers.model.settings import ProviderSettings
from flowcage.providers.model.toolbox import Toolbox
from flowcage.providers.model.tools import ChildTool, ToolCaller
from flowcage.providers.model.transcript import ChildIdentity, TurnLog, fingerprint
from flowcage.providers.placement import enter_place, vet_place
from flowcage.seam.agents import AgentRequest
from flowcage.seam.errors import ErrorCode, WorkflowError, misconfigured
from flowcage.seam.keys import REDACTED, Redactor, keys_among
from flowcage.seam.text import clip


class ChildFactory:
    """Holds what a provider sets up once, and makes its children from that."""

    def __init__(self, settings: ProviderSettings) -> None:
        self._settings = settings
        self._agent_types = check_agent_types(settings.agent_types)
        self.endpoints = find_endpoints(settings)
        _check_models_of(self._agent_types, self.endpoints)
        self._toolbox = Toolbox(settings)
        self._project = self._toolbox.read_folder or Path.cwd()
        self._upstreams = connect(self.endpoints, settings, native_output=settings.output == "native")
        keys = [key for upstream in self._upstreams.values() for key in upstream.client.keys]
        self._redactor = Redactor([*keys, *self._toolbox.keys])
        if settings.mcp_servers:
            # Loading the MCP library takes too long for a run, and a missing one should be reported now.
            importlib.import_module("flowcage.providers.model.mcp")

    @property
    def folder(self) -> Path | None:
        return self._toolbox.read_folder

    def agent_type_digest(self, request: AgentRequest) -> str:
        return self._apply_agent_type(request)[1].digest()

    @property
    def identity(self) -> str:
        default, *others = (upstream.client for upstream in self._upstreams.values())
        server = default.url or default.endpoint.vendor
        more = sorted({client.url or client.endpoint.vendor for client in others} - {server})
        return f"the model {default.endpoint.name} at {server}" + (
            f" (and others at {', '.join(more)})" if more else ""
        )

    @asynccontextmanager
    async def keeping_connections(self) -> AsyncIterator[None]:
        """Keeps the connections to the models open between one child and the next."""
        async with AsyncExitStack() as stack:
            for upstream in self._upstreams.values():
                await stack.enter_async_context(upstream.client.keeping_connections())
            yield

    @asynccontextmanager
    async def open(self, request: AgentRequest, streaks: Streaks) -> AsyncIterator[ModelChild]:
        """Chooses the child's model, place, tools and system prompt."""
        request, agent_type = self._apply_agent_type(request)
        upstream = self._upstreams[_choose_model(request, self.endpoints)]
        # Before anything is awaited, so that children which start together know of each other's prompts.
        breakpoints = _cache_breakpoints(request, upstream)
        redactor = self._redactor.adding(keys_among(request.workspace.env) if request.workspace else ())
        # The prompt may quote an earlier child's reply, in which a key was redacted.
        redactor.has_redacted = REDACTED in request.prompt and redactor.has_keys
        async with (
            enter_place(request, self._toolbox.read_folder) as place,
            self._toolbox.open(place, agent_type, redactor) as tools,
            upstream.client.in_use(),
        ):
            with request.report.waiting():
                system_prompt = await briefing.system_prompt(agent_type, place)
            yield self._child(place.request, upstream, breakpoints, tools, system_prompt, agent_type, redactor, streaks)

    @property
    def has_prices(self) -> bool:
        return any(not upstream.pricing.unpriced for upstream in self._upstreams.values())

    def check_prices(self) -> None:
        for upstream in self._upstreams.values():
            upstream.check_bounded()

    def vet(self, request: AgentRequest) -> None:
        request, agent_type = self._apply_agent_type(request)
        self._toolbox.vet(request, agent_type)
        _choose_model(request, self.endpoints)
        vet_place(request, self._toolbox.read_folder)

    def _apply_agent_type(self, request: AgentRequest) -> tuple[AgentRequest, AgentType]:
        return apply_agent_type(request, self._agent_types, self._project)

    def _child(
        self,
        request: AgentRequest,
        upstream: Upstream,
        breakpoints: Candidates | None,
        tools: Mapping[str, ChildTool],
        system_prompt: briefing.SystemPrompt,
        agent_type: AgentType,
        redactor: Redactor,
        streaks: Streaks,
    ) -> ModelChild:
        client, native = upstream.client, self._settings.output == "native"
        capture = None if request.schema is None else Capture(request, redactor.json)
        definitions = [tool.definition for tool in tools.values()]
        parameters = request_parameters(definitions, capture.schema if capture else None, native=native)
        account = Account(
            meter=request.meter,
            report=request.report,
            warn=request.warn,
            busy=partial(busy, request),
            queue=request.run_id,
        )
        endpoint = client.endpoint
        built_in = {tool.definition.name for tool in tools.values() if tool.is_built_in}
        identity = ChildIdentity(
            endpoint.vendor,
            endpoint.name,
            system_prompt.lasting,
            definitions,
            built_in,
            native,
            (agent_type.prompt, system_prompt.instructions),
        )
        log = TurnLog(request, identity, account, redactor)
        return ModelChild(
            request=request,
            system_prompt=system_prompt.text,
            log=log,
            conversation=Conversation(client.context_window),
            requester=Requester(request, upstream, account, parameters, breakpoints, log, self._redactor, streaks),
            account=account,
            caller=ToolCaller(request, tools, redactor, log),
            capture=capture,
            native=native,
            max_turns=min(self._settings.max_turns, agent_type.max_turns or self._settings.max_turns),
            redactor=redactor,
        )


def _cache_breakpoints(request: AgentRequest, upstream: Upstream) -> Candidates | None:
    if not upstream.client.needs_cache_breakpoints:
        return None
    # These decide the tools and the system prompt, which a vendor caches first. The system prompt names a worktree.
    worktree = request.isolation and request.key
    group = fingerprint(request.run_id, request.agent_type, request.disallowed_tools, request.schema, worktree)
    return upstream.shared.prefixes.add(group, request.prompt)


def _check_models_of(agent_types: Mapping[str, AgentType], endpoints: Mapping[str, Endpoint]) -> None:
    for name, agent_type in agent_types.items():
        model = agent_type.model
        if not (model == "inherit" or claude_tier(model) or _find_model(None, model, endpoints)):
            raise misconfigured(f"the agent type {name!r} uses the model {model!r}: add it to allow")


def _choose_model(request: AgentRequest, endpoints: Mapping[str, Endpoint]) -> Endpoint:
    """Finds the model that a script's `provider` and `model` options name.

    The script's text is only compared with what the host configured: it never becomes a spec.
    """
    provider, model = request.provider, request.model
    if found := _find_model(provider, model, endpoints):
        return found
    tier = claude_tier(model)
    if tier and model not in endpoints:
        if found := _find_model(provider, tier, endpoints):
            return found
        if default := _find_model(provider, None, endpoints):
            request.warn(f"the model '{model}' has no alias, so it means the default model, {default.name}")
            return default
    options = {"provider": provider, "model": model}
    asked = " with ".join(f"{option} {clip(text, 80)!r}" for option, text in options.items() if text is not None)
    allowed = ", ".join(f"{name} (provider {endpoint.vendor})" for name, endpoint in endpoints.items())
    raise WorkflowError(ErrorCode.AGENT_START, f"the host has not configured {asked}; it allows: {allowed}")


def _find_model(provider: str | None, model: str | None, endpoints: Mapping[str, Endpoint]) -> Endpoint | None:
    offered = {name: found for name, found in endpoints.items() if provider in (None, found.vendor)}
    if model in offered:
        return offered[model]
    matches = (found for found in offered.values() if model in (None, found.name, f"{found.vendor}:{found.name}"))
    return next(matches, None)
