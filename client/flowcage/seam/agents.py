"""What a provider is given, and what it gives back."""

import hashlib
import logging
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager, nullcontext
from dataclasses import field
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import ConfigDict, Field, SkipValidation
from pydantic.dataclasses import dataclass

from flowcage.seam.context_variables import ReleasingVar
from flowcage.seam.errors import WorkflowError, invalid
from flowcage.seam.limits import Limits
from flowcage.seam.model import Frozen
from flowcage.seam.questions import Approval
from flowcage.seam.spending import Meter
from flowcage.seam.spending import Usage as Usage
from flowcage.seam.turns import Transcript
from flowcage.seam.workspace import WorkspaceView

Effort = Literal["low", "medium", "high", "xhigh", "max"]
FailureKind = Literal["error", "timeout", "rate_limit", "refusal", "token_limit", "turn_limit", "invalid_output"]


@dataclass(frozen=True, config=ConfigDict(extra="forbid", defer_build=True))
class AgentType:
    prompt: str
    """The child's system prompt. May be empty."""
    model: str | None = None
    """Used when the call names no model."""
    tools: tuple[str, ...] | None = None
    """The only tools that the child may have. `None` is all of the provider's."""
    disallowed_tools: tuple[str, ...] = ()
    isolation: Literal["worktree"] | None = None
    max_turns: Annotated[int, Field(ge=1)] | None = None
    """Lowers the provider's own limit, and never raises it."""
    effort: Effort | None = None
    """Used when the call names none."""
    provider: str | None = None
    """The name of another of the engine's providers, which then serves this type. No file of a project can set it."""

    def digest(self) -> str:
        """Stored replies depend on this recipe. A field that is added later must count only if it is set."""
        given = {name: value for name, value in vars(self).items() if value not in (None, "", ()) or name == "tools"}
        return hashlib.sha256(ascii(sorted(given.items())).encode()).hexdigest()[:32]


def _log_warning(message: str) -> None:
    logging.getLogger("flowcage").warning("%s", message)


def nobody_to_approve(tool: str) -> WorkflowError:
    return invalid(
        f"the tool {tool!r} needs a person's approval, which only a stored run can wait for: give it a store"
    )


async def _nobody_to_ask(tool: str, arguments: Any, call_key: str) -> Approval:
    raise nobody_to_approve(tool)


class Reporter:
    """What a child tells its run, from its start until it is disposed. Call it on the event loop.

    This base does nothing, so a provider also works on a request that was made by hand.
    """

    def usage(self, total: Usage) -> None:
        """All that the child has used so far. A later total replaces it, as does that of its reply or failure."""

    def model(self, name: str) -> None:
        """The model that is answering. A child that settles its requests with the meter need not call it."""

    def activity(self, text: str = "") -> None:
        """A sign of life, which `stallMs` waits for. `text`, if any, says what the child is doing now."""

    def waiting(self) -> AbstractContextManager[None]:
        """Time in this block is not the child's own, so no timeout counts it."""
        return nullcontext()

    def between_turns(self) -> AbstractAsyncContextManager[None]:
        """Marks a point at which the child's transcript holds all that it has done.

        A drain puts the child aside here: it is then cancelled in this block, and later goes on from its turns.
        """
        return nullcontext()

    @property
    def is_run_over(self) -> bool:
        """Whether the child was cancelled because its whole run is ending or being suspended."""
        return False

    def worktree(self, path: str, branch: str, *, kept: bool = True) -> None:
        """A worktree on the host now exists, or with `kept=False` no longer does."""

    def process(self, pid: int) -> None:
        """The child has started this process on the host, whose memory the engine then measures."""

    def process_killed(self) -> None:
        """That process got a SIGKILL from somebody else. If memory had run out, the engine starts the child again."""

    async def receiving(self, size: int) -> None:
        """Call it after each piece of a reply, with the bytes so far. It waits while there is no memory for more."""

    async def stored(self) -> None:
        """Returns once a kill could no longer lose what was reported."""


