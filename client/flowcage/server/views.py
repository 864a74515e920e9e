"""The views of the runs that were looked at last. The next look folds only the events that have come since."""

import threading
import time
from collections.abc import Callable
from functools import lru_cache
from typing import TypeVar

from flowcage.report.contents import Contents, outline, run_texts
from flowcage.runs.view import RunView
from flowcage.runs.waiting import is_over
from flowcage.seam.stored import StoredRun
from flowcage.server import discretion
from flowcage.store.store import Store

T = TypeVar("T")
_RUNS_KEPT = 16
_LOG_LINES = 200
_EVENTS_AT_ONCE = 1000
EVENTS_WORTH_WAITING_FOR = 4000
_EVENTS_IN_A_STRIDE = 30_000
# Adding up a run's requests may take at most this share of the time.
_SPEND_SHARE = 0.05


class Views:
    def __init__(self, *, discreet: bool) -> None:
        self._of = lru_cache(_RUNS_KEPT)(lambda run_id: _Followed(discreet))

    def look(
        self,
        store: Store,
        run: StoredRun,
        see: Callable[[Contents], T],
        meanwhile: Callable[[Contents, float], T] | None = None,
    ) -> T:
        """This blocks. `run` must have come from `store`, which is what keeps a tenant to its own runs.

        With `meanwhile`, a long run is read over several looks. Until the last, that gets what the run's record
        alone says, and the share that has been read.
        """
        followed = self._of(run.id)
        with followed.lock:
            last_event = store.last_event(run.id)
            followed.forget_if_outdated(run, last_event)
            if meanwhile is not None and not followed.comes_near(store, run, last_event):
                return meanwhile(followed.outline(store, run, RunView()), followed.last_event / last_event)
            return see(followed.contents(store, run))


class _Followed:
    def __init__(self, discreet: bool) -> None:
        self.lock = threading.Lock()
        self._discreet = discreet
        self._kept: Contents | None = None
        self._forget()

    def _forget(self) -> None:
        self.last_event = 0
        self._view = RunView(log_lines=_LOG_LINES)
        self._spend_due = 0.0
        self._has_answered = False
        self._final: Contents | None = None

    def forget_if_outdated(self, run: StoredRun, last_event: int) -> None:
        """What `catch_up` concluded cannot be undone, and an interrupted run may go on in the same attempt."""
        if self._final and not (_stands_alike(self._final.run, run) and last_event == self.last_event):
            self._forget()

    def comes_near(self, store: Store, run: StoredRun, last_event: int) -> bool:
        """The first look waits for no reading, and each later one for a stride of it."""
        if self._has_answered:
            self._fold(store, run, until=self.last_event + _EVENTS_IN_A_STRIDE)
        self._has_answered = True
        return last_event - self.last_event <= EVENTS_WORTH_WAITING_FOR

    def contents(self, store: Store, run: StoredRun) -> Contents:
        if self._final is not None:
            self._final.run = run
            return self._final
        view = self._view
        self._fold(store, run, until=store.last_event(run.id))
        has_no_event = not view.attempts or run.attempt > view.latest.number
        if is_final := is_over(run) or has_no_event:
            view.catch_up(run)
        if run.summary is None and (is_final or time.monotonic() >= self._spend_due):
            began, view.spend = time.monotonic(), store.spend(run.id)
            self._spend_due = began + (time.monotonic() - began) / _SPEND_SHARE
        contents = self.outline(store, run, view)
        self._final = contents if is_final else None
        return contents

    def outline(self, store: Store, run: StoredRun, view: RunView) -> Contents:
        kept = self._kept if self._kept and _stands_alike(self._kept.run, run) else None
        self._kept = contents = outline(run, view, kept.plan if kept else store.plan(run.id))
        contents.texts = kept.texts if kept else run_texts(store, run, contents.plan)
        contents.link = lambda seq: f"#/runs/{run.id}/children/{seq}"
        return contents

    def _fold(self, store: Store, run: StoredRun, until: int) -> None:
        while self.last_event < until and (found := store.events(run.id, self.last_event, _EVENTS_AT_ONCE)):
            for stored in found:
                # It has been resumed since its record was read.
                if stored.attempt > run.attempt:
                    return
                if event := discretion.event(stored.event) if self._discreet else stored.event:
                    self._view.apply(event, stored.call_key)
                self.last_event = stored.id


def _stands_alike(one: StoredRun, other: StoredRun) -> bool:
    return (one.status, one.attempt) == (other.status, other.attempt)
