"""Which run store a command uses."""

from pathlib import Path

import platformdirs

from flowcage.cli.flags import Flags
from flowcage.cli.settings import refuse_idle_flags
from flowcage.config.loading import load_trusted
from flowcage.seam.errors import WorkflowError
from flowcage.store.run_store import RunStore


def default_store_path() -> Path:
    return platformdirs.user_state_path("flowcage") / "runs.db"


def open_store(flags: Flags) -> RunStore:
    """The store in which to look for runs: --store, else the trusted config file's, else the default."""
    refuse_idle_flags(flags)
    configured = load_trusted(flags.config).store if flags.config or not flags.store else None
    return RunStore(flags.store or configured or default_store_path())


def is_found_unasked(store: RunStore) -> bool:
    """Whether a command with no --store and no --config would look in `store`."""
    try:
        return open_store(Flags()).path == store.path
    except WorkflowError:
        return False
