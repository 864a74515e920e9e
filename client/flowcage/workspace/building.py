"""Filling a new disk: the run's base, then `setup`, then what the run has changed."""

import os
from pathlib import PurePosixPath

from flowcage.seam.errors import unavailable
from flowcage.seam.spool import Spool
from flowcage.seam.text import one_line
from flowcage.workspace.blobs import Base, Snapshot, State
from flowcage.workspace.disk import Disk
from flowcage.workspace.layout import CHECKOUT
from flowcage.workspace.repository import create_repository, finish_checkout
from flowcage.workspace.scanning import Scanner
from flowcage.workspace.snapshots import SnapshotRecorder
from flowcage.workspace.view import View

_ACTION = "copy the folder into the workspace"
_ASIDE = "/flowcage/files"
_DEPENDENCIES = (".venv", "node_modules")


async def move_into_place(checkout: View, disk: Disk, base: Base) -> bool:
    """If the image has the project built into its working folder, copy that and move there. Returns whether so."""

    async def move_to(folder: str) -> None:
        if folder != checkout.folder:
            await checkout.shut_down()
            await checkout.boot(disk.instance(CHECKOUT, folder))

    own_path, image_folder = checkout.folder, str(PurePosixPath(checkout.instance.image_folder or "/"))
    if not base.at_own_path:
        # The stored turns of an earlier release's children name this path.
        await move_to("/workspace/repo")
    if image_folder == "/" or not base.at_own_path:
        return False
    if PurePosixPath(image_folder).is_relative_to(own_path):
        # The checkout covers that folder.
        await move_to(_ASIDE)
    is_built_in = bool(await checkout.call(_ACTION, "existing", image_folder, *base.landmarks, *_DEPENDENCIES))
    if is_built_in:
        action = f"copy the project from the image's {one_line(image_folder)}, which any user must be able to read"
        await checkout.call(action, "copy_project", image_folder)
    await move_to(image_folder if is_built_in else own_path)
    return is_built_in


async def check_out_base(checkout: View, disk: Disk, base: Base, body: Spool, *, is_built_in: bool) -> None:
    await create_repository(checkout.call, base, body)
    await _set_refs(checkout, base.state, {})
    await checkout.call(_ACTION, "restore_files", base.state["files:."])
    if is_built_in:
        # The image may be older than the checkout, and have files that were deleted since.
        await checkout.call(_ACTION, "remove_unrecorded")
    if await disk.match_times():
        await checkout.call(_ACTION, "refresh")
    await _restore_index(checkout, base.state)
    await finish_checkout(checkout.call, base)


async def run_setup(checkout: View) -> None:
    command, timeout_ms = checkout.settings.setup, checkout.settings.setup_timeout_ms
    if command is not None:
        done = await checkout.execute(command, timeout_ms)
        if done.exit_code != 0:
            how = f"passed setup_timeout_ms ({timeout_ms})" if done.timed_out else f"exited with {done.exit_code}"
            said = f"{done.stdout[-500:]}\n{done.stderr[-1000:]}".strip()
            raise unavailable(f"the workspace's setup ({one_line(command)}) {how}: {one_line(said, 1500)}")


async def catch_up(scanner: Scanner, recorder: SnapshotRecorder, base: Base) -> None:
    """Note what `setup` has changed. Then put back the stored files and branches, if there are any."""
    checkout, state = scanner.view, recorder.state
    state.clear()
    state |= base.state
    await scanner.keep_ignoring()
    if scanner.is_stale:
        await scanner.scan()
        await scanner.disregard_changes_so_far()
        await recorder.scan_refs()
    if recorder.snapshots:
        for blob in recorder.snapshots:
            await checkout.call(_ACTION, "add_snapshot", stdin=bytes(Snapshot.decode(blob)[1]))
        await _set_refs(checkout, recorder.stored, state)
        state.clear()
        state |= recorder.stored
        await checkout.call(_ACTION, "restore_files", state["files:."])
        await _restore_index(checkout, state)
    elif state["files:."] != base.state["files:."]:
        state["setup:."] = state["files:."]
    await checkout.call(_ACTION, "mark_start")


async def _restore_index(checkout: View, state: State) -> None:
    await checkout.call(_ACTION, "restore_index", state["head:."], state["staged:."], state["files:."])


async def _set_refs(checkout: View, wanted: State, present: State) -> None:
    # In two steps, since a branch may take the place of a folder of branches.
    deleted = [f"delete {key}\n" for key in present if key.startswith("refs/") and key not in wanted]
    moved = [f"update {key} {oid}\n" for key, oid in wanted.items() - present.items() if key.startswith("refs/")]
    for lines in filter(None, (deleted, moved)):
        await checkout.call("restore the branches", "set_refs", stdin=os.fsencode("".join(lines)))
