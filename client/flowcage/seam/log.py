"""The entries of a run's log, which is its whole history in one order.

The log gives each entry a position, an attempt, a time and the key of the request that it is about. Some entries also
have a body: the long text that goes with them. A release passes over the kinds and fields that it does not know.
"""

from dataclasses import dataclass

from flowcage.seam.errors import ErrorCode, WorkflowError
from flowcage.seam.events import CallKind
from flowcage.seam.results import ChildFailure
from flowcage.seam.spending import Usage
from flowcage.seam.turns import Turn
from flowcage.seam.workspace import DiskAddress


@dataclass
class CallStarted:
    """A call got a slot. The body is its prompt or command."""

    kind: CallKind
    provider: str | None
    """The identity of the provider that served it."""
    options: str
    """As JSON. They include the model and the agent type that the script asked for."""


@dataclass
class ThrownError:
    error_code: ErrorCode | None
    message: str
    limit: str | None = None

    def as_exception(self) -> WorkflowError:
        return WorkflowError(self.error_code or ErrorCode.AGENT_RESULT, self.message, limit=self.limit)


@dataclass
class CallEnded:
    """A call ended with a reply, whose JSON is the body, or with a `failure`."""

    call: int
    """The position of its `CallStarted`."""
    seq: int
    usage: Usage | None = None
    model: str | None = None
    """The one that answered."""
    failure: ChildFailure | None = None
    error: ThrownError | None = None
    """What the failed call threw, if it did not give `null`."""
    cancelled: bool | None = None
    """It has neither. Only migrated runs have such an entry, for the sake of its `usage`."""


@dataclass
class ReuseChanged:
    """Overrides the rule that a resume reuses a reply and runs a failed call again."""

    outcome: int
    """The position of a `CallEnded`."""
    reusable: bool


@dataclass
class Delivered:
    """The script was answered. These entries give the order of a replay."""

    spent: float
    """The output tokens that it was told of."""


@dataclass
class ClockRead:
    """What the script's clock read while it handled an answer."""

    readings: list[float]


@dataclass
class TimerSet:
    """A long timer began, which a continuation must not start again."""

    due_at: float


@dataclass
class WorkflowLoaded:
    """A saved workflow was read, and is the body, so that the attempt goes on with the same one on any host."""

    name: str


@dataclass
class Refused:
    """A request was refused for want of room. A replay has more room, and must refuse it all the same."""

    request: int


@dataclass
class BaseCaptured:
    """The body is what the run's workspace was copied from."""


@dataclass
class TreeChanged:
    """The body is a snapshot: what changed in the workspace since the one before."""

    owners: list[str] | None
    """The keys of the calls that ran meanwhile, any of which may have made the change.

    It is `None` if the snapshot was migrated. Then its position says nothing either, but its order among snapshots.
    """
    is_whole: bool | None = None
    """The body has all that differs from the base, so a reader needs no earlier snapshot."""


@dataclass
class DiskCreated:
    """The run's files are on this disk from now on. Whoever ends or removes the run frees it."""

    address: DiskAddress


Entry = (
    CallStarted
    | CallEnded
    | ReuseChanged
    | Delivered
    | ClockRead
    | Turn
    | TimerSet
    | WorkflowLoaded
    | Refused
    | BaseCaptured
    | TreeChanged
    | DiskCreated
)
