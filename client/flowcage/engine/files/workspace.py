"""A run's workspace, kept in step with its journal: where each call works, and the snapshots with its reply."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext
from typing import TYPE_CHECKING

from anyio.to_thread import run_sync

from flowcage.engine.files.replay import FileReplay
from flowcage.engine.files.view import RecordedCheckout, Visit
from flowcage.engine.run.events import Events
from flowcage.engine.run.setup import Setup, StoredWork
from flowcage.seam.cleanup import uninterrupted
from flowcage.seam.errors import WorkflowError
from flowcage.seam.log import BaseCaptured, DiskCreated, TreeChanged
from flowcage.seam.workspace import Changes, Checkout, DiskAddress, NewSnapshot, RunLink, WorkspaceView

if TYPE_CHECKING:
    from flowcage.seam.spool import Spool


class RunWorkspace:
    def __init__(
        self,
        setup: Setup,
        stored: StoredWork,
        events: Events,
        stop_run: Callable[[WorkflowError], None],
        start_over: Callable[[], None],
    ) -> None:
        assert setup.workspace is not None
        self.settings = setup.workspace
        self.has_changed = False
        """Since the run was started, resumed or continued."""
        self.will_go_on = False
        """Whether the run is being suspended. Its worktrees then stay as they are."""
        self._setup = setup
        self._journal = journal = setup.journal
        self._warn = events.warn
        history = journal.history
        run = RunLink(
            *(events.tell, stop_run, journal.disk_owner, self._note_disk, history.disk, history.is_continued),
            before_connecting=lambda view: self.files.recorder.note_connection(view),
        )
        self.copy = self.settings.open(self._base, stored.snapshots, events.warn, run)
        self._lock = asyncio.Lock()
        self.files = FileReplay(setup, stored, self.copy, events, self._commit_also, stop_run, start_over)
        self._closing: asyncio.Task[None] | None = None
        self._put_aside: set[str] = set()
        self._restarted: set[str] = set()

    async def _base(self) -> "Spool":
        base = await self._journal.read_base()
        if base is None:
            base = await self.settings.capture()
            if self._journal.can_suspend:
                # Or the store would compute it, in the one thread that all runs share.
                await run_sync(base.digest)
            self._journal.append(BaseCaptured(is_traced=True), body=base)
            await self._journal.flush()
        return base

    async def _note_disk(self, address: DiskAddress) -> None:
        self._journal.append(DiskCreated(address))
        await self._journal.flush()

    def new_visit(self, key: str) -> Visit | None:
        """A run that is not stored records no steps."""
        return self.files.new_visit(key) if self._journal.can_suspend else None

    async def enter(self, key: str, visit: Visit | None, place: AsyncExitStack, *, isolated: bool) -> WorkspaceView:
        """Where the call with this `key` works. Closing `place` commits its worktree."""
        checkout = self.copy if visit is None else RecordedCheckout(visit)
        # Also if it is not `isolated`, since an agent type may have the provider enter a worktree.
        place.push_async_callback(self._leave, key, checkout)
        return await checkout.enter_worktree(self._setup.worktree_key(key)) if isolated else checkout

    def put_aside(self, key: str) -> None:
        """The call's child will go on later, and must find its worktree as it is."""
        self._put_aside.add(key)

    def restart(self, key: str) -> None:
        """The call's child will begin again, and must not find its worktree."""
        self._restarted.add(key)

    async def _leave(self, key: str, checkout: Checkout) -> None:
        discard = key in self._restarted
        self._restarted.discard(key)
        if self.will_go_on or key in self._put_aside:
            return
        if isinstance(checkout, RecordedCheckout):
            await checkout.leave_worktree(discard=discard)
        else:
            await self.copy.leave_worktree(self._setup.worktree_key(key))

    async def has_background_jobs(self) -> bool:
        return await self.copy.has_background_jobs()

    @asynccontextmanager
    async def committed_with(
        self, key: str, *, thoroughly: bool = False, turns_of: Visit | None = None
    ) -> AsyncIterator[None]:
        """What the block adds to the journal, without yielding, is committed with or after the files as they are."""
        async with self._lock:
            with turns_of.between_steps() if turns_of else nullcontext() as agents_view:
                # While the disk is being filled, all the steps before that have their snapshot.
                snapshot = self._snapshot(key, thoroughly, agents_view=agents_view)
                async with snapshot if self.files.is_whole else nullcontext():
                    yield

    async def _commit_also(self, action: Callable[[], None]) -> None:
        """For the filling of the disk. What `action` adds to the journal is committed together with the files."""
        async with self._lock, self._snapshot("", True, action):
            pass

    @asynccontextmanager
    async def _snapshot(
        self, key: str, thoroughly: bool, action: Callable[[], None] = lambda: None, agents_view: str | None = None
    ) -> AsyncIterator[None]:
        files = self.files
        files.recorder.raise_if_full()
        ended = files.recorder.ended()

        async def record(snapshot: NewSnapshot | None) -> None:
            owners = await files.recorder.record(ended, thoroughly=thoroughly) if files.is_recording else []
            if snapshot is not None:
                self._journal.append(TreeChanged(owners, snapshot.is_whole or None), key, snapshot.blob)
                self.has_changed = True
            action()

        async with self.copy.snapshot(agents_view) as snapshot:
            # What it finds is found only once, and may be another call's work.
            await uninterrupted(record(snapshot))
            yield
            if snapshot is not None:
                await self._journal.flush()

    async def commit(self, key: str = "", *, thoroughly: bool = False) -> None:
        async with self.committed_with(key, thoroughly=thoroughly):
            pass

    async def finish(self) -> None:
        """Take the last snapshots, and begin to close the copy."""
        lost = "what changed in the workspace after the last finished call"
        try:
            await self.files.stop()
            await self.copy.finish(will_go_on=self.will_go_on)
            await self.commit(thoroughly=True)
            if not self.will_go_on:
                self.files.warn_of_mixed_work()
            lost = "the workspace's ignored files"
            if self.files.is_whole or self.files.is_untouched:
                await (self.copy.park() if self.will_go_on else self.copy.keep_ignored_output())
                await self.commit()
        except WorkflowError as error:
            self._warn(f"{lost} could not be kept: {error}")
        finally:
            self._closing = asyncio.create_task(self.copy.aclose())

    async def wait_until_closed(self) -> None:
        if self._closing is not None:
            await self._closing

    async def changes(self) -> Changes | None:
        try:
            return await self.copy.changes()
        except WorkflowError as error:
            self._warn(f"the run's changes could not be read: {error}")
            return None
