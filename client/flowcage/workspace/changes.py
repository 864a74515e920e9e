"""Working out a run's changes on the host, from its stored base and snapshots.

The snapshots are untrusted. They go into a temporary repository, and a new patch is made of what passes the checks.
"""

import os
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass

import anyio

from flowcage.project.git import GitFailed
from flowcage.seam.errors import ErrorCode, WorkflowError, invalid
from flowcage.seam.limits import MIB
from flowcage.seam.spool import Spool
from flowcage.seam.text import one_line, well_formed
from flowcage.seam.workspace import Changes
from flowcage.workspace.blobs import Base, head_commit
from flowcage.workspace.branches import find_start, has_taken
from flowcage.workspace.filters import as_plain
from flowcage.workspace.git import Git, some, split_paths
from flowcage.workspace.merge import without_change
from flowcage.workspace.path_checks import is_ordinary_path, links_leading_out, sensitive_among
from flowcage.workspace.stored_files import StoredFiles
from flowcage.workspace.trees import (
    LINK,
    REGULAR,
    Listing,
    changed_entries,
    differing,
    entries_of,
    folders_of,
    list_tree,
    patch_between,
    read_tree,
    replacing,
    with_sizes,
    write_tree,
)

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
    start: str
    """The tree that the changes start from. It has filtered files in their cleaned form."""
    before: Listing
    """What `start` has at and around the changed paths, and its links. Filtered files are plain."""
    after: Listing
    """`before`, with the changes that passed the checks."""
    paths: list[str]
    changes: Changes


async def read_changes(base: Spool, snapshots: Sequence[bytes], *, branch: str | None = None) -> Changes:
    """Return the changes to the run's checkout, or those on one of its branches."""
    if not snapshots and branch is None:
        return Changes()
    stored = StoredFiles.read(base, snapshots)
    is_unchanged = stored.state["files:."] == stored.state.get("setup:.", stored.base.state["files:."])
    if branch is None and is_unchanged and not _worktrees_with(stored, "left_out"):
        return _apart_from_files(stored, None)
    async with stored.repository() as git:
        return (await _compare(git, stored, branch)).changes


@asynccontextmanager
async def compare(base: Spool, snapshots: Sequence[bytes], branch: str | None) -> AsyncIterator[Comparison]:
    stored = StoredFiles.read(base, snapshots)
    async with stored.repository() as git:
        yield await _compare(git, stored, branch)


def _moved_branches(stored: StoredFiles) -> list[str]:
    moved = (key for key, _ in stored.state.items() - stored.base.state.items())
    return sorted(key.removeprefix("refs/heads/") for key in moved if key.startswith("refs/heads/"))


def _worktrees_with(stored: StoredFiles, entry: str) -> list[str]:
    """List the finished worktrees that have that entry in the state."""
    names = (key.removeprefix(f"{entry}:") for key in stored.state if key.startswith(f"{entry}:"))
    return sorted(name for name in names if f"files:{name}" not in stored.state)


def _notes(stored: StoredFiles, entry: str, view: str) -> tuple[str, ...]:
    return tuple(well_formed(stored.state.get(f"{entry}:{view}", "")).splitlines())


def _apart_from_files(stored: StoredFiles, branch: str | None) -> Changes:
    view = "." if branch is None else branch.removeprefix("flowcage/")
    worktrees = _worktrees_with(stored, "ignored_notes") if branch is None else []
    gone = {note for name in worktrees for note in _notes(stored, "ignored_notes", name)}
    return Changes(
        branches=tuple(map(well_formed, _moved_branches(stored))),
        left_out=_notes(stored, "left_out", view),
        ignored=(*_notes(stored, "ignored_notes", view), *sorted(gone)),
    )


async def _left_out_of_merges(git: Git, stored: StoredFiles, branch: str | None, paths: list[str]) -> list[str]:
    return [
        f"{note} (flowcage/{name})"
        for name in _worktrees_with(stored, "left_out")
        if branch != f"flowcage/{name}" and await has_taken(git, stored.state, branch, name, paths)
        for note in _notes(stored, "left_out", name)
    ]


async def _compare(git: Git, stored: StoredFiles, branch: str | None) -> Comparison:
    base, state, commit = stored.base, stored.state, stored.base.commit
    if branch is not None and branch not in (branches := _moved_branches(stored)):
        raise invalid(
            f"the run did not change a branch {one_line(branch)!r}; it changed: {some(branches, 20) or 'none'}"
        )
    try:
        if branch is None:
            start, end = base.state["files:."], state["files:."]
        else:
            end = state[f"refs/heads/{branch}"]
            fork, start = await find_start(git, base, state, branch)
            # The copy of a part of a repository has a history of its own.
            commit = fork if commit == head_commit(base.state) else commit
        before, after = await _list_changes(git, stored, start, end)
        after, refused, links = await _check(git, stored, before, after)

        wanted = differing(before, after)
        plain = [path for path in wanted if path in (base.plain_blobs or ())]
        old = await write_tree(git, start, plain, before) if plain else start
        new = await write_tree(git, old, wanted, after)
        paths = split_paths(await git("diff-tree", "-r", "-z", "--name-only", "--no-renames", old, new))
        refused |= dict.fromkeys(set(wanted) - set(paths), "git does not accept that path")
        # The patch's size limit allows for a sign on each line, and for the content that is removed.
        room = MIB + sum(3 * (before[p].size if p in before else 0) + 8 * len(p) + 512 for p in paths)
        patch = await patch_between(git, old, new, limit=room + 3 * stored.most_mb * MIB)
        left_out = await _left_out_of_merges(git, stored, branch, paths)
        left_out += [f"{one_line(path)}: {reason}" for path, reason in sorted(refused.items())]
    except (GitFailed, OSError) as error:
        raise WorkflowError(ErrorCode.STORE_FAILED, f"cannot work out the run's changes: {error}") from None

    sensitive = await anyio.to_thread.run_sync(sensitive_among, paths, links)
    rest = _apart_from_files(stored, branch)
    changes = Changes(
        patch=patch,
        files=tuple(map(well_formed, paths)),
        branches=rest.branches,
        sensitive=tuple(map(well_formed, sensitive)),
        left_out=(*rest.left_out, *left_out),
        ignored=rest.ignored,
    )
    return Comparison(base, git, commit, start, before, after, paths, changes)


