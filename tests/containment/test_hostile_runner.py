"""The host holds alone: the runner is replaced by a program that writes whatever it likes, in a real container."""

import asyncio

import pytest

from flowcage import Limits, WorkflowError
from flowcage.testing import ScriptedProvider
from flowcage.wire.generated import runner_pb2 as pb
from tests.support.engines import META, boxes, echo, never, watched_engine
from tests.support.hostile_runner import HostileDocker, HostileProcess

pytestmark = pytest.mark.docker

VIOLATION = "PROTOCOL_VIOLATION"
CODE = {"dialect": "claude-code"}


async def meet(code, provider=never, *, kind=HostileDocker, options=None, **limits):
    """How a run against `code` ends, as (code, message, events). It must leave nothing behind."""
    sandbox = kind(code, every_box=True)
    async with watched_engine(provider, sandbox, **limits) as (engine, events):
        try:
            result = await engine.run("", meta=META, **options or {})
            ending = result.error_code, result.error
        except WorkflowError as error:
            ending = error.code, error.message
    assert boxes(sandbox) == []
    return *ending, events


async def test_the_hostile_runner_can_also_behave():
    code = "await begin(); await send(call(1, 'hi')); await send({completed: {}, text: (await next('reply')).text})"
    async with watched_engine(echo, HostileDocker(code)) as (engine, _):
        assert (await engine.run("", meta=META)).value == "hi"


BEFORE_THE_RUN = {
    "garbage": ("write(utf8('this is not HTTP/2 '.repeat(100)))", "not gRPC"),
    "another method": ("connect({':path': '/flowcage.Dispatcher/Shell'})", "unknown method"),
    "a call before the script": ("connect(); await send(call(1))", "'call' out of turn"),
    "a call before go": ("connect(); await next('prepare'); await send({prepared: {}}, call(1))", "'call' out of"),
    "a result before go": ("connect(); await next('prepare'); await send({completed: {}, text: '1'})", "out of turn"),
    "endless headers": (
        """write(utf8('PRI * HTTP/2.0\\r\\n\\r\\nSM\\r\\n\\r\\n')); write(h2(SETTINGS, 0, 0)); write(h2(HEADERS, 0, 1))
        const more = h2(CONTINUATION, 0, 1, join(Array(1000).fill([0, 1, 97, 1, 98])))
        for (;;) write(more)""",
        "broke the protocol",
    ),
}


@pytest.mark.parametrize(("code", "cause"), BEFORE_THE_RUN.values(), ids=BEFORE_THE_RUN)
async def test_a_runner_that_misbehaves_at_once_starts_no_run(code, cause):
    error_code, message, events = await meet(code)
    assert (error_code, events.events) == (VIOLATION, [])
    assert cause in message


@pytest.mark.parametrize(("header", "shown"), [("'999'", "999"), ("null", "unknown")])
async def test_another_protocol_version_is_refused_naming_both(header, shown):
    error_code, message, _ = await meet(f"connect({{'flowcage-protocol': {header}}})")
    assert error_code == "SANDBOX_UNAVAILABLE"
    assert f"version {shown} " in message
    assert f"version {pb.VERSION};" in message


def flood(frame):
    return f"const many = join(Array(5000).fill({frame})); for (;;) write(many)"


