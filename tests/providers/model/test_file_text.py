"""A model that reads a file and writes it back changes only what it meant to."""

from random import Random

import pytest

from flowcage import Engine, ProcessSandbox
from flowcage.providers.model.file_text import numbered_lines, replaced, rewritten
from flowcage.providers.model.tools import ToolError
from flowcage.seam.keys import Redactor
from flowcage.testing.model_server import Call
from tests.support.engines import META
from tests.support.model_children import KEY, scripted  # noqa: F401
from tests.support.repositories import git, make_repository
from tests.support.workspaces import bubblewrap  # noqa: F401

FILES = {
    "windows": b"\xef\xbb\xbf# Gr\xc3\xbc\xc3\x9fe\r\nlevel = old\r\n",
    "mixed": b"a\r\n\n\r\nold\r\nb\nold\nc\r\r\n",
    "latin-1": b"greeting = Gr\xfc\xdfe\nlevel = old\n",
    "unended": b"a\r\nlevel = old",
    "form feed": b"a\x0cb\xc2\x85c\rd\nold\n",
    "key": f"key = {KEY}\nlevel = old\n".encode(),
    "long": b"x" * 39_950 + b"\nold\n",
}


def lines_of(shown):
    return [line.partition("\t")[2] for line in shown.split("\n")]


def rewrite(data, change, redactor=None):
    redactor = redactor or Redactor([KEY])
    return rewritten(data, change("\n".join(lines_of(redactor.text(numbered_lines(data, 1)))) + "\n"), "f", redactor)


@pytest.mark.parametrize("data", FILES.values(), ids=FILES)
def test_only_the_changed_word_changes(data):
    assert rewrite(data, lambda text: text) == data
    assert rewrite(data, lambda text: text.replace("old", "new")) == data.replace(b"old", b"new")
    assert replaced(data, "old", "new", "f", Redactor([KEY]), everywhere=True) == data.replace(b"old", b"new")


def test_every_line_that_stays_keeps_its_ending():
    random = Random(0)
    for _ in range(200):
        lines = [b"line %d%s" % (number, random.choice([b"\n", b"\r\n"])) for number in range(8)]
        start = random.randrange(8)
        end, added = random.randint(start + 1, 8), "new\n" * random.randrange(3)
        data, passage = b"".join(lines), "".join(f"line {number}\n" for number in range(start, end))
        edited = replaced(data, passage, added, "f", Redactor([]))
        assert edited == rewrite(data, lambda text: text.replace(passage, added))  # noqa: B023
        assert edited.replace(b"new\r\n", b"").replace(b"new\n", b"") == b"".join(lines[:start] + lines[end:])


@pytest.mark.parametrize(
    ("data", "content", "written"),
    [
        (b"", "a\nb", b"a\nb"),
        (b"old\n", "new", b"new"),
        (b"a\r\n", "a\nb\n", b"a\r\nb\r\n"),
        (b"a\r\nb", "a\nb\nc\n", b"a\r\nb\r\nc"),
        (b"a\nb\n", "a\r\nb\r\n", b"a\r\nb\r\n"),
        (b"a\r\n", "", b""),
        (b"a\n", "log('[redacted]')\n", b"log('[redacted]')\n"),
    ],
)
def test_what_the_model_decides(data, content, written):
    assert rewritten(data, content, "f", Redactor([KEY])) == written


@pytest.mark.parametrize(
    ("name", "old", "new", "reason"),
    [
        ("latin-1", "greeting", "hello", "not UTF-8"),
        ("latin-1", "old", "é", "not UTF-8"),
        ("key", "key =", "api_key =", "stands for a key"),
        ("long", "x…", "y…", "too long"),
    ],
)
def test_a_change_that_would_do_damage_is_refused(name, old, new, reason):
    with pytest.raises(ToolError, match=reason):
        rewrite(FILES[name], lambda text: text.replace(old, new))


async def test_no_tool_puts_a_redaction_into_a_file(scripted, bubblewrap, tmp_path):  # noqa: F811
    folder = make_repository(tmp_path, {"settings": f"key = {KEY}\r\nlevel = old\r\n"})
    provider, server = scripted(
        Call("read_file", {"path": "settings"}),
        Call("write_file", {"path": "copy", "content": "key = [redacted]\n"}),
        Call("edit_file", {"path": "settings", "old_text": "old", "new_text": "[redacted]"}),
        Call("shell", {"command": "echo 'key = [redacted]' >settings"}),
        Call("write_file", {"path": "settings", "content": "key = [redacted]\nlevel = new\n"}),
        "done",
    )
    async with Engine({"m": provider}, sandbox=ProcessSandbox(warm=0), workspace=bubblewrap(folder)) as engine:
        result = await engine.run("return await agent('Edit')", meta=META)
    assert ["stands for a key" in text for text in server.requests[-1].tool_results] == [False, True, True, True, False]
    (tmp_path / "patch").write_bytes(result.changes.patch)
    git(folder, "apply", "--whitespace=nowarn", "patch")
    assert result.changes.files == ("settings",)
    assert (folder / "settings").read_bytes() == f"key = {KEY}\r\nlevel = new\r\n".encode()


async def test_a_mark_from_another_childs_reply_is_not_written(scripted, bubblewrap, tmp_path):  # noqa: F811
    folder = make_repository(tmp_path, {"settings": "a\r\n"})
    provider, server = scripted(
        Call("write_file", {"path": "copy", "content": "key = [redacted]\n"}),
        Call("write_file", {"path": "settings", "content": "a\n"}),
        "done",
    )
    async with Engine({"m": provider}, sandbox=ProcessSandbox(warm=0), workspace=bubblewrap(folder)) as engine:
        result = await engine.run("return await agent('Save this: key = [redacted]')", meta=META)
    refused, unchanged = server.requests[-1].tool_results
    assert ("stands for a key" in refused, "settings is unchanged" in unchanged) == (True, True)
    assert result.changes.files == ()
