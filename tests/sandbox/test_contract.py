"""What every kind of sandbox must do, so that the engine never asks which kind it has."""

import asyncio
import os
import random
import re
import signal
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import anyio
import docker
import pytest

from flowcage import AgentReply, Engine, Limits
from tests.support.containers import containers, least_cpu_seconds, real_daemon, run_inside, under_gvisor

META = {"name": "contract", "description": "What every sandbox does"}
HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
PROCESSES = "for at in /proc/[0-9]*; do read -r name <$at/comm; echo $name ${at#/proc/}; done"

sees_processes = pytest.mark.skipif(not Path("/proc/self").exists(), reason="finds runners through /proc")


@pytest.fixture
def limits():
    """Limits whose CPU allowance, which shows in a runner's command line, tells this test's runners from others."""
    return Limits(cpu_seconds=random.randrange(10**5, 10**6))


def runner_shells(sandbox, limits):
    """Every sandbox in these tests runs on this machine, so its processes, or gVisor's, can be seen from here."""
    found = []
    if under_gvisor(sandbox):
        for container in containers():
            with real_daemon() as api, suppress(docker.errors.NotFound):
                found += filter(None, [api.inspect_container(container["Id"])["State"]["Pid"]])
        return found
    for command_line in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            if f"ulimit -St {limits.cpu_seconds} ".encode() in command_line.read_bytes():
                found.append(int(command_line.parent.name))
    return found


def deno_pids(sandbox, limits):
    if under_gvisor(sandbox):
        return [pid for each in containers() for pid in re.findall(r"^deno (\d+)", run_inside(each, PROCESSES), re.M)]
    shells, found = runner_shells(sandbox, limits), []
    for status in Path("/proc").glob("[0-9]*/status"):
        with suppress(OSError):
            fields = dict(line.split(":", 1) for line in status.read_text().splitlines())
            if int(fields["PPid"]) in shells and int(fields["Pid"]) not in shells:
                found.append(int(fields["Pid"]))
    return found


async def until(condition):
    with anyio.fail_after(60):
        while not condition():
            await anyio.sleep(0.05)


async def until_no_runner(sandbox, limits):
    await until(lambda: not runner_shells(sandbox, limits))


@asynccontextmanager
async def greeted_box(sandbox, limits):
    instance = await sandbox.launch(limits)
    try:
        heard = b""
        while len(heard) < len(HTTP2_PREFACE):
            data = await instance.read()
            assert data, await instance.diagnose()
            heard += data
        assert heard.startswith(HTTP2_PREFACE)
        await instance.seal()
        yield instance
    finally:
        await instance.destroy()


async def read_to_end(instance):
    while await instance.read():
        pass


async def echo(request):
    return AgentReply(text=request.prompt)


async def test_the_runner_speaks_first_and_has_no_diagnosis_while_it_lives(sandbox, limits):
    async with greeted_box(sandbox, limits) as instance:
        assert await instance.diagnose() is None


@sees_processes
async def test_destroy_ends_the_runner_and_may_be_repeated(sandbox, limits):
    async with greeted_box(sandbox, limits) as instance:
        assert runner_shells(sandbox, limits)
        await instance.destroy()
        await instance.destroy()
        await until_no_runner(sandbox, limits)


@sees_processes
async def test_a_runner_killed_from_outside_is_reported_as_dead(sandbox, limits):
    async with greeted_box(sandbox, limits) as instance:
        (pid,) = deno_pids(sandbox, limits)
        run_inside(containers()[0], f"kill -9 {pid}") if under_gvisor(sandbox) else os.kill(pid, signal.SIGKILL)
        await read_to_end(instance)
        error = await instance.diagnose()
    assert error.code == "SANDBOX_DIED"
    assert "killed" in error.message


