"""`KubernetesWorkspace`: locked pods of the user's image, on one claim for each run."""

import os
from typing import TYPE_CHECKING, Any

from pydantic import PrivateAttr

from flowcage.sandbox.kubernetes.lifecycle import remove_orphans
from flowcage.seam.errors import needs_extra
from flowcage.seam.workspace import DiskAddress
from flowcage.workspace.backend import Backend
from flowcage.workspace.disk import Disk
from flowcage.workspace.kubernetes.claim import disks_not_held
from flowcage.workspace.kubernetes.disk import ClaimDisk, address_of
from flowcage.workspace.kubernetes.settings import PodWorkspaceSettings

if TYPE_CHECKING:
    from flowcage.sandbox.kubernetes.api import Api, CredentialCache


class KubernetesWorkspace(Backend, PodWorkspaceSettings):
    """A copy of `folder` for each run, in a pod of `image`, which needs `sh`, `git` and coreutils.

    `runner_image` is the image that `KubernetesSandbox` takes, and the cluster and the pod's place in it are chosen
    as for that class. The files are on a claim of `storage_class`, by default the cluster's own. The node ends a pod
    after `lifetime_ms`. It starts only where a NetworkPolicy cuts it off.
    """

    _credentials: "CredentialCache" = PrivateAttr()

    if TYPE_CHECKING:
        # Otherwise type checkers derive a signature from the fields, in which `folder` cannot be positional.
        def __init__(
            self, folder: str | os.PathLike[str] = ".", *, image: str, runner_image: str, **settings: Any
        ) -> None: ...

    def model_post_init(self, _: Any, /) -> None:
        with needs_extra("kubernetes", "KubernetesWorkspace"):
            from flowcage.sandbox.kubernetes.api import CredentialCache
        self._credentials = CredentialCache(self.kubeconfig, self.context)

    def disk(self, name: str) -> Disk:
        return ClaimDisk(name, self, self._connect)

    async def disks(self) -> list[DiskAddress]:
        async with self._connect() as api:
            return [address_of(name, self) for name in await disks_not_held(api)]

    async def prune(self) -> list[str]:
        # Its pods carry the same labels as a script's.
        async with self._connect() as api:
            pods = await remove_orphans(api)
        return [*pods, *await super().prune()]

    def _connect(self) -> "Api":
        from flowcage.sandbox.kubernetes.api import Api

        return Api(self._credentials, self.namespace)
