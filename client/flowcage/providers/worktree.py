"""Where a child works: the provider's own folder, or a git worktree of its own."""

import fcntl
import os
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from subprocess import DEVNULL

import anyio

from flowcage.providers.cleanup import uninterrupted
from flowcage.seam.agents import AgentRequest
from flowcage.seam.errors import ErrorCode, WorkflowError
from flowcage.seam.text import one_line

FOLDER = ".flowcage/worktrees"
# Set inside a git hook, where they would point every command at the wrong tree.
REPOSITORY_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_PREFIX")
_LOCK_RETRY_SECONDS = 0.02


@asynccontextmanager
async def working_directory(base: Path, request: AgentRequest) -> AsyncIterator[Path]:
    """`base`, or for `isolation: 'worktree'` the same folder in a fresh checkout of its repository's HEAD.

    On leaving, an unchanged worktree is removed. A changed one is kept, and `request.warn` says where.
    """
    if request.isolation != "worktree":
        yield base
        return
    worktree = await _Worktree.plan(base)
    try:
        yield await worktree.create()
    finally:
        await uninterrupted(_remove_or_report(worktree, request))


async def _remove_or_report(worktree: "_Worktree", request: AgentRequest) -> None:
    if not worktree.path.exists():
        return
    try:
        if not await worktree.is_changed():
            await worktree.remove()
            return
        why = "has changes"
    except _GitFailed as error:
        why = f"could not be cleaned up ({error})"
    request.warn(
        f"the worktree of agent {request.seq} ({one_line(request.label, 60)}) {why} and was kept: "
        f"{worktree.path} (branch {worktree.branch})"
    )


class _GitFailed(Exception):
    pass


@dataclass(frozen=True)
class _Worktree:
    """Its name is random: nothing that a script wrote reaches a path or an argument of git."""

    name: str
    repository: Path
    git_folder: Path
    subfolder: str
    commit: str

    @property
    def path(self) -> Path:
        return self.repository / FOLDER / self.name

    @property
    def branch(self) -> str:
        return f"flowcage/{self.name}"

    @classmethod
    async def plan(cls, base: Path) -> "_Worktree":
        try:
            facts = await _git(base, "rev-parse", "--show-toplevel", "--git-common-dir", "--show-prefix", "HEAD")
        except _GitFailed as error:
            raise WorkflowError(
                ErrorCode.AGENT_START,
                f"isolation: 'worktree' needs git, and {base} to be in a repository with a commit: {error}",
            ) from None
        repository, git_folder, subfolder, commit = facts.split("\n")
        return cls(secrets.token_hex(6), Path(repository), base.resolve() / git_folder, subfolder, commit)

    async def create(self) -> Path:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            async with self._lock():
                (self.path.parent / ".gitignore").write_text("*\n")
                add = ("worktree", "add", "--quiet", "-b", self.branch, str(self.path), self.commit)
                await uninterrupted(_git(self.repository, *add))
            # A folder with no tracked file is not part of a checkout.
            (self.path / self.subfolder).mkdir(parents=True, exist_ok=True)
        except (_GitFailed, OSError) as error:
            raise WorkflowError(ErrorCode.AGENT_START, f"cannot create the worktree {self.path}: {error}") from None
        return self.path / self.subfolder

    async def is_changed(self) -> bool:
        # Named outright, because the child could have pointed its `.git` file at a configuration of its own.
        tree = (f"--git-dir={self.git_folder / 'worktrees' / self.name}", f"--work-tree={self.path}")
        if await _git(self.path, *tree, "status", "--porcelain", "--untracked-files=normal"):
            return True
        tips = await _git(self.path, *tree, "rev-parse", "HEAD", f"refs/heads/{self.branch}")
        return set(tips.split()) != {self.commit}

    async def remove(self) -> None:
        async with self._lock():
            await _git(self.repository, "worktree", "remove", str(self.path))
            await _git(self.repository, "update-ref", "-d", f"refs/heads/{self.branch}", self.commit)

    @asynccontextmanager
    async def _lock(self) -> AsyncIterator[None]:
        """git trips over a worktree that is half made or half removed, by this process or by another."""
        with (self.git_folder / "flowcage-worktrees.lock").open("w") as file:
            while True:
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                except BlockingIOError:
                    await anyio.sleep(_LOCK_RETRY_SECONDS)
            yield


async def _git(folder: Path, *arguments: str) -> str:
    environment = {name: value for name, value in os.environ.items() if name not in REPOSITORY_VARIABLES}
    try:
        # In a session of its own, so that Ctrl-C at the terminal does not stop it midway.
        done = await anyio.run_process(
            ["git", *arguments], stdin=DEVNULL, cwd=folder, env=environment, check=False, start_new_session=True
        )
    except OSError as error:
        raise _GitFailed(f"{error.filename}: {error.strerror}") from error
    if done.returncode != 0:
        raise _GitFailed(one_line(done.stderr.decode(errors="replace").strip(), 300))
    return os.fsdecode(done.stdout).removesuffix("\n")
