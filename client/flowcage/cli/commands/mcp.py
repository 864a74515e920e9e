"""`flowcage mcp`."""

import os
import secrets
import signal
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

from flowcage.cli import output
from flowcage.cli.setup.ceilings import server_ceiling
from flowcage.cli.setup.flags import LOSS, Flags, all_but, takes_flags

if TYPE_CHECKING:
    from flowcage.engine.engine import Engine

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@takes_flags(*all_but(*LOSS))
def mcp(
    flags: Flags,
    http: Annotated[
        str | None,
        Option(metavar="[IP:]PORT", help="Serve HTTP, not stdio. The token is FLOWCAGE_MCP_TOKEN, or a new one."),
    ] = None,
    dialect: Annotated[
        Literal["harness", "claude-code"], Option(metavar="NAME", help="What the model writes: harness or claude-code.")
    ] = "harness",
    budget: Annotated[int | None, Option(metavar="N", min=1, help="The most output tokens for each run.")] = None,
    max_cost: Annotated[
        str | None,
        Option(metavar="DOLLARS|none", help="For a run and its resumes. Default: 10 on a priced model."),
    ] = None,
    max_result_chars: Annotated[
        int, Option(metavar="N", min=1, help="How much of a result the model is shown at a time.")
    ] = 50_000,
    ralph: Annotated[bool, Option("--ralph", help="Also offer the ralph tool.")] = False,
) -> None:
    """Offer the workflow tool to a parent model, over MCP.

    The sandbox is docker unless you choose another. There is no auto: a server never falls back to less isolation.
    """
    import asyncio

    from flowcage.cli.setup.abilities import describe_agents
    from flowcage.cli.setup.engines import build_engine
    from flowcage.cli.setup.settings import configure, refuse_auto
    from flowcage.seam.errors import invalid
    from flowcage.tool import RalphTool, Tool, WorkflowTool
    from flowcage.tool.mcp import as_server
    from flowcage.tool.mcp_transports import TOKEN_VARIABLE, HttpListener, serve_stdio

    refuse_auto(flags, "a server")
    if flags.store and flags.dry_run:
        raise invalid("--store has no effect on a dry run, which is never stored")
    # The token is removed from the environment, or a child that is a command could start runs of its own.
    token = os.environ.pop(TOKEN_VARIABLE, None)
    config = configure(flags)
    engine = build_engine(flags, config=config, server=True, scope=f"mcp:{Path.cwd()}")
    ceiling = server_ceiling(max_cost, engine)
    about_agents = describe_agents(flags, config)
    tools: list[Tool] = [
        WorkflowTool(
            engine,
            dialect=dialect,
            about_agents=about_agents,
            budget=budget,
            max_cost=ceiling,
            max_result_chars=max_result_chars,
        )
    ]
    if ralph:
        tools.append(RalphTool(engine, budget=budget, max_cost=ceiling))
    server = as_server(*tools)
    if http is None:
        asyncio.run(_serve_until_stopped(engine, lambda: serve_stdio(server), "stdio"))
    else:
        new_token = secrets.token_urlsafe(32)
        listener = HttpListener(http, new_token if token is None else token)
        if token is None:
            output.note(f"{TOKEN_VARIABLE} is not set, so clients must send: Authorization: Bearer {new_token}")
        asyncio.run(_serve_until_stopped(engine, lambda: listener.serve(server), listener.url))


async def _serve_until_stopped(engine: "Engine", serve: Callable[[], Coroutine[Any, Any, None]], place: str) -> None:
    """Serve until the client leaves or a signal comes.

    The engine always closes first, so that runs are stored as cancelled and no sandbox or child is left.
    """
    import asyncio

    loop = asyncio.get_running_loop()
    signals: asyncio.Queue[signal.Signals] = asyncio.Queue()
    for number in _STOP_SIGNALS:
        # nohup ignores SIGHUP, which should stay so.
        if signal.getsignal(number) != signal.SIG_IGN:
            loop.add_signal_handler(number, signals.put_nowait, number)
    async with engine:
        output.note(f"serving MCP on {place}")
        serving, signalled = asyncio.create_task(serve()), asyncio.create_task(signals.get())
        await asyncio.wait([serving, signalled], return_when=asyncio.FIRST_COMPLETED)
    if signalled.done():
        # Returning would hang: the thread that reads stdin cannot be cancelled.
        signal.signal(signalled.result(), signal.SIG_DFL)
        signal.raise_signal(signalled.result())
    await serving
