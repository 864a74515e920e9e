"""One thread that does all of an engine's disk work, so that the event loop does none."""

import asyncio
import json
import os
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from flowcage.seam.errors import ErrorCode, WorkflowError
from flowcage.store.database import explained, open_database, store_failed, transaction
from flowcage.store.locks import RunLock
from flowcage.store.run_store import RunStore

T = TypeVar("T")
OnFailure = Callable[[WorkflowError], None]
_CANCEL_POLL_SECONDS = 0.25
# Rows that nobody waits for stay this long, in the hope of sharing a commit with one that somebody does.
_LINGER_SECONDS = 0.02


@dataclass
class Batch:
    """Rows that are committed together. Their order counts only among rows of the same statement."""

    rows: defaultdict[str, list[Sequence[object]]] = field(default_factory=lambda: defaultdict(list))
    writers: set[OnFailure] = field(default_factory=set)
    due: bool = False
    done: asyncio.Event = field(default_factory=asyncio.Event)
    """Set once the rows are committed, or their writers have been told why not."""


class Writer:
    """Work is done in the order in which it was given."""

    def __init__(self, store: RunStore) -> None:
        self.store = store
        self.cancellers: dict[str, Callable[[str], None]] = {}
        """The live runs, each with what to call when another process asks to cancel it."""
        self.locks: dict[object, RunLock] = {}
        """By holder. Only for work in the thread."""
        self._thread = ThreadPoolExecutor(1, "flowcage-store")
        self._opened: tuple[sqlite3.Connection, os.stat_result] | None = None
        self._batch = Batch()
        self._committing: asyncio.Task[None] | None = None
        self._polling = asyncio.create_task(self._poll_for_cancels())
        self._closed = False

    async def call(self, work: Callable[[sqlite3.Connection], T]) -> T:
        if self._closed:
            raise WorkflowError(ErrorCode.CANCELLED, "the engine was closed")
        return await asyncio.wrap_future(self._thread.submit(self._perform, work))

    def unlock(self, holder: object, first: Callable[[sqlite3.Connection], None] | None = None) -> asyncio.Future[None]:
        """Drop the lock that earlier work took for `holder`, if it did. Cancelling does not stop this."""

        def in_thread() -> None:
            if holder in self.locks:
                with suppress(WorkflowError):
                    if first is not None:
                        self._perform(first)
                self.locks.pop(holder).release()

        if self._closed:
            return asyncio.ensure_future(asyncio.sleep(0))
        return asyncio.shield(asyncio.wrap_future(self._thread.submit(in_thread)))

    def add(self, statement: str, row: Sequence[object], on_failure: OnFailure) -> Batch:
        batch = self._batch
        if not batch.rows:
            asyncio.get_running_loop().call_later(_LINGER_SECONDS, self.hurry, batch)
        batch.rows[statement].append(row)
        batch.writers.add(on_failure)
        return batch

    def hurry(self, batch: Batch) -> None:
        if not batch.due:
            batch.due = True
            self._committing = self._committing or asyncio.create_task(self._commit_batches())

    async def close(self) -> None:
        self._polling.cancel()
        if self._batch.rows:
            self.hurry(self._batch)
        await asyncio.wait([task for task in (self._polling, self._committing) if task])
        self._closed = True
        closing = self._thread.submit(self._let_go)
        self._thread.shutdown(wait=False)
        await asyncio.shield(asyncio.wrap_future(closing))

    async def _commit_batches(self) -> None:
        while self._batch.due:
            batch, self._batch = self._batch, Batch()
            try:
                await self.call(partial(_commit, batch))
            except WorkflowError as error:
                for on_failure in batch.writers:
                    on_failure(error)
            batch.rows.clear()
            batch.done.set()
        self._committing = None

    async def _poll_for_cancels(self) -> None:
        while True:
            await asyncio.sleep(_CANCEL_POLL_SECONDS)
            # A store that fails is reported by the next write.
            with suppress(WorkflowError):
                if self.cancellers:
                    live = dict(self.cancellers)
                    for run_id, reason in await self.call(partial(_cancel_requests, list(live))):
                        live[run_id](reason)

    def _perform(self, work: Callable[[sqlite3.Connection], T]) -> T:
        path = self.store.path
        with explained(path):
            # SQLite would go on writing to a file that nobody can find any more.
            if self._opened and not (path.exists() and os.path.samestat(self._opened[1], path.stat())):
                if self.locks:
                    raise store_failed(path, "it was moved or deleted during a run", "put it back, or start again")
                self._let_go()
            if self._opened is None:
                self._opened = open_database(path, create=True), path.stat()
            return work(self._opened[0])

    def _let_go(self) -> None:
        while self.locks:
            self.locks.popitem()[1].release()
        if self._opened is not None:
            self._opened[0].close()
            self._opened = None


def _commit(batch: Batch, database: sqlite3.Connection) -> None:
    with transaction(database):
        for statement, rows in batch.rows.items():
            database.executemany(statement, rows)


def _cancel_requests(run_ids: list[str], database: sqlite3.Connection) -> list[tuple[str, str]]:
    query = "SELECT id, cancel_reason FROM runs WHERE id IN (SELECT value FROM json_each(?)) AND cancel_reason NOTNULL"
    return database.execute(query, (json.dumps(run_ids),)).fetchall()
