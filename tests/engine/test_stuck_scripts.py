"""A script that can never go on ends, and one that only waits does not."""

import asyncio

import pytest

from flowcage import Engine, ProcessSandbox
from flowcage.engine.run.idle import STUCK
from flowcage.seam.clock import Clock
from tests.support.bench import Bench
from tests.support.engines import META, echo

FOR_EVER = "await new Promise(() => {})"
OFTEN = Clock(deadlock_check=0.005)


@pytest.mark.parametrize(
    "script",
    [
        FOR_EVER,
        "await new Promise(() => { agent('Work') })",
        "await new Promise((done) => clearTimeout(setTimeout(done, 1e9)))",
        f"await agent('a', {{effort: 'none'}}).catch(() => {{}}); {FOR_EVER}",
        f"await pipeline([1, 2], async (n) => n == 1 ? agent('a') : {FOR_EVER})",
    ],
)
async def test_a_promise_that_nothing_can_settle_ends_the_run(script):
    async with Engine({"p": echo}, sandbox=ProcessSandbox(warm=0), clock=OFTEN) as engine:
        result = await engine.run(script, meta=META, dialect="claude-code")
    assert (result.stop_reason, result.error) == ("error", STUCK)


async def test_also_after_a_replay(tmp_path):
    async with Bench(tmp_path, clock=OFTEN) as bench:
        await bench.run(f"for (let n = 0; n < 30; n++) await agent(`${{n}}`); {FOR_EVER}")
        again = await bench.resume()
    assert (again.error, again.agents_reused) == (STUCK, 30)


async def test_a_script_that_waits_or_computes_is_left_alone(tmp_path):
    async def slow(request):
        await asyncio.sleep(0.1)
        return "slow"

    script = """await agent('slow'); await new Promise((done) => setTimeout(done, 100))
        for (const end = Date.now() + 100; Date.now() < end;);
        await crypto.subtle.digest('SHA-256', new Uint8Array(1))
        return await ask('Well?', {timeoutMs: 100}) ?? 'done'"""
    async with Bench(tmp_path, clock=OFTEN) as bench:
        assert (await bench.run(script, {"slow": slow})).value == "done"
