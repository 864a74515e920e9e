"""Where a child works on the host: the provider's own folder, or a git worktree of its own."""

import fcntl
import os
import secrets
import shutil
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import anyio

from flowcage.project.git import GitFailed, Inspector, git, refuse_posing_folder
from flowcage.project.links import is_home
from flowcage.seam.agents import AgentRequest
from flowcage.seam.cleanup import uninterrupted
from flowcage.seam.errors import ErrorCode, WorkflowError
from flowcage.seam.text import one_line
from flowcage.workspace.git import some

FOLDER = ".flowcage/worktrees"
_LOCK_RETRY_SECONDS = 0.02
_FILES_NAMED = 3


@asynccontextmanager
async def working_directory(base: Path, request: AgentRequest) -> AsyncIterator[Path]:
    """Yield `base`, or for `isolation: 'worktree'` the same folder in a fresh checkout of its repository's HEAD.

    On leaving, an unchanged worktree is removed. A changed one is kept, and the run is told where.
    """
    if request.isolation != "worktree":
        yield base
        return
    worktree = await _Worktree.plan(base)
    await _warn_of_uncommitted_work(worktree.repository, request.warn)
    # Report the worktree before creating it, so that a kill cannot leave one that is not listed.
    request.report.worktree(str(worktree.path), worktree.branch)
    try:
        await request.report.stored()
        yield await worktree.create()
    finally:
        await uninterrupted(_remove_or_keep(worktree, request))


def branch_at(path: Path) -> str:
    """Return the branch of the worktree that `working_directory` gave as `path`."""
    return _branch(next(each.name for each in (path, *path.parents) if each.parent.match(FOLDER)))


def _branch(name: str) -> str:
    return f"flowcage/{name}"


async def _warn_of_uncommitted_work(repository: Path, warn: Callable[[str], None]) -> None:
    try:
        changes = await (await Inspector.of(repository)).changes()
    except GitFailed as error:
        warn(f"a worktree lacks whatever is not committed in {repository}, and git cannot say what that is: {error}")
        return
    if paths := [path for path in changes if not _is_only_worktrees(repository, path)]:
        warn(
            f"a worktree starts from the last commit, so its child does not see the uncommitted changes in "
            f"{repository} ({some(paths, _FILES_NAMED)}); commit them if it should"
        )


def _is_only_worktrees(repository: Path, path: str) -> bool:
    """While a sibling writes the ignore file, git names the whole folder above `FOLDER` as new."""
    if FOLDER.startswith(path) and path.endswith("/"):
        return all(each == repository / FOLDER for each in (repository / path).glob("*"))
    return path.startswith(FOLDER)


async def _remove_or_keep(worktree: "_Worktree", request: AgentRequest) -> None:
    advice = ""
    try:
        uncommitted = worktree.is_ready and await worktree.has_uncommitted_work()
        if not (uncommitted or (worktree.is_ready and await worktree.has_commits())):
            await worktree.remove()
            request.report.worktree(str(worktree.path), worktree.branch, kept=False)
            return
        why = "has changes"
        advice = "; some are not committed, so the branch alone does not hold them" if uncommitted else ""
    except (GitFailed, OSError) as error:
        why = f"could not be cleaned up ({error})"
    request.warn(
        f"the worktree of agent {request.seq} ({one_line(request.label, 60)}) {why} and was kept: "
        f"{worktree.path} (branch {worktree.branch}){advice}"
    )


