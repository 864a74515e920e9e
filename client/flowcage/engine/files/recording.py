"""Journals a live run's steps, and says with each snapshot which of them may have made each change."""

import asyncio
import json
import time
from dataclasses import dataclass, field

from flowcage.engine.files.trace import (
    ARCHIVE,
    BRANCH,
    CHECKOUT,
    HOME_ARCHIVE,
    LOG_ARCHIVE,
    TEMPORARY_ARCHIVE,
    Step,
    Traces,
    describe,
    worktree_of,
)
from flowcage.seam import log
from flowcage.seam.errors import ErrorCode, WorkflowError
from flowcage.seam.journal import Journal
from flowcage.seam.limits import MIB
from flowcage.seam.text import well_formed
from flowcage.seam.workspace import (
    FILE,
    STORED_TO_CHANGES_RATIO,
    TIMED_OUT,
    PathChanges,
    Unrecorded,
    Workspace,
    WorkspaceCopy,
)

# A scan for what is unrecorded walks all the dependencies. One that takes longer than this gets a tenth of the time.
_QUICK_SCAN_SECONDS = 0.1
_SCAN_SHARE = 10
_MOST_TEMPORARY_FILES = 100
_LONGEST_LOGS = MIB // 4
_GIT_FOLDER = "/flowcage/repository/"
_JOB = "a background job"


@dataclass
class _Unscanned:
    """The steps in one view since its last scan for what is unrecorded."""

    steps: list[Step] = field(default_factory=list)
    due_at: float = 0


