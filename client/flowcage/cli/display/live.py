"""The table of phases that a terminal shows while a run goes on."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from itertools import islice
from typing import Self

from rich.console import Group, RenderableType
from rich.live import Live
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from flowcage.cli import output
from flowcage.cli.display.keyboard import Keyboard
from flowcage.cli.display.steering import Steering, unfinished
from flowcage.runs.text import call_line, cost_of, count, other_calls, phase_name
from flowcage.runs.view import CallStatus, CallView, PhaseView, RunView
from flowcage.seam.events import (
    AgentEndEvent,
    AgentUnstartedEvent,
    ContinuedEvent,
    Event,
    LogEvent,
    QuestionEvent,
    StartEvent,
    WarningEvent,
)
from flowcage.seam.text import one_line

_REDRAW_SECONDS = 0.1
_REFRESH_SECONDS = 1.0
_MOST_ROWS = 12
_CHOICES_SHOWN = 8
_SCROLLING = (StartEvent, ContinuedEvent, LogEvent, WarningEvent, QuestionEvent, AgentUnstartedEvent)
_COUNTED: tuple[tuple[CallStatus, str, str], ...] = (
    ("completed", "done", "green"),
    ("reused", "reused", "green"),
    ("failed", "failed", "red"),
    ("cancelled", "cancelled", "yellow"),
    ("running", "running", "cyan"),
    ("queued", "queued", "dim"),
    ("unstarted", "never started", "dim"),
)


class LiveTable:
    """Draws the table, with log lines and failures scrolling above it.

    A thread draws at a fixed rate, so many events cost no more than few. With `steering`, it also reads the keys.
    """

    def __init__(self, view: RunView, line_for: Callable[[Event], str | None], steering: Steering | None) -> None:
        self._steering = steering
        self._keyboard = Keyboard() if steering else None
        self._refreshed_at = 0.0
        self._line_for = line_for
        self._view = view
        self._lines: list[str] = []
        self._lock = threading.Lock()
        self._drawing = threading.Lock()
        self._is_quiet = False
        self._ended = threading.Event()
        self._spinner = Spinner("line" if output.console().options.ascii_only else "dots", style="cyan")
        self._live = Live(console=output.console(), auto_refresh=False, redirect_stdout=False, redirect_stderr=False)
        self._thread = threading.Thread(target=self._keep_drawing, name="flowcage-progress", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._ended.set()
        self._thread.join()

    def on_event(self, event: Event) -> None:
        with self._lock:
            self._view.apply(event)
            if self._steering:
                self._steering.run_id = event.run.id
            failed = isinstance(event, AgentEndEvent) and event.failure
            scrolls = failed or isinstance(event, _SCROLLING)
            line = self._line_for(event) if scrolls else None
            if line:
                self._lines.append(line)

    @contextmanager
    def quiet(self) -> Iterator[None]:
        """Clear the table and stop drawing, so that a person can type."""
        with self._drawing, suppress(OSError):
            self._is_quiet = True
            self._release_keys()
            self._draw()
            self._live.update("")
            self._live.stop()
        try:
            yield
        finally:
            self._is_quiet = False

    def _keep_drawing(self) -> None:
        # The terminal may have been closed.
        with ExitStack() as stack, suppress(OSError):
            stack.callback(self._release_keys)
            while not self._ended.wait(_REDRAW_SECONDS):
                self._steer()
                with self._drawing:
                    if not self._is_quiet:
                        if self._keyboard and self._view.attempts:
                            self._keyboard.take()
                        self._draw()
            self._draw()
            self._live.stop()

    def _steer(self) -> None:
        """Handle the pressed keys. The store may be slow, so it is called without the lock that events need."""
        if not (self._steering and self._keyboard and self._steering.run_id):
            return
        with self._drawing:
            keys = self._keyboard.keys()
        for key in keys:
            with self._lock:
                act = self._steering.press(key, self._view.latest)
            if act is not None:
                self._steering.carry_out(act)
        if keys or time.monotonic() > self._refreshed_at + _REFRESH_SECONDS:
            self._steering.refresh()
            self._refreshed_at = time.monotonic()

    def _release_keys(self) -> None:
        if self._keyboard:
            self._keyboard.release()

    def _draw(self) -> None:
        with self._lock:
            if not self._view.attempts:
                return
            lines, self._lines = self._lines, []
            picture = self._picture(max(0, time.time() - self._view.latest.began))
        if lines:
            output.note("\n".join(lines))
        self._live.start()
        self._live.update(picture, refresh=True)

    def _picture(self, seconds: float) -> RenderableType:
        table = Table.grid(padding=(0, 1), expand=True)
        table.add_column(width=1)
        table.add_column(no_wrap=True, max_width=output.console().width // 3)
        table.add_column(no_wrap=True)
        table.add_column(no_wrap=True, ratio=1, style="dim")
        for title, phase in self._rows():
            name = Text(phase_name(title), "" if phase.entered else "dim")
            labels = Text(", ".join(one_line(call.label, 48) for call in islice(phase.running.values(), 8)))
            table.add_row(self._mark(title, phase), name, _counts(phase), labels)
        if self._ended.is_set():
            return table
        usage = self._view.latest.usage
        tokens = usage.input_tokens + usage.output_tokens
        footer = f"  {timedelta(seconds=int(seconds))}" + (f", {count(tokens, 'token')}" if tokens else "")
        if cost := cost_of(usage):
            footer += f", {cost}"
        if suspension := self._view.latest.suspension:
            footer += f", suspended ({suspension})"
        steering = self._steering
        last = [Text(footer, "dim"), *([Text(*steering.prompt())] if steering else [])]
        room = max(1, output.console().height - table.row_count - len(last) - 1)
        if steering and steering.chosen:
            return Group(table, *self._choice(steering.chosen, steering.transcript, room), *last)
        return Group(table, *self._children(room), *last)

    def _choice(self, chosen: CallView, transcript: list[str] | None, room: int) -> list[Text]:
        """Draw the children around the chosen one, or the end of its transcript."""
        others = unfinished(self._view.latest) if transcript is None else []
        calls, most = sorted({*others, chosen}, key=lambda call: call.seq), min(room, _CHOICES_SHOWN)
        first = max(0, min(calls.index(chosen) - most // 2, len(calls) - most))
        lines = [
            _line(
                f"{'>' if call is chosen else ' '} {call.status} {call_line(call)}", "bold" if call is chosen else "dim"
            )
            for call in calls[first : first + most]
        ]
        if transcript is not None:
            lines += [_line(f"    {line}", "") for line in (transcript or ["no turns so far"])[-max(1, room - 1) :]]
        return lines

    def _children(self, room: int) -> list[Text]:
        """Draw a line for each child that reports what it is doing, as far as the terminal has room."""
        running = (call for phase in self._view.latest.phases.values() for call in phase.running.values())
        lines = [f"  {call_line(call)}" for call in running if call.activity]
        if len(lines) > room:
            lines[room - 1 :] = [f"  and {len(lines) - room + 1:,} more"]
        return [_line(line, "dim") for line in lines]

    def _rows(self) -> list[tuple[str | None, PhaseView]]:
        """Choose the phases to draw: all if they fit, else those around the current one."""
        attempt = self._view.latest
        at = list(attempt.phases).index(attempt.phase) if attempt.phase in attempt.phases else 0
        first = max(0, min(at - _MOST_ROWS // 2, len(attempt.phases) - _MOST_ROWS))
        return list(islice(attempt.phases.items(), first, first + _MOST_ROWS))

    def _mark(self, title: str | None, phase: PhaseView) -> RenderableType:
        if not phase.entered:
            return Text("-", "dim")
        if not self._ended.is_set() and (phase.running or phase.statuses["queued"] or title == self._view.latest.phase):
            return self._spinner
        if phase.succeeded < phase.statuses.total():
            return Text("!", "yellow")
        return Text("+" if output.console().options.ascii_only else "✓", "green")


def _line(text: str, style: str) -> Text:
    return Text(text, style, no_wrap=True, overflow="ellipsis")


def _counts(phase: PhaseView) -> Text:
    statuses = phase.statuses
    parts = [Text(f"{statuses[status]:,} {word}", style) for status, word, style in _COUNTED if statuses[status]]
    if others := other_calls(phase):
        parts.append(Text(f"including {others}", "dim"))
    return Text(", ").join(parts)
