"""The MCP server in this process, with the real client."""

import asyncio
import json
from contextlib import asynccontextmanager, suppress

import httpx2
import pytest
from mcp import Client, MCPError
from mcp.client.streamable_http import streamable_http_client

from flowcage import WorkflowError
from flowcage.tool import RalphTool, WorkflowTool
from flowcage.tool.mcp import as_server
from flowcage.tool.mcp_transports import HttpListener
from tests.support.engines import until
from tests.support.tools import call

TOKEN = "dummy-token-0123456789"
BEARER = {"authorization": f"Bearer {TOKEN}"}
HELLO = {
    "jsonrpc": "2.0",
    "id": 1,
    "method": "initialize",
    "params": {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}},
}
both_protocols = pytest.mark.parametrize("mode", ["auto", "legacy"])


@asynccontextmanager
async def serving(*tools):
    listener = HttpListener("0", TOKEN)
    task = asyncio.create_task(listener.serve(as_server(*tools)))
    try:
        yield listener.url
    finally:
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task


@asynccontextmanager
async def connected(url, **options):
    async with (
        httpx2.AsyncClient(headers=BEARER, trust_env=False, timeout=60) as http,
        Client(streamable_http_client(url, http_client=http), **options) as client,
    ):
        yield client


async def status_of(url, **headers):
    async with httpx2.AsyncClient(trust_env=False) as http:
        accept = {"accept": "application/json, text/event-stream"}
        return (await http.post(url, json=HELLO, headers=accept | headers)).status_code


async def test_the_tools_and_their_policies_are_listed(stored_engine):
    workflow, ralph = WorkflowTool(stored_engine), RalphTool(stored_engine)
    async with serving(workflow, ralph) as url, connected(url) as client:
        listed = (await client.list_tools()).tools
        assert client.instructions == f"{workflow.usage_policy}\n\n{ralph.usage_policy}"
        assert len(client.instructions.encode()) <= 2048
        with pytest.raises(MCPError, match="there is no tool 'flow'; there are: workflow, "):
            await client.call_tool("flow", {})
    assert url.startswith("http://127.0.0.1:")
    assert [tool.name for tool in listed] == ["workflow", "workflow_result", "workflow_cancel", "ralph"]
    assert [tool.annotations.read_only_hint for tool in listed] == [False, True, False, False]
    assert (listed[0].description, listed[0].input_schema) == (workflow.description, workflow.input_schema)


@both_protocols
async def test_progress_rises_until_the_result(engine, children, mode):
    numbers = []

    async def on_progress(number, total, message):
        numbers.append(number)
        if "phase Scan; agents: 1 done, 0 failed, 1 running" in message:
            children.release.set()

    script = "phase('Scan'); await agent('a'); return agent('hold')"
    async with serving(WorkflowTool(engine)) as url, connected(url, mode=mode) as client:
        result = await client.call_tool("workflow", call(script), progress_callback=on_progress)
    assert result.structured_content["result"] == "echo:hold"
    assert numbers == sorted(set(numbers))


@both_protocols
async def test_a_cancelled_request_cancels_its_run(engine, children, mode):
    async with serving(WorkflowTool(engine)) as url, connected(url, mode=mode) as client:
        calling = asyncio.create_task(client.call_tool("workflow", call("return agent('hold')")))
        await children.holding.wait()
        calling.cancel()
        await children.stopped.wait()
        assert (await client.call_tool("workflow", call("return 1"))).structured_content["result"] == 1


async def test_values_that_the_protocol_cannot_carry_come_as_text(engine):
    async with serving(WorkflowTool(engine)) as url, connected(url) as client:
        half = await client.call_tool("workflow", call("return '😀'.slice(0, 1)"))
        deep = await client.call_tool("workflow", call("let v = 0; for (let i = 0; i < 200; i++) v = [v]; return v"))
        thrown = await client.call_tool("workflow", call("throw '😀'.slice(0, 1)"))
    assert json.loads(half.structured_content["resultText"]) == "\ud83d"
    assert deep.structured_content["resultText"].count("[") == 200
    assert thrown.is_error


async def test_a_foreign_origin_is_refused(engine):
    async with serving(WorkflowTool(engine)) as url:
        assert await status_of(url, origin="http://localhost:3000", **BEARER) == 200
        for origin in ("https://site.example", "http://localhost.site.example", "null"):
            assert await status_of(url, origin=origin, **BEARER) == 403


async def test_the_token_is_required(engine):
    async with serving(WorkflowTool(engine)) as url:
        assert await status_of(url) == 401
        for wrong in ("Bearer ", f"Bearer {TOKEN}x", f"Basic {TOKEN}", "Bearer é".encode()):
            assert await status_of(url, authorization=wrong.strip()) == 401
        assert await status_of(url, origin="https://site.example", **BEARER) == 403
        assert await status_of(url, host="proxy.example", **BEARER) == 200
        async with (
            httpx2.AsyncClient(headers=BEARER, trust_env=False) as http,
            Client(streamable_http_client(url, http_client=http)) as client,
        ):
            assert (await client.call_tool("workflow", call("return 1"))).structured_content["result"] == 1


@pytest.mark.parametrize(
    ("address", "token", "expected"),
    [
        ("0", None, "16 or more ASCII characters"),
        ("0", "short", "16 or more ASCII characters"),
        ("0", "", "16 or more ASCII characters"),
        ("localhost", TOKEN, "takes PORT or IP:PORT"),
        ("70000", TOKEN, "takes PORT or IP:PORT"),
    ],
)
def test_a_bad_address_or_token_is_refused_before_listening(address, token, expected):
    with pytest.raises(WorkflowError, match=expected):
        HttpListener(address, token)


async def test_a_port_in_use_is_named(engine):
    async with serving(WorkflowTool(engine)) as url:
        port = str(httpx2.URL(url).port)
        with pytest.raises(WorkflowError, match=f"cannot listen on {port}: Address already in use"):
            HttpListener(port, TOKEN)


async def test_a_client_that_vanishes_takes_its_foreground_run_with_it(stored_engine, children):
    async with serving(WorkflowTool(stored_engine)) as url, httpx2.AsyncClient(headers=BEARER, trust_env=False) as http:
        http.headers["accept"] = "application/json, text/event-stream"
        http.headers["mcp-session-id"] = (await http.post(url, json=HELLO)).headers["mcp-session-id"]
        await http.post(url, json={"jsonrpc": "2.0", "method": "notifications/initialized"})

        def calling(number, arguments):
            params = {"name": "workflow", "arguments": arguments}
            return {"jsonrpc": "2.0", "id": number, "method": "tools/call", "params": params}

        await http.post(url, json=calling(2, call("await agent('wait')", run_in_background=True)))
        async with http.stream("POST", url, json=calling(3, call("return agent('hold')"))):
            await children.holding.wait()
        await children.stopped.wait()
        await until(lambda: [run.status for run in stored_engine.store.page(1000)] == ["cancelled", "running"])
        assert '"result":1' in (await http.post(url, json=calling(4, call("return 1")))).text
