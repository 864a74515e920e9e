"""A real agent across a kill, a drain, a stop and a restart. No finished request is paid for twice."""

import asyncio
import json
import re
import threading
from collections import Counter

import anyio
import pytest

from flowcage import Runs
from flowcage.testing.model_server import Call, Error, Hang, Raw, Reply, events_of
from tests.agents.conftest import HEADER
from tests.support.cli import Cli, read_until
from tests.support.coding_agents import EVERY_AGENT, KEY, Biller, agent_at, install, running, said_in, shell_call
from tests.support.engines import until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(func_only=True)]
every_agent = pytest.mark.parametrize("name", EVERY_AGENT)
THE_LOG = "return (await sh('cat log.txt')).stdout"


class Host:
    """The command line, with a gate that the workspace's commands can wait at."""

    def __init__(self, root, server, name, settings=""):
        self.cli, self._gate = Cli(root), root / "gate"
        self._gate.mkdir()
        self.wait = f"until [ -e {self._gate}/open ]; do sleep 0.05; done"
        self.cli.env["MODEL_KEY"] = KEY
        self.cli.write(
            self.cli.user_config,
            f"[providers.main]\nmodel = 'm'\nbase_url = '{server.url}'\napi_key_env = 'MODEL_KEY'\n"
            f"prices = {{m = {{input = 3.0, output = 15.0}}}}\n[workspace]\nread_only = ['{self._gate}']\n{settings}",
        )
        self._flags = ("--agent", name, "--agent-program", install(name), "--workspace", ".", "--sandbox", "process")

    async def kill_when(self, body, condition):
        script = self.cli.write(self.cli.home / "work.js", HEADER + body)
        with self.cli.start("run", script, *self._flags, "--max-cost", 20) as host:
            self.run_id = re.search(r"run (\w+):", await anyio.to_thread.run_sync(read_until, host.stderr, "run "))[1]
            await condition()
            host.kill()
        (self._gate / "open").touch()

    async def has_turns(self, kind, count, seq=1):
        with anyio.fail_after(60):
            while [turn.kind for turn in await Runs(self.cli.store).transcript(self.run_id, seq)].count(kind) < count:
                await anyio.sleep(0.02)

    def disk_has(self, text):
        return any(text in path.read_text() for path in self.cli.store.parent.glob("workspaces/*/parts/*/log.txt"))

    async def resume(self):
        return await anyio.to_thread.run_sync(self.cli.spawn, "resume", self.run_id)


@every_agent
@pytest.mark.parametrize("where", ["", "isolation: 'worktree'"])
async def test_a_kill_in_a_command_repeats_neither_a_request_nor_an_effect(name, where, server, project, tmp_path):
    host = Host(tmp_path, server, name)
    commands = ["echo 1 >> log.txt", f"echo 2 >> log.txt; {host.wait}", "echo 3 >> log.txt", "cat log.txt"]
    server.handler = biller = Biller(running(*commands))

    async def in_the_second_command():
        await until(lambda: host.disk_has("2"))
        await host.has_turns("tool_call", 2)

    await host.kill_when(f"return await agent('Count', {{{where}}})", in_the_second_command)
    done = await host.resume()
    assert (done.value, "warning" in done.stderr) == ("done", False), done.stderr
    assert [len(request.tool_results) for request in biller.turns] == [0, 1, 2, 3, 4]
    assert "1\n2\n3" in biller.turns[-1].tool_results[-1].replace("\\n", "\n")
    assert not re.search("abort|unknown|interrupt|recover", "".join(biller.turns[-1].tool_results), re.IGNORECASE)
    spend = await Runs(host.cli.store).usage(host.run_id)
    assert (spend.total.cost, spend.lost_cost) == (pytest.approx(biller.dollars), 0)


