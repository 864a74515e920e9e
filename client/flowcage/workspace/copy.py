"""One run's live copy, from its start or its waking to its end or its wait."""

import asyncio
import hashlib
import logging
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress

from flowcage.project.links import refuse_home
from flowcage.seam.cleanup import uninterrupted
from flowcage.seam.errors import WorkflowError
from flowcage.seam.spool import Spool
from flowcage.seam.workspace import (
    Changes,
    NewSnapshot,
    PathChanges,
    RunLink,
    Unrecorded,
    Warn,
    Workspace,
    WorkspaceCopy,
    WorkspaceView,
)
from flowcage.workspace import building, path_values, unrecorded
from flowcage.workspace.blobs import Base, State
from flowcage.workspace.changes import read_changes
from flowcage.workspace.disk import DISK_NAME, Disk, new_disk_name
from flowcage.workspace.disk_limit import DiskLimit
from flowcage.workspace.disks import remove_disk
from flowcage.workspace.git import some
from flowcage.workspace.ignored_output import keep_ignored_output
from flowcage.workspace.instance import died
from flowcage.workspace.layout import CHECKOUT, require_free_path
from flowcage.workspace.scanning import Scanner
from flowcage.workspace.snapshots import SnapshotRecorder
from flowcage.workspace.view import View
from flowcage.workspace.worktrees import Worktrees, name_for

_LAST_SNAPSHOT_SECONDS = 15
_KEEP_OUTPUT_SECONDS = 60
_JOBS_ENDED = "the workspace's background jobs were ended while the run waited"


