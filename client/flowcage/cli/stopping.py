"""`flowcage cancel` and `rm`."""

import time
from typing import Annotated

from typer import Argument, Exit

from flowcage.cli import output
from flowcage.cli.flags import STORE, AsJson, Flags, RunId, takes_flags
from flowcage.seam.errors import ErrorCode, WorkflowError

_POLL_SECONDS = 0.1
_CANCEL_PATIENCE_SECONDS = 10


@takes_flags(*STORE)
def cancel(flags: Flags, run_id: RunId, as_json: AsJson = False) -> None:
    """Cancel a run, and wait until it has stopped.

    Exits with 1 if it is still running after 10 seconds.
    """
    from flowcage.cli.stores import open_store

    store = open_store(flags)
    run = asked = store.get(run_id)
    if asked.status == "running":
        store.request_cancel(run.id, "by `flowcage cancel`")
        deadline = time.monotonic() + _CANCEL_PATIENCE_SECONDS
        while (run := store.get(run.id)).status == "running" and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
    cancelled = (asked.status, run.status) == ("running", "cancelled")
    if as_json:
        output.out_json({"id": run.id, "status": run.status, "cancelled": cancelled})
    elif cancelled:
        output.out(f"cancelled {run.id}")
    elif run.status != "running":
        output.out(f"run {run.id} had already ended: {run.status}")
    elif run.attempt != asked.attempt:
        output.error(f"run {run.id} stopped, but somebody has resumed it; cancel it again")
    else:
        output.error(f"run {run.id} is still running: its process does not answer. It will stop once it does")
    raise Exit(output.FAILED if run.status == "running" else output.COMPLETED)


@takes_flags(*STORE)
def rm(
    flags: Flags,
    run_ids: Annotated[list[str], Argument(metavar="RUN...", help="Ids, or the beginnings of ids.")],
    as_json: AsJson = False,
) -> None:
    """Remove runs, with their prompts and replies.

    If one of them is unknown or still running, none is removed.
    """
    from flowcage.cli.hints import command
    from flowcage.cli.stores import open_store

    store = open_store(flags)
    found = {run.id: run for run in map(store.get, run_ids)}
    for run in found.values():
        if run.status == "running":
            raise WorkflowError(
                ErrorCode.RUN_ACTIVE, f"run {run.id} is still running; first: {command('cancel', store, run.id)}"
            )
    for run_id in found:
        store.remove(run_id)
        if not as_json:
            output.out(f"removed {run_id}")
    if as_json:
        output.out_json({"removed": list(found)})
