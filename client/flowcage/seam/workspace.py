"""A run's private copy of a folder: its settings, what can be done in it, and what comes back."""

import asyncio
import os
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import AfterValidator, ConfigDict, Field, PrivateAttr, StrictInt, ValidationError

from flowcage.seam.connections import Dialogue, Handler
from flowcage.seam.errors import WorkflowError, invalid
from flowcage.seam.model import Frozen
from flowcage.seam.text import faults_text

if TYPE_CHECKING:
    from flowcage.seam.spool import Spool

Warn = Callable[[str], None]
AbsolutePath = Annotated[Path, AfterValidator(lambda path: Path(os.path.expanduser(path)).absolute())]
DiskAddress = dict[str, str]
"""Where a run's disk is: its `kind`, its `name`, and what else that kind needs to find it."""
GONE_WITH_WORKTREE = ": gone with its worktree"
"""Ends a line of `Changes.ignored` whose file cannot be fetched."""
Role = Literal["step", "read", "agent"]
"""What a command is: a step that a resume may repeat, a read that changes nothing, or a child, which is paid for."""
PathChanges = dict[str, tuple[str | None, str | None]]
"""The old and the new value of each path. workspace/path_values.py says what a path can be."""
FILE = "file:"
"""Begins the path of a file of the checkout."""
TIMED_OUT, KILLED = 124, 137
STORED_TO_CHANGES_RATIO = 4
"""A run may store this many times `max_changes_mb`."""
VariableName = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]


class CommandResult(Frozen):
    exit_code: int
    """124 after a timeout; 128 plus the signal's number after a kill."""
    stdout: str = ""
    stderr: str = ""
    timed_out: bool = False
    truncated: bool = False
    """The middle of `stdout` or `stderr` was left out, and a line there says how much."""
    raw_stdout: bytes = Field(default=b"", repr=False, exclude=True)


class Changes(Frozen):
    """How a run's copy differs from what it was given. The run wrote all of it: it is untrusted."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    patch: bytes = Field(default=b"", repr=False)
    """For `git apply`, in the workspace's folder."""
    files: tuple[str, ...] = ()
    """The paths that `patch` adds, changes or deletes."""
    branches: tuple[str, ...] = ()
    """The branches that the run made or moved."""
    sensitive: tuple[str, ...] = ()
    """Those of `files` that tools run or trust by themselves."""
    left_out: tuple[str, ...] = ()
    """Each change that `patch` does not hold, with the reason."""
    ignored: tuple[str, ...] = ()
    """What commands wrote under names that git ignores. `flowcage fetch` gets it from a run that has ended."""

    def __bool__(self) -> bool:
        return bool(self.files or self.branches or self.left_out)


class WorkspaceView(ABC):
    """Where a child works: the run's checkout, or a worktree of it. This is `request.workspace`.

    The first use starts the copy. If it cannot start, or has died, every method raises `WorkflowError`.
    """

    folder: str
    """The project's path, where relative paths start. An image that has the project built in changes it at `start`."""
    branch: str | None = None
    """The branch of a worktree."""
    original: Path
    """The folder on the host that was copied."""
    env: Mapping[str, str] = MappingProxyType({})
    """The variables that the host gives every command."""
    command_timeout_ms: int
    editing: asyncio.Lock
    """Hold it from a `read` to its `write`, so that a sibling's edit in between is not lost."""

    @abstractmethod
    async def start(self) -> None:
        """Start now what the first use would. Callers share one start, which cancelling one of them does not stop."""

    @abstractmethod
    async def run(
        self,
        command: str,
        *,
        cwd: str | None = None,
        timeout_ms: int | None = None,
        stdin: bytes | Dialogue = b"",
        env: Mapping[str, str] | None = None,
        max_output_bytes: int | None = None,
        on_output: Callable[[], None] | None = None,
        role: Role = "step",
    ) -> CommandResult:
        """Run a shell command. A timeout or a cancellation kills all that it started.

        `timeout_ms` and `max_output_bytes` default to the workspace's settings, and `timeout_ms` cannot pass its own.
        An `agent` has no timeout unless it is given one. `on_output` is a sign of life.
        """

    @abstractmethod
    def listen(self, handler: Handler) -> AbstractAsyncContextManager[int]:
        """Serves a port on the view's loopback, and gives its number. It needs `Workspace.for_agents`."""

    @abstractmethod
    def admit(self, estimate_mb: int) -> AbstractAsyncContextManager[Callable[[], None]]:
        """Waits until the view has memory for one more agent. Call what it gives once that agent has started."""

    @abstractmethod
    async def read(self, path: str, *, max_bytes: int = ...) -> bytes:
        """A file's content. Raises `OSError` if it cannot be read, or is larger than `max_bytes`."""

    @abstractmethod
    async def write(self, path: str, content: bytes) -> None:
        """Create or replace a file, with its folders. Raises `OSError` if it cannot."""


