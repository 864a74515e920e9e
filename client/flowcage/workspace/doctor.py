"""Trying out a workspace for `flowcage doctor`, on an empty folder and without its `setup`."""

import tempfile
from collections.abc import AsyncIterator
from pathlib import Path

from flowcage.sandbox.findings import Finding
from flowcage.seam.errors import WorkflowError
from flowcage.seam.limits import MIB
from flowcage.seam.text import one_line
from flowcage.seam.workspace import Workspace, WorkspaceCopy
from flowcage.workspace.blobs import Base
from flowcage.workspace.instance import file_systems
from flowcage.workspace.kubernetes.workspace import KubernetesWorkspace

_WRITABLE = 'for place in / /etc /usr /var/tmp /run /dev; do [ -w "$place" ] && echo "$place"; done'
# A killed process shows as running until it is next scheduled, so this keeps polling while the state is R or D.
_HAS_DIED = """read -r pid <left && while read -r _ _ state _ </proc/$pid/stat; do
  case $state in [ZX]) break ;; [RD]) ;; *) exit 1 ;; esac
done"""
# A pod always has routes, so they are not checked. It starts only if its traffic is blocked.
_NETWORK_OF_A_POD = (
    Finding("workspace net", True, "a policy denies it all traffic, and it cannot reach the API server"),
    Finding(
        "workspace node",
        None,
        "a network plugin may let a pod reach its own node, whatever the policy says",
        "close the node's ports to pods, or keep nodes for workspaces",
    ),
)


async def workspace_findings(workspace: Workspace) -> AsyncIterator[Finding]:
    try:
        base = await workspace.capture()
        yield Finding("workspace folder", True, f"{workspace.folder} packs to {len(base) / MIB:.1f} MiB")
        for warning in Base.decode(base)[0].warnings:
            yield Finding("workspace folder", None, warning)
    except WorkflowError as error:
        yield Finding("workspace folder", False, error.message)
    with tempfile.TemporaryDirectory(prefix="flowcage-") as empty:
        trial = workspace.model_copy(update={"folder": Path(empty), "setup": None})
        copy = trial.open(trial.capture, [], lambda _: None)
        try:
            findings = await _trials(trial, copy)
        except WorkflowError as error:
            findings = [Finding("workspace", False, error.message)]
        finally:
            await copy.aclose()
    for finding in findings:
        yield finding


async def _trials(workspace: Workspace, copy: WorkspaceCopy) -> list[Finding]:
    async def output(command: str) -> str:
        return one_line(" ".join((await copy.run(command)).stdout.split()))

    git, user = await output("git --version"), await output("id -u")
    writable, routes = await output(_WRITABLE), await output("cat /proc/net/route | { read -r _; cat; }")
    blocks = (await output("stat -f -c '%b %S' .")).split()
    size = int(blocks[0]) * int(blocks[1]) if len(blocks) == 2 and all(map(str.isdecimal, blocks)) else 0
    timed_out = await copy.run("set -m; sleep 60 & echo $! >left; wait", timeout_ms=1000)
    killed = timed_out.timed_out and (await copy.run(_HAS_DIED, timeout_ms=10_000)).exit_code == 0
    async with copy.snapshot():
        pass
    returned = (await copy.changes()).files
    engine = "use Docker with runc, or bubblewrap"
    network = Finding("workspace net", not routes, f"has a route: {routes}" if routes else "has no route", engine)
    return [
        Finding("workspace", True, f"{type(workspace).__name__} starts, with {git}"),
        Finding("workspace user", user not in ("", "0"), f"runs as user {user}", engine),
        Finding("workspace root", not writable, f"writable: {writable}" if writable else "read-only", engine),
        *(_NETWORK_OF_A_POD if isinstance(workspace, KubernetesWorkspace) else [network]),
        Finding("workspace disk", 0 < size <= file_systems(workspace)["/workspace"], f"{size // MIB} MiB", engine),
        Finding("workspace kill", killed, "a timeout must kill background jobs", engine),
        Finding("workspace patch", returned == ("left",), "a new file must come back", "use git 2.29 or later"),
    ]
