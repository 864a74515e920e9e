"""What a run, a child and a request are expected to take. docs/memory.md lists the figures."""

from collections.abc import Callable

from flowcage.engine.memory.budget import Claim, Level, MemoryBudget
from flowcage.engine.memory.programs import Program
from flowcage.sandbox.base import Sandbox
from flowcage.seam.errors import ErrorCode, WorkflowError, misconfigured
from flowcage.seam.limits import MIB, Limits
from flowcage.seam.providers import Provider, as_provider
from flowcage.seam.scope import Scope
from flowcage.seam.workspace import Workspace

_RUN_BYTES = 2 * MIB
# A run has this much for its children and their requests, so that sandboxes do not crowd them out.
_CHILDREN_BYTES = 8 * MIB
# Deno takes the first to start, and `memory_mb` comes on top. Most scripts stay within the second.
_DENO_BYTES, _SANDBOX_BYTES = 24 * MIB, 36 * MIB
_LEAST_MEMORY_MB = 48
_VIEW_BYTES = 16 * MIB
_COMMAND = Program(32 * MIB, "what runs in a workspace", is_in_a_workspace=True)
_CHILD_BYTES = 256 << 10
# How many copies of a text exist at once.
_PROMPT_COPIES, _REQUEST_COPIES = 2, 3


class Sizes:
    """Makes the claims for one engine, and lowers the limits that could never be reached within its memory."""

    def __init__(self, budget: MemoryBudget, sandbox: Sandbox, limits: Limits) -> None:
        self.budget = budget
        self.sandbox_shares_memory = sandbox.shares_memory and budget.limit is not None
        self._sandbox_bytes = _SANDBOX_BYTES * sandbox.shares_memory
        self._usual_run_bytes = _RUN_BYTES + _CHILDREN_BYTES + self._sandbox_bytes
        self._kills_all = budget.limit is not None and budget.limit.kills_all
        self.warm = int(max(0, min(sandbox.warm, budget.room / (8 * self._usual_run_bytes))))
        """How many sandboxes may be started ahead of need."""
        self._max_concurrent_runs = limits.max_concurrent_runs
        self.queued_bytes = max(MIB, budget.room / (4 * limits.max_concurrent_runs))
        """A run's waiting prompts go to a file beyond this."""

    def most_runs(self, scope: Scope | None = None) -> int:
        """How many runs from the queue could fit: of that scope, or of the smallest kind."""
        each = self.run(scope, is_queued=True).reserved if scope else self._usual_run_bytes
        return int(max(1, min(self._max_concurrent_runs, self.budget.room / each)))

    def require_room_for_a_run(self, scope: Scope) -> None:
        needed = self._usual_run_bytes + _VIEW_BYTES * _shares_memory(scope.workspace)
        if self.budget.room < needed:
            instead = ["sandbox"] * self.sandbox_shares_memory + ["workspace"] * _shares_memory(scope.workspace)
            raise misconfigured(
                f"not even one run fits in {self.budget.limit}, so lowering max_concurrent_runs or memory_mb cannot "
                f"help: raise that limit by at least {int(needed - self.budget.room) * 11 // 10 // MIB + 1} MiB"
                + (f", or use a {' and a '.join(instead)} in Docker, outside that limit" if instead else "")
            )

    def fit_limits(self, limits: Limits) -> Limits:
        """The same limits, under which a script cannot take more than there is."""
        most = self._most_mb(_DENO_BYTES)
        if self.sandbox_shares_memory and limits.memory_mb > most:
            return limits.model_copy(update={"memory_mb": most})
        return limits

    def fit_workspace(self, workspace: Workspace | None) -> Workspace | None:
        most = self._most_mb(self._sandbox_bytes)
        if workspace is not None and workspace.shares_memory and workspace.memory_mb > most:
            return workspace.model_copy(update={"memory_mb": most})
        return workspace

    def lowered(self, scope: Scope) -> list[str]:
        """Says which of a scope's limits cannot be reached."""
        assert scope.limits is not None
        pairs = {
            "a script's": (scope.limits, self.fit_limits(scope.limits)),
            "a workspace's": (scope.workspace, self.fit_workspace(scope.workspace)),
        }
        return [
            f"{whose} memory_mb is {fitted.memory_mb} and not {given.memory_mb}, to fit in {self.budget.limit}"
            for whose, (given, fitted) in pairs.items()
            if given and fitted and fitted is not given
        ]

    def _most_mb(self, beside: int) -> int:
        free = min(2**50, self.budget.room - beside - _RUN_BYTES - _CHILDREN_BYTES)
        # Rounded, since Deno's cache of compiled code serves only one value.
        return max(_LEAST_MEMORY_MB, int(free / MIB) // 16 * 16)

    def run(self, scope: Scope, *, is_queued: bool = False) -> Claim:
        """Where a kill would lose something, a run reserves all that its limits allow."""
        reserved = self._usual_run_bytes + (self._growth_of_script(scope) if self._kills_all else 0)
        first_child = None
        if scope.workspace is None:
            first_child = next((self._program(as_provider(each), None) for each in scope.providers.values()), None)
        elif scope.workspace.shares_memory:
            # A build that was killed for another run's sake would look like one that has failed.
            reserved += scope.workspace.memory_mb * MIB if is_queued or self._kills_all else _VIEW_BYTES
        sandbox = Program(self._sandbox_bytes) if self._sandbox_bytes else None
        return Claim(Level.RUN, _RUN_BYTES, sandbox, reserved, first_child)

    def reserve_more(self, claim: Claim, scope: Scope, until: Callable[[], bool]) -> None:
        """For a run that may have caused a kill: no other run gets the memory that its script may grow into."""
        growth = 0 if self._kills_all else self._growth_of_script(scope)
        claim.reserved_for_now = lambda: 0 if until() else growth

    def _growth_of_script(self, scope: Scope) -> int:
        assert scope.limits is not None
        return (_DENO_BYTES + scope.limits.memory_mb * MIB - _SANDBOX_BYTES) * self.sandbox_shares_memory

    def child(self, provider: Provider | None, workspace: Workspace | None, prompt_bytes: int) -> Claim:
        """`provider` is `None` for a command of the script's own."""
        size = _CHILD_BYTES + _PROMPT_COPIES * prompt_bytes
        if workspace is not None and not workspace.shares_memory:
            return Claim(Level.CHILD, size)
        return Claim(Level.CHILD, size, self._program(provider, workspace))

    def request(self, size: int, child_began_at: float) -> Claim:
        """The oldest child goes first, so that it ends and frees its conversation before all have grown."""
        return Claim(Level.REQUEST, _REQUEST_COPIES * size, rank=child_began_at)

    def require_room_for(self, size: int, what: str = "this prompt") -> None:
        if size > max(self.budget.room, _CHILDREN_BYTES):
            message = (
                f"{what} needs about {size // MIB} MiB of memory, which {self.budget.limit} does not leave: "
                "send less, or give the host more memory"
            )
            raise WorkflowError(ErrorCode.SIZE_LIMIT, message)

    def _program(self, provider: Provider | None, workspace: Workspace | None) -> Program | None:
        if provider is not None and provider.program_mb:
            return Program(provider.program_mb * MIB, provider.identity, is_in_a_workspace=workspace is not None)
        return None if workspace is None else _COMMAND


def _shares_memory(workspace: Workspace | None) -> bool:
    return workspace is not None and workspace.shares_memory
