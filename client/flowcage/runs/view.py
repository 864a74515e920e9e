"""The state of a run, folded from its events one at a time. It does no I/O, so live and stored runs fold alike."""

from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from flowcage.runs.waiting import is_over
from flowcage.seam import events
from flowcage.seam.events import CallKind
from flowcage.seam.meta import Meta
from flowcage.seam.questions import Question
from flowcage.seam.results import ChildFailure, RunSummary
from flowcage.seam.spending import CallSpend, Spend, Usage
from flowcage.seam.stored import StoredRun
from flowcage.seam.tally import Tally
from flowcage.seam.workspace import Changes

CallStatus = Literal["queued", "running", "completed", "reused", "failed", "cancelled", "interrupted", "unstarted"]
"""A replayed failure is `failed`. When an attempt stops, `running` becomes `interrupted`, and `queued` `unstarted`."""

CallEvent = events.AgentQueuedEvent | events.AgentStartEvent | events.AgentEndEvent | events.AgentUnstartedEvent


@dataclass(eq=False, slots=True)
class CallView:
    """One `agent()` or `sh()` call, in one attempt."""

    attempt: int
    seq: int
    kind: CallKind
    label: str
    phase: str | None
    status: CallStatus = "queued"
    model: str | None = None
    """The model that the script named, and once the call has ended, the one that answered."""
    key: str | None = None
    began: float | None = None
    ended: float | None = None
    activity: str = ""
    usage: Usage | None = None
    failure: ChildFailure | None = None
    replayed: bool = False
    reason: str | None = None
    """Why it ran, where a reply might have been reused."""
    original: "CallView | None" = None
    """For a replayed call: the call that was paid for, if the view has seen it."""
    earlier: "CallView | None" = None
    """For a call that ran: the same call in the last attempt that also ran it."""

    @property
    def total_usage(self) -> Usage:
        """What this call has cost over all attempts."""
        return paid_usage(self._paid_attempts())

    def _paid_attempts(self) -> Iterator["CallView"]:
        call = self.original if self.replayed else self
        while call is not None:
            yield call
            call = call.earlier


def paid_usage(calls: Iterable[CallView]) -> Usage:
    """Add up the usage of those calls that were not replayed."""
    return Usage.total(call.usage for call in calls if call.usage and not call.replayed)


@dataclass
class CallCounts:
    """How many calls have each status."""

    statuses: Counter[CallStatus] = field(default_factory=Counter)
    """Of agents and commands together."""
    commands: Counter[CallStatus] = field(default_factory=Counter)
    """Of commands alone."""

    @property
    def agents(self) -> Counter[CallStatus]:
        return self.statuses - self.commands

    @property
    def succeeded(self) -> int:
        return self.statuses["completed"] + self.statuses["reused"]

    def count(self, call: CallView, change: int) -> None:
        self.statuses[call.status] += change
        if call.kind == "command":
            self.commands[call.status] += change


@dataclass
class PhaseView(CallCounts):
    entered: bool = False
    started: int = 0
    models: Counter[str | None] = field(default_factory=Counter)
    """How many agents have started on each model."""
    running: dict[int, CallView] = field(default_factory=dict)

    @property
    def unfinished(self) -> int:
        """How many calls have started and have no outcome."""
        return self.statuses["running"] + self.statuses["interrupted"]


