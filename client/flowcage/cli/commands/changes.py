"""`flowcage diff`, `apply` and `fetch`: what a run changed in its workspace."""

import sys
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option, confirm

from flowcage.cli import output
from flowcage.cli.setup.flags import STORE, AsJson, Flags, RunId, takes_flags
from flowcage.seam.errors import ErrorCode, WorkflowError, invalid
from flowcage.seam.text import one_line

if TYPE_CHECKING:
    from flowcage.seam.spool import Spool
    from flowcage.seam.stored import StoredRun
    from flowcage.seam.workspace import Changes

Source = Annotated[
    str | None, Option("--from", metavar="BRANCH", help="Take the changes on this branch of the run's workspace.")
]


def _stored(flags: Flags, run_id: str) -> tuple["StoredRun", "Spool", list[bytes]]:
    """Read a run's record, the base of its workspace and its snapshots. Warns if its work may be half done."""
    import asyncio

    from flowcage.cli.setup.stores import find_run
    from flowcage.runs.text import ending_of

    runs, run = find_run(flags, run_id)
    base, snapshots = asyncio.run(runs.workspace(run.id))
    if base is None:
        raise invalid(f"run {run.id} used no private workspace, so it has no changes; --shell gives a run one")
    status = ending_of(run.summary) if run.summary else run.status
    if status != "completed":
        output.note(f"note: run {run.id} has the status {status}, so its work may be half done", "yellow")
    return run, base, list(snapshots)


@takes_flags(*STORE)
def diff(flags: Flags, run_id: RunId, source: Source = None, as_json: AsJson = False) -> None:
    """Print what a run changed in its workspace, as a patch for `git apply`."""
    from flowcage.cli.setup.signals import run_interruptibly
    from flowcage.runs.records import ChangedFiles
    from flowcage.workspace.changes import read_changes

    _, base, snapshots = _stored(flags, run_id)
    changes = run_interruptibly(read_changes(base, snapshots, branch=source))
    if as_json:
        output.out_json(ChangedFiles.of(changes))
        return
    output.out_bytes(changes.patch)
    _name_what_matters(changes, source)


def _name_what_matters(changes: "Changes", source: str | None) -> None:
    if not changes.files:
        output.note("no file was changed")
    if changes.branches and source is None:
        _list("branches that the run made or moved, which --from BRANCH takes", changes.branches, "")
    _list("output that git ignores, which `flowcage fetch` gets", changes.ignored, "")
    _list("left out of the patch", changes.left_out, "yellow")
    _list("changed files that tools run or trust by themselves", changes.sensitive, "yellow")


def _list(title: str, lines: tuple[str, ...], style: str) -> None:
    if lines:
        output.note("\n  ".join([f"{title}:", *(one_line(line, 4096) for line in lines)]), style)


@takes_flags(*STORE)
def apply(
    flags: Flags,
    run_id: RunId,
    branch: Annotated[
        str | None, Option("--branch", metavar="NAME", help="Commit them to this new branch, and leave the checkout.")
    ] = None,
    source: Source = None,
    to: Annotated[
        str | None, Option("--to", metavar="DIR", help="The checkout. Default: the folder that the run copied.")
    ] = None,
    yes: Annotated[bool, Option("--yes", help="Do not ask about trusted files or discarded work.")] = False,
    partial: Annotated[bool, Option("--partial", help="Go ahead though the patch leaves something out.")] = False,
) -> None:
    """Merge a run's changes into the checkout, or commit them to a new branch.

    All of them arrive or none does, and nothing that you changed meanwhile is overwritten. Exits with 1 if none does.
    """
    from pathlib import Path

    from flowcage.cli.setup.signals import run_interruptibly
    from flowcage.project.links import refuse_link_out
    from flowcage.runs.text import count
    from flowcage.workspace.apply import NotApplied, apply_to_branch, apply_to_folder, undone_work
    from flowcage.workspace.changes import compare
    from flowcage.workspace.git import some

    if "" in (branch, to):
        raise invalid(f"{'--branch' if branch == '' else '--to'} is empty; give it a value, or leave it out")
    run, base, snapshots = _stored(flags, run_id)
    if run.status == "running":
        raise WorkflowError(ErrorCode.RUN_ACTIVE, f"run {run.id} is still running; wait for it, or cancel it")

    async def read() -> tuple["Changes", list[str]]:
        async with compare(base, snapshots, source) as comparison:
            return comparison.changes, [] if branch else await undone_work(comparison)

    changes, undone = run_interruptibly(read())
    _name_what_matters(changes, source)
    _list("files whose uncommitted work the run discarded, as `git stash` does", tuple(undone), "yellow")
    files = count(len(changes.files), "file")

    async def put() -> str:
        async with compare(base, snapshots, source) as comparison:
            folder = Path(to or comparison.base.folder)
            refuse_link_out(folder)
            if branch is not None:
                message = f"{one_line(run.meta.name, 50)} (run {run.id})"
                uncommitted, secrets = await apply_to_branch(comparison, folder, branch, message)
                _list("untracked secrets that stay off the branch", tuple(secrets), "yellow")
                if uncommitted:
                    output.note(f"a first commit holds what was uncommitted at the start: {some(uncommitted)}")
                return f"committed {files} to the new branch {branch}"
            is_new = await apply_to_folder(comparison, folder)
            return f"changed {files} in {folder}" if is_new else f"{folder} has these changes already"

    try:
        if changes.left_out and not partial:
            raise NotApplied("the patch leaves out what is listed above; --partial applies the rest")
        if (changes.sensitive or undone) and not yes and not _user_agrees():
            raise NotApplied("read the changes to the files listed above with `flowcage diff`, then add --yes")
        if changes.files:
            output.out(run_interruptibly(put()))
    except NotApplied as error:
        output.error(error.message)
        raise Exit(output.FAILED) from None


@takes_flags(*STORE)
def fetch(
    flags: Flags,
    run_id: RunId,
    paths: Annotated[
        list[str] | None, Argument(metavar="[PATH]...", help="Files or folders that `diff` names. Default: all.")
    ] = None,
    to: Annotated[
        str | None, Option("--to", metavar="DIR", help="Where to put them. Default: a new folder, flowcage-RUN.")
    ] = None,
) -> None:
    """Copy what a finished run wrote under names that git ignores, such as a report, and print where it is.

    Nothing is overwritten. The run wrote these files, so trust them no more than its patch.
    """
    from pathlib import Path

    from flowcage.cli.setup.signals import run_interruptibly
    from flowcage.cli.setup.stores import find_run
    from flowcage.project.links import refuse_link_out

    if to == "":
        raise invalid("--to is empty; give it a value, or leave it out")
    runs, run = find_run(flags, run_id)
    folder = Path(to or f"flowcage-{run.id}")
    refuse_link_out(folder)
    fetched = run_interruptibly(runs.fetch(run.id, paths or (), to=folder))
    for path in fetched:
        output.out(one_line(str(folder / path), 4096))
    if not fetched:
        output.note(f"run {run.id} kept no ignored output")


def _user_agrees() -> bool:
    return output.is_terminal(sys.stdin) and confirm("Apply these too?", err=True)
