"""The time and the intervals by which an engine and a store work. Tests pass their own."""

import time
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Clock:
    """All intervals are in seconds."""

    now: Callable[[], float] = time.time
    """Seconds since the epoch. Stored deadlines are set and compared by it."""
    monotonic: Callable[[], float] = time.monotonic
    """By it the host notices that it was frozen, which is not a runner's fault."""
    heartbeat: float = 15
    """Between two checks that a runner is alive."""
    poll: float | None = None
    """Between two looks at the store for what other processes have changed. By default its database chooses."""
    retry: float = 5
    """Before a run or a sandbox that could not start is tried again."""
    shortest_suspension: float = 10
    """A run whose next timer is due sooner stays live, since the replay would cost more than its sandbox does."""
    deadlock_check: float = 0.5
    """Between two looks for a script that awaits what nothing can settle."""
    replay_patience: float = 30
    """How long a timer that is due waits for a replay that stands at a rerun call."""
    commit_lag: float = 0.1
    """How long a reply may wait for its commit before no more children start."""
    lock_wait: float = 30
    """How long the store waits for a lock in its database. A server that is silent for twice as long is given up."""
