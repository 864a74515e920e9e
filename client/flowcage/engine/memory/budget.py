"""Lets runs, children and requests begin only as fast as there is memory for them. The others wait."""

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum

from flowcage.engine.memory.limit import MemoryLimit
from flowcage.engine.memory.usage import memory_of_tree, own_memory, return_freed_memory
from flowcage.seam.errors import WorkflowError
from flowcage.seam.limits import MIB

_SAMPLE_SECONDS = 0.05
_TRIM_SECONDS = 1.0
# A program that has run this long has shown what it needs.
_START_UP_SECONDS = 10.0
_LEAST_PROGRAM_BYTES = 16 * MIB
_PEAKS_KEPT = 32
# For the code that must stay in memory, the kernel's own tables, and replies that are longer than expected.
_LEAST_MARGIN, _MARGIN_SHARE, _MOST_MARGIN = 32 * MIB, 0.05, 512 * MIB
_LONG_WAIT_SECONDS = 10.0


class Level(IntEnum):
    """What has begun goes before what has not, so the lowest level is served first."""

    REQUEST = 0
    CHILD = 1
    RUN = 2


@dataclass(frozen=True)
class Program:
    """What a child or a run starts beside the host."""

    size: int
    name: str | None = None
    """If it has one, then what its earlier processes took replaces `size`."""


@dataclass(slots=True, eq=False)
class Claim:
    level: Level
    size: int
    """What it adds to this process."""
    program: Program | None = None
    reserved: int = 0
    """For a run: the most that it should be able to grow to, whatever the other runs do."""
    first_child: Program | None = None
    """For a run: what its children start, of which one must still fit."""
    reserved_for_now: Callable[[], int] = lambda: 0
    """More of that, which it gives up while it runs."""
    is_blocked: Callable[[], bool] = lambda: False
    """Whether its holder waits for a person, or for those behind it, and so will not make room."""
    parents: "tuple[Claim, ...]" = ()
    """For a run that a child has started: the claims of that child and its run, which wait for this one."""
    pid: int | None = None
    """Of its program, where that can be measured."""
    granted_at: float = 0
    counted: int = 0
    peak: int = 0


