"""Showing a run's events on stderr: a live table on a terminal, and plain lines anywhere else."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from flowcage.cli import output
from flowcage.seam.events import AgentEndEvent, AgentStartEvent, Event, LogEvent, PhaseEvent, StartEvent
from flowcage.seam.text import clip, one_line

_LOG_LENGTH = 4000


@contextmanager
def progress() -> Iterator[Callable[[Event], None]]:
    """Gives a function to call with each event of one attempt. `summary.print_summary` tells how it ended."""
    if output.is_terminal(sys.stderr) and output.console().is_interactive:
        from flowcage.cli.live import LiveTable

        with LiveTable(event_line) as table:
            yield table.see
    else:
        yield _print_line


def _print_line(event: Event) -> None:
    if line := event_line(event):
        output.note(line)


def event_line(event: Event) -> str | None:
    match event:
        case StartEvent():
            return f"run {event.run.id}: {one_line(event.run.meta.name, 80)}"
        case PhaseEvent():
            return f"phase: {one_line(event.title)}"
        case LogEvent():
            # Indented, so that no line of a script's can pass for one of ours.
            return "log: " + clip(event.message, _LOG_LENGTH).replace("\n", "\n     ")
        case AgentStartEvent() if not event.reused:
            return f"#{event.seq} started: {one_line(event.label, 80)}"
        case AgentEndEvent():
            why = f" ({event.failure.kind}: {one_line(event.failure.reason, 300)})" if event.failure else ""
            return f"#{event.seq} {'reused' if event.reused else event.outcome}: {one_line(event.label, 80)}{why}"
    return None
