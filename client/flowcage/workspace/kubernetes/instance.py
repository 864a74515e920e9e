"""One view's pod, and the programs in it. Each has an exec stream of its own."""

import asyncio
import secrets
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

import anyio

from flowcage.sandbox.kubernetes import lifecycle
from flowcage.sandbox.kubernetes.pod import Json
from flowcage.sandbox.kubernetes.stream import ExecStream
from flowcage.sandbox.runner import DENO
from flowcage.seam.cleanup import uninterrupted
from flowcage.seam.errors import WorkflowError, unavailable
from flowcage.seam.text import one_line
from flowcage.workspace.instance import STDOUT, Collector, Receiver, Stream, WorkspaceInstance, died
from flowcage.workspace.kubernetes.isolation_checks import require_no_network, require_our_mounts
from flowcage.workspace.kubernetes.pod import (
    MAIN_CONTAINER,
    SIDECAR,
    STOP_ON_DISCONNECT,
    WORKSPACE,
    PodPlan,
    limited,
    workspace_pod,
)

if TYPE_CHECKING:
    from flowcage.sandbox.kubernetes.api import Api

# An exec that fails is accepted like any other. So each program first sends a byte, to show that it has started.
_SIGNAL_START = ("/bin/sh", "-c", 'printf . && exec "$@"', "sh")
_EXEC_SECONDS = 60
_KILL_SECONDS = 10
_RETRY_SECONDS = 1