@dataclass
class _Worktree:
    """A git worktree on the host. Its name is random, so no text from a script reaches a path or git's arguments."""

    name: str
    repository: Path
    git_folder: Path
    subfolder: str
    commit: str
    is_ready: bool = False
    _is_begun: bool = False
    _made: list[Path] = field(default_factory=list)
    """The folders and the ignore file that were created to hold it, innermost first."""
    _filtered: dict[str, object] = field(default_factory=dict)
    """The version of each file that looks changed from the start, because the inspection runs with filters off."""

    @property
    def path(self) -> Path:
        return self.repository / FOLDER / self.name

    @property
    def branch(self) -> str:
        return _branch(self.name)

    @property
    def _own_git_folder(self) -> Path:
        return self.git_folder / "worktrees" / self.name

    @classmethod
    async def plan(cls, base: Path) -> "_Worktree":
        try:
            refuse_posing_folder(base, await git(base, "rev-parse", "--absolute-git-dir"))
            facts = await git(base, "rev-parse", "--show-toplevel", "--git-common-dir", "--show-prefix", "HEAD")
        except GitFailed as error:
            raise WorkflowError(
                ErrorCode.AGENT_START,
                f"isolation: 'worktree' needs git, and {base} to be in a repository with a commit: {error}",
            ) from None
        repository, git_folder, subfolder, commit = facts.split("\n")
        return cls(secrets.token_hex(6), Path(repository), base.resolve() / git_folder, subfolder, commit)

    async def create(self) -> Path:
        try:
            async with self._lock():
                self._create_parent()
                self._is_begun = True
                add = ("worktree", "add", "--quiet", "-b", self.branch, str(self.path), self.commit)
                await uninterrupted(git(self.repository, *add))
            _refuse_links(self.path, self.path / self.subfolder)
            # A folder with no tracked file is not part of a checkout.
            (self.path / self.subfolder).mkdir(parents=True, exist_ok=True)
            inspector = await self._inspector()
            if inspector.has_filters:
                changes = await inspector.changes()
                self._filtered = {path: self._version(path) for path, state in changes.items() if state == " M"}
        except (GitFailed, OSError) as error:
            raise WorkflowError(ErrorCode.AGENT_START, f"cannot create the worktree {self.path}: {error}") from None
        self.is_ready = True
        return self.path / self.subfolder

    def _create_parent(self) -> None:
        ignore = self.path.with_name(".gitignore")
        if not is_home(self.repository):
            _refuse_links(self.repository, ignore)
        self._made = [path for path in (ignore, *ignore.parents[:2]) if not os.path.lexists(path)]
        ignore.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError), ignore.open("x") as file:
            file.write("*\n")

    def _version(self, path: str) -> object:
        status = (self.path / path).lstat()
        return status.st_ino, status.st_size, status.st_ctime_ns

    async def _inspector(self) -> Inspector:
        # The git folder is given explicitly, because the child could have pointed `.git` at its own configuration.
        return await Inspector.of(self.path, f"--git-dir={self._own_git_folder}", f"--work-tree={self.path}")

    async def has_uncommitted_work(self) -> bool:
        if not self.path.exists():
            return False
        inspector = await self._inspector()
        for path, state in (await inspector.changes()).items():
            if state != " M" or self._filtered.get(path) != self._version(path):
                return True
        if not (self.path / ".gitmodules").exists():
            return False
        # We do not look into a submodule, so one that the child has filled may hold anything.
        entries = (entry.partition("\t") for entry in (await inspector.ask("ls-files", "--stage", "-z")).split("\0"))
        return any(any((self.path / path).iterdir()) for mode, _, path in entries if mode.startswith("160000"))

    async def has_commits(self) -> bool:
        tips = await git(self.repository, "for-each-ref", "--format=%(objectname)", f"refs/heads/{self.branch}")
        if self._own_git_folder.exists():
            tips += " " + await git(self.repository, "rev-parse", f"worktrees/{self.name}/HEAD")
        return bool(set(tips.split()) - {self.commit})

    async def remove(self) -> None:
        """Delete the worktree and its branch. `git worktree remove` would run filters, and refuse a half-made one."""
        if not self._is_begun:
            return
        async with self._lock():
            for folder in (self.path, self._own_git_folder):
                if folder.exists():
                    await anyio.to_thread.run_sync(shutil.rmtree, folder)
            await git(self.repository, "update-ref", "-d", f"refs/heads/{self.branch}")
            if not self.is_ready and len(list(self.path.parent.iterdir())) == 1:
                with suppress(OSError):
                    for path in self._made:
                        path.rmdir() if path.is_dir() else path.unlink()

    @asynccontextmanager
    async def _lock(self) -> AsyncIterator[None]:
        """Lock the repository's worktrees across processes, since git fails on one that is half made or removed."""
        flags = os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW
        with os.fdopen(os.open(self.git_folder / "flowcage-worktrees.lock", flags, 0o666), "w") as file:
            while True:
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                except BlockingIOError:
                    await anyio.sleep(_LOCK_RETRY_SECONDS)
            yield


def _refuse_links(root: Path, path: Path) -> None:
    """Raise if a link lies between `root` and `path`. Even one that stays in the repository could lead into `.git`."""
    for step in (*reversed(path.parents), path):
        if root in step.parents and step.is_symlink():
            raise GitFailed(f"{step} is a link, which may have come with the repository; remove it")
