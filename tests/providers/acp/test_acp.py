import asyncio
import json
import sys
import threading
from pathlib import Path

import anyio
import pytest

from flowcage.providers.acp import AcpProvider
from flowcage.providers.acp.permissions import grants, is_capture_tool
from flowcage.providers.acp.provider import Slots
from flowcage.seam.agents import AgentFailed, AgentRequest, Usage
from flowcage.seam.errors import WorkflowError
from tests.support.billing import Turns
from tests.support.processes import is_running, named_pipe
from tests.support.reports import Reports
from tests.support.repositories import make_repository, worktrees

pytestmark = pytest.mark.slow
AGENT = [sys.executable, str(Path(__file__).parents[2] / "support" / "acp_agent.py")]
STOP_SECONDS = "flowcage.providers.acp.session._STOP_SECONDS"
USAGE = Usage(input_tokens=13, output_tokens=24, cache_read_tokens=3)
SCHEMA = {
    "type": "object",
    "properties": {"rows": {"type": "array", "items": {"$ref": "#/$defs/row"}}},
    "required": ["rows"],
    "$defs": {"row": {"type": "integer", "minimum": 1}},
}


def steps(*listed):
    return "\n".join(json.dumps(step) for step in listed)


async def ask(acp_provider, *listed, **options):
    async with acp_provider.open(AgentRequest(prompt=steps(*listed), **options)) as child:
        return await child.reply()


def agent_log(folder):
    return [json.loads(line) for line in (folder / "log").read_text().splitlines()]


async def test_the_reply_is_the_last_message_with_its_usage():
    warnings = []
    work = [["say", "Let me see."], ["use", "edit", "Edit a.txt"], ["say", "It is "], ["say", "done."]]
    reply = await ask(AcpProvider(AGENT), *work, warn=warnings.append)
    assert (reply.text, reply.usage) == ("It is done.", USAGE)
    assert warnings == ["the ACP agent changed files without asking; confine it with its own settings"]


async def test_thoughts_that_the_output_includes_are_not_counted_twice():
    assert (await ask(AcpProvider(AGENT), ["say", "Hi"], ["total", 33])).usage == Usage(
        input_tokens=13, output_tokens=20, cache_read_tokens=3
    )


async def test_options_act(tmp_path):
    repository = make_repository(tmp_path, {".claude/agents/critic.md": "---\nmodel: large\n---\nBe harsh."})
    provider, warnings = AcpProvider(AGENT, cwd=repository, env={"AGENT_MODE": "usual"}), []
    options = {"agent_type": "critic", "provider": "b", "effort": "high", "isolation": "worktree"}
    seen = json.loads((await ask(provider, ["write", "new"], ["describe"], **options, warn=warnings.append)).text)
    assert (seen["model"], seen["effort"], seen["mode"]) == ("b/large", "high", "usual")
    assert seen["client"] == "flowcage"
    assert seen["prompt"].startswith("Be harsh.\n\nYou work in a git worktree")
    assert f"branch flowcage/{Path(seen['cwd']).name}.\n\n[" in seen["prompt"]
    assert [seen["cwd"]] == [seen["process_cwd"]] == worktrees(repository)
    assert ["was kept" in warning for warning in warnings] == [True]


@pytest.mark.parametrize(("mode", "warning"), [("", "no model 'haiku'"), ("no settings", "no choice of model")])
async def test_options_that_the_agent_lacks_are_reported(mode, warning):
    provider, warnings = AcpProvider(AGENT, env={"AGENT_MODE": mode}), []
    seen = json.loads((await ask(provider, ["describe"], model="haiku", effort="max", warn=warnings.append)).text)
    assert (seen["model"], seen["effort"]) == ("a/small", "low")
    assert warning in warnings[0]
    assert "effort 'max'" in warnings[1]


async def test_an_unknown_model_is_refused():
    with pytest.raises(WorkflowError, match=r"no model 'huge'; it offers small \(provider a\), large"):
        await ask(AcpProvider(AGENT), model="huge")


