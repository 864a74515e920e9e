"""From format 2 to format 3: a run's history moves from nine tables into one log, and its launch out of its origin."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from flowcage.seam.results import RunSummary
from flowcage.seam.spending import Spend, Usage
from flowcage.seam.text import well_formed
from flowcage.store.base import Connection, Row, insert
from flowcage.store.events import EVENTS, read_summaries, read_tally
from flowcage.store.log import write_entries
from flowcage.store.records import to_json
from flowcage.store.schema import create_tables
from flowcage.store.spend import SPEND, add_to_scope, read_charges

_OLD_TABLES = (
    *("runs", "attempts", "commands", "events", "spend", "questions", "scopes", "snapshots", "bases"),
    *("calls", "outcomes", "deliveries", "readings", "turns", "timers", "loads", "refusals"),
)
_OLD_INDEXES = (
    *("runs_by_start", "runs_by_age", "runs_by_status", "runs_of_scope", "runs_of_scope_by_status"),
    *("runs_that_are_due", "spend_in_flight", "runs_by_key", "runs_of_base"),
)
# A longer text is fetched only when it is written, so that a large run need not fit in memory.
_SHORT_BYTES = 4096
_ROWS_AT_ONCE = 256
_LAST = 2**62


class _Fetch(NamedTuple):
    """The query for a long text."""

    query: str
    values: Row


class _OldEntry(NamedTuple):
    attempt: int
    position: int
    """In format 2, where each attempt counts from 1, and a call shares its position with its outcome."""
    kind: str
    key: str
    data: dict[str, Any] | bytes | _Fetch
    body: bytes | _Fetch | None = None
    time: float | None = None


def to_format_3(connection: Connection) -> None:
    for name in _OLD_INDEXES:
        connection.execute(f"DROP INDEX IF EXISTS {name}")
    for name in _OLD_TABLES:
        connection.execute(f"ALTER TABLE {name} RENAME TO old_{name}")
    create_tables(connection)

    connection.execute(
        """INSERT INTO objects (digest, part, data)
        SELECT digest, part, data FROM old_bases WHERE digest IN (SELECT base FROM old_runs)"""
    )
    connection.execute(
        "INSERT INTO commands (run_id, id, time, kind, data) SELECT run_id, id, time, kind, data FROM old_commands"
    )
    costs = dict(connection.execute("SELECT scope, cost FROM old_scopes"))
    receipts = [(name,) for name in costs if name.startswith("copied ")]
    insert(connection, "copied_costs (receipt)", receipts)
    scopes = {scope for (scope,) in connection.execute("SELECT scope FROM old_runs WHERE scope IS NOT NULL")}
    names = _scope_names(scopes | {scope for scope in costs if not scope.startswith("copied ")})
    for scope in costs.keys() & names.keys():
        add_to_scope(connection, names[scope], costs[scope])
    columns = "id, created_at, seed, attempt, started_at, status, epoch, due_at, paused, crashes, progress, submit_key"
    for *row, scope, base in list(connection.execute(f"SELECT {columns}, scope, base FROM old_runs")):
        insert(connection, f"runs ({columns}, scope)", [(*row, names.get(scope))])
        _migrate_run(connection, row[0], base)

    for name in _OLD_TABLES:
        connection.execute(f"DROP TABLE old_{name}")


def _scope_names(scopes_json: set[str]) -> dict[str, str]:
    """Format 2 took any JSON for a scope. What is not a usable string is named by its JSON, and no two become one."""
    names = {}
    for text in scopes_json:
        scope = json.loads(text)
        if isinstance(scope, str) and scope and "\0" not in scope and well_formed(scope) == scope:
            names[text] = scope
    taken = set(names.values())
    for text in sorted(scopes_json - names.keys()):
        name = text
        while name in taken:
            name = f"json:{name}"
        names[text] = name
        taken.add(name)
    return names


def _migrate_run(connection: Connection, run_id: str, base: str | None) -> None:
    def select(columns: str, table: str) -> list[Row]:
        return list(connection.execute(f"SELECT {columns} FROM old_{table} WHERE run_id = ?", (run_id,)))

    started: dict[int, float] = {}
    kept = "run_id, attempt, started_at, ended_at, meta, summary, plan, value"
    for attempt, started_at, origin, reuse_json in select("attempt, started_at, origin, reuse", "attempts"):
        started[attempt] = started_at
        notes, launch = _split_origin(json.loads(origin))
        reuse = json.loads(reuse_json or "{}")
        # An attempt that is under way keeps the budget that it began with.
        reuse["has_own_budget"] = not reuse.get("keep_spent")
        copy = f"""INSERT INTO attempts (origin, launch, reuse, {kept})
            SELECT ?, ?, ?, {kept} FROM old_attempts WHERE run_id = ? AND attempt = ?"""
        connection.execute(copy, (*(json.dumps(each).encode() for each in (notes, launch, reuse)), run_id, attempt))

    for *row, data, answer in select("run_id, id, attempt, asked_at, expires_at, expired, data, answer", "questions"):
        into = "questions (run_id, id, attempt, asked_at, expires_at, expired, seq, data, answer)"
        insert(connection, into, [(*row, json.loads(data).get("seq"), data, answer)])

    charges = []
    for *place, cost, in_flight, model, usage in select(
        "attempt, position, time, cost, in_flight, model, usage", "spend"
    ):
        key = json.loads(usage).get("call", "") if usage else ""
        charges.append((run_id, *place, key, float(cost), in_flight, model, usage))
    insert(connection, SPEND, charges)

    entries = sorted(_old_entries(connection, run_id, max(started)), key=lambda entry: entry[:2])
    commands = {entry.key for entry in entries if isinstance(entry.data, dict) and entry.data.get("kind") == "command"}
    _copy_events(connection, run_id, commands)
    _write_log(connection, run_id, base, entries, started)
    for attempt, summary in read_summaries(connection, run_id).items():
        _update_summary(connection, run_id, attempt, summary, has_commands=bool(commands))


def _update_summary(
    connection: Connection, run_id: str, attempt: int, summary: RunSummary, *, has_commands: bool
) -> None:
    """Fills in the fields that earlier releases did not store, in the summary and in its `end` event."""
    changes: dict[str, Any] = {}
    if "total_usage" not in summary.model_fields_set:
        earlier = Spend.of(read_charges(connection, "run_id = ? AND attempt < ?", (run_id, attempt))).total
        changes |= {"total_usage": earlier + summary.usage, "usage_by_model": {"": earlier + summary.usage}}
    if summary.failures and "recovered" not in summary.model_fields_set:
        query = """SELECT DISTINCT events.seq FROM events JOIN old_outcomes AS old
            ON old.run_id = events.run_id AND old.key = call_key AND old.attempt <= events.attempt
            WHERE events.run_id = ? AND events.attempt = ? AND failure IS NOT NULL AND reusable = 1"""
        made_good = {seq for (seq,) in connection.execute(query, (run_id, attempt))}
        changes["recovered"] = tuple(failure.seq for failure in summary.failures if failure.seq in made_good)
    if has_commands:
        counted = read_tally(connection, run_id, attempt).summary(Usage(), Spend(), stop_reason=summary.stop_reason)
        for count in ("started", "ran", "reused"):
            commands = getattr(counted, f"commands_{count}")
            changes |= {
                f"commands_{count}": commands,
                f"agents_{count}": getattr(summary, f"agents_{count}") - commands,
            }
    if changes:
        values = to_json(summary.model_copy(update=changes)), run_id, attempt
        connection.execute("UPDATE attempts SET summary = ? WHERE run_id = ? AND attempt = ?", values)
        update = "UPDATE events SET data = ? WHERE run_id = ? AND attempt = ? AND type = 'workflow/end'"
        connection.execute(update, values)


def _split_origin(origin: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The user's notes, and the launch. Only flowcage's own commands stored a `directory` beside `flags` or `dsh`."""
    origin.pop("scope", None)
    launch: dict[str, Any] = {}
    if isinstance(origin.get("directory"), str) and isinstance(origin.get("flags"), dict):
        launch = {"launcher": "cli", "directory": origin.pop("directory"), "settings": origin.pop("flags")}
    elif isinstance(origin.get("directory"), str) and "dsh" in origin:
        launch = {"launcher": "dsh", "directory": origin.pop("directory")}
    return origin, launch


