"""The gateway, as any program with `model=` meets it."""

import json
import sys
import threading

import anyio
import pytest

from flowcage import CommandProvider, ModelProvider, Runs, WorkflowError
from flowcage.providers.gateway.quota import REQUESTS_AT_ONCE, REQUESTS_PER_MINUTE
from flowcage.testing.model_server import Call, Error, Raw, Reply, events_of, in_turn
from tests.support.billing import PRICES, Billing, limit_of
from tests.support.coding_agents import KEY, model_at
from tests.support.engines import until

PATHS = ["CHAT", "RESPONSES", "MESSAGES"]
ONE_REQUEST = (10 * 3 + 5 * 15) / 1e6


async def test_each_api_is_forwarded_with_the_key_and_metered(kind, bench, probe, server, project):
    bench.workspace = kind(project)
    result = await probe(
        "result = [post(path, stream=stream) for path in (CHAT, RESPONSES, MESSAGES) for stream in (False, True)]\n"
        "result.append(open('/proc/self/environ').read())",
        max_cost=5,
    )
    *answers, environment = result.value
    assert [(status, "o:hi" in body) for status, body in answers] == [(200, True)] * 6
    assert {request.key for request in server.requests} == {KEY}
    assert {limit_of(request) for request in server.requests} == {8192}
    assert KEY not in environment
    assert result.usage.cost == pytest.approx(6 * ONE_REQUEST)


async def test_a_command_on_the_host_gets_a_token_in_place_of_the_key(bench, probe, server, monkeypatch):
    monkeypatch.setenv("MY_KEY", KEY)
    bench.workspace, model = None, ModelProvider("m", base_url=server.url, api_key_env="MY_KEY", prices=PRICES)
    result = await probe("result = say('hi'), 'MY_KEY' in os.environ", model=model, max_cost=1)
    assert (result.value, result.usage.cost) == (["echo:hi", False], pytest.approx(ONE_REQUEST))


async def test_the_vendors_own_libraries_find_it(bench, server, project):
    code = (
        "import anthropic, openai; asked = dict(model='m', messages=[dict(role='user', content='hi')]);"
        "print(openai.OpenAI().responses.create(model='m', input=asked['messages']).output_text,"
        "''.join(piece.choices[0].delta.content or '' "
        "for piece in openai.OpenAI().chat.completions.create(**asked, stream=True)),"
        "anthropic.Anthropic().messages.create(**asked, max_tokens=50).content[0].text)"
    )
    bench.workspace = None
    result = await bench.run(CommandProvider([sys.executable, "-c", code], model=model_at(server)))
    assert (result.value, result.usage.cost) == ("echo:hi echo:hi echo:hi", pytest.approx(3 * ONE_REQUEST))


async def test_a_request_goes_as_it_is_but_for_the_limit_the_usage_and_the_tier(probe, server):
    fields = {"temperature": 0.3, "tools": [{"type": "function", "function": {"name": "f", "parameters": {}}}]}
    model = model_at(server, aliases={"fast": "small"}, extra_body={"user": "host"})
    result = await probe(
        f"result = post(model='fast', stream=True, max_tokens=77, service_tier='priority', **{fields},"
        "headers={'cookie': 'a', 'openai-organization': 'other'})",
        model=model,
    )
    [request] = server.requests
    added = {"stream_options": {"include_usage": True}, "user": "host", "max_tokens": 77, "model": "small"}
    assert request.body == {"messages": [{"role": "user", "content": "hi"}], "stream": True, **fields, **added}
    assert not request.headers.keys() & {"cookie", "openai-organization"}
    assert '"choices": []' not in result.value[1]
    assert "service_tier" in result.warnings[0]


@pytest.mark.parametrize("path", PATHS)
async def test_no_stream_is_buffered(path, probe, server):
    is_seen = threading.Event()

    def handler(request):
        def pieces():
            events = events_of(request, Reply("early late"))
            yield from events[:3]
            assert is_seen.wait(60)
            yield from events[3:]

        if request.prompt == "seen":
            is_seen.set()
            return "ok"
        return Raw(pieces(), content_type="text/event-stream")

    server.handler = handler
    result = await probe(
        f"response = start({path}, stream=True).getresponse()\n"
        "while b'early' not in response.readline(): pass\n"
        "say('seen'); result = b' late' in response.read()"
    )
    assert result.value is True


