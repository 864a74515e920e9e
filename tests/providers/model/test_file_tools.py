"""The file tools: what they show, and that they cannot leave their folder."""

import os

import pytest

from flowcage.providers.folders import MAX_FILE_BYTES, HostFolder
from flowcage.providers.model.file_text import MAX_OUTPUT
from flowcage.providers.model.file_tools import FileTools
from flowcage.providers.model.tools import ToolError
from flowcage.seam.keys import Redactor

FORBIDDEN = [
    "../outside/secret.txt",
    "src/../../outside/secret.txt",
    "../root-twin/secret.txt",
    "{outside}/secret.txt",
    "file-link",
    "folder-link/secret.txt",
    "dangling-link",
    "loop/../folder-link/secret.txt",
    ".git/config",
    "git-link/config",
    "src/.GIT/config",
    "nul\0byte",
    "x" * 5000,
]


@pytest.fixture
def root(tmp_path):
    files = {
        "root/README.md": "\ufeffhello\r\nwörld\r\n",
        "root/src/a.py": "import os\nTODO one\n",
        "root/src/deep/b.py": "todo two\n",
        "root/node_modules/m.js": "TODO theirs\n",
        "root/.git/config": "secret\n",
        "root-twin/secret.txt": "secret\n",
        "outside/secret.txt": "secret\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(text.encode())
    links = {
        "file-link": "../outside/secret.txt",
        "folder-link": "../outside",
        "dangling-link": "../outside/new.txt",
        "git-link": ".git",
        "loop": "loop",
        "inner-link": "README.md",
    }
    for name, target in links.items():
        (tmp_path / "root" / name).symlink_to(target)
    return tmp_path / "root"


@pytest.fixture
def workspace(root):
    return FileTools(HostFolder(root), Redactor([]))


async def test_listing(workspace):
    assert (await workspace.list_files()).split() == ["README.md", "inner-link", "src/a.py", "src/deep/b.py"]
    assert (await workspace.list_files(glob="src/**/*.py")).split() == ["src/a.py", "src/deep/b.py"]
    assert await workspace.list_files("src", "b.*") == "src/deep/b.py"
    assert await workspace.list_files("node_modules") == "node_modules/m.js"
    assert await workspace.list_files(glob="*.rs") == "[no files]"
    assert await workspace.list_files("src", "deep/*.py") == await workspace.list_files(glob="./src/deep/*.py")
    assert await workspace.list_files("src", "deep/*.py") == "src/deep/b.py"
    assert await workspace.list_files(glob="**/ME.md") == "[no files]"
    with pytest.raises(ToolError, match="one call for each"):
        await workspace.list_files(glob="*.{py,md}")


async def test_reading(workspace, root):
    assert await workspace.read_file("README.md") == await workspace.read_file("inner-link") == "1\thello\n2\twörld"
    assert await workspace.read_file(str(root / "src/a.py"), start_line=2) == "2\tTODO one"
    assert await workspace.read_file("README.md", start_line=3) == "[the file ends before line 3]"


async def test_searching(workspace):
    assert await workspace.search_files("(?i)todo") == "src/a.py:2:TODO one\nsrc/deep/b.py:1:todo two"
    assert await workspace.search_files("w.rld$", "README.md") == "README.md:2:wörld"
    assert await workspace.search_files("secret") == "[no matches]"


@pytest.mark.parametrize("path", FORBIDDEN, ids=lambda path: repr(path[:30]))
async def test_no_tool_leaves_the_folder(workspace, root, path):
    path = path.format(outside=root.parent / "outside")
    with pytest.raises(ToolError):
        await workspace.read_file(path)
    with pytest.raises(ToolError):
        await workspace.list_files(path)
    with pytest.raises(ToolError):
        await workspace.search_files("secret", path)
    with pytest.raises(ToolError):
        await workspace.write_file(path, "changed")
    with pytest.raises(ToolError):
        await workspace.edit_file(path, "secret", "changed")
    assert [file.read_text() for file in (root.parent / "outside").iterdir()] == ["secret\n"]


@pytest.mark.parametrize("path", [".env", ".env/", "missing/../.env", "README.md/../.env"])
async def test_no_spelling_of_a_secrets_path_overwrites_it(workspace, root, path):
    (root / ".env").write_text("KEY=1\n")
    with pytest.raises(ToolError, match="off limits"):
        await workspace.write_file(path, "changed")
    assert (root / ".env").read_text() == "KEY=1\n"


async def test_pipes_binaries_and_huge_files_are_refused(workspace, root):
    os.mkfifo(root / "pipe")
    (root / "binary").write_bytes(b"TODO\0")
    (root / "huge").write_bytes(b"x" * (MAX_FILE_BYTES + 1))
    for name, said in {
        "pipe": "No such file",
        "src": "not a file",
        "binary": "not UTF-8",
        "huge": "larger than",
    }.items():
        with pytest.raises(ToolError, match=said):
            await workspace.read_file(name)
    with pytest.raises(ToolError, match="not a file"):
        await workspace.write_file("pipe", "x")
    assert (await workspace.search_files("TODO")).endswith("unreadable: 2]")


async def test_output_is_bounded_and_says_how_to_go_on(workspace, root):
    (root / "long.txt").write_text("".join(f"line {number}\n" for number in range(1, 20_001)))
    *lines, notice = (await workspace.read_file("long.txt")).split("\n")
    assert notice == f"[more follows: read on with start_line={len(lines) + 1}]"
    found = await workspace.search_files("line")
    assert found.endswith("narrow the path, the glob or the pattern]")
    assert len(found) < MAX_OUTPUT + 100
    (root / "wide.txt").write_text("x" * 100_000 + "\nend\n")
    assert (await workspace.read_file("wide.txt")).endswith("x…\n2\tend")


async def test_patterns_that_would_stall_a_backtracking_engine(workspace, root):
    (root / ("a" * 200)).write_text("a" * 5000 + "!\n")
    assert await workspace.search_files("^(a+)+$") == "[no matches]"
    assert await workspace.list_files(glob="*a" * 40 + "b") == "[no files]"


@pytest.mark.parametrize("pattern", ["(", r"(a)\1", "(?=a)", r"(\pL{1000}){1000}", r"\pL{1000}" * 50])
async def test_unusable_patterns_are_explained(workspace, pattern):
    with pytest.raises(ToolError, match="not valid RE2"):
        await workspace.search_files(pattern)


async def test_a_scan_stops_at_its_deadline(root):
    workspace = FileTools(HostFolder(root), Redactor([]), scan_seconds=-1)
    assert (await workspace.search_files("TODO")).startswith("[stopped after")


async def test_writing_and_editing(workspace, root):
    await workspace.write_file("new/c.txt", "one two one")
    await workspace.edit_file("new/c.txt", "two", "2")
    with pytest.raises(ToolError, match="occurs 2 times"):
        await workspace.edit_file("new/c.txt", "one", "1")
    assert (root / "new/c.txt").read_text() == "one 2 one"


async def test_an_edit_keeps_the_files_line_endings(workspace, root):
    await workspace.edit_file("README.md", "hello\nwörld", "a\nb")
    assert (root / "README.md").read_bytes() == "\ufeffa\r\nb\r\n".encode()
