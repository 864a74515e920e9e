"""The state of a run, folded from its events one at a time. It does no I/O, so live and stored runs fold alike."""

from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from flowcage.runs.waiting import is_over
from flowcage.seam import events
from flowcage.seam.events import CallKind, Event, SuspensionReason
from flowcage.seam.meta import Meta
from flowcage.seam.questions import Question
from flowcage.seam.results import ChildFailure, RunSummary
from flowcage.seam.spending import CallSpend, Spend, Usage
from flowcage.seam.stored import EventFields, StoredRun
from flowcage.seam.tally import Fields, Tally
from flowcage.seam.workspace import Changes

CallStatus = Literal["queued", "running", "completed", "reused", "failed", "cancelled", "interrupted", "unstarted"]
"""A replayed failure is `failed`. When an attempt stops, `running` becomes `interrupted`, and `queued` `unstarted`."""
_LINKED = (events.AgentStartEvent, events.AgentUnstartedEvent)


class Line(NamedTuple):
    """A log line, or the title of a phase that was entered, with the number and the time of its event."""

    number: int
    time: float
    message: str


@dataclass(eq=False, slots=True)
class CallView:
    """One `agent()`, `sh()` or `tools.NAME()` call, in one attempt."""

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
class PhaseView:
    statuses: Counter[CallStatus] = field(default_factory=Counter)
    """How many calls have each status, of all kinds together."""
    commands: Counter[CallStatus] = field(default_factory=Counter)
    """The same of commands alone."""
    tools: Counter[CallStatus] = field(default_factory=Counter)
    entered: bool = False
    started: int = 0
    models: Counter[str | None] = field(default_factory=Counter)
    """How many agents have started on each model."""
    running: dict[int, CallView] = field(default_factory=dict)

    @property
    def succeeded(self) -> int:
        return self.statuses["completed"] + self.statuses["reused"]

    @property
    def unfinished(self) -> int:
        """How many calls have started and have no outcome."""
        return self.statuses["running"] + self.statuses["interrupted"]

    def add(self, call: CallView) -> None:
        self.statuses[call.status] += 1
        if call.kind == "command":
            self.commands[call.status] += 1
        elif call.kind == "tool":
            self.tools[call.status] += 1
        if call.status == "running":
            self.running[call.seq] = call

    def remove(self, call: CallView) -> None:
        self.statuses[call.status] -= 1
        if call.kind == "command":
            self.commands[call.status] -= 1
        elif call.kind == "tool":
            self.tools[call.status] -= 1
        if call.status == "running":
            del self.running[call.seq]


