"""Showing a run's events on stderr: a live table on a terminal, and plain lines anywhere else."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

from flowcage.cli import output
from flowcage.runs.client import Runs
from flowcage.runs.text import dollars
from flowcage.runs.view import RunView
from flowcage.runs.waiting import SUSPENDED_FOR
from flowcage.seam.events import (
    AgentEndEvent,
    AgentQueuedEvent,
    AgentStartEvent,
    AgentUnstartedEvent,
    AnswerEvent,
    ContinuedEvent,
    Event,
    LogEvent,
    PhaseEvent,
    QuestionEvent,
    StartEvent,
    SuspendedEvent,
    WarningEvent,
)
from flowcage.seam.results import ChildFailure
from flowcage.seam.text import clip, one_line

_LOG_LENGTH = 4000


@dataclass(frozen=True)
class EventDisplay:
    on_event: Callable[[Event], None]
    """Applies an event to the view, and shows it."""
    quiet: Callable[[], AbstractContextManager[object]] = nullcontext
    """Gives a block in which nothing is redrawn, so that a person can type."""


@contextmanager
def progress(view: RunView, runs: Runs | None, *, warnings: bool) -> Iterator[EventDisplay]:
    """Show a run's events while the block lasts. On a terminal, keys steer the run through `runs`.

    The process that owns a run passes `warnings=False`, since its log already shows them.
    """

    def line_for(event: Event) -> str | None:
        return _event_line(event) if warnings or not isinstance(event, WarningEvent) else None

    def print_line(event: Event) -> None:
        view.apply(event)
        if line := line_for(event):
            output.note(line)

    if output.is_terminal(sys.stderr) and output.console().is_interactive:
        from flowcage.cli.display.live import LiveTable
        from flowcage.cli.display.steering import Steering

        steering = Steering(runs) if runs and output.is_terminal(sys.stdin) else None
        with LiveTable(view, line_for, steering) as table:
            yield EventDisplay(table.on_event, table.quiet)
    else:
        yield EventDisplay(print_line)


def warning_line(warning: str) -> str:
    return f"warning: {one_line(warning, 2000)}"


def _event_line(event: Event) -> str | None:
    match event:
        case StartEvent():
            return f"run {event.run.id}: {one_line(event.run.meta.name, 80)}"
        case ContinuedEvent():
            return f"run {event.run.id}: going on with {one_line(event.run.meta.name, 80)}"
        case SuspendedEvent():
            return f"suspended: it is {SUSPENDED_FOR[event.reason]}"
        case QuestionEvent():
            return f"asked {event.question.id}: {one_line(event.question.text)}"
        case AnswerEvent():
            return f"{'unanswered' if event.expired else 'answered'} {event.question_id}"
        case PhaseEvent():
            return f"phase: {one_line(event.title)}"
        case LogEvent():
            # Further lines are indented, so that a script's line cannot pass for one of ours.
            return "log: " + clip(event.message, _LOG_LENGTH).replace("\n", "\n     ")
        case WarningEvent():
            return warning_line(event.message)
        case AgentQueuedEvent():
            return f"#{event.seq} queued: {one_line(event.label, 80)}"
        case AgentStartEvent() if not event.reused:
            return f"#{event.seq} started: {one_line(event.label, 80)}"
        case AgentUnstartedEvent():
            return f"#{event.seq} failed to start: {one_line(event.label, 80)}{_cause(event.failure)}"
        case AgentEndEvent():
            how = event.outcome if not event.reused else "failed earlier" if event.failure else "reused"
            cost = f" ({dollars(event.usage.cost)})" if event.usage and event.usage.cost and not event.reused else ""
            return f"#{event.seq} {how}{cost}: {one_line(event.label, 80)}{_cause(event.failure)}"
    return None


def _cause(failure: ChildFailure | None) -> str:
    return f" ({failure.kind}: {one_line(failure.reason, 300)})" if failure else ""
