"""The stored runs that a model may reach."""

import re
from typing import Any

from anyio.to_thread import run_sync

from flowcage.runs.client import Runs
from flowcage.runs.stored import cancel, follow, read_view
from flowcage.runs.view import RunView
from flowcage.seam.errors import ErrorCode, WorkflowError
from flowcage.seam.stored import StoredRun
from flowcage.seam.text import one_line
from flowcage.store.run_store import RunStore
from flowcage.tool.progress import LOG_LINES

_WHOLE_ID = re.compile(r"[0-9a-f]{16}")


class ReachableRuns:
    """A store is shared by terminals, projects and perhaps users, and a model is not trusted with all of it.

    It must give a run's whole id, which cannot be guessed or listed, and the run's `origin["scope"]` must be that of
    `store`. Every refusal reads the same, so that it tells nothing about other runs.
    """

    def __init__(self, store: RunStore) -> None:
        self._store = store

    async def find(self, run_id: str) -> StoredRun:
        try:
            if _WHOLE_ID.fullmatch(run_id):
                run = await Runs(self._store).get(run_id)
                if run.scope == self._store.origin.get("scope"):
                    return run
        except WorkflowError as error:
            if error.code != ErrorCode.RUN_NOT_FOUND:
                raise
        raise WorkflowError(
            ErrorCode.RUN_NOT_FOUND,
            f"this tool has no run {one_line(run_id, 80)!r}; give the whole id, exactly as an earlier call returned it",
        )

    async def wait(self, run_id: str, seconds: float) -> StoredRun:
        return await follow(self._store, await self.find(run_id), seconds=seconds)

    async def value(self, run: StoredRun) -> Any:
        return await run_sync(self._store.value, run)

    async def view(self, run: StoredRun) -> RunView:
        return await run_sync(lambda: read_view(self._store, run, log_lines=LOG_LINES))

    async def cancel(self, run_id: str, reason: str, seconds: float) -> StoredRun:
        return await cancel(self._store, await self.find(run_id), reason, seconds=seconds)
