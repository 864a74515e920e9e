"""Nothing outlives its host, even a host that is killed."""

import json
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest

from flowcage import DockerSandbox
from flowcage.sandbox.ownership import MACHINE_LABEL, PID_LABEL, owner_is_dead, owner_labels
from tests.support.containers import containers, real_daemon
from tests.support.engines import META, echo, never, until, watched_engine
from tests.support.processes import processes, run_host, runner_groups, start_host

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="finds processes through /proc")

# One warm sandbox, one whose script waits and one whose script spins.
DOOMED_HOST = """
import asyncio, sys, flowcage

async def main():
    async def answer(request):
        while request.prompt == "wait" or not engine._pool.ready:
            await asyncio.sleep(0.02)
        print("ready")
        return flowcage.AgentReply()

    sandbox = getattr(flowcage, sys.argv[1])(warm=1)
    async with flowcage.Engine({"p": answer}, limits=flowcage.Limits(cpu_seconds=5), sandbox=sandbox) as engine:
        await engine.start("await agent('wait')", filename="idle")
        await engine.start("await agent('spin'); for (;;);", filename="spinning")
        await asyncio.Future()

asyncio.run(main())
"""


@pytest.fixture
def doomed_host():
    hosts = []

    def start(sandbox):
        hosts.append(start_host(DOOMED_HOST, sandbox))
        assert hosts[-1].stdout.readline() == "ready\n"
        return hosts[-1]

    yield start
    for host in hosts:
        with host:
            host.kill()


def has_spun(groups):
    """Whether a process in one of these groups has used more CPU than a start does."""
    for pid, _, _, group in processes():
        if group in groups and int(Path(f"/proc/{pid}/stat").read_text().split()[13]) > 1.5 * os.sysconf("SC_CLK_TCK"):
            return True
    return False


@linux_only
@pytest.mark.docker
async def test_the_containers_of_a_killed_host_stop_by_themselves(doomed_host):
    host = doomed_host("DockerSandbox")
    # All at once, since a daemon may take a second over each, and the spinning one has only a few.
    with real_daemon() as api, ThreadPoolExecutor() as threads:
        names, stats = [each["Id"] for each in containers(host.pid)], partial(api.stats, stream=False, one_shot=True)
        await until(lambda: any(s["cpu_stats"]["cpu_usage"]["total_usage"] > 1.5e9 for s in threads.map(stats, names)))
    # Not reaped yet, so no engine's sweep takes it for dead and does the containers' work for them.
    host.kill()
    await until(lambda: {container["State"] for container in containers(host.pid)} == {"exited"})
    statuses = sorted(container["Status"].split()[1] for container in containers(host.pid))
    assert statuses == ["(0)", "(0)", f"({128 + signal.SIGXCPU})"]
    host.wait()
    await DockerSandbox().prune()
    await until(lambda: not containers(host.pid))


@pytest.mark.docker
async def test_the_next_engine_removes_the_remains_and_spares_the_living(doomed_host):
    async with watched_engine(never, DockerSandbox(warm=0)) as (living, events):
        await living.start("await agent('x')", meta=META)
        host = doomed_host("DockerSandbox")
        host.kill()
        host.wait()
        async with watched_engine(echo, DockerSandbox(warm=0)):
            await until(lambda: not containers(host.pid))
        assert [container["State"] for container in containers()] == ["running"]
        assert events.of("end") == []


@linux_only
async def test_the_processes_of_a_killed_host_end_by_themselves(doomed_host):
    host = doomed_host("ProcessSandbox")
    groups = runner_groups(host.pid)
    assert len(groups) == 3
    await until(lambda: has_spun(groups))
    host.kill()
    await until(lambda: not [pid for pid, state, _, group in processes() if group in groups and state != "Z"])


def test_only_an_owner_that_is_certainly_gone_counts_as_dead():
    with start_host("") as gone:
        gone.wait()
    dead = owner_labels() | {PID_LABEL: str(gone.pid)}
    assert owner_is_dead(dead)
    assert not owner_is_dead(owner_labels())
    assert not owner_is_dead(dead | {MACHINE_LABEL: "another machine"})
    for pid in ("", "-1", "²", "9" * 30):
        assert not owner_is_dead(dead | {PID_LABEL: pid})


# As a container's first process does, it inherits every orphan, and reaps none.
HOST_THAT_NEVER_REAPS = """
import asyncio, ctypes, json, os
from tests.support.engines import META
from tests.support.engines import echo
from tests.support.processes import processes
from tests.support.engines import watched_engine

PR_SET_CHILD_SUBREAPER = 36
assert ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0

async def main():
    async with watched_engine(echo, cpu_seconds=1) as (engine, events):
        await engine.run("return 1", meta=META)
        await engine.run("await agent('x'); for (;;);", meta=META)
        async with await engine.start("await agent('x'); for (;;);", meta=META):
            await events.wait_for("agent-end", count=2)
        for turns in range(12):
            start = asyncio.create_task(engine.run("return 1", meta=META))
            for _ in range(turns):
                await asyncio.sleep(0)
            start.cancel()
            await asyncio.wait([start])

asyncio.run(main())
print(json.dumps([entry for entry in processes() if entry[2] == os.getpid()]))
"""


@linux_only
def test_the_process_sandbox_leaves_no_orphan_or_zombie():
    assert json.loads(run_host(HOST_THAT_NEVER_REAPS)) == []
