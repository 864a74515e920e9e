"""Finds a script that can never go on."""

import asyncio

from flowcage.wire.session import Session

STUCK = (
    "the script awaits a promise that nothing can settle: no agent, command, question or timer is open. "
    "Look for a `new Promise` whose resolve is never called"
)
_LOOK_SECONDS = 0.5


async def wait_until_stuck(session: Session) -> None:
    """Only an answer of the host's can wake a script, so one that is idle and has asked for none is stuck."""
    idle_at = None
    while True:
        await asyncio.sleep(_LOOK_SECONDS)
        if session.has_open_requests:
            continue
        sent = session.sent
        await session.ping()
        if session.has_open_requests or session.sent != sent:
            continue
        # Twice, since the runtime itself settles a few promises, such as that of an import(), a moment late.
        if idle_at == sent:
            return
        idle_at = sent
