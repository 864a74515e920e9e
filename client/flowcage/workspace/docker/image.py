"""What a workspace needs to know of the user's image."""

import posixpath
from collections.abc import Collection
from pathlib import PurePosixPath
from typing import NamedTuple

import docker

from flowcage.seam.errors import unavailable
from flowcage.seam.text import one_line


class Image(NamedTuple):
    id: str
    """All views use it, so that they stay alike if the tag moves during the run."""
    folder: str | None
    variables: dict[str, str]

    def variables_without(self, folders: Collection[str]) -> dict[str, str]:
        """The variables that name a path in one of `folders`, as PATH may, each with those paths taken out."""

        def is_outside(entry: str) -> bool:
            return not any(PurePosixPath(_absolute(entry)).is_relative_to(folder) for folder in folders)

        kept = {name: ":".join(filter(is_outside, value.split(":"))) for name, value in self.variables.items()}
        return {name: value for name, value in kept.items() if value != self.variables[name]}


def _absolute(path: str) -> str:
    return posixpath.normpath(f"/{path.lstrip('/')}")


def find_image(api: docker.APIClient, name: str) -> Image:
    try:
        found = api.inspect_image(name)
    except docker.errors.NotFound:
        raise unavailable(f"Docker has no image {name!r} for the workspace; pull or build it first") from None
    config = found.get("Config") or {}
    if declared := config.get("Volumes"):
        raise unavailable(
            f"the image {name!r} declares a volume ({one_line(', '.join(declared))}), "
            "which a command could fill beyond disk_mb; use an image without VOLUME"
        )
    folder = _absolute(config.get("WorkingDir") or "/")
    variables = dict(entry.split("=", 1) for entry in config.get("Env") or () if "=" in entry)
    return Image(found["Id"], None if folder == "/" else folder, variables)
