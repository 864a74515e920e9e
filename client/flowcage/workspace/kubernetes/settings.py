"""What a workspace on a cluster has beyond any other: the keys of `[workspace.kubernetes]`."""

from pydantic import Field, StrictInt

from flowcage.sandbox.kubernetes.settings import ClusterSettings, Image


class PodSettings(ClusterSettings):
    runner_image: Image
    lifetime_ms: StrictInt = Field(default=24 * 3600 * 1000, ge=1)
