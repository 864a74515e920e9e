"""Memory, time and size: each limit ends a script under its own code, and leaves ordinary work alone."""

import asyncio
import json
import os
import signal
from contextlib import suppress

import pytest

from flowcage import AgentReply, ProcessSandbox, WorkflowError
from flowcage.testing import ScriptedProvider
from tests.support.containers import least_cpu_seconds
from tests.support.engines import never
from tests.support.processes import runner_groups
from tests.support.script_runs import echo, run_script, value_of

MIB = 1 << 20
FLOODS = {
    "objects": "for (const kept = []; ;) kept.push({ at: kept.length, list: [1, 2, 3] })",
    "map": "for (const kept = new Map(); ;) kept.set(kept.size, [kept.size])",
    "strings": "for (const kept = []; ;) kept.push(`${kept.length}`.padEnd(1e5, 'x').toUpperCase())",
    "one string": "for (let text = 'x'; ;) text += text",
    "typed arrays": "for (const kept = []; ;) kept.push(new Uint8Array(1 << 22).fill(1))",
    "growing buffer": """const buffer = new ArrayBuffer(0, { maxByteLength: 2 ** 32 })
        for (let at = 0; ; at += 1 << 22) { buffer.resize(at + (1 << 22)); new Uint8Array(buffer, at).fill(1) }""",
    "webassembly": """const memory = new WebAssembly.Memory({ initial: 0 })
        for (;;) { const at = memory.grow(64) * 65536; new Uint8Array(memory.buffer, at).fill(1) }""",
}


def assert_stopped(result, code, setting):
    assert (result.stop_reason, result.error_code) == ("error", code), result.error
    assert setting in result.error
    assert result.error_limit == setting.split()[0]


@pytest.mark.parametrize("flood", FLOODS)
async def test_a_flood_meets_the_default_memory_limit(flood, sandbox):
    # With a sixth of the default CPU time, so that a collector that thrashes fails the test.
    result = await run_script(sandbox, f"await 0\n{FLOODS[flood]}", limits={"cpu_seconds": 10})
    assert_stopped(result, "MEMORY_LIMIT", "memory_mb (256)")


async def test_a_thousand_agents_fit_in_64_mb(sandbox):
    script = """
        const prompts = Array.from({ length: 1000 }, (_, at) => `${at}`.padEnd(2000, ' word'))
        const replies = await pipeline(prompts, (prompt) => agent(prompt, { schema: { type: 'object' } }))
        return replies.filter((reply, at) => reply.prompt === prompts[at]).length
    """
    assert await value_of(sandbox, script, limits={"memory_mb": 64}) == 1000


@pytest.mark.parametrize("start", ["", "🙂"], ids=["ascii", "emoji"])
@pytest.mark.parametrize("prompt", ["`${n} ${args}`", "[n, args].join(' ')"], ids=["shared", "copied"])
async def test_a_thousand_long_prompts_fit_under_the_defaults(prompt, start, sandbox):
    context = start + "word " * 10_000

    async def provider(request):
        return AgentReply(text="whole" if request.prompt == f"{request.seq - 1} {context}" else "")

    script = f"return (await pipeline([...Array(1000).keys()], (n) => agent({prompt}))).filter(Boolean).length"
    assert await value_of(sandbox, script, provider=provider, args=context) == 1000


async def test_prompts_that_the_script_keeps_go_on_sharing_their_context(sandbox):
    script = """
        const prompts = Array.from({ length: 500 }, (_, n) => `${n} ${args}`)
        await pipeline(prompts, (prompt) => agent(prompt), () => 0)
        return prompts.length
    """
    options = {"args": "🙂" + "word " * 20_000, "limits": {"memory_mb": 96}}
    assert await value_of(sandbox, script, provider=ScriptedProvider({"": "ok"}), **options) == 500


@pytest.mark.parametrize("spin", ["for (;;);", "for (;;) await 0"])
async def test_a_spin_meets_the_cpu_limit(spin, sandbox):
    seconds = least_cpu_seconds(sandbox)
    result = await run_script(sandbox, f"await agent('a'); {spin}", limits={"cpu_seconds": seconds})
    assert_stopped(result, "CPU_LIMIT", f"cpu_seconds ({seconds})")


async def test_the_synchronous_timeout_cannot_be_caught(sandbox):
    script = "for (;;) try { for (;;) agent.length } catch {} finally { continue }"
    assert_stopped(await run_script(sandbox, script, limits={"sync_timeout_ms": 100}), None, "sync_timeout_ms (100)")


# Computes for 150 ms, however often it is interrupted.
WORK = """((left, last) => {
    for (let now; left > 0; last = now) if ((now = Date.now()) - last < 5) left -= now - last
    return 'done'
})(150, Date.now())"""


