"""One try at a call: the request that its provider gets, what the child reports, and how long it may take."""

import asyncio
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from contextvars import Token, copy_context
from enum import Enum, auto
from functools import partial
from typing import Any

import anyio

from flowcage.engine.countdown import Countdown
from flowcage.engine.memory.budget import Claim
from flowcage.engine.memory.incoming import Incoming
from flowcage.engine.run.calls import Call, CallState
from flowcage.engine.run.meter import ChildMeter, ChildStatus
from flowcage.engine.run.parts import RunParts
from flowcage.engine.run.threads import Threads
from flowcage.engine.run.transcript import ChildTranscript
from flowcage.seam import providers
from flowcage.seam.agents import AgentFailed, AgentRequest, Usage, running_request
from flowcage.seam.events import AgentProgressEvent, WorktreeEvent
from flowcage.seam.log import Grounds, ThreadPart
from flowcage.seam.providers import Provider
from flowcage.seam.questions import Approval
from flowcage.seam.results import Worktree
from flowcage.seam.text import clip, well_formed
from flowcage.wire import messages as m

_PROGRESS_SECONDS = 0.25
_ACTIVITY_LENGTH = 200
_MOST_MEMORY_KILLS = 4


class NoOutcome(Enum):
    """Why a child is interrupted although its call neither fails nor has a reply."""

    RESTART = auto()
    PUT_ASIDE = auto()
    """The run is about to be suspended, and makes the call again when it goes on."""
    RUN_OVER = auto()


Interruption = AgentFailed | NoOutcome
"""A timeout, or a person's stop, is the failure that the call then has."""
OnInterruption = Callable[["Child", Interruption], None]
OnDivergence = Callable[["Child"], Awaitable[None]]
"""For a child that was checking an old reply, and is about to pay."""


