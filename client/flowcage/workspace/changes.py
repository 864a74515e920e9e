"""Working out a run's changes on the host, from its stored base and snapshots.

The snapshots are hostile. They go into a throwaway repository, and the patch is made afresh from what passes.
"""

import os
import tempfile
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import anyio

from flowcage.project.git import GitFailed
from flowcage.seam.errors import ErrorCode, WorkflowError, invalid
from flowcage.seam.limits import MIB
from flowcage.seam.text import one_line, well_formed
from flowcage.seam.workspace import Changes
from flowcage.workspace.blobs import Base, Snapshot, State, final_state, head_commit
from flowcage.workspace.checks import is_ordinary_path, links_leading_out, sensitive_among
from flowcage.workspace.git import Git, join_paths, some, split_paths

LINK = "120000"
_FILES = ("100644", "100755", LINK)
_FOLDER = "040000"
_LONGEST_LINK = 1024
_MOST_NEW_LINKS = 1000
_LISTING_GROWTH = 16 * MIB


class Entry(NamedTuple):
    mode: str
    oid: str
    size: int


Listing = dict[str, Entry]


@dataclass(frozen=True)
class Comparison:
    base: Base
    git: Git
    """The throwaway repository."""
    before: Listing
    after: Listing
    """`before`, with the changes that passed."""
    paths: list[str]
    changes: Changes


async def read_changes(base: bytes, snapshots: Sequence[bytes], *, branch: str | None = None) -> Changes:
    """The changes to the run's checkout, or those on one of its branches."""
    if not snapshots and branch is None:
        return Changes()
    async with compare(base, snapshots, branch) as comparison:
        return comparison.changes


@asynccontextmanager
async def compare(base_blob: bytes, snapshots: Sequence[bytes], branch: str | None) -> AsyncIterator[Comparison]:
    base, pack = Base.decode(base_blob)
    most_mb = max((Snapshot.decode(blob)[0].max_changes_mb for blob in snapshots), default=1)
    with tempfile.TemporaryDirectory(prefix="flowcage-") as scratch:
        try:
            git = await Git.scratch(Path(scratch, "git"), base.object_format)
            git = git.with_env(GIT_CONFIG_GLOBAL=os.devnull, GIT_CONFIG_NOSYSTEM="1")
            if base.shallow:
                (git.folder / "shallow").write_text("".join(f"{oid}\n" for oid in base.shallow))
            for suffix, content in (("pack", pack[: base.pack_bytes]), ("idx", pack[base.pack_bytes :])):
                await anyio.Path(git.folder, f"objects/pack/pack-base.{suffix}").write_bytes(content)
            # A few bytes of delta can describe an object of any size.
            git = git.with_env(GIT_ALLOC_LIMIT=f"{max(8 * most_mb, 512)}m")
            for blob in snapshots:
                await git("index-pack", "--stdin", "--fix-thin", stdin=Snapshot.decode(blob)[1])
            comparison = await _compare(git, base, final_state(base, snapshots), branch, most_mb)
        except (GitFailed, OSError) as error:
            raise WorkflowError(ErrorCode.STORE_FAILED, f"cannot work out the run's changes: {error}") from None
        yield comparison


