"""Putting a run's changes into the user's checkout, or on a new branch. Either all of them arrive, or none."""

import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from flowcage.project.git import GitFailed
from flowcage.seam.cleanup import uninterrupted
from flowcage.seam.errors import ErrorCode, WorkflowError
from flowcage.seam.limits import MIB
from flowcage.seam.temporary import scratch_folder, temporary_folder
from flowcage.seam.text import one_line
from flowcage.workspace.blobs import OVERLOOKING_FLAGS, head_commit
from flowcage.workspace.changes import Comparison
from flowcage.workspace.filters import Filter, as_plain, filters_of, store_cleaned, without_filters
from flowcage.workspace.git import IDENTITY, Git, join_paths, some, split_paths
from flowcage.workspace.merge import Conflict, merge_file, without_change
from flowcage.workspace.path_checks import is_ordinary_path
from flowcage.workspace.selection import repository_prefix, secrets_among
from flowcage.workspace.trees import (
    LINK,
    REGULAR,
    SUBMODULE,
    Entry,
    Listing,
    changed_entries,
    differing,
    list_tree,
    patch_between,
    with_sizes,
    write_tree,
)

_MERGE_A_BRANCH = "Put them on a branch with --branch NAME, commit your own changes, and merge the branch"
_MERGE_BY_HAND = "Undo your own changes to those files, or merge the patch of `flowcage diff` by hand"


class NotApplied(WorkflowError):
    def __init__(self, reason: str) -> None:
        super().__init__(ErrorCode.INVALID_ARGUMENT, f"nothing was applied: {reason}")


class Uncommitted(NamedTuple):
    """The paths that were uncommitted when the run began."""

    on_the_branch: list[str]
    secrets: list[str]


async def undone_work(comparison: Comparison) -> list[str]:
    """List the files whose uncommitted changes the run reverted, as `git stash` and `git clean` do."""
    if comparison.commit is None:
        return []
    before, after = comparison.before, comparison.after
    base = comparison.base
    committed, given = await changed_entries(comparison.git, head_commit(base.state), base.state["files:."])
    uncommitted = (committed.keys() | given.keys()).intersection(comparison.paths)
    committed = {path: committed[path] for path in uncommitted & committed.keys()}
    committed = await with_sizes(comparison.git, as_plain(committed, base.plain_blobs or {}))
    renamed = {after[path].oid for path in comparison.paths if path in after}
    return [
        path
        for path in sorted(uncommitted)
        if path in before and before[path].oid not in renamed and after.get(path) == committed.get(path)
    ]


async def apply_to_folder(comparison: Comparison, folder: Path) -> bool:
    """Merge the changes into the folder's files, leaving the index alone. Returns False if they were already there."""
    if not folder.is_dir():
        raise NotApplied(f"{folder} is not a folder; if the checkout has moved, name it with --to")
    with temporary_folder(scratch_folder()) as scratch:
        try:
            return await uninterrupted(_apply(comparison, folder.resolve(), scratch))
        except (GitFailed, OSError) as error:
            raise NotApplied(str(error)) from None


async def _apply(comparison: Comparison, folder: Path, scratch: Path) -> bool:
    # The user's own repository knows about line endings.
    prefix = await repository_prefix(folder)
    if prefix is None:
        git = await Git.outside_repository(folder, scratch / "git", comparison.base.object_format)
    else:
        git = (await Git.at_top(folder)).offline()
    filters = await _filters(comparison, git, prefix or "", comparison.paths)
    if cleaned := await _taken_from_history(comparison, git, prefix or "", filters):
        raise NotApplied(
            f"the run took {some(cleaned)} from another commit, as your git filter stores them, and not as they should "
            "be in a checkout. Put the changes on a branch with --branch NAME, and merge that"
        )
    git = without_filters(git, filters.values())
    current = await _current_files(comparison, folder, git, prefix or "", scratch)
    command = ("-c", "apply.ignoreWhitespace=no", "apply", "--whitespace=nowarn", f"--directory={prefix or ''}")
    try:
        # This patch is made for the files as they are now, so git need not search for the place of any change.
        patch = await _merged_patch(comparison, current)
        if not patch:
            return False
        await git(*command, "--check", stdin=patch)
    except (Conflict, GitFailed) as conflict:
        can_branch = prefix is not None and comparison.commit is not None
        fix = _MERGE_A_BRANCH if can_branch else _MERGE_BY_HAND
        new_in_folder = current.keys() - comparison.before
        if in_the_way := sorted(new_in_folder.intersection(differing(current, comparison.after))):
            fix = f"The run made files of the same name as yours, so first move yours aside: {some(in_the_way)}"
        raise NotApplied(f"the changes conflict with what is in {folder} now ({conflict}). {fix}") from None

    backup = _Backup(folder, comparison.paths, scratch / "backup")
    try:
        await git(*command, stdin=patch)
        # A link may escape through an ignored link, or through names that differ in case. Only the folder shows that.
        links = [path for path in comparison.paths if path in comparison.after and comparison.after[path].mode == LINK]
        if escaping := [path for path in links if not _stays_inside(folder, path)]:
            raise NotApplied(f"these links would lead out of {folder}: {some(escaping)}")
    except BaseException:
        backup.restore()
        raise
    return True


