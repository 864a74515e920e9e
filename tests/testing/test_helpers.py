"""`flowcage.testing`, as its users meet it."""

import asyncio
import subprocess
import sys

import docker
import pytest

from flowcage import AgentFailed, AgentReply, Engine, Limits, ProcessSandbox, Usage
from flowcage.seam.events import AgentEndEvent, AgentStartEvent, EndEvent, RunInfo, StartEvent
from flowcage.testing import EventRecorder, RunnerContainer, ScriptedProvider

META = {"name": "testing", "description": "The test kit"}


async def run_with(provider, script):
    async with Engine({"scripted": provider}, sandbox=ProcessSandbox(warm=0)) as engine:
        return await engine.run(script, meta=META)


async def test_the_provider_gives_each_kind_of_reply():
    async def shout(request):
        return request.prompt.upper()

    provider = ScriptedProvider(
        {
            "text": "plain",
            "schema": {"n": 1},
            "counted": AgentReply(text="paid", usage=Usage(output_tokens=7)),
            "broken": AgentFailed("no luck"),
            "turns": ["first", "second"],
            "": shout,
        }
    )
    script = """
        const out = [await agent('some text'), await agent('schema', {schema: {type: 'object'}})]
        for (const prompt of ['counted', 'broken', 'turns', 'turns', 'turns', 'other']) out.push(await agent(prompt))
        return out"""
    result = await run_with(provider, script)
    assert result.value == ["plain", {"n": 1}, "paid", None, "first", "second", "second", "OTHER"]
    assert result.usage.output_tokens == 7
    assert [request.seq for request in provider.requests] == list(range(1, 9))


async def test_a_prompt_with_no_reply_fails_the_run_and_is_named():
    result = await run_with(ScriptedProvider({"known": "yes"}), "return await agent('surprise')")
    assert result.error_code == "AGENT_RESULT"
    assert "no reply is scripted for 'surprise'" in result.error


RUN = RunInfo(id="r", meta=META)
CHILD = {"run": RUN, "seq": 1, "label": "a", "child_id": "c"}
START, END = StartEvent(run=RUN), EndEvent(run=RUN, stop_reason="completed")
BORN, DONE = AgentStartEvent(**CHILD), AgentEndEvent(outcome="completed", **CHILD)


def recorded(events):
    recorder = EventRecorder()
    for event in events:
        recorder(event)
    return recorder


async def test_the_recorder_finds_and_awaits_events():
    recorder = recorded([START, BORN])
    waiting = asyncio.create_task(recorder.wait_for("agent-end", outcome="completed"))
    await asyncio.sleep(0)
    assert not waiting.done()
    recorder(DONE)
    assert await waiting is DONE
    assert recorder.of("workflow/agent-start", seq=1) == [BORN]
    assert recorder.of("agent-start", seq=2) == []
    with pytest.raises(ValueError, match="workflow/agent-end"):
        recorder.of("agent_end")


@pytest.mark.parametrize(
    "events",
    [[START], [END], [START, START, END], [START, BORN, END], [START, DONE, END], [START, BORN, END, DONE]],
)
def test_the_recorder_notices_events_that_do_not_pair(events):
    recorded([START, BORN, DONE, END]).assert_paired()
    with pytest.raises(AssertionError):
        recorded(events).assert_paired()


@pytest.mark.docker
def test_the_container_is_locked_like_a_sandbox_and_removed_afterwards():
    with RunnerContainer(limits=Limits(memory_mb=128)) as container:
        details = container.get_wrapped_container().attrs
        status = container.exec(["/usr/bin/deno", "eval", "console.log(Deno.readTextFileSync('/proc/self/status'))"])
        written = container.exec(["/bin/sh", "-c", "echo x > /runner/x"])
        queued = container.exec(["/bin/sh", "-c", ": > /dev/mqueue/x"])
    assert queued.exit_code != 0
    assert details["HostConfig"]["Memory"] == 128 << 20
    for line in (b"Uid:\t65534", b"CapBnd:\t0000000000000000", b"NoNewPrivs:\t1", b"Seccomp:\t2"):
        assert line in status.output
    assert b"Read-only file system" in written.output
    with docker.from_env().api as api:
        assert api.containers(all=True, filters={"id": details["Id"]}) == []


@pytest.mark.docker
def test_the_container_refuses_settings_that_it_would_ignore():
    with pytest.raises(ValueError, match="fixed"), RunnerContainer().with_env("A", "b"):
        pass


USERS_TESTS = """
import pytest

@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_engine(flowcage_engine, flowcage_provider, flowcage_events):
    flowcage_provider.replies["ping"] = "pong"
    result = await flowcage_engine.run("return await agent('ping')", filename="ping.js")
    assert result.value == "pong"
    assert len(flowcage_events.of("agent-end")) == 1

@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_store(flowcage_engine, flowcage_store):
    async with flowcage_engine.work():
        run = await flowcage_engine.runs().submit("return 1", filename="one.js")
        assert (await flowcage_engine.runs().wait(run.id)).value == 1
    assert flowcage_store.get(run.id).status == "completed"

def test_model_server(flowcage_model_server):
    import flowcage
    model = flowcage.ModelProvider("m", base_url=flowcage_model_server.url)
    assert flowcage.run("return await agent('hi')", {"m": model}, filename="hi.js").value == "echo:hi"

def test_container(flowcage_container):
    assert flowcage_container.exec(["/usr/bin/deno", "--version"]).exit_code == 0
"""


@pytest.mark.docker
@pytest.mark.slow
def test_the_fixtures_exist_only_for_a_project_that_asks(tmp_path):
    def pytest_says():
        command = [sys.executable, "-m", "pytest", "-q", "-p", "no:langsmith_plugin", "-p", "no:hypothesispytest"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout

    (tmp_path / "test_mine.py").write_text(USERS_TESTS)
    assert "fixture 'flowcage_engine' not found" in pytest_says()
    (tmp_path / "conftest.py").write_text('pytest_plugins = ["flowcage.testing.fixtures"]')
    assert "4 passed" in pytest_says()
