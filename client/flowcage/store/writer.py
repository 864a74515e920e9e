"""One thread that does all of an engine's work on its store, so that the event loop does none."""

import asyncio
import contextvars
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from flowcage.seam.errors import ErrorCode, WorkflowError, describe
from flowcage.store.base import CutOff
from flowcage.store.lease import Entries, Lease
from flowcage.store.records import Command
from flowcage.store.store import Store

T = TypeVar("T")
OnFailure = Callable[[WorkflowError], None]
_COMMAND_POLL_SECONDS = 0.25
# Rows that nobody waits for stay this long, in the hope of sharing a commit with one that somebody does.
_LINGER_SECONDS = 0.02


@dataclass
class Batch:
    """What all of an engine's runs commit together."""

    work: dict[Lease, tuple[Entries, OnFailure]] = field(default_factory=dict)
    due: bool = False
    done: asyncio.Event = field(default_factory=asyncio.Event)
    """Set once the entries are committed, or their writers have been told why not."""


class Writer:
    """Work is done in the order in which it was given."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.listening: dict[str, Callable[[Command], None]] = {}
        """The runs that this engine holds, each with what to call when another process asks something of it."""
        self.leases: dict[Lease, OnFailure] = {}
        """Changed only by work in the thread. Any that are left are released at the close."""
        self.owed: deque[Callable[[], None]] = deque()
        """What must reach the store however long that is out of reach. It is tried until the close."""
        self.batch = Batch()
        self._context = contextvars.copy_context()
        self._thread = ThreadPoolExecutor(1, "flowcage-store", store.database.keep_open)
        self._committing: asyncio.Task[None] | None = None
        self._chores = [asyncio.create_task(chore) for chore in (self._poll(), self._watch_holds())]
        self._closed = False

    async def call(self, work: Callable[[], T]) -> T:
        if self._closed:
            raise WorkflowError(ErrorCode.CANCELLED, "the engine was closed")
        return await asyncio.wrap_future(self._thread.submit(work))

    def send(self, work: Callable[[], None]) -> asyncio.Future[None]:
        """For clean-up, which cancelling does not stop, and which has nobody to tell of a fault."""

        def quietly() -> None:
            with suppress(WorkflowError):
                work()

        if self._closed:
            return asyncio.ensure_future(asyncio.sleep(0))
        return asyncio.shield(asyncio.wrap_future(self._thread.submit(quietly)))

    def entries(self, lease: Lease, on_failure: OnFailure) -> Entries:
        """Where to add what `lease` will write with the present `batch`."""
        work = self.batch.work
        if not work:
            asyncio.get_running_loop().call_later(_LINGER_SECONDS, self.hurry, self.batch)
        if lease not in work:
            work[lease] = Entries(), on_failure
        return work[lease][0]

    def hurry(self, batch: Batch) -> None:
        if not batch.due:
            batch.due = True
            if self._committing is None:
                self._committing = asyncio.create_task(self._commit_batches(), context=self._context)

    async def close(self) -> None:
        for chore in self._chores:
            chore.cancel()
        if self.batch.work:
            self.hurry(self.batch)
        await asyncio.wait([task for task in (*self._chores, self._committing) if task])
        closing = self.send(self._let_go)
        self._closed = True
        self._thread.shutdown(wait=False)
        await closing

    async def _commit_batches(self) -> None:
        while self.batch.due:
            batch, self.batch = self.batch, Batch()
            try:
                work = [(lease, entries) for lease, (entries, _) in batch.work.items()]
                failed = await self.call(partial(self.store.commit, work))
            except WorkflowError as error:
                failed = dict.fromkeys(batch.work, error)
            except Exception as error:
                # Whatever it is, those who wait for this batch must hear of it.
                surprise = WorkflowError(ErrorCode.STORE_FAILED, f"cannot write to the run store: {describe(error)}")
                failed = dict.fromkeys(batch.work, surprise)
            for lease, failure in failed.items():
                batch.work[lease][1](failure)
            batch.work.clear()
            work = []
            batch.done.set()
        self._committing = None

    async def _poll(self) -> None:
        while True:
            await asyncio.sleep(_COMMAND_POLL_SECONDS)
            # A store that fails is reported by the next write.
            with suppress(WorkflowError):
                if self.owed:
                    await self.call(self._pay_what_is_owed)
                if listening := dict(self.listening):
                    for command in await self.call(partial(self.store.commands, list(listening))):
                        listening[command.run_id](command)

    async def _watch_holds(self) -> None:
        """Apart from the thread, which may be stuck in a call to a database that is gone."""
        while True:
            await asyncio.sleep(_COMMAND_POLL_SECONDS)
            for lease, on_failure in self.leases.copy().items():
                if lease.hold.lapsed:
                    message = f"the lease on run {lease.run_id} ran out: this host was frozen, overloaded or cut off"
                    on_failure(CutOff(ErrorCode.RUN_ACTIVE, message))

    def _pay_what_is_owed(self) -> None:
        while self.owed:
            try:
                self.owed[0]()
            except CutOff:
                return
            except WorkflowError:
                # Such as a run that was removed meanwhile.
                pass
            self.owed.popleft()

    def _let_go(self) -> None:
        self._pay_what_is_owed()
        while self.leases:
            self.leases.popitem()[0].release()
        self.store.database.close()
