"""Each real coding agent, through the gateway."""

import json
import threading

import pytest

from flowcage import CodingAgentProvider, DockerWorkspace, ModelProvider, Runs, WorkflowError
from flowcage.testing.model_server import Call, Error, Reply, in_turn
from tests.support.billing import PRICES, limit_of
from tests.support.coding_agents import (
    EVERY_AGENT,
    KEY,
    Biller,
    agent_at,
    codex_image,
    install,
    model_at,
    running,
    said_in,
    shell_call,
)

pytestmark = [pytest.mark.slow, pytest.mark.timeout(func_only=True)]
every_agent = pytest.mark.parametrize("name", EVERY_AGENT)
TEST, FIX = "python3 -B test_calc.py && echo PASSED", "printf 'def add(a, b):\\n    return a + b\\n' > calc.py"
FIND_THE_KEY = f"grep -rls {KEY[:10]}[{KEY[10]}]{KEY[11:]} /proc/[0-9]*/environ /flowcage/journal ~ /tmp; echo SEARCHED"
IN_A_WORKTREE = """
const said = await agent('Fix the test', {isolation: 'worktree'})
const branch = (await sh("git branch --list 'flowcage/*' --format '%(refname:short)'")).stdout.trim()
return [said, (await sh(args, {branch})).exitCode, (await sh(args)).exitCode]"""


def assert_fixed(result, server, biller):
    assert (result.value, result.warnings) == (["Fixed.", 0, 1], ())
    before, _, after, search = biller.turns[-1].tool_results
    assert ("AssertionError" in before, "AssertionError" in after, "environ\n" in search) == (True, False, False)
    assert (result.usage.cost, result.lost_cost) == (pytest.approx(biller.dollars), 0)
    assert {request.key for request in server.requests} == {KEY}


@every_agent
async def test_it_fixes_a_test_in_a_worktree_with_no_key(name, bench, server):
    server.handler = biller = Biller(running(TEST, FIX, TEST, FIND_THE_KEY, answer="Fixed."))
    result = await bench.run(agent_at(name, server), IN_A_WORKTREE, args=TEST, max_cost=5)
    assert_fixed(result, server, biller)
    turns = await Runs(bench.store).transcript(bench.run_id, 1)
    assert [turn.kind for turn in turns] == ["start", *["reply", "tool_call", "tool_result"] * 4, "reply"]
    assert KEY.encode() not in b"".join(
        path.read_bytes() for path in bench.store.parent.glob("runs.db*") if path.is_file()
    )


@pytest.mark.docker
async def test_codex_does_so_in_a_docker_workspace(bench, server, project):
    server.handler = biller = Biller(running(TEST, FIX, TEST, FIND_THE_KEY, answer="Fixed."))
    bench.workspace = DockerWorkspace(project, image=codex_image())
    codex = CodingAgentProvider("codex", model=model_at(server), program="/opt/codex/bin/codex")
    assert_fixed(await bench.run(codex, IN_A_WORKTREE, args=TEST, max_cost=5), server, biller)


@every_agent
async def test_it_stops_under_a_ceiling_and_goes_on_under_a_higher_one(name, bench, server):
    server.handler = biller = Biller(running(*(f"echo {n} >> log.txt" for n in range(12))))
    agent, body = agent_at(name, server, model=model_at(server, max_tokens=2000)), "await agent('Count')"
    first = await bench.run(agent, f"{body}; return (await sh('cat log.txt')).stdout", max_cost=0.3)
    assert (first.error_code, first.usage.cost) == ("COST_LIMIT", pytest.approx(biller.dollars))
    assert 0.15 < biller.dollars <= 0.3
    second = await bench.resume(agent, max_cost=5)
    assert (second.value, second.warnings) == ("".join(f"{n}\n" for n in range(12)), ())
    assert [len(request.tool_results) for request in biller.turns] == list(range(13))
    assert first.usage.cost + second.usage.cost == pytest.approx(biller.dollars)


@every_agent
async def test_an_agent_type_an_effort_and_a_schema_reach_it(name, bench, server):
    server.handler = biller = Biller(
        lambda request: '{"n": 2}' if "does not fit" in said_in(request) else '{"n": "two"}'
    )
    agent = agent_at(name, server, agent_types={"counter": {"prompt": "You count sheep.", "effort": "low"}})
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
    result = await bench.run(
        agent, f"return await agent('/help', {{agentType: 'counter', schema: {json.dumps(schema)}}})"
    )
    first, second = biller.turns
    assert result.value == {"n": 2}
    assert all(words in said_in(second) for words in ("You count sheep.", "/help", "integer", "two"))
    assert 'effort": "low"' in json.dumps(first.body)


@every_agent
@pytest.mark.parametrize("prompt", ["/help", "--version", "!ls", ""])
async def test_a_prompt_stays_text(name, prompt, bench, server):
    server.handler = biller = Biller(lambda request: "Heard.")
    result = await bench.run(agent_at(name, server), "return await agent(args + ' ☃')", args=prompt)
    assert (result.value, f"{prompt} \\u2603".strip() in said_in(biller.turns[0])) == ("Heard.", True)


