"""`Runs`: submitting, following and steering stored runs, from any process."""

import json
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import dataclass
from os import PathLike
from pathlib import PurePath
from typing import Any, Self, TypeVar, Unpack, get_args

import anyio
from anyio.to_thread import run_sync

from flowcage.runs.results import read_result
from flowcage.schemas.replies import violations
from flowcage.seam import values
from flowcage.seam.errors import invalid
from flowcage.seam.events import Event
from flowcage.seam.limits import Limits
from flowcage.seam.meta import Meta, parse_meta
from flowcage.seam.questions import Approval, Question
from flowcage.seam.results import RunResult
from flowcage.seam.spec import Plan, SubmitOptions, check_numbers, make_plan
from flowcage.seam.spending import Spend
from flowcage.seam.stored import Status, StoredRun
from flowcage.seam.turns import Turn
from flowcage.store.run_store import RunStore
from flowcage.store.store import Store

T = TypeVar("T")
_POLL_SECONDS = 0.1
_EVENTS_AT_ONCE = 1000
_LONGEST_PAGE = 1000
_STATUSES = get_args(Status)
_YES_OR_NO = {"yes": True, "y": True, "true": True, "no": False, "n": False, "false": False}


@dataclass(frozen=True)
class RunPage:
    """Newest first. Give `cursor` to `list` for the next page; it is `None` on the last."""

    runs: tuple[StoredRun, ...]
    cursor: str | None

    def __iter__(self) -> Iterator[StoredRun]:
        return iter(self.runs)

    def __len__(self) -> int:
        return len(self.runs)

    def __getitem__(self, index: int) -> StoredRun:
        return self.runs[index]


