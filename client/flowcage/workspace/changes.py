"""Working out a run's changes on the host, from its stored base and snapshots.

The snapshots are untrusted. They go into a temporary repository, and a new patch is made of what passes the checks.
"""

import os
import tempfile
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import anyio

from flowcage.project.git import GitFailed
from flowcage.seam.errors import ErrorCode, WorkflowError, invalid
from flowcage.seam.limits import MIB
from flowcage.seam.spool import Spool, scratch_folder
from flowcage.seam.text import one_line, well_formed
from flowcage.seam.workspace import Changes
from flowcage.workspace.blobs import Base, Snapshot, State, final_state, head_commit, since_whole
from flowcage.workspace.branches import find_start
from flowcage.workspace.git import Git, some, split_paths
from flowcage.workspace.path_checks import is_ordinary_path, links_leading_out, sensitive_among
from flowcage.workspace.trees import LINK, REGULAR, Listing, differing, list_tree, patch_between, replacing, write_tree

_FILES = (*REGULAR, LINK)
_LONGEST_LINK = 1024
_MOST_NEW_LINKS = 1000
_LISTING_GROWTH = 16 * MIB


@dataclass(frozen=True)
class Comparison:
    """A run's files before and after, in a repository that lasts as long as the `compare` block."""

    base: Base
    git: Git
    """The temporary repository."""
    commit: str | None
    """The user's commit that the changes build on, if the folder was in a repository."""
    tree: str
    """The id of `before`."""
    before: Listing
    after: Listing
    """`before`, with the changes that passed the checks."""
    paths: list[str]
    changes: Changes


async def read_changes(base: Spool, snapshots: Sequence[bytes], *, branch: str | None = None) -> Changes:
    """Return the changes to the run's checkout, or those on one of its branches."""
    if not snapshots and branch is None:
        return Changes()
    async with compare(base, snapshots, branch) as comparison:
        return comparison.changes


@asynccontextmanager
async def compare(base_blob: Spool, snapshots: Sequence[bytes], branch: str | None) -> AsyncIterator[Comparison]:
    base, pack = Base.decode(base_blob)
    snapshots = since_whole(snapshots)
    most_mb = max((Snapshot.decode(blob)[0].max_changes_mb for blob in snapshots), default=1)
    with tempfile.TemporaryDirectory(prefix="flowcage-", dir=scratch_folder()) as scratch:
        try:
            git = await Git.scratch(Path(scratch, "git"), base.object_format)
            git = git.with_env(GIT_CONFIG_GLOBAL=os.devnull, GIT_CONFIG_NOSYSTEM="1")
            if base.shallow:
                (git.folder / "shallow").write_text("".join(f"{oid}\n" for oid in base.shallow))
            for suffix, content in (("pack", pack.part(0, base.pack_bytes)), ("idx", pack.part(base.pack_bytes))):
                await anyio.to_thread.run_sync(_save, content, git.folder / f"objects/pack/pack-base.{suffix}")
            # A few bytes of delta can describe an object of any size.
            git = git.with_env(GIT_ALLOC_LIMIT=f"{max(8 * most_mb, 512)}m")
            for blob in snapshots:
                await git("index-pack", "--stdin", "--fix-thin", stdin=Snapshot.decode(blob)[1])
            comparison = await _compare(git, base, final_state(base, snapshots), branch, most_mb)
        except (GitFailed, OSError) as error:
            raise WorkflowError(ErrorCode.STORE_FAILED, f"cannot work out the run's changes: {error}") from None
        yield comparison


def _save(content: Spool, path: Path) -> None:
    with path.open("wb") as file:
        file.writelines(content.pieces())


