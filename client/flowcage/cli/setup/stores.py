"""Which run store a command uses."""

import asyncio
import os
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import platformdirs

from flowcage.cli.setup.flags import Flags, refuse_idle_flags
from flowcage.project.config_file import user_file
from flowcage.project.links import refuse_links_at_store
from flowcage.runs import is_url
from flowcage.runs.client import Runs
from flowcage.seam.errors import WorkflowError, invalid
from flowcage.seam.stored import StoredRun

if TYPE_CHECKING:
    from flowcage.config import Config

STORE_VARIABLE = "FLOWCAGE_STORE"


def default_store_path() -> Path:
    return platformdirs.user_state_path("flowcage") / "runs.db"


def named_store(flags: Flags) -> str | None:
    """Give the store that `--store` or the environment names. Either overrides a config file."""
    if not flags.store and os.environ.get(STORE_VARIABLE) == "":
        raise invalid(f"{STORE_VARIABLE} is empty; give it a path or a postgresql:// URL, or unset it")
    return flags.store or os.environ.get(STORE_VARIABLE)


def store_address(chosen: str | Path | Literal[False] | None) -> str | Path:
    if chosen and not is_url(chosen):
        refuse_links_at_store(chosen)
    return chosen or default_store_path()


def chosen_store(flags: Flags) -> str | Path:
    """Choose where to look for runs: the named store, else the trusted config file's, else the default."""
    refuse_idle_flags(flags)
    configured = None
    if flags.config or (not named_store(flags) and os.path.lexists(user_file())):
        # Imported here, since it loads the settings of every provider, sandbox and workspace.
        from flowcage.config.loading import load_trusted

        configured = load_trusted(flags.config).store
    return store_address(named_store(flags) or configured)


def store_for_new_runs(flags: Flags, config: "Config") -> str | Path | None:
    """Choose where to store new runs, or return `None` if they are not to be stored."""
    # A dry run is never stored, or a resume would take its made-up replies for real ones.
    if flags.dry_run or flags.no_store:
        return None
    chosen = named_store(flags) or config.store
    return None if chosen is False else store_address(chosen)


def open_runs(flags: Flags) -> Runs:
    return Runs(chosen_store(flags))


def find_run(flags: Flags, run_id: str) -> tuple[Runs, StoredRun]:
    """Open the chosen store, and look up a run by its id or the beginning of it."""
    runs = open_runs(flags)
    return runs, asyncio.run(runs.get(run_id))


def is_found_unasked(runs: Runs) -> bool:
    """Whether a command with no --store and no --config would use the store of `runs`."""
    try:
        return open_runs(Flags()).name == runs.name
    except WorkflowError:
        return False
