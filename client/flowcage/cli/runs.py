"""`flowcage runs` and `show`: how stored runs stand."""

from typing import Annotated

from typer import Option

from flowcage.cli import output
from flowcage.cli.flags import STORE, AsJson, Flags, RunId, takes_flags
from flowcage.seam.text import one_line

_LISTED = 20


@takes_flags(*STORE)
def runs(
    flags: Flags,
    every: Annotated[bool, Option("--all", help=f"List every run, not just the latest {_LISTED}.")] = False,
    as_json: AsJson = False,
) -> None:
    """List the stored runs, newest first."""
    from flowcage.cli.stored import local_time, run_record
    from flowcage.cli.stores import open_store

    store = open_store(flags)
    found = store.runs(-1 if every else _LISTED + 1)
    listed = found if every else found[:_LISTED]
    if as_json:
        output.out_json([run_record(run) for run in listed])
    elif listed:
        output.out(f"{'ID':16}  {'STATUS':11}  {'STARTED':19}  {'TOOK':>9}  {'AGENTS':>6}  NAME")
        for run in listed:
            took = "-" if run.ended_at is None else f"{run.ended_at - run.started_at:.1f} s"
            agents = f"{run.summary.agents_started:,}" if run.summary else "-"
            name = one_line(run.meta.name, 60)
            output.out(f"{run.id:16}  {run.status:11}  {local_time(run.started_at)}  {took:>9}  {agents:>6}  {name}")
    else:
        output.note(f"there are no runs in {store.path}")
    if len(listed) < len(found):
        output.note("there are older runs too; --all lists them")


@takes_flags(*STORE)
def show(flags: Flags, run_id: RunId, as_json: AsJson = False) -> None:
    """Say how a run stands.

    Its value, if it has one, goes to stdout as JSON, and the rest to stderr.
    """
    from flowcage.cli.stored import local_time, phase_line, phase_records, print_ending, run_record
    from flowcage.cli.stores import open_store

    store = open_store(flags)
    run = store.get(run_id)
    phases = phase_records(store, run)
    if as_json:
        output.out_json(run_record(run) | {"phases": phases, "value": store.value(run)})
        return
    output.note(f"run {run.id}: {one_line(run.meta.name, 80)}", "bold")
    output.note(f"attempt {run.attempt}, started {local_time(run.started_at)}")
    for phase in phases:
        output.note(phase_line(phase))
    print_ending(store, run)
