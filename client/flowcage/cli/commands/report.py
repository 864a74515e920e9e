"""`flowcage report`."""

from typing import Annotated

from typer import Option

from flowcage.cli.display import output
from flowcage.cli.setup.flags import STORE, Flags, RunId, takes_flags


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
