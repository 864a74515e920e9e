"""What a model with a workspace is told about it."""

import asyncio
from datetime import date

import pytest

from flowcage.providers import briefing
from tests.support.model_children import ask, scripted  # noqa: F401
from tests.support.repositories import git, make_repository


@pytest.fixture
def told(scripted):  # noqa: F811
    async def told(workspace, **options):
        provider, server = scripted("ok", workspace=workspace)
        warnings = []
        await ask(provider, warn=warnings.append, **options)
        return server.requests[0].system, warnings

    return told


async def test_instructions_folder_date_and_status(told, tmp_path):
    files = {
        "CLAUDE.md": "Use tabs. See @docs/style.md, not `@docs/code.md`; ask @someone.",
        "docs/style.md": "用制表符 @../CLAUDE.md",
        "docs/code.md": "UNSEEN",
        "AGENTS.md": "UNSEEN",
        ".claude/agents/critic.md": "Be harsh.",
    }
    repository = make_repository(tmp_path, files)
    (repository / "draft.txt").touch()
    before = date.today()
    system, warnings = await told(repository, agent_type="critic")
    assert system.startswith("Be harsh.\n\n")
    for fact in ("Use tabs.", "用制表符", f"You work in {repository}.", "## main\n?? draft.txt", " Start"):
        assert system.count(fact) == 1
    assert str(before) in system or str(date.today()) in system
    assert ("UNSEEN" in system, warnings) == (False, [])
    assert "Use tabs" not in (await told(repository, agent_type="Explore"))[0]


async def test_children_share_a_reading_but_none_that_began_before_them(scripted, tmp_path, monkeypatch):  # noqa: F811
    repository = make_repository(tmp_path, {"AGENTS.md": "See @~/notes.md"})
    provider, server = scripted(workspace=repository)
    read_git, readings, has_read, may_end = briefing._git_on_host, [], asyncio.Event(), asyncio.Event()

    async def slow_reading(folder):
        readings.append(said := await read_git(folder))
        has_read.set()
        await may_end.wait()
        return said

    monkeypatch.setattr(briefing, "_git_on_host", slow_reading)
    first = asyncio.create_task(ask(provider, "first"))
    await has_read.wait()
    (repository / "draft.txt").touch()
    warnings = []
    later = asyncio.gather(*(ask(provider, "later", warn=warnings.append) for _ in range(8)))
    may_end.set()
    await asyncio.gather(first, later)
    assert [request.prompt for request in server.requests if "draft.txt" in request.system] == ["later"] * 8
    assert (len(readings), len(warnings)) == (2, 8)


async def test_agents_md_stands_in_and_a_plain_folder_is_no_project(told, tmp_path):
    assert await told(tmp_path) == ("", [])
    (tmp_path / "AGENTS.md").write_text("Use spaces.")
    assert "Use spaces." in (await told(tmp_path))[0]


async def test_a_child_in_a_worktree_is_told_its_branch(scripted, tmp_path):  # noqa: F811
    repository = make_repository(tmp_path, {"src/a": "a"})
    provider, server = scripted(
        lambda _: git(repository, "branch", "--list", "--format=%(refname:short)", "flowcage/*"),
        workspace=repository / "src",
    )
    branch = (await ask(provider, isolation="worktree", agent_type="Explore")).text
    assert f"/src, on the branch {branch}." in server.requests[0].system


async def test_nothing_outside_the_workspace_is_shown(told, tmp_path):
    (tmp_path / "secret.md").write_text("CANARY")
    imports = f"@../secret.md @{tmp_path}/secret.md @.git/config"
    repository = make_repository(tmp_path / "repo", {".claude/CLAUDE.md": "Kept.", "CLAUDE.local.md": imports})
    git(repository, "config", "remote.origin.url", "CANARY")
    (repository / "CLAUDE.md").symlink_to(tmp_path / "secret.md")
    system, warnings = await told(repository)
    assert ("Kept." in system, "CANARY" in system, len(set(warnings))) == (True, False, 3)


@pytest.mark.parametrize(
    ("content", "warning"),
    [("规则".encode("gbk"), "not UTF-8"), (b"x" * 50_000, "first 40,000 characters"), (b"x" * 2**21, "over 1 MiB")],
    ids=["gbk", "long", "huge"],
)
async def test_instructions_that_cannot_be_shown_whole_are_named(told, tmp_path, content, warning):
    (tmp_path / "CLAUDE.md").write_bytes(content)
    system, [said] = await told(tmp_path)
    assert (warning in said, "CLAUDE.md" in said, len(system) < 41_000) == (True, True, True)


async def test_the_repositorys_config_runs_nothing(told, tmp_path):
    repository = make_repository(tmp_path / "repo", {"a.txt": "a", ".gitattributes": "* filter=f"})
    for key in ("core.fsmonitor", "filter.f.clean", "filter.f.process", "core.pager", "pager.status"):
        git(repository, "config", key, f"touch {tmp_path}/ran")
    (repository / "a.txt").write_text("b")
    assert " M a.txt" in (await told(repository))[0]
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("asked", "used", "warnings"),
    [("claude-haiku-4-5-20251001", "small", 0), ("claude-opus-4-6", "m", 1), ("inherit", "m", 0)],
)
async def test_claudes_full_model_names_are_treated_as_its_aliases(scripted, asked, used, warnings):  # noqa: F811
    provider, server = scripted("ok", aliases={"haiku": "small"})
    said = []
    await ask(provider, model=asked, warn=said.append)
    assert (server.requests[0].model, len(said)) == (used, warnings)
