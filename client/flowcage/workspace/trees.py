"""A git tree as a table of its files."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import anyio

from flowcage.workspace.git import Git, each_path, join_paths

LINK = "120000"
SUBMODULE = "160000"
REGULAR = ("100644", "100755")
_FOLDER = "040000"


class Entry(NamedTuple):
    mode: str
    oid: str
    size: int = 0
    """Set by `with_sizes`. It is negative if the object is missing or is no blob, which git does not verify."""


Listing = dict[str, Entry]


async def read_tree(git: Git, tree: str, *, limit: int | None = None) -> bytes:
    """Return what `entries_of` reads. It has folders too, so that a forged tree of empty ones also reaches `limit`."""
    return await git("ls-tree", "-r", "-t", "-z", "--full-tree", tree, limit=limit)


def entries_of(tree: bytes) -> Iterator[tuple[str, Entry]]:
    for line in each_path(tree):
        facts, _, path = line.partition("\t")
        mode, _, oid = facts.split()
        if mode != _FOLDER:
            yield path, Entry(mode, oid)


async def list_tree(git: Git, tree: str, *, only: Collection[str] | None = None, limit: int | None = None) -> Listing:
    if only is not None and not only:
        return {}
    entries = entries_of(await read_tree(git, tree, limit=limit))
    return await anyio.to_thread.run_sync(lambda: {p: entry for p, entry in entries if only is None or p in only})


async def changed_entries(git: Git, old: str, new: str) -> tuple[Listing, Listing]:
    """Return the entries that differ, as each tree has them. git holds them all, so first limit an untrusted tree."""
    return read_diff(await git("diff-tree", "-r", "-z", "--no-renames", "--ignore-submodules=none", old, new))


def read_diff(raw: bytes) -> tuple[Listing, Listing]:
    fields = each_path(raw)
    before, after = {}, {}
    for facts, path in zip(fields, fields, strict=False):
        old_mode, new_mode, old_oid, new_oid, status = facts.removeprefix(":").split()
        if status != "A":
            before[path] = Entry(old_mode, old_oid)
        if status != "D":
            after[path] = Entry(new_mode, new_oid)
    return before, after


async def with_sizes(git: Git, listing: Listing) -> Listing:
    oids = {entry.oid for entry in listing.values() if entry.mode != SUBMODULE}
    if not oids:
        return listing
    facts = await git.text("cat-file", "--batch-check", stdin="".join(f"{oid}\n" for oid in oids).encode())
    sizes = {oid: int(size[0]) if kind == "blob" else -1 for oid, kind, *size in map(str.split, facts.splitlines())}
    return {path: entry._replace(size=sizes.get(entry.oid, 0)) for path, entry in listing.items()}


def folders_of(path: str) -> Iterator[str]:
    """Yield the folders that lead to `path`, the deepest first."""
    while path := path.rpartition("/")[0]:
        yield path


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
    return await git.text("write-tree", "--missing-ok")


async def patch_between(git: Git, old: str, new: str, *, limit: int) -> bytes:
    return await git("diff-tree", "-r", "-p", "--binary", "--full-index", "--no-renames", old, new, limit=limit)