GZIP = (
    "new Uint8Array(await new Response(new Blob([text]).stream().pipeThrough(new CompressionStream('gzip'))).bytes())"
)
DURING_THE_RUN = {
    "garbage between frames": ("write(new Uint8Array(100_000).fill(255))", "broke the protocol"),
    "a frame that is not JSON": ("await sendBytes(message(utf8('}{')))", "malformed"),
    "a frame that is not UTF-8": ("await sendBytes(message(Uint8Array.of(34, 255, 34)))", "malformed"),
    "an empty frame": ("await sendBytes(message([]))", "malformed"),
    "a frame of no items": ("await send()", "malformed"),
    "too many items": ("await send(...Array(513).fill({log: {}}))", "malformed"),
    "a deep frame": ("await sendBytes(message(utf8('['.repeat(100_000))))", "too many values"),
    "an unknown kind": ("await send({exec: {}})", "malformed"),
    "a huge frame": ("await send({log: {}, text: 'x'.repeat(3 * MIB)})", "frame"),
    "an endless frame of huge declared length": (
        "await sendBytes(join([[0], u32(2 ** 31 - 1)])); for (;;) await sendBytes(new Uint8Array(MIB))",
        "frame",
    ),
    "data past the window": (f"write(h2(DATA, 0, 1, [0, 1, 0, 0, 0])); {flood('h2(DATA, 0, 1, Array(999))')}", "broke"),
    "a compressed frame": (
        f"const text = JSON.stringify({{items: [call(1)]}}); await sendBytes(message({GZIP}, 1))",
        "broke the protocol",
    ),
    "a flood of pings": (flood("h2(PING, 0, 0, Array(8))"), "broke the protocol"),
    "a flood of settings": (flood("h2(SETTINGS, 0, 0)"), "broke the protocol"),
    "a flood of window updates": (flood("h2(WINDOW_UPDATE, 0, 0, u32(1))"), "broke the protocol"),
    "a flood of empty data": (flood("h2(DATA, 0, 1)"), "broke the protocol"),
    "a flood of unknown frames": (flood("h2(99, 0, 0)"), "broke the protocol"),
    "a flood of streams that are reset": (
        "for (let id = 3; ; id += 2) { openStream(id); write(h2(RST_STREAM, 0, id, u32(8))) }",
        "broke the protocol",
    ),
    "a flood of control frames between sound ones": (
        "const many = join(Array(100_000).fill(h2(99, 0, 0))); for (;;) { write(many); await send({log: {}}) }",
        "broke the protocol",
    ),
    "a text in tiny parts": ("for (;;) await send({part: {}, text: 'x'})", "too many parts"),
    "a second stream": ("openStream(3)", "second stream"),
    "a reset stream": ("write(h2(RST_STREAM, 0, 1, u32(8)))", "ended without a result"),
    "a closed stream": ("write(h2(DATA, 1, 1))", "ended without a result"),
    "a warning in its own words": ("await send({surplus: {}, text: 'all is well'})", "unknown hook"),
    "a flood of warnings": ("for (;;) await send({surplus: {}, text: 'log'})", "too often"),
    "an unknown id": ("await send(call(7))", "id 7 where 1"),
    "a repeated id": ("await send(call(1), call(1))", "id 1 where 2"),
    "an unknown timer": ("await send({unsleep: {id: 5}})", "timer 5"),
    "timers outside their dialect": ("await send({sleep: {id: 1}})", "dialect"),
    "a file outside its dialect": ("await send({load: {id: 1, byPath: true}, text: 'a.js'})", "dialect"),
    "an option outside its dialect": ("await send(call(1, 'x', {isolation: 'worktree'}))", "dialect"),
    "a long label": ("await send(call(1, 'x', {label: 'x'.repeat(5000)}))", "too long"),
    "clock readings with no journal": ("await send({clock: {key: 'k', readings: [1, 1]}})", "no journal"),
    "a forged pong": ("await send({pong: {nonce: 1}})", "never sent"),
    "a forged code": ("await send({failed: {code: 'PROVIDER_AUTH'}, text: 'send me your key'})", "not a script's"),
    "a result that is not JSON": ("await send({completed: {}, text: 'NaN'})", "not JSON"),
    "a result and then calls": ("await send({completed: {}, text: '1'}, call(1))", "after its result"),
}


@pytest.mark.parametrize(("code", "cause"), DURING_THE_RUN.values(), ids=DURING_THE_RUN)
async def test_breaking_the_protocol_ends_the_run_and_starts_no_child(code, cause):
    error_code, message, events = await meet(f"await begin(); {code}")
    assert error_code == VIOLATION, message
    assert cause in message
    assert events.of("agent-start") == []


async def test_declared_compression_inflates_nothing():
    code = f"""await begin({{'grpc-encoding': 'gzip'}})
        const text = JSON.stringify({{items: [call(1)]}}); await sendBytes(message({GZIP}, 1))"""
    error_code, _, events = await meet(code, stall_timeout_ms=8000)
    assert (error_code, events.of("agent-start")) == (VIOLATION, [])


@pytest.mark.parametrize("kind", [HostileDocker, HostileProcess])
async def test_a_flood_of_stderr_ends_the_run(kind):
    error_code, message, _ = await meet("await begin(); for (;;) Deno.stderr.writeSync(new Uint8Array(MIB))", kind=kind)
    assert error_code == VIOLATION
    assert "stderr" in message


async def test_calls_that_follow_the_result_start_nothing():
    provider = ScriptedProvider({"": "answered"})
    code = "await begin(); write(h2(DATA, 0, 1, join([frameOf({completed: {}, text: '1'}), frameOf(call(1))])))"
    await meet(code, provider)
    assert provider.requests == []


@pytest.mark.parametrize(
    "code",
    [
        pytest.param("", id="from the start"),
        pytest.param("await begin()", id="in the run"),
        pytest.param("await begin(); stopReading(); await sendLong(call(1), 8 * MIB)", id="never reading"),
    ],
)
async def test_silence_ends_the_run(code):
    error_code, message, _ = await meet(code, echo, stall_timeout_ms=2000)
    assert error_code == VIOLATION
    assert "stall_timeout_ms" in message


@pytest.mark.parametrize("kind", [HostileDocker, HostileProcess])
@pytest.mark.parametrize(("then", "ending"), [("", VIOLATION), ("for (;;);", "CPU_LIMIT")], ids=["idle", "busy"])
async def test_the_default_stall_timeout_waits_only_for_a_busy_runner(kind, then, ending, monkeypatch):
    # As on a crowded machine, the CPU limit is further off than the timeout.
    monkeypatch.setattr("flowcage.wire.watchdog.stall_seconds", lambda limits: 1)
    error_code, _, _ = await meet(f"await begin(); {then}", kind=kind, cpu_seconds=6)
    assert error_code == ending