def _copy_events(connection: Connection, run_id: str, commands: set[str]) -> None:
    """The events of a command get its `kind`."""
    columns = "run_id, number, attempt, time, type, call_key, seq, data"
    connection.execute(f"INSERT INTO {EVENTS} SELECT {columns} FROM old_events WHERE run_id = ?", (run_id,))
    if not commands:
        return
    query = """SELECT number, call_key, data FROM events
        WHERE run_id = ? AND type IN ('workflow/agent-queued', 'workflow/agent-start', 'workflow/agent-end')"""
    for number, key, data in list(connection.execute(query, (run_id,))):
        if key in commands:
            marked = json.dumps(json.loads(data) | {"kind": "command"}).encode()
            connection.execute("UPDATE events SET data = ? WHERE run_id = ? AND number = ?", (marked, run_id, number))


def _old_entries(connection: Connection, run_id: str, last_attempt: int) -> Iterator[_OldEntry]:
    """Entries of one attempt and position stay in the order in which they are given here."""

    def select(columns: str, table: str) -> list[Row]:
        return list(connection.execute(f"SELECT {columns} FROM old_{table} WHERE run_id = ?", (run_id,)))

    def with_text(columns: str, text: str, table: str) -> Iterator[Row]:
        """Rows that begin with their attempt, position and key, and end with `text` or the query for it."""
        short = f"CASE WHEN length({text}) <= {_SHORT_BYTES} THEN {text} END, length({text})"
        query = f"SELECT {text} FROM old_{table} WHERE run_id = ? AND attempt = ? AND position = ? AND key = ?"
        for *row, value, length in select(f"attempt, position, key, {columns}, {short}", table):
            yield *row, _Fetch(query, (run_id, *row[:3])) if value is None and length is not None else value

    for attempt, position, key, options, prompt in with_text("options", "prompt", "calls"):
        kind = "command" if options.startswith(b'{"sh":') else "agent"
        data = {"kind": kind, "provider": None, "options": options.decode()}
        yield _OldEntry(attempt, position, "call", key, data, prompt)
    for attempt, position, key, seq, reusable, *details, reply in with_text(
        "seq, reusable, usage, failure, error", "reply", "outcomes"
    ):
        known = {
            name: json.loads(text) for name, text in zip(("usage", "failure", "error"), details, strict=True) if text
        }
        if not reusable and reply is None and "failure" not in known:
            known["cancelled"] = True
        yield _OldEntry(attempt, position, "outcome", key, {"seq": seq, **known}, reply)
        if bool(reusable) != (reply is not None):
            yield _OldEntry(attempt, position, "reuse", "", {"reusable": bool(reusable)})
    for attempt, position, key, spent in select("attempt, position, key, spent", "deliveries"):
        yield _OldEntry(attempt, position, "delivery", key, {"spent": spent or 0})
    for attempt, position, key, numbers in select("attempt, position, key, numbers", "readings"):
        yield _OldEntry(attempt, position, "readings", key, {"readings": json.loads(numbers)})
    for attempt, position, key, time, turn in with_text("time", "data", "turns"):
        yield _OldEntry(attempt, position, "turn", key, turn, time=time)

    # These had no position, and snapshots had no attempt or owner either.
    for attempt, key, due_at in select("attempt, key, due_at", "timers"):
        yield _OldEntry(attempt, _LAST, "timer", key, {"due_at": due_at})
    for attempt, target, script in select("attempt, target, script", "loads"):
        yield _OldEntry(attempt, _LAST, "load", "", {"name": target.decode()}, script)
    for attempt, request in select("attempt, request", "refusals"):
        yield _OldEntry(attempt, _LAST, "refusal", "", {"request": request})
    for (number,) in sorted(map(tuple, select("position", "snapshots"))):
        snapshot = _Fetch("SELECT data FROM old_snapshots WHERE run_id = ? AND position = ?", (run_id, number))
        yield _OldEntry(last_attempt, _LAST, "tree", "", {"owners": None}, snapshot)


