"""A state as one value for each path, so that some changes can be put back without the others.

A file of the checkout is `file:PATH`, with its mode and its id as the value. Other paths are the state's own keys.
"""

import asyncio
import time
from collections.abc import Mapping

from flowcage.seam.errors import unavailable
from flowcage.seam.workspace import FILE, PathChanges
from flowcage.workspace.blobs import State
from flowcage.workspace.building import set_refs
from flowcage.workspace.git import join_paths
from flowcage.workspace.layout import CHECKOUT
from flowcage.workspace.scanning import Scanner
from flowcage.workspace.trees import Entry, read_diff
from flowcage.workspace.view import View

_ACTION = "put back the changes of finished calls"
# These describe the disk or the run as a whole, and are no call's work.
_BOOKKEEPING = (
    *("parked", "folder", "disk_bytes", "on_disk", "jobs_ended:"),
    *("setup:.", "files:.", "left_out:.", "ignored:.", "ignored_notes:."),
)


async def changes_between(checkout: View, old: State, new: State) -> PathChanges:
    keys = {key for key, _ in old.items() ^ new.items()}
    changes: PathChanges = {key: (old.get(key), new.get(key)) for key in keys if not key.startswith(_BOOKKEEPING)}
    if "files:." in keys:
        raw = await checkout.output("record the workspace's files", "diff_files", old["files:."], new["files:."])
        try:
            before, after = read_diff(raw)
        except ValueError:
            raise unavailable("cannot record the workspace's files: git gave no list of changes") from None
        for path in before.keys() | after.keys():
            changes[FILE + path] = _value(before.get(path)), _value(after.get(path))
    return changes


def _value(entry: Entry | None) -> str | None:
    return None if entry is None else f"{entry.mode} {entry.oid}"


async def put(scanners: Mapping[str, Scanner], state: State, values: Mapping[str, str | None]) -> None:
    """Change `state`, and the open views to match. They must have been scanned since their last step."""
    checkout, before = scanners[CHECKOUT].view, dict(state)
    files = {path.removeprefix(FILE): value for path, value in values.items() if path.startswith(FILE)}
    for key, value in values.items():
        if value is None:
            state.pop(key, None)
        elif not key.startswith(FILE):
            state[key] = value
    if files:
        # Removals come first, since a file may take a folder's place.
        lines = [f"0 {'0' * len(state['files:.'])}\t{path}" for path, value in files.items() if value is None]
        lines += [f"{value}\t{path}" for path, value in files.items() if value is not None]
        state["files:."] = await checkout.object_id(_ACTION, "edit_files", state["files:."], stdin=join_paths(lines))
    await set_refs(checkout, state, before)
    for name, scanner in scanners.items():
        head, staged, tree = (state[f"{entry}:{name}"] for entry in ("head", "staged", "files"))
        if tree != before[f"files:{name}"]:
            if scanner.view.steps_ended and (name != CHECKOUT or any(path.endswith(".py") for path in files)):
                # Python's caches compare whole seconds, so they would miss an edit in the same second as the last.
                await asyncio.sleep(int(scanner.changed_at) + 1 - time.time())
            await scanner.view.call(_ACTION, "restore_files", tree)
            scanner.view.note_change()
            scanner.changed_at = time.time()
        if (head, staged) != (before[f"head:{name}"], before[f"staged:{name}"]):
            await scanner.view.call(_ACTION, "restore_index", head, staged, tree)
