"""The `[workspace]` table."""

from typing import Self

from pydantic import model_validator

from flowcage.config.sandboxes import DockerTable
from flowcage.config.tables import FilePath, table_of
from flowcage.project.links import refuse_home
from flowcage.seam.workspace import Workspace
from flowcage.workspace.kubernetes.settings import PodSettings

DOCKER_KEYS = tuple(DockerTable.model_fields)
BUBBLEWRAP_KEYS = ("read_only", "toolchains")


class PodTable(table_of(PodSettings)):  # type: ignore[misc]
    kubeconfig: FilePath | None = None


class WorkspaceTable(DockerTable, table_of(Workspace)):  # type: ignore[misc]
    """A `BubblewrapWorkspace`, with `image` a `DockerWorkspace`, or with `kubernetes` a `KubernetesWorkspace`.

    Without `folder` there is no workspace, unless a flag gives the folder.
    """

    folder: FilePath | None = None
    allow_hosts: list[str] | None = None
    read_only: list[FilePath] | None = None
    toolchains: bool | None = None
    kubernetes: PodTable | None = None

    @model_validator(mode="after")
    def _is_of_one_kind(self) -> Self:
        not_for_pods = self.given().keys() & {*BUBBLEWRAP_KEYS, "runtime", "daemon_timeout"}
        if self.kubernetes and not_for_pods:
            raise ValueError(f"{min(not_for_pods)} does not go with [workspace.kubernetes]; leave one of them out")
        for_bubblewrap = self.given().keys() & BUBBLEWRAP_KEYS
        if for_bubblewrap and self.given().keys() & DOCKER_KEYS:
            raise ValueError(
                f"{min(for_bubblewrap)} is for bubblewrap, and image, runtime and daemon_timeout are for Docker"
            )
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
