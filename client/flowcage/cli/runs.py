"""`flowcage runs`, `show`, `watch`, `cancel` and `rm`: stored runs, from any terminal."""

import time
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from flowcage.cli import output
from flowcage.cli.flags import STORE, Flags, takes_flags
from flowcage.seam.errors import ErrorCode, WorkflowError
from flowcage.seam.text import one_line

if TYPE_CHECKING:
    from collections.abc import Callable

    from flowcage.store.records import StoredEvent, StoredRun
    from flowcage.store.run_store import RunStore

RunId = Annotated[str, Argument(metavar="RUN", help="A run's id, or the beginning of one.")]
_Json = Annotated[bool, Option("--json", help="Answer in JSON.")]
_LISTED = 20
_POLL_SECONDS = 0.1
_CANCEL_PATIENCE_SECONDS = 10


@takes_flags(*STORE)
def runs(
    flags: Flags,
    every: Annotated[bool, Option("--all", help=f"List every run, not just the latest {_LISTED}.")] = False,
    as_json: _Json = False,
) -> None:
    """List the stored runs, newest first."""
    store = _open(flags)
    found = store.runs(-1 if every else _LISTED + 1)
    listed = found if every else found[:_LISTED]
    if as_json:
        output.out_json([_record(run) for run in listed])
    elif listed:
        output.out(f"{'ID':16}  {'STATUS':11}  {'STARTED':19}  {'TOOK':>9}  {'AGENTS':>6}  NAME")
        for run in listed:
            took = "-" if run.ended_at is None else f"{run.ended_at - run.started_at:.1f} s"
            agents = f"{run.summary.agents_started:,}" if run.summary else "-"
            name = one_line(run.meta.name, 60)
            output.out(f"{run.id:16}  {run.status:11}  {_local(run.started_at)}  {took:>9}  {agents:>6}  {name}")
    else:
        output.note(f"there are no runs in {store.path}")
    if len(listed) < len(found):
        output.note("there are older runs too; --all lists them")


@takes_flags(*STORE)
def show(flags: Flags, run_id: RunId, as_json: _Json = False) -> None:
    """Say how a run stands.

    Its value, if it has one, goes to stdout as JSON, and the rest to stderr.
    """
    from flowcage.cli.tally import Tally

    store = _open(flags)
    run = store.get(run_id)
    tally = Tally()
    for stored in store.events(run.id):
        if stored.attempt == run.attempt:
            tally.see(stored.event)
    phases = [
        {"title": title, "started": phase.started, "reused": phase.reused}
        | {outcome: phase.outcomes[outcome] for outcome in ("completed", "failed", "cancelled")}
        | {"unfinished": len(phase.running)}
        for title, phase in tally.phases.items()
    ]
    if as_json:
        output.out_json(_record(run) | {"phases": phases, "value": store.value(run)})
        return
    output.note(f"run {run.id}: {one_line(run.meta.name, 80)}", "bold")
    output.note(f"attempt {run.attempt}, started {_local(run.started_at)}")
    for phase in phases:
        output.note(_phase_line(phase))
    _print_ending(store, run)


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
    from flowcage.cli.progress import progress

    store = _open(flags)
    run = store.get(run_id)
    try:
        if as_json:
            run = _follow(store, run, lambda stored: _json_line(_event_record(stored)))
            _json_line({"type": "run", **_record(run), "value": store.value(run)})
        else:
            with progress() as see:
                run = _follow(store, run, lambda stored: see(stored.event))
            _print_ending(store, run)
    except KeyboardInterrupt:
        output.note(f"stopped watching; to stop the run too: {_command('cancel', store, run)}")
        raise Exit(output.CANCELLED) from None
    raise Exit(output.EXIT_CODES.get(run.status, output.FAILED))


@takes_flags(*STORE)
def cancel(flags: Flags, run_id: RunId, as_json: _Json = False) -> None:
    """Cancel a run, and wait until it has stopped.

    Exits with 1 if it is still running after 10 seconds.
    """
    store = _open(flags)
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
    as_json: _Json = False,
) -> None:
    """Remove runs, with their prompts and replies.

    If one of them is unknown or still running, none is removed.
    """
    store = _open(flags)
    found = {run.id: run for run in map(store.get, run_ids)}
    for run in found.values():
        if run.status == "running":
            raise WorkflowError(
                ErrorCode.RUN_ACTIVE, f"run {run.id} is still running; first: {_command('cancel', store, run)}"
            )
    for run_id in found:
        store.remove(run_id)
        if not as_json:
            output.out(f"removed {run_id}")
    if as_json:
        output.out_json({"removed": list(found)})


def _open(flags: Flags) -> "RunStore":
    from flowcage.cli.stores import open_store

    return open_store(flags)


def _follow(store: "RunStore", run: "StoredRun", see: "Callable[[StoredEvent], None]") -> "StoredRun":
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


def _print_ending(store: "RunStore", run: "StoredRun") -> None:
    from flowcage.cli.summary import print_summary

    if run.status == "completed":
        output.out_json(store.value(run))
    if run.summary is not None and run.ended_at is not None:
        for warning in run.summary.warnings:
            output.note(f"warning: {one_line(warning, 2000)}", "yellow")
        print_summary(run.summary, run.ended_at - run.started_at)
    elif run.status == "interrupted":
        output.note("interrupted: its process ended without storing a result", "yellow")
    if run.status == "running":
        output.note(f"running; to follow it: {_command('watch', store, run)}")
    elif run.status != "completed":
        output.note(f"to go on, reusing the finished calls: {_command('resume', store, run)}")


def _phase_line(phase: dict[str, Any]) -> str:
    title = "(no phase)" if phase["title"] is None else one_line(phase["title"], 80)
    counts = [f"{phase[name]:,} {name}" for name in ("completed", "failed", "cancelled", "unfinished") if phase[name]]
    return f"  {title}: {', '.join(counts) or 'no agents'}" + (
        f" ({phase['reused']:,} reused)" if phase["reused"] else ""
    )


def _command(name: str, store: "RunStore", run: "StoredRun") -> str:
    import shlex

    from flowcage.cli.stores import is_found_unasked

    return f"flowcage {name} {run.id}" + ("" if is_found_unasked(store) else f" --store {shlex.quote(str(store.path))}")


def _record(run: "StoredRun") -> dict[str, Any]:
    return {
        "id": run.id,
        "name": run.meta.name,
        "status": run.status,
        "attempt": run.attempt,
        "started_at": run.started_at,
        "ended_at": run.ended_at,
        "summary": run.summary and run.summary.model_dump(mode="json"),
    }


def _event_record(stored: "StoredEvent") -> dict[str, Any]:
    return {"time": stored.time, **stored.event.model_dump(mode="json", exclude={"run"})}


def _json_line(record: dict[str, Any]) -> None:
    import json

    output.out(json.dumps(record, ensure_ascii=False))


def _local(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))
