"""Filling a new disk: the run's base, then `setup`, then what the run has changed."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import PurePosixPath

from flowcage.seam.errors import unavailable
from flowcage.seam.spool import Spool
from flowcage.seam.text import one_line
from flowcage.workspace.blobs import Base, Snapshot, State, final_state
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
    await set_refs(checkout, base.state, {})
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


async def catch_up(scanner: Scanner, recorder: SnapshotRecorder, base: Base, snapshots: Sequence[bytes]) -> None:
    """Note what `setup` has changed. Then put back the files and branches of `snapshots`, if there are any."""
    checkout, state = scanner.view, recorder.state
    state.clear()
    state |= base.state
    await scanner.keep_ignoring()
    if scanner.is_stale:
        await scanner.scan()
        await scanner.disregard_changes_so_far()
        await recorder.scan_refs()
    # The next snapshot is packed against the last stored ones.
    await add_objects(checkout, base, recorder.snapshots)
    if snapshots:
        wanted = final_state(base, snapshots)
        await add_objects(checkout, base, () if snapshots == recorder.snapshots else snapshots)
        await set_refs(checkout, wanted, state)
        state.clear()
        state |= wanted
        await checkout.call(_ACTION, "restore_files", state["files:."])
        await _restore_index(checkout, state)
    elif state["files:."] != base.state["files:."]:
        state["setup:."] = state["files:."]
    await checkout.call(_ACTION, "mark_start")


async def add_objects(checkout: View, base: Base, snapshots: Sequence[bytes]) -> None:
    """The packs are joined into one, since a process for each would take far longer than the unpacking."""
    digest = hashlib.new(base.object_format)
    packs = [Snapshot.decode(blob)[1] for blob in snapshots]
    if count := sum(int.from_bytes(pack[8:12]) for pack in packs):
        joined = b"".join([b"PACK\0\0\0\2", count.to_bytes(4), *(pack[12 : -digest.digest_size] for pack in packs)])
        digest.update(joined)
        await checkout.call(_ACTION, "add_snapshot", stdin=joined + digest.digest())


async def _restore_index(checkout: View, state: State) -> None:
    await checkout.call(_ACTION, "restore_index", state["head:."], state["staged:."], state["files:."])


async def set_refs(checkout: View, wanted: State, present: State) -> None:
    # In two steps, since a branch may take the place of a folder of branches.
    deleted = [f"delete {key}\n" for key in present if key.startswith("refs/") and key not in wanted]
    moved = [f"update {key} {oid}\n" for key, oid in wanted.items() - present.items() if key.startswith("refs/")]
    for lines in filter(None, (deleted, moved)):
        await checkout.call("restore the branches", "set_refs", stdin=os.fsencode("".join(lines)))
