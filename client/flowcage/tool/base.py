"""The base class of tools, and the form of their results."""

import json
import re
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from flowcage.seam.errors import ErrorCode, WorkflowError, misconfigured
from flowcage.seam.text import clip, well_formed
from flowcage.tool.arguments import checked_arguments

OnProgress = Callable[[str], Awaitable[object]]
ERROR_LENGTH = 4000
# The least room for a whole answer, whose fixed words need some. A lower max_result_chars cuts only the value.
LEAST_ROOM = 1000
# Model APIs allow 64 characters, and a companion's suffix takes 7.
_NAME = re.compile(r"[A-Za-z0-9_-]{1,57}")


@dataclass(frozen=True)
class ToolResult:
    text: str
    """What to show the model."""
    data: dict[str, Any]
    """The same facts as JSON, and no others, since some clients show a model this instead of the text."""
    is_error: bool = False
    value: Any = field(default=None, repr=False)
    """A completed run's whole value, however little of it the model is shown."""


class Tool(ABC):
    name: str
    description: str
    input_schema: dict[str, Any]
    usage_policy: str = ""
    """A section for the parent's system prompt, on when to use the tool."""
    companions: tuple["Tool", ...] = ()
    """Tools that the description mentions. Offer them together with this one."""
    read_only: bool = False
    max_result_chars: int | None = None
    """The longest answer that it gives, if the host has chosen that."""

    def title(self, arguments: Mapping[str, Any] | str) -> str:
        """Give one line for a client to show for a call. The arguments may be incomplete or invalid."""
        return self.name

    async def call(
        self, arguments: Mapping[str, Any] | str, *, parent: Any = None, on_progress: OnProgress | None = None
    ) -> ToolResult:
        """Answer one call by a model, whose `arguments` are an object or its JSON text.

        A failure is a result with `is_error`, never an exception. Cancelling the calling task cancels the run that
        the call waits for, unless that runs in the background. `parent` reaches providers as `AgentRequest.parent`.
        """
        try:
            result = await self._answer(self._checked(arguments), parent, on_progress)
        except WorkflowError as error:
            text = f"{error.code}: {well_formed(clip(error.message, ERROR_LENGTH))}\n{advice(error.code)}".rstrip()
            result = ToolResult(text, {"errorCode": error.code.value, "notes": [text]}, is_error=True)
        if result.is_error and self.max_result_chars:
            return _shortened(result, max(self.max_result_chars, LEAST_ROOM))
        return result

    def _checked(self, arguments: Mapping[str, Any] | str) -> dict[str, Any]:
        return checked_arguments(arguments, self.input_schema)

    @abstractmethod
    async def _answer(self, arguments: dict[str, Any], parent: Any, on_progress: OnProgress | None) -> ToolResult:
        """Answer a call whose `arguments` fit `input_schema`. A `WorkflowError` becomes a tool error."""


def _shortened(error: ToolResult, room: int) -> ToolResult:
    """Cut an error's longest notes until it fits in `room`. Its text is those notes, joined."""

    def within(length: int) -> ToolResult:
        notes = [clip(note, length) for note in error.data["notes"]]
        return replace(error, text="\n".join(notes), data=error.data | {"notes": notes})

    if size_of(error) <= room:
        return error
    lengths = range(1, room)
    return within(lengths[max(0, bisect_right(lengths, room, key=lambda length: size_of(within(length))) - 1)])


def size_of(result: ToolResult) -> int:
    """Measure the longer of a result's two forms. A client counts UTF-16 units, and may escape all but ASCII."""
    return max(len(result.text.encode("utf-16-le", "replace")) // 2, len(json.dumps(result.data)))


def advice(code: ErrorCode | None) -> str:
    """Tell a model what to do about an error, whose own message is written for a person."""
    match code:
        case ErrorCode.SCRIPT_PARSE | ErrorCode.META_INVALID:
            return "Correct this and call again."
        case ErrorCode.UNSUPPORTED_OPTION:
            return "Use only the options in this tool's description: a script cannot change the tool's dialect."
        case (
            ErrorCode.SANDBOX_UNAVAILABLE
            | ErrorCode.PROVIDER_AUTH
            | ErrorCode.QUOTA_EXHAUSTED
            | ErrorCode.CONFIG_INVALID
            | ErrorCode.STORE_FAILED
        ):
            return "This is a problem of the host, and no change to the call will help. Tell the user."
        case ErrorCode.AGENT_CAP | ErrorCode.BUDGET_EXCEEDED | ErrorCode.COST_LIMIT:
            return "Only the user can raise this limit. Do not start more runs to get around it without asking."
        case _:
            return ""


def checked_name(name: str) -> str:
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise misconfigured(f"a tool's name must be 1 to 57 ASCII letters, digits, '_' or '-', not {name!r}")
    return name


def with_companions(tools: Iterable[Tool]) -> dict[str, Tool]:
    """Collect the tools that an adapter must offer, companions included, by name."""
    named: dict[str, Tool] = {}
    for tool in tools:
        for offered in (tool, *tool.companions):
            if named.setdefault(offered.name, offered) is not offered:
                raise misconfigured(f"two tools are named {offered.name!r}; give one of them another name=")
    return named
