"""Turning Ctrl-C, SIGTERM and a closed terminal into a cancel, which leaves time to clean up."""

import asyncio
import signal
from collections.abc import Coroutine
from typing import Any, TypeVar

import typer

from flowcage.cli import output

T = TypeVar("T")


def run_interruptibly(work: Coroutine[Any, Any, T]) -> T:
    """Run `work`, and cancel it at the first signal.

    Later signals do nothing, since wrappers often deliver one key press twice.
    """

    async def guarded() -> T:
        loop, task = asyncio.get_running_loop(), asyncio.ensure_future(work)
        interrupted = False

        def interrupt(received: signal.Signals) -> None:
            nonlocal interrupted
            if not interrupted:
                interrupted = True
                task.cancel(f"interrupted by {received.name}")

        for each in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            # nohup ignores SIGHUP, which should stay so.
            if each != signal.SIGHUP or signal.getsignal(each) != signal.SIG_IGN:
                loop.add_signal_handler(each, interrupt, each)
        return await task

    try:
        return asyncio.run(guarded())
    except asyncio.CancelledError:
        output.note("cancelled", "yellow")
        raise typer.Exit(output.CANCELLED) from None
