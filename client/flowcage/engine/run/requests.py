"""Acts on what a running script sends, and charges it against the run's limits."""

import asyncio
import hashlib
import json
import time
import zlib
from typing import Any

import anyio

from flowcage.engine.run import warnings
from flowcage.engine.run.admission import check_request
from flowcage.engine.run.calls import Call
from flowcage.engine.run.dispatcher import Dispatcher
from flowcage.engine.run.parts import RunParts
from flowcage.engine.run.replay import Replayer
from flowcage.engine.run.threads import Thread
from flowcage.engine.run.timers import Timers
from flowcage.project import workflows
from flowcage.seam import values
from flowcage.seam.errors import ErrorCode, WorkflowError, invalid
from flowcage.seam.events import CountsEvent, DroppedEvent, LogEvent, PhaseEvent
from flowcage.seam.log import ClockRead, Refused, WorkflowLoaded
from flowcage.seam.results import DroppedItem
from flowcage.seam.tally import MOST_LISTED
from flowcage.seam.text import LONG_TEXT, clip
from flowcage.wire import messages as m
from flowcage.wire.protocol import LOG_OVERHEAD
from flowcage.wire.session import Session

_TIME_SLICE = 0.02
# A run may drop as many items as this many full calls of a combinator hold.
_DROPPED_CALLS = 250
# The errors of later ones are cut shorter, since the result, the last event and the journal each hold them all.
_DROPS_IN_FULL = 256
_MOST_CLOCK_MESSAGES = 50_000
_SPARE_REFUSALS = 4096


