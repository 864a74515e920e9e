"""The tools in TypeScript, and in what a model is told."""

import json
import os
import re
import subprocess

import pytest
from deno import find_deno_bin

from flowcage import ModelProvider, RunStore, Scope, ScriptTool, WorkflowError, WorkflowTool
from flowcage.schemas.typescript import type_of
from tests.support.engines import META, echo

TOOLS = '''
from __future__ import annotations
from dataclasses import dataclass
from typing import Annotated, Literal
from pydantic import Field

@dataclass
class Ticket:
    number: int
    parent: Ticket | None

def file(
    title: Annotated[str, Field(description="ends */ here")],
    kind: Literal["bug", "idea"] = "bug",
    sizes: dict[str, list[float | None]] | None = None,
) -> Ticket:
    """File a ticket.

    */ } declare const injected: 1; interface Tools { /*
    """

def new(): ...
'''
GOOD = """
const ticket = await tools.file({ title: 'a', kind: 'idea', sizes: { a: [1, null] } })
log(ticket.number.toFixed() + (await tools.new()).anything)
await agent('a', { thread: 't', timeoutMs: 5, cwd: 'src' })
export {}
"""
MISUSES = [
    "tools.flie({ title: 'a' })",
    "tools.file()",
    "tools.file({ title: 1 })",
    "tools.file({ title: 'a', kind: 'chore' })",
    "tools.file({ title: 'a', knid: 'bug' })",
    "tools.file({ title: 'a', sizes: { a: ['b'] } })",
    "tools.file({ title: 'a' }).then((ticket) => ticket.url)",
    "injected",
]


def test_typescript_takes_the_declarations_and_finds_only_misuse(cli):
    cli.write("desk.py", TOOLS)
    config = cli.write("own.toml", "tools.file.function = 'desk.py:file'\ntools.new.function = 'desk.py:new'")
    cli.write("hooks.d.ts", cli("types", "--config", config).stdout)
    options = {"lib": ["esnext"], "types": ["./hooks.d.ts"], "checkJs": True, "strict": True}
    cli.write("deno.json", json.dumps({"compilerOptions": options}))
    cli.write("good.js", GOOD)
    cli.write("bad.js", ";\n".join(MISUSES))
    command = [find_deno_bin(), "check", "--no-remote", "--no-npm", "good.js", "bad.js", "hooks.d.ts"]
    done = subprocess.run(command, cwd=cli.cwd, env=os.environ | {"NO_COLOR": "1"}, capture_output=True, text=True)
    faults = set(re.findall(r"^    at \S+/(\S+?):(\d+):\d+$", done.stderr, re.MULTILINE))
    assert faults == {("bad.js", str(line + 1)) for line in range(len(MISUSES))}, done.stderr


def test_a_servers_odd_schema_stays_a_type():
    wide = {f"d{n}": {"anyOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 50} for n in range(8)}
    properties = {
        'a"; b': {"enum": ['"; c', 1, None]},
        "outside": {"$ref": "https://example.com/schema"},
        "malformed": {"type": {"x": 1}, "description": 7},
        "wide": {"$ref": "#/$defs/d0"},
    }
    assert type_of({"properties": properties, "required": 1, "$defs": wide}) == (
        '{\n  "a\\"; b"?: "\\"; c" | 1 | null;\n  outside?: any;\n  malformed?: any;\n  wide?: any;\n}'
    )


def about_script(tool):
    return tool.input_schema["properties"]["script"]["description"]


def refund(order: int) -> str:
    """Refund an order."""
    return f"refunded {order}"


async def test_a_model_is_told_of_the_tools_and_its_script_calls_them(engine_with):
    assert "tools.NAME" not in about_script(WorkflowTool(engine_with()))
    assert "until a person agrees" in about_script(WorkflowTool(engine_with(ScriptTool(refund, approve=True))))
    async with engine_with(refund) as engine:
        tool = WorkflowTool(engine)
        result = await tool.call({"script": "return tools.refund({ order: 7 })", "meta": META})
    assert "/** Refund an order. */\n  refund(args: {\n    order: number;\n  }): Promise<string>;" in about_script(tool)
    assert "completed with 0 agents and 1 tool call" in result.text
    assert result.value == "refunded 7"


def test_a_tenants_model_is_not_told_of_the_engines_own_tools(engine_with, tmp_path):
    async def scope_of(name):
        return Scope({"test": echo})

    engine = engine_with(refund, scopes=scope_of, store=RunStore(tmp_path / "runs.db", scope="acme"))
    assert "refund" not in about_script(WorkflowTool(engine))
    assert "refund(" in about_script(WorkflowTool(engine, script_tools=[refund]))
    with pytest.raises(WorkflowError, match="only describes a tenant's tools"):
        WorkflowTool(engine_with(), script_tools=[refund])


def test_threads_are_offered_only_where_the_provider_has_them(engine_with):
    for provider, has_threads in (echo, False), (ModelProvider("m", base_url="http://127.0.0.1:1"), True):
        tool = WorkflowTool(engine_with(provider=provider), dialect="claude-code")
        assert ("thread" in tool.description, "thread:" in about_script(tool)) == (has_threads, has_threads)
        assert "timeoutMs makes" in about_script(tool)
