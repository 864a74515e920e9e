"""`flowcage worker` in a small cgroup, with default limits. It must finish everything, and never be killed."""

import asyncio
import shlex
import subprocess
import sys
import threading
from collections import Counter

import pytest

from flowcage import Runs
from flowcage.testing.model_server import ModelServer
from tests.support.cgroups import memory_cgroup
from tests.support.engines import META

pytestmark = [pytest.mark.slow, pytest.mark.docker, pytest.mark.timeout(400)]

PROMPTS = """const context = 'word '.repeat(args.bytes / 5)
const one = (_, n) => () => agent(`${args.run} ${n} ${context}`)
return parallel(Array.from({ length: args.children }, one))"""
# It holds its memory over a call, and reads all of it afterwards.
HOLDS = """const held = new Uint8Array(args.megabytes << 20).fill(1)
await agent('a'); return held.reduce((sum, each) => sum + each, 0) >> 20"""


async def serve(group, script, all_args, *flags):
    """The result of a run for each of `all_args`, all queued before the one worker starts."""
    runs = Runs(group.folder / "runs.db")
    ids = [(await runs.submit(script, meta=META, args=args)).id for args in all_args]
    worker = group.start_worker(*flags)
    results = asyncio.gather(*map(runs.wait, ids))
    while not results.done():
        assert worker.poll() is None, group.log[-2000:]
        await asyncio.wait([results], timeout=0.2)
    return results.result()


@pytest.mark.parametrize(
    ("sandbox", "runs", "children", "size"),
    [
        ("process", 64, 16, 200_000),
        ("docker", 64, 16, 200_000),
        pytest.param("process", 4, 250, 200_000, id="queued prompts"),
        pytest.param("docker", 6, 12, 3_000_000, id="long prompts"),
    ],
)
async def test_model_children_in_256_mib(tmp_path, sandbox, runs, children, size):
    def answer(request):
        server.requests.clear()
        return f"{' '.join(request.prompt[:20].split()[:2])} {len(request.prompt.split())}"

    all_args = [{"run": run, "children": children, "bytes": size} for run in range(runs)]
    with ModelServer(answer) as server, memory_cgroup(256, tmp_path) as group:
        results = await serve(group, PROMPTS, all_args, "--sandbox", sandbox, "--model", "m", "--base-url", server.url)
        assert group.kills == 0
    expected = [[f"{run} {n} {size // 5 + 2}" for n in range(children)] for run in range(runs)]
    assert [result.value for result in results] == expected, group.log[-2000:]


async def test_long_replies_in_256_mib(tmp_path):
    script = "return (await parallel(Array(16).fill(() => agent('long')))).map((reply) => reply.length)"
    all_asked = threading.Barrier(4 * 16)

    def answer(_):
        all_asked.wait(60)
        return "word " * 200_000

    with ModelServer(answer) as server, memory_cgroup(256, tmp_path) as group:
        results = await serve(group, script, [None] * 4, "--model", "m", "--base-url", server.url)
        assert group.kills == 0
    assert ([result.value for result in results], len(server.requests)) == ([[10**6] * 16] * 4, 64)


async def test_long_results_in_256_mib(tmp_path):
    script = (
        "await agent('a'); return Array.from({ length: 50_000 }, (_, n) => ({ n, note: '✅ ' + 'word '.repeat(36) }))"
    )
    with ModelServer(lambda _: "ok") as server, memory_cgroup(256, tmp_path) as group:
        results = await serve(group, script, [None] * 4, "--model", "m", "--base-url", server.url)
        assert group.kills == 0
    assert [len(result.value) for result in results] == [50_000] * 4


async def test_programs_that_outgrow_the_earlier_ones_start_again(tmp_path):
    source = "import time; held = b'x' * (int(input()) << 20); time.sleep(0.5); print(len(held) >> 20)"
    script = "const all = (size) => parallel(Array(6).fill(() => agent(size))); await all('1'); return all('120')"
    with memory_cgroup(400, tmp_path) as group:
        [result] = await serve(group, script, [None], "--agent-command", shlex.join([sys.executable, "-c", source]))
        assert group.kills > 0
    assert (result.value, result.failures) == (["120"] * 6, ())
    assert "starts again when there is room" in result.warnings[0]


async def test_a_program_that_could_never_fit_fails_and_says_why(tmp_path):
    program = shlex.join([sys.executable, "-c", "b'x' * (400 << 20)"])
    with memory_cgroup(256, tmp_path) as group:
        [result] = await serve(group, "return agent('a')", [None], "--agent-command", program)
        assert group.kills == 1
    assert "killed when the cgroup's memory limit of 256 MiB ran out" in result.failures[0].reason


