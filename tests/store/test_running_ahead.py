"""With no listener, the next child starts while a reply is still being committed. The script is not heard yet."""

import asyncio

import pytest

from flowcage import AgentFailed, AgentReply, Engine, Limits, Usage
from flowcage.seam.clock import Clock
from flowcage.store import journal
from flowcage.store.run_store import RunStore
from flowcage.testing import EventRecorder
from tests.support.bench import META, locked
from tests.support.engines import until
from tests.support.memory_runner import MemorySandbox, script

CALLS = 20


class FanOut:
    """One slot, and instant children that wait for `go`. Every third fails."""

    def __init__(self, folder, clock, **limits):
        self.asked, self.seen, self.go = [], [], asyncio.Event()
        self.store = RunStore(folder / "runs.db", clock=clock)
        limits = Limits(max_concurrent_agents=1, suspend_after_ms=1, **limits)
        self.engine = Engine({"m": self._model}, sandbox=MemorySandbox(), store=self.store, limits=limits)

    async def start(self, beside=lambda js: [], follows_up=False):
        async def body(js):
            async def one(number):
                self.seen.append([number, await js.agent(str(number), label="é")])
                if follows_up:
                    js.log("heard")
                    await js.agent(str(CALLS + number))

            return await js.all([*beside(js), *map(one, range(CALLS))])

        run = await self.engine.start(script(body), meta=META, dialect="claude-code")
        await until(lambda: self.asked)
        return run

    async def _model(self, request):
        self.asked.append(int(request.prompt))
        await self.go.wait()
        if int(request.prompt) % 3 == 2:
            raise AgentFailed("no")
        return AgentReply(text=request.prompt, usage=Usage(output_tokens=1))


@pytest.fixture
def clock():
    return Clock(commit_lag=3600)


@pytest.fixture
async def fan(tmp_path, clock):
    fan = FanOut(tmp_path, clock)
    async with fan.engine:
        yield fan


async def standstill(fan):
    """Children that can run take only a few steps of the loop each."""
    for _ in range(20 * CALLS):
        await asyncio.sleep(0)
    return len(fan.asked)


async def test_children_go_on_but_no_call_that_follows_from_a_reply_starts_before_its_commit(fan):
    run = await fan.start(follows_up=True)
    with locked(fan.store.path):
        fan.go.set()
        await until(lambda: len(fan.asked) == CALLS and fan.seen)
        await until(run._live._session.receive().done)
        assert await standstill(fan) == CALLS
    await run.result()
    assert fan.seen == [[number, None if number % 3 == 2 else str(number)] for number in range(CALLS)]
    assert fan.asked == list(range(2 * CALLS))


@pytest.mark.parametrize(
    ("bounds", "clock", "children"),
    [
        # Two of these fail, and have no reply.
        ({"_MOST_UNWRITTEN_REPLIES": 5}, Clock(commit_lag=3600), 7),
        ({}, Clock(commit_lag=-1), 1),
        ({"_MOST_UNWRITTEN_BYTES": 10}, Clock(commit_lag=3600), 2),
    ],
)
async def test_children_get_only_so_far_ahead_of_a_stuck_store(fan, monkeypatch, bounds, children):
    for bound, value in bounds.items():
        monkeypatch.setattr(journal, bound, value)
    run = await fan.start()
    with locked(fan.store.path):
        fan.go.set()
        assert await standstill(fan) == children
    assert (await run.result()).agents_ran == CALLS


@pytest.mark.parametrize("clock", [Clock(commit_lag=3600, lock_wait=0.05)])
@pytest.mark.parametrize("follows_up", [False, True])
async def test_nothing_follows_from_a_reply_that_could_not_be_committed(fan, follows_up):
    run = await fan.start(follows_up=follows_up)
    with locked(fan.store.path):
        fan.go.set()
        result = await run.result()
    assert (result.error_code, result.value) == ("STORE_FAILED", None)
    assert result.agents_started == CALLS


async def test_a_runner_that_is_not_heard_while_the_store_is_slow_is_not_taken_for_silent(tmp_path):
    fan = FanOut(tmp_path, Clock(commit_lag=3600), stall_timeout_ms=1000)
    async with fan.engine:
        run = await fan.start(follows_up=True)
        with locked(fan.store.path):
            fan.go.set()
            await until(lambda: run._live._session.is_held_up)
            await asyncio.wait([run._live.task], timeout=2)
        assert (await run.result()).stop_reason == "completed"


async def test_a_cancel_keeps_the_replies_that_were_waiting_for_their_commit(fan):
    run = await fan.start()
    with locked(fan.store.path):
        fan.go.set()
        await until(lambda: len(fan.asked) == CALLS)
        run.cancel()
    await run.result()
    resumed = await (await fan.engine.resume(run.id, keep_failures=True)).result()
    assert (resumed.agents_reused, len(fan.asked)) == (CALLS, CALLS)


async def test_a_run_is_not_suspended_while_replies_are_being_committed(fan):
    run = await fan.start(lambda js: [js.ask("Well?")])
    await until(lambda: fan.store.get(run.id).questions)
    with locked(fan.store.path):
        fan.go.set()
        await until(lambda: len(fan.asked) == CALLS)
        for _ in range(50):
            await asyncio.wait([run._live._session.ping()], timeout=0.1)
    await until(lambda: fan.store.get(run.id).status == "suspended")
    assert len(fan.seen) == CALLS


async def test_a_listener_hears_an_end_only_once_it_is_committed_and_before_the_next_start(fan):
    fan.engine.subscribe(heard := EventRecorder())
    run = await fan.start()
    with locked(fan.store.path):
        fan.go.set()
        assert (await standstill(fan), heard.of("agent-end")) == (1, [])
    await run.result()
    told = [event.type for event in heard.events[1:-1] if event.type != "workflow/agent-queued"]
    assert told == ["workflow/agent-start", "workflow/agent-end"] * CALLS


async def test_the_stored_events_are_the_same_whether_or_not_anybody_listens(fan):
    def stored(run):
        events = [each.event for each in fan.store.events(run.id)]
        return [event.model_dump_json(exclude={"run", "time"}).replace(run.id, "") for event in events]

    fan.go.set()
    await (unheard := await fan.start()).result()
    fan.engine.subscribe(EventRecorder())
    await (heard := await fan.start()).result()
    assert stored(unheard) == stored(heard)
    assert len(stored(heard)) > 2 * CALLS
