"""An ACP agent that runs inside a workspace, with its stdin and stdout carried to the host."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

from flowcage.seam.cleanup import uninterrupted
from flowcage.seam.keys import Redactor
from flowcage.seam.workspace import CommandResult, WorkspaceView

_STDERR_SHOWN = 2000
_STDERR_KEPT = 1 << 16


class WorkspaceProcess(asyncio.WriteTransport):
    """It has what a session uses of a `HostProcess`, and is the transport of its own `stdin`."""

    def __init__(self, redactor: Redactor, most_bytes: int) -> None:
        super().__init__()
        self.redactor = redactor
        self.stdout = asyncio.StreamReader(limit=1 << 20)
        protocol = asyncio.StreamReaderProtocol(self.stdout)
        self.stdin = asyncio.StreamWriter(self, protocol, None, asyncio.get_running_loop())
        self._input: asyncio.Queue[bytes] = asyncio.Queue()
        self._most_bytes = self._room = most_bytes
        self._running: asyncio.Future[CommandResult]

    def start(self, view: WorkspaceView, command: str, cwd: str | None, env: Mapping[str, str]) -> None:
        running = view.run(command, cwd=cwd, env=env, stdin=self, max_output_bytes=_STDERR_KEPT, role="agent")
        self._running = asyncio.ensure_future(running)
        self._running.add_done_callback(lambda _: self.stdout.feed_eof())

    async def end(self) -> None:
        """Its work is done. That must be so before its files are recorded."""
        self.close()
        await asyncio.shield(self._running)

    async def stop(self) -> None:
        self._running.cancel()
        await asyncio.gather(self._running, return_exceptions=True)

    @property
    def exit_code(self) -> int | None:
        is_known = self._running.done() and not self._running.cancelled()
        return self._running.result().exit_code if is_known else None

    async def describe_exit(self) -> str:
        done = await asyncio.shield(self._running)
        if self._room < 0:
            return f"was stopped, since it wrote more than {self._most_bytes} bytes"
        return f"exited with status {done.exit_code}{self.stderr_suffix()}"

    def stderr_suffix(self) -> str:
        if self.exit_code is None:
            return ""
        said = self.redactor.error(self._running.result().stderr)[-_STDERR_SHOWN:].strip()
        return f": {said}" if said else ""

    # As the dialogue of its command.

    async def next_input(self) -> bytes:
        return await self._input.get()

    def take_output(self, data: bytes) -> None:
        """Nothing can slow the agent down, and the host keeps much of what it says, so all of it has a limit."""
        had_room, self._room = self._room >= 0, self._room - len(data)
        if self._room >= 0 and not self._running.done():
            self.stdout.feed_data(data)
        elif had_room:
            self.close()

    # As a transport.

    def write(self, data: Any) -> None:
        if data:
            self._input.put_nowait(bytes(data))

    def is_closing(self) -> bool:
        return self._running.done()

    def close(self) -> None:
        self._input.put_nowait(b"")


@asynccontextmanager
async def workspace_process(
    view: WorkspaceView, command: str, cwd: str | None, env: Mapping[str, str], most_bytes: int
) -> AsyncIterator[WorkspaceProcess]:
    process = WorkspaceProcess(Redactor.for_environment({**view.env, **env}), most_bytes)
    process.start(view, command, cwd, env)
    try:
        yield process
    finally:
        await uninterrupted(process.stop())
