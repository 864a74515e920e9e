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
    from flowcage.cli.setup.stores import open_store
    from flowcage.runs.summary import count
    from flowcage.store.copying import copy_runs

    if not target:
        raise invalid("TARGET is empty; give a postgresql:// URL or a path")
    source, other = open_store(flags), open_store(Flags(store=target))
    if not source.runs(limit=1):
        raise invalid(f"there are no runs in {source.name}; name the store to copy with --store")
    outcomes = dict(copy_runs(source.database, other.database))
    copied, skipped = ([run for run, is_new in outcomes.items() if is_new == wanted] for wanted in (True, False))
    if as_json:
        output.out_json({"copied": copied, "skipped": skipped})
    else:
        already = f"; it had {len(skipped):,} already" if skipped else ""
        output.out(f"copied {count(len(copied), 'run')} from {source.name} to {other.name}{already}")
