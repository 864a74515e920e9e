"""Which of an engine's providers serves a run. A stored run goes on only with the one that it began with."""

import re
from collections.abc import Mapping
from typing import Any

from flowcage.seam.agents import AgentReply, AgentRequest
from flowcage.seam.errors import ErrorCode, WorkflowError, invalid
from flowcage.seam.keys import naming_keys
from flowcage.seam.providers import Provider, ProviderLike, as_provider
from flowcage.seam.routing import routed
from flowcage.seam.spec import Plan

_DRY_RUN = "the made-up replies of a dry run"
CHOOSE = (
    "To go on with another, resume it with --keep-replies to keep the replies so far, or with --redo all to ask "
    "again (keep_replies=True or redo='all' in Python)"
)
_MAY_CALL_AGENTS = re.compile(r"\b(agent|workflow)\b")
_PROVIDER_FLAGS = ("provider", "model", "base_url", "agent", "agent_command", "acp_command")


class NotOurs(WorkflowError):
    """The run needs settings that this engine lacks, and another may have."""

    def __init__(self, message: str) -> None:
        super().__init__(ErrorCode.INVALID_ARGUMENT, message)


class _Absent(Provider):
    """Stands for a run's own provider where this engine lacks it."""

    def __init__(self, identity: str) -> None:
        self._identity = identity

    @property
    def identity(self) -> str:
        return self._identity

    async def __call__(self, request: AgentRequest) -> AgentReply:
        raise WorkflowError(ErrorCode.PROVIDER_AUTH, f"the run began with {self._identity}, which is not here")


def providers_for(plan: Plan, providers: Mapping[str, ProviderLike]) -> Mapping[str, ProviderLike]:
    """A stored script that only runs commands can go on in any engine. Its prompts still reach no other provider."""
    if plan.provider is None or plan.provider == _DRY_RUN or _MAY_CALL_AGENTS.search(plan.script):
        return providers
    is_here = any(identity_of(name, provider) == plan.provider for name, provider in providers.items())
    return providers if is_here else {"absent": _Absent(plan.provider)}


def identity_of(name: str, given: ProviderLike) -> str:
    """A built-in provider says where its prompts go. Of any other, only the name is known."""
    provider = as_provider(given)
    if provider.is_dry_run:
        return _DRY_RUN
    return f"the provider {name!r}" if provider.identity is None else provider.identity


def choose_provider(plan: Plan, providers: Mapping[str, ProviderLike], *, may_change: bool = False) -> str:
    """The provider's name. With `may_change`, it is the one in `plan.subagent_provider`, or else the first."""
    if plan.provider is not None and not may_change:
        name = _same_as_before(plan, providers)
        if changed := changed_model(plan, routed(name, providers)):
            raise NotOurs(f"{changed} {CHOOSE}")
        return name
    name = _named_or_first(plan.subagent_provider, providers)
    identity = identity_of(name, providers[name])
    if plan.provider not in (None, identity) and _DRY_RUN in (plan.provider, identity):
        raise invalid(f"the run began with {plan.provider}, so it cannot go on with {identity}: start a new run")
    return name


def changed_model(plan: Plan, provider: Provider) -> str | None:
    """A sentence about an alias that now stands for another model."""
    for alias, model in provider.models.items():
        if (old := (plan.models or {}).get(alias, model)) != model:
            return f"the run began with {old} as {alias!r}, which is now {model}."
    return None


def preferred_provider(plan: Plan, providers: Mapping[str, ProviderLike]) -> str | None:
    """For a resume that may change the provider, and names none."""
    same = [name for name, provider in providers.items() if identity_of(name, provider) == plan.provider]
    return plan.subagent_provider if plan.subagent_provider in (same or providers) else next(iter(same), None)


def require_the_same_flags(earlier: Mapping[str, Any], ours: Mapping[str, Any]) -> None:
    """Runs of store format 2 have no provider identity, so the flags of the command that began one stand in for it."""

    def chosen(flags: Mapping[str, Any]) -> dict[str, str]:
        return {name: naming_keys(flags[name]) for name in _PROVIDER_FLAGS if name in flags}

    began = chosen(earlier)
    if began != chosen(ours):
        # A command or an address may hold a key.
        values = {name: value if name in ("provider", "model") else "..." for name, value in began.items()}
        shown = [f"--{name.replace('_', '-')} {value}" for name, value in values.items()]
        raise NotOurs(
            f"the run began with {' '.join(shown) or 'the default provider of its flowcage.toml'}, and goes on "
            "only with the same flags and values. This command has others; `flowcage resume` has the run's own. "
            + CHOOSE
        )


def _same_as_before(plan: Plan, providers: Mapping[str, ProviderLike]) -> str:
    identities = {name: identity_of(name, provider) for name, provider in providers.items()}
    if same := [name for name, identity in identities.items() if identity == plan.provider]:
        return plan.subagent_provider if plan.subagent_provider in same else same[0]
    fix = "Start a new run" if plan.provider == _DRY_RUN else CHOOSE
    raise NotOurs(
        f"the run began with {plan.provider}, and goes on only with the same; here there is "
        f"{', '.join(identities.values()) or 'no provider'}. {fix}"
    )


def _named_or_first(name: str | None, providers: Mapping[str, ProviderLike]) -> str:
    if name is not None and not (isinstance(name, str) and name and name == name.strip()):
        raise invalid(f"subagent_provider must be a non-empty name with no space around it, not {name!r}")
    if not providers:
        raise WorkflowError(
            ErrorCode.AGENT_START, "the engine has no provider; give it one: Engine({'name': provider})"
        )
    if name is not None and name not in providers:
        raise WorkflowError(ErrorCode.AGENT_START, f"no provider is named {name!r}; there are: {', '.join(providers)}")
    return name or next(iter(providers))
