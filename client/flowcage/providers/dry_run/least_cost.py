"""The least that a dry run's calls would cost with a real provider."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from flowcage.providers.agent_types import apply_agent_type
from flowcage.providers.coding.provider import CodingAgentProvider
from flowcage.providers.model.provider import ModelProvider
from flowcage.seam.agents import AgentRequest
from flowcage.seam.errors import WorkflowError
from flowcage.seam.providers import Provider

if TYPE_CHECKING:
    from flowcage.providers.configured_models import ConfiguredModels

# Tokenizers split a text at spaces and at these marks before they merge anything, so no token holds two words.
# A count of bytes would be no bound: one token can be a hundred spaces or dashes.
_WORD = re.compile(r"""[^\W_][^\s,:;"(){}\[\]]*""")


@dataclass
class LeastCost:
    dollars: float = 0
    priced_calls: int = 0
    unpriced_calls: int = 0

    def add(self, dollars: float | None) -> None:
        if dollars is None:
            self.unpriced_calls += 1
        else:
            self.priced_calls += 1
            self.dollars += dollars


def least_tokens(text: str) -> int:
    return sum(1 for _ in _WORD.finditer(text))


def least_cost_of(request: AgentRequest, provider: Provider | None) -> float | None:
    """The price of one request that holds only the call's prompt and its agent type's, or `None` if it is unknown."""
    if provider is None:
        return None
    serving = provider.serving(request.agent_type)
    models = _models_of(serving)
    if models is None:
        return None
    # Warnings are for `vet` to give, and the provider may be one that only lends its prices.
    request = replace(request, warn=lambda _: None)
    try:
        request, agent_type = apply_agent_type(
            request, provider.serving(None).agent_types, serving.folder or Path.cwd()
        )
        pricing = models.choose(request).pricing
    except WorkflowError:
        return None
    return pricing.lower_bound(least_tokens(request.prompt) + least_tokens(agent_type.prompt))


def _models_of(provider: Provider) -> "ConfiguredModels | None":
    """A command or an ACP agent may have a model too, but nothing says that it sends its prompt there."""
    return provider.catalog if isinstance(provider, ModelProvider | CodingAgentProvider) else None
