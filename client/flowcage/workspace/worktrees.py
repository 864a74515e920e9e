"""Private views of the project: a child's worktree, and a view of a branch. The git commands are in worktrees.sh."""

import asyncio
import hashlib
import secrets
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

from flowcage.seam.cleanup import uninterrupted
from flowcage.seam.errors import ErrorCode, WorkflowError, invalid, unavailable
from flowcage.seam.text import one_line
from flowcage.seam.workspace import Warn
from flowcage.workspace.blobs import Base, State, head_commit
from flowcage.workspace.disk import Disk
from flowcage.workspace.disk_limit import DiskLimit
from flowcage.workspace.ignored_output import name_ignored_output
from flowcage.workspace.scanning import Scanner
from flowcage.workspace.snapshots import SnapshotRecorder
from flowcage.workspace.view import OID, View, argument

_ACTION = "make a worktree"
# The entries of the state that outlast a worktree.
_ABOUT_THE_BRANCH = ("start", "start_files")
_ABOUT_THE_FILES = ("left_out", "ignored_notes")


def name_for(key: str) -> str:
    """Name a worktree by a hash, so that no text from a script reaches a path or a branch's name."""
    return hashlib.sha256(key.encode(errors="replace")).hexdigest()[:12]


@dataclass
class Worktrees:
    checkout: Scanner
    disk: Disk
    limit: DiskLimit
    base: Base
    recorder: SnapshotRecorder
    lock: asyncio.Lock
    """Held for all use of the recorder and the scanners."""
    on_disk: set[str]
    """The worktrees that an earlier part of the attempt left open on this disk."""
    notice_for: Callable[[str], str]
    warn: Warn
    views: dict[str, View] = field(default_factory=dict)
    """All that may be running."""
    scanners: dict[str, Scanner] = field(default_factory=dict)
    """Of those that are a child's worktree."""
    has_moved_refs: bool = False
    """Whether a view that is now gone may have moved a branch since the last snapshot."""
    _beginning: asyncio.Lock = field(default_factory=asyncio.Lock)
    _had_cut_off_steps: bool = False
    """Of the views that are gone."""

    @property
    def has_cut_off_steps(self) -> bool:
        views = (self.checkout.view, *self.views.values())
        return self._had_cut_off_steps or any(view.has_cut_off_steps for view in views)

    async def enter(self, name: str) -> View:
        if name in self.scanners:
            return self.views[name]
        view, state = self._new_view(name), self.recorder.state
        view.branch, view.notice = f"flowcage/{name}", self.notice_for(name)
        try:
            if name in self.on_disk:
                await view.boot(self.disk.instance(name, view.folder))
                self.on_disk.remove(name)
            else:
                await self._begin(view)
        except BaseException as error:
            if name in self.on_disk:
                await uninterrupted(view.shut_down())
            else:
                await uninterrupted(self._discard(view))
            if isinstance(error, WorkflowError) and error.code == ErrorCode.SANDBOX_UNAVAILABLE:
                raise WorkflowError(ErrorCode.AGENT_START, error.message) from None
            raise
        self.scanners[name] = Scanner(view, state, self.base.state["files:."], self.warn)
        return view

    async def _begin(self, view: View) -> None:
        state, name, ref = self.recorder.state, view.name, f"refs/heads/{view.branch}"
        forked = await self._fork(view)
        entries = {"head": f"ref: {ref}"}
        if f"files:{name}" in state:
            # Its child was cut off, and its disk is gone.
            entries = {entry: state[f"{entry}:{name}"] for entry in ("head", "staged", "files")}
        elif ref in state:
            start, start_files = entries["start"], entries["start_files"] = await self._start_of(view, name)
            entries["files"] = await view.object_id(_ACTION, "files_of", state[ref], start, start_files)
            entries["staged"] = await view.object_id(_ACTION, "tree_of", state[ref])
        elif OID.fullmatch(forked.commit):
            entries |= {"files": forked.files, "staged": forked.staged}
            entries |= {"start": forked.commit, "start_files": forked.files}
        else:
            raise unavailable("cannot make a worktree: the workspace's checkout is on no commit")
        if entries["files"] != forked.files:
            await view.call(_ACTION, "restore_files", entries["files"])
        await view.call(_ACTION, "restore_index", entries["head"], entries["staged"], entries["files"])

        async def publish() -> None:
            async with self.lock:
                if ref not in state and "start" in entries:
                    await view.call(_ACTION, "set_refs", stdin=f"update {ref} {entries['start']}\n".encode())
                    state[ref] = entries["start"]
                state.update({f"{entry}:{name}": value for entry, value in entries.items()} | forked.written)

        await uninterrupted(publish())

    @asynccontextmanager
    async def view_of(self, branch: str) -> AsyncIterator[View]:
        checkout, branch = self.checkout.view, argument("a branch", branch)
        for revision in (f"refs/heads/{branch}", branch):
            if OID.fullmatch(commit := str((await checkout.shells.call("find_commit", revision)).stdout).strip()):
                break
        else:
            raise invalid(f"the workspace has no branch {one_line(branch)!r}; a worktree that changed nothing has none")
        view = self._new_view(secrets.token_hex(6))
        try:
            await self._fork(view)
            start = await self._start_of(view, branch.removeprefix("flowcage/"))
            files = await view.object_id(_ACTION, "files_of", commit, *start)
            await view.call(_ACTION, "restore_files", files)
            await view.call(_ACTION, "restore_index", commit, await view.object_id(_ACTION, "tree_of", commit), files)
            yield view
        finally:
            self.has_moved_refs = True
            await uninterrupted(self._discard(view))

    async def _start_of(self, view: View, name: str) -> tuple[str, str]:
        """Return the commit and the files that a worktree began with, or else the base's commit after `setup`."""
        state, base = self.recorder.state, self.base.state
        if f"start_files:{name}" in state:
            return state[f"start:{name}"], state[f"start_files:{name}"]
        committed = await view.object_id(_ACTION, "checked_out", head_commit(base))
        after_setup = state.get("setup:.", base["files:."])
        return head_commit(base), await view.object_id(_ACTION, "graft", committed, base["files:."], after_setup)

    def _new_view(self, name: str) -> View:
        checkout = self.checkout.view
        # The stored turns of an earlier release's children name this path.
        folder = checkout.folder if self.base.at_own_path else f"/workspace/worktrees/{name}"
        self.views[name] = view = View(
            name, folder, checkout.settings, self.limit, self.warn, checkout.before_connecting
        )
        return view

    async def _fork(self, view: View) -> "_Forked":
        """Start `view` with the checkout's files as they are now."""
        checkout, state, name = self.checkout.view, self.recorder.state, view.name
        async with self.lock:
            quiet_at = checkout.quiet_at()
            if self.checkout.is_stale:
                await uninterrupted(self.checkout.scan())
                await uninterrupted(self.recorder.scan_refs())
            commit, staged, files = head_commit(state), state["staged:."], state["files:."]
            written = {key.replace(":.:", f":{name}:", 1): "yes" for key in state if key.startswith("written:.:")}
            is_whole, changed_at = "left_out:." not in state, min(self.checkout.changed_at, checkout.last_step_at)
        async with self.limit.watching():
            is_filled = await self.disk.fork(name, quiet_at)
            await view.boot(self.disk.instance(name, view.folder))
            if not is_filled:
                await view.call(_ACTION, "copy_checkout")
        is_exact = is_whole and quiet_at is not None and quiet_at == checkout.quiet_at()
        async with self._beginning:
            await view.call(_ACTION, "begin_worktree", files)
        if not is_exact:
            # It may have more than was recorded, such as a sibling's latest write. That is not its child's work.
            found = {f"files:{name}": files, f"staged:{name}": staged, **written}
            await Scanner(view, found, self.base.state["files:."], lambda _: None).scan()
            if found[f"files:{name}"] != files:
                files, changed_at = found[f"files:{name}"], time.time()
        # Python's caches compare whole seconds, so they would miss an edit in the same second as the file's last.
        await asyncio.sleep(int(changed_at) + 1 - time.time())
        return _Forked(commit, staged, files, written)

    async def leave(self, name: str, *, discard: bool) -> None:
        async with self.lock:
            scanner = self.scanners.pop(name)
            self.has_moved_refs = True
            try:
                await (self._forget(scanner.view) if discard else self._commit(scanner))
            except WorkflowError as error:
                self.warn(str(error))
        await self._discard(scanner.view)

    async def _forget(self, view: View) -> None:
        state, ref = self.recorder.state, f"refs/heads/{view.branch}"
        await view.shells.kill_background_jobs()
        await view.call(f"delete {view.branch}", "set_refs", stdin=f"delete {ref}\n".encode())
        for key in [key for key in state if key == ref or key.split(":")[1:2] == [view.name]]:
            del state[key]

    async def _commit(self, scanner: Scanner) -> None:
        view, state, name = scanner.view, self.recorder.state, scanner.view.name
        action, ref = f"commit the work on {view.branch}", f"refs/heads/{view.branch}"
        await view.shells.kill_background_jobs()
        if scanner.is_stale:
            await scanner.scan()
        # An earlier release's worktree began with the files of its commit.
        first = state[f"start:{name}"]
        start_files = state.get(f"start_files:{name}", first)
        commits = await view.call(
            action, "commit_worktree", str(view.branch), first, start_files, state[f"files:{name}"]
        )
        start, _, tip = commits.partition(" ")
        if not (OID.fullmatch(start) and OID.fullmatch(tip)):
            raise unavailable(f"cannot {action}: git gave {one_line(commits)!r}")
        state[f"start:{name}"], state[ref] = start, tip
        await name_ignored_output(view, state)
        kept: tuple[str, ...] = _ABOUT_THE_BRANCH
        if tip == first:
            await view.call(action, "set_refs", stdin=f"delete {ref}\n".encode())
            del state[ref]
            kept = ()
        for key in list(state):
            entry, owner, *_ = (*key.split(":"), "")
            if owner == name and entry not in (*kept, *_ABOUT_THE_FILES):
                del state[key]

    async def _discard(self, view: View) -> None:
        await view.shut_down()
        # If the workspace has gone, its whole disk is deleted.
        with suppress(WorkflowError):
            await self.disk.remove_view(view.name)
            await self.checkout.view.shells.call("forget_worktree", view.name)
        self._had_cut_off_steps |= self.views.pop(view.name).has_cut_off_steps


@dataclass(frozen=True)
class _Forked:
    commit: str
    staged: str
    files: str
    written: State
    """Its entries for the files that children have made in the checkout with their tools."""
