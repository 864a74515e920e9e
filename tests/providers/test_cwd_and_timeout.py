"""The options `cwd` and `timeoutMs` of one call."""

import json
import sys
from pathlib import Path

import pytest

from flowcage import AcpProvider, CommandProvider, Engine, Limits, ProcessSandbox
from flowcage.testing.model_server import Call, Hang, Reply
from tests.support.cli import Cli, read_until
from tests.support.engines import echo, never
from tests.support.model_children import scripted as scripted
from tests.support.repositories import make_repository
from tests.support.workspaces import bubblewrap  # noqa: F401

HEADER = "export const meta = {name: 'options', description: 'A test'}\n"
FILES = {"top.txt": "at the top", "AGENTS.md": "Be brief", "my api/src/a.txt": "needle", ".gitignore": "private/\n"}


@pytest.fixture
def project(tmp_path):
    project = make_repository(tmp_path / "project", FILES)
    (project / "private").mkdir()
    (project / "private/key.txt").write_text("hidden words")
    for name, target in {"out": "/usr", "data": ".git", "short": "my api/src"}.items():
        (project / name).symlink_to(target)
    return project


@pytest.fixture(params=["host", "workspace"])
def place(request, project):
    return (
        {"workspace": request.getfixturevalue("bubblewrap")(project, toolchains=False)}
        if request.param != "host"
        else {}
    )


async def run(provider, body, **settings):
    async with Engine({"p": provider}, sandbox=ProcessSandbox(warm=0), **settings) as engine:
        return await engine.run(HEADER + body)


async def test_a_command_starts_there(project, place):
    body = "return parallel([{cwd: 'my api'}, {cwd: './short/'}, {cwd: '.'}, {}].map(each => () => agent('x', each)))"
    result = await run(CommandProvider("pwd -P", cwd=project), body, **place)
    assert result.value == [str(project / folder) for folder in ("my api", "my api/src", "", "")]


async def test_a_cwd_does_not_choose_which_program_runs(project, place):
    (project / "agent.sh").write_text("echo the right one, in; ls")
    (project / "my api/agent.sh").write_text("echo another")
    result = await run(CommandProvider("sh agent.sh", cwd=project), "return agent('x', {cwd: 'my api'})", **place)
    assert result.value == "the right one, in\nagent.sh\nsrc"


async def test_so_it_does_in_a_worktree(project, place):
    result = await run(
        CommandProvider("ls", cwd=project), "return agent('x', {cwd: 'my api', isolation: 'worktree'})", **place
    )
    assert result.value == "src"


async def test_an_acp_agent_starts_there(project):
    agent = [sys.executable, str(Path(__file__).parents[1] / "support/acp_agent.py")]
    prompt = json.dumps(json.dumps(["describe"]))
    result = await run(AcpProvider(agent, cwd=project), f"return agent({prompt}, {{cwd: 'my api'}})")
    assert [json.loads(result.value)[name] for name in ("cwd", "process_cwd")] == [str(project / "my api")] * 2


async def test_a_models_paths_start_there_and_it_keeps_the_projects_instructions(project, place, scripted):
    calls = [
        Call("list_files", {}),
        Call("read_file", {"path": "src/a.txt"}),
        Call("search_files", {"pattern": "needle"}),
    ]
    calls += [Call("read_file", {"path": "../top.txt"}), Call("shell", {"command": "ls"})][: 1 + bool(place)]
    provider, server = scripted(Reply(calls=calls), "done", workspace=project)
    await run(provider, "return agent('x', {cwd: 'my api'})", **place)
    listed, read, found, above, *shell = server.requests[-1].tool_results
    assert (listed, "needle" in read, found.partition(":")[0], "at the top" in above) == (
        "src/a.txt",
        True,
        "src/a.txt",
        True,
    )
    assert shell == ["src\n[exit code 0]"] * bool(place)
    assert all(text in server.requests[0].system for text in ("Be brief", "start in its folder my api"))