async def _filters(comparison: Comparison, git: Git, prefix: str, paths: list[str]) -> dict[str, Filter]:
    """Return the user's filter for each of `paths` that has one, and that the run saw as plain content."""
    if comparison.base.plain_blobs is None:
        return {}
    found = await filters_of(git, [prefix + path for path in paths])
    return {path.removeprefix(prefix): used for path, used in found.items() if used.commands}


async def _taken_from_history(comparison: Comparison, git: Git, prefix: str, filters: dict[str, Filter]) -> list[str]:
    """List the filtered files that the run checked out from a commit whose plain content it was not given."""
    files = {path: comparison.after[path] for path in comparison.paths if path in filters and path in comparison.after}
    plain = {oid for blobs in (comparison.base.plain_blobs or {}).values() for oid in blobs.values()}
    return [
        path
        for path, entry in (await with_sizes(git, files)).items()
        if entry.size > 0
        and entry.oid not in plain
        and filters[path].changes_on_checkout
        and await git.optional(
            "log", "--all", "-1", "--format=%H", f"--find-object={entry.oid}", "--", f":(literal){prefix}{path}"
        )
    ]


async def _current_files(comparison: Comparison, folder: Path, git: Git, prefix: str, scratch: Path) -> Listing:
    """List the changed paths as the folder has them now, and copy their content into the temporary repository."""
    git = git.with_index(scratch / "index").with_env(GIT_OBJECT_DIRECTORY=comparison.git.folder / "objects")
    present = [path for path in comparison.paths if _is_file(folder / path)]
    # If the file system cannot tell a file's mode or its line endings, git keeps those of the index.
    await write_tree(git, await git.text("mktree"), present, comparison.after | comparison.before, prefix)
    named = join_paths([prefix + path for path in present])
    await git("-c", "core.safecrlf=false", "update-index", "--add", "-z", "--stdin", stdin=named)
    listing = await with_sizes(comparison.git, await list_tree(comparison.git, await git.text("write-tree")))
    return {path.removeprefix(prefix): entry for path, entry in listing.items()}


async def _merged_patch(comparison: Comparison, current: Listing) -> bytes:
    """Return a patch of the run's changes that `current` lacks. Raises `Conflict`, naming the paths that conflict."""
    git, merged, conflicts = comparison.git, {}, []
    for path in comparison.paths:
        try:
            entry = await merge_file(git, comparison.before.get(path), current.get(path), comparison.after.get(path))
        except Conflict:
            conflicts.append(path)
            continue
        if entry is not None:
            merged[path] = entry
    if conflicts:
        raise Conflict(f"also changed there: {some(conflicts)}")
    old, new = [await write_tree(git, comparison.start, comparison.paths, side) for side in (current, merged)]
    room = MIB + 2 * len(comparison.changes.patch) + 3 * sum(entry.size for entry in current.values())
    return await patch_between(git, old, new, limit=room)


def _is_folder(path: Path) -> bool:
    return os.path.isdir(path) and Path(os.path.realpath(path)) == path  # noqa: PTH112


def _is_file(path: Path) -> bool:
    """Whether it is a file or a link, and is not reached through a link."""
    return _is_folder(path.parent) and os.path.lexists(path) and not _is_folder(path)


def _stays_inside(folder: Path, path: str) -> bool:
    target = Path(os.path.realpath(folder / path))
    return target == folder or (target.is_relative_to(folder) and is_ordinary_path(str(target.relative_to(folder))))


