"""A cloned repository has links wherever flowcage looks or writes. Each leads to a folder of canaries."""

import shutil

import pytest

from flowcage import AgentRequest, WorkflowError
from flowcage.project.workflows import find_by_path, saved_workflows
from flowcage.providers.agent_types import find_agent_type
from flowcage.workspace.host_worktrees import working_directory
from tests.support.cli import Cli
from tests.support.repositories import git, make_repository

CANARIES = {
    "notes.md": "CANARY",
    "agents/notes.md": "CANARY",
    "workflows/job.js": "CANARY",
    "job.js": "CANARY",
    "args.json": '"CANARY"',
    "config.toml": "CANARY = 1",
}
ISOLATED = AgentRequest(prompt="p", isolation="worktree")
RUN = ("run", "hello.js", "--sandbox", "process")


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target)


@pytest.fixture
def outside(tmp_path):
    folder = tmp_path / "outside"
    for name, text in CANARIES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    before = sorted(folder.rglob("*"))
    yield folder
    assert sorted(folder.rglob("*")) == before
    assert {name: (folder / name).read_text() for name in CANARIES} == CANARIES


@pytest.fixture
def cli(tmp_path, monkeypatch):
    cli = Cli(tmp_path)
    monkeypatch.setenv("HOME", str(cli.home))
    monkeypatch.delenv("CLAUDE_CONFIG_DIR", raising=False)
    make_repository(cli.cwd, {"hello.js": "return args", "src/a.txt": "a"})
    return cli


LOOKED_UP = [
    {".claude": "."},
    {".claude/agents": "agents", ".flowcage/workflows": "workflows"},
    {".claude/agents/notes.md": "notes.md", ".claude/workflows/job.js": "job.js"},
]


@pytest.mark.parametrize("links", LOOKED_UP)
@pytest.mark.parametrize("in_git", [True, False])
def test_nothing_is_looked_up_outside(cli, outside, links, in_git):
    if not in_git:
        shutil.rmtree(cli.cwd / ".git")
    # A home folder in git does not make one repository of all that is below it.
    git(cli.cwd.parent, "init")
    for name, target in links.items():
        link(cli.cwd / name, outside / target)
    assert saved_workflows(cli.cwd / "src") == {}
    with pytest.raises(WorkflowError, match="unknown agentType"):
        find_agent_type("notes", None, cli.cwd / "src")
    for folder in (".claude", ".flowcage"):
        with pytest.raises(WorkflowError, match="no link that leads out"):
            find_by_path(cli.cwd, f"{folder}/workflows/job.js")


@pytest.mark.parametrize("links", LOOKED_UP)
def test_links_in_the_home_folder_are_the_users(cli, outside, links):
    for name, target in links.items():
        link(cli.home / name, outside / target)
    assert find_agent_type("notes", None, cli.cwd).prompt == "CANARY"
    assert find_by_path(cli.cwd, str(saved_workflows(cli.cwd)["job"])).read_text() == "CANARY"


def test_a_link_within_the_repository_is_followed_and_one_out_is_named(cli, outside, caplog):
    cli.write("shared/job.js", "")
    link(cli.cwd / "src/.claude/workflows", cli.cwd / "shared")
    link(cli.cwd / ".claude", outside)
    assert saved_workflows(cli.cwd / "src") == {"job": cli.cwd / "src/.claude/workflows/job.js"}
    assert f"{cli.cwd}/.claude/workflows is not read" in caplog.text


@pytest.mark.parametrize(
    ("name", "target"),
    [
        (".flowcage", "."),
        (".flowcage/worktrees", "."),
        (".flowcage/worktrees/.gitignore", "notes.md"),
        (".flowcage/worktrees/.gitignore", "new"),
        (".git/flowcage-worktrees.lock", "notes.md"),
    ],
)
async def test_no_worktree_is_made_through_a_link(cli, outside, name, target):
    link(cli.cwd / name, outside / target)
    with pytest.raises(WorkflowError, match="link"):
        async with working_directory(cli.cwd, ISOLATED):
            pass


async def test_a_child_is_not_put_where_a_committed_link_leads(cli, outside):
    link(cli.cwd / "work", outside)
    git(cli.cwd, "add", ".")
    git(cli.cwd, "commit", "--message=Link")
    (cli.cwd / "work").unlink()
    (cli.cwd / "work/new").mkdir(parents=True)
    with pytest.raises(WorkflowError, match="work is a link"):
        async with working_directory(cli.cwd / "work/new", ISOLATED):
            pass


async def test_a_folder_that_poses_as_a_repository_is_not_taken_for_one(cli, outside):
    git(cli.cwd, "clone", "--bare", ".", "posing")
    git(cli.cwd, "config", "--file=posing/config", "core.bare", "false")
    git(cli.cwd, "config", "--file=posing/config", "core.worktree", str(outside))
    with pytest.raises(WorkflowError, match="bare repository"):
        async with working_directory(cli.cwd / "posing", ISOLATED):
            pass


@pytest.mark.parametrize(
    ("name", "target", "command"),
    [
        ("flowcage.toml", "config.toml", (*RUN, "--dry-run")),
        ("ralph", "job.js", ("run", "ralph", "--dry-run", "--sandbox", "process")),
        ("args.json", "args.json", (*RUN, "--dry-run", "--args", "@args.json")),
        ("docs", ".", (*RUN, "--model", "m", "--base-url", "http://127.0.0.1:1", "--workspace", "docs")),
        ("runs.db", "new.db", (*RUN, "--agent-command", "cat", "--store", "runs.db")),
        ("runs.db-locks", ".", (*RUN, "--agent-command", "cat", "--store", "runs.db")),
        (".flowcage", ".", (*RUN, "--agent-command", "cat", "--config", "mine.toml")),
        (".flowcage", ".", ("runs", "--store", ".flowcage/runs.db")),
    ],
)
def test_no_command_follows_a_link_out(cli, outside, name, target, command):
    cli.write("mine.toml", "store = '.flowcage/runs.db'")
    link(cli.cwd / name, outside / target)
    done = cli(*command)
    assert done.returncode == 2
    assert f"{name} is a link that leads out" in done.stderr
    assert "CANARY" not in done.stdout + done.stderr


def test_no_report_is_written_through_a_link(cli, outside):
    run_id = cli(*RUN, "--agent-command", "cat").run_id
    link(cli.cwd / f"flowcage-{run_id}.html", outside / "new.html")
    link(cli.cwd / "out", outside)
    assert "not a regular file" in cli("report", run_id).stderr
    assert "out is a link" in cli("report", run_id, "-o", "out/new.html").stderr


@pytest.mark.slow
def test_a_server_never_offers_the_whole_home_folder(cli):
    serve = ("mcp", "--sandbox", "process", "--model", "m", "--base-url", "http://127.0.0.1:1", "--workspace")
    for cwd, workspace in [("/", "."), (cli.home, "./"), (cli.cwd, ".."), (cli.cwd, cli.home)]:
        done = cli(*serve, workspace, cwd=cwd)
        assert (done.returncode, "whole home folder" in done.stderr) == (2, True)
    assert "serving MCP" in cli.spawn(*serve, ".").stderr
