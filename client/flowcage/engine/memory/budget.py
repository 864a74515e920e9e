"""Lets runs, children and requests begin only as fast as there is memory for them. The others wait."""

import asyncio
import bisect
import logging
import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum

from flowcage.engine.memory.limit import MemoryLimit
from flowcage.engine.memory.programs import Program, ProgramSizes
from flowcage.engine.memory.usage import memory_of_tree, own_memory, return_freed_memory
from flowcage.seam.errors import WorkflowError
from flowcage.seam.limits import MIB

_SAMPLE_SECONDS = 0.05
_TRIM_SECONDS = 1.0
# A program that has run this long has shown what it needs.
_START_UP_SECONDS = 10.0
# By then, a child or a request has made its copies, and they are part of the memory in use.
_COPYING_SECONDS = 0.5
# New children and runs leave this much for the conversations and replies of those that have begun.
_GROWTH_SHARE, _MOST_GROWTH = 0.25, 256 * MIB
# For the code that must stay in memory, the kernel's own tables, and replies that are longer than expected.
_LEAST_MARGIN, _MARGIN_SHARE, _MOST_MARGIN = 32 * MIB, 0.05, 512 * MIB
_LONG_WAIT_SECONDS = 10.0


class Level(IntEnum):
    """What has begun goes before what has not, so the lowest level is served first."""

    TEXT = 0
    """A long reply, prompt or result that is arriving."""
    REQUEST = 1
    CHILD = 2
    RUN = 3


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
    rank: float = math.inf
    """Within its level, the lowest is served first, and else the first to come."""
    granted_at: float = 0
    expected: int = 0
    """Of its program, when it was granted."""
    had_company: bool = False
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
        self._kept_for_growth = max(0, min(_GROWTH_SHARE * self.room, _MOST_GROWTH))
        self._held: list[set[Claim]] = [set() for _ in Level]
        self._waiting: list[deque[tuple[Claim, asyncio.Future[None]]]] = [deque() for _ in Level]
        self._used = self._claimed = 0
        self._sampled_at = self._trimmed_at = -math.inf
        self._waited = 0.0
        self._programs = ProgramSizes()
        self._unseen: set[Claim] = set()
        """Those whose programs are in a workspace. They are measured together, by what they add."""
        self._beside_unseen = 0
        self._timer: asyncio.TimerHandle | None = None

    @property
    def has_waiting_runs(self) -> bool:
        return any(not granted.done() for _, granted in self._waiting[Level.RUN])

    def kills(self) -> int:
        return self.limit.kills() if self.limit else 0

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
            bisect.insort(self._waiting[claim.level], (claim, granted), key=lambda each: each[0].rank)
            self._serve()
            await granted

    def is_granted(self, claim: Claim) -> bool:
        return claim in self._held[claim.level]

    def release(self, claim: Claim) -> None:
        """Safe to repeat, and for a claim that was never granted."""
        if claim in self._held[claim.level]:
            self._held[claim.level].remove(claim)
            self._claimed -= claim.counted
            if claim.program is not None:
                self._unseen.discard(claim)
                self._programs.note_peak(claim.program, claim.peak)
            if self._timer is not None:
                self._serve()

    def note_killed(self, claim: Claim) -> bool:
        """Its program was killed for want of memory. Returns whether others took some, so that waiting may help."""
        if claim.program is not None:
            self._programs.note_peak_so_far(claim.program, max(claim.peak, 2 * claim.expected), has_started=True)
        return claim.had_company or len(self._held[Level.CHILD]) > 1 or len(self._held[Level.RUN]) > 1

    def refuse_waiting_runs(self, error: Callable[[], WorkflowError]) -> None:
        for _, granted in self._waiting[Level.RUN]:
            if not granted.done():
                granted.set_exception(error())

    def _grant(self, claim: Claim) -> None:
        claim.granted_at, claim.counted = time.monotonic(), claim.size
        if claim.program is not None:
            claim.expected = self._programs.expected(claim.program)
            claim.counted += claim.expected
            claim.had_company = bool(self._held[claim.level])
            if claim.program.is_in_a_workspace:
                self._unseen.add(claim)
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
        self._sample(now)
        each_unseen = max(0, self._used - own_memory() - self._beside_unseen) // max(1, len(self._unseen))
        for held in self._held[Level.REQUEST :]:
            for claim in held:
                self._count_what_is_to_come(claim, now - claim.granted_at, each_unseen)
        self._serve()
        self._waited += _SAMPLE_SECONDS
        if self._waited > _LONG_WAIT_SECONDS:
            self._waited = -math.inf
            message = "work waits for memory, so less of it runs at once: %d MiB of %s are in use"
            logging.getLogger("flowcage").warning(message, self._used // MIB, self.limit)

    def _count_what_is_to_come(self, claim: Claim, age: float, each_unseen: int) -> None:
        """What a claim has taken already is part of the memory in use, and must not count twice."""
        to_come = claim.size if age < _COPYING_SECONDS else 0
        if claim.program is not None:
            in_use = peak = max(1, each_unseen) if claim in self._unseen else 0
            if claim.pid is not None:
                in_use, peak = memory_of_tree(claim.pid)
            claim.peak = max(claim.peak, peak)
            self._programs.note_peak_so_far(claim.program, claim.peak, has_started=age > _START_UP_SECONDS)
            to_come += max(0, self._programs.expected(claim.program) - in_use)
        self._claimed += to_come - claim.counted
        claim.counted = to_come

    def _sample(self, now: float) -> None:
        self._used, self._sampled_at = self.limit.used() if self.limit else 0, now
        if not self._unseen:
            self._beside_unseen = self._used - own_memory()

    def _fits(self, claim: Claim) -> bool:
        # While claims wait, `_look_again` samples together with their programs.
        if self._timer is None and (now := time.monotonic()) > self._sampled_at + _SAMPLE_SECONDS:
            self._sample(now)
        if claim.level is Level.RUN:
            reserved = sum(run.reserved + run.reserved_for_now() for run in (*self._held[Level.RUN], claim))
            if reserved + self._programs.expected(claim.first_child) > self.room:
                return False
        wanted = claim.size + self._programs.expected(claim.program)
        # What is expected of a child's program has a margin of its own.
        if claim.level is Level.RUN or (claim.level is Level.CHILD and claim.program is None):
            return self._used + self._claimed + wanted + self._kept_for_growth <= self._most
        return self._used + self._claimed + wanted <= self._most
