"""Which of a folder's files a run may see: those that git tracks, and the others unless ignored or plainly secret."""

import os
import re
from pathlib import Path, PurePosixPath

import anyio

from flowcage.project.git import GitFailed, refuse_posing_folder
from flowcage.project.links import repository_of
from flowcage.project.secret_files import is_secret
from flowcage.seam.temporary import temporary_folder
from flowcage.workspace.git import Git, split_paths

# Matches an ignore rule for a name at any depth, such as `*.log`, but not a rule for a path or for everything.
_RULE_BY_NAME = re.compile(rb"^(?=[^\n]*\w)(?:\*\*/)?[^/\n]+/?\r?$", re.MULTILINE)


async def repository_prefix(folder: Path) -> str | None:
    """Return the path of `folder` in its repository ("" at the top), or `None` if it has none or is ignored by it."""
    try:
        facts = await Git(folder).text("rev-parse", "--absolute-git-dir", "--show-prefix")
    except GitFailed as error:
        if "not a git repository" in str(error):
            return None
        raise
    git_folder, _, prefix = facts.partition("\n")
    refuse_posing_folder(folder, git_folder)
    return None if prefix and await Git(folder).optional("check-ignore", str(folder)) else prefix


async def git_for_plain_folder(folder: Path, place: Path) -> Git:
    """Return a `Git` for a folder with no `repository_prefix`.

    If a repository ignores the folder, that repository's ignore rules for names still apply inside it.
    """
    git = await Git.outside_repository(folder, place)
    if top := repository_of(folder):
        above = [parent / ".gitignore" for parent in reversed(folder.parents) if parent.is_relative_to(top)]
        files = [file for file in (top / ".git/info/exclude", *above) if file.is_file() and not file.is_symlink()]
        rules = [rule for file in files for rule in _RULE_BY_NAME.findall(file.read_bytes())]
        (place / "info").mkdir()
        (place / "info/exclude").write_bytes(b"\n".join(rules))
    return git


async def secrets_among(folder: Path, untracked: list[str]) -> set[str]:
    def find() -> set[str]:
        found = set()
        for path in untracked:
            anyio.from_thread.check_cancelled()
            if is_secret(folder, path):
                found.add(path)
        return found

    return await anyio.to_thread.run_sync(find) if untracked else set()


async def visible_files(folder: Path, start: PurePosixPath) -> set[str]:
    """Return the visible files at or under `start`, relative to `folder`. A nested repository adds its own rules.

    Both paths have their links resolved. Raises `GitFailed`, and `WorkflowError` if there is no git.
    """
    steps = [*reversed(start.parents), start][1:]
    asked = next((step for step in steps if os.path.lexists(folder / step / ".git")), start)
    listed = await _list(folder, asked)
    tracked = {entry[2:] for entry in listed if entry[0] != "?"}
    untracked = [entry[2:].removesuffix("/") for entry in listed if entry[0] == "?"]
    found = tracked | set(untracked) - await secrets_among(folder, untracked)

    # git lists a submodule, or any other repository inside, as one entry.
    for nested in await anyio.to_thread.run_sync(_folders_among, folder, found):
        found.remove(nested)
        rest = start.relative_to(nested) if start.is_relative_to(nested) else PurePosixPath()
        if os.path.lexists(folder / nested / ".git"):
            found |= {f"{nested}/{path}" for path in await visible_files(folder / nested, rest)}
    return found if asked == start else {path for path in found if PurePosixPath(path).is_relative_to(start)}


def _folders_among(folder: Path, paths: set[str]) -> list[str]:
    top = f"{folder}/"
    return [path for path in paths if os.path.isdir(top + path) and os.path.realpath(top + path) == top + path]  # noqa: PTH112


async def _list(folder: Path, start: PurePosixPath) -> list[str]:
    """List the files under `start`, each after a letter and a space. The letter is `?` for an untracked file."""
    command = ("ls-files", "-z", "-t", "--cached", "--others", "--exclude-standard", "--", f":(literal){start}")
    if await repository_prefix(folder) is not None:
        return split_paths(await Git(folder)(*command))
    with temporary_folder() as scratch:
        git = await git_for_plain_folder(folder, scratch / "git")
        return split_paths(await git(*command))
