"""A run while this engine has it: from its sandbox's start to its end or suspension. `_live` owns all of that."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, suppress
from contextvars import copy_context
from dataclasses import dataclass, replace
from enum import IntEnum, auto
from typing import Any, Self

import anyio

from flowcage.engine.countdown import Countdown
from flowcage.engine.listeners import Listeners
from flowcage.engine.memory.incoming import COPIES, Incoming
from flowcage.engine.run import warnings
from flowcage.engine.run.dispatcher import Dispatcher
from flowcage.engine.run.events import Events
from flowcage.engine.run.idle import STUCK, IdleWatcher, Suspension
from flowcage.engine.run.ledger import Ledger
from flowcage.engine.run.parts import RunParts
from flowcage.engine.run.questions import Questions
from flowcage.engine.run.replay import Replayer
from flowcage.engine.run.requests import Requests, error_text
from flowcage.engine.run.reuse import ReuseRules
from flowcage.engine.run.setup import Setup, StoredWork
from flowcage.engine.run.slots import SlotQueue
from flowcage.engine.run.timers import Timers
from flowcage.seam import values
from flowcage.seam.dialects import DIALECTS
from flowcage.seam.errors import ErrorCode, WorkflowError, describe
from flowcage.seam.events import (
    AgentEndEvent,
    ContinuedEvent,
    CountsEvent,
    EndEvent,
    Event,
    StartEvent,
    SuspendedEvent,
    WorktreeEvent,
)
from flowcage.seam.journal import Command, Disconnected
from flowcage.seam.limits import slot_count
from flowcage.seam.logs import current_run
from flowcage.seam.results import EndReason, RunResult, RunSummary, cancelled_message
from flowcage.seam.text import LONG_TEXT
from flowcage.seam.workspace import Changes
from flowcage.wire import messages as m
from flowcage.wire.protocol import ERROR_LENGTH
from flowcage.wire.session import Session

_MOMENT_SECONDS = 0.02
_LONGEST_DRAIN_SECONDS = 600
_log = logging.getLogger("flowcage")


class RunState(IntEnum):
    PREPARED = auto()
    """The sandbox has parsed the script. Its body has not begun."""
    RUNNING = auto()
    SUSPENDING = auto()
    """It will go on later, here or elsewhere. Its children are put aside with no outcome."""
    SETTLING = auto()
    """It has its ending: the first of a result, an error and a cancel. The script is no longer heard."""
    DONE = auto()
    """It has its result or is suspended. Its children and its sandbox may still be going away."""


@dataclass(frozen=True)
class Ending:
    stop_reason: EndReason
    error: str | None = None
    code: ErrorCode | None = None
    limit: str | None = None
    seq: int | None = None
    value: Any = None
    value_json: bytes = b"null"
    by_the_script: bool = False

    def why(self) -> dict[str, Any]:
        """Fields of a `RunSummary`."""
        error = {"error": self.error, "error_code": self.code, "error_limit": self.limit, "error_seq": self.seq}
        return {"stop_reason": self.stop_reason, **error}


class LiveRun:
    task: asyncio.Task[None]
    """Done once nothing is left of the run."""

    def __init__(self, setup: Setup, session: Session, listeners: Listeners, stored: StoredWork) -> None:
        self.id = setup.journal.run_id
        self.meta = setup.checked.meta
        self.journal = setup.journal
        self.state = RunState.PREPARED
        self.result: RunResult | None = None
        self.on_settled: Callable[[LiveRun], None] = lambda _: None
        """Called once it is DONE, and again if late reports change its result."""
        self._setup = setup
        self._session = session
        self._loop = asyncio.get_running_loop()
        self._context = copy_context()
        self._told: RunSummary | None = None
        """The summary in its last event."""
        self._working = anyio.CancelScope()
        self._ending: Ending | Suspension = _cancelled("its event loop was shut down")
        self._memory_kills_before = self._memory_kills()
        self._incoming = Incoming(setup.sizes.budget)
        self._changes: Changes | None = None
        self._watchers: list[Countdown | asyncio.Task[None]] = []
        self._provider_context = AsyncExitStack()
        self._opening: asyncio.Timeout | None = None
        self._deadline: float | None = None
        """Of `run_timeout_ms`, in seconds since the epoch. It runs on while the attempt is suspended."""
        if timeout := setup.limits.run_timeout_ms:
            self._deadline = (setup.journal.history.progress.started_at or setup.clock.now()) + timeout / 1000

        self._slots = slots = SlotQueue(slot_count(setup.limits), setup.limits.max_queued_bytes)
        self._events = events = Events(setup, listeners)
        self._ledger = ledger = Ledger(setup, lambda: slots.running, self._stop)
        self._questions = Questions(setup, events)
        self._workspace = None
        if setup.workspace is not None:
            from flowcage.engine.files.workspace import RunWorkspace

            self._workspace = RunWorkspace(setup, stored, events, self._stop, self._start_over)
        rules = ReuseRules(setup, stored.earlier_runs, self._workspace.copy if self._workspace else None)
        if self._workspace is not None:
            self._workspace.files.foresee_doubts(rules.replayed)
        parts = RunParts(setup, events, ledger, slots, self._questions, rules, self._workspace, self._stop)
        self._replayer = replayer = Replayer(setup, rules, session, lambda: ledger.output_tokens, self._stop)
        if self._workspace is not None:
            self._workspace.files.wait_for_replay = replayer.wait_until_flowing
        self._dispatcher = dispatcher = Dispatcher(parts, replayer)
        timers = Timers(setup, replayer)
        self._requests = Requests(parts, session, dispatcher, replayer, timers)
        self._idle = IdleWatcher(parts, session, dispatcher, replayer, timers)

    @classmethod
    def create(cls, setup: Setup, session: Session, listeners: Listeners, stored: StoredWork) -> Self:
        """The body starts only once the caller has yielded, so a cancel right after `start()` comes first."""
        journal, context = setup.journal, copy_context()
        context.run(current_run.set, journal.run_id)
        run = context.run(cls, setup, session, listeners, stored)
        run.task = asyncio.create_task(run._live(), context=context.copy())
        run.task.add_done_callback(run._ensure_result)
        session.ended.add_done_callback(run._on_session_end)
        journal.on_failure = run._stop
        journal.on_command = lambda command: context.copy().run(run._obey, command)
        journal.cancel_requested.add_done_callback(lambda asked: run.cancel(asked.result()))
        return run

    def announce_start(self) -> None:
        """Call it before yielding, so that the first event comes in the task that started the run."""
        self._events.emit(StartEvent, {})
        if self.journal.history.is_continued:
            self._events.emit(ContinuedEvent, {})
        for warning in self._setup.checked.warnings:
            self._events.warn(warning)
        for worktree in () if self.journal.history.is_continued else self._setup.journal.history.worktrees:
            self._events.emit(WorktreeEvent, {"worktree": worktree, "kept": True})

    def cancel(self, reason: str | None = None) -> None:
        if self.state < RunState.SUSPENDING:
            ending = _cancelled(reason)
            self._end(ending)
            self.journal.note_cancel(reason or "")
            if not self.journal.can_suspend and self._workspace is None:
                # With nothing to wait for, listeners have heard the end by the time that this returns.
                self._context.copy().run(self._settle_at_once, ending)

    def drain(self, seconds: float) -> None:
        """Start no more children or requests, give what is running this long, and leave the run to the next worker."""
        if self.state < RunState.SUSPENDING:
            self._slots.hold("drain")
            self._watchers.append(Countdown(seconds, lambda: self._end(Suspension("drain", 0))))

    async def _live(self) -> None:
        await self._open_provider()
        try:
            with self._working:
                await self._work()
        except WorkflowError as error:
            self._stop(error)
        except Exception as error:
            _log.exception("run %s met a fault in flowcage itself", self.id)
            self._end(Ending("error", f"a fault in flowcage itself stopped the run: {describe(error)}"))
        finally:
            self._end(self._ending)
            deadline = self._loop.time() + self._setup.grace_seconds
            children = self._dispatcher.abandoned_tasks()
            if await self._let_tools_finish():
                deadline = self._loop.time() + self._setup.grace_seconds
            if isinstance(self._ending, Suspension):
                await self._suspend(self._ending, children, deadline)
            else:
                if self.state is not RunState.DONE:
                    await self._settle(self._ending, children, deadline)
                await self._add_late_reports(self._ending, children, deadline)
            await self._release_resources()

    async def _open_provider(self) -> None:
        """Not inside `_working`, since the provider's context outlasts that scope and may hold scopes of its own."""
        if self.state is not RunState.PREPARED:
            return
        if self._deadline is not None:
            self._watchers.append(Countdown(max(0, self._deadline - self._setup.clock.now()), self._time_out))
        try:
            async with asyncio.timeout(None) as self._opening:
                for_run = self._setup.default_provider.for_run()
                self._dispatcher.provider = await self._provider_context.enter_async_context(for_run)
                if (tools := self._setup.tools) is not None:
                    tools.agents = self._dispatcher.provider
                    self._provider_context.push_async_callback(tools.close)
        except Exception as error:
            self._opening = None
            self._end(Ending("error", f"the provider could not start: {describe(error)}", ErrorCode.AGENT_START))
        self._opening = None

    # While it runs.

    async def _work(self) -> None:
        if self.state is not RunState.PREPARED:
            return
        self.state = RunState.RUNNING
        setup, plan, history = self._setup, self._setup.spec.plan, self._setup.journal.history
        self._watchers.append(asyncio.create_task(self._fail_when_stuck()))
        if self.journal.can_suspend:
            self._watchers.append(asyncio.create_task(self._suspend_when_idle()))
        dialect, readings = DIALECTS[setup.checked.dialect], history.readings.pop(m.FIRST_TURN, ())
        self._session.send(m.Go(plan.args_json, dialect, setup.max_total_agents, plan.budget, history.seed, readings))
        while True:
            batch = await self._session.receive()
            await self._wait_to_hear(is_a_part=not batch)
            last = await self._requests.act_on(batch)
            if last is not None:
                break
            if batch:
                self._incoming.release()
            if self.journal.is_flooded:
                await self.journal.wait_until_written()
            self._session.handled()
        self._cancel_watchers()
        if self._workspace is not None:
            await self._workspace.files.settle()
        self._end(await self._completed(last) if isinstance(last, m.Completed) else self._failed(last))

    async def _wait_to_hear(self, *, is_a_part: bool) -> None:
        self._session.is_held_up = True
        # What the script does rests on its replies, so none of it takes effect before they are safe.
        await self.journal.wait_for_answers()
        if is_a_part and self._incoming.needs_more(size := self._session.unfinished_bytes):
            self._setup.sizes.require_room_for(COPIES * size, "a text from the script")
            await self._incoming.wait_for_more()
        self._session.is_held_up = False

    async def _suspend_when_idle(self) -> None:
        self._end(await self._idle.wait_until_suspendable())

    async def _fail_when_stuck(self) -> None:
        await self._idle.wait_until_stuck()
        self._end(Ending("error", STUCK))

    def _obey(self, command: Command) -> bool:
        if self.state is not RunState.RUNNING:
            return False
        match command.kind:
            case "answer":
                self._questions.hear(command.data["id"], command.data["answer"])
            case "pause" if command.data["paused"]:
                self._slots.hold("pause")
            case "pause":
                self._slots.unhold("pause")
            case "stop_child" | "restart_child":
                return self._dispatcher.steer(command.data["key"], restart=command.kind == "restart_child")
            case _:
                self._events.warn(f"a later release asked the run to {command.kind}, which this one cannot do")
        return True

    # The ways in which it ends.

    async def _completed(self, completed: m.Completed) -> Ending:
        text = completed.value_json
        if len(text) > LONG_TEXT:
            # Parsing needs the memory of the unwritten rows, and of the children that `Requests` has just stopped.
            await self._wait_for(self._dispatcher.abandoned_tasks(), self._loop.time() + _MOMENT_SECONDS)
            await self.journal.wait_until_written()
        try:
            value = values.decode(text, self._setup.limits, "the result")
        except ValueError:
            raise m.violation("its result is not JSON") from None
        return Ending("completed", value=value, value_json=text, by_the_script=True)

    def _failed(self, failed: m.Failed) -> Ending:
        message = error_text(failed.error, ERROR_LENGTH) or "the script failed"
        code = ErrorCode(failed.code) if failed.code else None
        seq = self._dispatcher.thrown.get(failed.request)
        return Ending("error", message, code, failed.limit or None, seq, by_the_script=True)

    def _time_out(self) -> None:
        message = f"the run took longer than run_timeout_ms ({self._setup.limits.run_timeout_ms})"
        self._stop(WorkflowError(ErrorCode.TIMEOUT, message, limit="run_timeout_ms"))

    def _on_session_end(self, ended: asyncio.Future[WorkflowError | None]) -> None:
        error = ended.result()
        if error is None:
            self.cancel("the engine was closed")
        elif error.code != ErrorCode.SANDBOX_DIED or self._memory_kills() <= self._memory_kills_before:
            self._stop(error)
        elif not self.journal.can_suspend:
            limit = self._setup.sizes.budget.limit
            message = f"the sandbox was killed when {limit} ran out: raise that, or lower max_concurrent_runs"
            self._stop(WorkflowError(ErrorCode.SANDBOX_DIED, f"{message}. A stored run would have gone on by itself"))
        elif self.state < RunState.SUSPENDING:
            # The script was within its own limit. Its children finish, and a replay brings it back with more room.
            _log.warning("the sandbox of run %s was killed for want of memory, so the run is queued again", self.id)
            self.journal.note_crash()
            self._replayer.close()
            self.drain(_LONGEST_DRAIN_SECONDS)

    def _memory_kills(self) -> int:
        return self._setup.sizes.budget.kills() if self._setup.sizes.sandbox_shares_memory else 0

    def _stop(self, error: WorkflowError) -> None:
        if isinstance(error, Disconnected):
            self._end(Suspension("drain", 0))
        else:
            self._end(Ending("error", error.message, error.code, error.limit, error.seq))

    def _start_over(self) -> None:
        self._end(Suspension("rebuild", 0))

    def _end(self, ending: Ending | Suspension) -> None:
        """Stop everything, at once. It may be called from anywhere, so it tells the listeners nothing."""
        if self.state >= RunState.SUSPENDING:
            return
        self.state = RunState.SETTLING if isinstance(ending, Ending) else RunState.SUSPENDING
        if isinstance(ending, Ending) and ending.code == ErrorCode.MEMORY_LIMIT and self._setup.lowered_limits:
            lowered = "; ".join(self._setup.lowered_limits)
            ending = replace(ending, error=f"{ending.error}. Here {lowered}: give the host more memory first")
        self._ending = ending
        if self._workspace is not None:
            self._workspace.will_go_on = isinstance(ending, Suspension)
        self._working.cancel()
        if self._opening is not None:
            self._opening.reschedule(0)
        self._cancel_watchers()
        self._requests.close()
        self._replayer.close()
        self._dispatcher.stop()
        if isinstance(ending, Ending) and ending.by_the_script:
            self._session.close()
        else:
            self._session.cancel()

    def _cancel_watchers(self) -> None:
        while self._watchers:
            self._watchers.pop().cancel()
        self._ledger.cancel_ceiling_timeout()

    # After the end.

    async def _let_tools_finish(self) -> bool:
        """A tool that is cut off has an unknown outcome. Returns whether any was running."""
        if self._setup.tools is None:
            return False
        # Nobody waits for a run that only moves to a new disk, so there each tool has all of its own time.
        is_rebuild = isinstance(self._ending, Suspension) and self._ending.reason == "rebuild"
        notes = await self._setup.tools.finish(None if is_rebuild else self._setup.grace_seconds)
        for note in notes if isinstance(self._ending, Ending) else ():
            self._events.warn(note)
        return bool(notes)

    async def _suspend(self, suspension: Suspension, children: list[asyncio.Task[None]], deadline: float) -> None:
        await self._wait_for(children, deadline)
        self._leave_behind(children)
        if self._workspace is not None:
            await self._workspace.finish()
            # The next owner may come at once, and needs the disk.
            await self._workspace.wait_until_closed()
        # Whoever ends the run while it has no owner has only its events to count by.
        tally, counts = self._events.tally, self._requests.counts
        if self._dispatcher.accepted - tally.accepted or counts["dropped_count"] > tally.dropped_count:
            self._events.emit(CountsEvent, counts)
        due_at = min((when for when in (suspension.until, self._deadline) if when is not None), default=None)
        last_event = self._events.record_last(SuspendedEvent, {"reason": suspension.reason, "until": due_at or None})
        due_at = self._setup.clock.now() if due_at == 0 else due_at
        await self.journal.suspend(due_at, queued=suspension.reason in ("drain", "rebuild"))

        failure, disconnection = self.journal.failure, self.journal.disconnection
        if failure is not None and disconnection is None:
            self._set_result(Ending("error", failure.message, failure.code))
        else:
            self.state = RunState.DONE
            if disconnection is None:
                self._events.listeners.emit(last_event)
            else:
                # As after a crash, whoever takes the run up goes on from what was committed.
                _log.warning("run %s stopped here, and will go on from the store: %s", self.id, disconnection)
            self.on_settled(self)
        await self._wait_for([self._session.removed], deadline)

    async def _settle(self, ending: Ending, children: list[asyncio.Task[None]], deadline: float) -> None:
        """Store the ending, give up the lease, and only then tell anybody."""
        journal, grace = self.journal, self._setup.grace_seconds
        self._end_open_children()
        if self.journal.history.is_continued and not ending.by_the_script:
            # The replay may not have come as far as the attempt had.
            with suppress(WorkflowError), anyio.move_on_after(grace):
                await journal.flush()
                self._events.tally = await journal.read_tally()
        if self._workspace is not None:
            await self._wait_for(children, deadline)
            await self._workspace.finish()
            self._changes = await self._workspace.changes()

        summary, last_event = self._sum_up(ending)
        is_written = await journal.finish(summary, ending.value_json, grace)
        # A result that could not be stored is still the caller's.
        if journal.failure is not None and journal.failure.code != ending.code:
            self._events.warn(f"the end of the run was not stored: {journal.failure}")
        elif not is_written:
            self._events.warn("the end of the run is not stored yet: the run store is locked or slow")
        self._events.listeners.emit(last_event)
        self._set_result(ending)

    def _settle_at_once(self, ending: Ending) -> None:
        self._dispatcher.abandoned_tasks()
        self._end_open_children()
        _, last_event = self._sum_up(ending)
        self._events.listeners.emit(last_event)
        self._set_result(ending)

    async def _add_late_reports(self, ending: Ending, children: list[asyncio.Task[None]], deadline: float) -> None:
        """Children may report usage, warnings and worktrees while they are disposed."""
        # If the script ended by itself nothing is running in its sandbox, so nobody need wait for the removal.
        await self._wait_for(children if ending.by_the_script else [*children, self._session.removed], deadline)
        self._leave_behind(children)
        if children and self._summary(ending) != self._told:
            self._set_result(ending)
            await self.journal.amend(self._summary(ending), self._setup.grace_seconds)

    async def _release_resources(self) -> None:
        self._incoming.release()
        try:
            async with asyncio.timeout(self._setup.grace_seconds):
                await self._provider_context.aclose()
        except Exception as error:
            _log.warning("the provider of run %s failed to clean up: %s", self.id, describe(error))
        if self._workspace is not None:
            await self._workspace.wait_until_closed()

    async def _wait_for(self, work: Sequence[asyncio.Future[None]], deadline: float) -> None:
        if work:
            await asyncio.wait(work, timeout=max(0, deadline - self._loop.time()))

    def _leave_behind(self, children: list[asyncio.Task[None]]) -> None:
        for task in children:
            if task.cancel():
                _log.warning("a child of run %s outlived dispose_grace_ms", self.id)

    def _end_open_children(self) -> None:
        for key, fields in self._events.tally.cancellations(self._ledger.spent_before):
            self._events.emit(AgentEndEvent, fields, key)

    def _sum_up(self, ending: Ending) -> tuple[RunSummary, Event]:
        """Gives the summary, and the last event, which is journalled but not yet told to the listeners."""
        unused, new_calls = self._replayer.unused_replies(), self._dispatcher.new_calls
        had_failures = bool(unused) and any(old.failure for old in self.journal.history.outcomes.values())
        if warning := warnings.unused_replies(
            unused, new_calls, script_ended=ending.by_the_script, had_failures=had_failures
        ):
            self._events.warn(warning)
        if ending.by_the_script and (unused_tools := self._replayer.unused_replies(of_tools=True)):
            self._events.warn(warnings.unused_tool_calls(unused_tools))
        for warning in self._ledger.overshoots():
            self._events.warn(warning)
        self._told = self._summary(ending)
        return self._told, self._events.record_last(EndEvent, dict(self._told))

    def _summary(self, ending: Ending) -> RunSummary:
        self._events.tally.apply(CountsEvent, self._requests.counts)
        return self._events.tally.summary(self._ledger.usage, self._ledger.spend(), **ending.why())

    def _set_result(self, ending: Ending) -> None:
        self.result = RunResult(value=ending.value, changes=self._changes, **dict(self._summary(ending)))
        self.state = RunState.DONE
        self.on_settled(self)

    def _ensure_result(self, task: asyncio.Task[None]) -> None:
        """Gives a result even if a closing loop cancelled `_live`, or it met a fault of ours."""
        if not task.cancelled() and task.exception():
            _log.error("run %s could not be settled in order", self.id, exc_info=task.exception())
        if self.state is not RunState.DONE:
            self._end(self._ending)
            self.journal.abandon()
            ending = self._ending if isinstance(self._ending, Ending) else _cancelled("it could not be suspended")
            self.result, self.state = RunResult(value=ending.value, **ending.why()), RunState.DONE
            self.on_settled(self)
        # Its parts refer back to it, and a long result should not wait for the garbage collector.
        self.result, self._ending = None, _cancelled("it has ended")


def _cancelled(reason: str | None) -> Ending:
    return Ending("cancelled", cancelled_message(reason), ErrorCode.CANCELLED)