class Child(ChildStatus):
    """It is the `report` of its request.

    What a provider reports counts whenever it comes: before the reply, during disposal, or after the run's end.
    """

    task: asyncio.Task[None]

    def __init__(
        self, call: Call, provider: Provider, run: RunParts, threads: Threads, on_divergence: OnDivergence
    ) -> None:
        self.call = call
        self.provider = provider
        self.meter = ChildMeter(run.ledger, call.ticket.key, call.model, self)
        self.request: AgentRequest | None = None
        self.interruption: Interruption | None = None
        self.in_workspace: AsyncExitStack | None = None
        """Its place in the workspace. Closing it commits the child's worktree."""
        self.has_started = False
        self.is_recorded = False
        """Whether the journal and the listeners have been told how it ended."""
        self.start_position = 0
        """Of its `CallStarted` in the log."""
        self.outcome_position = 0
        self.commit: asyncio.Event | None = None
        """The commit that has its reply."""
        self.answer: m.Answer | None = None
        """What the script gets, once the child is disposed."""
        self.workspace = None if call.kind == "tool" else run.workspace
        """A tool has none, so that no change to the files can make it run again."""
        self.visit = self.workspace.new_visit(call.ticket.key) if self.workspace else None
        self.threads = threads
        self.added_to_thread: tuple[str, bytes] | None = None
        """The digest and the state that its provider has given, until they are stored."""
        self.thread_part: ThreadPart | None = None
        self.has_host_worktree = False
        self.began_at = 0.0
        """By the host's own clock, if its folder is watched."""
        self.changed_on_host: str | None = None
        self._memory: Claim | None = None
        self._waits_for_memory = False
        self._incoming: Incoming | None = None
        self._memory_kills = 0
        self._interrupt: OnInterruption | None = None
        self._on_divergence = on_divergence
        self._run = run
        self._transcript: ChildTranscript | None = None
        self._opened: AsyncExitStack | None = None
        self._current_request: Token[list[AgentRequest]] | None = None
        self._is_disposal_limited = False
        self._approvals = 0
        self._between_turns = 0
        self._countdowns: list[Countdown] = []
        self._silence: Countdown | None = None
        self._activity = ""
        self._progress_due: float | None = 0.0

    # For the dispatcher.

    def try_for_memory(self) -> bool:
        """If it returns false, `wait_for_memory` must follow."""
        call, setup = self.call, self._run.setup
        provider = self.provider.serving(call.agent_type) if call.kind == "agent" else None
        self._memory = setup.sizes.child(provider, setup.workspace, call.weight)
        self._memory.is_blocked = self.is_blocked
        return setup.sizes.budget.try_acquire(self._memory)

    async def wait_for_memory(self) -> None:
        """It has not begun, so a pause or a drain that comes meanwhile holds it back like a call in the queue."""
        memory, sizes, slots = self._memory, self._run.setup.sizes, self._run.slots
        assert memory is not None
        sizes.require_room_for(memory.size)
        self._waits_for_memory = True
        await sizes.budget.acquire(memory)
        while slots.holds:
            sizes.budget.release(memory)
            await slots.flowing.wait()
            await sizes.budget.acquire(memory)
        self._waits_for_memory = False

    def release_memory(self) -> None:
        if self._memory is not None:
            self._run.setup.sizes.budget.release(self._memory)
            self._memory = None
        if self._incoming is not None:
            self._incoming.release()

    async def open(self, interrupt: OnInterruption) -> providers.StartedChild:
        """Gives the child its place in the workspace, and has the provider start it. `dispose` must follow."""
        call, self._interrupt = self.call, interrupt
        options = {} if call.kind == "command" else call.options()
        name = f"{self._run.setup.journal.run_id}-{call.ticket.key.replace(':', '-')}"
        if call.kind == "tool":
            options["tool_call_key"] = name
        elif call.thread is not None:
            options["thread_key"] = self._run.setup.worktree_key(call.ticket.key)
        if self.workspace is not None:
            self.in_workspace = AsyncExitStack()
            isolated = options.get("isolation") == "worktree"
            options["workspace"] = await self.workspace.enter(
                call.ticket.key, self.visit, self.in_workspace, isolated=isolated
            )
        self.request = self._make_request(name, options)
        call.prompt = b""
        self._current_request = running_request.set(self.request)
        if call.kind == "agent":
            self._limit_reply(interrupt)
        opening = self.provider.open(self.request)
        if type(opening) is providers.SingleReply:
            return opening
        self._opened = AsyncExitStack()
        return await self._opened.enter_async_context(opening)

    async def dispose(self, on_timeout: Callable[["Child"], None]) -> None:
        """The provider is not told why its child ended, so it disposes of every child in the same way."""
        try:
            if self._opened is not None:
                self.limit_disposal(on_timeout)
                await self._opened.aclose()
        finally:
            self._opened = None
            if self._current_request is not None:
                # A finished task keeps its context, and would keep the prompt with it.
                running_request.reset(self._current_request, release=self.interruption is None)
            if self.in_workspace is not None:
                self.cancel_timeouts()
                await self.in_workspace.aclose()

    def _make_request(self, name: str, options: dict[str, Any]) -> AgentRequest:
        call, setup = self.call, self._run.setup
        self._transcript = ChildTranscript(self, self._run)
        return AgentRequest(
            prompt=call.prompt.decode(),
            label=call.label,
            phase=call.phase,
            stall_ms=call.stall_ms,
            parent=setup.parent,
            run_id=setup.journal.run_id,
            seq=call.seq,
            key=name,
            filename=setup.spec.plan.filename,
            confined_to=setup.confined_to,
            limits=setup.limits,
            report=self,
            transcript=self._transcript,
            meter=self.meter,
            approve=self._approve,
            warn=self._warn,
            **options,
        )

    def grounds(self) -> Grounds | None:
        """What its reply rests on."""
        can_be_checked = self.provider.serving(self.call.agent_type).can_check and not self.has_host_worktree
        grounds = self._run.rules.grounds_of(self.call, can_be_checked=can_be_checked)
        if self.visit is not None and self.visit.first is not None:
            grounds = grounds or Grounds()
            grounds.visit = self.visit.first.id
            if self.call.kind == "agent" and not can_be_checked:
                grounds.fingerprint = self.visit.fingerprint()
        if grounds is not None and self.changed_on_host:
            grounds.changed = well_formed(self.changed_on_host)
        return grounds

    def raise_if_interrupted(self) -> None:
        """A provider may swallow its cancellation, and a listener may cause one that has not arrived yet."""
        if self.interruption is not None:
            raise asyncio.CancelledError

    @property
    def is_live(self) -> bool:
        return self.interruption is None and self.call.state < CallState.ENDED

    async def before_paying(self) -> None:
        """It was checking an old reply, which does not stand."""
        with self.waiting():
            await self._on_divergence(self)

    @property
    def may_add_turns(self) -> bool:
        """A child that was stopped or restarted must not write into the conversation of its next try."""
        return self.is_live or self.is_run_over

    @property
    def must_step_aside(self) -> bool:
        """In a drain. A child that would have to start again, as one in a host worktree would, is left to finish."""
        can_go_on = self._transcript is not None and self._transcript.has_turns and not self.has_host_worktree
        return self._run.slots.is_draining and (can_go_on or not self.meter.has_spent)

    @property
    def has_stepped_aside(self) -> bool:
        return self._between_turns > 0 and self.must_step_aside and not self.meter.has_requests_in_flight

    @property
    def is_idle(self) -> bool:
        """Whether its run could be suspended now at no cost to it."""
        is_held = self._waits_for_memory and bool(self._run.slots.holds)
        return self.interruption is None and (self._approvals > 0 or self.meter.waits_for_first_child or is_held)

    def is_blocked(self) -> bool:
        return self.is_idle or self._run.ledger.is_at_ceiling(self.meter)

    def _limit_reply(self, on_timeout: OnInterruption) -> None:
        limits, call = self._run.setup.limits, self.call
        if limit := _lowest(timeoutMs=call.timeout_ms, agent_timeout_ms=limits.agent_timeout_ms):
            self._count_down(limit[1], f"it gave no reply within {limit[0]}", on_timeout)
        if limit := _lowest(stallMs=call.stall_ms, agent_stall_ms=limits.agent_stall_ms):
            self._silence = self._count_down(limit[1], f"it gave no sign of life for {limit[0]}", on_timeout)

    def limit_disposal(self, on_timeout: Callable[["Child"], None]) -> None:
        """The grace counts from the first call."""
        if not self._is_disposal_limited:
            self._is_disposal_limited = True
            self.meter.note_answer()
            self.cancel_timeouts()
            self._countdowns.append(Countdown(self._run.setup.grace_seconds, partial(on_timeout, self)))

    def cancel_timeouts(self) -> None:
        while self._countdowns:
            self._countdowns.pop().cancel()

    def set_usage(self, total: Usage | None) -> None:
        if total is not None and total is not self.meter.reported:
            self.meter.report(total)

    def close(self) -> None:
        self.cancel_timeouts()
        self.meter.close()
        self.release_memory()
        # These refer back to the child, and only the garbage collector frees a cycle.
        self.request = self._silence = self._transcript = None
        self.meter.status = ChildStatus()

    def _count_down(self, milliseconds: int, reason: str, on_timeout: OnInterruption) -> Countdown:
        failure = AgentFailed(f"{reason} ({milliseconds})", kind="timeout")
        self._countdowns.append(Countdown(milliseconds / 1000, partial(on_timeout, self, failure)))
        return self._countdowns[-1]

    # For the provider: `request.report`.

    def usage(self, total: Usage) -> None:
        self._on_loop(self._note_usage, Usage.model_validate(total))

    def model(self, name: str) -> None:
        self._on_loop(self.meter.name_model, str(name))

    def activity(self, text: str = "") -> None:
        self._on_loop(self._note_activity, well_formed(clip(str(text), _ACTIVITY_LENGTH)))

    @contextmanager
    def waiting(self) -> Iterator[None]:
        paused = list(self._countdowns) if self.is_live else []
        for countdown in paused:
            self._on_loop(countdown.pause)
        try:
            yield
        finally:
            for countdown in paused:
                self._on_loop(countdown.resume)

    @asynccontextmanager
    async def between_turns(self) -> AsyncIterator[None]:
        self._between_turns += 1
        try:
            await self._step_aside_for_a_drain()
            yield
            await self._step_aside_for_a_drain()
        finally:
            self._between_turns -= 1

    async def _step_aside_for_a_drain(self) -> None:
        if self.must_step_aside:
            with self.waiting():
                await anyio.sleep_forever()

    @property
    def is_run_over(self) -> bool:
        return self.interruption is NoOutcome.RUN_OVER

    def worktree(self, path: str, branch: str, *, kept: bool = True) -> None:
        self.has_host_worktree = True
        worktree = Worktree(seq=self.call.seq, label=self.call.label, path=str(path), branch=branch)
        self._on_loop(self._run.events.emit, WorktreeEvent, {"worktree": worktree, "kept": bool(kept)})

    def process(self, pid: int) -> None:
        if self._memory is not None:
            self._memory.pid, self._memory_kills = pid, self._run.setup.sizes.budget.kills()

    def process_killed(self) -> None:
        call, budget = self.call, self._run.setup.sizes.budget
        if self._memory is None or self._interrupt is None or budget.kills() <= self._memory_kills:
            return
        call.memory_kills += 1
        if budget.note_killed(self._memory) and call.memory_kills <= _MOST_MEMORY_KILLS:
            self._warn(f"{budget.limit} ran out, so a child's program was killed, and starts again when there is room")
            self._interrupt(self, NoOutcome.RESTART)
        else:
            self._interrupt(self, AgentFailed(f"its program was killed when {budget.limit} ran out: raise that limit"))

    async def receiving(self, size: int) -> None:
        if self._memory is None:
            return
        self._incoming = self._incoming or Incoming(self._run.setup.sizes.budget)
        if self._incoming.needs_more(size):
            with self.waiting():
                await self._incoming.wait_for_more()

    async def stored(self) -> None:
        # A wait for the store is not the child's fault, so its clocks stand still.
        with self.waiting():
            await self._run.setup.journal.flush()

    # For the provider: `request.approve` and `request.warn`.

    async def _approve(self, tool: str, arguments: Any, call_key: str) -> Approval:
        self.raise_if_interrupted()
        self._approvals += 1
        try:
            with self.waiting():
                key = f"{self.call.ticket.key}:{call_key}"
                return await self._run.questions.approve(key, self.call.seq, tool, arguments)
        finally:
            self._approvals -= 1

    def _warn(self, message: str) -> None:
        self._on_loop(self._run.events.warn, message)

    def _on_loop(self, action: Callable[..., None], *arguments: object) -> None:
        """A plain function that serves as a tool runs in a thread."""
        if threading.get_ident() == self._run.thread:
            action(*arguments)
        else:
            self._run.loop.call_soon_threadsafe(action, *arguments, context=copy_context())

    def _note_usage(self, total: Usage) -> None:
        if total != self.meter.reported:
            self.set_usage(total)
            self._progressed()
        self._note_activity("")

    def _note_activity(self, text: str) -> None:
        if self._silence is not None:
            self._silence.restart()
        if text and text != self._activity:
            self._activity = text
            self._progressed()

    def _progressed(self) -> None:
        """Sends at most four events a second, each with the latest activity and usage."""
        due = self._progress_due
        if due is not None:
            self._progress_due = None
            if due <= self._run.loop.time():
                self._announce()
            else:
                self._run.loop.call_at(due, self._announce)

    def _announce(self) -> None:
        self._progress_due = self._run.loop.time() + _PROGRESS_SECONDS
        if self.is_live and self.call.state >= CallState.RUNNING:
            fields = {"seq": self.call.seq, "activity": self._activity, "usage": self.meter.spent.usage}
            self._run.events.emit(AgentProgressEvent, fields, self.call.ticket.key)


def _lowest(**limits: int | None) -> tuple[str, int] | None:
    """With its name. A script may be stricter than the host, but not more patient."""
    given = [(name, limit) for name, limit in limits.items() if limit is not None]
    return min(given, key=lambda each: each[1]) if given else None


def claims_of_the_caller() -> tuple[Claim, ...]:
    """A child, or one of its tools, may start a run of its own and wait for it."""
    request = running_request.get()
    child = request.report if request else None
    return (child._memory, child._run.setup.memory) if isinstance(child, Child) and child._memory else ()