class NewSnapshot(NamedTuple):
    blob: bytes
    is_whole: bool
    """Whether it makes the earlier snapshots unnecessary."""


@dataclass(frozen=True)
class RunLink:
    """How a copy reaches its run. The defaults suit a copy that has none."""

    tell: Callable[[str], None] = lambda _: None
    """Gives the user a line that is no warning."""
    stop: Callable[[WorkflowError], None] = lambda _: None
    disk_owner: str | None = None
    """What the disk of a stored run is named after."""
    note_disk: Callable[[DiskAddress], Awaitable[None]] = lambda _: asyncio.sleep(0)
    """Stores the address of a disk, before that is made."""
    last_disk: DiskAddress | None = None
    is_continued: bool = False
    """Whether the attempt has run before. A new attempt gets a new disk."""
    before_connecting: Callable[[str], Awaitable[None]] = lambda _: asyncio.sleep(0)
    """Gets the name of a view whose programs are about to reach the network."""


class Unrecorded(NamedTuple):
    """What has changed in a view, among the things that no snapshot holds."""

    written: list[str]
    """Absolute paths. That of a folder ends with a slash."""
    removed: list[str]
    has_other_jobs: bool
    """Whether a background job has begun or ended."""
    is_in_hidden_home: bool
    """Whether all of the paths are hidden ones in `$HOME`, where programs keep their own state."""
    git_logs: "Unrecorded | None" = None
    """The changes to git's reflog and `ORIG_HEAD`, which are not among the others."""
    is_complete: bool = True
    """False if there were more paths than can be listed."""


class Checkout(WorkspaceView):
    """The view that a run's children share, from which private ones begin."""

    @abstractmethod
    async def enter_worktree(self, key: str) -> WorkspaceView:
        """A private view on a branch, named from a call's `key`. If that call was interrupted, it is as it was left."""

    @abstractmethod
    def view_of(self, branch: str) -> AbstractAsyncContextManager[WorkspaceView]:
        """A private view with a branch's files, which is thrown away afterwards."""


class WorkspaceCopy(Checkout):
    """One run's copy, as the engine holds it. A view's name is `.` for the checkout, or else `worktree_name`."""

    is_woken = False
    """Whether it has taken up the disk that the run left."""

    @abstractmethod
    async def begin(self, snapshots: Sequence[bytes], *, may_wake: bool) -> None:
        """As `start`, but a new disk gets the files of `snapshots`, and not the last stored ones."""

    @property
    @abstractmethod
    def head(self) -> str:
        """The content of the checkout's HEAD file, as of the last snapshot."""

    @abstractmethod
    def worktree_name(self, key: str) -> str: ...

    @abstractmethod
    async def take_changes(self, *, scan: bool) -> PathChanges:
        """What has changed since the last call. Without `scan` it is for the block of a `snapshot`, and as of that."""

    @abstractmethod
    async def add_objects(self, snapshots: Sequence[bytes]) -> None:
        """Make the content of these snapshots available to `put`. They must come in their order, from the first."""

    @abstractmethod
    async def put(self, values: Mapping[str, str | None]) -> None:
        """Give paths the values that `take_changes` once gave. No command may be running."""

    @abstractmethod
    async def scan_unrecorded(self, view: str) -> Unrecorded:
        """Since the last call for that view. The first call for the checkout finds nothing."""

    @abstractmethod
    async def save_unrecorded(self, changed: Unrecorded, most_bytes: int) -> bytes | None:
        """An archive of those changes to the checkout, or `None` if they are too large or cannot be stored."""

    @abstractmethod
    async def restore_unrecorded(self, archive: bytes, *, only_missing: bool) -> None: ...

    @abstractmethod
    def fingerprint(self) -> str:
        """A digest of the checkout's files, index and branches as of the last snapshot, and of its dependencies."""

    @abstractmethod
    def snapshot(self, agents_view: str | None = None) -> AbstractAsyncContextManager[NewSnapshot | None]:
        """What has changed in files and branches since the last snapshot, or `None`. Free if nothing has run.

        Store it inside the block. Blocks run one at a time, which keeps the snapshots in order, and the next
        snapshot makes up for one whose block raised. Raises `WorkflowError` if the changes cannot be kept.
        A worktree in which an agent is at work is left for later, unless it is `agents_view`.
        """

    @abstractmethod
    async def leave_worktree(self, key: str, *, discard: bool = False) -> None:
        """Commit the work in that worktree to its branch, or `discard` both, and free it, if it has been entered."""

    @asynccontextmanager
    async def worktree(self, key: str) -> AsyncIterator[WorkspaceView]:
        try:
            yield await self.enter_worktree(key)
        finally:
            await self.leave_worktree(key)

    @abstractmethod
    async def has_background_jobs(self) -> bool: ...

    @abstractmethod
    async def finish(self, *, will_go_on: bool = False) -> None:
        """Kill what still runs in the background, so that one more `snapshot` has the last change."""

    @abstractmethod
    async def park(self) -> None:
        """After `finish`, for a run that will go on. If the next snapshot is stored, `aclose` keeps the disk."""

    @abstractmethod
    async def keep_ignored_output(self) -> None:
        """After `finish`, for a run that ends. The next snapshot has what commands wrote under ignored names."""

    @abstractmethod
    async def changes(self) -> Changes:
        """The changes up to the last snapshot. Worked out on the host, so it also works after `aclose`."""

    @abstractmethod
    async def aclose(self) -> None:
        """Stop the copy, and delete its disk unless it is parked. Bounded, safe to repeat, and never raises."""


