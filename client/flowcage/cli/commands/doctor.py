"""The checks of `flowcage doctor`, which end with scripts that break each limit on purpose in a real sandbox."""

from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass

import anyio

from flowcage.cli.setup.engines import is_auto
from flowcage.cli.setup.flags import Flags
from flowcage.cli.setup.settings import configure
from flowcage.cli.setup.stores import named_store, store_address
from flowcage.config import Config
from flowcage.config.sandboxes import DAEMON_SECONDS, DockerTable, SandboxTable
from flowcage.engine.engine import Engine
from flowcage.providers.coding import CodingAgentProvider
from flowcage.runs.client import Runs
from flowcage.sandbox.base import Sandbox
from flowcage.sandbox.docker.daemon import NoDaemon, connect, explained
from flowcage.sandbox.docker.doctor import container_findings, engine_name
from flowcage.sandbox.docker.hardening import verify_daemon
from flowcage.sandbox.docker.image import build_on, has_image, image_tag
from flowcage.sandbox.findings import Finding
from flowcage.sandbox.kubernetes import KubernetesSandbox, checks
from flowcage.sandbox.thread_pools import in_thread
from flowcage.seam.agents import AgentReply, AgentRequest
from flowcage.seam.errors import ErrorCode, WorkflowError, invalid
from flowcage.seam.limits import Limits
from flowcage.seam.results import RunResult
from flowcage.workspace.doctor import workspace_findings

_PATIENCE_MS = 30_000
# It takes only 256 MB, so that it does no harm where the limit is missing. It uses buffers, which V8's own heap limit
# does not count.
_MEMORY_FLOOD = """
const held = []
try {
  for (let i = 0; i < 32; i++) held.push(new Uint8Array(8 << 20).fill(1))
} catch {
  return 'refused'
}
return 'allowed'
"""


async def examine(flags: Flags, test_command: str | None = None) -> AsyncIterator[Finding]:
    """Yield the findings in order. A check that fails skips those that depend on it."""
    try:
        config = configure(flags)
        workspace = config.workspace.build()
        if workspace is None and flags.workspace:
            raise invalid("--workspace has an effect here only with --shell or --shell-image")
        if workspace is None and test_command is not None:
            raise invalid("--test needs a workspace to run in: add --workspace DIR with --shell or --shell-image")
    except WorkflowError as error:
        yield Finding("configuration", False, error.message)
        return
    for finding in (*_providers(config), await _store(config)):
        yield finding
    settings = config.sandbox.model_copy(update={"warm": 0})
    try:
        if settings.chosen == "kubernetes":
            findings = _kubernetes(settings)
        elif settings.chosen == "process":
            findings = _process(settings, "as configured")
        else:
            findings = _docker(settings, may_fall_back=is_auto(flags, config))
        async for finding in findings:
            yield finding
    except WorkflowError as error:
        yield Finding("sandbox", False, error.message)
    if workspace is not None:
        async for finding in workspace_findings(workspace, test_command):
            yield finding


def _providers(config: Config) -> Iterator[Finding]:
    for name in config.providers:
        try:
            provider = config.build_provider(name)
        except WorkflowError as error:
            yield Finding("provider", False, f"{name}: {error}")
        else:
            if isinstance(provider, CodingAgentProvider) and provider.missing:
                yield Finding("provider", bool(config.workspace.image or config.workspace.setup), provider.missing)
                continue
            yield Finding("provider", True, f"{name} has what it needs; it was not called")


async def _store(config: Config) -> Finding:
    chosen = named_store(Flags()) or config.store
    if chosen is False:
        return Finding("store", True, "turned off, so runs cannot be resumed")
    try:
        runs = Runs(store_address(chosen))
        await runs.list(limit=1)
    except WorkflowError as error:
        return Finding("store", False, error.message)
    return Finding("store", True, runs.name)


async def _process(settings: SandboxTable, why: str) -> AsyncIterator[Finding]:
    sandbox = settings.build_process()
    protection = await in_thread("prepare", sandbox.protection, abandon=True)
    yield Finding("sandbox", None, f"a process with no container around it, {why}; it has {protection}")
    async for finding in trial_findings(sandbox):
        yield finding


async def _kubernetes(settings: SandboxTable) -> AsyncIterator[Finding]:
    sandbox = settings.build()
    assert isinstance(sandbox, KubernetesSandbox)
    findings = await checks(sandbox)
    for finding in findings:
        yield finding
    if any(finding.name == "runner" and finding.ok for finding in findings):
        async for finding in trial_findings(sandbox):
            yield finding


async def _docker(settings: SandboxTable, *, may_fall_back: bool) -> AsyncIterator[Finding]:
    docker = settings.docker or DockerTable()
    try:
        yield await in_thread("prepare", lambda: _daemon(docker), abandon=True)
    except WorkflowError as error:
        yield Finding("daemon", False, error.message)
        if may_fall_back and isinstance(error, NoDaemon):
            async for finding in _process(settings, "which is what `flowcage run` falls back to"):
                yield finding
        return
    image = await in_thread("prepare", lambda: _image(docker), abandon=True)
    yield image
    if image.ok:
        for finding in await container_findings(docker.image, docker.runtime, docker.daemon_timeout or DAEMON_SECONDS):
            yield finding
        async for finding in trial_findings(settings.build()):
            yield finding


def _daemon(docker: DockerTable) -> Finding:
    with connect(docker.daemon_timeout or DAEMON_SECONDS) as api, explained("describe itself"):
        info = api.info()
    verify_daemon(info)
    return Finding("daemon", True, engine_name(info, docker.runtime))


def _image(docker: DockerTable) -> Finding:
    name = docker.image or image_tag()
    with connect(docker.daemon_timeout or DAEMON_SECONDS) as api:
        if has_image(api, name):
            return Finding("image", True, name)
        if docker.image:
            return Finding("image", False, f"there is no {name}", f"pull it, or run: flowcage image build --tag {name}")
        return Finding("image", True, f"{build_on(api)}, built just now")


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
