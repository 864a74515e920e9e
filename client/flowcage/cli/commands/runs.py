"""`flowcage runs`, `show`, `cancel`, `rm`, `report` and `copy-store`: managing stored runs."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from flowcage.cli import output
from flowcage.cli.setup.flags import STORE, AsJson, Flags, RunId, takes_flags
from flowcage.seam.errors import ErrorCode, WorkflowError, invalid
from flowcage.seam.text import one_line

if TYPE_CHECKING:
    from flowcage.runs.client import Runs
    from flowcage.seam.stored import StoredRun

_LISTED = 20
_CANCEL_PATIENCE_SECONDS = 10


@takes_flags(*STORE)
def runs(
    flags: Flags,
    every: Annotated[bool, Option("--all", help=f"List every run, not just the latest {_LISTED}.")] = False,
    as_json: AsJson = False,
) -> None:
    """List the stored runs, newest first."""
    import asyncio

    from flowcage.cli.display.stored import local_time
    from flowcage.cli.setup.stores import open_runs
    from flowcage.runs.text import count

    stored = open_runs(flags)
    listed, has_more = asyncio.run(_newest(stored, every=every))
    if as_json:
        output.out_json(asyncio.run(_records(stored, listed)))
    elif listed:
        output.out(f"{'ID':16}  {'STATUS':11}  {'STARTED':19}  {'TOOK':>9}  {'AGENTS':>6}  NAME")
        for run in listed:
            took = "-" if run.ended_at is None else f"{run.ended_at - run.started_at:.1f} s"
            agents = f"{run.summary.agents_started:,}" if run.summary else "-"
            marks = [
                *([f"{run.summary.losses:,} lost"] if run.summary and run.summary.losses else []),
                *(["paused"] if run.paused else []),
                *([count(len(run.questions), "question")] if run.questions else []),
            ]
            name = one_line(run.meta.name, 60) + (f" ({', '.join(marks)})" if marks else "")
            output.out(f"{run.id:16}  {run.status:11}  {local_time(run.started_at)}  {took:>9}  {agents:>6}  {name}")
    else:
        output.note(f"there are no runs in {stored.name}")
    if has_more:
        output.note("there are older runs too; --all lists them")


async def _records(runs: "Runs", listed: list["StoredRun"]) -> list[object]:
    from flowcage.runs import records

    return [records.Run.of(run, await runs.total_usage(run)) for run in listed]


async def _newest(runs: "Runs", *, every: bool) -> tuple[list["StoredRun"], bool]:
    """Read the runs to list, and whether there are older ones."""
    page = await runs.list(limit=1000 if every else _LISTED)
    found = list(page)
    while every and page.cursor:
        page = await runs.list(limit=1000, cursor=page.cursor)
        found += page
    return found, page.cursor is not None


@takes_flags(*STORE)
def show(
    flags: Flags,
    run_id: RunId,
    child: Annotated[
        int | None, Option("--child", metavar="N", help="Print this child's turns, tool calls and cost, on stdout.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Say how a run stands.

    Its value, if it has one, goes to stdout as JSON, and the rest to stderr.
    """
    import asyncio

    from flowcage.cli.display.stored import local_time, phase_line, print_child, print_ending, print_reasons
    from flowcage.cli.setup.stores import find_run
    from flowcage.runs.records import whole_record

    runs, run = find_run(flags, run_id)
    if child is not None:
        asyncio.run(print_child(runs, run, child, as_json=as_json))
        return
    view = asyncio.run(runs.view(run, log_lines=None if as_json else 0))
    details = asyncio.run(runs.details(run, view))
    if as_json:
        output.out_json(whole_record(details))
        return
    output.note(f"run {run.id}: {one_line(run.meta.name, 80)}", "bold")
    output.note(f"{f'attempt {run.attempt}, started' if run.attempt else 'submitted'} {local_time(run.started_at)}")
    for title, phase in details.view.latest.phases.items():
        output.note(phase_line(title, phase))
    print_reasons(details.view)
    print_ending(runs, details)


@takes_flags(*STORE)
def cancel(flags: Flags, run_id: RunId, as_json: AsJson = False) -> None:
    """Cancel a run, and wait until it has stopped.

    Exits with 1 if it is still running after 10 seconds.
    """
    import asyncio

    from flowcage.cli.setup.stores import find_run
    from flowcage.runs.waiting import has_ended

    runs, asked = find_run(flags, run_id)
    run = asyncio.run(runs.cancel_and_wait(asked, "by `flowcage cancel`", seconds=_CANCEL_PATIENCE_SECONDS))
    cancelled = not has_ended(asked) and run.status == "cancelled"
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
    force: Annotated[bool, Option("--force", help="Also remove runs that are queued or suspended.")] = False,
    as_json: AsJson = False,
) -> None:
    """Remove runs, with their prompts, their replies and their workspaces' disks.

    If one of them is unknown or running, or without --force is queued or suspended, none is removed.
    """
    import asyncio

    from flowcage.cli.display.advice import command
    from flowcage.cli.setup.stores import open_runs
    from flowcage.runs.waiting import WAITING

    runs = open_runs(flags)
    named = [asyncio.run(runs.get(run_id)) for run_id in run_ids]
    found = {run.id: run for run in named}
    for run in found.values():
        if run.status == "running" or (run.status in WAITING and not force):
            fix = f"{'' if run.status == 'running' else 'add --force, or '}first: {command('cancel', runs, run.id)}"
            raise WorkflowError(ErrorCode.RUN_ACTIVE, f"run {run.id} is still {run.status}; {fix}")
    for run_id in found:
        asyncio.run(runs.remove(run_id))
        if not as_json:
            output.out(f"removed {run_id}")
    if as_json:
        output.out_json({"removed": list(found)})


@takes_flags(*STORE)
def report(
    flags: Flags,
    run_id: RunId,
    file: Annotated[
        str | None, Option("--output", "-o", metavar="FILE", help="Where to write it. Default: flowcage-RUN.html.")
    ] = None,
) -> None:
    """Write a run as one HTML page, and print the page's path.

    The page holds prompts and replies, so only you may read the file.
    """
    import asyncio
    from pathlib import Path

    from flowcage.cli.setup.stores import find_run
    from flowcage.report.files import write_report

    runs, run = find_run(flags, run_id)
    path = Path(f"flowcage-{run.id}.html" if file is None else file)
    asyncio.run(write_report(runs, run, path))
    output.out(str(path))


@takes_flags(*STORE)
def copy_store(
    flags: Flags,
    target: Annotated[str, Argument(metavar="TARGET", help="A postgresql:// URL, or a file.")],
    as_json: AsJson = False,
) -> None:
    """Copy all runs into another store, such as one in PostgreSQL.

    Stop the workers first. The runs stay where they were too, and one that TARGET has already is left as it is there.
    """
    import asyncio

    from flowcage.cli.setup.stores import open_runs
    from flowcage.runs.text import count

    if not target:
        raise invalid("TARGET is empty; give a postgresql:// URL or a path")
    source, other = open_runs(flags), open_runs(Flags(store=target))
    if not asyncio.run(source.list(limit=1)):
        raise invalid(f"there are no runs in {source.name}; name the store to copy with --store")
    outcomes = asyncio.run(source.copy_to(other))
    copied, skipped = ([run for run, is_new in outcomes.items() if is_new == wanted] for wanted in (True, False))
    if as_json:
        output.out_json({"copied": copied, "skipped": skipped})
    else:
        already = f"; it had {len(skipped):,} already" if skipped else ""
        output.out(f"copied {count(len(copied), 'run')} from {source.name} to {other.name}{already}")
