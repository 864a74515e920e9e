"""A child's tools: how a Python function becomes one, and how the model's calls are approved, run and recorded."""

import asyncio
import json
import re
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, count
from typing import TYPE_CHECKING, Any, cast

import pydantic_ai
from pydantic import PydanticUserError, ValidationError
from pydantic_ai.messages import ToolCallPart, ToolReturnPart
from pydantic_ai.tools import ToolDefinition
from pydantic_core import to_json

from flowcage.models import responses
from flowcage.providers.capture import CAPTURE_TOOL
from flowcage.providers.heartbeat import busy
from flowcage.providers.model.transcript import TurnLog, fingerprint
from flowcage.seam.agents import AgentRequest, running_request
from flowcage.seam.errors import ErrorCode, WorkflowError, describe, misconfigured
from flowcage.seam.keys import Redactor
from flowcage.seam.text import faults_text, one_line, well_formed
from flowcage.seam.turns import Turn
from flowcage.seam.values import decode

if TYPE_CHECKING:
    from pydantic_ai._function_schema import FunctionSchema

MAX_TOOL_OUTPUT = 50_000
OUTCOME_UNKNOWN = (
    "This call was interrupted, and its outcome is unknown: it may have taken effect in whole, in part or not at all. "
    "Check before you rely on it. If you make it again, give exactly the same arguments."
)
_WORKSPACE_GONE = (ErrorCode.SANDBOX_DIED, ErrorCode.SANDBOX_UNAVAILABLE)
_PORTABLE_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")


class ToolError(Exception):
    """A failure that the model caused and can correct. It is shown the message."""


@dataclass(frozen=True)
class ChildTool:
    definition: ToolDefinition
    run: Callable[[dict[str, Any]], Awaitable[str]]
    server: str | None = None
    """The MCP server that offers it."""
    listed_name: str | None = None
    """Its name there, which the model's name for it may differ from."""
    aliases: Mapping[str, Mapping[str, str | None]] = field(default_factory=dict)
    """Other names by which a model may call it, each with the arguments to rename, or with `None` to drop."""
    needs_approval: bool = False
    is_built_in: bool = False
    """Whether it is the shell or a file tool."""


def function_tool(function: Callable[..., Any]) -> ChildTool:
    """Makes a tool of `function`. The schema comes from its type hints, and the descriptions from its docstring."""
    if not _PORTABLE_NAME.fullmatch(getattr(function, "__name__", "")):
        raise misconfigured(f"the tool {function!r} needs a name of at most 64 ASCII characters: define it with def")
    try:
        described = pydantic_ai.Tool(function, takes_ctx=False)
    except (pydantic_ai.UserError, PydanticUserError, NameError) as error:
        reason = describe(error).partition("\n")[0]
        raise misconfigured(f"the tool {function.__name__} needs parameters of JSON types ({reason})") from None
    return _tool(described.tool_def, described.function_schema)


_built_in: dict[str, tuple[ToolDefinition, "FunctionSchema"]] = {}


def built_in_tool(function: Callable[..., Any]) -> ChildTool:
    """Each child has functions of its own, whose schemas are the same and take milliseconds to make."""
    if function.__name__ not in _built_in:
        described = pydantic_ai.Tool(function, takes_ctx=False)
        # Without the function, which would keep this child's workspace in memory.
        _built_in[function.__name__] = described.tool_def, replace(described.function_schema, function=print)
    definition, signature = _built_in[function.__name__]
    return replace(_tool(definition, replace(signature, function=function)), is_built_in=True)


def _tool(definition: ToolDefinition, signature: "FunctionSchema") -> ChildTool:
    async def run(arguments: dict[str, Any]) -> str:
        try:
            checked = signature.validator.validate_json(to_json(arguments))
        except ValidationError as error:
            raise ToolError(f"invalid arguments: {faults_text(error.errors())}") from None
        # The second argument is an agent's context, which a function with `takes_ctx=False` never sees.
        result = await signature.call(checked, cast(Any, None))
        return result if isinstance(result, str) else to_json(result, fallback=str).decode()

    return ChildTool(definition, run)


