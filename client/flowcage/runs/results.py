"""Reading what a stored run produced: its value and its changes to files."""

from anyio.to_thread import run_sync

from flowcage.seam.results import RunResult
from flowcage.seam.stored import StoredRun
from flowcage.seam.workspace import Changes
from flowcage.store.run_store import RunStore


async def read_result(store: RunStore, run: StoredRun) -> RunResult:
    """Build the result of a run that has ended, for a caller that did not run it."""
    assert run.summary is not None
    value = await run_sync(store.value, run)
    return RunResult(value=value, changes=await changes_of(store, run.id), **dict(run.summary))


async def changes_of(store: RunStore, run_id: str, branch: str | None = None) -> Changes | None:
    """Read what a run has changed in its workspace so far. Returns `None` if it has used no workspace."""
    base, snapshots = await run_sync(store.workspace, run_id)
    if base is None:
        return None
    # Imported here, so that a run with no workspace does not load that package.
    from flowcage.workspace.changes import read_changes

    return await read_changes(base, snapshots, branch=branch)
