"""What waits for memory, and what must go on all the same. The cgroup is a folder of files that the test writes."""

import asyncio
import os
import signal
from contextlib import suppress
from pathlib import Path

import pytest

from flowcage import AgentReply, Engine, Limits, ProcessSandbox, Quote, Runs, Usage
from flowcage.engine.memory.budget import Claim, Level, MemoryBudget
from flowcage.engine.memory.limit import CgroupLimit, MemoryLimit
from flowcage.engine.memory.usage import own_memory
from flowcage.store import crashes, queue
from flowcage.testing import EventRecorder, ScriptedProvider
from tests.support.engines import META, echo, never, until
from tests.support.memory_runner import MemorySandbox, script
from tests.support.processes import processes, runner_groups
from tests.support.stores import begin, lease_without_beginning

MIB = 1 << 20
FOUR = script(lambda js: js.all([js.agent(str(number)) for number in range(4)]))


class FakeCgroup:
    def __init__(self, folder):
        self.folder = folder
        self.limit = CgroupLimit(own_memory() + 400 * MIB, folder, folder, is_v1=False)

    def write(self, name, text):
        (self.folder / "draft").write_text(text)
        (self.folder / "draft").rename(self.folder / name)

    def fill(self):
        self.write("memory.stat", f"anon {self.limit.size}")

    def empty(self):
        self.write("memory.stat", "anon 0")


@pytest.fixture
def cgroup(tmp_path_factory, monkeypatch):
    fake = FakeCgroup(tmp_path_factory.mktemp("cgroup"))
    monkeypatch.setattr("flowcage.engine.engine.find_limit", lambda: fake.limit)
    return fake


def waiting(engine):
    return sum(not granted.done() for line in engine._sizes.budget._waiting for _, granted in line)


def assert_all_released(engine):
    budget = engine._sizes.budget
    assert (budget._claimed, [len(held) for held in budget._held]) == (0, [0] * len(Level))


async def test_with_no_memory_left_one_run_and_one_child_go_on_and_the_others_follow_when_there_is(cgroup):
    cgroup.fill()
    go = asyncio.Event()

    async def held(request):
        await go.wait()
        return request.prompt

    model = ScriptedProvider({"": held})
    async with Engine({"m": model}, sandbox=MemorySandbox()) as engine:
        runs = asyncio.gather(*(engine.run(FOUR, meta=META) for _ in range(3)))
        await until(lambda: waiting(engine) == 3 + 2)
        assert len(model.requests) == 1
        cgroup.empty()
        await until(lambda: len(model.requests) == 12)
        go.set()
        assert [result.value for result in await runs] == [list("0123")] * 3
    assert_all_released(engine)


async def test_the_requests_of_running_children_wait_for_memory(cgroup):
    in_flight, started = [], asyncio.Barrier(4)

    async def model(request):
        await started.wait()
        cgroup.fill()
        engine._sizes.budget._sample(0)
        reservation = await request.meter.reserve(Quote(model="m", size=MIB))
        in_flight.append(request.prompt)
        await until(lambda: waiting(engine) == 3 - len(done))
        assert in_flight == [request.prompt]
        done.append(in_flight.pop())
        reservation.settle(Usage(output_tokens=1))
        return AgentReply(text="ok")

    done = []
    async with Engine({"m": model}, sandbox=MemorySandbox()) as engine:
        assert (await engine.run(FOUR, meta=META)).value == ["ok"] * 4
    assert_all_released(engine)


async def test_a_child_that_waits_for_a_person_holds_nobody_up(cgroup, tmp_path):
    cgroup.fill()

    async def model(request):
        await request.approve("deploy", {}, "1")
        return AgentReply(text="ok")

    async with Engine(
        {"m": model}, sandbox=MemorySandbox(), store=tmp_path, limits=Limits(suspend_after_ms=10)
    ) as engine:
        run = await engine.start(FOUR, meta=META)
        await until(lambda: engine.store.get(run.id).status == "suspended")
        assert len(engine.store.get(run.id).questions) == 4
    assert_all_released(engine)


