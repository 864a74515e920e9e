"""The bodies of the API's requests and replies."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from flowcage.runs.view import CallStatus, CallView
from flowcage.seam.dialects import DialectName
from flowcage.seam.meta import Meta
from flowcage.seam.questions import Question
from flowcage.seam.results import ChildFailure, RunSummary
from flowcage.seam.spending import Usage
from flowcage.seam.stored import Status, StoredRun
from flowcage.seam.workspace import Changes


class _Request(BaseModel):
    """An unknown key is refused, so nobody believes that they have chosen a file, a command or a limit."""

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


class Refusal(BaseModel):
    code: str
    message: str


class Run(BaseModel):
    """Times are seconds since the epoch. `usage` is of all attempts so far."""

    id: str
    name: str
    meta: Meta
    status: Status
    losses: int | None
    """Once it has ended: the failed calls that no retry made good, and the dropped items."""
    attempt: int
    created_at: float
    started_at: float
    ended_at: float | None
    paused: bool
    wakes_at: float | None
    questions: tuple[Question, ...]
    usage: Usage
    summary: RunSummary | None

    @staticmethod
    def of(run: StoredRun, usage: Usage) -> "Run":
        # Never its origin, which has the host's folders and commands.
        stored = {name: getattr(run, name) for name in Run.model_fields.keys() - {"name", "usage", "losses"}}
        return Run(name=run.meta.name, usage=usage, losses=run.summary.losses if run.summary else None, **stored)


class RunList(BaseModel):
    runs: list[Run]
    cursor: str | None


class Result(RunSummary):
    value: Any = None


class Event(BaseModel):
    """With the fields of its `type`."""

    model_config = ConfigDict(extra="allow")

    type: str
    number: int
    attempt: int
    time: float


class Child(BaseModel):
    seq: int
    label: str
    phase: str | None
    model: str | None
    status: CallStatus
    activity: str
    started_at: float | None
    ended_at: float | None
    usage: Usage | None
    failure: ChildFailure | None

    @staticmethod
    def of(call: CallView) -> "Child":
        same = {name: getattr(call, name) for name in Child.model_fields.keys() - {"started_at", "ended_at"}}
        return Child(started_at=call.began, ended_at=call.ended, **same)


class ChangedFiles(BaseModel):
    files: tuple[str, ...]
    branches: tuple[str, ...]
    sensitive: tuple[str, ...]
    left_out: tuple[str, ...]

    @staticmethod
    def of(changes: Changes) -> "ChangedFiles":
        return ChangedFiles(**changes.model_dump(exclude={"patch"}))
