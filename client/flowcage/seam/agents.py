"""What a provider is given, and what it gives back."""

import logging
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import field
from typing import Any, Literal, Protocol, get_args, runtime_checkable

from pydantic import Field, SkipValidation
from pydantic.dataclasses import dataclass

from flowcage.seam.model import Frozen

Effort = Literal["low", "medium", "high", "xhigh", "max"]
FailureKind = Literal["error", "timeout", "rate_limit", "refusal", "token_limit", "turn_limit", "invalid_output"]


class Usage(Frozen):
    input_tokens: int = Field(default=0, ge=0)
    output_tokens: int = Field(default=0, ge=0)

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            input_tokens=self.input_tokens + other.input_tokens,
            output_tokens=self.output_tokens + other.output_tokens,
        )


def _log_warning(message: str) -> None:
    logging.getLogger("flowcage").warning("%s", message)


# A dataclass, because `schema` is a method of pydantic's BaseModel.
@dataclass(frozen=True, kw_only=True, slots=True)
class AgentRequest:
    """One `agent()` call. All of it but `parent` and `run_id` was written by the script: it is untrusted."""

    prompt: SkipValidation[str]
    schema: SkipValidation[dict[str, Any] | None] = None
    provider: str | None = None
    model: str | None = None
    label: str = ""
    phase: str | None = None
    effort: Effort | None = None
    agent_type: str | None = None
    isolation: Literal["worktree"] | None = None
    parent: Any = None
    run_id: str = ""
    seq: int = 0
    warn: Callable[[str], None] = field(default=_log_warning, repr=False, compare=False)
    """Adds a line to the run's warnings. The same line is reported once."""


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


class Child(Protocol):
    """A started child. If it has a `usage` attribute, that is counted when it is stopped before it replies."""

    @property
    def id(self) -> str: ...

    async def reply(self) -> AgentReply: ...


@runtime_checkable
class LifecycleProvider(Protocol):
    def open(self, request: AgentRequest) -> AbstractAsyncContextManager[Child]:
        """Entering starts the child; leaving disposes it, however it ended."""
        ...


Provider = Callable[[AgentRequest], Awaitable[AgentReply]] | LifecycleProvider