async def test_a_run_stops_at_its_ceiling_although_some_children_wait_for_memory(cgroup):
    cgroup.fill()

    async def model(request):
        return AgentReply(text="ok", usage=Usage(cost=1))

    async with Engine({"m": model}, sandbox=MemorySandbox()) as engine:
        result = await engine.run(FOUR, meta=META, max_cost=0.5)
    assert (result.error_code, result.agents_ran) == ("COST_LIMIT", 1)
    assert_all_released(engine)


async def test_a_run_that_a_child_starts_does_not_wait_for_that_child(cgroup):
    cgroup.fill()

    async def model(request):
        if request.prompt != "outer":
            return AgentReply(text=request.prompt)
        return AgentReply(text="".join((await engine.run(FOUR, meta=META)).value))

    async with Engine({"m": model}, sandbox=MemorySandbox()) as engine:
        outer = script(lambda js: js.all([js.agent("outer"), js.agent("outer")]))
        assert (await engine.run(outer, meta=META)).value == ["0123"] * 2
    assert_all_released(engine)


async def test_a_drain_does_not_wait_for_those_that_wait_for_memory(cgroup, tmp_path):
    cgroup.fill()
    runs, go = Runs(tmp_path), asyncio.Event()
    model = ScriptedProvider({"": lambda _: go.wait()})
    ids = [(await runs.submit(FOUR, meta=META)).id for _ in range(3)]
    async with Engine({"m": model}, sandbox=MemorySandbox(), store=tmp_path) as engine, engine.work(drain_seconds=3600):
        await until(lambda: len(model.requests) == 1 and waiting(engine) >= 4)
        # Another worker could take those that wait.
        assert [due.run_id for due in queue.Queue(runs.store).due(9)] == ids[1:]
        asyncio.get_running_loop().call_soon(go.set)
    assert len(model.requests) == 1
    assert [(await runs.get(each)).status for each in ids] == ["queued"] * 3
    assert_all_released(engine)


@pytest.mark.parametrize("is_suspended", [False, True])
async def test_a_pause_holds_back_the_children_that_wait_for_memory(cgroup, tmp_path, is_suspended):
    cgroup.fill()
    go = asyncio.Event()
    model = ScriptedProvider({"0": lambda _: go.wait(), "": echo})
    async with Engine({"m": model}, sandbox=MemorySandbox(), store=tmp_path) as engine:
        run = await engine.start(FOUR, meta=META)
        await until(lambda: waiting(engine) == 3)
        await engine.runs().pause(run.id)
        await until(lambda: run._live._slots.holds)
        cgroup.empty()
        await until(lambda: not waiting(engine))
        if is_suspended:
            go.set()
            await until(lambda: engine.store.get(run.id).status == "suspended")
        assert len(model.requests) == 1
        await engine.runs().unpause(run.id)
        go.set()
        assert ((await run.result()).value[1:], len(model.requests)) == (list("123"), 4)
    assert_all_released(engine)


async def test_a_child_that_is_left_behind_keeps_no_claim(cgroup):
    cgroup.fill()
    go = asyncio.Event()

    async def stubborn(request):
        while not go.is_set():
            with suppress(asyncio.CancelledError):
                await go.wait()

    model = ScriptedProvider({"stubborn": stubborn, "": echo})
    async with Engine({"m": model}, sandbox=MemorySandbox(), limits=Limits(dispose_grace_ms=1)) as engine:
        async with await engine.start(script(lambda js: js.all([js.agent("stubborn")])), meta=META):
            await until(lambda: model.requests)
        assert (await engine.run(FOUR, meta=META)).value == list("0123")
        go.set()


