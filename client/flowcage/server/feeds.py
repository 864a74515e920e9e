"""A run's events as the text of a stream. The streams of one run share it, so each event is read and encoded once."""

import asyncio
from typing import Any, NamedTuple

from flowcage.runs.client import EVENTS_AT_ONCE, Runs
from flowcage.runs.records import event_record
from flowcage.seam.events import Event
from flowcage.server.redaction import redact_event
from flowcage.server.replies import encode

_CHARACTERS_KEPT = 1 << 20


class Batch(NamedTuple):
    text: str
    last: int
    """The number of the last event that was read, whether or not it is shown."""
    has_more: bool
    """False only if there were no later events just now."""


class Feed:
    """The latest batches of one run. Streams that get the same batch then ask for the same next one."""

    def __init__(self, run_id: str, *, redacts: bool) -> None:
        self._run_id = run_id
        self._redacts = redacts
        self._lock = asyncio.Lock()
        self._batches: dict[int, Batch] = {}
        self._size = 0

    async def after(self, runs: Runs, number: int) -> Batch:
        """Give the next events. A feed is shared by all tenants, so the caller must have found the run in `runs`."""
        async with self._lock:
            if kept := self._batches.get(number):
                return kept._replace(has_more=True)
            found = await runs.stored_events(self._run_id, number)
            shown = filter(None, (shown_record(stored.event, redacts=self._redacts) for stored in found))
            text = "".join(f"id: {record['number']}\ndata: {encode(record)}\n\n" for record in shown)
            batch = Batch(text, found[-1].id if found else number, len(found) == EVENTS_AT_ONCE)
            if text:
                self._keep(number, batch)
            return batch

    def _keep(self, number: int, batch: Batch) -> None:
        self._batches[number] = batch
        self._size += len(batch.text)
        while self._size > _CHARACTERS_KEPT:
            self._size -= len(self._batches.pop(next(iter(self._batches))).text)


def shown_record(event: Event, *, redacts: bool) -> dict[str, Any] | None:
    """Give an event's JSON form, or `None` if it is hidden."""
    shown = redact_event(event) if redacts else event
    return None if shown is None else event_record(shown)
