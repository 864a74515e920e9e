"""What a new attempt at a run takes over from the earlier ones."""

import json
import sqlite3
from dataclasses import dataclass, field

# The keys of timers and of `workflow()` look-ups. They have a place in the order, but no stored answer.
_WAITS = ("sleep-", "load-")


@dataclass(frozen=True)
class History:
    seed: str
    attempts: int = 0
    order: list[str] = field(default_factory=list)
    """The keys of all that can be replayed, in the order in which the script got the answers."""
    replies: dict[str, int] = field(default_factory=dict)
    """For each reusable call, the id of its row."""
    readings: dict[str, list[float]] = field(default_factory=dict)


def read_history(database: sqlite3.Connection, run_id: str) -> History:
    def select(query: str) -> sqlite3.Cursor:
        return database.execute(query, (run_id,))

    seed, attempts = select("SELECT seed, max(attempt) FROM runs JOIN attempts ON run_id = id WHERE id = ?").fetchone()
    replies: dict[str, int] = dict(select("SELECT key, id FROM calls WHERE run_id = ? AND reusable ORDER BY id"))
    # The latest attempt decides the order as far as it got, then the one before it. Last come the replies
    # that were committed and never delivered.
    delivered = select("SELECT key FROM deliveries WHERE run_id = ? ORDER BY attempt DESC, position")
    order = [key for (key,) in delivered if key in replies or key.startswith(_WAITS)]
    readings: dict[str, list[float]] = {}
    for key, numbers in select("SELECT key, numbers FROM readings WHERE run_id = ? ORDER BY id"):
        readings.setdefault(key, []).extend(map(float, json.loads(numbers)))
    return History(seed, attempts, list(dict.fromkeys([*order, *replies])), replies, readings)
