"""Finding and reading saved workflows, and the built-in ones.

In these functions, `script` is the file of the script that asks, which may be part of a plugin.
A `confined` search is a tenant's, and finds only what `project` itself holds.
"""

import logging
from pathlib import Path

from flowcage.project.folders import NAME, Folder, search_folders
from flowcage.project.plugins import plugin_folders
from flowcage.seam.errors import WorkflowError, invalid
from flowcage.seam.text import clip
from flowcage.seam.values import too_large

FOLDERS = (".flowcage/workflows", ".claude/workflows", ".deepseek/workflows")
BUILT_IN_FOLDER = Path(__file__).with_name("builtin")
_SUFFIXES = (".js", ".mjs")


def saved_workflows(project: Path, script: str | None = None, *, confined: bool = False) -> dict[str, Path]:
    """Map each workflow's name to its file. A name from a script is only looked up here, never used as a path."""
    found: dict[str, Path] = {}
    for folder in _folders(project, script, confined):
        for path in folder.files(_SUFFIXES):
            if NAME.fullmatch(path.stem):
                found.setdefault(folder.qualified(path.stem), path)
    return found


def built_in_workflows() -> dict[str, Path]:
    """The workflows that come with flowcage. Each needs a workspace, and a saved one of the same name hides it."""
    return {path.stem: path for path in sorted(BUILT_IN_FOLDER.glob("*.js"))}


def find_by_name(project: Path, name: str, script: str | None = None, *, confined: bool = False) -> Path:
    saved = saved_workflows(project, script, confined=confined)
    # A tenant gets only what its host has listed. The path of a built-in one would also show where flowcage is.
    built_in = {} if confined else built_in_workflows()
    if name not in saved and name not in built_in:
        known = f"the saved ones are {', '.join(sorted(saved))}" if saved else f"save one in {FOLDERS[0]}/"
        if built_in:
            known += f". The built-in ones are {', '.join(built_in)}"
        raise invalid(f"no saved workflow is named {clip(name, 200)!r}; {known}")
    return (built_in | saved)[name]


def find_by_path(project: Path, written: str, script: str | None = None, *, confined: bool = False) -> Path:
    path = project / written
    allowed = ".." not in Path(written).parts and path.suffix in _SUFFIXES
    # One message for every refusal, so that a script cannot probe which files exist elsewhere.
    if not (allowed and any(folder.holds(path) for folder in _folders(project, script, confined))):
        raise invalid(
            f"scriptPath {clip(written, 200)!r} must be a .js file inside {', '.join(FOLDERS)} or a plugin's "
            "workflows, with no '..' and no link that leads out",
        )
    return path


def _folders(project: Path, script: str | None, confined: bool) -> list[Folder]:
    folders = search_folders(project, *FOLDERS, confined=confined)
    try:
        return folders + plugin_folders("workflows", project, script, confined=confined)
    except WorkflowError as error:
        logging.getLogger("flowcage").warning("the workflows of plugins are left out: %s", error)
        return folders


def read_script(path: Path, max_bytes: int) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
        if len(data) > max_bytes:
            raise too_large(str(path), "max_script_bytes", max_bytes)
        # UTF-16 with no byte order mark would decode, and then be a baffling syntax error.
        if b"\0" in data[:2]:
            raise invalid(f"{path} begins with a NUL byte, so it is not UTF-8 text; save it as UTF-8")
        return data.decode("utf-8-sig")
    except OSError as error:
        raise invalid(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise invalid(f"{path} is not UTF-8 text; save it as UTF-8") from error
