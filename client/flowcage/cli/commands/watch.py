"""`flowcage watch`."""

import json
from typing import TYPE_CHECKING, Annotated, Any

from typer import Exit, Option

from flowcage.cli.display import output
from flowcage.cli.setup.flags import LOSS, STORE, Flags, RunId, takes_flags

if TYPE_CHECKING:
    from flowcage.cli.display.progress import EventDisplay
    from flowcage.seam.stored import StoredRun
    from flowcage.store.run_store import RunStore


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
    from flowcage.cli.display.records import changes_record, event_record, run_record
    from flowcage.cli.display.stored import print_ending
    from flowcage.cli.display.summary import exit_code
    from flowcage.cli.setup.stores import open_store
    from flowcage.runs.results import stored_changes
    from flowcage.runs.stored import follow
    from flowcage.runs.view import RunView
    from flowcage.runs.waiting import WAITING, waits_for

    store = open_store(flags)
    run = store.get(run_id)
    try:
        if as_json:
            run = asyncio.run(follow(store, run, lambda event: _json_line(event_record(event))))
            changes = changes_record(stored_changes(store, run.id))
            _json_line({"type": "run", **run_record(run), "value": store.value(run), "changes": changes})
        else:
            view = RunView(log_lines=0)
            if run.status == "queued":
                output.note(f"queued: it is {waits_for(run)}")
            with progress(view, store, warnings=True) as shown:
                run = asyncio.run(_follow_and_ask(store, run, shown))
            view.catch_up(run)
            print_ending(store, run, view, shown_warnings=view.latest.warnings)
    except KeyboardInterrupt:
        output.note(f"stopped watching; to stop the run too: {command('cancel', store, run.id)}")
        raise Exit(output.CANCELLED) from None
    if run.status in WAITING:
        raise Exit(output.WAITING)
    allow_loss = flags.allow_loss or ("allow_loss" in run.launch.settings and not flags.fail_on_loss)
    raise Exit(output.FAILED if run.summary is None else exit_code(run.summary, allow_loss=allow_loss))


async def _follow_and_ask(store: "RunStore", run: "StoredRun", shown: "EventDisplay") -> "StoredRun":
    import asyncio

    from flowcage.cli.setup.answers import Attendant, has_a_terminal
    from flowcage.runs.client import Runs
    from flowcage.runs.stored import follow

    if not has_a_terminal():
        return await follow(store, run, shown.see)
    attendant = Attendant(shown.quiet, stays_awake=False)
    attending = asyncio.create_task(attendant.until_nobody_can_answer(Runs(store), run.id, adopted=True))
    try:
        return await follow(store, run, shown.see, is_attended=lambda: not attending.done())
    finally:
        attending.cancel()


def _json_line(record: dict[str, Any]) -> None:
    output.out(json.dumps(record, ensure_ascii=False))
