"""Numbers a run's events, and hands each to the tally, the journal and the listeners."""

import logging
from typing import Any

from flowcage.engine.listeners import Listeners
from flowcage.engine.run.setup import Setup
from flowcage.seam import events
from flowcage.seam.events import Event, RunInfo
from flowcage.seam.tally import MOST_LISTED, Fields, Tally
from flowcage.seam.text import clip, printable, well_formed

_WARNING_LENGTH = 2000
_FROM_THE_HOST = "host"
"""As a key, it keeps such a line from counting as one that a replay repeats."""
# A continuation replays the script, which causes these again.
_REPEATED: dict[type[Event], str] = {
    event_type: event_type.model_fields["type"].default
    for event_type in (
        events.StartEvent,
        events.PhaseEvent,
        events.LogEvent,
        events.DroppedEvent,
        events.AgentQueuedEvent,
        events.AgentStartEvent,
        events.AgentEndEvent,
        events.AgentUnstartedEvent,
    )
}


class Events:
    def __init__(self, setup: Setup, listeners: Listeners) -> None:
        history = setup.journal.history
        self.listeners = listeners
        self.tally = Tally(history.worktrees)
        for key, start in history.progress.running.items():
            self.tally.apply(events.AgentStartEvent, start, key)
        for message in history.progress.warnings:
            self.tally.apply(events.WarningEvent, {"message": message})
        self._journal = setup.journal
        self._now = setup.clock.now
        self._info = RunInfo(id=setup.journal.run_id, meta=setup.checked.meta)
        self._number = history.last_event
        self._progress = history.progress
        self._heard = history.progress.heard.copy()
        for key in history.progress.running:
            # It has had an end if it is running for the second time.
            del self._heard["workflow/agent-end", key]
        self._closed = False

    def emit(self, event_type: type[Event], fields: Fields, key: str | None = None) -> None:
        """`fields` must be valid as they are. After the last event, they still count in the tally."""
        self.tally.apply(event_type, fields, key)
        if self._closed or (self._heard and self._was_heard(event_type, key)):
            return
        self._number += 1
        now = self._now()
        self._journal.add_event(event_type, self._number, now, key, fields)
        if self.listeners.subscriptions:
            self.listeners.emit(self._build(event_type, now, fields))

    def forget(self, key: str) -> None:
        """A call that listeners have heard of runs again in the same attempt, so they must hear of it again."""
        for name in ("workflow/agent-start", "workflow/agent-end"):
            del self._heard[name, key]

    def warn(self, message: str) -> None:
        message = well_formed(clip(str(message), _WARNING_LENGTH))
        if message not in self.tally.warnings and len(self.tally.warnings) < MOST_LISTED:
            logging.getLogger("flowcage").warning("%s", printable(message), extra={"run_id": self._info.id})
            self.emit(events.WarningEvent, {"message": message})

    def tell(self, message: str) -> None:
        """A line of the host's own, among the script's."""
        self.emit(events.LogEvent, {"message": well_formed(clip(message, _WARNING_LENGTH))}, _FROM_THE_HOST)

    def record_last(self, event_type: type[Event], fields: Fields) -> Event:
        """Only journals it. The caller gives it to the listeners once what it says is true of the store too."""
        self._closed = True
        self._number += 1
        now = self._now()
        self._journal.add_event(event_type, self._number, now, None, fields)
        return self._build(event_type, now, fields)

    def _build(self, event_type: Any, time: float, fields: Fields) -> Event:
        event: Event = event_type(
            run=self._info, number=self._number, time=time, attempt=self._journal.attempt, **fields
        )
        return event

    def _was_heard(self, event_type: type[Event], key: str | None) -> bool:
        if event_type is events.AgentQueuedEvent and key in self._progress.running:
            return True
        name = _REPEATED.get(event_type)
        if name is None or not self._heard[name, key]:
            return False
        self._heard[name, key] -= 1
        return True
