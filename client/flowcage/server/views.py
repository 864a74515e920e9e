"""A cache of the views of recently opened runs, so that a request folds only the events since the last one."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import lru_cache

from anyio.to_thread import run_sync

from flowcage.report.contents import Contents, outline, run_texts
from flowcage.runs.client import Runs
from flowcage.runs.view import RunView
from flowcage.runs.waiting import is_over
from flowcage.seam.stored import StoredRun
from flowcage.server import redaction
from flowcage.server.guard import Bounds

_RUNS_KEPT = 16
_LOG_LINES = 200
_EVENTS_IN_A_STEP = 100_000
# Adding up a run's charges may take at most this share of the time.
_SPEND_SHARE = 0.05


class Views:
    def __init__(self, bounds: Bounds, *, redacts: bool) -> None:
        self._bounds = bounds
        self._entry_for = lru_cache(_RUNS_KEPT)(lambda run_id: _CachedView(redacts))

    @asynccontextmanager
    async def open(self, runs: Runs, run: StoredRun, *, in_steps: bool = False) -> AsyncIterator[Contents]:
        """Bring a run's view up to date, and lock it for the caller, who must keep nothing of it afterwards.

        The cache is shared by all tenants, so `run` must have come from the tenant's own `runs`.

        With `in_steps`, a long run is read over several requests. Until the last, the contents have only what the
        run's record says, and a `share_read` below 1.
        """
        entry = self._entry_for(run.id)
        async with entry.lock:
            last_event = await runs.last_event(run)
            entry.reset_if_outdated(run, last_event)
            if in_steps:
                await entry.read_a_step(runs, run, last_event)
            if in_steps and last_event - entry.last_event > self._bounds.events_before_first_page:
                contents = await entry.outline(runs, run, RunView())
                contents.share_read = entry.last_event / last_event
                yield contents
            else:
                yield await entry.contents(runs, run, last_event)


class _CachedView:
    def __init__(self, redacts: bool) -> None:
        self.lock = asyncio.Lock()
        self._discreet = redacts
        self._previous: Contents | None = None
        self._reset()

    def _reset(self) -> None:
        self.last_event = 0
        self._view = RunView(log_lines=_LOG_LINES)
        self._spend_due = 0.0
        self._was_opened = False
        self._final: Contents | None = None

    def reset_if_outdated(self, run: StoredRun, last_event: int) -> None:
        """Start again if a run that looked over has gone on, since `RunView.catch_up` cannot be undone."""
        if self._final and not (_has_same_state(self._final.run, run) and last_event == self.last_event):
            self._reset()

    async def read_a_step(self, runs: Runs, run: StoredRun, last_event: int) -> None:
        """Fold a bounded number of events. The first request folds none, so that the page opens at once."""
        if self._was_opened:
            await self._fold(runs, run, until=min(last_event, self.last_event + _EVENTS_IN_A_STEP))
        self._was_opened = True

    async def contents(self, runs: Runs, run: StoredRun, last_event: int) -> Contents:
        if self._final is not None:
            self._final.run = run
            return self._final
        view = self._view
        await self._fold(runs, run, until=last_event)
        has_no_event = not view.attempts or run.attempt > view.latest.number
        is_final = is_over(run) or has_no_event
        if is_final or time.monotonic() >= self._spend_due:
            began = time.monotonic()
            await runs.add_spend(view, run)
            self._spend_due = began + (time.monotonic() - began) / _SPEND_SHARE
        if is_final:
            view.catch_up(run)
        try:
            contents = await self.outline(runs, run, view)
        except BaseException:
            # Otherwise the view would stay caught up, with no `_final` by which to notice that it is outdated.
            self._reset()
            raise
        self._final = contents if is_final else None
        return contents

    async def outline(self, runs: Runs, run: StoredRun, view: RunView) -> Contents:
        """Build the contents of `view`. The plan and the texts are read again only when the run's state changes."""
        if self._previous and _has_same_state(self._previous.run, run):
            plan, texts = self._previous.plan, self._previous.texts
        else:
            plan = await runs.plan(run.id)
            texts = await run_sync(run_texts, plan, await runs.value_json(run))
        contents = await run_sync(outline, run, view, plan)
        contents.texts = texts
        contents.link = lambda seq: f"#/runs/{run.id}/children/{seq}"
        self._previous = contents
        return contents

    async def _fold(self, runs: Runs, run: StoredRun, until: int) -> None:
        if self.last_event >= until:
            return
        found = runs.event_fields(run.id, self.last_event, until, brief=True)
        try:
            await run_sync(self._view.fold, redaction.redact_event_fields(found) if self._discreet else found, run.meta)
        except BaseException:
            # It is not known how far the fold got.
            self._reset()
            raise
        self.last_event = until


def _has_same_state(one: StoredRun, other: StoredRun) -> bool:
    return (one.status, one.attempt) == (other.status, other.attempt)
