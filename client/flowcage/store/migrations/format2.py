"""From format 1 to format 2. The tables that it makes need no types or keys, since the next step rebuilds them."""

import json
import re
import sqlite3
from collections import defaultdict

from flowcage.store.base import Connection

_OLD_TABLES = ("runs", "attempts", "events", "calls", "deliveries", "readings")
_NEW_AND_EMPTY = {
    "turns": "run_id, attempt, position, key, time, data",
    "timers": "run_id, attempt, key, due_at",
    "loads": "run_id, attempt, target, script",
    "refusals": "run_id, attempt, request",
    "questions": "run_id, id, attempt, asked_at, expires_at, expired, data, answer",
    "scopes": "scope, cost",
    "snapshots": "run_id, position, data",
    "bases": "digest, part, data",
}
# The order in which calls ended stands in for their seq.
_FROM_OLD_TABLES = {
    "runs": """
        SELECT id, (SELECT scope_of(origin) FROM old_attempts WHERE run_id = id AND scope_of(origin) NOTNULL
                ORDER BY attempt DESC) AS scope,
            created_at, seed, attempt, coalesce(json_extract(summary, '$.stop_reason'), 'running') AS status,
            started_at, 0 AS epoch, NULL AS due_at, 0 AS paused, 0 AS crashes, 0 AS progress, NULL AS base,
            NULL AS submit_key
        FROM old_runs JOIN old_attempts
        ON run_id = id AND attempt = (SELECT max(attempt) FROM old_attempts WHERE run_id = id)""",
    "attempts": """
        SELECT run_id, attempt, started_at, ended_at, CAST(origin AS BLOB) AS origin, CAST(meta AS BLOB) AS meta,
            CAST(summary AS BLOB) AS summary, CAST(plan AS BLOB) AS plan, CAST(value AS BLOB) AS value, NULL AS reuse
        FROM old_attempts""",
    "commands": """
        SELECT id AS run_id, '' AS id, created_at AS time, 'cancel' AS kind,
            CAST(json_object('reason', cancel_reason) AS BLOB) AS data
        FROM old_runs WHERE cancel_reason NOTNULL""",
    "events": """
        SELECT run_id, row_number() OVER (PARTITION BY run_id ORDER BY id) AS number, attempt, time,
            json_extract(data, '$.type') AS type, call_key, json_extract(data, '$.seq') AS seq,
            CAST(data AS BLOB) AS data
        FROM old_events""",
    "calls": """
        SELECT run_id, attempt, id AS position, key, CAST(options AS BLOB) AS options, CAST(prompt AS BLOB) AS prompt
        FROM old_calls""",
    "outcomes": """
        SELECT run_id, attempt, id AS position, key, reusable, CAST(usage AS BLOB) AS usage,
            row_number() OVER (PARTITION BY run_id, attempt ORDER BY id) AS seq,
            CAST(failure AS BLOB) AS failure, CAST(error_of(failure) AS BLOB) AS error, CAST(reply AS BLOB) AS reply
        FROM old_calls""",
    "deliveries": """
        SELECT run_id, attempt, position, key,
            total(tokens) OVER (PARTITION BY run_id, attempt ORDER BY position) AS spent
        FROM old_deliveries LEFT JOIN (
            SELECT run_id, attempt, key, max(json_extract(usage, '$.output_tokens')) AS tokens FROM old_calls
            GROUP BY run_id, attempt, key
        ) USING (run_id, attempt, key)""",
    "spend": """
        SELECT run_id, attempt, id AS position, 0 AS cost, 0 AS in_flight, CAST('' AS BLOB) AS model,
            (SELECT created_at FROM old_runs AS run WHERE run.id = run_id) AS time, CAST(usage AS BLOB) AS usage
        FROM old_calls WHERE usage NOTNULL""",
    "readings": "SELECT run_id, 0 AS attempt, id AS position, key, CAST(numbers AS BLOB) AS numbers FROM old_readings",
}


def to_format_2(connection: Connection) -> None:
    assert isinstance(connection, sqlite3.Connection)
    connection.create_function("scope_of", 1, _scope_of, deterministic=True)
    connection.create_function("error_of", 1, _error_of, deterministic=True)
    for name in _OLD_TABLES:
        connection.execute(f"ALTER TABLE {name} RENAME TO old_{name}")
    for name, query in _FROM_OLD_TABLES.items():
        connection.execute(f"CREATE TABLE {name} AS {query}")
        if name != "runs":
            connection.execute(f"CREATE INDEX format_2_{name} ON {name} (run_id)")
    for name, columns in _NEW_AND_EMPTY.items():
        connection.execute(f"CREATE TABLE {name} ({columns})")
    for name in _OLD_TABLES:
        connection.execute(f"DROP TABLE old_{name}")
    connection.execute("DELETE FROM commands WHERE run_id NOT IN (SELECT id FROM runs WHERE status = 'running')")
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
    message = f"agent {failure['label']!r} failed: {failure['reason']}"
    return json.dumps({"error_code": "AGENT_RESULT", "message": message, "limit": None}).encode()


def _scope_of(origin_json: str) -> str | None:
    scope = json.loads(origin_json).get("scope")
    return None if scope is None else json.dumps(scope, sort_keys=True)
