"""What the tests of the host's side share."""

import os
import subprocess
import sys
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import anyio
import docker
import pytest

from flowcage import AgentReply, Engine, Limits, ProcessSandbox
from flowcage.testing import EventRecorder

META = {"name": "host", "description": "A test of the host's side"}
ROOT = Path(__file__).parents[2]
# As it was before any test pointed DOCKER_HOST at a proxy.
_ENVIRONMENT = dict(os.environ)
# Those whose boxes `boxes()` can count.
local_sandboxes = pytest.mark.parametrize(
    "sandbox", ["process", pytest.param("docker", marks=pytest.mark.docker)], indirect=True
)


async def echo(request):
    return AgentReply(text=request.prompt)


async def never(request):
    await anyio.sleep_forever()


@asynccontextmanager
async def watched_engine(provider=echo, sandbox=None, **limits):
    """An engine and its events, which must pair by the time it has closed."""
    events = EventRecorder()
    sandbox = sandbox or ProcessSandbox(warm=0)
    async with Engine({"test": provider}, limits=Limits(**limits), sandbox=sandbox) as engine:
        engine.subscribe(events)
        yield engine, events
    events.assert_paired()


async def until(condition):
    """For a state that announces no change."""
    with anyio.fail_after(60):
        while not (found := condition()):
            await anyio.sleep(0.02)
    return found


def real_daemon():
    return docker.from_env(environment=_ENVIRONMENT).api


def containers(pid=None):
    """Those that the process `pid` owns; by default, this one."""
    with real_daemon() as api:
        return api.containers(all=True, filters={"label": f"flowcage.pid={pid or os.getpid()}"})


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


def boxes(sandbox):
    return runner_groups() if isinstance(sandbox, ProcessSandbox) else containers()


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
