"""A host that meets one flood while another run goes on, and prints what the flood cost it.

python -m tests.containment.flooded_host NAME [--journal]
"""

import asyncio
import json
import logging
import re
import sys
import tempfile
from pathlib import Path

from flowcage import AgentFailed, AgentReply, Engine, Limits
from tests.support.engines import META, echo
from tests.support.hostile_runner import HostileDocker

# One emoji makes Python hold every character in four bytes, and JSON spends up to three on each byte.
TOOLS = r"""
const WIDE = {head: '😀'}, ESCAPED = {fill: 'é'}, BOTH = {...WIDE, fill: '\n'}
const NAME = '😀' + 'n'.repeat(4000), NAMES = {label: NAME, phase: NAME, model: NAME, provider: NAME}
const wideSchema = (id) => JSON.stringify({type: 'object', description: `😀${id}` + 'd'.repeat(250_000)})
let lastId = 0
const prompts = async (count, size, how, options) => {
  while (count--) await sendLong(call(++lastId, '', options), size, how)
}
const many = (count, make, perFrame) => sendMany(count, () => make(++lastId), perFrame)
const replies = async (count) => { while (count--) await next('reply') }
const timers = (ms) => many(100_000, (id) => ({sleep: {id, ms}}))
const logs = () => sendMany(120_000, () => ({log: {}, text: '😀'}))
const dropped = () => sendMany(4096, () => ({dropped: {}, text: '😀' + 'e'.repeat(1000)}), 100)
const wideResult = () => sendLong({completed: {}}, 16 * MIB, {head: '"😀', tail: '"'})
const bushyResult = async () => {
  for (let at = 0; at < 240_000; at += 10_000) {
    const rows = Array.from({length: 10_000}, (_, row) => `{"${at + row}":{}},`).join('')
    await send({part: {}, text: (at ? '' : '[') + rows})
  }
  await sendLong({completed: {}}, 12 * MIB, {head: '"😀', tail: '"]'})
}
"""
# Each is the runner's code, and what the provider does with a call.
FLOODS = {
    "wide prompts, echoed": ("for (let n = 3; n--;) await prompts(1, 16 * MIB, WIDE), await replies(1)", "echo"),
    "wide prompts, held": ("await prompts(3, 16 * MIB); await prompts(3, 16 * MIB, WIDE)", "hold"),
    "wide prompts, echoed as values": (
        """await prompts(1, 15 * MIB, WIDE, {schema: '{"type":"object"}'}); await replies(1)""",
        "echo",
    ),
    "never reading wide replies": ("stopReading(); await prompts(9, 16 * MIB, BOTH); await forever()", "echo"),
    "never reading replies that come at once": (
        "stopReading(); await prompts(15, 4 * MIB, ESCAPED); await send(call(++lastId, 'release')); await forever()",
        "gather",
    ),
    "never reading timers": ("stopReading(); await timers(1000); await forever()", "hold"),
    "schemas": ("await many(400, (id) => call(id, 'x', {schema: wideSchema(id)}), 1)", "hold"),
    "names of failed calls": ("await many(999, (id) => call(id, NAME, NAMES), 10); await replies(999)", "fail"),
    "control characters in a log and in errors": (
        r"""await prompts(1, 16 * MIB, WIDE); await sendLong({log: {}}, 8 * MIB - 64, BOTH)
        await sendMany(4096, () => ({dropped: {}, text: '😀' + '\x01'.repeat(1000)}), 100)""",
        "hold",
    ),
    "a wide result": ("await prompts(1, 16 * MIB, WIDE); await wideResult()", "hold"),
    "everything at once": (
        """await prompts(1, 15 * MIB, WIDE); await many(900, (id) => call(id, 'x', {label: NAME, phase: NAME}), 10)
        await timers(1e9); await dropped(); await logs(); await bushyResult()""",
        "hold",
    ),
}


def status_mib(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def make_provider(manner, ticking):
    released = asyncio.Event()

    async def provider(request):
        if request.prompt == "ready":
            await ticking.wait()
            return AgentReply()
        if request.prompt == "release":
            released.set()
        if manner == "fail":
            raise AgentFailed(request.prompt, raw_text=request.prompt + "!")
        if manner != "echo":
            await released.wait()
        return AgentReply(structured={"text": request.prompt}) if request.schema else await echo(request)

    return provider


async def meet_flood(name, store):
    code, manner = FLOODS[name]
    # Its first call is answered once the other run is under way.
    opening = "await begin(); await send(call(++lastId, 'ready')); await replies(1)"
    sandbox = HostileDocker(f"{TOOLS}; {opening}; {code}; await send({{completed: {{}}, text: '0'}})")
    ticking, ticks = asyncio.Event(), 0

    async def tick(request):
        nonlocal ticks
        ticks += 1
        ticking.set()
        await asyncio.sleep(0.02)
        return AgentReply()

    limits = Limits(max_total_agents=100_000, stall_timeout_ms=8000 if "never reading" in name else 60_000)
    providers = {"flooded": make_provider(manner, ticking), "tick": tick}
    async with Engine(providers, limits=limits, sandbox=sandbox, store=store) as engine:
        engine.subscribe(lambda event: None)
        flood = await engine.start("", meta=META, dialect="claude-code", max_total_agents=1000)
        bystander = await engine.start("for (;;) await agent('tick')", meta=META, subagent_provider="tick")
        result = await flood.result()
        bystander.cancel()
        return result, ticks, await bystander.result()


async def main(name, journal):
    with tempfile.TemporaryDirectory() as folder:
        before = status_mib("VmRSS")
        result, ticks, bystander = await meet_flood(name, Path(folder, "runs.db") if journal else None)
    report = {"added_mib": round(status_mib("VmHWM") - before), "ending": result.error_code or result.stop_reason}
    print(json.dumps(report | {"error": result.error, "ticks": ticks, "bystander": bystander.stop_reason}))


if __name__ == "__main__":
    # Several floods end with calls still held, on purpose. Anything else on stderr fails the test.
    logging.getLogger("flowcage").addFilter(lambda record: "is an await missing?" not in record.getMessage())
    asyncio.run(main(sys.argv[1], "--journal" in sys.argv))