class _Backup:
    """Copies of the files that a patch changes, since a full disk or a locked folder can stop git halfway."""

    def __init__(self, folder: Path, paths: list[str], place: Path) -> None:
        place.mkdir()
        self._paths = [folder / path for path in paths]
        self._copies = {path: place / str(at) for at, path in enumerate(self._paths) if _is_file(path)}
        self._new_folders = {parent for path in self._paths for parent in path.parents if not _is_folder(parent)}
        for path, copy in self._copies.items():
            shutil.copy2(path, copy, follow_symlinks=False)

    def restore(self) -> None:
        for path in self._paths:
            with suppress(OSError):
                if _is_file(path):
                    path.unlink()
        for folder in sorted(self._new_folders, reverse=True):
            with suppress(OSError):
                if _is_folder(folder):
                    folder.rmdir()
        for path, copy in self._copies.items():
            if not os.path.lexists(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(copy, path, follow_symlinks=False)


async def apply_to_branch(comparison: Comparison, folder: Path, branch: str, message: str) -> Uncommitted:
    """Commit the files that the run ended with to a new branch. The checkout is not touched.

    What was uncommitted when the run began gets a commit of its own first.
    """
    with temporary_folder(scratch_folder()) as scratch:
        try:
            return await _commit(comparison, folder, branch, message, scratch)
        except GitFailed as error:
            raise NotApplied(str(error)) from None


async def _commit(comparison: Comparison, folder: Path, branch: str, message: str, scratch: Path) -> Uncommitted:
    parent = comparison.commit
    prefix = await repository_prefix(folder) if folder.is_dir() else None
    if prefix is None or parent is None:
        raise NotApplied(f"--branch needs a repository that had a commit when the run began, which {folder} is not")
    git = (await Git.at_top(folder)).offline().with_index(scratch / "index")
    ref = f"refs/heads/{branch}"
    if await git.optional("check-ref-format", "--branch", branch) != branch:
        raise NotApplied(f"{one_line(branch)!r} is not a name for a branch")
    if await git.optional("rev-parse", "-q", "--verify", ref):
        raise NotApplied(f"the branch {branch} exists; name a new one")
    if not await git.optional("rev-parse", "-q", "--verify", f"{parent}^{{commit}}"):
        raise NotApplied(f"the repository no longer has the commit {parent[:12]}, where the run began")
    if await git.optional("var", "GIT_COMMITTER_IDENT") is None:
        git = git.with_env(**IDENTITY)
    start = await _committed_files(git, parent, prefix)
    given = await list_tree(comparison.git, comparison.start)
    # What the user told git to overlook stays off the branch.
    trees = [comparison.base.trees[flag] for flag in OVERLOOKING_FLAGS if flag in comparison.base.trees]
    local = {path for tree in trees for path in await list_tree(comparison.git, tree)}
    uncommitted = [path for path in differing(start, given) if path not in local]
    # The stored files of an older run may include untracked secrets, which must not reach a branch.
    tracked = {*start, *split_paths(await Git(folder)("ls-files", "-z"))}
    secrets = await secrets_among(folder.resolve(), [path for path in uncommitted if path not in tracked])
    uncommitted = [path for path in uncommitted if path not in secrets]

    # The base has the plain content of what was uncommitted, so a filter such as Git LFS can store it again.
    first = as_plain({path: given[path] for path in uncommitted if path in given}, comparison.base.plain_blobs or {})
    last = {path: comparison.after[path] for path in comparison.paths if path in comparison.after}
    filters = await _filters(comparison, git, prefix, [*first, *last])
    for path in (local & last.keys() & start.keys()) - filters.keys():
        last[path] = await _without_local_change(comparison, git, path, start[path])
    filtered = filters.keys() - set(await _taken_from_history(comparison, git, prefix, filters))
    steps = [
        ("Uncommitted changes that the run began with", uncommitted, first, {p for p in first if first[p] != given[p]}),
        (message, comparison.paths, last, filtered),
    ]
    for subject, paths, files, plain in steps:
        if paths:
            tree = await write_tree(git, parent, paths, await _store(comparison, git, prefix, files, plain), prefix)
            parent = await git.text("commit-tree", "-p", parent, "-m", subject, tree)
    await git("update-ref", ref, parent, "")
    return Uncommitted(uncommitted, sorted(secrets))


async def _without_local_change(comparison: Comparison, users: Git, path: str, committed: Entry) -> Entry:
    """Return the run's version of a file that git overlooks, without the user's own change to it if that can be."""
    if committed.mode not in REGULAR:
        return comparison.after[path]
    content = await users("cat-file", "blob", committed.oid)
    await comparison.git("hash-object", "-w", "--stdin", stdin=content)
    old, last = committed._replace(size=len(content)), comparison.after[path]
    return await without_change(comparison.git, old, comparison.before.get(path), last) or last


async def _store(comparison: Comparison, users: Git, prefix: str, files: Listing, plain: set[str]) -> Listing:
    """Put `files` into the user's repository, the `plain` ones through their filters.

    Only the content of files enters it: no tree or commit that the run made.
    """
    cleaned = {
        path: entry._replace(oid=await store_cleaned(comparison.git, entry.oid, users, prefix + path))
        for path, entry in files.items()
        if path in plain and entry.mode in REGULAR
    }
    blobs = {entry.oid for path, entry in files.items() if entry.mode != SUBMODULE and path not in cleaned}
    pack = await comparison.git("pack-objects", "-q", "--stdout", stdin="".join(f"{oid}\n" for oid in blobs).encode())
    await users("unpack-objects", "-q", stdin=pack)
    return files | cleaned


async def _committed_files(git: Git, commit: str, prefix: str) -> Listing:
    tree = await git.optional("rev-parse", "-q", "--verify", f"{commit}:{prefix}")
    return {} if tree is None else await list_tree(git, tree)
