"""A load balancer: `relay.py LISTENER_FD HOST PORT [IDLE_SECONDS]`, run in the cluster's network.

The listener was opened outside, which makes this the only way in. It ends when its stdin does.
"""

import asyncio
import socket
import sys
from contextlib import suppress


async def forward(client_reader, client_writer, target, idle_seconds):
    server_reader, server_writer = await asyncio.open_connection(*target)

    async def copy(reader, writer, idle):
        while data := await reader.read(2**16):
            if idle_seconds:
                idle.reschedule(asyncio.get_running_loop().time() + idle_seconds)
            writer.write(data)
            await writer.drain()
        raise ConnectionResetError

    with suppress(ExceptionGroup, TimeoutError):
        async with asyncio.timeout(idle_seconds) as idle, asyncio.TaskGroup() as copies:
            copies.create_task(copy(client_reader, server_writer, idle))
            copies.create_task(copy(server_reader, client_writer, idle))
    client_writer.close()
    server_writer.close()


async def main(listener_fd, host, port, idle_seconds=0):
    listener = socket.socket(fileno=int(listener_fd))
    await asyncio.start_server(lambda *client: forward(*client, (host, port), int(idle_seconds) or None), sock=listener)
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
