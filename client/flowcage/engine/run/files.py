"""A run's workspace, kept in step with its journal."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from flowcage.seam.agents import AgentReply, AgentRequest
from flowcage.seam.errors import ErrorCode, WorkflowError
from flowcage.seam.workspace import Changes, Workspace, WorkspaceCopy
from flowcage.store.journal import Journal


class Files:
    def __init__(
        self, workspace: Workspace, journal: Journal | None, snapshots: list[bytes], warn: Callable[[str], None]
    ) -> None:
        self._workspace = workspace
        self._journal = journal
        self._warn = warn
        self.have_changed = False
        """Since the run was started, resumed or continued."""
        self.copy: WorkspaceCopy = workspace.open(self._base, snapshots, warn)

    async def _base(self) -> bytes:
        journal = self._journal
        if (
            journal is not None
            and journal.history.base is not None
            and (base := await journal.call(journal.store.base, journal.run_id))
        ):
            return base
        base = await self._workspace.capture()
        if journal is not None:
            await journal.call(journal.lease.keep_base, base)
        return base

    @asynccontextmanager
    async def committed_with(self) -> AsyncIterator[None]:
        """What the block adds to the journal, without yielding, is committed together with the files as they are."""
        async with self.copy.snapshot() as snapshot:
            if snapshot is not None and self._journal is not None:
                self._journal.add_snapshot(snapshot)
                self.have_changed = True
            yield
            if snapshot is not None and self._journal is not None:
                await self._journal.flush()

    async def commit(self) -> None:
        async with self.committed_with():
            pass

    async def run_command(self, request: AgentRequest, options: dict[str, str | int | None]) -> AgentReply:
        """What answers `sh()`."""
        # Two streams must fit in one reply, with room for JSON's escapes.
        most = max(self._workspace.max_output_bytes, request.limits.max_value_bytes // 4)
        result = await self.copy.run(request.prompt, max_output_bytes=most, **options)  # type: ignore[arg-type]
        if result.truncated:
            message = (
                f"the command exited with {result.exit_code}, but printed more than the {most} bytes that sh() can "
                "give: send its output to a file and read a part, or raise max_value_bytes"
            )
            raise WorkflowError(ErrorCode.SIZE_LIMIT, message, limit="max_value_bytes")
        return AgentReply(structured={"exitCode": result.exit_code, "stdout": result.stdout, "stderr": result.stderr})

    async def finish(self) -> None:
        """Take the last snapshot, and begin to destroy the copy."""
        try:
            await self.copy.finish()
            await self.commit()
        except WorkflowError as error:
            self._warn(f"what changed in the workspace after the last finished call could not be kept: {error}")
        finally:
            self.closing = asyncio.create_task(self.copy.aclose())

    async def changes(self) -> Changes | None:
        try:
            return await self.copy.changes()
        except WorkflowError as error:
            self._warn(f"the run's changes could not be read: {error}")
            return None