@dataclass(kw_only=True)
class AttemptView(CallCounts):
    number: int = 0
    began: float = 0
    last_event_at: float = 0
    summary: RunSummary | None = None
    tally: Tally = field(default_factory=Tally)
    """The attempt's failures, dropped items, warnings and worktrees."""
    calls: dict[int, CallView] = field(default_factory=dict)
    phases: dict[str | None, PhaseView] = field(default_factory=dict)
    """The declared phases, then the others as they appear. `None` holds the calls outside any phase."""
    phase: str | None = None
    phase_changes: deque[events.PhaseEvent] = field(default_factory=deque)
    log: deque[events.LogEvent] = field(default_factory=deque)
    line_count: int = 0
    """How many phase changes and log lines there have been. The two queues may keep only the last."""
    questions: dict[str, Question] = field(default_factory=dict)
    """The open questions, by id."""
    suspension: events.SuspendedEvent | None = None
    """Set while the run is suspended. Its running calls stay `running`, since they go on when it does."""

    @property
    def usage(self) -> Usage:
        """What this attempt has paid for, running children included."""
        return paid_usage(self.calls.values())

    @property
    def may_lack_usage(self) -> bool:
        """Whether any call has not succeeded, so that its events may lack its last usage."""
        return self.succeeded < len(self.calls)

    def correct_usage(self, charged: Mapping[str, CallSpend]) -> None:
        """Raise the usage of the calls that did not complete to what the store has charged under their keys."""
        for call in self.calls.values():
            spend = charged.get(call.key or "")
            if call.status == "completed" or call.replayed or spend is None or spend.usage is None:
                continue
            if call.usage is None or not call.usage.exceeds(spend.usage):
                call.usage = spend.usage
                call.model = spend.model or call.model

    def close(self) -> None:
        """Mark that no more events will come, so that nothing counts as running or waiting."""
        self.questions.clear()
        self.suspension = None
        for call in self.calls.values():
            if call.status in ("queued", "running"):
                self._set_status(call, "unstarted" if call.status == "queued" else "interrupted")

    def apply(self, event: events.Event) -> None:
        self.last_event_at = max(self.last_event_at, event.time)
        match event:
            case events.AgentQueuedEvent():
                self._call_of(event)
            case events.AgentStartEvent():
                self._start(event)
            case events.AgentProgressEvent() if event.seq in self.calls:
                call = self.calls[event.seq]
                call.activity = event.activity or call.activity
                call.usage = event.usage or call.usage
            case events.AgentEndEvent():
                self._end(event)
            case events.AgentUnstartedEvent():
                call = self._call_of(event)
                call.ended = event.time
                call.failure = event.failure
                self._set_status(call, "failed")
            case events.PhaseEvent():
                self.phase = event.title
                self.phase_changes.append(event)
                self.line_count += 1
                self._enter(event.title)
            case events.LogEvent():
                self.log.append(event)
                self.line_count += 1
            case events.QuestionEvent():
                self.questions[event.question.id] = event.question
            case events.AnswerEvent():
                self.questions.pop(event.question_id, None)
            case events.SuspendedEvent():
                self.suspension = event
            case events.ContinuedEvent():
                self.suspension = None
            case events.EndEvent():
                self.summary = summary_of(event)
                self.close()
        self.tally.add(event)

    def _enter(self, title: str | None) -> PhaseView:
        if title not in self.phases:
            self.phases[title] = PhaseView()
        self.phases[title].entered = True
        return self.phases[title]

    def _call_of(self, event: CallEvent) -> CallView:
        if event.seq not in self.calls:
            call = CallView(self.number, event.seq, event.kind, event.label, event.phase)
            self.calls[event.seq] = call
            self.count(call, 1)
            self._enter(event.phase).count(call, 1)
        return self.calls[event.seq]

    def _start(self, event: events.AgentStartEvent | events.AgentEndEvent) -> None:
        call = self._call_of(event)
        if isinstance(event, events.AgentStartEvent):
            call.reason = event.reason
            if call.ended is not None:
                # Its work could not be kept on a new disk, so it runs again within the attempt.
                call.replayed, call.ended = event.reused, None
                self._set_status(call, "running")
        if call.began is not None:
            return
        call.began = event.time
        call.model = event.model
        call.replayed = event.reused
        phase = self.phases[call.phase]
        phase.started += 1
        if call.kind == "agent":
            phase.models[event.model] += 1
        self._set_status(call, "running")

    def _end(self, event: events.AgentEndEvent) -> None:
        call = self._call_of(event)
        if call.began is None:
            # The start is missing if a full disk refused it, so the end serves as both.
            self._start(event)
        call.ended = event.time
        call.failure = event.failure
        call.activity = ""
        call.model = event.model or call.model
        call.usage = event.usage or call.usage
        self._set_status(call, "reused" if event.reused and event.outcome == "completed" else event.outcome)

    def _set_status(self, call: CallView, status: CallStatus) -> None:
        phase = self.phases[call.phase]
        self.count(call, -1)
        phase.count(call, -1)
        call.status = status
        self.count(call, 1)
        phase.count(call, 1)
        if status == "running":
            phase.running[call.seq] = call
        else:
            phase.running.pop(call.seq, None)


class RunView:
    """A run over all its attempts. Give `apply` the run's events in order, from the start of any attempt.

    `log_lines` is how many of each attempt's last log lines and phase changes to keep; by default, all.
    """

    def __init__(self, *, log_lines: int | None = None) -> None:
        self.attempts: dict[int, AttemptView] = {}
        self.latest = AttemptView()
        """Empty until the first event."""
        self.spend: Spend | None = None
        """The total of the store's charges, if it has been read. After a kill the events may tell of less."""
        self._log_lines = log_lines
        self._paid_for: dict[str, CallView] = {}

    def apply(self, event: events.Event, call_key: str | None = None) -> None:
        """Fold in one event. A stored event has a `call_key`, which joins a replayed call to the one paid for."""
        if event.attempt != self.latest.number or not self.attempts:
            self._begin_attempt(event.attempt, event.time, event.run.meta)
        self.latest.apply(event)
        if call_key is not None and isinstance(event, events.AgentStartEvent | events.AgentUnstartedEvent):
            self._link(self.latest.calls[event.seq], call_key)

    def catch_up(self, run: StoredRun) -> None:
        """Add what only the run's record says. A killed run stores no last event, and perhaps no first one."""
        if run.attempt != self.latest.number or not self.attempts:
            self._begin_attempt(run.attempt, run.started_at, run.meta)
        if is_over(run):
            self.latest.summary = run.summary
            self.latest.close()

    def so_far(self) -> RunSummary:
        """Give the latest attempt's summary, or if it has none, the summary that a cancel would give now."""
        attempt = self.latest
        if attempt.summary is not None:
            return attempt.summary
        spend = self.spend or Spend(total=Usage.total(each.usage for each in self.attempts.values()))
        usage = spend.total if attempt.number == 1 else attempt.usage
        return attempt.tally.summary(usage, spend, stop_reason="cancelled")

    def _link(self, call: CallView, key: str) -> None:
        call.key = key
        last_paid = self._paid_for.get(key)
        if call.replayed:
            call.original = last_paid
        elif last_paid is not call:
            call.earlier = last_paid
            self._paid_for[key] = call

    def _begin_attempt(self, number: int, time: float, meta: Meta) -> None:
        self.latest.close()
        self.latest = self.attempts[number] = AttemptView(
            number=number,
            began=time,
            last_event_at=time,
            # Worktrees outlast the attempt that made them.
            tally=Tally(self.latest.tally.worktrees.values()),
            phases={phase.title: PhaseView() for phase in meta.phases},
            phase_changes=deque(maxlen=self._log_lines),
            log=deque(maxlen=self._log_lines),
        )


@dataclass(frozen=True)
class RunDetails:
    """A run's record, together with the view of its events and what it has produced."""

    run: StoredRun
    view: RunView
    value: Any
    changes: Changes | None


def summary_of(ending: RunSummary) -> RunSummary:
    """Copy only the summary's fields out of an `EndEvent` or a `RunResult`."""
    return RunSummary(**{name: getattr(ending, name) for name in RunSummary.model_fields})
