"""Watching processes that a test started."""

import os
import subprocess

import anyio


def is_running(pid):
    """A zombie does not count: in a container, nobody may be there to reap it."""
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
    return bool(state) and not state.startswith("Z")


async def wait_until_gone(*pids):
    with anyio.fail_after(20):
        while any(is_running(pid) for pid in pids):
            await anyio.sleep(0.01)


def named_pipe(path):
    """Reading it waits until another process has written to it and closed it."""
    os.mkfifo(path)
    return anyio.Path(path)
