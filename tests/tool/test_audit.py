"""The whole product at once: a parent agent, MCP, a container, 200 children with files, and a troubled model server."""

import json
import re
import threading

import pytest
from fastmcp.client.transports import StdioTransport
from pydantic_ai import Agent
from pydantic_ai.mcp import MCPToolset
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from flowcage.testing.model_server import Call, Error, ModelServer, Reply
from tests.support.tools import call, stdio_server

# Only a child that reads its file can know the number in it.
PORTS = {f"service{number:03}.conf": 1024 + number * 7919 % 50_000 for number in range(200)}
THROTTLED, SLOPPY, BROKEN = list(PORTS)[5::40], list(PORTS)[::9], list(PORTS)[3::50]
REFUSED = "service137.conf"

SCRIPT = """phase('Audit')
const schema = { type: 'object', properties: { port: { type: 'integer' } }, required: ['port'] }
const rows = await pipeline(
  args.files,
  (file) => agent(`Find the port in ${file}`, { label: file, schema }),
  (found, file) => [file, found.port],
)
return Object.fromEntries(rows.filter(Boolean))"""
TYPED_SCRIPT = SCRIPT.replace("const rows", "const rows: Row[]")


def parent_model(request):
    match request.tool_results:
        case []:
            return Call("workflow", call(TYPED_SCRIPT, args={"files": list(PORTS)}))
        case [error] if "SCRIPT_PARSE" in error and "workflow.js:3" in error:
            return Call("workflow", call(SCRIPT, args={"files": list(PORTS)}))
        case [*_, last]:
            return last


class ChildModel:
    def __init__(self):
        self.throttled, self.corrected = set(), set()
        self._lock = threading.Lock()

    def __call__(self, request):
        file, results = request.prompt.split()[-1], request.tool_results
        with self._lock:
            if file in THROTTLED and file not in self.throttled:
                self.throttled.add(file)
                return Error(429, "slow down", retry_after=0.05)
        if not results:
            return Call("read_file", {"path": file})
        if file == REFUSED:
            return Reply("I will not audit this file.", finish="refusal")
        port = re.search(r"port = (\d+)", results[0])[1]
        if len(results) > 1:
            self.corrected.add(file)
        elif file in BROKEN:
            return Call("structured_output", '{"port": ')
        elif file in SLOPPY:
            return Call("structured_output", {"port": port})
        return Call("structured_output", {"port": int(port)})


@pytest.mark.docker
@pytest.mark.slow
async def test_a_parent_audits_200_files_over_mcp(tmp_path):
    workspace = tmp_path / "services"
    workspace.mkdir()
    for file, port in PORTS.items():
        (workspace / file).write_text(f"port = {port}\n")
    child_model = ChildModel()
    with ModelServer(parent_model) as parents, ModelServer(child_model) as children:
        server = stdio_server(tmp_path, "--model", "m", "--base-url", children.url, "--workspace", workspace)
        transport = StdioTransport(
            server.command, server.args, server.env, str(tmp_path), keep_alive=False, log_file=tmp_path / "stderr"
        )
        model = OpenAIChatModel("m", provider=OpenAIProvider(base_url=parents.url, api_key="dummy"))
        told = json.loads((await Agent(model, toolsets=[MCPToolset(transport, init_timeout=60)]).run("Audit")).output)

    assert told["agentsStarted"] == 200
    assert told["result"] == {file: port for file, port in PORTS.items() if file != REFUSED}
    assert len(told["result"]) == 199
    assert "1 of 200 agents failed and gave null:" in told["notes"]
    [loss] = [note for note in told["notes"] if REFUSED in note]
    assert loss.startswith(f"- #138 {REFUSED}: refusal: ")
    assert "I will not audit this file." in "\n".join(told["notes"])
    assert child_model.throttled == set(THROTTLED)
    assert child_model.corrected == {*SLOPPY, *BROKEN}
    assert len(parents.requests) == 3
    assert f"read and search the files under {workspace}" in str(parents.requests[0].body["tools"])
