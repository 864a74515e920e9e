"""One run with several providers: the host may give an agent type a provider of its own."""

from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import replace
from pathlib import Path

from flowcage.seam.agents import AgentRequest
from flowcage.seam.errors import misconfigured
from flowcage.seam.providers import Provider, ProviderLike, StartedChild, as_provider
from flowcage.seam.workspace import Workspace


def routed(name: str, providers: Mapping[str, ProviderLike]) -> Provider:
    """The provider of that name, together with those that its agent types name."""
    default = as_provider(providers[name])
    others: dict[str, Provider] = {}
    for type_name, agent_type in default.agent_types.items():
        if agent_type.provider is not None and agent_type.provider not in providers:
            raise misconfigured(
                f"the agent type {type_name!r} uses the provider {agent_type.provider!r}, and there is none of that "
                f"name; there are: {', '.join(providers)}"
            )
        if agent_type.provider not in (None, name):
            others[type_name] = as_provider(providers[str(agent_type.provider)])
        if agent_type.provider is not None:
            others.get(type_name, default).check_agent_type(type_name, agent_type)
    return Router(default, others) if others else default


class Router(Provider):
    """Gives each call to its agent type's provider, or else to the default one. It has no `agent_types` to route."""

    def __init__(self, default: Provider, by_agent_type: Mapping[str, Provider]) -> None:
        self._default = default
        self._by_agent_type = by_agent_type
        self._all = list({id(each): each for each in (default, *by_agent_type.values())}.values())
        self.can_check = all(each.can_check for each in self._all)
        self.has_threads = default.has_threads
        self.reports_costs = all(each.reports_costs for each in self._all)

    def serving(self, agent_type: str | None) -> Provider:
        return self._by_agent_type.get(agent_type or "", self._default)

    def _with_definition(self, request: AgentRequest) -> AgentRequest:
        """The other provider need not have the agent type among its own."""
        if request.agent_type not in self._by_agent_type:
            return request
        return replace(request, definition=self._default.agent_types[str(request.agent_type)])

    def open(self, request: AgentRequest) -> AbstractAsyncContextManager[StartedChild]:
        return self.serving(request.agent_type).open(self._with_definition(request))

    def vet(self, request: AgentRequest) -> None:
        self.serving(request.agent_type).vet(self._with_definition(request))

    def agent_type_digest(self, request: AgentRequest) -> str | None:
        return self._default.agent_type_digest(request)

    @property
    def identity(self) -> str | None:
        return self._default.identity

    @property
    def model_names(self) -> tuple[str, ...]:
        return self._default.model_names

    @property
    def models(self) -> dict[str, str]:
        """So that a resume stops if an agent type's prompts would go elsewhere."""
        models = dict(self._default.models)
        for name, provider in self._by_agent_type.items():
            unknown = f"the provider {self._default.agent_types[name].provider!r}"
            models[f"agent type {name}"] = provider.identity or unknown
            models |= {f"{alias} of agent type {name}": model for alias, model in provider.models.items()}
        return models

    @property
    def folder(self) -> Path | None:
        """A child that can check its own reads needs nobody to watch its folder."""
        folders = (each.folder for each in sorted(self._all, key=lambda each: each.can_check))
        return next(filter(None, folders), None)

    @property
    def has_prices(self) -> bool | None:
        known = [each.has_prices for each in self._all]
        return None if set(known) == {None} else any(known)

    def check_prices(self) -> None:
        for provider in self._all:
            provider.check_prices()

    def workspace_for(self, workspace: Workspace | None) -> Workspace | None:
        for provider in self._all:
            workspace = provider.workspace_for(workspace)
        return workspace

    @asynccontextmanager
    async def for_run(self) -> AsyncIterator[Provider]:
        async with AsyncExitStack() as stack:
            entered = {id(each): await stack.enter_async_context(each.for_run()) for each in self._all}
            others = {name: entered[id(provider)] for name, provider in self._by_agent_type.items()}
            yield Router(entered[id(self._default)], others)
