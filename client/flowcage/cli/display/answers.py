"""Answers as a person types them: in a command line, or at a prompt while the run goes on."""

import asyncio
import json
import os
import select
import sys
import termios
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any

from flowcage.cli.display import output
from flowcage.cli.display.keyboard import is_in_the_foreground
from flowcage.cli.display.questions import kind_of_answer, question_text
from flowcage.runs.client import Runs
from flowcage.runs.waiting import needs_an_answer
from flowcage.seam.errors import ErrorCode, WorkflowError, invalid
from flowcage.seam.events import Event, QuestionEvent
from flowcage.seam.questions import Question
from flowcage.seam.text import well_formed
from flowcage.seam.values import read_scalar

# A terminal cuts a longer line off without a word.
_LONGEST_LINE = 4096


def read_answer(question: Question, written: str) -> Any:
    """Text, or JSON where there is a schema. There, text that does not begin like JSON needs no quotes."""
    if well_formed(written) != written:
        raise invalid("the answer is not UTF-8 text; set the terminal to UTF-8")
    if question.tool is not None or (schema := question.answer_schema) is None:
        return written
    if schema.get("type") == "string" and not written.startswith('"'):
        return written
    if written in schema.get("enum", ()):
        return written
    # Where text will do, 3.10 is more likely a version than a number.
    if "string" in schema.get("type", ()) and not written.startswith(("{", "[", '"')):
        return read_scalar(written)
    try:
        return json.loads(written)
    except (ValueError, RecursionError) as error:
        if written.lstrip().startswith(("{", "[", '"')):
            raise invalid(f"question {question.id} has a schema, and the answer is not JSON: {error}") from None
        return written


class AnswerPrompt:
    """Looks after the questions of the run that this command has. Subscribe its `see`.

    `quiet` keeps the progress off the screen. With `stays_awake`, a run that will wake by itself is never given up.
    """

    def __init__(self, quiet: Callable[[], AbstractContextManager[object]], *, stays_awake: bool) -> None:
        self._quiet = quiet
        self._stays_awake = stays_awake
        self._asked = asyncio.Event()
        self._hung_up = False

    def see(self, event: Event) -> None:
        if isinstance(event, QuestionEvent):
            self._asked.set()

    async def until_nobody_can_answer(self, runs: Runs, run_id: str, *, adopted: bool) -> None:
        """It goes by the store, since other processes may answer, and a worker may go on with the run."""
        if not adopted:
            await self._asked.wait()
        async for _ in runs.watch():
            # A store that fails is the engine's to report.
            with suppress(WorkflowError):
                run = await runs.get(run_id)
                if run.questions and not self._hung_up and has_a_terminal():
                    await self._prompt(runs, run_id, run.questions[0])
                elif needs_an_answer(run) and not (self._stays_awake and run.wakes_at):
                    return

    async def _prompt(self, runs: Runs, run_id: str, question: Question) -> None:
        with self._quiet():
            # What was typed before the question was shown is no answer to it.
            with suppress(termios.error):
                termios.tcflush(sys.stdin, termios.TCIFLUSH)
            output.note(question_text(question), "bold")
            while True:
                output.note(f"your answer ({kind_of_answer(question)}), or Ctrl-D to give it later:", "cyan")
                if (line := await self._line_while_open(runs, run_id, question)) is None:
                    return None
                try:
                    if len(line) >= _LONGEST_LINE:
                        raise invalid("the terminal has cut that line; give a long answer to `flowcage answer`")
                    if written := os.fsdecode(line).rstrip("\r\n"):
                        return await runs.answer(run_id, question.id, read_answer(question, written))
                except WorkflowError as error:
                    output.error(error.message)
                    if error.code != ErrorCode.INVALID_ARGUMENT:
                        return None

    async def _line_while_open(self, runs: Runs, run_id: str, question: Question) -> bytes | None:
        terminal = sys.stdin.fileno()
        async for _ in runs.watch():
            if select.select([terminal], [], [], 0)[0]:
                break
            run = await runs.get(run_id)
            if question.id not in [each.id for each in run.questions]:
                output.note(f"question {question.id} is no longer open")
                return None
        with suppress(OSError):
            if line := os.read(terminal, _LONGEST_LINE):
                return line
        self._hung_up = True
        return None


def has_a_terminal() -> bool:
    return output.is_terminal(sys.stdin) and output.is_terminal(sys.stderr) and is_in_the_foreground()
