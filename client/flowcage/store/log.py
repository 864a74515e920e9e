"""Writing and reading the entries of a run's log, and the objects that they refer to."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import pydantic_core
from pydantic import TypeAdapter, ValidationError

from flowcage.seam import log
from flowcage.seam.log import CallEnded, CallStarted, Entry
from flowcage.seam.stored import StoredCall
from flowcage.seam.turns import Turn
from flowcage.store.base import Connection, Database, Row, insert
from flowcage.store.records import load, plain_json, read_turn

KINDS: dict[type[Entry], str] = {
    log.CallStarted: "call",
    log.CallEnded: "outcome",
    log.ReuseChanged: "reuse",
    log.Delivered: "delivery",
    log.ClockRead: "readings",
    Turn: "turn",
    log.TimerSet: "timer",
    log.WorkflowLoaded: "load",
    log.Refused: "refusal",
    log.BaseCaptured: "base",
    log.TreeChanged: "tree",
}
LONG_BYTES = 1 << 20
"""A value that is longer is written with `write_long`, and an object is cut into parts of this length."""

_ENTRIES = "entries (run_id, position, attempt, time, kind, key, object, data, body)"
_KEPT_AS_OBJECTS = ("base", "tree")
_TYPES = {kind: entry_type for entry_type, kind in KINDS.items()}
_UNUSED = "NOT EXISTS (SELECT 1 FROM entries WHERE object = digest)"


def entry_row(run_id: str, position: int, attempt: int, time: float, entry: Entry, key: str, body: bytes | None) -> Row:
    if type(entry) is Turn:
        data = plain_json(entry, "attempt", "time")
    else:
        data = pydantic_core.to_json(entry.__dict__, exclude_none=True)
    return run_id, position, attempt, time, KINDS[type(entry)], key, None, data, body


def write_entries(database: Database | None, connection: Connection, rows: Sequence[Row]) -> None:
    """`rows` come from `entry_row`. Without `database`, nobody else may be using the store."""
    short: list[Row] = []
    long: list[Row] = []
    for row in rows:
        kind, body = row[4], row[-1]
        if body is not None and kind in _KEPT_AS_OBJECTS:
            if database is not None:
                database.keep_objects(connection)
            short.append((*row[:-3], _write_object(connection, body), row[-2], None))
        elif body is not None and len(body) > LONG_BYTES:
            short.append((*row[:-1], b""))
            long.append(row)
        else:
            short.append(row)
    insert(connection, _ENTRIES, short)
    for run_id, position, *_, body in long:
        connection.write_long("entries", "body", "run_id = ? AND position = ?", (run_id, position), body)


def _write_object(connection: Connection, content: bytes) -> str:
    digest = hashlib.sha256(content).hexdigest()
    if not connection.execute("SELECT 1 FROM objects WHERE digest = ?", (digest,)).fetchone():
        for part, start in enumerate(range(0, len(content), LONG_BYTES)):
            row = digest, part, content[start : start + LONG_BYTES]
            insert(connection, "objects (digest, part, data)", [row], "ON CONFLICT DO NOTHING")
    return digest


def objects_of(connection: Connection, run_id: str) -> list[str]:
    query = "SELECT DISTINCT object FROM entries WHERE run_id = ? AND object IS NOT NULL"
    return [digest for (digest,) in connection.execute(query, (run_id,))]


def delete_if_unused(connection: Connection, digests: Sequence[str]) -> None:
    for digest in digests:
        connection.execute(f"DELETE FROM objects WHERE digest = ? AND {_UNUSED}", (digest,))


def unused_objects(connection: Connection) -> list[str]:
    return [digest for (digest,) in connection.execute(f"SELECT DISTINCT digest FROM objects WHERE {_UNUSED}")]


def read_entry(kind: str, data: bytes) -> Any:
    """`None` for a kind that only a later release has. Turns are read by `read_turns`."""
    if kind not in _TYPES:
        return None
    try:
        return _validator(kind).validate_json(data, extra="ignore")
    except ValidationError:
        # It has a code or a kind of a later release, or is damaged. This way is slower, and tells which.
        return _validator(kind).validate_python(load(data), extra="ignore")


@cache
def _validator(kind: str) -> Any:
    return TypeAdapter(_TYPES[kind]).validator


def read_body(connection: Connection, run_id: str, position: int) -> str:
    query = "SELECT body FROM entries WHERE run_id = ? AND position = ?"
    return str(connection.execute(query, (run_id, position)).fetchone()[0], "utf-8")


def read_turns(connection: Connection, run_id: str, key: str) -> list[Turn]:
    query = "SELECT attempt, time, data FROM entries WHERE run_id = ? AND key = ? AND kind = 'turn' ORDER BY position"
    return [read_turn(*row) for row in connection.execute(query, (run_id, key))]


def read_objects(connection: Connection, run_id: str, kind: str, until: int = 2**62) -> list[bytes]:
    """The bodies of the run's `base` or `tree` entries, in order, up to the position `until`."""
    query = """SELECT position, objects.data FROM entries JOIN objects ON digest = object
        WHERE run_id = ? AND object IS NOT NULL AND kind = ? AND position <= ? ORDER BY position, part"""
    parts: dict[int, list[bytes]] = {}
    for position, data in connection.execute(query, (run_id, kind, until)):
        parts.setdefault(position, []).append(data)
    return [b"".join(parts.pop(position)) for position in list(parts)]