async def _compare(git: Git, base: Base, state: State, branch: str | None, most_mb: int) -> Comparison:
    branches = sorted(
        key.removeprefix("refs/heads/")
        for key, oid in state.items()
        if key.startswith("refs/heads/") and base.state.get(key) != oid
    )
    commit = base.commit
    if branch is None:
        old, new, notes = base.state["files:."], state["files:."], state.get("left_out:.", "")
    elif branch in branches:
        new, notes = state[f"refs/heads/{branch}"], state.get(f"left_out:{branch.removeprefix('flowcage/')}", "")
        fork, old = await find_start(git, base, state, branch)
        # The copy of a part of a repository has a history of its own.
        commit = fork if commit == head_commit(base.state) else commit
    else:
        raise invalid(
            f"the run did not change a branch {one_line(branch)!r}; it changed: {some(branches, 20) or 'none'}"
        )
    before = await list_tree(git, old)
    # The listing is limited, since a few trees that refer to one another can describe a huge number of paths.
    after = await list_tree(git, new, limit=_LISTING_GROWTH + sum(4 * len(path) + 200 for path in before))

    refused = await anyio.to_thread.run_sync(_refusals, before, after, await _not_files(git, before, after), most_mb)
    old_links, links = await _links(git, before), await _links(git, replacing(after, refused, before))
    for path in await anyio.to_thread.run_sync(links_leading_out, old_links, links):
        refused[path] = "a link that leads out of the folder"
    after = replacing(after, refused, before)

    wanted = differing(before, after)
    new = await write_tree(git, old, wanted, after)
    paths = split_paths(await git("diff-tree", "-r", "-z", "--name-only", "--no-renames", old, new))
    refused |= dict.fromkeys(set(wanted) - set(paths), "git does not accept that path")
    # The patch's size limit allows for a sign on each line, and for the content that is removed.
    room = MIB + sum(3 * (before[p].size if p in before else 0) + 8 * len(p) + 512 for p in paths) + 3 * most_mb * MIB
    patch = await patch_between(git, old, new, limit=room)

    sensitive = await anyio.to_thread.run_sync(sensitive_among, paths, links)
    reasons = [f"{one_line(path)}: {reason}" for path, reason in sorted(refused.items())]
    changes = Changes(
        patch=patch,
        files=tuple(map(well_formed, paths)),
        branches=tuple(map(well_formed, branches)),
        sensitive=tuple(map(well_formed, sensitive)),
        left_out=(*notes.splitlines(), *reasons),
    )
    return Comparison(base, git, commit, old, before, after, paths, changes)


async def _not_files(git: Git, before: Listing, after: Listing) -> set[str]:
    """Return the new objects that are missing or are not blobs. git does not verify the types in a tree's entries."""
    oids = list({entry.oid for path, entry in after.items() if before.get(path) != entry})
    kinds = await git.text("cat-file", "--batch-check", stdin="".join(f"{oid}\n" for oid in oids).encode())
    return {oid for oid, kind, *_ in map(str.split, kinds.splitlines()) if kind != "blob"}


def _refusals(before: Listing, after: Listing, not_files: set[str], most_mb: int) -> dict[str, str]:
    refused, room, links = {}, most_mb * MIB, 0
    for path in sorted(differing(before, after), key=lambda path: (after[path].size if path in after else 0, path)):
        entry, parts = after.get(path), path.split("/")
        if any(side[path].mode not in _FILES for side in (before, after) if path in side):
            refused[path] = "a submodule"
        elif entry is None:
            continue
        elif entry.oid in not_files:
            refused[path] = "its content is missing, or is not a file's"
        elif not is_ordinary_path(path) or any("/".join(parts[:end]) in after for end in range(1, len(parts))):
            refused[path] = "not a path that a checkout can have"
        else:
            if entry.mode == LINK and entry.size <= _LONGEST_LINK:
                links += 1
            if entry.mode == LINK and (entry.size > _LONGEST_LINK or links > _MOST_NEW_LINKS):
                refused[path] = "a link that is too long, or one too many"
                continue
            room -= entry.size
            if room < 0:
                refused[path] = f"over max_changes_mb ({most_mb})"
    return refused


async def _links(git: Git, listing: Listing) -> dict[str, str]:
    links = {path: entry for path, entry in listing.items() if entry.mode == LINK}
    if not links:
        return {}
    output = await git("cat-file", "--batch=", stdin="".join(f"{entry.oid}\n" for entry in links.values()).encode())
    targets, at = {}, 1
    for path, entry in links.items():
        # The operating system ends a link's target at its first NUL.
        targets[path] = os.fsdecode(output[at : at + entry.size]).partition("\0")[0]
        at += entry.size + 2
    return targets
