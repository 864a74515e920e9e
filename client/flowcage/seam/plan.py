"""Everything that decides what a run does. The journal stores it, so that an id is enough to resume."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Plan:
    script: str = ""
    filename: str | None = None
    meta: Any = None
    args_json: str = ""
    """Empty for no args."""
    dialect: str | None = None
    subagent_provider: str | None = None
    max_total_agents: int | None = None
    budget: int | None = None
