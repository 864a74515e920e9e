"""An ACP agent in a run with a workspace."""

import json
import sys
from pathlib import Path

import pytest

from flowcage import AcpProvider, Runs
from flowcage.testing.model_server import Call
from tests.support.coding_agents import Biller, install, model_at, running

SUPPORT = Path(__file__).parents[1] / "support"
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
# It needs only the standard library, so that any image can run it.
PLAIN_AGENT = """
import json, os, sys
from probe import say

for line in sys.stdin:
    asked = json.loads(line)
    result = {"protocolVersion": 1, "sessionId": "s"}
    if asked["method"] == "session/prompt":
        result, said = {"stopReason": "end_turn"}, None
        exec(asked["params"]["prompt"][0]["text"].rpartition("\\n")[2])
        update = {"sessionUpdate": "agent_message_chunk", "content": {"type": "text", "text": said}}
        params = {"sessionId": "s", "update": update}
        print(json.dumps({"jsonrpc": "2.0", "method": "session/update", "params": params}), flush=True)
    print(json.dumps({"jsonrpc": "2.0", "id": asked["id"], "result": result}), flush=True)
"""


@pytest.fixture
def plain(project):
    (project / "agent.py").write_text(PLAIN_AGENT)
    return lambda **settings: AcpProvider("python3 -B agent.py", cwd=project, **settings)


async def test_it_works_on_the_copy_and_sees_none_of_the_hosts_variables(kind, bench, plain, project, monkeypatch):
    monkeypatch.setenv("HOST_ONLY", "secret")
    bench.workspace = kind(project)
    code = "open('log.txt', 'a').write('new'); said = os.environ.get('HOST_ONLY', 'unset') + os.environ['OWN']"
    result = await bench.run(plain(env={"OWN": ", own"}), "return await agent(args)", args=code)
    assert (result.value, result.changes.files, (project / "log.txt").read_text()) == ("unset, own", ("log.txt",), "")


@pytest.mark.parametrize("is_inside", [True, False])
async def test_with_a_model_it_is_metered_by_the_gateway(is_inside, bench, plain, server):
    bench.workspace = bench.workspace if is_inside else None
    result = await bench.run(plain(model=model_at(server)), "return await agent(\"said = say('hi')\")", max_cost=1)
    assert (result.value, result.usage.cost, result.warnings) == ("echo:hi", pytest.approx(0.000105), ())
    assert [turn.kind for turn in await Runs(bench.store).transcript(bench.run_id, 1)] == ["start", "reply"]


async def test_its_work_in_a_worktree_is_on_its_branch_and_follows_a_resume(bench, plain):
    body = """await agent("open('log.txt', 'a').write('mine'); said = 'ok'", {isolation: 'worktree'})
    return (await sh("cat log.txt; git show $(git branch --list 'flowcage/*'):log.txt; echo ' {}'")).stdout"""
    assert (await bench.run(plain(), body.replace("{}", "1"))).value == "mine 1\n"
    assert (await bench.resume(plain(), script=bench.header + body.replace("{}", "2"))).value == "mine 2\n"


async def test_one_that_failed_starts_again_without_its_earlier_work(bench, plain):
    code = "print('x', file=open('log.txt', 'a'), flush=True); said = os.environ['SAID']"
    body = f"await agent({json.dumps(code)}); return (await sh('cat log.txt')).stdout"
    assert "exited with status 1" in (await bench.run(plain(), body)).failures[0].reason
    assert (await bench.resume(plain(env={"SAID": "ok"}), keep_replies=True)).value == "x\n"


async def test_one_that_floods_its_output_is_stopped(bench, plain):
    body = "return await agent(\"[print(' ' * 1000, flush=True) for _ in iter(int, 1)]\")"
    result = await bench.run(plain(), body, limits={"max_value_bytes": 10_000})
    assert "wrote more than 80000 bytes" in result.failures[0].reason


async def test_it_gives_a_structured_answer_through_the_relay(bench, bubblewrap, project):
    bench.workspace = bubblewrap(project, read_only=[sys.prefix, sys.base_prefix, SUPPORT], toolchains=False)
    steps = "\n".join(map(json.dumps, [["connect"], ["capture", {"n": "x"}], ["capture", {"n": 2}], ["await_cancel"]]))
    agent = AcpProvider([sys.executable, str(SUPPORT / "acp_agent.py")])
    result = await bench.run(
        agent, "return await agent(args.steps, {schema: args.schema})", args={"steps": steps, "schema": SCHEMA}
    )
    assert (result.value, result.warnings) == ({"n": 2}, ())


async def test_a_program_that_is_not_in_the_workspace_is_named(bench):
    result = await bench.run(AcpProvider("no-such-agent", workspace_only=True))
    assert (result.error_code, "cannot run inside the workspace" in result.error) == ("AGENT_START", True)


@pytest.mark.opt_in("agents")
@pytest.mark.timeout(func_only=True)
async def test_dsh_edits_and_answers_a_schema_over_acp(bench, bubblewrap, project, server):
    def handler(request):
        tool = next(name for name in request.tools if "structured_output" in name)
        return Call(tool, {"n": 1}) if request.tool_results else running("echo dsh > log.txt")(request)

    server.handler, dsh = Biller(handler), install("dsh")
    bench.workspace = bubblewrap(project, read_only=[dsh.parents[1], sys.base_prefix], toolchains=False)
    launch = f"DEEPSEEK_BASE_URL=$ANTHROPIC_BASE_URL DEEPSEEK_API_KEY=$ANTHROPIC_API_KEY exec {dsh} --profile acp"
    # These plugins add fields to each request, which the gateway refuses.
    patch = [{"id": name, "disabled": True} for name in ("session-log-deepseek", "plugin-package-inventory-deepseek")]
    (project / "patch.yaml").write_text(json.dumps(patch))
    launch += " --patch patch.yaml"
    env = {
        "DSH_HOME": "/home/flowcage/.dsh",
        "DSH_PERMISSION_MODE": "danger-full-access",
        "DSH_TELEMETRY_DISABLED": "1",
    }
    model = model_at(server, aliases={"deepseek-v4-flash": "m"})
    agent = AcpProvider(["sh", "-c", launch], model=model, env=env, permissions="allow")
    result = await bench.run(agent, "return await agent('Go', {schema: args})", args=SCHEMA, max_cost=5)
    assert (result.value, result.changes.files) == ({"n": 1}, ("log.txt",)), result
    assert result.usage.cost == pytest.approx(server.handler.dollars)
