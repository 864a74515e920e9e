"""Making the project's repository inside a workspace, from a run's base. The git commands are in repository.sh."""

import os
import re
from importlib.resources import files
from typing import Protocol

from flowcage.seam.spool import Spool
from flowcage.workspace.blobs import OVERLOOKING_FLAGS, Base, PlainBlobs

_ACTION = "copy the folder into the workspace"


class Call(Protocol):
    """Runs a function of the shell library in the checkout's view, and returns what it printed."""

    async def __call__(self, action: str, *words: str, stdin: bytes | Spool = b"") -> str: ...


async def create_repository(call: Call, base: Base, body: Spool) -> None:
    """Create both repositories on a new disk, with the base's objects and no refs."""
    await call(_ACTION, "create", base.object_format, stdin="\n".join(base.shallow).encode())
    await call(_ACTION, "add_base", "pack", stdin=body.part(0, base.pack_bytes))
    await call(_ACTION, "add_base", "idx", stdin=body.part(base.pack_bytes))
    if base.ignore_rules:
        await call(_ACTION, "add_excludes", stdin=os.fsencode(base.ignore_rules))
    if base.is_partial:
        await call(_ACTION, "allow_missing_objects")
    if base.plain_blobs:
        await call(_ACTION, "add_filter", stdin=files(__package__).joinpath("filter.sh").read_bytes())
        await call(_ACTION, "add_attributes", stdin=_attributes(base.plain_blobs))
        await call(_ACTION, "add_swaps", stdin=_swaps(base.plain_blobs))
    for flag in OVERLOOKING_FLAGS:
        if flag in base.trees:
            await call(_ACTION, "add_overlooked", flag, base.trees[flag])
    if "absent" in base.trees:
        await call(_ACTION, "add_absent", base.trees["absent"])


async def finish_checkout(call: Call, base: Base) -> None:
    """Add what the checkout has besides the files of its tree."""
    if base.submodules:
        paths = "".join(f"{path}\n" for path in base.submodules if "\n" not in path)
        await call(_ACTION, "add_submodules", base.object_format, base.trees["submodules"], stdin=os.fsencode(paths))


def _attributes(plain_blobs: PlainBlobs) -> bytes:
    """Give each file our filter, and no conversion that would keep the filter from recognising it."""

    def quoted(path: str) -> bytes:
        pattern = re.sub(rb"[*?[\\]", rb"\\\g<0>", os.fsencode(path))
        return re.sub(rb'[\0-\x1f"\\]', lambda found: b"\\%03o" % found[0][0], pattern)

    return b"".join(b'"/%s" filter=flowcage -text -ident\n' % quoted(path) for path in plain_blobs)


def _swaps(plain_blobs: PlainBlobs) -> bytes:
    pairs = ((path.replace("\n", "?"), *pair) for path, blobs in plain_blobs.items() for pair in blobs.items())
    return os.fsencode("".join(f"{cleaned} {plain} {path}\n" for path, cleaned, plain in pairs))
