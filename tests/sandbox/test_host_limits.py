"""Starting sandboxes in a program that is short of descriptors."""

import json

from tests.support.processes import run_host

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


def test_running_out_of_descriptors_refuses_starts_until_there_are_some_again():
    outcomes = json.loads(run_host(SHORT))
    refusal = "SANDBOX_UNAVAILABLE: too few file descriptors are left to start a sandbox"
    assert {outcome.partition(" (")[0] for outcome in outcomes} == {refusal, "ran"}
    assert outcomes[-1] == "ran"
