"""`flowcage mcp` as a real process."""

import asyncio
import json
import re
import signal
import subprocess
import sys
from contextlib import contextmanager

import httpx2
import pytest
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

from flowcage.store.run_store import RunStore
from flowcage.testing.model_server import Hang, ModelServer
from tests.support.cli import read_until
from tests.support.tools import FLOWCAGE, call, clean_environment, stdio_server

pytestmark = pytest.mark.slow
PROCESS = ("--sandbox", "process")
HELLO = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}


@contextmanager
def started(home, *flags, **variables):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [FLOWCAGE, "mcp", *map(str, flags)]
    with subprocess.Popen(command, cwd=home, env=clean_environment(home, **variables), text=True, **pipes) as server:
        try:
            yield server
        finally:
            server.kill()


def send(server, method, params, **number):
    print(json.dumps({"jsonrpc": "2.0", "method": method, "params": params, **number}), file=server.stdin, flush=True)


def greet(server):
    send(server, "initialize", HELLO, id=0)
    assert json.loads(server.stdout.readline())["result"]["serverInfo"]["name"] == "flowcage"
    send(server, "notifications/initialized", {})


def default_store(home):
    [path] = home.rglob("runs.db")
    return RunStore(path)


@contextmanager
def held_in_background(home):
    """A server whose background run has one agent finished and one waiting for its model."""
    hang = Hang()
    script = "log('noise'); return [await agent('a', { model: 'opus' }), await agent('hold')]"
    with ModelServer(lambda request: hang if request.prompt == "hold" else "first") as model:
        with started(home, *PROCESS, "--model", "m", "--base-url", model.url) as server:
            greet(server)
            send(server, "tools/call", {"name": "workflow", "arguments": call(script, run_in_background=True)}, id=1)
            run_id = json.loads(server.stdout.readline())["result"]["structuredContent"]["runId"]
            hang.started.wait()
            yield server, run_id, model
        hang.closed.wait()


@pytest.mark.parametrize(("stop", "exit_code"), [(None, 0), (signal.SIGTERM, -15)], ids=["stdin closes", "SIGTERM"])
def test_stopping_the_server_cancels_its_background_run_and_stdout_stays_clean(tmp_path, stop, exit_code):
    with held_in_background(tmp_path) as (server, run_id, _):
        if stop:
            server.send_signal(stop)
        else:
            server.stdin.close()
        assert (server.wait(), server.stdout.read()) == (exit_code, "")
        assert "has no alias" in server.stderr.read()
    assert default_store(tmp_path).get(run_id).status == "cancelled"


async def test_the_run_of_a_killed_server_is_resumed_by_the_next_one_in_its_folder(tmp_path):
    (tmp_path / "other").mkdir()
    with held_in_background(tmp_path) as (server, run_id, model):
        server.kill()
        server.wait()
        flags = (*PROCESS, "--agent-command", "cat", "--store", default_store(tmp_path).path)
        async with Client(stdio_server(tmp_path / "other", *flags)) as client:
            hidden = await client.call_tool("workflow_result", {"runId": run_id})
        async with Client(stdio_server(tmp_path, *flags)) as client:
            found = await client.call_tool("workflow_result", {"runId": run_id})
            stopped = await client.call_tool("workflow_cancel", {"runId": run_id})
            refused = await client.call_tool("workflow", {"resumeFromRunId": run_id})
        model.handler = lambda request: "second"
        async with Client(stdio_server(tmp_path, *PROCESS, "--model", "m", "--base-url", model.url)) as client:
            resumed = await client.call_tool("workflow", {"resumeFromRunId": run_id})
    assert hidden.structured_content["errorCode"] == "RUN_NOT_FOUND"
    assert (found.is_error, found.structured_content["status"]) == (True, "interrupted")
    assert "resumeFromRunId" in found.content[0].text
    assert "has no alias" in found.content[0].text
    assert stopped.structured_content["status"] == "cancelled"
    assert "began with the model m" in refused.content[0].text
    assert resumed.structured_content["result"] == ["first", "second"]


def test_a_client_that_vanishes_in_mid_call_ends_the_server_quietly(tmp_path):
    with started(tmp_path, *PROCESS, "--agent-command", "sleep 600") as server:
        greet(server)
        params = {"name": "workflow", "arguments": call("await agent('a')"), "_meta": {"progressToken": 1}}
        send(server, "tools/call", params, id=1)
        next(line for line in server.stdout if "1 running" in line)
        server.stdout.close()
        server.stdin.close()
        assert (server.wait(), server.stderr.read()) == (0, "serving MCP on stdio\n")
    assert [run.status for run in default_store(tmp_path).page(1000)] == ["cancelled"]