@every_agent
@pytest.mark.parametrize("turn", [0, 2])
async def test_a_kill_in_a_request_repeats_only_that(name, turn, server, project, tmp_path):
    host, hang = Host(tmp_path, server, name), Hang()
    work = running("echo 1 >> log.txt", "mkdir built; echo 2 > built/two", "cat built/two >> log.txt")
    server.handler = biller = Biller(lambda request: hang if len(biller.turns) == turn + 1 else work(request))
    await host.kill_when(f"await agent('Count'); {THE_LOG}", lambda: until(hang.started.is_set))
    assert (await host.resume()).value == "1\n2\n"
    assert [len(request.tool_results) for request in biller.turns] == sorted([0, 1, 2, 3, turn])


async def test_agents_that_share_the_checkout_all_go_on_after_a_kill(server, project, tmp_path):
    host, hang = Host(tmp_path, server, "codex"), Hang()

    def handler(request):
        if "Task A" in said_in(request):
            return running("echo a1 >> log.txt", f"echo a2 >> log.txt; {host.wait}")(request)
        if len(request.tool_results) == 2 and not hang.started.is_set():
            return hang
        return running("until grep -q a2 log.txt; do sleep 0.05; done", "echo b >> log.txt")(request)

    def careful(request):
        # As a model would, it looks at what it is told of the call that was cut off.
        return "done" if "Each may have run" in said_in(request) else handler(request)

    server.handler = biller = Biller(careful)
    body = f"await parallel(['A', 'B'].map(n => () => agent('Task ' + n))); {THE_LOG}"
    await host.kill_when(body, lambda: until(hang.started.is_set))
    assert (await host.resume()).value == "a1\na2\nb\n"
    assert Counter("Task A" in said_in(request) for request in biller.turns) == {True: 3, False: 4}
    assert any("Each may have run" in said_in(request) and "echo a2" in said_in(request) for request in biller.turns)


async def test_a_command_that_reached_the_network_is_not_repeated_unasked(server, project, tmp_path):
    with type(server)() as outside:
        address = outside.origin.removeprefix("http://")
        host = Host(tmp_path, server, "codex", f"allow_hosts = ['{address}']")
        connect = f"exec 3<>/dev/tcp/127.0.0.1/31280; printf 'CONNECT {address} HTTP/1.1\\r\\n\\r\\n' >&3; read -r <&3"
        work = running(f"{connect}; echo sent >> log.txt; {host.wait}")
        server.handler = biller = Biller(
            lambda request: "told" if "Each may have run" in said_in(request) else work(request)
        )
        await host.kill_when("return await agent('Send')", lambda: until(lambda: host.disk_has("sent")))
        assert ((await host.resume()).value, len(biller.turns)) == ("told", 2)


async def test_a_drain_puts_it_aside_between_requests(bench, server):
    in_request, may_answer = threading.Event(), threading.Event()
    work = running("echo 1 >> log.txt", "echo 2 >> log.txt", "echo 3 >> log.txt")

    def handler(request):
        if len(request.tool_results) == 1:
            in_request.set()
            assert may_answer.wait(60)
        return work(request)

    server.handler = biller = Biller(handler)
    codex = agent_at("codex", server)
    async with bench.engine(codex) as engine:
        run = await engine.runs().submit(f"{HEADER}await agent('Count'); {THE_LOG}")
        async with engine.work():
            await until(in_request.is_set)
            # The drain begins as this block is left, before the loop does anything else.
            asyncio.get_running_loop().call_soon(may_answer.set)
    assert len(biller.turns) == 2
    async with bench.engine(codex) as engine, engine.work():
        assert (await engine.runs().wait(run.id)).value == "1\n2\n3\n"
    assert [len(request.tool_results) for request in biller.turns] == [0, 1, 2, 3]


@pytest.mark.parametrize(("steer", "value"), [("stop_child", [None, "1\n"]), ("restart_child", ["done", "1\n2\n"])])
async def test_it_can_be_stopped_and_restarted(steer, value, bench, server):
    hang, work = Hang(), running("echo 1 >> log.txt", "echo 2 >> log.txt")
    server.handler = biller = Biller(lambda request: hang if len(biller.turns) == 2 else work(request))
    async with bench.engine(agent_at("codex", server)) as engine:
        run = await engine.start(f"{HEADER}return [await agent('Count'), (await sh('cat log.txt')).stdout]")
        await until(hang.started.is_set)
        await getattr(engine.runs(), steer)(run.id, 1)
        assert (await run.result()).value == value
    await until(hang.closed.is_set)


