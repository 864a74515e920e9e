"""The errors for an API server that refuses a request or cannot be reached."""

import json
from http import HTTPStatus
from typing import NamedTuple, Self

from flowcage.seam.errors import ErrorCode, WorkflowError
from flowcage.seam.text import one_line

MANIFESTS = "the manifests in deploy/kubernetes"
CLAIMS = "persistentvolumeclaims"


class Permission(NamedTuple):
    verb: str
    resource: str
    group: str = ""

    def __str__(self) -> str:
        return f"'{self.verb}' on {self.resource}"


class Unreachable(WorkflowError):
    def __init__(self, server: str, cause: str) -> None:
        super().__init__(
            ErrorCode.SANDBOX_UNAVAILABLE,
            f"cannot reach the Kubernetes API server at {server} ({one_line(cause, 300)}): "
            "check the network, and that kubeconfig and context name the right cluster",
        )


class Refused(WorkflowError):
    def __init__(self, status: int, message: str, *, is_over_quota: bool = False) -> None:
        super().__init__(ErrorCode.SANDBOX_UNAVAILABLE, message)
        self.status = status
        self.is_over_quota = is_over_quota

    @classmethod
    def from_reply(cls, status: int, body: bytes, permission: Permission, namespace: str) -> Self:
        said = one_line(_message_in(body), 600)
        is_over_quota = "exceeded quota" in said
        if status == HTTPStatus.UNAUTHORIZED or 'User "system:anonymous"' in said:
            message = "the cluster did not accept the credentials: log in again, or check the kubeconfig's user"
        elif f"cannot {permission.verb} resource" in said:
            message = f"{forbidden(permission, namespace)} ({said})"
        elif is_over_quota and permission.resource == CLAIMS:
            message = (
                f"the storage quota of namespace {namespace} is used up: "
                f"raise it, lower disk_mb, or free disks with `flowcage prune` and `flowcage rm` ({said})"
            )
        elif is_over_quota:
            message = (
                f"the quota of namespace {namespace} is used up: "
                f"raise it, or lower max_concurrent_runs, warm or memory_mb ({said})"
            )
        elif status == HTTPStatus.TOO_MANY_REQUESTS:
            message = "the API server keeps throttling the host: start fewer runs at once, or raise its API priority"
        elif said == f'namespaces "{namespace}" not found':
            message = f"there is no namespace {namespace}: apply {MANIFESTS}, or set namespace"
        else:
            message = f"the cluster refused {permission} in namespace {namespace} (HTTP {status}): {said}"
        return cls(status, message, is_over_quota=is_over_quota)


def forbidden(permission: Permission, namespace: str) -> str:
    return f"forbidden: the host lacks {permission} in namespace {namespace}; bind it to the role in {MANIFESTS}"


def _message_in(body: bytes) -> str:
    try:
        return str(json.loads(body)["message"])
    except (ValueError, KeyError, TypeError):  # A proxy's own error page.
        return body.decode(errors="replace")
