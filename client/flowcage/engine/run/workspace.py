"""A run's workspace, kept in step with its journal, and the provider that answers `sh()` in it."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext
from typing import TYPE_CHECKING, Any

from anyio.to_thread import run_sync

from flowcage.engine.run.events import Events
from flowcage.seam.agents import AgentReply, AgentRequest
from flowcage.seam.errors import ErrorCode, WorkflowError
from flowcage.seam.journal import Journal
from flowcage.seam.log import BaseCaptured, DiskCreated, TreeChanged
from flowcage.seam.providers import Provider
from flowcage.seam.workspace import Changes, DiskAddress, RunLink, Workspace, WorkspaceCopy, WorkspaceView

if TYPE_CHECKING:
    from flowcage.seam.spool import Spool


class RunWorkspace:
    def __init__(
        self,
        settings: Workspace,
        journal: Journal,
        snapshots: list[bytes],
        events: Events,
        stop_run: Callable[[WorkflowError], None],
    ) -> None:
        self.settings = settings
        self.has_changed = False
        """Since the run was started, resumed or continued."""
        self.will_go_on = False
        """Whether the run is being suspended. Its worktrees then stay as they are."""
        self._journal = journal
        self._warn = events.warn
        history = journal.history
        run = RunLink(events.tell, stop_run, journal.disk_owner, self._note_disk, history.disk, history.is_continued)
        self._copy: WorkspaceCopy = settings.open(self._base, snapshots, events.warn, run)
        self._closing: asyncio.Task[None] | None = None
        self._working: set[str] = set()
        self._owners: set[str] = set()
        """The calls that have worked here since the last snapshot began."""
        self._put_aside: set[str] = set()

    async def _base(self) -> "Spool":
        base = await self._journal.read_base()
        if base is None:
            base = await self.settings.capture()
            if self._journal.can_suspend:
                # Or the store would compute it, in the one thread that all runs share.
                await run_sync(base.digest)
            self._journal.append(BaseCaptured(), body=base)
            await self._journal.flush()
        return base

    async def _note_disk(self, address: DiskAddress) -> None:
        self._journal.append(DiskCreated(address))
        await self._journal.flush()

    async def enter(self, key: str, name: str, place: AsyncExitStack, *, isolated: bool) -> WorkspaceView:
        """Where the call with this `key` works. Closing `place` commits its worktree, which is called `name`."""
        self._working.add(key)
        self._owners.add(key)
        # Also if it is not `isolated`, since an agent type may have the provider enter a worktree.
        place.push_async_callback(self._leave, key, name)
        return await self._copy.enter_worktree(name) if isolated else self._copy

    def put_aside(self, key: str) -> None:
        """The call's child will go on later, and must find its worktree as it is."""
        self._put_aside.add(key)

    async def _leave(self, key: str, name: str) -> None:
        try:
            if not self.will_go_on and key not in self._put_aside:
                await self._copy.leave_worktree(name)
        finally:
            self._working.discard(key)
            self._owners.add(key)

    async def has_background_jobs(self) -> bool:
        return await self._copy.has_background_jobs()

    @asynccontextmanager
    async def committed_with(self, key: str) -> AsyncIterator[None]:
        """What the block adds to the journal, without yielding, is committed together with the files as they are."""
        async with self._copy.snapshot() as snapshot:
            owners, self._owners = self._owners, set(self._working)
            if snapshot is not None:
                self._journal.append(TreeChanged(sorted(owners), snapshot.is_whole or None), key, snapshot.blob)
                self.has_changed = True
            yield
            if snapshot is not None:
                await self._journal.flush()

    async def commit(self, key: str = "") -> None:
        async with self.committed_with(key):
            pass

    async def finish(self) -> None:
        """Take the last snapshots, and begin to close the copy."""
        lost = "what changed in the workspace after the last finished call"
        try:
            await self._copy.finish(will_go_on=self.will_go_on)
            await self.commit()
            lost = "the workspace's ignored files"
            await (self._copy.park() if self.will_go_on else self._copy.keep_ignored_output())
            await self.commit()
        except WorkflowError as error:
            self._warn(f"{lost} could not be kept: {error}")
        finally:
            self._closing = asyncio.create_task(self._copy.aclose())

    async def wait_until_closed(self) -> None:
        if self._closing is not None:
            await self._closing

    async def changes(self) -> Changes | None:
        try:
            return await self._copy.changes()
        except WorkflowError as error:
            self._warn(f"the run's changes could not be read: {error}")
            return None


class ShellProvider(Provider):
    """Answers one `sh()` call, whose `options` are its `cwd`, `timeout_ms` and `branch`."""

    def __init__(self, settings: Workspace, options: dict[str, Any]) -> None:
        self._settings = settings
        self._options = options

    async def __call__(self, request: AgentRequest) -> AgentReply:
        assert isinstance(request.workspace, WorkspaceCopy)
        # Two streams must fit in one reply, with room for JSON's escapes.
        most = max(self._settings.max_output_bytes, request.limits.max_value_bytes // 4)
        branch = self._options.pop("branch", None)
        async with nullcontext(request.workspace) if branch is None else request.workspace.view_of(branch) as view:
            result = await view.run(request.prompt, max_output_bytes=most, **self._options)
        if result.truncated:
            message = (
                f"the command exited with {result.exit_code}, but printed more than the {most} bytes that sh() can "
                "give: send its output to a file and read a part, or raise max_value_bytes"
            )
            raise WorkflowError(ErrorCode.SIZE_LIMIT, message, limit="max_value_bytes")
        return AgentReply(structured={"exitCode": result.exit_code, "stdout": result.stdout, "stderr": result.stderr})
