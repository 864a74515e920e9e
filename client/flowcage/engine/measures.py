"""What an engine can tell whoever collects its metrics. With nobody collecting, nothing is kept."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from flowcage.engine.pool import Pool

Counted = Literal["requests", "retries", "tokens", "cost"]
Count = Callable[[Counted, float, Mapping[str, str]], None]


@dataclass(eq=False)
class Measures:
    counters: set[Count] = field(default_factory=set)
    pool: Pool | None = None
    """While the engine is open."""
    runs_here: Callable[[str], bool] = lambda run_id: False
    """Listeners may also hear, afterwards, of a run that went on elsewhere."""

    def count(self, what: Counted, amount: float, /, **about: str) -> None:
        if amount > 0:
            for counter in self.counters:
                counter(what, amount, about)
