"""`flowcage worker`."""

from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from flowcage.cli import output
from flowcage.cli.setup.flags import DRY_RUN_DETAILS, LOSS, Flags, all_but, takes_flags
from flowcage.seam.errors import invalid
from flowcage.seam.text import one_line

if TYPE_CHECKING:
    from flowcage.seam.events import Event


@takes_flags(*all_but("dry_run", "no_store", *LOSS, *DRY_RUN_DETAILS))
def worker(
    flags: Flags,
    drain_seconds: Annotated[
        float, Option(metavar="N", min=0, help="How long running children may take, once the worker is stopped.")
    ] = 25,
    lease_seconds: Annotated[
        float, Option(metavar="N", min=1, help="On PostgreSQL: the longest that its runs wait if this worker dies.")
    ] = 30,
    keep_days: Annotated[
        float | None,
        Option(metavar="N", min=0, help="Remove runs that ended longer ago, and the disks of runs idle for as long."),
    ] = None,
    temporal: Annotated[
        str | None,
        Option(metavar="QUEUE", help="Serve only the runs that this Temporal task queue gives. See TEMPORAL_ADDRESS."),
    ] = None,
) -> None:
    """Serve the store's queued, woken and orphaned runs, with the children that these flags choose.

    SIGTERM and Ctrl-C drain it: no child or model request starts, what is in flight may finish, and the runs are
    left for the next worker. The sandbox is docker unless you choose another.
    """
    import asyncio

    from flowcage.cli.setup.engines import build_engine
    from flowcage.cli.setup.settings import refuse_auto
    from flowcage.cli.setup.signals import run_interruptibly

    refuse_auto(flags, "a worker")
    engine = build_engine(flags, server=True)
    if engine.store is None:
        raise invalid("a worker needs the store; give --store PATH, or leave out store = false")

    async def serve() -> None:
        settings: dict[str, Any] = {
            "drain_seconds": drain_seconds,
            "lease_seconds": lease_seconds,
            "keep_days": keep_days,
        }
        if temporal is not None:
            from flowcage.temporal.worker import as_worker, connect

            scheduled = as_worker(await connect(), engine, task_queue=temporal, **settings)
        async with engine, engine.work(**settings) if temporal is None else scheduled:
            output.note(f"serving the runs of {engine.runs().name}")
            try:
                await asyncio.Event().wait()
            except asyncio.CancelledError as interruption:
                output.note(f"{interruption}; draining for up to {drain_seconds:g} s")
        output.note("drained")

    engine.subscribe(note_event)
    run_interruptibly(serve())


def note_event(event: "Event") -> None:
    """Print a line when a run starts, continues, is suspended or ends."""
    from flowcage.runs.text import ending_of
    from flowcage.seam.events import ContinuedEvent, EndEvent, StartEvent, SuspendedEvent

    match event:
        case StartEvent():
            news = "started"
        case ContinuedEvent():
            news = "continued"
        case SuspendedEvent():
            news = f"suspended ({event.reason})"
        case EndEvent():
            news = ending_of(event) + (f" ({one_line(event.error, 300)})" if event.error else "")
        case _:
            return
    output.note(f"run {event.run.id} {news}: {one_line(event.run.meta.name, 80)}")
