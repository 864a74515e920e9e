"""Namespaces on this machine, with its programs and no daemon."""

from flowcage.workspace.bubblewrap.disk import remove_disk
from flowcage.workspace.bubblewrap.workspace import BubblewrapWorkspace

__all__ = ["BubblewrapWorkspace", "remove_disk"]
