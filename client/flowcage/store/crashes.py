"""Counts the deaths that a run may have caused, so that one which kills its workers is given up."""

from flowcage.seam.errors import ErrorCode, WorkflowError
from flowcage.store.base import Connection
from flowcage.store.events import end_unowned

SUSPECT_CRASHES = 2
"""From this many on, a run may be their cause."""
MOST_CRASHES = 4


def count_crash(connection: Connection, run_id: str, least: int = 1) -> None:
    """Only those count that came since the run last got further."""
    crashes, before = connection.execute("SELECT crashes, progress FROM runs WHERE id = ?", (run_id,)).fetchone()
    query = "SELECT count(*) FROM entries WHERE run_id = ? AND kind IN ('outcome', 'turn')"
    [progress] = connection.execute(query, (run_id,)).fetchone()
    crashes = max(least, crashes + 1 if progress == before else 1)
    connection.execute("UPDATE runs SET crashes = ?, progress = ? WHERE id = ?", (crashes, progress, run_id))


def give_up_if_hopeless(connection: Connection, run_id: str, now: float) -> bool:
    """The caller holds the run's lock."""
    [crashes] = connection.execute("SELECT crashes FROM runs WHERE id = ?", (run_id,)).fetchone()
    if crashes < MOST_CRASHES:
        return False
    message = (
        f"its worker or its sandbox died {crashes} times in a row while the run got no further, so it was given up: "
        "look at the workers' logs and their memory limit, then resume it"
    )
    end_unowned(connection, run_id, WorkflowError(ErrorCode.RUN_ABANDONED, message), now)
    return True
