"""Python functions as a script's tools: listing them, their arguments, their results and their errors."""

import datetime
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Literal

import anyio
import pytest
from pydantic import BaseModel, Field

from flowcage import (
    AgentFailed,
    DryRunProvider,
    Engine,
    McpServer,
    Scope,
    ScriptTool,
    WorkflowError,
    current_request,
)
from tests.support.engines import META, echo
from tests.support.script_tools import CAUGHT, OPTIONS, finished


@dataclass
class Owner:
    name: str


class Ticket(BaseModel):
    number: int
    due: datetime.date
    owner: Owner


def file_ticket(
    number: Annotated[int, Field(ge=1)], due: datetime.date, owner: Owner, kind: Literal["bug", "idea"] = "bug"
) -> Ticket:
    return Ticket(number=number, due=due + datetime.timedelta(1), owner=Owner(f"{owner.name} {kind}"))


def takes_a_lock(lock: threading.Thread): ...
def takes_a_function(then: Callable[[], None]): ...
def takes_any_names(**names): ...
def gives_a_thread() -> threading.Thread: ...
def has_an_unknown_type(item: "Missing"): ...  # noqa: F821
def generates():
    yield 1


GOOD = "number: 7, due: '2030-01-01', owner: { name: 'Ann' }"


@pytest.mark.parametrize(
    ("tools", "fault"),
    [
        ([file_ticket, file_ticket], "two tools are named file_ticket"),
        ([lambda: 1], "cannot call a tool named '<lambda>'"),
        ([takes_a_lock], "takes_a_lock needs named parameters and a result of JSON types"),
        ([takes_a_function], "takes_a_function needs"),
        ([takes_any_names], "names is variadic keyword"),
        ([gives_a_thread], "gives_a_thread needs"),
        ([has_an_unknown_type], "'Missing' is not defined"),
        ([generates], "make it return a list"),
        ([McpServer(command="server")], "for each of a server's tools that they may call"),
        (["file_ticket"], "a tool for scripts is a function"),
        (file_ticket, "must be a list"),
        ({"name": file_ticket}, "must be a list"),
    ],
)
def test_a_bad_list_is_refused_when_the_engine_or_scope_is_made(tools, fault):
    for make in Engine, Scope:
        with pytest.raises(WorkflowError, match=fault):
            make({"test": echo}, tools=tools)


@pytest.mark.parametrize("setting", [{"name": "then"}, {"name": "a-b"}, {"approve": "no"}, {"timeout_seconds": 0}])
def test_a_bad_setting_is_refused(setting):
    with pytest.raises(WorkflowError, match=next(iter(setting))):
        ScriptTool(file_ticket, **setting)


@pytest.mark.parametrize("dialect", ["harness", "claude-code"])
async def test_a_function_gets_its_types_and_the_script_gets_json(engine_with, dialect):
    async def nothing():
        pass

    script = f"return [await tools.file_ticket({{ {GOOD} }}), await tools.nothing()]"
    async with engine_with(file_ticket, nothing, store=None) as engine:
        result = await engine.run(script, meta=META, dialect=dialect)
    assert result.value == [{"number": 7, "due": "2030-01-02", "owner": {"name": "Ann bug"}}, None]
    assert (result.tools_ran, result.agents_started, result.warnings) == (2, 0, ())


async def test_wrong_arguments_throw_before_anybody_is_asked(engine_with):
    faults = {
        "number: '7'": "number: Input should be a valid integer",
        "number: true": "number: Input should be a valid integer",
        "number: 0": "number: Input should be greater than or equal to 1",
        "due: undefined": "due: Field required",
        "kind: 'chore'": "kind: Input should be 'bug' or 'idea'",
        "knid: 'bug'": "knid: Extra inputs are not permitted",
        "owner: { name: 'Ann', admin: true }": "owner.admin: Unexpected keyword argument",
    }
    calls = ", ".join(f"await caught(tools.file_ticket({{ {GOOD}, {change} }}))" for change in faults)
    async with engine_with(ScriptTool(file_ticket, approve=True)) as engine:
        result = await engine.run(f"{CAUGHT}return [{calls}]", **OPTIONS)
    prefix = "INVALID_ARGUMENT: tools.file_ticket() failed: invalid arguments: "
    assert result.value == [prefix + fault for fault in faults.values()]


async def test_a_script_cannot_replace_what_the_host_has_fixed(engine_with):
    def push(branch: str, repository: str) -> str:
        return f"{repository} {branch}"

    script = """return [
        await tools.push({ branch: '🙂'.slice(0, 1) }),
        await caught(tools.push({ branch: 'b', repository: 'theirs' }))]"""
    async with engine_with(partial(push, repository="ours")) as engine:
        pushed, refused = (await engine.run(CAUGHT + script, **OPTIONS)).value
    assert pushed == "ours \ufffd"
    assert refused.endswith("repository: Extra inputs are not permitted")


