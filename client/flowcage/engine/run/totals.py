"""What a run's result counts and lists. It goes on growing while the last children are disposed."""

import logging
from typing import Any

from flowcage.engine.run.events import Events
from flowcage.seam.events import DroppedEvent, WarningEvent, WorktreeEvent
from flowcage.seam.results import ChildFailure, DroppedItem, RunSummary, Worktree
from flowcage.seam.text import clip, printable, well_formed
from flowcage.store.history import History

_MOST_LISTED = 4096
_WARNING_LENGTH = 2000


class Totals:
    def __init__(self, events: Events, history: History) -> None:
        self.accepted = 0
        self.ran = 0
        self.reused = 0
        self.dropped_count = 0
        self.recovered: list[int] = []
        self._events = events
        self._failures: list[ChildFailure] = []
        self._dropped: list[DroppedItem] = []
        self._warnings = dict.fromkeys(history.progress.warnings)
        self._worktrees = {worktree.path: worktree for worktree in history.worktrees}

    def warn(self, message: str) -> None:
        message = well_formed(clip(str(message), _WARNING_LENGTH))
        if message not in self._warnings and len(self._warnings) < _MOST_LISTED:
            self._warnings[message] = None
            logging.getLogger("flowcage").warning("%s", printable(message), extra={"run_id": self._events.info.id})
            self._events.emit(WarningEvent, message=message)

    def add_failure(self, failure: ChildFailure) -> None:
        self._failures.append(failure)

    def add_dropped(self, item: DroppedItem) -> None:
        self.dropped_count += 1
        if len(self._dropped) < _MOST_LISTED:
            self._dropped.append(item)
            self._events.emit(DroppedEvent, item=item)

    def set_worktree(self, worktree: Worktree, *, kept: bool) -> None:
        self._worktrees[worktree.path] = worktree
        if not kept:
            del self._worktrees[worktree.path]
        self._events.emit(WorktreeEvent, worktree=worktree, kept=kept)

    def catch_up(self, stored: RunSummary) -> None:
        """Take over what the attempt's events say, where that is more."""
        self.accepted = max(self.accepted, stored.agents_started)
        self.ran, self.reused = max(self.ran, stored.agents_ran), max(self.reused, stored.agents_reused)
        self._failures = list({failure.seq: failure for failure in (*stored.failures, *self._failures)}.values())
        if stored.dropped_count > self.dropped_count:
            self._dropped, self.dropped_count = list(stored.dropped), stored.dropped_count

    def summary(self) -> dict[str, Any]:
        """Fields of a `RunSummary`."""
        return {
            "agents_started": self.accepted,
            "agents_ran": self.ran,
            "agents_reused": self.reused,
            "failures": tuple(sorted(self._failures, key=lambda failure: failure.seq)),
            "recovered": tuple(sorted(self.recovered)),
            "dropped": tuple(self._dropped),
            "dropped_count": self.dropped_count,
            "warnings": tuple(self._warnings),
            "worktrees": tuple(self._worktrees.values()),
        }
