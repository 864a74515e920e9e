"""Calls with the same `thread` go on in one conversation. tests/resume/test_threads.py has those with files."""

import json

import pytest

from flowcage import CommandProvider, DryRunProvider, Engine, ProcessSandbox
from flowcage.testing.model_server import Call, Error, Hang, Reply
from tests.support.cli import Cli, read_until
from tests.support.engines import META, echo
from tests.support.memory_runner import MemorySandbox
from tests.support.model_children import APIS, COUNT, KEY
from tests.support.model_children import scripted as scripted

HEADER = "export const meta = {name: 'threads', description: 'A test'}\n"
THREE = "return [await agent('a', {thread: 't'}), await agent('b', {thread: 't'}), await agent('c', {thread: 't'})]"


def said(request, role):
    return [message["content"] for message in request.messages if message["role"] == role]


def recalls(request):
    """Answers with all the prompts that it has had."""
    prompts = said(request, "user")
    return Error(400, "no") if prompts[-1] == "fail" else "+".join(prompts)


@pytest.fixture
def run(tmp_path):
    async def run(provider, body, *, store=tmp_path / "runs.db", resume=None, **options):
        async with Engine({"p": provider}, sandbox=ProcessSandbox(warm=0), store=store, project=tmp_path) as engine:
            script, run.heard = HEADER + body, []
            engine.subscribe(run.heard.append)
            started = await (
                engine.resume(resume, script=script, **options) if resume else engine.start(script, **options)
            )
            run.id = started.id
            return await started.result()

    return run


@pytest.mark.parametrize("is_stored", [True, False])
async def test_calls_made_at_once_run_in_order_and_other_threads_stay_apart(run, scripted, is_stored):
    provider, _ = scripted(recalls)
    calls = [("a", "t"), ("x", "u"), ("b", "t"), ("alone", None), ("a", "t"), ("y", "u")]
    body = f"return parallel({json.dumps(calls)}.map(([p, thread]) => () => agent(p, thread ? {{thread}} : {{}})))"
    result = await run(provider, body, **{} if is_stored else {"store": None})
    assert (result.value, result.warnings) == (["a", "x", "a+b", "alone", "a+b+a", "x+y"], ())


async def test_a_call_that_waits_keeps_its_phase_and_cannot_change_the_child(run, scripted):
    provider, _ = scripted(recalls)
    body = """phase('one'); const calls = [agent('a', {thread: 't'}), agent('b', {thread: 't'})]
    phase('two'); await Promise.all(calls)
    await Promise.all([agent('c', {thread: 'u'}), agent('d', {thread: 'u', model: 'x'})])"""
    result = await run(provider, body)
    assert [event.phase for event in run.heard if event.type == "workflow/agent-start"] == ["one", "one", "two"]
    assert result.error_code == "INVALID_ARGUMENT"
    assert "'model' cannot change within the thread 'u', which began with none" in result.error


@pytest.mark.parametrize("model", APIS)
async def test_answers_by_schema_and_in_words_may_alternate(run, scripted, model):
    def handler(request):
        if "structured_output" not in request.tools:
            return "words"
        return Reply(calls=[Call("structured_output", {"n": len(request.tool_results)}), Call("late", {})])

    provider, server = scripted(handler, model=model)
    if model.startswith("anthropic"):
        provider, _ = scripted(handler, model=model, base_url=server.origin)
    schema = f"{{thread: 't', schema: {json.dumps(COUNT)}}}"
    body = f"return [await agent('a', {schema}), await agent('b', {{thread: 't'}}), await agent('c', {schema})]"
    assert (await run(provider, body)).value == [{"n": 0}, "words", {"n": 2}]
    in_words, last = server.requests[1:]
    # With no tools on offer, some servers refuse a conversation that has a call.
    assert (in_words.tool_results, '{\\"n\\":0}' in json.dumps(in_words.messages).replace(" ", "")) == ([], True)
    assert ("accepted" in last.tool_results[0], "not made" in last.tool_results[1]) == (True, True)


