"""A resumed script sees the order, the clock and the random numbers that the first attempt saw."""

import pytest

from flowcage import AgentFailed
from flowcage.seam.clock import Clock
from tests.support.engines import never

CHANCE = """
    const seen = [Math.random(), Date.now(), new Date().toISOString(), Date(), String(Temporal.Now.instant())]
    return await pipeline([1, 2, 3],
        n => agent(`first ${n} ${seen} ${Math.random()}`),
        last => agent(`second ${last} ${Date.now()} ${Math.random()}`))"""


async def test_prompts_built_from_the_clock_and_random_numbers_are_found_again(bench):
    first = await bench.run(CHANCE)
    assert first.agents_ran == 6
    for _ in range(3):
        assert ((await bench.resume()).value, bench.asked) == (first.value, [])


async def test_prompts_built_from_the_helpers_are_found_again(bench):
    script = """export const meta = { name: 'n', description: 'd' }
        const ask = () => agent(`${[crypto.randomUUID(), crypto.getRandomValues(Int32Array.of(0)), performance.now()]}`)
        return await pipeline([1, 2, 3], ask, ask)"""
    first = await bench.run(script, meta=None)
    assert len(set(bench.asked)) == 6
    assert ((await bench.resume()).value, bench.asked) == (first.value, [])


async def test_each_run_has_its_own_random_numbers(bench):
    script = "const before = [Math.random(), Math.random()]; await agent('a'); return [...before, Math.random()]"
    numbers = (await bench.run(script)).value + (await bench.run(script)).value
    assert len(set(numbers)) == 6
    assert all(0 <= number < 1 for number in numbers)


async def test_a_spin_on_the_clock_counts_as_far_as_it_did(bench):
    script = "let n = 0; for (const end = Date.now() + 40; Date.now() < end;) n++; return await agent('spun ' + n)"
    first = await bench.run(script)
    assert ((await bench.resume()).value, bench.asked) == (first.value, [])


async def test_readings_that_an_edit_adds_are_new_and_then_kept(bench):
    [old] = (await bench.run("return [Date.now()]")).value
    edited = await bench.resume(script="return [Date.now(), Date.now()]")
    assert edited.value[0] == old < edited.value[1]
    assert (await bench.resume()).value == edited.value


ARRIVALS = """
    const order = []
    await parallel(['a', 'b', 'c'].map(name => async () => {
        await agent(name)
        log(name + ' arrived')
        order.push(name)
        await agent(`place ${order.length}: ${name.toUpperCase()}`)
    }))
    return order"""


def backwards(bench):
    return {
        "place": bench.reply,
        "a": bench.after("log", message="b arrived"),
        "b": bench.after("log", message="c arrived"),
    }


async def test_replies_come_back_in_their_old_order(bench):
    assert (await bench.run(ARRIVALS, backwards(bench))).value == ["c", "b", "a"]
    for _ in range(2):
        assert ((await bench.resume()).value, bench.asked) == (["c", "b", "a"], [])


async def test_a_resume_that_is_cancelled_during_the_replay_loses_nothing(bench):
    await bench.run(ARRIVALS, backwards(bench))
    run = await bench.restart()
    unsubscribe = bench.engine.subscribe(lambda event: event.type == "workflow/agent-start" and run.cancel())
    result = await run.result()
    unsubscribe()
    assert (result.stop_reason, result.agents_reused) == ("cancelled", 1)
    assert ((await bench.resume()).value, bench.asked) == (["c", "b", "a"], [])


async def test_the_order_grows_with_each_resume(bench):
    async with await bench.start(ARRIVALS, {"place": bench.reply, "a": never, "b": never}):
        await bench.attempt.wait_for("agent-end", label="place 1: C")
    async with await bench.restart({"place": bench.reply, "a": never}):
        await bench.attempt.wait_for("agent-end", label="place 2: B")
    assert ((await bench.resume()).value, bench.asked) == (["c", "b", "a"], ["a", "place 3: A"])
    assert ((await bench.resume()).value, bench.asked) == (["c", "b", "a"], [])


@pytest.mark.parametrize("again", [AgentFailed(), "mended"])
async def test_a_rerun_call_keeps_its_place_among_the_old_replies(bench, again):
    first = await bench.run(ARRIVALS, backwards(bench) | {"c": AgentFailed()})
    result = await bench.resume({"place": bench.reply, "c": again})
    assert (result.value, first.value, bench.asked) == (["c", "b", "a"], ["c", "b", "a"], ["c"])


@pytest.mark.parametrize("clock", [Clock(replay_patience=0)])
async def test_a_scripts_own_timeout_still_ends_a_rerun_that_hangs(bench):
    script = "return await Promise.race([agent('work'), new Promise(done => setTimeout(done, args, 'timeout'))])"
    assert (await bench.run(script, {"work": AgentFailed()}, args=3_600_000)).value is None
    assert (await bench.resume({"work": never}, args=1)).value == "timeout"


async def test_a_race_has_the_same_winner(bench):
    script = "const all = ['slow', 'fast'].map(p => agent(p)); log(await Promise.race(all)); return Promise.all(all)"
    await bench.run(script, {"slow": bench.after("log")})
    await bench.resume()
    assert [event.message for event in bench.heard.of("log")] == ["fast#1", "fast#1"]


TIMED = """
    const call = agent('work')
    let timer
    const winner = await Promise.race([call, new Promise(done => timer = setTimeout(done, args, 'timeout'))])
    clearTimeout(timer)
    log(winner)
    return [winner, await call]"""


async def test_a_timer_that_won_wins_again(bench):
    assert (await bench.run(TIMED, {"work": bench.after("log")}, args=30)).value == ["timeout", "work#1"]
    assert (await bench.resume()).value == ["timeout", "work#1"]


async def test_a_timer_that_lost_loses_again_however_short(bench):
    await bench.run(TIMED, args=3_600_000)
    assert (await bench.resume(args=0)).value == ["work#1", "work#1"]


@pytest.fixture
def saved(tmp_path):
    folder = tmp_path / ".flowcage" / "workflows"
    folder.mkdir(parents=True)
    return folder / "inner.js"


async def test_nested_workflows_are_replayed_and_read_anew(bench, saved):
    saved.write_text("return [await agent(`inner ${args} ${Math.random()} ${Date.now()}`)]")
    first = await bench.run("return await parallel([1, 1, 2].map(n => () => workflow('inner', n)))")
    assert first.agents_ran == 3
    assert ((await bench.resume()).value, bench.asked) == (first.value, [])
    saved.write_text(saved.read_text().replace("]", ", await agent('added')]"))
    await bench.resume()
    assert bench.asked == ["added"] * 3


async def test_a_nested_workflow_keeps_its_place_among_the_replies(bench, saved):
    saved.write_text("log('loaded'); globalThis.order.push('inner')")
    script = """
        globalThis.order = []
        await Promise.all([agent('a').then(() => order.push('a')), workflow('inner')])
        return order"""
    assert (await bench.run(script, {"a": bench.after("log")})).value == ["inner", "a"]
    assert (await bench.resume()).value == ["inner", "a"]
