"""A git tree as a table of its files."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import anyio

from flowcage.seam.limits import MIB
from flowcage.workspace.git import Git, join_paths, split_paths

LINK = "120000"
SUBMODULE = "160000"
REGULAR = ("100644", "100755")
_FOLDER = "040000"


class Entry(NamedTuple):
    mode: str
    oid: str
    size: int


Listing = dict[str, Entry]


async def list_tree(git: Git, tree: str, *, limit: int = 256 * MIB) -> Listing:
    """List a tree's files. git prints folders too, so that a forged tree of empty folders also reaches `limit`."""
    return await anyio.to_thread.run_sync(_parse, await git("ls-tree", "-r", "-t", "-l", "-z", tree, limit=limit))


def _parse(listing: bytes) -> Listing:
    entries = {}
    for line in split_paths(listing):
        facts, _, path = line.partition("\t")
        mode, _, oid, size = facts.split()
        if mode != _FOLDER:
            entries[path] = Entry(mode, oid, int(size) if size.isdigit() else 0)
    return entries


def differing(one: Listing, other: Listing) -> list[str]:
    return sorted({path for path, _ in one.items() ^ other.items()})


def replacing(listing: Listing, paths: Iterable[str], source: Listing) -> Listing:
    """Return `listing` with `paths` taken from `source`. A path that `source` lacks is removed."""
    taken = set(paths)
    kept = {path: entry for path, entry in listing.items() if path not in taken}
    return kept | {path: source[path] for path in taken if path in source}


async def write_tree(git: Git, start: str, paths: Sequence[str], listing: Listing, prefix: str = "") -> str:
    """Write the tree `start` with `paths` taken from `listing`, and return its id. This overwrites the index."""
    await git("read-tree", start)
    # Removals come first, since a file may take a folder's place.
    removed = [f"0 {'0' * len(start)}\t{prefix}{path}" for path in paths if path not in listing]
    added = [f"{listing[path].mode} {listing[path].oid}\t{prefix}{path}" for path in paths if path in listing]
    await git("update-index", "-z", "--index-info", stdin=join_paths(removed + added))
    return await git.text("write-tree")


async def patch_between(git: Git, old: str, new: str, *, limit: int) -> bytes:
    return await git("diff-tree", "-r", "-p", "--binary", "--full-index", "--no-renames", old, new, limit=limit)
