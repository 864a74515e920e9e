"""A run's stored events, and what follows from them for a run that no engine is running."""

from collections.abc import Sequence

import pydantic_core

from flowcage.seam.errors import ErrorCode, WorkflowError
from flowcage.seam.events import AgentEndEvent, EndEvent, Event, RunInfo
from flowcage.seam.meta import Meta
from flowcage.seam.results import RunSummary, Worktree
from flowcage.seam.spending import Spend, spend_by_call
from flowcage.seam.stored import StoredEvent
from flowcage.seam.tally import Fields, Tally
from flowcage.store.base import Connection, Row, insert
from flowcage.store.log import LONG_BYTES
from flowcage.store.records import event_name, load, read, read_event, read_event_fields, to_json
from flowcage.store.schema import LATEST_ATTEMPT
from flowcage.store.spend import charges_of, read_charges

EVENTS = "events (run_id, number, attempt, time, type, call_key, seq, data)"
_COLUMNS = "number, attempt, time, call_key, type, data"
# One number for a call in an attempt, since a seq is below 2**31.
_CALL = "attempt * 2147483648 + seq"


def event_row(
    run_id: str, number: int, attempt: int, time: float, event_type: type[Event], key: str | None, fields: Fields
) -> Row:
    data = pydantic_core.to_json(fields, exclude_none=True)
    return run_id, number, attempt, time, event_name(event_type), key, fields.get("seq"), data


def write_events(connection: Connection, rows: Sequence[Row]) -> None:
    insert(connection, EVENTS, rows)


def read_events(connection: Connection, run_id: str, after: int = 0, limit: int = 2**62) -> list[StoredEvent]:
    [meta] = connection.execute(f"SELECT meta {LATEST_ATTEMPT} WHERE id = ?", (run_id,)).fetchone()
    info = RunInfo(id=run_id, meta=read(Meta, meta))
    query = f"SELECT {_COLUMNS} FROM events WHERE run_id = ? AND number > ? ORDER BY number LIMIT ?"
    return [
        StoredEvent(number, attempt, when, key, read_event(info, number, attempt, when, name, data))
        for number, attempt, when, key, name, data in connection.execute(query, (run_id, after, limit))
    ]


def read_event_rows(connection: Connection, run_id: str, after: int, until: int, *, brief: bool) -> list[Row]:
    """For `read_event_fields`: the events above `after` and up to `until`.

    It leaves out the progress of calls that end in that range, and with `brief` the `agent-queued` of those that start.
    """
    among = "FROM events WHERE run_id = ? AND number > ? AND number <= ?"
    ended = f"""SELECT {_CALL} {among} AND type IN ('workflow/agent-start', 'workflow/agent-end') GROUP BY 1
        HAVING max(number) = max(CASE WHEN type = 'workflow/agent-end' THEN number END)"""
    where = f"(type != 'workflow/agent-progress' OR {_CALL} NOT IN ({ended}))"
    if brief:
        started = f"SELECT {_CALL} {among} AND type = 'workflow/agent-start'"
        where += f" AND (type != 'workflow/agent-queued' OR {_CALL} NOT IN ({started}))"
    query = f"SELECT {_COLUMNS} {among} AND {where} ORDER BY number"
    return list(connection.execute(query, (run_id, after, until) * query.count(among)))


def last_event(connection: Connection, run_id: str, attempt: int = 2**62) -> int:
    query = "SELECT number FROM events WHERE run_id = ? AND attempt <= ? ORDER BY number DESC LIMIT 1"
    row = connection.execute(query, (run_id, attempt)).fetchone()
    return int(row[0]) if row else 0


def read_summaries(connection: Connection, run_id: str) -> dict[int, RunSummary]:
    """Of the attempts that have ended."""
    query = "SELECT attempt, summary FROM attempts WHERE run_id = ? AND summary IS NOT NULL"
    return {attempt: read(RunSummary, summary) for attempt, summary in connection.execute(query, (run_id,))}


