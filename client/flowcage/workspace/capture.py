"""Turning what the user sees in a folder into a run's base. The folder and its repository are only read."""

import heapq
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import anyio

from flowcage.project.git import GitFailed
from flowcage.project.links import refuse_home
from flowcage.seam.errors import ErrorCode, WorkflowError, misconfigured, unavailable
from flowcage.seam.limits import MIB
from flowcage.seam.spool import Spool, scratch_folder
from flowcage.seam.workspace import Workspace
from flowcage.workspace.blobs import Base, State
from flowcage.workspace.git import IDENTITY, Git, TooMuchOutput, join_paths, some, split_paths
from flowcage.workspace.selection import git_for_plain_folder, repository_prefix, secrets_among

# Commit dates are fixed, so that an unchanged folder gives the same base.
_DATE = "2000-01-01T00:00:00Z"


async def capture(settings: Workspace) -> Spool:
    folder = settings.folder.resolve()
    if not folder.is_dir():
        raise misconfigured(f"the workspace {folder} is not a folder")
    refuse_home(folder)
    try:
        with tempfile.TemporaryDirectory(prefix="flowcage-", dir=scratch_folder()) as scratch:
            return await _capture(settings, folder, Path(scratch))
    except TooMuchOutput:
        raise WorkflowError(
            ErrorCode.SIZE_LIMIT,
            f"{folder} is over the workspace's max_repository_mb ({settings.max_repository_mb}): "
            f"have git ignore large files, lower `history` ({settings.history} commits), or raise that limit",
        ) from None
    except (GitFailed, OSError) as error:
        raise unavailable(f"cannot copy {folder} into the workspace: {error}") from None


async def _capture(settings: Workspace, folder: Path, scratch: Path) -> Spool:
    prefix = await repository_prefix(folder)
    if prefix is None:
        git = await git_for_plain_folder(folder, scratch / "git")
        commit = None
    else:
        git = await _read_only(folder, scratch)
        commit = await git.optional("rev-parse", "-q", "--verify", "HEAD")
    # In the middle of a conflict, the index holds no tree.
    staged = await git.optional("write-tree")
    warnings = await _add_files(git, settings)
    files = await git.text("write-tree")
    if prefix:
        files = await git.optional("rev-parse", f"{files}:{prefix}") or await git.text("mktree")
        warnings.append(f"the workspace {folder} is only part of a repository, so it has none of the history")
    shallow: list[str] = []
    if commit is None or prefix:
        dated = git.with_env(**IDENTITY, GIT_AUTHOR_DATE=_DATE, GIT_COMMITTER_DATE=_DATE)
        first = await dated.text("commit-tree", "--no-gpg-sign", "-m", "The folder as the run found it", files)
        state = {"refs/heads/main": first, "head:.": "ref: refs/heads/main", "staged:.": files}
    else:
        state, shallow = await _history(git, commit, settings.history)
        state["staged:."] = staged or files
    state["files:."] = files
    pack = await _pack(git, state, shallow, scratch, settings.max_repository_mb * MIB)
    base = Base(
        folder=str(folder),
        commit=commit,
        object_format="sha1" if len(files) == 40 else "sha256",
        state=state,
        pack_bytes=pack.stat().st_size,
        shallow=shallow,
        warnings=warnings + await _missing_content(git),
        at_own_path=True,
        landmarks=await _landmarks(git, files),
    )
    return await anyio.to_thread.run_sync(base.encode, _pieces(pack, pack.with_suffix(".idx")))


def _pieces(*files: Path) -> Iterator[bytes]:
    for file in files:
        with file.open("rb") as stream:
            while piece := stream.read(MIB):
                yield piece


async def _landmarks(git: Git, tree: str) -> list[str]:
    paths = split_paths(await git("ls-tree", "-r", "-z", "--name-only", tree))
    return heapq.nsmallest(100, (path for path in paths if "/." not in f"/{path}"), key=lambda path: path.count("/"))


async def _pack(git: Git, state: State, shallow: list[str], scratch: Path, limit: int) -> Path:
    wanted = sorted({value for value in state.values() if not value.startswith("ref: ")})
    name = await replace(git, largest_file=limit).text(
        *("-c", "pack.packSizeLimit=0", "-c", "core.fsync=none", "pack-objects", "-q", "--revs"),
        # Do not search for new deltas: that is slow, and its result varies.
        *("--delta-base-offset", "--window=0", "--compression=1", str(scratch / "base")),
        stdin="".join(f"{line}\n" for line in (*(f"--shallow {oid}" for oid in shallow), *wanted)).encode(),
    )
    return scratch / f"base-{name}.pack"