class Recorder:
    def __init__(self, traces: Traces, journal: Journal, copy: WorkspaceCopy, settings: Workspace) -> None:
        self.running: set[Step] = set()
        self.quiet = asyncio.Event()
        """Set while no step runs."""
        self.quiet.set()
        self._allowance = self.room = STORED_TO_CHANGES_RATIO * settings.max_changes_mb * MIB
        """For the bodies of steps, and for archives. Lists of changes must be stored, and may take as much again."""
        self.has_turns: set[str] = set()
        """The calls that can go on from their turns, and so may need what they built in their worktrees."""
        self._traces = traces
        self._journal = journal
        self._copy = copy
        self._settings = settings
        self._window: list[Step] = []
        """The steps that have run since the last snapshot began."""
        self._unscanned: dict[str, _Unscanned] = {}
        self._job_starters: list[Step] = []

    def append(self, entry: log.TraceEntry, key: str = "", body: bytes | None = None) -> int:
        position = self._journal.append(entry, key, body)
        self._traces.apply(position, key, entry, body)
        return position

    def start(self, key: str, entry: log.StepStarted, body: bytes | None = None) -> Step:
        """`end` must follow, unless it is an `enter` or a read."""
        self.room -= len(body or b"")
        step = self._traces.steps[self.append(entry, key, body)]
        if entry.action != "enter":
            self._window.append(step)
        if entry.action not in ("enter", "read"):
            self.running.add(step)
            self.quiet.clear()
        may_build = entry.action == "command" or (entry.action == "write" and entry.label.startswith("/"))
        if may_build and (entry.view == CHECKOUT or key in self.has_turns):
            self._unscanned.setdefault(entry.view, _Unscanned()).steps.append(step)
        return step

    def end(self, step: Step, exit_code: int | None, digest: str | None = None) -> None:
        if step.exit_code is None:
            self.note_end(step, exit_code, digest)
        self.running.remove(step)
        if not self.running:
            self.quiet.set()

    def note_end(self, step: Step, exit_code: int | None, digest: str | None = None) -> None:
        """Without `end` the step stays in `running`, since its program does."""
        self.append(log.StepEnded(step.id, exit_code, digest), step.key)

    async def note_connection(self, view: str) -> None:
        """Stored before the connection is made, so that no kill can make the step look safe to repeat."""
        commands = [step for step in self.running if step.about.action == "command" and not step.used_network]
        if steps := [step.id for step in commands if step.about.view == view]:
            self.append(log.NetworkUsed(steps))
        await self._journal.flush()

    def ended(self) -> set[Step]:
        """Call it before a snapshot begins. That snapshot has all the changes of these steps."""
        unscanned = (step for each in self._unscanned.values() for step in each.steps)
        return {step for step in (*self._window, *unscanned) if step not in self.running or step.exit_code is not None}

    async def record(self, ended: set[Step], *, thoroughly: bool) -> list[str]:
        """In the block of that snapshot. Returns the keys of the calls that have had steps."""
        changes = await self._copy.take_changes(scan=False)
        git_logs = None
        for view, unscanned in list(self._unscanned.items()):
            if not ended.isdisjoint(unscanned.steps):
                git_logs = await self._scan(view, unscanned, ended, thoroughly=thoroughly) or git_logs
        window, self._window = self._window, [step for step in self._window if step not in ended]
        by_owners: dict[tuple[Step, ...], PathChanges] = {}
        own_writes = _own_writes(window, changes)
        for path, pair in changes.items():
            owners = own_writes.get(describe(path)) if path.startswith((FILE, "written:.:")) else None
            by_owners.setdefault(owners or self._owners(path, window, own_writes), {})[path] = pair
        for owners, paths in by_owners.items():
            if owners:
                self._note_changes(owners, paths)
        # They come last, since to put a branch back adds to them.
        if git_logs:
            await self._add_archive(LOG_ARCHIVE, *git_logs, _LONGEST_LOGS)
        return sorted({step.key for step in window})

    def _note_changes(self, owners: tuple[Step, ...], paths: PathChanges) -> None:
        body = json.dumps(paths).encode()
        self.room -= len(body)
        self.append(log.PathsChanged([step.id for step in owners]), body=body)

    def raise_if_full(self) -> None:
        if self.room < -self._allowance:
            raise WorkflowError(
                ErrorCode.SIZE_LIMIT,
                "the list of the run's changes to files has grown too long to store; have git ignore what is "
                f"generated, or raise the workspace's max_changes_mb ({self._settings.max_changes_mb})",
            )

    def _owners(self, path: str, window: list[Step], own_writes: dict[str, tuple[Step, ...]]) -> tuple[Step, ...]:
        def is_accounted_for(step: Step) -> bool:
            return step.about.action == "read" or step in own_writes.get(step.about.label, ())

        steps = [step for step in window if not is_accounted_for(step)]
        if own := tuple(step for step in steps if step.about.view == (worktree_of(path) or "")):
            return own
        # git lets no other view move the branch that the checkout is on.
        is_anyones = path.startswith("refs/") and f"ref: {path}" != self._copy.head
        commands = (step for step in steps if step.about.action != "worktree")
        owners = tuple(step for step in commands if is_anyones or step.about.view == CHECKOUT)
        return owners or tuple(
            step for step in self._job_starters if step.about.view == (worktree_of(path) or CHECKOUT)
        )

    async def _scan(
        self, view: str, unscanned: _Unscanned, ended: set[Step], *, thoroughly: bool
    ) -> tuple[list[Step], Unrecorded] | None:
        """Returns the changes to the checkout's git logs, with their owners."""
        is_harmless = all(step.about.can_repeat and not step.used_network for step in unscanned.steps)
        began = time.monotonic()
        if is_harmless and not thoroughly and began < unscanned.due_at:
            if steps := [step.id for step in unscanned.steps if step in ended and step.built is None]:
                self.append(log.UnrecordedChanged(steps, "an ignored file", is_guess=True))
            return None
        found = await self._copy.scan_unrecorded(view)
        took = time.monotonic() - began
        unscanned.due_at = began + _SCAN_SHARE * took if took > _QUICK_SCAN_SECONDS else 0
        owners, unscanned.steps = unscanned.steps, [step for step in unscanned.steps if step not in ended]
        if guesses := [step.id for step in owners if step.is_built_a_guess]:
            self.append(log.UnrecordedChanged(guesses))
        git_logs = (owners, found.git_logs) if found.git_logs and view == CHECKOUT else None
        if found.has_other_jobs:
            self._job_starters += owners
            # A child's own jobs cannot be started again without the child.
            self.append(log.UnrecordedChanged([step.id for step in owners if not step.about.is_agent], _JOB))
        paths = [*found.written, *found.removed] or ([] if found.is_complete else ["an ignored file"])
        if paths and view == CHECKOUT:
            if await self._save(owners, found):
                # The others can still be repeated, which they must be if the archive does not fit a later script.
                owners = [step for step in owners if not _is_best_not_repeated(step)]
            else:
                await self._save_temporary(owners, found)
        if paths and owners:
            path = next((path for path in paths if not path.endswith("/")), paths[0])
            what = well_formed(path.removeprefix(f"{self._copy.folder}/"))[:1000]
            self.append(log.UnrecordedChanged([step.id for step in owners], what.replace(_GIT_FOLDER, "git's ")))
        return git_logs

    async def _save(self, owners: list[Step], found: Unrecorded) -> bool:
        if not any(map(_is_best_not_repeated, owners)):
            return False
        if found.has_other_jobs and not any(step.about.is_agent for step in owners):
            # The job has to be started again, and must then find its own files.
            return False
        prefix = HOME_ARCHIVE if found.is_in_hidden_home and any(s.about.is_agent for s in owners) else ARCHIVE
        return await self._add_archive(prefix, owners, found, self._settings.max_changes_mb * MIB)

    async def _save_temporary(self, owners: list[Step], found: Unrecorded) -> None:
        """`mktemp` chooses another name when it is repeated, and later steps use the old one."""
        written = [path for path in found.written if path.startswith("/tmp/")]
        if 0 < len(written) <= _MOST_TEMPORARY_FILES:
            await self._add_archive(TEMPORARY_ARCHIVE, owners, Unrecorded(written, [], False, False), MIB)

    async def _add_archive(self, prefix: str, owners: list[Step], found: Unrecorded, most_bytes: int) -> bool:
        # Any other step that cannot be repeated may have been given a secret.
        may_hold_a_secret = not all(step.about.can_repeat or step.about.is_agent for step in owners)
        if self.room <= 0 or not owners or (may_hold_a_secret and prefix != LOG_ARCHIVE):
            return False
        archive = await self._copy.save_unrecorded(found, min(most_bytes, self.room))
        if archive is None:
            return False
        self.room -= len(archive)
        position = self._journal.append(log.UnrecordedSaved(), body=archive)
        self._note_changes(tuple(owners), {f"{prefix}{position}": (None, "saved")})
        return True

    def fingerprint(self, visit: Step) -> str | None:
        """Of the files, if a visit has found them so from start to end, and they are all that it can have seen."""
        trace = self._traces.trace_of[visit.id]
        steps, began = trace.visits[visit.id], trace.start[visit]
        if any(step.used_network for step in steps) or any(step.built for step in trace.start):
            return None
        views = {step.about.view for step in steps}
        for path, changes in trace.changes_to.items():
            if path.startswith(ARCHIVE):
                return None
            if name := worktree_of(path):
                is_changed = name in views and path.startswith(BRANCH) and trace.value(path) is not None
            else:
                is_changed = changes[-1].at > began
            if is_changed:
                return None
        return self._copy.fingerprint()


def _is_best_not_repeated(step: Step) -> bool:
    """A child's own program is paid for, a request may have effects outside, and a timeout is long to wait for."""
    return bool(step.about.is_agent) or step.used_network or step.exit_code == TIMED_OUT


def _own_writes(window: list[Step], changes: PathChanges) -> dict[str, tuple[Step, ...]]:
    """The files that are just as writes left them, and that no command can have changed before, with those writes."""
    by_path: dict[str, list[Step]] = {}
    for step in window:
        if step.about.action in ("read", "write") and step.about.view == CHECKOUT:
            by_path.setdefault(step.about.label, []).append(step)
    found = {}
    for path, steps in by_path.items():
        old, new = (value and value.partition(" ")[2] for value in changes.get(FILE + path, (None, None)))
        writes = tuple(step for step in steps if step.about.action == "write")
        known = {old, *(step.about.digest for step in writes)}
        is_as_written = new is not None and writes and writes[-1].about.digest == new
        if is_as_written and all(step.about.digest in known for step in steps):
            found[path] = writes
    return found
