"""What is settled about a run before it begins."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flowcage.engine.measures import Measures
from flowcage.seam.clock import Clock
from flowcage.seam.journal import History, Journal
from flowcage.seam.limits import Limits
from flowcage.seam.providers import Provider
from flowcage.seam.results import CheckResult
from flowcage.seam.spec import RunSpec
from flowcage.seam.workspace import Workspace


@dataclass(frozen=True, kw_only=True)
class Setup:
    spec: RunSpec
    checked: CheckResult
    journal: Journal
    default_provider: Provider
    parent: Any
    limits: Limits
    clock: Clock
    measures: Measures
    project: Path | None
    """`None` for a tenant whose scope was given none."""
    workspace: Workspace | None
    scope_max_cost: float | None
    is_a_tenants: bool
    """Then the script finds only its scope's own files, and its errors contain no details of the host."""

    @property
    def confined_to(self) -> tuple[Path, ...] | None:
        if not self.is_a_tenants:
            return None
        copied = self.workspace.folder if self.workspace else None
        return tuple(folder for folder in (copied, self.project) if folder is not None)

    @property
    def max_total_agents(self) -> int:
        return self.spec.plan.max_total_agents or self.limits.max_total_agents

    @property
    def grace_seconds(self) -> float:
        return self.limits.dispose_grace_ms / 1000

    @property
    def history(self) -> History:
        return self.journal.history

    @property
    def continuing(self) -> bool:
        """Whether the attempt has run before, and was suspended or lost its process."""
        return self.history.progress.started_at is not None