def test_a_large_machine_keeps_no_more_free_than_it_needs(tmp_path):
    (tmp_path / "meminfo").write_text(f"MemAvailable: {2 << 20} kB")
    budget = MemoryBudget(MemoryLimit(512 << 30, tmp_path))
    assert [budget.try_acquire(Claim(Level.CHILD, 1 << 30)) for _ in range(2)] == [True, False]


async def test_closing_the_engine_ends_a_start_that_waits(cgroup):
    cgroup.fill()
    async with Engine({"m": never}, sandbox=MemorySandbox()) as engine:
        await engine.start(FOUR, meta=META)
        second = asyncio.create_task(engine.start(FOUR, meta=META))
        await until(lambda: engine._sizes.budget.has_waiting_runs)
    with pytest.raises(Exception, match="closed before the run began"):
        await second
    assert_all_released(engine)


async def test_prompts_that_waited_in_a_file_arrive_and_are_stored_whole(cgroup, tmp_path):
    prompts = [f"{number} {'é🙂' * 50_000}" for number in range(30)]
    go = asyncio.Event()

    async def model(request):
        await go.wait()
        return AgentReply(text=str(prompts.index(request.prompt)))

    text = "return parallel(Array.from({ length: 30 }, (_, n) => () => agent(`${n} ${'é🙂'.repeat(50_000)}`)))"
    limits = Limits(max_concurrent_agents=2)
    async with Engine({"m": model}, sandbox=ProcessSandbox(warm=0), store=tmp_path, limits=limits) as engine:
        run = await engine.start(text, meta=META)
        await until(lambda: len(run._live._dispatcher._queued) == 28)
        assert sum(len(call.prompt) for call in run._live._dispatcher._queued) < 2 * MIB
        go.set()
        assert (await run.result()).value == list(map(str, range(30)))
    assert [call.prompt for _, call in engine.store.calls(run.id)] == prompts


async def test_a_prompt_that_could_never_fit_fails_its_call_alone(cgroup):
    async def model(request):
        await request.meter.reserve(Quote(model="m", size=200 * MIB))

    text = "try { await agent('a') } catch (error) { return [error.code, error.message] }"
    async with Engine({"m": model}, sandbox=ProcessSandbox(warm=0)) as engine:
        code, message = (await engine.run(text, meta=META)).value
    assert code == "SIZE_LIMIT"
    assert "needs about 600 MiB of memory" in message
    assert_all_released(engine)


def kill_for_memory(cgroup, count):
    cgroup.write("memory.events", f"oom_kill {count}")
    for pid, _, _, group in list(processes()):
        if group in runner_groups() and Path(f"/proc/{pid}/comm").read_text() == "deno\n":
            assert Path(f"/proc/{pid}/oom_score_adj").read_text() == "1000\n"
            os.kill(pid, signal.SIGKILL)


async def test_a_stored_run_whose_sandbox_is_killed_for_memory_keeps_the_reply_in_flight(cgroup, tmp_path):
    async def answer(request):
        kill_for_memory(cgroup, 1)
        await asyncio.shield(run._live._session.ended)
        return "paid"

    model = ScriptedProvider({"a": answer, "": echo})
    async with Engine({"m": model}, sandbox=ProcessSandbox(warm=0), store=tmp_path) as engine:
        engine.subscribe(heard := EventRecorder())
        run = await engine.start("return [await agent('a'), await agent('b')]", meta=META)
        assert (await run.result()).value == ["paid", "b"]
    assert ([each.prompt for each in model.requests], len(heard.of("continued"))) == (["a", "b"], 1)


