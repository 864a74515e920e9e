"""What happened on each of a run's disks: the steps of its calls, and the changes that they may have made. No I/O.

A *step* is one command, read or write. A *visit* is the steps of one try at a call.
A *trace* is the order of the steps on one disk.
"""

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from flowcage.seam import log
from flowcage.seam.workspace import FILE, PathChanges

CHECKOUT = "."
ARCHIVE = "archive:"
"""With a position after it, the path that stands for all the files in that `UnrecordedSaved`."""
HOME_ARCHIVE = "archive:home:"
"""The same, where they are only a program's own state."""
TEMPORARY_ARCHIVE = "archive:tmp:"
"""The same, for files in /tmp whose steps are repeated, and may then choose other names."""
LOG_ARCHIVE = "archive:log:"
"""The same, for git's reflog. To repeat the steps that wrote it would make other commits."""
_OPTIONAL = (HOME_ARCHIVE, TEMPORARY_ARCHIVE, LOG_ARCHIVE)
BRANCH = "refs/heads/flowcage/"


@dataclass(eq=False, slots=True)
class Step:
    id: int
    """Its position in the log."""
    key: str
    visit: int
    about: log.StepStarted
    exit_code: int | None = None
    """`None` while it runs, and if it was cut off."""
    output: str | None = None
    """A digest."""
    used_network: bool = False
    built: str | None = None
    """Something that it may have changed, and that only running it again can bring back."""
    is_built_a_guess: bool = False


class End(NamedTuple):
    step: Step


@dataclass(eq=False, slots=True)
class Change:
    owners: tuple[Step, ...]
    """Any of them may have made any part of it."""
    paths: PathChanges
    at: float = 0
    """Its place in its trace."""


Item = Step | End | Change


@dataclass(eq=False)
class Trace:
    script: str
    floor: int
    start: dict[Step, int] = field(default_factory=dict)
    """The place of each step, in their order."""
    end: dict[Step, int] = field(default_factory=dict)
    visits: dict[int, list[Step]] = field(default_factory=dict)
    kept_at: dict[int, int] = field(default_factory=dict)
    """For a visit that came from another trace, the position in the log at which it did."""
    changes: list[Change] = field(default_factory=list)
    changes_of: dict[Step, list[Change]] = field(default_factory=dict)
    changes_to: dict[str, list[Change]] = field(default_factory=dict)
    _length: int = 0

    def add(self, item: Item) -> None:
        self._length += 1
        if isinstance(item, Step):
            self.start[item] = self._length
            self.visits.setdefault(item.visit, []).append(item)
        elif isinstance(item, End):
            self.end[item.step] = self._length
        else:
            item.at = self._length
            if all(owner.about.action == "write" and owner in self.end for owner in item.owners):
                # A snapshot found it later, but a command may have needed it before that.
                item.at = max(self.end[owner] for owner in item.owners) + 0.5
            self.changes.append(item)
            for owner in item.owners:
                self.changes_of.setdefault(owner, []).append(item)
            for path in item.paths:
                self.changes_to.setdefault(path, []).append(item)

    def asked_at(self, step: Step) -> float:
        """The position in the log at which the script made the call of that step."""
        position = self.visits[step.visit][0].about.asked_at
        return math.inf if position is None else position

    def end_of(self, step: Step) -> int:
        return self.end.get(step, self.start[step])

    def disown(self, change: Change, owners: set[Step]) -> None:
        """Count the change as its other owners' work alone."""
        change.owners = tuple(owner for owner in change.owners if owner not in owners)
        for owner in owners:
            self.changes_of[owner].remove(change)
            if not self.changes_of[owner]:
                del self.changes_of[owner]

    def has_effect(self, step: Step) -> bool:
        return step.built is not None or step in self.changes_of

    def effects(self) -> list[Step]:
        """The steps that may have changed something, in their order."""
        return [step for step in self.start if self.has_effect(step)]

    def value(self, path: str, at: float = float("inf")) -> str | None:
        """Of a path that some change here has."""
        changes = self.changes_to[path]
        last = next((change for change in reversed(changes) if change.at <= at), None)
        return changes[0].paths[path][0] if last is None else last.paths[path][1]


