"""The fields of `BubblewrapWorkspace`, for the modules that it is built from."""

from pydantic import StrictBool

from flowcage.seam.workspace import AbsolutePath, Workspace


class BubblewrapSettings(Workspace):
    read_only: tuple[AbsolutePath, ...] = ()
    toolchains: StrictBool = True
