"""flowcage as the engine of the real dsh, with real containers. Only the model is scripted."""

import json
import os
import re
import signal
from http.cookiejar import CookieJar
from urllib.request import HTTPCookieProcessor, ProxyHandler, Request, build_opener

import pytest
from anyio.to_thread import run_sync

from flowcage import Engine, ProcessSandbox
from flowcage.providers.acp import AcpProvider
from flowcage.testing.model_server import Call, Hang, ModelServer
from tests.dsh.caged import TASK, Caged, Model, engines_of, finish, until, workflow
from tests.support.cli import read_until
from tests.support.containers import containers
from tests.support.processes import is_running

pytestmark = [pytest.mark.opt_in("dsh"), pytest.mark.docker, pytest.mark.timeout(600)]

FAN_OUT = """
phase('Ask'); log('asking')
const schema = {type: 'object', properties: {port: {type: 'integer'}}, required: ['port']}
return parallel([
  ...args.words.map((word) => () => agent(`child:${word}`, {label: word})),
  () => agent('child:other', {model: 'm2'}),
  () => agent('child:port', {schema}),
  () => agent('child:prose', {schema}),
  () => agent('child:fails'),
])"""
HANGS = "return [await agent('child:paid'), await agent('child:hangs')]"
SDK = """
import sys
from deepseek_harness import DeepSeekHarness

with DeepSeekHarness(provider="local", model="m", patches=sys.argv[2:], initialize_timeout_seconds=300) as harness:
    result = harness.run(sys.argv[1])
    print(result.final_response, *(event["type"] for event in result.events))
"""


@pytest.fixture
def caged(dsh, tmp_path):
    return Caged(dsh, tmp_path)


def job_in(text):
    return re.search(r"as job (\S+)\.", text)[1]


def value_in(text):
    return json.JSONDecoder().raw_decode(text.partition("Return value:\n")[2])[0]


def assert_ended(events, stop_reason, outcomes):
    """As dsh's contract has it: one start, one end, and between them each child's start and then its end."""
    kinds = [kind for kind, _ in events]
    assert (kinds[0], kinds[-1], kinds.count("start"), kinds.count("end")) == ("start", "end", 1, 1)
    running, ended = {}, {}
    for kind, agent in events:
        if kind == "agent-start":
            running[agent["seq"]] = agent
        elif kind == "agent-end":
            assert agent == running.pop(agent["seq"]) | {"outcome": agent["outcome"]}
            ended[agent["seq"]] = agent["outcome"]
    assert (running, [outcome for _, outcome in sorted(ended.items())]) == ({}, outcomes)
    end = events[-1][1]
    assert (end["stopReason"], end["agentsStarted"]) == (stop_reason, len(outcomes))
    assert ("error" in end) == (stop_reason != "completed")


def test_dshs_own_tool_runs_scripts_in_flowcage(caged):
    model = Model(
        workflow("return (", "broken"),
        workflow(FAN_OUT, "fan-out", args={"words": ["one", "two"]}),
        workflow("const kept = []; for (;;) kept.push(new Uint8Array(2 ** 24).fill(1))", "greedy"),
        workflow("return agent('child:later')", "job", run_in_background=True),
        lambda results: Call("job_output", {"job_id": job_in(results[-1]), "wait": True}),
    )
    caged.write_patch("sdk")
    program = [caged.dsh.programs / "python", "-c", SDK, TASK]
    with ModelServer(model) as server, caged.running([*program, *caged.patches(server)]) as dsh:
        said = dsh.communicate()[0]
    assert said.count("tool-workflow/agent-start") == said.count("tool-workflow/agent-end") == 7, said

    broken, fanned, greedy, _, job = model.results
    assert "SCRIPT_PARSE: workflow.js:1" in broken
    assert value_in(fanned) == ["one by m", "two by m", "other by m2", {"port": 4711}, None, None]
    assert "MEMORY_LIMIT" in greedy
    assert value_in(job) == "later by m"
    assert_ended(caged.events("broken"), "error", [])
    events = caged.events("fan-out")
    assert_ended(events, "completed", ["completed"] * 4 + ["failed"] * 2)
    run = caged.run("fan-out")
    assert events[1:4] == [("log", f"flowcage run {run.id}"), ("phase", "Ask"), ("log", "asking")]
    assert set(run.origin["dsh"]) == {"run", "session"}
    first = next(agent for kind, agent in events if kind == "agent-start" and agent["seq"] == 1)
    assert (first["label"], first["phase"]) == ("one", "Ask")
    assert list((caged.dsh.home / "dsh").rglob(f"*{first['childId']}*")), "the child is a session of dsh's"

    listed = {run["name"]: run["status"] for run in caged.cli("runs", "--json").value}
    assert listed == {"fan-out": "completed", "greedy": "error", "job": "completed"}
    assert caged.cli("show", run.id).value == value_in(fanned)


