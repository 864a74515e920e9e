"""Scripts that break a limit on purpose, each in a real sandbox."""

from collections.abc import AsyncIterator
from dataclasses import dataclass

import anyio

from flowcage.engine.engine import Engine
from flowcage.sandbox.base import Sandbox
from flowcage.sandbox.findings import Finding
from flowcage.seam.agents import AgentReply, AgentRequest
from flowcage.seam.errors import ErrorCode, WorkflowError
from flowcage.seam.limits import Limits
from flowcage.seam.results import RunResult

_PATIENCE_MS = 30_000
# Bounded, so that it does no harm where the limit is missing. Buffers, because V8's own heap limit does not see them.
_MEMORY_FLOOD = """
const held = []
try {
  for (let i = 0; i < 32; i++) held.push(new Uint8Array(8 << 20).fill(1))
} catch {
  return 'refused'
}
return 'allowed'
"""


@dataclass(frozen=True)
class _Trial:
    name: str
    deed: str
    script: str
    limits: dict[str, int]
    code: ErrorCode
    fix: str


_TRIALS = (
    _Trial(
        "memory limit",
        "taking 256 MB",
        _MEMORY_FLOOD,
        {"memory_mb": 64},
        ErrorCode.MEMORY_LIMIT,
        "use a container sandbox on a kernel with the memory cgroup and swap accounting",
    ),
    _Trial(
        "CPU limit",
        "an endless loop",
        "await agent('first'); for (;;) {}",
        {"cpu_seconds": 1},
        ErrorCode.CPU_LIMIT,
        "use a container runtime that enforces RLIMIT_CPU; on a very busy machine, try again",
    ),
    _Trial(
        "time limit",
        "an endless wait",
        "await agent('wait')",
        {"run_timeout_ms": 200},
        ErrorCode.TIMEOUT,
        "the host enforces this one itself, so please report it as a bug",
    ),
)


async def trial_findings(sandbox: Sandbox) -> AsyncIterator[Finding]:
    echoed = await _outcome(sandbox, "return await agent('ping')", {})
    if echoed.value != "ping":
        yield Finding("round trip", False, echoed.error or f"a script's call came back as {echoed.value!r}")
        return
    yield Finding("round trip", True, "a script called agent() and returned the reply")
    for trial in _TRIALS:
        result = await _outcome(sandbox, trial.script, trial.limits)
        setting = ", ".join(f"{name}={value}" for name, value in trial.limits.items())
        if result.error_code == trial.code or result.value == "refused":
            yield Finding(trial.name, True, f"{setting} stopped {trial.deed}")
        else:
            instead = f"; instead, {result.error}" if result.error else ""
            yield Finding(trial.name, False, f"{setting} did not stop {trial.deed}{instead}", trial.fix)


async def _outcome(sandbox: Sandbox, script: str, limits: dict[str, int]) -> RunResult:
    async def echo(request: AgentRequest) -> AgentReply:
        if request.prompt == "wait":
            await anyio.sleep_forever()
        return AgentReply(text=request.prompt)

    bounded = Limits(**{"run_timeout_ms": _PATIENCE_MS, **limits})
    try:
        async with Engine({"echo": echo}, limits=bounded, sandbox=sandbox) as engine:
            return await engine.run(script, filename="doctor.js")
    except WorkflowError as error:
        return RunResult(stop_reason="error", error=error.message, error_code=error.code)
