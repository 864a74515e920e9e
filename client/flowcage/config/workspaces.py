"""The `[workspace]` table."""

from typing import Self

from pydantic import Field, model_validator

from flowcage.config.tables import FilePath, table_of
from flowcage.project.links import refuse_home
from flowcage.seam.workspace import Workspace
from flowcage.workspace.kubernetes.settings import PodSettings

DOCKER_KEYS = ("image", "runtime", "daemon_timeout")


class PodTable(table_of(PodSettings)):  # type: ignore[misc]
    runner_image: str = Field(pattern=r"^\S+$")
    kubeconfig: FilePath | None = None


class WorkspaceTable(table_of(Workspace)):  # type: ignore[misc]
    """With an `image` it describes a `DockerWorkspace`, and with `kubernetes` too a `KubernetesWorkspace`.

    With no `folder` it waits for a flag that gives one.
    """

    folder: FilePath | None = None
    allow_hosts: list[str] | None = None
    env: dict[str, str] | None = Field(default=None, repr=False)
    read_only: list[FilePath] | None = None
    image: str | None = Field(default=None, min_length=1)
    runtime: str | None = Field(default=None, min_length=1)
    daemon_timeout: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    kubernetes: PodTable | None = None

    @model_validator(mode="after")
    def _is_of_one_kind(self) -> Self:
        if self.kubernetes and (idle := self.given().keys() & {"read_only", "runtime", "daemon_timeout"}):
            raise ValueError(f"{min(idle)} does not go with [workspace.kubernetes]; leave one of them out")
        if self.read_only is not None and self.given().keys() & DOCKER_KEYS:
            raise ValueError("read_only is for bubblewrap, and image, runtime and daemon_timeout are for Docker")
        return self

    def build(self) -> Workspace | None:
        if self.folder is None:
            return None
        refuse_home(self.folder)
        if self.kubernetes:
            from flowcage.workspace.kubernetes.workspace import KubernetesWorkspace

            settings = self.given()
            pod = settings.pop("kubernetes").given()
            return KubernetesWorkspace(**settings, **pod)
        if self.given().keys() & DOCKER_KEYS:
            from flowcage.workspace.docker import DockerWorkspace

            return DockerWorkspace(**self.given())
        from flowcage.workspace.bubblewrap import BubblewrapWorkspace

        return BubblewrapWorkspace(**self.given())
