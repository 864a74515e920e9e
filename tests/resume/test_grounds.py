"""A reply stands only while its grounds do, and a resume pays only for what changed."""

import asyncio

import pytest

from flowcage import AgentFailed, AgentReply, CommandProvider, ModelProvider, WorkflowError
from tests.support.file_jobs import changed_lines

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("child", ["model", "function", "command"])
async def test_the_checks_after_a_rerun_child_see_its_work(job, child):
    job.use(child)
    job.outage(True)
    change, check = job.agent(["flaky"], ["write", "a.txt", "broken\n"]), job.agent(["sh", "cat a.txt"])
    first = await job.start(f"await {change}; return [(await sh('cat a.txt')).stdout, await {check}]")
    job.outage(False)
    second = await job.resume()
    assert [[text.strip() for text in result.value] for result in (first, second)] == [["one"] * 2, ["broken"] * 2]
    assert job.ran[1] == "it failed in attempt 1"
    assert "a.txt" in job.ran[2]
    assert "a.txt" in job.ran[3]


async def test_a_model_pays_only_from_the_first_read_that_differs(job):
    reader = job.agent(["read", "src/b.txt"], ["sh", "echo seen >>notes"], ["read", "a.txt"], ["read", "notes"])
    other = job.agent(["read", "src/b.txt"])

    def script(text):
        return f"await sh('echo {text} >a.txt'); return [await {reader}, await {other}]"

    await job.start(script("first"))
    result = await job.resume(script("second"))
    assert [len(request.tool_results) for request in job.requests] == [3, 4]
    assert ("second" in result.value[0], changed_lines(result)) == (True, ["-one", "+second", "+seen"])
    assert (list(job.ran), job.ran[2]) == ([1, 2], "a.txt has changed")
    await job.resume()
    assert job.ran == {}


async def test_one_failure_among_many_costs_that_child_and_the_call_that_waited(job):
    def child(n):
        return job.agent(*[["flaky"]] * (n == 3), ["write", f"{n}.new", f"{n}\n"], ["noisy", f"cat {n}.new"])

    children, last = ", ".join(f"() => {child(n)}" for n in range(12)), job.agent(["sh", "cat *.new | wc -l"])
    job.outage(True)
    await job.start(f"await parallel([{children}]); return await {last}")
    job.outage(False)
    result = await job.resume()
    assert (result.value.strip(), list(job.ran), len(job.requests)) == ("12", [4, 13], 3 + 1)


async def test_editing_the_last_prompt_costs_that_call(job):
    steps = "".join(f"await {job.agent(['sh', f'echo {n} >>a.txt'], ['noisy', 'true'])}\n" for n in range(3))
    await job.start(f"{steps}return await {job.agent(['list'])}")
    result = await job.resume(f"{steps}return await {job.agent(['sh', 'cat a.txt'])}")
    assert (result.value.split(), job.ran) == (["one", "0", "1", "2"], {4: "no earlier attempt made this call"})


async def test_redo_runs_the_calls_that_saw_its_files(job):
    job.use("function")
    writer, reader = job.agent(["sh", "date +%N >stamp"]), job.agent(["read", "stamp"])
    first = await job.start(f"await {job.agent(['list'])}; await {writer}; return await {reader}")
    second = await job.resume(redo=[2])
    assert job.ran == {2: "--redo named it", 3: "stamp has changed"}
    assert (second.value != first.value, changed_lines(second)) == (True, [f"+{second.value.strip()}"])


async def test_a_scripts_own_timeout_does_not_end_a_call_that_runs_again(job):
    def script(text):
        check = "sh('cat a.txt').then(done => done.stdout)"
        timeout = "new Promise(resolve => setTimeout(resolve, 1500, 'late'))"
        return f"await sh('echo {text} >a.txt'); const t = {timeout}; const r = await Promise.race([{check}, t]); await t; return r"  # noqa: E501

    await job.start(script("first"))
    assert (await job.resume(script("second"))).value == "second\n"


@pytest.mark.parametrize("in_a_copy", [True, False])
async def test_an_edited_agent_type_runs_again(job, in_a_copy):
    if not in_a_copy:
        job.workspace, job.provider = None, ModelProvider("m", base_url=job.server.url, workspace=job.project)
    definition = job.project / ".claude" / "agents" / "critic.md"
    definition.parent.mkdir(parents=True)
    definition.write_text("Be kind.\n")
    await job.start(f"await {job.agent(agentType='critic')}; await {job.agent()}")
    definition.write_text("Be harsh.\n")
    await job.resume()
    assert (job.ran, "Be harsh" in job.requests[0].system) == ({1: "its agent type, critic, has changed"}, True)


async def test_reads_of_a_folder_on_the_host_are_compared_with_it_as_it_is_now(job):
    job.workspace, job.provider = None, ModelProvider("m", base_url=job.server.url, workspace=job.project)
    calls = [job.agent(["read", "a.txt"]), job.agent(["read", "src/b.txt"]), job.agent(["list"])]
    await job.start(f"return await Promise.all([{', '.join(calls)}])")
    (job.project / "a.txt").write_text("mended\n")
    result = await job.resume()
    assert ("mended" in result.value[0], job.ran, len(job.requests)) == (True, {1: "a.txt has changed"}, 1)
    (job.project / "new.txt").touch()
    result = await job.resume()
    assert ("new.txt" in result.value[2], list(job.ran)) == (True, [3])


