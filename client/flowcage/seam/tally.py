"""The one fold from an attempt's events to its summary. The engine, the store and the views all use it."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, get_args

from flowcage.seam import events
from flowcage.seam.events import CallKind, Event, Outcome
from flowcage.seam.results import ChildFailure, DroppedItem, RunSummary, Worktree
from flowcage.seam.spending import CallSpend, Spend, Usage

MOST_LISTED = 4096
"""Of a run's dropped items, and of its warnings."""

Fields = Mapping[str, Any]


def end_fields(start: Fields, spent: CallSpend, outcome: Outcome) -> dict[str, Any]:
    """The fields of a call's `agent-end`. Where no model is known to have answered, it keeps the script's option."""
    usage, model, requested = spent
    return {**start, "usage": usage, "model": model or start["model"], "requested_model": requested, "outcome": outcome}


class Tally:
    """An event that is applied twice counts once, since a continued attempt replays what it has already told."""

    def __init__(self, worktrees: Iterable[Worktree] = ()) -> None:
        self.dropped_count = 0
        self.warnings: dict[str, None] = {}
        self.worktrees = {worktree.path: worktree for worktree in worktrees}
        """Those that exist, by path."""
        self.running: dict[int, tuple[str | None, Fields]] = {}
        """The calls that have started and not ended, by seq: each one's key, and the fields of its start."""
        self._kinds: dict[int, CallKind] = {}
        self._was_reused: dict[int, bool] = {}
        self._counted: Counter[CallKind] = Counter()
        self._failures: dict[int, ChildFailure] = {}
        self._recovered: set[int] = set()
        self._dropped: list[DroppedItem] = []

    def add(self, event: Event, call_key: str | None = None) -> None:
        self.apply(type(event), event.__dict__, call_key)

    def apply(self, event_type: type[Event], fields: Fields, call_key: str | None = None) -> None:
        """Takes an event as its type and its fields, so that the engine need not build one that nobody hears."""
        match event_type:
            case events.AgentStartEvent:
                self._kinds[fields["seq"]] = fields["kind"]
                self._was_reused[fields["seq"]] = fields["reused"]
                self.running.setdefault(fields["seq"], (call_key, fields))
            case events.AgentEndEvent | events.AgentUnstartedEvent:
                self._kinds[fields["seq"]] = fields["kind"]
                if self.running.pop(fields["seq"], None) is None and event_type is events.AgentEndEvent:
                    # Its start is missing if a full disk refused it.
                    self._was_reused[fields["seq"]] = fields["reused"]
                if "recovers" in fields:
                    self._recovered.update(fields["recovers"])
                if fields.get("failure") is not None:
                    self._failures[fields["seq"]] = fields["failure"]
            case events.AgentQueuedEvent:
                self._kinds[fields["seq"]] = fields["kind"]
            case events.DroppedEvent:
                count = fields["count"] or self.dropped_count + 1
                if count > len(self._dropped):
                    self._dropped.append(fields["item"])
                self.dropped_count = max(self.dropped_count, count)
            case events.CountsEvent:
                self._counted |= Counter({kind: fields.get(f"{kind}s_started", 0) for kind in get_args(CallKind)})
                self.dropped_count = max(self.dropped_count, fields["dropped_count"])
            case events.WarningEvent:
                self.warnings[fields["message"]] = None
            case events.WorktreeEvent if fields["kept"]:
                self.worktrees[fields["worktree"].path] = fields["worktree"]
            case events.WorktreeEvent:
                self.worktrees.pop(fields["worktree"].path, None)

    @property
    def accepted(self) -> Counter[CallKind]:
        """How many calls of each kind the events tell of."""
        return Counter(self._kinds.values()) | self._counted

    def cancellations(self, spent: Mapping[str, CallSpend]) -> Iterator[tuple[str | None, dict[str, Any]]]:
        """The key and the `agent-end` fields of each running call, for an attempt that ends now."""
        for key, start in list(self.running.values()):
            fields = {
                name: start.get(name) for name in ("seq", "kind", "label", "phase", "child_id", "model", "reused")
            }
            yield key, end_fields(fields, spent.get(key or "", CallSpend()), "cancelled")

    def summary(self, usage: Usage, spend: Spend, **ending: Any) -> RunSummary:
        """`usage` is this attempt's, and `spend` that of all attempts. `ending` is `stop_reason` and the error."""
        accepted = self.accepted
        started = Counter((self._kinds[seq], reused) for seq, reused in self._was_reused.items())
        return RunSummary(
            **ending,
            agents_started=accepted["agent"],
            agents_ran=started["agent", False],
            agents_reused=started["agent", True],
            commands_started=accepted["command"],
            commands_ran=started["command", False],
            commands_reused=started["command", True],
            tools_started=accepted["tool"],
            tools_ran=started["tool", False],
            tools_reused=started["tool", True],
            usage=usage,
            total_usage=spend.total,
            usage_by_model=spend.by_model,
            lost_cost=spend.lost_cost,
            failures=tuple(self._failures[seq] for seq in sorted(self._failures)),
            recovered=tuple(sorted(self._recovered)),
            dropped=tuple(self._dropped),
            dropped_count=self.dropped_count,
            warnings=tuple(self.warnings),
            worktrees=tuple(self.worktrees.values()),
        )
