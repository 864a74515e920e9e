"""The workspace as one call has it in a stored run: what it does there is recorded as steps."""

import asyncio
import posixpath
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from dataclasses import dataclass
from typing import Any, Literal

from flowcage.engine.files import steps
from flowcage.engine.files.recording import Recorder
from flowcage.engine.files.trace import CHECKOUT, Step
from flowcage.seam.connections import Dialogue, Handler
from flowcage.seam.keys import Redactor
from flowcage.seam.limits import MIB
from flowcage.seam.log import Action, StepStarted
from flowcage.seam.text import well_formed
from flowcage.seam.workspace import Checkout, CommandResult, Role, WorkspaceCopy, WorkspaceView

_LABEL_LENGTH = 200
_LONGEST_BODY = 4 * MIB
_VIEW_OF_A_BRANCH = "branch"


@dataclass
class VisitContext:
    """What the visits of one run share."""

    copy: WorkspaceCopy
    recorder: Recorder
    redactor: Redactor
    wait_until_current: Callable[[], Awaitable[None]]
    """Until the work of all the calls that have been answered is on the disk."""
    wait_until_scanned: Callable[[], Awaitable[None]]
    """Until what is unrecorded has been listed once, so that a change to it can be noticed."""
    is_open: asyncio.Event
    """Cleared while old work is being put back."""
    kept: set[Step]


class Visit:
    """The steps of one try at a call."""

    def __init__(
        self, context: VisitContext, key: str, worktree_key: str, asked_at: int, find_first: Callable[[], Step | None]
    ) -> None:
        self.context = context
        self.worktree_key = worktree_key
        self.first: Step | None = None
        """Its `enter`, once it has used the workspace."""
        self._key = key
        self._asked_at = asked_at
        self._find_first = find_first
        self._recent: list[Step] | None = None
        self._agent: _Running | None = None
        """The child's own program, while that runs."""

    async def enter(self) -> None:
        if self.first is None:
            await self.context.wait_until_current()
            self.first = self.first or self._find_first() or self.start("enter", CHECKOUT, asked_at=self._asked_at)
        while not self.context.is_open.is_set():
            await self.context.is_open.wait()
        self._recent = self._recent or []

    def start(self, action: Action, view: str, body: bytes | None = None, **about: Any) -> Step:
        entry = StepStarted(action, self.id, view, **about, can_repeat=body is not None or None)
        step = self.context.recorder.start(self._key, entry, body)
        self.context.kept.add(step)
        if self._recent is not None:
            self._recent.append(step)
        return step

    @asynccontextmanager
    async def step(
        self, action: Action, view: str, body: bytes | None = None, **about: Any
    ) -> AsyncIterator["_Running"]:
        await self.enter()
        await self.context.wait_until_scanned()
        # Old work may have begun to be put back meanwhile.
        await self.enter()
        running = _Running(self.start(action, view, body, **about))
        if about.get("is_agent"):
            self._agent = running
        try:
            yield running
        finally:
            if self._agent is running:
                self._agent = None
            self.context.recorder.end(running.step, running.exit_code, running.digest)

    @contextmanager
    def between_steps(self) -> Iterator[str | None]:
        """For the snapshot that goes with an agent's turns. Its step ends before that, and a new one begins after it.

        So an agent that goes on keeps its work up to that snapshot, and what it did later can be undone.
        It gives the name of the agent's view.
        """
        running, recorder = self._agent, self.context.recorder
        if running is None:
            yield None
            return
        before = running.step
        recorder.note_end(before, 0)
        try:
            yield before.about.view
        finally:
            if self._agent is running:
                running.step = self.start("command", before.about.view, is_agent=True)
                recorder.running.remove(before)

    @property
    def id(self) -> int | None:
        return self.first.id if self.first else None

    def fingerprint(self) -> str | None:
        return self.context.recorder.fingerprint(self.first) if self.first else None

    def take_reach(self) -> Literal["workspace", "network"] | None:
        """How far the call has reached since it was last asked."""
        recent, self._recent = self._recent, None
        if recent is None:
            return None
        return "network" if any(step.used_network for step in recent) else "workspace"

    def body(self, arguments: dict[str, Any], content: bytes) -> bytes | None:
        """`None` for a step that is not stored, since it is too large or holds one of the host's keys."""
        body, redactor = steps.encode(arguments, content), self.context.redactor
        if len(body) > min(_LONGEST_BODY, self.context.recorder.room):
            return None
        texts = [*map(str, arguments.values()), content.decode("latin-1")] if redactor.has_keys else []
        return body if all(redactor.text(text) == text for text in texts) else None


@dataclass
class _Running:
    step: Step
    exit_code: int | None = None
    digest: str | None = None


