"""Which of the host's models a script's `provider` and `model` options select."""

from collections.abc import Callable, Mapping

from flowcage.models.endpoints import Endpoint
from flowcage.providers.agent_types import AgentType, claude_tier
from flowcage.seam.errors import ErrorCode, WorkflowError, misconfigured
from flowcage.seam.text import clip


class Router:
    """A script's text is only ever compared with what the host configured: it never becomes a spec."""

    def __init__(self, endpoints: Mapping[str, Endpoint], agent_types: Mapping[str, AgentType]) -> None:
        self.endpoints = endpoints
        """By the name that a script may use. The default comes first."""
        for name, agent_type in agent_types.items():
            if not (
                agent_type.model == "inherit" or claude_tier(agent_type.model) or self._find(None, agent_type.model)
            ):
                raise misconfigured(f"the agent type {name!r} uses the model {agent_type.model!r}: add it to allow")

    def choose(self, provider: str | None, model: str | None, warn: Callable[[str], None]) -> Endpoint:
        if found := self._find(provider, model):
            return found
        if (tier := claude_tier(model)) and model not in self.endpoints:
            if found := self._find(provider, tier):
                return found
            if default := self._find(provider, None):
                warn(f"the model '{model}' has no alias, so it means the default model, {default.name}")
                return default
        options = {"provider": provider, "model": model}
        asked = " with ".join(f"{option} {clip(text, 80)!r}" for option, text in options.items() if text is not None)
        allowed = ", ".join(f"{name} (provider {endpoint.vendor})" for name, endpoint in self.endpoints.items())
        raise WorkflowError(ErrorCode.AGENT_START, f"the host has not configured {asked}; it allows: {allowed}")

    def _find(self, provider: str | None, model: str | None) -> Endpoint | None:
        offered = {name: found for name, found in self.endpoints.items() if provider in (None, found.vendor)}
        if model in offered:
            return offered[model]
        matches = (found for found in offered.values() if model in (None, found.name, f"{found.vendor}:{found.name}"))
        return next(matches, None)
