"""`flowcage check`, `list` and `types`: help with scripts that runs none."""

from typing import Annotated

from typer import Argument, Exit

from flowcage.cli import output
from flowcage.cli.flags import SANDBOX, Flags, takes_flags


@takes_flags(*SANDBOX)
def check(
    flags: Flags,
    scripts: Annotated[list[str], Argument(metavar="FILE|NAME...", help="Scripts, or names of saved workflows.")],
) -> None:
    """Check the syntax and header of scripts without running them.

    Exits with 1 if any has a fault, and with 2 if they could not be checked.
    """
    from flowcage.cli.engines import cold_sandbox
    from flowcage.cli.inputs import load_script
    from flowcage.cli.interrupts import run_interruptibly
    from flowcage.cli.settings import configure
    from flowcage.engine.engine import Engine
    from flowcage.seam.errors import ErrorCode, WorkflowError

    async def passes(engine: Engine, script: str) -> bool:
        filename = script
        try:
            text, filename = load_script(script, engine.limits)
            checked = await engine.check(text, filename=filename)
        except WorkflowError as error:
            if error.code == ErrorCode.SANDBOX_UNAVAILABLE:
                raise
            fault = error.message if error.message.startswith(filename) else f"{filename}: {error.message}"
            output.out(output.indented(fault))
            return False
        for warning in checked.warnings:
            output.out(output.indented(f"{filename}: warning: {warning}"))
        output.out(f"{filename}: ok ({checked.dialect} dialect)")
        return True

    async def check_all() -> list[bool]:
        async with Engine({}, limits=config.limits, sandbox=sandbox) as engine:
            return [await passes(engine, script) for script in scripts]

    config = configure(flags, sandbox_only=True)
    sandbox = cold_sandbox(flags, config)
    raise Exit(output.COMPLETED if all(run_interruptibly(check_all())) else output.FAILED)


def list_saved() -> None:
    """List the workflows that `run NAME` finds from here."""
    from flowcage.cli.inputs import named_workflows
    from flowcage.seam.text import one_line

    named = named_workflows()
    width = max(map(len, named))
    for name, path in sorted(named.items()):
        output.out(one_line(f"{name:{width}}  {path}", 8192))


def types() -> None:
    """Print TypeScript declarations of the hooks, for an editor."""
    from importlib.resources import files

    output.out(files("flowcage.project").joinpath("hooks.d.ts").read_text(encoding="utf-8").rstrip("\n"))
