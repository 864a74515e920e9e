"""The `[sandbox]` table."""

from typing import Literal, Self

from pydantic import Field, model_validator

from flowcage.config.tables import FilePath, Table
from flowcage.sandbox.base import DEFAULT_WARM, Sandbox
from flowcage.seam.errors import misconfigured

DAEMON_SECONDS = 30
"""For the CLI's own requests to the daemon, where `daemon_timeout` is not set."""


class DockerTable(Table):
    image: str | None = Field(default=None, min_length=1)
    runtime: str | None = Field(default=None, min_length=1)
    daemon_timeout: float | None = Field(default=None, gt=0, allow_inf_nan=False)


class KubernetesTable(Table):
    image: str
    namespace: str | None = None
    kubeconfig: FilePath | None = None
    context: str | None = None
    image_pull_secrets: list[str] | None = None
    runtime_class: str | None = None
    node_selector: dict[str, str] | None = None
    tolerations: list[dict[str, str | int]] | None = None
    start_timeout_ms: int | None = None


class SandboxTable(Table):
    kind: Literal["docker", "process", "kubernetes"] | None = None
    warm: int | None = Field(default=None, ge=0)
    docker: DockerTable | None = None
    kubernetes: KubernetesTable | None = None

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
        warm = DEFAULT_WARM if self.warm is None else self.warm
        if self.chosen == "process":
            from flowcage.sandbox.process import ProcessSandbox

            return ProcessSandbox(warm=warm)
        if self.chosen == "kubernetes":
            from flowcage.sandbox.kubernetes import KubernetesSandbox

            if self.kubernetes is None:
                raise misconfigured(
                    "the Kubernetes sandbox needs the runner's image: build it with `flowcage image build --tag NAME`, "
                    'push it, and set image = "NAME" under [sandbox.kubernetes] in the file that you give to --config'
                )
            return KubernetesSandbox(**self.kubernetes.given(), warm=warm)
        from flowcage.sandbox.docker import DockerSandbox

        return DockerSandbox(**(self.docker.given() if self.docker else {}), warm=warm)
