"""A run's open questions: those of `ask()`, and tool calls that wait for approval."""

import asyncio
import json
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from flowcage.engine.run.events import Events
from flowcage.engine.run.setup import Setup
from flowcage.seam.agents import nobody_to_approve
from flowcage.seam.errors import WorkflowError
from flowcage.seam.events import AnswerEvent, QuestionEvent
from flowcage.seam.journal import TOOL_KEY
from flowcage.seam.questions import Approval, Question, question_id

OnAnswer = Callable[[str | None], None]
"""Gets the answer as JSON, or `None` once the time is up."""


@dataclass
class _Open:
    question: Question
    on_answer: OnAnswer
    timer: asyncio.TimerHandle | None = None


class Questions:
    def __init__(self, setup: Setup, events: Events) -> None:
        self._journal = setup.journal
        self._now = setup.clock.now
        self._events = events
        self._stored = setup.journal.history.questions
        self._open: dict[str, _Open] = {}
        heard = setup.journal.history.progress.heard
        self._announced = {
            name for name in self._stored if heard["workflow/question", name] > heard["workflow/answer", name]
        }
        """Those that have a question event, and no answer event since."""
        self._early: dict[str, str] = {}
        """Answers that came while the script was still being replayed up to their questions."""
        self._tasks: set[asyncio.Task[None]] = set()

    def __bool__(self) -> bool:
        return bool(self._open)

    @property
    def busy(self) -> bool:
        """Whether a question is being announced or expired, which a suspension would cut short."""
        return bool(self._tasks)

    @property
    def next_expiry(self) -> float | None:
        return min((one.question.expires_at for one in self._open.values() if one.question.expires_at), default=None)

    def ask(self, key: str, timeout_ms: int | None, on_answer: OnAnswer, **fields: Any) -> str:
        """`key` names the question in every attempt, so that it is answered once. Returns its id."""
        name = question_id(key)
        old = self._stored.get(name)
        if old is not None and old.expired and old.expires_at is None:
            # It was withdrawn, so nobody has decided it.
            old = None
        answer = old.answer.decode() if old and old.answer else self._early.pop(name, None)
        if old is not None and (answer is not None or old.expired):
            self._announce_closed(name, expired=answer is None)
            on_answer(answer)
            return name

        if old is not None and old.attempt == self._journal.attempt:
            question = Question(id=name, expires_at=old.expires_at, **fields)
        else:
            question = Question(id=name, expires_at=timeout_ms and self._now() + timeout_ms / 1000, **fields)
            self._journal.open_question(question)
        entry = self._open[name] = _Open(question, on_answer)
        if question.expires_at:
            wait = question.expires_at - self._now()
            entry.timer = asyncio.get_running_loop().call_later(wait, lambda: self._spawn(self._expire(name)))
        self._spawn(self._announce_once_stored(question))
        return name

    async def approve(self, key: str, seq: int, tool: str, arguments: Any) -> Approval:
        if not self._journal.can_suspend:
            raise nobody_to_approve(tool)
        answered: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()

        def on_answer(given: str | None) -> None:
            if not answered.done():
                answered.set_result(given)

        # The arguments are part of the name, so that an approval can never serve for other ones.
        name = json.dumps([key, tool, arguments], sort_keys=True)
        by_script = key.startswith(TOOL_KEY)
        text = f"May {'the script' if by_script else f'child {seq}'} call the tool {tool}?"
        name = self.ask(name, None, on_answer, text=text, tool=tool, arguments=arguments, seq=seq, by_script=by_script)
        try:
            return Approval.read(json.loads(await answered or "false"))
        finally:
            # The provider may have given up waiting. A run that ends or is suspended has closed them all by now.
            if name in self._open and self._open[name].on_answer is on_answer:
                self._withdraw(name)

    def withdraw_those_of(self, seq: int) -> None:
        """For a child that is stopped or restarted. It may have asked before the run was suspended."""
        attempt = self._journal.attempt
        stored = [name for name, old in self._stored.items() if old.seq == seq and old.attempt == attempt]
        still_open = [name for name, entry in self._open.items() if entry.question.seq == seq]
        for name in dict.fromkeys([*stored, *still_open]):
            self._withdraw(name)

    def hear(self, name: str, answer: str | None) -> None:
        if answer is not None:
            self._journal.close_question(name, answer)
        entry = self._open.pop(name, None)
        if entry is None:
            if answer is not None and name in self._stored:
                self._early[name] = answer
            return
        if entry.timer is not None:
            entry.timer.cancel()
        self._announce(entry.question)
        self._announce_closed(name, expired=answer is None)
        entry.on_answer(answer)

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        for entry in self._open.values():
            if entry.timer is not None:
                entry.timer.cancel()
        self._open.clear()

    def _withdraw(self, name: str) -> None:
        self._open.pop(name, None)
        self._stored.pop(name, None)
        self._early.pop(name, None)
        self._journal.close_question(name, None)
        self._announce_closed(name, expired=True)

    async def _announce_once_stored(self, question: Question) -> None:
        # Whoever hears of it may answer at once.
        await self._journal.flush()
        if question.id in self._open:
            self._announce(question)

    def _announce(self, question: Question) -> None:
        if question.id not in self._announced:
            self._announced.add(question.id)
            self._events.emit(QuestionEvent, {"question": question}, question.id)

    def _announce_closed(self, name: str, *, expired: bool) -> None:
        if name in self._announced:
            self._announced.remove(name)
            self._events.emit(AnswerEvent, {"question_id": name, "expired": expired}, name)

    async def _expire(self, name: str) -> None:
        await self._journal.flush()
        self.hear(name, await self._journal.expire(name))

    def _spawn(self, work: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._on_done)

    def _on_done(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        with suppress(asyncio.CancelledError):
            error = task.exception()
            if isinstance(error, WorkflowError):
                self._journal.on_failure(error)