async def test_small_programs_in_a_workspace_run_together_once_one_has_been_measured(tmp_path):
    project = tmp_path / "project"
    subprocess.run(["git", "init", "-q", project], check=True)
    (project / "file").touch()
    script = """await parallel(Array(2).fill(() => agent('sleep 0.3')))
        const meets = (_, n) => () => agent(`touch ${n}.here; until [ $(ls *.here | wc -l) = 6 ]; do sleep 0.05; done`)
        return (await parallel(Array.from({ length: 6 }, meets))).length"""
    flags = "--sandbox", "process", "--agent-command", "sh", "--workspace", project, "--shell"
    with memory_cgroup(512, tmp_path) as group:
        [result] = await serve(group, script, [None], *flags)
    assert (result.value, result.failures) == (6, ())


async def test_programs_start_only_as_they_fit(tmp_path):
    program = (
        f"{shlex.quote(sys.executable)} -c \"import time; held = b'x' * (60 << 20); time.sleep(0.3); print('ok')\""
    )
    all_args = [{"run": run, "children": 8, "bytes": 5} for run in range(4)]
    with memory_cgroup(400, tmp_path) as group:
        results = await serve(group, PROMPTS, all_args, "--sandbox", "process", "--agent-command", program)
        assert group.kills == 0
    assert [result.value for result in results] == [["ok"] * 8] * 4


async def test_scripts_that_grow_together_are_put_back_and_pay_once(tmp_path):
    with ModelServer(lambda _: "ok") as server, memory_cgroup(400, tmp_path) as group:
        flags = "--sandbox", "process", "--model", "m", "--base-url", server.url
        results = await serve(group, f"await agent('first'); {HOLDS}", [{"megabytes": 120}] * 8, *flags)
    assert [result.value for result in results] == [120] * 8, group.log[-2000:]
    assert Counter(request.prompt for request in server.requests) == {"first": 8, "a": 8}


HOLDS_ITS_RUNS = """
import asyncio, sys, flowcage

async def slow(request):
    await asyncio.sleep(0.3)
    return flowcage.AgentReply(text="ok")

async def main():
    async with flowcage.Engine({"m": slow}, sandbox=flowcage.ProcessSandbox(), store="runs.db") as engine:
        runs = (engine.run(sys.argv[1], filename="a.js", args={"megabytes": 120}) for _ in range(8))
        assert [result.value or result.error for result in await asyncio.gather(*runs)] == [120] * 8

asyncio.run(main())
"""


def test_scripts_that_grow_together_also_finish_for_callers_who_hold_their_runs(tmp_path):
    with memory_cgroup(400, tmp_path) as group:
        assert group.start(sys.executable, "-c", HOLDS_ITS_RUNS, f"await agent('first'); {HOLDS}").wait() == 0, (
            group.log
        )
        assert group.kills > 0


async def test_a_script_that_could_never_fit_ends_alone_and_says_why(tmp_path):
    with memory_cgroup(256, tmp_path) as group:
        flags = "--sandbox", "process", "--agent-command", "echo ok"
        large, small = await serve(group, HOLDS, [{"megabytes": 230}, {"megabytes": 1}], *flags)
        assert group.kills == 0
    assert (large.error_code, small.value) == ("MEMORY_LIMIT", 1)
    assert "and not 256, to fit in the cgroup's memory limit of 256 MiB" in large.error


async def test_builds_in_workspaces_do_not_kill_each_other(tmp_path):
    project = tmp_path / "project"
    project.mkdir()
    (project / "build.py").write_text("import time\nheld = b'x' * (150 << 20)\ntime.sleep(0.5)")
    subprocess.run(["git", "init", "-q", project], check=True)
    with memory_cgroup(400, tmp_path) as group:
        flags = "--sandbox", "process", "--agent-command", "echo ok", "--workspace", project, "--shell"
        results = await serve(group, "return (await sh('/usr/bin/python3 build.py')).exitCode", [None] * 6, *flags)
        assert group.kills == 0
    assert [result.value for result in results] == [0] * 6, group.log[-2000:]


def test_a_worker_in_which_no_run_fits_refuses_to_start(tmp_path):
    with memory_cgroup(100, tmp_path) as group:
        assert group.start_worker("--sandbox", "process", "--agent-command", "true").wait() == 2
    said = " ".join(group.log.split())
    assert "not even one run fits in the cgroup's memory limit of 100 MiB" in said
    assert "raise that limit by at least" in said
