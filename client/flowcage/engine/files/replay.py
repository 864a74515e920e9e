"""Makes a run's files follow its calls, as `Replayer` does for its answers.

A new disk begins with the files that the run was given. The work of a call is kept when the script gets its old answer.
What is kept is put on the disk before a live call uses that, and when the script ends. So the disk never has the work
of a call that the script no longer makes, or that begins again.
"""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable
from functools import partial

from flowcage.engine.files.grounds import FileGrounds
from flowcage.engine.files.planning import Plan, foresee_doubts, make_plan, mixed_with_programs
from flowcage.engine.files.rebuilding import Rebuild
from flowcage.engine.files.recording import Recorder
from flowcage.engine.files.trace import CHECKOUT, Step, Traces, encode_items, is_shared, worktree_of
from flowcage.engine.files.view import Visit, VisitContext
from flowcage.engine.run.calls import STOPPED, Call
from flowcage.engine.run.events import Events
from flowcage.engine.run.setup import Setup, StoredWork
from flowcage.engine.run.warnings import MIXED_WORK, MIXED_WORK_KEPT
from flowcage.seam.errors import WorkflowError, unavailable
from flowcage.seam.journal import StoredOutcome
from flowcage.seam.keys import Redactor
from flowcage.seam.log import CallDoubted, PathsChanged, StepsKept, TraceStarted
from flowcage.seam.text import one_line
from flowcage.seam.workspace import WorkspaceCopy

Commit = Callable[[Callable[[], None]], Awaitable[None]]
"""Takes a snapshot, and commits with it what the given function adds to the journal."""


