"""What the server refuses, and what a tenant may see."""

import asyncio
import re
import socket
from contextlib import AsyncExitStack, asynccontextmanager

import httpx2
import pytest
from fastapi import FastAPI, HTTPException

from flowcage import AgentFailed, Scope, Turn, WorkflowError
from flowcage.server import api, create_app
from flowcage.server.pages import routes
from tests.support.engines import META, echo, until
from tests.support.served import TOKEN, Served

ROUTERS = (api.short_routes, api.long_routes, api.answer_routes, routes.router)
ROUTES = [(min(route.methods), route.path) for each in ROUTERS for route in each.routes]


def of_run(path, run_id):
    return path.format(run_id=run_id, seq=1, question_id="q")


@pytest.fixture
async def idle(tmp_path):
    async with Served(tmp_path, works=False, app={"hosts": ["Runs.example"], "max_cost": 2}) as served:
        yield served


async def test_every_route_needs_the_token_and_the_right_host_and_origin(idle):
    run_id = await idle.submit("return 1")
    wrong = [
        ({"authorization": ""}, 401),
        ({"authorization": f"Bearer {TOKEN}x"}, 401),
        ({"host": "other.example"}, 403),
        ({"host": "localhost.other.example"}, 403),
        ({"origin": "http://127.0.0.1:1"}, 403),
        ({"origin": "null"}, 403),
    ]
    for method, path in ROUTES:
        for headers, status in wrong:
            reply = await idle.api.request(method, idle.url + of_run(path, run_id), headers=headers)
            assert (reply.status_code, run_id in reply.text) == (status, False), (path, headers)
    record = await idle.runs.get(run_id)
    assert (record.status, record.paused) == ("queued", False)
    behind_a_proxy = {"host": "runs.example", "origin": "https://runs.example"}
    assert (await idle.api.post(f"/runs/{run_id}/pause", headers=behind_a_proxy)).status_code == 204
    page = await idle.api.get(idle.url, headers={"authorization": ""})
    assert page.status_code == 200
    assert not re.search(r"unsafe|\*|http|data:", page.headers["content-security-policy"])


async def test_a_request_chooses_no_command_path_or_higher_limit(idle):
    for extra, cause in [
        ({"filename": "../x.js"}, "filename: Extra inputs"),
        ({"agent_command": "cat"}, "agent_command: Extra inputs"),
        ({"limits": {"memory_mb": 4096}}, "limits: Extra inputs"),
        ({"scope": "other"}, "scope: Extra inputs"),
        ({"max_total_agents": 1001}, "own limit of 1000"),
        ({"max_cost": 2.5}, "own ceiling of 2"),
    ]:
        reply = await idle.api.post("/runs", json={"script": "return 1", **extra})
        assert (reply.status_code, cause in reply.json()["message"]) == (400, True), reply.text
    assert len(await idle.runs.list()) == 0
    for extra, ceiling in [({}, 2), ({"max_cost": None}, 2), ({"max_cost": 1}, 1)]:
        reply = await idle.api.post("/runs", json={"script": "return 1", **extra})
        assert idle.runs.store.plan(reply.json()["id"]).max_cost == ceiling


async def test_odd_and_large_bodies(idle):
    async def endless():
        for _ in range(9):
            yield b" " * 2**20

    for content, status in [
        (endless(), 413),
        (b"[" * 100_000, 413),
        (b'{"script": "", "args": [' + b"0," * 600_000 + b"0]}", 413),
        (b'{"script": "' + b"x" * 3_000_000 + b'"}', 413),
        (b'{"script": "", "args": NaN}', 400),
        (b'{"script": "", "max_cost": 1e999}', 400),
        (b'{"script": "", "\\ud800": 1}', 400),
        (b'{"script": "", "meta": {"name": "\\ud800", "description": "d"}}', 400),
        (b'{"script": "\\ud800", "args": {"\\udfff": 1}}', 202),
        (b"\xff", 400),
    ]:
        reply = await idle.api.post("/runs", content=content, headers={"content-type": "application/json"})
        assert reply.status_code == status, reply.text
    as_a_form = await idle.api.post("/runs", content=b'{"script": ""}', headers={"content-type": "text/plain"})
    assert "Content-Type: application/json" in as_a_form.json()["message"]


@asynccontextmanager
async def stalled(served, request_line, more=""):
    """A client that sends this much, and reads nothing."""
    with socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        client.connect(("127.0.0.1", served.api.base_url.port))
        client.sendall(
            f"{request_line} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {TOKEN}\r\n{more}\r\n".encode()
        )
        client.setblocking(False)
        yield client


