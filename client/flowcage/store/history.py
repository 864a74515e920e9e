"""What a new attempt at a run takes over from the earlier ones."""

import json
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from flowcage.seam.errors import WorkflowError
from flowcage.seam.results import ChildFailure, RunSummary, Worktree
from flowcage.seam.spending import CallSpend, Charge, Usage, spend_by_call
from flowcage.store.base import Connection, Row
from flowcage.store.records import read, read_charge, read_error

# Longer replies are fetched when their turn comes.
_INLINE_BYTES = 1024
_NOT_THE_CONVERSATIONS_FAULT = ("rate_limit", "timeout")


@dataclass(frozen=True, slots=True)
class StoredOutcome:
    """How a call ended: with a reply, or with a `failure`."""

    attempt: int
    position: int
    seq: int = 0
    reusable: bool = True
    """A reply is, and so is a failure that a later identical call made good."""
    short_reply: bytes | None = None
    failure: ChildFailure | None = None
    error: WorkflowError | None = None
    """What the failed call threw, if it did not give `null`."""
    usage: Usage | None = None
    """Only for the attempt that is being continued."""
    size: int = 0
    """Of the reply, or of what the call threw."""

    @property
    def answer(self) -> str | WorkflowError | None:
        """What the script got, unless that is a long reply."""
        if self.failure is not None:
            return self.error or "null"
        return None if self.short_reply is None else self.short_reply.decode()


@dataclass(frozen=True)
class Progress:
    """How far an attempt had got. It is empty unless the attempt is being continued."""

    started_at: float | None = None
    heard: Counter[tuple[str, str | None]] = field(default_factory=Counter)
    """Its events, by type and call."""
    running: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The children whose start is among those, and not their end: the event's own fields, by key."""
    warnings: tuple[str, ...] = ()
    delivered: frozenset[str] = frozenset()
    charges: list[Charge] = field(default_factory=list)
    timers: dict[str, float] = field(default_factory=dict)
    loads: dict[bytes, str] = field(default_factory=dict)
    refusals: frozenset[int] = frozenset()
    last_position: int = 0


@dataclass(frozen=True)
class History:
    seed: str
    last_event: int = 0
    outcomes: dict[str, StoredOutcome] = field(default_factory=dict)
    delivered: dict[str, float] = field(default_factory=dict)
    """The keys in the order in which the script got their answers, each with the spend that it was told."""
    readings: dict[str, list[float]] = field(default_factory=dict)
    interrupted: frozenset[str] = frozenset()
    """The calls whose children can go on from their turns."""
    questions: dict[str, "Asked"] = field(default_factory=dict)
    charges: list[Charge] = field(default_factory=list)
    """Of the earlier attempts."""
    worktrees: tuple[Worktree, ...] = ()
    base: str | None = None
    snapshots: int = 0
    progress: Progress = field(default_factory=Progress)


@dataclass(frozen=True)
class Asked:
    attempt: int
    expires_at: float | None
    expired: bool
    answer: bytes | None


def read_history(connection: Connection, run_id: str, attempt: int) -> History:
    """For `attempt`, which is a new one or the latest."""

    def select(query: str) -> list[Row]:
        return list(connection.execute(query, (run_id,)))

    [(seed, base, latest)] = select("SELECT seed, base, attempt FROM runs WHERE id = ?")
    [(snapshots,)] = select("SELECT coalesce(max(position), 0) FROM snapshots WHERE run_id = ?")
    summaries = _read_summaries(connection, run_id)
    # The latest attempt decides the order as far as it got, then the one before it.
    delivered: dict[str, float] = {}
    for key, spent in select("SELECT key, spent FROM deliveries WHERE run_id = ? ORDER BY attempt DESC, position"):
        delivered.setdefault(key, spent)
    readings: dict[str, list[float]] = {}
    for key, numbers in select("SELECT key, numbers FROM readings WHERE run_id = ? ORDER BY attempt, position"):
        readings.setdefault(key, []).extend(map(float, json.loads(numbers)))
    outcomes, spoilt = _read_outcomes(connection, run_id, attempt, summaries)
    last_turns = select("SELECT key, max(attempt) FROM turns WHERE run_id = ? GROUP BY key")
    questions = select("SELECT id, attempt, expires_at, expired, answer FROM questions WHERE run_id = ?")
    return History(
        seed=seed,
        last_event=last_event(connection, run_id),
        outcomes=outcomes,
        delivered=delivered,
        readings=readings,
        interrupted=frozenset(key for key, last in last_turns if last > spoilt.get(key, 0)),
        questions={name: Asked(*rest) for name, *rest in questions},
        charges=read_charges(connection, "run_id = ? AND attempt < ?", (run_id, attempt)),
        worktrees=read_worktrees(connection, run_id),
        base=base,
        snapshots=snapshots,
        progress=_read_progress(connection, run_id, attempt) if attempt == latest else Progress(),
    )


def last_event(connection: Connection, run_id: str) -> int:
    query = "SELECT coalesce(max(number), 0) FROM events WHERE run_id = ?"
    return int(connection.execute(query, (run_id,)).fetchone()[0])


