"""Checking that a cluster is prepared for runners, with no more rights than the host has."""

from collections.abc import Awaitable, Sequence
from typing import TYPE_CHECKING

import anyio

from flowcage.sandbox.findings import Finding
from flowcage.sandbox.kubernetes.errors import MANIFESTS, Permission, Refused
from flowcage.sandbox.kubernetes.isolation import gap_in_policies
from flowcage.sandbox.kubernetes.pod import NAME_LABEL, RUNNER, RUNNER_NAME, HostPod, runner_pod
from flowcage.sandbox.kubernetes.sandbox import KubernetesSandbox
from flowcage.sandbox.kubernetes.settings import KubernetesSettings
from flowcage.seam.errors import WorkflowError
from flowcage.seam.limits import Limits

if TYPE_CHECKING:
    from flowcage.sandbox.kubernetes.api import Api

POD_PERMISSIONS = (
    *(Permission(verb, "pods") for verb in ("create", "list", "watch", "delete")),
    *(Permission(verb, "pods/exec") for verb in ("get", "create")),
)
_HTTP2_PREFACE = b"PRI * HTTP/2.0"
_RUNNER_SECONDS = 30
_UNVERIFIABLE = (
    Finding(
        "network plugin",
        None,
        "a NetworkPolicy does nothing unless the cluster's network plugin enforces it",
        "use one that does, such as Calico or Cilium",
    ),
    Finding(
        "process limit",
        None,
        "a pod cannot limit its own processes and threads",
        "set podPidsLimit in the kubelet's configuration; 256 is enough",
    ),
)


async def checks(sandbox: KubernetesSandbox) -> list[Finding]:
    """Return a finding for each thing that runs depend on. This starts one pod, and removes it."""
    settings = sandbox._settings
    async with sandbox._connect() as api:
        try:
            credentials = await api.credentials.get()
            findings = [
                Finding("cluster", True, f"Kubernetes {await api.version()} at {credentials.server}"),
                await permissions(api, "permissions", POD_PERMISSIONS, "run pods"),
            ]
        except WorkflowError as error:
            return [Finding("cluster", False, error.message)]
        findings += [
            await _from_manifests("pod security", _pod_security(api, settings)),
            await _from_manifests("network policy", _network_policy(api)),
            await _from_manifests("quota", _quota(api)),
        ]
    return [*findings, await _runner(sandbox), *_ownership(credentials.host_pod, settings), *_UNVERIFIABLE]


async def _from_manifests(name: str, check: Awaitable[tuple[bool, str]]) -> Finding:
    try:
        ok, detail = await check
    except WorkflowError as error:
        return Finding(name, None, error.message)
    return Finding(name, ok, detail, "" if ok else f"apply {MANIFESTS}")


async def permissions(api: "Api", name: str, needed: Sequence[Permission], purpose: str) -> Finding:
    if missing := [str(permission) for permission in needed if not await api.allows(permission)]:
        detail = f"the host lacks {', '.join(missing)} in namespace {api.namespace}"
        return Finding(name, False, detail, f"bind it to the role in {MANIFESTS}")
    return Finding(name, True, f"the host may {purpose} in namespace {api.namespace}")


async def _pod_security(api: "Api", settings: KubernetesSettings) -> tuple[bool, str]:
    """Dry-run a pod that only the "restricted" standard refuses. The namespace's label would not show exemptions."""
    pod = runner_pod("flowcage-doctor", settings, Limits(), None)
    del pod["spec"]["containers"][0]["securityContext"]
    try:
        await api.create("pods", pod, dry_run=True)
    except Refused as refusal:
        if 'violates PodSecurity "restricted' not in refusal.message:
            raise
        return True, 'the namespace enforces "restricted"'
    return False, 'the namespace admits pods that break the "restricted" standard'


async def _network_policy(api: "Api") -> tuple[bool, str]:
    gap = await gap_in_policies(api, RUNNER, {NAME_LABEL: RUNNER_NAME})
    return gap is None, gap or "runners are denied all traffic"


async def _quota(api: "Api") -> tuple[bool, str]:
    async for quota in api.each("resourcequotas"):
        hard, used = quota["spec"].get("hard", {}), quota["status"].get("used", {})
        counts_runners = set(quota["spec"].get("scopes", ())) <= {"Terminating", "NotBestEffort"}
        bounds = sorted(hard.keys() & {"pods", "count/pods", "memory", "requests.memory", "limits.memory"})
        if counts_runners and bounds and "scopeSelector" not in quota["spec"]:
            return True, ", ".join(f"{name}: {used.get(name, 0)} of {hard[name]} used" for name in bounds)
    return False, "no quota bounds the number of runners or their memory"


async def _runner(sandbox: KubernetesSandbox) -> Finding:
    try:
        instance = await sandbox.launch(Limits())
    except WorkflowError as error:
        return Finding("runner", False, error.message)
    try:
        received = b""
        with anyio.move_on_after(_RUNNER_SECONDS):
            while len(received) < len(_HTTP2_PREFACE):
                data = await instance.read()
                if not data:
                    break
                received += data
        if received.startswith(_HTTP2_PREFACE):
            return Finding("runner", True, f"a pod of {sandbox._settings.image} started and answered")
        detail = str(await instance.diagnose() or "the pod started, but no runner answered")
        return Finding("runner", False, detail, "build the image with `flowcage image build`")
    finally:
        await instance.destroy()


def _ownership(host: HostPod | None, settings: KubernetesSettings) -> list[Finding]:
    if host is None:
        return []
    if host.namespace == settings.namespace:
        return [Finding("owner", True, f"runners are deleted with pod {host.name}")]
    detail = f"a pod in namespace {host.namespace} cannot own runners, so the deadline and the sweep remove orphans"
    return [Finding("owner", None, detail, f"to have an owner as well, run the host in namespace {settings.namespace}")]
