"""One locked container per run."""

from flowcage.sandbox.docker.image import build_image
from flowcage.sandbox.docker.sandbox import DockerSandbox

__all__ = ["DockerSandbox", "build_image"]
