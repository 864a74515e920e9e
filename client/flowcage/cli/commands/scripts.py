"""`flowcage check`, `list` and `types`: help with scripts that runs none."""

from typing import Annotated

from typer import Argument, Exit

from flowcage.cli.display import output
from flowcage.cli.setup.flags import MODEL_DETAILS, REAL_PROVIDERS, SANDBOX, SHELL, Flags, spelt, takes_flags


@takes_flags(*SANDBOX, *REAL_PROVIDERS, *MODEL_DETAILS, *SHELL)
def check(
    flags: Flags,
    scripts: Annotated[list[str], Argument(metavar="FILE|NAME...", help="Scripts, or names of saved workflows.")],
) -> None:
    """Check the syntax and header of scripts without running them.

    With a provider, also say which agent types, models and tools it lacks for them. Nothing is contacted.
    Exits with 1 if any has a fault, and with 2 if they could not be checked.
    """
    from flowcage.cli.setup.engines import chosen_provider, cold_sandbox
    from flowcage.cli.setup.inputs import load_script
    from flowcage.cli.setup.settings import configure, model_details, names_provider
    from flowcage.cli.setup.signals import run_interruptibly
    from flowcage.engine.engine import Engine
    from flowcage.providers.dry_run.lacks import Lacks, Vetting, find_lacks
    from flowcage.seam.agents import AgentRequest
    from flowcage.seam.errors import ErrorCode, WorkflowError, invalid

    async def passes(engine: Engine, script: str) -> bool:
        filename = script
        try:
            text, filename = load_script(script, engine.limits)
            checked = await engine.check(text, filename=filename)
        except WorkflowError as error:
            if error.code == ErrorCode.SANDBOX_UNAVAILABLE:
                raise
            fault = error.message if error.filename else f"{filename}: {error.message}"
            output.out(output.indented(fault))
            return False
        for warning in checked.warnings:
            output.out(output.indented(f"{filename}: warning: {warning}"))
        plain = AgentRequest(prompt="", filename=filename, workspace=copy)
        lacks = find_lacks(provider, text, plain) if isinstance(provider, Vetting) else Lacks()
        for warning, line in lacks.warnings.items():
            output.out(output.indented(f"{filename}:{line}: warning: {warning}"))
        for fault, line in lacks.faults.items():
            output.out(output.indented(f"{filename}:{line}: {fault}"))
        if not lacks.faults:
            output.out(f"{filename}: ok ({checked.dialect} dialect)")
        return not lacks.faults

    async def check_all() -> list[bool]:
        async with Engine({}, limits=config.limits, sandbox=sandbox) as engine:
            return [await passes(engine, script) for script in scripts]

    config = configure(flags, sandbox_only=True)
    provider = chosen_provider(flags, config) if names_provider(flags) else None
    if provider is None and (idle := model_details(flags, config)):
        raise invalid(f"{spelt(min(idle))} has no effect on a check with no model; add --model or --provider")
    # Never used, so never started.
    workspace = config.workspace.build()
    copy = None if workspace is None else workspace.open(workspace.capture, [], output.note)
    sandbox = cold_sandbox(flags, config)
    raise Exit(output.COMPLETED if all(run_interruptibly(check_all())) else output.FAILED)


def list_saved() -> None:
    """List the workflows that `run NAME` finds from here."""
    from flowcage.cli.setup.inputs import named_workflows
    from flowcage.seam.text import one_line

    named = named_workflows()
    width = max(map(len, named))
    for name, path in sorted(named.items()):
        output.out(one_line(f"{name:{width}}  {path}", 8192))


def types() -> None:
    """Print TypeScript declarations of the hooks, for an editor."""
    from importlib.resources import files

    output.out(files("flowcage.project").joinpath("hooks.d.ts").read_text(encoding="utf-8").rstrip("\n"))
