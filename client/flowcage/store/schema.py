"""The stored format. docs/runs.md says what a release may change.

Whatever a script or a model wrote is a BLOB of UTF-8, which may hold a NUL. Long columns come last, so that a query
for the short ones need not read them. Times are seconds since the epoch.
"""

import re

from flowcage.store.base import Connection

VERSION = 3

TABLES = {
    "runs": """
        id TEXT PRIMARY KEY, scope TEXT, created_at REAL NOT NULL, seed TEXT NOT NULL,
        attempt INTEGER NOT NULL, started_at REAL NOT NULL, status TEXT NOT NULL,
        epoch INTEGER NOT NULL DEFAULT 0,   -- counts its leases; only the latest may write
        commits INTEGER NOT NULL DEFAULT 0, -- counts that lease's commits, so that a lost one is noticed
        due_at REAL,                        -- from when a worker may take it
        paused INTEGER NOT NULL DEFAULT 0,
        crashes INTEGER NOT NULL DEFAULT 0, -- how many of its workers have died in a row
        progress INTEGER NOT NULL DEFAULT 0,-- how far it had got at the last of those deaths
        submit_key TEXT
    """,
    # The first start of a run, and each resume. What was submitted and has not begun is attempt 0.
    "attempts": """
        run_id TEXT NOT NULL, attempt INTEGER NOT NULL, started_at REAL NOT NULL, ended_at REAL,
        origin BLOB NOT NULL,               -- the user's own notes
        launch BLOB NOT NULL, reuse BLOB, meta BLOB NOT NULL, summary BLOB, plan BLOB NOT NULL, value BLOB,
        PRIMARY KEY (run_id, attempt)
    """,
    # The run's log, which only grows. seam/log.py describes each kind. An entry's long text is its `body`, or if
    # runs may share it, the `object` with that digest.
    "entries": """
        run_id TEXT NOT NULL, position INTEGER NOT NULL, attempt INTEGER NOT NULL, time REAL NOT NULL,
        kind TEXT NOT NULL, key TEXT NOT NULL, object TEXT, data BLOB NOT NULL, body BLOB,
        PRIMARY KEY (run_id, position)
    """,
    # The packs of workspaces, each in parts under its SHA-256.
    "objects": """
        digest TEXT NOT NULL, part INTEGER NOT NULL, data BLOB NOT NULL,
        PRIMARY KEY (digest, part)
    """,
    # What listeners heard.
    "events": """
        run_id TEXT NOT NULL, number INTEGER NOT NULL, attempt INTEGER NOT NULL, time REAL NOT NULL,
        type TEXT NOT NULL, call_key TEXT, seq INTEGER, data BLOB NOT NULL,
        PRIMARY KEY (run_id, number)
    """,
    # Each request to a model: the most that it can cost until its usage is known, in dollars.
    "spend": """
        run_id TEXT NOT NULL, attempt INTEGER NOT NULL, position INTEGER NOT NULL, time REAL NOT NULL,
        call_key TEXT NOT NULL, cost REAL NOT NULL, in_flight INTEGER NOT NULL, model BLOB NOT NULL, usage BLOB,
        PRIMARY KEY (run_id, attempt, position)
    """,
    # `answer` is JSON. One that has run out of time, or was withdrawn, is `expired` and has no answer.
    "questions": """
        run_id TEXT NOT NULL, id TEXT NOT NULL, attempt INTEGER NOT NULL,
        seq INTEGER,                        -- the child that waits for an approval
        asked_at REAL NOT NULL, expires_at REAL, expired INTEGER NOT NULL DEFAULT 0,
        answered_at REAL, answered_by BLOB, data BLOB NOT NULL, answer BLOB,
        PRIMARY KEY (run_id, id)
    """,
    # What other processes ask of a run. Its owner deletes each when it has acted.
    "commands": """
        run_id TEXT NOT NULL, id TEXT NOT NULL, time REAL NOT NULL, kind TEXT NOT NULL, data BLOB NOT NULL,
        PRIMARY KEY (run_id, id)
    """,
    # What counts against a scope's ceiling. Removing a run does not lower it.
    "scopes": "scope TEXT PRIMARY KEY, cost REAL NOT NULL",
    # The costs that were carried over from other stores, so that copying the same store again adds nothing.
    "copied_costs": "receipt TEXT PRIMARY KEY",
}

INDEXES = {
    "runs_by_age": "ON runs (created_at, id)",
    "runs_by_status": "ON runs (status, created_at, id)",
    "runs_of_scope": "ON runs (scope, created_at, id) WHERE scope IS NOT NULL",
    "runs_of_scope_by_status": "ON runs (scope, status, created_at, id) WHERE scope IS NOT NULL",
    "runs_that_are_due": "ON runs (due_at) WHERE due_at IS NOT NULL",
    "spend_in_flight": "ON spend (run_id) WHERE in_flight = 1",
    "turns_of_call": "ON entries (run_id, key, position) WHERE kind = 'turn'",
    "objects_of_run": "ON entries (run_id, position) WHERE object IS NOT NULL",
    "users_of_object": "ON entries (object) WHERE object IS NOT NULL",
}

PARTS_OF_A_RUN = ("attempts", "entries", "events", "spend", "questions", "commands")
UNFINISHED = ("queued", "running", "suspended")
"""The values of `runs.status` before a run has ended."""
LATEST_ATTEMPT = "FROM runs JOIN attempts ON run_id = id AND attempts.attempt = runs.attempt"


def create_tables(connection: Connection) -> None:
    for name, columns in TABLES.items():
        connection.create_table(name, columns)
    for name, columns in INDEXES.items():
        connection.execute(f"CREATE INDEX {name} {columns}")
    connection.execute("CREATE UNIQUE INDEX runs_by_key ON runs (submit_key) WHERE submit_key IS NOT NULL")


def columns_of(table: str) -> str:
    """Their names, for a statement that takes whole rows."""
    return ", ".join(re.findall(r"(\w+) (?:TEXT|INTEGER|REAL|BLOB)\b", TABLES[table]))
