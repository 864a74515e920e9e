import pytest

from flowcage.testing.model_server import ModelServer

DRY = ("--dry-run", "--sandbox", "process")
SCRIPT = """
export const meta = {name: 'n', description: 'd', phases: [{title: 'Score'}, {title: 'Fix'}]}
phase('Score')
const schema = {type: 'object', properties: {score: {type: 'integer', minimum: 1, maximum: 1e9}}, required: ['score']}
const replies = await parallel(['fast', 'fast', undefined].map(model => () => agent('rate', {schema, model})))
return replies.map(reply => reply.score)
"""


def test_it_reports_phases_agents_and_models_and_stores_nothing(cli):
    cli.write("a.js", SCRIPT)
    done = cli("run", "a.js", *DRY)
    assert [1 <= score <= 1e9 for score in done.value] == [True] * 3
    assert "  Score: 3 agents (2 on fast, 1 on the default model)\n  Fix: never reached\n" in done.stderr
    assert not cli.store.exists()
    assert cli("run", "a.js", *DRY, "--seed", "1").value != done.value


def test_failing_children_expose_a_missing_null_check(cli):
    cli.write("a.js", SCRIPT)
    done = cli("run", "a.js", *DRY, "--fail-rate", "1")
    assert done.returncode == 1
    assert "a.js:6" in done.stderr
    assert "resume" not in done.stderr


def test_it_makes_up_the_answers_to_questions(cli):
    script = """
    while (await ask('Go on?') !== 'yes') await agent('Try again')
    return [await ask('How many?', {schema: {type: 'integer', minimum: 3, maximum: 3}}), await agent('Next')]"""
    done = cli("run", cli.write("a.js", script), *DRY)
    assert done.value[0] == 3
    assert done.stderr.count("makes up the answers to ask()") == 1
    cli.write("a.js", "return ask('?', {schema: {type: 'integer', minimum: 2, maximum: 1}})")
    done = cli("run", "a.js", *DRY)
    assert (done.returncode, "found no answer that fits the schema" in done.stderr) == (1, True)


LACKING = """export const meta = {name: 'n', description: 'd'}
await agent('a', {agentType: 'fixer'})
await agent('b', {agentType: 'nobody', model: 'huge'})
await agent('c', {isolation: 'worktree'})
"""


@pytest.fixture
def model(cli):
    """The flags of a model whose server must not be contacted."""
    cli.write(".claude/agents/fixer.md", "---\ntools: Read, Bash\n---\nFix it.")
    with ModelServer() as server:
        yield "--model", "m", "--base-url", server.url
    assert server.requests == []


def test_check_says_all_that_a_provider_lacks(cli, model):
    cli.write("a.js", LACKING)
    assert cli("check", "a.js", "--sandbox", "process").returncode == 0
    done = cli("check", "a.js", "--sandbox", "process", *model, "--workspace", ".")
    starts = [
        "a.js:2: warning: agent type 'fixer' runs without Bash:",
        "a.js:4: warning: a child can read its worktree but not change it",
        "a.js:3: agent(): unknown agentType 'nobody'",
        "a.js:3: the host has not configured model 'huge'",
        "a.js:4: isolation: 'worktree' needs git",
    ]
    assert [line[: len(start)] for line, start in zip(done.stdout.splitlines(), starts, strict=True)] == starts
    assert done.returncode == 1


def test_a_dry_run_ends_where_its_provider_would(cli, model):
    cli.write("a.js", LACKING.replace("agentType: 'nobody', model: 'huge'", "model: 'hu' + 'ge'"))
    assert cli("run", "a.js", *DRY).returncode == 0
    done = cli("run", "a.js", *DRY, *model)
    assert done.returncode == 1
    assert "runs without Read, Bash" in done.stderr
    assert "has not configured model 'huge'" in done.stderr
    assert not cli.store.exists()


def test_check_says_that_a_thread_or_a_folder_cannot_be_had(cli, model):
    cli.write("a.js", "export const meta = {name: 'n', description: 'd'}\nawait agent('a', {thread: 't', cwd: 'src'})")
    check = ("check", "a.js", "--sandbox", "process")
    assert "a.js:2: agent() option 'thread' needs a model" in cli(*check, "--agent-command", "cat").stdout
    assert "a.js:2: agent() option 'cwd' needs a project" in cli(*check, *model).stdout
    assert cli(*check, *model, "--workspace", ".").returncode == 0


def test_a_command_is_checked_and_never_started(cli):
    cli.write(".claude/agents/fixer.md", "---\ndisallowedTools: Bash\n---\n")
    cli.write("a.js", LACKING)
    for command in [("check", "a.js", "--sandbox", "process"), ("run", "a.js", *DRY)]:
        done = cli(*command, "--agent-command", "touch started")
        assert (done.returncode, "cannot be enforced on a command" in done.stdout + done.stderr) == (1, True)
    assert not (cli.cwd / "started").exists()


@pytest.mark.parametrize("command", [("check",), ("run", "--dry-run"), ("run",)])
def test_a_model_with_no_tools_is_said_once(cli, command):
    cli.write("a.js", "return [await agent('a'), await agent('b')]")
    with ModelServer() as server:
        for more, times in [((), 1), (("--workspace", "."), 0)]:
            done = cli(*command, "a.js", "--sandbox", "process", "--model", "m", "--base-url", server.url, *more)
            assert (done.returncode, (done.stdout + done.stderr).count("no tools and no workspace")) == (0, times)
