"""What is settled about a run before it begins."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flowcage.engine.measures import Measures
from flowcage.seam.limits import Limits
from flowcage.seam.providers import ProviderLike
from flowcage.seam.results import CheckResult
from flowcage.seam.spec import Plan, Reuse
from flowcage.seam.workspace import Workspace
from flowcage.store.history import History
from flowcage.store.journal import Journal

_NO_HISTORY = History(seed="")


@dataclass(frozen=True, kw_only=True)
class Setup:
    id: str
    plan: Plan
    checked: CheckResult
    provider: ProviderLike
    parent: Any
    limits: Limits
    project: Path | None
    """`None` for a tenant whose scope was given none."""
    workspace: Workspace | None
    journal: Journal | None
    reuse: Reuse
    measures: Measures
    scope_max_cost: float | None = None
    is_a_tenants: bool = False
    """Then the script finds only its scope's own files, and is told nothing about the host in an error."""

    @property
    def confined_to(self) -> tuple[Path, ...] | None:
        if not self.is_a_tenants:
            return None
        copied = self.workspace.folder if self.workspace else None
        return tuple(folder for folder in (copied, self.project) if folder is not None)

    @property
    def max_total_agents(self) -> int:
        return self.plan.max_total_agents or self.limits.max_total_agents

    @property
    def history(self) -> History:
        return self.journal.history if self.journal else _NO_HISTORY

    @property
    def attempt(self) -> int:
        return self.journal.attempt if self.journal else 1

    @property
    def continuing(self) -> bool:
        """Whether the attempt has run before, and was suspended or lost its process."""
        return self.history.progress.started_at is not None
