"""`flowcage run` and `flowcage resume`."""

from typing import Annotated, Any, Literal

from typer import Argument, BadParameter, Exit, Option

from flowcage.cli.detach import detach as fork_to_background
from flowcage.cli.flags import ALL, DRY_RUN_DETAILS, Flags, RunId, all_but, takes_flags

_Args = Annotated[str | None, Option("--args", metavar="JSON|@FILE", help="The script's `args`.")]
_Detach = Annotated[
    bool, Option("--detach", help="Print the run's id once it has started, and go on in the background.")
]


@takes_flags(*ALL)
def run(
    flags: Flags,
    script: Annotated[str, Argument(metavar="FILE|NAME", help="A script, or the name of a saved workflow.")],
    args: _Args = None,
    meta: Annotated[
        str | None, Option("--meta", metavar="JSON|@FILE", help="The name and description of a script with no header.")
    ] = None,
    dialect: Annotated[
        Literal["harness", "claude-code"] | None,
        Option("--dialect", metavar="NAME", help="harness or claude-code. Default: the latter if there is a header."),
    ] = None,
    budget: Annotated[
        int | None, Option("--budget", metavar="TOKENS", help="Start no more children after this many output tokens.")
    ] = None,
    detach: _Detach = False,
) -> None:
    """Run a workflow.

    Its value goes to stdout as JSON, and its progress to stderr.
    Exits with 0 if it completed, 1 if it failed, 2 if it could not start, and 130 if it was cancelled.
    """
    let_go = fork_to_background() if detach else None
    from flowcage.cli.attempt import attempt
    from flowcage.cli.engines import build_engine
    from flowcage.cli.inputs import RALPH, load_json, load_script
    from flowcage.cli.settings import configure
    from flowcage.seam.errors import invalid
    from flowcage.seam.meta import parse_meta

    config = configure(flags)
    text, filename = load_script(script, config.limits)
    if flags.dry_run and filename == str(RALPH):
        raise invalid(
            "ralph has no dry run: it refuses a report that contradicts itself, as made-up ones do. "
            """To try it cheaply, give a real child and --args '{"objective": "...", "maxRounds": 1}'"""
        )
    options: dict[str, Any] = {"filename": filename, "dialect": dialect, "budget": budget}
    if args is not None:
        options["args"] = load_json("--args", args)
    if meta is not None:
        options["meta"] = parse_meta(load_json("--meta", meta))
    engine = build_engine(flags, config=config)
    if detach and engine.store is None:
        raise invalid(
            "--detach needs the store, or the result would be lost; leave out --no-store, --dry-run and store = false"
        )
    raise Exit(attempt(engine, flags, lambda: engine.start(text, **options), let_go))


@takes_flags(*all_but("dry_run", "no_store", *DRY_RUN_DETAILS))
def resume(
    flags: Flags,
    run: RunId,
    script: Annotated[str | None, Option("--script", metavar="FILE|NAME", help="Use this edited script.")] = None,
    args: _Args = None,
    budget: Annotated[
        str | None, Option("--budget", metavar="TOKENS|none", help="Output tokens for the calls that are not reused.")
    ] = None,
    rerun_dependents: Annotated[
        bool, Option("--rerun-dependents", help="Reuse nothing that is called after a rerun call has finished.")
    ] = False,
    detach: _Detach = False,
) -> None:
    """Run a stored run again, reusing its finished calls.

    It runs in its first directory and with its earlier flags. Flags given here override those.
    """
    let_go = fork_to_background() if detach else None
    from flowcage.cli.attempt import attempt
    from flowcage.cli.engines import build_engine
    from flowcage.cli.inputs import load_json, load_script
    from flowcage.cli.relaunch import Relaunch
    from flowcage.cli.settings import configure

    relaunch = Relaunch(run, flags)
    options = relaunch.options()
    options["rerun_dependents"] = rerun_dependents
    if budget is not None:
        options["budget"] = _tokens_or_none(budget)
    if args is not None:
        options["args"] = load_json("--args", args)
    with relaunch.in_its_directory():
        config = configure(relaunch.flags)
    if script is not None:
        options["script"], filename = load_script(script, config.limits)
        options["filename"] = relaunch.seen_from_its_directory(filename)
    else:
        relaunch.warn_if_edited(config.limits)
    with relaunch.in_its_directory():
        engine = build_engine(relaunch.flags, config=config, origin=relaunch.run.origin)
        raise Exit(attempt(engine, relaunch.flags, lambda: engine.resume(relaunch.run.id, **options), let_go))


def _tokens_or_none(written: str) -> int | None:
    try:
        return None if written == "none" else int(written)
    except ValueError:
        raise BadParameter(f"{written!r} is neither a whole number nor none", param_hint="--budget") from None
