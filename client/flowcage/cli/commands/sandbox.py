"""`flowcage doctor`, `image build` and `prune`: looking after the sandbox."""

from typing import Annotated

from typer import Exit, Option

from flowcage.cli import output
from flowcage.cli.setup.flags import SHELL, STORE, Flags, takes_flags

_VERDICTS = {True: "ok", False: "FAIL", None: "?"}


@takes_flags("sandbox", "config", "workspace", *SHELL)
def doctor(
    flags: Flags,
    test: Annotated[
        str | None,
        Option("--test", metavar="CMD", help="Check that the project's tests, run by CMD, give true answers there."),
    ] = None,
) -> None:
    """Try out the sandbox and each of its limits, and the workspace if there is one.

    Says how to fix what fails, and then exits with 1.
    """
    from flowcage.cli.commands.doctor import examine
    from flowcage.cli.setup.settings import refuse_idle_flags
    from flowcage.cli.setup.signals import run_interruptibly
    from flowcage.seam.errors import invalid

    async def report() -> bool:
        healthy = True
        async for finding in examine(flags, test):
            first, *rest = finding.detail.split("\n")
            output.out(f"{_VERDICTS[finding.ok]:4}  {finding.name:16} {first}")
            for line in rest:
                output.out(f"{'':22} {line}")
            if finding.fix and not finding.ok:
                output.out(f"{'':22} fix: {finding.fix}")
            healthy &= finding.ok is not False
        return healthy

    refuse_idle_flags(flags)
    if test is not None and not test.strip():
        raise invalid("--test is empty; give it the command that runs the project's tests, or leave it out")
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


@takes_flags("sandbox", *STORE)
def prune(flags: Flags) -> None:
    """Remove the containers, pods and temporary folders that killed hosts left, and the disks that no run needs.

    Those of live hosts, of waiting runs and of other stores' runs are not touched. Exits with 1 if something stays.
    """
    from flowcage.cli.commands.prune import prune_all
    from flowcage.cli.setup.signals import run_interruptibly

    raise Exit(output.COMPLETED if run_interruptibly(prune_all(flags)) else output.FAILED)
