"""Recording the files of the user's checkout as git trees, through a temporary index."""

import heapq
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

import anyio

from flowcage.project.git import GitFailed
from flowcage.seam.errors import ErrorCode, WorkflowError
from flowcage.seam.limits import MIB
from flowcage.seam.workspace import Workspace
from flowcage.workspace.blobs import PlainBlobs
from flowcage.workspace.filters import Filter, encrypted_among, filters_of, find_plain_blobs
from flowcage.workspace.git import Git, each_path, join_paths, some, split_paths
from flowcage.workspace.overlooked import find_overlooked, set_flag
from flowcage.workspace.selection import secrets_among
from flowcage.workspace.submodules import checked_out_submodules, submodule_files
from flowcage.workspace.trees import REGULAR, Listing, entries_of, list_tree, read_tree

_MOST_LANDMARKS = 100
_LFS_POINTER = b"version https://git-lfs"


@dataclass
class CheckoutFiles:
    """`tree` is the state's `files:.`. The rest are fields of `Base`."""

    tree: str = ""
    trees: dict[str, str] = field(default_factory=dict)
    plain_blobs: PlainBlobs = field(default_factory=dict)
    submodules: list[str] = field(default_factory=list)
    landmarks: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


async def record_files(git: Git, settings: Workspace, prefix: str, earlier: list[str], scratch: Path) -> CheckoutFiles:
    """`prefix` is the folder's path in its repository, and `earlier` names its committed and staged trees."""
    return await _Recorder(git, settings, scratch).record(prefix, earlier)


