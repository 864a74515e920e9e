"""Acts on what a running script sends, trusting none of it."""

import asyncio
import json
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import anyio

from flowcage.engine import mistakes
from flowcage.engine.calls import read_call
from flowcage.engine.child import Surroundings
from flowcage.engine.dispatcher import Dispatcher
from flowcage.project import workflows
from flowcage.seam import values
from flowcage.seam.dialects import Dialect
from flowcage.seam.errors import ErrorCode, WorkflowError
from flowcage.seam.events import LogEvent, PhaseEvent
from flowcage.seam.results import DroppedItem
from flowcage.seam.text import LONG_TEXT, clip, well_formed
from flowcage.wire.frames import Received, violation
from flowcage.wire.generated import runner_pb2 as pb
from flowcage.wire.session import Session

_TIME_SLICE = 0.02
# A run may drop as many items as this many full calls of a combinator hold.
_DROPPED_CALLS = 250
# The errors of later ones are cut shorter, since the result, the last event and the journal each hold them all.
_DROPS_IN_FULL = 256
# A script can end with these. The other codes are the host's own word, which a sandbox must not speak.
_SCRIPT_CODES = {
    *(ErrorCode.AGENT_CAP, ErrorCode.AGENT_RESULT, ErrorCode.AGENT_START, ErrorCode.BUDGET_EXCEEDED),
    *(ErrorCode.INVALID_ARGUMENT, ErrorCode.ITEM_CAP, ErrorCode.MEMORY_LIMIT, ErrorCode.RESULT_UNSERIALIZABLE),
    *(ErrorCode.SCRIPT_PARSE, ErrorCode.SIZE_LIMIT, ErrorCode.UNSUPPORTED_OPTION, ErrorCode.UNSUPPORTED_SCHEMA),
}


