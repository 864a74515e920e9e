"""Python functions and MCP servers as a child's tools."""

import asyncio
import datetime
import os
import socket
import subprocess
import sys
from pathlib import Path

import anyio
import pytest

from flowcage.providers.model import McpServer
from flowcage.providers.model.tools import MAX_TOOL_OUTPUT
from flowcage.seam.agents import AgentFailed, AgentRequest
from flowcage.seam.errors import WorkflowError
from flowcage.testing.model_server import Call, Hang, Reply
from tests.support.model_children import APIS, KEY, ask
from tests.support.model_children import scripted as scripted

NOTES = str(Path(__file__).parents[2] / "support/mcp_notes_server.py")


def add(a: int, b: int = 1) -> dict[str, int]:
    """Add two numbers.

    Args:
        a: The first.
    """
    return {"sum": a + b}


async def weekday(day: datetime.date) -> str:
    return day.strftime("%A")


@pytest.mark.parametrize("model", APIS)
async def test_functions_are_described_and_called(scripted, model):
    calls = [Call("add", {"a": 2}), Call("weekday", {"day": "2024-02-29"})]
    provider, server = scripted(Reply(calls=calls), "done", tools=[add, weekday], model=model)
    assert (await ask(provider)).text == "done"
    assert server.requests[0].tools["add"]["properties"]["a"] == {"type": "integer", "description": "The first."}
    assert server.requests[1].tool_results == ['{"sum":3}', "Thursday"]


@pytest.mark.parametrize(
    ("arguments", "said"),
    [({"a": "x"}, "a: Input should be"), ({"a": 1, "c": 1}, "c: Extra"), ("{", "not JSON"), ("[]", "a JSON object")],
)
async def test_bad_arguments_go_back_to_the_model(scripted, arguments, said):
    provider, server = scripted(Call("add", arguments), "done", tools=[add])
    await ask(provider)
    assert said in server.requests[1].tool_results[0]


async def test_a_tools_exception_is_told_to_the_model_and_the_user(scripted):
    def broken() -> str:
        raise OSError(f"disk full, {KEY}")

    warnings = []
    provider, server = scripted(Call("broken"), "done", tools=[broken])
    await ask(provider, warn=warnings.append)
    assert "OSError: disk full, [redacted]" in server.requests[1].tool_results[0]
    assert warnings == ["the tool broken raised OSError, and the model was told so"]


async def test_a_long_result_is_cut_with_a_notice(scripted):
    def flood() -> str:
        return "x" * (MAX_TOOL_OUTPUT + 7)

    provider, server = scripted(Call("flood"), "done", tools=[flood])
    await ask(provider)
    assert server.requests[1].tool_results == ["x" * MAX_TOOL_OUTPUT + "\n[cut: 7 more characters]"]


def assert_gone(pid):
    with pytest.raises(ProcessLookupError):
        os.kill(int(pid), 0)


async def test_a_stdio_server_serves_one_child_and_ends_with_it(scripted, monkeypatch):
    monkeypatch.setenv("NOTES_TOKEN", "short")
    calls = [Call("process_id"), Call("notes_read", {"title": "plan"}), Call("notes_read", {"title": "other"})]
    calls += [Call("variable", {"name": name}) for name in ("GIVEN", "NOTES_TOKEN", "TEST_MODEL_KEY")]
    notes = {"command": sys.executable, "args": [NOTES], "env": {"GIVEN": "yes"}, "api_key_env": "NOTES_TOKEN"}
    provider, server = scripted(Reply(calls=calls), Reply("no", finish="refusal"), mcp_servers=[notes])
    # The child's own failure must come out bare, not in a group made by the MCP client.
    with pytest.raises(AgentFailed):
        await ask(provider)
    pid, note, error, *variables = server.requests[1].tool_results
    assert (note, variables) == ("ship it", ["yes", "short", "unset"])
    assert "no note is called other" in error
    assert_gone(pid)