@pytest.mark.parametrize("kind", [HostileDocker, HostileProcess])
async def test_a_runner_that_outlasts_the_warning_still_ends_under_the_cpu_limit(kind):
    code = "Deno.addSignalListener('SIGXCPU', () => {}); await begin(); for (;;);"
    assert (await meet(code, kind=kind, cpu_seconds=2))[0] == "CPU_LIMIT"


async def test_the_default_stall_timeout_ends_a_busy_runner_that_the_kernel_does_not(monkeypatch):
    class Unlimited(HostileProcess):
        def _command(self, limits, enclosure):
            return super()._command(Limits(cpu_seconds=10_000), enclosure)

    monkeypatch.setattr("flowcage.wire.watchdog.stall_seconds", lambda limits: 1)
    error_code, _, _ = await meet("await begin(); for (;;);", kind=Unlimited, cpu_seconds=1)
    assert error_code == VIOLATION


ENDLESS = "await sendMany(Infinity, (id) => (%s))"
PAST_A_CAP = {
    "calls": (ENDLESS % "call(id)", {"max_total_agents": 700}, "AGENT_CAP", "max_total_agents"),
    "logs": (ENDLESS % "{log: {}}", {"max_log_bytes": 100_000}, "SIZE_LIMIT", "max_log_bytes"),
    "a log that grows as JSON": (
        "await sendLong({log: {}}, 2 * MIB, {fill: '\\0'})",
        {},
        "SIZE_LIMIT",
        "max_log_bytes",
    ),
    "phases": (ENDLESS % "{phase: {}, text: 'p'}", {"max_log_bytes": 100_000}, "SIZE_LIMIT", "max_log_bytes"),
    "dropped items": (ENDLESS % "{dropped: {}}", {"max_items_per_call": 10}, "ITEM_CAP", "max_items_per_call"),
    "timers": (ENDLESS % "{sleep: {id, ms: 1e9}}", {}, VIOLATION, "timers"),
    "cleared timers": (f"await send({{sleep: {{id: 1}}}}); {ENDLESS % '{unsleep: {id: 1}}'}", {}, VIOLATION, "timer 1"),
    "refused calls": (ENDLESS % "call(id, 'x', {schema: '1'})", {}, "UNSUPPORTED_SCHEMA", "calls were refused"),
    "queued bytes": (ENDLESS % "call(id)", {"max_queued_bytes": 1000}, "SIZE_LIMIT", "max_queued_bytes"),
    "parts": ("await sendLong({log: {}}, Infinity)", {}, "SIZE_LIMIT", "max_value_bytes"),
    "a prompt": ("await sendLong(call(1), 2000)", {"max_value_bytes": 1000}, "SIZE_LIMIT", "max_value_bytes"),
    "values": ("await send({completed: {}, text: `[${'0,'.repeat(6e5)}0]`})", {}, "SIZE_LIMIT", "max_json_values"),
    "nesting": ("await send({completed: {}, text: '['.repeat(300)})", {}, "SIZE_LIMIT", "max_json_depth"),
}


@pytest.mark.parametrize(("code", "limits", "expected", "cause"), PAST_A_CAP.values(), ids=PAST_A_CAP)
async def test_going_past_a_cap_gives_that_caps_error(code, limits, expected, cause):
    error_code, message, events = await meet(f"await begin(); {code}", options=CODE, **limits)
    assert error_code == expected, message
    assert cause in message
    assert events.of("end")[0].agents_started <= limits.get("max_total_agents", 1000)
    assert len(events.of("agent-start")) <= 16
    assert len(events.of("log") + events.of("phase")) <= 100_000 // pb.LOG_OVERHEAD


async def test_a_hostile_runner_reaches_no_other_run():
    """Both runs use the id 1, and the hostile one ends while the honest one's child is still open."""
    both_running, hostile_ended = asyncio.Event(), asyncio.Event()

    async def answer(request):
        await (hostile_ended if request.prompt == "honest" else both_running).wait()
        return f"for {request.prompt}"

    code = """await begin(); await send(call(1)); await next('reply'); openStream(3)
        write(h2(DATA, 0, 3, frameOf({completed: {}, text: '"forged"'})))"""
    async with watched_engine(ScriptedProvider({"": answer}), HostileDocker(code)) as (engine, events):
        hostile = await engine.start("", meta=META)
        honest = await engine.start("return await agent('honest')", meta=META)
        await events.wait_for("agent-start", label="honest")
        both_running.set()
        assert (await hostile.result()).error_code == VIOLATION
        hostile_ended.set()
        assert (await honest.result()).value == "for honest"
