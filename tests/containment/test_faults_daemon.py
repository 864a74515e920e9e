"""The container or the daemon fails under a run: a named error, never a hang."""

import asyncio

import pytest

from flowcage import DockerSandbox, WorkflowError
from tests.support.containers import containers, real_daemon
from tests.support.engines import META, echo, never, watched_engine

pytestmark = pytest.mark.docker
pytest_plugins = ["tests.support.docker_fixtures"]

PARKED = "await agent('x')"


@pytest.mark.parametrize(
    ("meddle", "cause"),
    [
        pytest.param(lambda api, name: api.kill(name), "killed", id="killed"),
        pytest.param(lambda api, name: api.remove_container(name, force=True), "from outside", id="removed"),
        pytest.param(lambda api, name: api.pause(name), "paused", id="paused"),
    ],
)
async def test_a_container_stopped_from_outside_fails_its_run_alone(meddle, cause):
    async with watched_engine(never, DockerSandbox(warm=0), stall_timeout_ms=6000) as (engine, events):
        run = await engine.start(PARKED, meta=META)
        await events.wait_for("agent-start")
        with real_daemon() as api:
            await asyncio.to_thread(meddle, api, containers()[0]["Id"])
        result = await run.result()
        assert (await engine.run("return 1", meta=META)).value == 1
    assert result.error_code == "SANDBOX_DIED"
    assert cause in result.error
    assert events.of("agent-end")[0].outcome == "cancelled"
    assert containers() == []


@pytest.mark.parametrize("script", [PARKED, "await agent('x'); for (;;);"], ids=["idle", "spinning"])
async def test_a_cut_connection_fails_the_run_and_the_container_is_still_removed(proxy, script):
    provider = never if script == PARKED else echo
    async with watched_engine(provider, DockerSandbox(warm=0)) as (engine, events):
        run = await engine.start(script, meta=META)
        await events.wait_for("agent-start")
        proxy.cut()
        result = await run.result()
    assert result.error_code == "SANDBOX_DIED"
    assert "connection" in result.error
    assert containers() == []


@pytest.fixture
def remains():
    """Removes what an engine could not, because its daemon was out of reach."""
    yield
    with real_daemon() as api:
        for container in containers():
            api.remove_container(container["Id"], force=True)


async def test_a_daemon_that_stops_fails_the_run_and_the_engine_recovers_with_it(proxy, remains, caplog):
    async with watched_engine(never, DockerSandbox(warm=0)) as (engine, events):
        async with await engine.start(PARKED, meta=META) as run:
            await events.wait_for("agent-start")
            proxy.cut(refuse=True)
            assert (await run.result()).error_code == "SANDBOX_DIED"
        with pytest.raises(WorkflowError) as refusal:
            await engine.start("return 1", meta=META)
        assert refusal.value.code == "SANDBOX_UNAVAILABLE"
        proxy.restore()
        assert (await engine.run("return 1", meta=META)).value == 1
    assert "flowcage prune" in caplog.text


async def test_a_frozen_daemon_fails_the_run(proxy, remains):
    sandbox = DockerSandbox(warm=0, daemon_timeout=5)
    async with watched_engine(never, sandbox, stall_timeout_ms=5000) as (engine, events):
        run = await engine.start(PARKED, meta=META)
        await events.wait_for("agent-start")
        proxy.freeze()
        result = await run.result()
        proxy.restore()
    assert result.error_code == "SANDBOX_DIED"
    assert "did not answer" in result.error


async def test_cancel_and_dispose_do_not_wait_for_a_frozen_daemon(proxy):
    sandbox = DockerSandbox(warm=0, daemon_timeout=1000)
    async with watched_engine(never, sandbox, dispose_grace_ms=50) as (engine, _):
        run = await engine.start(PARKED, meta=META)
        proxy.freeze()
        await run.dispose()
        assert (await run.result()).stop_reason == "cancelled"
        assert len(containers()) == 1
        proxy.restore()
    assert containers() == []


@pytest.mark.parametrize("operation", ["create", "attach", "start"])
async def test_a_request_that_is_never_answered_fails_the_start(proxy, operation):
    proxy.hold(operation, response=True)
    async with watched_engine(echo, DockerSandbox(warm=0, daemon_timeout=3)) as (engine, _):
        with pytest.raises(WorkflowError, match="did not answer") as refusal:
            await engine.start("return 1", meta=META)
    assert refusal.value.code == "SANDBOX_UNAVAILABLE"
    assert containers() == []


async def test_starts_that_wait_for_a_frozen_daemon_fail_together(proxy):
    proxy.hold("info")
    async with watched_engine(echo, DockerSandbox(warm=0, daemon_timeout=2)) as (engine, _):
        starts = [engine.start("return 1", meta=META) for _ in range(12)]
        refusals = await asyncio.gather(*starts, return_exceptions=True)
    assert {refusal.code for refusal in refusals} == {"SANDBOX_UNAVAILABLE"}
    assert proxy.count("info") <= 1
