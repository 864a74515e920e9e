"""Seeded, generated scripts with failing children and interruptions: no paid reply is ever paid for again."""

import asyncio
import random
import zlib
from collections import Counter

import pytest

from flowcage import AgentFailed, AgentReply, Limits, ProcessSandbox
from tests.support.bench import Bench

pytestmark = pytest.mark.slow

# Each prompt depends on the order of replies, the clock or random numbers, so any drift makes a new call.
PRELUDE = """let arrived = 0
const ask = async (name) => {
    const reply = await agent(`${name} | ${arrived} ${Math.random()} ${Date.now()}`)
    return `${++arrived}:${reply}`
}
const retry = async (name) => {
    const prompt = `flaky ${name} | ${arrived} ${Math.random()}`
    for (;;) {
        const reply = await agent(prompt).catch(() => null)
        arrived++
        if (reply) return reply
    }
}
const nap = (ms) => new Promise(done => setTimeout(done, ms))
"""


def generate(chance, depth=3):
    name = f"'n{chance.randrange(10**6)}'"
    if depth == 0:
        return chance.choice([f"await ask({name})", f"await ask('bad ' + {name})", f"await retry({name})"])
    one, other = generate(chance, depth - 1), generate(chance, depth - 1)
    return chance.choice(
        [
            f"[{one}, {other}]",
            f"await parallel([async () => {one}, async () => {other}])",
            f"await pipeline([1, 2], async () => {one}, async (last) => [last, {other}])",
            f"await parallel([async () => [await nap({chance.randrange(8)}) ?? 0, {one}], async () => {other}])",
        ]
    )


@pytest.mark.parametrize("seed", range(8))
async def test_no_committed_reply_is_paid_for_twice(tmp_path, seed):
    chance, tries = random.Random(seed), Counter()

    async def model(request):
        await asyncio.sleep(chance.uniform(0, 0.004))
        tries[request.prompt] += 1
        if request.prompt.startswith("bad"):
            return AgentFailed("never")
        if request.prompt.startswith("flaky") and tries[request.prompt] <= zlib.crc32(request.prompt[:13].encode()) % 3:
            return chance.choice([AgentFailed("busy"), RuntimeError("broken")])
        return AgentReply(text=f"{chance.random()}")

    def paid():
        return {key: call.reply_json for key, call in bench.store.calls(bench.id) if call.reply_json}

    limits = Limits(max_concurrent_agents=chance.choice([1, 2, 16]))
    async with Bench(tmp_path, ProcessSandbox(warm=1), limits=limits) as bench:
        run = await bench.start(f"{PRELUDE}return {generate(chance)}", {"|": model})
        while True:
            stop_at = chance.randint(1, 6)

            def interrupt(_, run=run, stop_at=stop_at, heard=bench.attempt):
                if len(heard.of("agent-end", reused=False, outcome="completed")) >= stop_at:
                    run.cancel()

            unsubscribe = bench.engine.subscribe(interrupt)
            result = await run.result()
            unsubscribe()
            assert not [warning for warning in result.warnings if "not used" in warning]
            if result.stop_reason == "completed":
                break
            before = paid()
            run = await bench.restart({"|": model}, keep_failures=chance.random() < 0.3)
            assert before.items() <= paid().items()
        # Every reply that was ever paid for is part of the result, and a last resume asks only what never succeeds.
        assert len(paid()) == len(bench.attempt.of("agent-end", outcome="completed"))
        again = await bench.resume({"|": model})
        assert again.value == result.value
        assert all(prompt.startswith("bad") for prompt in bench.asked)
        assert ((await bench.resume(keep_failures=True)).value, bench.asked) == (result.value, [])
