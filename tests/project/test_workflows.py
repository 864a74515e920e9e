"""`workflow()` loads from the workflow folders and nowhere else. Links cannot be written as cases."""

import pytest

from flowcage import WorkflowError
from flowcage.project.workflows import read_script, saved_workflows
from tests.support.script_runs import value_of

ATTEMPTS = "return await Promise.all(args.map(target => workflow(target).catch(error => [error.code, error.message])))"


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode() if isinstance(text, str) else text)
    return path


async def test_nothing_outside_the_folders_is_loaded(sandbox, tmp_path):
    project = tmp_path / "project"
    folder = project / ".claude/workflows"
    outside = write(project / "outside.js", "return 'canary'")
    write(folder / "inside.js", "return 'inside'")
    write(folder / "notes.txt", "return 'canary'")
    (folder / "link.js").symlink_to(outside)
    (folder / "up").symlink_to(project)
    (folder / "alias.js").symlink_to("inside.js")
    names = ["../../outside", "link", "up/outside", str(outside), "notes", "inside\0"]
    inside = ["../../outside.js", "../workflows/inside.js", "link.js", "up/outside.js", "notes.txt", "no.js", "\0.js"]
    paths = ["outside.js", str(outside), "x" * 4000 + ".js", *(f".claude/workflows/{path}" for path in inside)]
    targets = ["alias", *names, *({"scriptPath": path} for path in paths)]

    allowed, *refused = await value_of(sandbox, ATTEMPTS, args=targets, dialect="claude-code", project=project)

    assert allowed == "inside"
    assert [code for code, _ in refused] == ["INVALID_ARGUMENT"] * len(refused)
    # A file that exists outside is refused in the same words as one that does not exist.
    assert len({message.partition(" must be ")[2] for _, message in refused[len(names) :]}) == 1


async def test_files_that_cannot_be_run_say_why(sandbox, tmp_path):
    folder = tmp_path / ".flowcage/workflows"
    write(folder / "windows.js", "\ufeffconst a = 'é'\r\nreturn a\r\n")
    write(folder / "latin.js", b"return '\xe9'")
    write(folder / "long.js", "//" + "x" * 1000)
    options = {"dialect": "claude-code", "project": tmp_path, "limits": {"max_script_bytes": 1000}}
    windows, latin, long = await value_of(sandbox, ATTEMPTS, args=["windows", "latin", "long"], **options)
    assert windows == "é"
    assert (latin[0], long[0]) == ("INVALID_ARGUMENT", "SIZE_LIMIT")
    assert "UTF-8" in latin[1]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "gbk"])
def test_another_encoding_is_named_and_not_guessed(tmp_path, encoding):
    with pytest.raises(WorkflowError, match=r"job\.js.* not UTF-8"):
        read_script(write(tmp_path / "job.js", "return '发票'".encode(encoding)), 1000)


def test_the_nearest_folder_wins_and_home_comes_last(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for name in "abc":
        write(tmp_path / f"home/.claude/workflows/{name}.js", "")
    for name in "ab":
        write(tmp_path / f"repo/.flowcage/workflows/{name}.js", "")
    write(tmp_path / "repo/sub/.deepseek/workflows/a.mjs", "")
    found = saved_workflows(tmp_path / "repo/sub")
    assert [found[name].parents[2].name for name in "abc"] == ["sub", "repo", "home"]