@sees_processes
@pytest.mark.parametrize("seconds", [0, 0.005, 0.05, 0.2, 0.8])
async def test_a_launch_cancelled_at_any_point_leaves_no_runner(sandbox, limits, seconds):
    with anyio.move_on_after(seconds):
        instance = await sandbox.launch(limits)
        with anyio.CancelScope(shield=True):
            await instance.destroy()
    await until_no_runner(sandbox, limits)
    assert runner_shells(sandbox, limits) == []


async def test_prune_spares_a_live_box(sandbox, limits):
    async with Engine({"echo": echo}, sandbox=sandbox) as other, greeted_box(sandbox, limits) as instance:
        await sandbox.prune()
        assert (await other.run("return 1", meta=META)).value == 1
        assert await instance.diagnose() is None


@sees_processes
def test_a_run_takes_a_runner_from_the_pool_and_another_takes_its_place(sandbox, limits):
    async def wait_for_the_refill(request):
        await until(lambda: len(deno_pids(sandbox, limits)) == 2)
        return AgentReply(text="refilled")

    async def main():
        async with Engine({"wait": wait_for_the_refill}, limits=limits, sandbox=sandbox) as engine:
            await until(lambda: deno_pids(sandbox, limits))
            result = await engine.run("return await agent('hi')", meta=META)
        assert result.value == "refilled", result.error
        await until_no_runner(sandbox, limits)

    sandbox.warm = 1
    # As users start it. Under anyio's runner, the pool's timers would find a backend that they otherwise lack.
    asyncio.run(main())


def test_a_sandbox_serves_one_event_loop_after_another(sandbox):
    async def run_once():
        async with Engine({"echo": echo}, sandbox=sandbox) as engine:
            return (await engine.run("return await agent('hi')", meta=META)).value

    assert [asyncio.run(run_once()), asyncio.run(run_once())] == ["hi", "hi"]


async def test_megabytes_cross_the_pipe_intact_in_both_directions(sandbox):
    text = "".join(map(chr, range(1, 0x800))) * 500
    async with Engine({"echo": echo}, sandbox=sandbox) as engine:
        result = await engine.run("return await agent(args.text)", meta=META, args={"text": text})
    assert result.value == text, result.error


async def test_too_much_memory_is_a_memory_limit(sandbox):
    flood = "const kept = []; for (;;) kept.push(new Array(100_000).fill(0.5))"
    async with Engine({"echo": echo}, limits=Limits(memory_mb=96), sandbox=sandbox) as engine:
        result = await engine.run(f"await agent('go'); {flood}", meta=META)
    assert result.error_code == "MEMORY_LIMIT", result.error


async def test_too_much_cpu_is_a_cpu_limit(sandbox):
    async with Engine({"echo": echo}, limits=Limits(cpu_seconds=least_cpu_seconds(sandbox)), sandbox=sandbox) as engine:
        result = await engine.run("await agent('go'); for (;;);", meta=META)
    assert result.error_code == "CPU_LIMIT", result.error


@sees_processes
async def test_cancel_ends_a_spinning_script(sandbox, limits):
    answered = asyncio.Event()
    impatient = limits.model_copy(update={"dispose_grace_ms": 100})
    async with Engine({"echo": echo}, limits=impatient, sandbox=sandbox) as engine:
        engine.subscribe(lambda event: event.type == "workflow/agent-end" and answered.set())
        async with await engine.start("await agent('go'); for (;;);", meta=META) as run:
            await answered.wait()
            run.cancel("enough")
            assert (await run.result()).stop_reason == "cancelled"
        await until_no_runner(sandbox, limits)


async def test_twenty_runs_are_alive_at_once_and_keep_to_themselves(sandbox):
    everyone = asyncio.Barrier(20)

    async def wait_for_the_others(request):
        await everyone.wait()
        return AgentReply(text=request.prompt)

    async with Engine({"wait": wait_for_the_others}, sandbox=sandbox) as engine:
        runs = [engine.run("return await agent(`run ${args.n}`)", meta=META, args={"n": n}) for n in range(20)]
        results = await asyncio.gather(*runs)
    assert [result.value for result in results] == [f"run {n}" for n in range(20)]
