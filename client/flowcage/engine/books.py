"""A run's running totals, and the events that report them."""

import logging
from contextlib import suppress
from typing import Any

from flowcage.engine.listeners import Listeners
from flowcage.seam.agents import Usage
from flowcage.seam.errors import WorkflowError
from flowcage.seam.events import Event, RunInfo
from flowcage.seam.results import ChildFailure, DroppedItem
from flowcage.seam.text import clip, printable, well_formed
from flowcage.store.journal import Journal

_MOST_LISTED = 4096
_WARNING_LENGTH = 2000


class Books:
    def __init__(self, info: RunInfo, listeners: Listeners, journal: Journal | None) -> None:
        self.info = info
        self._listeners = listeners
        self._journal = journal
        self.together = listeners.together
        self.accepted = 0
        self.ran = 0
        self.reused = 0
        self.output_tokens = 0
        self._input_tokens = 0
        self._dropped_count = 0
        self._failures: list[ChildFailure] = []
        self._dropped: list[DroppedItem] = []
        self._warnings: dict[str, None] = {}

    @property
    def observed(self) -> bool:
        return self._journal is not None or bool(self._listeners)

    def emit(self, kind: type[Event], call_key: str | None = None, **fields: Any) -> None:
        event = kind(run=self.info, **fields)
        if self._journal is not None:
            self._journal.add_event(event, call_key)
        self._listeners.emit(event)

    async def flush(self) -> None:
        """Wait until the journal holds nothing in memory. If it fails, it stops the run itself."""
        if self._journal is not None:
            with suppress(WorkflowError):
                await self._journal.flush()

    def warn(self, message: str) -> None:
        message = well_formed(clip(message, _WARNING_LENGTH))
        if message not in self._warnings and len(self._warnings) < _MOST_LISTED:
            self._warnings[message] = None
            logging.getLogger("flowcage").warning("%s", printable(message))

    def add_usage(self, usage: Usage) -> None:
        self._input_tokens += usage.input_tokens
        self.output_tokens += usage.output_tokens

    def add_failure(self, failure: ChildFailure) -> None:
        self._failures.append(failure)

    def add_dropped(self, item: DroppedItem) -> None:
        self._dropped_count += 1
        if len(self._dropped) < _MOST_LISTED:
            self._dropped.append(item)

    def totals(self) -> dict[str, Any]:
        return {
            "agents_started": self.accepted,
            "agents_ran": self.ran,
            "agents_reused": self.reused,
            "usage": Usage(input_tokens=self._input_tokens, output_tokens=self.output_tokens),
            "failures": tuple(sorted(self._failures, key=lambda failure: failure.seq)),
            "dropped": tuple(self._dropped),
            "dropped_count": self._dropped_count,
            "warnings": tuple(self._warnings),
        }
