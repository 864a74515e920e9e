"""One call of `tools.NAME()`: check the arguments, wait for a person, run the tool once, and keep its result.

The call and its result are turns of the call's transcript. The store flushes those at once, and a later attempt reads
them, so it knows of a tool that has finished even if the script never got the result.
"""

import asyncio
import json
import secrets
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from pydantic_core import to_jsonable_python

from flowcage.engine.run.replies import ToolFailed
from flowcage.engine.run.setup import ToolCalls
from flowcage.engine.tools.catalog import Catalog
from flowcage.seam import values
from flowcage.seam.agents import AgentFailed, AgentReply, AgentRequest, running_request
from flowcage.seam.errors import ErrorCode, WorkflowError, describe, invalid
from flowcage.seam.keys import REDACTED, Redactor
from flowcage.seam.text import clip, encodable
from flowcage.seam.tool_definitions import BadArguments, Invocation, ToolDefinition
from flowcage.seam.tools import ScriptTool
from flowcage.seam.turns import Turn

_ERROR_LENGTH = 4000


class ToolProvider(ToolCalls):
    def __init__(self, tools: Sequence[ScriptTool]) -> None:
        self._servers = [tool.server for tool in tools if tool.server is not None]
        self._catalog = Catalog(tools)
        self._running: dict[asyncio.Task[Any], str] = {}
        """The tools that have begun, with their names. They may outlast their calls: see `finish`."""

    async def __call__(self, request: AgentRequest) -> AgentReply:
        try:
            return AgentReply(structured=await self._answer(request))
        except BadArguments as error:
            raise invalid(f"invalid arguments: {self._redactor.error(str(error))}") from None
        except Exception as error:
            raise self._redacted(error) from None

    async def finish(self, seconds: float | None) -> list[str]:
        running = dict(self._running)
        if not running:
            return []
        try:
            await asyncio.wait(running, timeout=seconds)
        finally:
            cut_off = [name for task, name in running.items() if task.cancel()]
        late = [name for task, name in running.items() if task.done() and not task.cancelled()]
        return [
            *(f"tools.{name}() was cut off when the run stopped, and may have taken effect" for name in cut_off),
            *(f"tools.{name}() had begun when the run stopped, and was left to finish" for name in late),
        ]

    async def close(self) -> None:
        await self._catalog.close()

    async def _answer(self, request: AgentRequest) -> Any:
        earlier = await request.transcript.earlier()
        if earlier and earlier[-1].kind == "tool_result" and earlier[-1].state is not None:
            return _stored_result(request, earlier[-1])
        tool = self._catalog.find(request.tool or "")
        definition = await self._catalog.define(tool)
        arguments = _read_arguments(request)
        invocation = await definition.bind(arguments)
        if self.agents.is_dry_run:
            return await self._make_up_result(request, definition)

        # Its state names the question. So an answer holds while these turns count, and `redo` asks again.
        start = earlier[0] if earlier else Turn(kind="start", state=secrets.token_hex(8) if tool.approve else None)
        unstored = [] if earlier else [start]
        # A question that was once asked stands, even if this engine lists the tool without `approve`.
        if tool.approve or start.state:
            if unstored:
                await request.transcript.add(unstored.pop())
            await _wait_for_approval(request, tool, arguments, start.state or "")
        # A drain starts no tool, since its deadline might cut that off.
        async with request.report.between_turns():
            pass
        if earlier and earlier[-1].kind == "tool_call":
            request.warn(f"tools.{tool.name}() was interrupted earlier, so it is called again with the same key")
        # The arguments are stored already, as the call's prompt.
        await request.transcript.add_all([*unstored, Turn(kind="tool_call", tool=tool.name)], with_files=False)
        return await self._run_to_its_end(request, tool, invocation)

    async def _run_to_its_end(self, request: AgentRequest, tool: ScriptTool, invocation: Invocation) -> Any:
        """In a task of its own, which goes on if the run stops. A person who stops this one call cancels it."""
        task = asyncio.create_task(self._run(request, tool, invocation))
        self._running[task] = tool.name
        task.add_done_callback(self._forget)
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            if not request.report.is_run_over:
                task.cancel()
            raise

    def _forget(self, task: asyncio.Task[Any]) -> None:
        del self._running[task]
        # Nobody else reads the error of a tool that outlasted its call.
        if not task.cancelled():
            task.exception()

    async def _run(self, request: AgentRequest, tool: ScriptTool, invocation: Invocation) -> Any:
        try:
            async with asyncio.timeout(tool.timeout_seconds) as timeout:
                result = await _with_its_request(request, invocation)
        except (Exception, SystemExit) as error:
            if timeout.expired():
                raise ToolFailed(
                    f"it did not return within its timeout_seconds ({tool.timeout_seconds:g}), and may yet take effect"
                ) from None
            failure = self._redacted(error)
            await request.transcript.add(Turn(kind="tool_result", tool=tool.name, text=str(failure), failed=True))
            raise failure from None

        # A `state` marks a tool that has finished, and says whether the script can have its result.
        try:
            result, text = self._for_the_script(request, result)
            turn = Turn(kind="tool_result", tool=tool.name, text=text, state={})
        except Exception as error:
            limit = error.limit if isinstance(error, WorkflowError) else None
            text = clip(self._redactor.error(describe(error)), _ERROR_LENGTH // 2)
            turn = Turn(kind="tool_result", tool=tool.name, text=text, failed=True, state={"limit": limit})
        await request.transcript.add(turn)
        return _stored_result(request, turn) if turn.failed else result

    def _for_the_script(self, request: AgentRequest, result: Any) -> tuple[Any, str]:
        """The result as plain JSON with no keys in it, and as text."""
        plain = to_jsonable_python(result)
        text = values.encode(plain, request.limits, "the result", exact=True)
        if self._redactor.has_keys and (redacted := self._redactor.json(plain)) != plain:
            request.warn(f"a tool's result held the value of a key, and has {REDACTED} in its place")
            return redacted, values.encode(redacted, request.limits, "the result")
        return plain, text

    async def _make_up_result(self, request: AgentRequest, definition: ToolDefinition) -> Any:
        request.warn("a dry run calls no tool and asks for no approval, and makes up the tools' results")
        if definition.output_schema:
            # The sampler puts the schema under the property `it` of another, so its references must lead there.
            moved = json.dumps(definition.output_schema).replace('"$ref": "#', '"$ref": "#/properties/it')
            with suppress(WorkflowError):
                return await self.agents.make_up_answer(request.label + request.prompt, json.loads(moved))
        request.warn(f"{request.label}() gives null in a dry run, since it has no result type to make a value from")
        return None

    @cached_property
    def _redactor(self) -> Redactor:
        return Redactor.for_environment({}).adding(key for server in self._servers for key in server.secrets())

    def _redacted(self, error: BaseException) -> Exception:
        text = clip(self._redactor.error(describe(error)), _ERROR_LENGTH)
        if isinstance(error, AgentFailed):
            return AgentFailed(self._redactor.error(error.reason), kind=error.kind, usage=error.usage)
        if isinstance(error, ToolFailed):
            return error
        if isinstance(error, WorkflowError):
            return WorkflowError(error.code, text, limit=error.limit, retry_after=error.retry_after)
        return WorkflowError(ErrorCode.AGENT_RESULT, text)


async def _with_its_request(request: AgentRequest, invocation: Invocation) -> Any:
    """A plain function cannot be cancelled, and may need its key after its call has ended."""
    outer, has_returned = running_request.set(request), False
    try:
        result = await invocation()
        has_returned = True
        return result
    finally:
        running_request.reset(outer, release=has_returned)


def _read_arguments(request: AgentRequest) -> dict[str, Any]:
    try:
        arguments = values.decode(request.prompt.encode(), request.limits, "the arguments")
    except ValueError:
        arguments = None
    if not isinstance(arguments, dict):
        raise BadArguments("they must be one JSON object")
    # Half an emoji, as from a script's `slice`, could be neither validated nor sent on.
    well_formed: dict[str, Any] = encodable(arguments) if "\\u" in request.prompt else arguments
    return well_formed


async def _wait_for_approval(request: AgentRequest, tool: ScriptTool, arguments: Any, question_key: str) -> None:
    request.report.activity("waiting for approval")
    approval = await request.approve(tool.name, arguments, question_key)
    if not approval.granted:
        refused = f"a person refused the call (only --redo {request.seq} asks again)"
        raise ToolFailed(refused + (approval.reason and f": {approval.reason}"))
    request.report.activity("approved")


def _stored_result(request: AgentRequest, turn: Turn) -> Any:
    if not turn.failed:
        return json.loads(turn.text)
    limit = turn.state["limit"]
    # A serializer's words may name the host's classes, which a tenant is not told.
    why = turn.text if limit or request.confined_to is None else "it is not plain JSON"
    raise ToolFailed(
        f"it has run, but the script cannot have its result ({why}). A resume does not call it again, unless "
        "--redo names this call",
        limit=limit,
    )