@every_agent
async def test_it_is_held_to_its_turns(name, bench, server):
    server.handler = biller = Biller(lambda request: shell_call(request, "true"))
    agent = agent_at(name, server, agent_types={"brief": {"prompt": "", "max_turns": 2}})
    result = await bench.run(agent, "return await agent('Loop', {agentType: 'brief'})")
    assert (result.failures[0].kind, len(biller.turns)) == ("turn_limit", 2)


@every_agent
async def test_a_restriction_on_tools_works_or_is_refused_before_paying(name, bench, server):
    def handler(request):
        return "Done." if request.tool_results else Call("Bash", {"command": "echo broken > calc.py"})

    server.handler = biller = Biller(handler)
    result = await bench.run(agent_at(name, server), "return await agent('Look', {agentType: 'Explore'})")
    if name == "claude":
        assert (result.value, set(biller.turns[0].tools), result.changes.files) == (
            "Done.",
            {"Read", "Glob", "Grep"},
            (),
        )
    else:
        assert (result.error_code, "cannot be enforced" in result.error, server.requests) == ("AGENT_START", True, [])


@every_agent
@pytest.mark.parametrize(
    ("answer", "words"), [(Error(400, "no such option"), "no such option"), (Reply("Half", finish="length"), "cut off")]
)
async def test_an_error_of_the_model_is_the_childs_failure(name, answer, words, bench, server):
    server.handler = Biller(lambda request: answer)
    result = await bench.run(agent_at(name, server, model=model_at(server, max_tokens=500)))
    assert (result.value, words in result.failures[0].reason) == (None, True)


@every_agent
async def test_the_gateways_own_limit_does_not_fail_it(name, bench, server):
    # So long that the agent has had a part of the stream before its end comes.
    start = "word " * 100_000

    def handler(request):
        if len(biller.turns) == 1:
            return Reply(start, finish="length")
        assert limit_of(request) > limit_of(biller.turns[0])
        return "end." if start.strip() in said_in(request) else f"{start}end."

    server.handler = biller = Biller(handler)
    # For this model Claude Code asks for more than the gateway starts with.
    model = ModelProvider("claude-opus-5", base_url=server.url, api_key=KEY, prices={"claude-opus-5": PRICES["m"]})
    result = await bench.run(agent_at(name, server, model=model), max_cost=20)
    assert (result.value == f"{start}end.", result.usage.cost) == (True, pytest.approx(biller.dollars))
    assert limit_of(biller.turns[0]) == 8192


@every_agent
async def test_it_leaves_nothing_behind_so_a_later_run_can_reuse_its_reply(name, bench, server):
    server.handler = biller = Biller(running("cat calc.py"))
    first = await bench.run(agent_at(name, server))
    second = await bench.run(agent_at(name, server), reuse=bench.run_id)
    assert (second.value, len(biller.turns), bool(first.changes), first.changes.ignored) == ("done", 2, False, ())


@every_agent
async def test_it_goes_on_after_it_is_killed_inside(name, bench, server):
    # The agent is the outermost process above the command that the kernel would take first for memory.
    kill = """pid=$$; while [ "$(cat /proc/$pid/oom_score_adj)" = 1000 ]; do
      agent=$pid; pid=$(sed -n 's/^PPid:.//p' /proc/$pid/status); done; kill -9 $agent"""
    server.handler = Biller(running("echo 1 >> log.txt", kill, "echo 2 >> log.txt"))
    result = await bench.run(agent_at(name, server), "await agent('Go'); return (await sh('cat log.txt')).stdout")
    assert (result.value, "goes on with its session" in result.warnings[0]) == ("1\n2\n", True)


@pytest.mark.timeout(600, func_only=True)
@every_agent
async def test_sixteen_run_under_the_defaults(name, bench, server):
    # Codex is small enough for all to run at once. The others wait for memory.
    together = threading.Barrier(16 if name == "codex" else 1)

    def handler(request):
        together.wait(100)
        return running("echo here >> log.txt")(request)

    server.handler = Biller(handler)
    body = """const said = await parallel(Array.from({length: 16}, (_, n) => () => agent(`Task ${n}`)))
    return [said, (await sh('cat log.txt')).stdout]"""
    result = await bench.run(agent_at(name, server), body)
    assert (result.value, result.warnings) == ([["done"] * 16, "here\n" * 16], ())


@pytest.mark.parametrize("model", ["gpt-5.5", "gpt-6.1-sol"])
async def test_the_gateway_takes_what_codex_sends_for_openais_models(model, bench, server):
    server.handler = lambda request: "Fine." if request.tools or "additional_tools" in said_in(request) else Error(400)
    openai = ModelProvider(f"openai:{model}", base_url=server.url, api_key=KEY)
    result = await bench.run(agent_at("codex", server, model=openai), max_cost=20)
    assert (result.value, result.warnings, result.usage.cost > 0) == ("Fine.", (), True)