@dataclass
class _Recorder:
    git: Git
    settings: Workspace
    scratch: Path
    found: CheckoutFiles = field(default_factory=CheckoutFiles)

    async def record(self, prefix: str, earlier: list[str]) -> CheckoutFiles:
        git, found = self.git, self.found
        index = await git("ls-files", "-z", "-v", "--stage")
        untracked = split_paths(await git("ls-files", "-z", "--others", "--exclude-standard"))
        filters = await filters_of(git, chain((entry.partition("\t")[2] for entry in each_path(index)), untracked))
        encrypted = await encrypted_among(git, filters)
        self._warn("files that a git filter encrypts, or takes secrets out of, are not in the workspace", encrypted)
        special = await self._follow_flags(index, encrypted)
        await self._add_changes(untracked, encrypted)

        found.tree = await git.text("write-tree", "--missing-ok")
        if prefix:
            found.tree = await git.optional("rev-parse", f"{found.tree}:{prefix}") or await git.text("mktree")
        whole = await read_tree(git, found.tree)
        for name, paths in special.items():
            if paths:
                found.trees[name] = await self._part_of(whole, paths)
        shown = (path for path, _ in entries_of(whole) if "/." not in f"/{path}" and path not in special["absent"])
        found.landmarks = await anyio.to_thread.run_sync(_shallowest, shown)
        await self._add_plain_content({p: f for p, f in filters.items() if p not in special["absent"]}, earlier)
        await self._add_submodules(index)
        return found

    def _warn(self, what: str, paths: Iterable[str], advice: str = "") -> None:
        if names := sorted(paths):
            self.found.warnings.append(f"{what}: {some(names)}{advice}")

    async def _follow_flags(self, index: bytes, encrypted: set[str]) -> dict[str, set[str]]:
        """Make git overlook just what is to stay as it is staged. Returns the paths for `Base.trees`."""
        git = self.git
        flagged = await find_overlooked(git, index)
        present = [*flagged.skip_worktree, *flagged.assume_unchanged]
        await set_flag(git, "no-skip-worktree", present)
        await set_flag(git, "no-assume-unchanged", present)
        merged = (entry.partition("\t")[2] for entry in each_path(index) if entry[0] not in "Mm") if encrypted else ()
        await set_flag(git, "skip-worktree", [*flagged.absent, *flagged.secrets, *encrypted.intersection(merged)])
        secrets = set(flagged.secrets)
        self._warn("local changes that git overlooks, and that look like secrets, are not in the workspace", secrets)
        special = {"skip-worktree": set(flagged.skip_worktree), "assume-unchanged": set(flagged.assume_unchanged)}
        # In a sparse checkout, git does not overlook a file that is there.
        if (
            flagged.skip_worktree
            and await Git(git.folder).optional("config", "--bool", "core.sparseCheckout") == "true"
        ):
            special["skip-worktree"] = set()
        return {name: paths - encrypted for name, paths in special.items()} | {"absent": {*flagged.absent, *encrypted}}

    async def _add_changes(self, untracked: list[str], encrypted: set[str]) -> None:
        git = self.git
        changed = [*untracked, *split_paths(await git("ls-files", "-z", "--modified"))]
        secrets = await secrets_among(git.folder, untracked)
        self._warn(
            "untracked files that look like secrets are not in the workspace",
            secrets,
            "; `git add` one that the run should have",
        )
        # Run stores are left out, since they hold other runs' prompts and files. Each has a `-locks` folder beside it.
        stores = [path for path in changed if (git.folder / f"{path}-locks").is_dir()]
        private = {path for path in changed for store in stores if path == store or path.startswith(f"{store}-")}
        private |= secrets | encrypted.intersection(untracked)
        changed = [path for path in changed if path not in private]
        if not changed:
            return
        await self._check_size(changed)
        nested = [path for path in changed if path.endswith("/")]
        pathspecs = [".", *(f":(exclude,literal){path}" for path in (*nested, *private))]
        await git(
            *("-c", "core.safecrlf=false", "add", "-A", "--pathspec-from-file=-", "--pathspec-file-nul"),
            stdin=join_paths(pathspecs),
        )
        self._warn("repositories inside the folder are not in the workspace", nested)

    async def _check_size(self, paths: list[str]) -> None:
        """This comes first, since git could spend minutes adding the files."""
        if await anyio.to_thread.run_sync(_total_size, self.git.folder, paths) > self.settings.disk_mb * MIB:
            raise WorkflowError(
                ErrorCode.SIZE_LIMIT,
                f"the files of {self.git.folder} do not fit in the workspace's disk_mb ({self.settings.disk_mb}): "
                "have git ignore large files, or raise that limit",
            )

    async def _part_of(self, tree: bytes, paths: set[str]) -> str:
        git = self.git.with_index(self.scratch / "part")
        await git("read-tree", "--empty")
        entries = (f"{entry.mode} {entry.oid}\t{path}" for path, entry in entries_of(tree) if path in paths)
        await git("update-index", "-z", "--index-info", stdin=await anyio.to_thread.run_sync(join_paths, entries))
        return await git.text("write-tree", "--missing-ok")

    async def _add_plain_content(self, filters: dict[str, Filter], earlier: list[str]) -> None:
        git = self.git
        large = [path for path, used in filters.items() if used.name == "lfs"]
        pointers = await anyio.to_thread.run_sync(_lfs_pointers, git.folder, large)
        self._warn("files in Git LFS are only pointers in your checkout", pointers, "; `git lfs pull` gets them")
        paths = {path for path, used in filters.items() if used.commands}
        if not paths:
            return
        files = await list_tree(git, self.found.tree, only=paths)
        # A file whose local content is withheld is not among them.
        flags = each_path(await git("ls-files", "-z", "-t"))
        withheld = {entry[2:] for entry in flags if entry[0] == "S"}
        shown = [path for path, entry in files.items() if entry.mode in REGULAR and path not in withheld]
        plain = await list_tree(git, await self._as_they_are(shown))
        versions: list[Listing] = []
        for tree in earlier:
            with suppress(GitFailed):
                versions.append(await list_tree(git, tree, only=paths))
        self.found.plain_blobs = await find_plain_blobs(git, files, plain, versions)

    async def _add_submodules(self, index: bytes) -> None:
        self.found.submodules = await checked_out_submodules(self.git.folder, index)
        if self.found.submodules:
            visible, withheld = await submodule_files(self.git.folder, self.found.submodules)
            self.found.trees["submodules"] = await self._as_they_are(visible)
            self._warn("files of submodules that are encrypted or look like secrets are not in the workspace", withheld)

    async def _as_they_are(self, paths: list[str]) -> str:
        """Write a tree of the files at `paths`, with no filter or other conversion."""
        folder, place = self.git.folder, self.scratch / "unfiltered"
        files = await anyio.to_thread.run_sync(_files_among, folder, paths)
        await self._check_size(files)
        git = await Git.outside_repository(folder, place, "sha1" if len(self.found.tree) == 40 else "sha256")
        git = git.with_index(place / "index").with_settings("core.looseCompression=1")
        git = git.with_env(GIT_OBJECT_DIRECTORY=await self.git.text("rev-parse", "--git-path", "objects"))
        (place / "info").mkdir(exist_ok=True)
        (place / "info/attributes").write_text("* -text -filter -ident !working-tree-encoding\n")
        await git("read-tree", "--empty")
        await git("update-index", "--add", "-z", "--stdin", stdin=join_paths(files))
        return await git.text("write-tree")


def _shallowest(paths: Iterator[str]) -> list[str]:
    return heapq.nsmallest(_MOST_LANDMARKS, paths, key=lambda path: path.count("/"))


def _files_among(folder: Path, paths: list[str]) -> list[str]:
    """Return those that are a file or a link, and are not reached through a link."""
    files = []
    for path in paths:
        with suppress(OSError):
            mode, parent = (folder / path).lstat().st_mode, (folder / path).parent
            if (stat.S_ISREG(mode) or stat.S_ISLNK(mode)) and os.path.realpath(parent) == str(parent):
                files.append(path)
    return files


def _lfs_pointers(folder: Path, paths: list[str]) -> list[str]:
    pointers = []
    for path in paths:
        with suppress(OSError):
            if stat.S_ISREG((folder / path).lstat().st_mode):
                with (folder / path).open("rb") as file:
                    pointers += [path] * (file.read(len(_LFS_POINTER)) == _LFS_POINTER)
    return pointers


def _total_size(folder: Path, paths: list[str]) -> int:
    total = 0
    for path in paths:
        with suppress(OSError):
            total += (folder / path).lstat().st_size
    return total