async def test_plain_functions_run_side_by_side_and_each_call_has_its_own_key(engine_with):
    # More than the threads that anyio gives by default.
    everybody = threading.Barrier(50)

    def meet() -> str:
        everybody.wait(30)
        return current_request().tool_call_key

    script = "return parallel(Array.from({ length: 50 }, () => () => tools.meet()))"
    async with engine_with(meet, limits={"max_concurrent_agents": 50}) as engine:
        run_id, result = await finished(engine, script)
    assert len(set(result.value)) == 50
    assert all(key.startswith(run_id) for key in result.value)


async def test_failures_throw_with_their_reasons_and_without_keys(engine_with, monkeypatch, tmp_path):
    key = "dummy-3f9a1c77e2b4"
    monkeypatch.setenv("TICKETS_TOKEN", key)

    def fail(how: str):
        errors = {"raise": ValueError(f"bad {key}"), "exit": SystemExit(2), "null": AgentFailed(f"no {key}")}
        raise errors.get(how, TimeoutError("its own"))

    def leak():
        return {"headers": [f"Bearer {key}"]}

    async def hang():
        await anyio.sleep_forever()

    script = """return [
        ...await Promise.all(['raise', 'exit', 'null', 'timeout'].map((how) => caught(tools.fail({ how })))),
        await tools.leak(), await caught(tools.hang()), await caught(tools.lek())]"""
    async with engine_with(fail, leak, ScriptTool(hang, timeout_seconds=0.01)) as engine:
        result = await engine.run(CAUGHT + script, **OPTIONS)
    assert result.value == [
        "AGENT_RESULT: tools.fail() failed: ValueError: bad [redacted]",
        "AGENT_RESULT: tools.fail() failed: SystemExit: 2",
        None,
        "AGENT_RESULT: tools.fail() failed: TimeoutError: its own",
        {"headers": ["Bearer [redacted]"]},
        "AGENT_RESULT: tools.hang() failed: it did not return within its timeout_seconds (0.01), "
        "and may yet take effect",
        "INVALID_ARGUMENT: tools.lek() failed: there is no such tool; did you mean leak? "
        "The host has listed: fail, leak, hang",
    ]
    assert result.warnings == ("a tool's result held the value of a key, and has [redacted] in its place",)
    assert not any(key.encode() in path.read_bytes() for path in tmp_path.glob("runs.db*") if path.is_file())


async def test_tool_calls_count_against_the_cap(engine_with):
    calls = []

    def ping():
        calls.append(1)

    async with engine_with(ping) as engine:
        result = await engine.run("await agent('a'); for (;;) await tools.ping()", max_total_agents=3, **OPTIONS)
    assert (result.error_code, len(calls)) == ("AGENT_CAP", 2)


async def test_a_dry_run_checks_arguments_and_makes_up_results(engine_with):
    calls = []

    def typed(number: int) -> Ticket:
        calls.append(number)

    def untyped():
        calls.append(0)

    script = "return [await tools.typed({ number: 1 }), await tools.untyped(), await caught(tools.typed({}))]"
    async with engine_with(ScriptTool(typed, approve=True), untyped, provider=DryRunProvider()) as engine:
        result = await engine.run(CAUGHT + script, **OPTIONS)
    ticket, nothing, refused = result.value
    Ticket.model_validate(ticket)
    assert (nothing, calls) == (None, [])
    assert refused.endswith("number: Field required")
    assert "tools.untyped() gives null in a dry run" in result.warnings[1]


async def test_a_tenant_has_only_its_scopes_tools_and_hears_nothing_of_the_host(engine_with):
    def connect(port: int):
        raise OSError("db.internal refused")

    async def scope_of(name):
        return Scope({"test": echo}, tools=[connect] if name == "listed" else [])

    script = f"""{CAUGHT}return Promise.all(
        [tools.connect({{ port: 1 }}), tools.connect(), tools.file_ticket({{ {GOOD} }})].map(caught))"""
    async with engine_with(file_ticket, scopes=scope_of) as engine, engine.work():
        listed, other = [
            await runs.wait((await runs.submit(script, **OPTIONS)).id) for runs in map(engine.runs, ("listed", "other"))
        ]
    hidden, wrong, unknown = listed.value
    assert hidden == "AGENT_RESULT: tools.connect() failed: the run's record of failures has the cause"
    assert "OSError: db.internal refused" in [failure.reason for failure in listed.failures]
    assert wrong.endswith("port: Field required")
    assert unknown.endswith("The host has listed: connect")
    assert all("the host has listed no tools" in error for error in other.value)
