"""`flowcage watch`."""

import json
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

from typer import Exit, Option

from flowcage.cli import output
from flowcage.cli.flags import STORE, Flags, RunId, takes_flags

if TYPE_CHECKING:
    from flowcage.store.records import StoredEvent, StoredRun
    from flowcage.store.run_store import RunStore

_POLL_SECONDS = 0.1


@takes_flags(*STORE)
def watch(
    flags: Flags,
    run_id: RunId,
    as_json: Annotated[
        bool, Option("--json", help="Print a line of JSON for each event, then one for the run.")
    ] = False,
) -> None:
    """Follow a run to its end, with the output and the exit code of `run`.

    An interrupted run gives 1. Ctrl-C stops only the watching.
    """
    from flowcage.cli.hints import command
    from flowcage.cli.progress import progress
    from flowcage.cli.stored import print_ending, run_record
    from flowcage.cli.stores import open_store
    from flowcage.cli.summary import exit_code

    store = open_store(flags)
    run = store.get(run_id)
    try:
        if as_json:
            run = _follow(store, run, lambda stored: _json_line(_event_record(stored)))
            _json_line({"type": "run", **run_record(run), "value": store.value(run)})
        else:
            with progress() as see:
                run = _follow(store, run, lambda stored: see(stored.event))
            print_ending(store, run)
    except KeyboardInterrupt:
        output.note(f"stopped watching; to stop the run too: {command('cancel', store, run.id)}")
        raise Exit(output.CANCELLED) from None
    fail_on_loss = "fail_on_loss" in run.origin.get("flags", ())
    raise Exit(output.FAILED if run.summary is None else exit_code(run.summary, fail_on_loss=fail_on_loss))


def _follow(store: "RunStore", run: "StoredRun", see: Callable[["StoredEvent"], None]) -> "StoredRun":
    first_attempt, last_seen = run.attempt, 0
    while True:
        # The status is read before the events, so none of an ended run's is missed.
        for stored in store.events(run.id, last_seen):
            if stored.attempt > run.attempt:
                break
            last_seen = stored.id
            if stored.attempt >= first_attempt:
                see(stored)
        if run.status != "running":
            return run
        time.sleep(_POLL_SECONDS)
        run = store.get(run.id)


def _event_record(stored: "StoredEvent") -> dict[str, Any]:
    return {"time": stored.time, **stored.event.model_dump(mode="json", exclude={"run"})}


def _json_line(record: dict[str, Any]) -> None:
    output.out(json.dumps(record, ensure_ascii=False))
