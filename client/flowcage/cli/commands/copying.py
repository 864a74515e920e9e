"""`flowcage copy-store`."""

from typing import Annotated

from typer import Argument

from flowcage.cli.display import output
from flowcage.cli.setup.flags import STORE, AsJson, Flags, takes_flags
from flowcage.seam.errors import invalid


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
    from flowcage.runs.summary import count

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
