"""`ModelProvider`. The code that needs the `models` extra is loaded only when one is constructed."""

import copy
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from flowcage.providers.model.settings import ProviderSettings, checked_settings
from flowcage.seam.agents import AgentRequest, AgentType
from flowcage.seam.errors import needs_extra
from flowcage.seam.providers import Provider, StartedChild
from flowcage.seam.settings import with_parameters_of

if TYPE_CHECKING:
    from flowcage.providers.configured_models import ConfiguredModels
    from flowcage.providers.model.failures import Streaks


class ModelProvider(Provider):
    """Answers each `agent()` call with a language model in a tool loop.

    Its arguments are the fields of `ProviderSettings`, which describes each. docs/models.md is the manual.

    Raises:
        WorkflowError: `CONFIG_INVALID`, for a bad setting, a missing key or a missing extra. No model is contacted.
    """

    reports_costs = True
    can_check = True
    has_threads = True

    @with_parameters_of(ProviderSettings)
    def __init__(self, model: Any, **given: Any) -> None:
        settings = checked_settings({"model": model, **given})
        with needs_extra("models", "the model provider"):
            from flowcage.providers.model.factory import ChildFactory

            self._factory = ChildFactory(settings)
        self.agent_types = self._factory.agent_types
        # Shared by the children that are opened without `for_run`.
        self._streaks: Streaks = Counter()

    @property
    def catalog(self) -> "ConfiguredModels":
        """For the providers that take this one as their `model`."""
        return self._factory.catalog

    @property
    def model_names(self) -> tuple[str, ...]:
        """What a script may give as `model`: the default, then the aliases, then the allowed specs."""
        return tuple(self.catalog.upstreams)

    @property
    def models(self) -> dict[str, str]:
        return self.catalog.models

    @property
    def folder(self) -> Path | None:
        return self._factory.folder

    def check_agent_type(self, name: str, agent_type: AgentType) -> None:
        self.catalog.check_agent_type(name, agent_type)

    def agent_type_digest(self, request: AgentRequest) -> str:
        return self._factory.agent_type_digest(request)

    @property
    def identity(self) -> str:
        """Its default model, and the servers that its prompts can reach. A stored run goes on only with the same."""
        return self.catalog.identity

    def open(self, request: AgentRequest) -> AbstractAsyncContextManager[StartedChild]:
        """Entering refuses a model, agent type or isolation that the host has not provided for."""
        return self._factory.open(request, self._streaks)

    @asynccontextmanager
    async def for_run(self) -> AsyncIterator[Self]:
        """Gives a provider that counts one run's failures apart, and keeps its connections open until the run ends."""
        provider = self
        # A subclass may keep state of its own, which a copy would not share.
        if type(self) is ModelProvider:
            provider = copy.copy(self)
            provider._streaks = Counter()
        async with self.catalog.keeping_connections():
            yield provider

    @property
    def has_prices(self) -> bool:
        """Whether it knows the price of any of its models."""
        return self.catalog.has_prices

    def check_prices(self) -> None:
        """Raise unless the cost of a request to each of its models can be bounded. A run with `max_cost` calls it."""
        self.catalog.check_prices()

    def vet(self, request: AgentRequest) -> None:
        """Raise and warn as `open` would, with nothing started or contacted. A dry run calls it."""
        self._factory.vet(request)
