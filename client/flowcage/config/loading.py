"""Finding and reading flowcage.toml."""

import os
import tomllib
from collections.abc import Callable
from pathlib import Path

from pydantic import BaseModel, ValidationError

from flowcage.config.config import Config
from flowcage.config.providers import KINDS
from flowcage.config.sandboxes import DockerTable, KubernetesTable, ProcessTable, SandboxTable
from flowcage.config.tables import explain
from flowcage.config.tools import ToolTable
from flowcage.config.trust import merge_untrusted, merge_untrusted_for_sandbox
from flowcage.config.workspaces import PodTable, WorkspaceTable
from flowcage.project.config_file import FILE_NAME, user_file
from flowcage.project.links import leads_out
from flowcage.seam.errors import misconfigured
from flowcage.seam.limits import Limits


def load_config(path: str | os.PathLike[str] | None = None) -> Config:
    """Read the settings in the file at `path`, and in no other. Raises `CONFIG_INVALID`.

    Without a path, read the file in the user's config folder, and merge the working directory's `flowcage.toml` into
    it. The latter is not trusted: it may add models and agent types and lower limits, but grant no further power.
    """
    return _load(path, merge_untrusted)


def load_for_sandbox(path: str | os.PathLike[str] | None) -> Config:
    """As `load_config`, for a command that uses no provider and no store."""
    return _load(path, merge_untrusted_for_sandbox)


def _load(path: str | os.PathLike[str] | None, merge: Callable[[Config, Config, Path], Config]) -> Config:
    own = load_trusted(path)
    found = Path.cwd() / FILE_NAME
    if path is not None or not os.path.lexists(found):
        return own
    if not found.is_file():
        raise misconfigured(f"{found} is not a regular file; remove it, or name another file with --config")
    if found.resolve() == user_file().resolve():
        return own
    if leads_out(found, found.parent):
        raise misconfigured(
            f"{found} is a link that leads out of the project; remove it, or name the file that you mean with --config"
        )
    return merge(own, _read(found), found)


def load_trusted(path: str | os.PathLike[str] | None = None) -> Config:
    """As `load_config`, but ignore the working directory's file."""
    if path is not None:
        return _read(Path(path).absolute())
    return _read(user_file()) if os.path.lexists(user_file()) else Config()


def _read(path: Path) -> Config:
    try:
        return Config.model_validate(tomllib.loads(path.read_text(encoding="utf-8-sig")), context=path.parent)
    except OSError as error:
        raise misconfigured(f"cannot read the config file {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise misconfigured(f"{path} is not UTF-8 text; save it as UTF-8") from error
    except ValidationError as error:
        raise misconfigured(f"{path}: {explain(error, _places_of_keys())}") from None
    except (ValueError, RecursionError) as error:
        raise misconfigured(f"{path} is not valid TOML: {error}") from None


def _places_of_keys() -> dict[str, str]:
    """The table in which each key belongs, for the error about a valid key in the wrong table."""
    tables: list[tuple[type[BaseModel], str]] = [
        (ToolTable, "under [tools.NAME]"),
        (PodTable, "under [workspace.kubernetes]"),
        (WorkspaceTable, "under [workspace]"),
        (KubernetesTable, "under [sandbox.kubernetes]"),
        (DockerTable, "under [sandbox.docker]"),
        (ProcessTable, "under [sandbox.process]"),
        (SandboxTable, "under [sandbox]"),
        (Limits, "under [limits]"),
        *((kind, "under [providers.NAME]") for kind in KINDS.values()),
        (Config, "at the top of the file, before any [table]"),
    ]
    places = {key: place for table, place in tables for key in table.model_fields}
    return places | {"image": "under [sandbox.docker] or [sandbox.kubernetes]"}
