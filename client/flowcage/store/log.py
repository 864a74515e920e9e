"""Writing and reading the entries of a run's log, and the objects that they refer to."""

import hashlib
import itertools
import json
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, get_args

import pydantic_core
from pydantic import TypeAdapter, ValidationError

from flowcage.seam import log
from flowcage.seam.errors import ErrorCode, WorkflowError
from flowcage.seam.log import CallEnded, CallStarted, Entry
from flowcage.seam.spool import Spool
from flowcage.seam.stored import StoredCall
from flowcage.seam.turns import Turn
from flowcage.seam.workspace import DiskAddress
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
    log.DiskCreated: "disk",
    log.CallDoubted: "doubt",
    log.CallReopened: "reopen",
    log.TraceStarted: "trace",
    log.StepStarted: "step",
    log.StepEnded: "step_end",
    log.NetworkUsed: "network",
    log.PathsChanged: "paths",
    log.UnrecordedChanged: "unrecorded",
    log.UnrecordedSaved: "archive",
    log.StepsKept: "kept",
    log.TurnsCommitted: "progress",
    log.ThreadSaved: "thread",
    log.ToolAsked: "tool",
}
TRACE_KINDS = ", ".join(f"'{KINDS[kind]}'" for kind in get_args(log.TraceEntry))
"""As a list in SQL."""
LONG_BYTES = 1 << 20
"""A value that is longer is written with `write_long`, and an object is cut into parts of this length."""

_ENTRIES = "entries (run_id, position, attempt, time, kind, key, object, data, body)"
_KEPT_AS_OBJECTS = ("base", "tree")
_TREES_AT_ONCE = 64
_TYPES = {kind: entry_type for entry_type, kind in KINDS.items()}
_UNUSED = "NOT EXISTS (SELECT 1 FROM entries WHERE object = digest)"


def entry_row(
    run_id: str, position: int, attempt: int, time: float, entry: Entry, key: str, body: bytes | Spool | None
) -> Row:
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


def _write_object(connection: Connection, content: bytes | Spool) -> str:
    digest = content.digest() if isinstance(content, Spool) else hashlib.sha256(content).hexdigest()
    starts = range(0, len(content), LONG_BYTES)
    write_object(connection, digest, (content[start : start + LONG_BYTES] for start in starts))
    return digest


def write_object(connection: Connection, digest: str, parts: Iterator[bytes]) -> None:
    """`parts` are not read if the store has the object already."""
    if not connection.execute("SELECT 1 FROM objects WHERE digest = ?", (digest,)).fetchone():
        for number, part in enumerate(parts):
            insert(connection, "objects (digest, part, data)", [(digest, number, part)], "ON CONFLICT DO NOTHING")


def read_object(connection: Connection, digest: str) -> Iterator[bytes]:
    """Each part has its own query, since PostgreSQL's driver holds all of a result in memory."""
    query = "SELECT data FROM objects WHERE digest = ? AND part = ?"
    for number in itertools.count():
        row = connection.execute(query, (digest, number)).fetchone()
        if row is None:
            return
        yield row[0]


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


def read_body(connection: Connection, run_id: str, position: int) -> bytes:
    query = "SELECT body FROM entries WHERE run_id = ? AND position = ?"
    row = connection.execute(query, (run_id, position)).fetchone()
    if row is None:
        raise WorkflowError(ErrorCode.RUN_NOT_FOUND, f"run {run_id} has just been removed")
    return bytes(row[0])


def read_turns(connection: Connection, run_id: str, key: str, after: int = 0) -> list[Turn]:
    return [read_turn(*row) for row in turn_rows(connection, run_id, key, after)]


def turn_rows(connection: Connection, run_id: str, key: str, after: int = 0) -> list[Row]:
    """The arguments of `read_turn` for each of a call's turns."""
    query = """SELECT attempt, time, data FROM entries
        WHERE run_id = ? AND key = ? AND kind = 'turn' AND position > ? ORDER BY position"""
    return list(connection.execute(query, (run_id, key, after)))


