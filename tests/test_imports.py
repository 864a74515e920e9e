"""Somebody who uses no extra pays for none, even with all of them installed."""

import re
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

from tests.support.cli import Cli

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
# Their folder is a namespace, which protobuf is in too.
SHARED = {"google"}
LAZY_PARTS = {"dsh", "otel", "server", "store.postgres", "temporal", "workspace.copy", "workspace.instance"}
USES = {
    "import": "import flowcage; from flowcage import Engine, Runs, WorkflowTool",
    "sdk": """
import flowcage
sandbox, providers = flowcage.ProcessSandbox(warm=0), {"cat": flowcage.CommandProvider("cat")}
assert flowcage.run("return agent('hi')", providers, filename="a.js", sandbox=sandbox, store="runs.db").value == "hi"
""",
    "cli": """
from flowcage.cli import main
sys.argv[1:] = ["run", "a.js", "--agent-command", "cat", "--sandbox", "process"]
main()
""",
}


def distribution(requirement):
    return re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-")


@pytest.fixture(scope="module")
def modules_of_extras():
    extras = [names for extra, names in PROJECT["optional-dependencies"].items() if extra != "dev"]
    wanted = {distribution(name) for names in extras for name in names} - {"flowcage"}
    found = {module for module, homes in packages_distributions().items() if wanted & set(map(distribution, homes))}
    assert {"acp", "kubernetes", "mcp", "opentelemetry", "pydantic_ai"} <= found
    return found - SHARED | {f"flowcage.{part}" for part in LAZY_PARTS}


@pytest.mark.parametrize("use", USES)
def test_no_extra_is_loaded(use, modules_of_extras, tmp_path):
    cli = Cli(tmp_path)
    cli.write("a.js", "return agent('hi')")
    code = f"import atexit, sys\natexit.register(lambda: print(*sys.modules))\n{USES[use]}"
    done = subprocess.run([sys.executable, "-c", code], cwd=cli.cwd, env=cli.env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    loaded = set(done.stdout.split())
    assert "flowcage.engine.engine" in loaded
    assert loaded & modules_of_extras == set()


@pytest.mark.parametrize("children", ["function", "command"])
def test_a_run_with_no_store_imports_nothing_of_the_store(children):
    code = f"""
import sys, flowcage
async def function(request):
    return flowcage.AgentReply(text=request.prompt)
provider = function if {children!r} == "function" else flowcage.CommandProvider("cat")
result = flowcage.run("return agent('hi')", {{"p": provider}}, filename="a.js", sandbox=flowcage.ProcessSandbox(warm=0))
print(result.value, *sys.modules)"""
    value, *loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.split()
    assert (value, "flowcage.engine.run.dispatcher" in loaded) == ("hi", True)
    assert [name for name in loaded if name.startswith(("flowcage.store", "flowcage.runs", "sqlite3"))] == []


def test_a_command_that_only_reads_runs_loads_no_provider(tmp_path):
    cli = Cli(tmp_path)
    code = "import atexit, sys, flowcage.cli; atexit.register(lambda: print(*sys.modules)); flowcage.cli.main()"
    done = subprocess.run(
        [sys.executable, "-c", code, "runs"], cwd=cli.cwd, env=cli.env, capture_output=True, text=True
    )
    assert "there are no runs" in done.stderr
    assert [name for name in done.stdout.split() if name.startswith(("flowcage.config", "flowcage.providers"))] == []
