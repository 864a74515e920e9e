"""Ending a run that no engine is running. For whoever holds it, inside a transaction."""

import time

from flowcage.seam.errors import ErrorCode, WorkflowError
from flowcage.seam.events import AgentEndEvent, AgentStartEvent, DroppedEvent, EndEvent, RunInfo, WarningEvent
from flowcage.seam.meta import Meta
from flowcage.seam.results import RunSummary
from flowcage.seam.spending import CallSpend, Spend
from flowcage.seam.stored import StoredEvent
from flowcage.store.base import Connection, insert
from flowcage.store.history import last_event, read_charges, read_spend_by_call, read_worktrees
from flowcage.store.lease import EndRecord, end_attempt
from flowcage.store.records import event_row, read, read_event, to_json

LATEST = "FROM runs JOIN attempts ON run_id = id AND attempts.attempt = runs.attempt"


def read_events(connection: Connection, run_id: str, after: int = 0, limit: int = 2**62) -> list[StoredEvent]:
    info, _ = _latest(connection, run_id)
    query = """SELECT number, attempt, time, call_key, type, data FROM events
        WHERE run_id = ? AND number > ? ORDER BY number LIMIT ?"""
    return [
        StoredEvent(number, attempt, when, key, read_event(info, number, attempt, when, kind, data))
        for number, attempt, when, key, kind, data in connection.execute(query, (run_id, after, limit))
    ]


def summary_from_records(connection: Connection, run_id: str, why: WorkflowError) -> RunSummary:
    """Of the latest attempt, as if `why` had stopped it."""
    _, attempt = _latest(connection, run_id)
    events = [stored.event for stored in read_events(connection, run_id) if stored.attempt == attempt]
    starts = [event for event in events if isinstance(event, AgentStartEvent)]
    dropped = tuple(event.item for event in events if isinstance(event, DroppedEvent))
    failures = [event.failure for event in events if isinstance(event, AgentEndEvent) and event.failure]
    spend = Spend.of(read_charges(connection, "run_id = ?", (run_id,)))
    return RunSummary(
        stop_reason="cancelled" if why.code == ErrorCode.CANCELLED else "error",
        error=why.message,
        error_code=why.code,
        error_limit=why.limit,
        agents_started=max((getattr(event, "seq", 0) for event in events), default=0),
        agents_ran=sum(not event.reused for event in starts),
        agents_reused=sum(event.reused for event in starts),
        usage=Spend.of(read_charges(connection, "run_id = ? AND attempt = ?", (run_id, attempt))).total,
        total_usage=spend.total,
        usage_by_model=spend.by_model,
        lost_cost=spend.lost_cost,
        failures=tuple(sorted(failures, key=lambda failure: failure.seq)),
        dropped=dropped,
        dropped_count=len(dropped),
        warnings=tuple(dict.fromkeys(event.message for event in events if isinstance(event, WarningEvent))),
        worktrees=read_worktrees(connection, run_id),
    )


def end_unowned(connection: Connection, run_id: str, why: WorkflowError) -> None:
    """Its events end as a live run's would: each child that had started, and then the run."""
    info, attempt = _latest(connection, run_id)
    summary = summary_from_records(connection, run_id, why)
    running: dict[str | None, AgentStartEvent] = {}
    for stored in read_events(connection, run_id):
        if stored.attempt == attempt and isinstance(stored.event, AgentStartEvent):
            running[stored.call_key] = stored.event
        elif stored.attempt == attempt and isinstance(stored.event, AgentEndEvent):
            running.pop(stored.call_key, None)
    rows, number, now = [], last_event(connection, run_id), time.time()
    spent = read_spend_by_call(connection, run_id, attempt)
    for key, start in running.items():
        fields = dict(start) | {"type": "workflow/agent-end", "number": (number := number + 1), "time": now}
        rows.append(
            event_row(AgentEndEvent(**(fields | spent.get(key or "", CallSpend()).fields()), outcome="cancelled"), key)
        )
    rows.append(event_row(EndEvent(run=info, number=number + 1, time=now, attempt=attempt, **dict(summary)), None))
    insert(connection, "events", rows)
    end_attempt(connection, run_id, attempt, EndRecord(summary.stop_reason, to_json(summary), b"null"))


def _latest(connection: Connection, run_id: str) -> tuple[RunInfo, int]:
    meta, attempt = connection.execute(f"SELECT meta, runs.attempt {LATEST} WHERE id = ?", (run_id,)).fetchone()
    return RunInfo(id=run_id, meta=read(Meta, meta)), attempt
