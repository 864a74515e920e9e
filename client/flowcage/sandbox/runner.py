"""The runner's files, the command that starts it, and the meaning of its exit."""

import signal
from pathlib import Path

from flowcage.seam.errors import ErrorCode, WorkflowError
from flowcage.seam.limits import Limits
from flowcage.seam.text import one_line

_BUNDLED = Path(__file__).with_name("bundled")
# A wheel bundles the runner; in a checkout it lies at the top of the repository.
ASSETS = _BUNDLED if _BUNDLED.is_dir() else Path(__file__).parents[3]
RUNNER_DIR = ASSETS / "runner_image"

# A code cache could never be saved, and making one would add a tenth to every start.
DENO_FLAGS = ("--no-remote", "--no-npm", "--no-config", "--no-lock", "--no-prompt", "--no-code-cache", "--quiet")
_STDERR_KEPT = 4096
_STDERR_FLOOD = 1 << 20
_OUT_OF_MEMORY = ("out of memory", "memory allocation of", "invalid size error", "invalid array length")


def runner_command(limits: Limits, deno: str = "/usr/bin/deno", main: str = "/runner/main.ts") -> list[str]:
    """A shell sets the CPU limit, so that the kernel ends a spinning script even if the host is gone.

    Deno is the shell's child and not a container's first process, which would be immune to SIGXCPU.
    """
    cpu = limits.cpu_seconds
    script = f'ulimit -c 0 && ulimit -f 0 && ulimit -St {cpu} && ulimit -Ht {cpu + 1} && "$@"; exit $?'
    # V8 must collect garbage before the sandbox's own limit is reached, and leave room for Deno.
    heap_mb = max(16, (limits.memory_mb - 24) * 3 // 4)
    v8_flags = (
        f"--max-old-space-size={heap_mb}",
        f"--max-semi-space-size={min(16, max(1, limits.memory_mb // 32))}",
        "--disallow-code-generation-from-strings",
    )
    return ["/bin/sh", "-c", script, "sh", deno, "run", *DENO_FLAGS, f"--v8-flags={','.join(v8_flags)}", main]


class StderrTail:
    """The start and end of a runner's stderr: V8 gives its reason first, and Deno last."""

    def __init__(self) -> None:
        self._head = b""
        self._tail = b""
        self._total = 0

    @property
    def flooded(self) -> bool:
        """No honest runner says this much. A box should then stop reading, and diagnose `stderr_flood()`."""
        return self._total > _STDERR_FLOOD

    def add(self, data: bytes) -> None:
        self._total += len(data)
        room = _STDERR_KEPT - len(self._head)
        self._head += data[:room]
        self._tail = (self._tail + data[room:])[-_STDERR_KEPT:]

    def __str__(self) -> str:
        return (self._head + self._tail).decode(errors="replace").strip()


def stderr_flood() -> WorkflowError:
    return WorkflowError(ErrorCode.PROTOCOL_VIOLATION, "the sandbox flooded its stderr and was stopped")


def explain_exit(status: int, stderr: StderrTail, limits: Limits, *, oom_killed: bool = False) -> WorkflowError:
    """`status` is in the shell's form: 128 plus the number of a fatal signal."""
    said = str(stderr)
    if oom_killed or any(phrase in said.lower() for phrase in _OUT_OF_MEMORY):
        return WorkflowError(
            ErrorCode.MEMORY_LIMIT,
            f"the script used more than memory_mb ({limits.memory_mb}): hold less at once, or raise that limit",
        )
    if status == 128 + signal.SIGXCPU:
        return WorkflowError(
            ErrorCode.CPU_LIMIT,
            f"the script used more than cpu_seconds ({limits.cpu_seconds}): "
            "look for an endless loop, or raise that limit",
        )
    if status == 128 + signal.SIGKILL:
        cause = f"was killed, from outside or for memory (memory_mb is {limits.memory_mb})"
    else:
        cause = f"exited with status {status}" + (f": {one_line(said, 1000)}" if said else "")
    return WorkflowError(ErrorCode.SANDBOX_DIED, f"the sandbox {cause}")