class Inbox:
    def __init__(
        self,
        session: Session,
        run: Surroundings,
        dispatcher: Dispatcher,
        dialect: Dialect,
        project: Path,
        on_completed: Callable[[Any, bytes], None],
        on_failed: Callable[[str, ErrorCode | None], None],
    ) -> None:
        self._session = session
        self._run = run
        self._dispatcher = dispatcher
        self._dialect = dialect
        self._project = project
        self._on_completed = on_completed
        self._on_failed = on_failed
        self._phase: str | None = None
        self._last_id = 0
        self._waits = 0
        self._unsleeps = 0
        self._drops = 0
        self._surpluses = 0
        self._logged = 0
        self._timers: dict[int, asyncio.TimerHandle] = {}
        self._closed = False

    async def receive(self, items: list[Received]) -> None:
        deadline = time.monotonic() + _TIME_SLICE
        with self._dispatcher.batch():
            for kind, item, text in items:
                # A cancel takes effect between the items of a batch.
                if self._closed:
                    return
                if kind == "load":
                    await self._load(item.load, text)
                elif kind == "completed":
                    await self._complete(text)
                else:
                    self._handle(kind, item, text)
                if time.monotonic() > deadline:
                    await asyncio.sleep(0)
                    deadline = time.monotonic() + _TIME_SLICE

    def close(self) -> None:
        self._closed = True
        for timer in self._timers.values():
            timer.cancel()
        self._timers.clear()

    def _handle(self, kind: str, item: pb.RunnerItem, text: bytes) -> None:
        books = self._run.books
        match kind:
            case "call":
                self._take_id(item.call.id)
                self._check_size(text, "a prompt")
                if len(text) <= LONG_TEXT or self._dispatcher.has_room(item.call.id, text):
                    self._dispatcher.submit(read_call(item.call, text, self._dialect, self._phase))
            case "phase":
                self._phase = self._name(self._charge_log(text))
                books.emit(PhaseEvent, title=self._phase)
            case "log":
                books.emit(LogEvent, message=self._charge_log(text).decode())
            case "surplus":
                self._surpluses += 1
                books.warn(mistakes.surplus_arguments(self._name(text), self._surpluses))
            case "dropped":
                self._drop(item.dropped, text)
            case "sleep":
                self._sleep(item.sleep)
            case "unsleep":
                self._unsleep(item.unsleep.id)
            case "clock":
                self._run.replies.record_clock(item.clock)
            case "failed":
                code = item.failed.code
                if code and code not in _SCRIPT_CODES:
                    raise violation("it ended with a code that is not a script's")
                self._on_failed(_error_text(text, pb.ERROR_LENGTH), ErrorCode(code) if code else None)
            case _:
                raise violation(f"it sent '{kind}' out of turn")

    def _take_id(self, request_id: int) -> None:
        if request_id != self._last_id + 1:
            raise violation(f"it used the id {request_id} where {self._last_id + 1} was due")
        self._last_id = request_id

    def _take_wait(self, request_id: int) -> None:
        self._take_id(request_id)
        self._waits += 1
        if not self._dialect.extra_globals or self._waits > pb.WAITS:
            raise violation("it used timers or workflow() beyond what its dialect allows")

    def _check_size(self, text: bytes, what: str) -> None:
        if len(text) > self._run.limits.max_value_bytes:
            raise values.too_large(what, "max_value_bytes", self._run.limits.max_value_bytes)

    def _charge_log(self, text: bytes) -> bytes:
        self._logged += (len(text) if len(text) <= LONG_TEXT else values.charged_size(text)) + pb.LOG_OVERHEAD
        if self._logged > self._run.limits.max_log_bytes:
            raise values.too_large("the run's log", "max_log_bytes", self._run.limits.max_log_bytes)
        return text

    @staticmethod
    def _name(text: bytes) -> str:
        if not 0 < len(text) <= 3 * pb.NAME_LENGTH:
            raise violation("it sent a name that is empty or too long")
        return text.decode()

    async def _complete(self, text: bytes) -> None:
        self._check_size(text, "the result")
        if unfinished := self._dispatcher.unfinished:
            self._run.books.warn(mistakes.unfinished_calls(unfinished))
        if len(text) > LONG_TEXT:
            # The run ends either way, and parsing needs the room that its timers and its children's prompts take.
            self.close()
            if children := self._dispatcher.close():
                await asyncio.wait(children, timeout=_TIME_SLICE)
            await self._run.books.flush()
        try:
            value = values.decode(text, self._run.limits, "the result")
        except ValueError:
            raise violation("its result is not JSON") from None
        self._on_completed(value, text)

    def _drop(self, dropped: pb.Dropped, text: bytes) -> None:
        self._drops += 1
        if self._drops > (most := _DROPPED_CALLS * self._run.limits.max_items_per_call):
            raise WorkflowError(
                ErrorCode.ITEM_CAP, f"over {most} thunks or stages threw ({_DROPPED_CALLS} times max_items_per_call)"
            )
        hook: Any = "pipeline" if dropped.in_pipeline else "parallel"
        error = _error_text(text, 1000 if self._drops <= _DROPS_IN_FULL else 100)
        self._run.books.add_dropped(DroppedItem(hook=hook, index=dropped.index, stage=dropped.stage, error=error))

    def _unsleep(self, request_id: int) -> None:
        self._unsleeps += 1
        if request_id > self._last_id or self._unsleeps > self._waits:
            raise violation(f"it cleared the timer {request_id}, which it does not have")
        if timer := self._timers.pop(request_id, None):
            timer.cancel()

    def _sleep(self, sleep: pb.Sleep) -> None:
        self._take_wait(sleep.id)
        request_id, replies = sleep.id, self._run.replies
        key = replies.new_key(f"sleep-{sleep.ms}")
        if not replies.reuse_sleep(request_id, key):
            loop = asyncio.get_running_loop()
            self._timers[request_id] = loop.call_later(sleep.ms / 1000, self._wake, request_id, key)

    def _wake(self, request_id: int, key: str) -> None:
        del self._timers[request_id]
        self._run.replies.send(request_id, key, "null")

    async def _load(self, load: pb.Load, text: bytes) -> None:
        self._take_wait(load.id)
        target = self._name(text)
        find = workflows.find_by_path if load.by_path else workflows.find_by_name

        def read() -> str:
            path = find(self._project, target)
            return json.dumps([path.name, workflows.read_script(path, self._run.limits.max_script_bytes)])

        await self._session.wait_for_room()
        answer: str | WorkflowError
        try:
            answer = await anyio.to_thread.run_sync(read)
        except WorkflowError as error:
            answer = WorkflowError(error.code, well_formed(f"workflow(): {error}"))
        replies = self._run.replies
        replies.send_recomputed(load.id, replies.new_key(f"load-{zlib.crc32(text)}"), answer)


def _error_text(text: bytes, length: int) -> str:
    return clip(text[: 4 * length].decode(errors="ignore"), length)
