"""A cancel at any moment settles once, pairs every event and leaves nothing."""

import asyncio
from contextlib import asynccontextmanager
from types import SimpleNamespace

import anyio
import pytest

from flowcage import DockerSandbox
from tests.support.containers import containers
from tests.support.engines import META, boxes, echo, local_sandboxes, never, until, watched_engine

pytest_plugins = ["tests.support.docker_fixtures"]


async def cancelled(task):
    task.cancel()
    await asyncio.wait([task])
    return task.cancelled()


@pytest.mark.docker
@pytest.mark.parametrize("done_by_the_daemon", [False, True], ids=["before", "after"])
@pytest.mark.parametrize("operation", ["info", "create", "inspect", "attach", "start"])
async def test_a_start_cancelled_at_each_request_returns_at_once_and_leaves_nothing(
    proxy, operation, done_by_the_daemon
):
    hold = proxy.hold(operation, response=done_by_the_daemon)
    async with watched_engine(echo, DockerSandbox(warm=0)) as (engine, events):
        start = asyncio.create_task(engine.start("return 1", meta=META))
        await hold.reached()
        assert await cancelled(start)
        hold.release()
        await until(lambda: not proxy.in_flight and not containers())
        assert events.events == []
        assert (await engine.run("return 1", meta=META)).value == 1
    assert containers() == []


@pytest.mark.docker
async def test_a_start_cancelled_during_the_image_build_waits_for_nothing_and_starts_nothing(proxy, unbuilt_image):
    build = proxy.hold("build")
    async with watched_engine(echo, DockerSandbox(warm=0)) as (engine, events):
        start = asyncio.create_task(engine.start("return 1", meta=META))
        await build.reached()
        assert await cancelled(start)
    assert (events.events, proxy.count("create")) == ([], 0)


@local_sandboxes
async def test_a_start_that_waits_for_room_can_be_cancelled(sandbox):
    async with watched_engine(never, sandbox, max_concurrent_runs=1) as (engine, events):
        first = await engine.start("await agent('x')", meta=META)
        second, third = (asyncio.create_task(engine.run(f"return {n}", meta=META)) for n in (2, 3))
        await events.wait_for("agent-start")
        assert (len(boxes(sandbox)), second.done(), third.done()) == (1, False, False)
        assert await cancelled(second)
        await first.dispose()
        assert (await third).value == 3
    assert len(events.of("start")) == 2
    assert boxes(sandbox) == []


@local_sandboxes
async def test_a_cancel_stops_open_children_and_starts_no_queued_one(sandbox):
    async with watched_engine(never, sandbox, max_concurrent_agents=2) as (engine, events):
        run = await engine.start("await parallel([1, 2, 3, 4, 5].map((n) => () => agent(`${n}`)))", meta=META)
        await events.wait_for("agent-start", count=2)
        run.cancel("first")
        run.cancel("second")
        result = await run.result()
    assert (result.error, result.agents_started, result.agents_ran) == ("the run was cancelled: first", 5, 2)
    assert [event.outcome for event in events.of("agent-end")] == ["cancelled"] * 2
    assert boxes(sandbox) == []


@pytest.mark.parametrize("script", ["for (;;);", "for (;;) await 0", "for (;;) try { await agent('x') } catch {}"])
@local_sandboxes
async def test_a_cancel_needs_no_help_from_the_script(sandbox, script):
    async with watched_engine(echo, sandbox, max_total_agents=10**6, cpu_seconds=1000) as (engine, events):
        run = await engine.start(f"await agent('go'); {script}", meta=META)
        await events.wait_for("agent-end")
        run.cancel()
        assert [event.stop_reason for event in events.of("end")] == ["cancelled"]
    assert boxes(sandbox) == []


@local_sandboxes
async def test_cancelling_the_callers_task_cancels_the_run(sandbox):
    async with watched_engine(never, sandbox) as (engine, events):
        caller = asyncio.create_task(engine.run("await agent('x')", meta=META))
        await events.wait_for("agent-start")
        assert await cancelled(caller)
        assert events.of("end")[0].stop_reason == "cancelled"
    assert boxes(sandbox) == []


@local_sandboxes
async def test_a_cancel_during_dispose_does_not_interrupt_it(sandbox):
    disposing, may_finish, disposed = asyncio.Event(), asyncio.Event(), []

    @asynccontextmanager
    async def open_child(request):
        try:
            yield SimpleNamespace(id="child", reply=anyio.sleep_forever)
        finally:
            disposing.set()
            await may_finish.wait()
            disposed.append(request.seq)

    async with watched_engine(SimpleNamespace(open=open_child), sandbox, dispose_grace_ms=60_000) as (engine, events):
        run = await engine.start("await agent('x')", meta=META)
        await events.wait_for("agent-start")
        dispose = asyncio.create_task(run.dispose())
        await disposing.wait()
        run.cancel("again")
        assert await cancelled(dispose)
        may_finish.set()
        await run.dispose()
        assert disposed == [1]
    assert boxes(sandbox) == []


@local_sandboxes
async def test_an_engine_left_under_a_cancelled_scope_still_cleans_up(sandbox):
    with anyio.CancelScope() as scope:
        async with watched_engine(never, sandbox) as (engine, events):
            run = await engine.start("await agent('x')", meta=META)
            await events.wait_for("agent-start")
            scope.cancel()
            await run.result()
    events.assert_paired()
    assert "the engine was closed" in (await run.result()).error
    assert boxes(sandbox) == []