@pytest.mark.parametrize(
    ("settings", "agent_type", "expected"),
    [
        ({}, None, "reject_once reject_once allow_once"),
        ({"permissions": "allow", "enforces_restrictions": True}, "Explore", "allow_once reject_once allow_once"),
    ],
)
async def test_permissions(settings, agent_type, expected):
    calls = [["read", "Read a"], ["execute", "structured_output"], ["other", "mcp__flowcage__structured_output"]]
    warnings = []
    reply = await ask(AcpProvider(AGENT, **settings), ["ask", calls], agent_type=agent_type, warn=warnings.append)
    assert reply.text == expected
    assert sum("refuses" in warning for warning in warnings) == expected.count("reject")


async def test_a_grant_that_could_only_be_for_always_is_withheld_with_a_warning():
    warnings, asking = [], ["ask", [["read", "Read a"]], ["allow_always", "reject_once"]]
    assert (await ask(AcpProvider(AGENT, permissions="allow"), asking, warn=warnings.append)).text == "cancelled"
    assert ["only once" in warning for warning in warnings] == [True]


def test_each_policy_grants_its_kinds():
    kinds = ["search", "delete", "execute", "fetch", None]
    granted = {policy: [kind for kind in kinds if grants(policy, kind)] for policy in ("deny", "read", "edit", "allow")}
    assert granted == {"deny": [], "read": ["search"], "edit": ["search", "delete"], "allow": kinds}


def test_only_the_capture_tool_passes_for_it():
    assert is_capture_tool(None, "structured_output (flowcage MCP Server)")
    assert not is_capture_tool("other", "touch x # mcp__flowcage__structured_output")
    assert not is_capture_tool("other", "mcp__elsewhere__structured_output")
    assert is_capture_tool("other", "Tool: flowcage/structured_output")
    assert not is_capture_tool(None, "./structured_output")
    assert not is_capture_tool(None, ": > structured_output")


async def test_the_first_valid_capture_is_the_answer_and_ends_the_turn(tmp_path, monkeypatch):
    monkeypatch.setattr(STOP_SECONDS, 600)
    tries = [["capture", {"rows": [1, 0, "x"]}], ["capture", {"rows": [1]}], ["capture", {"rows": [2]}]]
    reply = await ask(AcpProvider(AGENT, cwd=tmp_path), ["connect"], *tries, ["await_cancel"], schema=SCHEMA)
    assert reply.structured == {"rows": [1]}
    tools, invalid, valid, late = agent_log(tmp_path)
    assert tools == {"structured_output": SCHEMA}
    assert (invalid[0], valid[0], late[0]) == (True, False, True)
    assert "- rows[1]: 0 is less than the minimum of 1\n- rows[2]: " in invalid[1]


async def test_five_invalid_captures_fail_the_child_even_if_it_never_stops(tmp_path, monkeypatch):
    monkeypatch.setattr(STOP_SECONDS, 0.1)
    tries = [["capture", {"rows": -number}] for number in range(1, 6)] + [["capture", {"rows": []}]]
    with pytest.raises(AgentFailed, match=r"5 of 5 tries.*rows: -5") as raised:
        await ask(AcpProvider(AGENT, cwd=tmp_path), ["connect"], *tries, ["hang"], schema=SCHEMA)
    assert (raised.value.kind, raised.value.raw_text) == ("invalid_output", '{"rows": -5}')


@pytest.mark.parametrize(
    ("last_step", "kind", "reason", "usage"),
    [
        (["end", "end_turn"], "invalid_output", "never loaded.*untrusted.*5 of 5", sum([USAGE] * 4, USAGE)),
        (["end", "max_tokens"], "token_limit", "token limit", USAGE),
        (["end", "refusal"], "refusal", "refused", USAGE),
        (["error"], "error", "the model is down", None),
        (["crash"], "error", "status 7: out of cheese", None),
    ],
)
async def test_failures_say_why(last_step, kind, reason, usage):
    with pytest.raises(AgentFailed, match=reason) as raised:
        await ask(AcpProvider(AGENT), ["say", "Well"], last_step, schema=SCHEMA)
    assert (raised.value.kind, raised.value.raw_text, raised.value.usage) == (kind, "Well", usage)


