"""Each gets one clear message, and nothing falls back to the host."""

import io
import os
import shutil
import tarfile

import pytest

from flowcage import AgentRequest, BubblewrapWorkspace, DockerWorkspace, WorkflowError
from flowcage.sandbox.docker import build_image
from flowcage.workspace.host_worktrees import working_directory
from tests.support.containers import containers, real_daemon
from tests.support.repositories import git
from tests.support.workspaces import Stored, output


async def refusal(workspace):
    stored = Stored(workspace)
    async with stored.attempt() as copy:
        with pytest.raises(WorkflowError) as first:
            await copy.run("true")
        # The engine learns of it here, whatever a provider made of it.
        with pytest.raises(WorkflowError) as second:
            await stored.save()
    assert str(first.value) == str(second.value)
    return str(first.value)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"allow_hosts": ["https://example.com/"]}, "is not a host"),
        ({"allow_hosts": ["*"]}, "is not a host"),
        ({"allow_hosts": "example.com"}, "allow_hosts"),
        ({"background_ms": -1}, "background_ms"),
        ({"env": {"A B": ""}}, "env"),
        ({"image": "x"}, "image"),
    ],
)
def test_settings_are_checked_at_once(settings, message):
    with pytest.raises(WorkflowError, match=message):
        BubblewrapWorkspace(".", **settings)


def test_a_daemon_is_not_waited_for_without_end():
    with pytest.raises(WorkflowError, match="daemon_timeout"):
        DockerWorkspace(".", image="x", daemon_timeout=float("inf"))


@pytest.mark.docker
async def test_an_image_that_is_missing_or_lacks_git_or_a_shell(project):
    assert "has no image 'flowcage-test-absent'" in await refusal(
        DockerWorkspace(project, image="flowcage-test-absent")
    )
    assert "needs sh, git and coreutils" in await refusal(DockerWorkspace(project, image=build_image()))
    with real_daemon() as api:
        empty, name = io.BytesIO(), f"flowcage-test-empty-{os.getpid()}"
        tarfile.open(fileobj=empty, mode="w").close()
        api.import_image_from_data(empty.getvalue(), name)
        try:
            assert "has no sh" in await refusal(DockerWorkspace(project, image=name))
        finally:
            api.remove_image(name, force=True)
    assert containers() == []


async def test_no_daemon(project, tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none.sock")
    assert "use BubblewrapWorkspace (--shell)" in await refusal(DockerWorkspace(project, image="any"))


async def test_no_bubblewrap_or_no_user_namespaces(project, tmp_path, monkeypatch):
    for program in ("git", "rm"):
        (tmp_path / program).symlink_to(shutil.which(program))
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "install the package `bubblewrap`" in await refusal(BubblewrapWorkspace(project))
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: setting up uid map: Permission denied' >&2; exit 1")
    (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setattr("flowcage.workspace.bubblewrap.instance.APPARMOR_SWITCH", tmp_path / "switch")
    message = await refusal(BubblewrapWorkspace(project))
    assert "uid map: Permission denied" in message
    assert "needs user namespaces" in message
    (tmp_path / "switch").write_text("1\n")
    assert f"profile bwrap {tmp_path}/bwrap flags=(unconfined) {{ userns, }}" in await refusal(
        BubblewrapWorkspace(project)
    )


async def test_a_folder_that_is_missing_too_wide_or_too_large(bubblewrap, project, tmp_path):
    assert "is not a folder" in await refusal(bubblewrap(tmp_path / "missing"))
    assert "whole home folder" in await refusal(bubblewrap("/"))
    (project / "big").write_bytes(os.urandom(2 << 20))
    assert "max_repository_mb (1)" in await refusal(bubblewrap(project, max_repository_mb=1))
    (project / "big").write_bytes(b"x" * (20 << 20))
    assert "disk_mb (16)" in await refusal(bubblewrap(project, disk_mb=16))
    for number in range(200):
        (project / f"small{number}").write_text("enough of them for git to write in parallel")
    git(project, "add", ".")
    assert "disk is full; raise its disk_mb (16)" in await refusal(bubblewrap(project, disk_mb=16))


async def test_a_resume_that_cannot_start_still_has_its_changes(bubblewrap, project, tmp_path):
    stored = Stored(bubblewrap(project))
    await stored.after("touch x")
    stored.workspace = bubblewrap(project, read_only=[tmp_path / "gone"])
    async with stored.attempt() as copy:
        with pytest.raises(WorkflowError, match="does not exist"):
            await copy.start()
    assert (await copy.changes()).files == ("x",)


async def test_a_setup_that_fails_or_hangs(bubblewrap, project):
    message = await refusal(bubblewrap(project, setup="echo no such package >&2; exit 9"))
    assert message.endswith("exited with 9: no such package")
    assert "setup_timeout_ms (100)" in await refusal(bubblewrap(project, setup="sleep 60", setup_timeout_ms=100))


async def test_a_nested_repository_is_named_and_left_alone(bubblewrap, project):
    git(project, "init", "-q", "nested")
    stored = Stored(bubblewrap(project))
    assert (await stored.after("echo x >>a.txt")).files == ("a.txt",)
    assert [warning.rpartition(": ")[2] for warning in stored.warnings] == ["nested/"]


async def test_read_only_adds_folders_but_never_the_original(bubblewrap, project, tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/mine").write_text("#!/bin/sh\necho my tool")
    (project / "built").mkdir()
    (project / "built/library").write_text("wanted")
    (project / ".env").write_text("secret")
    for path in (tmp_path, tmp_path / "bin/mine"):
        path.chmod(0o755)
    async with Stored(bubblewrap(project, read_only=[tmp_path, project / "built"])).attempt() as copy:
        assert (
            await output(copy, "mine; ls -A; cat built/library")
            == "my tool\n.git\n.gitignore\na.txt\nbuilt\nsrc\nwanted"
        )
        assert (await copy.run(f"touch {tmp_path}/x || touch built/x")).exit_code == 1
    assert "does not exist" in await refusal(bubblewrap(project, read_only=[tmp_path / "missing"]))
    assert "cannot hold /" in await refusal(bubblewrap(project, read_only=["/"]))


@pytest.mark.parametrize("use", ["copy", "worktree"])
async def test_a_clones_folder_cannot_pass_for_a_repository_with_an_older_git(project, tmp_path, monkeypatch, use):
    monkeypatch.setattr("flowcage.workspace.git._SETTINGS", ())
    monkeypatch.setattr("flowcage.project.git._ALWAYS", ())
    folder, canary = project / "inner", tmp_path / "canary"
    git(project, "clone", "-q", "--bare", ".", folder)
    (folder / "info/attributes").write_text("* filter=theirs\n")
    for key in ("clean", "smudge"):
        git(folder, "config", f"filter.theirs.{key}", f"touch {canary}; cat")
    git(folder, "config", "core.bare", "false")
    git(folder, "config", "core.worktree", "..")

    async def make_worktree():
        async with working_directory(folder, AgentRequest(prompt="", isolation="worktree")):
            pass

    with pytest.raises(WorkflowError, match="poses as a repository"):
        await (BubblewrapWorkspace(folder).capture() if use == "copy" else make_worktree())
    assert not canary.exists()
