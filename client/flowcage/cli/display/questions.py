"""Printing a run's questions. A script or a model wrote their text, so it is quoted."""

import time

from flowcage.cli import output
from flowcage.cli.display.advice import command
from flowcage.runs.client import Runs
from flowcage.runs.waiting import needs_a_worker, waits_for
from flowcage.seam.questions import Question
from flowcage.seam.stored import StoredRun
from flowcage.seam.text import exact_json, one_line


def question_text(question: Question) -> str:
    """Spell out a question. Nothing is cut, since a person must see all that they agree to."""
    if question.tool is not None:
        tool = exact_json(question.tool)
        caller = "the script" if question.by_script else f"child #{question.seq}"
        lines = [f"question {question.id}: may {caller} call the tool {tool} with these arguments?"]
        lines.append(quoted(exact_json(question.arguments, indent=2)))
    else:
        lines = [f"question {question.id}:", quoted(question.text)]
    if question.answer_schema is not None and question.tool is None:
        lines.append(f"  its schema: {exact_json(question.answer_schema)}")
    if question.expires_at is not None:
        lines.append(f"  it expires in {max(0, question.expires_at - time.time()):,.0f} s")
    return "\n".join(lines)


def kind_of_answer(question: Question) -> str:
    return "yes|no" if question.is_yes_or_no else "TEXT" if question.answer_schema is None else "JSON"


def how_to_answer(runs: Runs, run_id: str, question: Question) -> str:
    return f"to answer: {command('answer', runs, f'{run_id} {question.id} {kind_of_answer(question)}')}"


def print_questions(runs: Runs, run: StoredRun) -> None:
    for question in run.questions:
        output.note(question_text(question), "bold")
        output.note(how_to_answer(runs, run.id, question))


def print_waiting(runs: Runs, run: StoredRun) -> None:
    """Say what a queued or suspended run is waiting for, and how to let it go on."""
    output.note(f"{run.status}: {one_line(run.meta.name, 80)} is {waits_for(run)}", "yellow")
    print_questions(runs, run)
    if run.paused:
        output.note(f"to let it go on: {command('unpause', runs, run.id)}")
    elif needs_a_worker(run) and run.launch.launcher == "cli":
        output.note(f"to go on with it here: {command('unpause', runs, run.id)}")


def quoted(text: str) -> str:
    """Put a bar before each line, so that it cannot pass for one of ours."""
    return "\n".join(f"  | {line}" for line in text.split("\n"))