class PodInstance(WorkspaceInstance):
    def __init__(self, plan: PodPlan, connect: Callable[[], "Api"]) -> None:
        super().__init__(plan.view, plan.folder)
        self._plan = plan
        self._settings = plan.settings
        self._connect = connect
        self._name = ""
        self._pod: lifecycle.OwnedPod | None = None
        self._main_stream = Collector()
        self._programs: set[_Program] = set()
        self._last_status: asyncio.Task[str | None] | None = None
        self._removal: asyncio.Task[None] | None = None
        self._is_removed = False

    async def start(self) -> None:
        try:
            await self._start_and_check()
        except Exception:
            # `destroy` closes the connection under a start that is still waiting.
            self._require_not_destroyed()
            raise

    async def _start_and_check(self) -> None:
        running = await self._start_pod()
        assert self._pod is not None
        await self._exec(MAIN_CONTAINER, STOP_ON_DISCONNECT, self._main_stream)
        # The trial of the network may wait for silence, so the mounts are checked meanwhile.
        outcomes = await asyncio.gather(
            require_our_mounts(self._plan, self._output),
            require_no_network(self._pod.api, running["metadata"]["labels"], self._output),
            return_exceptions=True,
        )
        for error in filter(None, outcomes):
            raise error

    @abstractmethod
    async def _start_pod(self) -> Json:
        """Start a pod from `_new_pod`, and return it once it runs."""

    async def _new_pod(self, node: str | None = None) -> tuple[lifecycle.OwnedPod, Json]:
        """Return a pod that is not yet created, and its manifest. It replaces the last, which must be destroyed."""
        self._require_not_destroyed()
        self._name = f"flowcage-workspace-{secrets.token_hex(8)}"
        self._pod = pod = lifecycle.OwnedPod(self._connect(), self._name, WORKSPACE)
        return pod, workspace_pod(self._name, self._plan, (await pod.api.credentials.get()).host_pod, node)

    def _require_not_destroyed(self) -> None:
        if self._removal is not None:
            raise died("its pod was removed")

    async def _output(self, container: str, arguments: Sequence[str]) -> str:
        output = Collector()
        program = await self._exec(container, arguments, output)
        with anyio.move_on_after(_EXEC_SECONDS):
            await output.finished.wait()
        if program.stream.exit_status != 0:
            cause = one_line(str(output.stderr), 500) or "it was cut off"
            fix = ": check that runner_image was made by `flowcage image build`" if container == MAIN_CONTAINER else ""
            raise unavailable(f"the trial of the {container}'s container in pod {self._name} failed{fix} ({cause})")
        return str(output.stdout)

    async def spawn(self, arguments: Sequence[str], receiver: Receiver) -> Stream:
        return await self._spawn(SIDECAR, limited(self._settings, arguments), receiver)

    async def spawn_deno(self, arguments: Sequence[str], receiver: Receiver) -> Stream:
        return await self._spawn(MAIN_CONTAINER, [DENO, *arguments], receiver)

    async def _spawn(self, container: str, arguments: Sequence[str], receiver: Receiver) -> "_Program":
        """Start a program, retrying while the sidecar restarts. On cgroup v2 an OOM kill ends the whole container."""
        deadline = anyio.current_time() + self._settings.start_timeout_ms / 1000
        while not self._main_stream.finished.is_set():
            try:
                return await self._exec(container, arguments, receiver)
            except WorkflowError as error:
                if anyio.current_time() > deadline:
                    raise died(error.message) from None
            with anyio.move_on_after(_RETRY_SECONDS):
                await self._main_stream.finished.wait()
        raise await self._why_it_ended()

    async def _exec(self, container: str, arguments: Sequence[str], receiver: Receiver) -> "_Program":
        # Each program gets its own connection, which can be dropped even while the program reads nothing.
        api = self._connect()
        try:
            stream = await api.exec(self._name, container, [*_SIGNAL_START, *arguments])
            first = b""
            with anyio.move_on_after(_EXEC_SECONDS):
                first = await stream.read()
            if not first or self._is_removed:
                cause = one_line(stream.failure or str(stream.stderr) or "no answer", 500)
                raise unavailable(f"nothing starts in the {container}'s container of pod {self._name} ({cause})")
        except BaseException:
            await uninterrupted(api.close())
            raise
        program = _Program(api, stream, first[1:], receiver)
        self._programs.add(program)
        program.task.add_done_callback(lambda _: self._programs.discard(program))
        return program

    async def _why_it_ended(self) -> WorkflowError:
        pod = self._pod
        assert pod is not None
        if self._removal is None:
            # Commands that wait together share one answer, and `destroy` ends the wait.
            self._last_status = self._last_status or asyncio.create_task(self._await_last_status(pod))
            await asyncio.wait([self._last_status])
        if self._last_status is None or self._last_status.cancelled():
            return died("its pod was removed")
        cause = self._last_status.result() or "the API server, the node or a proxy between them closed it"
        if outside := lifecycle.stopped_from_outside(WORKSPACE, pod.latest):
            return WorkflowError(outside.code, died(outside.message).message)
        return died(f"the connection to pod {self._name} was lost ({one_line(cause, 600)})")

    @staticmethod
    async def _await_last_status(pod: lifecycle.OwnedPod) -> str | None:
        """Wait for the pod's last status. Returns the API server's error, if there was one."""
        try:
            await pod.follow(lifecycle.has_stopped, lifecycle.LAST_STATUS_SECONDS)
        except WorkflowError as error:
            return error.message
        return None

    async def destroy(self) -> None:
        self._removal = self._removal or asyncio.create_task(self._remove())
        await uninterrupted(self._removal)

    async def _remove(self) -> None:
        is_connected = bool(self._programs) and not self._main_stream.finished.is_set()
        self._main_stream.finished.set()
        if self._last_status is not None:
            self._last_status.cancel()
        if is_connected:
            # Kill the commands now, since the node takes some seconds to stop a deleted pod.
            with suppress(WorkflowError), anyio.move_on_after(_KILL_SECONDS):
                await self._output(SIDECAR, ("/bin/sh", "-c", "kill -9 -1"))
        self._is_removed = True
        for program in self._programs:
            program.close()
        if self._programs:
            await asyncio.wait([program.task for program in self._programs])
        if self._pod is not None:
            await self._pod.destroy()


class _Program(Stream):
    def __init__(self, api: "Api", stream: ExecStream, first: bytes, receiver: Receiver) -> None:
        self.stream = stream
        self._reading = asyncio.create_task(self._read(first, receiver))
        self.task = asyncio.create_task(self._close_when_read(api, receiver))

    async def _read(self, first: bytes, receiver: Receiver) -> None:
        if first:
            receiver.received(STDOUT, first)
        with suppress(OSError):
            while piece := await self.stream.next_piece():
                receiver.received(*piece)

    async def _close_when_read(self, api: "Api", receiver: Receiver) -> None:
        try:
            await asyncio.wait([self._reading])
        finally:
            receiver.ended()
            await api.close()
            await self.stream.close()

    async def write(self, data: bytes | memoryview) -> None:
        if self._reading.done():
            raise BrokenPipeError
        await self.stream.write(data)

    def close(self) -> None:
        self._reading.cancel()
