"""Whole runs with a workspace: scripts, models, function tools and commands, and the store."""

import re
import sqlite3
import subprocess
from contextlib import closing

import pytest

import flowcage
from flowcage import AcpProvider, AgentReply, AgentType, CommandProvider, Engine, Limits, ProcessSandbox
from flowcage.testing.model_server import Call, Reply
from flowcage.workspace.changes import read_changes
from tests.support.engines import echo
from tests.support.model_children import scripted  # noqa: F401
from tests.support.processes import ROOT
from tests.support.repositories import git, make_repository
from tests.support.workspaces import SLEEPERS

pytestmark = pytest.mark.slow

HEADER = "export const meta = {name: 'work', description: 'Work in a copy'}\n"


async def run(script, provider, workspace, *, args=None, **settings):
    async with Engine({"child": provider}, sandbox=ProcessSandbox(warm=0), workspace=workspace, **settings) as engine:
        return await engine.run(script if "export const" in script else HEADER + script, args=args)


def calling(*calls):
    """A model that makes `calls` one by one, and then says nothing of note."""
    return lambda request: calls[len(request.tool_results)] if len(request.tool_results) < len(calls) else "Done."


async def test_a_model_works_with_our_tools_and_under_claude_codes_names(kind, project, scripted):  # noqa: F811
    steps = [
        (Call("write_file", {"path": "src/new/c.py", "content": "x = 1\nx = 1\n"}), "wrote src/new/c.py"),
        (Call("edit_file", {"path": "src/new/c.py", "old_text": "1", "new_text": "2"}), "occurs 2 times"),
        (Call("Edit", {"file_path": "src/new/c.py", "old_string": "1", "new_string": "2", "replace_all": True}),
         "edited"),
        (Call("Read", {"file_path": f"{project}/src/new/c.py", "offset": 2, "limit": 1}), "2\tx = 2"),
        (Call("read_file", {"path": str(project.parent / "outside.txt")}), "No such file"),
        (Call("Bash", {"command": "rm src/b.txt; echo out; echo err >&2; exit 4", "description": "Try"}),
         "out\n[stderr]\nerr\n[exit code 4]"),
        (Call("Glob", {"pattern": "**/*.py"}), "src/new/c.py"),
        (Call("list_files", {"path": "src"}), "src/new/c.py"),
        (Call("Grep", {"pattern": r"(?i)X = \d", "glob": "c.*"}), "src/new/c.py:1:x = 2\nsrc/new/c.py:2:x = 2"),
        (Call("search_files", {"pattern": "one", "path": "a.txt"}), "a.txt:1:one"),
        (Call("search_files", {"pattern": "'; touch x; '"}), "[no matches]"),
        (Call("shell", {"command": "sleep 60", "timeout_ms": 50}), "killed after its timeout"),
    ]  # fmt: skip
    (project.parent / "outside.txt").write_text("the host's")
    provider, server = scripted(calling(*(call for call, _ in steps)))
    result = await run(
        "return [await agent('Work.'), (await sh('cat c.py', {cwd: 'src/new'})).stdout]", provider, kind(project)
    )
    assert (result.value, result.warnings) == (["Done.", "x = 2\nx = 2\n"], ())
    told = server.requests[-1].tool_results
    assert [text for text, (_, expected) in zip(told, steps, strict=True) if expected not in text] == []
    assert told[7] == "src/new/c.py"
    assert result.changes.files == ("src/b.txt", "src/new/c.py")
    assert git(project, "status", "--porcelain") == ""


@pytest.mark.parametrize(
    "options", ["agentType: 'Explore'", "disallowedTools: ['Bash']", "disallowedTools: ['Write(x)']"]
)
async def test_a_withheld_shell_is_not_there_under_another_name(bubblewrap, project, scripted, options):  # noqa: F811
    provider, server = scripted(calling(Call("Bash", {"command": "touch x"})))
    result = await run(f"return await agent('Work.', {{{options}}})", provider, bubblewrap(project))
    assert "there is no tool Bash" in server.requests[-1].tool_results[0]
    assert not result.changes


