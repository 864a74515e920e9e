"""Starts sandboxes, some ahead of need, and bounds how many exist."""

import asyncio
import contextvars
from collections import deque
from contextlib import suppress

import anyio
from anyio.abc import TaskGroup

from flowcage.sandbox.base import Sandbox
from flowcage.sandbox.descriptors import require_descriptors
from flowcage.seam.clock import Clock
from flowcage.seam.errors import ErrorCode, WorkflowError, describe
from flowcage.seam.limits import Limits
from flowcage.wire.session import Session

# A start competes for the CPU, so the refill lets a short run finish first.
_REFILL_SECONDS = 0.5
_IDLE_SECONDS = 600.0
# The limits that a sandbox is started with.
_BUILT_IN = ("memory_mb", "cpu_seconds", "run_timeout_ms", "stall_timeout_ms", "max_value_bytes", "max_log_bytes")


def closed_too_soon() -> WorkflowError:
    return WorkflowError(ErrorCode.CANCELLED, "the engine was closed before the run began")


class Pool:
    """Each sandbox is taken once. It counts against `max_concurrent_runs` until nothing is left of it."""

    def __init__(self, sandbox: Sandbox, limits: Limits, warm: int, tasks: TaskGroup, clock: Clock) -> None:
        self._sandbox = sandbox
        self._limits = limits
        self._tasks = tasks
        self._clock = clock
        # A sandbox may serve anybody, so it must not inherit the context of whoever caused its start.
        self._context = contextvars.copy_context()
        self._members: dict[Session, anyio.CancelScope] = {}
        self._starting: list[Session] = []
        self._idle: dict[Session, asyncio.TimerHandle] = {}
        self._takers: deque[asyncio.Future[Session]] = deque()
        # Those who need a sandbox with other limits than the pool's: while they wait for room, and while it starts.
        self._special_takers: deque[tuple[asyncio.Future[Session], Limits]] = deque()
        self._special: dict[Session, asyncio.Future[Session]] = {}
        self._warm = warm
        self._refill_pause: asyncio.Task[None] | None = None
        self._balance()

    @property
    def ready(self) -> int:
        return len(self._idle)

    def census(self) -> tuple[dict[str, int], int]:
        """How many sandboxes are in each state, and how many runs wait for one. Any thread may ask."""
        ready, starting = len(self._idle), len(self._starting) + len(self._special)
        states = {"ready": ready, "starting": starting, "used": max(0, len(self._members) - ready - starting)}
        return states, len(self._takers) + len(self._special_takers) + len(self._special)

    async def take(self, limits: Limits) -> Session:
        """A connected session, which the caller must close. Waits, first come first served, for room."""
        self._pause_refill(_REFILL_SECONDS)
        taker: asyncio.Future[Session] = asyncio.get_running_loop().create_future()
        if limits is not self._limits and any(
            getattr(limits, name) != getattr(self._limits, name) for name in _BUILT_IN
        ):
            self._special_takers.append((taker, limits))
        else:
            for session in self._idle:
                if not session.ended.done():
                    self._idle.pop(session).cancel()
                    return session
            self._takers.append(taker)
        self._balance()
        try:
            return await taker
        except asyncio.CancelledError:
            if not taker.cancelled() and taker.exception() is None:
                taker.result().close()
            with suppress(ValueError):
                self._takers.remove(taker)
            self._balance()
            raise

    def close(self) -> None:
        self._warm = 0
        while waiting := self._next_taker():
            waiting.set_exception(closed_too_soon())
        while self._special_takers:
            taker, _ = self._special_takers.popleft()
            if not taker.done():
                taker.set_exception(closed_too_soon())
        self._end_pause()
        self._balance()
        for session in self._members:
            session.close()

    def _balance(self) -> None:
        while self._special_takers and self._room() > 0:
            taker, limits = self._special_takers.popleft()
            if not taker.done():
                self._special[self._launch(limits)] = taker
        for session in list(self._idle)[: len(self._special_takers)]:
            session.close()
        spare = len(self._starting) + len(self._idle) - len(self._takers)
        for _ in range(min((0 if self._refill_pause else self._warm) - spare, self._room())):
            self._starting.append(self._launch(self._limits))
        for _ in range(min(spare - self._warm, len(self._starting))):
            self._members[self._starting.pop()].cancel()

    def _launch(self, limits: Limits) -> Session:
        session = Session(limits, self._clock)
        self._members[session] = anyio.CancelScope()
        self._context.copy().run(self._tasks.start_soon, self._host, session, limits)
        return session

    def _room(self) -> int:
        return self._limits.max_concurrent_runs - len(self._members)

    def _pause_refill(self, seconds: float) -> None:
        if self._refill_pause is None and self._warm:
            # A task and not a timer, because anyio works only inside one.
            self._refill_pause = asyncio.create_task(self._refill_after(seconds), context=self._context.copy())

    async def _refill_after(self, seconds: float) -> None:
        await asyncio.sleep(seconds)
        self._refill_pause = None
        self._balance()

    def _end_pause(self) -> None:
        if self._refill_pause is not None:
            self._refill_pause.cancel()
        self._refill_pause = None

    async def _host(self, session: Session, limits: Limits) -> None:
        instance = None
        try:
            with self._members[session]:
                require_descriptors()
                instance = await self._sandbox.launch(limits)
                await session.serve(instance, lambda: self._offer(session))
        except WorkflowError as error:
            session.close(error)
        except Exception as error:
            # An unexpected error in one sandbox must not take down the engine's other runs.
            session.close(WorkflowError(ErrorCode.SANDBOX_DIED, f"the sandbox failed: {describe(error)}"))
        finally:
            session.close()
            was_taken = not (session in self._starting or session in self._idle or self._members[session].cancel_called)
            unused_error = self._withdraw(session)
            # Chosen now, or another sandbox would be started for it, and this error would go to a later run.
            refused = None if unused_error is None else self._next_taker()
            if instance is not None:
                with anyio.CancelScope(shield=True):
                    await instance.destroy()
            del self._members[session]
            session.removed.set_result(None)
            if unused_error is not None and refused is not None and not refused.done():
                refused.set_exception(unused_error)
            taker = self._special.pop(session, None)
            if taker is not None and not taker.done():
                taker.set_exception(session.ended.result() or closed_too_soon())
        if was_taken:
            self._end_pause()
        self._balance()

    def _withdraw(self, session: Session) -> WorkflowError | None:
        """Returns the error of a sandbox that never came up."""
        error = session.ended.result()
        if session in self._idle:
            self._idle.pop(session).cancel()
            self._pause_refill(_REFILL_SECONDS)
        elif session in self._starting:
            self._starting.remove(session)
            self._end_pause()
            self._pause_refill(self._clock.retry)
            return error
        return None

    def _offer(self, session: Session) -> None:
        if special := self._special.pop(session, None):
            if special.done():
                session.close()
            else:
                special.set_result(session)
            return
        if session not in self._starting or session.ended.done():
            return
        self._starting.remove(session)
        if taker := self._next_taker():
            taker.set_result(session)
        else:
            session.warm_up()
            self._idle[session] = asyncio.get_running_loop().call_later(_IDLE_SECONDS, session.close)
            if self._special_takers:
                self._balance()

    def _next_taker(self) -> asyncio.Future[Session] | None:
        while self._takers:
            taker = self._takers.popleft()
            if not taker.done():
                return taker
        return None
