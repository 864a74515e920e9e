"""`Runs`: submitting, following and steering stored runs, from any process."""

import json
import math
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path, PurePath
from typing import Any, Literal, Self, Unpack, get_args

import anyio
from anyio.to_thread import run_sync

from flowcage.runs.disks import Pruned, free_if_ended, prune_disks, remove_run
from flowcage.runs.results import changes_of, read_result
from flowcage.runs.view import RunDetails, RunView
from flowcage.runs.waiting import WAITING, has_ended, is_stranded, needs_an_answer
from flowcage.schemas.replies import violations
from flowcage.seam import values
from flowcage.seam.errors import ErrorCode, WorkflowError, invalid
from flowcage.seam.events import Event
from flowcage.seam.limits import Limits
from flowcage.seam.meta import Meta, parse_meta
from flowcage.seam.questions import Approval, Question
from flowcage.seam.results import RunResult
from flowcage.seam.spec import Plan, SubmitOptions, check_numbers, make_plan
from flowcage.seam.spending import Spend, Usage
from flowcage.seam.spool import Spool
from flowcage.seam.stored import Backlog, EventFields, Status, StoredCall, StoredEvent, StoredRun
from flowcage.seam.turns import Turn
from flowcage.seam.workspace import Changes, DiskAddress
from flowcage.store.queue import Queue
from flowcage.store.run_store import RunStore

StoreLike = str | PathLike[str] | RunStore
EVENTS_AT_ONCE = 1000
_BACKOFF_FACTOR = 4
_LONGEST_BACKOFF_SECONDS = 0.1
_LONGEST_PAGE = 1000
_MOST_OF_A_NAME = 500
_CURSOR = re.compile(r"(\d{1,12}(?:\.\d{1,20})?)-([0-9a-f]{16})")
_STATUSES = get_args(Status)
_YES_OR_NO = {"yes": True, "y": True, "true": True, "no": False, "n": False, "false": False}


@dataclass(frozen=True)
class RunPage:
    """One page of runs, newest first. Give `cursor` to `Runs.list` for the next page; it is `None` on the last."""

    runs: tuple[StoredRun, ...]
    cursor: str | None

    def __iter__(self) -> Iterator[StoredRun]:
        return iter(self.runs)

    def __len__(self) -> int:
        return len(self.runs)

    def __getitem__(self, index: int) -> StoredRun:
        return self.runs[index]


