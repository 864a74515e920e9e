import asyncio
import os

import anyio
import pytest

from flowcage.providers.worktree import working_directory
from flowcage.seam.agents import AgentRequest
from flowcage.seam.errors import WorkflowError
from tests.providers.repositories import git, make_repository, worktrees


@pytest.fixture
def repository(tmp_path):
    return make_repository(tmp_path / "repo", {"src/a.txt": "a"})


def isolated(warnings):
    return AgentRequest(prompt="p", label="--force ../x", isolation="worktree", warn=warnings.append)


def assert_nothing_left(repository):
    assert worktrees(repository) == []
    assert git(repository, "branch", "--format=%(refname:short)") == "main"
    assert git(repository, "status", "--porcelain") == ""


async def test_without_isolation_it_is_the_base(tmp_path):
    async with working_directory(tmp_path, AgentRequest(prompt="p")) as path:
        assert path == tmp_path


async def test_an_unchanged_worktree_is_removed(repository, monkeypatch):
    warnings = []
    with monkeypatch.context() as patch:
        patch.setenv("GIT_DIR", "/nonexistent")
        async with working_directory(repository / "src", isolated(warnings)) as path:
            assert path != repository / "src"
            assert (path / "a.txt").read_text() == "a"
    assert (path.exists(), warnings) == (False, [])
    assert_nothing_left(repository)


@pytest.mark.parametrize("change", ["edit", "new file", "commit", "commit, then leave the branch"])
async def test_a_changed_worktree_is_kept_and_reported(repository, change):
    warnings = []
    async with working_directory(repository, isolated(warnings)) as path:
        (path / ("b.txt" if change == "new file" else "src/a.txt")).write_text("changed")
        if change.startswith("commit"):
            git(path, "commit", "--all", "--message=Change")
        if change.endswith("branch"):
            git(path, "switch", "--detach", "main")
    assert worktrees(repository) == [str(path)]
    assert len(warnings) == 1
    assert f"has changes and was kept: {path} (branch flowcage/{path.name})" in warnings[0]
    assert git(repository, "status", "--porcelain") == ""


async def test_many_at_once(repository):
    paths, warnings = set(), []

    async def work():
        async with working_directory(repository, isolated(warnings)) as path:
            paths.add(path)

    await asyncio.gather(*(work() for _ in range(16)))
    assert (len(paths), warnings) == (16, [])
    assert_nothing_left(repository)


async def test_cancelled_while_git_is_creating_it(repository, tmp_path):
    reached, proceed = tmp_path / "reached", tmp_path / "proceed"
    os.mkfifo(reached)
    os.mkfifo(proceed)
    hook = repository / ".git/hooks/post-checkout"
    hook.parent.mkdir(exist_ok=True)
    hook.write_text(f"#!/bin/sh\necho > '{reached}'\ncat '{proceed}'\n")
    hook.chmod(0o755)

    async def work():
        async with working_directory(repository, isolated([])):
            pytest.fail("the child started after the cancel")

    task = asyncio.create_task(work())
    await anyio.Path(reached).read_text()
    task.cancel()
    await anyio.Path(proceed).write_text("")
    with pytest.raises(asyncio.CancelledError):
        await task
    assert_nothing_left(repository)


async def test_cancelled_while_the_child_works(repository):
    with anyio.CancelScope() as scope:
        async with working_directory(repository, isolated([])):
            scope.cancel()
            await anyio.sleep_forever()
    assert_nothing_left(repository)


@pytest.mark.parametrize("initialised", [False, True])
async def test_it_needs_a_repository_with_a_commit(tmp_path, initialised):
    if initialised:
        git(tmp_path, "init")
    with pytest.raises(WorkflowError, match="in a repository with a commit"):
        async with working_directory(tmp_path, isolated([])):
            pass
