"""A child that is continued finds its files as they were."""

import anyio
import pytest

from flowcage import Engine, ProcessSandbox
from flowcage.testing.model_server import Call, Hang
from tests.support.model_children import scripted as scripted


@pytest.mark.parametrize("options", ["{}", "{isolation: 'worktree'}"])
async def test_a_continued_child_finds_its_files(kind, project, scripted, tmp_path, options):
    hang = Hang()
    write, read = Call("shell", {"command": "echo once >> notes.txt"}), Call("shell", {"command": "cat notes.txt"})
    provider, server = scripted(write, hang, read, "done")
    script = f"export const meta = {{name: 'notes', description: 'Notes'}}\nreturn await agent('Note it', {options})"
    settings = {"workspace": kind(project), "store": tmp_path / "runs.db"}
    async with Engine({"m": provider}, sandbox=ProcessSandbox(warm=0), **settings) as engine:
        async with await engine.start(script) as run:
            assert await anyio.to_thread.run_sync(hang.started.wait, 100)
        async with await engine.resume(run.id) as run:
            assert (await run.result()).value == "done"
    assert server.requests[2].body == server.requests[1].body
    assert server.requests[3].tool_results[-1].split() == ["once", "[exit", "code", "0]"]
