"""How to put the work of some old steps on a disk without the work of the others. No I/O.

A change is put back as it was recorded if all who may have made it are kept, and its path has the value that it had.
Otherwise that path is *unclear* from there on, and the kept steps that may have changed it are repeated. So are the
steps that built something. A call with a step that must be repeated and cannot be is *doubted*.
"""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from itertools import groupby

from flowcage.engine.files.steps import tells_of_failure
from flowcage.engine.files.trace import (
    CHECKOUT,
    Change,
    End,
    Item,
    Step,
    Trace,
    Traces,
    describe,
    is_optional,
    is_shared,
    worktree_of,
)
from flowcage.seam.text import one_line
from flowcage.seam.workspace import FILE, TIMED_OUT


@dataclass
class Plan:
    items: list[Item]
    """The steps and their changes, in their old order."""
    changes_to: dict[str, list[Change]] = field(default_factory=dict)
    unclear: dict[str, list[Change]] = field(default_factory=dict)
    """For each path, the last of its changes: those that cannot be put back."""
    redone: dict[Step, set[str]] = field(default_factory=dict)
    """The steps that must end as they did when they are repeated, each with the unclear paths that it is to make."""
    builds: set[Step] = field(default_factory=set)
    reads: set[Step] = field(default_factory=set)
    """Those that may have seen work that is not kept."""
    doubts: dict[str, str] = field(default_factory=dict)
    """The reason, by the call's key."""
    lost_builds: list[Step] = field(default_factory=list)
    """Children that built something which was too large to store."""

    @property
    def has_work(self) -> bool:
        return bool(self.changes_to or self.builds or self.redone or self.reads or self.doubts or self.lost_builds)

    def repeats(self, step: Step) -> bool:
        return step in self.redone or step in self.builds or step in self.reads


def make_plan(
    traces: Traces, visits: list[list[Step]], kept: set[Step], present: Trace | None, failed: Collection[str]
) -> Plan:
    """`kept` has the steps of `visits`, and those on the disk. Of a `failed` call, any part of the work will do."""
    plan, batch = Plan(_in_order(traces, visits)), {step for steps in visits for step in steps}
    sources = {step: traces.trace_of[step.visit] for step in batch}
    dropped = {trace: _dropped(trace, kept, present) for trace in set(sources.values())}
    changes = [item for item in plan.items if isinstance(item, Change)]
    # One of its owners may have moved on to a later trace, which lacks it.
    source_of = {change: trace for step, trace in sources.items() for change in trace.changes_of.get(step, ())}
    for change in changes:
        for path in change.paths:
            plan.changes_to.setdefault(path, []).append(change)

    first_dropped = {
        trace: min((at for path, at in paths.items() if path.startswith(FILE)), default=float("inf"))
        for trace, paths in dropped.items()
    }
    for path, own in plan.changes_to.items():
        value = present.value(path) if present and path in present.changes_to else source_of[own[0]].value(path, 0)
        for place, change in enumerate(own):
            # A commit may hold any file, also one whose change is not kept.
            may_hold_dropped = path.startswith(("refs/", "staged:")) and first_dropped[source_of[change]] <= change.at
            fits = worktree_of(path) or (change.paths[path][0] == value and not may_hold_dropped)
            if not (is_optional(path) or (fits and kept.issuperset(change.owners))):
                plan.unclear[path] = own[place:]
                break
            value = change.paths[path][1]

    _add_builds(plan, [item for item in plan.items if isinstance(item, Step)], failed)
    for step, trace in sources.items():
        if first_dropped[trace] < trace.end_of(step) and step.key not in failed and _is_worth_a_retry(step, trace):
            plan.redone[step] = set()
    _add_redone(plan, batch, failed)
    for step in batch:
        path = FILE + step.about.label
        if step.about.action == "read" and step.about.view == CHECKOUT and step.key not in failed:
            trace = sources[step]
            if path in plan.unclear or dropped[trace].get(path, float("inf")) < trace.start[step]:
                plan.reads.add(step)
    return plan


def _in_order(traces: Traces, visits: list[list[Step]]) -> list[Item]:
    """Visits that follow each other and share a trace are interleaved as they were there."""
    placed: dict[Item, tuple[int, float]] = {}
    for group, (trace, members) in enumerate(groupby(visits, lambda steps: traces.trace_of[steps[0].visit])):
        for step in (step for steps in members for step in steps):
            placed[step], placed[End(step)] = (group, trace.start[step]), (group, trace.end_of(step) + 0.25)
            placed |= {change: (group, change.at) for change in trace.changes_of.get(step, ())}
    return sorted(placed, key=placed.__getitem__)


def _dropped(trace: Trace, kept: set[Step], present: Trace | None) -> dict[str, float]:
    """For each path with a change that is not kept, the earliest place at which that may have been made."""
    found: dict[str, float] = {}
    for change in trace.changes:
        if starts := [trace.start[owner] for owner in change.owners if owner not in kept]:
            for path, (_, value) in change.paths.items():
                # A call that ran again may have made the same change again.
                if not (present and path in present.changes_to and present.value(path) == value):
                    found[path] = min(found.get(path, starts[0]), *starts)
    return found