def test_a_cancel_from_either_side_stops_the_script_and_its_children(caged):
    hangs = []

    def kill_job(results):
        assert model.hang.started.wait(200)
        return Call("job_kill", {"job_id": job_in(results[-1]), "reason": "enough"})

    def start_again(results):
        assert model.hang.closed.wait(60)
        until(lambda: caged.events("killed")[-1][0] == "end")
        hang = Hang()
        hangs.append(hang)
        model.hang = hang
        return workflow(HANGS, "cancelled")

    model = Model(workflow(HANGS, "killed", run_in_background=True), kill_job, start_again)
    caged.write_patch("headless")
    with ModelServer(model) as server, caged.headless(server) as dsh:
        assert until(lambda: hangs)[0].started.wait(200)
        assert caged.cli("cancel", caged.run("cancelled").id).returncode == 0
        assert hangs[0].closed.wait(60)
        finish(dsh)
    assert "workflow run was cancelled" in model.results[2]
    assert "enough" in caged.run("killed").summary.error
    for name in ("killed", "cancelled"):
        assert caged.run(name).status == "cancelled"
        assert_ended(caged.events(name), "cancelled", ["completed", "cancelled"])


async def test_a_cancelled_turn_cancels_its_run(caged):
    model = Model(workflow(HANGS))
    caged.write_patch("acp")
    with ModelServer(model) as server:
        command = caged.command("acp", server, {"id": "acp", "config": {"provider": "local", "model": "m"}})
        variables = [f"{name}={value}" for name, value in caged.environment.items()]
        client = AcpProvider(["env", "-i", *variables, *command], cwd=caged.cli.cwd)
        async with Engine({"dsh": client}, sandbox=ProcessSandbox(warm=0)) as engine:
            async with await engine.start(f"await agent('{TASK}')", filename="client.js"):
                assert await run_sync(model.hang.started.wait, 200)
            assert await run_sync(model.hang.closed.wait, 60)
    await run_sync(until, lambda: caged.run("test").status == "cancelled")
    assert "its caller was aborted" in caged.run("test").summary.error


def test_dsh_outlives_flowcage_and_the_run_can_be_resumed(caged):
    model = Model(workflow(HANGS, "victim"), workflow("return agent('child:next')"))
    caged.write_patch("headless")
    with ModelServer(model) as server, caged.headless(server) as dsh:
        assert model.hang.started.wait(200)
        [engine] = engines_of(dsh)
        assert containers(engine)
        os.kill(engine, signal.SIGKILL)
        assert model.hang.closed.wait(60)
        finish(dsh)
    assert "flowcage was killed by SIGKILL before the run ended" in model.results[0]
    assert value_in(model.results[1]) == "next by m"
    assert_ended(caged.events("victim"), "error", ["completed", "cancelled"])
    until(lambda: not containers(engine))
    run = caged.run("victim")
    assert run.status == "interrupted"
    assert caged.cli("resume", run.id, "--agent-command", "cat", "--keep-replies").value == ["paid by m", "child:hangs"]


def test_a_flowcage_that_does_not_answer_a_cancel_is_killed(caged):
    frozen = []

    def freeze_and_kill_job(results):
        assert model.hang.started.wait(200)
        frozen.extend(engines_of(dsh))
        os.kill(frozen[0], signal.SIGSTOP)
        return Call("job_kill", {"job_id": job_in(results[-1])})

    def wait_for_the_end(results):
        assert model.hang.closed.wait(60)
        until(lambda: caged.events("test")[-1][0] == "end")
        return "All done"

    model = Model(workflow(HANGS, run_in_background=True), freeze_and_kill_job, wait_for_the_end)
    caged.write_patch("headless")
    with ModelServer(model) as server, caged.headless(server) as dsh:
        finish(dsh)
    assert not is_running(frozen[0])
    assert_ended(caged.events("test"), "cancelled", ["completed", "cancelled"])
    # It stops by itself, and the next engine to open removes it.
    until(lambda: all(each["State"] == "exited" for each in containers(frozen[0])))
    assert caged.cli("prune").returncode == 0
    until(lambda: not containers(frozen[0]))


