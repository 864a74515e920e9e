"""What the engine needs from any kind of sandbox."""

from abc import ABC, abstractmethod

from flowcage.seam.errors import WorkflowError, invalid
from flowcage.seam.limits import Limits

DEFAULT_WARM = 2


class SandboxInstance(ABC):
    """One started runner. It serves one run, ever."""

    busy_core_share = 0.005
    """With less CPU time than this, it is not computing."""

    @abstractmethod
    async def read(self) -> bytes:
        """The next bytes of the runner's stdout, or `b""` once it has ended or the connection is lost."""

    @abstractmethod
    async def write(self, data: bytes) -> None:
        """Write to the runner's stdin, waiting while it is full. May raise `OSError` once the runner is gone."""

    async def seal(self) -> None:  # noqa: B027
        """Called once the runner is up and before it gets a script, to apply or verify the last limits."""

    async def cpu_time(self) -> float:
        """The seconds of CPU that the runner has used, or 0 where that is unknown. Bounded; never raises."""
        return 0

    async def keep_alive(self) -> bool:
        """Check on a runner that is at rest, and keep its connection open, at no cost to its `cpu_seconds`.

        False if that cannot be done, or all is not well. It never raises, but the caller must bound its wait.
        """
        return False

    @abstractmethod
    async def diagnose(self) -> WorkflowError | None:
        """Why the runner ended or cannot be reached, or `None` if it is still running. Bounded; never raises."""

    @abstractmethod
    async def destroy(self) -> None:
        """Kill the runner and remove every trace of it. Bounded, safe to repeat, and never raises."""


class Sandbox(ABC):
    """Settings for starting instances. It holds nothing bound to an event loop, so engines may share one."""

    def __init__(self, *, warm: int = DEFAULT_WARM) -> None:
        if type(warm) is not int or warm < 0:
            raise invalid(f"warm must be a whole number, 0 or more, not {warm!r}")
        self.warm = warm

    @abstractmethod
    async def launch(self, limits: Limits) -> SandboxInstance:
        """Start a runner, or raise `SANDBOX_UNAVAILABLE`. If it fails or is cancelled, nothing is left."""

    async def prune(self) -> list[str]:
        """Remove what dead engines left behind, and return its names. A live engine's instances are not touched."""
        return []