def last_position_of(connection: Connection, run_id: str, key: str) -> int | None:
    """Where a call has ended, and what it did to the files is in the log. `None` if it has not ended."""
    query = """SELECT max(position), max(CASE WHEN kind = 'outcome' THEN position END) FROM entries
        WHERE run_id = ? AND key = ? AND kind IN ('outcome', 'tree')"""
    last, outcome = connection.execute(query, (run_id, key)).fetchone()
    return None if outcome is None else int(last)


def has_migrated_snapshots(connection: Connection, run_id: str, after: int) -> bool:
    query = "SELECT data FROM entries WHERE run_id = ? AND object IS NOT NULL AND kind = 'tree' AND position > ?"
    return any(read_entry("tree", data).owners is None for (data,) in connection.execute(query, (run_id, after)))


def choose_tries(connection: Connection, run_id: str, only: str | None) -> list[tuple[str, int, int | None, int]]:
    """For each call, or `only` that key, the try whose reply a resume would reuse, or else its latest try.

    Gives its key, the positions of its start and its outcome, and the length of their bodies.
    """
    query = """SELECT position, kind, key, length(body), CASE WHEN kind != 'call' THEN data END FROM entries
        WHERE run_id = ? AND (kind = 'reuse' OR (kind IN ('call', 'outcome') AND key = coalesce(?, key)))
        ORDER BY position"""
    starts: dict[int, tuple[str, int]] = {}
    outcomes: dict[int, tuple[int, int]] = {}
    reusable: dict[int, bool] = {}
    for position, kind, key, length, data in connection.execute(query, (run_id, only)):
        if kind == "call":
            starts[position] = key, length
        elif kind == "outcome":
            outcomes[load(data)["call"]] = position, length or 0
            reusable[position] = length is not None
        else:
            change = load(data)
            reusable[change["outcome"]] = change["reusable"]

    chosen = {}
    for start in sorted(starts, key=lambda start: start in outcomes and reusable[outcomes[start][0]]):
        key, length = starts[start]
        outcome, reply_length = outcomes.get(start, (None, 0))
        chosen[key] = key, start, outcome, length + reply_length
    return list(chosen.values())


def read_calls(connection: Connection, run_id: str, tries: Sequence[Row]) -> Iterator[tuple[str, StoredCall]]:
    """`tries` come from `choose_tries`. Those of a run that has been removed since are left out."""
    query = "SELECT attempt, data, body FROM entries WHERE run_id = ? AND position = ?"
    for key, start, outcome, _ in tries:
        row = connection.execute(query, (run_id, start)).fetchone()
        if row is None:
            return
        attempt, data, prompt = row
        started: CallStarted = read_entry("call", data)
        ended, reply = CallEnded(start, 0), None
        if outcome is not None:
            _, data, reply = connection.execute(query, (run_id, outcome)).fetchone()
            ended = read_entry("outcome", data)
        reply_json = None if reply is None else reply.decode()
        options = json.loads(started.options)
        yield key, StoredCall(attempt, prompt.decode(), options, reply_json, ended.failure, ended.usage)