async def _compare(git: Git, base: Base, state: State, branch: str | None, most_mb: int) -> Comparison:
    branches = sorted(
        key.removeprefix("refs/heads/")
        for key, oid in state.items()
        if key.startswith("refs/heads/") and base.state.get(key) != oid
    )
    if branch is None:
        old, new, notes = base.state["files:."], state["files:."], state.get("left_out:.", "")
    elif branch in branches:
        new = state[f"refs/heads/{branch}"]
        old = await git.text("merge-base", head_commit(base.state), new)
        notes = state.get(f"left_out:{branch.removeprefix('flowcage/')}", "")
    else:
        raise invalid(
            f"the run did not change a branch {one_line(branch)!r}; it changed: {some(branches, 20) or 'none'}"
        )
    old_listing = await git("ls-tree", "-r", "-t", "-l", "-z", old)
    # Trees that name one another can describe more paths than there is room for.
    new_listing = await git("ls-tree", "-r", "-t", "-l", "-z", new, limit=len(old_listing) + _LISTING_GROWTH)
    before, after = [await anyio.to_thread.run_sync(_parse, listing) for listing in (old_listing, new_listing)]
    refused = await anyio.to_thread.run_sync(_refusals, before, after, await _not_files(git, before, after), most_mb)
    old_links, links = await _links(git, before), await _links(git, _without(refused, before, after))
    for path in await anyio.to_thread.run_sync(links_leading_out, old_links, links):
        refused[path] = "a link that leads out of the folder"
    after = _without(refused, before, after)

    wanted = sorted({path for path, _ in before.items() ^ after.items()})
    await git("read-tree", old)
    await git("update-index", "-z", "--index-info", stdin=index_entries(wanted, after, len(old)))
    new = await git.text("write-tree")
    paths = split_paths(await git("diff-tree", "-r", "-z", "--name-only", "--no-renames", old, new))
    refused |= dict.fromkeys(set(wanted) - set(paths), "git does not accept that path")
    # Each line gains a sign, and a patch also holds what it removes.
    room = MIB + sum(3 * (before[p].size if p in before else 0) + 8 * len(p) + 512 for p in paths) + 3 * most_mb * MIB
    patch = await git("diff-tree", "-r", "-p", "--binary", "--full-index", "--no-renames", old, new, limit=room)

    sensitive = await anyio.to_thread.run_sync(sensitive_among, paths, links)
    reasons = [f"{one_line(path)}: {reason}" for path, reason in sorted(refused.items())]
    changes = Changes(
        patch=patch,
        files=tuple(map(well_formed, paths)),
        branches=tuple(map(well_formed, branches)),
        sensitive=tuple(map(well_formed, sensitive)),
        left_out=(*notes.splitlines(), *reasons),
    )
    return Comparison(base, git, before, after, paths, changes)


def index_entries(paths: Sequence[str], listing: Listing, oid_length: int, prefix: str = "") -> bytes:
    """Input for `git update-index --index-info`. Removals come first, since a file may take a folder's place."""
    removed = [f"0 {'0' * oid_length}\t{prefix}{path}" for path in paths if path not in listing]
    added = [f"{listing[path].mode} {listing[path].oid}\t{prefix}{path}" for path in paths if path in listing]
    return join_paths(removed + added)


def _parse(listing: bytes) -> Listing:
    entries = {}
    for line in split_paths(listing):
        facts, _, path = line.partition("\t")
        mode, _, oid, size = facts.split()
        if mode != _FOLDER:
            entries[path] = Entry(mode, oid, int(size) if size.isdigit() else 0)
    return entries


async def _not_files(git: Git, before: Listing, after: Listing) -> set[str]:
    """The new objects that are missing or no blobs. git takes a tree's word for what its entries are."""
    oids = list({entry.oid for path, entry in after.items() if before.get(path) != entry})
    kinds = await git.text("cat-file", "--batch-check", stdin="".join(f"{oid}\n" for oid in oids).encode())
    return {oid for oid, kind, *_ in map(str.split, kinds.splitlines()) if kind != "blob"}


def _refusals(before: Listing, after: Listing, not_files: set[str], most_mb: int) -> dict[str, str]:
    refused, room, links = {}, most_mb * MIB, 0
    changed = {path for path, _ in before.items() ^ after.items()}
    for path in sorted(changed, key=lambda path: (after[path].size if path in after else 0, path)):
        entry, parts = after.get(path), path.split("/")
        if any(side[path].mode not in _FILES for side in (before, after) if path in side):
            refused[path] = "a submodule"
        elif entry is None:
            continue
        elif entry.oid in not_files:
            refused[path] = "its content is missing, or is not a file's"
        elif not is_ordinary_path(path) or any("/".join(parts[:end]) in after for end in range(1, len(parts))):
            refused[path] = "not a path that a checkout can have"
        elif entry.mode == LINK and (entry.size > _LONGEST_LINK or (links := links + 1) > _MOST_NEW_LINKS):
            refused[path] = "a link that is too long, or one too many"
        elif (room := room - entry.size) < 0:
            refused[path] = f"over max_changes_mb ({most_mb})"
    return refused


def _without(refused: Mapping[str, str], before: Listing, after: Listing) -> Listing:
    kept = {path: entry for path, entry in after.items() if path not in refused}
    return kept | {path: before[path] for path in refused if path in before}


async def _links(git: Git, listing: Listing) -> dict[str, str]:
    links = {path: entry for path, entry in listing.items() if entry.mode == LINK}
    if not links:
        return {}
    output = await git("cat-file", "--batch=", stdin="".join(f"{entry.oid}\n" for entry in links.values()).encode())
    targets, at = {}, 1
    for path, entry in links.items():
        # The system ends a target at its first NUL.
        targets[path] = os.fsdecode(output[at : at + entry.size]).partition("\0")[0]
        at += entry.size + 2
    return targets