async def test_each_request_begins_with_the_last_so_that_the_vendors_cache_has_it(run, scripted, tmp_path):
    def handler(request):
        (tmp_path / "AGENTS.md").write_text(f"Rule {len(request.messages)}")
        return "fine"

    (tmp_path / "AGENTS.md").write_text("The first rule")
    _, server = scripted(handler)
    provider, _ = scripted(model="anthropic:claude-sonnet-4-6", base_url=server.origin, workspace=tmp_path)
    assert (await run(provider, THREE)).value == ["fine"] * 3
    assert ["The first rule" in request.system for request in server.requests] == [True] * 3
    assert all("cache_control" in json.dumps(request.body) for request in server.requests)
    assert [len(request.messages) for request in server.requests] == [1, 3, 5]


async def test_after_a_failure_it_goes_on_from_the_last_reply(run, scripted):
    provider, _ = scripted(recalls)
    result = await run(provider, THREE.replace("'b'", "'fail'"))
    assert result.value == ["a", None, "a+c"]
    assert any("thread 't' failed, so the thread goes on without" in warning for warning in result.warnings)


async def test_a_reply_serves_only_after_the_same_history(run, scripted):
    answers = iter(range(100))
    provider, server = scripted(lambda request: "/".join([*said(request, "assistant")[-1:], str(next(answers))]))
    assert (await run(provider, THREE)).value == ["0", "0/1", "0/1/2"]
    first = run.id
    assert (await run(provider, THREE, resume=first)).value == ["0", "0/1", "0/1/2"]
    assert (await run(provider, THREE, resume=first, redo=[2])).value == ["0", "0/3", "0/3/4"]
    assert (await run(provider, THREE.replace("'c'", "'d'"), resume=first)).value == ["0", "0/3", "0/3/5"]
    assert (await run(provider, THREE.replace("'a'", "'z'"), resume=first)).value == ["6", "6/7", "6/7/8"]
    assert len(server.requests) == 9


@pytest.mark.parametrize("reads_the_host", [False, True])
async def test_a_new_run_reuses_a_thread_and_goes_on_with_it(run, scripted, tmp_path, reads_the_host):
    provider, server = scripted(recalls, **{"workspace": tmp_path} if reads_the_host else {})
    await run(provider, THREE)
    result = await run(provider, THREE.replace("'c'", "'d'"), reuse=run.id)
    assert (result.value, len(server.requests)) == (["a", "a+b", "a+b+d"], 4)
    assert (await run(provider, THREE.replace("'c'", "'d'"), resume=run.id)).value == result.value
    assert len(server.requests) == 4


async def test_later_calls_keep_the_restrictions_of_the_first_even_if_that_failed(run, scripted, tmp_path):
    provider, server = scripted(recalls, workspace=tmp_path)
    await run(
        provider, "await agent('fail', {thread: 't', disallowedTools: ['Read']}); await agent('b', {thread: 't'})"
    )
    assert sorted(server.requests[-1].tools) == ["list_files", "search_files"]


async def test_each_use_of_a_nested_workflow_has_threads_of_its_own(run, scripted, tmp_path):
    (tmp_path / ".flowcage/workflows").mkdir(parents=True)
    inner = "await agent(args, {thread: 't'}); return agent('then', {thread: 't'})"
    (tmp_path / ".flowcage/workflows/inner.js").write_text(HEADER + inner)
    body = "await agent('outer', {thread: 't'}); return parallel(['a', 'b'].map(n => () => workflow('inner', n)))"
    assert (await run(scripted(recalls)[0], body)).value == ["a+then", "b+then"]


async def test_a_resume_in_another_order_keeps_the_threads_of_nested_workflows(run, scripted, tmp_path):
    (tmp_path / ".flowcage/workflows").mkdir(parents=True)
    (tmp_path / ".flowcage/workflows/inner.js").write_text(HEADER + "return agent(args, {thread: 't'})")
    provider, server = scripted(recalls)
    await run(provider, "return [await workflow('inner', 'a'), await workflow('inner', 'b')]")
    result = await run(provider, "return [await workflow('inner', 'b'), await workflow('inner', 'a')]", resume=run.id)
    assert (result.value, len(server.requests)) == (["b", "a"], 2)


