"""Waking the workflows of runs that wait for their scope's `max_concurrent_runs`, one for each free place.

Such a workflow sleeps, which costs nothing. Who waits is read from the store and from Temporal, so every worker can
wake it, whichever worker saw it begin to wait.
"""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto

from temporalio.client import Client, WorkflowExecutionStatus
from temporalio.service import RPCError, RPCStatusCode

from flowcage.runs.client import Runs
from flowcage.seam.errors import ErrorCode, WorkflowError, describe
from flowcage.seam.scope import Scope
from flowcage.seam.stored import Backlog
from flowcage.temporal.signals import RPC_TIMEOUT, wake
from flowcage.temporal.workflow import workflow_id

_PAUSE_SECONDS = 1.0
# Each look reads every waiting run, and may take at most this share of the time.
_READING_SHARE = 0.1
# A scope's settings come from the user's function, which may be slow.
_SHARE_KEPT_SECONDS = 10.0
_FIRST_RECHECK_SECONDS = 0.5
_LAST_RECHECK_SECONDS = 60.0
# For each scope in one look, so that a long line does not hold up the others.
_MOST_CHECKS = 50
_log = logging.getLogger("flowcage")


class _State(Enum):
    """What a run's workflow is doing."""

    ASLEEP = auto()
    AWAKE = auto()
    """It will try to start its run without being told, so it counts as having a place."""
    ABSENT = auto()
    """It does not exist, is in another task queue, has a delayed start, or cannot start its run. Others may pass it."""


@dataclass
class _Check:
    """What Temporal last said of a workflow. It is asked less and less often, until something changes."""

    state: _State = _State.ABSENT
    expires: float = 0
    seconds: float = _FIRST_RECHECK_SECONDS
    wakes: int = 0

    def renew(self) -> None:
        self.expires = time.monotonic() + self.seconds
        self.seconds = min(2 * self.seconds, _LAST_RECHECK_SECONDS)


@dataclass
class _Line:
    """What is known of one scope's waiting runs."""

    share: float = 0
    share_expires: float = 0
    lookup: asyncio.Task[None] | None = None
    checks: dict[str, _Check] = field(default_factory=dict)


