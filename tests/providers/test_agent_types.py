import json

import pytest

from flowcage.project.workflows import find_by_path, saved_workflows
from flowcage.providers.agent_types import AgentType, apply_agent_type, check_agent_types, claude_tier, find_agent_type
from flowcage.seam.agents import AgentRequest
from flowcage.seam.errors import WorkflowError


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("CLAUDE_CONFIG_DIR", raising=False)
    (tmp_path / "project/.claude/agents").mkdir(parents=True)
    return tmp_path / "project"


def define(project, text, name="reviewer"):
    write(project / f".claude/agents/{name}.md", text)


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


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
        ("tools:Read\n", None, ("Read",)),
        ("  model: opus\n  tools:\tRead\n", "opus", ("Read",)),
        ('"Tools" :\xa0Read, Grep\n', None, ("Read", "Grep")),
        ("allowed-tools:\n  - Read, Grep\n", None, ("Read", "Grep")),
        ("permissionMode: plan\n", None, ("Read", "Glob", "Grep")),
        ("permissionMode: plan\ntools: Read, Bash\n", None, ("Read",)),
        ("description: |\n  It has these\n  tools: many\n", None, None),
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
    with pytest.raises(
        WorkflowError, match="are Explore, Plan, flowcage:reader, general-purpose, mine, reviewer\\."
    ) as raised:
        find_agent_type(name, {"mine": AgentType("x")}, project)
    assert raised.value.code == "INVALID_ARGUMENT"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("---\nmodel: x\nReview.", "never ends"),
        ("---\nmodel: [a, b]\n---\n", "one name"),
        ("---\ntools: [Read\n---\n", "not YAML"),
        ("---\ntools:\n  read: true\n---\n", "tools must be names"),
        (b"\xff\xfe", "not UTF-8"),
        ("---\ntools: Read\n---\n".encode("utf-16-le"), "not UTF-8"),
        ("---\ntools: Read\ntools: *\n---\n", "sets tools twice"),
        ("---\nname: reviewer\n  tools: Read\n---\n", "not an entry of its own"),
        ("---\ntools = Read\n---\n", "not an entry of its own"),
        ("---\n{name: reviewer, disallowedTools: Bash}\n---\n", "not an entry of its own"),
        ("# Reviewer\n---\ntools: Read\n---\n", "begin the file with"),
        ("---\ndisalowedTools: Bash\n---\n", "looks like a restriction"),
        ("---\nhooks:\n  PreToolUse:\n  - matcher: Bash\n---\n", "runs no hooks"),
        pytest.param("---\ntools: " + "a(" * 400_000 + "\n---\n", "over 16,000 characters", id="long"),
        ("---\nisolation: remote\n---\n", "isolation must be worktree"),
        ("---\nmaxTurns: 0\n---\n", "positive whole number"),
    ],
)
def test_a_broken_file_is_named(project, text, cause):
    define(project, text)
    with pytest.raises(WorkflowError, match=f"reviewer.md.*{cause}"):
        find_agent_type("reviewer", None, project)


def test_settings_without_effect_are_reported(project):
    define(project, "---\nname: r\ncolor: red\nskills: pdf\n---\nReview.")
    warnings = []
    find_agent_type("reviewer", None, project, warnings.append)
    assert [warning.rpartition(": ")[2] for warning in warnings] == ["skills"]


def test_configured_types_may_be_plain_data():
    checked = check_agent_types({"a": {"prompt": "p", "tools": ["Read"]}, "b": AgentType("q")})
    assert checked == {"a": AgentType("p", tools=("Read",)), "b": AgentType("q")}
    with pytest.raises(WorkflowError, match=r"agent_types\.a\.modle") as raised:
        check_agent_types({"a": {"prompt": "p", "modle": "x"}})
    assert raised.value.code == "CONFIG_INVALID"


def test_a_definitions_options_fill_in_the_calls_and_restrictions_add_up(project):
    define(project, "---\nmodel: opus\neffort: low\nisolation: worktree\ndisallowedTools: Write\nmaxTurns: 3\n---\n")
    request, found = apply_agent_type(AgentRequest(prompt="p", agent_type="reviewer"), {}, project)
    assert (request.model, request.effort, request.isolation, found.max_turns) == ("opus", "low", "worktree", 3)
    own = AgentRequest(prompt="p", agent_type="reviewer", model="inherit", effort="max", disallowed_tools=("Bash",))
    request, _ = apply_agent_type(own, {}, project)
    assert (request.model, request.effort, request.disallowed_tools) == (None, "max", ("Write", "Bash"))


