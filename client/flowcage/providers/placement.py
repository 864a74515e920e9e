"""Where a child works: in the run's workspace or on the host, and in either perhaps in a worktree of its own."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from flowcage.project.links import real
from flowcage.seam.agents import AgentRequest, running_request
from flowcage.seam.errors import ErrorCode, WorkflowError
from flowcage.seam.workspace import Checkout
from flowcage.workspace.host_worktrees import branch_at, working_directory


@dataclass(frozen=True)
class Place:
    request: AgentRequest
    """Its `workspace`, if the run has one, is where the child works."""
    folder: Path | None = None
    """Where it works on the host."""
    branch: str | None = None


def vet_place(request: AgentRequest, folder: Path | None) -> None:
    """Refuses a worktree on the host unless `folder` is in a git repository."""
    if not request.isolation or request.workspace is not None:
        return
    if folder is None:
        needs = "a workspace: give the model provider one that is in a git repository"
    elif not any((each / ".git").exists() for each in (real(folder), *real(folder).parents)):
        needs = f"git, and {folder} to be in a repository with a commit"
    else:
        return
    raise WorkflowError(ErrorCode.AGENT_START, f"isolation: 'worktree' needs {needs}")


@asynccontextmanager
async def enter_place(request: AgentRequest, folder: Path | None) -> AsyncIterator[Place]:
    """Prepares the place where a child works. `folder` is the provider's own, used only in a run with no workspace."""
    if request.workspace is not None:
        # A slow `setup` must not count against the child's timeout.
        with request.report.waiting():
            await request.workspace.start()
    # The engine makes a worktree for a call that asks for one, but knows nothing of an agent type that does.
    if request.isolation and isinstance(request.workspace, Checkout):
        # The engine leaves it, since only the engine knows whether the child will go on after a wait.
        with request.report.waiting():
            view = await request.workspace.enter_worktree(request.key)
        request = replace(request, workspace=view)
        outer = running_request.set(request)
        try:
            yield Place(request, branch=view.branch)
        finally:
            running_request.reset(outer)
    elif request.workspace is not None:
        yield Place(request, branch=request.workspace.branch)
    elif folder is None:
        vet_place(request, folder)
        yield Place(request)
    else:
        async with working_directory(folder, request) as path:
            yield Place(request, path, branch_at(path) if request.isolation else None)