class Traces:
    """The fold of a run's trace entries. A live run adds each as it journals it."""

    def __init__(self, entries: Iterable[tuple[int, str, log.TraceEntry, bytes | None]]) -> None:
        self.all: list[Trace] = []
        self.steps: dict[int, Step] = {}
        self.trace_of: dict[int, Trace] = {}
        """The latest that has each visit."""
        for entry in entries:
            self.apply(*entry)

    def apply(self, position: int, key: str, entry: log.TraceEntry, body: bytes | None = None) -> None:
        steps = self.steps
        match entry:
            case log.TraceStarted():
                self.all.append(Trace(entry.script, entry.floor))
            case log.StepStarted():
                step = steps[position] = Step(position, key, entry.visit or position, entry)
                self._add(step)
            case log.StepEnded():
                step = steps[entry.step]
                step.exit_code, step.output = entry.exit_code, entry.digest
                self._add(End(step))
            case log.NetworkUsed():
                for number in entry.steps:
                    steps[number].used_network = True
            case log.UnrecordedChanged():
                for number in entry.steps:
                    steps[number].built, steps[number].is_built_a_guess = entry.what, bool(entry.is_guess)
            case log.PathsChanged():
                self._add(self._change(entry.steps, json.loads(body or b"")))
            case log.StepsKept():
                self._keep(position, json.loads(body or b""))

    def _keep(self, position: int, items: list[list[Any]]) -> None:
        for kind, *fields in items:
            if kind == "change":
                self._add(self._change(*fields))
                continue
            step = self.steps[fields[0]]
            self._add(step if kind == "start" else End(step))
            self.all[-1].kept_at[step.visit] = position

    def _change(self, owners: list[int], paths: dict[str, list[str | None]]) -> Change:
        pairs = {path: (old, new) for path, (old, new) in paths.items()}
        return Change(tuple(self.steps[number] for number in owners), pairs)

    def _add(self, item: Item) -> None:
        self.all[-1].add(item)
        if isinstance(item, Step):
            self.trace_of[item.visit] = self.all[-1]

    def steps_of(self, visit: int | None) -> list[Step]:
        return [] if visit is None else list(self.trace_of[visit].visits[visit])

    def has_effect(self, step: Step) -> bool:
        return self.trace_of[step.visit].has_effect(step)


def encode_items(items: Iterable[Item]) -> bytes:
    """The body of a `StepsKept`."""

    def encode(item: Item) -> list[object]:
        if isinstance(item, Change):
            return ["change", [owner.id for owner in item.owners], item.paths]
        return ["start", item.id] if isinstance(item, Step) else ["end", item.step.id]

    return json.dumps([encode(item) for item in items]).encode()


def worktree_of(path: str) -> str | None:
    """The name of the worktree that a path belongs to, if any."""
    if path.startswith(BRANCH):
        return path.removeprefix(BRANCH)
    if path.startswith((FILE, ARCHIVE, "refs/")):
        return None
    view = path.split(":")[1]
    return None if view == CHECKOUT else view


def is_optional(path: str) -> bool:
    """Whether no step is repeated, and no call doubted, for its sake."""
    return path.startswith(_OPTIONAL)


def is_shared(path: str) -> bool:
    """Whether a change to it stands only if all who may have made it do."""
    return not (worktree_of(path) or is_optional(path))


def describe(path: str) -> str:
    """A path in a user's words."""
    if path.startswith((FILE, "written:.:")):
        return path.removeprefix(FILE) if path.startswith(FILE) else path.removeprefix("written:.:")
    if path.startswith("refs/"):
        return f"the branch {path.removeprefix('refs/heads/')}" if path.startswith("refs/heads/") else path
    if path.startswith(ARCHIVE):
        return "an ignored file"
    return {"head:.": "git's HEAD", "staged:.": "git's index"}.get(path, "a worktree")
