"""A worktree's pod. It runs on the checkout's node, and waits while the run's other worktrees take up the room."""

import asyncio
import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import anyio

from flowcage.sandbox.kubernetes.errors import Refused
from flowcage.sandbox.kubernetes.lifecycle import OwnedPod, is_unschedulable
from flowcage.sandbox.kubernetes.pod import Json
from flowcage.seam.errors import WorkflowError
from flowcage.workspace.kubernetes.checkout import CheckoutPod
from flowcage.workspace.kubernetes.instance import PodInstance
from flowcage.workspace.kubernetes.pod import PodPlan

if TYPE_CHECKING:
    from flowcage.sandbox.kubernetes.api import Api

_RETRY_SECONDS = 1


class Worktrees:
    """What the worktrees of one run know of each other."""

    def __init__(self) -> None:
        self.running: set[WorktreePod] = set()
        self.last_closed_at = -math.inf
        self.creating = asyncio.Lock()
        """Held while a pod is created, so that they get room in order and only one keeps asking for it."""


class WorktreePod(PodInstance):
    def __init__(
        self, plan: PodPlan, connect: Callable[[], "Api"], checkout: CheckoutPod, worktrees: Worktrees
    ) -> None:
        super().__init__(plan, connect)
        self._checkout = checkout
        self._worktrees = worktrees
        self._began_at = math.inf
        self.image_folder = checkout.image_folder

    async def _start_pod(self) -> Json:
        await self._checkout.make_parts(self._plan.mounts)
        self._began_at = anyio.current_time()
        while True:
            pod = await self._create_within_quota()
            try:
                running = await pod.wait_until_running(self._settings.start_timeout_ms)
            except WorkflowError:
                if not (is_unschedulable(pod.latest) and self._may_get_room()):
                    raise
                # A new pod waits in its place, since a sweep takes one that stays pending for an orphan.
                await pod.destroy()
            else:
                self._require_not_destroyed()
                self._worktrees.running.add(self)
                return running

    async def _create_within_quota(self) -> OwnedPod:
        async with self._worktrees.creating:
            pod, asked = await self._new_pod(self._checkout.node)
            while True:
                self._require_not_destroyed()
                try:
                    await pod.create(asked)
                    return pod
                except Refused as refusal:
                    if not (refusal.is_over_quota and self._may_get_room()):
                        raise
                await anyio.sleep(_RETRY_SECONDS)

    def _may_get_room(self) -> bool:
        """Wait while another worktree runs, and `start_timeout_ms` more, since a deleted pod stays counted a while."""
        waited = anyio.current_time() - max(self._began_at, self._worktrees.last_closed_at)
        return bool(self._worktrees.running) or waited < self._settings.start_timeout_ms / 1000

    async def destroy(self) -> None:
        if self in self._worktrees.running:
            self._worktrees.running.remove(self)
            self._worktrees.last_closed_at = anyio.current_time()
        await super().destroy()
