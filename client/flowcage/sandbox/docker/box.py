"""One container, from its creation to its removal."""

import asyncio
import logging
import secrets
from contextlib import suppress
from typing import Any

import anyio
import docker

from flowcage.sandbox.base import Box
from flowcage.sandbox.docker.attach import STDOUT, Demultiplexer, attach
from flowcage.sandbox.docker.daemon import explained, in_thread
from flowcage.sandbox.docker.hardening import verify_container
from flowcage.sandbox.runner import StderrTail, explain_exit, stderr_flood
from flowcage.seam.errors import ErrorCode, WorkflowError
from flowcage.seam.limits import MIB, Limits

_EXIT_POLLS = 40
_POLL_SECONDS = 0.05


class DockerBox(Box):
    def __init__(self, api: docker.APIClient, limits: Limits) -> None:
        # Named before it exists, so that even a create that timed out can be cleaned up.
        self.name = f"flowcage-{secrets.token_hex(8)}"
        self._api = api
        self._limits = limits
        self._streams = Demultiplexer()
        self._stderr = StderrTail()
        self._writer: asyncio.StreamWriter | None = None
        self._may_exist = False

    async def start(self, config: dict[str, Any]) -> None:
        with explained("create the container"):
            await in_thread("start", lambda: self._create(config))
        # Attached first, or the runner's first bytes would be lost.
        with explained("attach to the container"), anyio.fail_after(self._api.timeout):
            self._reader, self._writer = await attach(self._api, self.name)
        with explained("start the container"):
            await in_thread("start", lambda: self._api.start(self.name))

    def _create(self, config: dict[str, Any]) -> None:
        self._may_exist = True
        created = self._api.create_container_from_config(config, self.name)
        verify_container(config, self._api.inspect_container(self.name), created.get("Warnings") or [])

    async def read(self) -> bytes:
        with suppress(OSError):
            while not self._stderr.flooded and (data := await self._reader.read(MIB)):
                output = []
                for channel, piece in self._streams.feed(data):
                    if channel == STDOUT:
                        output.append(piece)
                    else:
                        self._stderr.add(piece)
                if output:
                    return b"".join(output)
        return b""

    async def write(self, data: bytes) -> None:
        if self._writer is None or self._writer.is_closing():
            raise BrokenPipeError
        self._writer.write(data)
        await self._writer.drain()

    async def cpu_time(self) -> float:
        with suppress(WorkflowError, KeyError), explained("read the container's statistics"):
            stats: Any = await in_thread("inspect", lambda: self._api.stats(self.name, stream=False, one_shot=True))
            return float(stats["cpu_stats"]["cpu_usage"]["total_usage"]) / 1e9
        return 0

    async def diagnose(self) -> WorkflowError | None:
        if self._stderr.flooded:
            return stderr_flood()
        # The streams close a moment before the daemon records the exit.
        for _ in range(_EXIT_POLLS):
            try:
                with explained("inspect the container"):
                    state = await in_thread("inspect", self._state)
            except WorkflowError as error:
                return WorkflowError(ErrorCode.SANDBOX_DIED, f"the sandbox is out of reach: {error}")
            if state is None:
                return WorkflowError(ErrorCode.SANDBOX_DIED, "the container was removed from outside")
            if state["Paused"]:
                return WorkflowError(ErrorCode.SANDBOX_DIED, "the container was paused from outside")
            if not state["Running"] and state["ExitCode"] == 0:
                # A runner exits so when its input ends.
                return WorkflowError(ErrorCode.SANDBOX_DIED, "the sandbox exited, or the connection to it was cut")
            if not state["Running"]:
                return explain_exit(state["ExitCode"], self._stderr, self._limits, oom_killed=state["OOMKilled"])
            await anyio.sleep(_POLL_SECONDS)
        return None

    def _state(self) -> Any:
        with suppress(docker.errors.NotFound):
            return self._api.inspect_container(self.name)["State"]
        return None

    async def destroy(self) -> None:
        if self._writer is not None:
            self._writer.transport.abort()
        if not self._may_exist:
            return
        self._may_exist = False
        with anyio.CancelScope(shield=True):
            try:
                await in_thread("remove", lambda: remove_container(self._api, self.name))
            except WorkflowError as error:
                logging.getLogger("flowcage").warning("%s; `flowcage prune` removes what is left", error)


def remove_container(api: docker.APIClient, name: str) -> None:
    with explained(f"remove the container {name}"):
        try:
            api.remove_container(name, force=True, v=True)
        except docker.errors.APIError as error:
            # Gone already, or somebody else is removing it.
            if error.status_code != 404 and "already in progress" not in str(error.explanation):
                raise
