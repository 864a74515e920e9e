"""Tracked files that the user's git overlooks: by a sparse checkout, skip-worktree or assume-unchanged."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import anyio

from flowcage.project.git import GitFailed
from flowcage.project.secret_files import PASSWORD, is_secret
from flowcage.seam.limits import MIB
from flowcage.workspace.git import Git, join_paths
from flowcage.workspace.trees import REGULAR, SUBMODULE

_FLAGGED = re.compile(rb"(?:^|(?<=\0))([Ssh]) (\d+) (\w+) 0\t([^\0]*)")


@dataclass
class Overlooked:
    absent: list[str] = field(default_factory=list)
    skip_worktree: list[str] = field(default_factory=list)
    assume_unchanged: list[str] = field(default_factory=list)
    secrets: list[str] = field(default_factory=list)
    """Those whose local content looks like a secret. They are in no other list."""


async def find_overlooked(git: Git, index: bytes) -> Overlooked:
    """`index` is the output of `ls-files -z -v --stage`."""
    found = Overlooked()
    for flag, mode, oid, path in await anyio.to_thread.run_sync(_present, git.folder, index, found.absent):
        if mode in REGULAR and await has_local_secret(git, path, oid):
            found.secrets.append(path)
        else:
            (found.assume_unchanged if flag == "h" else found.skip_worktree).append(path)
    return found


def _present(folder: Path, index: bytes, absent: list[str]) -> list[tuple[str, str, str, str]]:
    present = []
    for entry in _FLAGGED.finditer(index):
        flag, mode, oid, path = map(os.fsdecode, entry.groups())
        if not os.path.lexists(f"{folder}/{path}"):
            absent.append(path)
        elif mode != SUBMODULE:
            present.append((flag, mode, oid, path))
    return present


async def has_local_secret(git: Git, path: str, blob: str) -> bool:
    """Whether the file differs from `blob`, and is named like a secret or has a password that the blob lacks."""
    is_named, suspect = await anyio.to_thread.run_sync(_suspect_lines, git.folder, path)
    if is_named:
        local = await git.optional("hash-object", "--no-filters", "--", path)
        return local != await git.optional("rev-parse", "--verify", blob)
    if suspect:
        with suppress(GitFailed):
            suspect.difference_update((await git.spooled("cat-file", "blob", blob))[:MIB].splitlines())
    return bool(suspect)


def _suspect_lines(folder: Path, path: str) -> tuple[bool, set[bytes]]:
    file = folder / path
    if file.is_symlink() or not file.is_file():
        return False, set()
    with file.open("rb") as opened:
        return is_secret(folder, path), set(filter(PASSWORD.search, opened.read(MIB).splitlines()))


async def set_flag(git: Git, flag: str, paths: list[str]) -> None:
    if paths:
        await git("update-index", f"--{flag}", "-z", "--stdin", stdin=join_paths(paths))
