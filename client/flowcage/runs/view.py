"""How a run stands, folded from its events one at a time. It does no I/O, and a live and a stored run fold alike."""

from collections import Counter, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal

from flowcage.runs.waiting import is_over
from flowcage.seam import events
from flowcage.seam.agents import Usage
from flowcage.seam.meta import Meta
from flowcage.seam.questions import Question
from flowcage.seam.results import ChildFailure, DroppedItem, RunSummary, Worktree
from flowcage.seam.spending import CallSpend, Spend
from flowcage.seam.stored import StoredRun

CallStatus = Literal["queued", "running", "completed", "reused", "failed", "cancelled", "interrupted", "unstarted"]
"""A failure that was replayed is `failed`. The last two are what `running` and `queued` become if the run is gone."""


@dataclass(eq=False, slots=True)
class CallView:
    """One `agent()` call, in one attempt."""

    attempt: int
    seq: int
    label: str
    phase: str | None
    status: CallStatus = "queued"
    model: str | None = None
    """The one that the script named, and once the call has ended, the one that answered."""
    key: str | None = None
    began: float | None = None
    ended: float | None = None
    activity: str = ""
    usage: Usage | None = None
    failure: ChildFailure | None = None
    replayed: bool = False
    original: "CallView | None" = None
    """For a replayed call, the one that was paid for, if the view has seen it."""
    earlier: "CallView | None" = None
    """For one that ran, the same call when it last did."""

    def paid_attempts(self) -> Iterator["CallView"]:
        """Latest first."""
        call = self.original if self.replayed else self
        while call is not None:
            yield call
            call = call.earlier


@dataclass
class PhaseView:
    entered: bool = False
    statuses: Counter[CallStatus] = field(default_factory=Counter)
    models: Counter[str | None] = field(default_factory=Counter)
    """Of the calls that have started."""
    running: dict[int, CallView] = field(default_factory=dict)


@dataclass
class AttemptView:
    number: int
    began: float
    last_heard: float
    summary: RunSummary | None = None
    calls: dict[int, CallView] = field(default_factory=dict)
    statuses: Counter[CallStatus] = field(default_factory=Counter)
    phases: dict[str | None, PhaseView] = field(default_factory=dict)
    """The declared ones, then the others as they appear. `None` holds the calls outside any phase."""
    phase: str | None = None
    phase_changes: deque[events.PhaseEvent] = field(default_factory=deque)
    log: deque[events.LogEvent] = field(default_factory=deque)
    lines_heard: int = 0
    """Of those two, which may keep only the last."""
    warnings: dict[str, None] = field(default_factory=dict)
    dropped: list[DroppedItem] = field(default_factory=list)
    questions: dict[str, Question] = field(default_factory=dict)
    """The open ones, by id."""
    suspension: events.SuspendedEvent | None = None
    """While it is suspended. Its running calls stay `running`, since they go on when it does."""

    @property
    def usage(self) -> Usage:
        """What this attempt has paid for, by running children too. Summed when asked, which is rarer than events."""
        return Usage.total(call.usage for call in self.calls.values() if call.usage and not call.replayed)

    @property
    def may_lack_usage(self) -> bool:
        """Whether a call has not completed, so that its events may lack its last usage."""
        return self.statuses["completed"] + self.statuses["reused"] < len(self.calls)

    def correct_usage(self, charged: Mapping[str, CallSpend]) -> None:
        """Raise the usage of the calls that did not complete to what the store has charged under their keys."""
        for call in self.calls.values():
            spend = charged.get(call.key or "")
            if call.status == "completed" or call.replayed or spend is None or spend.usage is None:
                continue
            if call.usage is None or not call.usage.exceeds(spend.usage):
                call.usage = spend.usage
                call.model = spend.model or call.model

    def abandon(self) -> None:
        """No more events will come, so nothing is running or waiting."""
        self.questions.clear()
        self.suspension = None
        for call in self.calls.values():
            if call.status in ("queued", "running"):
                self._set_status(call, "unstarted" if call.status == "queued" else "interrupted")

    def apply(self, event: events.Event) -> None:
        self.last_heard = max(self.last_heard, event.time)
        match event:
            case events.AgentQueuedEvent():
                self._call(event)
            case events.AgentStartEvent():
                self._start(event)
            case events.AgentProgressEvent() if call := self.calls.get(event.seq):
                call.activity = event.activity or call.activity
                call.usage = event.usage or call.usage
            case events.AgentEndEvent():
                call = self._start(event)
                call.ended, call.failure, call.activity = event.time, event.failure, ""
                call.model = event.model or call.model
                self._set_status(call, "reused" if event.reused and event.outcome == "completed" else event.outcome)
                call.usage = event.usage or call.usage
            case events.PhaseEvent():
                self.phase = event.title
                self.phase_changes.append(event)
                self.lines_heard += 1
                self._enter(event.title)
            case events.LogEvent():
                self.log.append(event)
                self.lines_heard += 1
            case events.WarningEvent():
                self.warnings[event.message] = None
            case events.DroppedEvent():
                self.dropped.append(event.item)
            case events.QuestionEvent():
                self.questions[event.question.id] = event.question
            case events.AnswerEvent():
                self.questions.pop(event.question_id, None)
            case events.SuspendedEvent():
                self.suspension = event
            case events.ContinuedEvent():
                self.suspension = None
            case events.EndEvent():
                self.summary = RunSummary(**{name: getattr(event, name) for name in RunSummary.model_fields})
                self.abandon()

    def _enter(self, title: str | None) -> PhaseView:
        if title not in self.phases:
            self.phases[title] = PhaseView()
        self.phases[title].entered = True
        return self.phases[title]

    def _call(self, event: events.AgentQueuedEvent | events.AgentStartEvent | events.AgentEndEvent) -> CallView:
        if event.seq not in self.calls:
            self.calls[event.seq] = CallView(self.number, event.seq, event.label, event.phase)
            self.statuses["queued"] += 1
            self._enter(event.phase).statuses["queued"] += 1
        return self.calls[event.seq]

    def _start(self, event: events.AgentStartEvent | events.AgentEndEvent) -> CallView:
        """An end also serves as the start, which is missing if a full disk refused it."""
        call = self._call(event)
        if call.began is None:
            call.began, call.model, call.replayed = event.time, event.model, event.reused
            self.phases[call.phase].models[event.model] += 1
            self._set_status(call, "running")
        return call

    def _set_status(self, call: CallView, status: CallStatus) -> None:
        phase = self.phases[call.phase]
        for statuses in (self.statuses, phase.statuses):
            statuses[call.status] -= 1
            statuses[status] += 1
        call.status = status
        if status == "running":
            phase.running[call.seq] = call
        else:
            phase.running.pop(call.seq, None)