@pytest.mark.parametrize(
    ("script", "calls"),
    [
        (f"agent('once'); agent(); const done = {WORK}; await agent('last'); return done", 2),
        (f"export const meta = {{ name: {WORK}, description: 'd' }}\nreturn 'done'", 0),
        ("for (;;);", None),
    ],
    ids=["body", "header", "endless"],
)
async def test_the_synchronous_timeout_counts_only_time_on_a_cpu(script, calls):
    async def starve_the_runner():
        (group,) = runner_groups()
        while runner_groups() == [group]:
            os.killpg(group, signal.SIGSTOP)
            await asyncio.sleep(0.1)
            with suppress(ProcessLookupError):
                os.killpg(group, signal.SIGCONT)
            await asyncio.sleep(0.015)

    class Starved(ProcessSandbox):
        async def launch(self, limits):
            instance = await super().launch(limits)
            seal = instance.seal

            async def seal_and_starve():
                await seal()
                starving.append(asyncio.create_task(starve_the_runner()))

            instance.seal = seal_and_starve
            return instance

    starving = []
    result = await run_script(Starved(warm=0), script, limits={"sync_timeout_ms": 400})
    await asyncio.gather(*starving)
    if calls is None:
        assert_stopped(result, None, "sync_timeout_ms (400)")
    else:
        assert (result.value, result.agents_started) == ("done", calls), result.error


@pytest.mark.parametrize("script", ["await 0; for (;;);", "for (;;) await agent('a', { typo: 1 }).catch(() => {})"])
async def test_the_run_timeout_stops_a_busy_script(script, sandbox):
    assert_stopped(await run_script(sandbox, script, limits={"run_timeout_ms": 200}), "TIMEOUT", "run_timeout_ms")


async def test_a_parked_script_burns_no_cpu(sandbox):
    limits = {"cpu_seconds": least_cpu_seconds(sandbox), "run_timeout_ms": 2500}
    result = await run_script(sandbox, "await agent('a')", provider=never, limits=limits)
    assert_stopped(result, "TIMEOUT", "run_timeout_ms")


async def test_the_agent_timeout_fails_one_child(sandbox):
    async def provider(request):
        if request.prompt == "hang":
            await asyncio.Event().wait()
        return await echo(request)

    script = "return [await agent('hang'), await agent('next')]"
    result = await run_script(sandbox, script, provider=provider, limits={"agent_timeout_ms": 100})
    assert result.value == [None, "echo:next"]
    assert [failure.kind for failure in result.failures] == ["timeout"]


@pytest.mark.parametrize(
    ("script", "args", "setting"),
    [
        ("/" * (2 * MIB + 1), None, "max_script_bytes"),
        ("", "x" * (16 * MIB + 1), "max_value_bytes"),
        ("", [0] * 500_000, "max_json_values"),
        ("", json.loads("[" * 201 + "]" * 201), "max_json_depth"),
    ],
    ids=["script", "bytes", "values", "depth"],
)
async def test_too_much_input_is_refused_at_the_start(script, args, setting):
    with pytest.raises(WorkflowError, match=setting) as raised:
        await run_script(ProcessSandbox(warm=0), script, args=args)
    assert raised.value.code == "SIZE_LIMIT"


@pytest.mark.parametrize(
    ("script", "setting"),
    [
        ("return 'é'.repeat(8 << 20)", "max_value_bytes"),
        ("return Array(500_000).fill(0)", "max_json_values"),
        ("let value = []; for (let n = 0; n < 60; n++) value = [value, value]; return value", "max_json_values"),
        ("let value = []; for (let n = 0; n < 200; n++) value = [value]; return value", "max_json_depth"),
        ("await agent('x'.repeat((16 << 20) + 1))", "max_value_bytes"),
        ("await 0; for (;;) log('')", "max_log_bytes"),
    ],
    ids=["bytes", "values", "doubling", "depth", "prompt", "log"],
)
async def test_too_much_output_is_refused(script, setting, sandbox):
    assert_stopped(await run_script(sandbox, f"await 0; {script}"), "SIZE_LIMIT", setting)


async def test_too_large_a_reply_is_refused(sandbox):
    async def provider(request):
        return AgentReply(text="x" * (16 * MIB + 1), structured={"list": [0] * 500_000})

    script = "return Promise.all([{}, { schema: { type: 'object' } }].map(o => agent('a', o).catch(e => e.code)))"
    assert await value_of(sandbox, script, provider=provider) == ["SIZE_LIMIT"] * 2


async def test_queued_calls_are_bounded(sandbox):
    script = "await parallel(Array(20).fill(() => agent('x'.repeat(1e5))))"
    limits = {"max_queued_bytes": 150_000}
    result = await run_script(sandbox, script, provider=lambda _: asyncio.Event().wait(), limits=limits)
    assert_stopped(result, "SIZE_LIMIT", "max_queued_bytes")


@pytest.mark.parametrize(
    "value",
    ["x" * (16 * MIB - 2), [{}] * 499_999, json.loads("[" * 200 + "]" * 200)],
    ids=["bytes", "values", "depth"],
)
async def test_the_largest_values_make_the_round_trip(value, sandbox):
    returned = await value_of(sandbox, "await 0; return args", args=value)
    assert [returned].count(value) == 1  # Spares pytest the diff of two huge values.


async def test_the_most_emoji_pass_in_either_direction(sandbox):
    """They arrive as 48 MiB of escapes, so both directions in one run may need more than the default memory."""
    count = 4 * MIB - 1
    received = await value_of(sandbox, "return [args.length, args.slice(-2)]", args="😀" * count)
    assert received == [2 * count, "😀"]
    returned = await value_of(sandbox, "await 0; return '😀'.repeat(args)", args=count)
    assert (len(returned), set(returned)) == (count, {"😀"})
