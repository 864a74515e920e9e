"""What is settled about a run before it begins."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from flowcage.engine.measures import Measures
from flowcage.engine.memory.budget import Claim
from flowcage.engine.memory.sizes import Sizes
from flowcage.engine.run.threads import thread_of
from flowcage.seam.clock import Clock
from flowcage.seam.journal import EarlierRun, Journal
from flowcage.seam.limits import Limits
from flowcage.seam.log import TraceEntry
from flowcage.seam.providers import Provider
from flowcage.seam.results import CheckResult
from flowcage.seam.spec import RunSpec
from flowcage.seam.workspace import Workspace


class ToolCalls(Provider):
    """What answers one run's `tools.NAME()`. engine/tools/ has it, and loads only if the host has listed tools."""

    agents: Provider
    """What answers the run's `agent()`. In a dry run, that also makes up the tools' results."""

    async def finish(self, seconds: float | None) -> list[str]:
        """The run is stopping. Gives the running tools this long to store their results, and returns warnings."""
        raise NotImplementedError

    async def close(self) -> None:
        """Ends the MCP servers that were started."""
        raise NotImplementedError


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
    sizes: Sizes
    memory: Claim
    lowered_limits: list[str]
    """Says which limits were lowered to fit the host's memory."""
    project: Path | None
    """`None` for a tenant whose scope was given none."""
    workspace: Workspace | None
    scope_max_cost: float | None
    is_a_tenants: bool
    """Then the script finds only its scope's own files, and its errors contain no details of the host."""
    confined_to: tuple[Path, ...] | None
    """Those files' folders."""
    max_total_agents: int
    grace_seconds: float
    """`dispose_grace_ms`."""
    tools: ToolCalls | None = None

    def worktree_key(self, key: str) -> str:
        """What the worktree of the call with this `key` is named from. The calls of a thread share one."""
        owner = thread_of(key) or key.replace(":", "-")
        return f"{self.spec.plan.named_after or self.journal.run_id}-{owner}"


class StoredWork(NamedTuple):
    """What a run takes over besides its history."""

    snapshots: list[bytes]
    traces: list[tuple[int, str, TraceEntry, bytes | None]]
    earlier_runs: list[EarlierRun]