class Workspace(Frozen, ABC):
    """Settings for giving each run a copy of `folder`. Engines may share one; docs/workspaces.md explains them."""

    shares_memory: ClassVar[bool] = False
    """Whether its programs count against the memory limit of this process."""

    folder: AbsolutePath
    setup: str | None = None
    allow_hosts: tuple[str, ...] = ()
    env: Mapping[VariableName, str] = Field(default_factory=dict, repr=False)
    history: StrictInt = Field(default=1000, ge=1)

    memory_mb: StrictInt = Field(default=2048, ge=128)
    disk_mb: StrictInt = Field(default=20_480, ge=16)
    processes: StrictInt = Field(default=1024, ge=32)
    cpus: StrictInt = Field(default=2, ge=1)
    command_timeout_ms: StrictInt = Field(default=600_000, ge=1)
    setup_timeout_ms: StrictInt = Field(default=1_800_000, ge=1)
    background_ms: StrictInt = Field(default=600_000, ge=0)
    max_output_bytes: StrictInt = Field(default=256 * 1024, ge=256)
    max_repository_mb: StrictInt = Field(default=1024, ge=1)
    max_changes_mb: StrictInt = Field(default=32, ge=1)

    _agent_programs: tuple[Path, ...] | None = PrivateAttr(default=None)

    def __init__(self, folder: str | os.PathLike[str] = ".", **settings: Any) -> None:
        try:
            super().__init__(folder=folder, **settings)  # type: ignore[call-arg]
        except ValidationError as error:
            raise invalid(f"{type(self).__name__}: {faults_text(error.errors())}") from None

    @abstractmethod
    async def capture(self) -> "Spool":
        """What the user sees in `folder` now, as the base of a run. An unchanged folder gives the same bytes."""

    @abstractmethod
    def open(
        self, base: Callable[[], Awaitable["Spool"]], snapshots: Sequence[bytes], warn: Warn, run: RunLink | None = None
    ) -> WorkspaceCopy:
        """A run's copy: the disk that it left, or else its base, then `setup`, then `snapshots`.

        Nothing starts until it is used. `base` gives the run's stored base, or captures and stores one. It is called
        at most once, and only if needed.
        """

    def for_tenants(self) -> Self:
        """The settings for a tenant's run, which sees no more of this machine than the host has asked for."""
        return self

    def for_agents(self, *programs: Path) -> Self:
        """The settings for a run whose children talk to the host from inside. `programs` are theirs, on this machine.

        A workspace that is made from an image must have the programs itself.
        """
        settings = self.model_copy()
        settings._agent_programs = (*self.agent_programs, *programs)
        return settings

    @property
    def agent_programs(self) -> tuple[Path, ...]:
        return self._agent_programs or ()

    @property
    def needs_relay(self) -> bool:
        return bool(self.allow_hosts) or self._agent_programs is not None

    async def disks(self) -> list[DiskAddress]:
        """The disks of this kind that no live process holds: those of waiting runs, and what dead engines left."""
        return []

    async def prune(self) -> list[str]:
        """Remove what dead engines left behind, and return its names."""
        return []
