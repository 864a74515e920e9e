"""Starting processes, and watching those that a test started."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import anyio

ROOT = Path(__file__).parents[2]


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


def processes():
    """Each process of this machine as (pid, state, parent, group)."""
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            state, parent, group = stat.read_text().rpartition(")")[2].split()[:3]
            yield int(stat.parent.name), state, int(parent), int(group)


def runner_groups(pid=None):
    """The process group of each process sandbox that `pid` owns."""
    found = []
    for child, _, parent, group in processes():
        with suppress(OSError):
            if parent == (pid or os.getpid()) and b"ulimit" in Path(f"/proc/{child}/cmdline").read_bytes():
                found.append(group)
    return found


def start_host(program, *arguments):
    """Run `program` as a user's own, with every warning turned on."""
    command = [sys.executable, "-u", "-W", "default", "-c", program, *arguments]
    return subprocess.Popen(command, cwd=ROOT, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE)


def run_host(program, *arguments):
    """The output of a program that must succeed, and be silent on stderr."""
    with start_host(program, *arguments) as host:
        try:
            output, errors = host.communicate(timeout=110)
        finally:
            host.kill()
    assert (host.returncode, errors) == (0, ""), errors
    return output