def _add_builds(plan: Plan, steps: list[Step], failed: Collection[str]) -> None:
    last_visit = {step.about.view: step.visit for step in steps}
    for step in steps:
        view = step.about.view
        own_files = plan.changes_to.get(f"files:{view}")
        # What a worktree has built goes with it, also if a later call of its thread has opened it again.
        is_in_use = own_files and own_files[-1].paths[f"files:{view}"][1] is not None
        is_open = view == CHECKOUT or (is_in_use and last_visit[view] == step.visit)
        if step.built is None or step.exit_code is None or not is_open:
            continue
        if step.about.can_repeat:
            plan.builds.add(step)
        elif step.key in failed or step.is_built_a_guess:
            continue
        elif step.about.is_agent:
            plan.lost_builds.append(step)
        else:
            plan.doubts[step.key] = f"{one_line(step.built, 200)} must be made again, and its step was not stored"


def _add_redone(plan: Plan, batch: set[Step], failed: Collection[str]) -> None:
    grew = True
    while grew:
        for path, changes in plan.unclear.items():
            for step in {owner for change in changes for owner in change.owners if owner in batch}:
                if step.exit_code is None:
                    # It was cut off, as it might have been before it had changed anything.
                    continue
                if _can_redo(step):
                    plan.redone.setdefault(step, set()).add(path)
                elif step.key not in failed and step.key not in plan.doubts:
                    plan.doubts[step.key] = _mixed(path)
        # A step that is repeated makes all of its changes to an unclear path again, also the earlier ones.
        grew = False
        for path, changes in plan.unclear.items():
            own = plan.changes_to[path]
            for place, change in enumerate(own[: -len(changes)]):
                if any(map(plan.repeats, change.owners)):
                    plan.unclear[path], grew = own[place:], True
                    break


def _can_redo(step: Step) -> bool:
    return bool(step.about.can_repeat) and step.about.view == CHECKOUT and not step.used_network


def _is_worth_a_retry(step: Step, trace: Trace) -> bool:
    """A command that failed while undone work was on the disk may have failed because of it."""
    has_ended = step.about.action == "command" and step.exit_code not in (None, TIMED_OUT)
    has_failed = has_ended and (step.exit_code != 0 or tells_of_failure(step.output))
    owners = (owner for change in trace.changes_of.get(step, ()) for owner in change.owners)
    # Such a change is put back only afterwards, and the command may have needed it.
    shares_with_its_own = any(owner is not step and owner.visit == step.visit for owner in owners)
    return has_failed and _can_redo(step) and not shares_with_its_own


def _mixed(path: str) -> str:
    return f"its changes to {one_line(describe(path), 200)} are mixed with work that was undone"


def foresee_doubts(traces: Traces, visits: list[list[Step]], failed: Collection[str]) -> dict[str, str]:
    """The calls that will be doubted if the script makes all of `visits` again, and nothing else is kept."""
    doubts: dict[str, str] = {}
    while True:
        visits = [steps for steps in visits if steps[0].key not in doubts]
        kept = {step for steps in visits for step in steps}
        found: dict[str, str] = {}
        for trace in traces.all:
            own = [steps for steps in visits if traces.trace_of[steps[0].visit] is trace]
            # One that has moved on from this trace may have changed what the others here need.
            if own and all(traces.trace_of[visit] is trace for visit in trace.visits):
                found |= (
                    make_plan(traces, own, kept, None, failed).doubts if not kept.issuperset(trace.effects()) else {}
                )
        if not found:
            return doubts
        doubts |= found
        _spread(traces, {steps[0].key: steps for steps in visits}, failed, doubts, list(found))


def _spread(
    traces: Traces, visits: dict[str, list[Step]], failed: Collection[str], doubts: dict[str, str], keys: list[str]
) -> None:
    """A doubted call's work is undone too. To find that by planning would take a plan for each link of the chain."""
    while keys:
        for step in visits[keys.pop()]:
            for change in traces.trace_of[step.visit].changes_of.get(step, ()):
                path = next(filter(is_shared, change.paths), None)
                for other in change.owners:
                    is_kept = other.key in visits and other.visit == visits[other.key][0].visit
                    may_go = other.exit_code is None or other.key in failed or other.key in doubts
                    if path and is_kept and not (may_go or _can_redo(other)):
                        doubts[other.key] = _mixed(path)
                        keys.append(other.key)


def mixed_with_programs(trace: Trace, has_reply: Callable[[Step], bool]) -> Iterator[tuple[Change, set[Step]]]:
    """The changes that a finished command child shares with steps whose calls have no reply, each with those steps."""
    for change in trace.changes:
        if any(step.about.is_agent and has_reply(step) for step in change.owners):
            others = {step for step in change.owners if not has_reply(step)}
            if others and any(map(is_shared, change.paths)):
                yield change, others