class Runs:
    """With a `scope`, it knows only that scope's runs, and only by their whole ids. Without one it knows all.

    It needs no engine and holds nothing open. `engine.runs()` gives one that also checks a scope and its limits.
    """

    def __init__(self, store: str | PathLike[str] | Store, *, scope: str | None = None) -> None:
        if scope is not None and not (isinstance(scope, str) and scope):
            raise invalid(f"a scope is a non-empty string, not {scope!r}")
        self.store: Store = (store if isinstance(store, Store) else RunStore(store)).within(scope)
        self.find_limits: Callable[[], Awaitable[Limits]] | None = None
        self.needs_scope = False
        self.on_change: Callable[[], None] = lambda: None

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
        # Only a sandbox can read a header, so until the run begins it may have a name that stands in.
        name = PurePath(plan.filename or "").stem or "workflow"
        meta = Meta(name=name, description="Not read yet") if plan.meta is None else parse_meta(plan.meta)
        return await self._change(self.store.submit, plan, meta, key)

    async def get(self, run_id: str) -> StoredRun:
        return await run_sync(self.store.get, run_id)

    async def list(
        self, *, status: Status | None = None, waiting: bool = False, limit: int = 50, cursor: str | None = None
    ) -> RunPage:
        """`waiting` keeps those that wait for a person: with an open question, or paused."""
        if status is not None and status not in _STATUSES:
            raise invalid(f"status must be one of {', '.join(_STATUSES)}, not {status!r}")
        if type(limit) is not int or not 1 <= limit <= _LONGEST_PAGE:
            raise invalid(f"limit must be a whole number from 1 to {_LONGEST_PAGE}, not {limit!r}")
        before = None if cursor is None else _read_cursor(cursor)
        runs = await run_sync(self.store.page, limit + 1, before, status, waiting)
        last = runs[limit - 1] if len(runs) > limit else None
        return RunPage(tuple(runs[:limit]), f"{last.created_at!r}-{last.id}" if last else None)

    async def events(self, run_id: str, *, after: int = 0, follow: bool = False) -> AsyncIterator[Event]:
        """Those whose `number` is above `after`. With `follow` it waits for more, until the run has ended."""
        if type(after) is not int or not 0 <= after < 2**62:
            raise invalid(f"after must be the number of an event, or 0, not {after!r}")
        while True:
            # The status first: whatever an ended run has said is in the store by then.
            run = await run_sync(get_settled, self.store, run_id)
            while found := await run_sync(self.store.events, run.id, after, _EVENTS_AT_ONCE):
                for stored in found:
                    yield stored.event
                after = found[-1].id
            if not follow or run.ended_at is not None:
                return
            await anyio.sleep(_POLL_SECONDS)

    async def wait(self, run_id: str) -> RunResult:
        """Until the run has ended. One that is queued, suspended or interrupted needs a worker for that."""
        while (run := await run_sync(get_settled, self.store, run_id)).ended_at is None:
            await anyio.sleep(_POLL_SECONDS)
        return await read_result(self.store, run)

    async def answer(self, run_id: str, question_id: str, answer: Any) -> None:
        """Raises `INVALID_ARGUMENT`, and changes nothing, if it is late, repeated or not what was asked for."""
        question = await run_sync(self.store.question, run_id, question_id)
        limits = await self.find_limits() if self.find_limits else Limits()
        await self._change(self.store.answer, run_id, question_id, await _checked(question, answer, limits))

    async def cancel(self, run_id: str, reason: str | None = None) -> None:
        """It holds in every state. A run that has ended stays as it is."""
        await self._change(self.store.request_cancel, run_id, str(reason or ""))

    async def pause(self, run_id: str) -> None:
        """No further child starts. Once those that are running have ended, the run is suspended."""
        await self._change(self.store.set_paused, run_id, True)

    async def unpause(self, run_id: str) -> None:
        await self._change(self.store.set_paused, run_id, False)

    async def stop_child(self, run_id: str, seq: int) -> None:
        """Its call gives `null`."""
        await self._change(self.store.steer_child, run_id, _checked_seq(seq), "stop_child")

    async def restart_child(self, run_id: str, seq: int) -> None:
        """It begins again from its prompt."""
        await self._change(self.store.steer_child, run_id, _checked_seq(seq), "restart_child")

    async def remove(self, run_id: str) -> None:
        """Raises `RUN_ACTIVE` while it is running."""
        await self._change(self.store.remove, run_id)

    async def usage(self, run_id: str | None = None, *, since: float = 0, until: float = float("inf")) -> Spend:
        """Of one run, or of all that are stored. The times are those of the requests, in seconds since the epoch."""
        return await run_sync(self.store.spend, run_id, since, until)

    async def transcript(self, run_id: str, seq: int) -> tuple[Turn, ...]:
        turns = await run_sync(self.store.transcript, run_id, _checked_seq(seq))
        return tuple(turn.model_copy(update={"state": None}) for turn in turns)

    async def _change(self, write: Callable[..., T], *arguments: object) -> T:
        written = await run_sync(write, *arguments)
        self.on_change()
        return written


def get_settled(store: Store, run_id: str) -> StoredRun:
    """A run whose owner died with a cancel waiting reads as cancelled, before its last events are stored."""
    if (run := store.get(run_id)).summary is not None and run.ended_at is None:
        store.obey_if_unowned(run.id)
    return run


async def _checked(question: Question, answer: Any, limits: Limits) -> str:
    if question.tool is not None:
        Approval.read(answer)
    elif question.answer_schema is None and not isinstance(answer, str):
        raise invalid(f"question {question.id} has no schema, so its answer is text, not {type(answer).__name__}")
    try:
        text = values.encode(answer, limits, "the answer", exact=True)
    except ValueError as error:
        raise invalid(str(error)) from None
    if question.answer_schema is not None and (faults := await violations(question.answer_schema, json.loads(text))):
        meant = _YES_OR_NO.get(answer.strip().lower()) if isinstance(answer, str) else None
        if meant is not None and not await violations(question.answer_schema, meant):
            return json.dumps(meant)
        raise invalid(f"the answer breaks the schema of question {question.id}: {'; '.join(faults)}")
    return text


def _checked_seq(seq: object) -> int:
    if type(seq) is not int or not 0 < seq < 2**31:
        raise invalid(f"a child is named by its number, from 1, not by {seq!r}")
    return seq


def _read_cursor(cursor: str) -> tuple[float, str]:
    if not (isinstance(cursor, str) and (found := re.fullmatch(r"(\d{1,12}(?:\.\d{1,20})?)-([0-9a-f]{16})", cursor))):
        raise invalid("that is not a cursor that `list` gave")
    return float(found[1]), found[2]
