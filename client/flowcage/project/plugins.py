"""Claude Code plugins, whose agents and workflows are named `plugin:name`."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from flowcage.project.folders import NAME, Folder, claude_home, stays_inside
from flowcage.project.links import real
from flowcage.seam.errors import misconfigured

_MANIFEST = ".claude-plugin/plugin.json"
_MOST_BYTES = 1 << 20


def plugin_folders(
    kind: Literal["agents", "workflows"], project: Path, script: str | None, *, confined: bool = False
) -> list[Folder]:
    """The folders in which plugins keep their agents or workflows.

    The plugin that holds the script comes first, then the one that holds the project, then the installed ones.
    A `confined` search is a tenant's, and finds a plugin only if the project itself is one.
    """
    plugins: dict[str, list[Folder]] = {}
    for root, default_name in _roots(real(project), script, confined):
        manifest = _read_object(root / _MANIFEST) if stays_inside(root / _MANIFEST, root, confined=confined) else {}
        name = manifest.get("name", default_name)
        listed = manifest.get(kind, [])
        listed = listed if isinstance(listed, list) else [listed]
        if not (isinstance(name, str) and NAME.fullmatch(name)):
            raise misconfigured(f"{root / _MANIFEST}: name must be a plain word, such as my-plugin")
        if not all(isinstance(path, str) and "\0" not in path for path in listed):
            raise misconfigured(f"{root / _MANIFEST}: {kind} must be a path, or a list of paths")
        paths = dict.fromkeys(root / path for path in (*listed, kind))
        inside = [path for path in paths if stays_inside(path, root, confined=confined)]
        plugins.setdefault(name, [Folder(path, False, name, root) for path in inside])
    return [folder for folders in plugins.values() for folder in folders]


def _roots(project: Path, script: str | None, confined: bool) -> list[tuple[Path, str]]:
    """Each plugin's folder, with its name if its manifest gives none."""
    if confined:
        return [(project, project.name)] if _root_above(project) == project else []
    # A script's filename may be only a label, with no such file.
    starts = [real(Path(script)).parent] if script and os.path.isfile(script) else []  # noqa: PTH113
    holding = [(root, root.name) for start in (*starts, project) if (root := _root_above(start))]
    return [*holding, *_installed(project)]


def _root_above(folder: Path) -> Path | None:
    return next((each for each in (folder, *folder.parents) if os.path.lexists(each / _MANIFEST)), None)


def _installed(project: Path) -> Iterator[tuple[Path, str]]:
    """The plugins installed in Claude Code. Only the user's own records are read, so a clone cannot name a folder."""
    installed = _read_object(claude_home() / "plugins/installed_plugins.json").get("plugins")
    if not isinstance(installed, dict):
        return
    enabled = _read_object(claude_home() / "settings.json").get("enabledPlugins")
    for key, records in installed.items():
        for record in records if isinstance(records, list) else [records]:
            match record:
                case {"installPath": str(path), "projectPath": str(only_in)}:
                    applies = real(project).is_relative_to(real(Path(only_in)))
                case {"installPath": str(path)}:
                    applies = not isinstance(enabled, dict) or enabled.get(key) is not False
                case _:
                    continue
            if applies:
                yield Path(path), key.partition("@")[0]


def _read_object(path: Path) -> dict[str, Any]:
    if not os.path.isfile(path):  # noqa: PTH113
        return {}
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise misconfigured(f"{path} is over {_MOST_BYTES >> 20} MiB; shorten it")
        with path.open(encoding="utf-8-sig") as file:
            value = json.loads(file.read(_MOST_BYTES))
    except OSError as error:
        raise misconfigured(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise misconfigured(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise misconfigured(f"{path} is not JSON ({error}); mend it") from None
    if not isinstance(value, dict):
        raise misconfigured(f"{path} must hold a JSON object")
    return value
