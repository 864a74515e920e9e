"""A run, from its first event to its disposal."""

import asyncio
import logging
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import anyio

from flowcage.engine.books import Books
from flowcage.engine.child import Surroundings
from flowcage.engine.dispatcher import Dispatcher
from flowcage.engine.inbox import Inbox
from flowcage.engine.listeners import Listeners
from flowcage.engine.replay import Replay
from flowcage.engine.replies import Replies
from flowcage.seam.agents import Provider
from flowcage.seam.dialects import DIALECTS
from flowcage.seam.engine import Run
from flowcage.seam.errors import ErrorCode, WorkflowError
from flowcage.seam.events import EndEvent, RunInfo, StartEvent
from flowcage.seam.limits import Limits
from flowcage.seam.plan import Plan
from flowcage.seam.results import CheckResult, RunResult, StopReason
from flowcage.seam.text import well_formed
from flowcage.store.journal import Journal
from flowcage.wire.generated import runner_pb2 as pb
from flowcage.wire.session import Session


@dataclass(frozen=True)
class Setup:
    id: str
    plan: Plan
    checked: CheckResult
    provider: Provider
    parent: Any
    limits: Limits
    project: Path
    journal: Journal | None
    rerun_dependents: bool


class LiveRun(Run):
    """The first of result, failure and cancel settles it, at once. Cleaning up comes after."""

    def __init__(self, setup: Setup, session: Session, listeners: Listeners) -> None:
        self.id, self.meta = setup.id, setup.checked.meta
        self._setup = setup
        self._session = session
        self._loop, self._thread = asyncio.get_running_loop(), threading.get_ident()
        self._result: asyncio.Future[RunResult] = self._loop.create_future()
        self.cleaned: asyncio.Future[None] = self._loop.create_future()
        self._settled = False
        self._deadline: asyncio.TimerHandle | None = None
        self._books = books = Books(RunInfo(id=self.id, meta=self.meta), listeners, setup.journal)
        self._replies = Replies(session, books)
        if setup.journal is not None:
            self._replies = Replay(session, books, setup.journal, self._stop, rerun_dependents=setup.rerun_dependents)
        run = Surroundings(
            setup.provider, setup.parent, setup.limits, setup.plan.budget, books, self._replies, self._stop
        )
        self._cap = setup.plan.max_total_agents or setup.limits.max_total_agents
        self._dispatcher = Dispatcher(run, self._cap)
        self._dialect = dialect = DIALECTS[setup.checked.dialect]
        self._inbox = Inbox(session, run, self._dispatcher, dialect, setup.project, self._complete, self._fail)

    def begin(self) -> None:
        """The body starts only once the caller has yielded, so a cancel right after `start()` comes first."""
        self._books.emit(StartEvent)
        for warning in self._setup.checked.warnings:
            self._books.warn(warning)
        if journal := self._setup.journal:
            journal.watch(on_failure=self._stop, on_cancel=self.cancel)
        self._session.ended.add_done_callback(self._on_session_end)
        self._loop.call_soon(self._go)

    def _go(self) -> None:
        if self._settled:
            return
        plan, dialect, timeout = self._setup.plan, self._dialect, self._setup.limits.run_timeout_ms
        go = pb.Go(
            dialect=pb.Dialect(**{name: getattr(dialect, name) for name in pb.Dialect.DESCRIPTOR.fields_by_name}),
            max_total_agents=self._cap,
            budget=plan.budget,
            seed=self._replies.seed,
            turn=pb.Turn(**self._replies.turn("start")),
        )
        self._session.receiver = self._inbox.receive
        self._session.send(pb.HostItem(go=go), plan.args_json)
        if timeout is not None:
            error = WorkflowError(ErrorCode.TIMEOUT, f"the run took longer than run_timeout_ms ({timeout})")
            self._deadline = self._loop.call_later(timeout / 1000, self._stop, error)

    async def result(self) -> RunResult:
        return await asyncio.shield(self._result)

    def cancel(self, reason: str | None = None) -> None:
        if threading.get_ident() == self._thread:
            message = "the run was cancelled" + (well_formed(f": {reason}") if reason else "")
            self._settle("cancelled", error=message, code=ErrorCode.CANCELLED)
        elif not self._settled:
            self._loop.call_soon_threadsafe(self.cancel, reason)

    async def dispose(self) -> None:
        self.cancel("it was disposed before it ended")
        with anyio.CancelScope(shield=True):
            await asyncio.shield(self.cleaned)

    def _on_session_end(self, ended: asyncio.Future[WorkflowError | None]) -> None:
        if error := ended.result():
            self._stop(error)
        else:
            self.cancel("the engine was closed")

    def _stop(self, error: WorkflowError) -> None:
        self._settle("error", error=error.message, code=error.code)

    def _complete(self, value: Any, value_json: bytes) -> None:
        self._settle("completed", value=value, value_json=value_json, script_ended=True)

    def _fail(self, message: str, code: ErrorCode | None) -> None:
        self._settle("error", error=message or "the script failed", code=code, script_ended=True)

    def _settle(
        self,
        stop_reason: StopReason,
        *,
        error: str | None = None,
        code: ErrorCode | None = None,
        value: Any = None,
        value_json: bytes = b"null",
        script_ended: bool = False,
    ) -> None:
        if self._settled:
            return
        self._settled = True
        if self._deadline is not None:
            self._deadline.cancel()
        self._inbox.close()
        self._replies.close()
        leftovers: list[asyncio.Future[None]] = [*self._dispatcher.close()]
        if script_ended:
            # Nothing is running in it, so nobody need wait for its removal.
            self._session.close()
        else:
            self._session.cancel()
            leftovers.append(self._session.removed)
        summary = {"stop_reason": stop_reason, "error": error, "error_code": code, **self._books.totals()}
        result = RunResult(value=value, **summary)
        self._books.emit(EndEvent, **summary)
        self._cleaning = asyncio.create_task(self._clean_up(result, value_json, leftovers))
        if self._setup.journal is None:
            self._result.set_result(result)

    async def _clean_up(self, result: RunResult, value_json: bytes, leftovers: list[asyncio.Future[None]]) -> None:
        grace = self._setup.limits.dispose_grace_ms / 1000
        deadline = self._loop.time() + grace
        try:
            if journal := self._setup.journal:
                # Whoever has the result may resume the run or look it up at once.
                await asyncio.wait([journal.finish(result, value_json)], timeout=grace)
                self._result.set_result(journal.with_failure_noted(result))
            if leftovers:
                _, stuck = await asyncio.wait(leftovers, timeout=max(0, deadline - self._loop.time()))
                for task in stuck - {self._session.removed}:
                    logging.getLogger("flowcage").warning("a child of run %s outlived dispose_grace_ms", self.id)
                    task.cancel()
        finally:
            self.cleaned.set_result(None)
