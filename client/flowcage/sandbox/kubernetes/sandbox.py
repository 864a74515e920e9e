"""`KubernetesSandbox`: starts a pod for each run."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from pydantic import ValidationError

from flowcage.sandbox.base import DEFAULT_WARM, Sandbox, SandboxInstance
from flowcage.sandbox.kubernetes.instance import KubernetesInstance
from flowcage.sandbox.kubernetes.lifecycle import remove_orphans
from flowcage.sandbox.kubernetes.settings import DEFAULT_NAMESPACE, DEFAULT_START_TIMEOUT_MS, KubernetesSettings
from flowcage.seam.errors import invalid, needs_extra
from flowcage.seam.limits import Limits
from flowcage.seam.text import faults_text

if TYPE_CHECKING:
    from flowcage.sandbox.kubernetes.api import Api


class KubernetesSandbox(Sandbox):
    """Runs each script in a pod of its own. docs/deploy.md says how to prepare the cluster.

    `image` is the runner's image as the nodes can pull it. Without `kubeconfig`, the cluster is the one that
    kubectl would use, or else the one that this process runs in. `node_selector` and `tolerations` are written as
    in a pod's manifest. `start_timeout_ms` bounds the wait for a node, the image and the container together.
    """

    def __init__(
        self,
        *,
        image: str,
        namespace: str = DEFAULT_NAMESPACE,
        kubeconfig: str | os.PathLike[str] | None = None,
        context: str | None = None,
        image_pull_secrets: Sequence[str] = (),
        runtime_class: str | None = None,
        node_selector: Mapping[str, str] | None = None,
        tolerations: Sequence[Mapping[str, str | int]] = (),
        start_timeout_ms: int = DEFAULT_START_TIMEOUT_MS,
        warm: int = DEFAULT_WARM,
    ) -> None:
        arguments = locals()
        super().__init__(warm=warm)
        try:
            self._settings = KubernetesSettings(**{name: arguments[name] for name in KubernetesSettings.model_fields})
        except ValidationError as error:
            raise invalid(f"invalid Kubernetes settings: {faults_text(error.errors())}") from None
        with needs_extra("kubernetes", "KubernetesSandbox"):
            from flowcage.sandbox.kubernetes.api import CredentialCache
        self._credentials = CredentialCache(self._settings.kubeconfig, self._settings.context)

    async def launch(self, limits: Limits) -> SandboxInstance:
        instance = KubernetesInstance(self._connect(), self._settings, limits)
        try:
            await instance.start()
        except BaseException:
            await instance.destroy()
            raise
        return instance

    async def prune(self) -> list[str]:
        async with self._connect() as api:
            return await remove_orphans(api)

    def _connect(self) -> "Api":
        from flowcage.sandbox.kubernetes.api import Api

        return Api(self._credentials, self._settings.namespace)
