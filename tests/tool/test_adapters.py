"""Each example in examples/adapters, under its real framework, against a scripted model."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from flowcage import WorkflowError
from flowcage.testing.model_server import Call, ModelServer
from flowcage.tool import RalphTool, WorkflowTool
from flowcage.tool.mcp import as_server
from tests.support.tools import call, clean_environment, engine_for

EXAMPLES = Path(__file__).parents[2] / "examples/adapters"
# Two mistakes, since frameworks that count retries allow one.
PARENT_CALLS = [
    call("return ("),
    call("return 1", args=["a.txt"]),
    call("return parallel(args.files.map((file) => () => agent(file)))", args={"files": ["a.txt", "b.txt"]}),
]


def model(request):
    results = request.tool_results
    if "workflow" not in request.tools:
        return results[0] if results else Call("read_file", {"path": request.prompt})
    return Call("workflow", PARENT_CALLS[len(results)]) if len(results) < len(PARENT_CALLS) else results[-1]


@pytest.mark.slow
@pytest.mark.docker
@pytest.mark.parametrize("framework", ["pydantic_ai", "openai_agents", "langchain"])
def test_a_parent_corrects_its_mistakes_and_completes_a_run(framework, tmp_path, tmp_path_factory):
    (tmp_path / "a.txt").write_text("apples")
    (tmp_path / "b.txt").write_text("beans")
    home = tmp_path_factory.mktemp("home")
    with ModelServer(model) as server:
        finished = subprocess.run(
            [sys.executable, EXAMPLES / f"with_{framework}.py", "m", "Use a workflow"],
            cwd=tmp_path,
            env=clean_environment(
                home,
                OPENAI_BASE_URL=server.url,
                OPENAI_API_KEY="dummy",
                OPENAI_AGENTS_DISABLE_TRACING="1",
            ),
            capture_output=True,
            text=True,
        )
    assert finished.returncode == 0, finished.stderr
    assert re.search(r"completed with 2 agents.*apples.*beans", finished.stdout, re.DOTALL)
    last = server.requests[-1]
    assert "SCRIPT_PARSE" in last.tool_results[0]
    assert "args must be an object" in last.tool_results[1]
    assert "only when the user expressly asks" in last.system
    assert last.tools["workflow"]["required"] == ["script", "meta"]
    [offered] = last.body["tools"]
    assert "pipeline(items, ...stages)" in offered["function"]["description"]
    assert not offered["function"].get("strict")


async def test_langchain_gets_an_error_status_or_the_whole_value(engine):
    from flowcage.tool.langchain import as_tools

    [tool] = as_tools(WorkflowTool(engine, max_result_chars=3))
    failed, completed = [
        await tool.ainvoke({"type": "tool_call", "id": "1", "name": "workflow", "args": call(script)})
        for script in ("return (", "return [1, 2, 3]")
    ]
    assert (failed.status, completed.status, completed.artifact) == ("error", "success", [1, 2, 3])


def test_two_tools_cannot_share_a_name(children, tmp_path):
    engine = engine_for(children, store=tmp_path)
    with pytest.raises(WorkflowError, match="two tools are named 'workflow_result'"):
        as_server(WorkflowTool(engine), RalphTool(engine, name="workflow_result"))


def test_the_tool_imports_no_framework():
    loaded = "import sys, flowcage.tool; print({'mcp', 'pydantic_ai', 'agents', 'langchain_core'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", loaded], text=True) == "set()\n"
