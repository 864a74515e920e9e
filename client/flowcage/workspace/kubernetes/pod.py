"""A workspace's pod, and the commands that start things in it.

Exec cannot choose a user, so commands could keep their own container's first process from ever ending. The pod's main
container is therefore an idle one of the runner's image, which commands cannot see, and which ends when the host's
stream does. Commands run in a sidecar: the node stops it with the main container, and restarts it if it dies alone.
"""

from collections.abc import Sequence

from flowcage.sandbox.kubernetes.pod import CONTAINER, IDLE, HostPod, Json, Role, locked_container, locked_pod
from flowcage.workspace.instance import SPARE_PROCESSES, file_systems, random_user
from flowcage.workspace.kubernetes.settings import PodWorkspaceSettings

WORKSPACE = Role("workspace", "lifetime_ms")
MAIN_CONTAINER, SIDECAR = CONTAINER, "workspace"
# Runs in the main container, and stops it when the host's stream ends.
STOP_ON_DISCONNECT = ("/bin/sh", "-c", "while read -r _; do :; done; kill -USR1 1")

_MAIN_MB, _MAIN_WITH_RELAY_MB = 64, 256
# The output is discarded so that commands cannot write to the node's logs. Waiting for the subshell reaps orphans.
_FIRST_PROCESS = "exec >/dev/null 2>&1; until (read -r _); [ $? = 1 ]; do :; done"


def workspace_pod(name: str, settings: PodWorkspaceSettings, host: HostPod | None) -> Json:
    main_mb = _MAIN_WITH_RELAY_MB if settings.allow_hosts else _MAIN_MB
    main = locked_container(MAIN_CONTAINER, settings.runner_image, IDLE, main_mb)
    pod = locked_pod(name, settings, host, main, settings.lifetime_ms / 1000)
    pod["metadata"]["labels"]["app.kubernetes.io/component"] = WORKSPACE.name
    pod["spec"] |= {
        "initContainers": [_sidecar(settings)],
        "volumes": [
            {"name": _volume(place), "emptyDir": {"medium": "Memory", "sizeLimit": str(size)}}
            for place, size in file_systems(settings).items()
        ],
        # This hides the address of the cluster's resolver.
        "dnsPolicy": "None",
        "dnsConfig": {"nameservers": ["127.0.0.1"]},
    }
    return pod


def _sidecar(settings: PodWorkspaceSettings) -> Json:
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


def _limits(settings: PodWorkspaceSettings) -> str:
    """Return shell code that limits processes and file size, for which a pod has no setting.

    The size limit is for /dev/termination-log, the only file that the pod can write on the node's disk.
    """
    processes, blocks = settings.processes + SPARE_PROCESSES, file_systems(settings)["/workspace"] // 512
    return f"ulimit -f {blocks} && {{ ulimit -u {processes} 2>/dev/null || ulimit -p {processes}; }} || exit"


def limited(settings: PodWorkspaceSettings, arguments: Sequence[str]) -> list[str]:
    return ["/bin/sh", "-c", f'{_limits(settings)}; exec "$@"', "sh", *arguments]