class Runs:
    """Submits, reads and steers stored runs. It needs no engine, and holds nothing open.

    With a `scope`, it knows only that scope's runs, and only by their whole ids. Without one it knows all runs.
    `engine.runs()` gives one that also checks a scope and its limits.
    """

    def __init__(self, store: StoreLike, *, scope: str | None = None) -> None:
        if scope is not None and not (isinstance(scope, str) and scope):
            raise invalid(f"a scope is a non-empty string, not {scope!r}")
        opened = store if isinstance(store, RunStore) else RunStore(store)
        self.store = opened.within(scope)
        self.find_limits: Callable[[], Awaitable[Limits]] | None = None
        self.commit_events: Callable[[], Awaitable[None]] | None = None
        """An engine's listeners hear of a child a moment before the store does, and may steer it at once."""
        self.needs_scope = False

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        pass

    async def submit(self, script: str, *, key: str | None = None, **options: Unpack[SubmitOptions]) -> StoredRun:
        """Queue a run for a worker, and return at once. The same `key` in the same scope gives the same run."""
        if key is not None and not (isinstance(key, str) and key):
            raise invalid(f"a key is a non-empty string, not {key!r}")
        if "parent" in options:
            raise invalid("a submitted run cannot have a parent, which is not stored; put what it needs in args")
        limits = await self.find_limits() if self.find_limits else None
        plan = make_plan(Plan(needs_scope=self.needs_scope), script, options, limits or Limits())
        check_numbers(plan, limits)
        # Only a sandbox can read the script's header, so until the run begins it is named after its file.
        name = PurePath(plan.filename or "").stem or "workflow"
        meta = Meta(name=name, description="Not read yet") if plan.meta is None else parse_meta(plan.meta)
        return await run_sync(self.store.submit, plan, meta, key)

    async def get(self, run_id: str) -> StoredRun:
        """Read a run's record."""
        return await run_sync(self.store.get, run_id)

    async def list(
        self, *, status: Status | None = None, waiting: bool = False, limit: int = 50, cursor: str | None = None
    ) -> RunPage:
        """List runs, newest first. `waiting` keeps only those that are paused or have an open question."""
        if status is not None and status not in _STATUSES:
            raise invalid(f"status must be one of {', '.join(_STATUSES)}, not {status!r}")
        if type(limit) is not int or not 1 <= limit <= _LONGEST_PAGE:
            raise invalid(f"limit must be a whole number from 1 to {_LONGEST_PAGE}, not {limit!r}")
        before = None if cursor is None else _read_cursor(cursor)
        runs = await run_sync(self.store.page, limit + 1, before, status, waiting)
        last = runs[limit - 1] if len(runs) > limit else None
        return RunPage(tuple(runs[:limit]), f"{last.created_at!r}-{last.id}" if last else None)

    async def events(self, run_id: str, *, after: int = 0, follow: bool = False) -> AsyncIterator[Event]:
        """Yield the events whose `number` is above `after`. With `follow`, wait for more until the run has ended."""
        if type(after) is not int or not 0 <= after < 2**62:
            raise invalid(f"after must be the number of an event, or 0, not {after!r}")
        async for _ in self.watch(str(run_id)):
            # The status is read first, because by the time a run has ended all its events are stored.
            run = await self.get_settled(run_id)
            while found := await self.stored_events(run.id, after):
                for stored in found:
                    yield stored.event
                after = found[-1].id
            if not follow or run.ended_at is not None:
                return

    async def wait(self, run_id: str) -> RunResult:
        """Wait until a run has ended, and give its result. A queued, suspended or interrupted run needs a worker."""
        async for _ in self.watch(str(run_id)):
            run = await self.get_settled(run_id)
            if run.ended_at is not None:
                break
        return await read_result(self.store, run)

    async def answer(self, run_id: str, question_id: str, answer: Any) -> None:
        """Answer an open question.

        Raises `INVALID_ARGUMENT`, and changes nothing, if the answer is late, repeated or does not fit.
        """
        question = await self.question(run_id, question_id)
        limits = await self.find_limits() if self.find_limits else Limits()
        await run_sync(self.store.answer, run_id, question_id, await _checked(question, answer, limits))

    async def cancel(self, run_id: str, reason: str | None = None) -> None:
        """Cancel a run, whatever its state. A run that has ended stays as it is."""
        if ended := await run_sync(self.store.request_cancel, run_id, str(reason or "")):
            await free_if_ended(self.store, ended)

    async def pause(self, run_id: str) -> None:
        """Start no further child. Once the running ones have ended, the run is suspended."""
        await run_sync(self.store.set_paused, run_id, True)

    async def unpause(self, run_id: str) -> None:
        await run_sync(self.store.set_paused, run_id, False)

    async def stop_child(self, run_id: str, seq: int) -> None:
        """Stop one child, so that its call gives `null`."""
        await self._steer(run_id, seq, "stop_child")

    async def restart_child(self, run_id: str, seq: int) -> None:
        """Make one child begin again from its prompt."""
        await self._steer(run_id, seq, "restart_child")

    async def _steer(self, run_id: str, seq: int, kind: Literal["stop_child", "restart_child"]) -> None:
        if self.commit_events is not None:
            await self.commit_events()
        await run_sync(self.store.steer_child, run_id, _checked_seq(seq), kind)

    async def remove(self, run_id: str) -> None:
        """Erase a run, and free its workspace's disk. Raises `RUN_ACTIVE` while it is running."""
        await remove_run(self.store, run_id)

    async def usage(self, run_id: str | None = None, *, since: float = 0, until: float = float("inf")) -> Spend:
        """Add up what one run, or all runs, have used.

        `since` and `until` select requests by their time, in seconds since the epoch.
        """
        return await run_sync(self.store.spend, run_id, since, until)

    async def transcript(self, run_id: str, seq: int) -> tuple[Turn, ...]:
        """Read a child's turns over all attempts, without the provider's private state."""
        turns = await run_sync(self.store.transcript, run_id, _checked_seq(seq))
        return _without_state(turns)

    async def view(self, run: str | StoredRun, *, log_lines: int | None = None, continuing: bool = False) -> RunView:
        """Fold a run's events into a `RunView`. Given a record, it stops at that record's attempt.

        With `continuing`, the caller is about to go on with an interrupted run, so its calls still count as running.
        """
        record = run if isinstance(run, StoredRun) else await self.get(run)
        view = RunView(log_lines=log_lines)
        await run_sync(view.fold, self.event_fields(record.id, 0, await self.last_event(record)), record.meta)
        if not continuing:
            view.catch_up(record)
        await self.add_spend(view, record)
        return view

    async def changes(self, run_id: str, *, branch: str | None = None) -> Changes | None:
        """Read what a run has changed so far in its workspace, or on a `branch` of it. `None` if it has used none."""
        return await changes_of(self.store, run_id, branch)

    async def fetch(self, run_id: str, paths: Sequence[str] = (), *, to: str | PathLike[str]) -> tuple[str, ...]:
        """Copy the ignored output of a run that has ended into the folder `to`, and give the paths of those files.

        `paths` are files or folders of `Changes.ignored`; by default, all. Nothing is overwritten.
        """
        if isinstance(paths, str) or not all(isinstance(path, str) and path for path in paths):
            raise invalid("the paths to fetch must be a list of non-empty strings")
        run = await self.get(run_id)
        if not has_ended(run):
            message = f"run {run.id} is still {run.status}, and its ignored output is kept only when it ends"
            raise WorkflowError(ErrorCode.RUN_ACTIVE, message)
        base, snapshots = await self.workspace(run.id)
        if base is None:
            raise invalid(f"run {run.id} used no private workspace, so it has no files; --shell gives a run one")
        # Imported here, so that a run with no workspace does not load that package.
        from flowcage.workspace.fetch import fetch_files

        return tuple(await fetch_files(base, snapshots, paths, Path(to)))

    # The rest is for flowcage's own front ends, and is not in the manual.

    @property
    def name(self) -> str:
        """The store's path, or its URL without the password."""
        return self.store.name

    @property
    def path(self) -> Path | None:
        """The store's file, or `None` in PostgreSQL."""
        return self.store.path

    @property
    def is_scoped(self) -> bool:
        return self.store.scope is not None

    def within(self, scope: str | None) -> "Runs":
        """Open the same store as one scope sees it."""
        return Runs(self.store, scope=scope)

    async def of_workflow(self, name: str, folder: Path | None) -> AsyncIterator[tuple[StoredRun, Plan]]:
        """Yield the runs of the workflow with this name, newest first. They never belong to another scope.

        With a `folder`, only those that worked on a copy of it, or had no workspace and were started in it.
        """
        for run_id in (await run_sync(self.store.ids_named, name))[:_MOST_OF_A_NAME]:
            try:
                run, plan = await self.get(run_id), await self.plan(run_id)
            except WorkflowError as error:
                if error.code != ErrorCode.RUN_NOT_FOUND:
                    raise
                continue
            place = plan.folder or run.launch.directory
            if folder is None or (place is not None and Path(place).resolve() == folder.resolve()):
                yield run, plan

    async def watch(self, run_id: str | None = None, *, pause: float = 0) -> AsyncIterator[None]:
        """Yield at once, and then whenever the store, or that run, may have changed, at least `pause` seconds apart."""
        async for _ in self.store.watch(run_id):
            began = anyio.current_time()
            yield
            # A busy engine changes the store all the time, and many watchers could then starve it. So each waits
            # several times as long as its last look took, which grows with the load.
            backoff = min(_LONGEST_BACKOFF_SECONDS, _BACKOFF_FACTOR * (anyio.current_time() - began))
            await anyio.sleep(max(pause, backoff))

    async def get_settled(self, run_id: str) -> StoredRun:
        """Like `get`, but also stores the last events of a run whose owner died before it could obey a cancel.

        Such a run reads as cancelled at once, and has an `ended_at` from the next call on.
        """
        run = await self.get(run_id)
        if has_ended(run) and run.ended_at is None and await run_sync(self.store.obey_if_unowned, run.id):
            await free_if_ended(self.store, run.id)
        return run

    async def follow(
        self,
        run: StoredRun,
        on_event: Callable[[Event], None] | None = None,
        *,
        seconds: float = math.inf,
        can_be_answered: Callable[[], bool] = lambda: False,
    ) -> StoredRun:
        """Wait up to `seconds` until a run has ended, is interrupted or needs a person, and return its record.

        `on_event` gets each event from the start of the run's current attempt. While `can_be_answered()` is true, an
        open question does not end the wait.
        """
        first_attempt = run.attempt
        last_seen = 0
        deadline = anyio.current_time() + seconds
        is_first_look = True
        async for _ in self.watch(run.id):
            # The first look uses the caller's record, so that a run which has ended since is not followed further.
            if not is_first_look:
                run = await self.get(run.id)
            is_first_look = False
            if on_event is not None:
                # The status was read before the events, so none of an ended run's is missed.
                async for event in self.events(run.id, after=last_seen):
                    if event.attempt <= run.attempt:
                        last_seen = event.number
                        if event.attempt >= first_attempt:
                            on_event(event)
            is_stuck = (needs_an_answer(run) and not can_be_answered()) or is_stranded(run)
            if run.status not in ("running", *WAITING) or is_stuck or anyio.current_time() >= deadline:
                break
        return run

    async def cancel_and_wait(self, run: StoredRun, reason: str, *, seconds: float) -> StoredRun:
        """Cancel a run unless it has ended, and wait up to `seconds` for its owner to obey."""
        if has_ended(run):
            return run
        await self.cancel(run.id, reason)
        return await self.follow(await self.get(run.id), seconds=seconds)

    async def details(self, run: StoredRun, view: RunView | None = None) -> RunDetails:
        """Read all that a front end shows of a run. Changes that cannot be read are reported as left out."""
        view = view or await self.view(run)
        try:
            changes = await self.changes(run.id)
        except WorkflowError as error:
            changes = Changes(left_out=(f"everything: {error}",))
        return RunDetails(run, view, await self.value(run), changes)

    async def total_usage(self, run: StoredRun) -> Usage:
        """Give what a run has used so far, in all attempts."""
        if run.summary is not None:
            return run.summary.total_usage
        return (await self.usage(run.id)).total

    async def add_spend(self, view: RunView, run: StoredRun) -> None:
        """Correct a view by the store's charges. The events of a child that was cut short may lack its last usage."""
        if not has_ended(run):
            view.spend = await self.usage(run.id)
        for attempt in view.attempts.values():
            if keys := attempt.unsettled.keys():
                attempt.correct_usage(await run_sync(self.store.spend_by_call, run.id, attempt.number, keys))

    def event_fields(self, run_id: str, after: int, until: int, *, brief: bool = False) -> Iterator[EventFields]:
        """Read the events above `after` and up to `until` for `RunView.fold`. This blocks.

        `brief` is faster, and gives the same view but for the order of its `calls` and its undeclared `phases`.
        """
        return self.store.event_fields(run_id, after, until, brief=brief)

    async def stored_events(self, run_id: str, after: int) -> Sequence[StoredEvent]:
        """Read the next `EVENTS_AT_ONCE` events above the number `after`, each with its call's key."""
        return await run_sync(self.store.events, run_id, after, EVENTS_AT_ONCE)

    async def last_event(self, run: StoredRun) -> int:
        """Read the number of a run's latest event. If it has been resumed since, that of the record's attempt."""
        return await run_sync(self.store.last_event, run.id, run.attempt)

    async def plan(self, run_id: str) -> Plan:
        """Read the script, arguments and options of a run's latest attempt."""
        return await run_sync(self.store.plan, run_id)

    async def value(self, run: StoredRun) -> Any:
        """Read the value of that record's attempt, which is `None` unless it completed."""
        return await run_sync(self.store.value, run)

    async def value_json(self, run: StoredRun) -> str | None:
        """Read a completed run's value without parsing it."""
        return await run_sync(self.store.value_json, run.id) if run.status == "completed" else None

    async def question(self, run_id: str, question_id: str) -> Question:
        """Read an open question. Raises `INVALID_ARGUMENT`, with the reason, if it is not open."""
        return await run_sync(self.store.question, run_id, question_id)

    async def call(self, run_id: str, key: str | None) -> StoredCall | None:
        """Read the prompt and the reply of the call with this key, if they are stored."""
        if key is None:
            return None
        return await run_sync(lambda: dict(self.store.calls(run_id, key)).get(key))

    async def visit_calls(self, run_id: str, visit: Callable[[str, StoredCall], None]) -> None:
        """Call `visit` in a thread with each call's key and record. They may be large, so one is read at a time."""

        def visit_all() -> None:
            for key, call in self.store.calls(run_id):
                visit(key, call)

        await run_sync(visit_all)

    async def visit_transcripts(
        self, run_id: str, keys: Iterable[str], visit: Callable[[str, Sequence[Turn]], None]
    ) -> None:
        """Call `visit` in a thread with each of these calls' key and `transcript`. Only a few are in memory at once."""

        def visit_all() -> None:
            for key, turns in self.store.transcripts(run_id, keys):
                visit(key, _without_state(turns))

        await run_sync(visit_all)

    async def workspace(self, run_id: str) -> tuple[Spool | None, Sequence[bytes]]:
        """Read what a run's workspace was copied from, if it used one, and its snapshots from the last whole one."""
        return await run_sync(self.store.workspace, run_id)

    def prune(self, disks: Iterable[DiskAddress]) -> AsyncIterator[Pruned]:
        """Remove those of `disks` whose runs in this store have ended, were interrupted or are gone."""
        return prune_disks(self.store, disks, interrupted=True)

    async def remove_stale_locks(self) -> Sequence[str]:
        """Remove the lock files that killed processes have left beside the store, and give their paths."""
        return await run_sync(Queue(self.store).remove_stale_locks)

    async def asleep(self) -> dict[str, float | None]:
        """Find the runs that are suspended or paused, each with the time at which it wakes by itself."""
        return await run_sync(Queue(self.store).asleep)

    async def backlogs(self) -> dict[str, Backlog]:
        """Find the runs of each named scope that are running or due."""
        return await run_sync(Queue(self.store).backlogs)

    async def being_started(self, run_ids: Sequence[str]) -> set[str]:
        """Of these runs that are due, find those that a process is taking up."""
        return await run_sync(Queue(self.store).locked, run_ids)

    async def ended_among(self, run_ids: Sequence[str]) -> set[str]:
        """Of these runs, find those that have ended or been removed."""
        _, ended = await run_sync(Queue(self.store).due_or_ended, run_ids)
        return ended

    def queue_depth(self) -> Sequence[tuple[str, str, int, float]]:
        """Count the unfinished runs, as rows of scope, status, count and longest wait for a worker. This blocks."""
        return Queue(self.store).depth()

    async def copy_to(self, target: "Runs") -> dict[str, bool]:
        """Copy all runs into another store. Returns each id, with false if the target had that run already."""
        from flowcage.store.copying import copy_runs

        if self.store.scope is not None or target.store.scope is not None:
            raise invalid("only a whole store can be copied, and not one scope of it")
        return await run_sync(lambda: dict(copy_runs(self.store.database, target.store.database)))


