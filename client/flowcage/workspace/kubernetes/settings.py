"""The settings of a workspace in a pod."""

from pydantic import Field, StrictInt

from flowcage.sandbox.kubernetes.settings import ClusterSettings, Image
from flowcage.seam.workspace import Workspace


class PodSettings(ClusterSettings):
    """The keys of `[workspace.kubernetes]`."""

    runner_image: Image
    lifetime_ms: StrictInt = Field(default=24 * 3600 * 1000, ge=1)


class PodWorkspaceSettings(Workspace, PodSettings):
    """All the fields of `KubernetesWorkspace`, for the modules that it is built from."""

    image: Image
