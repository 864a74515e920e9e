"""Starting a call's child, and disposing of it: the one place where the engine meets a provider."""

from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from flowcage.engine.run.files import Files
from flowcage.engine.run.questions import Questions
from flowcage.engine.run.setup import Setup
from flowcage.engine.run.supervisor import Supervisor
from flowcage.engine.run.transcript import StoredTranscript
from flowcage.seam.agents import AgentFailed, AgentReply, AgentRequest, running_request
from flowcage.seam.errors import WorkflowError
from flowcage.seam.questions import Approval
from flowcage.seam.workspace import WorkspaceView

STOPPED = "a person stopped it"


@dataclass(slots=True)
class Started:
    id: str
    ask: Callable[[], Awaitable[AgentReply]]
    worktree: AsyncExitStack | None = None
    """Closing it commits the child's work there, which must come before its reply is committed."""


class ChildStarter:
    def __init__(
        self,
        setup: Setup,
        files: Files | None,
        questions: Questions | None,
        stop_run: Callable[[WorkflowError], None],
        interrupt: Callable[[Supervisor, AgentFailed], None],
    ) -> None:
        self._setup = setup
        self._files = files
        self._questions = questions
        self._stop_run = stop_run
        self._interrupt = interrupt

    async def run(self, child: Supervisor, converse: Callable[[Supervisor, Started], Awaitable[None]]) -> None:
        """The child is open for as long as `converse` takes."""
        call, provider, files = child.call, self._setup.provider, self._files
        started = Started(f"{self._setup.id}-{call.seq}", _stopped_by_a_person)
        options = call.options()
        command = options.pop("sh", None)
        key = f"{self._setup.id}-{call.ticket.key.replace(':', '-') or call.seq}"
        view: WorkspaceView | None = files.copy if files else None
        token = None
        try:
            if files and not call.stopped:
                started.worktree = AsyncExitStack()
                if options.get("isolation") == "worktree":
                    view = await started.worktree.enter_async_context(files.copy.worktree(key))
                else:
                    # An agent type may have the provider enter one.
                    started.worktree.push_async_callback(files.copy.leave_worktree, key)
            child.request = request = self._request(child, key, view, options)
            token = running_request.set(request)
            if call.stopped:
                await converse(child, started)
            elif command is not None and files:
                started.ask = partial(files.run_command, request, command)
                await converse(child, started)
            elif not hasattr(provider, "open"):
                child.limit_reply(partial(self._interrupt, child))
                started.ask = partial(provider, request)
                await converse(child, started)
            else:
                child.limit_reply(partial(self._interrupt, child))
                async with provider.open(request) as opened:
                    child.child, started.id, started.ask = opened, str(opened.id), opened.reply
                    await converse(child, started)
        finally:
            # A finished task keeps its context, and would keep the prompt with it.
            if token is not None:
                running_request.reset(token)
            child.read_childs_usage()
            if started.worktree is not None:
                await started.worktree.aclose()

    def _request(
        self, child: Supervisor, key: str, workspace: WorkspaceView | None, options: dict[str, Any]
    ) -> AgentRequest:
        call, setup = child.call, self._setup
        prompt, call.prompt = call.prompt.decode(), b""
        if setup.journal and self._questions is not None:
            options["transcript"] = StoredTranscript(child, setup.journal, self._files, self._stop_run)
            options["approve"] = partial(_approve, child, self._questions)
        return AgentRequest(
            prompt=prompt,
            label=call.label,
            phase=call.phase,
            stall_ms=call.stall_ms,
            parent=setup.parent,
            run_id=setup.id,
            seq=call.seq,
            key=key,
            filename=setup.plan.filename,
            confined_to=setup.confined_to,
            limits=setup.limits,
            workspace=workspace,
            report=child,
            meter=child.meter,
            warn=child.warn,
            **options,
        )


async def _approve(child: Supervisor, questions: Questions, tool: str, arguments: Any, key: str) -> Approval:
    child.approvals += 1
    try:
        with child.waiting():
            return await questions.approve(f"{child.call.ticket.key}:{key}", child.call.seq, tool, arguments)
    finally:
        child.approvals -= 1


async def _stopped_by_a_person() -> AgentReply:
    raise AgentFailed(STOPPED)
