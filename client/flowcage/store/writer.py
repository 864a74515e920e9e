"""One thread that does all of an engine's work on its store, so that the event loop does none."""

import asyncio
import contextvars
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TypeVar

from flowcage.seam.errors import ErrorCode, WorkflowError, describe
from flowcage.seam.journal import Command, Disconnected
from flowcage.store.commands import read_commands
from flowcage.store.lease import Commit, Lease, RecentCommits, commit_all
from flowcage.store.run_store import RunStore

T = TypeVar("T")
OnFailure = Callable[[WorkflowError], None]

# Rows that nobody waits for stay this long, in the hope of sharing a commit with one that somebody does.
_LINGER_SECONDS = 0.02


def _closed_engine() -> WorkflowError:
    return WorkflowError(ErrorCode.CANCELLED, "the engine was closed")


@dataclass
class Batch:
    """What all of an engine's runs commit together."""

    commits: dict[Lease, Commit] = field(default_factory=dict)
    on_failure: dict[Lease, OnFailure] = field(default_factory=dict)
    due: bool = False
    done: asyncio.Event = field(default_factory=asyncio.Event)
    """Set once it is committed, or its runs have been told why not."""


class Writer:
    """Work is done in the order in which it was given."""

    def __init__(self, store: RunStore) -> None:
        self.store = store
        self.listening: dict[str, Callable[[Command], None]] = {}
        """The runs that this engine owns, each with what to call when another process asks something of it."""
        self.leases: dict[Lease, OnFailure] = {}
        """Changed only by work in the thread. Any that are left are released at the close."""
        self.pending_writes: deque[Callable[[], None]] = deque()
        """What must reach the store however long that is out of reach. It is tried until the close."""
        self.maybe_ended: deque[str] = deque()
        """Runs that this engine may have ended while they were not live, so that their disks are still to be freed."""
        self.recent_commits = RecentCommits()
        self.batch = Batch()
        self._context = contextvars.copy_context()
        self._thread = ThreadPoolExecutor(1, "flowcage-store", store.database.keep_open)
        self._loop = asyncio.get_running_loop()
        self._committing: Batch | None = None
        self._watchers = [asyncio.create_task(watch) for watch in (self._watch_commands(), self._watch_locks())]
        self._closed = False

    async def call(self, work: Callable[..., T], *arguments: object) -> T:
        if self._closed:
            raise _closed_engine()
        return await asyncio.wrap_future(self._thread.submit(work, *arguments))

    def send(self, work: Callable[[], None]) -> asyncio.Future[None]:
        """For clean-up, which cancelling does not stop, and which has nobody to tell of a fault."""

        def quietly() -> None:
            with suppress(WorkflowError):
                work()

        if self._closed:
            return asyncio.ensure_future(asyncio.sleep(0))
        return asyncio.shield(asyncio.wrap_future(self._thread.submit(quietly)))

    def cancel_when_possible(self, run_id: str, reason: str) -> None:
        def cancel() -> None:
            if self.store.request_cancel(run_id, reason):
                self.maybe_ended.append(run_id)

        self.pending_writes.append(cancel)

    def add_commit(self, lease: Lease, on_failure: OnFailure) -> None:
        """Give `lease` an empty commit in the present `batch`."""
        if not self.batch.commits:
            self._loop.call_later(_LINGER_SECONDS, self.hurry, self.batch)
        self.batch.commits[lease] = Commit()
        self.batch.on_failure[lease] = on_failure

    def hurry(self, batch: Batch) -> None:
        if not batch.due:
            batch.due = True
            if self._committing is None:
                self._committing = batch
                # After the writes to sandboxes that this step causes, so that scripts run while the store commits.
                self._loop.call_soon(self._loop.call_soon, self._start_commit, context=self._context)

    async def commit_now(self) -> None:
        """Wait until all that any run has added so far is committed, or has failed."""
        batch = self.batch
        if batch.commits or self._committing is not None:
            self.hurry(batch)
            await batch.done.wait()

    async def close(self) -> None:
        for watcher in self._watchers:
            watcher.cancel()
        await self.commit_now()
        await asyncio.wait(self._watchers)
        closing = self.send(self._release_all)
        self._closed = True
        self._thread.shutdown(wait=False)
        await closing

    def _start_commit(self) -> None:
        self._committing, self.batch = self.batch, Batch()
        if self._closed:
            self._end_commit(self._committing, dict.fromkeys(self._committing.commits, _closed_engine()))
        else:
            self._thread.submit(self._commit, self._committing)

    def _commit(self, batch: Batch) -> None:
        """In the thread. It uses callbacks and no task, since a lone call waits for each step of the loop."""
        try:
            failed = commit_all(self.store.database, batch.commits)
        except WorkflowError as error:
            failed = dict.fromkeys(batch.commits, error)
        except Exception as error:
            # Whatever it is, those who wait for this batch must hear of it.
            failure = WorkflowError(ErrorCode.STORE_FAILED, f"cannot write to the run store: {describe(error)}")
            failed = dict.fromkeys(batch.commits, failure)
        self._loop.call_soon_threadsafe(self._end_commit, batch, failed, context=self._context)

    def _end_commit(self, batch: Batch, failed: dict[Lease, WorkflowError]) -> None:
        for lease, failure in failed.items():
            batch.on_failure[lease](failure)
        # The commits may be large, and journals keep their last batch.
        batch.commits.clear()
        batch.on_failure.clear()
        batch.done.set()
        self._committing = None
        if self.batch.due:
            self._start_commit()

    async def _watch_commands(self) -> None:
        async for _ in self.store.watch():
            # A store that fails is reported by the next write.
            with suppress(WorkflowError):
                if self.pending_writes:
                    await self.call(self._write_pending)
                if listening := dict(self.listening):
                    for command in await self.call(self._read_commands, listening):
                        listening[command.run_id](command)

    def _read_commands(self, run_ids: Sequence[str]) -> list[Command]:
        return self.store.database.read(lambda connection: read_commands(connection, run_ids))

    async def _watch_locks(self) -> None:
        """It does not use the thread, which may be stuck in a call to a database that is gone."""
        async for _ in self.store.watch():
            for lease, on_failure in self.leases.copy().items():
                if lease.lock.lapsed:
                    message = f"the lease on run {lease.run_id} ran out: this host was frozen, overloaded or cut off"
                    on_failure(Disconnected(ErrorCode.RUN_ACTIVE, message))

    def _write_pending(self) -> None:
        while self.pending_writes:
            try:
                self.pending_writes[0]()
            except Disconnected:
                return
            except WorkflowError:
                # Such as a run that was removed meanwhile.
                pass
            self.pending_writes.popleft()

    def _release_all(self) -> None:
        self._write_pending()
        while self.leases:
            self.leases.popitem()[0].release()
        self.store.database.close()
