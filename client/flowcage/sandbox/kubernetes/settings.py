"""The settings of a Kubernetes sandbox, checked."""

from pathlib import Path
from typing import Annotated

from pydantic import Field, StrictInt

from flowcage.sandbox.ownership import ABANDONED_SECONDS
from flowcage.seam.model import Frozen

DEFAULT_NAMESPACE = "flowcage"
DEFAULT_START_TIMEOUT_MS = 120_000
Image = Annotated[str, Field(pattern=r"^\S+$")]


class ClusterSettings(Frozen):
    """Which cluster, and where in it a pod goes.

    Values that the API server validates well, such as the keys of a toleration, are not validated here.
    """

    namespace: str = Field(default=DEFAULT_NAMESPACE, pattern=r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?$", max_length=63)
    kubeconfig: Path | None = None
    context: str | None = Field(default=None, min_length=1)
    image_pull_secrets: list[str] = Field(default_factory=list)
    runtime_class: str | None = Field(default=None, min_length=1)
    node_selector: dict[str, str] | None = None
    tolerations: list[dict[str, str | StrictInt]] = Field(default_factory=list)
    # With a longer timeout, another engine's `prune` could take a pod that is still starting for an orphan.
    start_timeout_ms: int = Field(default=DEFAULT_START_TIMEOUT_MS, strict=True, ge=1, le=ABANDONED_SECONDS * 1000)


class KubernetesSettings(ClusterSettings):
    """The arguments of `KubernetesSandbox`, and the keys of `[sandbox.kubernetes]`."""

    image: Image
