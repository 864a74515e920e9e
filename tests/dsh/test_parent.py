"""The real dsh as the parent: it loads `flowcage mcp`, whose runs are in real containers. Only models are scripted."""

import re
import subprocess

import pytest

from flowcage.testing.model_server import Call, ModelServer
from tests.support.tools import META, stdio_server

pytestmark = [pytest.mark.opt_in("dsh"), pytest.mark.docker, pytest.mark.timeout(600)]

WORKFLOW = "mcp__flowcage__workflow"
BODY = "return parallel(args.words.map((word) => () => agent(word)))"
RUN_DSH = """
import sys
from deepseek_harness import DeepSeekHarness

with DeepSeekHarness(provider="local", model="m", patches=(sys.argv[1],), initialize_timeout_seconds=300) as harness:
    print(harness.run("Use a workflow").final_response)
"""


@pytest.mark.parametrize(
    ("dialect", "script"),
    [("harness", {"script": BODY, "meta": META}), ("claude-code", {"script": f"export const meta = {META}\n{BODY}"})],
)
def test_dsh_corrects_a_script_then_runs_it_in_the_foreground_and_the_background(dsh, tmp_path, dialect, script):
    def parent(request):
        match request.tool_results:
            # dsh also asks for a title, offering no tools.
            case _ if not request.tools:
                return "A title"
            case []:
                return Call(WORKFLOW, script | {"script": script["script"] + ")"})
            case [_]:
                return Call(WORKFLOW, script | {"args": {"words": ["one", "two"]}})
            case [_, _]:
                return Call(WORKFLOW, script | {"args": {"words": ["later"]}, "run_in_background": True})
            case [_, _, started]:
                return Call(f"{WORKFLOW}_result", {"runId": re.search(r"run (\w+)", started)[1]})
            case results:
                return "\n=====\n".join(results)

    with ModelServer(parent) as parents, ModelServer() as children:
        server = stdio_server(tmp_path, "--model", "m", "--base-url", children.url, "--dialect", dialect)
        client = {"serverName": "flowcage", "transport": "stdio", "toolCallTimeoutMs": 300_000}
        client |= {"command": server.command, "args": server.args, "env": server.env}
        patch = dsh.patch_file(
            parents.url,
            {"id": "tool-workflow", "disabled": True},
            {"insert": [{"id": "mcp-flowcage", "name": "@deepseek-ai/dsh-mcp-client", "config": client}]},
        )
        finished = subprocess.run(
            [dsh.programs / "python", "-c", RUN_DSH, patch],
            cwd=tmp_path,
            env=dsh.environment(),
            capture_output=True,
            text=True,
        )

    assert finished.returncode == 0, finished.stderr
    refused, completed, started, collected = finished.stdout.split("\n=====\n")
    assert "SCRIPT_PARSE" in refused
    assert 'Result:\n[\n  "echo:one",\n  "echo:two"\n]' in completed
    assert "has started in the background" in started
    assert '"echo:later"' in collected
    assert sorted(request.prompt for request in children.requests) == ["later", "one", "two"]
    offered = next(request.tools for request in parents.requests if request.tools)
    assert {name for name in offered if "workflow" in name} == {WORKFLOW, f"{WORKFLOW}_result", f"{WORKFLOW}_cancel"}