def user(*blocks):
    return [{"role": "user", "content": list(blocks)}]


REFUSED = [
    ("CHAT", {"model": "other"}, "has not configured the model"),
    ("CHAT", {"model": "m:online"}, "has not configured the model"),
    ("CHAT", {"n": 8}, "`n`"),
    ("CHAT", {"web_search_options": {}}, "`web_search_options`"),
    ("CHAT", {"plugins": [{"id": "web"}]}, "`plugins`"),
    ("CHAT", {"api_base": "http://127.0.0.1:1"}, "`api_base`"),
    ("CHAT", {"Max_Tokens": 10**6}, "`Max_Tokens`"),
    ("CHAT", {"max_tokens": -1}, "positive"),
    ("CHAT", {"messages": [7]}, "must be an object"),
    ("CHAT", {"messages": user({"type": "image_url", "image_url": {"url": "http://127.0.0.1:1/a"}})}, "address"),
    ("CHAT", {"messages": user({"type": "file", "file": {"file_id": "f"}})}, "`file`"),
    ("CHAT", {"messages": [{"role": "assistant", "audio": {"id": "a"}}]}, "`audio`"),
    ("RESPONSES", {"tools": [{"type": "web_search"}]}, "runs at the vendor"),
    ("RESPONSES", {"tools": [{"type": "namespace", "tools": [{"type": "mcp"}]}]}, "runs at the vendor"),
    ("RESPONSES", {"tools": [{"type": "shell", "environment": {"type": "container_auto"}}]}, "runs at the vendor"),
    ("RESPONSES", {"input": [{"type": "additional_tools", "tools": [{"type": "code_interpreter"}]}]}, "the vendor"),
    ("RESPONSES", {"previous_response_id": "r"}, "cannot be priced"),
    ("RESPONSES", {"conversation": "c"}, "cannot be priced"),
    ("RESPONSES", {"prompt": {"id": "p"}}, "cannot be priced"),
    ("RESPONSES", {"reasoning": {"mode": "pro"}}, "not bounded"),
    ("RESPONSES", {"prompt_cache_options": {"ttl": "12h"}}, "cannot be priced"),
    ("MESSAGES", {"messages": user({"type": "tool_addition", "tool": {"type": "tool_definition"}})}, "own `tools`"),
    ("RESPONSES", {"background": True}, "`background`"),
    ("RESPONSES", {"input": [{"id": "msg_1"}]}, "cannot be priced"),
    ("RESPONSES", {"input": [{"type": "reasoning", "id": "rs_1", "summary": []}]}, "cannot be priced"),
    ("RESPONSES", {"input": user({"type": "input_file", "file_url": "http://127.0.0.1:1/a"})}, "cannot be priced"),
    ("MESSAGES", {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "runs at the vendor"),
    ("MESSAGES", {"tools": [{"type": "code_execution_20250825", "input_schema": {}}]}, "runs at the vendor"),
    ("MESSAGES", {"mcp_servers": [{"url": "http://127.0.0.1:1"}]}, "`mcp_servers`"),
    ("MESSAGES", {"context_management": {"edits": [{"type": "compact_20260112"}]}}, "compaction"),
    (
        "MESSAGES",
        {"messages": user({"type": "tool_result", "content": [{"type": "image", "source": {"type": "url"}}]})},
        "address",
    ),
    ("'/v1/files'", {}, "serves only"),
    ("'/v1/responses/../files'", {}, "serves only"),
    ("CHAT", {"method": "DELETE"}, "serves only"),
    ("CHAT", {"token": "guess"}, "token"),
    ("CHAT", {"body": "{"}, "must be JSON"),
    ("CHAT", {"body": "[" * 5000}, "recursion limit"),
    ("CHAT", {"body": "x" * 70_000}, "max_value_bytes"),
]


async def test_what_could_cost_more_than_its_tokens_is_refused(probe, server):
    posts = ", ".join(f"post({path}, **{fields})" for path, fields, _ in REFUSED[:-1])
    code = f"result = [{posts}, post(body='x' * 70_000), post()]"
    *refusals, last = (await probe(code, limits={"max_value_bytes": 65_536})).value
    for (_, fields, words), (status, body) in zip(REFUSED, refusals, strict=True):
        assert (status // 100, words in body) == (4, True), (fields, body)
    assert (last[0], len(server.requests)) == (200, 1)


async def test_the_host_can_allow_a_field(probe, server):
    await probe("post(novel=1)", model=model_at(server, allow_fields=["novel"]))
    assert server.requests[0].body["novel"] == 1


async def test_a_token_ends_with_its_child_and_serves_no_other(bench, server, project):
    body = """
    const code = "result = os.environ['ANTHROPIC_BASE_URL'], os.environ['OPENAI_API_KEY']"
    const [url, token] = JSON.parse(await agent(code))
    const tries = [`token='${token}', url='${url}'`, `token='${token}'`, ''].map(how => `post(${how})[0]`)
    return JSON.parse(await agent(`result = ${tries}`))"""
    result = await bench.run(CommandProvider("python3 probe.py", model=model_at(server), cwd=project), body)
    assert (result.value, len(server.requests)) == ([0, 401, 200], 1)


async def test_a_childs_rate_is_bounded(probe, server):
    result = await probe(
        f"result = [post(model='none')[0] for _ in range({2 * REQUESTS_PER_MINUTE})]\n"
        "while post()[0] != 200: __import__('time').sleep(0.1)"
    )
    assert (set(result.value[:REQUESTS_PER_MINUTE]), set(result.value)) == ({400}, {400, 429})


async def test_a_child_has_only_so_many_requests_at_once(probe, server):
    together, open_now, most = threading.Barrier(REQUESTS_AT_ONCE), [], []

    def handler(request):
        open_now.append(1)
        together.wait(60)
        most.append(len(open_now))
        together.wait(60)
        open_now.pop()
        return "ok"

    server.handler = handler
    code = f"result = {{each.getresponse().status for each in [start() for _ in range({3 * REQUESTS_AT_ONCE})]}}.pop()"
    assert ((await probe(code)).value, max(most)) == (200, REQUESTS_AT_ONCE)


async def test_at_the_ceiling_a_request_is_held_and_never_cut_short(bench, server, project):
    server.handler = billing = Billing(lambda request: "more", output_tokens=1000)
    provider = CommandProvider("python3 probe.py", model=model_at(server), cwd=project)
    body = "await parallel([1, 2].map(n => () => agent(`while True: post(text='${n}', max_tokens=2000)`)))"
    result = await bench.run(provider, body, max_cost=0.25)
    assert (result.error_code, {limit_of(request) for request in server.requests}) == ("COST_LIMIT", {2000})
    assert result.usage.cost == pytest.approx(billing.dollars)
    assert 0.2 < billing.dollars <= 0.25


async def test_a_long_conversation_reserves_by_the_servers_count(probe, server):
    server.handler = Billing(lambda request: "more", output_tokens=1)
    code = """
messages = []
for _ in range(5):
    messages.append({'role': 'user', 'content': 'word ' * 8000})
    result = post(messages=messages, max_tokens=10)[0]"""
    # The last request has 200,000 bytes, which at a token each would need $0.60, with $0.30 spent.
    assert (await probe(code, max_cost=0.6)).value == 200


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("stream", [False, True])
async def test_the_gateways_own_limit_decides_no_result(path, stream, probe, server):
    # So long that a part of the stream has been passed on before its end comes.
    server.handler = in_turn(Reply("word " * 500_000, finish="length", usage=(10, 8192)), "all of it")
    code = f"result = [post({path}, stream={stream})]\nif not result[0][0]: result.append(post({path}, stream=True))"
    result = await probe(code, max_cost=5)
    assert ([status for status, _ in result.value], "f it" in result.value[-1][1]) == ([0] * stream + [200], True)
    assert [limit_of(request) for request in server.requests] == [8192, 32_768]
    assert result.usage.cost == pytest.approx(2 * ONE_REQUEST + (8192 - 5) * 15 / 1e6)


async def test_a_reply_is_read_to_its_end_after_the_agent_has_gone(probe, server):
    has_come, has_gone = threading.Event(), threading.Event()

    def handler(request):
        if request.prompt == "title":
            has_come.set()
            assert has_gone.wait(60)
        elif request.prompt == "wait":
            assert has_come.wait(60)
        else:
            has_gone.set()
        return "ok"

    server.handler = handler
    result = await probe(
        "title = start(text='title', stream=True); say('wait'); title.close(); say('gone')", max_cost=5
    )
    assert (result.usage.cost, result.lost_cost) == (pytest.approx(3 * ONE_REQUEST), 0)


async def test_a_rate_limit_is_waited_out_on_the_host(probe, server):
    server.handler = in_turn(Error(429, retry_after=0.01), "late")
    assert (await probe("result = say('hi')")).value == "late"


@pytest.mark.parametrize(
    ("error", "code"), [(Error(401, f"bad key {KEY}"), "PROVIDER_AUTH"), (Error(402), "QUOTA_EXHAUSTED")]
)
async def test_an_error_that_every_child_would_meet_stops_the_run(error, code, probe, server):
    server.handler = lambda request: error
    result = await probe("while True: post()")
    assert (result.error_code, len(server.requests), KEY in result.error) == (code, 1, False)


@pytest.mark.parametrize(
    ("answer", "asked", "kind", "words"),
    [
        (Error(400, f"no such option, {KEY}"), "", "error", "no such option"),
        (Error(400, "maximum context length"), "", "token_limit", "too long"),
        (Reply("half", finish="length"), "", "token_limit", "cut off"),
        (Reply("half", streamed="in part"), "stream=True", "error", "ended before"),
        ("unused", "token='from-dotenv'", "error", "this child's token"),
        ("unused", "'/v1/completions'", "error", "serves only"),
        ("unused", "model='gpt-4'", "error", "has not configured the model"),
    ],
)
async def test_an_agent_that_exits_with_0_after_an_error_has_failed(answer, asked, kind, words, probe, server):
    server.handler = lambda request: answer
    result = await probe(f"result = post({asked})", model=model_at(server, max_tokens=500))
    [failure] = result.failures
    assert (result.value, failure.kind, words in failure.reason) == (None, kind, True)
    assert KEY not in failure.reason + failure.raw_text


async def test_an_error_that_the_agent_mends_or_that_is_an_aside_is_no_failure(probe, server):
    server.handler = in_turn(Error(400, "maximum context length"), "short")
    result = await probe("post(); result = say('less'); post(model='for-commit-messages'); post(n=3)")
    assert (result.value, result.failures) == ("short", ())


async def test_a_server_that_lacks_the_api_is_named(probe, server):
    server.handler = lambda request: Error(404, "Not Found")
    assert "not found through Responses" in (await probe("post(RESPONSES)")).error


async def test_the_hosts_limits_are_shared_with_model_children(bench, server, project):
    open_now, most = [], []

    def handler(request):
        open_now.append(1)
        most.append(len(open_now))
        yield from events_of(request, Reply("ok"))[:-1]
        open_now.pop()
        yield "data: [DONE]\n\n"

    server.handler = lambda request: Raw(handler(request), content_type="text/event-stream")
    model = model_at(server, max_concurrent_requests=1)
    types = {"own": {"prompt": "", "provider": "model"}}
    providers = {
        "command": CommandProvider("python3 probe.py", model=model, cwd=project, agent_types=types),
        "model": model,
    }
    body = """await parallel([0, 1, 2, 3, 4, 5].map(n => () =>
        n % 2 ? agent(`${n}`, {agentType: 'own'}) : agent(`for _ in range(10): post(stream=True) # ${n}`)))"""
    assert ((await bench.run(providers, body)).failures, len(most), max(most)) == ((), 33, 1)


@pytest.mark.parametrize("path", PATHS)
async def test_its_requests_become_the_childs_transcript(path, bench, probe, server):
    server.handler = in_turn(Reply("Looking.", [Call("look", {"at": "a"}, id="c1")]), "Found.")
    results = {
        "CHAT": {"messages": [{"role": "tool", "tool_call_id": "c1", "content": "seen"}]},
        "RESPONSES": {"input": [{"type": "function_call_output", "call_id": "c1", "output": "seen"}]},
        "MESSAGES": {"messages": user({"type": "tool_result", "tool_use_id": "c1", "content": "seen"})},
    }
    await probe(f"post({path}, stream=True); post({path}, **{results[path]})")
    turns = await Runs(bench.store).transcript(bench.run_id, 1)
    assert [(turn.kind, turn.tool, turn.text) for turn in turns[1:]] == [
        ("reply", None, "Looking."),
        ("tool_call", "look", '{"at": "a"}'),
        ("tool_result", "look", "seen"),
        ("reply", None, "Found."),
    ]
    assert turns[1].usage.cost == pytest.approx(ONE_REQUEST)


async def test_a_command_that_starts_again_is_not_charged_for_the_same_requests(bench, server, project):
    server.handler = billing = Billing(lambda request: f"reply {len(server.requests)}", output_tokens=1000)
    code = "for n in range(6): print(say(str(n)), file=open('log.txt', 'a'))"
    provider = CommandProvider("python3 probe.py", model=model_at(server, max_tokens=1000), cwd=project)
    first = await bench.run(
        provider, f"await agent({json.dumps(code)}); return (await sh('cat log.txt')).stdout", max_cost=0.05
    )
    assert (first.error_code, len(server.requests)) == ("COST_LIMIT", 3)
    second = await bench.resume(provider, max_cost=1)
    assert second.value == "".join(f"reply {n}\n" for n in range(1, 7))
    assert first.usage.cost + second.usage.cost == pytest.approx(billing.dollars)


async def test_command_timeout_ms_does_not_end_an_agent(bench, bubblewrap, probe, project):
    bench.workspace = bubblewrap(project, command_timeout_ms=1)
    assert (await probe("result = say('hi')")).value == "echo:hi"


async def test_it_is_reached_though_the_loopback_goes_through_the_proxy(bench, bubblewrap, probe, project):
    bench.workspace = bubblewrap(project, allow_hosts=["127.0.0.1:9"])
    code = """
import urllib.request
asked = urllib.request.Request(os.environ['OPENAI_BASE_URL'] + '/chat/completions', json.dumps(body_for(CHAT)).encode())
asked.add_header('authorization', 'Bearer ' + os.environ['OPENAI_API_KEY'])
result = os.environ['no_proxy'], urllib.request.urlopen(asked).status"""
    assert (await probe(code)).value == ["", 200]


async def test_it_comes_back_after_a_command_kills_the_relay(probe):
    code = """
for pid in filter(str.isdigit, os.listdir('/proc')):
    if open(f'/proc/{pid}/comm').read() == 'deno\\n': os.kill(int(pid), 9); killed = True
while post()[0] != 200: pass
result = killed"""
    assert (await probe(code)).value is True


async def test_children_wait_for_memory_and_are_not_killed_for_it(bench, bubblewrap, server, project):
    bench.workspace = bubblewrap(project, memory_mb=1024, toolchains=False)
    code = "held = b'x' * (250 << 20); result = say('${n}'); __import__('time').sleep(0.3)"
    body = f"return await parallel([0, 1, 2, 3, 4, 5].map(n => () => agent(`{code}`)))"
    result = await bench.run(CommandProvider("python3 probe.py", model=model_at(server), cwd=project), body)
    assert result.value == [f'"echo:{n}"' for n in range(6)]


async def test_a_program_that_is_not_in_the_workspace_is_named(bench, server):
    result = await bench.run(CommandProvider("no-such-agent", model=model_at(server), workspace_only=True))
    assert "no-such-agent cannot run inside the workspace" in result.error


@pytest.mark.parametrize(
    ("spec", "key"), [("anthropic:claude-opus-5", "sk-ant-oat01-dummy"), ("openai:gpt-5.5", "eyJdummy")]
)
def test_a_subscriptions_login_is_refused(spec, key, monkeypatch):
    for variable in ("OPENAI_BASE_URL", "ANTHROPIC_BASE_URL"):
        monkeypatch.delenv(variable, raising=False)
    with pytest.raises(WorkflowError, match="subscription's login"):
        CommandProvider("cat", model=ModelProvider(spec, api_key=key))


async def test_a_request_that_the_agent_has_given_up_cannot_fail_it(probe, server):
    has_come, has_gone = threading.Event(), threading.Event()

    def handler(request):
        if request.prompt == "title":
            has_come.set()
            assert has_gone.wait(60)
            return Error(400, "too late")
        assert has_come.wait(60)
        return "ok" if request.prompt == "wait" else has_gone.set() or "fine"

    server.handler = handler
    result = await probe("title = start(text='title'); say('wait'); title.close(); result = say('gone')")
    assert result.value == "fine"


async def test_a_stored_reply_that_ended_badly_fails_its_agent_again(bench, probe, server):
    server.handler = in_turn(Reply("half an ans", finish="content_filter"))
    model = model_at(server)
    provider = CommandProvider("python3 probe.py", model=model, cwd=bench.workspace.folder)
    code = "result = say('hi')\nwhile 'quick' not in os.environ: __import__('time').sleep(1)"
    async with bench.engine(provider) as engine:
        run = await engine.start(f"{bench.header}return await agent({json.dumps(code)})")
        bench.run_id = run.id
        await until(lambda: server.requests)
        while len(await engine.runs().transcript(run.id, 1)) < 2:
            await anyio.sleep(0.02)
        run.cancel()
    bench.workspace = bench.workspace.model_copy(update={"env": {"quick": "1"}})
    result = await bench.resume(provider)
    assert (result.value, result.failures[0].kind, len(server.requests)) == (None, "refusal", 1)


async def test_a_silent_tool_becomes_a_stall_after_command_timeout_ms(bench, bubblewrap, project, probe, server):
    bench.workspace, server.handler = bubblewrap(project, command_timeout_ms=100), lambda request: Call("wait")
    result = await probe("post(); __import__('time').sleep(100)", limits={"agent_stall_ms": 2000})
    assert (result.failures[0].kind, len(server.requests)) == ("timeout", 1)


async def test_a_document_in_a_result_gives_way_to_a_note(probe, server):
    document = {"type": "document", "source": {"type": "base64", "data": "JVBERi0="}}
    result = await probe(f"post(MESSAGES, messages={user({'type': 'tool_result', 'content': [document]})})")
    assert (result.failures, "cannot be sent" in server.requests[0].tool_results[0]) == ((), True)


async def test_a_last_event_whose_blank_line_is_late_is_ended(probe, server):
    over = threading.Event()

    def pieces(request):
        yield "".join(events_of(request, Reply("ok")))[:-1]
        over.wait(60)

    server.handler = lambda request: Raw(pieces(request), content_type="text/event-stream")
    result = await probe("result = post(RESPONSES, stream=True)[1][-3:]")
    over.set()
    assert result.value == "}\n\n"


async def test_a_call_in_a_stream_that_broke_off_is_in_the_transcript(bench, probe, server):
    def broken(request):
        return Raw(iter(events_of(request, Reply(calls=[Call("look")]))[:-1]), content_type="text/event-stream")

    server.handler = broken
    await probe("post(RESPONSES, stream=True)")
    turns = await Runs(bench.store).transcript(bench.run_id, 1)
    assert [(turn.kind, turn.failed) for turn in turns[1:]] == [("reply", True), ("tool_call", False)]
