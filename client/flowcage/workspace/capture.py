"""Turning what the user sees in a folder into a run's base. The folder and its repository are only read."""

import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import anyio

from flowcage.project.git import GitFailed
from flowcage.project.links import refuse_home
from flowcage.seam.errors import ErrorCode, WorkflowError, misconfigured, unavailable
from flowcage.seam.limits import MIB
from flowcage.seam.spool import Spool
from flowcage.seam.temporary import scratch_folder, temporary_folder
from flowcage.seam.workspace import Workspace
from flowcage.workspace.blobs import Base, State
from flowcage.workspace.checkout_files import record_files
from flowcage.workspace.git import IDENTITY, Git, TooMuchOutput
from flowcage.workspace.ignore_rules import outer_ignore_rules
from flowcage.workspace.selection import git_for_plain_folder, repository_prefix

# Commit dates are fixed, so that an unchanged folder gives the same base.
_DATE = "2000-01-01T00:00:00Z"
_PARTIAL_CLONE = r"^(remote\..*\.promisor|extensions\.partialclone)$"


async def capture(settings: Workspace) -> Spool:
    folder = settings.folder.resolve()
    if not folder.is_dir():
        raise misconfigured(f"the workspace {folder} is not a folder")
    refuse_home(folder)
    try:
        with temporary_folder(scratch_folder()) as scratch:
            return await _capture(settings, folder, scratch)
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
        commit, is_partial = None, False
    else:
        git = await _read_only(folder, scratch)
        commit = await git.optional("rev-parse", "-q", "--verify", "HEAD")
        is_partial = bool(await git.optional("config", "--get-regexp", _PARTIAL_CLONE))
    # In the middle of a conflict, the index holds no tree.
    staged = await git.optional("write-tree", "--missing-ok")
    earlier = [f"{tree}:{prefix}" for tree in {commit, staged} if tree]
    found = await record_files(git, settings, prefix or "", earlier, scratch)
    files, warnings = found.tree, found.warnings
    if prefix:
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
    wanted = {value for value in state.values() if not value.startswith("ref: ")} | set(found.trees.values())
    wanted |= {oid for blobs in found.plain_blobs.values() for oid in blobs.values()}
    limited = replace(git, largest_file=settings.max_repository_mb * MIB)
    pack = await _pack(limited, sorted(wanted), shallow, scratch, is_partial=is_partial)
    base = Base(
        folder=str(folder),
        commit=commit,
        object_format="sha1" if len(files) == 40 else "sha256",
        state=state,
        pack_bytes=pack.stat().st_size,
        shallow=shallow,
        warnings=warnings,
        at_own_path=True,
        landmarks=found.landmarks,
        ignore_rules=await outer_ignore_rules(git, prefix or ""),
        is_partial=is_partial,
        plain_blobs=found.plain_blobs,
        submodules=found.submodules,
        trees=found.trees,
    )
    return await anyio.to_thread.run_sync(base.encode, _pieces(pack, pack.with_suffix(".idx")))


def _pieces(*files: Path) -> Iterator[bytes]:
    for file in files:
        with file.open("rb") as stream:
            while piece := stream.read(MIB):
                yield piece


async def _pack(git: Git, wanted: list[str], shallow: list[str], scratch: Path, *, is_partial: bool) -> Path:
    packing = git.with_settings("pack.packSizeLimit=0", "core.fsync=none")
    # Do not search for new deltas: that is slow, and its result varies.
    command = ("pack-objects", "-q", "--delta-base-offset", "--window=0", "--compression=1", str(scratch / "base"))
    if is_partial:
        # Only rev-list can pass over a missing tree.
        (scratch / "shallow").write_bytes(_lines(shallow))
        walk = ("rev-list", "--objects", "--no-object-names", "--missing=allow-any", "--stdin")
        objects = await git.with_env(GIT_SHALLOW_FILE=scratch / "shallow").spooled(*walk, stdin=_lines(wanted))
        name = await packing.text(*command, stdin=objects)
    else:
        name = await packing.text(*command, "--revs", stdin=_lines([*(f"--shallow {oid}" for oid in shallow), *wanted]))
    return scratch / f"base-{name}.pack"


def _lines(lines: list[str]) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode()


async def _read_only(folder: Path, scratch: Path) -> Git:
    """Open the user's repository with a temporary index and object folder, so that nothing is written to it."""
    index, objects = [await Git(folder).text("rev-parse", "--git-path", name) for name in ("index", "objects")]
    with suppress(FileNotFoundError):
        shutil.copy2(folder / index, scratch / "index")
    (scratch / "objects/info").mkdir(parents=True)
    (scratch / "objects/info/alternates").write_bytes(bytes((folder / objects).resolve()) + b"\n")
    return Git(folder).offline().with_index(scratch / "index").with_env(GIT_OBJECT_DIRECTORY=scratch / "objects")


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
