"""Whether an old call would find the files that it found before, judged by the calls that it comes after. No I/O.

Two things can differ. Work that the call *gained* was finished before the script made it, and was not before.
Work that it *lost* was on the disk when it ran, and is not kept now. A call that runs beside it does neither.
"""

import math
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from flowcage.engine.files.trace import (
    BRANCH,
    CHECKOUT,
    LOG_ARCHIVE,
    Change,
    Step,
    Trace,
    Traces,
    describe,
    worktree_of,
)
from flowcage.seam.journal import StoredOutcome
from flowcage.seam.text import one_line

_UNKNOWN = object()


@dataclass(frozen=True)
class Request:
    """How far the script had got when it made a call."""

    answers: int
    effects: int
    """How many steps with an effect those answers had."""
    newest: float
    """The latest position in the log among their outcomes. It is infinite if one of them was new."""
    names_a_branch: bool
    is_paid: bool


@dataclass
class _Comparison:
    """Of one old trace with this replay."""

    missing: list[Step]
    """Its steps with an effect that were not kept when they were last looked at, the earliest last."""
    latest: list[float] = field(default_factory=list)
    """For each answered effect, the latest place in that trace of those up to it."""


class FileGrounds:
    def __init__(self, traces: Traces, script: str, outcomes: Mapping[str, StoredOutcome]) -> None:
        self.present: Trace | None = None
        """That of the disk, once there is one."""
        self.kept: set[Step] = set()
        """The steps whose work is on the disk, or is to be put there."""
        self.pending: list[list[Step]] = []
        """The visits that are to be put there, in the order of their answers."""
        self.has_edited_workflows = False
        self._traces = traces
        self._script = script
        self._outcomes = outcomes
        self._requests: dict[str, Request] = {}
        self._answered: dict[str, int] = {}
        self._effects: list[Step] = []
        self._comparisons: dict[Trace, _Comparison] = {}
        self._pending_changes: dict[str, dict[Change, None]] = {}

    def note_request(self, key: str, newest: float, *, names_a_branch: bool, is_paid: bool) -> None:
        self._requests[key] = Request(len(self._answered), len(self._effects), newest, names_a_branch, is_paid)

    def note_answer(self, key: str, steps: list[Step]) -> None:
        self._answered[key] = len(self._answered)
        self._effects += filter(self._traces.has_effect, steps)

    def keep(self, steps: list[Step]) -> None:
        if steps:
            self.kept.update(steps)
            self.pending.append(steps)
            for step in steps:
                for change in self._traces.trace_of[step.visit].changes_of.get(step, ()):
                    for path in change.paths:
                        self._pending_changes.setdefault(path, {})[change] = None

    def note_put_back(self, count: int) -> None:
        """The first `count` of the pending visits are on the disk now."""
        later, self.pending = self.pending[count:], []
        self._pending_changes.clear()
        for steps in later:
            self.keep(steps)

    def difference(self, key: str, steps: list[Step], position: int) -> str | None:
        """Something that a visit would not find as it did. `position` is that of its outcome, or its last turn."""
        trace, request = self._traces.trace_of[steps[0].visit], self._requests[key]
        began, ended = trace.start[steps[0]], max(map(trace.end_of, steps))
        comparison = self._comparisons.get(trace) or _Comparison(trace.effects()[::-1])
        self._comparisons[trace] = comparison

        for step in self._gained(trace, comparison, request, began):
            if found := self._difference_by(step, self._traces.trace_of[step.visit], trace, began):
                return found
        # The same script, given the same answers, has made this call, so the call did not wait for what is missing.
        is_a_replay = request.newest <= max(position, trace.kept_at.get(steps[0].visit, 0))
        if is_a_replay and trace.script == self._script and not self.has_edited_workflows:
            return None
        sees_branches = request.names_a_branch or any(_may_see_branches(step) for step in steps)
        # A command's output seldom comes out the same, so to check it would mostly be to pay.
        is_dear = request.is_paid and any(step.about.action == "command" for step in steps)
        for step in self._lost(trace, comparison, request, ended):
            if is_dear and self._ended_at(step) > trace.asked_at(steps[0]):
                # The call did not wait for that work, and could have come first.
                continue
            if step.key != key and (sees_branches or step.about.view == CHECKOUT):
                at = began if trace.end_of(step) < began else math.inf
                if found := self._difference_by(step, trace, trace, at):
                    return found
        return None

    def _ended_at(self, step: Step) -> int:
        """A position in the log before which the call of that step had no answer."""
        old = self._outcomes.get(step.key)
        if old is not None and old.visit == step.visit:
            return old.position
        return self._traces.steps_of(step.visit)[-1].id

    def _gained(self, trace: Trace, comparison: _Comparison, request: Request, began: int) -> Iterator[Step]:
        def place(step: Step) -> float:
            return trace.end_of(step) if step in trace.start else math.inf

        latest = comparison.latest
        for step in self._effects[len(latest) : request.effects]:
            latest.append(max([place(step), *latest[-1:]]))
        first = bisect_left(latest, began)
        return (step for step in self._effects[first : request.effects] if place(step) > began)

    def _lost(self, trace: Trace, comparison: _Comparison, request: Request, ended: int) -> list[Step]:
        missing, earlier = comparison.missing, []
        while missing and trace.start[missing[-1]] < ended:
            if (step := missing.pop()) not in self.kept:
                earlier.append(step)
        missing += reversed(earlier)

        def runs_beside(key: str) -> bool:
            return key in self._requests and self._answered.get(key, math.inf) >= request.answers

        return [step for step in earlier if not runs_beside(step.key)]

    def _difference_by(self, step: Step, where: Trace, old: Trace, at: float) -> str | None:
        """What `step` changed in the trace `where`, unless that is now as it was in `old` at the place `at`."""
        if step.built is not None and step.about.view == CHECKOUT:
            return one_line(step.built, 200)
        for change in where.changes_of.get(step, ()):
            for path, (before, _) in change.paths.items():
                if (worktree_of(path) and not path.startswith(BRANCH)) or path.startswith(LOG_ARCHIVE):
                    continue
                first = (old if path in old.changes_to else where).value(path, 0)
                then = old.value(path, at) if path in old.changes_to else first
                if self._value_now(path, first) != then or (at == math.inf and before != then):
                    return one_line(describe(path), 200)
        return None

    def _value_now(self, path: str, first: str | None) -> object:
        """Once the pending visits are put back. `first` is its value on a new disk."""
        value = self.present.value(path) if self.present and path in self.present.changes_to else first
        for change in sorted(self._pending_changes.get(path, ()), key=lambda change: change.at):
            if change.paths[path][0] != value or not self.kept.issuperset(change.owners):
                return _UNKNOWN
            value = change.paths[path][1]
        return value


def _may_see_branches(step: Step) -> bool:
    """Whether a step may depend on the branch of another child's worktree."""
    return step.about.action == "command" and (not step.about.can_repeat or bool(step.about.names_branches))