class Requests:
    def __init__(
        self, run: RunParts, session: Session, dispatcher: Dispatcher, replayer: Replayer, timers: Timers
    ) -> None:
        self._setup = run.setup
        self._limits = run.setup.limits
        self._events = run.events
        self._slots = run.slots
        self._questions = run.questions
        self._workspace = run.workspace
        self._session = session
        self._dispatcher = dispatcher
        self._replayer = replayer
        self._timers = timers
        self._loaded = run.setup.journal.history.progress.loads
        self._logged = self._surpluses = self._clock_messages = self._dropped = self._refusals = 0
        self._refused_before = run.setup.journal.history.progress.refusals
        self._vetted: set[bytes] = set()
        self._closed = False

    async def act_on(self, batch: list[m.RunnerMessage]) -> m.Completed | m.Failed | None:
        """Returns the script's ending, if it is in the batch. The whole batch is counted before a child starts."""
        deadline = time.monotonic() + _TIME_SLICE
        with self._slots.counting():
            for message in batch:
                # A cancel takes effect between the messages of a batch.
                if self._closed:
                    break
                if isinstance(message, m.Call):
                    self._submit(message, message.prompt, self._dispatcher.threads.join(message))
                elif isinstance(message, m.Completed | m.Failed):
                    self._stop_children(message)
                    return message
                elif isinstance(message, m.Load):
                    await self._load(message)
                elif isinstance(message, m.Ask):
                    await self._ask(message)
                else:
                    self._handle(message)
                if time.monotonic() > deadline:
                    await asyncio.sleep(0)
                    deadline = time.monotonic() + _TIME_SLICE
        if self._dropped > self._events.tally.dropped_count and not self._closed:
            self._events.emit(CountsEvent, self.counts)
        return None

    @property
    def counts(self) -> dict[str, int]:
        """The fields of a `CountsEvent`."""
        accepted = self._dispatcher.accepted
        return {
            "agents_started": accepted["agent"],
            "commands_started": accepted["command"],
            "tools_started": accepted["tool"],
            "dropped_count": self._dropped,
        }

    def close(self) -> None:
        self._closed = True
        self._timers.close()
        self._questions.close()

    def _stop_children(self, ending: m.Completed | m.Failed) -> None:
        if isinstance(ending, m.Completed):
            self._check_size(ending.value_json, "the result")
            if unfinished := self._dispatcher.unfinished:
                self._events.warn(warnings.unfinished_calls(unfinished))
            calls = self._dispatcher.accepted.total()
            if empty := warnings.empty_run(self._setup.spec.plan.script, calls, returned=not ending.nothing):
                self._events.warn(empty)
        self.close()
        self._dispatcher.stop()

    def _submit(self, message: m.AnyCall, text: bytes, thread: Thread | None = None) -> None:
        self._check_size(text, "a tool's arguments object" if isinstance(message, m.Tool) else "a prompt or command")
        call = Call.read(message, thread)
        if call.kind == "tool":
            call.name = f"{call.content}-{self._dispatcher.identical_tools.number(call.content, call.after)}"
        if refusal := self._admit(message, call.size, thread, reused=self._replayer.will_reuse(call.name)):
            self._replayer.refuse(message.id, refusal)
        else:
            self._dispatcher.submit(call, message.id)

    def _admit(
        self, message: m.AnyCall | m.Ask, size: int = 0, thread: Thread | None = None, *, reused: bool = False
    ) -> WorkflowError | None:
        """Gives the refusal, if there is one. The script may catch that, and go on."""
        try:
            check_request(message, thread, self._setup, self._vetted, self._events.warn)
            if not reused or message.id in self._refused_before:
                self._check_room(message.id, size)
        except WorkflowError as refusal:
            if reused and message.id not in self._refused_before:
                # It starts no child, and the runner may have taken its answer already.
                return None
            # No cap counts these calls, and each costs the host far more than it costs the script.
            self._refusals += 1
            if self._refusals > _SPARE_REFUSALS + self._setup.max_total_agents:
                told = f"{self._refusals} calls were refused, the last with: {refusal}"
                raise WorkflowError(refusal.code, told, limit=refusal.limit) from None
            return refusal.with_traceback(None)
        return None

    def _check_room(self, request_id: int, size: int) -> None:
        most, held = self._limits.max_queued_bytes, self._dispatcher.held_bytes
        if request_id not in self._refused_before:
            # One call always fits, so that max_value_bytes alone decides how long a prompt may be.
            if not size or not held or held + size <= most:
                return
            self._setup.journal.append(Refused(request_id))
        raise values.too_large("the size of the calls that are waiting or running", "max_queued_bytes", most)

    def _handle(self, message: m.RunnerMessage) -> None:
        match message:
            case m.Shell():
                self._submit(message, message.command)
            case m.Tool():
                self._submit(message, message.arguments)
            case m.Taken():
                self._replayer.note_taken(message.id)
            case m.Phase():
                self._events.emit(PhaseEvent, {"title": self._charge_log(message.title)})
            case m.Log():
                self._events.emit(LogEvent, {"message": self._charge_log(message.message)})
            case m.Surplus():
                self._surpluses += 1
                self._events.warn(warnings.surplus_arguments(message.hook.decode(), self._surpluses))
            case m.Dropped():
                self._drop(message)
            case m.Sleep():
                self._timers.start(message)
            case m.Unsleep():
                self._timers.clear(message.id)
            case m.Clock():
                self._record_clock(message)

    def _check_size(self, text: bytes, what: str) -> None:
        if len(text) > self._limits.max_value_bytes:
            raise values.too_large(what, "max_value_bytes", self._limits.max_value_bytes)

    def _charge_log(self, text: bytes) -> str:
        self._logged += (len(text) if len(text) <= LONG_TEXT else values.charged_size(text)) + LOG_OVERHEAD
        if self._logged > self._limits.max_log_bytes:
            raise values.too_large("the run's log", "max_log_bytes", self._limits.max_log_bytes)
        return text.decode()

    def _drop(self, dropped: m.Dropped) -> None:
        most = _DROPPED_CALLS * self._limits.max_items_per_call
        if self._dropped >= most:
            message = f"over {most} thunks or stages threw ({_DROPPED_CALLS} times max_items_per_call)"
            raise WorkflowError(ErrorCode.ITEM_CAP, message, limit="max_items_per_call")
        self._dropped += 1
        if self._dropped > MOST_LISTED:
            return
        hook: Any = "pipeline" if dropped.in_pipeline else "parallel"
        error = error_text(dropped.error, 1000 if self._dropped <= _DROPS_IN_FULL else 100)
        item = DroppedItem(hook=hook, index=dropped.index, stage=dropped.stage, error=error)
        self._events.emit(DroppedEvent, {"item": item, "count": self._dropped})

    def _record_clock(self, clock: m.Clock) -> None:
        self._clock_messages += 1
        if self._clock_messages > _MOST_CLOCK_MESSAGES:
            self._events.warn("the script read the clock too often to record; a resume may repeat calls built on it")
        else:
            self._setup.journal.append(ClockRead(clock.readings), clock.turn)

    async def _ask(self, ask: m.Ask) -> None:
        text = self._charge_log(ask.text + (ask.schema or "").encode())
        # Stored runs depend on this exact recipe, and runner_image/offers.ts repeats it.
        content = f"ask-{hashlib.sha256(text.encode()).hexdigest()[:32]}"
        if refusal := self._admit(ask, reused=self._replayer.will_reuse(content)):
            self._replayer.refuse(ask.id, refusal, counted=False)
            return
        ticket = self._replayer.open(ask.id, content)
        try:
            fields: dict[str, Any] = {"text": ask.text.decode(), "schema": ask.schema and json.loads(ask.schema)}
        except ValueError:
            raise m.violation("the schema of its question is not JSON") from None
        if not self._setup.journal.can_suspend:
            self._replayer.answer(ticket, await self._made_up_answer(**fields))
            return
        self._questions.ask(
            ticket.key, ask.timeout_ms, lambda given: self._replayer.answer(ticket, given or "null"), **fields
        )

    async def _made_up_answer(self, text: str, schema: Any) -> str:
        await self._session.wait_for_room()
        self._events.warn("a dry run asks nobody, and makes up the answers to ask()")
        return json.dumps(await self._dispatcher.provider.make_up_answer(text, schema))

    async def _load(self, load: m.Load) -> None:
        await self._session.wait_for_room()
        name = ("path:" if load.by_path else "name:") + load.target.decode()
        answer: m.Answer | None = self._loaded.get(name)
        if answer is None:
            answer = await anyio.to_thread.run_sync(self._read_workflow, load, abandon_on_cancel=True)
            if self._setup.journal.can_suspend and isinstance(answer, str):
                answer = self._keep_loaded(name, answer)
        if self._workspace is not None and self._setup.journal.history.loads.get(name, set()) - {str(answer).encode()}:
            self._workspace.files.grounds.has_edited_workflows = True
        self._replayer.answer(self._replayer.open(load.id, f"load-{zlib.crc32(load.target)}"), answer)

    def _keep_loaded(self, name: str, script_json: str) -> m.Answer:
        """Stores a saved workflow, so that the attempt goes on with the same script on any host."""
        most = self._limits.max_queued_bytes
        if sum(map(len, self._loaded.values())) + len(script_json) > most:
            return values.too_large(
                "workflow(): the size of all the workflows that were read", "max_queued_bytes", most
            )
        self._loaded[name] = script_json
        self._setup.journal.append(WorkflowLoaded(name), body=script_json)
        return script_json

    def _read_workflow(self, load: m.Load) -> m.Answer:
        find, target = workflows.find_by_path if load.by_path else workflows.find_by_name, load.target.decode()
        try:
            project = self._setup.project
            if project is None:
                raise invalid("the run's scope has no project")
            path = find(project, target, self._setup.spec.plan.filename, confined=self._setup.is_a_tenants)
            return json.dumps([path.name, workflows.read_script(path, self._limits.max_script_bytes)])
        except WorkflowError as error:
            # The cause may name the host's folders, and the other workflows in them.
            cause = (
                f"there is no workflow {clip(target, 200)!r} that can be read" if self._setup.is_a_tenants else error
            )
            return WorkflowError(error.code, f"workflow(): {cause}", limit=error.limit)


def error_text(text: bytes, length: int) -> str:
    return clip(text[: 4 * length].decode(errors="ignore"), length)
