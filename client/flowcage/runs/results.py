"""The result of a stored run that has ended, for somebody who did not run it."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from anyio.to_thread import run_sync

from flowcage.seam.errors import WorkflowError
from flowcage.seam.results import RunResult
from flowcage.seam.stored import StoredRun
from flowcage.seam.workspace import Changes
from flowcage.store.store import Store


async def read_result(store: Store, run: StoredRun) -> RunResult:
    assert run.summary is not None
    value = await run_sync(store.value, run)
    return RunResult(value=value, changes=await changes_of(store, run.id), **dict(run.summary))


async def changes_of(store: Store, run_id: str) -> Changes | None:
    """`None` if the run has used no workspace."""
    base, snapshots = await run_sync(store.workspace, run_id)
    if base is None:
        return None
    from flowcage.workspace.changes import read_changes

    return await read_changes(base, snapshots)


def stored_changes(store: Store, run_id: str) -> Changes | None:
    """So far, for showing. `None` if the run has used no workspace. This blocks."""
    base, snapshots = store.workspace(run_id)
    if base is None:
        return None
    from flowcage.workspace.changes import read_changes

    try:
        # The caller's thread may be running an event loop already.
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(asyncio.run, read_changes(base, snapshots)).result()
    except WorkflowError as error:
        return Changes(left_out=(f"everything: {error}",))
