"""Saved workflows."""

from pathlib import Path

from flowcage.project.folders import is_file_inside, named_files, search_folders
from flowcage.seam.errors import invalid
from flowcage.seam.text import clip
from flowcage.seam.values import too_large

FOLDERS = (".flowcage/workflows", ".claude/workflows", ".deepseek/workflows")
_SUFFIXES = (".js", ".mjs")


def saved_workflows(project: Path) -> dict[str, Path]:
    return named_files(search_folders(project, *FOLDERS), _SUFFIXES)


def find_by_name(project: Path, name: str) -> Path:
    saved = saved_workflows(project)
    if name not in saved:
        known = f"the saved ones are {', '.join(sorted(saved))}" if saved else f"save one in {FOLDERS[0]}/"
        raise invalid(f"no saved workflow is named {clip(name, 200)!r}; {known}")
    return saved[name]


def find_by_path(project: Path, written: str) -> Path:
    path = project / written
    allowed = ".." not in Path(written).parts and path.suffix in _SUFFIXES
    # One message for every refusal, so that a script cannot probe which files exist elsewhere.
    if not (allowed and any(is_file_inside(path, folder) for folder in search_folders(project, *FOLDERS))):
        raise invalid(
            f"scriptPath {clip(written, 200)!r} must be a .js file inside {', '.join(FOLDERS)}, "
            "with no '..' and no link that leads out",
        )
    return path


def read_script(path: Path, max_bytes: int) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
        if len(data) > max_bytes:
            raise too_large(str(path), "max_script_bytes", max_bytes)
        return data.decode("utf-8-sig")
    except OSError as error:
        raise invalid(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise invalid(f"{path} is not UTF-8 text; save it as UTF-8") from error
