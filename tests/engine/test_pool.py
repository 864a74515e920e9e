"""The pool of sandboxes that are started ahead of need."""

import asyncio
import os
import signal
from pathlib import Path

import pytest

from flowcage import DockerSandbox, ProcessSandbox, WorkflowError
from flowcage.engine import pool
from flowcage.seam.clock import Clock
from tests.support.engines import META, boxes, echo, local_sandboxes, never, until, watched_engine
from tests.support.hostile_runner import HostileProcess
from tests.support.processes import runner_groups

pytest_plugins = ["tests.support.docker_fixtures"]


class Counting(ProcessSandbox):
    launched = most_at_once = 0

    async def launch(self, limits):
        box = await super().launch(limits)
        self.launched += 1
        self.most_at_once = max(self.most_at_once, len(runner_groups()))
        return box


async def ready(engine, count):
    await until(lambda: engine._pool.ready == count)


async def test_a_run_takes_a_warm_sandbox_once_and_the_pool_refills():
    sandbox = Counting(warm=2)
    async with watched_engine(echo, sandbox) as (engine, _):
        await ready(engine, 2)
        warm = set(runner_groups())
        async with await engine.start("return 1", meta=META) as run:
            assert engine._pool.ready == 1
            await run.result()
        await ready(engine, 2)
        await until(lambda: len(warm & set(runner_groups())) == 1)
    assert sandbox.launched == 3


@local_sandboxes
async def test_closing_drains_the_pool(sandbox):
    sandbox.warm = 2
    async with watched_engine(echo, sandbox) as (engine, _):
        await ready(engine, 2)
    assert boxes(sandbox) == []
    async with watched_engine(echo, sandbox):
        pass
    assert boxes(sandbox) == []


def kill_deno_of_every_box():
    """Deno itself: if bubblewrap were killed in its place, it could go on for a moment."""
    for pid in runner_groups():
        while child := Path(f"/proc/{pid}/task/{pid}/children").read_text():
            pid = int(child)
        os.kill(pid, signal.SIGKILL)


async def test_a_member_that_dies_is_replaced():
    sandbox = Counting(warm=1)
    async with watched_engine(echo, sandbox) as (engine, _):
        await ready(engine, 1)
        kill_deno_of_every_box()
        await until(lambda: sandbox.launched == 2)
        await ready(engine, 1)


async def test_members_that_die_just_as_they_are_taken_do_not_fail_the_start():
    async with watched_engine(echo, ProcessSandbox(warm=2)) as (engine, events):
        await ready(engine, 2)
        kill_deno_of_every_box()
        assert (await engine.run("return 1", meta=META)).value == 1
    assert len(events.of("start")) == 1


async def test_a_cold_sandbox_that_dies_fails_the_start():
    async with watched_engine(echo, HostileProcess("connect(); await next('prepare'); Deno.exit(3)")) as (engine, _):
        with pytest.raises(WorkflowError, match="status 3"):
            await engine.start("return 1", meta=META)


async def test_a_burst_larger_than_the_pool_starts_cold():
    async with watched_engine(never, ProcessSandbox(warm=1)) as (engine, events):
        await ready(engine, 1)
        await asyncio.gather(*(engine.start("await agent('x')", meta=META) for _ in range(4)))
        await events.wait_for("agent-start", count=4)
        assert events.of("end") == []


async def test_warm_and_working_sandboxes_together_stay_within_max_concurrent_runs():
    sandbox = Counting(warm=5)
    async with watched_engine(echo, sandbox, max_concurrent_runs=2) as (engine, _):
        await ready(engine, 2)
        results = await asyncio.gather(*(engine.run("return await agent(args)", meta=META, args=n) for n in "abcdef"))
    assert [result.value for result in results] == list("abcdef")
    assert sandbox.most_at_once == 2


@pytest.mark.docker
async def test_a_stopped_daemon_is_not_retried_until_the_pause_is_over(proxy):
    proxy.cut(refuse=True)
    async with watched_engine(echo, DockerSandbox(warm=2), clock=Clock(retry=1000)) as (engine, _):
        for _ in range(3):
            with pytest.raises(WorkflowError, match="no Docker daemon answers"):
                await engine.start("return 1", meta=META)
        # Longer than the pause that follows an ordinary start, which must not stand in for the long one.
        await asyncio.sleep(3 * pool._REFILL_SECONDS)
        # The sweep, the two warm sandboxes, and the three starts.
        assert proxy.connections <= 6
        proxy.restore()
        assert (await engine.run("return 1", meta=META)).value == 1
        await ready(engine, 2)


async def test_a_failed_start_is_neither_repeated_nor_charged_to_a_later_run():
    removing, may_go = asyncio.Event(), asyncio.Event()

    class FirstFailsAndLingers(Counting):
        async def launch(self, limits):
            box = await super().launch(limits)
            if self.launched == 1:
                destroy = box.destroy

                async def refuse():
                    raise WorkflowError("SANDBOX_UNAVAILABLE", "the first fails")

                async def linger():
                    removing.set()
                    await may_go.wait()
                    await destroy()

                box.seal, box.destroy = refuse, linger
            return box

    sandbox = FirstFailsAndLingers(warm=0)
    async with watched_engine(echo, sandbox) as (engine, _):
        first = asyncio.create_task(engine.run("return 1", meta=META))
        await removing.wait()
        try:
            assert (await engine.run("return 2", meta=META)).value == 2
        finally:
            may_go.set()
        with pytest.raises(WorkflowError, match="the first fails"):
            await first
    assert sandbox.launched == 2
