"""The entries of a run's log, which is its whole history in one order.

The log gives each entry a position, an attempt, a time and the key of the request that it is about. Some entries also
have a body: the long text that goes with them. A release passes over the kinds and fields that it does not know.
"""

from dataclasses import dataclass
from typing import Literal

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
class ToolAsked:
    """The script made this call of a tool when it had got the answer with the key `after`."""

    after: str


@dataclass
class ThreadSaved:
    """The body is what a call has added to its thread's conversation, as JSON of its provider's own."""


@dataclass(frozen=True)
class ThreadPart:
    digest: str
    """Of the conversation. The keys of the thread's later calls depend on it."""
    position: int
    """Of its `ThreadSaved`."""
    size: int


@dataclass
class Grounds:
    """What a call's outcome rested on, besides its prompt and options."""

    visit: int | None = None
    """The position of its `enter` step, if it used the workspace."""
    can_be_checked: bool | None = None
    """Its provider can repeat its reads, and go on from the first that differs."""
    agent_type: tuple[str, str] | None = None
    """The name, and a digest of the definition."""
    fingerprint: str | None = None
    """Of the workspace's files, if nothing changed them while it ran."""
    folder: str | None = None
    """Where on the host its child could read."""
    changed: str | None = None
    """A file there that changed while it ran. It is looked for only while older replies may yet be reused."""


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
    grounds: Grounds | None = None
    reused: bool | None = None
    """It is an earlier reply, which was checked and still stands."""
    thread: ThreadPart | None = None


@dataclass
class CallDoubted:
    """The changes of this call cannot be put back as they are, so it must be checked or run again."""

    reason: str


@dataclass
class CallReopened:
    """The call runs again, so its earlier outcomes no longer count."""

    afresh: bool | None = None
    """Nor do its earlier turns."""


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

    is_traced: bool | None = None
    """Whether the run has recorded its steps from the start, which runs of store format 2 have not."""


@dataclass
class TreeChanged:
    """The body is a snapshot: what changed in the workspace since the one before."""

    owners: list[str] | None
    """The keys of the calls that had steps meanwhile. `PathsChanged` says more, for a run that has steps.

    It is `None` if the snapshot was migrated. Then its position says nothing either, but its order among snapshots.
    """
    is_whole: bool | None = None
    """The body has all that differs from the base, so a reader needs no earlier snapshot."""


@dataclass
class DiskCreated:
    """The run's files are on this disk from now on. Whoever ends or removes the run frees it."""

    address: DiskAddress


@dataclass
class TraceStarted:
    """The steps and changes that follow are on a new disk. engine/files/trace.py folds them."""

    script: str
    """A digest of the script and its args."""
    floor: int = 0
    """The disk begins with the snapshots up to this position, which have no steps."""


Action = Literal["enter", "command", "read", "write", "worktree"]


@dataclass
class StepStarted:
    """A call did something in the workspace. The body, if there is one, is what it takes to do that again."""

    action: Action
    visit: int | None = None
    """The position of the call's `enter`, which is its first step."""
    view: str = "."
    label: str = ""
    """A file's path in the project, or the start of a command."""
    digest: str | None = None
    """Of the content that was read or written."""
    can_repeat: bool | None = None
    is_agent: bool | None = None
    """The command is the child itself."""
    names_branches: bool | None = None
    """The command names the branch of a worktree."""
    asked_at: int | None = None
    """On an `enter`, the position in the log at which the script had made the call."""


@dataclass
class StepEnded:
    step: int
    exit_code: int | None = None
    """`None` if it was cut off."""
    digest: str | None = None
    """Of a command's output."""


@dataclass
class NetworkUsed:
    """A program reached the network while these steps ran."""

    steps: list[int]


@dataclass
class PathsChanged:
    """Any of these steps may have made the changes in the body, which is `PathChanges` as JSON."""

    steps: list[int]


@dataclass
class UnrecordedChanged:
    """Any of these steps may have changed what no snapshot holds, such as a build."""

    steps: list[int]
    what: str | None = None
    """One such thing. `None` takes back a guess."""
    is_guess: bool | None = None
    """Nobody has looked yet."""


@dataclass
class UnrecordedSaved:
    """The body is an archive of such changes, for a step that cannot be repeated."""


@dataclass
class StepsKept:
    """The work of earlier steps was put on this disk. The body lists them and their changes, as JSON."""


@dataclass
class TurnsCommitted:
    """A child that goes on from its turns keeps the steps of this visit up to here."""

    visit: int


TraceEntry = TraceStarted | StepStarted | StepEnded | NetworkUsed | PathsChanged | UnrecordedChanged | StepsKept
Entry = (
    CallStarted
    | CallEnded
    | CallDoubted
    | CallReopened
    | TraceEntry
    | UnrecordedSaved
    | TurnsCommitted
    | ThreadSaved
    | ToolAsked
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
