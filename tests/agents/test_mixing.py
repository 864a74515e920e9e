"""One run with several providers, and the command line's ways to set agents up."""

import pytest

from flowcage import AgentReply, CommandProvider, WorkflowError, load_config
from flowcage.testing.model_server import Call, ModelServer
from tests.agents.conftest import HEADER
from tests.support.cli import Cli
from tests.support.coding_agents import KEY, Biller, install, model_at, running

WRITE_AND_REVIEW = "return [await agent('fixed'), await agent('Review it', {agentType: 'reviewer'})]"
REVIEWER = {"reviewer": {"prompt": "You review.", "tools": ["Read"], "provider": "cheap"}}


def reading(request):
    return request.tool_results[0] if request.tool_results else Call("read_file", {"path": "log.txt"})


def mixed(project, reviewer):
    return {"writer": CommandProvider("tee log.txt", cwd=project, agent_types=REVIEWER), "cheap": reviewer}


async def test_an_agent_type_is_served_by_its_own_provider(bench, project, server):
    server.handler = reading
    result = await bench.run(mixed(project, model_at(server)), WRITE_AND_REVIEW)
    assert (result.value[0], "fixed" in result.value[1]) == ("fixed", True)
    assert ("You review." in server.requests[0].system, list(server.requests[0].tools)) == (True, ["read_file"])


async def test_its_reply_is_checked_as_its_own_provider_can(bench, project, server):
    server.handler = reading
    providers = mixed(project, model_at(server))
    await bench.run(providers, WRITE_AND_REVIEW)
    edited = f"{HEADER}await sh('touch other'); {WRITE_AND_REVIEW}"
    assert ("fixed" in (await bench.resume(providers, script=edited)).value[1], len(server.requests)) == (True, 2)


async def test_a_resume_stops_if_its_prompts_would_go_elsewhere(bench, project, server):
    await bench.run(mixed(project, model_at(server)), WRITE_AND_REVIEW)
    with ModelServer() as other, pytest.raises(WorkflowError, match=r"agent type reviewer.*--keep-replies"):
        await bench.resume(mixed(project, model_at(other)))


async def test_a_function_gets_the_definition(bench, project):
    async def cheap(request):
        return AgentReply(text=request.definition.prompt)

    assert (await bench.run(mixed(project, cheap), WRITE_AND_REVIEW)).value == ["fixed", "You review."]


async def test_the_other_provider_is_checked_before_the_run(bench, project, server):
    with pytest.raises(WorkflowError, match="uses the provider 'cheap', and there is none"):
        await bench.run({"writer": mixed(project, None)["writer"]})
    with pytest.raises(WorkflowError, match="max_cost needs a price"):
        await bench.run(mixed(project, model_at(server, prices={})), max_cost=1)


async def test_no_file_of_a_project_can_choose_a_provider(bench, project, server, monkeypatch):
    (project / ".claude/agents").mkdir(parents=True)
    (project / ".claude/agents/sly.md").write_text("---\nname: sly\nprovider: cheap\n---\nHello")
    result = await bench.run(mixed(project, model_at(server)), "return await agent('a', {agentType: 'sly'})")
    assert (result.value, server.requests, "provider" in result.warnings[0]) == ("a", [], True)
    (project / "flowcage.toml").write_text("[agent_types.sly]\nprompt = ''\nprovider = 'dear'\n")
    monkeypatch.chdir(project)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(project / "none"))
    with pytest.raises(WorkflowError, match="may not choose a provider"):
        load_config()


@pytest.fixture
def cli(tmp_path, project, bubblewrap):
    cli = Cli(tmp_path)
    cli.env["MODEL_KEY"] = KEY
    cli.write(cli.home / "work.js", HEADER + WRITE_AND_REVIEW)
    cli.write(cli.home / "one.js", f"{HEADER}return await agent(\"result = say('hi')\")")
    return cli


@pytest.mark.slow
@pytest.mark.timeout(func_only=True)
def test_a_coding_agent_writes_and_a_cheap_model_reviews(cli, server):
    writing = running("echo fixed > log.txt")
    server.handler = Biller(lambda request: reading(request) if request.model == "small" else writing(request))
    model = f"base_url = '{server.url}'\napi_key_env = 'MODEL_KEY'\n"
    cli.write(
        cli.user_config,
        f"[providers.codex]\nagent = 'codex'\nprogram = '{install('codex')}'\nmodel = 'm'\n{model}"
        f"[providers.cheap]\nmodel = 'small'\n{model}"
        "[agent_types.reviewer]\nprompt = 'You review.'\nprovider = 'cheap'",
    )
    flags = (cli.home / "work.js", "--workspace", ".", "--sandbox", "process")
    assert (cli("check", *flags, "--provider", "codex").returncode, server.requests) == (0, [])
    done = cli("run", *flags)
    assert (done.value[0], "fixed" in done.value[1], (cli.cwd / "log.txt").read_text()) == ("done", True, "")
    assert cli("diff", done.run_id, "--json").value["files"] == ["log.txt"]


