"""The runner's pod, and the two commands that run in it.

The runner is started by exec, because all that a container's main process writes goes to the node's logs.
"""

import math
from typing import Any, NamedTuple

from flowcage.sandbox.kubernetes.settings import Settings
from flowcage.sandbox.ownership import owner_labels
from flowcage.sandbox.runner import runner_command
from flowcage.seam.limits import Limits

Json = dict[str, Any]

CONTAINER = "runner"
NAME_LABEL = "app.kubernetes.io/name"
RUNNER_NAME = "flowcage-runner"

_NOBODY = 65534
_UNTIMED_RUN_SECONDS = 24 * 3600
# The ten minutes that a pod may wait in the pool, and one to wind up.
_SPARE_SECONDS = 11 * 60

# Nothing ever writes to the container's stdin. TERM must count as a failure, or the node forgets that it evicted us.
_IDLE = "trap 'exit 143' TERM; trap 'exit 0' USR1; read -r _"
# The pod ends with its runner, so one whose host has died stops by itself, and the node tells of an OOM kill.
# Stopping it at once would lose the exit status; stdin ends only when that is delivered or the host is gone.
_THEN_STOP_POD = '"$@"; code=$?; exec 3<&0; (while read -r _; do :; done; kill -USR1 1) <&3 >&- 2>&- & exit $code'


class HostPod(NamedTuple):
    """The pod that this process runs in."""

    namespace: str
    name: str
    uid: str


def exec_command(limits: Limits) -> list[str]:
    return ["/bin/sh", "-c", _THEN_STOP_POD, "sh", *runner_command(limits)]


def runner_pod(name: str, settings: Settings, limits: Limits, host: HostPod | None) -> Json:
    metadata: Json = {"name": name, "labels": {NAME_LABEL: RUNNER_NAME, **owner_labels()}}
    # An owner in another namespace counts as missing, and the cluster would delete the pod at once.
    if host and host.namespace == settings.namespace:
        metadata["ownerReferences"] = [{"apiVersion": "v1", "kind": "Pod", "name": host.name, "uid": host.uid}]
    spec = {
        "containers": [_container(settings.image, limits)],
        "restartPolicy": "Never",
        "activeDeadlineSeconds": _deadline_seconds(settings, limits),
        # With none, an evicted pod would vanish before we could read why.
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


def _container(image: str, limits: Limits) -> Json:
    memory = f"{limits.memory_mb}Mi"
    return {
        "name": CONTAINER,
        "image": image,
        "command": ["/bin/sh", "-c", _IDLE],
        "stdin": True,
        # All the memory is reserved, so that no script can push a node into evicting others. Scripts mostly wait,
        # so little CPU is.
        "resources": {"requests": {"memory": memory, "cpu": "25m"}, "limits": {"memory": memory, "cpu": "1"}},
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
    }


def _deadline_seconds(settings: Settings, limits: Limits) -> int:
    run_seconds = limits.run_timeout_ms / 1000 if limits.run_timeout_ms else _UNTIMED_RUN_SECONDS
    return min(math.ceil(settings.start_timeout_ms / 1000 + run_seconds) + _SPARE_SECONDS, 2**31 - 1)