@pytest.mark.parametrize("by", ["scope", "task"])
async def test_cancelling_ends_the_servers_process(scripted, by):
    hang, scope = Hang(), anyio.CancelScope()
    provider, server = scripted(Call("process_id"), hang, mcp_servers=[McpServer(command=sys.executable, args=[NOTES])])

    async def child():
        with scope:
            await ask(provider)

    task = asyncio.create_task(child())
    assert await anyio.to_thread.run_sync(hang.started.wait, 60)
    (scope if by == "scope" else task).cancel()
    await asyncio.wait([task])
    assert task.cancelled() or task.exception() is None
    assert_gone(server.requests[1].tool_results[0])
    assert await anyio.to_thread.run_sync(hang.closed.wait, 30)


async def test_an_http_server_gets_its_own_token(scripted, monkeypatch):
    monkeypatch.setenv("NOTES_TOKEN", "short")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        notes = McpServer(url=f"http://127.0.0.1:{listener.getsockname()[1]}/mcp", api_key_env="NOTES_TOKEN")
        provider, server = scripted(Call("authorization"), "done", mcp_servers=[notes])
        with subprocess.Popen([sys.executable, NOTES, str(listener.fileno())], pass_fds=[listener.fileno()]) as process:
            try:
                await ask(provider)
            finally:
                process.kill()
    assert server.requests[1].tool_results == ["Bearer short"]


@pytest.mark.parametrize("problem", ["missing", "exits", "unreachable"])
async def test_a_server_that_does_not_start_fails_the_start(scripted, problem):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        entry = {
            "missing": {"command": "no-such-command"},
            "exits": {"command": sys.executable, "args": ["-c", "pass"]},
            "unreachable": {"url": f"http://127.0.0.1:{unheard.getsockname()[1]}/mcp"},
        }[problem]
        provider, _ = scripted(mcp_servers=[entry])
        with pytest.raises(WorkflowError, match=r"the MCP server .* did not start") as caught:
            await provider.open(AgentRequest(prompt="hello")).__aenter__()
    assert caught.value.code == "AGENT_START"


async def test_a_servers_stderr_explains_a_failed_start_and_stays_off_the_terminal(scripted, capfd):
    entry = {
        "command": "sh",
        "args": ["-c", r'printf "\033[2Jbad $TEST_MODEL_KEY" >&2'],
        "api_key_env": "TEST_MODEL_KEY",
    }
    provider, _ = scripted(mcp_servers=[entry])
    with pytest.raises(WorkflowError, match=r"it said: \\u001b\[2Jbad \[redacted\]"):
        await ask(provider)
    assert "\033" not in capfd.readouterr().err


async def test_mcp_tools_that_share_a_name_are_told_apart(scripted):
    def variable(name: str) -> str:
        return "the host's"

    servers = [
        {"command": sys.executable, "args": [NOTES], "env": {"WHO": who}, "name": name}
        for who, name in [("first", "wiki"), ("second", "wiki"), ("third", "tickets")]
    ]
    names = ["variable", "wiki__variable", "wiki__variable_2", "tickets__variable"]
    calls = [Call(name, {"name": "WHO"}) for name in names]
    provider, server = scripted(Reply(calls=calls), "done", tools=[variable], mcp_servers=servers)
    await ask(provider)
    assert server.requests[1].tool_results == ["the host's", "first", "second", "third"]


async def test_a_file_in_another_encoding_is_named_as_such(scripted, tmp_path):
    (tmp_path / "invoice.txt").write_bytes("发票总额".encode("gbk"))
    calls = [Call("read_file", {"path": "invoice.txt"}), Call("search_files", {"pattern": "发票"})]
    provider, server = scripted(Reply(calls=calls), "done", workspace=tmp_path)
    await ask(provider)
    assert ["not UTF-8" in result for result in server.requests[1].tool_results] == [True, True]
