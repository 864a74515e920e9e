"""Which of an engine's providers serves a run. A stored run goes on only with the one that it began with."""

from collections.abc import Mapping
from typing import Any

from flowcage.seam.errors import ErrorCode, WorkflowError, invalid
from flowcage.seam.keys import naming_keys
from flowcage.seam.providers import ProviderLike, as_provider
from flowcage.seam.spec import Plan

_DRY_RUN = "the made-up replies of a dry run"
_PROVIDER_FLAGS = ("provider", "model", "base_url", "agent_command", "acp_command")


class NotOurs(WorkflowError):
    """The run needs settings that this engine lacks, and another may have."""

    def __init__(self, message: str) -> None:
        super().__init__(ErrorCode.INVALID_ARGUMENT, message)


def identity_of(name: str, given: ProviderLike) -> str:
    """A built-in provider says where its prompts go. Of any other, only the name is known."""
    provider = as_provider(given)
    if provider.is_dry_run:
        return _DRY_RUN
    return f"the provider {name!r}" if provider.identity is None else provider.identity


def choose_provider(plan: Plan, providers: Mapping[str, ProviderLike], *, may_change: bool = False) -> str:
    """The provider's name. With `may_change`, the caller has just named the one in `plan.subagent_provider`."""
    if plan.provider is not None and not may_change:
        return _same_as_before(plan, providers)
    name = _named_or_first(plan.subagent_provider, providers)
    identity = identity_of(name, providers[name])
    if plan.provider not in (None, identity) and _DRY_RUN in (plan.provider, identity):
        raise invalid(f"the run began with {plan.provider}, so it cannot go on with {identity}: start a new run")
    return name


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
            "only with the same flags and values. This command has others; `flowcage resume` has the run's own"
        )


def _same_as_before(plan: Plan, providers: Mapping[str, ProviderLike]) -> str:
    identities = {name: identity_of(name, provider) for name, provider in providers.items()}
    if same := [name for name, identity in identities.items() if identity == plan.provider]:
        return plan.subagent_provider if plan.subagent_provider in same else same[0]
    fix = "To change that, resume it and name the new one: --provider, --model or a command, or subagent_provider="
    raise NotOurs(
        f"the run began with {plan.provider}, and goes on only with the same; here there is "
        f"{', '.join(identities.values()) or 'no provider'}. {'Start a new run' if plan.provider == _DRY_RUN else fix}"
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
