"""What the engine asks of a journal, and the history that a journal gives it."""

import asyncio
import secrets
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from flowcage.seam.errors import ErrorCode, WorkflowError, invalid
from flowcage.seam.events import Event
from flowcage.seam.log import Entry, Grounds, ThreadPart, TraceEntry
from flowcage.seam.meta import Meta
from flowcage.seam.questions import Question
from flowcage.seam.results import ChildFailure, RunSummary, Worktree
from flowcage.seam.spec import Plan, RunSpec
from flowcage.seam.spending import Charge, Usage
from flowcage.seam.spool import Spool
from flowcage.seam.tally import Fields, Tally
from flowcage.seam.turns import Turn
from flowcage.seam.workspace import DiskAddress

ID_LENGTH = 16
TOOL_KEY = "tool-"
"""Begins the key of a `tools.NAME()` call."""


def without_tools(keys: Iterable[str]) -> list[str]:
    """A tool may have effects outside the run, so a finished one is repeated only if `redo` names it by number."""
    return [key for key in keys if not key.startswith(TOOL_KEY)]


def new_run_id() -> str:
    return secrets.token_hex(ID_LENGTH // 2)


class Disconnected(WorkflowError):
    """This process has lost a run's lease, or the whole store. The run goes on from what was committed."""


def run_active(run_id: str) -> WorkflowError:
    return WorkflowError(ErrorCode.RUN_ACTIVE, f"run {run_id} is still running; wait for it, or cancel it first")


@dataclass(frozen=True)
class Command:
    """What another process asks of a run's owner."""

    run_id: str
    id: str
    kind: str
    data: dict[str, Any]


@dataclass(slots=True)
class StoredOutcome:
    """How a call ended: with a reply, or with a `failure`."""

    attempt: int
    position: int
    seq: int = 0
    reusable: bool = True
    """A reply is, and so is a failure that a later identical call made good."""
    short_reply: bytes | None = None
    failure: ChildFailure | None = None
    error: WorkflowError | None = None
    """What the failed call threw, if it did not give `null`."""
    usage: Usage | None = None
    """Only for the attempt that is being continued."""
    size: int = 0
    """Of the reply, or of what the call threw."""
    call: int = 0
    """The position of its `CallStarted`."""
    grounds: Grounds | None = None
    thread: ThreadPart | None = None
    was_reused: bool = False
    is_void: bool = False
    """The call has begun again since, or was named in `redo`."""

    @property
    def visit(self) -> int | None:
        """The position of its `enter` step, if it used the workspace."""
        return self.grounds.visit if self.grounds else None

    @property
    def answer(self) -> str | WorkflowError | None:
        """What the script got, unless that is a long reply."""
        if self.failure is not None:
            return self.error or "null"
        return None if self.short_reply is None else self.short_reply.decode()


@dataclass(frozen=True)
class StoredQuestion:
    attempt: int
    seq: int | None
    expires_at: float | None
    expired: bool
    """Its time ran out, or if it had no time limit, it was withdrawn."""
    answer: bytes | None


@dataclass
class Progress:
    """How far an attempt had got. It is empty unless the attempt is being continued."""

    started_at: float | None = None
    heard: Counter[tuple[str, str | None]] = field(default_factory=Counter)
    """Its events, by type and call."""
    running: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The calls that have a start event and no end event: the fields of that start, by key."""
    warnings: tuple[str, ...] = ()
    delivered: set[str] = field(default_factory=set)
    charges: list[Charge] = field(default_factory=list)
    last_charge: int = 0
    """The highest position among `charges`."""
    timers: dict[str, float] = field(default_factory=dict)
    loads: dict[str, str] = field(default_factory=dict)
    refusals: set[int] = field(default_factory=set)
    has_retracted: bool = False
    """Whether an answer that the script had got was doubted afterwards."""


@dataclass
class History:
    """What an attempt takes over from the earlier ones, and from itself if it is being continued."""

    seed: str | None = None
    """Of the script's random numbers. Without one they cannot be replayed, and nor can its clock."""
    last_position: int = 0
    last_event: int = 0
    outcomes: dict[str, StoredOutcome] = field(default_factory=dict)
    delivered: dict[str, float] = field(default_factory=dict)
    """The keys in the order in which the script got their answers, each with the spend that it was told."""
    readings: dict[str, list[float]] = field(default_factory=dict)
    tools_asked: dict[str, str] = field(default_factory=dict)
    """For each call of a tool, the key of the answer that it followed."""
    interrupted: set[str] = field(default_factory=set)
    """The calls whose children can go on from their turns."""
    started: set[str] = field(default_factory=set)
    """The calls that an earlier attempt began."""
    turns_after: dict[str, int] = field(default_factory=dict)
    """For a call whose earlier turns no longer count, the position after which they do."""
    committed: dict[str, tuple[int, int]] = field(default_factory=dict)
    """The visit and the position of each call's last `TurnsCommitted`."""
    doubts: dict[str, str] = field(default_factory=dict)
    """Why a call must be checked or run again."""
    redone: set[str] = field(default_factory=set)
    """The calls that were named in a `redo`, and have had no outcome since."""
    loads: dict[str, set[bytes]] = field(default_factory=dict)
    """The texts that earlier attempts found for each saved workflow."""
    questions: dict[str, StoredQuestion] = field(default_factory=dict)
    charges: list[Charge] = field(default_factory=list)
    """Of the earlier attempts."""
    worktrees: tuple[Worktree, ...] = ()
    has_base: bool = False
    """Whether the run has worked in a private workspace."""
    is_traced: bool = True
    """Whether all of its work there has recorded steps."""
    disk: DiskAddress | None = None
    """The latest disk that was made for the run. It may be gone."""
    progress: Progress = field(default_factory=Progress)

    @property
    def is_continued(self) -> bool:
        """Whether the attempt has run before, and was suspended or lost its process."""
        return self.progress.started_at is not None

    def doubt(self, key: str, reason: str) -> None:
        """As the fold does for a `CallDoubted`."""
        self.doubts[key] = reason
        self.committed.pop(key, None)
        if key in self.progress.delivered:
            self.progress.delivered.remove(key)
            self.progress.has_retracted = True

    def redo(self, keys: Iterable[str]) -> None:
        """Nothing that is stored of these calls counts any more."""
        for key in keys:
            self.redone.add(key)
            self.interrupted.discard(key)
            self.turns_after[key] = self.last_position
            if key in self.outcomes:
                self.outcomes[key].is_void = True


@dataclass(frozen=True)
class EarlierRun:
    """A run on whose replies a new one draws."""

    id: str
    created_at: float
    plan: Plan
    history: History


class Journal:
    """Records one attempt at one run. This base keeps nothing, and serves a run that has no store.

    What is added is committed in the background, in order. A failure to commit it goes to `on_failure`.
    """

    can_suspend = False
    """Whether the run can let go of its sandbox and go on later, as it must to wait for a person or a quota."""

    def __init__(self) -> None:
        self.run_id = new_run_id()
        self.attempt = 1
        self.history = History()
        self.disk_owner: str | None = None
        """Names the store and the run, for the name of the run's disk. `None` without a store."""
        self.has_got_further = False
        """Whether an outcome or a turn has been added."""
        self.failure: WorkflowError | None = None
        self.on_failure: Callable[[WorkflowError], None] = lambda _: None
        self.on_command: Callable[[Command], bool] = lambda _: False
        """Returns whether it has acted. If not, it gets the command again."""
        self.cancel_requested: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        """Gives the reason, if another process asks."""

    # The start of the attempt.

    async def create(self) -> None:
        """Take the lease of a new run. `finish`, `suspend`, `withdraw` or `abandon` must follow."""

    async def begin(self, spec: RunSpec, meta: Meta, share: int | None) -> None:
        """Store the attempt, or that it goes on. Raises `RUN_ACTIVE` if its scope has `share` other runs running."""

    def withdraw(self) -> asyncio.Future[None]:
        """Give up before the script has run, and leave the store as it was."""
        return asyncio.ensure_future(asyncio.sleep(0))

    # Writing.

    def append(self, entry: Entry, key: str = "", body: bytes | str | Spool | None = None) -> int:
        """Add an entry to the run's log. Returns its position, or 0 if it cannot be read back.

        Only a base may be a `Spool`. Call its `digest` in a thread first, or other runs' commits wait for that.
        """
        return 0

    @property
    def position(self) -> int:
        """Of the last entry."""
        return 0

    def add_event(self, event_type: type[Event], number: int, time: float, key: str | None, fields: Fields) -> None:
        """`fields` are the event's own, and must be valid as they are."""

    def set_charge(self, position: int, charge: Charge, cost_added: float) -> None:
        """Add a charge, or replace the one at that position among the attempt's charges."""

    def open_question(self, question: Question) -> None:
        """Let any process answer it."""

    def close_question(self, question_id: str, answer_json: str | None) -> None:
        """Note the answer that the run has heard, or with `None`, withdraw the question."""

    def take_command_for(self, key: str) -> str | None:
        """The kind of command that came for this call while the run had no owner."""
        return None

    def note_cancel(self, reason: str) -> None:
        """The run was cancelled in this process, which must hold even if its ending cannot be stored."""

    def note_crash(self) -> None:
        """The run's sandbox was killed for want of memory, which its next suspension counts against it."""

    # Committing.

    def commit_reply(self, *, linger: bool) -> asyncio.Event | None:
        """Begin to commit what was added, which has a reply. With `linger`, wait a moment for more to share it."""
        return None

    def note_answer(self, commit: asyncio.Event | None) -> None:
        """The script is about to get the reply that is in this commit."""

    async def wait_for_answers(self) -> None:
        """Wait until all that the script has been given is committed, or has failed."""

    @property
    def has_unwritten_replies(self) -> bool:
        return False

    @property
    def is_congested(self) -> bool:
        """Whether the store is so far behind that no more children should start."""
        return False

    @property
    def is_flooded(self) -> bool:
        """Whether so much is waiting to be written that the script should not be heard until it is."""
        return False

    async def wait_until_written(self) -> None:
        """Wait until all that was added is committed, or has failed."""

    async def flush(self) -> None:
        """Wait until all that was added is committed. Raises if some of it could not be."""

    # Reading, and what only the store can decide.

    async def read_answers(self, outcomes: Sequence[StoredOutcome]) -> list[str | WorkflowError]:
        """What the script got for each: a value as JSON, or an error."""
        return []

    async def read_body(self, position: int, run_id: str | None = None) -> bytes:
        """Of an entry of this run, or of an `EarlierRun`."""
        return b""

    async def read_turns(self, key: str, after: int = 0, run_id: str | None = None) -> list[Turn]:
        return []

    async def read_traces(self) -> list[tuple[int, str, TraceEntry, bytes | None]]:
        return []

    async def find_earlier_runs(self, run: str, spec: RunSpec, name: str) -> list[EarlierRun]:
        """The run with that id or the `last` of that name, in the scope of `spec`. Then those that it drew on."""
        raise invalid("reuse needs the store that has the earlier run: Engine(..., store=PATH), and no --no-store")

    async def read_base(self) -> Spool | None:
        return None

    async def read_snapshots(self, until: int = 2**62) -> list[bytes]:
        """In order, from the last whole one up to that position."""
        return []

    async def read_snapshots_after(self, position: int) -> dict[int, bytes]:
        """The next few, by position."""
        return {}

    async def read_tally(self) -> Tally:
        """The fold of all of this attempt's stored events."""
        return Tally()

    async def expire(self, question_id: str) -> str | None:
        """Close a question whose time is up. Returns the answer, if one came first."""
        return None

    async def take_from_scope(self, ceiling: float, position: int, charge: Charge, least: float) -> float | None:
        """Charge the run's scope with as much of `charge` as fits, and return that. It is 0 if `least` will never fit.

        It is `None` if there may be room once the scope's requests in flight are settled.
        """
        return charge.cost

    async def settled_in_scope(self) -> float:
        """The cost of the run's scope, without what is only reserved."""
        return 0

    # The end of the attempt.

    async def finish(self, summary: RunSummary, value_json: bytes, seconds: float) -> bool:
        """Store the ending and give up the lease. Returns false if it is still being written after `seconds`."""
        return True

    async def amend(self, summary: RunSummary, seconds: float) -> None:
        """After `finish`, store what children have reported since. It waits at most `seconds`."""

    async def suspend(self, due_at: float | None, *, queued: bool) -> None:
        """Give up the lease, so that a worker can continue the run from `due_at`, or once it is woken."""

    def abandon(self) -> None:
        """Give up the lease with no ending, as a crash would."""

    @property
    def disconnection(self) -> Disconnected | None:
        """Why nothing more can be written, if the lease was lost."""
        return None

    @property
    def last_stored_event(self) -> int:
        return 0
