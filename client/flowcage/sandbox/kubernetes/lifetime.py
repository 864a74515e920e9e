"""A pod's lifecycle: creating it, reading its status, deleting it, and removing the pods of dead engines.

A pod that is gone is given as `None`.
"""

import asyncio
import logging
from collections.abc import Callable
from http import HTTPStatus
from typing import TYPE_CHECKING

import anyio

from flowcage.sandbox.kubernetes import status
from flowcage.sandbox.kubernetes.admission import require_unloosened
from flowcage.sandbox.kubernetes.pod import Json, Role
from flowcage.sandbox.kubernetes.refusals import Refused
from flowcage.seam.errors import WorkflowError, describe, unavailable

if TYPE_CHECKING:
    from flowcage.sandbox.kubernetes.api import Api

logger = logging.getLogger(__name__)

_DESTROY_SECONDS = 15


class OwnedPod:
    """A pod that this process creates and deletes. It also owns `api`, and closes it in `destroy`."""

    def __init__(self, api: "Api", name: str, role: Role) -> None:
        self.api = api
        self.name = name
        self.latest: Json | None = None
        """The pod as it was last seen; `None` once it is gone."""
        self._role = role
        self._creation: asyncio.Task[Json] | None = None
        self._removal: asyncio.Task[None] | None = None

    async def start(self, asked: Json, timeout_ms: int) -> Json:
        """Create the pod, and return it once it runs. The caller must call `destroy` if this fails."""
        # The request is shielded. If it were abandoned, the pod could appear after the delete had found nothing.
        self._creation = asyncio.create_task(self.api.create_pod(asked))
        self.latest = await asyncio.shield(self._creation)
        require_unloosened(self._role, asked, self.latest)
        await self.follow(lambda pod: status.is_running(pod) or status.cannot_start(pod), timeout_ms / 1000)
        if self.latest is None or not status.is_running(self.latest):
            raise unavailable(status.why_not_started(self._role, self.latest, timeout_ms))
        return self.latest

    async def follow(self, until: Callable[[Json | None], bool], seconds: float) -> bool:
        """Keep `latest` current until the condition holds or the time is up. False if the server never answered."""
        answered = False

        def observe(pod: Json | None) -> bool:
            nonlocal answered
            answered, self.latest = True, pod
            return until(pod)

        with anyio.move_on_after(seconds):
            await self.api.follow_pod(self.name, observe)
        return answered

    async def destroy(self) -> None:
        # Removal is a separate task, so that every caller can wait for it and no cancellation interrupts it.
        self._removal = self._removal or asyncio.create_task(self._remove())
        with anyio.CancelScope(shield=True):
            await asyncio.shield(self._removal)

    async def _remove(self) -> None:
        try:
            async with asyncio.timeout(_DESTROY_SECONDS):
                if await self._may_exist():
                    await self.api.delete_pod(self.name)
        except (WorkflowError, TimeoutError) as error:
            # If the pod was never seen, the failure to create it has been reported, and a warning would repeat that.
            if self.latest is not None:
                logger.warning("pod %s was not deleted, and is left to the sweep: %s", self.name, describe(error))
        finally:
            await self.api.close()

    async def _may_exist(self) -> bool:
        if self._creation is None:
            return False
        try:
            await self._creation
        except WorkflowError as error:
            # Unless the server clearly refused, it may have created the pod and only the reply was lost.
            return not (isinstance(error, Refused) and error.status < HTTPStatus.INTERNAL_SERVER_ERROR)
        return True
