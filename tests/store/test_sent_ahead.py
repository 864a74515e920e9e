"""Old answers are offered before the script asks. That saves round trips, and changes nothing that it can see."""

import asyncio
import random

import pytest

from flowcage import AgentFailed, Limits, ProcessSandbox
from flowcage.engine.run.order import OldOrder
from flowcage.wire.session import Session
from tests.support.bench import Bench, sql
from tests.support.hostile_runner import HostileProcess

pytestmark = pytest.mark.slow


@pytest.fixture
def trips(monkeypatch):
    """Each ping, for which the host waits until the script has run dry."""
    seen, ping = [], Session.ping
    monkeypatch.setattr(Session, "ping", lambda session: seen.append(1) or ping(session))
    return seen


EVERY_OPTION = """{ model: 'é😀\\x7f\\n"\\ud800', provider: 'p', effort: 'low', agentType: '', isolation: 'worktree',
    disallowedTools: ['名'], stallMs: 1e6, timeoutMs: 1e6, cwd: 'é', label: 'l', phase: 'p',
    schema: { type: 'object', title: '\\0é' } }"""
STEPS = {
    "short replies": "await agent('call ' + n)",
    "long replies": "(await agent(`${n}`.padEnd(3000))).slice(-9)",
    "one prompt": "await agent('again')",
    "odd text": f"await agent('é😀\\0\\udc00' + n, {EVERY_OPTION})",
    "timers": "await new Promise(done => setTimeout(done, n % 2)) ?? 0",
    "failures": "await agent((n % 2 ? 'fail ' : 'throw ') + n).catch(error => error.message)",
}


@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
async def test_requests_in_a_row_are_replayed_in_a_few_round_trips(bench, trips, step):
    script = f"""const all = [await agent('one that succeeds')]
        for (let n = 0; n < 60; n++) all.push([{step}, Math.random(), Date.now()]); return all"""
    first = await bench.run(script, {"fail": AgentFailed(), "throw": RuntimeError("broken")})
    trips.clear()
    again = await bench.resume(keep_failures=True)
    assert (again.value, again.agents_reused, bench.asked) == (first.value, first.agents_ran, [])
    assert len(trips) < 10


@pytest.mark.parametrize("step", ["ask('again')", "ask('é😀\\udc00' + n, { schema: { type: 'string', title: '名' } })"])
async def test_answered_questions_are_replayed_in_a_few_round_trips(bench, trips, step):
    async def answer(event):
        if event.type == "workflow/question":
            await bench.engine.runs().answer(event.run.id, event.question.id, f"answer {event.number}")

    stop_answering = bench.engine.subscribe(answer)
    first = await bench.run(f"const all = []; for (let n = 0; n < 30; n++) all.push(await {step}); return all")
    stop_answering()
    trips.clear()
    assert ((await bench.resume()).value, len(set(first.value))) == (first.value, 30)
    assert len(trips) < 10


async def test_calls_that_an_edit_removed_from_a_fan_out_cost_no_round_trip_each(bench, trips):
    script = "return parallel([...Array(200).keys()].filter(n => n % args == 0).map(n => () => agent('call ' + n)))"
    first = await bench.run(script, args=1)
    trips.clear()
    assert ((await bench.resume(args=2)).value, bench.asked) == (first.value[::2], [])
    assert len(trips) < 10


async def test_a_reply_is_reused_under_limits_that_would_now_refuse_its_call(tmp_path):
    call = "agent('call ' + n, { schema: { type: 'object', properties: { n: {} } } }).catch(error => error.code)"
    async with Bench(tmp_path) as bench:
        first = await bench.run(
            f"const all = []; for (let n = 0; n < args; n++) all.push(await {call}); return all", args=5
        )
    async with Bench(tmp_path, limits=Limits(max_schema_nodes=1)) as strict:
        strict.id = bench.id
        assert (await strict.resume(args=6)).value == [*first.value, "UNSUPPORTED_SCHEMA"]


async def test_a_refusal_amid_offers_is_stored_in_the_order_in_which_the_script_heard_it(bench):
    script = """const seen = []
        for (let n = 0; n < 30; n++) {
            seen.push(await agent('call ' + n))
            if (n == args) sh('ls').catch(() => seen.push('refused'))
        }
        await agent('last')
        return seen"""
    await bench.run(script, args=-1)
    edited = await bench.resume(args=8)
    assert "refused" in edited.value
    assert ((await bench.resume()).value, bench.asked) == (edited.value, [])


CHAINS = """const seen = []
    await parallel(args.map((chain, at) => async () => {
        for (const prompt of chain) seen.push([at, await agent(prompt), Math.random()])
    }))
    return seen"""


@pytest.mark.parametrize("seed", range(2))
async def test_an_edited_script_is_answered_just_as_it_would_be_without_offers(tmp_path, monkeypatch, seed):
    chance = random.Random(seed)
    # Few prompts, so that many calls are identical.
    chains = [[f"p{chance.randrange(20)}" for _ in range(chance.randint(1, 12))] for _ in range(12)]

    async def model(request):
        await asyncio.sleep(chance.uniform(0, 0.004))
        return bench.reply(request)

    async def resumed(edit):
        """From the first attempt alone."""
        sql(bench.store.path, "DELETE FROM entries WHERE kind = 'delivery' AND attempt > 1")
        return (await bench.resume(args=edit)).value, bench.asked

    async with Bench(tmp_path, ProcessSandbox(warm=0)) as bench:
        await bench.run(CHAINS, {"p": model}, args=chains)
        kept = [[prompt for prompt in chain if chance.random() < 0.9] for chain in chance.sample(chains, 10)]
        for edit in (kept, [chain[:1] for chain in chains[::2]] + chains[1::2]):
            with_offers = await resumed(edit)
            with monkeypatch.context() as patch:
                patch.setattr(OldOrder, "foresee", lambda _: iter(()))
                assert await resumed(edit) == with_offers


@pytest.mark.parametrize(
    ("items", "reused"), [("taken(3)", 2), ("call(3, 'edited'), taken(3)", 2), ("call(3, 'b'), taken(3), taken(3)", 3)]
)
async def test_a_runner_cannot_take_what_is_not_on_offer_to_that_request(tmp_path, items, reused):
    code = f"""const taken = (id) => ({{taken: {{id}}}})
        await begin(); await send(call(1, 'a')); await next('reply')
        await send(call(2, 'z'), {{pong: (await next('ping')).ping}}); await next('offer')
        await send({items})"""
    async with Bench(tmp_path) as first:
        await first.run("for (const prompt of 'azb') await agent(prompt)")
    async with Bench(tmp_path, HostileProcess(code)) as bench:
        bench.id = first.id
        result = await bench.resume()
    assert (result.error_code, result.agents_reused) == ("PROTOCOL_VIOLATION", reused)
    assert "not on offer" in result.error
