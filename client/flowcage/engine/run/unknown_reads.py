"""Children whose reads are unknown, such as commands and functions. Their replies stand only while no file changes."""

import asyncio
import time

from flowcage.engine.run.child import Child
from flowcage.engine.run.parts import RunParts
from flowcage.engine.run.replay import Replayer
from flowcage.project.links import repository_of
from flowcage.seam.journal import EarlierRun
from flowcage.seam.log import Grounds
from flowcage.seam.text import one_line

_ELSEWHERE = "its reads are unknown, and it worked in another folder"


class UnknownReads:
    """In a workspace the files have a fingerprint. On the host there are only the times at which they changed."""

    def __init__(self, run: RunParts, replayer: Replayer) -> None:
        self._setup = setup = run.setup
        self._workspace = run.workspace
        self._replayer = replayer
        self._folder = folder = run.rules.host_folder
        self._changed_here: str | None = None
        """A file that a call of this attempt has changed on the host."""
        self._changed_since: dict[str, asyncio.Future[str | None]] = {}
        """One that has changed there since an earlier run began, by the id of that run."""
        self.is_watching = (
            folder is not None
            and not setup.default_provider.can_check
            and (setup.spec.plan.reuse is not None or (setup.journal.attempt > 1 and bool(repository_of(folder))))
        )
        """Whether such children work on a project of the host, while older replies may serve."""

    async def earlier_reply(self, child: Child) -> str | None:
        """The reply that another run has for the call, if it stands. Otherwise the call gets the reason."""
        call, run = child.call, child.call.earlier_run
        assert run is not None
        old = run.history.outcomes[call.ticket.key]
        grounds = old.grounds or Grounds()
        can_check = child.provider.serving(call.agent_type).can_check
        if not run.history.is_traced or (can_check and not grounds.can_be_checked):
            call.reason = "what it read was not recorded"
        elif grounds.visit is not None:
            call.reason = await self._difference_in_workspace(child, grounds)
        else:
            call.reason = await self._difference_on_host(run, grounds)
        if call.reason is not None:
            call.earlier_run = None
            return None
        if old.thread is not None:
            # It is stored again, since that run may be removed.
            child.added_to_thread = old.thread.digest, await self._setup.journal.read_body(old.thread.position, run.id)
        return (await self._setup.journal.read_body(old.position, run.id)).decode()

    async def _difference_in_workspace(self, child: Child, grounds: Grounds) -> str | None:
        if grounds.fingerprint is None:
            return "its reads are unknown, and it used the network or ran while files were changed or built"
        if self._workspace is None or child.visit is None:
            return _ELSEWHERE
        await child.visit.enter()
        async with self._workspace.committed_with(child.call.ticket.key, thoroughly=True):
            is_same = child.visit.fingerprint() == grounds.fingerprint
        return None if is_same else "its reads are unknown, and files have changed"

    async def _difference_on_host(self, run: EarlierRun, grounds: Grounds) -> str | None:
        from flowcage.workspace.host_changes import changed_since

        setup = self._setup
        if (grounds.folder, run.plan.folder) != (self._folder and str(self._folder), setup.spec.plan.folder):
            return _ELSEWHERE
        folder = setup.workspace.folder if setup.workspace else self._folder
        if folder is None and setup.project is not None and repository_of(setup.project):
            # A function may read anything, and the project is the best guess.
            folder = setup.project
        if folder is None:
            return None
        if run.id not in self._changed_since:
            self._changed_since[run.id] = asyncio.ensure_future(changed_since(folder, run.created_at))
        path = self._changed_here or await asyncio.shield(self._changed_since[run.id])
        return _changed(path) if path else None

    def note_start(self, child: Child) -> None:
        if self.is_watching:
            child.began_at = time.time()

    async def look_for_changes(self, child: Child) -> None:
        """Once a child has ended."""
        from flowcage.workspace.host_changes import changed_since

        if self._folder and child.began_at and (self._setup.spec.plan.reuse or self._replayer.unused_replies()):
            child.changed_on_host = await changed_since(self._folder, child.began_at)

    def note_change(self, path: str) -> None:
        """The script has got that child's answer, so the calls that it makes from now on may have waited for it."""
        self._changed_here = path
        self._replayer.retire_the_rest(_changed(path))


def _changed(path: str) -> str:
    return f"its reads are unknown, and {one_line(path, 200)} has changed"
