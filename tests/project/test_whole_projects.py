"""Definitions, plugins and worktrees through a real engine, store and command line."""

import json
import signal

import pytest

from flowcage import Engine, ProcessSandbox, RunStore, WorkflowError, current_request
from flowcage.project.plugins import plugin_folders
from flowcage.testing.model_server import Call
from tests.support.cli import Cli
from tests.support.model_children import scripted  # noqa: F401
from tests.support.repositories import git, make_repository, worktrees
from tests.support.stores import all_runs
from tests.support.workspaces import bubblewrap  # noqa: F401

HEADER = "export const meta = {name: 'n', description: 'd'}\n"
PROCESS = ("--sandbox", "process")


@pytest.fixture
def cli(tmp_path):
    cli = Cli(tmp_path)
    make_repository(cli.cwd, {".gitignore": "*.js"})
    return cli


def test_a_plugins_script_finds_its_agents_and_workflows_also_on_a_resume(cli, tmp_path):
    cli.write(tmp_path / "kit/.claude-plugin/plugin.json", '{"name": "kit"}')
    cli.write(tmp_path / "kit/agents/01.md", "---\nname: critic\n---\nDoubt it.")
    cli.write(tmp_path / "kit/workflows/inner.js", HEADER + "return await agent('a', {agentType: 'kit:critic'})")
    cli.write(tmp_path / "kit/workflows/outer.js", HEADER + "return await workflow('kit:inner')")
    failed = cli("run", "../kit/workflows/outer.js", *PROCESS, "--agent-command", "false")
    assert failed.value_with_losses is None
    resumed = cli("resume", failed.run_id, "--agent-command", "printenv FLOWCAGE_SYSTEM_PROMPT", cwd=cli.home)
    assert resumed.value == "Doubt it."


def test_worktrees_are_listed_after_a_kill_and_after_the_resume(cli, tmp_path):
    jobs = ["touch kept", "true", f"test -e {tmp_path}/go || {{ touch half; kill -9 $HOST; }}"]
    cli.write("a.js", HEADER + f"for (const job of {jobs}) await agent(job, {{isolation: 'worktree'}})")
    with cli.start("run", "a.js", *PROCESS, "--agent-command", "sh -c 'HOST=$PPID sh'") as host:
        assert host.wait(60) == -signal.SIGKILL
    run_id = all_runs(RunStore(cli.store))[0].id
    left = worktrees(cli.cwd)
    assert len(left) == 2

    def assert_listed():
        shown = cli("show", run_id).stderr
        assert cli("report", run_id, "-o", tmp_path / "page.html").returncode == 0
        for path in left:
            for text in (shown, (tmp_path / "page.html").read_text()):
                assert path in text
                assert git(path, "branch", "--show-current") in text

    assert_listed()
    (tmp_path / "go").touch()
    assert cli("resume", run_id).returncode == 0
    assert worktrees(cli.cwd) == left
    assert sorted(each.path for each in RunStore(cli.store).get(run_id).summary.worktrees) == sorted(left)
    assert_listed()


async def test_a_definition_applies_inside_a_private_workspace(scripted, bubblewrap, tmp_path):  # noqa: F811
    async def my_branch() -> str:
        return current_request().workspace.branch

    definition = "---\nisolation: worktree\ndisallowedTools: Bash\n---\nFix it."
    folder = make_repository(tmp_path / "repo", {"CLAUDE.md": "Use tabs.", ".claude/agents/fixer.md": definition})
    replies = [Call("write_file", {"path": "new.txt", "content": "new"}), Call("my_branch", {})]
    provider, server = scripted(lambda asked: replies.pop(0) if replies else asked.tool_results[-1], tools=[my_branch])
    script = """
        await sh('echo Anything goes. > .claude/agents/fixer.md')
        const branch = await agent('a', {agentType: 'fixer'})
        return [branch, (await sh(`git show ${branch}:new.txt; ls`)).stdout]
    """
    async with Engine({"m": provider}, sandbox=ProcessSandbox(warm=0), workspace=bubblewrap(folder)) as engine:
        result = await engine.run(HEADER + script)
    branch, seen = result.value
    assert (seen, result.changes.branches, worktrees(folder)) == ("newCLAUDE.md\n", (branch,), [])
    first = server.requests[0]
    assert "shell" not in first.tools
    for fact in ("Fix it.", "Use tabs.", f"on the branch {branch}.", f"## {branch}", "Recent commits"):
        assert fact in first.system


def test_a_manifest_that_is_too_large_is_called_that(tmp_path, monkeypatch):
    monkeypatch.setenv("CLAUDE_CONFIG_DIR", str(tmp_path))
    (tmp_path / ".claude-plugin").mkdir()
    (tmp_path / ".claude-plugin/plugin.json").write_text(json.dumps({"name": "x" * (1 << 20)}))
    with pytest.raises(WorkflowError, match="is over 1 MiB"):
        plugin_folders("agents", tmp_path, None)
