"""One container, from its creation to its removal."""

import asyncio
import logging
import secrets
from contextlib import suppress
from typing import Any

import anyio
import docker

from flowcage.sandbox.base import SandboxInstance
from flowcage.sandbox.docker.attach import STDOUT, Demultiplexer, attach, out_of_memory
from flowcage.sandbox.docker.daemon import explained
from flowcage.sandbox.docker.hardening import verify_container
from flowcage.sandbox.docker.self_report import REPORT_BYTES, REPORT_END, SelfReport
from flowcage.sandbox.runner import HEARTBEAT_ANSWER, HEARTBEAT_SIGNAL, KILLED, StderrTail, explain_exit, stderr_flood
from flowcage.sandbox.thread_pools import in_thread
from flowcage.seam.errors import ErrorCode, WorkflowError, unavailable
from flowcage.seam.limits import MIB, Limits

_EXIT_POLLS = 40
_OOM_POLLS = 10
_POLL_SECONDS = 0.05


class DockerInstance(SandboxInstance):
    def __init__(self, api: docker.APIClient, limits: Limits) -> None:
        # The name is chosen here, so that the container can be removed even if the create request times out.
        self.name = f"flowcage-{secrets.token_hex(8)}"
        self._api = api
        self._limits = limits
        self._streams = Demultiplexer()
        self._stderr = StderrTail()
        self._writer: asyncio.StreamWriter | None = None
        self._may_exist = False
        self._heartbeat = asyncio.Event()
        self._heartbeats_due = 0
        self._unread = b""
        self._memory_watch: asyncio.Task[None] | None = None
        self._out_of_memory = False

    async def start(self, config: dict[str, Any]) -> None:
        with explained("create the container"):
            await in_thread("start", lambda: self._create(config))
        # Attach before starting, or the runner's first bytes would be lost.
        with explained("attach to the container"), anyio.fail_after(self._api.timeout):
            self._reader, self._writer = await attach(self._api, self.name)
        with explained("start the container"):
            await in_thread("start", lambda: self._api.start(self.name))

    def _create(self, config: dict[str, Any]) -> None:
        self._may_exist = True
        create_container(self._api, self.name, config)

    async def read_self_report(self, daemon_kernel: str | None) -> SelfReport:
        """Read the report that a `reporting` command prints first. Later output is kept for `read`."""
        seen = b""
        with explained("pass on the container's output"), anyio.fail_after(self._api.timeout):
            while REPORT_END not in seen and len(seen) < REPORT_BYTES:
                data = await self.read()
                if not data:
                    break
                seen += data
        report, ended, self._unread = seen.partition(REPORT_END)
        if not ended:
            raise unavailable(f"the container did not start: {await self.diagnose() or 'its shell gave no report'}")
        self_report = SelfReport(report.decode(errors="replace"), daemon_kernel)
        if self_report.has_own_kernel:
            # Such a kernel uses CPU time even while the runner is idle.
            self.busy_core_share = 0.1
            self._memory_watch = asyncio.create_task(self._watch_memory())
        return self_report

    async def _watch_memory(self) -> None:
        """Cut the connection after an out-of-memory kill, since gVisor may hang when a part of it is killed."""
        if await out_of_memory(self._api, self.name) and self._writer is not None:
            self._out_of_memory = True
            self._writer.transport.abort()

    async def read(self) -> bytes:
        if unread := self._unread:
            self._unread = b""
            return unread
        with suppress(OSError):
            while not self._stderr.flooded:
                data = await self._reader.read(MIB)
                if not data:
                    break
                output = []
                for channel, piece in self._streams.feed(data):
                    if channel == STDOUT:
                        output.append(piece)
                    elif piece == HEARTBEAT_ANSWER and self._heartbeats_due:
                        self._heartbeats_due -= 1
                        self._heartbeat.set()
                    else:
                        self._stderr.add(piece)
                if output:
                    return b"".join(output)
        return b""

    async def write(self, data: bytes) -> None:
        if self._writer is None or self._writer.is_closing():
            raise BrokenPipeError
        self._writer.write(data)
        await self._writer.drain()

    async def cpu_time(self) -> float:
        with suppress(WorkflowError, KeyError), explained("read the container's statistics"):
            stats: Any = await in_thread("inspect", lambda: self._api.stats(self.name, stream=False, one_shot=True))
            return float(stats["cpu_stats"]["cpu_usage"]["total_usage"]) / 1e9
        return 0

    async def keep_alive(self) -> bool:
        self._heartbeat.clear()
        self._heartbeats_due += 1
        with suppress(WorkflowError), explained("signal the container"):
            await in_thread("heartbeat", lambda: self._api.kill(self.name, HEARTBEAT_SIGNAL), abandon=True)
            return await self._heartbeat.wait()
        return False

    async def diagnose(self) -> WorkflowError | None:
        if self._stderr.flooded:
            return stderr_flood()
        # The streams close a moment before the daemon records the exit.
        oom_polls_left = _OOM_POLLS
        for polls in range(_EXIT_POLLS + _OOM_POLLS + 1):
            try:
                with explained("inspect the container"):
                    state = await in_thread("inspect", self._state)
            except WorkflowError as error:
                return WorkflowError(ErrorCode.SANDBOX_DIED, f"the sandbox is out of reach: {error}")
            if state is None:
                return WorkflowError(ErrorCode.SANDBOX_DIED, "the container was removed from outside")
            if self._out_of_memory or state["OOMKilled"] or self._stderr.counts_oom_kill:
                return explain_exit(KILLED, self._stderr, self._limits, oom_killed=True)
            if state["Paused"]:
                return WorkflowError(ErrorCode.SANDBOX_DIED, "the container was paused from outside")
            # While Podman stops a container for another client, it reports it as not running, with no exit code yet.
            ended = not state["Running"] and state["Status"] != "stopping"
            if ended and state["ExitCode"] == 0:
                # A runner exits with 0 when its input ends.
                return WorkflowError(ErrorCode.SANDBOX_DIED, "the sandbox exited, or the connection to it was cut")
            if ended:
                # On cgroup v2 the daemon may learn of a kill for memory after it has recorded the exit.
                if state["ExitCode"] != KILLED or not oom_polls_left:
                    return explain_exit(state["ExitCode"], self._stderr, self._limits)
                oom_polls_left -= 1
            elif polls >= _EXIT_POLLS:
                break
            await anyio.sleep(_POLL_SECONDS)
        return None

    def _state(self) -> Any:
        try:
            return self._api.inspect_container(self.name)["State"]
        except docker.errors.APIError as error:
            if not _is_gone(error):
                raise
        return None

    async def destroy(self) -> None:
        if self._writer is not None:
            self._writer.transport.abort()
        if self._memory_watch is not None:
            self._memory_watch.cancel()
        if not self._may_exist:
            return
        self._may_exist = False
        with anyio.CancelScope(shield=True):
            try:
                await in_thread("remove", lambda: remove_container(self._api, self.name))
            except WorkflowError as error:
                logging.getLogger("flowcage").warning("%s; `flowcage prune` removes what is left", error)


def create_container(api: docker.APIClient, name: str, config: dict[str, Any]) -> None:
    """Create a container, and raise if the daemon dropped a setting. The caller must remove it, even on failure."""
    created = api.create_container_from_config(config, name)
    verify_container(config, api.inspect_container(name), created.get("Warnings") or [])


def remove_container(api: docker.APIClient, name: str) -> None:
    with explained(f"remove the container {name}"):
        for tries_left in (1, 0):
            try:
                api.remove_container(name, force=True, v=True)
                return
            except docker.errors.APIError as error:
                # Somebody else may be removing it.
                if _is_gone(error) or "already in progress" in str(error.explanation):
                    return
                # Podman and gVisor may report that killing a paused container failed although it died, so retry once.
                if not tries_left:
                    raise


def _is_gone(error: docker.errors.APIError) -> bool:
    """Whether the container no longer exists. Podman answers 500 if it is removed during the request."""
    return error.status_code == 404 or "no such container" in str(error.explanation)
