"""One thread that does all of an engine's disk work, so that the event loop does none."""

import asyncio
import json
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from flowcage.seam.errors import WorkflowError
from flowcage.store.database import explained, open_database, transaction
from flowcage.store.run_store import RunStore

T = TypeVar("T")
OnFailure = Callable[[WorkflowError], None]
_CANCEL_POLL_SECONDS = 0.25


@dataclass
class _Batch:
    """Rows that are committed together. Their order counts only among rows of the same statement."""

    rows: defaultdict[str, list[Sequence[object]]] = field(default_factory=lambda: defaultdict(list))
    writers: set[OnFailure] = field(default_factory=set)
    done: asyncio.Event = field(default_factory=asyncio.Event)


class Writer:
    def __init__(self, store: RunStore) -> None:
        self.store = store
        self.cancellers: dict[str, Callable[[str], None]] = {}
        """The live runs, each with what to call when another process asks to cancel it."""
        self._thread = ThreadPoolExecutor(1, "flowcage-store")
        self._database: sqlite3.Connection | None = None
        self._batch = _Batch()
        self._committing: asyncio.Task[None] | None = None
        self._polling = asyncio.create_task(self._poll_for_cancels())

    def call(self, work: Callable[[sqlite3.Connection], T]) -> asyncio.Future[T]:
        def in_thread() -> T:
            with explained(self.store.path):
                self._database = self._database or open_database(self.store.path)
                return work(self._database)

        return asyncio.wrap_future(self._thread.submit(in_thread))

    def add(self, statement: str, row: Sequence[object], on_failure: OnFailure) -> asyncio.Event:
        """Queue a row. The event is set once its batch has been committed, or `on_failure` has been called."""
        batch = self._batch
        batch.rows[statement].append(row)
        batch.writers.add(on_failure)
        if self._committing is None:
            self._committing = asyncio.create_task(self._commit_batches())
        return batch.done

    async def _commit_batches(self) -> None:
        while self._batch.rows:
            batch, self._batch = self._batch, _Batch()
            try:
                await self.call(partial(_commit, batch))
            except WorkflowError as error:
                for on_failure in batch.writers:
                    on_failure(error)
            batch.done.set()
        self._committing = None

    async def _poll_for_cancels(self) -> None:
        while True:
            await asyncio.sleep(_CANCEL_POLL_SECONDS)
            # A store that fails is reported by the next write.
            with suppress(WorkflowError):
                if self.cancellers:
                    for run_id, reason in await self.call(partial(_cancel_requests, list(self.cancellers))):
                        if cancel := self.cancellers.get(run_id):
                            cancel(reason)

    async def close(self) -> None:
        self._polling.cancel()
        await asyncio.wait([task for task in (self._polling, self._committing) if task])
        await asyncio.wrap_future(self._thread.submit(self._close_database))
        self._thread.shutdown()

    def _close_database(self) -> None:
        if self._database is not None:
            self._database.close()


def _commit(batch: _Batch, database: sqlite3.Connection) -> None:
    with transaction(database):
        for statement, rows in batch.rows.items():
            database.executemany(statement, rows)


def _cancel_requests(run_ids: list[str], database: sqlite3.Connection) -> list[tuple[str, str]]:
    query = "SELECT id, cancel_reason FROM runs WHERE id IN (SELECT value FROM json_each(?)) AND cancel_reason NOTNULL"
    return database.execute(query, (json.dumps(run_ids),)).fetchall()
