"""A run's disk on Kubernetes: one claim, which the pod of each view mounts in parts."""

import asyncio
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING

from pydantic import ValidationError

from flowcage.sandbox.kubernetes.settings import ClusterSettings
from flowcage.seam.cleanup import uninterrupted
from flowcage.seam.errors import WorkflowError, describe, invalid, needs_extra
from flowcage.seam.text import faults_text, one_line
from flowcage.seam.workspace import DiskAddress
from flowcage.workspace.disk import DISK_NAME, Disk
from flowcage.workspace.instance import WorkspaceInstance
from flowcage.workspace.kubernetes import claim
from flowcage.workspace.kubernetes.checkout import CheckoutPod
from flowcage.workspace.kubernetes.pod import PodPlan
from flowcage.workspace.kubernetes.settings import PodWorkspaceSettings
from flowcage.workspace.kubernetes.worktree import WorktreePod, Worktrees
from flowcage.workspace.layout import CHECKOUT

if TYPE_CHECKING:
    from flowcage.sandbox.kubernetes.api import Api

logger = logging.getLogger(__name__)

_CLUSTER_KEYS = ("namespace", "kubeconfig", "context")
_CLOSE_SECONDS = 15


def address_of(name: str, settings: ClusterSettings) -> DiskAddress:
    kubeconfig = str(settings.kubeconfig.expanduser().absolute()) if settings.kubeconfig else None
    cluster = zip(_CLUSTER_KEYS, (settings.namespace, kubeconfig, settings.context), strict=True)
    return {"kind": "kubernetes", "name": name} | {key: value for key, value in cluster if value}


async def remove_disk(address: DiskAddress) -> None:
    name = address.get("name", "")
    if not DISK_NAME.fullmatch(name):
        raise invalid(f"{one_line(name)!r} is not the name of a workspace's disk")
    try:
        settings = ClusterSettings.model_validate({key: address[key] for key in _CLUSTER_KEYS if key in address})
    except ValidationError as error:
        raise invalid(f"the address of the disk {name} is not valid: {faults_text(error.errors())}") from None
    with needs_extra("kubernetes", "removing a workspace's disk from a cluster"):
        from flowcage.sandbox.kubernetes.api import Api, CredentialCache
    async with Api(CredentialCache(settings.kubeconfig, settings.context), settings.namespace) as api:
        await claim.delete(api, name)


class ClaimDisk(Disk):
    _checkout: CheckoutPod

    def __init__(self, name: str, settings: PodWorkspaceSettings, connect: Callable[[], "Api"]) -> None:
        super().__init__(name)
        self._settings = settings
        self._connect = connect
        self._worktrees = Worktrees()
        self._may_exist = self._is_known_to_exist = False

    @property
    def address(self) -> DiskAddress:
        return address_of(self.name, self._settings)

    async def create(self) -> None:
        self._may_exist = True
        async with self._connect() as api:
            # If the request were abandoned, the claim could appear after `aclose` had found nothing.
            await uninterrupted(claim.create(api, self.name, self._settings))
        self._is_known_to_exist = True

    async def reopen(self) -> bool:
        self._may_exist = True
        async with self._connect() as api:
            self._is_known_to_exist = await uninterrupted(claim.hold(api, self.name))
        return self._is_known_to_exist

    def instance(self, view: str, folder: str) -> WorkspaceInstance:
        plan = PodPlan(self._settings, self.name, self.user, view, folder)
        if view != CHECKOUT:
            return WorktreePod(plan, self._connect, self._checkout, self._worktrees)
        self._checkout = CheckoutPod(plan, self._connect)
        return self._checkout

    async def remove_view(self, view: str) -> None:
        await self._checkout.delete_parts(view)

    async def free_bytes(self) -> int:
        return await self._checkout.free_bytes()

    async def used_bytes(self) -> int | None:
        return await self._checkout.used_bytes()

    async def aclose(self, *, keep: bool) -> None:
        if self._may_exist:
            self._may_exist = keep
            await uninterrupted(self._close(keep=keep))

    async def _close(self, *, keep: bool) -> None:
        try:
            async with asyncio.timeout(_CLOSE_SECONDS), self._connect() as api:
                await (claim.release if keep else claim.delete)(api, self.name)
        except (WorkflowError, TimeoutError) as error:
            # If it was never seen, the failure to make it has been reported, and a warning would repeat that.
            if self._is_known_to_exist and not keep:
                name = claim.claim_name(self.name)
                logger.warning("claim %s was not deleted, and is left to `flowcage prune`: %s", name, describe(error))