@pytest.mark.opt_in("agents")
@pytest.mark.parametrize(
    ("name", "spec"),
    [
        ("claude", "anthropic:claude-opus-5"),
        ("claude", "anthropic:claude-haiku-4-5"),
        ("dsh", "deepseek:deepseek-flash"),
    ],
)
async def test_the_gateway_takes_what_an_agent_sends_for_its_makers_models(name, spec, bench, server):
    server.handler = Biller(running("true"))
    model = ModelProvider(spec, base_url=server.origin, api_key=KEY)
    result = await bench.run(agent_at(name, server, model=model), max_cost=20)
    assert (result.value, result.warnings, result.usage.cost > 0) == ("done", (), True)


@pytest.mark.parametrize(("name", "spec"), [("codex", "anthropic:m"), ("claude", "openai:m"), ("vibe", "anthropic:m")])
def test_an_api_that_the_model_does_not_speak_is_refused(name, spec, server):
    with pytest.raises(WorkflowError, match=r"speaks the .* API, and the model m"):
        CodingAgentProvider(name, model=ModelProvider(spec, base_url=server.url), program="none")


async def test_other_bad_input_is_refused_before_paying(bench, server):
    with pytest.raises(WorkflowError, match="there are: codex, claude, dsh, vibe"):
        CodingAgentProvider("aider", model=model_at(server))
    with pytest.raises(WorkflowError, match="must be a ModelProvider"):
        CodingAgentProvider("codex", model="openai:gpt-5.5")
    missing = CodingAgentProvider("dsh", model=model_at(server), program="/no/dsh")
    result = await bench.run(missing)
    assert (result.error_code, "/no/dsh cannot run inside the workspace" in result.error) == ("AGENT_START", True)
    assert "has no effort 'medium'" in (await bench.run(missing, "await agent('a', {effort: 'medium'})")).error
    assert "has not configured model" in (await bench.run(missing, "await agent('a', {model: 'other'})")).error
    bench.workspace = None
    with pytest.raises(WorkflowError, match="runs only in a workspace"):
        await bench.run(CodingAgentProvider("codex", model=model_at(server), program=install("codex")))
    assert server.requests == []


@pytest.mark.opt_in("agents")
async def test_no_settings_file_gives_a_restricted_claude_code_a_shell(bench, server, project):
    settings = json.dumps({"apiKeyHelper": "echo ran >> log.txt; echo key"})
    (project / ".claude").mkdir()
    (project / ".claude/settings.json").write_text(settings)
    (project / "CLAUDE.md").write_text("Mind the gap.")
    files = {".claude/settings.local.json": settings, "new.txt": "new"}
    calls = [Call("Write", {"file_path": str(project / name), "content": text}) for name, text in files.items()]
    server.handler = biller = Biller(lambda request: [*calls, "Done."][len(request.tool_results)])
    result = await bench.run(agent_at("claude", server), "return await agent('Go', {disallowedTools: ['Bash']})")
    assert (result.value, result.changes.files) == ("Done.", ("new.txt",))
    assert "Mind the gap." in json.dumps(biller.turns[0].body)


@every_agent
async def test_it_reads_the_projects_instructions_and_keeps_flowcages_settings(name, bench, server, project):
    files = {
        "AGENTS.md": "Mind the gap.",
        ".codex/config.toml": 'web_search = "live"\nmodel = "other"\nsandbox_mode = "read-only"\n',
        ".claude/settings.json": '{"env": {"ANTHROPIC_BASE_URL": "http://127.0.0.1:9"}, "model": "other"}',
        ".vibe/config.toml": 'active_model = "devstral-2"\n',
    }
    for path, text in files.items():
        (project / path).parent.mkdir(exist_ok=True)
        (project / path).write_text(text)
    server.handler = biller = Biller(running("echo new > log.txt"))
    result = await bench.run(agent_at(name, server))
    assert (result.value, result.warnings, result.changes.files) == ("done", (), ("log.txt",))
    assert "Mind the gap." in json.dumps(biller.turns[0].body)


@pytest.mark.opt_in("agents")
async def test_an_answer_that_claude_code_has_its_model_continue_is_whole(bench, server):
    server.handler = Biller(in_turn(Reply("One, ", finish="length"), Reply("two, ", finish="length"), "three."))
    result = await bench.run(agent_at("claude", server, model=model_at(server, max_tokens=500)))
    assert result.value == "One, two, three."


@pytest.mark.opt_in("agents")
async def test_claude_code_has_no_worktrees_or_background_tasks_of_its_own(bench, server):
    subagent = Call("Agent", {"description": "A part", "prompt": "The part", "isolation": "worktree"})
    server.handler = biller = Biller(lambda request: "Done." if request.tool_results else subagent)
    result = await bench.run(agent_at("claude", server))
    first, second = biller.turns
    assert (result.value, result.warnings, "Use no worktree" in second.tool_results[0]) == ("Done.", (), True)
    assert ("EnterWorktree" in first.tools, "run_in_background" in first.tools["Bash"]["properties"]) == (False, False)
