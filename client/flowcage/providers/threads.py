"""What the providers that have threads say in one: to the child, and when they cannot go on."""

from flowcage.seam.agents import AgentRequest
from flowcage.seam.errors import ErrorCode, WorkflowError
from flowcage.seam.text import one_line
from flowcage.seam.turns import ThreadSoFar

_AFTER_A_FAILURE = "A task before this one failed, and is not in this conversation. It may have changed files."
_WORKTREE_REMADE = (
    "Your worktree was committed after your last answer, and has been checked out again. "
    "Your background jobs have ended, and the files that you left in ignored folders, $HOME or /tmp are gone."
)


def prompt_with_notes(request: AgentRequest, so_far: ThreadSoFar) -> str:
    """The prompt, after what has happened to the child's files since its last reply."""
    view, notes = request.workspace, []
    if view is not None and view.branch and so_far.states:
        notes.append(_WORKTREE_REMADE)
    if view is not None and so_far.has_failed:
        notes.append(_AFTER_A_FAILURE)
    return "\n\n".join([*notes, request.prompt])


def unreadable_thread(request: AgentRequest, why: str = "another provider or release wrote it") -> WorkflowError:
    return WorkflowError(
        ErrorCode.AGENT_START,
        f"the conversation of the thread {one_line(request.thread or '', 80)!r} cannot be read, since {why}: "
        "begin another thread, or resume with --redo and the number of its first call",
    )
