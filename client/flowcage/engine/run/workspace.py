"""A run's workspace, kept in step with its journal, and the provider that answers `sh()` in it."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from flowcage.seam.agents import AgentReply, AgentRequest
from flowcage.seam.errors import ErrorCode, WorkflowError
from flowcage.seam.journal import Journal
from flowcage.seam.log import BaseCaptured, TreeChanged
from flowcage.seam.providers import Provider
from flowcage.seam.workspace import Changes, Workspace, WorkspaceCopy, WorkspaceView


class RunWorkspace:
    def __init__(
        self, settings: Workspace, journal: Journal, snapshots: list[bytes], warn: Callable[[str], None]
    ) -> None:
        self.settings = settings
        self.has_changed = False
        """Since the run was started, resumed or continued."""
        self._journal = journal
        self._warn = warn
        self._copy: WorkspaceCopy = settings.open(self._base, snapshots, warn)
        self._closing: asyncio.Task[None] | None = None
        self._working: set[str] = set()
        self._owners: set[str] = set()
        """The calls that have worked here since the last snapshot began."""

    async def _base(self) -> bytes:
        base = await self._journal.read_base()
        if base is None:
            base = await self.settings.capture()
            self._journal.append(BaseCaptured(), body=base)
            await self._journal.flush()
        return base

    async def enter(self, key: str, name: str, place: AsyncExitStack, *, isolated: bool) -> WorkspaceView:
        """Where the call with this `key` works. Closing `place` commits its worktree, which is called `name`."""
        self._working.add(key)
        self._owners.add(key)
        place.callback(self._leave, key)
        if isolated:
            return await place.enter_async_context(self._copy.worktree(name))
        # An agent type may have the provider enter a worktree.
        place.push_async_callback(self._copy.leave_worktree, name)
        return self._copy

    def _leave(self, key: str) -> None:
        self._working.discard(key)
        self._owners.add(key)

    @asynccontextmanager
    async def committed_with(self, key: str) -> AsyncIterator[None]:
        """What the block adds to the journal, without yielding, is committed together with the files as they are."""
        async with self._copy.snapshot() as snapshot:
            owners, self._owners = self._owners, set(self._working)
            if snapshot is not None:
                self._journal.append(TreeChanged(sorted(owners)), key, snapshot)
                self.has_changed = True
            yield
            if snapshot is not None:
                await self._journal.flush()

    async def commit(self, key: str = "") -> None:
        async with self.committed_with(key):
            pass

    async def finish(self) -> None:
        """Take the last snapshot, and begin to destroy the copy."""
        try:
            await self._copy.finish()
            await self.commit()
        except WorkflowError as error:
            self._warn(f"what changed in the workspace after the last finished call could not be kept: {error}")
        finally:
            self._closing = asyncio.create_task(self._copy.aclose())

    async def wait_until_destroyed(self) -> None:
        if self._closing is not None:
            await self._closing

    async def changes(self) -> Changes | None:
        try:
            return await self._copy.changes()
        except WorkflowError as error:
            self._warn(f"the run's changes could not be read: {error}")
            return None


class ShellProvider(Provider):
    """Answers one `sh()` call, whose `options` are its `cwd` and `timeout_ms`."""

    def __init__(self, settings: Workspace, options: dict[str, Any]) -> None:
        self._settings = settings
        self._options = options

    async def __call__(self, request: AgentRequest) -> AgentReply:
        assert request.workspace is not None
        # Two streams must fit in one reply, with room for JSON's escapes.
        most = max(self._settings.max_output_bytes, request.limits.max_value_bytes // 4)
        result = await request.workspace.run(request.prompt, max_output_bytes=most, **self._options)
        if result.truncated:
            message = (
                f"the command exited with {result.exit_code}, but printed more than the {most} bytes that sh() can "
                "give: send its output to a file and read a part, or raise max_value_bytes"
            )
            raise WorkflowError(ErrorCode.SIZE_LIMIT, message, limit="max_value_bytes")
        return AgentReply(structured={"exitCode": result.exit_code, "stdout": result.stdout, "stderr": result.stderr})
