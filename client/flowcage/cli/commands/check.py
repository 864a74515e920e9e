"""`flowcage check`."""

from typing import Annotated, Literal

from typer import Argument, Exit, Option

from flowcage.cli import output
from flowcage.cli.setup.flags import MODEL_DETAILS, REAL_PROVIDERS, SANDBOX, SHELL, Flags, spelt, takes_flags


@takes_flags(*SANDBOX, *REAL_PROVIDERS, "agent_program", *MODEL_DETAILS, *SHELL)
def check(
    flags: Flags,
    scripts: Annotated[list[str], Argument(metavar="FILE|NAME...", help="Scripts, or names of saved workflows.")],
    dialect: Annotated[
        Literal["harness", "claude-code"] | None,
        Option("--dialect", metavar="NAME", help="harness or claude-code. Default: the latter if there is a header."),
    ] = None,
) -> None:
    """Check the syntax, header and options of scripts without running them.

    With a provider, also say which agent types, models and tools it lacks for them. Nothing is contacted.
    Exits with 1 if any has a fault, and with 2 if they could not be checked.
    """
    from flowcage.cli.setup.checker import Checker
    from flowcage.cli.setup.engines import chosen_provider, cold_sandbox
    from flowcage.cli.setup.inputs import load_script, with_implied_workspace
    from flowcage.cli.setup.settings import configure, model_details, names_provider
    from flowcage.cli.setup.signals import run_interruptibly
    from flowcage.engine.engine import Engine
    from flowcage.project.workflows import built_in_workflows
    from flowcage.seam.errors import WorkflowError, invalid

    async def passes(script: str) -> bool:
        try:
            text, filename = load_script(script, config.limits)
        except WorkflowError as error:
            output.out(output.indented(error.message if error.filename else f"{script}: {error.message}"))
            return False
        report = await checker.check(text, filename, dialect)
        for line in (*report.warnings, *report.faults):
            output.out(output.indented(line))
        if report.parsed and not report.faults:
            output.out(f"{filename}: ok ({report.parsed.dialect} dialect)")
        return not report.faults

    async def check_all() -> list[bool]:
        async with engine:
            return [await passes(script) for script in scripts]

    if names_provider(flags) and set(scripts) <= built_in_workflows().keys():
        flags = with_implied_workspace(flags, scripts[0])
    config = configure(flags, sandbox_only=True)
    provider = chosen_provider(flags, config) if names_provider(flags) else None
    idle = model_details(flags, config)
    if provider is None and idle:
        raise invalid(f"{spelt(min(idle))} has no effect on a check with no model; add --model or --provider")
    engine = Engine({}, limits=config.limits, sandbox=cold_sandbox(flags, config))
    checker = Checker(engine, provider, config)
    raise Exit(output.COMPLETED if all(run_interruptibly(check_all())) else output.FAILED)
