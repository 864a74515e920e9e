"""Changes to what snapshots do not hold, such as builds and installs. The shell's side is unrecorded.sh.

All that it reads from the workspace is untrusted, and is only ever used inside a workspace of the same run.
"""

import json
import os

from flowcage.seam.keys import Redactor, keys_among
from flowcage.seam.limits import MIB
from flowcage.seam.workspace import Unrecorded
from flowcage.workspace.git import join_paths
from flowcage.workspace.layout import HOME, REPOSITORY
from flowcage.workspace.scanning import batches, measure
from flowcage.workspace.view import OID, View

_ACTION = "put back the ignored files of a finished call"
_MOST_LISTED_BYTES = 2 * MIB


async def scan(view: View) -> Unrecorded:
    answer = await view.shells.call("scan_unrecorded", limit=_MOST_LISTED_BYTES)
    lines = dict.fromkeys(os.fsdecode(bytes(answer.stdout)).split("\n"))
    written, removed = ([line[1:] for line in lines if line.startswith(f"{sign}/")] for sign in "+-")
    links = (line[line.find("/") :] for line in lines if line.startswith("+@"))
    written = list(dict.fromkeys([*written, *links]))
    # What a snapshot now holds, such as a folder that is no longer empty, has left the list too.
    there = [(await view.shells.call("still_there", *batch)).stdout for batch in batches(removed)]
    kept = {path for output in there for path in os.fsdecode(bytes(output)).split("\n")}
    removed = [path for path in removed if path not in kept]
    is_complete = answer.status == 0 and not answer.stdout.dropped
    jobs, view.jobs = view.jobs, await view.shells.living_jobs()
    logs = Unrecorded([*filter(_is_a_log, written)], [*filter(_is_a_log, removed)], False, False)
    written, removed = ([path for path in paths if not _is_a_log(path)] for paths in (written, removed))
    is_hidden = is_complete and all(path.startswith(f"{HOME}/.") for path in (*written, *removed))
    has_logs = bool(logs.written or logs.removed)
    return Unrecorded(written, removed, jobs != view.jobs, is_hidden, logs if has_logs else None, is_complete)


def _is_a_log(path: str) -> bool:
    return path.startswith(f"{REPOSITORY}/") and path.endswith(("/ORIG_HEAD", "/logs/HEAD", "/logs/refs/stash"))


async def save(view: View, changed: Unrecorded, most: int) -> bytes | None:
    """The archive is one line of JSON, then a git pack."""
    if not changed.is_complete:
        return None
    sizes, _ = await measure(view, [path for path in changed.written if not path.endswith("/")])
    if sum(sizes.values()) > most:
        return None
    keys = "\n".join(Redactor(keys_among(view.settings.env)).real_keys)
    answer = await view.shells.call("save_unrecorded", keys, stdin=join_paths([path[1:] for path in sizes]), limit=most)
    tree, _, pack = bytes(answer.stdout).partition(b"\n")
    if answer.status != 0 or answer.stdout.dropped or not OID.fullmatch(os.fsdecode(tree)):
        return None
    folders = [path for path in changed.written if path.endswith("/")]
    header = {"tree": tree.decode(), "folders": folders, "removed": [path.rstrip("/") for path in changed.removed]}
    return json.dumps(header).encode() + b"\n" + pack


async def restore(view: View, archive: bytes, *, only_missing: bool) -> None:
    line, _, pack = archive.partition(b"\n")
    header = json.loads(line)
    for function, paths in (("remove_paths", header["removed"]), ("make_folders", header["folders"])):
        for batch in batches(paths):
            await view.call(_ACTION, function, *batch)
    await view.call(_ACTION, "restore_unrecorded", header["tree"], "" if only_missing else "-f", stdin=pack)