class MemoryBudget:
    """A claim fits if it, the memory in use, and what other claims have yet to use stay under the limit.

    One claim of each level always goes ahead, so that estimates that are too high can slow work but never stop it.
    """

    def __init__(self, limit: MemoryLimit | None) -> None:
        self.limit = limit
        self._most = limit.size - min(_LEAST_MARGIN + _MARGIN_SHARE * limit.size, _MOST_MARGIN) if limit else math.inf
        self.room = self._most - own_memory()
        """For all claims together, if nothing else shares the limit."""
        self._held: list[set[Claim]] = [set() for _ in Level]
        self._waiting: list[deque[tuple[Claim, asyncio.Future[None]]]] = [deque() for _ in Level]
        self._used = self._claimed = 0
        self._sampled_at = self._trimmed_at = -math.inf
        self._waited = 0.0
        self._peaks: dict[str, deque[int]] = {}
        self._timer: asyncio.TimerHandle | None = None

    @property
    def has_waiting_runs(self) -> bool:
        return any(not granted.done() for _, granted in self._waiting[Level.RUN])

    def try_acquire(self, claim: Claim) -> bool:
        """`release` must follow if it returns true."""
        if self._timer is not None or not self._fits(claim):
            return False
        self._grant(claim)
        return True

    async def acquire(self, claim: Claim) -> None:
        """`release` must follow, also if this is cancelled."""
        if not self.try_acquire(claim):
            granted = asyncio.get_running_loop().create_future()
            self._waiting[claim.level].append((claim, granted))
            self._serve()
            await granted

    def release(self, claim: Claim) -> None:
        """Safe to repeat, and for a claim that was never granted."""
        if claim in self._held[claim.level]:
            self._held[claim.level].remove(claim)
            self._claimed -= claim.counted
            if claim.peak:
                self._learn_from(claim)
            if self._timer is not None:
                self._serve()

    def refuse_waiting_runs(self, error: Callable[[], WorkflowError]) -> None:
        for _, granted in self._waiting[Level.RUN]:
            if not granted.done():
                granted.set_exception(error())

    def _grant(self, claim: Claim) -> None:
        claim.granted_at, claim.counted = time.monotonic(), claim.size + self._size_of(claim.program)
        self._claimed += claim.counted
        self._held[claim.level].add(claim)

    def _serve(self) -> None:
        """Grants what fits, in order. While claims wait, it looks again and again: programs free memory unannounced."""
        is_full = False
        for waiting, held in zip(self._waiting, self._held, strict=True):
            while waiting:
                claim, granted = waiting[0]
                if not granted.done():
                    if (is_full or not self._fits(claim)) and not self._are_blocked(held):
                        is_full = True
                        break
                    self._grant(claim)
                    granted.set_result(None)
                waiting.popleft()
        if is_full and self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_SAMPLE_SECONDS, self._look_again)
        elif not is_full and self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _are_blocked(self, claims: set[Claim]) -> bool:
        runs = [*self._held[Level.RUN], *(run for run, granted in self._waiting[Level.RUN] if not granted.done())]
        parents = {parent for run in runs for parent in run.parents}
        return all(claim in parents or claim.is_blocked() for claim in claims)

    def _look_again(self) -> None:
        self._timer, now = None, time.monotonic()
        if now > self._trimmed_at + _TRIM_SECONDS:
            self._trimmed_at = now
            return_freed_memory()
        for claim in (claim for held in self._held for claim in held if claim.program):
            self._measure(claim, now)
        self._sample(now)
        self._serve()
        self._waited += _SAMPLE_SECONDS
        if self._waited > _LONG_WAIT_SECONDS:
            self._waited = -math.inf
            message = "work waits for memory, so less of it runs at once: %d MiB of %s are in use"
            logging.getLogger("flowcage").warning(message, self._used // MIB, self.limit)

    def _measure(self, claim: Claim, now: float) -> None:
        """What its program already has is part of the memory in use, and must not count twice."""
        has_started = now > claim.granted_at + _START_UP_SECONDS
        if claim.pid is None:
            to_come = 0 if has_started else self._size_of(claim.program)
        else:
            in_use, peak = memory_of_tree(claim.pid)
            if has_started and peak:
                self._learn_from(claim, only_more=True)
            claim.peak, to_come = max(claim.peak, peak), max(0, self._size_of(claim.program) - in_use)
        self._claimed += claim.size + to_come - claim.counted
        claim.counted = claim.size + to_come

    def _learn_from(self, claim: Claim, *, only_more: bool = False) -> None:
        if claim.program and claim.program.name and claim.peak:
            peaks = self._peaks.setdefault(claim.program.name, deque(maxlen=_PEAKS_KEPT))
            if not (only_more and claim.peak <= max(peaks, default=0)):
                peaks.append(claim.peak)

    def _size_of(self, program: Program | None) -> int:
        if program is None:
            return 0
        peaks = self._peaks.get(program.name or "")
        return max(_LEAST_PROGRAM_BYTES, max(peaks) * 5 // 4) if peaks else program.size

    def _sample(self, now: float) -> None:
        self._used, self._sampled_at = self.limit.used() if self.limit else 0, now

    def _fits(self, claim: Claim) -> bool:
        # While claims wait, `_look_again` samples together with their programs.
        if self._timer is None and (now := time.monotonic()) > self._sampled_at + _SAMPLE_SECONDS:
            self._sample(now)
        if claim.level is Level.RUN:
            reserved = sum(run.reserved + run.reserved_for_now() for run in (*self._held[Level.RUN], claim))
            if reserved + self._size_of(claim.first_child) > self.room:
                return False
        return self._used + self._claimed + claim.size + self._size_of(claim.program) <= self._most
