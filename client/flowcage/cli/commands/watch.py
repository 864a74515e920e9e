"""`flowcage watch`."""

from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from flowcage.cli import output
from flowcage.cli.setup.flags import LOSS, STORE, Flags, RunId, takes_flags

if TYPE_CHECKING:
    from flowcage.cli.display.progress import EventDisplay
    from flowcage.runs.client import Runs
    from flowcage.seam.stored import StoredRun


@takes_flags(*STORE, *LOSS)
def watch(
    flags: Flags,
    run_id: RunId,
    as_json: Annotated[
        bool, Option("--json", help="Print a line of JSON for each event, then one for the run.")
    ] = False,
) -> None:
    """Follow a run to its end, with the output and the exit code of `run`.

    An interrupted run gives 1, and one that cannot go on without a person 4. Ctrl-C stops only the watching.
    On a terminal it prompts for answers, and keys steer the run.
    """
    import asyncio

    from flowcage.cli.display.advice import command
    from flowcage.cli.display.progress import progress
    from flowcage.cli.display.stored import print_ending
    from flowcage.cli.display.summary import exit_code
    from flowcage.cli.setup.stores import find_run
    from flowcage.runs.records import event_record, result_record
    from flowcage.runs.view import RunView
    from flowcage.runs.waiting import WAITING, waits_for

    runs, run = find_run(flags, run_id)
    try:
        if as_json:
            run = asyncio.run(runs.follow(run, lambda event: output.out_json_line(event_record(event))))
            details = asyncio.run(runs.details(run, asyncio.run(runs.view(run, log_lines=0))))
            output.out_json_line({"type": "run"} | result_record(details))
        else:
            view = RunView(log_lines=0)
            if run.status == "queued":
                output.note(f"queued: it is {waits_for(run)}")
            with progress(view, runs, warnings=True) as shown:
                run = asyncio.run(_follow_and_ask(runs, run, shown))
            view.catch_up(run)
            print_ending(runs, asyncio.run(runs.details(run, view)), shown_warnings=view.latest.tally.warnings)
    except KeyboardInterrupt:
        output.note(f"stopped watching; to stop the run too: {command('cancel', runs, run.id)}")
        raise Exit(output.CANCELLED) from None
    if run.status in WAITING:
        raise Exit(output.WAITING)
    allow_loss = flags.allow_loss or ("allow_loss" in run.launch.settings and not flags.fail_on_loss)
    raise Exit(output.FAILED if run.summary is None else exit_code(run.summary, allow_loss=allow_loss))


async def _follow_and_ask(runs: "Runs", run: "StoredRun", shown: "EventDisplay") -> "StoredRun":
    import asyncio

    from flowcage.cli.display.answers import AnswerPrompt, has_a_terminal

    if not has_a_terminal():
        return await runs.follow(run, shown.on_event)
    prompt = AnswerPrompt(shown.quiet, stays_awake=False)
    prompting = asyncio.create_task(prompt.until_nobody_can_answer(runs, run.id, adopted=True))
    try:
        return await runs.follow(run, shown.on_event, can_be_answered=lambda: not prompting.done())
    finally:
        prompting.cancel()