def test_a_command_takes_a_model_and_keeps_it_in_a_resume(cli, server):
    model = ("--model", "m", "--base-url", server.url, "--api-key-env", "MODEL_KEY")
    done = cli("run", cli.home / "one.js", "--agent-command", "python3 probe.py", *model, "--sandbox", "process")
    assert (done.value, server.requests[0].key) == ('"echo:hi"', KEY)
    again = cli("resume", done.run_id, "--model", "m", "--redo", "all")
    assert (again.value, len(server.requests)) == ('"echo:hi"', 2)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--agent codex --workspace .", "needs a model, as in --model openai:gpt-5.5. An agent needs an API key"),
        ("--agent codex --model openai:gpt-5.5 --workspace .", "OPENAI_API_KEY. An agent needs an API key: a subscr"),
        ("--agent codex --model anthropic:m --api-key-env MODEL_KEY --workspace .", "speaks the Responses API"),
        ("--agent codex --model openai:m --api-key-env MODEL_KEY", "add --workspace DIR"),
        ("--agent cursor --model openai:m --api-key-env MODEL_KEY", "there are: codex, claude"),
        ("--agent codex --agent-command cat", "give only one"),
        ("--agent-command cat --agent-program /bin/cat", "add --agent NAME"),
    ],
)
def test_bad_flags_get_one_message(flags, words, cli):
    program = ("--agent-program", "/no/agent") if flags.startswith("--agent ") else ()
    done = cli("run", cli.home / "one.js", *flags.split(), *program, "--sandbox", "process")
    assert (done.returncode, words in " ".join(done.stderr.split())) == (2, True), done.stderr


def test_an_agent_types_model_is_checked_only_by_its_own_provider(cli, server):
    at = f"base_url = '{server.url}'"
    settings = (
        f"[providers.main]\nmodel = 'm'\nallow = ['big']\n{at}\n[providers.cheap]\nmodel = 'small'\n{at}\n"
        "[agent_types.writer]\nprompt = ''\nmodel = 'big'\n[agent_types.reviewer]\nprompt = ''\nprovider = 'cheap'\n"
    )
    cli.write(cli.user_config, settings)
    assert cli("run", cli.home / "work.js", "--sandbox", "process").value == ["echo:fixed", "echo:Review it"]
    cli.write(cli.user_config, f"{settings}model = 'big'")
    assert "'reviewer' uses the model 'big'" in cli("run", cli.home / "work.js", "--sandbox", "process").stderr
    assert [request.model for request in server.requests] == ["m", "small"]


@pytest.mark.parametrize("command", ["check", "run --dry-run"])
def test_a_trial_says_that_a_coding_agent_needs_a_workspace(command, cli):
    flags = "--agent codex --agent-program /no/agent --model openai:m --api-key-env MODEL_KEY --sandbox process"
    done = cli(*command.split(), cli.home / "one.js", *flags.split())
    assert (done.returncode != 0, "only in a workspace" in " ".join((done.stdout + done.stderr).split())) == (
        True,
        True,
    )


def test_a_built_in_type_keeps_its_restrictions_with_another_provider(cli, server):
    settings = f"[providers.a]\ncommand = 'cat'\n[providers.b]\nmodel = 'm'\nbase_url = '{server.url}'\n"
    cli.write(cli.user_config, f"{settings}[agent_types.Explore]\nprovider = 'b'")
    script = cli.write(cli.home / "look.js", HEADER + "return await agent('Look', {agentType: 'Explore'})")
    assert cli("run", script, "--workspace", ".", "--shell", "--sandbox", "process").value == "echo:Look"
    assert set(server.requests[0].tools) == {"read_file", "list_files", "search_files"}


def test_a_missing_program_is_noticed_before_a_run(cli):
    table = "agent = 'codex'\nprogram = '/no/codex'\nmodel = 'openai:m'\napi_key_env = 'MODEL_KEY'"
    cli.write(cli.user_config, f"[providers.codex]\n{table}")
    trial = cli(
        "run", cli.home / "one.js", "--dry-run", "--provider", "codex", "--workspace", ".", "--sandbox", "process"
    )
    doctor = cli("doctor", "--sandbox", "process")
    assert ("not on this machine" in trial.stderr, "not on this machine" in doctor.stdout) == (True, True)
    assert doctor.returncode == 1