class FileReplay:
    wait_for_replay: Callable[[], Awaitable[None]]
    """Until the script has got all the old answers that it has asked for."""

    def __init__(
        self,
        setup: Setup,
        stored: StoredWork,
        copy: WorkspaceCopy,
        events: Events,
        commit: Commit,
        stop_run: Callable[[WorkflowError], None],
        start_over: Callable[[], None],
    ) -> None:
        assert setup.workspace is not None
        plan = setup.spec.plan
        self._setup = setup
        self._journal = setup.journal
        self._history = setup.journal.history
        self._copy = copy
        self._events = events
        self._commit = commit
        self._stop_run = stop_run
        self.start_over = start_over
        """Suspends the run, which goes on at once with a new replay and a new disk."""
        self._script = hashlib.sha256(ascii((plan.script, plan.args_json)).encode()).hexdigest()[:32]
        self._traces = Traces(stored.traces)
        self.grounds = FileGrounds(self._traces, self._script, self._history.outcomes)
        self.recorder = Recorder(self._traces, self._journal, copy, setup.workspace)
        self.recorder.room -= sum(
            len(body or b"") for _, _, entry, body in stored.traces if type(entry) is PathsChanged
        )
        is_open, redactor = asyncio.Event(), Redactor.for_environment(setup.workspace.env)
        is_open.set()
        self._context = VisitContext(
            copy, self.recorder, redactor, self._catch_up, self._scan_once, is_open, self.grounds.kept
        )
        self._seqs: dict[str, int] = {}
        self._asked_at: dict[str, int] = {}
        self._failed: set[str] = set()
        self._interrupted: list[str] = []
        """The calls that have been made again, and may yet keep the steps that go with their turns."""
        self._going_on: dict[str, Step] = {}
        """Those that do, each with its `enter`."""
        self._catching_up: asyncio.Task[None] | None = None
        self._first_scan: asyncio.Task[object] | None = None
        self._is_rebuilding = self._has_objects = self._keeps_mixed_work = False

    @property
    def is_recording(self) -> bool:
        return self.grounds.present is not None

    @property
    def is_untouched(self) -> bool:
        return self._catching_up is None

    @property
    def is_whole(self) -> bool:
        """Whether the disk is one that a snapshot may be taken of."""
        if not self._journal.can_suspend:
            return True
        return not self._is_rebuilding and (self.is_recording or self._copy.is_woken)

    # The calls.

    def foresee_doubts(self, replayed_outcome: Callable[[str], StoredOutcome | None]) -> None:
        """Doubt at once the calls whose work cannot be kept, so that the script need not start over for them."""
        replayed = {key: old for key in self._history.outcomes if (old := replayed_outcome(key))}
        if self._setup.spec.reuse.keep_replies:
            self._keep_mixed_work()
        visits = [self._traces.steps_of(old.visit) for old in replayed.values()]
        visits += [self._steps_with_turns(key) for key in self._history.interrupted - replayed.keys()]
        failed = {key for key, old in replayed.items() if self._stays_failed(old)}
        self.doubt(foresee_doubts(self._traces, [steps for steps in visits if steps], failed))

    def _keep_mixed_work(self) -> None:
        """The user would rather keep the replies of command children than undo their neighbours' work."""
        outcomes, redone = self._history.outcomes, self._history.redone

        def has_reply(step: Step) -> bool:
            old = outcomes.get(step.key)
            return step.key in redone or (old is not None and old.visit == step.visit and old.failure is None)

        for trace in self._traces.all:
            for change, others in list(mixed_with_programs(trace, has_reply)):
                self._keeps_mixed_work = True
                trace.disown(change, others)

    def warn_of_mixed_work(self) -> None:
        """The attempt is over."""

        def has_reply(step: Step) -> bool:
            if not step.about.is_agent:
                return True
            steps = reversed(self._traces.steps_of(step.visit))
            return next(each for each in steps if each.about.is_agent).exit_code == 0

        if self._keeps_mixed_work:
            self._events.warn(MIXED_WORK_KEPT)
        if self.grounds.present and any(mixed_with_programs(self.grounds.present, has_reply)):
            self._events.warn(MIXED_WORK)

    def _stays_failed(self, old: StoredOutcome) -> bool:
        """Whether a failure is replayed even if only a part of its work can be kept."""
        if old.failure is None:
            return False
        return old.attempt < self._journal.attempt or old.failure.kind == "timeout" or old.failure.reason == STOPPED

    def doubt(self, reasons: dict[str, str]) -> None:
        for key, reason in reasons.items():
            self._journal.append(CallDoubted(reason), key)
            self._history.doubt(key, reason)

    def note_request(self, call: Call) -> None:
        key = call.ticket.key
        self._seqs[key], self._asked_at[key] = call.seq, self._journal.position
        names_a_branch = call.kind == "command" or call.thread is not None or b"flowcage/" in call.prompt
        self.grounds.note_request(key, call.ticket.follows, names_a_branch=names_a_branch, is_paid=call.kind == "agent")
        if call.ticket.outcome is None and not call.starts_afresh and key in self._history.interrupted:
            self._interrupted.append(key)

    def difference(self, key: str, old: StoredOutcome) -> str | None:
        """Something that the call would not find as it did."""
        steps = self._traces.steps_of(old.visit)
        return self.grounds.difference(key, steps, old.position) if steps else None

    def holds_up(self, old: StoredOutcome) -> bool:
        """Whether its work would have to wait for commands that are running, which may be waiting for that work."""
        steps = self._traces.steps_of(old.visit)
        is_busy = any(step.about.view == CHECKOUT for step in self.recorder.running)
        is_pending = any(
            self._traces.has_effect(step) and self._traces.trace_of[step.visit] is not self.grounds.present
            for step in steps
        )
        return is_busy and is_pending and not any(step.used_network for step in steps)

    def keep(self, key: str, old: StoredOutcome) -> None:
        """The script has got this old answer."""
        steps = self._traces.steps_of(old.visit)
        if self._stays_failed(old):
            self._failed.add(key)
        self.grounds.keep(steps)
        self.grounds.note_answer(key, steps)

    def note_answer(self, key: str, visit: Visit | None) -> None:
        """The script has got a live call's answer."""
        self.grounds.note_answer(key, self._traces.steps_of(visit.id if visit else None))

    def new_visit(self, key: str) -> Visit:
        return Visit(
            self._context, key, self._setup.worktree_key(key), self._asked_at[key], partial(self._going_on.get, key)
        )

    def is_going_on(self, key: str) -> bool:
        """Whether the steps that go with an interrupted call's turns have been kept."""
        return key in self._going_on

    def forget_turns(self, key: str) -> None:
        """The call begins again."""
        self._going_on.pop(key, None)
        self._interrupted = [each for each in self._interrupted if each != key]

    async def goes_on(self, key: str) -> bool:
        """Whether the disk has the work that goes with the turns of an interrupted call, and what that work saw."""
        await self._catch_up()
        is_older = not (self._history.is_traced or key in self._history.committed or key in self._history.doubts)
        return key in self._going_on or is_older

    def is_undone(self, key: str) -> bool:
        """Whether nothing is left of what an interrupted call did after its last turn."""
        _, position = self._history.committed.get(key, (0, 0))
        later = (step for step in self._traces.steps.values() if step.key == key and step.id > position)
        has_steps, kept = self._history.is_traced or key in self._history.committed, self.grounds.kept
        return has_steps and not any(step.used_network or (step.about.is_agent and step in kept) for step in later)

    def has_steps(self, visit: Visit | None) -> bool:
        """Whether a visit has run a command or made a write."""
        steps = self._traces.steps_of(visit.id if visit else None)
        return any(step.about.action in ("command", "write") for step in steps)

    def has_work_of(self, visit: Visit | None, *, in_its_worktree: bool) -> bool:
        """Whether the disk may have a change of that visit's."""
        steps = self._traces.steps_of(visit.id if visit else None)
        for step in filter(self._traces.has_effect, steps):
            changes = self._traces.trace_of[step.visit].changes_of.get(step, ())
            is_private = all(worktree_of(path) for change in changes for path in change.paths)
            if in_its_worktree or step.about.view == CHECKOUT or not is_private:
                return True
        return False

    def _steps_with_turns(self, key: str) -> list[Step]:
        visit, position = self._history.committed.get(key, (None, 0))
        steps = self._traces.steps_of(visit)
        return [step for step in steps if step.id < position or self._cannot_be_undone(step)]

    def _cannot_be_undone(self, step: Step) -> bool:
        """For what an agent did after its last turn. To undo a change that it shares would cost its neighbours too."""
        if not step.about.is_agent:
            return False
        changes = self._traces.trace_of[step.visit].changes_of.get(step, ())
        shared = (change for change in changes if any(map(is_shared, change.paths)))
        return step.used_network or any(owner.visit != step.visit for change in shared for owner in change.owners)

    def _keep_interrupted(self) -> None:
        keys, self._interrupted = self._interrupted, []
        for key in keys:
            steps = self._steps_with_turns(key)
            if steps and not self.grounds.difference(key, steps, self._history.committed[key][1]):
                self.grounds.keep(steps)
                self._going_on[key] = steps[0]

    # The disk.

    async def settle(self) -> None:
        """The script has ended, and the last snapshot must have the work of just the calls that it made."""
        self._interrupted.clear()
        self.wait_for_replay = partial(asyncio.sleep, 0)
        last = self._traces.all[-1] if self._traces.all else None
        if self.is_untouched:
            kept = {step for step in self.grounds.kept if self._traces.has_effect(step)}
            is_in_last = all(self._traces.trace_of[step.visit] is last for step in kept)
            if last is None or (kept == set(last.effects()) and is_in_last and last.floor == self._floor()):
                return
        elif not self.grounds.pending:
            return
        await self._catch_up()

    async def stop(self) -> None:
        for task in filter(None, (self._catching_up, self._first_scan)):
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)

    async def _scan_once(self) -> None:
        if self._first_scan is None:
            self._first_scan = asyncio.create_task(self._copy.scan_unrecorded(CHECKOUT))
        if not self._first_scan.done():
            await asyncio.wait([self._first_scan])

    async def _catch_up(self) -> None:
        while True:
            task = self._catching_up
            if task is not None and task.done():
                # It has failed if the run is over.
                task.result()
                if not (self.grounds.pending or self._interrupted):
                    return
            if task is None or task.done():
                task = self._catching_up = asyncio.create_task(self._put_back_pending())
            await asyncio.wait([task])

    async def _put_back_pending(self) -> None:
        try:
            await self.wait_for_replay()
            self._keep_interrupted()
            is_new = not self.is_recording and not await self._wake()
            if not is_new and self._plan().has_work:
                await self._close_to_steps()
            await self._rebuild(self._plan(), is_new=is_new)
        except WorkflowError as error:
            self._stop_run(error)
            raise
        self._context.is_open.set()

    def _floor(self) -> int:
        if self._setup.spec.reuse.redo == "all":
            return 0
        if self._traces.all:
            return self._traces.all[-1].floor
        return 0 if self._history.is_traced else self._history.last_position

    async def _wake(self) -> bool:
        """Start the copy. The disk that the run left will do only if all that is on it is kept."""
        last, floor = self._traces.all[-1] if self._traces.all else None, self._floor()
        may_wake = last is not None and last.script == self._script and self.grounds.kept.issuperset(last.effects())
        await self._copy.begin(await self._journal.read_snapshots(floor) if floor else [], may_wake=may_wake)
        if self._copy.is_woken:
            self.grounds.present = last
        return self._copy.is_woken

    def _plan(self) -> Plan:
        grounds, trace_of = self.grounds, self._traces.trace_of
        visits = [steps for steps in grounds.pending if trace_of[steps[0].visit] is not grounds.present]
        return make_plan(self._traces, visits, grounds.kept, grounds.present, self._failed)

    async def _close_to_steps(self) -> None:
        """New steps are not held up meanwhile, since one that runs may be waiting for them."""
        while self.recorder.running:
            await self.recorder.quiet.wait()
            await self.wait_for_replay()
        self._context.is_open.clear()
        await self._commit(partial(setattr, self, "_is_rebuilding", True))

    async def _rebuild(self, plan: Plan, *, is_new: bool) -> None:
        grounds, count = self.grounds, len(self.grounds.pending)
        rebuild = Rebuild(plan, grounds.kept, self._copy, self._journal, self._setup.worktree_key, self._seqs)
        if not plan.doubts:
            self._refuse_lost_builds(plan)
            if plan.has_work:
                await self._prepare(plan)
            await rebuild.run()
        if doubts := plan.doubts or rebuild.doubts:
            self.doubt(doubts)
            self.start_over()
            raise asyncio.CancelledError
        if plan.has_work:
            # What was put back is no live step's work.
            await self._copy.take_changes(scan=True)
            if self._first_scan is not None:
                await self._copy.scan_unrecorded(CHECKOUT)

        def note() -> None:
            if is_new:
                self.recorder.append(TraceStarted(self._script, self._floor()))
                grounds.present = self._traces.all[-1]
            if rebuild.items:
                self.recorder.append(StepsKept(), body=encode_items(rebuild.items))
            grounds.note_put_back(count)
            self._is_rebuilding = False

        if is_new or self._is_rebuilding:
            await self._commit(note)
        else:
            note()

    async def _prepare(self, plan: Plan) -> None:
        if repeated := len(plan.builds.union(plan.redone)):
            self._events.tell(f"repeating {repeated} of the recorded steps to rebuild the workspace; no model is asked")
        position = 0
        while not self._has_objects and (snapshots := await self._journal.read_snapshots_after(position)):
            await self._copy.add_objects(list(snapshots.values()))
            position = max(snapshots)
        self._has_objects = True

    def _refuse_lost_builds(self, plan: Plan) -> None:
        if not plan.lost_builds:
            return
        what = one_line(plan.lost_builds[0].built or "", 200)
        seqs = sorted({self._seqs[step.key] for step in plan.lost_builds})
        problem = f"the workspace's disk is new, and what call {seqs[0]} built ({what}) "
        problem += "was not stored, since it was too large or held a key"
        if not self._setup.spec.reuse.keep_replies:
            redo = " ".join(f"--redo {seq}" for seq in seqs[:20])
            raise unavailable(
                f"{problem}. Resume with {redo} to pay for it again, or --keep-replies to go on without it"
            )
        self._events.warn(problem)
