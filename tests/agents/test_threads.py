"""A real agent goes on with its own session in a thread."""

import pytest

from flowcage.testing.model_server import Hang
from tests.agents.test_interruptions import Host
from tests.support.coding_agents import EVERY_AGENT, Biller, agent_at, said_in, shell_call
from tests.support.engines import until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(func_only=True)]
TASKS = ("Task one", "Task two", "Task three")
BODY = """const answers = [await agent('Task one', {thread: 't', isolation: 'worktree'})]
for (const task of ['Task two', 'Task three']) answers.push(await agent(task, {thread: 't'}))
return answers"""


def one_command_for_each_task(request):
    tasks = sum(task in said_in(request) for task in TASKS)
    if len(request.tool_results) < tasks:
        return shell_call(request, f"echo step{tasks} >> log.txt; echo found $(cat log.txt) end")
    return "found " + request.tool_results[-1].rpartition("found ")[2].partition(" end")[0]


@pytest.mark.parametrize("name", EVERY_AGENT)
@pytest.mark.parametrize("killed_at", [3, 4])
async def test_a_thread_goes_on_in_its_worktree_and_a_kill_costs_one_request(
    name, killed_at, server, project, tmp_path
):
    host, hang = Host(tmp_path, server, name), Hang()
    biller = Biller(lambda request: hang if len(biller.turns) == killed_at else one_command_for_each_task(request))
    server.handler = biller
    await host.kill_when(BODY, lambda: until(hang.started.is_set))
    done = await host.resume()
    assert done.value == ["found step1", "found step1 step2", "found step1 step2 step3"]
    assert (len(biller.turns), "warning" in done.stderr) == (7, False), done.stderr


async def test_a_new_run_goes_on_with_the_session_of_a_reused_call(bench, server):
    server.handler = biller = Biller(lambda request: str([task for task in TASKS if task in said_in(request)]))
    codex, first = agent_at("codex", server), "await agent('Task one', {thread: 't'})\n"
    await bench.run(codex, first)
    result = await bench.run(codex, first + "return agent('Task two', {thread: 't'})", reuse=bench.run_id)
    assert (result.value, len(biller.turns)) == ("['Task one', 'Task two']", 2)


@pytest.mark.parametrize("name", EVERY_AGENT)
async def test_an_agent_starts_in_its_cwd_or_else_at_the_top(name, bench, server, project, monkeypatch):
    def handler(request):
        return request.tool_results[-1] if request.tool_results else shell_call(request, "pwd")

    server.handler = Biller(handler)
    (project / "here").mkdir()
    monkeypatch.chdir(project / "here")
    body = "await sh('mkdir -p inner here'); return [await agent('Look', {cwd: 'inner'}), await agent('Look')]"
    inner, top = (await bench.run(agent_at(name, server), body)).value
    assert ("/project/inner" in inner, "/project" in top, "/project/here" in top) == (True, True, False)
