"""A provider's models. Its own children use them, and so does any program that is given the provider as `model`."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

from flowcage.models.account import Account
from flowcage.models.catalog import Upstream, connect, find_endpoints
from flowcage.models.settings import CatalogSettings
from flowcage.providers.agent_types import AgentType, claude_tier
from flowcage.providers.heartbeat import busy
from flowcage.seam.agents import AgentRequest
from flowcage.seam.errors import ErrorCode, WorkflowError, misconfigured
from flowcage.seam.text import clip


def account_of(request: AgentRequest) -> Account:
    return Account(
        meter=request.meter, report=request.report, warn=request.warn, busy=partial(busy, request), queue=request.run_id
    )


class ConfiguredModels:
    def __init__(self, settings: CatalogSettings, *, native_output: bool) -> None:
        self.settings = settings
        endpoints = find_endpoints(settings)
        connected = connect(endpoints, settings, native_output=native_output)
        self.upstreams = {name: connected[endpoint] for name, endpoint in endpoints.items()}
        """By the name that a caller may use. The default comes first."""
        self.keys = [key for upstream in self.upstreams.values() for key in upstream.client.keys if key]

    @property
    def identity(self) -> str:
        default, *others = (upstream.client for upstream in self.upstreams.values())
        server = default.url or default.endpoint.vendor
        more = sorted({client.url or client.endpoint.vendor for client in others} - {server})
        return f"the model {default.endpoint.name} at {server}" + (
            f" (and others at {', '.join(more)})" if more else ""
        )

    @property
    def models(self) -> dict[str, str]:
        endpoints = {name: upstream.client.endpoint for name, upstream in self.upstreams.items()}
        return {name: f"{endpoint.vendor}:{endpoint.name}" for name, endpoint in endpoints.items()}

    @property
    def has_prices(self) -> bool:
        return any(not upstream.pricing.unpriced for upstream in self.upstreams.values())

    def check_prices(self) -> None:
        for upstream in self.upstreams.values():
            upstream.check_bounded()

    def check_agent_type(self, name: str, agent_type: AgentType) -> None:
        model = agent_type.model
        if not (model == "inherit" or claude_tier(model) or self.find(model)):
            raise misconfigured(f"the agent type {name!r} uses the model {model!r}: add it to allow")

    def check_models_of(self, agent_types: dict[str, AgentType]) -> None:
        """One that names a provider is checked by that, when a run starts."""
        for name, agent_type in agent_types.items():
            if agent_type.provider is None:
                self.check_agent_type(name, agent_type)

    @asynccontextmanager
    async def keeping_connections(self) -> AsyncIterator[None]:
        """Keeps the connections to the models open between one child and the next."""
        async with AsyncExitStack() as stack:
            for upstream in self.upstreams.values():
                await stack.enter_async_context(upstream.client.keeping_connections())
            yield

    def choose(self, request: AgentRequest) -> Upstream:
        """Finds the model that a script's `provider` and `model` options name.

        The script's text is only compared with what the host configured: it never becomes a spec.
        """
        provider, model = request.provider, request.model
        if found := self.find(model, provider):
            return found
        tier = claude_tier(model)
        if tier and model not in self.upstreams:
            if found := self.find(tier, provider):
                return found
            if default := self.find(None, provider):
                name = default.client.endpoint.name
                request.warn(f"the model '{model}' has no alias, so it means the default model, {name}")
                return default
        options = {"provider": provider, "model": model}
        asked = " with ".join(f"{option} {clip(text, 80)!r}" for option, text in options.items() if text is not None)
        allowed = ", ".join(f"{name} (provider {each.client.endpoint.vendor})" for name, each in self.upstreams.items())
        raise WorkflowError(ErrorCode.AGENT_START, f"the host has not configured {asked}; it allows: {allowed}")

    def find(self, model: str | None, provider: str | None = None) -> Upstream | None:
        offered = {
            name: each for name, each in self.upstreams.items() if provider in (None, each.client.endpoint.vendor)
        }
        if model in offered:
            return offered[model]
        for upstream in offered.values():
            endpoint = upstream.client.endpoint
            if model in (None, endpoint.name, f"{endpoint.vendor}:{endpoint.name}"):
                return upstream
        return None
