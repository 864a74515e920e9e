"""The steps from each stored format to the next, in one list for both databases."""

from flowcage.seam.errors import ErrorCode, WorkflowError
from flowcage.store.base import Connection
from flowcage.store.migrations.format2 import to_format_2
from flowcage.store.migrations.format3 import to_format_3

MIGRATIONS = (to_format_2, to_format_3)
"""The first takes a store of format 1, which only SQLite ever had."""


def migrate(connection: Connection, version: int) -> None:
    """The caller makes it one transaction, so that a kill leaves the old store as it was, and notes the new format."""
    for step in MIGRATIONS[version - 1 :]:
        step(connection)


def still_in_use(store: str, live_runs: list[str]) -> WorkflowError:
    message = (
        f"the run store {store} must be upgraded, but an earlier flowcage is still running {', '.join(live_runs[:5])} "
        "in it: wait for that, stop it with that release, or use another store"
    )
    return WorkflowError(ErrorCode.STORE_FAILED, message)
