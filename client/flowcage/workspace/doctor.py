"""Trying out a workspace for `flowcage doctor`. These checks use an empty folder, and no `setup`."""

from collections.abc import AsyncIterator
from contextlib import aclosing

from flowcage.sandbox.findings import Finding
from flowcage.seam.errors import WorkflowError
from flowcage.seam.limits import MIB
from flowcage.seam.temporary import temporary_folder
from flowcage.seam.text import one_line
from flowcage.seam.workspace import Workspace, WorkspaceCopy
from flowcage.workspace.blobs import Base
from flowcage.workspace.kubernetes.doctor import permissions_finding
from flowcage.workspace.kubernetes.workspace import KubernetesWorkspace
from flowcage.workspace.project_trial import project_findings

_WRITABLE = 'for place in / /etc /usr /var/tmp /run /dev; do [ -w "$place" ] && echo "$place"; done'
# A killed process shows as running until it is next scheduled, so this keeps polling while the state is R or D.
_HAS_DIED = """read -r pid <left && while read -r _ _ state _ </proc/$pid/stat; do
  case $state in [ZX]) break ;; [RD]) ;; *) exit 1 ;; esac
done"""
_TRIAL_DISK_MB = 16
_FLOOD_MB = 48
# No one file is over the limit, and a file system that compresses cannot make them smaller.
_FLOOD = f'for n in 1 2 3 4 5 6; do head -c {_FLOOD_MB * MIB // 6} /dev/urandom >"/tmp/flood$n"; done'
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


async def workspace_findings(workspace: Workspace, test_command: str | None = None) -> AsyncIterator[Finding]:
    """With `test_command`, it goes on to try the real folder, if the workspace starts."""
    base = None
    try:
        base = await workspace.capture()
        yield Finding("workspace folder", True, f"{workspace.folder} packs to {len(base) / MIB:.1f} MiB")
        for warning in Base.decode(base)[0].warnings:
            yield Finding("workspace folder", None, warning)
    except WorkflowError as error:
        yield Finding("workspace folder", False, error.message)
    if isinstance(workspace, KubernetesWorkspace):
        yield await permissions_finding(workspace)
    try:
        with temporary_folder() as empty:
            trial = workspace.model_copy(update={"folder": empty, "setup": None})
            async with _opened(trial) as copy:
                findings, used_mb = await _trials(trial, copy), await _used_mb(copy)
            for finding in findings:
                yield finding
            yield await _flood(trial, used_mb)
    except WorkflowError as error:
        yield Finding("workspace", False, error.message)
        return
    if test_command is not None and base is not None:
        async with aclosing(project_findings(workspace, base, test_command)) as of_project:
            async for finding in of_project:
                yield finding


def _opened(workspace: Workspace) -> aclosing[WorkspaceCopy]:
    return aclosing(workspace.open(workspace.capture, [], lambda _: None))


async def _used_mb(copy: WorkspaceCopy) -> int:
    """A project that is built into the image is copied even into an empty folder's workspace."""
    kilobytes = (await copy.run("du -sk .")).stdout.partition("\t")[0]
    return int(kilobytes) // 1024 if kilobytes.isascii() and kilobytes.isdecimal() and len(kilobytes) < 12 else 0


async def _flood(workspace: Workspace, used_mb: int) -> Finding:
    small = workspace.model_copy(update={"disk_mb": used_mb + _TRIAL_DISK_MB})
    limit, deed = f"disk_mb={small.disk_mb}", f"writing {_FLOOD_MB} MiB"
    async with _opened(small) as copy:
        await copy.start()
        try:
            done = await copy.run(_FLOOD)
        except WorkflowError as error:
            if error.limit != "disk_mb":
                raise
            return Finding("workspace disk", True, f"{limit} stopped {deed}")
    fix = "the workspace needs `du` and `head`; if it has them, please report this as a bug"
    return Finding("workspace disk", False, f"{limit} did not stop {deed}. {one_line(done.stderr)}".strip(), fix)


async def _trials(workspace: Workspace, copy: WorkspaceCopy) -> list[Finding]:
    async def output(command: str) -> str:
        return one_line(" ".join((await copy.run(command)).stdout.split()))

    git, user = await output("git --version"), await output("id -u")
    writable, routes = await output(_WRITABLE), await output("cat /proc/net/route | { read -r _; cat; }")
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
        Finding("workspace kill", killed, "a timeout must kill background jobs", engine),
        Finding("workspace patch", returned == ("left",), "a new file must come back", "use git 2.29 or later"),
    ]