# A dataclass, because `schema` is a method of pydantic's BaseModel. With slots it is twice as slow to make.
@dataclass(frozen=True, kw_only=True, config=ConfigDict(arbitrary_types_allowed=True))
class AgentRequest:
    """One `agent()` call. Everything above `parent` was written by the script: it is untrusted."""

    prompt: SkipValidation[str]
    schema: SkipValidation[dict[str, Any] | None] = None
    provider: str | None = None
    model: str | None = None
    label: str = ""
    phase: str | None = None
    effort: Effort | None = None
    agent_type: str | None = None
    isolation: Literal["worktree"] | None = None
    stall_ms: int | None = None
    """The engine enforces it, from the child's calls to `report.activity`."""
    disallowed_tools: tuple[str, ...] = ()
    """A provider must withhold these, or refuse the call."""
    cwd: str | None = None
    """Where the child starts, relative to the project. It has no `..`, but may be a link or be missing."""
    thread: str | None = None
    """Only a provider that `has_threads` gets one. It goes on from `transcript.thread_so_far`."""
    tool: str | None = None
    """For `tools.NAME()`, the name. `prompt` then has the arguments, as JSON."""
    parent: Any = None
    definition: SkipValidation[AgentType | None] = None
    """What `agent_type` stands for, if the host has given that type to this provider."""
    run_id: str = ""
    filename: str | None = None
    """The `filename` with which the run was started. A plugin's script finds its agents by it."""
    confined_to: SkipValidation[tuple[Path, ...] | None] = None
    """In a tenant's run, the only folders in which its agent types may be looked for."""
    seq: int = 0
    key: str = ""
    """Names this call of this run, and is the same in every attempt: deduplicate side effects by it."""
    thread_key: str = ""
    """Likewise for its thread."""
    tool_call_key: str = ""
    """In a tool, names this one call. A second try at an interrupted call has the same key."""
    limits: SkipValidation[Limits] = field(default_factory=Limits, repr=False)
    workspace: SkipValidation[WorkspaceView | None] = field(default=None, repr=False, compare=False)
    report: SkipValidation[Reporter] = field(default_factory=Reporter, repr=False, compare=False)
    meter: SkipValidation[Meter] = field(default_factory=Meter, repr=False, compare=False)
    transcript: SkipValidation[Transcript] = field(default_factory=Transcript, repr=False, compare=False)
    approve: Callable[[str, Any, str], Awaitable[Approval]] = field(default=_nobody_to_ask, repr=False, compare=False)
    """`await approve(tool, arguments, call_key)` waits for a person. Nothing else of the child may be running.

    The run may be suspended meanwhile. The child is then cancelled, and later started again: it goes on from its
    turns, asks the same, and gets the answer.
    """
    warn: Callable[[str], None] = field(default=_log_warning, repr=False, compare=False)
    """Adds a line to the run's warnings. The same line is reported once."""


running_request: ReleasingVar[AgentRequest] = ReleasingVar("flowcage_request")


def current_request() -> AgentRequest:
    """The request of the child for which this code runs. For tools, which are not handed it."""
    if (request := running_request.get()) is None:
        raise invalid("current_request() works only in a provider or a tool, while a child runs")
    return request


class AgentReply(Frozen):
    """A child's answer: `structured` if the request had a schema, else `text`."""

    text: str = ""
    structured: Any = None
    usage: Usage | None = None


class AgentFailed(Exception):
    """Raised by a provider whose child ended without an answer. The script gets `null`."""

    def __init__(
        self,
        reason: str = "the child failed",
        *,
        kind: FailureKind = "error",
        raw_text: str | None = None,
        usage: Usage | None = None,
    ) -> None:
        if kind not in get_args(FailureKind):
            raise ValueError(f"kind must be one of {', '.join(get_args(FailureKind))}, not {kind!r}")
        super().__init__(reason)
        self.reason = str(reason)
        self.kind = kind
        self.raw_text = None if raw_text is None else str(raw_text)
        self.usage = None if usage is None else Usage.model_validate(usage)


class PromptRejected(AgentFailed):
    """A server refused the prompt and charged nothing. It does not count towards `max_identical_failures`."""
