"""The watchdog costs a waiting run nothing, and blames a runner only for its own silence."""

import asyncio
import time

import pytest

from flowcage import AgentReply, Limits, WorkflowError
from flowcage.seam.clock import Clock
from flowcage.wire import watchdog
from tests.support.engines import META, until, watched_engine


async def test_a_waiting_runner_is_never_woken(sandbox):
    checks_since_a_write = []
    launch = sandbox.launch

    async def launch_and_watch(limits):
        instance = await launch(limits)
        write, keep_alive = instance.write, instance.keep_alive

        async def noted_write(data):
            checks_since_a_write.clear()
            await write(data)

        async def noted_keep_alive():
            checks_since_a_write.append(alive := await keep_alive())
            return alive

        instance.write, instance.keep_alive = noted_write, noted_keep_alive
        return instance

    async def wait_for_many_beats(request):
        await until(lambda: checks_since_a_write.count(True) >= 20)
        return AgentReply(text="late")

    sandbox.launch, sandbox.warm = launch_and_watch, 0
    async with watched_engine(wait_for_many_beats, sandbox, Clock(heartbeat=0.01)) as (engine, _):
        assert (await engine.run("return await agent('a')", meta=META)).value == "late"


class SilentRunner:
    """Answers a ping only when the test does."""

    def __init__(self, *, alive=True):
        self.alive, self.pings, self.other_items, self.checks = alive, [], 0, 0

    def watch(self, stall_timeout_ms, **clock):
        connected = asyncio.get_running_loop().create_future()
        connected.set_result(None)
        limits = Limits(stall_timeout_ms=stall_timeout_ms)
        return asyncio.create_task(watchdog.watch(self, limits, Clock(**clock), connected, self.ping, self.sent))

    def ping(self):
        self.pings.append(asyncio.get_running_loop().create_future())
        return self.pings[-1]

    def sent(self):
        return len(self.pings) + self.other_items

    async def keep_alive(self):
        self.checks += 1
        return self.alive

    async def diagnose(self):
        return None

    async def come_to_rest(self):
        await until(lambda: self.pings)
        self.pings[0].set_result(None)
        await until(lambda: self.checks)


@pytest.mark.parametrize("change", [{"other_items": 1}, {"alive": False}], ids=["given work", "out of reach"])
async def test_a_runner_at_rest_must_answer_again_once_it_is(change):
    runner = SilentRunner()
    watching = runner.watch(400)
    await runner.come_to_rest()
    assert len(runner.pings) == 1
    vars(runner).update(change)
    with pytest.raises(WorkflowError) as stall:
        await watching
    assert (stall.value.limit, len(runner.pings)) == ("stall_timeout_ms", 2)


async def test_time_in_which_the_host_was_away_does_not_count():
    runner = SilentRunner()
    beats, is_away = [], True

    def an_hour_passes_in_each_beat():
        if is_away:
            beats.append(None)
        return time.monotonic() + 3600 * len(beats)

    watching = runner.watch(4, monotonic=an_hour_passes_in_each_beat)
    await until(lambda: len(beats) > 100 or watching.done())
    assert not watching.done()
    is_away = False
    with pytest.raises(WorkflowError, match="did not answer"):
        await watching


async def test_an_answer_that_is_read_at_the_last_moment_counts():
    runner = SilentRunner()

    async def answer_meanwhile():
        runner.pings[0].set_result(None)

    runner.diagnose = answer_meanwhile
    watching = runner.watch(4)
    await until(lambda: runner.checks or watching.done())
    assert watching.cancel()