async def test_a_kill_for_memory_during_a_replay_does_not_leave_children_waiting_for_it(cgroup, tmp_path):
    text = """const calls = [agent('old'), ...args ? [agent('new')] : []]; await calls[0]
        while (args);
        return [await agent('last'), ...await Promise.all(calls)]"""
    async with Engine({"m": echo}, sandbox=ProcessSandbox(warm=0), store=tmp_path) as engine:
        async with await engine.start(text, meta=META, args=0) as first:
            await first.result()
        run = await engine.resume(first.id, args=1)
        live = run._live
        await until(lambda: live._replayer.busy and live._dispatcher._children)
        kill_for_memory(cgroup, 1)
        await asyncio.wait([live.task])
        assert engine.store.get(run.id).summary is None
        run.cancel()


async def test_a_run_that_is_killed_for_memory_again_and_again_is_given_up(cgroup, tmp_path):
    async with Engine({"m": echo}, sandbox=ProcessSandbox(warm=0), store=tmp_path) as engine:
        starts = []

        def on_event(event):
            if event.type in ("workflow/start", "workflow/continued"):
                starts.append(event)
                asyncio.get_running_loop().call_soon(kill_for_memory, cgroup, len(starts))

        engine.subscribe(on_event)
        result = await engine.run("await 0; for (;;);", meta=META)
    assert (result.error_code, len(starts)) == ("RUN_ABANDONED", 3)


async def test_without_a_store_the_error_names_the_limit(cgroup):
    async def model(request):
        kill_for_memory(cgroup, 1)
        await never(request)

    async with Engine({"m": model}, sandbox=ProcessSandbox(warm=0)) as engine:
        result = await engine.run("return agent('a')", meta=META)
    assert result.error_code == "SANDBOX_DIED"
    assert "when the cgroup's memory limit" in result.error


async def test_where_a_kill_takes_the_whole_cgroup_each_script_has_its_whole_limit(cgroup):
    cgroup.write("memory.oom.group", "1")
    async with Engine({"m": never}, sandbox=ProcessSandbox(warm=0), limits=Limits(memory_mb=112)) as engine:
        starts = [asyncio.create_task(engine.start("return agent('a')", meta=META)) for _ in range(5)]
        await until(lambda: sum(start.done() for start in starts) + waiting(engine) == 5)
        assert sum(start.done() for start in starts) == 2
    await asyncio.gather(*starts, return_exceptions=True)


@pytest.mark.usefixtures("each_backend")
async def test_deaths_while_a_run_is_starting_count(tmp_path):
    runs = Runs(tmp_path)
    run_id = (await runs.submit(FOUR, meta=META)).id
    for deaths in range(crashes.MOST_CRASHES):
        withdrawn = lease_without_beginning(runs.store, run_id)
        withdrawn.withdraw()
        withdrawn.release()
        assert queue.Queue(runs.store).find(run_id).crashes == deaths
        lease_without_beginning(runs.store, run_id).release()
    async with Engine({"m": never}, sandbox=MemorySandbox(), store=tmp_path) as engine, engine.work():
        assert (await runs.wait(run_id)).error_code == "RUN_ABANDONED"


@pytest.mark.usefixtures("each_backend")
async def test_a_suspect_holds_up_the_next_only_until_it_gets_further(tmp_path):
    async def two_calls(js):
        await js.agent("first")
        await js.agent("second")

    runs, go = Runs(tmp_path), asyncio.Event()
    ids = [(await runs.submit(script(two_calls), meta=META)).id for _ in range(2)]
    for run_id in ids * crashes.SUSPECT_CRASHES:
        begin(runs.store, run_id, if_due=True).release()
        queue.Queue(runs.store).requeue_orphans()
    innocent = (await runs.submit(script(lambda js: js.all([])), meta=META)).id

    async def first(request):
        await go.wait()
        return "ok"

    model = ScriptedProvider({"first": first, "second": never})
    async with Engine({"m": model}, sandbox=MemorySandbox(), store=tmp_path) as engine, engine.work(drain_seconds=0):
        await runs.wait(innocent)
        await until(lambda: model.requests)
        assert [(await runs.get(each)).status for each in ids] == ["running", "queued"]
        go.set()
        await until(lambda: len(model.requests) == 4)