async def _read_only(folder: Path, scratch: Path) -> Git:
    """Open the user's repository with a temporary index and object folder, so that nothing is written to it."""
    index, objects = [await Git(folder).text("rev-parse", "--git-path", name) for name in ("index", "objects")]
    with suppress(FileNotFoundError):
        shutil.copy2(folder / index, scratch / "index")
    (scratch / "objects/info").mkdir(parents=True)
    (scratch / "objects/info/alternates").write_bytes(bytes((folder / objects).resolve()) + b"\n")
    return Git(folder).with_env(GIT_INDEX_FILE=scratch / "index", GIT_OBJECT_DIRECTORY=scratch / "objects")


async def _add_files(git: Git, settings: Workspace) -> list[str]:
    listed = split_paths(await git("ls-files", "-z", "-t", "--others", "--modified", "--exclude-standard"))
    changed = [entry[2:] for entry in listed]
    secrets = await secrets_among(git.folder, [entry[2:] for entry in listed if entry[0] == "?"])
    warnings = []
    if secrets:
        warnings.append(
            f"untracked files that look like secrets are not in the workspace: {some(sorted(secrets))}; "
            "`git add` one that the run should have"
        )
    # Run stores are left out, since they hold other runs' prompts and files. A store has a `-locks` folder beside it.
    stores = [path for path in changed if (git.folder / f"{path}-locks").is_dir()]
    private = {path for path in changed for store in stores if path == store or path.startswith(f"{store}-")}
    private |= secrets
    changed = [path for path in changed if path not in private]
    if not changed:
        return warnings
    # Check the size first, since git could spend minutes adding the files.
    if await anyio.to_thread.run_sync(_total_size, git.folder, changed) > settings.disk_mb * MIB:
        raise WorkflowError(
            ErrorCode.SIZE_LIMIT,
            f"the files of {git.folder} do not fit in the workspace's disk_mb ({settings.disk_mb}): "
            "have git ignore large files, or raise that limit",
        )
    nested = [path for path in changed if path.endswith("/")]
    pathspecs = [".", *(f":(exclude,literal){path}" for path in (*nested, *private))]
    await git(
        *("-c", "core.safecrlf=false", "add", "-A", "--pathspec-from-file=-", "--pathspec-file-nul"),
        stdin=join_paths(pathspecs),
    )
    if nested:
        warnings.append(f"repositories inside the folder are not in the workspace: {some(nested)}")
    return warnings


def _total_size(folder: Path, paths: list[str]) -> int:
    total = 0
    for path in paths:
        with suppress(OSError):
            total += (folder / path).lstat().st_size
    return total


async def _history(git: Git, commit: str, depth: int) -> tuple[State, list[str]]:
    """Return HEAD, the branches and the tags within `depth` commits, and the commits at which the history is cut."""
    parents: dict[str, list[str]] = {}
    for tips in (["HEAD"], ["--branches", "--remotes"], ["--no-walk", "--branches"]):
        count = [] if "--no-walk" in tips else [f"--max-count={depth}"]
        for line in (await git.text("rev-list", "--parents", *count, *tips, "--")).splitlines():
            oid, *rest = line.split()
            parents[oid] = rest
    cut = {oid for oid, rest in parents.items() if any(parent not in parents for parent in rest)}
    with suppress(FileNotFoundError):
        cut |= parents.keys() & (git.folder / await git.text("rev-parse", "--git-path", "shallow")).read_text().split()
    state = {}
    form = "--format=%(refname) %(objectname) %(*objectname)"
    for line in (await git.text("for-each-ref", form, "refs/heads", "refs/remotes", "refs/tags")).split("\n"):
        if line:
            name, oid, peeled = line.split(" ")
            if (peeled or oid) in parents:
                state[name] = oid
    branch = await git.optional("symbolic-ref", "-q", "HEAD")
    state["head:."] = f"ref: {branch}" if branch in state else commit
    return state, sorted(cut)


async def _missing_content(git: Git) -> list[str]:
    entries = split_paths(await git("ls-files", "-z", "--stage"))
    warnings = []
    if submodules := [entry.partition("\t")[2] for entry in entries if entry.startswith("160000")]:
        warnings.append(f"submodules are empty folders in the workspace, and cannot be changed: {some(submodules)}")
    if large := split_paths(await git("ls-files", "-z", "--", ":(attr:filter=lfs)")):
        warnings.append(f"files in Git LFS are only pointers in the workspace, without their content: {some(large)}")
    return warnings
