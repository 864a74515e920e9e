"""The account of whoever sends requests: its meter, its reports and its usage."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

from flowcage.seam.agents import Reporter
from flowcage.seam.spending import Meter, Usage


@dataclass(kw_only=True, eq=False)
class Account:
    """Pays for requests, is told of their progress, and adds up what they use. Several may be in flight at once."""

    meter: Meter
    report: Reporter
    warn: Callable[[str], None]
    busy: Callable[[str], AbstractContextManager[None]]
    """Marks a wait that counts as the caller's own time, but not as a stall."""
    queue: str
    """The name of its queue at the rate limiter. Queues are served in turn, one request each."""
    usage: Usage | None = None
    """`None` until a server reports some."""
    paid: list[Usage] = field(default_factory=list)
    """The usage of each request, in order."""

    def add(self, used: Usage) -> None:
        self.paid.append(used)
        self.usage = (self.usage or Usage()) + used
        self.report.usage(self.usage)
