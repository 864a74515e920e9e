"""The table of phases that a terminal shows while a run goes on."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Self

from rich.console import Group, RenderableType
from rich.live import Live
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from flowcage.cli import output
from flowcage.cli.tally import PhaseTally, Tally, phase_name
from flowcage.seam.events import AgentEndEvent, Event, LogEvent, StartEvent
from flowcage.seam.text import one_line
from flowcage.tool.losses import count

_REDRAW_SECONDS = 0.1
_MOST_ROWS = 12


class LiveTable:
    """Logs and failures scroll by above it. A thread draws, so a flood of events costs no more than a trickle."""

    def __init__(self, line_for: Callable[[Event], str | None]) -> None:
        self._line_for = line_for
        self._tally = Tally()
        self._lines: list[str] = []
        self._began: float | None = None
        self._lock = threading.Lock()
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

    def see(self, event: Event) -> None:
        with self._lock:
            self._tally.see(event)
            if isinstance(event, StartEvent):
                self._began = time.monotonic()
            scrolls = isinstance(event, StartEvent | LogEvent) or (isinstance(event, AgentEndEvent) and event.failure)
            if scrolls and (line := self._line_for(event)):
                self._lines.append(line)

    def _keep_drawing(self) -> None:
        # The terminal may have been closed.
        with suppress(OSError):
            while not self._ended.wait(_REDRAW_SECONDS):
                self._draw()
            self._draw()
            self._live.stop()

    def _draw(self) -> None:
        with self._lock:
            if self._began is None:
                return
            lines, self._lines = self._lines, []
            picture = self._picture(time.monotonic() - self._began)
        if lines:
            output.note("\n".join(lines))
        self._live.start()
        self._live.update(picture, refresh=True)

    def _picture(self, seconds: float) -> RenderableType:
        tally = self._tally
        table = Table.grid(padding=(0, 1), expand=True)
        table.add_column(width=1)
        table.add_column(no_wrap=True, max_width=output.console().width // 3)
        table.add_column(no_wrap=True)
        table.add_column(no_wrap=True, ratio=1, style="dim")
        for title, phase in self._rows():
            name = Text(phase_name(title), "" if title in tally.entered else "dim")
            labels = Text(", ".join(one_line(label, 48) for label in list(phase.running.values())[:8]))
            table.add_row(self._mark(title, phase), name, _counts(phase), labels)
        if self._ended.is_set():
            return table
        tokens = tally.usage.input_tokens + tally.usage.output_tokens
        footer = f"  {timedelta(seconds=int(seconds))}" + (f", {count(tokens, 'token')}" if tokens else "")
        return Group(table, Text(footer, "dim"))

    def _rows(self) -> list[tuple[str | None, PhaseTally]]:
        """All phases if they fit, else those around the current one."""
        titles = list(self._tally.phases)
        at = titles.index(self._tally.current) if self._tally.current in self._tally.phases else 0
        first = max(0, min(at - _MOST_ROWS // 2, len(titles) - _MOST_ROWS))
        return [(title, self._tally.phases[title]) for title in titles[first : first + _MOST_ROWS]]

    def _mark(self, title: str | None, phase: PhaseTally) -> RenderableType:
        if title not in self._tally.entered:
            return Text("-", "dim")
        if not self._ended.is_set() and (phase.running or title == self._tally.current):
            return self._spinner
        if phase.outcomes["completed"] < phase.started:
            return Text("!", "yellow")
        return Text("+" if output.console().options.ascii_only else "✓", "green")


def _counts(phase: PhaseTally) -> Text:
    parts = [
        (phase.outcomes["completed"] - phase.reused, "done", "green"),
        (phase.reused, "reused", "green"),
        (phase.outcomes["failed"], "failed", "red"),
        (phase.outcomes["cancelled"], "cancelled", "yellow"),
        (len(phase.running), "running", "cyan"),
    ]
    return Text(", ").join(Text(f"{number:,} {word}", style) for number, word, style in parts if number)