def read_charges(connection: Connection, where: str, values: Row) -> list[Charge]:
    query = f"SELECT cost, model, usage FROM spend WHERE {where} ORDER BY run_id, attempt, position"
    return [read_charge(*row) for row in connection.execute(query, values)]


def read_spend_by_call(connection: Connection, run_id: str, attempt: int) -> dict[str, CallSpend]:
    return spend_by_call(read_charges(connection, "run_id = ? AND attempt = ?", (run_id, attempt)))


def _read_summaries(connection: Connection, run_id: str) -> dict[int, RunSummary]:
    query = "SELECT attempt, summary FROM attempts WHERE run_id = ? AND summary IS NOT NULL"
    return {attempt: read(RunSummary, summary) for attempt, summary in connection.execute(query, (run_id,))}


def _read_progress(connection: Connection, run_id: str, attempt: int) -> Progress:
    def select(columns: str, table: str, rest: str = "") -> list[Row]:
        query = f"SELECT {columns} FROM {table} WHERE run_id = ? AND attempt = ? {rest}"
        return list(connection.execute(query, (run_id, attempt)))

    counts = select("type, call_key, count(*)", "events", "GROUP BY type, call_key")
    heard = Counter({(kind, key): count for kind, key, count in counts})
    starts = select("call_key, data", "events", "AND type = 'workflow/agent-start'")
    warnings = select("data", "events", "AND type = 'workflow/warning' ORDER BY number")
    numbered = ("calls", "outcomes", "deliveries", "readings", "turns", "spend")
    return Progress(
        started_at=select("started_at", "attempts")[0][0],
        heard=heard,
        running={key: json.loads(data) for key, data in starts if not heard["workflow/agent-end", key]},
        warnings=tuple(json.loads(data)["message"] for (data,) in warnings),
        delivered=frozenset(key for (key,) in select("key", "deliveries")),
        charges=read_charges(connection, "run_id = ? AND attempt = ?", (run_id, attempt)),
        timers={row[0]: row[1] for row in select("key, due_at", "timers")},
        loads={target: script.decode() for target, script in select("target, script", "loads")},
        refusals=frozenset(request for (request,) in select("request", "refusals")),
        last_position=max(select("coalesce(max(position), 0)", table)[0][0] for table in numbered),
    )


def _read_outcomes(
    connection: Connection, run_id: str, current: int, summaries: dict[int, RunSummary]
) -> tuple[dict[str, StoredOutcome], dict[str, int]]:
    """The outcomes that still count, and for each call the last attempt whose turns are of no use any more."""
    query = f"""SELECT key, attempt, position, seq, reusable, failure, error, usage, length(reply),
        CASE WHEN length(reply) <= {_INLINE_BYTES} THEN reply END FROM outcomes
        WHERE run_id = ? AND (reusable = 1 OR failure IS NOT NULL OR reply IS NOT NULL) ORDER BY attempt, position"""
    found: dict[str, StoredOutcome] = {}
    spoilt: dict[str, int] = {}
    caught: dict[int, set[str]] = {}
    for key, attempt, position, seq, reusable, *details, length, reply in connection.execute(query, (run_id,)):
        failure = details[0] and read(ChildFailure, details[0])
        error = details[1] and read_error(details[1])
        usage = read(Usage, details[2]) if details[2] and attempt == current else None
        if not (error or (failure and failure.kind in _NOT_THE_CONVERSATIONS_FAULT)):
            spoilt[key] = attempt
        if error and not reusable and attempt in summaries and summaries[attempt].error_code == error.code:
            if attempt not in caught:
                caught[attempt] = _delivered_before(connection, run_id, attempt, summaries[attempt].error_seq)
            if key not in caught[attempt]:
                # It ended its attempt, or would have. To replay it would only end this one in the same way.
                continue
        if failure or reusable:
            size = length or len(details[1] or b"")
            found[key] = StoredOutcome(attempt, position, seq, bool(reusable), reply, failure, error, usage, size)
        else:
            found.pop(key, None)
    return found, spoilt


def _delivered_before(connection: Connection, run_id: str, attempt: int, seq: int | None) -> set[str]:
    query = """SELECT key FROM deliveries WHERE run_id = ? AND attempt = ? AND position < (
        SELECT min(deliveries.position) FROM deliveries JOIN outcomes USING (run_id, attempt, key)
        WHERE run_id = ? AND attempt = ? AND seq = ?)"""
    return {key for (key,) in connection.execute(query, (run_id, attempt, run_id, attempt, seq))}


def read_worktrees(connection: Connection, run_id: str) -> tuple[Worktree, ...]:
    """Those of the last summary, which knows what happened during disposal, and then what killed attempts did."""
    summaries = _read_summaries(connection, run_id)
    last = max(summaries, default=0)
    kept = {worktree.path: worktree for worktree in summaries[last].worktrees} if last else {}
    query = "SELECT data FROM events WHERE run_id = ? AND attempt > ? AND type = 'workflow/worktree' ORDER BY number"
    for (data,) in connection.execute(query, (run_id, last)):
        event = json.loads(data)
        worktree = kept[event["worktree"]["path"]] = Worktree.model_validate(event["worktree"], extra="ignore")
        if not event["kept"]:
            del kept[worktree.path]
    return tuple(kept.values())
