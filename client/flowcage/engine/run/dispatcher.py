"""The life of a call, from top to bottom: admit, reuse or take a slot, run, validate, commit, send."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextvars import copy_context
from dataclasses import replace
from functools import partial

from flowcage.engine.run.admission import Admission
from flowcage.engine.run.breaker import Breaker
from flowcage.engine.run.calls import Call, CallState
from flowcage.engine.run.child import STOPPED, ChildStarter, Started
from flowcage.engine.run.events import Events
from flowcage.engine.run.files import Files
from flowcage.engine.run.ledger import Ledger
from flowcage.engine.run.order import Source
from flowcage.engine.run.questions import Questions
from flowcage.engine.run.recorder import CallRecorder
from flowcage.engine.run.replay import Replayer
from flowcage.engine.run.setup import Setup
from flowcage.engine.run.supervisor import Supervisor
from flowcage.engine.run.totals import Totals
from flowcage.engine.run.verdicts import Judge, Loss
from flowcage.engine.scheduler import SlotQueue
from flowcage.seam.agents import AgentFailed, AgentReply, PromptRejected, children_over
from flowcage.seam.errors import ErrorCode, WorkflowError, describe, unwrap
from flowcage.seam.events import Outcome
from flowcage.seam.providers import as_provider
from flowcage.seam.text import LONG_TEXT
from flowcage.store.history import StoredOutcome
from flowcage.wire import messages as m

_NOT_THE_CHILDS = (KeyboardInterrupt, SystemExit, GeneratorExit)
_LONG_ANSWER = 4096
_LEAST_QUOTA_SECONDS = 1


class Dispatcher:
    """Each child is a plain asyncio task, and not one of a group: one that ignores cancellation is left behind."""

    def __init__(
        self,
        setup: Setup,
        slots: SlotQueue,
        replayer: Replayer,
        files: Files | None,
        questions: Questions | None,
        ledger: Ledger,
        totals: Totals,
        events: Events,
        stop_run: Callable[[WorkflowError], None],
    ) -> None:
        self.slots = slots
        self.admission = Admission(setup, totals.warn)
        self.recorder = CallRecorder(setup, replayer, files, ledger, totals, events)
        self.thrown: list[WorkflowError] = []
        """The errors that calls have thrown in the script."""
        self._setup = setup
        self._journal = setup.journal
        self._replayer = replayer
        self._files = files
        self._ledger = ledger
        self._totals = totals
        self._events = events
        self._stop_run = stop_run
        self._starter = ChildStarter(setup, files, questions, stop_run, self._interrupt)
        self._judge = Judge(setup)
        self._breaker = Breaker(setup.limits.max_identical_failures)
        self._queued: dict[Call, Callable[[], None]] = {}
        self._children: dict[Supervisor, None] = {}
        # A child must not inherit the context of the sibling whose slot it gets.
        self._context = copy_context()
        self._over: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._context.run(children_over.set, self._over)
        # As JSON a reply can be three times its size, so only one long one at a time is encoded and not yet sent.
        self._long_reply = asyncio.Lock()
        self._long_replier: Supervisor | None = None
        self._stopped = False

    @property
    def unfinished(self) -> int:
        return len(self.slots) + sum(child.call.state < CallState.ENDED for child in self._children)

    @property
    def resting(self) -> bool:
        """No child would lose anything if the run were suspended, and no answer is on its way."""
        return all(each.is_resting for each in self._children) and not (self._journal and self._journal.holds_answers)

    def submit(self, message: m.Call | m.Shell) -> None:
        call, totals = Call.read(message), self._totals
        call.content = content = call.digest()
        if refusal := self.admission.refusal(message, call.size, reused=self._replayer.order.will_reuse(content)):
            self._replayer.refuse(message.id, refusal)
            return
        if totals.accepted >= (cap := self._setup.max_total_agents):
            # An honest runner has refused this call itself.
            raise WorkflowError(
                ErrorCode.AGENT_CAP, f"the run went past max_total_agents ({cap})", limit="max_total_agents"
            )
        totals.accepted += 1
        call.seq = totals.accepted
        call.ticket = ticket = self._replayer.open(message.id, content)
        self.recorder.accepted(call)
        if self._journal and (command := self._journal.take_command_for(ticket.key)):
            call.stopped, call.starts_afresh = command == "stop_child", True
        if ticket.outcome is not None:
            if ticket.outcome.failure is None and not call.is_command:
                self._breaker.note_success()
            call.prompt = call.options_json = b""
            ticket.on_delivery = partial(self.recorder.reused, call, ticket.outcome)
            self._replayer.answer(ticket, ticket.outcome)
        elif self._enqueue(call):
            self._replayer.may_linger = True
            self.recorder.queued(call)

    def _enqueue(self, call: Call) -> bool:
        self.admission.held_bytes += call.size
        self._queued[call] = start = partial(self._start, call)
        # The replay will stand still at a call that has a place in it, so such a call goes first.
        return self.slots.ask(start, call.weight, urgent=call.ticket.place is not None or call.starts_afresh)

    def _start(self, call: Call) -> None:
        del self._queued[call]
        call.state = CallState.STARTING
        child = Supervisor(call, self._setup, self._totals, self._ledger, self._events, self.slots)
        child.task = asyncio.create_task(self._serve(child), context=self._context.copy())
        self._children[child] = None

    async def _serve(self, child: Supervisor) -> None:
        call = child.call
        try:
            if not self._replayer.flowing:
                await self._replayer.wait_until_flowing()
            if not (call.is_command or call.stopped):
                if stop := await self._breaker.admit(call):
                    self._stop_run(stop)
                    return
                if refusal := await child.meter.admit():
                    call.state, call.answer = CallState.ENDED, refusal
                    return
            self.recorder.starting(call)
            await self._starter.run(child, self._converse)
            if self._files and not self._stopped:
                # What a failed child left is there for the calls that follow, so a resume must find it too.
                child.stop_clocks()
                await self._or_stop(self._files.commit())
        except _NOT_THE_CHILDS:
            raise
        except BaseException as error:
            self._fail_outside_the_reply(child, error)
        finally:
            self._release(child)

    async def _converse(self, child: Supervisor, started: Started) -> None:
        """It never raises for the child's fault, so that the provider is disposed in the same way however it went."""
        call = child.call
        try:
            if call.state is CallState.STARTING and not self._stopped:
                self.recorder.running(call, started.id)
            if call.state is not CallState.RUNNING or self._stopped:
                # A listener may have cancelled the run. Take that cancellation now, or it would interrupt the disposal.
                await asyncio.sleep(0)
                return
            reply = await started.ask()
            if not isinstance(reply, AgentReply):
                raise TypeError(f"a provider must return an AgentReply, not {type(reply).__name__}")
            child.meter.note_answer()
            child.set_usage(reply.usage)
            if call.state is not CallState.RUNNING or self._stopped:
                return
            # The child has answered. What remains is the host's own work, which no timeout counts.
            child.stop_clocks()
            if len(reply.text) > LONG_TEXT or call.weight > LONG_TEXT:
                await self._long_reply.acquire()
                self._long_replier = child
                await self._replayer.wait_until_flowing()
            answer = await self._judge.accept(call, reply)
            if started.worktree is not None:
                await started.worktree.aclose()
            await self._or_stop(self.recorder.commit(call, answer, child.used))
            self._end(child, "completed", answer)
        except _NOT_THE_CHILDS:
            raise
        except BaseException as error:
            self._fail(child, error)
        finally:
            if child.child is not None and call.state is CallState.ENDED and not self._stopped:
                child.limit_disposal(partial(self._give_up, child))

    async def _or_stop(self, commit: Awaitable[None]) -> None:
        """A run whose journal or files cannot be kept stops."""
        try:
            await commit
        except WorkflowError as error:
            self._stop_run(error)

    def _fail_outside_the_reply(self, child: Supervisor, error: BaseException) -> None:
        try:
            if child.call.state < CallState.ENDED:
                self._fail(child, error)
            elif not isinstance(error, asyncio.CancelledError):
                self._totals.warn(f"disposing of the child for {child.call.label!r} failed: {describe(error)}")
        except Exception:
            # Nobody reads a child's task, so this would come out only when that is collected.
            logging.getLogger("flowcage").exception("run %s met a fault in flowcage itself", self._setup.id)

    def _fail(self, child: Supervisor, raised: BaseException) -> None:
        error = unwrap(raised)
        if isinstance(error, AgentFailed):
            child.set_usage(error.usage)
        if child.call.state >= CallState.ENDED or self._stopped:
            return
        if self._journal and (until := _quota_is_back(error)):
            self._put_aside(child)
            self._totals.warn(f"the run waits for a quota: {error}")
            self.slots.hold("quota", until)
            return
        loss = self._judge.loss(child.call, error)
        # These cost nothing, so there is nothing for the breaker to save.
        is_free = (
            child.call.is_command or isinstance(error, PromptRejected) or as_provider(self._setup.provider).is_dry_run
        )
        if not is_free and loss.failure.reason != STOPPED:
            self._breaker.note_failure(loss.failure, child.request.prompt if child.request else "")
        self._end(child, "failed", loss.error or "null", loss)
        if loss.error and loss.stops_the_run:
            self._stop_run(loss.error)

    def _put_aside(self, child: Supervisor) -> None:
        """The call gets no outcome. The run is suspended, and makes it again when it goes on."""
        child.call.state = CallState.ENDED
        self._ledger.carry_over(child.call.ticket.key, child.meter.spent)

    def dispose_of_those_aside(self) -> None:
        """In a drain. A child that has stepped aside may hold a model's slot, which one that must finish needs."""
        for child in self._children:
            if child.has_stepped_aside and child.call.state < CallState.COMMITTING:
                self._put_aside(child)
                self._cancel(child)

    def _end(self, child: Supervisor, outcome: Outcome, answer: m.Answer | None, loss: Loss | None = None) -> None:
        call = child.call
        if call.state >= CallState.ENDED or (self._stopped and outcome != "cancelled"):
            return
        child.stop_clocks()
        if child.meter.reported is None or outcome != "completed":
            child.read_childs_usage()
        call.answer = answer
        self.recorder.ended(call, outcome, child.meter, loss)
        if outcome == "completed" and not call.is_command:
            self._breaker.note_success()
            if fault := child.meter.fault():
                self._stop_run(fault)

    def _release(self, child: Supervisor) -> None:
        call = child.call
        child.close()
        self._breaker.release(call)
        if call.state is CallState.DONE or self._stopped:
            return
        answer, call.state, call.answer = call.answer, CallState.DONE, None
        if isinstance(answer, WorkflowError):
            self.thrown.append(answer)
        if answer is not None:
            self._send(call, answer)
        if self._long_replier is child:
            self._long_replier = None
            self._long_reply.release()
        del self._children[child]
        self.admission.held_bytes -= call.size
        if child.successor is not None:
            self._ledger.carry_over(call.ticket.key, child.meter.spent)
            self._enqueue(child.successor)
        self.slots.release(call.weight)
        self._replayer.may_linger = bool(self.slots)

    def _send(self, call: Call, answer: m.Answer) -> None:
        """The script sees a reply only once it is committed."""
        if self._journal is None:
            self._replayer.answer(call.ticket, answer)
            return
        source: Source = answer
        if self._replayer.replaying and isinstance(answer, str) and len(answer) > _LONG_ANSWER:
            # It has to wait for the replay, so it is read back when its turn comes.
            source = StoredOutcome(self._journal.attempt, call.position, size=len(answer))
        self._journal.after_commit(call.batch, partial(self._replayer.answer, call.ticket, source))

    def steer(self, key: str, *, restart: bool) -> bool:
        """Stop or restart a child. Returns false if the replay has not come to its call yet."""
        for call, start in self._queued.items():
            if call.ticket.key == key:
                call.starts_afresh, call.stopped = restart, not restart
                if call.stopped:
                    self.slots.start_now(start, call.weight)
                return True
        for child in self._children:
            if child.call.ticket.key == key and child.call.state <= CallState.RUNNING:
                if child.call.state is CallState.STARTING:
                    return False
                self._restart(child) if restart else self._interrupt(child, AgentFailed(STOPPED))
                return True
        return self._replayer.order.has_seen(key)

    def _restart(self, child: Supervisor) -> None:
        assert child.request is not None
        call, prompt = child.call, child.request.prompt.encode()
        child.successor = replace(call, prompt=prompt, state=CallState.QUEUED, starts_afresh=True)
        child.successor.ticket, call.state = call.ticket, CallState.ENDED
        self._cancel(child)

    def _interrupt(self, child: Supervisor, failure: AgentFailed) -> None:
        self._fail(child, failure)
        if not self._stopped:
            self._cancel(child)

    def _cancel(self, child: Supervisor) -> None:
        child.task.cancel()
        child.limit_disposal(partial(self._give_up, child))

    def _give_up(self, child: Supervisor) -> None:
        grace = self._setup.limits.dispose_grace_ms
        self._totals.warn(f"the child for {child.call.label!r} was not disposed within dispose_grace_ms ({grace})")
        child.task.cancel()
        self._release(child)

    def stop(self) -> None:
        """Drop the queue and cancel every child. It emits nothing, so it may be called from any context."""
        if not self._stopped:
            self._stopped = True
            self._over.set_result(None)
            self.slots.close()
            self._queued.clear()
            for child in self._children:
                child.stop_clocks()
                if child.call.state < CallState.ENDED:
                    child.task.cancel()

    def abandon_children(self, *, for_good: bool = True) -> list[asyncio.Task[None]]:
        """After `stop`: end the calls that were still going. Returns the tasks that may yet be disposing."""
        for child in self._children:
            child.meter.close()
            if for_good:
                self._end(child, "cancelled", None)
        return [child.task for child in self._children]


def _quota_is_back(error: BaseException) -> float | None:
    if isinstance(error, WorkflowError) and error.code == ErrorCode.QUOTA_EXHAUSTED and error.retry_after is not None:
        return time.time() + max(error.retry_after, _LEAST_QUOTA_SECONDS)
    return None
