"""`flowcage doctor`, `image build` and `prune`: looking after the sandbox."""

from typing import Annotated

from typer import Exit, Option

from flowcage.cli import output
from flowcage.cli.setup.flags import SHELL, Flags, takes_flags

_VERDICTS = {True: "ok", False: "FAIL", None: "?"}


@takes_flags("sandbox", "config", "workspace", *SHELL)
def doctor(flags: Flags) -> None:
    """Try out the sandbox and each of its limits, and the workspace if there is one.

    Says how to fix what fails, and then exits with 1.
    """
    from flowcage.cli.commands.doctor import examine
    from flowcage.cli.setup.settings import refuse_idle_flags
    from flowcage.cli.setup.signals import run_interruptibly

    async def report() -> bool:
        healthy = True
        async for finding in examine(flags):
            output.out(f"{_VERDICTS[finding.ok]:4}  {finding.name:16} {finding.detail}")
            if finding.fix and not finding.ok:
                output.out(f"{'':22} fix: {finding.fix}")
            healthy &= finding.ok is not False
        return healthy

    refuse_idle_flags(flags)
    raise Exit(output.COMPLETED if run_interruptibly(report()) else output.FAILED)


def build_image(
    tag: Annotated[
        str | None, Option("--tag", metavar="NAME", help="Its name. Default: the one that runs look for.")
    ] = None,
    base: Annotated[
        str | None, Option("--base", metavar="IMAGE", help="An image with Deno. Default: this machine's own Deno.")
    ] = None,
) -> None:
    """Build the runner's image, and print its name."""
    from flowcage.sandbox import docker
    from flowcage.seam.errors import invalid

    if "" in (tag, base):
        raise invalid(f"{'--tag' if tag == '' else '--base'} is empty; give it a value, or leave it out")
    output.out(docker.build_image(tag, base))


@takes_flags("sandbox", "config")
def prune(flags: Flags) -> None:
    """Remove the containers or pods that killed hosts left behind.

    Those of live hosts are not touched.
    """
    from flowcage.cli.setup.settings import configure
    from flowcage.cli.setup.signals import run_interruptibly
    from flowcage.config.sandboxes import SandboxTable
    from flowcage.seam.errors import invalid
    from flowcage.workspace.kubernetes.workspace import KubernetesWorkspace

    config = configure(flags, sandbox_only=True)
    sweeps = [] if config.sandbox.chosen == "process" else [config.sandbox.build().prune]
    # A workspace may use containers or pods even if its script ran in another kind of sandbox.
    if pod := config.workspace.kubernetes:
        sweeps.append(KubernetesWorkspace(image=pod.runner_image, **pod.given()).prune)
    elif config.workspace.image and config.sandbox.chosen not in (None, "docker"):
        sweeps.append(SandboxTable(kind="docker").build().prune)
    if not sweeps:
        raise invalid("the process sandbox leaves nothing to prune; give --sandbox docker or --sandbox kubernetes")
    removed = [name for sweep in sweeps for name in run_interruptibly(sweep())]
    for name in removed:
        output.out(f"removed {name}")
    if not removed:
        output.note("nothing was left behind")
