"""What `flowcage doctor` checks of a cluster before it tries a workspace there."""

from flowcage.sandbox.findings import Finding
from flowcage.sandbox.kubernetes.doctor import POD_PERMISSIONS, permissions
from flowcage.sandbox.kubernetes.errors import Permission
from flowcage.seam.errors import WorkflowError
from flowcage.workspace.kubernetes.claim import CLAIM_PERMISSIONS
from flowcage.workspace.kubernetes.workspace import KubernetesWorkspace

_NEEDED = (*POD_PERMISSIONS, *CLAIM_PERMISSIONS, Permission("list", "networkpolicies", "networking.k8s.io"))


async def permissions_finding(workspace: KubernetesWorkspace) -> Finding:
    """A trial would not show them all: only a run that waits changes its claim."""
    try:
        async with workspace._connect() as api:
            return await permissions(api, "workspace rights", _NEEDED, "run pods and keep claims")
    except WorkflowError as error:
        return Finding("workspace rights", False, error.message)
