"""A store of format 1: reading it as it is, and migrating it. One set of queries does both."""

import json
import re
import sqlite3
from collections import defaultdict
from pathlib import Path

from flowcage.seam.errors import ErrorCode, WorkflowError
from flowcage.store.reader import scope_of
from flowcage.store.records import error_json
from flowcage.store.schema import TABLES
from flowcage.store.sqlite.files import create_tables, format_of, transaction
from flowcage.store.sqlite.locks import locked_runs

PARTS_OF_A_RUN = ("attempts", "events", "calls", "deliveries", "readings")
# Each table of today's format, from the old ones, whose names begin with {old}. The order of endings stands in for seq.
_AS_TODAY = {
    "runs": """
        SELECT id, (SELECT scope_of(origin) FROM {old}attempts WHERE run_id = id AND scope_of(origin) NOTNULL
                ORDER BY attempt DESC) AS scope,
            created_at, seed, attempt, coalesce(json_extract(summary, '$.stop_reason'), 'running') AS status,
            started_at, 0 AS epoch, NULL AS due_at, 0 AS paused, 0 AS crashes, NULL AS base
        FROM {old}runs JOIN {old}attempts
        ON run_id = id AND attempt = (SELECT max(attempt) FROM {old}attempts WHERE run_id = id)""",
    "attempts": """
        SELECT run_id, attempt, started_at, ended_at, CAST(origin AS BLOB) AS origin, CAST(meta AS BLOB) AS meta,
            CAST(summary AS BLOB) AS summary, CAST(plan AS BLOB) AS plan, CAST(value AS BLOB) AS value, NULL AS reuse
        FROM {old}attempts""",
    "commands": """
        SELECT id AS run_id, '' AS id, created_at AS time, 'cancel' AS kind,
            CAST(json_object('reason', cancel_reason) AS BLOB) AS data
        FROM {old}runs WHERE cancel_reason NOTNULL""",
    "events": """
        SELECT run_id, row_number() OVER (PARTITION BY run_id ORDER BY id) AS number, attempt, time,
            json_extract(data, '$.type') AS type, call_key, json_extract(data, '$.seq') AS seq,
            CAST(data AS BLOB) AS data
        FROM {old}events""",
    "calls": """
        SELECT run_id, attempt, id AS position, key, CAST(options AS BLOB) AS options, CAST(prompt AS BLOB) AS prompt
        FROM {old}calls""",
    "outcomes": """
        SELECT run_id, attempt, id AS position, key, reusable, CAST(usage AS BLOB) AS usage,
            row_number() OVER (PARTITION BY run_id, attempt ORDER BY id) AS seq,
            CAST(failure AS BLOB) AS failure, CAST(error_of(failure) AS BLOB) AS error, CAST(reply AS BLOB) AS reply
        FROM {old}calls""",
    "deliveries": """
        SELECT run_id, attempt, position, key,
            total(tokens) OVER (PARTITION BY run_id, attempt ORDER BY position) AS spent
        FROM {old}deliveries LEFT JOIN (
            SELECT run_id, attempt, key, max(json_extract(usage, '$.output_tokens')) AS tokens FROM {old}calls
            GROUP BY run_id, attempt, key
        ) USING (run_id, attempt, key)""",
    "spend": """
        SELECT run_id, attempt, id AS position, 0 AS cost, 0 AS in_flight, CAST('' AS BLOB) AS model,
            (SELECT created_at FROM {old}runs AS run WHERE run.id = run_id) AS time, CAST(usage AS BLOB) AS usage
        FROM {old}calls WHERE usage NOTNULL""",
    "readings": "SELECT run_id, 0 AS attempt, id AS position, key, CAST(numbers AS BLOB) AS numbers FROM {old}readings",
}


def show_as_today(connection: sqlite3.Connection) -> None:
    """Lay views over the old tables, for this connection alone. Reading then leaves the earlier release its file."""
    _add_functions(connection)
    connection.execute("PRAGMA temp_store = MEMORY")
    for name, columns in TABLES.items():
        if name in _AS_TODAY:
            connection.execute(f"CREATE TEMP VIEW {name} AS {_AS_TODAY[name].format(old='main.')}")
        else:
            connection.execute(f"CREATE TEMP TABLE {name} ({columns})")


def migrate(connection: sqlite3.Connection, path: Path, locks: Path) -> None:
    """One transaction, so a kill leaves the old store as it was."""
    _add_functions(connection)
    connection.execute("PRAGMA auto_vacuum = INCREMENTAL")
    with transaction(connection):
        if format_of(connection, path) != 1:
            return
        # A run that takes its lock after this look cannot write: its statements no longer fit the tables.
        if live := locked_runs(locks):
            raise WorkflowError(
                ErrorCode.STORE_FAILED,
                f"the run store {path} must be upgraded, but an earlier flowcage is still running "
                f"{', '.join(live[:5])} in it: wait for that, stop it with `flowcage cancel`, or use another store",
            )
        for name in ("runs", *PARTS_OF_A_RUN):
            connection.execute(f"ALTER TABLE {name} RENAME TO old_{name}")
        create_tables(connection)
        for name, query in _AS_TODAY.items():
            select = query.format(old="old_")
            columns = ", ".join(column[0] for column in connection.execute(f"{select} LIMIT 0").description)
            connection.execute(f"INSERT INTO {name} ({columns}) {select}")
        for name in ("runs", *PARTS_OF_A_RUN):
            connection.execute(f"DROP TABLE old_{name}")
        connection.execute("DELETE FROM commands WHERE (SELECT status FROM runs WHERE runs.id = run_id) != 'running'")
        _mark_failures(connection)


def _mark_failures(connection: sqlite3.Connection) -> None:
    """Format 1 did not note which failures were made good, but its events show it."""
    failing = "SELECT DISTINCT run_id, attempt FROM outcomes WHERE failure NOTNULL"
    children = """SELECT call_key, json_extract(CAST(data AS TEXT), '$.outcome') FROM events
        WHERE run_id = ? AND attempt = ? AND call_key NOTNULL ORDER BY number"""
    mark = "UPDATE outcomes SET reusable = 1 WHERE run_id = ? AND attempt = ? AND key = ? AND failure NOTNULL"
    for place in connection.execute(failing).fetchall():
        failed: defaultdict[str, list[str]] = defaultdict(list)
        failed_before: dict[str, int] = {}
        made_good: set[str] = set()
        for key, outcome in connection.execute(children, place).fetchall():
            alike = failed[key.partition(":")[0]]
            if outcome is None:
                failed_before[key] = len(alike)
            elif outcome == "failed":
                alike.append(key)
            elif outcome == "completed":
                made_good.update(alike[: failed_before.get(key, 0)])
        connection.executemany(mark, [(*place, key) for key in made_good])


def _error_of(failure_json: str | None) -> bytes | None:
    """Format 1 did not note that a call threw. Such a failure's reason is an exception's name and its message."""
    failure = json.loads(failure_json or "{}")
    if failure.get("kind") != "error" or not re.match(r"\w*(Error|Exception)\b", failure["reason"]):
        return None
    return error_json(WorkflowError(ErrorCode.AGENT_RESULT, f"agent {failure['label']!r} failed: {failure['reason']}"))


def _add_functions(connection: sqlite3.Connection) -> None:
    connection.create_function("scope_of", 1, lambda origin: scope_of(json.loads(origin)), deterministic=True)
    connection.create_function("error_of", 1, _error_of, deterministic=True)
