"""One run, for code that is not async."""

import asyncio
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import suppress
from os import PathLike
from typing import Unpack, cast

from flowcage.engine.engine import Engine
from flowcage.sandbox.base import Sandbox
from flowcage.seam.events import Listener
from flowcage.seam.limits import Limits
from flowcage.seam.providers import ProviderLike
from flowcage.seam.results import RunResult
from flowcage.seam.spec import StartOptions
from flowcage.seam.tools import Tools
from flowcage.seam.workspace import Workspace

_LOOP_CLOSE_SECONDS = 1


class RunOptions(StartOptions, total=False):
    workspace: Workspace | None


def run(
    script: str,
    providers: Mapping[str, ProviderLike],
    *,
    limits: Limits | None = None,
    sandbox: Sandbox | None = None,
    store: str | PathLike[str] | None = None,
    tools: Tools = (),
    on_event: Listener | None = None,
    **options: Unpack[RunOptions],
) -> RunResult:
    """Run `script` on an engine of its own, and block until it has ended. Ctrl-C cancels it and cleans up."""
    if sandbox is None:
        from flowcage.sandbox.docker import DockerSandbox

        sandbox = DockerSandbox(warm=0)
    workspace = options.pop("workspace", None)
    engine = Engine(providers, limits=limits, sandbox=sandbox, store=store, workspace=workspace, tools=tools)
    if on_event is not None:
        engine.subscribe(on_event)
    started: Future[asyncio.Task[RunResult]] = Future()
    ended = threading.Event()

    async def work() -> RunResult:
        async with engine:
            return await engine.run(script, **cast("StartOptions", options))

    async def main() -> None:
        started.set_result(asyncio.create_task(work()))
        await asyncio.wait([started.result()])
        ended.set()

    # In a thread, because a notebook's own thread already runs a loop. A daemon, because a loop cannot close
    # while a provider ignores its cancellation.
    thread = threading.Thread(target=asyncio.run, args=[main()], name="flowcage", daemon=True)
    thread.start()
    try:
        ended.wait()
    except BaseException:
        task = started.result()
        with suppress(RuntimeError):
            task.get_loop().call_soon_threadsafe(task.cancel)
        ended.wait()
        raise
    finally:
        thread.join(_LOOP_CLOSE_SECONDS)
    return started.result().result()
