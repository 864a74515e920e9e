"""Asking for drafts until one passes.

That is a run like any other, of `drafting.js`. So its cost is capped and recorded, and after a kill it is resumed.
"""

import asyncio
import json
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

from flowcage.cli import output
from flowcage.cli.writing.judge import Judge, Verdict
from flowcage.engine.engine import Engine
from flowcage.engine.handle import Run
from flowcage.engine.provider_choice import changed_model, identity_of
from flowcage.runs.text import count
from flowcage.seam.events import AgentStartEvent, Event, QuestionEvent
from flowcage.seam.questions import Question
from flowcage.seam.results import RunResult
from flowcage.seam.routing import routed
from flowcage.seam.stored import StoredRun

_SCRIPT = files("flowcage.cli.writing").joinpath("drafting.js").read_text(encoding="utf-8")
_NAME = "flowcage-write"


@dataclass(frozen=True)
class Drafted:
    result: RunResult
    verdict: Verdict | None
    """On the last draft that was paid for, if there is one."""


class Drafting:
    """`args` are those of `drafting.js`. `folder` is the project in which an unfinished run of it is looked for."""

    def __init__(self, engine: Engine, judge: Judge, args: dict[str, Any], folder: Path) -> None:
        self._engine = engine
        self._runs = engine.runs()
        self._judge = judge
        self._args = args
        self._folder = folder
        self._questions: asyncio.Queue[Question] = asyncio.Queue()
        self._rejected: Verdict | None = None

    async def run(self, max_cost: float | None, on_end: Callable[[Verdict], None]) -> Drafted:
        """`on_end` gets the last verdict before the engine closes, since a kill after the run's end would lose it."""
        self._engine.subscribe(self._on_event)
        async with self._engine, await self._begin(max_cost) as run:
            try:
                await _until_either_ends(run.result(), self._answer_questions(run.id))
            except asyncio.CancelledError as interruption:
                run.cancel(str(interruption))
            verdict = await self._last_verdict(run.id, await run.result())
            if verdict is not None:
                on_end(verdict)
        return Drafted(await run.result(), verdict)

    async def _begin(self, max_cost: float | None) -> Run:
        if unfinished := await self._unfinished_run():
            output.note(f"run {unfinished.id}: going on with the drafts for this task that it has paid for")
            return await self._engine.resume(unfinished.id, args=self._args, max_cost=max_cost)
        run = await self._engine.start(_SCRIPT, args=self._args, max_cost=max_cost)
        output.note(f"run {run.id}: asking for a draft")
        return run

    async def _unfinished_run(self) -> StoredRun | None:
        """The latest run that gave the same model the same prompt, if it was cut short."""
        name = next(iter(self._engine.providers))
        provider = routed(name, self._engine.providers)
        async for run, plan in self._runs.of_workflow(_NAME, self._folder):
            has_the_model = plan.provider == identity_of(name, provider) and not changed_model(plan, provider)
            if (
                plan.script == _SCRIPT
                and has_the_model
                and json.loads(plan.args_json)["prompt"] == self._args["prompt"]
            ):
                return None if run.status in ("completed", "running") else run
        return None

    def _on_event(self, event: Event) -> None:
        if isinstance(event, QuestionEvent):
            self._questions.put_nowait(event.question)
        elif isinstance(event, AgentStartEvent) and not event.reused:
            output.note(f"{event.label}: the model is writing")

    async def _answer_questions(self, run_id: str) -> None:
        while True:
            question = await self._questions.get()
            if question.tool is not None:
                await self._runs.answer(run_id, question.id, "no: only write the script")
                continue
            verdict = await self._judge.verdict(question.text.partition("\n")[2])
            if faults := verdict.faults:
                self._rejected = verdict
                output.note(f"the draft has {count(len(faults), 'fault')}:", "yellow")
            for fault in faults:
                output.note("  " + fault.replace("\n", "\n    "))
            await self._runs.answer(run_id, question.id, list(faults))

    async def _last_verdict(self, run_id: str, result: RunResult) -> Verdict | None:
        """Somebody else can answer a stored question, so only this process's own verdict counts."""
        if result.stop_reason == "completed":
            return await self._judge.verdict(result.value["reply"])
        if result.stop_reason == "cancelled":
            return self._rejected
        for call in reversed((await self._runs.view(run_id)).latest.calls.values()):
            stored = await self._runs.call(run_id, call.key)
            if call.status in ("completed", "reused") and stored is not None and stored.reply_json:
                return await self._judge.verdict(json.loads(stored.reply_json))
        return None


async def _until_either_ends(first: Awaitable[object], second: Awaitable[object]) -> None:
    tasks = [asyncio.ensure_future(each) for each in (first, second)]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        for task in tasks:
            with suppress(asyncio.CancelledError):
                await task