def read_worktrees(connection: Connection, run_id: str, summaries: dict[int, RunSummary]) -> tuple[Worktree, ...]:
    """Those of the last summary, which includes what happened during disposal, as changed by later attempts."""
    last = max(summaries, default=0)
    kept = {worktree.path: worktree for worktree in summaries[last].worktrees} if last else {}
    query = "SELECT data FROM events WHERE run_id = ? AND attempt > ? AND type = 'workflow/worktree' ORDER BY number"
    for (data,) in connection.execute(query, (run_id, last)):
        event = load(data)
        worktree = Worktree.model_validate(event["worktree"], extra="ignore")
        if event["kept"]:
            kept[worktree.path] = worktree
        else:
            kept.pop(worktree.path, None)
    return tuple(kept.values())


def read_tally(connection: Connection, run_id: str, attempt: int) -> Tally:
    tally = Tally(read_worktrees(connection, run_id, read_summaries(connection, run_id)))
    query = f"SELECT {_COLUMNS} FROM events WHERE run_id = ? AND attempt = ? ORDER BY number"
    for event_type, *_, key, fields in read_event_fields(connection.execute(query, (run_id, attempt))):
        tally.apply(event_type, fields, key)
    return tally


def summary_so_far(connection: Connection, run_id: str, why: WorkflowError | None) -> RunSummary:
    """Of the latest attempt, as if `why` had stopped it, or with `None`, as its caller leaves it."""
    attempt = _latest_attempt(connection, run_id)
    return _summary(connection, run_id, attempt, read_tally(connection, run_id, attempt), why)


def end_unowned(connection: Connection, run_id: str, why: WorkflowError, now: float) -> None:
    """End a run whose lock the caller holds. Its events end as a live run's would: each open child, then the run."""
    attempt = _latest_attempt(connection, run_id)
    tally = read_tally(connection, run_id, attempt)
    summary = _summary(connection, run_id, attempt, tally, why)
    spent = spend_by_call(charges_of(connection, run_id, attempt))
    rows, number = [], last_event(connection, run_id)
    for key, fields in tally.cancellations(spent):
        number += 1
        rows.append(event_row(run_id, number, attempt, now, AgentEndEvent, key, fields))
    rows.append(event_row(run_id, number + 1, attempt, now, EndEvent, None, dict(summary)))
    write_events(connection, rows)
    end_attempt(connection, run_id, attempt, summary, b"null", now)


def end_attempt(
    connection: Connection, run_id: str, attempt: int, summary: RunSummary, value_json: bytes, now: float
) -> None:
    is_long = len(value_json) > LONG_BYTES
    update = "UPDATE attempts SET ended_at = ?, summary = ?, value = ? WHERE run_id = ? AND attempt = ?"
    connection.execute(update, (now, to_json(summary), b"" if is_long else value_json, run_id, attempt))
    if is_long:
        connection.write_long("attempts", "value", "run_id = ? AND attempt = ?", (run_id, attempt), value_json)
    update = "UPDATE runs SET status = ?, due_at = NULL, paused = 0 WHERE id = ?"
    connection.execute(update, (summary.stop_reason, run_id))
    connection.execute("DELETE FROM commands WHERE run_id = ?", (run_id,))


def _summary(connection: Connection, run_id: str, attempt: int, tally: Tally, why: WorkflowError | None) -> RunSummary:
    usage = Spend.of(charges_of(connection, run_id, attempt)).total
    spend = Spend.of(read_charges(connection, "run_id = ?", (run_id,)))
    if why is None:
        return tally.summary(usage, spend, stop_reason="left")
    stop_reason = "cancelled" if why.code == ErrorCode.CANCELLED else "error"
    error = {"error": why.message, "error_code": why.code, "error_limit": why.limit}
    return tally.summary(usage, spend, stop_reason=stop_reason, **error)


def _latest_attempt(connection: Connection, run_id: str) -> int:
    return int(connection.execute("SELECT attempt FROM runs WHERE id = ?", (run_id,)).fetchone()[0])