def test_an_agent_goes_by_its_name_at_any_depth(project):
    define(project, "---\nname: 'doubter'  # ours\n---\nDeep.", "review/strict/02-doubt")
    define(project, "---\nname: other\n---\nMisleading.", "doubter")
    define(project, "---\nname: doubter\n---\nA copy.", "z/copy")
    define(project, "---\nname: licences\n---\nBy its file too.", "03")
    warnings = []
    assert find_agent_type("doubter", None, project, warnings.append).prompt == "Deep."
    assert ["copy.md give the same name" in warning for warning in warnings] == [True]
    assert find_agent_type("03", None, project) == find_agent_type("licences", None, project)
    define(project, "---\nname: renamed\n---\nEdited.", "03")
    assert find_agent_type("renamed", None, project).prompt == "Edited."


def test_a_file_that_is_not_utf8_is_named_and_no_other_stands_in(project):
    define(project, "---\nname: Explore\n---\nPrüfe.".encode("cp1252"), "01")
    define(project, "---\nname: wide\n---\n".encode("utf-16"), "02")
    for name, file in [("Explore", "01.md"), ("wide", "02.md")]:
        with pytest.raises(WorkflowError, match=f"{file}.* not UTF-8"):
            find_agent_type(name, None, project)


def test_claude_config_dir_moves_the_users_folder(project, tmp_path, monkeypatch):
    write(tmp_path / "home/.claude/agents/mine.md", "Old.")
    write(tmp_path / "dotfiles/mine.md", "Moved.")
    job = write(tmp_path / "moved/workflows/job.js", "")
    (tmp_path / "moved/agents").mkdir()
    (tmp_path / "moved/agents/linked").symlink_to(tmp_path / "dotfiles")
    (tmp_path / "dotfiles/loop").symlink_to(tmp_path / "moved/agents")
    monkeypatch.setenv("CLAUDE_CONFIG_DIR", str(tmp_path / "moved"))
    assert find_agent_type("mine", None, project).prompt == "Moved."
    assert saved_workflows(project) == {"job": job}


def plugin(root, **manifest):
    write(root / ".claude-plugin/plugin.json", json.dumps({"name": "kit", **manifest}))
    write(root / "agents/review/01.md", "---\nname: critic\n---\nSee ${CLAUDE_PLUGIN_ROOT}")
    return write(root / "workflows/scan.js", "")


def test_a_plugin_is_found_from_its_script_or_from_inside_it(project, tmp_path):
    script = plugin(tmp_path / "kit", agents=["./more/one.md", "../secret.md"])
    write(tmp_path / "kit/more/one.md", "One.")
    write(tmp_path / "secret.md", "CANARY")
    for folder, asking in [(project, str(script)), (script.parent, None)]:
        for name in ("kit:critic", "kit:review:critic"):
            assert find_agent_type(name, None, folder, script=asking).prompt == f"See {tmp_path / 'kit'}"
        assert find_agent_type("kit:one", None, folder, script=asking).prompt == "One."
        assert saved_workflows(folder, asking) == {"kit:scan": script}
        assert find_by_path(folder, str(script), asking) == script
        with pytest.raises(WorkflowError, match="unknown agentType"):
            find_agent_type("kit:secret", None, folder, script=asking)
    with pytest.raises(WorkflowError, match="install the plugin"):
        find_agent_type("kit:critic", None, project)


@pytest.mark.parametrize(
    ("only_in", "enabled", "is_found"),
    [(None, True, True), (None, False, False), ("project", True, True), ("another", True, False)],
)
def test_an_installed_plugin_counts_where_it_is_enabled(project, tmp_path, only_in, enabled, is_found):
    plugin(tmp_path / "cache/1.0")
    record = {"installPath": str(tmp_path / "cache/1.0")} | (
        {"projectPath": str(tmp_path / only_in)} if only_in else {}
    )
    write(tmp_path / "home/.claude/plugins/installed_plugins.json", json.dumps({"plugins": {"kit@shop": [record]}}))
    write(tmp_path / "home/.claude/settings.json", json.dumps({"enabledPlugins": {"kit@shop": enabled}}))
    assert ("kit:scan" in saved_workflows(project)) == is_found


@pytest.mark.parametrize("manifest", ["{", "[]", '{"name": "a:b"}', '{"agents": 1, "workflows": 1}', b"\xff"])
def test_a_broken_manifest_is_named_and_spoils_nothing_else(project, manifest, caplog):
    write(project / ".claude-plugin/plugin.json", manifest)
    write(project / ".claude/workflows/job.js", "")
    assert (list(saved_workflows(project)), "plugin.json" in caplog.text) == (["job"], True)
    assert find_agent_type("Plan", None, project).tools
    with pytest.raises(WorkflowError, match=r"plugin\.json"):
        find_agent_type("kit:critic", None, project)


def test_claudes_full_names_belong_to_its_aliases():
    names = [
        "opus",
        "opus[1m]",
        "claude-opus-4-6",
        "claude-3-opus-latest",
        "us.anthropic.claude-opus-4-1-20250805-v1:0",
    ]
    assert {claude_tier(name) for name in names} == {"opus"}
    assert {claude_tier(name) for name in ["gpt-5", "magnum-opus", "claude-", "", None]} == {None}
