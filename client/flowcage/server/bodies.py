"""The bodies of the API's requests, and of those replies that `runs/records.py` does not have."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from flowcage.runs.records import Run
from flowcage.seam.dialects import DialectName
from flowcage.seam.results import RunSummary


class _Request(BaseModel):
    """A request's body. An unknown key is refused, so nobody believes that they have chosen a file or a command."""

    model_config = ConfigDict(extra="forbid", strict=True, use_attribute_docstrings=True)


class Submission(_Request):
    script: str
    key: str | None = Field(default=None, min_length=1, max_length=1000)
    """The same key gives the same run, so that a request can be retried."""
    args: Any = None
    """Left out, the script sees `undefined`."""
    meta: dict[str, Any] | None = None
    """`{name, description}`, for a script with no header."""
    dialect: DialectName | None = None
    reuse: str | None = Field(default=None, min_length=1, max_length=100)
    """An earlier run's id, or `last`. Its replies serve as far as they still stand."""
    subagent_provider: str | None = Field(default=None, min_length=1, max_length=200)
    """The name of one of the engine's providers."""
    max_total_agents: int | None = Field(default=None, ge=1, lt=2**31)
    """At most the engine's own limit."""
    budget: int | None = Field(default=None, ge=1, lt=2**53)
    """In output tokens."""
    max_cost: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    """In US dollars; at most the server's own ceiling."""


class Answer(_Request):
    answer: Any
    """Text; JSON that fits the question's schema; or for a tool call true, false or "no: the reason"."""


class Cancellation(_Request):
    reason: str | None = Field(default=None, max_length=1000)


class Resumption(_Request):
    keep_failures: bool = False
    """Replay the calls that failed too, so that only unfinished ones run."""
    keep_replies: bool = False
    """Go on with this server's provider if the run began with another, and keep the replies so far."""
    redo: list[int] | Literal["all"] = []
    """Run these calls again, by their `seq`."""


class Refusal(BaseModel):
    code: str
    message: str


class RunList(BaseModel):
    runs: list[Run]
    cursor: str | None


class Result(RunSummary):
    value: Any = None


class Event(BaseModel):
    """An event, which also has the fields of its `type`."""

    model_config = ConfigDict(extra="allow")

    type: str
    number: int
    attempt: int
    time: float