class LiveCopy(View, WorkspaceCopy):
    _recorder: SnapshotRecorder
    _scanner: Scanner

    def __init__(
        self,
        settings: Workspace,
        disk_named: Callable[[str], Disk],
        base: Callable[[], Awaitable[Spool]],
        snapshots: Sequence[bytes],
        warn: Warn,
        run: RunLink,
    ) -> None:
        limit = DiskLimit(settings.disk_mb, self._may_have_jobs, self._on_full)
        super().__init__(CHECKOUT, str(settings.folder.resolve()), settings, limit, warn, run.before_connecting)
        self._disk_named = disk_named
        self._load_base = base
        self._snapshots = snapshots
        self._first_snapshots = snapshots
        """Those whose files a new disk begins with."""
        self._may_wake = run.is_continued
        self._taken: State = {}
        """The state at the last `take_changes`."""
        self._run = run
        self._disk: Disk | None = None
        self._worktrees: Worktrees | None = None
        """Set once the copy is ready."""
        self._base: asyncio.Future[Spool] | None = None
        self._starting: asyncio.Task[None] | None = None
        self._halting: asyncio.Task[None] | None = None
        self._closing: asyncio.Task[None] | None = None
        self._is_finished = self._will_go_on = False
        self._had_jobs: list[View] = []
        self._token: str | None = None
        self._deadline: asyncio.TimerHandle | None = None
        self._lock = asyncio.Lock()

    # The start.

    async def start(self) -> None:
        await self._started()
        self._limit.raise_if_full()

    async def begin(self, snapshots: Sequence[bytes], *, may_wake: bool) -> None:
        self._first_snapshots, self._may_wake = snapshots, self._may_wake and may_wake
        await self.start()

    @property
    def head(self) -> str:
        return self._recorder.state["head:."]

    async def _started(self, *, may_build: bool = True) -> Worktrees:
        if self._starting is None and self._closing is None:
            self._starting = asyncio.create_task(self._start(may_build))
        if self._starting is not None and not self._starting.done():
            await asyncio.wait([self._starting])
        if self._starting is not None and self._closing is None:
            self._starting.result()
        if self._worktrees is None or self._closing is not None:
            raise died("its run has ended")
        return self._worktrees

    def _base_blob(self) -> asyncio.Future[Spool]:
        if self._base is None:
            self._base = asyncio.ensure_future(self._load_base())
        return self._base

    async def _start(self, may_build: bool) -> None:
        loading = self._base_blob()
        if may_build and not self._snapshots:
            # There is no disk to go back to, so a new one starts while the folder is being read.
            await self._start_new_disk()
        base, body = Base.decode(await asyncio.shield(loading))
        self._recorder = recorder = SnapshotRecorder(self, base, self._snapshots, self._warn)
        token = recorder.stored.get("parked") if self._may_wake else None
        self.is_woken = is_woken = token is not None and await self._wake(token)
        if not is_woken:
            if not may_build:
                return
            await self._build(base, body)
        state = recorder.state
        state.pop("parked", None)
        self._scanner = Scanner(self, state, base.state["files:."], self._warn)

        def notice_for(view: str) -> str:
            if not (state.get(f"jobs_ended:{view}") and is_woken):
                return ""
            self._warn(_JOBS_ENDED)
            return f"\n[{_JOBS_ENDED}]\n"

        self._taken = dict(state)
        self.notice = notice_for(CHECKOUT)
        on_disk = set(state["on_disk"].split() if is_woken else ())
        assert self._disk is not None
        self._worktrees = Worktrees(
            self._scanner, self._disk, self._limit, base, recorder, self._lock, on_disk, notice_for, self._warn
        )

    async def _wake(self, token: str) -> bool:
        """Take up the disk that the run left. Returns false if it is gone, or if anything has run on it since."""
        address = self._run.last_disk
        if address is None or not DISK_NAME.fullmatch(address["name"]):
            return False
        disk = self._disk_named(address["name"])
        self._disk, self._token, own_path = disk, token, self.folder
        if disk.address["kind"] != address["kind"] or not await disk.reopen():
            await disk.aclose(keep=True)
            self._disk = self._token = None
            return False
        await self.boot(disk.instance(CHECKOUT, self._recorder.stored["folder"]))
        await self._limit.start(disk, int(self._recorder.stored["disk_bytes"]))
        found = str((await self.shells.call("take_token")).stdout).strip()
        self._token = None
        if found != token:
            await self.shut_down()
            await disk.aclose(keep=False)
            self._disk, self.folder = None, own_path
            return False
        return True

    async def _start_new_disk(self) -> Disk:
        refuse_home(self.settings.folder)
        require_free_path(self.folder)
        await self._remove_last_disk()
        self._disk = disk = self._disk_named(new_disk_name(self._run.disk_owner))
        await self._run.note_disk(disk.address)
        if shown := await disk.create():
            self._run.tell(shown)
        await self.boot(disk.instance(CHECKOUT, self.folder))
        return disk

    async def _build(self, base: Base, body: Spool) -> None:
        for warning in base.warnings:
            self._warn(warning)
        disk = self._disk or await self._start_new_disk()
        is_built_in = await building.move_into_place(self, disk, base)
        await self._limit.start(disk)
        async with self._limit.watching():
            await building.check_out_base(self, disk, base, body, is_built_in=is_built_in)
        scanner = Scanner(self, self._recorder.state, base.state["files:."], lambda _: None)
        await building.run_setup(self)
        await building.catch_up(scanner, self._recorder, base, self._first_snapshots)

    async def _remove_last_disk(self) -> None:
        if self._run.last_disk is not None:
            try:
                await remove_disk(self._run.last_disk)
            except WorkflowError as error:
                logging.getLogger("flowcage").warning("%s; `flowcage prune` removes what is left", error)

    # While it runs.

    def _views(self) -> list[View]:
        """Those that are running. The checkout is last, since it must outlast the others."""
        return [view for view in (*(self._worktrees.views.values() if self._worktrees else ()), self) if view.is_up]

    def _may_have_jobs(self) -> bool:
        return any(view.shells.has_background_jobs for view in self._views())

    async def has_background_jobs(self) -> bool:
        with suppress(WorkflowError):
            for view in self._views():
                await view.shells.forget_ended_jobs()
        return self._may_have_jobs()

    def _on_full(self, error: WorkflowError) -> None:
        self._halting = asyncio.create_task(self._shut_down_views())
        self._run.stop(error)

    async def _shut_down_views(self) -> None:
        await asyncio.gather(*(view.shut_down() for view in self._views() if view is not self))
        await self.shut_down()

    @asynccontextmanager
    async def snapshot(self, agents_view: str | None = None) -> AsyncIterator[NewSnapshot | None]:
        if self._starting is not None and self._starting.done() and self._closing is None:
            self._starting.result()
        if self._worktrees is None or self._closing is not None:
            yield None
            return
        async with self._lock:
            if not self._is_finished:
                self._limit.raise_if_full()
            snapshot = await uninterrupted(self._prepare_snapshot(self._worktrees, agents_view))
            yield snapshot
            if snapshot is not None:
                self._recorder.confirm(snapshot)
                self._snapshots = self._recorder.snapshots

    async def _prepare_snapshot(self, worktrees: Worktrees, agents_view: str | None) -> NewSnapshot | None:
        await self._scan(worktrees, agents_view)
        return await self._recorder.prepare()

    async def _scan(self, worktrees: Worktrees, agents_view: str | None = None) -> None:
        state = self._recorder.state
        # Otherwise each agent's every turn would scan the worktrees of all the others.
        due = [each for name, each in worktrees.scanners.items() if name == agents_view or not each.view.agents_at_work]
        stale = [each for each in (self._scanner, *due) if each.view.is_up and each.is_stale]
        worktrees.has_moved_refs |= bool(stale)
        for scanner in stale:
            await scanner.scan()
            if not scanner.view.notice:
                state.pop(f"jobs_ended:{scanner.view.name}", None)
        if worktrees.has_moved_refs:
            await self._recorder.scan_refs()
            worktrees.has_moved_refs = False

    async def take_changes(self, *, scan: bool) -> PathChanges:
        if self._worktrees is None or self._closing is not None:
            return {}
        if scan:
            async with self._lock:
                await self._scan(self._worktrees)
        before, self._taken = self._taken, dict(self._recorder.state)
        return await path_values.changes_between(self, before, self._taken)

    async def add_objects(self, snapshots: Sequence[bytes]) -> None:
        await building.add_objects(self, (await self._started()).base, snapshots)

    async def put(self, values: Mapping[str, str | None]) -> None:
        worktrees = await self._started()
        async with self._lock, self._limit.watching():
            await path_values.put({CHECKOUT: self._scanner, **worktrees.scanners}, self._recorder.state, values)
            self._taken = dict(self._recorder.state)

    async def scan_unrecorded(self, view: str) -> Unrecorded:
        # A worktree that has been left is still up for a moment, while its shells close.
        is_open = view == CHECKOUT or (self._worktrees is not None and view in self._worktrees.scanners)
        found = next((each for each in self._views() if each.name == view), None)
        if found is None or not is_open or self._closing is not None:
            return Unrecorded([], [], False, True)
        return await unrecorded.scan(found)

    async def save_unrecorded(self, changed: Unrecorded, most_bytes: int) -> bytes | None:
        return await unrecorded.save(self, changed, most_bytes)

    async def restore_unrecorded(self, archive: bytes, *, only_missing: bool) -> None:
        async with self._limit.watching():
            await unrecorded.restore(self, archive, only_missing=only_missing)
        self.note_change()

    def fingerprint(self) -> str:
        state = self._recorder.state
        # The branch of a worktree that is still open holds nothing yet.
        refs = [key for key in state if key.startswith("refs/") and f"files:{key.rpartition('/')[2]}" not in state]
        entries = [(key, state[key]) for key in ("files:.", "staged:.", "head:.", *sorted(refs))]
        assert self._disk is not None
        return hashlib.sha256(ascii((entries, self.settings.setup, self._disk.version)).encode()).hexdigest()[:32]

    def worktree_name(self, key: str) -> str:
        return name_for(key)

    async def enter_worktree(self, key: str) -> WorkspaceView:
        await self.start()
        return await (await self._started()).enter(name_for(key))

    async def leave_worktree(self, key: str, *, discard: bool = False) -> None:
        worktrees, name = self._worktrees, name_for(key)
        if worktrees is not None and name in worktrees.scanners and self._closing is None and not self._limit.error:
            await uninterrupted(worktrees.leave(name, discard=discard))

    @asynccontextmanager
    async def view_of(self, branch: str) -> AsyncIterator[WorkspaceView]:
        await self.start()
        async with (await self._started()).view_of(branch) as view:
            yield view

    # The end.

    async def finish(self, *, will_go_on: bool = False, snapshot_seconds: float = _LAST_SNAPSHOT_SECONDS) -> None:
        self._will_go_on = will_go_on
        if will_go_on and self._token is not None and self._starting is not None:
            # A wake that is cut off may have taken the disk's token, and then the next would not trust the disk.
            await asyncio.wait([self._starting], timeout=snapshot_seconds)
        if self._starting is not None and self._worktrees is None:
            # Nothing has run in it, so there is no last snapshot to take.
            await self.aclose()
        if self._worktrees is None or self._closing is not None:
            return
        if self._halting is not None and self._disk is not None:
            # The flood has ended with its programs, and the work that was done before it can still be recorded.
            await self._halting
            await self.boot(self._disk.instance(CHECKOUT, self.folder))
        self._is_finished = True
        self._close_shells_after(snapshot_seconds)
        await self.has_background_jobs()
        self._had_jobs = [view for view in self._views() if view.shells.has_background_jobs]
        for view in self._had_jobs:
            await view.shells.kill_background_jobs()

    def _close_shells_after(self, seconds: float) -> None:
        """A command can make git hang in the workspace, and the run's result must not wait long for that."""

        def close() -> None:
            for view in self._views():
                view.shells.close()

        if self._deadline is not None:
            self._deadline.cancel()
        self._deadline = asyncio.get_running_loop().call_later(seconds, close)

    async def park(self) -> None:
        if self._is_finished and self._closing is None and self._worktrees is not None:
            state, self._token = self._recorder.state, secrets.token_hex(8)
            if self._had_jobs or self._worktrees.has_cut_off_steps:
                await self.shells.call("remove_git_locks")
            await self.call("keep the workspace's disk", "put_token", self._token)
            state |= {"parked": self._token, "folder": self.folder, "disk_bytes": str(self._limit.used)}
            state["on_disk"] = " ".join(sorted(self._worktrees.on_disk.union(self._worktrees.scanners)))
            state |= {f"jobs_ended:{view.name}": "yes" for view in self._had_jobs if f"files:{view.name}" in state}

    async def keep_ignored_output(self) -> None:
        if self._starting is None and self._run.last_disk is not None and self._run.is_continued:
            # Nothing has run since the last wait, but commands did before it.
            with suppress(WorkflowError):
                await self._started(may_build=False)
        if self._worktrees is not None and self._closing is None and not self._limit.error:
            self._close_shells_after(_KEEP_OUTPUT_SECONDS)
            async with self._lock:
                await keep_ignored_output(self, self._recorder.state)

    async def changes(self) -> Changes:
        if not self._snapshots:
            return Changes()
        base = await asyncio.shield(self._base_blob())
        try:
            changes = await read_changes(base, self._snapshots)
        except WorkflowError as error:
            changes = Changes(left_out=(f"everything: {error}",))
        if changes.left_out:
            self._warn(f"the patch leaves out {some(changes.left_out)}")
        return changes

    async def aclose(self) -> None:
        self._closing = self._closing or asyncio.create_task(self._close())
        await uninterrupted(self._closing)

    async def _close(self) -> None:
        if self._deadline is not None:
            self._deadline.cancel()
        for view in self._views():
            view.shells.close()
        # With snapshots there are changes to work out, which needs the base even if the start has failed.
        for task in (self._starting, None if self._snapshots else self._base):
            if task is not None:
                task.cancel()
                await asyncio.gather(task, return_exceptions=True)
        await self._limit.aclose()
        if self._halting is not None:
            await self._halting
        await self._shut_down_views()
        if self._disk is not None:
            is_parked = self._token is not None and self._recorder.stored.get("parked") == self._token
            await self._disk.aclose(keep=is_parked and self._will_go_on)
        elif not self._will_go_on:
            await self._remove_last_disk()