def _write_log(
    connection: Connection, run_id: str, base: str | None, entries: list[_OldEntry], started: dict[int, float]
) -> None:
    first = min(started)
    rows: list[Row] = [(run_id, 1, first, started[first], "base", "", base, b"{}", None)] if base else []
    last_call = last_outcome = 0
    for position, entry in enumerate(entries, start=len(rows) + 1):
        data, body = _fetched(connection, entry.data), _fetched(connection, entry.body)
        if entry.kind == "call":
            last_call = position
        elif entry.kind == "outcome":
            data, last_outcome = {"call": last_call, **data}, position
        elif entry.kind == "reuse":
            data = {"outcome": last_outcome, **data}
        data = data if isinstance(data, bytes) else json.dumps(data).encode()
        time = entry.time or started.get(entry.attempt, started[first])
        rows.append((run_id, position, entry.attempt, time, entry.kind, entry.key, None, data, body))
        if len(rows) >= _ROWS_AT_ONCE or isinstance(entry.data, _Fetch) or isinstance(entry.body, _Fetch):
            write_entries(None, connection, rows)
            rows = []
    write_entries(None, connection, rows)


def _fetched(connection: Connection, value: object) -> Any:
    return connection.execute(*value).fetchone()[0] if isinstance(value, _Fetch) else value
