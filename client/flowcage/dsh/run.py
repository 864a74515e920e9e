"""Serving one run for dsh, for as long as dsh waits for it."""

import asyncio
import socket
from collections.abc import Callable, Mapping
from typing import Any

from flowcage.dsh.peer import Message, Peer
from flowcage.engine.engine import Engine
from flowcage.seam.errors import ErrorCode, WorkflowError
from flowcage.seam.events import AgentEndEvent, AgentStartEvent, EndEvent, Event, LogEvent, PhaseEvent, StartEvent
from flowcage.seam.providers import ProviderLike
from flowcage.seam.results import RunResult, cancelled_message
from flowcage.seam.spec import StartOptions

MakeEngine = Callable[[Mapping[str, ProviderLike], Mapping[str, Any]], Engine]
"""Builds the engine from its providers and the notes to store with the run."""
# dsh is trusted, and the engine's own limits refuse what is too large, with a better message.
_LONGEST_LINE = 2**31


async def serve_run(connection: socket.socket, make_engine: MakeEngine) -> None:
    peer = Peer(*await asyncio.open_connection(sock=connection, limit=_LONGEST_LINE))
    try:
        if order := await peer.receive():
            try:
                async with make_engine({"dsh": peer}, {"dsh": order["origin"]}) as engine:
                    engine.subscribe(lambda event: _forward(peer, event))
                    result = await _run(engine, peer, order["start"])
            except WorkflowError as error:
                result = RunResult(stop_reason="error", error=error.message, error_code=error.code)
            peer.send({"result": _as_dsh_has_it(result)})
    finally:
        await peer.close()


async def _run(engine: Engine, peer: Peer, start: Message) -> RunResult:
    # The provider is named, so that no worker on the same store goes on with the run with its own provider.
    options = StartOptions(meta=start["meta"], dialect="harness", subagent_provider="dsh")
    if "args" in start:
        options["args"] = start["args"]
    if "maxTotalAgents" in start:
        options["max_total_agents"] = start["maxTotalAgents"]
    starting = asyncio.create_task(engine.start(start["script"], **options))
    cancelled = asyncio.create_task(peer.until_cancelled())
    try:
        await asyncio.wait([starting, cancelled], return_when=asyncio.FIRST_COMPLETED)
        if not starting.done():
            error = cancelled_message(cancelled.result())
            return RunResult(stop_reason="cancelled", error=error, error_code=ErrorCode.CANCELLED)
        async with starting.result() as run:
            cancelled.add_done_callback(lambda _: None if cancelled.cancelled() else run.cancel(cancelled.result()))
            return await run.result()
    finally:
        starting.cancel()
        cancelled.cancel()


def _forward(peer: Peer, event: Event) -> None:
    """Send an event to dsh. The plugin announces the start and the end itself, even if this process fails."""
    match event:
        case StartEvent():
            # dsh needs an id before a sandbox has parsed the script, so its id differs from ours, which is logged.
            peer.send({"event": "workflow/log", "payload": f"flowcage run {event.run.id}"})
        case PhaseEvent():
            peer.send({"event": event.type, "payload": event.title})
        case LogEvent():
            peer.send({"event": event.type, "payload": event.message})
        case EndEvent(stop_reason="completed") if event.losses:
            # dsh's result has no field for this.
            peer.send(
                {"event": "workflow/log", "payload": f"completed with losses: {event.losses:,} failed or dropped"}
            )
        case AgentStartEvent() | AgentEndEvent():
            agent = event.model_dump(include={"seq", "label", "phase", "outcome"}, exclude_none=True)
            peer.send({"event": event.type, "payload": agent | {"childId": event.child_id}})


def _as_dsh_has_it(result: RunResult) -> Message:
    told = {"value": result.value, "stopReason": result.stop_reason, "agentsStarted": result.agents_started}
    if result.stop_reason == "error" and result.error_code:
        return told | {"error": f"{result.error_code}: {result.error}"}
    return told if result.error is None else told | {"error": result.error}
