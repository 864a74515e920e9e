"""Temporary folders, whose owners are real processes that are really killed."""

import errno
import fcntl
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from flowcage.sandbox.bubblewrap import bubblewrap_problem
from flowcage.seam.temporary import sweep_folder, temporary_folder

PRELUDE = """
import os, sys
from pathlib import Path
from flowcage.seam.temporary import sweep_folder, temporary_folder
parent = Path(sys.argv[1])
"""
OWNER = """
with temporary_folder(parent) as folder:
    (folder / "inner").mkdir()
    (folder / "inner/file").write_text("data")
    (folder / "inner").chmod(0o500)
    print(folder, flush=True)
    sys.stdin.read()
"""
# As in a container: other process ids, and no right to ignore a file's mode.
CONTAINED = ["bwrap", "--dev-bind", "/", "/", "--unshare-pid", "--die-with-parent", "--cap-drop", "ALL"]
needs_bubblewrap = pytest.mark.skipif(bubblewrap_problem() is not None, reason="needs bubblewrap")


def python(program, parent):
    return [sys.executable, "-c", PRELUDE + program, parent]


@contextmanager
def killed_afterwards(parent, prefix=()):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*prefix, *python(OWNER, parent)], text=True, **pipes) as owner:
        try:
            folder = Path(owner.stdout.readline().strip())
            yield folder
        finally:
            owner.kill()
        with Path(f"{folder}.lock").open("r+") as lock:
            # Under bubblewrap the owner dies a moment after the process that we killed.
            fcntl.flock(lock, fcntl.LOCK_EX)


def abandoned(parent):
    with killed_afterwards(parent) as folder:
        return folder


def test_a_folder_is_private_and_leaves_nothing(tmp_path):
    with temporary_folder(tmp_path) as folder:
        assert (folder.stat().st_mode & 0o777, list(folder.iterdir())) == (0o700, [])
        (folder / "file").touch()
        assert sweep_folder(tmp_path) == []
        assert (folder / "file").exists()
    with pytest.raises(FileExistsError), temporary_folder(tmp_path) as folder:
        folder.mkdir()
    assert list(tmp_path.iterdir()) == []


def test_a_folder_that_was_renamed_is_kept(tmp_path):
    with temporary_folder(tmp_path) as draft:
        draft.rename(tmp_path / "kept")
    assert list(tmp_path.iterdir()) == [tmp_path / "kept"]


@pytest.mark.parametrize("prefix", [(), pytest.param(CONTAINED, marks=needs_bubblewrap)], ids=["here", "contained"])
def test_a_folder_is_swept_only_once_its_owner_is_dead(tmp_path, prefix):
    with killed_afterwards(tmp_path, prefix) as folder:
        assert sweep_folder(tmp_path) == []
        assert (folder / "inner/file").read_text() == "data"
    assert sweep_folder(tmp_path) == [str(folder)]
    assert list(tmp_path.iterdir()) == []


@needs_bubblewrap
def test_a_sweep_in_a_container_tells_the_dead_from_the_living_outside(tmp_path):
    dead = abandoned(tmp_path)
    with temporary_folder(tmp_path) as live:
        subprocess.run([*CONTAINED, *python("sweep_folder(parent)", tmp_path)], check=True)
        assert (live.is_dir(), dead.exists()) == (True, False)


def test_a_sweep_follows_no_link_and_keeps_what_is_not_a_temporary_folder(tmp_path):
    parent, precious = tmp_path / "parent", tmp_path / "precious"
    for folder in (parent, precious, parent / "flowcage-tmp-00000001", parent / "flowcage-tmp-00000003"):
        folder.mkdir()
    (precious / "file").touch()
    (parent / "flowcage-tmp-00000001.lock").symlink_to(precious / "file")
    (parent / "flowcage-tmp-00000002").symlink_to(precious)
    (parent / "flowcage-tmp-00000002.lock").touch()
    os.mkfifo(parent / "flowcage-tmp-00000004.lock")
    (parent / "flowcage-notes").mkdir()
    (parent / "flowcage-notes.lock").touch()
    before = set(parent.iterdir())
    dead = abandoned(parent)
    (dead / "link").symlink_to(precious)
    assert sweep_folder(parent) == [str(dead)]
    assert (set(parent.iterdir()), (precious / "file").exists()) == (before, True)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
@pytest.mark.parametrize("suffix", ["", ".lock"])
def test_another_users_folder_is_kept(tmp_path, suffix):
    folder = abandoned(tmp_path)
    os.chown(f"{folder}{suffix}", 65534, 65534)
    assert (sweep_folder(tmp_path), (folder / "inner/file").exists()) == ([], True)


def test_a_sweep_just_before_the_lock_is_taken_does_no_harm(tmp_path, monkeypatch):
    flock, swept = fcntl.flock, []

    def sweep_first(*arguments):
        monkeypatch.setattr(fcntl, "flock", flock)
        swept.extend(sweep_folder(tmp_path))
        flock(*arguments)

    monkeypatch.setattr(fcntl, "flock", sweep_first)
    with temporary_folder(tmp_path) as folder:
        assert (len(swept), sweep_folder(tmp_path)) == (1, [])
        assert set(tmp_path.iterdir()) == {folder, Path(f"{folder}.lock")}


def test_a_folder_on_a_file_system_with_no_locks_works_and_is_never_swept(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", refuse)
    with temporary_folder(tmp_path) as folder:
        monkeypatch.undo()
        assert (sweep_folder(tmp_path), folder.is_dir()) == ([], True)
    assert list(tmp_path.iterdir()) == []
