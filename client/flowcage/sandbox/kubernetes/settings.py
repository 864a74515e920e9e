"""The settings of a Kubernetes sandbox, checked."""

from pathlib import Path

from pydantic import Field, StrictInt

from flowcage.sandbox.ownership import ABANDONED_SECONDS
from flowcage.seam.model import Frozen


class Settings(Frozen):
    """What the API server checks well, such as the keys of a toleration, is left to it."""

    image: str = Field(pattern=r"^\S+$")
    namespace: str = Field(pattern=r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?$", max_length=63)
    kubeconfig: Path | None
    context: str | None = Field(min_length=1)
    image_pull_secrets: tuple[str, ...]
    runtime_class: str | None = Field(min_length=1)
    node_selector: dict[str, str] | None
    tolerations: tuple[dict[str, str | StrictInt], ...]
    # Any longer, and another engine's sweep would take a pod that is still starting for an orphan.
    start_timeout_ms: int = Field(strict=True, ge=1, le=ABANDONED_SECONDS * 1000)