async def test_an_ignored_folder_stays_unreadable_from_inside(project, scripted):
    calls = [
        Call("list_files", {}),
        Call("read_file", {"path": "key.txt"}),
        Call("search_files", {"pattern": "hidden"}),
    ]
    provider, server = scripted(Reply(calls=calls), "done", workspace=project)
    await run(provider, "return agent('x', {cwd: 'private'})")
    assert len(server.requests[-1].tool_results) == 3
    assert "hidden words" not in json.dumps(server.requests[-1].body)


async def test_a_cwd_that_leads_out_or_is_missing_is_refused_and_the_script_may_go_on(project, place):
    folders = ["..", "my api/../..", "/usr", "~", "", ".git/hooks", "a\0", "out", "out/bin", "data", "none", "top.txt"]
    body = f"return parallel({json.dumps(folders)}.map(cwd => () => agent('x', {{cwd}}).catch(error => error.message)))"
    messages = (await run(CommandProvider("pwd", cwd=project), body, **place)).value
    causes = ["must be a folder inside the project"] * 7 + ["leads out of the project"] * 3 + ["is not a folder"] * 2
    if place:
        # There, `.git` is a file.
        causes[9] = "'data' "
    assert [cause in message for cause, message in zip(causes, messages, strict=True)] == [True] * 12, messages


async def test_a_model_with_no_project_has_no_cwd(scripted):
    assert "add --workspace DIR" in (await run(scripted()[0], "await agent('x', {cwd: 'src'})")).error


@pytest.mark.parametrize(
    ("own", "hosts", "named"),
    [(20, None, "timeoutMs (20)"), (20, 600_000, "timeoutMs (20)"), (600_000, 20, "agent_timeout_ms (20)")],
)
async def test_the_lower_timeout_holds(own, hosts, named):
    result = await run(never, f"return agent('x', {{timeoutMs: {own}}})", limits=Limits(agent_timeout_ms=hosts))
    [failure] = result.failures
    assert (result.value, failure.kind, named in failure.reason) == (None, "timeout", True)
    assert any("timeoutMs can only lower" in warning for warning in result.warnings) == (own > 20)


@pytest.mark.parametrize("option", ["timeoutMs: 0", "timeoutMs: '5'", "cwd: 5", "thread: 5", "thread: ''"])
async def test_a_bad_value_is_refused(option):
    result = await run(echo, f"return agent('x', {{{option}}})")
    assert (result.error_code, option.partition(":")[0] in result.error) == ("INVALID_ARGUMENT", True)


@pytest.mark.slow
def test_after_a_kill_another_timeout_keeps_a_reply_and_another_cwd_does_not(project, scripted, tmp_path):
    hang, cli = Hang(), Cli(tmp_path)
    _, server = scripted(
        lambda request: hang if request.prompt == "slow" else request.system.rpartition("folder ")[2][:6]
    )

    def script(timeout, cwd):
        calls = [["a", {"cwd": "my api", "timeoutMs": 900_000 + timeout}], ["b", {"cwd": cwd}]]
        calls.append(["slow", {"timeoutMs": timeout}])
        body = ", ".join(f"await agent(...{json.dumps(call)})" for call in calls)
        return cli.write(cli.home / "s.js", f"{HEADER}return [{body}]")

    flags = ("--model", "m", "--base-url", server.url, "--workspace", ".", "--sandbox", "process")
    with cli.start("run", script(600_000, "my api"), *flags) as host:
        run_id = read_until(host.stderr, "run ").split("run ")[1].partition(":")[0]
        assert hang.started.wait(60)
        host.kill()
    done = cli.spawn("resume", run_id, "--script", script(50, "short"))
    assert done.value_with_losses == ["my api", "my api", None]
    assert [request.prompt for request in server.requests if request.prompt != "slow"] == ["a", "b", "b"]