async def test_a_program_on_the_host_runs_again_after_a_rerun_child_has_changed_its_repository(job):
    job.use("command")
    job.workspace, job.provider = None, CommandProvider("bash", cwd=job.project)
    job.outage(True)
    before, change = job.agent(["list"]), job.agent(["flaky"], ["write", "a.txt", "broken"], ["sh", "echo ok"])
    await job.start(f"await {before}; await {change}; return await {job.agent(['read', 'a.txt'])}")
    job.outage(False)
    assert ((await job.resume()).value, list(job.ran)) == ("broken", [2, 3])
    assert job.ran[3] == "its reads are unknown, and a.txt has changed"


async def test_an_alias_that_names_another_model_needs_a_choice(job):
    def provider(model):
        return ModelProvider("m", base_url=job.server.url, aliases={"smart": model})

    job.provider = provider("small")
    await job.start(f"return await {job.agent(model='smart')}")
    job.provider = provider("large")
    with pytest.raises(WorkflowError, match=r"small.*large.*--keep-replies.*--redo all"):
        await job.resume()
    await job.resume(redo="all")
    assert [request.model for request in job.requests] == ["large"]


async def test_a_check_does_not_repeat_a_tool_of_the_hosts(job):
    tickets = []

    def file_ticket() -> str:
        """File a ticket."""
        tickets.append(None)
        return "filed"

    job.provider = ModelProvider("m", base_url=job.server.url, tools=[file_ticket])
    child = job.agent(["file_ticket"], ["read", "a.txt"])
    await job.start(f"await sh('echo first >a.txt'); return await {child}")
    result = await job.resume(f"await sh('echo second >a.txt'); return await {child}")
    assert ("second" in result.value, len(tickets), len(job.requests)) == (True, 1, 1)


async def test_a_command_that_used_the_network_is_repeated_only_if_the_model_asks_again(job, bubblewrap):
    connections = []

    def accept(_, writer):
        connections.append(None)
        writer.close()

    async with await asyncio.start_server(accept, "127.0.0.1", 0) as server:
        host = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
        job.workspace = bubblewrap(job.project, toolchains=False, allow_hosts=[host])
        post = f"python3 -c 'import sys, urllib.request as u; u.urlopen(sys.argv[1])' https://{host} 2>/tmp/log; true"
        child = job.agent(["read", "src/b.txt"], ["sh", post], ["read", "a.txt"])
        await job.start(f"await sh('echo first >a.txt'); return await {child}")
        result = await job.resume(f"await sh('echo first >a.txt'); await {child}; return await sh('test -s /tmp/log')")
        assert (len(connections), job.requests, result.value["exitCode"]) == (1, [], 0)
        await job.resume(f"await sh('echo second >a.txt'); return await {child}")
    assert [len(request.tool_results) for request in job.requests] == [1, 2, 3]
    assert (len(connections), job.ran[2]) == (2, "one of its commands used the network")


async def test_a_search_that_found_work_which_is_gone_does_not_stand(job):
    await job.start(f"await sh('echo needle >n.txt'); return await {job.agent(['search', 'needle'])}")
    assert (await job.resume(f"return await {job.agent(['search', 'needle'])}")).value == "[no matches]"


@pytest.mark.parametrize("how", ["resume", "reuse"])
async def test_a_check_runs_no_command_that_needs_approval_unasked(job, how):
    def script(line):
        return f"await sh('echo {line} >t.sh'); return await {job.agent(['sh', 'sh t.sh'])}"

    guarded = ModelProvider("m", base_url=job.server.url, approve=["shell"])
    job.provider, job.answer = guarded if how == "resume" else job.provider, "yes"
    await job.start(script("true"))
    job.provider, job.answer = guarded, "no"
    result = await (job.resume(script("rm a.txt")) if how == "resume" else job.start(script("rm a.txt"), reuse="last"))
    assert ("refused" in result.value, result.changes.files) == (True, ("t.sh",))


async def test_editing_one_prompt_of_a_fan_out_costs_that_call(job):
    def script(edited):
        texts = [edited if n == 2 else "old" for n in range(24)]
        calls = (job.agent(["write", f"{n}.new", text], ["noisy", f"cat {n}.new"]) for n, text in enumerate(texts))
        return f"await Promise.all([{', '.join(calls)}])"

    await job.start(script("old"))
    assert (changed_lines(await job.resume(script("new"))).count("+new"), list(job.ran)) == (1, [3])


@pytest.mark.parametrize("test", ["! grep oops a.txt", "{ grep -q oops a.txt && echo 1 failed; } | tail"])
async def test_a_test_that_failed_on_a_siblings_undone_work_does_not_stand(job, test):
    is_spoilt, is_tested = asyncio.Event(), asyncio.Event()

    async def child(request):
        if request.prompt == "test":
            await is_spoilt.wait()
            done = await request.workspace.run(test)
            is_tested.set()
            return AgentReply(text="fail" if done.stdout else "pass")
        if is_tested.is_set():
            return AgentReply(text=(await request.workspace.run("cat a.txt")).stdout)
        await request.workspace.write("a.txt", b"oops")
        is_spoilt.set()
        await is_tested.wait()
        raise AgentFailed("busy")

    job.provider = child
    assert (await job.start("return await Promise.all([agent('edit'), agent('test')])")).value == [None, "fail"]
    assert (await job.resume()).value == ["one\n", "pass"]