class ShareWaker:
    """Every worker has one. It signals only workflows that are asleep, so two workers seldom signal the same."""

    def __init__(
        self, client: Client, runs: Runs, task_queue: str, find_scope: Callable[[str], Awaitable[Scope]]
    ) -> None:
        self._client = client
        self._runs = runs
        self._task_queue = task_queue
        self._find_scope = find_scope
        self._lines: dict[str, _Line] = {}
        self._waited: set[str] = set()
        """The runs whose workflows may have to be told that they were cancelled or removed."""
        self._nudged = asyncio.Event()

    def began_to_wait(self, run_id: str, scope: str) -> None:
        """Note a run that found its scope full. Its workflow is about to sleep."""
        self._waited.add(run_id)
        if line := self._lines.get(scope):
            line.share_expires = 0
            if check := line.checks.get(run_id):
                # A run that is woken in vain again and again is woken less and less often.
                check.seconds = min(_FIRST_RECHECK_SECONDS * 2 ** min(check.wakes, 10), _LAST_RECHECK_SECONDS)
                check.state = _State.AWAKE
                check.renew()

    def place_freed(self, scope: str | None) -> None:
        """Look at once, so that the place goes to a run that has waited, and not to the next to arrive."""
        if scope in self._lines and self._lines[scope].share < math.inf:
            self._nudged.set()

    async def watch(self) -> None:
        try:
            while True:
                self._nudged.clear()
                began, rest = time.monotonic(), _PAUSE_SECONDS
                try:
                    backlogs = await self._runs.backlogs()
                    rest = min(rest, (time.monotonic() - began) / _READING_SHARE)
                    await self._look(backlogs)
                except Exception as error:
                    _log.warning("the worker cannot wake the runs that wait for their scope: %s", describe(error))
                await asyncio.sleep(rest)
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._nudged.wait(), _PAUSE_SECONDS - rest)
        finally:
            self._keep_lines(set())

    async def _look(self, backlogs: dict[str, Backlog]) -> None:
        waiting = {scope: backlog for scope, backlog in backlogs.items() if backlog.due}
        self._keep_lines(set(waiting))
        for scope, backlog in waiting.items():
            self._waited.update(backlog.due)
            line = self._lines.setdefault(scope, _Line())
            if line.lookup is None and line.share_expires <= time.monotonic():
                line.lookup = asyncio.create_task(self._look_up_share(scope, line))
            await self._fill(line, backlog)
        unfinished = {run_id for backlog in backlogs.values() for run_id in (*backlog.due, *backlog.running)}
        await self._wake_ended(self._waited - unfinished)

    def _keep_lines(self, scopes: set[str]) -> None:
        for scope in self._lines.keys() - scopes:
            if lookup := self._lines.pop(scope).lookup:
                lookup.cancel()

    async def _look_up_share(self, scope: str, line: _Line) -> None:
        """It is a task of its own, so that a slow look-up holds up no other scope."""
        share = line.share
        try:
            share = (await self._find_scope(scope)).max_concurrent_runs or math.inf
        except WorkflowError as error:
            if error.code == ErrorCode.SANDBOX_UNAVAILABLE:
                _log.warning("%s", error)
            else:
                # The scope is gone, and its runs fail as soon as they are woken.
                share = math.inf
        line.lookup, line.share_expires = None, time.monotonic() + _SHARE_KEPT_SECONDS
        if share != line.share:
            line.share, line.checks = share, {}
            self._nudged.set()

    async def _fill(self, line: _Line, backlog: Backlog) -> None:
        """Give the scope's free places to the runs at the front of its line."""
        room, without_place = line.share - len(backlog.running), set(backlog.due)
        # While the scope is full, a workflow that was awake may go to sleep.
        line.checks = {
            run_id: check
            for run_id, check in line.checks.items()
            if run_id in without_place and (room > 0 or check.state is _State.ABSENT)
        }
        checks_left = _MOST_CHECKS
        for run_id in backlog.due:
            if room <= 0 or not checks_left:
                return
            check = line.checks.setdefault(run_id, _Check())
            if check.expires <= time.monotonic():
                checks_left -= 1
                state = await self._state_of(run_id)
                if state is _State.ASLEEP:
                    # A run that has just arrived may be taking the place already.
                    if room < math.inf and len(await self._runs.being_started(list(without_place))) >= room:
                        return
                    await wake(self._client, run_id)
                    state, check.wakes = _State.AWAKE, check.wakes + 1
                check.state = state
                check.renew()
                if line.share == math.inf:
                    # With no limit, no run begins to wait any more.
                    check.expires = math.inf
            if check.state is _State.AWAKE:
                room -= 1
                without_place.remove(run_id)

    async def _wake_ended(self, gone: set[str]) -> None:
        """A run may be cancelled or removed in the store while it waits, and its workflow must then end too."""
        if not gone:
            return
        ended = await self._runs.ended_among(list(gone))
        self._waited -= gone - ended
        for run_id in list(ended)[:_MOST_CHECKS]:
            state = await self._state_of(run_id)
            if state is _State.ASLEEP:
                await wake(self._client, run_id)
            # One that is awake may have read the store just before the end.
            if state is not _State.AWAKE:
                self._waited.remove(run_id)

    async def _state_of(self, run_id: str) -> _State:
        """Describing a workflow adds nothing to its history, unlike a signal, and needs no worker, unlike a query."""
        try:
            found = await self._client.get_workflow_handle(workflow_id(run_id)).describe(rpc_timeout=RPC_TIMEOUT)
        except RPCError as error:
            if error.status != RPCStatusCode.NOT_FOUND:
                raise
            return _State.ABSENT
        if found.status != WorkflowExecutionStatus.RUNNING or found.task_queue != self._task_queue:
            return _State.ABSENT
        raw = found.raw_description
        if raw.HasField("pending_workflow_task"):
            return _State.AWAKE
        for activity in raw.pending_activities:
            is_backing_off = activity.last_failure.application_failure_info.HasField("next_retry_delay")
            return _State.ABSENT if is_backing_off else _State.AWAKE
        is_delayed = found.execution_time is not None and found.execution_time.timestamp() > time.time()
        return _State.ABSENT if is_delayed else _State.ASLEEP
