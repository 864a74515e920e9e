"""Freeing the disks of stored runs that have no owner to do it. A run that ends in its engine frees its own."""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass
from typing import Literal

from anyio.to_thread import run_sync

from flowcage.seam.errors import WorkflowError
from flowcage.seam.workspace import DiskAddress, Workspace
from flowcage.store.disks import DiskRecords, DiskUse
from flowcage.store.run_store import RunStore

_log = logging.getLogger("flowcage")


@dataclass(frozen=True)
class Pruned:
    name: str
    outcome: Literal["removed", "needed", "foreign"] | WorkflowError
    """A foreign disk is that of another store's run."""


async def remove_run(store: RunStore, run: str) -> None:
    run_id = await run_sync(store.whole_id, run)
    use = await run_sync(DiskRecords(store).use, run_id)
    await run_sync(store.remove, run_id)
    if use.disk is not None:
        await _remove_or_warn(run_id, use.disk)


async def free_if_ended(store: RunStore, run_id: str) -> None:
    """A failure is only logged, since the run has ended all the same."""
    try:
        use = await run_sync(DiskRecords(store).use, run_id)
    except WorkflowError as error:
        _warn(run_id, error)
        return
    if use.state == "ended" and use.disk is not None:
        await _remove_or_warn(run_id, use.disk)


async def free_idle(store: RunStore, seconds: float, freed: set[tuple[str, int]]) -> None:
    """Free the disks of runs that have waited so long for a person. Such a run can still go on, from the store.

    `freed` is the caller's note of what earlier calls have done, and is kept up to date.
    """
    records, still_idle = DiskRecords(store), set()
    for run_id in await run_sync(records.idle, seconds):
        use = await run_sync(records.use, run_id)
        if use.state != "waiting" or use.disk is None:
            continue
        try:
            if (run_id, use.last_position) in freed or await _remove_under_lock(store, run_id, use, use.disk):
                still_idle.add((run_id, use.last_position))
        except WorkflowError as error:
            _log.warning("the disk of the idle run %s could not be freed: %s", run_id, error, extra={"run_id": run_id})
    freed.clear()
    freed.update(still_idle)


async def prune_disks(store: RunStore, disks: Iterable[DiskAddress], *, interrupted: bool) -> AsyncIterator[Pruned]:
    """Remove those of `disks` that no run of this store needs. It passes over those of runs that have no store.

    With `interrupted` it also removes those of runs whose process died. Nobody can resume such a run meanwhile.
    """
    # Imported here, so that a run with no workspace does not load that package.
    from flowcage.workspace.disk import DISK_NAME

    for disk in disks:
        name = DISK_NAME.fullmatch(disk["name"])
        if name is None or name["run"] is None:
            continue
        use = await run_sync(DiskRecords(store).use, name["run"])
        is_latest = use.disk is not None and use.disk["name"] == disk["name"]
        # A store that was moved has another identity, but still names its runs' disks.
        if not is_latest and name["store"] != await run_sync(lambda: store.database.identity):
            yield Pruned(disk["name"], "foreign")
            continue
        try:
            if use.state in ("ended", "gone") or (use.state != "live" and not is_latest):
                await _remove(disk)
                is_removed = True
            else:
                is_lost = interrupted and use.state == "interrupted"
                is_removed = is_lost and await _remove_under_lock(store, name["run"], use, disk)
        except WorkflowError as error:
            yield Pruned(disk["name"], error)
        else:
            yield Pruned(disk["name"], "removed" if is_removed else "needed")


async def sweep_disks(store: RunStore, workspace: Workspace) -> list[str]:
    """What an engine prunes as it opens. Returns the names of the disks that it has removed."""
    pruned = prune_disks(store, await workspace.disks(), interrupted=False)
    return [disk.name async for disk in pruned if disk.outcome == "removed"]


async def _remove_under_lock(store: RunStore, run_id: str, seen: DiskUse, disk: DiskAddress) -> bool:
    """So that the run cannot wake on half a disk. Returns false if it has gone on since it was `seen`."""

    async def remove() -> bool:
        lock = await run_sync(store.database.try_lock, run_id)
        if lock is None:
            return False
        try:
            if (await run_sync(DiskRecords(store).use, run_id)).last_position != seen.last_position:
                return False
            await _remove(disk)
            return True
        finally:
            await run_sync(lock.release)
            # A cancel that came meanwhile was left to us.
            await run_sync(store.obey_if_unowned, run_id)

    # If our caller is cancelled, the lock must still be released.
    return await asyncio.shield(remove())


async def _remove(disk: DiskAddress) -> None:
    from flowcage.workspace.disks import remove_disk

    await remove_disk(disk)


async def _remove_or_warn(run_id: str, disk: DiskAddress) -> None:
    try:
        await _remove(disk)
    except WorkflowError as error:
        _warn(run_id, error)


def _warn(run_id: str, error: WorkflowError) -> None:
    message = "the disk of run %s could not be freed (%s); `flowcage prune` will free it, where the run worked"
    _log.warning(message, run_id, error, extra={"run_id": run_id})
