"""The files of checked-out submodules. A run can read them, but they are in none of its trees, and so in no patch."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from flowcage.workspace.filters import encrypted_among, filters_of
from flowcage.workspace.git import Git, split_paths
from flowcage.workspace.overlooked import find_overlooked
from flowcage.workspace.selection import repository_prefix, secrets_among

_SUBMODULE = re.compile(rb"(?:^|(?<=\0)). 160000 \w+ \d\t([^\0]*)")


class SubmoduleFiles(NamedTuple):
    visible: list[str]
    withheld: list[str]
    """Encrypted files, and local ones that look like secrets."""


async def checked_out_submodules(folder: Path, index: bytes) -> list[str]:
    """`index` is the output of `ls-files -z -v --stage`."""
    paths = sorted({os.fsdecode(path) for path in _SUBMODULE.findall(index)})
    return [
        path
        for path in paths
        if os.path.realpath(folder / path) == str(folder / path)
        and os.path.lexists(folder / path / ".git")
        and await repository_prefix(folder / path) == ""
    ]


async def submodule_files(folder: Path, submodules: list[str]) -> SubmoduleFiles:
    """List the files of `submodules`, and of theirs, relative to `folder`."""
    found = SubmoduleFiles([], [])
    for submodule in submodules:
        git = Git(folder / submodule).offline()
        index = await git("ls-files", "-z", "-v", "--stage")
        untracked = split_paths(await git("ls-files", "-z", "--others", "--exclude-standard"))
        paths = {*untracked, *(entry.partition("\t")[2] for entry in split_paths(index))}
        withheld = await secrets_among(git.folder, untracked) | set((await find_overlooked(git, index)).secrets)
        withheld |= await encrypted_among(git, await filters_of(git, paths))
        nested = await submodule_files(git.folder, await checked_out_submodules(git.folder, index))
        found.visible.extend(f"{submodule}/{path}" for path in (*(paths - withheld), *nested.visible))
        found.withheld.extend(f"{submodule}/{path}" for path in (*withheld, *nested.withheld))
    return found
