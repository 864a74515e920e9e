"""The real dsh as the child of a run in a real container. Only its model is scripted."""

import anyio
import pytest

from flowcage import DockerSandbox, Engine
from flowcage.providers.acp import AcpProvider
from flowcage.testing.model_server import Call, Hang, ModelServer
from tests.support.repositories import make_repository, worktrees

pytestmark = [pytest.mark.opt_in("dsh"), pytest.mark.docker, pytest.mark.timeout(600)]

CAPTURE = "mcp__flowcage__structured_output"
HEADER = "export const meta = {name: 'dsh', description: 'dsh as the child'}\n"
SCHEMA = {"type": "object", "properties": {"port": {"type": "integer", "minimum": 1}}, "required": ["port"]}


@pytest.fixture
def repository(tmp_path):
    return make_repository(tmp_path, {"settings.txt": "port 4711\n"})


def engine_for(command, repository, **settings):
    return Engine({"dsh": AcpProvider(command, cwd=repository, **settings)}, sandbox=DockerSandbox(warm=0))


def turns(server, task):
    """The requests of the child whose prompt has `task`. dsh also asks for a title, offering no tools."""
    return [request for request in server.requests if request.tools and task in str(request.messages)]


async def test_text_schema_model_and_worktree(dsh, repository):
    def model(request):
        conversation, results = str(request.messages), request.tool_results
        if "Find the port" in conversation:
            if not results:
                return Call("read", {"file_path": "settings.txt"})
            return Call(CAPTURE, {"port": 4711 if len(results) > 1 and "4711" in results[0] else 0})
        if "Write a note" in conversation and not results:
            return Call("write", {"file_path": "note.txt", "content": "noted"})
        return f"done by {request.model}"

    script = """return await Promise.all([
        agent('Find the port', {schema: args}),
        agent('Write a note', {isolation: 'worktree', model: 'm2'}),
        agent('Only chat', {schema: args}),
    ])"""
    with ModelServer(model) as server:
        async with engine_for(dsh.acp_command(server.url), repository, max_processes=2) as engine:
            result = await engine.run(HEADER + script, args=SCHEMA)

    assert result.value == [{"port": 4711}, "done by m2", None]
    first, _, third = turns(server, "Find the port")
    assert first.tools[CAPTURE] == SCHEMA
    assert "port: 0 is less than the minimum of 1" in third.tool_results[1]
    assert CAPTURE not in turns(server, "Write a note")[0].tools
    (failure,) = result.failures
    assert (failure.kind, failure.raw_text) == ("invalid_output", "done by m")
    assert "(5 of 5 tries); the last was not JSON" in failure.reason
    (worktree,) = worktrees(repository)
    assert [(repository / folder / "note.txt").exists() for folder in (".", worktree)] == [False, True]


@pytest.mark.parametrize(("permissions", "is_written"), [("deny", False), ("allow", True)])
async def test_the_policy_answers_a_request_to_write(dsh, repository, permissions, is_written):
    write = {"file_path": "note.txt", "content": "noted"}
    calls = [write, write | {"sandbox_permissions": "workspace-write", "justification": "To save the note."}]

    def model(request):
        done = len(request.tool_results)
        return Call("write", calls[done]) if request.tools and done < len(calls) else "finished"

    with ModelServer(model) as server:
        command = dsh.acp_command(server.url, DSH_PERMISSION_MODE="read-only")
        async with engine_for(command, repository, permissions=permissions) as engine:
            result = await engine.run(HEADER + "return await agent('Write a note')")
    assert (result.value, (repository / "note.txt").exists()) == ("finished", is_written)
    assert any("refuses" in warning for warning in result.warnings) != is_written


async def test_cancelling_the_run_hangs_up_on_the_model(dsh, repository):
    hang = Hang()
    with ModelServer(lambda request: hang) as server:
        async with engine_for(dsh.acp_command(server.url), repository) as engine:
            async with await engine.start(HEADER + "await agent('Think for ever')") as run:
                assert await anyio.to_thread.run_sync(hang.started.wait, 120)
                run.cancel()
                assert (await run.result()).stop_reason == "cancelled"
            assert await anyio.to_thread.run_sync(hang.closed.wait, 30)
