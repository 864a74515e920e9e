"""Tools of a real MCP server, called by a script."""

import sys
from pathlib import Path

import pytest

from flowcage import DryRunProvider, McpServer, ScriptTool, WorkflowTool
from tests.support.script_tools import CAUGHT, OPTIONS, finished, open_question, resumed

pytestmark = pytest.mark.slow
SERVER = str(Path(__file__).parents[1] / "support" / "mcp_tickets_server.py")


@pytest.fixture
def log(tmp_path):
    (tmp_path / "log").touch()
    return lambda: (tmp_path / "log").read_text().splitlines()


@pytest.fixture
def server(tmp_path, monkeypatch, log):
    monkeypatch.setenv("TICKETS_KEY", "dummy-77e2b43f9a1c")
    return McpServer(command=sys.executable, args=[SERVER, str(tmp_path / "log")], api_key_env="TICKETS_KEY")


async def test_only_listed_tools_are_called_on_one_server_that_starts_when_needed(engine_with, server, log):
    tools = [ScriptTool(name, server=server) for name in ("tickets.file", "whoami", "gone")]
    script = """return Promise.all([
        tools.tickets_file({ title: 'a' }), tools.whoami(), tools.delete_all(), tools.gone(),
        tools.tickets_file({ title: 'b', priority: '1' }), tools.tickets_file({ title: 'b', prio: 1 }),
        tools.tickets_file({ title: 'fail' })].map(caught))"""
    async with engine_with(*tools) as engine:
        await finished(engine, "return agent('a')")
        assert log() == []
        run_id, result = await finished(engine, CAUGHT + script)
        again = await resumed(engine, run_id, keep_failures=True)
    ticket, text, unlisted, gone, wrong_type, misspelt, failed = result.value
    assert ticket["key"].startswith(run_id)
    assert text == "I hold [redacted]"
    assert "there is no such tool" in unlisted
    assert "the MCP server has no tool 'gone'" in gone
    assert wrong_type.startswith("INVALID_ARGUMENT")
    assert "'prio' was unexpected" in misspelt
    assert failed.endswith("the key [redacted] may not")
    assert (again.value, log()) == (result.value, ["started", "filed a"])
    assert not Path(f"/proc/{ticket['pid']}").exists()


async def test_a_server_that_has_died_is_started_again_for_the_next_call(engine_with, server, log):
    script = "return [await caught(tools.file({ title: 'exit' })), await tools.file({ title: 'a' })]"
    async with engine_with(ScriptTool("tickets.file", server=server, name="file")) as engine:
        _, result = await finished(engine, CAUGHT + script)
    assert "Connection closed" in result.value[0]
    assert log() == ["started", "started", "filed a"]


async def test_a_server_that_cannot_start_says_why(engine_with):
    broken = McpServer(command=sys.executable, args=["-c", "raise SystemExit('no database')"])
    async with engine_with(ScriptTool("file", server=broken)) as engine:
        _, result = await finished(engine, "return tools.file()")
    assert "did not start" in result.error
    assert "no database" in result.error


async def test_it_can_need_approval(engine_with, server, log):
    async with (
        engine_with(ScriptTool("tickets.file", server=server, approve=True)) as engine,
        await engine.start("return tools.tickets_file({ title: 'a' })", **OPTIONS) as run,
    ):
        question = await open_question(engine, run.id)
        assert log() == ["started"]
        await engine.runs().answer(run.id, question.id, True)
        assert (await run.result()).error is None
    assert log() == ["started", "started", "filed a"]


async def test_a_dry_run_and_the_guide_only_ask_for_its_list(engine_with, server, log):
    async with engine_with(ScriptTool("tickets.file", server=server), provider=DryRunProvider()) as engine:
        _, result = await finished(engine, "return tools.tickets_file({ title: 'a' })")
        guides = [WorkflowTool(engine).input_schema["properties"]["script"]["description"] for _ in range(2)]
    assert result.value.keys() == {"key", "pid"}
    assert "/** File a ticket. *\\/ declare const injected: 1; /* */\n  tickets_file(args: {" in guides[0]
    assert "delete_all" not in guides[0]
    assert log() == ["started", "started"]
