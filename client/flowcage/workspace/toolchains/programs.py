"""What of this machine a program needs in order to run in a workspace."""

import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from flowcage.project.links import outermost, real, repository_of
from flowcage.workspace.toolchains.files import exists
from flowcage.workspace.toolchains.host import Host, Toolchains, is_system
from flowcage.workspace.toolchains.installations import show_installation

# A folder with this file holds Codex together with its helpers.
_PACKAGE_MARK = "codex-package.json"
_PACKAGE_DEPTH = 2


def show_programs(programs: Iterable[Path], project: Path, environ: Mapping[str, str]) -> Toolchains:
    """Each appears at its real path. One inside the project comes with the project's files, or not at all."""
    host = Host(real(project), repository_of(real(project)) or real(project), environ)
    for program in map(real, programs):
        interpreter = _interpreter_of(program, host)
        packages = [folder for folder in program.parents[:_PACKAGE_DEPTH] if exists(folder / _PACKAGE_MARK)]
        if not (interpreter and any(show_installation(host, folder) for folder in program.parents)):
            _show(host, *packages, program)
        if interpreter and not show_installation(host, interpreter.parent.parent):
            _show(host, real(interpreter))
    host.shown.programs = outermost(host.shown.programs)
    return host.shown


def _show(host: Host, *candidates: Path) -> None:
    """Shows the first that is fit to be shown."""
    any(is_system(path) or host.add(host.shown.programs, path) for path in candidates)


def _interpreter_of(program: Path, host: Host) -> Path | None:
    words: list[str] = []
    with suppress(OSError), program.open("rb") as file:
        line = file.readline(1024)
        words = line[2:].decode(errors="replace").split() if line.startswith(b"#!") else []
    if not words or Path(words[0]).name != "env":
        return Path(words[0]) if words else None
    name = next((word for word in words[1:] if not word.startswith("-")), "")
    found = shutil.which(name, path=host.environ.get("PATH"))
    if found is None:
        return None
    host.shown.search_path.append(str(real(Path(found)).parent))
    return real(Path(found))