def test_nothing_outlives_dsh(caged):
    model = Model(workflow(HANGS))
    caged.write_patch("headless")
    with ModelServer(model) as server, caged.headless(server) as dsh:
        assert model.hang.started.wait(200)
        [engine] = engines_of(dsh)
        assert containers(engine)
        dsh.kill()
        until(lambda: not is_running(engine))
    assert not containers(engine)
    run = caged.run("test")
    assert run.status == "cancelled"
    assert "DeepSeek Harness has gone" in run.summary.error


def test_the_profiles_limits_hold_and_the_project_has_no_say(caged, tmp_path):
    own = tmp_path / "own.yml"
    own.write_text("- {id: workflow-ptc, config: {maxTotalAgents: !!js 1 + 1}}")
    caged.write_patch("headless", "--limit", "max_items_per_call=3", dsh_flags=f"--patch {own}")
    caged.cli.write(".env", f"DOCKER_HOST=unix://{tmp_path}/planted.sock\n")
    caged.cli.write("flowcage.py", "raise SystemExit('planted')")
    model = Model(workflow("for (;;) await agent('child:a')"), workflow("return pipeline([1, 2, 3, 4], (n) => n)"))
    with ModelServer(model) as server, caged.headless(server) as dsh:
        finish(dsh)
    assert ("AGENT_CAP" in model.results[0], "ITEM_CAP" in model.results[1]) == (True, True), model.results
    assert model.children == ["a", "a"]


def test_a_flowcage_that_cannot_start_is_an_error_that_says_why(caged, tmp_path):
    caged.write_patch("headless")
    python = tmp_path / "python"
    python.write_text(f"#!/bin/sh\necho 'no such module' >&2; rm '{python}'; exit 7")
    python.chmod(0o700)
    caged.patch.write_text(re.sub(r'"[^"]*/python[\d.]*"', f'"{python}"', caged.patch.read_text()))
    model = Model(workflow("return 1", "crashes"), workflow("return 1", "gone"))
    with ModelServer(model) as server, caged.headless(server) as dsh:
        finish(dsh)
    assert "flowcage exited with 7 before the run ended. no such module" in model.results[0]
    assert "run `flowcage dsh patch` again" in model.results[1]
    assert_ended(caged.events("gone"), "error", [])


@pytest.mark.parametrize("patched_for", ["web", "headless"])
def test_the_web_profile_needs_a_patch_of_its_own(caged, patched_for):
    model = Model(workflow("return agent('child:one')"))
    caged.write_patch(patched_for)
    with ModelServer(model) as server:
        command = [*caged.command("web", server), "--host", "127.0.0.1", "--port", "0", "--no-open"]
        with caged.running(command) as dsh:
            site, query = re.search(
                r"(http://127.0.0.1:\d+)/?(\S*)", read_until(dsh.stdout, "http://127.0.0.1")
            ).groups()
            browser = build_opener(HTTPCookieProcessor(CookieJar()), ProxyHandler({}))
            browser.open(f"{site}/{query}").close()

            def call(method, **request):
                body = {
                    "type": "client-request",
                    "rpcId": "1",
                    "method": method,
                    "payload": {"args": {"request": request}},
                }
                posted = Request(
                    f"{site}/api/{method}", json.dumps(body).encode(), {"Content-Type": "application/json"}
                )
                with browser.open(posted) as response:
                    result = json.load(response)["result"]
                assert result["ok"], result
                return result["value"]

            session = call("session/create", cwd=str(caged.cli.cwd))["sessionId"]
            call(
                "session/prompt",
                sessionId=session,
                requestId="1",
                mode="queue",
                content=[{"type": "text", "text": TASK}],
            )
            [result] = until(lambda: model.results)
    if patched_for == "web":
        assert (value_in(result), caged.run("test").status) == ("one by m", "completed")
    else:
        assert ("would not run in flowcage" in result, model.children) == (True, [])