async def test_siblings_edits_of_one_file_all_arrive(bubblewrap, project, scripted):  # noqa: F811
    (project / "a.txt").write_text("<0> <1> <2> <3>")

    def model(request):
        edit = Call("edit_file", {"path": "a.txt", "old_text": f"<{request.prompt}>", "new_text": "x"})
        return "Done." if request.tool_results else edit

    script = "await parallel([0, 1, 2, 3].map((n) => () => agent(`${n}`))); return (await sh('cat a.txt')).stdout"
    assert (await run(script, scripted(model)[0], bubblewrap(project))).value == "x x x x"


async def test_a_function_tool_reaches_its_childs_worktree(bubblewrap, project, scripted):  # noqa: F811
    async def note() -> str:
        """Leave a note."""
        view = flowcage.current_request().workspace
        await view.write("note.txt", b"noted")
        return view.branch

    provider, server = scripted(lambda request: (request.tool_results or [Call("note")])[0], tools=[note])
    script = """const branch = await agent('Go.', {isolation: 'worktree'})
    return [branch, await sh(`git show ${branch}:note.txt`)]"""
    result = await run(script, provider, bubblewrap(project))
    branch, shown = result.value
    assert shown == {"exitCode": 0, "stdout": "noted", "stderr": ""}
    assert branch in server.requests[0].system
    assert (result.changes.files, result.changes.branches) == ((), (branch,))


async def test_an_agent_types_worktree_is_committed_with_its_reply(bubblewrap, project, tmp_path):
    provider = CommandProvider("sh", agent_types={"apart": AgentType(prompt="", isolation="worktree")})
    stored = []

    settings = {"sandbox": ProcessSandbox(warm=0), "workspace": bubblewrap(project), "store": tmp_path / "runs.db"}
    async with Engine({"child": provider}, **settings) as engine:
        engine.subscribe(
            lambda event: (
                isinstance(event, flowcage.AgentEndEvent) and stored.append(engine.store.workspace(event.run.id))
            )
        )
        result = await engine.run(HEADER + "return await agent('touch x; echo $FLOWCAGE_BRANCH', {agentType: 'apart'})")
    assert (await read_changes(*stored[0], branch=result.value)).files == ("x",)


async def test_a_command_child_runs_inside_with_none_of_the_hosts_variables(kind, project, monkeypatch):
    monkeypatch.setenv("FLOWCAGE_CANARY", "CANARY")
    agent = """echo '{"input_tokens": 3, "output_tokens": 4}' >$FLOWCAGE_USAGE_FILE; eval "$(cat)" """
    script = r"""return [
      await agent('echo $FLOWCAGE_LABEL$FLOWCAGE_CANARY $PWD; touch made', {label: 'first'}),
      await agent('echo [1]', {schema: {type: 'object'}}),
      await agent("printf '\\377'"),
      await agent('echo oh no >&2; exit 7'),
      await agent('sleep 60'),
    ]"""
    provider = CommandProvider(["sh", "-c", agent], cwd=project / "src")
    result = await run(script, provider, kind(project, command_timeout_ms=3000))
    assert result.value == [f"first {project}/src", None, None, None, None]
    assert [failure.kind for failure in result.failures] == ["invalid_output", "invalid_output", "error", "timeout"]
    assert result.failures[2].reason.endswith("status 7: oh no")
    assert (result.usage.output_tokens, result.changes.files) == (20, ("src/made",))


async def test_the_tool_says_that_its_changes_are_not_applied(bubblewrap, project):
    async with Engine({"child": echo}, sandbox=ProcessSandbox(warm=0), workspace=bubblewrap(project)) as engine:
        meta = {"name": "work", "description": "Work in a copy"}
        answer = await flowcage.WorkflowTool(engine).call({"script": "await sh('touch x'); return 1", "meta": meta})
    assert "It changed 1 file in its private copy" in answer.text