async def _checked(question: Question, answer: Any, limits: Limits) -> str:
    """Check an answer against its question, and return it as JSON."""
    if question.tool is not None:
        Approval.read(answer)
    elif question.answer_schema is None and not isinstance(answer, str):
        raise invalid(f"question {question.id} has no schema, so its answer is text, not {type(answer).__name__}")
    try:
        text = values.encode(answer, limits, "the answer", exact=True)
    except ValueError as error:
        raise invalid(str(error)) from None
    if question.answer_schema is None:
        return text
    faults = await violations(question.answer_schema, json.loads(text))
    if not faults:
        return text
    # A person may type "yes" where the schema wants a boolean.
    meant = _YES_OR_NO.get(answer.strip().lower()) if isinstance(answer, str) else None
    if meant is not None and not await violations(question.answer_schema, meant):
        return json.dumps(meant)
    raise invalid(f"the answer breaks the schema of question {question.id}: {'; '.join(faults)}")


def _without_state(turns: Iterable[Turn]) -> tuple[Turn, ...]:
    return tuple(turn.model_copy(update={"state": None}) for turn in turns)


def _checked_seq(seq: object) -> int:
    if type(seq) is not int or not 0 < seq < 2**31:
        raise invalid(f"a child is named by its number, from 1, not by {seq!r}")
    return seq


def _read_cursor(cursor: str) -> tuple[float, str]:
    found = _CURSOR.fullmatch(cursor) if isinstance(cursor, str) else None
    if found is None:
        raise invalid("that is not a cursor that `list` gave")
    return float(found[1]), found[2]
