"""Putting a run's changes into the user's checkout, or on a new branch. Either all of them arrive, or none."""

import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from flowcage.project.git import GitFailed
from flowcage.seam.cleanup import uninterrupted
from flowcage.seam.errors import ErrorCode, WorkflowError
from flowcage.seam.text import one_line
from flowcage.workspace.capture import repository_prefix
from flowcage.workspace.changes import LINK, Comparison, index_entries
from flowcage.workspace.checks import is_ordinary_path
from flowcage.workspace.git import IDENTITY, Git, some

_MERGE_BY_HAND = "Undo your own changes to those files, or merge the patch of `flowcage diff` by hand"


class NotApplied(WorkflowError):
    def __init__(self, reason: str) -> None:
        super().__init__(ErrorCode.INVALID_ARGUMENT, f"nothing was applied: {reason}")


async def apply_to_folder(comparison: Comparison, folder: Path) -> bool:
    """Change the files, and not the index. False if they had the changes already."""
    if not folder.is_dir():
        raise NotApplied(f"{folder} is not a folder; if the checkout has moved, name it with --to")
    with tempfile.TemporaryDirectory(prefix="flowcage-") as scratch:
        try:
            return await uninterrupted(_apply(comparison, folder.resolve(), Path(scratch)))
        except (GitFailed, OSError) as error:
            raise NotApplied(str(error)) from None


async def _apply(comparison: Comparison, folder: Path, scratch: Path) -> bool:
    patch = comparison.changes.patch
    # The user's own repository knows about line endings and filters.
    if (prefix := await repository_prefix(folder)) is None:
        git = await Git.outside_repository(folder, scratch / "git", comparison.base.object_format)
    else:
        git = await Git.at_top(folder)
    command = ("-c", "apply.ignoreWhitespace=no", "apply", "--whitespace=nowarn", f"--directory={prefix or ''}")
    try:
        await git(*command, "--check", stdin=patch)
    except GitFailed as conflict:
        with suppress(GitFailed):
            await git(*command, "--check", "--reverse", stdin=patch)
            return False
        can_branch = prefix is not None and comparison.base.commit is not None
        fix = "Put them on a branch with --branch NAME, and merge that" if can_branch else _MERGE_BY_HAND
        raise NotApplied(f"the changes conflict with what is in {folder} now ({conflict}). {fix}") from None
    backup = _Backup(folder, comparison.paths, scratch / "backup")
    try:
        await git(*command, stdin=patch)
        # Only the real folder can show a way out through an ignored link, or through names that differ in case.
        links = [path for path in comparison.paths if path in comparison.after and comparison.after[path].mode == LINK]
        if escaping := [path for path in links if not _stays_inside(folder, path)]:
            raise NotApplied(f"these links would lead out of {folder}: {some(escaping)}")
    except BaseException:
        backup.restore()
        raise
    return True


def _stays_inside(folder: Path, path: str) -> bool:
    target = Path(os.path.realpath(folder / path))
    return target == folder or (target.is_relative_to(folder) and is_ordinary_path(str(target.relative_to(folder))))


class _Backup:
    """git checks a whole patch first, but a full disk or a locked folder can still stop it halfway."""

    def __init__(self, folder: Path, paths: list[str], place: Path) -> None:
        place.mkdir()
        self._paths = [folder / path for path in paths]
        self._copies = {path: place / str(at) for at, path in enumerate(self._paths) if self._is_file(path)}
        self._new_folders = {parent for path in self._paths for parent in path.parents if not self._is_folder(parent)}
        for path, copy in self._copies.items():
            shutil.copy2(path, copy, follow_symlinks=False)

    @staticmethod
    def _is_folder(path: Path) -> bool:
        return os.path.isdir(path) and Path(os.path.realpath(path)) == path  # noqa: PTH112

    def _is_file(self, path: Path) -> bool:
        """Or a link; and not one that is reached through a link."""
        return self._is_folder(path.parent) and os.path.lexists(path) and not self._is_folder(path)

    def restore(self) -> None:
        for path in self._paths:
            with suppress(OSError):
                if self._is_file(path):
                    path.unlink()
        for folder in sorted(self._new_folders, reverse=True):
            with suppress(OSError):
                if self._is_folder(folder):
                    folder.rmdir()
        for path, copy in self._copies.items():
            if not os.path.lexists(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(copy, path, follow_symlinks=False)


async def apply_to_branch(comparison: Comparison, folder: Path, branch: str, message: str) -> None:
    """Commit the changes to a new branch, on top of the commit that the run began with. The checkout is not touched."""
    with tempfile.TemporaryDirectory(prefix="flowcage-") as scratch:
        try:
            await _commit(comparison, folder, branch, message, Path(scratch))
        except GitFailed as error:
            raise NotApplied(str(error)) from None


async def _commit(comparison: Comparison, folder: Path, branch: str, message: str, scratch: Path) -> None:
    parent = comparison.base.commit
    if not folder.is_dir() or (prefix := await repository_prefix(folder)) is None or parent is None:
        raise NotApplied(f"--branch needs a repository that had a commit when the run began, which {folder} is not")
    git = (await Git.at_top(folder)).with_env(GIT_INDEX_FILE=scratch / "index")
    ref = f"refs/heads/{branch}"
    if await git.optional("check-ref-format", "--branch", branch) != branch:
        raise NotApplied(f"{one_line(branch)!r} is not a name for a branch")
    if await git.optional("rev-parse", "-q", "--verify", ref):
        raise NotApplied(f"the branch {branch} exists; name a new one")
    if not await git.optional("rev-parse", "-q", "--verify", f"{parent}^{{commit}}"):
        raise NotApplied(f"the repository no longer has the commit {parent[:12]}, where the run began")
    if await git.optional("var", "GIT_COMMITTER_IDENT") is None:
        git = git.with_env(**IDENTITY)
    # Only the content of files enters the user's repository: no tree or commit that the run made.
    sides = (comparison.before, comparison.after)
    blobs = {side[path].oid for side in sides for path in comparison.paths if path in side}
    pack = await comparison.git("pack-objects", "-q", "--stdout", stdin="".join(f"{oid}\n" for oid in blobs).encode())
    await git("unpack-objects", "-q", stdin=pack)
    await git("read-tree", parent)
    tree = await git.text("write-tree")
    for side, subject in zip(sides, ("Uncommitted changes that the run began with", message), strict=True):
        await git("update-index", "-z", "--index-info", stdin=index_entries(comparison.paths, side, len(tree), prefix))
        previous, tree = tree, await git.text("write-tree")
        if tree != previous:
            parent = await git.text("commit-tree", "-p", parent, "-m", subject, tree)
    await git("update-ref", ref, parent, "")
