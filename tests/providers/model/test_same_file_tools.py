"""The file tools give the same text on a folder of the host and in a private workspace."""

import os
import random
import shutil

import pytest

from flowcage import Engine, ProcessSandbox
from flowcage.providers.folders import MAX_FILE_BYTES, HostFolder, WorkspaceFolder
from flowcage.providers.model.file_tools import FileTools
from flowcage.providers.model.patterns import Regex
from flowcage.providers.model.tools import ToolError
from flowcage.seam.keys import Redactor
from flowcage.testing.model_server import Call, Reply
from tests.support.model_children import scripted as scripted
from tests.support.processes import ROOT
from tests.support.repositories import git, make_repository
from tests.support.workspaces import Stored, output
from tests.support.workspaces import bubblewrap as bubblewrap
from tests.support.workspaces import kind as kind

pytestmark = pytest.mark.slow

FILES = {
    "README.md": "\ufeffhello\r\nwörld\r\n".encode(),
    "src/a.py": b"import os\nTODO one\n",
    "src/deep/b.py": b"todo two",
    "src-old/c.py": b"TODO three\n",
    "src/node_modules/m.js": b"TODO theirs\n",
    ".hidden/d.txt": b"TODO hidden\n",
    "empty": b"",
    "binary": b"TODO\0",
    "latin-1": "TODO café\n".encode("latin-1"),
    "kelvin": "5 \u212aelvin\n".encode(),
    "long.txt": "".join(f"line {number}\n" for number in range(1, 20_001)).encode(),
    "wide.txt": b"TODO " + b"x" * 100_000 + b" far\nend\n",
    "huge": b"x" * (MAX_FILE_BYTES + 1),
    **dict.fromkeys(["-", "-n", "a b", "it's $(x)", "*.py", ":(top)x", "new\nline", "é.txt"], b"TODO odd name\n"),
    os.fsdecode(b"not-utf8-\xff"): b"TODO odd name\n",
    **dict.fromkeys(["built/out.txt", "debug.log", "kept.log", ".env", "secrets/db"], b"TODO private\n"),
}
LINKS = {
    "file-link": "README.md",
    "src/up-link": "../src-old/c.py",
    "folder-link": "src",
    "ignored-link": "debug.log",
    "outside-link": "../outside.txt",
    "dangling-link": "nowhere",
    "loop": "loop",
}
PATHS = [
    *(name for name in FILES if name.isprintable()),
    *LINKS,
    *(
        "",
        ".",
        "..",
        "./src/",
        "src/deep/..",
        "src/a.py/",
        "src/a.py/x",
        "missing",
        "missing/../README.md",
        "new\nline",
    ),
    *("deleted", "void", "pipe", "built", "secrets", ".hidden", "src/node_modules", "folder-link/a.py", "s*"),
    *("../outside.txt", "nul\0byte", "x" * 5000, "x" * 200_000),
]
GLOBS = ["", "*.py", "**/*.py", "src/*.py", "src/**/b.py", "./src/a.py", "deep/*", "*.PY", "[ab].py", "[!a].py", "?"]
GLOBS += [".*", "*.{py,md}", "[", "src", ":(top)x"]
PATTERNS = ["TODO", "(?i)todo", "^hello$", "w.rld$", "café", "(?i)WÖRLD", r"\bone\b|two", r"line \d{5}", "line", "far"]
PATTERNS += ["", "^$", "(?i)kelvin", r"[[:upper:]]{4} t", r"\pL{5}$", r"\QTODO\E", "-n", "it's", "^(x+)+$", "os\nTODO"]
PATTERNS += ["(", "(?<=T)ODO", r"(o)\1", r"one\Z", "a++", "\0"]