async def test_a_resume_reuses_it_only_while_what_it_saw_stands(bench, server):
    server.handler = biller = Biller(
        lambda request: request.tool_results[0][-4:] if request.tool_results else running("cat log.txt")(request)
    )
    script = "await sh('echo {} > log.txt'); return [await agent('Read'), {}]"
    codex = agent_at("codex", server)
    assert (await bench.run(codex, script.format("old", 1))).value == ["old\n", 1]
    assert (await bench.resume(codex, script=HEADER + script.format("old", 2))).value == ["old\n", 2]
    assert len(biller.turns) == 2
    assert (await bench.resume(codex, script=HEADER + script.format("new", 3))).value == ["new\n", 3]
    assert json.dumps(biller.turns[2].messages).count("Read") == json.dumps(biller.turns[0].messages).count("Read")


def starting_a_subagent(name, request):
    task = "The part"
    if name == "codex":
        events = events_of(request, Reply(calls=[Call("spawn_agent", {"message": task})]))
        named = (event.replace('"name": "spawn', '"namespace": "multi_agent_v1", "name": "spawn') for event in events)
        return Raw(named, content_type="text/event-stream")
    if name == "vibe":
        code = f"async function main() {{ return await tools.agents.spawn({{name: 'a', message: '{task}'}}) }}"
        return Call("run_typescript", {"code": code})
    return Call({"claude": "Agent", "dsh": "subagent"}[name], {"description": "A part", "prompt": task})


@every_agent
async def test_it_goes_on_with_its_own_session_and_not_its_subagents(name, bench, server):
    has_helped, has_credit = threading.Event(), threading.Event()

    def handler(request):
        if "The whole" not in said_in(request):
            has_helped.set()
            return "The subagent's answer"
        if not request.tool_results:
            return starting_a_subagent(name, request)
        assert has_helped.wait(30), request.tool_results
        if len(request.tool_results) == 1:
            return shell_call(request, "echo main >> log.txt")
        return "The main answer" if has_credit.is_set() else Error(402)

    server.handler, agent = Biller(handler), agent_at(name, server)
    first = await bench.run(agent, "return [await agent('The whole'), (await sh('cat log.txt')).stdout]")
    assert first.error_code == "QUOTA_EXHAUSTED"
    has_credit.set()
    second = await bench.resume(agent)
    assert (second.value, second.warnings) == (["The main answer", "main\n"], ())


async def test_agents_in_worktrees_are_each_put_back_to_their_own_checkpoint(server, project, tmp_path):
    host = Host(tmp_path, server, "codex")

    def handler(request):
        name = re.search(r"Worker ([abc])\b", said_in(request))[1]
        steps = [f"echo {name}{n} >> log.txt; git commit -qam {n}" for n in range(4)]
        # Each is cut off in another command, while the others still store theirs.
        steps["abc".index(name) + 1] += f"; {host.wait}"
        if len(request.tool_results) == len(steps) + 1:
            return " ".join(request.tool_results[-1].rpartition("Output:")[2].split())
        return running(*steps, "cat log.txt; git rev-list --count HEAD")(request)

    async def all_are_cut_off():
        for seq, name in enumerate("abc", 1):
            await until(lambda: host.disk_has(f"{name}{seq}"))  # noqa: B023
            await host.has_turns("tool_call", seq + 1, seq)

    server.handler = biller = Biller(handler)
    body = "return await parallel([...'abc'].map(n => () => agent('Worker ' + n, {isolation: 'worktree'})))"
    await host.kill_when(body, all_are_cut_off)
    assert (await host.resume()).value == [f"{n}0 {n}1 {n}2 {n}3 5" for n in "abc"]
    assert len(biller.turns) == 3 * 6