@pytest.mark.parametrize(
    ("command", "mode", "code", "cause"),
    [
        (["sh", "-c", "echo unknown flag >&2; exit 2"], "", "AGENT_START", "status 2: unknown flag"),
        (AGENT, "future", "AGENT_START", "version 99 of ACP"),
        (AGENT, "logged out", "PROVIDER_AUTH", "needs a login"),
    ],
)
async def test_a_failed_start_is_fatal(command, mode, code, cause):
    with pytest.raises(WorkflowError, match=cause) as raised:
        await ask(AcpProvider(command, env={"AGENT_MODE": mode}))
    assert raised.value.code == code


async def test_a_command_that_never_answers_fails_the_start(monkeypatch):
    monkeypatch.setattr("flowcage.providers.acp.session.START_SECONDS", 0.1)
    with pytest.raises(WorkflowError, match="gave no answer"):
        await ask(AcpProvider("sleep 300"))


@pytest.mark.parametrize(("last_step", "patience", "totals"), [("await_cancel", 600, [USAGE]), ("hang", 0.1, [])])
async def test_cancelling_ends_the_turn_and_the_process(tmp_path, monkeypatch, last_step, patience, totals):
    monkeypatch.setattr(STOP_SECONDS, patience)
    working, children, report = named_pipe(tmp_path / "working"), [], Reports()

    async def work():
        request = AgentRequest(prompt=steps(["write", "working"], [last_step]), report=report)
        async with AcpProvider(AGENT, cwd=tmp_path).open(request) as child:
            children.append(child)
            await child.reply()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(work)
        await working.read_text()
        tasks.cancel_scope.cancel()
    assert (is_running(children[0].id), report.totals) == (False, totals)


async def test_processes_are_capped():
    provider, pids = AcpProvider(AGENT, max_processes=1), []

    async def work():
        async with provider.open(AgentRequest(prompt=steps(["say", "Hi"]))) as child:
            assert not any(is_running(pid) for pid in pids)
            pids.append(child.id)
            while len(pids) == 1 and len(provider._processes.queue) < 2:
                await anyio.lowlevel.checkpoint()

    await asyncio.gather(work(), work())
    assert len(set(pids)) == 2


async def test_the_cap_holds_across_event_loops_and_passes_over_a_cancelled_waiter():
    slots, order = Slots(1), []

    async def wait_in_line(name):
        async with slots.hold():
            order.append(name)

    other_loop = threading.Thread(target=asyncio.run, args=[wait_in_line("other loop")], daemon=True)
    async with slots.hold():
        cancelled = asyncio.create_task(wait_in_line("cancelled"))
        await anyio.lowlevel.checkpoint()
        other_loop.start()
        while len(slots.queue) < 3:
            await anyio.lowlevel.checkpoint()
        cancelled.cancel()
        order.append("holder")
    await anyio.to_thread.run_sync(other_loop.join)
    assert (order, slots.queue) == (["holder", "other loop"], [])


@pytest.mark.parametrize(
    "settings", [{"permissions": "yes"}, {"max_processes": 0}, {"env": {"PORT": 80}}, {"env": ["A=b"]}]
)
def test_bad_settings_are_refused(settings):
    with pytest.raises(WorkflowError, match=f"^AcpProvider: {next(iter(settings))}.* should be") as raised:
        AcpProvider(AGENT, **settings)
    assert raised.value.code == "CONFIG_INVALID"


def test_a_missing_extra_says_what_to_install(monkeypatch):
    monkeypatch.delitem(sys.modules, "flowcage.providers.acp.session", raising=False)
    monkeypatch.setitem(sys.modules, "acp", None)
    with pytest.raises(WorkflowError, match=r"flowcage\[acp\]"):
        AcpProvider(AGENT)


async def test_prose_gets_a_reminder_in_the_same_session(tmp_path):
    work = [["connect"], ["say", "One row."], ["end", "end_turn"], ["capture", {"rows": "[1]"}]]
    report = Reports()
    reply = await ask(AcpProvider(AGENT, cwd=tmp_path), *work, schema=SCHEMA, report=report)
    assert (reply.structured, report.totals) == ({"rows": [1]}, [USAGE, USAGE + USAGE])


