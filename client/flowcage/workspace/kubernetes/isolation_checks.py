"""Checks, made before any command runs, for restrictions that a cluster may accept and then not enforce."""

import base64
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from flowcage.sandbox.kubernetes.errors import MANIFESTS
from flowcage.sandbox.kubernetes.isolation import gap_in_policies
from flowcage.sandbox.runner import DENO, DENO_FLAGS
from flowcage.seam.errors import WorkflowError, unavailable
from flowcage.seam.text import one_line
from flowcage.workspace.kubernetes.pod import MAIN_CONTAINER, SIDECAR, TERMINATION_LOG, WORKSPACE, PodPlan
from flowcage.workspace.layout import SHARED_MEMORY, shared_memory_bytes

if TYPE_CHECKING:
    from flowcage.sandbox.kubernetes.api import Api

RunCommand = Callable[[str, Sequence[str]], Awaitable[str]]
"""Runs a command in the named container, and returns its output."""

POLICY_DELAY_MS = 15_000
"""How long a NetworkPolicy may take to cover a new pod."""
# Long enough for a lost first packet to be sent again.
_SILENCE_MS = 1500
# First a line for each path: where the image's links make it lead, or nothing if it cannot be entered.
_MOUNTS = """for path; do cd -P "$path" 2>/dev/null && pwd || echo; done
while read -r line; do printf '%s\\n' "$line"; done </proc/mounts"""
_ESCAPE = re.compile(r"\\([0-7]{3})")
# Writable mounts that are safe: the kernel's own, and files that only root may write or reach.
_SAFE_WRITABLE = ("/proc", "/sys", "/dev", "/etc/hosts", "/etc/hostname", "/etc/resolv.conf", TERMINATION_LOG)


async def require_no_network(api: "Api", labels: Mapping[str, str], output: RunCommand) -> None:
    if gap := await gap_in_policies(api, WORKSPACE, labels):
        raise unavailable(f"the workspace would have a network, so it will not be used: {gap} (see {MANIFESTS})")
    source = base64.b64encode(Path(__file__).with_name("probe.js").read_bytes()).decode()
    probe = ["--allow-net", "--allow-env", f"data:text/javascript;base64,{source}"]
    said = await output(MAIN_CONTAINER, [DENO, "run", *DENO_FLAGS, *probe, str(POLICY_DELAY_MS), str(_SILENCE_MS)])
    if said.strip() != "closed":
        raise unavailable(
            "the workspace's pod can reach the API server though a NetworkPolicy forbids it, so it will not be used: "
            "the cluster needs a network plugin that enforces policies, such as Calico or Cilium"
        )


async def require_our_mounts(plan: PodPlan, output: RunCommand) -> None:
    """Check that commands have the parts as we asked, and can write nothing else that is on a disk."""
    paths = [SHARED_MEMORY, TERMINATION_LOG.rpartition("/")[0], *(mount.path for mount in plan.mounts)]
    lines = (await output(SIDECAR, ["/bin/sh", "-c", _MOUNTS, "sh", *paths])).rstrip("\n").split("\n")
    shared_memory, closed, *places = (line.rstrip("/") for line in lines[: len(paths)])
    mounts = {}
    for line in lines[len(paths) :]:
        _, place, kind, joined_options, *_ = line.split(" ")
        mounts[_ESCAPE.sub(lambda code: chr(int(code[1], 8)), place)] = kind, joined_options.split(",")
    kind, options = mounts.get(shared_memory, ("", []))
    size = shared_memory_bytes(plan.settings) // 1024
    if kind != "tmpfs" or f"size={size}k" not in options:
        raise _refusal(
            f"the node did not limit the workspace's {SHARED_MEMORY} to {size} KiB of memory",
            "it needs the feature SizeMemoryBackedVolumes, and a runtime that mounts an emptyDir as it is",
        )
    if closed:
        raise _refusal(
            f"the workspace could write to the node's disk at {TERMINATION_LOG}",
            "set storage_class to one that keeps and enforces the modes of files",
        )
    for mount, place in zip(plan.mounts, places, strict=True):
        mode = "rw" if mount.writable else "ro"
        if mode not in mounts.pop(place, ("", []))[1]:
            raise _refusal(
                f"the node did not mount the workspace's {one_line(mount.path)} as '{mode}'",
                "check the claim's volume, and the pod's events",
            )
    for place, (kind, options) in mounts.items():
        if "rw" in options and kind != "tmpfs" and not any(map(PurePosixPath(place).is_relative_to, _SAFE_WRITABLE)):
            raise _refusal(
                f"the workspace could write to the node's disk at {one_line(place)}", "its image must have no VOLUME"
            )


def _refusal(fault: str, fix: str) -> WorkflowError:
    return unavailable(f"{fault}, so it will not be used: {fix}")