async def test_a_call_that_used_all_its_turns_leaves_the_next_its_tools(run, scripted, tmp_path):
    provider, server = scripted(Call("list_files", {}), "a", "b", "c", workspace=tmp_path, max_turns=2)
    await run(provider, THREE)
    assert ["no turns left" in str(request.messages) for request in server.requests] == [False, True, False, False]


async def test_a_replay_among_other_calls_gives_the_same_random_numbers(run, scripted):
    provider, server = scripted(recalls)
    body = """const drawn = (options) => agent('same', options).then(reply => [reply.length, Math.random()])
    const row = async (options) => { const all = []; while (all.length < 8) all.push(await drawn(options)); return all }
    const together = () => Promise.all([1, 2, 3].map(() => drawn({thread: 'u'})))
    return parallel([() => row({thread: 't'}), () => row({}), together, together])"""
    first = await run(provider, body)
    assert ((await run(provider, body, resume=run.id)).value, len(server.requests)) == (first.value, 22)


async def test_a_runner_that_does_not_wait_its_turn_is_stopped():
    async def script(hooks):
        await hooks.all([hooks.agent(prompt, thread="t") for prompt in "ab"])

    async with Engine({"p": DryRunProvider()}, sandbox=(sandbox := MemorySandbox())) as engine:
        result = await engine.run(sandbox.script(script), meta=META, dialect="claude-code")
    assert (result.error_code, "before the last one was answered" in result.error) == ("PROTOCOL_VIOLATION", True)


async def test_a_key_in_the_conversation_is_not_stored(run, scripted, tmp_path):
    provider, server = scripted(f"the key is {KEY}", "b", "c")
    await run(provider, THREE)
    assert said(server.requests[-1], "assistant") == ["the key is [redacted]", "b"]
    assert not any(KEY.encode() in path.read_bytes() for path in tmp_path.glob("runs.db*") if path.is_file())


@pytest.mark.parametrize("kind", ["function", "command", "dry run of a command"])
async def test_a_provider_that_cannot_go_on_refuses_before_it_starts(run, kind):
    provider = {"function": echo, "command": CommandProvider("cat")}.get(kind)
    result = await run(provider or DryRunProvider(like=CommandProvider("cat")), THREE)
    assert (result.stop_reason, "'thread' needs a model or a coding agent" in result.error) == ("error", True)


async def test_a_dry_run_takes_threads(run, scripted):
    assert len((await run(DryRunProvider(like=scripted()[0]), THREE)).value) == 3


async def test_a_worktree_on_the_host_cannot_be_shared(run, scripted, tmp_path):
    provider, server = scripted(workspace=tmp_path)
    result = await run(provider, "await agent('a', {thread: 't', isolation: 'worktree'})")
    assert ("--workspace DIR --shell" in result.error, server.requests) == (True, [])


@pytest.mark.slow
def test_a_kill_costs_only_the_request_that_was_open(scripted, tmp_path):
    hang, cli = Hang(), Cli(tmp_path)
    _, server = scripted(lambda request: hang if len(server.requests) == 3 else recalls(request))
    script = cli.write("three.js", HEADER + "return parallel([...'abcd'].map(p => () => agent(p, {thread: 't'})))")
    with cli.start("run", script, "--model", "m", "--base-url", server.url, "--sandbox", "process") as host:
        run_id = read_until(host.stderr, "run ").split("run ")[1].partition(":")[0]
        assert hang.started.wait(60)
        host.kill()
    assert cli.spawn("resume", run_id).value == ["a", "a+b", "a+b+c", "a+b+c+d"]
    assert [said(request, "user")[-1] for request in server.requests] == [*"abccd"]
