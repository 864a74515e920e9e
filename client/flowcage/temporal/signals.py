"""Signalling the workflow of a waiting run that any process has answered, unpaused or ended in the store."""

import logging
import math
import time
from datetime import timedelta

from temporalio.client import Client
from temporalio.service import RPCError, RPCStatusCode

from flowcage.runs.client import Runs
from flowcage.seam.errors import describe
from flowcage.temporal.workflow import WAKE, workflow_id

# Each look reads every waiting run.
_PAUSE_SECONDS = 1.0
RPC_TIMEOUT = timedelta(seconds=10)
_AWAKE = -math.inf


class SignalSender:
    """Watches the store and sends the signals. Every worker has one, since none can know that another has sent them."""

    def __init__(self, client: Client, runs: Runs) -> None:
        self._client = client
        self._runs = runs
        self._asleep: dict[str, float | None] = {}
        """When each run is due, as far as its workflow knows."""
        self._unsent: set[str] = set()

    def fell_asleep(self, run_id: str, until: float | None) -> None:
        """Note a run that has begun to wait. It may wake before the next look, which would then see no change."""
        self._asleep[run_id] = until

    async def watch(self) -> None:
        async for _ in self._runs.watch(pause=_PAUSE_SECONDS):
            try:
                await self._look()
                await self._signal()
            except Exception as error:
                logging.getLogger("flowcage").warning("the worker cannot wake its waiting runs: %s", describe(error))

    async def _look(self) -> None:
        before = dict(self._asleep)
        found, now = await self._runs.asleep(), time.time()
        for run_id in before.keys() | found.keys():
            old, new = before.get(run_id, _AWAKE), found.get(run_id, _AWAKE)
            # A run that wakes at the time which its workflow knows needs no signal.
            was_waiting, is_due = old is None or old > now, new is not None and _AWAKE < new <= now
            if old != new and (was_waiting or is_due):
                self._unsent.add(run_id)
        self._asleep = found | dict(self._asleep.items() - before.items())

    async def _signal(self) -> None:
        for run_id in list(self._unsent):
            await wake(self._client, run_id)
            self._unsent.remove(run_id)


async def wake(client: Client, run_id: str) -> None:
    try:
        await client.get_workflow_handle(workflow_id(run_id)).signal(WAKE, rpc_timeout=RPC_TIMEOUT)
    except RPCError as error:
        # Its workflow has ended, or it never had one.
        if error.status != RPCStatusCode.NOT_FOUND:
            raise
