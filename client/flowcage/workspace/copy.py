"""One run's live copy, and the views of it that its children get."""

import asyncio
import errno
import hashlib
import os
import posixpath
import re
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress

import anyio

from flowcage.seam.cleanup import uninterrupted
from flowcage.seam.errors import ErrorCode, WorkflowError, invalid, unavailable
from flowcage.seam.limits import MIB
from flowcage.seam.text import one_line, well_formed
from flowcage.seam.workspace import Changes, CommandResult, Warn, Workspace, WorkspaceCopy, WorkspaceView
from flowcage.workspace.changes import read_changes
from flowcage.workspace.egress import Proxy
from flowcage.workspace.git import some
from flowcage.workspace.instance import CHECKOUT, WORKTREES, WorkspaceInstance
from flowcage.workspace.shells import KILLED, Answer, Shells, died
from flowcage.workspace.snapshots import DiskFull, SnapshotRecorder

# Linux takes 128 KiB in one argument.
_LONGEST_ARGUMENT = 120_000
_LAST_SNAPSHOT_SECONDS = 15


def _tree_for(key: str) -> str:
    """Name a worktree by a hash, so that no text from a script reaches a path or a branch's name."""
    return hashlib.sha256(key.encode(errors="replace")).hexdigest()[:12]


def _branch(tree: str) -> str:
    return f"flowcage/{tree}"


class _View(WorkspaceView):
    def __init__(self, copy: "LiveCopy", tree: str) -> None:
        self._copy = copy
        self._tree = tree
        self.original, self.env, self.editing = copy.original, copy.env, copy.editing
        self.folder = CHECKOUT if tree == "." else f"{WORKTREES}/{tree}"
        self.branch = None if tree == "." else _branch(tree)

    async def start(self) -> None:
        await self._copy.start()

    def _path(self, path: str) -> str:
        return posixpath.join(self.folder, _argument("a path", path))

    async def run(
        self,
        command: str,
        *,
        cwd: str | None = None,
        timeout_ms: int | None = None,
        stdin: bytes = b"",
        env: Mapping[str, str] | None = None,
        max_output_bytes: int | None = None,
        on_output: Callable[[], None] | None = None,
    ) -> CommandResult:
        await self.start()
        most_ms = self._copy.settings.command_timeout_ms
        timeout_ms = most_ms if timeout_ms is None else min(timeout_ms, most_ms)
        with self._copy.changing(self._tree):
            return await self._copy.execute(
                command, self._path(cwd or "."), timeout_ms, stdin, env or {}, max_output_bytes, on_output
            )

    async def read(self, path: str, *, max_bytes: int = 16 * MIB) -> bytes:
        await self.start()
        answer = await self._copy.shells.call("read_file", self._path(path), str(max_bytes + 1), limit=max_bytes)
        _raise_for_file(answer, path)
        if answer.stdout.dropped:
            raise OSError(errno.EFBIG, f"The file is larger than {max_bytes} bytes", path)
        return bytes(answer.stdout)

    async def write(self, path: str, content: bytes) -> None:
        await self.start()
        with self._copy.changing(self._tree):
            _raise_for_file(await self._copy.shells.call("write_file", self._path(path), stdin=content), path)


def _argument(what: str, text: str) -> str:
    text = well_formed(text)
    if "\0" in text:
        raise invalid(f"{what} cannot hold a NUL character")
    if len(text.encode()) > _LONGEST_ARGUMENT:
        raise invalid(f"{what} may have at most {_LONGEST_ARGUMENT} bytes; put long text in a file")
    return text


def _raise_for_file(answer: Answer, path: str) -> None:
    if answer.status in (errno.ENOENT, errno.EISDIR):
        raise OSError(answer.status, os.strerror(answer.status), path)
    if answer.status != 0:
        raise OSError(errno.EIO, answer.error_text.rpartition(": ")[2], path)