async def test_stalled_and_vanished_clients_hold_up_no_run_and_are_bounded(served):
    served.app.state.service.bounds.streams_per_scope = 2
    script = "await ask('Go?'); for (let n = 0; n < 7; n++) log('é'.repeat(5e5)); await ask('On?'); return 1"
    run_id, streams = await served.submit(script), served.app.state.service.streams
    question = (await served.event(run_id, "question")).question
    async with AsyncExitStack() as clients:
        for _ in range(2):
            await clients.enter_async_context(stalled(served, f"GET /api/runs/{run_id}/stream"))
        for _ in range(50):
            await clients.enter_async_context(stalled(served, "POST /api/runs", "Content-Length: 9\r\n"))
        await until(lambda: streams.total() == 2)
        assert (await served.api.get(f"/runs/{run_id}/stream")).status_code == 429
        await served.runs.answer(run_id, question.id, "yes")
        asked = await until(lambda: [each for each in served.runs.store.get(run_id).questions if each.text == "On?"])
        answered = await served.api.post(f"/runs/{run_id}/questions/{asked[0].id}/answer", json={"answer": "yes"})
        assert answered.status_code == 204
        assert (await served.runs.wait(run_id)).value == 1
    await until(lambda: not streams)


async def test_a_client_that_stalls_is_given_up(idle):
    idle.app.state.service.bounds.patience_seconds = 0.05
    async with stalled(idle, "POST /api/runs", "Content-Length: 9\r\n") as client:
        assert b" 408 " in await asyncio.get_running_loop().sock_recv(client, 100)
    run_id, begun = await idle.submit("return 1"), []

    async def send_nothing(message):
        begun.append(message["status"])
        await asyncio.Event().wait()

    hello = asyncio.Queue()
    hello.put_nowait({"type": "http.request"})
    headers = [(b"host", b"localhost"), (b"authorization", f"Bearer {TOKEN}".encode())]
    request = {"type": "http", "method": "GET", "path": f"/api/runs/{run_id}/stream", "query_string": b""}
    await idle.app(request | {"headers": headers}, hello.get, send_nothing)
    assert (begun, idle.app.state.service.streams) == ([200], {})


async def test_mounted_it_keeps_each_tenant_to_its_own_runs(each_backend, tmp_path):
    async def fails(request):
        request.warn("the proxy at host-secret is slow")
        request.report.activity("asking host-secret")
        await request.transcript.add(Turn(kind="start", text="You work at host-secret."))
        await request.transcript.add(Turn(kind="tool_result", tool="sql", text="host-secret refused", failed=True))
        raise AgentFailed("host-secret said no") if request.prompt == "a" else OSError("host-secret is down")

    async def scope_of(name):
        return Scope({"model": providers[name]})

    def tenant(request):
        if request.cookies.get("who") == "banned":
            raise HTTPException(402, "pay first")
        return request.cookies.get("who")

    providers, outer = {"acme": fails, "other": echo}, FastAPI()
    async with Served(tmp_path, scopes=scope_of) as served:
        outer.mount("/flows", create_app(served.engine, scope=tenant))
        outer.mount("/staff", create_app(served.engine, scope=tenant, show_host_details=True))
        client = httpx2.AsyncClient(transport=httpx2.ASGITransport(outer), base_url="http://localhost")

        async def ask(who, method, path, prefix="/flows", **options):
            return await client.request(method, prefix + path, headers={"cookie": f"who={who}"}, **options)

        body = {"script": "await agent('a'); return await agent('b')", "meta": META}
        run_id = (await ask("acme", "POST", "/api/runs", json=body)).json()["id"]
        assert (await served.runs.wait(run_id)).error_code == "AGENT_RESULT"
        for method, path in ROUTES:
            of_other = await ask("other", method, of_run(path, run_id), json={"answer": 1} if "{q" in path else None)
            assert of_other.status_code == 404 if "run_id" in path else run_id not in of_other.text, path
            if method == "GET":
                own = await ask("acme", method, of_run(path, run_id))
                assert own.status_code == 200 or "no private workspace" in own.text
                assert "host-secret" not in own.text, path
        assert "host-secret" in (await ask("acme", "GET", f"/view/runs/{run_id}", "/staff")).text
        assert "host-secret refused" in (await ask("acme", "GET", f"/view/runs/{run_id}/children/1", "/staff")).text
        strangers = [await ask(who, "GET", "/api/runs") for who in ("", "banned")]
        assert [each.status_code for each in strangers] == [401, 402]
        assert (await ask("", "GET", "/page.js")).status_code == 200

        providers["acme"] = echo
        assert (await ask("acme", "POST", f"/api/runs/{run_id}/resume")).status_code == 204
        assert (await ask("acme", "GET", f"/api/runs/{run_id}/result?wait=60")).json()["value"] == "b"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "anybody could"),
        ({"token": "short"}, "16 or more"),
        ({"scope": "acme"}, "must be a function"),
        ({"token": TOKEN, "hosts": ["*"]}, "no scheme, port or wildcard"),
        ({"token": TOKEN, "hosts": "a.example"}, "is a list"),
        ({"token": TOKEN, "max_cost": 0}, "positive number"),
    ],
)
def test_an_app_that_would_be_open_is_not_made(tmp_path, options, cause):
    with pytest.raises(WorkflowError, match=cause):
        create_app(tmp_path / "runs.db", **options)
