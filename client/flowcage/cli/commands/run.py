"""`flowcage run` and `flowcage resume`."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, Literal

from typer import Argument, BadParameter, Exit, Option

from flowcage.cli.setup.ceilings import dollars_or_none
from flowcage.cli.setup.detach import detach as fork_to_background
from flowcage.cli.setup.flags import ALL, DRY_RUN_DETAILS, Flags, RunId, all_but, takes_flags
from flowcage.seam.errors import invalid

_Args = Annotated[str | None, Option("--args", metavar="JSON|TEXT|@FILE", help="The script's `args`.")]
_Detach = Annotated[
    bool, Option("--detach", help="Print the run's id once it has started, and go on in the background.")
]
_AsJson = Annotated[bool, Option("--json", help="Print the whole record as JSON, however the run ends.")]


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
    max_cost: Annotated[
        float | None, Option("--max-cost", metavar="DOLLARS", help="Stop before the run can cost more than this.")
    ] = None,
    reuse: Annotated[
        str | None,
        Option("--reuse", metavar="RUN|last", help="Take that run's replies where their files are the same."),
    ] = None,
    detach: _Detach = False,
    as_json: _AsJson = False,
) -> None:
    """Run a workflow.

    Its value goes to stdout as JSON, and its progress to stderr.
    Exits with 0 if it completed, 1 if it failed, 2 if it could not start, 3 if it completed with losses, 4 if it waits
    for `flowcage answer`, and 130 if it was cancelled.
    """
    on_started = detached(as_json) if detach else None
    from flowcage.cli.commands.attempt import attempt
    from flowcage.cli.setup.engines import build_engine
    from flowcage.cli.setup.inputs import RALPH, load_args, load_json, load_script, with_implied_workspace
    from flowcage.cli.setup.settings import configure
    from flowcage.seam.meta import parse_meta, with_named_phases

    flags = with_implied_workspace(flags, script)
    config = configure(flags)
    text, filename = load_script(script, config.limits)
    if flags.dry_run and filename == str(RALPH):
        raise invalid(
            "ralph has no dry run: it refuses a report that contradicts itself, as made-up ones do. "
            """To try it cheaply, give a real child and --args '{"objective": "...", "maxRounds": 1}'"""
        )
    options: dict[str, Any] = {"filename": filename, "dialect": dialect, "budget": budget, "max_cost": max_cost}
    options["reuse"] = reuse
    if args is not None:
        options["args"] = load_args(args)
    if meta is not None:
        described = load_json("--meta", meta)
        options["meta"] = parse_meta(with_named_phases(described) if dialect == "claude-code" else described)
    if reuse is not None and flags.dry_run:
        raise invalid("a dry run makes its replies up, so it cannot take --reuse; leave out one of the two")
    engine = build_engine(flags, config=config)
    if detach and engine.store is None:
        raise invalid(
            "--detach needs the store, or the result would be lost; leave out --no-store, --dry-run and store = false"
        )
    forecast_of = None
    if flags.dry_run:
        from flowcage.cli.setup.forecasts import forecaster

        forecast_of = forecaster(engine, flags, config, max_cost)
    begin = partial(engine.start, text, **options)
    raise Exit(attempt(engine, flags, begin, on_started, as_json=as_json, forecast_of=forecast_of))


@takes_flags(*all_but("dry_run", "no_store", *DRY_RUN_DETAILS))
def resume(
    flags: Flags,
    run: RunId,
    script: Annotated[str | None, Option("--script", metavar="FILE|NAME", help="Use this edited script.")] = None,
    stored_script: Annotated[
        bool, Option("--stored-script", help="Use the stored script, though its file has changed.")
    ] = False,
    args: _Args = None,
    budget: Annotated[
        str | None, Option("--budget", metavar="TOKENS|none", help="A new budget, for all attempts together.")
    ] = None,
    max_cost: Annotated[
        str | None, Option("--max-cost", metavar="DOLLARS|none", help="A new ceiling, for all attempts together.")
    ] = None,
    redo: Annotated[
        list[str] | None, Option("--redo", metavar="N|all", help="Run call N again, or all calls. May be repeated.")
    ] = None,
    keep_replies: Annotated[
        bool, Option("--keep-replies", help="Go on with another model or provider, and keep the old one's replies.")
    ] = False,
    keep_failures: Annotated[
        bool, Option("--keep-failures", help="Rerun no call that failed: each gives null again, for free.")
    ] = False,
    detach: _Detach = False,
    as_json: _AsJson = False,
) -> None:
    """Run a stored run again, reusing its finished calls.

    It runs in its first directory and with its earlier flags. Flags given here override those.
    """
    on_started = detached(as_json) if detach else None
    from flowcage.cli.commands.attempt import attempt
    from flowcage.cli.setup.engines import build_engine
    from flowcage.cli.setup.inputs import load_args, load_script
    from flowcage.cli.setup.resume import ResumeSetup
    from flowcage.cli.setup.settings import configure

    setup = ResumeSetup(run, flags)
    options: dict[str, Any] = {"redo": _calls_or_all(redo or []), "keep_failures": keep_failures}
    options["keep_replies"] = keep_replies
    if script is not None and stored_script:
        raise invalid("--script and --stored-script name two scripts; give only one")
    if budget is not None:
        options["budget"] = _tokens_or_none(budget)
    if max_cost is not None:
        options["max_cost"] = dollars_or_none(max_cost)
    if args is not None:
        options["args"] = load_args(args)
    with setup.in_its_directory():
        config = configure(setup.flags)
    if script is not None:
        options["script"], filename = load_script(script, config.limits)
        options["filename"] = setup.seen_from_its_directory(filename)
    elif not stored_script:
        setup.refuse_if_edited(config.limits)
    with setup.in_its_directory():
        engine = build_engine(setup.flags, config=config, scope=setup.run.scope)
        options |= setup.options(next(iter(engine.providers)))
        raise Exit(
            attempt(engine, setup.flags, lambda: engine.resume(setup.run.id, **options), on_started, as_json=as_json)
        )


def detached(as_json: bool) -> Callable[[str], None]:
    """Fork into the background, and return the function to call once the run has started."""
    if as_json:
        raise invalid(
            "--json prints an ended run, which --detach does not wait for; use `flowcage show RUN --json` later"
        )
    return fork_to_background()


def _calls_or_all(written: list[str]) -> list[int] | str:
    words = [word.strip().removeprefix("#") for each in written for word in each.split(",")]
    if "all" in words:
        return "all"
    if wrong := [word for word in words if not (word.isascii() and word.isdecimal() and len(word) < 10 and int(word))]:
        raise BadParameter(f"{wrong[0]!r} is neither a call's number nor all", param_hint="--redo")
    return list(map(int, words))


def _tokens_or_none(written: str) -> int | None:
    try:
        return None if written == "none" else int(written)
    except ValueError:
        raise BadParameter(f"{written!r} is neither a whole number nor none", param_hint="--budget") from None
