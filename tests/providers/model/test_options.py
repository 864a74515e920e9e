"""The options of an `agent()` call: provider, model, effort, agentType and isolation."""

import subprocess

import pytest

from flowcage.providers.agent_types import AgentType
from flowcage.seam.errors import WorkflowError
from flowcage.testing.model_server import Call, Error, ModelServer, Reply
from tests.support.model_children import COUNT, KEY, ask
from tests.support.model_children import scripted as scripted

READING = {"list_files", "read_file", "search_files"}


@pytest.fixture
def routed(scripted, monkeypatch):
    """A local default, with an alias on the same server and an allowed model at another vendor."""

    def identify(request):
        return f"{request.model} {'local' if request.key == KEY else request.key}"

    with ModelServer(identify) as anthropic:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", anthropic.origin)
        monkeypatch.setenv("ANTHROPIC_API_KEY", "vendor")
        yield scripted(identify, model="small", aliases={"opus": "big:70b"}, allow=["anthropic:claude-x"])[0]


@pytest.mark.parametrize(
    ("options", "reached"),
    [
        ({}, "small local"),
        ({"model": "opus"}, "big:70b local"),
        ({"model": "big:70b"}, "big:70b local"),
        ({"model": "anthropic:claude-x"}, "claude-x vendor"),
        ({"provider": "anthropic"}, "claude-x vendor"),
        ({"provider": "anthropic", "model": "claude-x"}, "claude-x vendor"),
    ],
)
async def test_a_script_picks_among_the_hosts_models(routed, options, reached):
    warnings = []
    assert (await ask(routed, warn=warnings.append, **options)).text == reached
    assert warnings == []


@pytest.mark.parametrize(
    "options",
    [{"model": "openai:gpt-5"}, {"model": ""}, {"provider": "deepseek"}, {"provider": "anthropic", "model": "opus"}],
)
async def test_anything_else_is_refused_with_the_list(routed, options):
    with pytest.raises(WorkflowError, match=r"allows: small .*opus .*anthropic:claude-x") as caught:
        await ask(routed, **options)
    assert caught.value.code == "AGENT_START"
    assert routed.model_names == ("small", "opus", "anthropic:claude-x")


async def test_an_unmapped_tier_means_the_default(routed):
    warnings = []
    assert (await ask(routed, model="haiku", warn=warnings.append)).text == "small local"
    assert warnings == ["the model 'haiku' has no alias, so it means the default model, small"]


@pytest.mark.parametrize("schema", [None, COUNT])
@pytest.mark.parametrize(
    ("model", "effort", "path", "sent"),
    [
        ("unknown-model", "xhigh", ["reasoning_effort"], "xhigh"),
        ("deepseek:deepseek-v4-pro", "max", ["reasoning_effort"], "max"),
        ("openai-responses:gpt-5.4", "low", ["reasoning", "effort"], "low"),
        ("openai-responses:unknown-model", "low", ["reasoning", "effort"], "low"),
        ("anthropic:claude-sonnet-4-6", "medium", ["output_config", "effort"], "medium"),
        ("anthropic:claude-haiku-4-5", "high", ["thinking", "type"], "enabled"),
    ],
)
async def test_effort_reaches_the_wire(scripted, model, effort, path, sent, schema):
    warnings = []
    provider, server = scripted(Call("structured_output", {"n": 1}) if schema else "hi", model=model)
    await ask(provider, effort=effort, schema=schema, warn=warnings.append)
    found = server.requests[0].body
    for key in path:
        found = found[key]
    assert (found, warnings) == (sent, [])


async def test_effort_that_a_model_lacks_is_a_warning(scripted):
    warnings = []
    provider, server = scripted(model="deepseek:deepseek-chat")
    await ask(provider, effort="high", warn=warnings.append)
    assert "reasoning_effort" not in server.requests[0].body
    assert "effort 'high' has no effect" in warnings[0]


async def test_effort_that_a_server_rejects_is_a_warning(scripted):
    warnings = []
    provider, server = scripted(Error(400, "Unrecognized request argument: reasoning_effort"), "fine")
    assert (await ask(provider, effort="high", warn=warnings.append)).text == "fine"
    assert ["reasoning_effort" in request.body for request in server.requests] == [True, False]
    assert "rejects it" in warnings[0]


async def test_an_agent_type_gives_the_prompt_model_and_tools(scripted, tmp_path):
    warnings = []
    judge = AgentType("Be strict.", model="big", tools=("Read", "search_files", "Bash"))
    provider, server = scripted(allow=["big"], workspace=tmp_path, agent_types={"judge": judge})
    await ask(provider, agent_type="judge", warn=warnings.append)
    await ask(provider, agent_type="judge", model="m")
    typed, overridden = server.requests
    assert (typed.system, typed.model, set(typed.tools)) == ("Be strict.", "big", {"read_file", "search_files"})
    assert overridden.model == "m"
    assert "runs without Bash" in warnings[0]


async def test_an_agent_file_cannot_reach_past_the_allowed_models(scripted, tmp_path):
    (tmp_path / ".claude/agents").mkdir(parents=True)
    (tmp_path / ".claude/agents/dear.md").write_text("---\nmodel: costly\n---\nSpend.")
    provider, server = scripted(workspace=tmp_path)
    with pytest.raises(WorkflowError, match="has not configured model 'costly'"):
        await ask(provider, agent_type="dear")
    with pytest.raises(WorkflowError, match="dear"):
        await ask(provider, agent_type="unheard-of")
    assert server.requests == []


@pytest.fixture
def repository(tmp_path):
    (tmp_path / "a.txt").write_text("committed\n")
    for command in ("init", "add .", "-c user.name=t -c user.email=t@example.com commit -m first"):
        subprocess.run(["git", *command.split()], cwd=tmp_path, check=True, capture_output=True)
    (tmp_path / "a.txt").write_text("uncommitted\n")
    return tmp_path


async def test_a_worktree_needs_a_workspace(scripted):
    provider, _ = scripted()
    with pytest.raises(WorkflowError, match="needs a workspace"):
        await ask(provider, isolation="worktree")


async def test_a_worktree_is_read_only_unless_the_host_opts_in(scripted, repository):
    warnings = []
    provider, server = scripted(Call("read_file", {"path": "a.txt"}), "done", workspace=repository)
    await ask(provider, isolation="worktree", warn=warnings.append)
    assert (set(server.requests[1].tools), server.requests[1].tool_results) == (READING, ["1\tcommitted"])
    assert "set edit_worktrees" in warnings[-1]
    assert list(repository.glob(".flowcage/worktrees/*/a.txt")) == []


async def test_edits_stay_in_the_childs_worktree(scripted, repository):
    warnings = []
    calls = [
        Call("edit_file", {"path": "a.txt", "old_text": "committed", "new_text": "edited"}),
        Call("write_file", {"path": "../../../a.txt", "content": "escaped"}),
    ]
    provider, server = scripted(
        Reply(calls=calls), "done", Call("list_files"), "done", workspace=repository, edit_worktrees=True
    )
    await ask(provider, isolation="worktree", warn=warnings.append)
    [edited] = repository.glob(".flowcage/worktrees/*/a.txt")
    assert (edited.read_text(), (repository / "a.txt").read_text()) == ("edited\n", "uncommitted\n")
    assert str(edited.parent) in warnings[-1]

    await ask(provider)
    assert (set(server.requests[-1].tools), server.requests[-1].tool_results) == (READING, ["a.txt"])
