"""A view's pod, and the commands that start things in it.

Exec cannot choose a user, so commands could keep their own container's first process from ever ending. The pod's main
container is therefore an idle one of the runner's image, which commands cannot see, and which ends when the host's
stream does. Commands run in a sidecar: the node stops it with the main container, and restarts it if it dies alone.

The sidecar mounts only its view's parts. The checkout's pod has one more container, also out of the commands' sight,
which mounts the whole claim, to make, measure and delete parts.
"""

from collections.abc import Sequence
from typing import NamedTuple

from flowcage.sandbox.kubernetes.pod import CONTAINER, IDLE, HostPod, Json, Role, locked_container, locked_pod
from flowcage.workspace import layout
from flowcage.workspace.instance import SPARE_PROCESSES
from flowcage.workspace.kubernetes import parts
from flowcage.workspace.kubernetes.claim import DISK_LABEL, claim_name
from flowcage.workspace.kubernetes.settings import PodWorkspaceSettings

WORKSPACE = Role("workspace", "lifetime_ms")
MAIN_CONTAINER, SIDECAR, DISK_CONTAINER = CONTAINER, "workspace", "disk"
# Runs in the main container, and stops it when the host's stream ends.
STOP_ON_DISCONNECT = ("/bin/sh", "-c", "while read -r _; do :; done; kill -USR1 1")
_CLOSED = "/flowcage/closed"
TERMINATION_LOG = f"{_CLOSED}/{parts.LOG}"
"""The node mounts a file of its own disk in every container, for anyone to write. Here no command can reach it."""

_MAIN_MB, _MAIN_WITH_RELAY_MB, _DISK_MB = 64, 256, 128
_CLAIM, _SHARED_MEMORY, _ACCOUNTS = "claim", "shared-memory", "accounts"
# The output is discarded so that commands cannot write to the node's logs. Waiting for the subshell reaps orphans.
_FIRST_PROCESS = "exec >/dev/null 2>&1; until (read -r _); [ $? = 1 ]; do :; done"


class PodPlan(NamedTuple):
    """Which view of which disk a pod holds."""

    settings: PodWorkspaceSettings
    disk: str
    user: int
    view: str
    folder: str

    @property
    def mounts(self) -> list[layout.Mount]:
        return layout.mounts(self.view, self.folder)


def workspace_pod(name: str, plan: PodPlan, host: HostPod | None, node: str | None = None) -> Json:
    settings = plan.settings
    main_mb = _MAIN_WITH_RELAY_MB if settings.needs_relay else _MAIN_MB
    main = locked_container(MAIN_CONTAINER, settings.runner_image, IDLE, main_mb)
    pod = locked_pod(name, settings, host, main, settings.lifetime_ms / 1000)
    metadata, spec = pod["metadata"], pod["spec"]
    metadata["labels"] |= {"app.kubernetes.io/component": WORKSPACE.name, DISK_LABEL: plan.disk}
    metadata["annotations"] = {_annotation(path): text for path, text in layout.accounts(plan.user).items()}
    # The node gives a new volume to this group. With the default policy it would change every file at every start.
    spec["securityContext"] |= {"fsGroup": plan.user, "fsGroupChangePolicy": "OnRootMismatch"}
    spec |= {
        "initContainers": [_disk_container(plan), _sidecar(plan)] if plan.view == layout.CHECKOUT else [_sidecar(plan)],
        "volumes": _volumes(plan),
        # This hides the address of the cluster's resolver.
        "dnsPolicy": "None",
        "dnsConfig": {"nameservers": ["127.0.0.1"]},
    }
    if node is not None:
        # Unlike `nodeName`, this goes through the scheduler, so the pod waits while the node is full.
        terms = [{"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}]
        required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
        spec["affinity"] = {"nodeAffinity": required}
    return pod


def _annotation(path: str) -> str:
    return f"flowcage{path.replace('/', '.')}"


def _volumes(plan: PodPlan) -> list[Json]:
    accounts = [
        {"path": name, "fieldRef": {"apiVersion": "v1", "fieldPath": f"metadata.annotations['{name}']"}}
        for name in map(_annotation, layout.accounts(plan.user))
    ]
    size = layout.shared_memory_bytes(plan.settings)
    return [
        {"name": _SHARED_MEMORY, "emptyDir": {"medium": "Memory", "sizeLimit": str(size)}},
        {"name": _CLAIM, "persistentVolumeClaim": {"claimName": claim_name(plan.disk)}},
        {"name": _ACCOUNTS, "downwardAPI": {"items": accounts, "defaultMode": 0o444}},
    ]


def _container(name: str, plan: PodPlan, script: str, memory_mb: int, cpus: int, mounts: list[Json]) -> Json:
    container = locked_container(name, plan.settings.image, script, memory_mb, cpus)
    container["securityContext"] |= dict.fromkeys(("runAsUser", "runAsGroup"), plan.user)
    return container | {"restartPolicy": "Always", "volumeMounts": mounts, "env": [], "envFrom": []}


def _disk_container(plan: PodPlan) -> Json:
    """It has no `workingDir`, so its programs start in the image's own."""
    container = _container(DISK_CONTAINER, plan, IDLE, _DISK_MB, 1, [{"name": _CLAIM, "mountPath": parts.CLAIM_ROOT}])
    # The node waits for this hook before it mounts the next container's parts, which it would otherwise make as
    # root. A failure is ignored here, because the host repeats the command and can then read the error.
    hook = ["/bin/sh", "-c", '"$@" || :', "sh", *parts.make(plan.disk, plan.mounts)]
    return container | {"lifecycle": {"postStart": {"exec": {"command": hook}}}}


def _sidecar(plan: PodPlan) -> Json:
    settings = plan.settings
    mounts = [
        *(_mount(_CLAIM, parts.sub_path(plan.disk, part), path, writable=may) for part, path, may in plan.mounts),
        *(_mount(_ACCOUNTS, _annotation(path), path, writable=False) for path in layout.accounts(plan.user)),
        _mount(_CLAIM, parts.closed_sub_path(plan.disk), _CLOSED, writable=False),
        {"name": _SHARED_MEMORY, "mountPath": layout.SHARED_MEMORY},
    ]
    script = f"{_limit_processes(settings)}; {_FIRST_PROCESS}"
    container = _container(SIDECAR, plan, script, settings.memory_mb, settings.cpus, mounts)
    return container | {"workingDir": "/", "terminationMessagePath": TERMINATION_LOG}


def _mount(volume: str, sub_path: str, path: str, *, writable: bool) -> Json:
    # The server leaves out a false value, and its answer is compared with this.
    return {"name": volume, "subPath": sub_path, "mountPath": path} | ({} if writable else {"readOnly": True})


def _limit_processes(settings: PodWorkspaceSettings) -> str:
    """Return shell code that limits processes, for which a pod has no setting."""
    processes = settings.processes + SPARE_PROCESSES
    return f"ulimit -u {processes} 2>/dev/null || ulimit -p {processes} || exit"


def limited(settings: PodWorkspaceSettings, arguments: Sequence[str]) -> list[str]:
    return ["/bin/sh", "-c", f'{_limit_processes(settings)}; exec "$@"', "sh", *arguments]