async def test_an_agent_that_starts_no_mcp_server_can_answer_in_its_message():
    warnings, work = [], [["say", "I have no such tool."], ["end", "end_turn"], ["say", '```json\n{"rows": [1]}\n```']]
    provider = AcpProvider(AGENT, env={"AGENT_MODE": "usage in meta"})
    reply = await ask(provider, *work, schema=SCHEMA, warn=warnings.append)
    assert (reply.structured, reply.usage) == ({"rows": [1]}, Usage(input_tokens=1000, output_tokens=84))
    assert "untrusted folder" in warnings[0]


async def test_a_turn_with_no_message_is_no_answer():
    assert (await ask(AcpProvider(AGENT), ["end", "end_turn"], ["say", "Done."])).text == "Done."
    with pytest.raises(AgentFailed, match="still said nothing"):
        await ask(AcpProvider(AGENT))


async def test_the_capture_tool_gets_past_an_agent_that_calls_mcp_tools_commands(tmp_path):
    ours, theirs = "mcp.flowcage.structured_output", "mcp.other.structured_output"
    asks = [["ask_as_codex", ours, True], ["ask_as_codex", theirs, True], ["ask_as_codex", "structured_output", False]]
    work = [["connect"], ["log_hints"], *asks, ["capture", {"rows": []}]]
    await ask(AcpProvider(AGENT, cwd=tmp_path), *work, schema=SCHEMA)
    assert agent_log(tmp_path)[1:5] == [[True], "allow_once", "reject_once", "reject_once"]


async def test_usage_of_only_the_last_request_is_made_up_from_the_size_of_the_context():
    warnings, work = [], [["context", 15], ["context", 15], ["context", 37], ["say", "Hi"]]
    reply = await ask(AcpProvider(AGENT), *work, warn=warnings.append)
    assert reply.usage == USAGE + Usage(input_tokens=15)
    assert "only its last request" in warnings[0]


async def test_a_running_tool_gives_signs_of_life_and_the_wait_for_a_process_is_not_the_childs():
    provider, working, queued = AcpProvider(AGENT, max_processes=1), Reports(), Reports()
    work = [["use", "execute", "Run the tests", "in_progress"], ["await_cancel"]]
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(lambda: ask(provider, *work, stall_ms=20, report=working))
        await working.until(lambda: "Run the tests" in working.activities[:-5])
        tasks.start_soon(lambda: ask(provider, report=queued))
        await queued.until(lambda: queued.is_waiting)
        tasks.cancel_scope.cancel()
    assert queued.activities == []


async def test_messages_tool_calls_and_cost_become_turns():
    key, turns, report = "sk-dummy-0123456789", Turns(), Reports()
    work = [["say", "Let me "], ["say", "see."], ["run", {"command": "env"}, f"KEY={key}"], ["cost", 9, "credits"]]
    provider = AcpProvider(AGENT, env={"AGENT_API_KEY": key, "EMPTY_TOKEN": ""})
    reply = await ask(provider, *work, ["cost", 0.25], ["say", "Done."], transcript=turns, report=report)
    assert [(turn.kind, turn.text) for turn in turns.turns] == [
        ("start", ""),
        ("reply", "Let me see."),
        ("tool_call", '{"command": "env"}'),
        ("tool_result", "KEY=[redacted]"),
        ("reply", "Done."),
    ]
    assert reply.usage == turns.turns[-1].usage == USAGE.model_copy(update={"cost": 0.25})
    assert report.totals[0] == Usage(cost=0.25)


async def test_a_key_that_the_agent_prints_is_redacted():
    key = "sk-dummy-0123456789"
    provider = AcpProvider(AGENT, env={"VENDOR_API_KEY": key})
    assert (await ask(provider, ["say", key[:9]], ["say", key[9:]])).text == "[redacted]"
    with pytest.raises(AgentFailed) as failed:
        await ask(provider, ["say", f"with {key}"], ["end", "refusal"])
    assert failed.value.raw_text == "with [redacted]"
