import pytest

from flowcage.providers.agent_types import AgentType, check_agent_types, find_agent_type
from flowcage.seam.errors import WorkflowError


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    (tmp_path / "project/.claude/agents").mkdir(parents=True)
    return tmp_path / "project"


def define(project, text, name="reviewer"):
    (project / f".claude/agents/{name}.md").write_bytes(text if isinstance(text, bytes) else text.encode())


@pytest.mark.parametrize(
    ("front_matter", "model", "tools"),
    [
        ("name: reviewer\n", None, None),
        ("", None, None),
        ("model: haiku  # cheap\ntools: Read, Grep\n", "haiku", ("Read", "Grep")),
        ("model: 'inherit'\ntools: [Read, 'Grep']\n", None, ("Read", "Grep")),
        ("tools:\n- Read\n- Grep\nmodel: opus\n", "opus", ("Read", "Grep")),
        ("tools: Read, Bash(git add, git commit)\n", None, ("Read", "Bash(git add, git commit)")),
        ("tools: *\n", None, None),
        ("tools: []\n", None, ()),
        ('description: Use it. Example: user: "go" <x>{\n  model: wrong\nmodel: sonnet\n', "sonnet", None),
    ],
)
def test_front_matter(project, front_matter, model, tools):
    define(project, f"---\n{front_matter}---\n\nReview it.\n---\nClosely.\n")
    assert find_agent_type("reviewer", None, project) == AgentType("Review it.\n---\nClosely.", model, tools)


def test_a_bom_and_crlf_change_nothing(project):
    define(project, "\ufeff---\r\nmodel: haiku\r\n---\r\nPrüfe.\r\n")
    assert find_agent_type("reviewer", None, project) == AgentType("Prüfe.", "haiku")


def test_the_host_wins_over_a_file_and_a_file_over_a_built_in(project):
    assert find_agent_type("Explore", None, project).tools == ("Read", "Glob", "Grep")
    define(project, "From the file.", "Explore")
    (project / "src").mkdir()
    assert find_agent_type("Explore", None, project / "src") == AgentType("From the file.")
    assert find_agent_type("Explore", {"Explore": AgentType("From the host.")}, project).prompt == "From the host."


@pytest.mark.parametrize("name", ["missing", "../outside", "link", "", "a\0b"])
def test_unknown_and_escaping_names_list_the_known_ones(project, name):
    define(project, "Review it.")
    (project / ".claude/outside.md").write_text("outside")
    (project / ".claude/agents/link.md").symlink_to(project / ".claude/outside.md")
    with pytest.raises(WorkflowError, match="are Explore, Plan, general-purpose, mine, reviewer\\.") as raised:
        find_agent_type(name, {"mine": AgentType("x")}, project)
    assert raised.value.code == "INVALID_ARGUMENT"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("---\nmodel: x\nReview.", "never ends"),
        ("---\nmodel: [a, b]\n---\n", "one name"),
        ("---\ntools: [Read\n---\n", "not YAML"),
        ("---\ntools:\n  read: true\n---\n", "tools must be names"),
        (b"\xff\xfe", "UTF-8"),
    ],
)
def test_a_broken_file_is_named(project, text, cause):
    define(project, text)
    with pytest.raises(WorkflowError, match=f"reviewer.md.*{cause}"):
        find_agent_type("reviewer", None, project)


def test_settings_without_effect_are_reported(project):
    define(project, "---\nname: r\ncolor: red\ndisallowedTools: Write\n---\nReview.")
    warnings = []
    find_agent_type("reviewer", None, project, warnings.append)
    assert [warning.rpartition(": ")[2] for warning in warnings] == ["disallowedTools"]


def test_configured_types_may_be_plain_data():
    checked = check_agent_types({"a": {"prompt": "p", "tools": ["Read"]}, "b": AgentType("q")})
    assert checked == {"a": AgentType("p", tools=("Read",)), "b": AgentType("q")}
    with pytest.raises(WorkflowError, match=r"agent_types\.a\.modle") as raised:
        check_agent_types({"a": {"prompt": "p", "modle": "x"}})
    assert raised.value.code == "CONFIG_INVALID"
