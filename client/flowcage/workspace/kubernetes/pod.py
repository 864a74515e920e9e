"""A workspace's pod, and the commands that start things in it.

Exec cannot choose a user, so commands could keep their container's first process from ever ending. The pod's main
container is therefore an idle one of the runner's image, which they cannot see, and which ends with the host's
stream. Theirs is its sidecar: the node stops it with the main one, and starts it again if it dies alone.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from flowcage.sandbox.kubernetes.pod import CONTAINER, IDLE, HostPod, Json, Role, locked_container, locked_pod
from flowcage.workspace.instance import SPARE_PROCESSES, file_systems, random_user

if TYPE_CHECKING:
    from flowcage.workspace.kubernetes.workspace import KubernetesWorkspace

WORKSPACE = Role("workspace", "lifetime_ms")
KEEPER, SIDECAR = CONTAINER, "workspace"
LIFELINE = ("/bin/sh", "-c", "while read -r _; do :; done; kill -USR1 1")

_KEEPER_MB, _KEEPER_WITH_RELAY_MB = 64, 256
# Its output would be a way into the node's logs. While it waits for the subshell, it reaps every orphan.
_FIRST_PROCESS = "exec >/dev/null 2>&1; until (read -r _); [ $? = 1 ]; do :; done"


def workspace_pod(name: str, settings: "KubernetesWorkspace", host: HostPod | None) -> Json:
    keeper_mb = _KEEPER_WITH_RELAY_MB if settings.allow_hosts else _KEEPER_MB
    keeper = locked_container(KEEPER, settings.runner_image, IDLE, keeper_mb)
    pod = locked_pod(name, settings, host, keeper, settings.lifetime_ms / 1000)
    pod["metadata"]["labels"]["app.kubernetes.io/component"] = WORKSPACE.name
    pod["spec"] |= {
        "initContainers": [_sidecar(settings)],
        "volumes": [
            {"name": _volume(place), "emptyDir": {"medium": "Memory", "sizeLimit": str(size)}}
            for place, size in file_systems(settings).items()
        ],
        # So that it is not told where the cluster's resolver is.
        "dnsPolicy": "None",
        "dnsConfig": {"nameservers": ["127.0.0.1"]},
    }
    return pod


def _sidecar(settings: "KubernetesWorkspace") -> Json:
    script = f"{_limits(settings)}; {_FIRST_PROCESS}"
    container = locked_container(SIDECAR, settings.image, script, settings.memory_mb, settings.cpus)
    container["securityContext"] |= dict.fromkeys(("runAsUser", "runAsGroup"), random_user())
    return container | {
        "restartPolicy": "Always",
        "workingDir": "/",
        "volumeMounts": [{"name": _volume(place), "mountPath": place} for place in file_systems(settings)],
        "env": [],
        "envFrom": [],
    }


def _volume(place: str) -> str:
    return place.rpartition("/")[2]


def _limits(settings: "KubernetesWorkspace") -> str:
    """A pod has no setting for either. The one file that it can write on the node's disk is /dev/termination-log."""
    processes, blocks = settings.processes + SPARE_PROCESSES, file_systems(settings)["/workspace"] // 512
    return f"ulimit -f {blocks} && {{ ulimit -u {processes} 2>/dev/null || ulimit -p {processes}; }} || exit"


def limited(settings: "KubernetesWorkspace", arguments: Sequence[str]) -> list[str]:
    return ["/bin/sh", "-c", f'{_limits(settings)}; exec "$@"', "sh", *arguments]
