"""A workspace on Docker: a volume for each part of the disk, and a locked container for each view."""

from flowcage.workspace.docker.volumes import remove_disk
from flowcage.workspace.docker.workspace import DockerWorkspace

__all__ = ["DockerWorkspace", "remove_disk"]
