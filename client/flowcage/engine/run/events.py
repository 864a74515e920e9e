"""Numbers a run's events, and hands each to the journal and to the listeners, once."""

import time
from collections.abc import Callable
from typing import Any, TypeVar

from flowcage.engine.listeners import Listeners
from flowcage.engine.run.setup import Setup
from flowcage.seam import events
from flowcage.seam.events import AgentEndEvent, AgentQueuedEvent, AgentStartEvent, Event, RunInfo
from flowcage.seam.spending import CallSpend

E = TypeVar("E", bound=Event)
# A continuation replays the script, which causes these again.
_REPEATED: dict[type[Event], str] = {
    kind: kind.model_fields["type"].default
    for kind in (
        *(events.StartEvent, events.PhaseEvent, events.LogEvent, events.DroppedEvent),
        *(AgentQueuedEvent, AgentStartEvent, AgentEndEvent, events.QuestionEvent, events.AnswerEvent),
    )
}
_OF_EVERY_CALL = frozenset((AgentQueuedEvent, AgentStartEvent, AgentEndEvent))


class Events:
    def __init__(self, setup: Setup, listeners: Listeners) -> None:
        self.info = RunInfo(id=setup.id, meta=setup.checked.meta)
        self.together = listeners.together
        self.number = setup.history.last_event
        self._listeners = listeners
        self._journal = setup.journal
        self._attempt = setup.attempt
        self._heard = setup.history.progress.heard
        # Children whose start has been heard, and not their end, by their keys.
        self._open = dict(setup.history.progress.running)
        self._closed = False

    def emit(self, kind: type[Event], call_key: str | None = None, /, **fields: Any) -> None:
        if self._closed or (self._heard and self._was_heard(kind, call_key)):
            return
        if call_key and kind is AgentStartEvent:
            self._open[call_key] = fields
        elif call_key and kind is AgentEndEvent:
            self._open.pop(call_key, None)
        if self._listeners or (self._journal is not None and kind not in _OF_EVERY_CALL):
            self._listeners.emit(self._record(kind, call_key, fields))
        elif self._journal is not None:
            self.number += 1
            self._journal.add_child_event(self.number, _REPEATED[kind], call_key, fields)

    @property
    def are_kept(self) -> bool:
        """If not, a call's events need not even be described."""
        return self._journal is not None or self.has_listeners

    @property
    def has_listeners(self) -> bool:
        return bool(self._listeners)

    def end_open_children(self, spent_by: Callable[[str], CallSpend]) -> None:
        """Those that were put aside to be continued, and now never will be."""
        for key, fields in list(self._open.items()):
            self.emit(AgentEndEvent, key, **(fields | spent_by(key).fields()), outcome="cancelled")

    def record_last(self, kind: type[E], **fields: Any) -> E:
        """The listeners get it through `announce`, once what it says is true of the store too."""
        self._closed = True
        return self._record(kind, None, fields)

    def announce(self, event: Event) -> None:
        self._listeners.emit(event)

    def _was_heard(self, kind: type[Event], call_key: str | None) -> bool:
        if kind is AgentQueuedEvent and call_key in self._open:
            return True
        if kind not in _REPEATED or not self._heard[_REPEATED[kind], call_key]:
            return False
        self._heard[_REPEATED[kind], call_key] -= 1
        return True

    def _record(self, kind: type[E], call_key: str | None, fields: dict[str, Any]) -> E:
        self.number += 1
        event = kind(run=self.info, number=self.number, time=time.time(), attempt=self._attempt, **fields)
        if self._journal is not None:
            self._journal.add_event(event, call_key)
        return event
