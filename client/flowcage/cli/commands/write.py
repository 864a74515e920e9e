"""`flowcage write`."""

from typing import Annotated

from typer import Argument, Exit, Option

from flowcage.cli.setup.flags import DRY_RUN_DETAILS, Flags, all_but, takes_flags
from flowcage.seam.errors import invalid
from flowcage.seam.text import well_formed


@takes_flags(*all_but("dry_run", "fail_on_loss", *DRY_RUN_DETAILS))
def write(
    flags: Flags,
    task: Annotated[str, Argument(metavar="TASK", help="What the workflow is to do, in plain words.")],
    file: Annotated[str, Option("-o", "--output", metavar="FILE", help="Where to save the script.")],
    args: Annotated[
        str | None, Option("--args", metavar="JSON|TEXT|@FILE", help="The `args` that the script will get.")
    ] = None,
    tries: Annotated[int, Option("--tries", metavar="N", min=1, max=20, help="The most drafts to ask for.")] = 3,
    max_cost: Annotated[
        str | None,
        Option("--max-cost", metavar="DOLLARS|none", help="For the drafts and the run. Default: 10 on a priced model."),
    ] = None,
    force: Annotated[bool, Option("--force", help="Replace FILE if it exists.")] = False,
) -> None:
    """Have the model write a workflow script.

    Each draft is checked and dry-run, and its faults go back to the model. On a terminal you may then run it.
    Exits with 0 once it is saved, 1 if no draft passed, 2 if it could not start, and 130 if it was cancelled.
    """
    from flowcage.cli.setup.inputs import load_args
    from flowcage.cli.writing.destination import Destination
    from flowcage.cli.writing.writer import Writer

    if not task.strip():
        raise invalid("TASK is empty; say in plain words what the workflow is to do")
    if well_formed(task) != task:
        raise invalid("TASK is not UTF-8 text; set the terminal to UTF-8")
    options = {} if args is None else {"args": load_args(args)}
    raise Exit(Writer(flags, Destination(file, force=force), options).write(task, tries, max_cost))
