"""The work of `flowcage prune`."""

from collections.abc import Sequence

from anyio.to_thread import run_sync

from flowcage.cli import output
from flowcage.cli.setup.engines import is_auto
from flowcage.cli.setup.flags import Flags
from flowcage.cli.setup.settings import configure
from flowcage.cli.setup.stores import open_runs
from flowcage.config.sandboxes import DAEMON_SECONDS
from flowcage.runs.client import Runs
from flowcage.runs.text import count
from flowcage.sandbox.docker.daemon import NoDaemon
from flowcage.seam.errors import WorkflowError
from flowcage.seam.temporary import sweep_temporary_folders
from flowcage.workspace.backend import Backend
from flowcage.workspace.bubblewrap import BubblewrapWorkspace
from flowcage.workspace.docker import DockerWorkspace
from flowcage.workspace.kubernetes.workspace import KubernetesWorkspace


async def prune_all(flags: Flags) -> bool:
    """Returns false if a disk could not be removed."""
    config = configure(flags, sandbox_only=True)
    sandbox, workspace, runs = config.sandbox, config.workspace, open_runs(flags)
    pruner = _Pruner(runs)
    pruner.report(await run_sync(sweep_temporary_folders))
    pruner.report(await runs.remove_stale_locks())
    await pruner.sweep(BubblewrapWorkspace())
    if sandbox.chosen == "kubernetes":
        pruner.report(await sandbox.build().prune())
    # A workspace may use containers or pods even if its script ran in another kind of sandbox.
    if pod := workspace.kubernetes:
        await pruner.sweep(KubernetesWorkspace(image=pod.runner_image, **pod.given()))
    needs_docker = workspace.image and not workspace.kubernetes
    if needs_docker or sandbox.chosen in (None, "docker"):
        seconds = workspace.daemon_timeout or (sandbox.docker and sandbox.docker.daemon_timeout) or DAEMON_SECONDS
        try:
            # This also finds the containers of scripts. It starts none, so the image is never looked for.
            await pruner.sweep(DockerWorkspace(image="none", daemon_timeout=seconds))
        except NoDaemon:
            if needs_docker or not is_auto(flags, config):
                raise
            output.note("no Docker daemon answers, so its containers and volumes were not looked at")
    pruner.conclude()
    return not pruner.failed


class _Pruner:
    def __init__(self, runs: Runs) -> None:
        self._runs = runs
        self._removed = self._needed = self._foreign = self.failed = 0

    def report(self, removed: Sequence[str]) -> None:
        for name in removed:
            output.out(f"removed {name}")
        self._removed += len(removed)

    async def sweep(self, backend: Backend) -> None:
        self.report(await backend.prune())
        async for disk in self._runs.prune(await backend.disks()):
            if isinstance(disk.outcome, WorkflowError):
                output.error(f"the disk {disk.name} could not be removed: {disk.outcome}")
                self.failed += 1
            elif disk.outcome == "removed":
                self.report([disk.name])
            self._needed += disk.outcome == "needed"
            self._foreign += disk.outcome == "foreign"

    def conclude(self) -> None:
        if not (self._removed or self.failed):
            output.note("nothing was left behind")
        if self._needed:
            output.note(
                f"kept {count(self._needed, 'disk')} for runs that have not ended; cancel a run to free its own"
            )
        if self._foreign:
            output.note(f"kept {count(self._foreign, 'disk')} for the runs of other stores; name one with --store")
