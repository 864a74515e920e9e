"""What one tenant's runs get."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from os import PathLike
from typing import cast

from flowcage.seam.errors import invalid
from flowcage.seam.limits import Limits
from flowcage.seam.providers import ProviderLike, as_provider
from flowcage.seam.spending import check_dollars
from flowcage.seam.tools import ScriptTool, Tools, checked_tools
from flowcage.seam.workspace import Workspace


@dataclass(frozen=True)
class Scope:
    """`limits` defaults to the engine's. `workspace`, `project` and `tools` do not: no tenant gets them by omission."""

    providers: Mapping[str, ProviderLike]
    limits: Limits | None = None
    workspace: Workspace | None = None
    max_concurrent_runs: int | None = None
    """How many of its runs workers serve at once."""
    max_cost: float | None = None
    """In US dollars, for all of its runs together, past ones included."""
    _: KW_ONLY
    project: str | PathLike[str] | None = None
    """Where its scripts find saved workflows and agent types. No folder above it counts, nor the home folder."""
    tools: Tools = ()
    """What its scripts may call as `tools.NAME()`. They are kept as a tuple of `ScriptTool`s."""

    def __post_init__(self) -> None:
        if not isinstance(self.providers, Mapping) or not all(isinstance(name, str) for name in self.providers):
            raise invalid("providers must map names to providers: Engine({'name': provider})")
        for name, provider in self.providers.items():
            as_provider(provider, name)
        if not isinstance(self.limits, Limits | None):
            raise invalid(f"limits must be a Limits(...), not {type(self.limits).__name__}")
        if not isinstance(self.workspace, Workspace | None):
            raise invalid(f"workspace must be an object such as BubblewrapWorkspace(FOLDER), not {self.workspace!r}")
        share = self.max_concurrent_runs
        if share is not None and not (type(share) is int and share >= 1):
            raise invalid(f"max_concurrent_runs must be a whole number, 1 or more, not {share!r}")
        check_dollars(self.max_cost)
        object.__setattr__(self, "tools", checked_tools(self.tools))

    @property
    def script_tools(self) -> tuple[ScriptTool, ...]:
        return cast("tuple[ScriptTool, ...]", self.tools)


Scopes = Callable[[str], Awaitable[Scope | None]]
"""From a scope's name to its settings. For an unknown name it gives `None`, or raises `LookupError`."""
