"""The `[sandbox]` table."""

from typing import TYPE_CHECKING, Literal, Self

from pydantic import Field, model_validator

from flowcage.config.tables import FilePath, Table, table_of
from flowcage.sandbox.base import DEFAULT_WARM, Sandbox
from flowcage.sandbox.kubernetes.settings import KubernetesSettings
from flowcage.sandbox.settings import DockerSettings, ProcessSettings
from flowcage.seam.errors import misconfigured

if TYPE_CHECKING:
    from flowcage.sandbox.process import ProcessSandbox

DAEMON_SECONDS = DockerSettings.daemon_timeout
"""The timeout of the CLI's own requests to the daemon, where `daemon_timeout` is not set."""


class DockerTable(table_of(DockerSettings, without=("warm",))):  # type: ignore[misc]
    pass


class ProcessTable(table_of(ProcessSettings, without=("warm",))):  # type: ignore[misc]
    pass


class KubernetesTable(table_of(KubernetesSettings)):  # type: ignore[misc]
    kubeconfig: FilePath | None = None


class SandboxTable(Table):
    kind: Literal["docker", "process", "kubernetes"] | None = None
    warm: int | None = Field(default=None, ge=0)
    docker: DockerTable | None = None
    kubernetes: KubernetesTable | None = None
    process: ProcessTable | None = None
    """This table does not choose the process sandbox, which is the weakest. It also applies after a fallback."""

    @model_validator(mode="after")
    def _is_unambiguous(self) -> Self:
        if self.docker and self.kubernetes and self.kind is None:
            raise ValueError('has tables for two sandboxes; choose one with kind = "docker" or kind = "kubernetes"')
        return self

    @property
    def chosen(self) -> Literal["docker", "process", "kubernetes"] | None:
        """The sandbox that `kind` names, or else the one that has a table: its settings rule out a fallback."""
        return self.kind or ("docker" if self.docker else "kubernetes" if self.kubernetes else None)

    def build(self) -> Sandbox:
        if self.chosen == "process":
            return self.build_process()
        if self.chosen == "kubernetes":
            from flowcage.sandbox.kubernetes import KubernetesSandbox

            if self.kubernetes is None:
                raise misconfigured(
                    "the Kubernetes sandbox needs the runner's image: build it with `flowcage image build --tag NAME`, "
                    'push it, and set image = "NAME" under [sandbox.kubernetes] in the file that you give to --config'
                )
            return KubernetesSandbox(**self.kubernetes.given(), warm=self._warm)
        from flowcage.sandbox.docker import DockerSandbox

        return DockerSandbox(**(self.docker.given() if self.docker else {}), warm=self._warm)

    def build_process(self) -> "ProcessSandbox":
        from flowcage.sandbox.process import ProcessSandbox

        return ProcessSandbox(**(self.process.given() if self.process else {}), warm=self._warm)

    @property
    def _warm(self) -> int:
        return DEFAULT_WARM if self.warm is None else self.warm
