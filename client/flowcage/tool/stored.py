"""The stored runs that a model may reach."""

import re
from typing import Any

import anyio
from anyio.to_thread import run_sync

from flowcage.seam.errors import ErrorCode, WorkflowError
from flowcage.seam.text import one_line
from flowcage.store.records import StoredRun
from flowcage.store.run_store import RunStore
from flowcage.tool.progress import Tally

_POLL_SECONDS = 0.1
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
                run = await run_sync(self._store.get, run_id)
                if run.origin.get("scope") == self._store.origin.get("scope"):
                    return run
        except WorkflowError as error:
            if error.code != ErrorCode.RUN_NOT_FOUND:
                raise
        raise WorkflowError(
            ErrorCode.RUN_NOT_FOUND,
            f"this tool has no run {one_line(run_id, 80)!r}; give the whole id, exactly as an earlier call returned it",
        )

    async def wait(self, run_id: str, seconds: float) -> StoredRun:
        """The run once it has ended, or as it is after `seconds`. It may belong to another process, hence polling."""
        deadline = anyio.current_time() + seconds
        while (run := await self.find(run_id)).status == "running" and anyio.current_time() < deadline:
            await anyio.sleep(_POLL_SECONDS)
        return run

    async def value(self, run: StoredRun) -> Any:
        return await run_sync(self._store.value, run)

    async def progress(self, run: StoredRun) -> str:
        def read() -> str:
            tally = Tally()
            for stored in self._store.events(run.id):
                if stored.attempt == run.attempt:
                    tally.see(stored.event)
            return str(tally)

        return await run_sync(read)

    async def request_cancel(self, run: StoredRun, reason: str) -> None:
        await run_sync(self._store.request_cancel, run.id, reason)
