"""Reading a person's answers, from a command line or from a prompt while the run goes on."""

import asyncio
import json
import os
import select
import sys
import termios
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any

from flowcage.cli import output
from flowcage.cli.display.keyboard import is_in_the_foreground
from flowcage.cli.display.questions import kind_of_answer, question_text
from flowcage.runs.client import Runs
from flowcage.runs.waiting import needs_an_answer
from flowcage.seam.errors import ErrorCode, WorkflowError, invalid
from flowcage.seam.events import Event, QuestionEvent
from flowcage.seam.questions import Question
from flowcage.seam.text import well_formed
from flowcage.seam.values import read_scalar

_PAUSE_SECONDS = 0.1
# A terminal silently cuts off a longer line.
_LONGEST_LINE = 4096


def read_answer(question: Question, written: str) -> Any:
    """Turn typed text into an answer.

    It is parsed as JSON if the question has a schema, but text that does not begin like JSON needs no quotes.
    """
    if well_formed(written) != written:
        raise invalid("the answer is not UTF-8 text; set the terminal to UTF-8")
    schema = question.answer_schema
    if question.tool is not None or schema is None:
        return written
    if schema.get("type") == "string" and not written.startswith('"'):
        return written
    if written in schema.get("enum", ()):
        return written
    # Where the schema allows text, 3.10 is more likely a version than a number.
    if "string" in schema.get("type", ()) and not written.startswith(("{", "[", '"')):
        return read_scalar(written)
    try:
        return json.loads(written)
    except (ValueError, RecursionError) as error:
        if written.lstrip().startswith(("{", "[", '"')):
            raise invalid(f"question {question.id} has a schema, and the answer is not JSON: {error}") from None
        return written


class AnswerPrompt:
    """Asks a run's questions on the terminal. Subscribe its `on_event` to the engine.

    `quiet` keeps the progress display off the screen while a person types. With `stays_awake`, it keeps waiting for a
    run that will wake by itself.
    """

    def __init__(self, quiet: Callable[[], AbstractContextManager[object]], *, stays_awake: bool) -> None:
        self._quiet = quiet
        self._stays_awake = stays_awake
        self._asked = asyncio.Event()
        self._hung_up = False

    def on_event(self, event: Event) -> None:
        if isinstance(event, QuestionEvent):
            self._asked.set()

    async def until_nobody_can_answer(self, runs: Runs, run_id: str, *, adopted: bool) -> None:
        """Prompt for each question, and return once the run needs an answer that cannot be typed here.

        It reads the store rather than events, since another process may answer, or go on with the run.
        """
        if not adopted:
            await self._asked.wait()
        async for _ in runs.watch(run_id, pause=_PAUSE_SECONDS):
            # The engine reports a failing store, so that is not repeated here.
            with suppress(WorkflowError):
                run = await runs.get(run_id)
                if run.questions and not self._hung_up and has_a_terminal():
                    await self._prompt(runs, run_id, run.questions[0])
                elif needs_an_answer(run) and not (self._stays_awake and run.wakes_at):
                    return

    async def _prompt(self, runs: Runs, run_id: str, question: Question) -> None:
        with self._quiet():
            discard_typeahead()
            output.note(question_text(question), "bold")
            while True:
                output.note(f"your answer ({kind_of_answer(question)}), or Ctrl-D to give it later:", "cyan")
                line = await self._line_while_open(runs, run_id, question)
                if line is None:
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
        """Wait for a typed line. Returns `None` after Ctrl-D, or if the question closes meanwhile."""
        terminal = sys.stdin.fileno()
        async for _ in runs.watch(run_id):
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


def discard_typeahead() -> None:
    """Input typed before a question was shown must not count as its answer."""
    with suppress(termios.error):
        termios.tcflush(sys.stdin, termios.TCIFLUSH)


def has_a_terminal() -> bool:
    return output.is_terminal(sys.stdin) and output.is_terminal(sys.stderr) and is_in_the_foreground()