class LiveCopy(_View, WorkspaceCopy):
    def __init__(
        self,
        settings: Workspace,
        instance: WorkspaceInstance,
        base: Callable[[], Awaitable[bytes]],
        snapshots: Sequence[bytes],
        warn: Warn,
    ) -> None:
        self.original, self.env, self.editing = settings.folder, settings.env, asyncio.Lock()
        super().__init__(self, ".")
        self.settings = settings
        self._instance = instance
        self._load_base = base
        self._snapshots = list(snapshots)
        self._warn = warn
        self.shells = Shells(instance, settings.processes, warn)
        self._recorder = SnapshotRecorder(settings, self.shells, warn)
        self._proxy = Proxy(instance, settings.allow_hosts, warn)
        self._base: asyncio.Future[bytes] | None = None
        self._starting: asyncio.Task[None] | None = None
        self._is_ready = self._closed = False
        self._deadline: asyncio.TimerHandle | None = None
        self._lock = asyncio.Lock()
        """Held for all use of the recorder."""
        self._changed: set[str] = set()
        self._changing: Counter[str] = Counter()
        self._occupied: set[str] = set()
        """The worktrees that have a child."""

    async def start(self) -> None:
        if self._starting is None and not self._closed:
            self._starting = asyncio.create_task(self._start())
        if self._starting is not None and not self._starting.done():
            await asyncio.wait([self._starting])
        if self._starting is None or self._closed:
            raise died("its run has ended")
        self._starting.result()

    def _base_blob(self) -> asyncio.Future[bytes]:
        if self._base is None:
            self._base = asyncio.ensure_future(self._load_base())
        return self._base

    async def _start(self) -> None:
        base = self._base_blob()
        await self._instance.start()
        if missing := (await self._recorder.call("start the workspace", "missing_programs")).split():
            raise unavailable(f"the workspace has no {some(missing)}: it needs sh, git and coreutils or BusyBox")
        await self._recorder.restore(await base, self._snapshots)
        await self._proxy.start()
        if self.settings.setup is not None:
            await self._set_up(self.settings.setup)
        self._is_ready = True

    async def _set_up(self, command: str) -> None:
        timeout_ms = self.settings.setup_timeout_ms
        with self.changing("."):
            done = await self.execute(command, CHECKOUT, timeout_ms, b"", {}, None, None)
        if done.exit_code != 0:
            how = f"passed setup_timeout_ms ({timeout_ms})" if done.timed_out else f"exited with {done.exit_code}"
            said = f"{done.stdout[-500:]}\n{done.stderr[-1000:]}".strip()
            raise unavailable(f"the workspace's setup ({one_line(command)}) {how}: {one_line(said, 1500)}")
        # The snapshots already hold what setup did to recorded files the first time, and every later change to them.
        if self._snapshots:
            await self._recorder.undo_since_stored()

    @contextmanager
    def changing(self, tree: str) -> Iterator[None]:
        self._changing[tree] += 1
        try:
            yield
        finally:
            self._changing[tree] -= 1
            self._changed.add(tree)

    async def execute(
        self,
        command: str,
        folder: str,
        timeout_ms: int,
        stdin: bytes,
        env: Mapping[str, str],
        max_output_bytes: int | None,
        on_output: Callable[[], None] | None,
    ) -> CommandResult:
        settings = self.settings
        variables = {**self._proxy.variables, **settings.env, **env}
        for name, value in variables.items():
            if not re.fullmatch("[A-Za-z_][A-Za-z0-9_]*", name):
                raise invalid(f"{one_line(name)!r} is not the name of a variable")
            variables[name] = _argument(f"the variable {name}", value)
        limit = max_output_bytes or settings.max_output_bytes
        command = _argument("a command", command)
        answer = await self.shells.run(command, folder, variables, stdin, timeout_ms / 1000, limit, on_output)
        note = ""
        if answer.timed_out:
            which = "the workspace's command_timeout_ms" if timeout_ms == settings.command_timeout_ms else "its timeout"
            note = f"\n[killed after {which}, {timeout_ms} ms]\n"
        elif answer.status == KILLED:
            note = f"\n[killed, perhaps for memory: the workspace's memory_mb is {settings.memory_mb}]\n"
        return CommandResult(
            exit_code=answer.status,
            stdout=str(answer.stdout),
            stderr=str(answer.stderr) + note,
            raw_stdout=bytes(answer.stdout),
            timed_out=answer.timed_out,
            truncated=bool(answer.stdout.dropped or answer.stderr.dropped),
        )

    @asynccontextmanager
    async def snapshot(self) -> AsyncIterator[bytes | None]:
        if self._starting is None or not self._starting.done() or self._closed:
            yield None
            return
        self._starting.result()
        async with self._lock:
            changed, self._changed = self._changed, set()
            try:
                await self._scan_changed(changed | set(+self._changing))
                blob = await uninterrupted(self._recorder.prepare_snapshot())
            except BaseException:
                self._changed |= changed
                raise
            yield blob
            if blob is not None:
                self._recorder.snapshot_stored(blob)
                self._snapshots.append(blob)

    async def _scan_changed(self, changed: set[str]) -> None:
        """Rescan the trees that may have changed. A command can reach a worktree from the checkout, and the reverse."""
        if "." in changed or self.shells.has_background_jobs:
            await uninterrupted(self._recorder.scan(self._recorder.trees))
        elif changed:
            await uninterrupted(self._recorder.scan({".", *changed}))

    @asynccontextmanager
    async def worktree(self, key: str) -> AsyncIterator[WorkspaceView]:
        tree = _tree_for(key)
        await self.start()
        try:
            async with self._lock:
                await uninterrupted(self._enter_worktree(tree))
            yield _View(self, tree)
        finally:
            await self.leave_worktree(key)

    async def leave_worktree(self, key: str) -> None:
        tree = _tree_for(key)
        if tree in self._occupied and not self._closed:
            await uninterrupted(self._leave_worktree(tree))

    async def _enter_worktree(self, tree: str) -> None:
        await self._recorder.scan([".", tree])
        if tree not in self._recorder.trees:
            await self._make_worktree(tree)
        self._occupied.add(tree)

    async def _make_worktree(self, tree: str) -> None:
        recorder, branch = self._recorder, _branch(tree)
        is_new = f"refs/heads/{branch}" not in recorder.state
        try:
            start, _, committed = (await recorder.call("make a worktree", "checkout_commit")).partition("\n")
            files = await recorder.object_id("make a worktree", "branch_worktree", branch)
            while True:
                try:
                    await recorder.check_out(tree, f"ref: refs/heads/{branch}", files, files)
                    break
                except DiskFull:
                    await self.shells.call("remove_worktree", tree, "")
                    if not await self._free_a_worktree():
                        raise
        except WorkflowError as error:
            await self.shells.call("remove_worktree", tree, branch if is_new else "")
            raise WorkflowError(ErrorCode.AGENT_START, error.message) from None
        if is_new:
            recorder.state[f"start:{tree}"] = start[:64]
        if committed != recorder.state["files:."]:
            self._warn("the workspace has uncommitted changes, which a worktree does not: it starts from HEAD")
        self._changed.add(tree)

    async def _free_a_worktree(self) -> bool:
        """Remove the oldest worktree whose child has ended, if there is one. Its work stays on its branch."""
        for tree in self._recorder.trees:
            if tree != "." and tree not in self._occupied:
                await self._commit_worktree(tree)
                await self.shells.call("remove_worktree", tree, "")
                self._recorder.forget(tree)
                return True
        return False

    async def _commit_worktree(self, tree: str) -> str | None:
        recorder, branch = self._recorder, _branch(tree)
        await recorder.scan([tree])
        if tree not in recorder.trees:
            return None
        files = recorder.state[f"files:{tree}"]
        return await recorder.object_id(f"commit the work on {branch}", "commit_worktree", tree, branch, files)

    async def _leave_worktree(self, tree: str) -> None:
        async with self._lock:
            self._occupied.discard(tree)
            self._changed.add(tree)
            try:
                tip = await self._commit_worktree(tree)
            except WorkflowError as error:
                self._warn(f"{error}; its files are still in {WORKTREES}/{tree}")
                return
            state = self._recorder.state
            if tip is not None and tip == state.get(f"start:{tree}") and f"left_out:{tree}" not in state:
                await self.shells.call("remove_worktree", tree, _branch(tree))
                self._recorder.forget(tree)

    async def finish(self, *, snapshot_seconds: float = _LAST_SNAPSHOT_SECONDS) -> None:
        if self._starting is not None and not self._is_ready:
            # Nothing has run in it, so there is no last snapshot to take.
            await self.aclose()
        if self._starting is None or self._closed:
            return
        # A command can make git hang in the workspace, and the run's result must not wait long for that.
        self._deadline = asyncio.get_running_loop().call_later(snapshot_seconds, self.shells.close)
        if self.shells.has_background_jobs:
            await self.shells.kill_background_jobs()
            self._changed.add(".")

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
        self._closed = True
        await uninterrupted(self._close())

    async def _close(self) -> None:
        if self._starting is None:
            return
        if self._deadline is not None:
            self._deadline.cancel()
        await self.shells.aclose()
        # With snapshots there are changes to work out, which needs the base even if the start has failed.
        for task in (self._starting, *(() if self._snapshots else [self._base_blob()])):
            task.cancel()
            with suppress(Exception, asyncio.CancelledError), anyio.CancelScope(shield=True):
                await task
        await self._proxy.aclose()
        await self._instance.destroy()
