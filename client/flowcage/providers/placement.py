"""Where a child works: in the run's workspace or on the host, and in either perhaps in a worktree of its own."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path, PurePath

from flowcage.project.links import real
from flowcage.seam.agents import AgentRequest, running_request
from flowcage.seam.errors import ErrorCode, WorkflowError
from flowcage.seam.text import one_line
from flowcage.seam.workspace import Checkout, WorkspaceView
from flowcage.workspace.host_worktrees import branch_at, working_directory

# Prints the real paths of the project and of the folder.
_REAL_PATHS = 'pwd -P && cd -P -- "./$folder" && printf "\\0" && pwd -P'


@dataclass(frozen=True)
class Place:
    request: AgentRequest
    """Its `workspace`, if the run has one, is where the child works. Its `cwd` exists, and has no links in it."""
    folder: Path | None = None
    """The project's folder on the host."""
    branch: str | None = None

    @property
    def cwd(self) -> Path:
        """Where the child starts on the host."""
        assert self.folder is not None
        return self.folder / (self.request.cwd or "")


def vet_place(request: AgentRequest, folder: Path | None) -> None:
    """Refuses a `cwd` or a worktree that a run with no workspace cannot give."""
    if request.workspace is not None:
        return
    if request.cwd is not None and folder is None:
        raise _refusal("agent() option 'cwd' needs a project: add --workspace DIR")
    if not request.isolation:
        return
    if folder is None:
        needs = "a workspace: give the model provider one that is in a git repository"
    elif request.thread is not None:
        needs = (
            "a private workspace in a thread, since nothing records a worktree on the host: add --workspace DIR --shell"
        )
    elif not any((each / ".git").exists() for each in (real(folder), *real(folder).parents)):
        needs = f"git, and {folder} to be in a repository with a commit"
    else:
        return
    raise _refusal(f"isolation: 'worktree' needs {needs}")


@asynccontextmanager
async def enter_place(request: AgentRequest, folder: Path | None) -> AsyncIterator[Place]:
    """Prepares the place where a child works. `folder` is the provider's own, used only in a run with no workspace."""
    if request.workspace is not None:
        # A slow `setup` must not count against the child's timeout.
        with request.report.waiting():
            view = await _enter_view(request, request.workspace)
            cwd = await _cwd_in_workspace(view, request.cwd)
        if view is request.workspace and cwd == request.cwd:
            yield Place(request, branch=view.branch)
            return
        request = replace(request, workspace=view, cwd=cwd)
        outer = running_request.set(request)
        try:
            yield Place(request, branch=view.branch)
        finally:
            running_request.reset(outer)
        return
    # git has better words for a worktree that it cannot make.
    if folder is None or request.thread is not None:
        vet_place(request, folder)
    if folder is None:
        yield Place(request)
        return
    async with working_directory(folder, request) as path:
        if request.cwd is not None:
            found = real(path / request.cwd) if os.path.isdir(path / request.cwd) else None  # noqa: PTH112
            request = replace(request, cwd=_checked_cwd(request.cwd, real(path), found))
        yield Place(request, path, branch_at(path) if request.isolation else None)


async def _enter_view(request: AgentRequest, view: WorkspaceView) -> WorkspaceView:
    await view.start()
    # The engine makes a worktree for a call that asks for one, but knows nothing of an agent type that does.
    if request.isolation and isinstance(view, Checkout):
        # The engine leaves it, since only the engine knows whether the child will go on after a wait.
        return await view.enter_worktree(request.thread_key or request.key)
    return view


async def _cwd_in_workspace(view: WorkspaceView, cwd: str | None) -> str | None:
    if cwd is None:
        return None
    done = await view.run(_REAL_PATHS, env={"folder": cwd}, role="read")
    project, _, found = (path.removesuffix("\n") for path in done.stdout.partition("\0"))
    return _checked_cwd(cwd, PurePath(project), PurePath(found) if done.exit_code == 0 else None)


def _checked_cwd(cwd: str, project: PurePath, found: PurePath | None) -> str:
    """`project` and `found` are real paths."""
    if found is None:
        problem = "is not a folder of the project"
    elif not found.is_relative_to(project) or ".git" in found.relative_to(project).parts:
        problem = "leads out of the project through a link"
    else:
        return str(found.relative_to(project))
    raise _refusal(f"agent() option 'cwd': {one_line(cwd, 200)!r} {problem}; name a folder that is in it")


def _refusal(message: str) -> WorkflowError:
    return WorkflowError(ErrorCode.AGENT_START, message)