async def test_a_program_that_is_meant_for_the_cage_never_runs_on_the_host(bubblewrap, project, tmp_path):
    result = await run("return await agent('x')", AcpProvider(["touch", str(tmp_path / "ran")]), bubblewrap(project))
    assert "did not start an ACP session" in result.error
    result = await run("return await agent('x')", CommandProvider(f"touch {tmp_path}/ran", workspace_only=True), None)
    assert "workspace_only" in result.error
    assert not (tmp_path / "ran").exists()


async def test_a_workspace_that_cannot_start_ends_the_run_before_a_model_is_paid(bubblewrap, project, scripted):  # noqa: F811
    provider, server = scripted()
    for script in ("return await parallel([() => agent('a'), () => agent('b')])", "return await sh('true')"):
        result = await run(script, provider, bubblewrap(project, setup="exit 9"))
        assert ("exited with 9" in result.error, result.warnings) == (True, ())
    assert server.requests == []


async def test_a_childs_timeout_kills_its_command_and_spares_its_sibling(bubblewrap, project):
    async def child(request):
        return AgentReply(text=(await request.workspace.run(request.prompt)).stdout)

    script = """await sh('mkfifo /tmp/go')
    const sibling = sh('cat /tmp/go')
    const late = await agent('setsid sleep 77 & wait')
    const left = await sh('echo alive >/tmp/go; ' + args)
    return [late, left.stdout, (await sibling).stdout]"""
    result = await run(script, child, bubblewrap(project), args=SLEEPERS, limits=Limits(agent_timeout_ms=1000))
    assert result.value == [None, "0\n", "alive\n"]


async def test_sixteen_children_share_one_copy_and_runs_share_one_stored_base(bubblewrap, project, tmp_path):
    script = """await parallel(args.map((n) => () => sh(`echo ${n} >>a.txt`)))
    return (await sh('wc -l <a.txt; cat built/n')).stdout"""
    workspace = bubblewrap(project, setup="mkdir -p built; echo once >>built/n")
    for _ in range(2):
        result = await run(script, echo, workspace, args=list(range(16)), store=tmp_path / "runs.db")
        assert result.value == "17\nonce\n"
    with closing(sqlite3.connect(tmp_path / "runs.db")) as database:
        assert database.execute("SELECT count(DISTINCT object) FROM entries WHERE kind = 'base'").fetchone() == (1,)


async def test_the_example_merges_the_fixes_that_pass_and_its_patch_applies(kind, tmp_path, scripted):  # noqa: F811
    names = ("cart", "tax", "stock", "fine")
    files = {f"{name}.py": f"def answer():\n    return {42 if name == 'fine' else 0}\n" for name in names}
    files |= {f"test_{name}.py": f"import {name}\nassert {name}.answer() == 42\n" for name in names}
    project = make_repository(tmp_path / "shop", files)
    (project / "tax.py").write_text(files["tax.py"] + "# uncommitted\n")

    def model(request):
        name = re.search(r"test_(\w+)", request.prompt)[1]
        if request.tool_results:
            return Call("structured_output", {"branch": re.search(r"flowcage/\w+", request.system)[0], "summary": name})
        answer = "41" if name == "stock" else "42"
        return Reply(calls=[Call("edit_file", {"path": f"{name}.py", "old_text": "0", "new_text": answer})])

    script, args = (ROOT / "examples/workspace/fix.js").read_text(), {"test": "python3 -B"}
    result = await run(
        script, scripted(model)[0], kind(project), args=args | {"modules": [f"test_{n}.py" for n in names]}
    )
    assert [outcome["status"] for outcome in result.value] == ["merged", "merged", "still fails"]
    assert (result.changes.files, result.warnings) == (("cart.py", "tax.py"), ())
    subprocess.run(["git", "apply"], input=result.changes.patch, cwd=project, check=True)
    assert (project / "tax.py").read_text() == "def answer():\n    return 42\n# uncommitted\n"