@pytest.fixture
def folder(tmp_path):
    folder = make_repository(tmp_path / "project", {".gitignore": "built/\n*.log\n", "deleted": "TODO\n"})
    for name, data in (FILES | {"../outside.txt": b"TODO\n"}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    for name, target in LINKS.items():
        (folder / name).symlink_to(target)
    git(folder, "add", "--force", "kept.log", "src")
    (folder / "deleted").unlink()
    (folder / "void").mkdir()
    os.mkfifo(folder / "pipe")
    return folder


async def text_of(tools, name, *arguments):
    try:
        return await getattr(tools, name)(*arguments)
    except ToolError as error:
        return f"error: {error}"


async def compare(folder, copy, calls):
    """Gives the text of each call, once both places have given the same."""
    on_host, in_copy = (
        FileTools(place, Redactor([]), scan_seconds=50) for place in (HostFolder(folder), WorkspaceFolder(copy))
    )
    texts = {call: await text_of(on_host, *call) for call in calls}
    for call, text in texts.items():
        assert await text_of(in_copy, *call) == text, str(call)[:100]
    return texts


async def test_every_kind_of_path_gives_the_same_text(folder, bubblewrap):
    calls = [call for path in PATHS for call in (("read_file", path), ("list_files", path))]
    # In a workspace, `read_file` also reaches what lies around the project.
    calls.remove(("read_file", ".."))
    calls += [("search_files", "TODO", path) for path in PATHS]
    calls += [("read_file", "long.txt", *lines) for lines in ((2, 1), (19_999, 5), (20_001,), (1, 2**31))]
    async with Stored(bubblewrap(folder)).attempt() as copy:
        texts = await compare(folder, copy, calls)
    assert texts["read_file", "long.txt", 2, 1] == "2\tline 2"
    assert texts["list_files", "folder-link"] == "src/a.py\nsrc/up-link\nsrc/deep/b.py"
    assert [call for call, text in texts.items() if "private" in text and call[-1] not in ("", ".", "src/deep/..")] == [
        ("read_file", "kept.log"),
        ("search_files", "TODO", "kept.log"),
    ]
    assert texts["search_files", "TODO", "."].count("private") == 1


async def test_every_kind_of_pattern_gives_the_same_text(folder, kind):
    calls = [("list_files", path, glob) for path in (".", "src") for glob in GLOBS]
    calls += [("search_files", pattern) for pattern in PATTERNS]
    calls += [("search_files", "Todo", ".", "*.py", True)]
    async with Stored(kind(folder)).attempt() as copy:
        texts = await compare(folder, copy, calls)
    assert texts["search_files", "^hello$"].startswith("README.md:1:hello\nfile-link:1:hello\n")
    assert texts["search_files", "(?i)kelvin"].startswith("kelvin:1:")
    assert "src/deep/b.py:1:todo two" in texts[calls[-1]]


async def test_a_real_repository_gives_the_same_text(tmp_path, bubblewrap):
    folder = make_repository(tmp_path / "project", {".gitignore": "__pycache__/\n"})
    for part in ("client", "docs", "runner_image", "tests"):
        shutil.copytree(ROOT / part, folder / part)
    git(folder, "add", "client", "docs")
    patterns = ["class FileTools", r"^async def \w+\(", "(?i)rate limit|backoff", r"\d{12}", "import", "[^ -~]", "é"]
    calls = [("search_files", pattern) for pattern in patterns]
    calls += [("list_files",), ("list_files", "docs", "*.md"), ("read_file", "docs/models.md")]
    async with Stored(bubblewrap(folder)).attempt() as copy:
        texts = await compare(folder, copy, calls)
    assert texts[calls[0]].startswith("client/flowcage/providers/model/file_tools.py:")


async def test_what_a_run_has_made_is_treated_as_on_the_host(tmp_path, bubblewrap):
    folder = make_repository(tmp_path / "project", {"a.txt": "TODO\n"})
    script = "git init -q inner; echo TODO >inner/b.txt; echo TODO >locked; chmod 0 locked; rm a.txt; mkfifo a.txt"
    async with Stored(bubblewrap(folder)).attempt() as copy:
        await output(copy, script)
        tools = FileTools(WorkspaceFolder(copy), Redactor([]))
        assert await tools.list_files() == "locked\ninner/b.txt"
        found, skipped = (await tools.search_files("TODO")).split("\n")
        assert (found, skipped[-14:]) == ("inner/b.txt:1:TODO", "unreadable: 1]")
        hurried = FileTools(WorkspaceFolder(copy), Redactor([]), scan_seconds=0.001)
        assert (await hurried.search_files("TODO")).startswith("[stopped after")
        assert await tools.list_files("inner") == "inner/b.txt"


async def test_a_model_is_offered_the_same_reading_tools_under_the_same_aliases(tmp_path, bubblewrap, scripted):
    folder = make_repository(tmp_path / "project", {"notes.txt": "one\ntwo\nthree\n"})
    calls = [
        Call("Read", {"file_path": "notes.txt", "offset": 2, "limit": 1}),
        Call("Glob", {"pattern": "*.txt"}),
        Call("LS", {"path": "."}),
        Call("Grep", {"pattern": "TWO", "-i": True, "-n": True, "output_mode": "content"}),
    ]
    offered = []
    for workspace in (None, bubblewrap(folder)):
        provider, server = scripted(Reply(calls=calls), "done", workspace=folder)
        async with Engine({"m": provider}, sandbox=ProcessSandbox(warm=0), workspace=workspace) as engine:
            await engine.run("return await agent('Read')", meta={"name": "read", "description": "Read"})
        assert server.requests[-1].tool_results == ["2\ttwo", "notes.txt", "notes.txt", "notes.txt:2:two"]
        offered.append(server.requests[0].body["tools"])
    assert offered[0] == offered[1][1:4]


def test_keywords_never_rule_out_a_line_that_matches():
    pieces = [*"abkAs|()[]^$*+?.{},-:1 ", "{2}", "{0,1}", "(?i)", "(?:", "(?i:", "[[:alpha:]]", "[]a]", "[^]]", "[a|(]"]
    pieces += [r"\.", r"\|", r"\(", r"\\", r"\b", r"\d", r"\x61", r"\x{62}", r"\141", r"\pL", r"\p{Lu}", r"\Q", r"\E"]
    chance, with_keywords = random.Random(0), 0
    lines = ["".join(chance.choices("aabbkABs\u212a\u017f1.|(]{}, -", k=chance.randrange(7))) for _ in range(150)]
    for _ in range(3000):
        pattern = "".join(chance.choices(pieces, k=chance.randrange(1, 6)))
        try:
            regex = Regex(pattern)
        except ToolError:
            continue
        with_keywords += bool(regex.keywords.words)
        ruled_out = [line for line in lines if not regex.keywords.occur_in(line.encode())]
        assert not any(regex.matches(line.encode()) for line in ruled_out), pattern
    assert with_keywords > 500
