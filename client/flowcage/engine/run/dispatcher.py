"""The life of a call. `submit` reuses or queues it, and `run_call` takes it from there."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext, suppress
from contextvars import copy_context
from dataclasses import replace
from functools import partial

from flowcage.engine.run.breaker import Breaker
from flowcage.engine.run.calls import STOPPED, Call, CallState, Failure
from flowcage.engine.run.child import Child, Interruption, NoOutcome
from flowcage.engine.run.identical_tools import IdenticalTools
from flowcage.engine.run.order import Source
from flowcage.engine.run.parts import RunParts
from flowcage.engine.run.replay import Replayer
from flowcage.engine.run.replies import check_reply, classify_error
from flowcage.engine.run.shell import ShellProvider
from flowcage.engine.run.threads import Threads
from flowcage.engine.run.unknown_reads import UnknownReads
from flowcage.engine.run.waiting_prompts import WaitingPrompts
from flowcage.engine.run.warnings import UNTRACED
from flowcage.seam.agents import AgentFailed, AgentReply, PromptRejected
from flowcage.seam.errors import ErrorCode, WorkflowError, describe, unwrap
from flowcage.seam.events import AgentEndEvent, AgentQueuedEvent, AgentStartEvent, AgentUnstartedEvent, CallKind
from flowcage.seam.journal import StoredOutcome
from flowcage.seam.log import CallEnded, CallReopened, CallStarted, Grounds, ReuseChanged, ThrownError
from flowcage.seam.providers import Provider
from flowcage.seam.tally import end_fields
from flowcage.seam.text import LONG_TEXT, well_formed
from flowcage.wire import messages as m

_EXITS = (KeyboardInterrupt, SystemExit, GeneratorExit)
_LONG_ANSWER = 4096
_NOBODY_LISTENS = nullcontext()
_LEAST_QUOTA_SECONDS = 1
# A refused answer was paid for, and may be all that the user gets, so the first few are kept whole.
_RAW_TEXT_CHARACTERS = 2 << 20


class _Stopped(AgentFailed):
    def __init__(self) -> None:
        super().__init__(STOPPED)


class _OverBudget(Exception):
    """The call may not start. That is no failure of a child, and it is not stored."""

    def __init__(self, refusal: WorkflowError) -> None:
        self.refusal = refusal


class Dispatcher:
    """Each call is a plain asyncio task, outside any group, so that one which ignores cancellation is left behind."""

    def __init__(self, run: RunParts, replayer: Replayer) -> None:
        self.provider = run.setup.default_provider
        """What answers `agent()`. The run replaces it with what its `for_run` gives."""
        self.tools = run.setup.tools
        """Likewise for `tools.NAME()`."""
        self.threads = Threads(run.setup.journal)
        self.identical_tools = IdenticalTools(run.setup.journal, replayer.is_awaited)
        self.held_bytes = 0
        """Of the calls that are waiting or running."""
        self.accepted: Counter[CallKind] = Counter()
        self.thrown: dict[int, int] = {}
        """The `seq` of each failed call that throws in the script, by the id of its request."""
        self.new_calls: dict[int, str] = {}
        """In a resume, the label of each call that has no old outcome, by seq."""
        self._run = run
        self._setup = run.setup
        self._journal = run.setup.journal
        self._events = run.events
        self._slots = run.slots
        self._replayer = replayer
        self._rules = run.rules
        self._files = run.workspace.files if run.workspace and self._journal.can_suspend else None
        self._unknown_reads = UnknownReads(run, replayer)
        self._breaker: Breaker | None = Breaker(run.setup.limits.max_identical_failures)
        """Until a child has succeeded."""
        self._failed: dict[str, list[tuple[Failure, ...]]] = {}
        """By the calls' content, chains of failed tries at one piece of work. Each new try takes one over."""
        self._last_seq = 0
        self._queued: dict[Call, Callable[[], None]] = {}
        self._prompts = WaitingPrompts(run.setup.sizes.queued_bytes)
        self._children: dict[Child, None] = {}
        """Those that hold a slot. A child that has left it changes nothing more, whatever its task still does."""
        self._put_aside: set[str] = set()
        """The keys of the calls that are made again when the run goes on after its suspension."""
        self._abandoned: list[Child] = []
        # A child must not inherit the context of the sibling whose slot it gets.
        self._context = copy_context()
        # As JSON a reply can be three times its size, so only one long one at a time is encoded and not yet sent.
        self._long_reply = asyncio.Lock()
        self._long_replier: Child | None = None
        self._raw_text_room = _RAW_TEXT_CHARACTERS

    def submit(self, call: Call, request_id: int) -> None:
        """Takes a call that has been admitted. It does not yield, so that calls are numbered in the script's order."""
        cap = self._setup.max_total_agents
        if self._last_seq >= cap:
            # An honest runner has refused this call itself.
            problem = f"the run went past max_total_agents ({cap})"
            raise WorkflowError(ErrorCode.AGENT_CAP, problem, limit="max_total_agents")
        call.seq = self._last_seq = self._last_seq + 1
        self.accepted[call.kind] += 1
        call.ticket = ticket = self._replayer.open(request_id, call.name)
        if call.kind == "tool":
            self.identical_tools.note_call(ticket.key, call.after)
        if call.thread is not None:
            call.thread.is_busy = True
        if chains := self._failed.get(call.content):
            call.earlier_failures = chains.pop()
        if self._journal.attempt > 1 and ticket.place is None:
            self.new_calls[call.seq] = call.label

        if command := self._journal.take_command_for(ticket.key):
            call.is_stopped, call.starts_afresh = command == "stop_child", True
            self._run.questions.withdraw_those_of(call.seq)
            self._forget_turns(call)
        if start := self._journal.history.progress.running.get(ticket.key):
            # Listeners heard of its start before the run was suspended, so they must hear of its end.
            call.child_id = start["child_id"]
        # So that the other items come to their stored calls of tools before one that runs again does.
        ticket.gives_way = self._journal.attempt > 1 and bool(self._journal.history.tools_asked)
        if self._files is not None:
            self._files.note_request(call)
            # A run of store format 2 has no steps to judge by, and keeps the order on which its random numbers depend.
            ticket.gives_way |= self._journal.history.has_base and self._journal.history.is_traced
        if ticket.outcome is not None:
            self._reuse(call, ticket.outcome)
        else:
            self._set_to_run(call)

    async def run_call(self, child: Child) -> None:
        """A call's life from the moment that it has a slot, and the only writer of its state.

        A timeout, a stop, a restart, a drain and the end of the run all cancel it. `child.interruption` says which.
        """
        call, workspace = child.call, child.workspace
        result: str | BaseException
        try:
            # Wait until it may start.
            call.state = CallState.STARTING
            child.raise_if_interrupted()
            if not child.try_for_memory():
                await child.wait_for_memory()
            self._prompts.restore(call)
            await self._wait_for_replay(child)
            if call.earlier_run and not call.is_checked and (taken := await self._unknown_reads.earlier_reply(child)):
                result, call.is_reused = taken, True
                self._log_start(child)
            else:
                if not call.is_checked:
                    await self._wait_for_permission(child)

                # Run its child.
                self._log_start(child)
                opened = await child.open(self._interrupt)
                child.raise_if_interrupted()
                call.state, child.has_started = CallState.RUNNING, True
                if not call.is_checked:
                    self._announce_start(call, str(opened.id))
                child.raise_if_interrupted()
                reply = await opened.reply()

                # Check the reply.
                result = await self._accept(child, reply)
                if child.in_workspace is not None:
                    await child.in_workspace.aclose()
                if self._unknown_reads.is_watching:
                    await self._unknown_reads.look_for_changes(child)
            child.raise_if_interrupted()

            # Commit it together with the files.
            call.state = CallState.COMMITTING
            if workspace is None:
                self._log_reply(child, result)
            else:
                async with workspace.committed_with(call.ticket.key):
                    self._log_reply(child, result)
            # A listener takes `agent-end` to mean that the reply is safe, and hears it before the next child's start.
            if self._events.listeners.subscriptions or len(result) > LONG_TEXT:
                await self._journal.flush()
        except _EXITS:
            raise
        except BaseException as error:
            result = unwrap(error)
            if isinstance(result, AgentFailed):
                child.set_usage(result.usage)
            elif isinstance(result, WorkflowError) and call.state is CallState.COMMITTING:
                # A run whose journal or files cannot be kept stops.
                self._run.stop_run(result)

        # Record the outcome and dispose of the child. Then the script is answered and the slot is free.
        call.state = CallState.ENDED
        try:
            self._record_end(child, child.interruption or result)
        except Exception as fault:
            # Nobody reads this task's result, and the script would wait for ever.
            logging.getLogger("flowcage").exception("run %s met a fault in flowcage itself", self._journal.run_id)
            self._run.stop_run(WorkflowError(ErrorCode.AGENT_RESULT, f"a fault in flowcage itself: {describe(fault)}"))
        await self._dispose(child)
        self._release(child)

    # The steps of `submit`.

    def _reuse(self, call: Call, old: StoredOutcome) -> None:
        if old.failure is None and call.kind == "agent":
            self._note_success()
        if old.error is not None:
            self.thrown[call.ticket.id] = call.seq
        call.prompt, call.stored_prompt = b"", old.call
        progress = self._journal.history.progress
        is_settled = call.ticket.key in progress.delivered or old.attempt == self._journal.attempt
        if self._files is not None and old.failure is None and (progress.has_retracted or not is_settled):
            call.ticket.stands = partial(self._stands, call, old)
        else:
            call.options_json = b""
        call.ticket.on_delivery = partial(self._announce_reuse, call, old)
        self._replayer.answer(call.ticket, old)

    def _stands(self, call: Call, old: StoredOutcome) -> bool:
        """Called when the turn of the old answer has come."""
        assert self._files is not None
        difference = self._files.difference(call.ticket.key, old)
        if difference is not None:
            call.reason = f"{difference} has changed"
        elif call.kind == "command" and self._files.holds_up(old):
            call.reason = "its files could not be put back while other commands ran"
        else:
            return True
        # Its prompt stays in the store until it has a slot.
        call.size, call.ticket.gives_way, call.ticket.on_delivery = 0, True, None
        if call.ticket.key in self._journal.history.progress.delivered:
            self._files.doubt({call.ticket.key: call.reason})
        self._set_to_run(call)
        return False

    def _set_to_run(self, call: Call) -> None:
        self._rules.prepare(call)
        if self._enqueue(call):
            self._replayer.may_linger = True
            self._events.emit(AgentQueuedEvent, call.event_fields(), call.ticket.key)

    def _forget_turns(self, call: Call) -> None:
        self._journal.append(CallReopened(afresh=True), call.ticket.key)
        call.is_checked, call.earlier_run = False, None
        if self._files is not None:
            self._files.forget_turns(call.ticket.key)

    def _announce_reuse(self, call: Call, old: StoredOutcome) -> None:
        """Called when the script gets the old answer."""
        key, workspace = call.ticket.key, self._run.workspace
        if call.thread is not None:
            call.thread.note_answer(call.content, old.thread)
        if self._files is not None:
            self._files.keep(key, old)
        if old.grounds and old.grounds.changed and old.attempt == self._journal.attempt:
            self._unknown_reads.note_change(old.grounds.changed)
        ending: dict[str, object]
        if old.failure is None:
            ending = {"outcome": "completed"}
            if call.earlier_failures:
                ending["recovers"] = self._recover(call)
        else:
            failure = old.failure.model_copy(update={"seq": call.seq, "label": call.label})
            self._note_failure(call, old.position)
            if self._setup.journal.history.progress.heard["workflow/agent-unstarted", key]:
                self._events.emit(AgentUnstartedEvent, call.event_fields() | {"failure": failure}, key)
                return
            ending = {"outcome": "failed", "failure": failure}
        # What this attempt ran before it was suspended is its own work, of which a kill may have lost the events.
        call.is_reused = old.was_reused or old.attempt < self._journal.attempt
        if call.is_reused and workspace and workspace.has_changed and not self._journal.history.is_traced:
            self._events.warn(UNTRACED)
        call.child_id = call.child_id or f"{self._journal.run_id}-{call.seq}"
        start = call.start_fields()
        before = self._run.ledger.spent_before.get(key)
        end = {**start, **ending, "usage": old.usage, "model": (before and before.model) or call.model}
        with self._events.listeners.together() if self._events.listeners.subscriptions else _NOBODY_LISTENS:
            self._events.emit(AgentStartEvent, start, key)
            self._events.emit(AgentEndEvent, end, key)

    def _enqueue(self, call: Call) -> bool:
        """Returns whether the call has to wait for a slot."""
        self.held_bytes += call.size
        self._prompts.put_away(call)
        self._queued[call] = start = partial(self._start, call)
        # The replay will stand still at a call that has a place in it, so such a call goes first.
        return self._slots.ask(start, call.weight, urgent=call.ticket.place is not None or call.starts_afresh)

    def _provider_for(self, call: Call) -> Provider:
        if call.kind == "agent":
            return self.provider
        if call.kind == "tool":
            assert self.tools is not None, "admission refuses a tool where the host has listed none"
            return self.tools
        assert self._run.workspace is not None, "admission refuses a command that has nowhere to run"
        return ShellProvider(self._run.workspace.settings, call.options()["sh"])

    def _start(self, call: Call) -> None:
        del self._queued[call]
        child = Child(call, self._provider_for(call), self._run, self.threads, self._on_divergence)
        if call.is_stopped:
            child.interruption = _Stopped()
        child.task = self._run.loop.create_task(self.run_call(child), context=self._context.copy())
        self._children[child] = None

    # The steps of `run_call`.

    async def _wait_for_replay(self, child: Child) -> None:
        """Waits for the replay and the store to catch up."""
        call = child.call
        if not self._replayer.flowing:
            await self._replayer.wait_until_flowing()
        if call.stored_prompt:
            call.prompt, call.stored_prompt = await self._journal.read_body(call.stored_prompt), 0

    async def _on_divergence(self, child: Child) -> None:
        await self._wait_for_permission(child)
        self._announce_start(child.call, f"{self._journal.run_id}-{child.call.seq}")

    async def _wait_for_permission(self, child: Child) -> None:
        """Waits for the breaker, the budget and the ceiling."""
        if child.call.kind == "agent":
            error = await self._breaker.admit(child.call) if self._breaker else None
            if error is not None:
                self._run.stop_run(error)
            elif refusal := await child.meter.admit():
                raise _OverBudget(refusal)
        child.raise_if_interrupted()

    def _log_start(self, child: Child) -> None:
        call = child.call
        self._prompts.restore(call)
        old = self._journal.history.outcomes.get(call.ticket.key)
        if old is not None and old.failure is None and not (old.is_void or call.is_checked):
            self._forget_turns(call)
        self._unknown_reads.note_start(child)
        # The run's provider is known by its name in the engine if it has no identity of its own.
        identity = self._setup.spec.plan.provider if child.provider is self.provider else child.provider.identity
        entry = CallStarted(call.kind, identity, call.options_json.decode())
        child.start_position = self._journal.append(entry, call.ticket.key, call.prompt)

    def _announce_start(self, call: Call, child_id: str) -> None:
        # One that was restarted is still the same child to those who listen.
        if call.child_id is None:
            call.child_id = well_formed(child_id)
            fields = call.start_fields()
            if call.reason is not None and not call.is_reused:
                fields["reason"] = well_formed(call.reason)
            if call.ticket.key in self._journal.history.doubts:
                self._events.forget(call.ticket.key)
            self._events.emit(AgentStartEvent, fields, call.ticket.key)

    async def _accept(self, child: Child, reply: AgentReply) -> str:
        if not isinstance(reply, AgentReply):
            raise TypeError(f"a provider must return an AgentReply, not {type(reply).__name__}")
        child.meter.note_answer()
        child.set_usage(reply.usage)
        child.raise_if_interrupted()
        # The child has answered. What remains is the host's own work, which no timeout counts.
        child.cancel_timeouts()
        if len(reply.text) > LONG_TEXT or child.call.weight > LONG_TEXT:
            await self._long_reply.acquire()
            self._long_replier = child
            await self._replayer.wait_until_flowing()
        return await check_reply(child.call, reply, self._setup.limits)

    def _log_reply(self, child: Child, reply_json: str) -> None:
        call, spent = child.call, child.meter.spent
        if call.earlier_failures:
            self._recover(call)
        entry = CallEnded(child.start_position, call.seq, spent.usage, spent.model)
        if call.thread is not None:
            # A dry run's children have no conversations.
            digest, state = child.added_to_thread or ("", b"null")
            entry.thread = child.thread_part = self.threads.save(call.ticket.key, digest, state)
            child.added_to_thread = None
        if self._journal.can_suspend:
            entry.grounds, entry.reused = child.grounds(), call.is_reused or None
        child.outcome_position = self._journal.append(entry, call.ticket.key, reply_json)
        child.commit = self._journal.commit_reply(linger=self._replayer.may_linger)

    def _record_end(self, child: Child, result: str | BaseException | NoOutcome) -> None:
        if child.is_recorded or child not in self._children:
            return
        child.is_recorded = True
        if isinstance(result, str):
            self._record_reply(child, result)
            return
        child.meter.note_answer()
        child.cancel_timeouts()
        if isinstance(result, _OverBudget):
            child.answer = result.refusal
        elif result is NoOutcome.PUT_ASIDE or self._wait_for_quota(result):
            self._put_aside.add(child.call.ticket.key)
            if self._run.workspace is not None:
                self._run.workspace.put_aside(child.call.ticket.key)
        elif isinstance(result, BaseException):
            self._record_failure(child, result)

    def _record_reply(self, child: Child, reply_json: str) -> None:
        call, child.answer = child.call, reply_json
        if call.child_id is None:
            self._announce_start(call, f"{self._journal.run_id}-{call.seq}")
        fields = end_fields(call.start_fields(), child.meter.spent, "completed")
        if call.earlier_failures:
            fields["recovers"] = tuple(failure.seq for failure in call.earlier_failures)
        self._events.emit(AgentEndEvent, fields, call.ticket.key)
        if call.kind == "agent":
            self._note_success()
            if not call.is_reused and (fault := child.meter.fault()):
                self._run.stop_run(fault)

    def _wait_for_quota(self, error: object) -> bool:
        """Returns whether the run will be suspended until its quota is back. The call then has no outcome."""
        if not isinstance(error, WorkflowError) or error.code != ErrorCode.QUOTA_EXHAUSTED:
            return False
        if error.retry_after is None or not self._journal.can_suspend:
            return False
        self._slots.hold("quota", self._setup.clock.now() + max(error.retry_after, _LEAST_QUOTA_SECONDS))
        self._events.warn(f"the run waits for a quota: {error}")
        return True

    def _record_failure(self, child: Child, raised: BaseException) -> None:
        call, key, spent = child.call, child.call.ticket.key, child.meter.spent
        was_stopped = isinstance(raised, _Stopped)
        if was_stopped and not child.start_position:
            self._log_start(child)
        if was_stopped:
            self._announce_start(call, f"{self._journal.run_id}-{call.seq}")
        failed = classify_error(
            call,
            raised,
            started=child.has_started,
            raw_text_length=self._raw_text_room,
            is_a_tenants=self._setup.is_a_tenants,
        )
        self._raw_text_room -= len(failed.failure.raw_text or "")
        child.answer = failed.error or "null"
        if failed.error is not None:
            self.thrown[call.ticket.id] = call.seq

        # These cost nothing, so there is nothing for the breaker to save.
        is_free = call.kind != "agent" or isinstance(raised, PromptRejected) or child.provider.is_dry_run
        if self._breaker is not None and not (is_free or was_stopped):
            self._breaker.note_failure(failed.failure, child.request.prompt if child.request else "")
        # What stops the run says nothing about this call, so a resume finds it merely unfinished.
        if not failed.stops_the_run:
            thrown = ThrownError(failed.error.code, failed.error.message, failed.error.limit) if failed.error else None
            entry = CallEnded(child.start_position, call.seq, spent.usage, spent.model, failed.failure, thrown)
            if child.visit is not None and child.visit.first is not None:
                entry.grounds = Grounds(child.visit.first.id)
            self._note_failure(call, self._journal.append(entry, key))

        if call.child_id is None:
            self._events.emit(AgentUnstartedEvent, call.event_fields() | {"failure": failed.failure}, key)
        else:
            fields = end_fields(call.start_fields(), spent, "failed") | {"failure": failed.failure}
            self._events.emit(AgentEndEvent, fields, key)
        if failed.error is not None and failed.stops_the_run:
            self._run.stop_run(failed.error)

    async def _dispose(self, child: Child) -> None:
        try:
            if child.interruption is not None:
                # The cancellation may still be on its way, and must not interrupt the disposal.
                with suppress(asyncio.CancelledError):
                    await asyncio.sleep(0)
            await child.dispose(self._give_up)
        except _EXITS:
            raise
        except asyncio.CancelledError:
            pass
        except BaseException as error:
            self._events.warn(f"disposing of the child for {child.call.label!r} failed: {describe(error)}")
        if self._unknown_reads.is_watching and child.commit is None and child in self._children:
            # A child that failed may have changed files too.
            child.cancel_timeouts()
            await self._unknown_reads.look_for_changes(child)
        if child.workspace is not None and child in self._children:
            child.cancel_timeouts()
            try:
                # What a failed child left is there for the calls that follow, so a resume must find it too.
                await child.workspace.commit(child.call.ticket.key)
            except WorkflowError as error:
                self._run.stop_run(error)

    def _release(self, child: Child) -> None:
        """Answers the script, and frees the slot."""
        call = child.call
        self._prompts.restore(call)
        prompt = child.request.prompt.encode() if child.interruption is NoOutcome.RESTART and child.request else None
        child.close()
        if self._breaker is not None:
            self._breaker.release(call)
        if child not in self._children:
            return
        del self._children[child]
        answer, child.answer = child.answer, None
        if answer is None:
            self._run.ledger.spent_before[call.ticket.key] = child.meter.spent
        else:
            self._send(child, answer)
        if self._long_replier is child:
            self._long_replier = None
            self._long_reply.release()
        self.held_bytes -= call.size
        if child.interruption is NoOutcome.RESTART:
            next_try = replace(call, prompt=prompt or call.prompt, state=CallState.QUEUED, starts_afresh=True)
            next_try.ticket = call.ticket
            if self._files is not None and self._files.has_work_of(
                child.visit, in_its_worktree=call.thread is not None
            ):
                # Its next try must not find that work, and only a new disk is without it.
                self._slots.hold("rebuild")
            self._enqueue(next_try)
        self._slots.release(call.weight)
        self._replayer.may_linger = self._slots.waiting > 0

    def _send(self, child: Child, answer: m.Answer) -> None:
        """The script may get a reply while that is being committed, but is not heard again until it is."""
        source: Source = answer
        ticket, thread = child.call.ticket, child.call.thread
        if thread is not None:
            thread.note_answer(child.call.content, child.thread_part)
        if self._files is not None:
            ticket.on_delivery = partial(self._files.note_answer, ticket.key, child.visit)
        elif child.changed_on_host:
            ticket.on_delivery = partial(self._unknown_reads.note_change, child.changed_on_host)
            ticket.gives_way = True
        if self._replayer.replaying and isinstance(answer, str) and len(answer) > _LONG_ANSWER:
            # It has to wait for the replay, so it is read back when its turn comes.
            source = StoredOutcome(self._journal.attempt, child.outcome_position, size=len(answer))
        self._journal.note_answer(child.commit)
        self._replayer.answer(ticket, source)

    # What one call's outcome means for others.

    def _note_success(self) -> None:
        if self._breaker is not None:
            self._breaker.note_success()
            self._breaker = None

    def _note_failure(self, call: Call, position: int) -> None:
        """An identical call that is made from now on is a retry of this one."""
        self._failed.setdefault(call.content, []).append((*call.earlier_failures, Failure(call.seq, position)))

    def _recover(self, call: Call) -> tuple[int, ...]:
        """A failure that a retry made good is replayed. To run it again would skip the retry, and all built on that."""
        for failure in call.earlier_failures:
            self._journal.append(ReuseChanged(failure.position, reusable=True))
        return tuple(failure.seq for failure in call.earlier_failures)

    # Interruptions.

    def _interrupt(self, child: Child, reason: Interruption) -> None:
        if not child.is_live:
            return
        child.interruption = reason
        if reason is NoOutcome.RESTART:
            self._forget_turns(child.call)
            # A thread's worktree also has the work of its earlier calls.
            if self._run.workspace is not None and child.call.thread is None:
                self._run.workspace.restart(child.call.ticket.key)
        # Now, since the provider may take long to unwind, and the run may end or die meanwhile.
        self._record_end(child, reason)
        child.limit_disposal(self._give_up)
        # A task that has not begun would never run at all. It finds the reason at its first step.
        if child.call.state is not CallState.QUEUED:
            child.task.cancel()

    def _give_up(self, child: Child) -> None:
        """Leaves behind a provider that ignores its cancellation, and answers the script without it."""
        if child not in self._children:
            return
        grace = self._setup.limits.dispose_grace_ms
        self._events.warn(f"the child for {child.call.label!r} was not disposed within dispose_grace_ms ({grace})")
        child.task.cancel()
        self._release(child)

    def steer(self, key: str, *, restart: bool) -> bool:
        """Stop or restart a call's child. Returns false if that must be tried again later."""
        if key in self._put_aside:
            return False
        for call, start in self._queued.items():
            if call.ticket.key == key:
                call.starts_afresh, call.is_stopped = True, not restart
                if restart and self._files is not None and self._files.is_going_on(key):
                    self._slots.hold("rebuild")
                self._forget_turns(call)
                self._run.questions.withdraw_those_of(call.seq)
                if call.is_stopped:
                    self._slots.start_now(start, call.weight)
                return True
        for child in self._children:
            if child.call.ticket.key != key:
                continue
            if child.interruption is NoOutcome.RESTART:
                return False
            if child.is_live and child.call.state < CallState.COMMITTING:
                self._interrupt(child, NoOutcome.RESTART if restart else _Stopped())
                self._run.questions.withdraw_those_of(child.call.seq)
            return True
        # The replay may not have come to the call yet.
        return self._replayer.has_seen(key)

    def put_aside_those_between_turns(self) -> None:
        """In a drain. A child that has stepped aside may hold a model's slot, which one that must finish needs."""
        for child in list(self._children):
            if child.has_stepped_aside and child.call.state < CallState.COMMITTING:
                self._interrupt(child, NoOutcome.PUT_ASIDE)

    def stop(self) -> None:
        """Drop the queue and cancel every child. It emits nothing, so it may be called from any context."""
        self._slots.close()
        self._queued.clear()
        self._prompts.close()
        for child in self._children:
            child.meter.note_answer()
            child.cancel_timeouts()
            if child.is_live:
                child.interruption = NoOutcome.RUN_OVER
                child.task.cancel()
        self._abandoned += self._children
        self._children.clear()

    def abandoned_tasks(self) -> list[asyncio.Task[None]]:
        """After `stop`: writes off the children's open requests, and returns the tasks that may yet be disposing."""
        for child in self._abandoned:
            child.meter.close()
            child.release_memory()
            self._run.ledger.spent_before[child.call.ticket.key] = child.meter.spent
        return [child.task for child in self._abandoned]

    @property
    def unfinished(self) -> int:
        return self._slots.waiting + sum(child.is_live for child in self._children)

    @property
    def is_idle(self) -> bool:
        """No child would lose anything if the run were suspended, and every reply is stored."""
        return all(child.is_idle for child in self._children) and not self._journal.has_unwritten_replies