def by_name(tools: Sequence[ChildTool]) -> dict[str, ChildTool]:
    """Gives each tool a unique name. The host cannot rename an MCP tool, so that gets its server's name in front."""
    uses = Counter([CAPTURE_TOOL, *(tool.definition.name for tool in tools)])
    named: dict[str, ChildTool] = {}
    for tool in tools:
        name = tool.definition.name
        if tool.server is not None and uses[name] > 1:
            longer = portable_name(f"{tool.server[:24]}__{name}")
            numbered = (f"{longer[:58]}_{number}" for number in count(2))
            name = next(free for free in chain([longer], numbered) if free not in uses and free not in named)
        elif name in named or name == CAPTURE_TOOL:
            raise misconfigured(f"the tool name {name} is already taken: rename that tool, or leave it out")
        named[name] = replace(tool, definition=replace(tool.definition, name=name))
    return named


def portable_name(name: str) -> str:
    """Makes an MCP name fit the model APIs, which allow no dots and at most 64 characters."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)[:64]


def _renamed(arguments: dict[str, Any], names: Mapping[str, str | None]) -> dict[str, Any]:
    renamed = {names.get(name, name): value for name, value in arguments.items()}
    return {name: value for name, value in renamed.items() if name is not None}


def _returned(call: ToolCallPart, text: str, *, failed: bool) -> ToolReturnPart:
    outcome: Any = "failed" if failed else "success"
    return ToolReturnPart(well_formed(call.tool_name), well_formed(text), call.tool_call_id, outcome=outcome)


@dataclass(frozen=True)
class ToolCaller:
    """Runs one child's tool calls. If a call fails, the model is told, and the child goes on."""

    request: AgentRequest
    tools: Mapping[str, ChildTool]
    redactor: Redactor
    log: TurnLog
    _finished: Counter[str] = field(default_factory=Counter)

    async def refusals(self, calls: list[ToolCallPart]) -> list[str | None]:
        """Asks a person about all the calls that need approval at once. Gives why each may not run, or `None`."""
        if not any(tool.needs_approval for tool in self.tools.values()):
            return [None] * len(calls)
        for position, call in enumerate(calls):
            if self.log.is_repeated(position) and self._must_ask(call, position):
                await self.log.end_check(f"its tool {one_line(call.tool_name, 80)} needs approval")
        return await asyncio.gather(*(self._refusal(call, position) for position, call in enumerate(calls)))

    async def call(self, call: ToolCallPart, position: int, refusal: str | None) -> ToolReturnPart:
        """Runs a call, or gives its stored result.

        A call that was cut off runs again only if nothing is left of it. Otherwise the model must decide.
        """
        digest = self._digest_of(call)
        if earlier := self.log.found("tool_result", position):
            self._finished[digest] += not earlier.state["unknown"]
            return _returned(call, earlier.text, failed=earlier.failed)
        if (begun := self.log.found("tool_call", position)) and not self._is_undone(call, begun):
            return await self.record_result(_returned(call, OUTCOME_UNKNOWN, failed=True), position, unknown=True)
        if refusal:
            self._finished[digest] += 1
            return await self.record_result(self.result(call, refusal, failed=True), position, tool="host")
        await self.log.before_running(position)
        # A tool that a drain's deadline cut off would have an unknown outcome, so a drain starts none.
        async with self.request.report.between_turns():
            pass
        await self.record_call(call, position)
        # An interrupted call is not counted, so the model's second try at it gets the same key.
        key = f"{self.request.key}-{digest}-{self._finished[digest]}"
        outer = running_request.set(replace(self.request, tool_call_key=key))
        result = None
        try:
            result = await self._run(call)
        finally:
            running_request.reset(outer, release=result is not None)
        self._finished[digest] += 1
        return await self.record_result(result, position, tool=self._kind_of(call))

    def _is_undone(self, call: ToolCallPart, begun: Turn) -> bool:
        only_reads = self.request.workspace is None and self.request.isolation is None
        return self._kind_of(call) in ("built-in", "approved") and (only_reads or begun.reached == "workspace")

    def _kind_of(self, call: ToolCallPart) -> str | None:
        """It decides whether a check may repeat the call."""
        tool = self._tool_for(call)
        if tool is None:
            return None
        return "host" if not tool.is_built_in else "approved" if tool.needs_approval else "built-in"

    async def record_call(self, call: ToolCallPart, position: int) -> None:
        arguments, about = responses.arguments_text(call), {"tool": self._kind_of(call)}
        await self.log.add(
            "tool_call", position, arguments, about=about, tool=call.tool_name, call_id=call.tool_call_id
        )

    async def record_result(self, result: ToolReturnPart, position: int, **about: Any) -> ToolReturnPart:
        fields = {"tool": result.tool_name, "call_id": result.tool_call_id, "failed": result.outcome == "failed"}
        await self.log.add("tool_result", position, str(result.content), about=about, **fields)
        return result

    def _digest_of(self, call: ToolCallPart) -> str:
        """A digest of the tool and its arguments, however the model spaces or orders them."""
        written = self.redactor.text(well_formed(responses.arguments_text(call)))
        try:
            return fingerprint(well_formed(call.tool_name), json.loads(written))[:16]
        except (ValueError, RecursionError):
            return ""

    def _tool_for(self, call: ToolCallPart) -> ChildTool | None:
        by_alias = (tool for tool in self.tools.values() if call.tool_name in tool.aliases)
        return self.tools.get(call.tool_name) or next(by_alias, None)

    def _must_ask(self, call: ToolCallPart, position: int) -> bool:
        """A check repeats an approved read or edit. What a command does depends on files, which have changed."""
        tool = self._tool_for(call)
        if tool is None or not tool.needs_approval:
            return False
        return tool.definition.name == "shell" or not self.log.was_approved(position)

    async def _refusal(self, call: ToolCallPart, position: int) -> str | None:
        is_past = self.log.found("tool_call", position) or self.log.found("tool_result", position)
        tool = self._tool_for(call)
        if is_past or tool is None or not self._must_ask(call, position):
            return None
        try:
            arguments = self.redactor.json(self._arguments(call, tool))
        except ToolError as error:
            return str(error)
        with self.request.report.waiting():
            self.request.report.activity(f"waiting for approval of {tool.definition.name}")
            approval = await self.request.approve(tool.definition.name, arguments, self.log.call_id(position))
        if approval.granted:
            return None
        return "The user refused this call, so it was not made." + (approval.reason and f" Why: {approval.reason}")

    async def _run(self, call: ToolCallPart) -> ToolReturnPart:
        tool = self._tool_for(call)
        if tool is None:
            known = ", ".join(self.tools) or "none"
            return self.result(call, f"there is no tool {call.tool_name}; the tools are: {known}", failed=True)
        written = well_formed(responses.arguments_text(call))
        try:
            with busy(self.request, f"{call.tool_name} {one_line(self.redactor.text(written), 100)}"):
                return self.result(call, await tool.run(self._arguments(call, tool)), failed=False)
        except ToolError as error:
            return self.result(call, str(error), failed=True)
        except Exception as error:
            # No further turn can do anything in a workspace that is gone, or that git cannot list.
            has_files = self.request.workspace or tool.is_built_in
            if has_files and isinstance(error, WorkflowError) and error.code in _WORKSPACE_GONE:
                raise
            self.request.warn(f"the tool {call.tool_name} raised {type(error).__name__}, and the model was told so")
            return self.result(call, describe(error), failed=True)

    def result(self, call: ToolCallPart, text: str, *, failed: bool) -> ToolReturnPart:
        text = self.redactor.text(text)
        if len(text) > MAX_TOOL_OUTPUT:
            text = f"{text[:MAX_TOOL_OUTPUT]}\n[cut: {len(text) - MAX_TOOL_OUTPUT} more characters]"
        return _returned(call, text, failed=failed)

    def _arguments(self, call: ToolCallPart, tool: ChildTool) -> dict[str, Any]:
        written = well_formed(responses.arguments_text(call))
        try:
            arguments = decode(written.encode(), self.request.limits, "the arguments")
        except (ValueError, WorkflowError) as error:
            raise ToolError(f"the arguments are not JSON: {error}") from None
        if not isinstance(arguments, dict):
            raise ToolError("the arguments must be a JSON object")
        return _renamed(arguments, tool.aliases.get(call.tool_name, {}))
