"""The manifests of locked-down pods, and the commands that run in a runner's pod.

The runner is started by exec, because all that a container's main process writes goes to the node's logs.
"""

import math
from typing import Any, NamedTuple

from flowcage.sandbox.kubernetes.settings import ClusterSettings, KubernetesSettings
from flowcage.sandbox.ownership import owner_labels
from flowcage.sandbox.runner import runner_command
from flowcage.seam.limits import Limits

Json = dict[str, Any]

CONTAINER = "runner"
NAME_LABEL = "app.kubernetes.io/name"
RUNNER_NAME = "flowcage-runner"

_NOBODY = 65534
_UNTIMED_RUN_SECONDS = 24 * 3600
# Ten minutes that a pod may wait in the pool, and one to shut down.
_SPARE_SECONDS = 11 * 60

# The main process only waits: nothing writes to its stdin. TERM must end it with a failure, or the pod's status
# would not record an eviction.
IDLE = "trap 'exit 143' TERM; trap 'exit 0' USR1; read -r _"
# The pod stops after its runner, so that it ends by itself if the host dies, and the node reports an OOM kill.
# Stopping at once would lose the exit status, so this waits for stdin to end: the status has arrived or the host died.
_THEN_STOP_POD = '"$@"; code=$?; exec 3<&0; (while read -r _; do :; done; kill -USR1 1) <&3 >&- 2>&- & exit $code'


class HostPod(NamedTuple):
    """The pod that this process runs in."""

    namespace: str
    name: str
    uid: str


class Role(NamedTuple):
    """What a pod is for, and which setting gives its deadline. Both are used in error messages."""

    name: str
    deadline_setting: str


RUNNER = Role("runner", "run_timeout_ms")


def exec_command(limits: Limits) -> list[str]:
    return ["/bin/sh", "-c", _THEN_STOP_POD, "sh", *runner_command(limits)]


def runner_pod(name: str, settings: KubernetesSettings, limits: Limits, host: HostPod | None) -> Json:
    run_seconds = limits.run_timeout_ms / 1000 if limits.run_timeout_ms else _UNTIMED_RUN_SECONDS
    container = locked_container(CONTAINER, settings.image, IDLE, limits.memory_mb)
    return locked_pod(name, settings, host, container, run_seconds + _SPARE_SECONDS)


def locked_pod(name: str, settings: ClusterSettings, host: HostPod | None, container: Json, seconds: float) -> Json:
    """Build a pod's manifest. The node ends the pod after `start_timeout_ms` plus `seconds`."""
    metadata: Json = {"name": name, "labels": {NAME_LABEL: RUNNER_NAME, **owner_labels()}}
    # An owner in another namespace counts as missing, and the cluster would delete the pod at once.
    if host and host.namespace == settings.namespace:
        metadata["ownerReferences"] = [{"apiVersion": "v1", "kind": "Pod", "name": host.name, "uid": host.uid}]
    spec = {
        "containers": [container],
        "restartPolicy": "Never",
        "activeDeadlineSeconds": min(math.ceil(settings.start_timeout_ms / 1000 + seconds), 2**31 - 1),
        # With no grace period, an evicted pod would vanish before the reason could be read.
        "terminationGracePeriodSeconds": 5,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": _NOBODY,
            "runAsGroup": _NOBODY,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "imagePullSecrets": [{"name": secret} for secret in settings.image_pull_secrets],
        "runtimeClassName": settings.runtime_class,
        "nodeSelector": settings.node_selector,
        "tolerations": list(settings.tolerations),
    }
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def locked_container(name: str, image: str, script: str, memory_mb: int, cpus: int = 1) -> Json:
    memory = f"{memory_mb}Mi"
    return {
        "name": name,
        "image": image,
        "command": ["/bin/sh", "-c", script],
        "stdin": True,
        # All the memory is reserved, so that no script can push a node into evicting others. Scripts mostly wait,
        # so little CPU is reserved.
        "resources": {"requests": {"memory": memory, "cpu": "25m"}, "limits": {"memory": memory, "cpu": str(cpus)}},
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
    }
