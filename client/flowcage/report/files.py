"""Writing the page to a private file."""

import os
from pathlib import Path

from flowcage.project.links import refuse_link_out
from flowcage.report.contents import read_contents
from flowcage.report.page import BEGINNING, render
from flowcage.runs.client import Runs
from flowcage.seam.errors import WorkflowError, invalid
from flowcage.seam.stored import StoredRun
from flowcage.seam.temporary import sweep_folder, temporary_folder


async def write_report(runs: Runs, run: StoredRun, path: Path) -> None:
    """Write a run's report, whole or not at all. It replaces an earlier report or an empty file, and no other."""
    refuse_link_out(path.parent)
    page = render(await read_contents(runs, run))
    _write(page, path, runs)


def _write(page: str, path: Path, runs: Runs) -> None:
    try:
        if path.is_symlink() or (path.exists() and not path.is_file()):
            raise _unwritable(path, "it is not a regular file")
        if runs.path and os.path.realpath(path) in (f"{runs.path}{suffix}" for suffix in ("", "-wal", "-shm")):
            raise _unwritable(path, "it is the run store")
        if path.exists() and not _is_replaceable(path):
            raise _unwritable(path, "it exists, and is not a flowcage report")
        # Nothing else knows of this folder, in which a report that was killed leaves its draft.
        sweep_folder(path.parent)
        with temporary_folder(path.parent, hidden=True) as folder:
            draft = folder / "report.html"
            draft.touch(0o600)
            draft.write_text(page, encoding="utf-8")
            draft.replace(path)
    except OSError as error:
        raise _unwritable(path, error.strerror) from error


def _is_replaceable(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(BEGINNING)) in (b"", BEGINNING.encode())


def _unwritable(path: Path, why: str | None) -> WorkflowError:
    return invalid(f"cannot write the report to {path} ({why}); choose another file")
