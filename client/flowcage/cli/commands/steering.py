"""`flowcage answer`, `pause`, `unpause`, `stop-child` and `restart-child`: acting on a run that has not ended."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from flowcage.cli import output
from flowcage.cli.setup.flags import STORE, Flags, RunId, takes_flags
from flowcage.seam.errors import WorkflowError, invalid

if TYPE_CHECKING:
    from flowcage.runs.client import Runs
    from flowcage.seam.questions import Question
    from flowcage.seam.stored import StoredRun

# How long to wait for a worker, or the command that started the run, to take it up. They look several times a second.
_OTHERS_FIRST_SECONDS = 1.0
_Detach = Annotated[bool, Option("--detach", help="Print the run's id, and go on with the run in the background.")]
_AsJson = Annotated[bool, Option("--json", help="Print the run's whole record as JSON.")]
_Seq = Annotated[int, Argument(metavar="N", help="The child's number, as in #3.")]


@takes_flags(*STORE)
def answer(
    flags: Flags,
    run_id: RunId,
    words: Annotated[
        list[str] | None,
        Argument(metavar="[QUESTION] [ANSWER]", help="The question's id, and text, JSON for a schema, or yes or no."),
    ] = None,
    detach: _Detach = False,
    as_json: Annotated[bool, Option("--json", help="Print the questions, or the run's record, as JSON.")] = False,
) -> None:
    """Answer a run's question, or list the open ones.

    QUESTION may be left out if only one is open, and it is not a tool call.
    If no other process takes the run, this command goes on with it, as `run` would have.
    """
    if not words:
        if detach:
            raise invalid("--detach has no effect without an answer; give one, or leave it out")
        return _list_questions(flags, run_id, as_json=as_json)

    async def give(runs: "Runs", run: "StoredRun") -> str:
        from flowcage.cli.display.answers import read_answer

        question = await runs.question(run.id, words[0]) if len(words) == 2 else _only_question(run, words)
        await runs.answer(run.id, question.id, read_answer(question, words[-1]))
        return f"answered question {question.id}"

    return _steer(flags, run_id, give, detach=detach, as_json=as_json)


@takes_flags(*STORE)
def pause(flags: Flags, run_id: RunId, as_json: _AsJson = False) -> None:
    """Start no more of a run's children.

    Once those that are running have ended, the run is suspended until `flowcage unpause`.
    """

    async def ask(runs: "Runs", run: "StoredRun") -> str:
        await runs.pause(run.id)
        return f"paused {run.id}"

    _steer(flags, run_id, ask, detach=False, as_json=as_json)


@takes_flags(*STORE)
def unpause(flags: Flags, run_id: RunId, detach: _Detach = False, as_json: _AsJson = False) -> None:
    """Let a run go on that is paused, or only lacks a process.

    If no other process takes the run, this command goes on with it, as `run` would have.
    """

    async def ask(runs: "Runs", run: "StoredRun") -> str:
        await runs.unpause(run.id)
        return f"unpaused {run.id}" if run.paused else f"run {run.id} was not paused"

    _steer(flags, run_id, ask, detach=detach, as_json=as_json)


@takes_flags(*STORE)
def stop_child(flags: Flags, run_id: RunId, seq: _Seq, detach: _Detach = False, as_json: _AsJson = False) -> None:
    """Stop one child of a run. Its call gives null."""

    async def ask(runs: "Runs", run: "StoredRun") -> str:
        await runs.stop_child(run.id, seq)
        return f"asked #{seq} of run {run.id} to stop"

    _steer(flags, run_id, ask, detach=detach, as_json=as_json)


@takes_flags(*STORE)
def restart_child(flags: Flags, run_id: RunId, seq: _Seq, detach: _Detach = False, as_json: _AsJson = False) -> None:
    """Have one child of a run begin again from its prompt."""

    async def ask(runs: "Runs", run: "StoredRun") -> str:
        await runs.restart_child(run.id, seq)
        return f"asked #{seq} of run {run.id} to begin again"

    _steer(flags, run_id, ask, detach=detach, as_json=as_json)


def _list_questions(flags: Flags, run_id: str, *, as_json: bool) -> None:
    from flowcage.cli.display.questions import how_to_answer, question_text
    from flowcage.cli.setup.stores import find_run

    runs, run = find_run(flags, run_id)
    if as_json:
        output.out_json(run.questions)
    elif not run.questions:
        output.note(f"run {run.id} has no open question; its status is {run.status}")
    for question in () if as_json else run.questions:
        output.out(question_text(question))
        output.out(how_to_answer(runs, run.id, question))


def _only_question(run: "StoredRun", words: list[str]) -> "Question":
    if len(words) > 2:
        raise invalid("give one QUESTION and one ANSWER; put an answer of several words in quotes")
    if not run.questions:
        raise invalid(f"run {run.id} has no open question; its status is {run.status}")
    if words[0] in [question.id for question in run.questions]:
        raise invalid(f"give the answer after the question's id: flowcage answer {run.id} {words[0]} ANSWER")
    # A repeated `answer RUN yes` would otherwise agree to a later call, which nobody has seen.
    if len(run.questions) > 1 or run.questions[0].tool is not None:
        why = "several questions are open" if len(run.questions) > 1 else "it is a tool call"
        raise invalid(f"name the question before the answer, since {why}; `flowcage answer {run.id}` lists the ids")
    return run.questions[0]


def _steer(
    flags: Flags, run_id: str, act: Callable[["Runs", "StoredRun"], Awaitable[str]], *, detach: bool, as_json: bool
) -> None:
    """Do `act`, print the line that it returns, and go on with the run here if no other process does."""
    from flowcage.cli.commands.run import detached

    on_started = detached(as_json) if detach else None
    import asyncio

    from flowcage.cli.display.questions import print_questions, print_waiting
    from flowcage.cli.setup.stores import open_runs
    from flowcage.runs.records import whole_record
    from flowcage.runs.waiting import WAITING

    runs = open_runs(flags)

    async def act_and_look() -> "StoredRun":
        run = await runs.get(run_id)
        output.note(await act(runs, run))
        deadline = asyncio.get_running_loop().time() + _OTHERS_FIRST_SECONDS
        async for _ in runs.watch(run.id):
            run = await runs.get(run.id)
            if not _is_ours_to_take(run) or asyncio.get_running_loop().time() >= deadline:
                break
        return run

    run = asyncio.run(act_and_look())
    if _is_ours_to_take(run):
        raise Exit(_go_on(flags, run, on_started, as_json=as_json))
    if as_json:
        output.out_json(whole_record(asyncio.run(runs.details(run))))
    elif run.status in WAITING:
        print_waiting(runs, run)
    else:
        print_questions(runs, run)
    if on_started is not None:
        on_started(run.id)


def _is_ours_to_take(run: "StoredRun") -> bool:
    """Whether this command can go on with the run. Only a run that the CLI started has stored its provider's flags."""
    from flowcage.runs.waiting import needs_a_worker

    return run.launch.launcher == "cli" and (needs_a_worker(run) or (run.status == "interrupted" and not run.paused))


def _go_on(flags: Flags, run: "StoredRun", on_started: Callable[[str], None] | None, *, as_json: bool) -> int:
    """Continue the run's attempt in this process, and return the exit code."""
    from flowcage.cli.commands.attempt import attempt
    from flowcage.cli.display.advice import command
    from flowcage.cli.setup.engines import build_engine
    from flowcage.cli.setup.resume import ResumeSetup
    from flowcage.cli.setup.stores import open_runs

    runs = open_runs(flags)
    try:
        setup = ResumeSetup(run.id, flags)
        with setup.in_its_directory():
            engine = build_engine(setup.flags, scope=run.scope)
            return attempt(engine, setup.flags, lambda: engine.adopt(run.id), on_started, as_json=as_json, adopted=run)
    except WorkflowError:
        output.note(f"that is stored, but the run cannot go on here yet; later: {command('unpause', runs, run.id)}")
        raise
