"""The stored format. docs/runs.md says what a release may change.

Whatever a script or a model wrote is a BLOB of UTF-8, which may hold a NUL. Long columns come last, so that a query
for the short ones need not read them. Times are seconds since the epoch.
"""

VERSION = 2

TABLES = {
    "runs": """
        id TEXT PRIMARY KEY, scope TEXT, created_at REAL NOT NULL, seed TEXT NOT NULL,
        attempt INTEGER NOT NULL, started_at REAL NOT NULL, status TEXT NOT NULL,
        epoch INTEGER NOT NULL DEFAULT 0,   -- counts its leases; only the latest may write
        due_at REAL,                        -- from when a worker may take it
        paused INTEGER NOT NULL DEFAULT 0,
        crashes INTEGER NOT NULL DEFAULT 0, progress INTEGER NOT NULL DEFAULT 0,
        base TEXT,                          -- what its workspace was copied from
        submit_key TEXT
    """,
    # The first start of a run, and each resume. What was submitted and has not begun is attempt 0.
    "attempts": """
        run_id TEXT NOT NULL, attempt INTEGER NOT NULL, started_at REAL NOT NULL, ended_at REAL,
        origin BLOB NOT NULL,               -- how it was launched, for whoever resumes it
        reuse BLOB, meta BLOB NOT NULL, summary BLOB, plan BLOB NOT NULL, value BLOB,
        PRIMARY KEY (run_id, attempt)
    """,
    # What other processes ask of a run. Its owner deletes each when it has acted.
    "commands": """
        run_id TEXT NOT NULL, id TEXT NOT NULL, time REAL NOT NULL, kind TEXT NOT NULL, data BLOB NOT NULL,
        PRIMARY KEY (run_id, id)
    """,
    "events": """
        run_id TEXT NOT NULL, number INTEGER NOT NULL, attempt INTEGER NOT NULL, time REAL NOT NULL,
        type TEXT NOT NULL, call_key TEXT, seq INTEGER, data BLOB NOT NULL,
        PRIMARY KEY (run_id, number)
    """,
    # Each call that got a slot.
    "calls": """
        run_id TEXT NOT NULL, attempt INTEGER NOT NULL, position INTEGER NOT NULL, key TEXT NOT NULL,
        options BLOB NOT NULL, prompt BLOB NOT NULL,
        PRIMARY KEY (run_id, attempt, position)
    """,
    # How it ended: with a reply; with a failure, which gave `null` or threw `error`; or cancelled, with neither.
    "outcomes": """
        run_id TEXT NOT NULL, attempt INTEGER NOT NULL, position INTEGER NOT NULL, key TEXT NOT NULL,
        seq INTEGER NOT NULL, reusable INTEGER NOT NULL, usage BLOB, failure BLOB, error BLOB, reply BLOB,
        PRIMARY KEY (run_id, attempt, position)
    """,
    # The order in which the script was answered, and the output tokens that it was told of.
    "deliveries": """
        run_id TEXT NOT NULL, attempt INTEGER NOT NULL, position INTEGER NOT NULL, key TEXT NOT NULL, spent REAL,
        PRIMARY KEY (run_id, attempt, position)
    """,
    # What the clock read while the script handled an answer.
    "readings": """
        run_id TEXT NOT NULL, attempt INTEGER NOT NULL, position INTEGER NOT NULL, key TEXT NOT NULL,
        numbers BLOB NOT NULL,
        PRIMARY KEY (run_id, attempt, position)
    """,
    # A child's transcript, with what it needs in order to go on.
    "turns": """
        run_id TEXT NOT NULL, attempt INTEGER NOT NULL, position INTEGER NOT NULL, key TEXT NOT NULL,
        time REAL NOT NULL, data BLOB NOT NULL,
        PRIMARY KEY (run_id, key, attempt, position)
    """,
    # Each request to a model: the most that it can cost until its usage is known, in dollars.
    "spend": """
        run_id TEXT NOT NULL, attempt INTEGER NOT NULL, position INTEGER NOT NULL, time REAL NOT NULL,
        cost REAL NOT NULL, in_flight INTEGER NOT NULL, model BLOB NOT NULL, usage BLOB,
        PRIMARY KEY (run_id, attempt, position)
    """,
    # When each long timer is due, so that a continuation does not start it again.
    "timers": """
        run_id TEXT NOT NULL, attempt INTEGER NOT NULL, key TEXT NOT NULL, due_at REAL NOT NULL,
        PRIMARY KEY (run_id, attempt, key)
    """,
    # The saved workflows that an attempt has read, so that it continues with the same ones on any host.
    "loads": """
        run_id TEXT NOT NULL, attempt INTEGER NOT NULL, target BLOB NOT NULL, script BLOB NOT NULL,
        PRIMARY KEY (run_id, attempt, target)
    """,
    # The requests that were refused for want of room, which a replay has more of.
    "refusals": """
        run_id TEXT NOT NULL, attempt INTEGER NOT NULL, request INTEGER NOT NULL,
        PRIMARY KEY (run_id, attempt, request)
    """,
    # `answer` is JSON. One that has expired has that flag, and no answer.
    "questions": """
        run_id TEXT NOT NULL, id TEXT NOT NULL, attempt INTEGER NOT NULL, asked_at REAL NOT NULL, expires_at REAL,
        expired INTEGER NOT NULL, data BLOB NOT NULL, answer BLOB,
        PRIMARY KEY (run_id, id)
    """,
    # What counts against a scope's ceiling. Removing a run does not lower it.
    "scopes": "scope TEXT PRIMARY KEY, cost REAL NOT NULL",
    # What changed in the workspace since the snapshot before.
    "snapshots": """
        run_id TEXT NOT NULL, position INTEGER NOT NULL, data BLOB NOT NULL,
        PRIMARY KEY (run_id, position)
    """,
    # Shared by the runs that began from the same files.
    "bases": """
        digest TEXT NOT NULL, part INTEGER NOT NULL, data BLOB NOT NULL,
        PRIMARY KEY (digest, part)
    """,
}
INDEXES = (
    "CREATE INDEX runs_by_start ON runs (started_at, id)",
    "CREATE INDEX runs_by_age ON runs (created_at, id)",
    "CREATE INDEX runs_by_status ON runs (status, created_at, id)",
    "CREATE INDEX runs_of_scope ON runs (scope, created_at, id) WHERE scope IS NOT NULL",
    "CREATE INDEX runs_of_scope_by_status ON runs (scope, status, created_at, id) WHERE scope IS NOT NULL",
    "CREATE INDEX runs_that_are_due ON runs (due_at) WHERE due_at IS NOT NULL",
    "CREATE INDEX spend_in_flight ON spend (run_id) WHERE in_flight = 1",
    "CREATE UNIQUE INDEX runs_by_key ON runs (submit_key) WHERE submit_key IS NOT NULL",
    "CREATE INDEX runs_of_base ON runs (base) WHERE base IS NOT NULL",
)
PARTS_OF_A_RUN = tuple(name for name in TABLES if name not in ("runs", "bases", "scopes"))
UNFINISHED = ("queued", "running", "suspended")
UNUSED_BASES = "DELETE FROM bases WHERE NOT EXISTS (SELECT 1 FROM runs WHERE base = digest)"
