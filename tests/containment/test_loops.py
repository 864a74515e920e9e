"""The engine inside other people's programs: loops, threads, subprocesses and Ctrl-C, all with a silent stderr."""

import signal

import pytest

import flowcage
from flowcage import DockerSandbox, ProcessSandbox, WorkflowError
from flowcage.testing import EventRecorder
from tests.support.containers import containers
from tests.support.engines import META, echo
from tests.support.processes import processes, run_host, runner_groups, start_host

both_sandboxes = pytest.mark.parametrize(
    "kind", ["ProcessSandbox", pytest.param("DockerSandbox", marks=pytest.mark.docker)]
)

PRELUDE = """
import asyncio, subprocess, sys, threading, flowcage

sandbox = getattr(flowcage, sys.argv[1])(warm=1)
COUNT = "let n = 0; while (n < 200) n = Number(await agent(`${n + 1}`)); return n"

async def echo(request):
    return flowcage.AgentReply(text=request.prompt)

async def count(provider=echo):
    async with flowcage.Engine({"p": provider}, sandbox=sandbox) as engine:
        return (await engine.run(COUNT, filename="count")).value
"""


@both_sandboxes
def test_one_event_loop_after_another(kind):
    assert run_host(PRELUDE + "print([asyncio.run(count()) for _ in range(3)])", kind) == "[200, 200, 200]\n"


@both_sandboxes
def test_engines_in_two_threads(kind):
    program = """
from concurrent.futures import ThreadPoolExecutor
both_running = threading.Barrier(2)

async def in_step(request):
    if request.seq == 1:
        await asyncio.to_thread(both_running.wait)
    return await echo(request)

with ThreadPoolExecutor(2) as threads:
    print(list(threads.map(lambda _: [asyncio.run(count(in_step)) for _ in range(2)], range(2))))
"""
    assert run_host(PRELUDE + program, kind) == "[[200, 200], [200, 200]]\n"


@both_sandboxes
def test_a_provider_may_start_subprocesses(kind):
    program = """
async def shell(request):
    if request.seq % 50 == 1:
        subprocess.run(["true"], check=True)
        await (await asyncio.create_subprocess_exec("true")).wait()
    return await echo(request)

print(asyncio.run(count(shell)))
subprocess.run(["true"], check=True)
"""
    assert run_host(PRELUDE + program, kind) == "200\n"


def test_an_engine_that_is_never_closed_goes_with_its_loop():
    program = """
async def forget():
    engine = await flowcage.Engine({"p": echo}, sandbox=sandbox).__aenter__()
    await engine.start("await new Promise(() => {})", filename="parked")

asyncio.run(forget())
from tests.support.processes import runner_groups
print(runner_groups())
"""
    assert run_host(PRELUDE + program, "ProcessSandbox") == "[]\n"


def test_the_blocking_run_gives_the_result_and_the_events():
    events = EventRecorder()
    options = {"meta": META, "args": "hi", "on_event": events, "sandbox": ProcessSandbox(warm=0)}
    assert flowcage.run("return await agent(args)", {"echo": echo}, **options).value == "hi"
    assert len(events.events) == 4
    with pytest.raises(WorkflowError) as refusal:
        flowcage.run("return (", {"echo": echo}, **options)
    assert refusal.value.code == "SCRIPT_PARSE"


def test_the_blocking_run_works_inside_a_loop_that_has_an_engine_of_its_own():
    program = """
async def nested(request):
    if request.seq == 1:
        print(flowcage.run(COUNT, {"p": echo}, sandbox=sandbox, filename="inner").value)
    return await echo(request)

print(asyncio.run(count(nested)))
"""
    assert run_host(PRELUDE + program, "ProcessSandbox") == "200\n200\n"


def test_the_blocking_run_does_not_wait_for_a_provider_that_never_stops():
    program = """
async def deaf(request):
    while True:
        try:
            await asyncio.Future()
        except asyncio.CancelledError:
            pass

import logging; logging.disable()
limits = flowcage.Limits(agent_timeout_ms=10, dispose_grace_ms=10)
print(flowcage.run("return [await agent('x')]", {"p": deaf}, limits=limits, sandbox=sandbox, filename="deaf").value)
"""
    assert run_host(PRELUDE + program, "ProcessSandbox") == "[None]\n"


INTERRUPTED = """
import signal; signal.signal(signal.SIGINT, signal.default_int_handler)
SPIN = "await agent('x'); for (;;);"

def report(event):
    if event.type in ("workflow/agent-end", "workflow/end"):
        print(getattr(event, "stop_reason", "spinning"))

async def main():
    async with flowcage.Engine({"p": echo}, sandbox=sandbox) as engine:
        engine.subscribe(report)
        await engine.run(SPIN, filename="spin")

try:
    if sys.argv[2] == "blocking":
        flowcage.run(SPIN, {"p": echo}, sandbox=sandbox, on_event=report, filename="spin")
    else:
        asyncio.run(main())
except KeyboardInterrupt:
    print("interrupted")
"""


@both_sandboxes
@pytest.mark.parametrize("style", ["blocking", "async"])
def test_ctrl_c_cancels_the_run_and_cleans_up(kind, style):
    with start_host(PRELUDE + INTERRUPTED, kind, style) as host:
        assert host.stdout.readline() == "spinning\n"
        groups = runner_groups(host.pid)
        host.send_signal(signal.SIGINT)
        assert (host.stdout.read(), host.stderr.read()) == ("cancelled\ninterrupted\n", "")
        if kind == DockerSandbox.__name__:
            assert containers(host.pid) == []
    assert [pid for pid, _, _, group in processes() if group in groups] == []