class RecordedView(WorkspaceView):
    def __init__(self, visit: Visit, view: WorkspaceView, name: str) -> None:
        self.folder, self.branch, self.original = view.folder, view.branch, view.original
        self.env, self.editing, self.command_timeout_ms = view.env, view.editing, view.command_timeout_ms
        self._visit = visit
        self._view = view
        self._name = name

    async def start(self) -> None:
        await self._visit.enter()
        await self._view.start()
        self.folder = self._view.folder

    async def run(
        self,
        command: str,
        *,
        cwd: str | None = None,
        timeout_ms: int | None = None,
        stdin: bytes | Dialogue = b"",
        env: Mapping[str, str] | None = None,
        max_output_bytes: int | None = None,
        on_output: Callable[[], None] | None = None,
        role: Role = "step",
    ) -> CommandResult:
        await self.start()
        arguments: dict[str, Any] = {"command": command, "cwd": cwd, "timeout_ms": timeout_ms}
        arguments["max_output_bytes"] = max_output_bytes
        if role == "read":
            done = await self._view.run(**arguments, stdin=stdin, env=env, on_output=on_output, role=role)
            # It names no file, and shows how late the call was still looking.
            self._visit.start("read", self._name)
            return done
        # Variables are how a function passes a secret, and such a secret need not be in the host's environment.
        is_stored = role == "step" and not env and self._name != _VIEW_OF_A_BRANCH
        body = self._visit.body(arguments, stdin) if is_stored and isinstance(stdin, bytes) else None
        about = {"is_agent": role == "agent" or None, "names_branches": "flowcage/" in command or None}
        label = "" if role == "agent" else self._label(self._visit.context.redactor.text(command))
        async with self._visit.step("command", self._name, body, label=label, **about) as ending:
            done = await self._view.run(**arguments, stdin=stdin, env=env, on_output=on_output, role=role)
            ending.exit_code, ending.digest = done.exit_code, (body and steps.output_digest(done)) or None
        return done

    @asynccontextmanager
    async def listen(self, handler: Handler) -> AsyncIterator[int]:
        await self.start()
        async with self._view.listen(handler) as port:
            yield port

    def admit(self, estimate_mb: int) -> AbstractAsyncContextManager[Callable[[], None]]:
        return self._view.admit(estimate_mb)

    async def read(self, path: str, *, max_bytes: int = 16 * MIB) -> bytes:
        await self.start()
        digest, inside = None, self._inside(path)
        try:
            content = await self._view.read(path, max_bytes=max_bytes)
            digest = steps.blob_id(content)
            return content
        finally:
            # Only the checkout has the work of others, which may later be undone.
            if self._name == CHECKOUT and not inside.startswith("/"):
                self._visit.start("read", self._name, label=inside, digest=digest)

    async def write(self, path: str, content: bytes) -> None:
        await self.start()
        body, digest = self._visit.body({"path": path}, content), steps.blob_id(content)
        async with self._visit.step("write", self._name, body, label=self._inside(path), digest=digest) as ending:
            try:
                await self._view.write(path, content)
            except OSError:
                ending.exit_code = 1
                raise
            ending.exit_code = 0

    def _inside(self, path: str) -> str:
        """From the project's folder, or absolute if it is not in there."""
        whole = posixpath.normpath(posixpath.join(self.folder, well_formed(path)[:4096]))
        return whole.removeprefix(f"{self.folder}/")

    def _label(self, text: str) -> str:
        return well_formed(text[:_LABEL_LENGTH])


class RecordedCheckout(RecordedView, Checkout):
    def __init__(self, visit: Visit) -> None:
        super().__init__(visit, visit.context.copy, CHECKOUT)
        self._copy = visit.context.copy
        self._worktree_name = self._copy.worktree_name(visit.worktree_key)
        self._has_worktree = False

    async def enter_worktree(self, key: str) -> WorkspaceView:
        """A call has one worktree, whose name does not depend on `key`."""
        async with self._visit.step("worktree", self._worktree_name) as ending:
            self._has_worktree = True
            view = await self._copy.enter_worktree(self._visit.worktree_key)
            ending.exit_code = 0
        return RecordedView(self._visit, view, self._worktree_name)

    async def leave_worktree(self, *, discard: bool) -> None:
        if self._has_worktree:
            self._has_worktree = False
            async with self._visit.step("worktree", self._worktree_name) as ending:
                await self._copy.leave_worktree(self._visit.worktree_key, discard=discard)
                ending.exit_code = 0

    @asynccontextmanager
    async def view_of(self, branch: str) -> AsyncIterator[WorkspaceView]:
        async with self._visit.step("worktree", _VIEW_OF_A_BRANCH), self._copy.view_of(branch) as view:
            yield RecordedView(self._visit, view, _VIEW_OF_A_BRANCH)
