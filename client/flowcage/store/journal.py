"""Recording one attempt at one run."""

import asyncio
import json
import logging
import secrets
import sqlite3
import time
from collections.abc import Callable, Iterable
from dataclasses import asdict
from typing import Self

from pydantic import BaseModel

from flowcage.seam.agents import Usage
from flowcage.seam.errors import WorkflowError
from flowcage.seam.events import Event
from flowcage.seam.meta import Meta
from flowcage.seam.plan import Plan
from flowcage.seam.results import ChildFailure, RunResult
from flowcage.store.database import transaction
from flowcage.store.history import History, read_history
from flowcage.store.locks import RunLock
from flowcage.store.writer import Batch, Writer


class Journal:
    """Holds the run's lock from its creation until `finish` or `release`."""

    def __init__(self, writer: Writer, run_id: str) -> None:
        self.run_id = run_id
        self.history = History(seed=secrets.token_hex(16))
        self._writer = writer
        self._attempt = 1
        self._begun = False
        self._deliveries = 0
        self._last_batch: Batch | None = None
        self._failure: WorkflowError | None = None
        self._on_failure: Callable[[WorkflowError], None] = lambda _: None

    @classmethod
    async def create(cls, writer: Writer, run_id: str) -> Self:
        journal = cls(writer, run_id)
        try:
            await writer.call(lambda _: journal._lock())
        except BaseException:
            journal.release()
            raise
        return journal

    @classmethod
    async def reopen(cls, writer: Writer, run: str) -> tuple[Self, Plan]:
        journal = cls(writer, run)
        try:
            return journal, await writer.call(journal._take_over)
        except BaseException:
            journal.release()
            raise

    def _lock(self) -> None:
        self._writer.locks[self] = RunLock(self._writer.store.locks, self.run_id)

    def _take_over(self, database: sqlite3.Connection) -> Plan:
        self.run_id = self._writer.store.get(self.run_id).id
        self._lock()
        plan = self._writer.store.plan(self.run_id)
        self.history = read_history(database, self.run_id)
        self._attempt = self.history.attempts + 1
        return plan

    async def begin_attempt(self, plan: Plan, meta: Meta) -> None:
        def insert(database: sqlite3.Connection) -> None:
            now, origin = time.time(), json.dumps(self._writer.store.origin)
            described = meta.model_dump_json(exclude_defaults=True)
            with transaction(database):
                database.execute(
                    "INSERT INTO runs VALUES (?, ?, ?, NULL) ON CONFLICT (id) DO UPDATE SET cancel_reason = NULL",
                    (self.run_id, now, self.history.seed),
                )
                # A store object with no origin of its own keeps the last attempt's.
                database.execute(
                    "INSERT INTO attempts (run_id, attempt, started_at, meta, plan, origin) VALUES (?1, ?2, ?3, ?4, "
                    "?5, coalesce(nullif(?6, '{}'), "
                    "(SELECT origin FROM attempts WHERE run_id = ?1 AND attempt = ?2 - 1), '{}'))",
                    (self.run_id, self._attempt, now, described, json.dumps(asdict(plan)), origin),
                )
            self._begun = True

        await self._writer.call(insert)

    def release(self) -> None:
        """Give up before the script has run. The store is left as it was."""
        self._writer.unlock(self, first=self._withdraw_attempt)

    def _withdraw_attempt(self, database: sqlite3.Connection) -> None:
        if self._begun:
            with transaction(database):
                database.execute("DELETE FROM attempts WHERE run_id = ? AND attempt = ?", (self.run_id, self._attempt))
                if self._attempt == 1:
                    database.execute("DELETE FROM runs WHERE id = ?", (self.run_id,))

    def watch(self, on_failure: Callable[[WorkflowError], None], on_cancel: Callable[[str], None]) -> None:
        self._on_failure = on_failure
        self._writer.cancellers[self.run_id] = on_cancel

    def add_event(self, event: Event, call_key: str | None) -> None:
        statement = "INSERT INTO events VALUES (NULL, ?, ?, ?, ?, CAST(? AS TEXT))"
        self._add(statement, self.run_id, self._attempt, time.time(), call_key, _utf8_json(event, without="run"))

    def add_call(
        self,
        key: str,
        prompt: str,
        options_json: str,
        reply_json: str | None,
        failure: ChildFailure | None,
        usage: Usage | None,
    ) -> None:
        details = (usage and usage.model_dump_json(), failure and failure.model_dump_json(), options_json)
        statement = "INSERT INTO calls VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?)"
        self._add(statement, self.run_id, self._attempt, key, int(reply_json is not None), *details, prompt, reply_json)

    def add_delivery(self, key: str) -> None:
        self._deliveries += 1
        self._add("INSERT INTO deliveries VALUES (?, ?, ?, ?)", self.run_id, self._attempt, self._deliveries, key)

    def add_readings(self, key: str, numbers: list[float]) -> None:
        self._add("INSERT INTO readings VALUES (NULL, ?, ?, ?)", self.run_id, key, json.dumps(numbers))

    def retire(self, keys: Iterable[str]) -> None:
        """These replies of earlier attempts stay on record, but are never reused."""
        for key in self.history.replies.keys() & keys:
            self._add("UPDATE calls SET reusable = 0 WHERE id = ?", self.history.replies[key])

    async def recall(self, key: str) -> str:
        def read(database: sqlite3.Connection) -> str:
            row = database.execute("SELECT reply FROM calls WHERE id = ?", (self.history.replies[key],)).fetchone()
            if not isinstance(row[0], str):
                raise TypeError("a finished call has no reply")
            return row[0]

        return await self._writer.call(read)

    async def settle(self) -> None:
        """Wait until all that was added is committed, or has failed."""
        if batch := self._last_batch:
            self._writer.hurry(batch)
            await batch.done.wait()

    async def flush(self) -> None:
        """Wait until all that was added is committed. Raises `STORE_FAILED` if some of it could not be."""
        await self.settle()
        if self._failure is not None:
            raise self._failure

    def finish(self, result: RunResult, value_json: bytes) -> asyncio.Task[None]:
        self._writer.cancellers.pop(self.run_id, None)
        statement = (
            "UPDATE attempts SET ended_at = ?, summary = CAST(? AS TEXT), value = CAST(? AS TEXT) "
            "WHERE run_id = ? AND attempt = ?"
        )
        summary = _utf8_json(result, without="value")
        self._add(statement, time.time(), summary, value_json, self.run_id, self._attempt)

        async def unlock_when_written() -> None:
            await self.settle()
            await self._writer.unlock(self)

        self._finishing = asyncio.create_task(unlock_when_written())
        return self._finishing

    def with_failure_noted(self, result: RunResult) -> RunResult:
        """A result that could not be stored is still the caller's, with a warning."""
        if self._failure is not None and result.error_code != self._failure.code:
            warning = f"the end of the run was not stored: {self._failure}"
        elif self._last_batch is not None and not self._last_batch.done.is_set():
            warning = "the end of the run is not stored yet: the run store is locked by another program, or slow"
        else:
            return result
        logging.getLogger("flowcage").warning("%s", warning)
        return result.model_copy(update={"warnings": (*result.warnings, warning)})

    def _add(self, statement: str, *row: object) -> None:
        self._last_batch = self._writer.add(statement, row, self._fail)

    def _fail(self, error: WorkflowError) -> None:
        self._failure = self._failure or error
        self._on_failure(error)


def _utf8_json(model: BaseModel, *, without: str) -> bytes:
    # Never a `str`, in which one emoji would make every character of a long log four bytes wide.
    return model.__pydantic_serializer__.to_json(model, exclude={without}, exclude_none=True)
