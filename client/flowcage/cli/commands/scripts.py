"""`flowcage check`, `list` and `types`: commands that help to write scripts, and run none."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit

from flowcage.cli import output
from flowcage.cli.setup.flags import MODEL_DETAILS, REAL_PROVIDERS, SANDBOX, SHELL, Flags, spelt, takes_flags

if TYPE_CHECKING:
    from flowcage.seam.agents import AgentRequest
    from flowcage.seam.providers import Provider


@takes_flags(*SANDBOX, *REAL_PROVIDERS, "agent_program", *MODEL_DETAILS, *SHELL)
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
        if provider is not None:
            plain = AgentRequest(prompt="", filename=filename, workspace=copy)
            if not _suits(provider, text, plain):
                return False
        output.out(f"{filename}: ok ({checked.dialect} dialect)")
        return True

    async def check_all() -> list[bool]:
        async with Engine({}, limits=config.limits, sandbox=sandbox) as engine:
            return [await passes(engine, script) for script in scripts]

    config = configure(flags, sandbox_only=True)
    provider = chosen_provider(flags, config) if names_provider(flags) else None
    idle = model_details(flags, config)
    if provider is None and idle:
        raise invalid(f"{spelt(min(idle))} has no effect on a check with no model; add --model or --provider")
    # A provider only needs to see that the run would have a workspace, so this one is never started.
    workspace = config.workspace.build()
    copy = None if workspace is None else workspace.open(workspace.capture, [], output.note)
    sandbox = cold_sandbox(flags, config)
    raise Exit(output.COMPLETED if all(run_interruptibly(check_all())) else output.FAILED)


def _suits(provider: "Provider", script: str, plain: "AgentRequest") -> bool:
    """Print what `provider` lacks for `script`. True if that is only warnings, or nothing."""
    from flowcage.providers.dry_run.missing_features import find_missing_features

    missing = find_missing_features(provider, script, plain)
    for warning, line in missing.warnings.items():
        output.out(output.indented(f"{plain.filename}:{line}: warning: {warning}"))
    for fault, line in missing.faults.items():
        output.out(output.indented(f"{plain.filename}:{line}: {fault}"))
    return not missing.faults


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
