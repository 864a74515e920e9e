"""The fold from a run's log to what an attempt takes over from it."""

from collections import Counter

from flowcage.seam import log
from flowcage.seam.journal import History, StoredOutcome, StoredQuestion, without_tools
from flowcage.seam.results import RunSummary
from flowcage.seam.spec import Reuse
from flowcage.store.base import Connection, Row
from flowcage.store.events import last_event, read_summaries, read_worktrees
from flowcage.store.log import TRACE_KINDS, read_entry
from flowcage.store.records import load, read_dataclass
from flowcage.store.spend import charges_of, read_charges

# Longer replies are fetched when their turn comes.
_INLINE_BYTES = 1024
_NOT_THE_CONVERSATIONS_FAULT = ("rate_limit", "timeout")
_ENTRIES = f"""SELECT position, attempt, kind, key, CASE WHEN kind != 'turn' THEN data END, length(body),
    CASE WHEN kind = 'load' OR length(body) <= {_INLINE_BYTES} THEN body END
    FROM entries WHERE run_id = ? AND kind NOT IN ('call', 'tree', 'archive', 'thread', {TRACE_KINDS})
    ORDER BY position"""


def read_history(connection: Connection, run_id: str, attempt: int) -> History:
    """For `attempt`, which is a new one or the latest."""

    def select(query: str) -> list[Row]:
        return list(connection.execute(query, (run_id,)))

    [(seed, latest)] = select("SELECT seed, attempt FROM runs WHERE id = ?")
    [(last_position,)] = select("SELECT coalesce(max(position), 0) FROM entries WHERE run_id = ?")
    questions = select("SELECT id, attempt, seq, expires_at, expired, answer FROM questions WHERE run_id = ?")
    summaries = read_summaries(connection, run_id)
    history = History(
        seed=seed,
        last_position=last_position,
        last_event=last_event(connection, run_id),
        questions={name: StoredQuestion(*rest) for name, *rest in questions},
        charges=read_charges(connection, "run_id = ? AND attempt < ?", (run_id, attempt)),
        worktrees=read_worktrees(connection, run_id, summaries),
    )
    if attempt > 1:
        query = "SELECT DISTINCT key FROM entries WHERE run_id = ? AND attempt < ? AND kind = 'call'"
        history.started = {key for (key,) in connection.execute(query, (run_id, attempt))}
    choices = select("SELECT attempt, reuse FROM attempts WHERE run_id = ? ORDER BY attempt")
    fold = _Fold(history, attempt, [(number, read_dataclass(Reuse, reuse)) for number, reuse in choices])
    for row in connection.execute(_ENTRIES, (run_id,)):
        fold.apply(*row)
    fold.finish(summaries)
    if attempt == latest:
        _add_progress(connection, run_id, attempt, history)
    return history


