"""One runner: start it in a pod, and say why it ended."""

import secrets
from contextlib import suppress
from typing import TYPE_CHECKING

from flowcage.sandbox.base import SandboxInstance
from flowcage.sandbox.kubernetes import lifecycle
from flowcage.sandbox.kubernetes.pod import CONTAINER, RUNNER, exec_command, runner_pod
from flowcage.sandbox.kubernetes.settings import KubernetesSettings
from flowcage.sandbox.kubernetes.stream import ExecStream
from flowcage.sandbox.runner import KILLED, explain_exit, stderr_flood
from flowcage.seam.errors import ErrorCode, WorkflowError
from flowcage.seam.limits import Limits
from flowcage.seam.text import one_line

if TYPE_CHECKING:
    from flowcage.sandbox.kubernetes.api import Api

_DIAGNOSE_SECONDS = 10


class KubernetesInstance(SandboxInstance):
    _stream: ExecStream

    def __init__(self, api: "Api", settings: KubernetesSettings, limits: Limits) -> None:
        self.name = f"flowcage-{secrets.token_hex(8)}"
        self._settings = settings
        self._limits = limits
        self._pod = lifecycle.OwnedPod(api, self.name, RUNNER)

    async def start(self) -> None:
        """The caller destroys the instance if this fails."""
        api, settings = self._pod.api, self._settings
        host = (await api.credentials.get()).host_pod
        await self._pod.start(runner_pod(self.name, settings, self._limits, host), settings.start_timeout_ms)
        self._stream = await api.exec(self.name, CONTAINER, exec_command(self._limits))

    async def read(self) -> bytes:
        return await self._stream.read()

    async def write(self, data: bytes) -> None:
        await self._stream.write(data)

    async def keep_alive(self) -> bool:
        # The stream sends its own pings, so only the pod's status needs checking.
        with suppress(WorkflowError):
            return await self._pod.follow(lambda _: True, _DIAGNOSE_SECONDS) and lifecycle.is_running(self._pod.latest)
        return False

    async def diagnose(self) -> WorkflowError | None:
        stream = self._stream
        if stream.stderr.flooded:
            return stderr_flood()
        if stream.exit_status not in (None, KILLED):
            return explain_exit(stream.exit_status, stream.stderr, self._limits)
        # A kill by the kernel, the node or an administrator looks the same. Only the pod's last status tells which.
        seconds = lifecycle.LAST_STATUS_SECONDS if stream.exit_status or stream.failure else _DIAGNOSE_SECONDS
        try:
            answered = await self._pod.follow(lambda pod: not stream.ended or lifecycle.has_stopped(pod), seconds)
            trouble = None if answered else "the API server does not answer"
        except WorkflowError as error:
            trouble = error.message
        if outside := lifecycle.stopped_from_outside(RUNNER, self._pod.latest):
            return outside
        oom_killed = lifecycle.was_oom_killed(self._pod.latest)
        if oom_killed or stream.exit_status is not None:
            return explain_exit(stream.exit_status or 0, stream.stderr, self._limits, oom_killed=oom_killed)
        if not (stream.ended or trouble or lifecycle.has_stopped(self._pod.latest)):
            return None
        cause = stream.failure or trouble or "the API server, the node or a proxy between them closed it"
        return WorkflowError(
            ErrorCode.SANDBOX_DIED,
            f"the connection to pod {self.name} was lost: resume the run or start it again ({one_line(cause, 600)})",
        )

    async def destroy(self) -> None:
        await self._pod.destroy()
