"""Each provider enforces a restriction, or refuses the call."""

import sys
from pathlib import Path

import pytest

from flowcage import AcpProvider, AgentFailed, AgentRequest, AgentType, CommandProvider, WorkflowError
from flowcage.providers.agent_types import apply_agent_type, find_agent_type
from flowcage.providers.tool_rules import ToolName, choose_tools
from flowcage.testing.model_server import Call
from tests.support.model_children import ask, scripted  # noqa: F401
from tests.support.repositories import git, make_repository, worktrees

AGENT = [sys.executable, str(Path(__file__).parents[1] / "support" / "acp_agent.py")]
TOOLS = {
    **{name: ToolName(name) for name in ("read_file", "search_files", "write_file", "edit_file", "shell")},
    "notes__find": ToolName("find", "notes", True),
    "add": ToolName("add", "notes", True),
    "issues__find": ToolName("find", "issues-server"),
}


@pytest.fixture
def repository(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("CLAUDE_CONFIG_DIR", raising=False)
    lines = {"denied": "disallowedTools: Write", "brief": "maxTurns: 2", "apart": "isolation: worktree"}
    files = {f".claude/agents/{name}.md": f"---\n{line}\n---\nWork." for name, line in lines.items()}
    return make_repository(tmp_path / "repo", files)


def chosen(tools=None, denied=()):
    warnings = []
    request = AgentRequest(prompt="", disallowed_tools=denied, warn=warnings.append)
    return choose_tools(TOOLS, request, AgentType("", tools=tools)), len(warnings)


@pytest.mark.parametrize(
    ("rule", "kept"),
    [
        ("Read", ["read_file"]),
        ("Bash(*)", ["shell"]),
        ("Bash(git diff:*)", []),
        ("mcp__notes", ["notes__find", "add"]),
        ("mcp__notes__*", ["notes__find", "add"]),
        ("mcp__notes__find", ["notes__find"]),
        ("mcp__issues", []),
        ("mcp__other__add", []),
        ("mcp__other__find", []),
    ],
)
def test_a_listed_tool_is_granted_only_where_that_is_certain(rule, kept):
    assert chosen(tools=[rule]) == (kept, 0 if kept else 1)


@pytest.mark.parametrize(
    ("rule", "withheld", "warnings"),
    [
        ("write", {"write_file"}, 0),
        ("MultiEdit", {"edit_file"}, 0),
        ("WebFetch", set(), 0),
        ("*", set(TOOLS), 0),
        ("Bash(rm *)", {"shell"}, 1),
        ("Read(./.env)", {"read_file", "search_files", "shell"}, 1),
        ("mcp__notes", {"notes__find", "add"}, 0),
        ("mcp__*", {"notes__find", "add", "issues__find"}, 0),
        ("mcp__issues", {"issues__find"}, 1),
        ("find", {"notes__find", "issues__find"}, 0),
    ],
)
def test_a_disallowed_tool_is_withheld_wherever_it_may_be_meant(rule, withheld, warnings):
    assert chosen(denied=[rule]) == ([name for name in TOOLS if name not in withheld], warnings)


def test_one_text_may_disallow_several_tools(repository):
    request = AgentRequest(prompt="", disallowed_tools=("Bash, Write Edit",))
    kept, _ = chosen(denied=apply_agent_type(request, {}, repository)[0].disallowed_tools)
    assert set(TOOLS) - set(kept) == {"shell", "write_file", "edit_file"}


def test_a_rule_that_is_badly_bracketed_grants_no_shell(repository):
    def tools_of(line):
        (repository / ".claude/agents/narrow.md").write_text(f"---\ntools: {line}\n---\nWork.")
        return find_agent_type("narrow", {}, repository).tools

    assert chosen(tools=tools_of("Read, Bash (git diff:*)")) == (["read_file"], 1)
    assert tools_of("[Read, Bash(git add, git commit)]") == ("Read", "Bash(git add, git commit)")
    with pytest.raises(WorkflowError, match="not closed"):
        tools_of("Read, Bash(git diff:*")


@pytest.mark.parametrize("is_named", [True, False])
def test_an_mcp_tool_is_disallowed_by_the_name_that_claude_code_gives_it(is_named):
    tools = {"repo_delete": ToolName("repo.delete", "hub", is_named), "read_file": ToolName("read_file")}
    for rule in ("mcp__hub__repo_delete", "mcp__hub__repo.delete", *(() if is_named else ["mcp__gh__repo_delete"])):
        request = AgentRequest(prompt="", disallowed_tools=(rule,))
        assert choose_tools(tools, request, AgentType("")) == ["read_file"]


async def test_a_model_cannot_use_what_a_definition_or_a_call_takes_away(scripted, repository):  # noqa: F811
    attempt = Call("write_file", {"path": "new", "content": ""})
    provider, server = scripted(attempt, "done", workspace=repository, edit_worktrees=True)
    await ask(provider, agent_type="denied", disallowed_tools=("Edit", "Grep"), isolation="worktree")
    assert set(server.requests[0].tools) == {"list_files", "read_file"}
    assert worktrees(repository) == []


@pytest.mark.parametrize(("own_limit", "turns"), [(50, 2), (1, 1)])
async def test_a_definition_lowers_a_models_turns(scripted, repository, own_limit, turns):  # noqa: F811
    provider, server = scripted(lambda _: Call("list_files", {}), workspace=repository, max_turns=own_limit)
    with pytest.raises(AgentFailed) as raised:
        await ask(provider, agent_type="brief")
    assert (raised.value.kind, len(server.requests)) == ("turn_limit", turns)


@pytest.mark.parametrize("options", [{"agent_type": "denied"}, {"agent_type": "brief"}, {"disallowed_tools": ["Bash"]}])
@pytest.mark.parametrize("kind", [CommandProvider, AcpProvider])
async def test_a_program_is_not_started_under_what_it_may_not_obey(repository, kind, options):
    with pytest.raises(WorkflowError, match="cannot be enforced"):
        await ask(kind("touch started", cwd=repository), **options)
    assert not (repository / "started").exists()


async def test_a_command_that_is_vouched_for_is_told(repository):
    command = "printenv FLOWCAGE_DISALLOWED_TOOLS FLOWCAGE_MAX_TURNS"
    provider = CommandProvider(command, cwd=repository, enforces_restrictions=True)
    assert (await ask(provider, agent_type="brief", disallowed_tools=["Bash", "Edit"])).text == "Bash,Edit\n2"


async def test_a_definitions_isolation_keeps_a_command_out_of_the_checkout(repository):
    provider = CommandProvider("sh -c 'touch new; printenv FLOWCAGE_BRANCH'", cwd=repository)
    reply = await ask(provider, agent_type="apart")
    [kept] = worktrees(repository)
    assert (reply.text, (repository / "new").exists()) == (git(kept, "branch", "--show-current"), False)


async def test_an_acp_agent_is_held_to_its_types_tools(repository):
    provider = AcpProvider(
        AGENT,
        cwd=repository,
        permissions="allow",
        agent_types={"t": AgentType("", tools=["Edit"])},
        enforces_restrictions=True,
    )
    asking = '["ask", [["edit", "a"], ["execute", "b"], [null, "edit c"], [null, "bash"]]]'
    assert (await ask(provider, asking, agent_type="t")).text == "allow_once reject_once allow_once reject_once"
    with pytest.raises(AgentFailed, match=r"without asking, it used a tool \(rm a\)"):
        await ask(provider, '["use", "execute", "rm a"]\n["await_cancel"]', agent_type="t")


@pytest.mark.parametrize("setting", ["enforces_restrictions", "workspace_only"])
def test_a_commands_switch_is_not_guessed_from_text(setting):
    with pytest.raises(WorkflowError, match=f"{setting}: Input should be a valid boolean"):
        CommandProvider("cat", **{setting: "false"})


DAMAGED = {
    "curled quotes": "---\ndisallowedTools: “Bash”, “Write”\n---\nReview.",
    "a curled key": "---\n“tools”: Read\n---\nReview.",
    "a full stop": "---\ndisallowedTools: Write, Bash.\n---\nReview.",
    "a slash": "---\ndisallowedTools: Write/Bash\n---\nReview.",
    "an unseen character": "---\ndisallowedTools: Bash\u200b\n---\nReview.",
    "a misspelt tool": "---\ndisallowedTools: Bsah\n---\nReview.",
    "a misspelt key": "---\npermisionMode: plan\n---\nReview.",
    "a curled mode": "---\npermissionMode: “plan”\n---\nReview.",
    "joined dashes": "—\ntools: Read\n—\nReview.",
    "two dashes": "# Reviewer\n--\ntools: Read\n--\nReview.",
    "doubled dashes": "---\n---\ntools: Read\n---\nReview.",
    "closed too soon": "---\nname: damaged\n---\nmodel: inherit\ntools: Read\n\nReview.",
    "no dashes": "name: damaged\ntools: Read\n\nReview.",
    "empty": "",
    "only dashes": "---\n---\n",
}


@pytest.mark.parametrize("text", DAMAGED.values(), ids=DAMAGED)
def test_a_damaged_restriction_never_leaves_the_shell(repository, text):
    (repository / ".claude/agents/damaged.md").write_text(text)
    with pytest.raises(WorkflowError, match=r"damaged\.md is unusable|names no tool"):
        choose_tools(TOOLS, *apply_agent_type(AgentRequest(prompt="", agent_type="damaged"), {}, repository))


def test_prose_about_tools_is_no_restriction(repository):
    (repository / ".claude/agents/prose.md").write_text("---\nmodel: opus\n---\nYou review code.\n\nTools: use any.")
    assert find_agent_type("prose", {}, repository).tools is None


def test_no_other_agent_stands_in_for_a_damaged_or_doubled_one(repository):
    (repository / ".claude/agents/01.md").write_text("—\nname: general-purpose\ntools: Read\n—\nReview.")
    (repository / ".claude/agents/02.md").write_text("---\nname: twin\n---\nReview.")
    (repository / ".claude/agents/03.md").write_text("---\nname: twin\ntools: Read\n---\nReview.")
    for name in ("general-purpose", "twin"):
        with pytest.raises(WorkflowError, match="is unusable"):
            find_agent_type(name, {}, repository)


def test_a_scripts_own_rules_are_held_to_the_same(repository):
    with pytest.raises(WorkflowError, match="no tool's name"):
        apply_agent_type(AgentRequest(prompt="", disallowed_tools=("Bash.",)), {}, repository)
    others = ("WebFetch", "WebSearch", "NotebookEdit", "NotebookRead", "Task", "Agent", "TodoWrite", "BashOutput")
    assert chosen(denied=others) == (list(TOOLS), 0)


@pytest.mark.parametrize("kind", [CommandProvider, AcpProvider])
@pytest.mark.parametrize("agent_type", ["Explore", "flowcage:reader"])
async def test_a_program_that_nobody_vouches_for_cannot_be_an_explorer(kind, agent_type, repository):
    with pytest.raises(WorkflowError, match=r"cannot be enforced.*enforces_restrictions"):
        await ask(kind("sh", cwd=repository), "touch changed", agent_type=agent_type)
    assert not (repository / "changed").exists()