async def test_progress_and_cancellation_over_stdio(tmp_path):
    running = asyncio.Event()

    async def on_progress(number, total, message):
        if "1 running" in message:
            running.set()

    async with Client(stdio_server(tmp_path, *PROCESS, "--agent-command", "sleep 600")) as client:
        held = call("await agent('a')")
        calling = asyncio.create_task(client.call_tool("workflow", held, progress_callback=on_progress))
        await running.wait()
        calling.cancel()
        [run] = default_store(tmp_path).page(1000)
        found = await client.call_tool("workflow_result", {"runId": run.id})
    assert found.structured_content["status"] == "cancelled"


async def test_the_flags_shape_the_tools(tmp_path):
    flags = ("--dry-run", "--dialect", "claude-code", "--ralph", "--budget", 900, "--max-result-chars", 700)
    async with Client(stdio_server(tmp_path, *PROCESS, *flags, "--max-total-agents", 12)) as client:
        workflow, ralph = (await client.list_tools()).tools
    for fact in ("dry run", "export const meta", "900 output tokens", "first 700 characters", "12 agent() calls"):
        assert fact in workflow.description
    assert list(workflow.input_schema["properties"]) == ["script", "args"]
    assert ralph.input_schema["properties"]["maxRounds"]["maximum"] == 12


async def test_without_a_daemon_nothing_runs(tmp_path):
    server = stdio_server(tmp_path, "--agent-command", "cat", DOCKER_HOST=f"unix://{tmp_path}/no-daemon.sock")
    async with Client(server) as client:
        result = await client.call_tool("workflow", call("return 1"))
    assert (result.is_error, result.structured_content["errorCode"]) == (True, "SANDBOX_UNAVAILABLE")


async def test_http_takes_its_token_from_the_environment_and_keeps_it_from_children(tmp_path):
    token = "dummy-token-0123456789"
    with started(tmp_path, *PROCESS, "--agent-command", "env", "--http", 0, FLOWCAGE_MCP_TOKEN=token) as server:
        url = server.stderr.readline().split()[-1]
        async with httpx2.AsyncClient(trust_env=False) as http:
            assert (await http.post(url, json={})).status_code == 401
            http.headers["authorization"] = f"Bearer {token}"
            async with Client(streamable_http_client(url, http_client=http)) as client:
                result = await client.call_tool("workflow", call("return agent('a')"))
        server.send_signal(signal.SIGINT)
        assert (server.wait(), server.stdout.read(), server.stderr.read()) == (-signal.SIGINT, "", "")
    assert url.startswith("http://127.0.0.1:")
    assert f"HOME={tmp_path}" in result.structured_content["result"]
    assert token not in result.structured_content["result"]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (("--dry-run", "--sandbox", "auto"), "never falls back"),
        (("--model", "m", "--base-url", "http://127.0.0.1:9", "--workspace", "/"), "your whole home folder"),
    ],
)
def test_a_server_that_must_not_start_says_why(tmp_path, flags, expected):
    with started(tmp_path, *flags) as server:
        out, error = server.communicate()
    assert (server.returncode, out) == (2, "")
    assert expected in error


def test_a_missing_extra_says_what_to_install(tmp_path):
    without_mcp = "import sys; sys.modules['mcp'] = None; from flowcage.cli import main; main()"
    command = [sys.executable, "-c", without_mcp, "mcp", "--dry-run"]
    finished = subprocess.run(command, env=clean_environment(tmp_path), cwd=tmp_path, capture_output=True, text=True)
    assert finished.returncode == 2
    assert "pip install 'flowcage[mcp]'" in finished.stderr


def test_http_makes_a_token_if_it_is_given_none(tmp_path):
    with started(tmp_path, *PROCESS, "--dry-run", "--http", 0) as server:
        said = read_until(server.stderr, "serving MCP")
        url, bearer = re.search(r"http://\S+", said)[0], re.search(r"Bearer \S{32,}", said)[0]
        with httpx2.Client(trust_env=False) as http:
            statuses = [http.post(url, json={}, headers=given).status_code for given in ({}, {"authorization": bearer})]
    assert statuses == [401, 400]


def test_a_priced_model_gets_a_ceiling_and_the_tool_says_so(tmp_path):
    with started(tmp_path, *PROCESS, "--model", "deepseek:deepseek-chat", DEEPSEEK_API_KEY="sk-dummy-0123") as server:
        assert "at most $10" in read_until(server.stderr, "serving MCP")
        greet(server)
        send(server, "tools/list", {}, id=1)
        assert "$10" in server.stdout.readline()
