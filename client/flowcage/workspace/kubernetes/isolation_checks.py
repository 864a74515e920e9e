"""Checks, made before any command runs, for restrictions that a cluster may accept and then not enforce."""

import base64
from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from flowcage.sandbox.kubernetes.errors import MANIFESTS
from flowcage.sandbox.kubernetes.isolation import gap_in_policies
from flowcage.sandbox.runner import DENO, DENO_FLAGS
from flowcage.seam.errors import unavailable
from flowcage.seam.text import one_line
from flowcage.workspace.kubernetes.pod import MAIN_CONTAINER, SIDECAR, WORKSPACE

if TYPE_CHECKING:
    from flowcage.sandbox.kubernetes.api import Api

RunCommand = Callable[[str, Sequence[str]], Awaitable[str]]
"""Runs a command in the named container, and returns its output."""

POLICY_DELAY_MS = 15_000
"""How long a NetworkPolicy may take to cover a new pod."""
# Long enough for a lost first packet to be sent again.
_SILENCE_MS = 1500
_MOUNTS = 'while read -r line; do echo "$line"; done </proc/mounts'
# Writable mounts that are safe: the kernel's own, and files that only root may write.
_SAFE_WRITABLE = ("/proc", "/sys", "/dev", "/etc/hosts", "/etc/hostname", "/etc/resolv.conf")


async def require_no_network(api: "Api", labels: Mapping[str, str], output: RunCommand, policy_delay_ms: int) -> None:
    if gap := await gap_in_policies(api, WORKSPACE, labels):
        raise unavailable(f"the workspace would have a network, so it will not be used: {gap} (see {MANIFESTS})")
    source = base64.b64encode(Path(__file__).with_name("probe.js").read_bytes()).decode()
    probe = ["--allow-net", "--allow-env", f"data:text/javascript;base64,{source}"]
    said = await output(MAIN_CONTAINER, [DENO, "run", *DENO_FLAGS, *probe, str(policy_delay_ms), str(_SILENCE_MS)])
    if said.strip() != "closed":
        raise unavailable(
            "the workspace's pod can reach the API server though a NetworkPolicy forbids it, so it will not be used: "
            "the cluster needs a network plugin that enforces policies, such as Calico or Cilium"
        )


async def require_bounded_files(sizes: Mapping[str, int], output: RunCommand) -> None:
    listing = await output(SIDECAR, ["/bin/sh", "-c", _MOUNTS])
    mounts = {}
    for line in listing.splitlines():
        _, place, kind, joined_options, *_ = line.split()
        mounts[place] = kind, joined_options.split(",")
    for place, size in sizes.items():
        kind, options = mounts.get(place, ("", []))
        if kind != "tmpfs" or f"size={size // 1024}k" not in options:
            raise unavailable(
                f"the node did not limit the workspace's {place} to {size // 1024} KiB of memory, so it will not be "
                "used: it needs the feature SizeMemoryBackedVolumes, and a runtime that mounts an emptyDir as it is"
            )
    for place, (kind, options) in mounts.items():
        if "rw" in options and kind != "tmpfs" and not any(map(PurePosixPath(place).is_relative_to, _SAFE_WRITABLE)):
            raise unavailable(
                f"the workspace could write to the node's disk at {one_line(place)}, so it will not be used: "
                "its image must have no VOLUME"
            )
