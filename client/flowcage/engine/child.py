"""One child, from the moment it has a slot until it is disposed."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Any

from flowcage.engine.books import Books
from flowcage.engine.calls import Call
from flowcage.engine.replies import Replies
from flowcage.schemas.replies import violations
from flowcage.seam import values
from flowcage.seam.agents import AgentFailed, AgentReply, AgentRequest, Child, Provider, Usage
from flowcage.seam.errors import ErrorCode, WorkflowError, describe, invalid, unwrap
from flowcage.seam.events import Outcome
from flowcage.seam.limits import Limits
from flowcage.seam.results import ChildFailure
from flowcage.seam.text import LONG_TEXT, clip, well_formed

# Every later child would fail in the same way, so the script is not asked.
_STOPS_THE_RUN = (ErrorCode.PROVIDER_AUTH, ErrorCode.QUOTA_EXHAUSTED)
_NOT_THE_CHILDS = (KeyboardInterrupt, SystemExit, GeneratorExit)
_TEXT_KEPT = 4000


@dataclass(frozen=True)
class Surroundings:
    """What all the children of one run share."""

    provider: Provider
    parent: Any
    limits: Limits
    budget: int | None
    books: Books
    replies: Replies
    stop_run: Callable[[WorkflowError], None]
    long_reply: asyncio.Lock = field(default_factory=asyncio.Lock)
    """As JSON a reply can be three times its size, so only one long one at a time is encoded and not yet sent."""


class LiveChild:
    """It *ends* once, with an outcome. It is *released* once, when disposed: then the script gets its answer.

    A plain asyncio task, not one of a task group, because a provider that ignores cancellation must be left behind.
    """

    def __init__(self, call: Call, run: Surroundings, on_release: Callable[["LiveChild"], None]) -> None:
        self.call = call
        self._run = run
        self._on_release = on_release
        self._child: Child | None = None
        self._id: str | None = None
        self._usage: Usage | None = None
        self._answer: str | WorkflowError | None = None
        self.ended = False
        self._released = False
        self._has_long_reply = False
        self._timer: asyncio.TimerHandle | None = None
        self.task = asyncio.create_task(self._live())

    def abort(self) -> None:
        """The run has settled."""
        if self._end("cancelled", None):
            self.task.cancel()

    async def _live(self) -> None:
        run = self._run
        try:
            if not run.replies.flowing:
                await run.replies.wait_until_flowing()
            if run.budget is not None and run.books.output_tokens >= run.budget:
                spent = f"{run.books.output_tokens} of {run.budget} output tokens"
                self._end("failed", WorkflowError(ErrorCode.BUDGET_EXCEEDED, f"the budget is spent ({spent})"))
                return
            if run.limits.agent_timeout_ms is not None:
                self._set_timer(run.limits.agent_timeout_ms, self._time_out)
            request = self._request()
            provider: Any = run.provider
            if hasattr(provider, "open"):
                await self._serve(provider.open(request))
            else:
                await self._converse(f"{request.run_id}-{request.seq}", lambda: provider(request))
        except _NOT_THE_CHILDS:
            raise
        except BaseException as error:
            if not self.ended:
                self._fail(error)
            elif not isinstance(error, asyncio.CancelledError):
                run.books.warn(f"disposing of the child for {self.call.label!r} failed: {describe(error)}")
        finally:
            self._release()

    def _request(self) -> AgentRequest:
        call, books = self.call, self._run.books
        options = call.options | {"schema": self._schema()}
        identity: dict[str, Any] = {"label": call.label, "phase": call.phase, "run_id": books.info.id, "seq": call.seq}
        return AgentRequest(prompt=call.prompt, parent=self._run.parent, warn=books.warn, **identity, **options)

    def _schema(self) -> Any:
        # Parsed anew for each use, since a provider may change the copy that it is given.
        return json.loads(self.call.options["schema"]) if "schema" in self.call.options else None

    async def _serve(self, lifecycle: AbstractAsyncContextManager[Child]) -> None:
        async with lifecycle as self._child:
            await self._converse(well_formed(str(self._child.id)), self._child.reply)
            self._set_timer(self._run.limits.dispose_grace_ms, self._give_up)

    async def _converse(self, child_id: str, reply: Callable[[], Awaitable[AgentReply]]) -> None:
        try:
            if not self.ended:
                self._id = child_id
                self._run.books.ran += 1
                self.call.announce_start(self._run.books, child_id)
            if self.ended:
                # A listener cancelled the run. Take that cancellation now, or it would interrupt the disposal.
                await asyncio.sleep(0)
                return
            answer = await self._accept(await reply())
            if not self.ended:
                self._clear_timer()
                await self._run.replies.commit(self.call, answer, self._usage)
                self._end("completed", answer)
        except _NOT_THE_CHILDS:
            raise
        except BaseException as error:
            if not self.ended:
                self._fail(error)

    async def _accept(self, reply: object) -> str:
        """The reply as JSON text, if the script may have it."""
        if not isinstance(reply, AgentReply):
            raise TypeError(f"a provider must return an AgentReply, not {type(reply).__name__}")
        self._usage = reply.usage
        if len(reply.text) > LONG_TEXT or len(self.call.prompt) > LONG_TEXT:
            await self._wait_to_encode()
        schema = self._schema()
        if schema is None:
            if reply.structured is not None and not reply.text:
                self._run.books.warn(
                    "the provider gave only a structured value to a call with no schema, which gets text"
                )
            return values.encode(reply.text, self._run.limits, "the reply")
        if reply.structured is None:
            raise AgentFailed("it gave no structured value", kind="invalid_output", raw_text=reply.text)
        text = values.encode(reply.structured, self._run.limits, "the reply")
        if faults := await violations(schema, reply.structured):
            raise AgentFailed(f"it breaks the schema: {'; '.join(faults)}", kind="invalid_output", raw_text=text)
        return text

    async def _wait_to_encode(self) -> None:
        if self.ended:
            raise asyncio.CancelledError
        # The child has answered, so this wait does not count against agent_timeout_ms.
        self._clear_timer()
        await self._run.long_reply.acquire()
        self._has_long_reply = True
        await self._run.replies.wait_until_flowing()

    def _fail(self, raised: BaseException) -> None:
        error = unwrap(raised)
        code = error.code if isinstance(error, WorkflowError) else None
        if isinstance(error, AgentFailed):
            self._usage = error.usage or self._usage
            self._end("failed", "null", self._failure(error))
            return
        if code not in (*_STOPS_THE_RUN, ErrorCode.SIZE_LIMIT):
            code = ErrorCode.AGENT_START if self._id is None else ErrorCode.AGENT_RESULT
        what = "could not start" if self._id is None else "failed"
        message = well_formed(clip(f"agent {self.call.label!r} {what}: {describe(error)}", _TEXT_KEPT))
        fatal = WorkflowError(code or ErrorCode.AGENT_RESULT, message)
        self._end("failed", fatal, self._failure(AgentFailed(describe(error))))
        if code in _STOPS_THE_RUN:
            self._run.stop_run(fatal)

    def _failure(self, error: AgentFailed) -> ChildFailure:
        return ChildFailure(
            seq=self.call.seq,
            label=self.call.label,
            kind=error.kind,
            reason=well_formed(clip(error.reason, _TEXT_KEPT)),
            raw_text=error.raw_text and well_formed(clip(error.raw_text, _TEXT_KEPT)),
        )

    def _time_out(self) -> None:
        limits = self._run.limits
        self._fail(AgentFailed(f"it gave no reply within agent_timeout_ms ({limits.agent_timeout_ms})", kind="timeout"))
        self.task.cancel()
        self._set_timer(limits.dispose_grace_ms, self._give_up)

    def _end(self, outcome: Outcome, answer: str | WorkflowError | None, failure: ChildFailure | None = None) -> bool:
        if self.ended:
            return False
        self.ended, self._answer = True, answer
        self._clear_timer()
        run = self._run
        partial = getattr(self._child, "usage", None)
        usage = self._usage or (partial if isinstance(partial, Usage) else None)
        if usage is not None:
            run.books.add_usage(usage)
        if failure is not None:
            run.books.add_failure(failure)
        if outcome != "completed" and (failure is not None or self._id is not None):
            run.replies.record_loss(self.call, failure, usage)
        if self._id is not None:
            self.call.announce_end(run.books, self._id, outcome, failure, usage)
        if outcome == "completed" and usage is None and run.budget is not None:
            message = "the run has a budget, but its provider reports no usage; drop the budget or report usage"
            run.stop_run(invalid(message))
        return True

    def _give_up(self) -> None:
        grace = self._run.limits.dispose_grace_ms
        self._run.books.warn(f"the child for {self.call.label!r} was not disposed within dispose_grace_ms ({grace})")
        self.task.cancel()
        self._release()

    def _release(self) -> None:
        self._clear_timer()
        if self._released:
            return
        self._released = True
        if self._answer is not None:
            self._run.replies.send(self.call.id, self.call.key, self._answer)
        self._answer = None
        if self._has_long_reply:
            self._run.long_reply.release()
        self._on_release(self)

    def _set_timer(self, milliseconds: int, action: Callable[[], None]) -> None:
        self._clear_timer()
        if not self._released:
            self._timer = asyncio.get_running_loop().call_later(milliseconds / 1000, action)

    def _clear_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
