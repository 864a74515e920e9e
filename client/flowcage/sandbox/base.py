"""What the engine needs from any kind of sandbox."""

from abc import ABC, abstractmethod

from flowcage.seam.errors import WorkflowError, invalid
from flowcage.seam.limits import Limits

DEFAULT_WARM = 2


class SandboxInstance(ABC):
    """One started runner. It serves a single run and is never reused."""

    busy_core_share = 0.005
    """The share of one core above which the runner counts as computing rather than idle."""
    pid: int | None = None
    """Of its first process, if its sandbox `shares_memory`."""

    @abstractmethod
    async def read(self) -> bytes:
        """Return the next bytes of the runner's stdout, or `b""` once it has ended or the connection is lost."""

    @abstractmethod
    async def write(self, data: bytes) -> None:
        """Write to the runner's stdin, waiting while it is full. May raise `OSError` once the runner is gone."""

    async def seal(self) -> None:  # noqa: B027
        """Apply or verify the last limits. Called once the runner is up, before it gets a script."""

    async def cpu_time(self) -> float:
        """Return the CPU seconds that the runner has used, or 0 if unknown. Takes bounded time and never raises."""
        return 0

    async def keep_alive(self) -> bool:
        """Check on an idle runner and keep its connection open, without using any of its `cpu_seconds`.

        Returns False if the check fails or is not supported. Never raises, but the caller must set a timeout.
        """
        return False

    @abstractmethod
    async def diagnose(self) -> WorkflowError | None:
        """Say why the runner ended or is unreachable; `None` if it still runs. Takes bounded time and never raises."""

    @abstractmethod
    async def destroy(self) -> None:
        """Kill the runner and remove what it used. Takes bounded time, is safe to repeat, and never raises."""


class Sandbox(ABC):
    """Settings for starting instances. It holds nothing bound to an event loop, so engines may share one."""

    shares_memory = False
    """Whether its instances count against the memory limit of this process."""

    def __init__(self, *, warm: int = DEFAULT_WARM) -> None:
        if type(warm) is not int or warm < 0:
            raise invalid(f"warm must be a whole number, 0 or more, not {warm!r}")
        self.warm = warm

    @abstractmethod
    async def launch(self, limits: Limits) -> SandboxInstance:
        """Start a runner, or raise `SANDBOX_UNAVAILABLE`. If it fails or is cancelled, nothing is left."""

    async def prune(self) -> list[str]:
        """Remove the instances that dead engines left behind, and return their names."""
        return []
