"""The runner's files, the command that starts it, and the meaning of its exit."""

import functools
import hashlib
import operator
import re
import signal
from importlib.metadata import version
from pathlib import Path

from flowcage.seam.errors import ErrorCode, WorkflowError
from flowcage.seam.limits import Limits
from flowcage.seam.text import one_line

_BUNDLED = Path(__file__).with_name("bundled")
# A wheel bundles the runner; in a checkout it lies at the top of the repository.
ASSETS = _BUNDLED if _BUNDLED.is_dir() else Path(__file__).parents[3]
RUNNER_DIR = ASSETS / "runner_image"

DENO, MAIN = "/usr/bin/deno", "/runner/main.ts"
"""The paths of Deno and of the runner's entry point inside a sandbox."""

_FLAGS = ("--no-remote", "--no-npm", "--no-config", "--no-lock", "--no-prompt", "--quiet")
# A code cache could never be saved, and making one would add a tenth to every start.
DENO_FLAGS = (*_FLAGS, "--no-code-cache")
KILLED = 128 + signal.SIGKILL
"""The status that a shell gives for a process that was killed."""

HEARTBEAT_SIGNAL, HEARTBEAT_ANSWER = "SIGUSR1", b"\n"
"""The shell answers this signal on stderr, which proves a connection without waking Deno."""
# The limits are set again after the fork, since under gVisor an inherited limit never fires.
# The trap runs only while the shell is in `wait`. The signal interrupts that, hence the loop.
# Neither a SIGKILL nor every daemon gives a cause, so the shell prints the kernel's OOM count and the CPU times.
_SUPERVISE = """
limit || exit
trap 'echo >&2' USR1
exec 3<&0
(limit && exec "$@") <&3 3<&- &
while wait $!; status=$?; kill -0 $! 2>&-; do :; done
if [ $status = 137 ]; then
  for file in memory.events memory/memory.oom_control; do
    while read -r name count; do [ $name = oom_kill ] && echo $name $count; done </sys/fs/cgroup/$file
  done
  times
fi >&2 2>&-
exit $status
"""
_CHILD_TIMES = re.compile(r"(\d{1,9})m(\d{1,2}\.\d+)s (\d{1,9})m(\d{1,2}\.\d+)s\Z")
_STDERR_KEPT = 4096
_STDERR_FLOOD = 1 << 20
_OUT_OF_MEMORY = ("out of memory", "memory allocation of", "invalid size error", "invalid array length")


def runner_files() -> list[Path]:
    return sorted(RUNNER_DIR.rglob("*.ts"))


@functools.cache
def runner_digest() -> str:
    """Hash Deno's version and the runner's files, so that an upgrade never reuses an older image or cache."""
    digest = hashlib.sha256(version("deno").encode())
    for path in runner_files():
        digest.update(bytes(path.relative_to(RUNNER_DIR)) + hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()


def runner_command(limits: Limits, deno: str = DENO, main: str = MAIN, *, code_cache: bool = False) -> list[str]:
    """Build the command that starts Deno under a shell, with a CPU limit.

    The kernel enforces that limit, so a spinning script ends even if the host is gone. Deno is the shell's child
    because a container's first process would be immune to SIGXCPU.
    """
    cpu = limits.cpu_seconds
    script = f"limit() {{ ulimit -c 0 && ulimit -f 0 && ulimit -St {cpu} && ulimit -Ht {cpu + 1}; }}{_SUPERVISE}"
    return ["/bin/sh", "-c", script, "sh", *deno_command(limits, deno, main, code_cache=code_cache)]


def deno_command(limits: Limits, deno: str = DENO, main: str = MAIN, *, code_cache: bool = False) -> list[str]:
    # V8 must collect garbage before the sandbox's own limit is reached, and leave room for Deno.
    heap_mb = max(16, (limits.memory_mb - 24) * 3 // 4)
    v8_flags = (
        f"--max-old-space-size={heap_mb}",
        f"--max-semi-space-size={min(16, max(1, limits.memory_mb // 32))}",
        "--disallow-code-generation-from-strings",
    )
    return [deno, "run", *(_FLAGS if code_cache else DENO_FLAGS), f"--v8-flags={','.join(v8_flags)}", main]


class StderrTail:
    """The start and end of a runner's stderr: V8 gives its reason first, and Deno last."""

    def __init__(self) -> None:
        self._head = b""
        self._tail = b""
        self._total = 0

    @property
    def flooded(self) -> bool:
        """Whether stderr is too long for an honest runner. An instance then stops reading: see `stderr_flood`."""
        return self._total > _STDERR_FLOOD

    def add(self, data: bytes) -> None:
        self._total += len(data)
        room = _STDERR_KEPT - len(self._head)
        self._head += data[:room]
        self._tail = (self._tail + data[room:])[-_STDERR_KEPT:]

    @property
    def counts_oom_kill(self) -> bool:
        """Whether the shell reported an OOM kill. That is the runner's only if the runner has its own cgroup."""
        return re.search(r"^oom_kill [1-9]", str(self), re.MULTILINE) is not None

    @property
    def cpu_seconds(self) -> float:
        """The CPU time that the shell reported for a killed runner, or 0."""
        times = _CHILD_TIMES.search(str(self))
        return sum(map(operator.mul, map(float, times.groups()), (60, 1, 60, 1))) if times else 0

    def __str__(self) -> str:
        return (self._head + self._tail).decode(errors="replace").strip()


def stderr_flood() -> WorkflowError:
    return WorkflowError(ErrorCode.PROTOCOL_VIOLATION, "the sandbox flooded its stderr and was stopped")


def explain_exit(status: int, stderr: StderrTail, limits: Limits, *, oom_killed: bool = False) -> WorkflowError:
    """Turn a runner's exit into an error. For a fatal signal, `status` is 128 plus its number, as in a shell."""
    said = str(stderr)
    if oom_killed or any(phrase in said.lower() for phrase in _OUT_OF_MEMORY):
        return WorkflowError(
            ErrorCode.MEMORY_LIMIT,
            f"the script used more than memory_mb ({limits.memory_mb}): hold less at once, or raise that limit",
            limit="memory_mb",
        )
    killed = status == KILLED
    if status == 128 + signal.SIGXCPU or (killed and stderr.cpu_seconds >= limits.cpu_seconds):
        return WorkflowError(
            ErrorCode.CPU_LIMIT,
            f"the script used more than cpu_seconds ({limits.cpu_seconds}): "
            "look for an endless loop, or raise that limit",
            limit="cpu_seconds",
        )
    if killed:
        cause = f"was killed, from outside or for memory (memory_mb is {limits.memory_mb})"
    else:
        cause = f"exited with status {status}" + (f": {one_line(said, 1000)}" if said else "")
    return WorkflowError(ErrorCode.SANDBOX_DIED, f"the sandbox {cause}")
