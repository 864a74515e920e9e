"""The settings of a workspace in a pod."""

from pydantic import Field, StrictInt

from flowcage.sandbox.kubernetes.settings import ClusterSettings, Image
from flowcage.seam.workspace import Workspace


class PodSettings(ClusterSettings):
    """The keys of `[workspace.kubernetes]`."""

    runner_image: Image
    storage_class: str | None = Field(default=None, pattern=r"^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$", max_length=253)
    lifetime_ms: StrictInt = Field(default=24 * 3600 * 1000, ge=1)


class PodWorkspaceSettings(Workspace, PodSettings):
    """All the fields of `KubernetesWorkspace`, for the modules that it is built from."""

    image: Image
