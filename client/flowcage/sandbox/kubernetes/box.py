"""The life of one pod: create it, start the runner in it, say why it ended, delete it."""

import asyncio
import logging
import secrets
from collections.abc import Callable
from http import HTTPStatus
from typing import TYPE_CHECKING

import anyio

from flowcage.sandbox.base import Box
from flowcage.sandbox.kubernetes import status
from flowcage.sandbox.kubernetes.admission import require_unloosened
from flowcage.sandbox.kubernetes.pod import Json, exec_command, runner_pod
from flowcage.sandbox.kubernetes.refusals import Refused
from flowcage.sandbox.kubernetes.settings import Settings
from flowcage.sandbox.kubernetes.stream import ExecStream
from flowcage.sandbox.runner import explain_exit, stderr_flood
from flowcage.seam.errors import ErrorCode, WorkflowError, describe, unavailable
from flowcage.seam.limits import Limits
from flowcage.seam.text import one_line

if TYPE_CHECKING:
    from flowcage.sandbox.kubernetes.api import Api

logger = logging.getLogger(__name__)

_KILLED = 137
_DIAGNOSE_SECONDS = 10
_DESTROY_SECONDS = 15


class PodBox(Box):
    _stream: ExecStream

    def __init__(self, api: "Api", settings: Settings, limits: Limits) -> None:
        self.name = f"flowcage-{secrets.token_hex(8)}"
        self._api = api
        self._settings = settings
        self._limits = limits
        self._pod: Json | None = None
        self._creation: asyncio.Task[Json] | None = None
        self._removal: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """The caller destroys the box if this fails."""
        host = (await self._api.credentials.get()).host_pod
        asked = runner_pod(self.name, self._settings, self._limits, host)
        # Were the request abandoned, the pod could come into being after our delete had found nothing.
        self._creation = asyncio.create_task(self._api.create_pod(asked))
        self._pod = await asyncio.shield(self._creation)
        require_unloosened(asked, self._pod)
        timeout_ms = self._settings.start_timeout_ms
        await self._follow(lambda pod: status.is_running(pod) or status.cannot_start(pod), timeout_ms / 1000)
        if not status.is_running(self._pod):
            raise unavailable(status.why_not_started(self._pod, timeout_ms))
        self._stream = await self._api.exec(self.name, exec_command(self._limits))

    async def read(self) -> bytes:
        return await self._stream.read()

    async def write(self, data: bytes) -> None:
        await self._stream.write(data)

    async def diagnose(self) -> WorkflowError | None:
        stream = self._stream
        if stream.stderr.flooded:
            return stderr_flood()
        if stream.exit_status not in (None, _KILLED):
            return explain_exit(stream.exit_status, stream.stderr, self._limits)
        # The kernel, the node and an administrator all kill alike. Only the pod's last status tells them apart.
        try:
            answered = await self._follow(lambda pod: not stream.ended or status.has_stopped(pod), _DIAGNOSE_SECONDS)
            trouble = None if answered else "the API server does not answer"
        except WorkflowError as error:
            trouble = error.message
        if outside := status.stopped_from_outside(self._pod):
            return outside
        oom_killed = status.was_oom_killed(self._pod)
        if oom_killed or stream.exit_status is not None:
            return explain_exit(stream.exit_status or 0, stream.stderr, self._limits, oom_killed=oom_killed)
        if not (stream.ended or trouble or status.has_stopped(self._pod)):
            return None
        cause = stream.failure or trouble or "the API server, the node or a proxy between them closed it"
        return WorkflowError(
            ErrorCode.SANDBOX_DIED,
            f"the connection to pod {self.name} was lost: resume the run or start it again ({one_line(cause, 600)})",
        )

    async def destroy(self) -> None:
        # A task of its own, which every caller waits for and no cancellation interrupts.
        self._removal = self._removal or asyncio.create_task(self._remove())
        with anyio.CancelScope(shield=True):
            await asyncio.shield(self._removal)

    async def _follow(self, until: Callable[[Json | None], bool], seconds: float) -> bool:
        """Keep `_pod` current until the condition holds or the time is up. False if the server never answered."""
        answered = False

        def observe(pod: Json | None) -> bool:
            nonlocal answered
            answered, self._pod = True, pod
            return until(pod)

        with anyio.move_on_after(seconds):
            await self._api.follow_pod(self.name, observe)
        return answered

    async def _remove(self) -> None:
        try:
            async with asyncio.timeout(_DESTROY_SECONDS):
                if await self._may_exist():
                    await self._api.delete_pod(self.name)
        except (WorkflowError, TimeoutError) as error:
            # If we never saw it, the failure to create it has been reported, and this would only repeat that.
            if self._pod is not None:
                logger.warning("pod %s was not deleted, and is left to the sweep: %s", self.name, describe(error))
        finally:
            await self._api.close()

    async def _may_exist(self) -> bool:
        if self._creation is None:
            return False
        try:
            await self._creation
        except WorkflowError as error:
            # Short of a plain no, it may be only the reply that was lost.
            return not (isinstance(error, Refused) and error.status < HTTPStatus.INTERNAL_SERVER_ERROR)
        return True