class _Fold:
    def __init__(self, history: History, attempt: int, choices: list[tuple[int, Reuse]]) -> None:
        self._redos = [(number, reuse.redo) for number, reuse in choices if reuse.redo]
        """Those of the attempts that the fold has not come to."""
        self._reopened: dict[str, int] = {}
        """The position before which a call's outcomes are void."""
        self._history = history
        self._attempt = attempt
        self._outcomes: dict[int, tuple[str, StoredOutcome]] = {}
        """With its call's key, by position."""
        self._deliveries: dict[int, dict[str, float]] = {}
        """By attempt: the spend that each answer told of, by key, in their order."""
        self._last_turn: dict[str, int] = {}
        """The last attempt in which each call had a turn."""

    def apply(
        self, position: int, attempt: int, kind: str, key: str, data: bytes, length: int | None, body: bytes | None
    ) -> None:
        while self._redos and self._redos[0][0] <= attempt:
            self._redo(position - 1)
        if kind == "turn":
            self._last_turn[key] = attempt
            return
        progress, is_current = self._history.progress, attempt == self._attempt
        entry = read_entry(kind, data)
        match entry:
            case log.Delivered():
                self._deliveries.setdefault(attempt, {}).setdefault(key, entry.spent)
            case log.CallEnded() if not entry.cancelled:
                error = entry.error.as_exception() if entry.error else None
                usage = entry.usage if is_current else None
                size = length or (len(error.message) if error else 0)
                is_reply = entry.failure is None
                outcome = StoredOutcome(attempt, position, entry.seq, is_reply, body, entry.failure, error, usage, size)
                outcome.call, outcome.grounds, outcome.was_reused = entry.call, entry.grounds, bool(entry.reused)
                outcome.thread = entry.thread
                self._outcomes[position] = key, outcome
                self._history.doubts.pop(key, None)
                self._history.redone.discard(key)
                if entry.failure and _ends_the_conversation(outcome):
                    self._history.turns_after[key] = position
            case log.CallDoubted():
                self._history.doubts[key] = entry.reason
                self._history.committed.pop(key, None)
                if self._deliveries.get(attempt, {}).pop(key, None) is not None and is_current:
                    progress.has_retracted = True
            case log.CallReopened():
                self._reopen(key, position, afresh=bool(entry.afresh))
            case log.TurnsCommitted():
                self._history.committed[key] = entry.visit, position
                self._history.doubts.pop(key, None)
            case log.ReuseChanged() if entry.outcome in self._outcomes:
                _, outcome = self._outcomes[entry.outcome]
                outcome.reusable = entry.reusable
            case log.ToolAsked():
                self._history.tools_asked[key] = entry.after
            case log.ClockRead():
                self._history.readings.setdefault(key, []).extend(entry.readings)
            case log.BaseCaptured():
                self._history.has_base, self._history.is_traced = True, bool(entry.is_traced)
            case log.DiskCreated():
                self._history.disk = entry.address
            case log.TimerSet() if is_current:
                progress.timers[key] = entry.due_at
            case log.WorkflowLoaded() if is_current and body is not None:
                progress.loads[entry.name] = body.decode()
            case log.WorkflowLoaded() if body is not None:
                self._history.loads.setdefault(entry.name, set()).add(bytes(body))
            case log.Refused() if is_current:
                progress.refusals.add(entry.request)

    def _reopen(self, key: str, position: int, *, afresh: bool) -> None:
        self._reopened[key] = position
        self._last_turn.pop(key, None)
        self._history.committed.pop(key, None)
        if afresh:
            self._history.turns_after[key] = position

    def _redo(self, position: int) -> None:
        _, keys = self._redos.pop(0)
        every = {*self._last_turn, *(key for key, _ in self._outcomes.values())}
        for key in without_tools(every) if keys == "all" else keys:
            self._reopen(key, position, afresh=True)
            self._history.redone.add(key)

    def finish(self, summaries: dict[int, RunSummary]) -> None:
        history = self._history
        while self._redos:
            self._redo(history.last_position)
        # The latest attempt decides the order as far as it got, then the one before it.
        for attempt in sorted(self._deliveries, reverse=True):
            for key, spent in self._deliveries[attempt].items():
                history.delivered.setdefault(key, spent)
        history.progress.delivered.update(self._deliveries.get(self._attempt, ()))

        caught = {attempt: self._delivered_before(attempt, ended.error_seq) for attempt, ended in summaries.items()}
        finished_in: dict[str, int] = {}
        for key, outcome in self._outcomes.values():
            failure, error, ended = outcome.failure, outcome.error, summaries.get(outcome.attempt)
            outcome.is_void = outcome.position <= self._reopened.get(key, 0)
            if _ends_the_conversation(outcome) and not outcome.is_void:
                finished_in[key] = outcome.attempt
            is_like_the_ending = error is not None and ended is not None and ended.error_code == error.code
            if is_like_the_ending and not outcome.reusable and key not in caught[outcome.attempt]:
                # The script did not catch this error, or ended before it could. A replay would end in it again.
                continue
            if failure or outcome.reusable:
                history.outcomes[key] = outcome
            else:
                history.outcomes.pop(key, None)
        history.interrupted.update(key for key, last in self._last_turn.items() if last > finished_in.get(key, 0))

    def _delivered_before(self, attempt: int, seq: int | None) -> set[str]:
        """The calls whose answers the script got in that attempt, and survived, before it got that of call `seq`."""
        if seq is None:
            return set()
        fatal = {key for key, outcome in self._outcomes.values() if (outcome.attempt, outcome.seq) == (attempt, seq)}
        before: set[str] = set()
        for key in self._deliveries.get(attempt, ()):
            if key in fatal:
                return before
            before.add(key)
        return set()


def _ends_the_conversation(outcome: StoredOutcome) -> bool:
    return not (outcome.error or (outcome.failure and outcome.failure.kind in _NOT_THE_CONVERSATIONS_FAULT))


def _add_progress(connection: Connection, run_id: str, attempt: int, history: History) -> None:
    """What a continuation needs of its attempt that is not in the log."""

    def select(columns: str, table: str, rest: str = "") -> list[Row]:
        query = f"SELECT {columns} FROM {table} WHERE run_id = ? AND attempt = ? {rest}"
        return list(connection.execute(query, (run_id, attempt)))

    progress = history.progress
    [(progress.started_at,)] = select("started_at", "attempts")
    counts = select("type, call_key, count(*)", "events", "GROUP BY type, call_key")
    progress.heard = Counter({(name, key): count for name, key, count in counts})
    for key, data in select("call_key, data", "events", "AND type = 'workflow/agent-start' ORDER BY number"):
        if progress.heard["workflow/agent-start", key] > progress.heard["workflow/agent-end", key]:
            progress.running[key] = {"kind": "agent", "reused": False} | load(data)
    warnings = select("data", "events", "AND type = 'workflow/warning' ORDER BY number")
    progress.warnings = tuple(load(data)["message"] for (data,) in warnings)
    progress.charges = charges_of(connection, run_id, attempt)
    [(progress.last_charge,)] = select("coalesce(max(position), 0)", "spend")
