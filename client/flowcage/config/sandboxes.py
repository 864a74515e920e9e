"""The `[sandbox]` table."""

from typing import TYPE_CHECKING, Literal, Self

from pydantic import Field, model_validator

from flowcage.config.tables import FilePath, Table, table_of
from flowcage.sandbox.base import DEFAULT_WARM, Sandbox
from flowcage.sandbox.kubernetes.settings import KubernetesSettings
from flowcage.seam.errors import misconfigured

if TYPE_CHECKING:
    from flowcage.sandbox.process import ProcessSandbox

DAEMON_SECONDS = 30
"""For the CLI's own requests to the daemon, where `daemon_timeout` is not set."""


class DockerTable(Table):
    image: str | None = Field(default=None, min_length=1)
    runtime: str | None = Field(default=None, min_length=1)
    daemon_timeout: float | None = Field(default=None, gt=0, allow_inf_nan=False)


class ProcessTable(Table):
    bubblewrap: bool | None = None


class KubernetesTable(table_of(KubernetesSettings)):  # type: ignore[misc]
    image: str
    kubeconfig: FilePath | None = None


class SandboxTable(Table):
    kind: Literal["docker", "process", "kubernetes"] | None = None
    warm: int | None = Field(default=None, ge=0)
    docker: DockerTable | None = None
    kubernetes: KubernetesTable | None = None
    process: ProcessTable | None = None
    """It does not choose that sandbox, which is the weakest, and it also holds for a fallback to it."""

    @model_validator(mode="after")
    def _is_unambiguous(self) -> Self:
        if self.docker and self.kubernetes and self.kind is None:
            raise ValueError('has tables for two sandboxes; choose one with kind = "docker" or kind = "kubernetes"')
        return self

    @property
    def chosen(self) -> Literal["docker", "process", "kubernetes"] | None:
        """Whoever wrote settings for a sandbox means to use it, and not to fall back to another."""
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
