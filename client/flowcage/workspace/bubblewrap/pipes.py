"""The streams of a program in a bubblewrap workspace."""

import asyncio
import os
from contextlib import suppress

from flowcage.seam.limits import MIB
from flowcage.workspace.instance import Receiver, Stream


class Pipes(Stream):
    def __init__(self, stdin: int, outputs: dict[int, int], receiver: Receiver) -> None:
        self._loop = asyncio.get_running_loop()
        self._stdin: int | None = stdin
        self._outputs = outputs
        self._receiver = receiver
        self._writing = asyncio.Lock()
        self._writable = asyncio.Event()
        for end in (stdin, *outputs):
            os.set_blocking(end, False)
        for end in outputs:
            self._loop.add_reader(end, self._read, end)

    def _read(self, end: int) -> None:
        with suppress(BlockingIOError):
            if data := os.read(end, MIB):
                self._receiver.received(self._outputs[end], data)
            else:
                self._end_output(end)
                if not self._outputs:
                    self.close()

    def _end_output(self, end: int) -> None:
        self._loop.remove_reader(end)
        os.close(end)
        del self._outputs[end]

    async def write(self, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        async with self._writing:
            while rest:
                if self._stdin is None:
                    raise BrokenPipeError
                try:
                    rest = rest[os.write(self._stdin, rest) :]
                except BlockingIOError:
                    self._writable.clear()
                    self._loop.add_writer(self._stdin, self._wake_writer)
                    await self._writable.wait()

    def _wake_writer(self) -> None:
        if self._stdin is not None:
            self._loop.remove_writer(self._stdin)
        self._writable.set()

    def close(self) -> None:
        if self._stdin is not None:
            self._wake_writer()
            os.close(self._stdin)
            self._stdin = None
            for end in list(self._outputs):
                self._end_output(end)
            self._receiver.ended()
