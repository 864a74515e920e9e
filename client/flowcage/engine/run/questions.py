"""A run's open questions: those of `ask()`, and tool calls that wait for approval."""

import asyncio
import hashlib
import json
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from flowcage.engine.run.events import Events
from flowcage.seam.errors import WorkflowError
from flowcage.seam.events import AnswerEvent, QuestionEvent
from flowcage.seam.questions import Approval, Question
from flowcage.store.journal import Journal

OnAnswer = Callable[[str | None], None]
"""Gets the answer as JSON, or `None` once the time is up."""


@dataclass
class _Open:
    question: Question
    on_answer: OnAnswer
    timer: asyncio.TimerHandle | None = None


class Questions:
    def __init__(self, journal: Journal, events: Events) -> None:
        self._journal = journal
        self._events = events
        self._open: dict[str, _Open] = {}
        # Answers that came while the script was still being replayed up to their questions.
        self._early: dict[str, str] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def __bool__(self) -> bool:
        return bool(self._open)

    @property
    def busy(self) -> bool:
        """A suspension now would lose the news of a question."""
        return bool(self._tasks)

    @property
    def next_expiry(self) -> float | None:
        return min((one.question.expires_at for one in self._open.values() if one.question.expires_at), default=None)

    def ask(self, key: str, timeout_ms: int | None, on_answer: OnAnswer, **fields: Any) -> str:
        """`key` names the question in every attempt, so that it is answered once. Returns its id."""
        name = hashlib.sha256(key.encode()).hexdigest()[:12]
        old = self._journal.history.questions.get(name)
        this_attempts = old is not None and old.attempt == self._journal.attempt
        answer = old.answer.decode() if old and old.answer else self._early.pop(name, None)
        if old is not None and (answer is not None or old.expired):
            if this_attempts:
                self._events.emit(AnswerEvent, name, question_id=name, expired=answer is None)
            on_answer(answer)
            return name
        expires_at = old.expires_at if old and this_attempts else timeout_ms and time.time() + timeout_ms / 1000
        entry = self._open[name] = _Open(Question(id=name, expires_at=expires_at, **fields), on_answer)
        if not this_attempts:
            self._journal.add_question(entry.question)
        if expires_at:
            wait = expires_at - time.time()
            entry.timer = asyncio.get_running_loop().call_later(wait, lambda: self._spawn(self._expire(name)))
        self._spawn(self._announce(entry.question))
        return name

    async def approve(self, key: str, seq: int, tool: str, arguments: Any) -> Approval:
        answered: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()
        # The arguments are part of the name, so that an approval can never serve for other ones.
        key = json.dumps([key, tool, arguments], sort_keys=True)
        text = f"May child {seq} call the tool {tool}?"
        name = self.ask(
            key,
            None,
            lambda given: None if answered.done() else answered.set_result(given),
            text=text,
            tool=tool,
            arguments=arguments,
            seq=seq,
        )
        try:
            return Approval.read(json.loads(await answered or "false"))
        finally:
            # Still open only if its child was stopped or restarted: a run that ends or is suspended closes them all.
            if self._open.pop(name, None):
                self._journal.withdraw_question(name)
                self._events.emit(AnswerEvent, name, question_id=name, expired=True)

    def hear(self, name: str, answer: str | None) -> None:
        if (entry := self._open.pop(name, None)) is None:
            if answer is not None:
                self._early[name] = answer
            return
        if entry.timer is not None:
            entry.timer.cancel()
        self._events.emit(AnswerEvent, name, question_id=name, expired=answer is None)
        entry.on_answer(answer)

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        for timer in (one.timer for one in self._open.values() if one.timer):
            timer.cancel()
        self._open.clear()

    async def _announce(self, question: Question) -> None:
        # Whoever hears of it may answer at once.
        await self._journal.flush()
        if question.id in self._open:
            self._events.emit(QuestionEvent, question.id, question=question)

    async def _expire(self, name: str) -> None:
        await self._journal.flush()
        answer = await self._journal.call(self._journal.lease.expire, name)
        self.hear(name, None if answer is None else answer.decode())

    def _spawn(self, work: Coroutine[None, None, None]) -> None:
        def done(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            with suppress(asyncio.CancelledError):
                if isinstance(error := task.exception(), WorkflowError):
                    self._journal.on_failure(error)

        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(done)