def read_traces(connection: Connection, run_id: str) -> list[tuple[int, str, log.TraceEntry, bytes | None]]:
    """The position, key, entry and body of each. The body of a step is left to be read if it is needed."""
    query = f"""SELECT position, key, kind, data, CASE WHEN kind != 'step' THEN body END FROM entries
        WHERE run_id = ? AND kind IN ({TRACE_KINDS}) ORDER BY position"""
    rows = connection.execute(query, (run_id,))
    return [(position, key, read_entry(kind, data), body) for position, key, kind, data, body in rows]


def read_base(connection: Connection, run_id: str) -> Spool | None:
    query = """SELECT object FROM entries WHERE run_id = ? AND object IS NOT NULL AND kind = 'base'
        ORDER BY position LIMIT 1"""
    row = connection.execute(query, (run_id,)).fetchone()
    try:
        return None if row is None else Spool(read_object(connection, row[0]))
    except OSError as error:
        message = (
            f"cannot put the files of run {run_id} in a temporary file ({error}): "
            "free some space in the user's cache folder, or set XDG_CACHE_HOME to one that can be written"
        )
        raise WorkflowError(ErrorCode.STORE_FAILED, message) from None


def read_snapshots(connection: Connection, run_id: str, until: int = 2**62) -> list[bytes]:
    """In order, from the last whole one up to the position `until`."""
    return list(_read_trees(connection, run_id, _last_whole(connection, run_id, until), until).values())


def read_snapshots_after(connection: Connection, run_id: str, after: int) -> dict[int, bytes]:
    """The next few, by position."""
    query = """SELECT position FROM entries WHERE run_id = ? AND object IS NOT NULL AND kind = 'tree' AND position > ?
        ORDER BY position LIMIT ?"""
    positions = [position for (position,) in connection.execute(query, (run_id, after, _TREES_AT_ONCE))]
    return _read_trees(connection, run_id, positions[0], positions[-1]) if positions else {}


def _read_trees(connection: Connection, run_id: str, first: int, last: int) -> dict[int, bytes]:
    query = """SELECT position, objects.data FROM entries JOIN objects ON digest = object
        WHERE run_id = ? AND object IS NOT NULL AND kind = 'tree' AND position BETWEEN ? AND ?
        ORDER BY position, part"""
    parts: dict[int, list[bytes]] = {}
    for position, data in connection.execute(query, (run_id, first, last)):
        parts.setdefault(position, []).append(data)
    return {position: b"".join(parts.pop(position)) for position in list(parts)}


def _last_whole(connection: Connection, run_id: str, until: int) -> int:
    """The position of the last whole snapshot up to `until`, or 0."""
    query = """SELECT position, data FROM entries WHERE run_id = ? AND object IS NOT NULL AND kind = 'tree'
        AND position <= ? ORDER BY position DESC LIMIT ?"""
    while rows := list(connection.execute(query, (run_id, until, _TREES_AT_ONCE))):
        for position, data in rows:
            if read_entry("tree", data).is_whole:
                return int(position)
        until = rows[-1][0] - 1
    return 0


def read_disk(connection: Connection, run_id: str) -> DiskAddress | None:
    """The latest disk that was made for a run."""
    query = "SELECT data FROM entries WHERE run_id = ? AND kind = 'disk' ORDER BY position DESC LIMIT 1"
    row = connection.execute(query, (run_id,)).fetchone()
    return None if row is None else dict(read_entry("disk", row[0]).address)


def last_position_of(connection: Connection, run_id: str, key: str) -> int | None:
    """Where a call has ended, and what it did to the files is in the log. `None` if it has not ended."""
    query = """SELECT max(position), max(CASE WHEN kind = 'outcome' THEN position END) FROM entries
        WHERE run_id = ? AND key = ? AND kind IN ('outcome', 'tree')"""
    last, outcome = connection.execute(query, (run_id, key)).fetchone()
    return None if outcome is None else int(last)


def has_migrated_snapshots(connection: Connection, run_id: str, after: int) -> bool:
    # They come before all others.
    query = """SELECT data FROM entries WHERE run_id = ? AND object IS NOT NULL AND kind = 'tree' AND position > ?
        ORDER BY position LIMIT 1"""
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
