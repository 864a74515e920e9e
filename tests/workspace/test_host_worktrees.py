import asyncio
import os

import anyio
import pytest

from flowcage.seam.agents import AgentRequest, Reporter
from flowcage.seam.errors import WorkflowError
from flowcage.workspace.host_worktrees import working_directory
from tests.support.repositories import git, make_repository, worktrees


@pytest.fixture
def repository(tmp_path):
    return make_repository(tmp_path / "repo", {"src/a.txt": "a"})


class Listing(Reporter):
    def __init__(self):
        self.kept = {}

    def worktree(self, path, branch, *, kept=True):
        if kept:
            self.kept[path] = branch
        else:
            del self.kept[path]


def isolated(warnings):
    return AgentRequest(prompt="p", label="--force ../x", isolation="worktree", warn=warnings.append, report=Listing())


def executable(path, script):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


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
    assert ("not committed" in warnings[0]) != change.startswith("commit")
    assert git(repository, "status", "--porcelain") == ""


@pytest.mark.parametrize(("beside", "count"), [([], 0), (["notes.md"], 1)])
async def test_an_ignore_file_that_is_still_being_written_is_no_uncommitted_work(repository, beside, count):
    (repository / ".flowcage/worktrees").mkdir(parents=True)
    for name in ["worktrees/.gitignore", *beside]:
        (repository / ".flowcage" / name).touch()
    warnings = []
    async with working_directory(repository, isolated(warnings)):
        assert len(warnings) == count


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


@pytest.mark.parametrize("changes", [False, True])
async def test_it_is_listed_for_as_long_as_it_exists(repository, changes):
    request = isolated([])
    async with working_directory(repository, request) as path:
        listed = {str(path): git(path, "branch", "--show-current")}
        assert request.report.kept == listed
        if changes:
            (path / "new").touch()
    assert request.report.kept == (listed if changes else {})


async def test_uncommitted_work_that_the_child_will_not_see_is_named(repository):
    for name in ("src/a.txt", "b", "c", "d", "e"):
        (repository / name).write_text("not committed")
    warnings = []
    async with working_directory(repository, isolated(warnings)):
        assert [f"{repository} (src/a.txt, b, c and 2 more); commit" in warning for warning in warnings] == [True]


@pytest.mark.parametrize("fault", ["hook", "filter"])
async def test_a_failed_checkout_leaves_nothing(tmp_path, fault):
    repository = make_repository(tmp_path / "repo", {"a.txt": "a", ".gitattributes": "a.txt filter=broken"})
    if fault == "hook":
        executable(repository / ".git/hooks/post-checkout", "touch litter; exit 1")
    else:
        for key, value in {"smudge": "false", "clean": "cat", "required": "true"}.items():
            git(repository, "config", f"filter.broken.{key}", value)
    warnings = []
    request = isolated(warnings)
    with pytest.raises(WorkflowError, match="cannot create the worktree"):
        async with working_directory(repository, request):
            pass
    assert_nothing_left(repository)
    assert (request.report.kept, warnings, (repository / ".flowcage").exists()) == ({}, [], False)


@pytest.mark.parametrize("edits", [False, True])
async def test_a_filtered_file_counts_as_changed_only_if_the_child_changed_it(tmp_path, edits):
    repository = make_repository(tmp_path / "repo", {"a.txt": "abc", ".gitattributes": "a.txt filter=upper"})
    git(repository, "config", "filter.upper.smudge", "tr a-z A-Z")
    git(repository, "config", "filter.upper.clean", "tr A-Z a-z")
    async with working_directory(repository, isolated([])) as path:
        assert (path / "a.txt").read_text() == "ABC"
        if edits:
            (path / "a.txt").write_text("XYZ")
    assert path.exists() == edits


async def test_nothing_that_the_child_wrote_is_run_afterwards(repository, tmp_path):
    for key, value in {"core.fsmonitor": "./run", "core.hooksPath": ".", "filter.a=b.clean": "./run"}.items():
        git(repository, "config", key, value)
    async with working_directory(repository, isolated([])) as path:
        for name in ("run", "post-index-change"):
            executable(path / name, f"touch {tmp_path}/ran")
        (path / ".gitattributes").write_text("* filter=a=b")
        (path / "src/a.txt").write_text("b")
    assert (path.exists(), (tmp_path / "ran").exists()) == (True, False)


async def test_work_in_a_submodule_is_kept(repository, tmp_path):
    library = make_repository(tmp_path / "library", {"b.txt": "b"})
    git(repository, "-c", "protocol.file.allow=always", "submodule", "add", str(library))
    git(repository, "commit", "--message=Add")
    async with working_directory(repository, isolated([])) as untouched:
        pass
    async with working_directory(repository, isolated([])) as path:
        git(path, "-c", "protocol.file.allow=always", "submodule", "update", "--init")
        (path / "library/b.txt").write_text("changed")
    assert (untouched.exists(), (path / "library/b.txt").read_text()) == (False, "changed")


async def test_commits_outlive_a_worktree_that_the_child_removed(repository):
    request = isolated([])
    async with working_directory(repository, request) as path:
        git(path, "commit", "--allow-empty", "--message=Work")
        git(repository, "worktree", "remove", str(path))
    assert git(repository, "log", "-1", "--format=%s", request.report.kept[str(path)]) == "Work"