async def _list_changes(git: Git, stored: StoredFiles, start: str, end: str) -> tuple[Listing, Listing]:
    """Return a `Comparison`'s `before`, and the same with the run's changes. What `setup` wrote is not among those."""
    whole = await read_tree(git, start)

    async def differences(old: str, new: str) -> tuple[Listing, Listing]:
        # The listing is limited, since a few trees that refer to one another can describe a huge number of paths.
        await read_tree(git, new, limit=_LISTING_GROWTH + 4 * len(whole))
        return await changed_entries(git, old, new)

    async def plain(listing: Listing, removed: Sequence[str] = ()) -> Listing:
        return await with_sizes(git, as_plain(listing, stored.base.plain_blobs or {}, removed))

    old, new = await differences(start, end)
    changed = old.keys() | new.keys()
    before = await plain(await anyio.to_thread.run_sync(_surroundings, whole, changed))
    after = replacing(before, changed, await plain(new, sorted(old.keys() - new.keys())))
    if "setup:." in stored.state:
        sides = await differences(stored.base.state["files:."], stored.state["setup:."])
        given, prepared = [await plain({path: side[path] for path in changed & side.keys()}) for side in sides]
        for path in given.keys() | prepared.keys():
            last = after.pop(path, None)
            if last == prepared.get(path):
                last = before.get(path)
            else:
                last = await without_change(git, given.get(path), prepared.get(path), last)
            if last is not None:
                after[path] = last
    return before, after


def _surroundings(tree: bytes, changed: set[str]) -> Listing:
    """Return what the checks need of a tree: its links, and its files at, above and below the `changed` paths."""
    folders = {folder for path in changed if is_ordinary_path(path) for folder in folders_of(path)}
    return {
        path: entry
        for path, entry in entries_of(tree)
        if entry.mode == LINK or path in changed or path in folders or not changed.isdisjoint(folders_of(path))
    }


async def _check(
    git: Git, stored: StoredFiles, before: Listing, after: Listing
) -> tuple[Listing, dict[str, str], dict[str, str]]:
    """Return `after` without the changes that are refused, the reason for each of those, and the links' targets."""
    absent = stored.base.trees.get("absent")
    unseen = await list_tree(git, absent, only=set(differing(before, after))) if absent else {}
    refused = {path: "it is encrypted, or is not in your checkout" for path in unseen if path in after}
    after = replacing(after, unseen, before)
    refused |= await anyio.to_thread.run_sync(_refusals, before, after, stored.most_mb)
    after = replacing(after, refused, before)

    # A file that took the place of a folder would delete what has to stay there.
    folders = {folder for path in after for folder in folders_of(path)}
    refused |= dict.fromkeys(folders & after.keys(), "a folder of that name has files that stay")
    old_links, links = await _links(git, before), await _links(git, replacing(after, refused, before))
    for path in await anyio.to_thread.run_sync(links_leading_out, old_links, links):
        refused[path] = "a link that leads out of the folder"
    return replacing(after, refused, before), refused, links


def _refusals(before: Listing, after: Listing, most_mb: int) -> dict[str, str]:
    refused, room, links = {}, most_mb * MIB, 0
    for path in sorted(differing(before, after), key=lambda path: (after[path].size if path in after else 0, path)):
        entry = after.get(path)
        if any(side[path].mode not in _FILES for side in (before, after) if path in side):
            refused[path] = "a submodule"
        elif path in before and before[path].size < 0:
            refused[path] = "your partial clone lacks its earlier content"
        elif entry is None:
            continue
        elif entry.size < 0:
            refused[path] = "its content is missing, or is not a file's"
        elif not is_ordinary_path(path) or any(folder in after for folder in folders_of(path)):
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
    links = {path: entry for path, entry in listing.items() if entry.mode == LINK and entry.size >= 0}
    if not links:
        return {}
    output = await git("cat-file", "--batch=", stdin="".join(f"{entry.oid}\n" for entry in links.values()).encode())
    targets, at = {}, 1
    for path, entry in links.items():
        # The operating system ends a link's target at its first NUL.
        targets[path] = os.fsdecode(output[at : at + entry.size]).partition("\0")[0]
        at += entry.size + 2
    return targets
