"""Starting sandboxes in a program that forks, or that is short of descriptors."""

import json

from tests.support.processes import run_host

FORKING = """
import os, subprocess, flowcage
os.environ.pop("GRPC_ENABLE_FORK_SUPPORT", None)

async def forks(request):
    # With a preexec_fn, subprocess forks as it always does on macOS.
    subprocess.run(["true"], check=True, preexec_fn=lambda: None)
    return flowcage.AgentReply(text=os.environ.get("GRPC_ENABLE_FORK_SUPPORT", "unset"))

sandbox = flowcage.ProcessSandbox(warm=0)
print(flowcage.run("await agent('a'); return agent('b')", {"p": forks}, sandbox=sandbox, filename="a").value)
"""

SHORT = """
import asyncio, json, os, resource, flowcage

async def outcome(engine):
    try:
        return (await engine.run("return 'ran'", filename="a")).value
    except flowcage.WorkflowError as error:
        return f"{error.code}: {error.message}"

async def main():
    most, outcomes = resource.getrlimit(resource.RLIMIT_NOFILE)[1], []
    async with flowcage.Engine({"p": print}, sandbox=flowcage.ProcessSandbox(warm=0)) as engine:
        for spare, runs in [*((spare, 1) for spare in range(8, 34)), (48, 12), (200, 1)]:
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
            resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + spare, most))
            outcomes += await asyncio.gather(*(outcome(engine) for _ in range(runs)))
    print(json.dumps(outcomes))

asyncio.run(main())
"""


def test_a_fork_prints_no_warning_of_grpcs_and_children_inherit_no_setting():
    assert run_host(FORKING) == "unset\n"


def test_running_out_of_descriptors_refuses_starts_until_there_are_some_again():
    outcomes = json.loads(run_host(SHORT))
    refusal = "SANDBOX_UNAVAILABLE: too few file descriptors are left to start a sandbox"
    assert {outcome.partition(" (")[0] for outcome in outcomes} == {refusal, "ran"}
    assert outcomes[-1] == "ran"
