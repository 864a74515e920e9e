"""`flowcage serve`."""

import gc
import os
import secrets
from contextlib import AsyncExitStack
from typing import TYPE_CHECKING, Annotated

from typer import Option

from flowcage.cli import output
from flowcage.cli.setup.ceilings import server_ceiling
from flowcage.cli.setup.flags import DRY_RUN_DETAILS, LOSS, STORE, Flags, all_but, spelt, takes_flags
from flowcage.seam.errors import invalid, needs_extra

if TYPE_CHECKING:
    from flowcage.engine.engine import Engine

TOKEN_VARIABLE = "FLOWCAGE_TOKEN"
_DRAIN_SECONDS = 25


@takes_flags(*all_but("dry_run", "no_store", *LOSS, *DRY_RUN_DETAILS))
def serve(
    flags: Flags,
    http: Annotated[str, Option(metavar="[IP:]PORT", help="Where to listen. With no IP, on loopback only.")] = "8722",
    allow_host: Annotated[
        list[str] | None, Option(metavar="NAME", help="Also answer to this name or address. May be repeated.")
    ] = None,
    no_worker: Annotated[
        bool, Option("--no-worker", help="Only show and steer, though flowcage.toml has a provider.")
    ] = False,
    max_cost: Annotated[
        str | None,
        Option(metavar="DOLLARS|none", help="For each run begun here. Default: 10 on a priced model."),
    ] = None,
    drain_seconds: Annotated[
        float | None, Option(metavar="N", min=0, help="How long running children may take after a signal. Default: 25.")
    ] = None,
    keep_days: Annotated[
        float | None,
        Option(metavar="N", min=0, help="Remove runs that ended longer ago, and the disks of runs idle for as long."),
    ] = None,
) -> None:
    """See and steer the store's runs in a browser, or over a JSON API, and print the link.

    With a provider it is also a worker, as `flowcage worker` is. Every request needs the token in FLOWCAGE_TOKEN, or
    else a new one, which is in the link.
    """
    import asyncio

    from flowcage.cli.commands.worker import note_event
    from flowcage.cli.setup.signals import run_interruptibly
    from flowcage.cli.setup.stores import chosen_store

    with needs_extra("server", "`flowcage serve`"):
        from flowcage.listening import Address, check_token
        from flowcage.server import create_app
        from flowcage.server.hosting import hosted

    # The token is removed from the environment, or a child that is a command could approve its own tool calls.
    given = os.environ.pop(TOKEN_VARIABLE, None)
    if given is not None:
        check_token(given, TOKEN_VARIABLE)
    token, address = given or secrets.token_urlsafe(32), Address(http)
    for_a_worker = {"max_cost": max_cost, "drain_seconds": drain_seconds, "keep_days": keep_days}
    engine = _engine(flags, no_worker, [name for name, value in for_a_worker.items() if value is not None])
    source = engine or chosen_store(flags)
    hosts = [address.host, *(allow_host or ())]
    ceiling = server_ceiling(max_cost, engine) if engine else None
    app = create_app(source, token=token, hosts=hosts, max_cost=ceiling, submit=engine is not None)
    drain = _DRAIN_SECONDS if drain_seconds is None else drain_seconds

    async def until_stopped() -> None:
        # The HTTP server stops last, so that the page shows the drain.
        async with AsyncExitStack() as stack:
            listener = stack.enter_context(address.listen())
            runs = app.state.service.runs
            await runs.list(limit=1)
            await stack.enter_async_context(hosted(app, listener))
            if engine is not None:
                engine.subscribe(note_event)
                await stack.enter_async_context(engine)
                await stack.enter_async_context(engine.work(drain_seconds=drain, keep_days=keep_days))
            # What is loaded by now stays for good, so the collections that a long run causes need not scan it.
            gc.freeze()
            role = f"with the provider {next(iter(engine.providers))!r}" if engine else "only to show and steer them"
            output.note(f"serving the runs of {runs.name}, {role}")
            if not address.ip.is_loopback:
                output.note("warning: plain HTTP lets the network read the token; put TLS in front of it", "yellow")
            if given:
                output.note(f"the page will ask for the token in {TOKEN_VARIABLE}")
            host = (allow_host or ["127.0.0.1"])[0] if address.ip.is_unspecified else address.host
            output.out(f"http://{host}:{listener.getsockname()[1]}/" + ("" if given else f"#token={token}"))
            try:
                await asyncio.Event().wait()
            except asyncio.CancelledError as interruption:
                output.note(f"{interruption}; draining for up to {drain:g} s" if engine else str(interruption))

    run_interruptibly(until_stopped())


def _engine(flags: Flags, no_worker: bool, own_options: list[str]) -> "Engine | None":
    """Build the server's engine, or return `None` if the server is only to show and steer runs."""
    from flowcage.cli.setup.engines import build_engine
    from flowcage.cli.setup.settings import configure, names_provider, refuse_auto

    config = None if no_worker else configure(flags)
    if config is None or not (names_provider(flags) or config.providers):
        if idle := [*own_options, *(name for name in flags.given() if name not in STORE)]:
            why = "with --no-worker" if no_worker else "without a provider, such as --model SPEC"
            raise invalid(f"{spelt(idle[0])} has no effect {why}: the server then runs nothing")
        return None
    refuse_auto(flags, "a server")
    engine = build_engine(flags, config=config, server=True)
    if engine.store is None:
        raise invalid("a server needs the store; give --store PATH, or leave out store = false")
    return engine