@dataclass(kw_only=True)
class AttemptView:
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
    phase_changes: deque[Line] = field(default_factory=deque)
    log: deque[Line] = field(default_factory=deque)
    line_count: int = 0
    """How many phase changes and log lines there have been. The two queues may keep only the last."""
    questions: dict[str, Question] = field(default_factory=dict)
    """The open questions, by id."""
    suspension: SuspensionReason | None = None
    """Set while the run is suspended. Its running calls stay `running`, since they go on when it does."""

    @property
    def statuses(self) -> Counter[CallStatus]:
        """How many calls have each status, of all kinds together."""
        return sum((phase.statuses for phase in self.phases.values()), Counter())

    @property
    def commands(self) -> Counter[CallStatus]:
        return sum((phase.commands for phase in self.phases.values() if phase.commands), Counter())

    @property
    def tools(self) -> Counter[CallStatus]:
        return sum((phase.tools for phase in self.phases.values() if phase.tools), Counter())

    @property
    def agents(self) -> Counter[CallStatus]:
        return self.statuses - self.commands - self.tools

    @property
    def usage(self) -> Usage:
        """What this attempt has paid for, running children included."""
        return paid_usage(self.calls.values())

    @property
    def unsettled(self) -> dict[str, CallView]:
        """The calls that ran and did not complete, by key. Their events may lack their last usage."""
        calls = self.calls.values()
        return {call.key: call for call in calls if call.status != "completed" and call.key and not call.replayed}

    def correct_usage(self, charged: Mapping[str, CallSpend]) -> None:
        """Raise the usage of the `unsettled` calls to what the store has charged under their keys."""
        for key, call in self.unsettled.items():
            spend = charged.get(key)
            if spend is None or spend.usage is None:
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

    def apply(self, event_type: type[Event], number: int, time: float, fields: Fields) -> None:
        if time > self.last_event_at:
            self.last_event_at = time
        match event_type:
            case events.AgentStartEvent:
                self._start(time, fields)
            case events.AgentEndEvent:
                self._end(time, fields)
            case events.AgentQueuedEvent:
                if fields["seq"] not in self.calls:
                    self._add_call(fields, "queued")
            case events.AgentProgressEvent:
                if call := self.calls.get(fields["seq"]):
                    call.activity = fields["activity"] or call.activity
                    call.usage = fields["usage"] or call.usage
            case events.LogEvent:
                self.log.append(Line(number, time, fields["message"]))
                self.line_count += 1
            case events.PhaseEvent:
                self.phase = fields["title"]
                self.phase_changes.append(Line(number, time, fields["title"]))
                self.line_count += 1
                self._enter(self.phase)
            case events.AgentUnstartedEvent:
                call = self.calls.get(fields["seq"]) or self._add_call(fields, "queued")
                call.ended = time
                call.failure = fields["failure"]
                self._set_status(call, "failed")
            case events.QuestionEvent:
                self.questions[fields["question"].id] = fields["question"]
            case events.AnswerEvent:
                self.questions.pop(fields["question_id"], None)
            case events.SuspendedEvent:
                self.suspension = fields["reason"]
            case events.ContinuedEvent:
                self.suspension = None
            case events.EndEvent:
                self.summary = summary_of(fields)
                self.close()
        self.tally.apply(event_type, fields)

    def _enter(self, title: str | None) -> PhaseView:
        phase = self.phases.get(title) or self.phases.setdefault(title, PhaseView())
        phase.entered = True
        return phase

    def _add_call(self, fields: Fields, status: CallStatus) -> CallView:
        call = CallView(self.number, fields["seq"], fields["kind"], fields["label"], fields["phase"], status)
        self.calls[call.seq] = call
        self._enter(call.phase).add(call)
        return call

    def _start(self, time: float, fields: Fields) -> CallView:
        call = self.calls.get(fields["seq"])
        if call is None:
            call = self._add_call(fields, "running")
        elif call.began is None or call.ended is not None:
            # One that has ended runs again within the attempt if its work could not be kept on a new disk.
            call.replayed, call.ended = fields["reused"], None
            self._set_status(call, "running")
        call.reason = fields.get("reason")
        if call.began is None:
            call.began, call.model, call.replayed = time, fields["model"], fields["reused"]
            phase = self.phases[call.phase]
            phase.started += 1
            if call.kind == "agent":
                phase.models[call.model] += 1
        return call

    def _end(self, time: float, fields: Fields) -> None:
        call = self.calls.get(fields["seq"])
        if call is None or call.began is None:
            # The start is missing if a full disk refused it, so the end serves as both.
            call = self._start(time, fields)
        call.ended = time
        call.failure = fields["failure"]
        call.activity = ""
        call.model = fields["model"] or call.model
        call.usage = fields["usage"] or call.usage
        outcome = fields["outcome"]
        self._set_status(call, "reused" if fields["reused"] and outcome == "completed" else outcome)

    def _set_status(self, call: CallView, status: CallStatus) -> None:
        phase = self.phases[call.phase]
        phase.remove(call)
        call.status = status
        phase.add(call)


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

    def apply(self, event: Event, call_key: str | None = None) -> None:
        """Fold in one event. A stored event has a `call_key`, which joins a replayed call to the one paid for."""
        self.fold([(type(event), event.number, event.attempt, event.time, call_key, event.__dict__)], event.run.meta)

    def fold(self, found: Iterable[EventFields], meta: Meta) -> None:
        """Fold in events that are given as their fields, which a store reads several times as fast as their models."""
        for event_type, number, attempt, time, key, fields in found:
            if attempt != self.latest.number or not self.attempts:
                self._begin_attempt(attempt, time, meta)
            self.latest.apply(event_type, number, time, fields)
            if key is not None and event_type in _LINKED:
                self._link(self.latest.calls[fields["seq"]], key)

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


def summary_of(ending: Fields) -> RunSummary:
    """Copy only the summary's fields out of those of an `EndEvent` or a `RunResult`."""
    return RunSummary(**{name: ending[name] for name in RunSummary.model_fields})
