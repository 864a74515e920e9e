"""Checks on symbolic links. Anyone may have made those in a repository, so none is followed out of it."""

import os
from collections.abc import Iterable
from pathlib import Path

from flowcage.seam.errors import invalid, misconfigured
from flowcage.seam.text import one_line


def real(path: Path) -> Path:
    """As `Path.resolve`, but a loop of links is no error."""
    return Path(os.path.realpath(path))


def is_home(folder: Path) -> bool:
    return real(folder) == real(Path.home())


def holds_home(folder: Path) -> bool:
    """Whether `folder` is the home folder or one above it, and so no project."""
    return real(folder) == Path("/") or real(Path.home()).is_relative_to(real(folder))


def refuse_home(folder: Path, setting: str = "the workspace") -> None:
    if holds_home(folder):
        raise misconfigured(f"{setting} {real(folder)} would hold your whole home folder; name a project's folder")


def repository_of(folder: Path) -> Path | None:
    """The nearest git checkout that holds `folder`. A home folder that is kept in git is not one."""
    folder = real(folder)
    nearest = next((each for each in (folder, *folder.parents) if os.path.lexists(each / ".git")), None)
    return None if nearest is None or holds_home(nearest) else nearest


def leads_out(path: Path, folder: Path) -> bool:
    """Whether `path` ends up outside the repository of `folder`, or outside `folder` if that is in none."""
    return not is_home(folder) and not real(path).is_relative_to(repository_of(folder) or real(folder))


def refuse_link_out(path: str | Path) -> None:
    """Refuse a path that goes through a link out of a repository.

    This is for paths that the user wrote: they chose the text, but not the links that a clone has put there.
    """
    written = Path(path).absolute()
    for step in (*reversed(written.parents), written):
        repository = repository_of(step.parent) if os.path.islink(step) else None  # noqa: PTH114  (never raises)
        if repository and not real(step).is_relative_to(repository):
            raise invalid(
                f"{one_line(str(step), 1000)} is a link that leads out of its repository, and may have come with it; "
                f"if you mean {one_line(str(real(step)), 1000)}, write that path"
            )


def refuse_links_at_store(path: str | Path) -> None:
    """As `refuse_link_out`, for a store: the file or the folder's `runs.db`, and the locks and logs beside it."""
    for file in (path, Path(path, "runs.db")):
        for suffix in ("", "-locks", "-wal", "-shm", "-journal"):
            refuse_link_out(f"{file}{suffix}")


def outermost(paths: Iterable[Path]) -> list[Path]:
    """Leave out each path that lies inside another."""
    every = set(paths)
    return sorted(path for path in every if every.isdisjoint(path.parents))
