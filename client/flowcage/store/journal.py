"""Recording one attempt at one run."""

import asyncio
import json
import logging
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any, Self

from flowcage.seam.agents import Usage
from flowcage.seam.errors import WorkflowError
from flowcage.seam.events import Event
from flowcage.seam.meta import Meta
from flowcage.seam.plan import Plan
from flowcage.seam.results import ChildFailure, RunResult
from flowcage.store.locks import RunLock
from flowcage.store.records import History
from flowcage.store.writer import Writer


class Journal:
    """Holds the run's lock from its creation until `finish` or `release`."""

    def __init__(self, writer: Writer, run_id: str, lock: RunLock, history: History) -> None:
        self.run_id = run_id
        self.history = history
        self._writer = writer
        self._lock = lock
        self._attempt = history.attempts + 1
        self._deliveries = 0
        self._written = asyncio.Event()
        self._failure: WorkflowError | None = None
        self._on_failure: Callable[[WorkflowError], None] = lambda _: None

    @classmethod
    async def create(cls, writer: Writer, run_id: str) -> Self:
        lock = await writer.call(lambda _: RunLock(writer.store.locks, run_id))
        return cls(writer, run_id, lock, History(seed=secrets.token_hex(16)))

    @classmethod
    async def reopen(cls, writer: Writer, run: str) -> tuple[Self, Plan]:
        def lock_and_read(_: object) -> tuple[str, RunLock, History, Plan]:
            store = writer.store
            run_id = store.get(run).id
            lock = RunLock(store.locks, run_id)
            try:
                plan = store.plan(run_id)
                return run_id, lock, store.history(run_id), plan
            except BaseException:
                lock.release()
                raise

        run_id, lock, history, plan = await writer.call(lock_and_read)
        return cls(writer, run_id, lock, history), plan

    async def begin_attempt(self, plan: Plan, meta: Meta) -> None:
        now = time.time()
        self._add(
            "INSERT INTO runs VALUES (?, ?, ?, ?, ?, NULL) ON CONFLICT (id) DO UPDATE SET "
            "origin = iif(excluded.origin = '{}', origin, excluded.origin), "
            "attempt = excluded.attempt, cancel_reason = NULL",
            (now, self.history.seed, json.dumps(self._writer.store.origin), self._attempt),
        )
        self._add(
            "INSERT INTO attempts (run_id, attempt, started_at, meta, plan) VALUES (?, ?, ?, ?, ?)",
            (self._attempt, now, meta.model_dump_json(exclude_defaults=True), json.dumps(asdict(plan))),
        )
        await self.flush()

    def watch(self, on_failure: Callable[[WorkflowError], None], on_cancel: Callable[[str], None]) -> None:
        self._on_failure = on_failure
        self._writer.cancellers[self.run_id] = on_cancel

    def add_event(self, event: Event, call_key: str | None) -> None:
        data = event.model_dump_json(exclude={"run"}, exclude_none=True)
        statement = "INSERT INTO events (run_id, attempt, time, call_key, data) VALUES (?, ?, ?, ?, ?)"
        self._add(statement, (self._attempt, time.time(), call_key, data))

    def add_call(
        self,
        key: str,
        prompt: str,
        options: dict[str, Any],
        reply_json: str | None,
        failure: ChildFailure | None,
        usage: Usage | None,
    ) -> None:
        # A call that was cancelled while its reply was being committed keeps that reply.
        statement = (
            "INSERT INTO calls VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (run_id, key) DO UPDATE SET "
            "reusable = excluded.reusable, usage = excluded.usage, failure = excluded.failure, "
            "reply = excluded.reply WHERE NOT reusable OR excluded.reusable"
        )
        details = (usage and usage.model_dump_json(), failure and failure.model_dump_json(), json.dumps(options))
        self._add(statement, (key, reply_json is not None, *details, prompt, reply_json))

    def add_delivery(self, key: str) -> None:
        self._deliveries += 1
        self._add("INSERT INTO deliveries VALUES (?, ?, ?, ?)", (self._attempt, self._deliveries, key))

    def add_readings(self, key: str, numbers: list[float]) -> None:
        self._add("INSERT INTO readings (run_id, key, numbers) VALUES (?, ?, ?)", (key, json.dumps(numbers)))

    def retire(self, keys: list[str]) -> None:
        """These replies stay on record, but are never reused."""
        for key in keys:
            self._add("UPDATE calls SET reusable = 0 WHERE run_id = ? AND key = ?", (key,))

    async def recall(self, key: str) -> str:
        query = "SELECT reply FROM calls WHERE run_id = ? AND key = ?"
        reply: str = await self._writer.call(lambda database: database.execute(query, (self.run_id, key)).fetchone()[0])
        return reply

    async def flush(self) -> None:
        """Wait until all that was added is committed. Raises `STORE_FAILED` if some of it could not be."""
        await self._written.wait()
        if self._failure is not None:
            raise self._failure

    def finish(self, result: RunResult, value_json: bytes) -> asyncio.Task[None]:
        self._add(
            "UPDATE attempts SET ended_at = ?3, summary = ?4, value = CAST(?5 AS TEXT) "
            "WHERE run_id = ?1 AND attempt = ?2",
            (self._attempt, time.time(), result.model_dump_json(exclude={"value"}), value_json),
        )

        async def release_when_written() -> None:
            try:
                await self._written.wait()
            finally:
                self.release()

        self._finishing = asyncio.create_task(release_when_written())
        return self._finishing

    def with_failure_noted(self, result: RunResult) -> RunResult:
        """A result that could not be stored is still the caller's, with a warning."""
        if self._failure is None or result.error_code == self._failure.code:
            return result
        warning = f"the end of the run was not stored: {self._failure}"
        logging.getLogger("flowcage").warning("%s", warning)
        return result.model_copy(update={"warnings": (*result.warnings, warning)})

    def release(self) -> None:
        self._writer.cancellers.pop(self.run_id, None)
        self._lock.release()

    def _add(self, statement: str, row: Sequence[object]) -> None:
        self._written = self._writer.add(statement, (self.run_id, *row), self._fail)

    def _fail(self, error: WorkflowError) -> None:
        self._failure = self._failure or error
        self._on_failure(error)