class RunView:
    """Give `apply` a run's events in their order, from the start of any attempt. Each costs the same.

    `log_lines` is how many of each attempt's last log lines and phase changes to keep; by default, all.
    """

    def __init__(self, *, log_lines: int | None = None) -> None:
        self.attempts: dict[int, AttemptView] = {}
        self.latest = AttemptView(0, 0, 0)
        """Empty until the first event."""
        self.worktrees: dict[str, Worktree] = {}
        """Those that exist, by path."""
        self.spend: Spend | None = None
        """The store's own account, which a kill cannot leave behind as it does the events."""
        self._log_lines = log_lines
        self._paid_for: dict[str, CallView] = {}

    def apply(self, event: events.Event, call_key: str | None = None) -> None:
        """A stored event has a `call_key`, which joins a replayed call to the one that was paid for."""
        if event.attempt != self.latest.number or not self.attempts:
            self._begin_attempt(event.attempt, event.time, event.run.meta)
        self.latest.apply(event)
        match event:
            case events.AgentStartEvent() if call_key is not None:
                call = self.latest.calls[event.seq]
                call.key = call_key
                if call.replayed:
                    call.original = self._paid_for.get(call_key)
                elif self._paid_for.get(call_key) is not call:
                    call.earlier, self._paid_for[call_key] = self._paid_for.get(call_key), call
            case events.WorktreeEvent(kept=True):
                self.worktrees[event.worktree.path] = event.worktree
            case events.WorktreeEvent():
                self.worktrees.pop(event.worktree.path, None)

    def catch_up(self, run: StoredRun) -> None:
        """Add what the run's record says and no event does: a killed run stores no last event, and perhaps no first."""
        if run.attempt != self.latest.number or not self.attempts:
            self._begin_attempt(run.attempt, run.started_at, run.meta)
        if is_over(run):
            self.latest.summary = run.summary
            self.latest.abandon()

    def so_far(self) -> RunSummary:
        """The latest attempt's summary. For one that has stored none, what a cancel would now give."""
        attempt = self.latest
        if attempt.summary is not None:
            return attempt.summary
        started = [call for call in attempt.calls.values() if call.began is not None]
        spend = self.spend or Spend(total=Usage.total(each.usage for each in self.attempts.values()))
        return RunSummary(
            stop_reason="cancelled",
            agents_started=len(attempt.calls),
            agents_ran=sum(not call.replayed for call in started),
            agents_reused=sum(call.replayed for call in started),
            usage=spend.total if attempt.number == 1 else attempt.usage,
            total_usage=spend.total,
            usage_by_model=spend.by_model,
            lost_cost=spend.lost_cost,
            failures=tuple(sorted((call.failure for call in started if call.failure), key=lambda each: each.seq)),
            dropped=tuple(attempt.dropped),
            dropped_count=len(attempt.dropped),
            warnings=tuple(attempt.warnings),
            worktrees=tuple(self.worktrees.values()),
        )

    def _begin_attempt(self, number: int, time: float, meta: Meta) -> None:
        self.latest.abandon()
        self.latest = self.attempts[number] = AttemptView(
            number,
            time,
            time,
            phases={phase.title: PhaseView() for phase in meta.phases},
            phase_changes=deque(maxlen=self._log_lines),
            log=deque(maxlen=self._log_lines),
        )
