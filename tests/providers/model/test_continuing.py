"""A child that goes on from its stored turns."""

import json
from datetime import date
from pathlib import Path
from unittest.mock import Mock

import pytest

from flowcage import AgentType, Engine, ProcessSandbox, Usage, WorkflowError, current_request
from flowcage.providers.model import transcript
from flowcage.providers.model.tools import OUTCOME_UNKNOWN
from flowcage.seam.questions import Approval
from flowcage.testing.model_server import Call, Error, Reply
from tests.support.billing import PRICES, Turns
from tests.support.engines import until
from tests.support.model_children import APIS, COUNT, KEY, ask
from tests.support.model_children import scripted as scripted
from tests.support.repositories import make_repository


@pytest.fixture
def pay():
    def pay(amount: int) -> str:
        pay.keys.append(current_request().tool_call_key)
        return f"paid {amount}"

    pay.keys = []
    return pay


def two_payments(request):
    """The same call twice, and again for as long as it has not seen both succeed."""
    missing = 2 - request.tool_results.count("paid 5")
    calls = [Call("pay", {"amount": 5}) for _ in range(missing)]
    return Reply("Paying.", calls=calls, reasoning="Hm.") if calls else "done"


@pytest.mark.parametrize("model", APIS)
async def test_it_goes_on_from_every_turn(scripted, pay, model):
    provider, server = scripted(two_payments, model=model, tools=[pay])
    await ask(provider, key="k", transcript=(whole := Turns()))
    kinds = ["start", "reply", "tool_call", "tool_result", "tool_call", "tool_result", "reply"]
    assert [turn.kind for turn in whole.turns] == kinds
    (first, second), last_request = pay.keys, server.requests[-1].body
    assert first != second
    # After so many turns: the requests and the tool calls that are still to be made, and whether one was cut off.
    for kept, requests, keys, cut in [
        (1, 2, [first, second], False),
        (2, 1, [first, second], False),
        (3, 2, [first, second], True),
        (4, 1, [second], False),
        (5, 2, [second], True),
        (6, 1, [], False),
        (7, 0, [], False),
    ]:
        pay.keys.clear()
        server.requests.clear()
        reply = await ask(provider, key="k", transcript=(turns := Turns(whole.turns[:kept])))
        assert (reply.text, len(server.requests), pay.keys) == ("done", requests, keys)
        assert reply.usage.output_tokens == 5 * requests
        assert any(OUTCOME_UNKNOWN in result for each in server.requests for result in each.tool_results) == cut
        assert cut or [turn.kind for turn in turns.turns] == kinds
        if kept in (2, 4, 6):
            assert server.requests[-1].body == last_request


async def test_tries_at_a_schema_and_reminders_come_back(scripted):
    garbled, wrong = Error(400, code="tool_use_failed"), Call("structured_output", {"n": "one"})
    right = Call("structured_output", {"n": 1})
    provider, server = scripted(garbled, wrong, right, right, prices=PRICES)
    await ask(provider, schema=COUNT, transcript=(whole := Turns()))
    kinds = ["start", "reply", "note", "reply", "tool_call", "tool_result", "reply", "tool_call"]
    assert [turn.kind for turn in whole.turns] == kinds
    assert (await ask(provider, schema=COUNT, transcript=(turns := Turns(whole.turns[:5])))).structured == {"n": 1}
    assert (server.requests[3].body, [turn.kind for turn in turns.turns]) == (server.requests[2].body, kinds)
    finished = await ask(provider, schema=COUNT, transcript=whole)
    assert (finished.structured, finished.usage, len(server.requests)) == ({"n": 1}, Usage(cost=0), 4)


@pytest.mark.parametrize("change", ["model", "prompt", "tools", "instructions", "only the date and git's status"])
async def test_it_starts_again_only_if_what_it_is_has_changed(scripted, pay, tmp_path, monkeypatch, change):
    make_repository(tmp_path, {"a.txt": "one"})
    settings = {"tools": [pay], "workspace": tmp_path, "agent_types": {"clerk": AgentType(prompt="Be brief.")}}
    provider, first_server = scripted(two_payments, **settings)
    await ask(provider, agent_type="clerk", transcript=(turns := Turns()))
    turns.turns.pop()
    (tmp_path / ("CLAUDE.md" if change == "instructions" else "new.txt")).write_text("New.")
    monkeypatch.setattr("flowcage.providers.briefing.date", Mock(today=lambda: date(2099, 1, 1)))
    changes = {
        "model": {"model": "other"},
        "prompt": {"agent_types": {"clerk": AgentType(prompt="Be thorough.")}},
        "tools": {"tools": []},
    }
    provider, server = scripted("done", **settings | changes.get(change, {}))
    warnings = []
    await ask(provider, agent_type="clerk", transcript=turns, warn=warnings.append)
    goes_on = change.startswith("only")
    assert (bool(server.requests[0].tool_results), bool(warnings)) == (goes_on, not goes_on)
    assert (server.requests[0].system == first_server.requests[0].system) == goes_on


async def test_a_child_that_read_a_folder_in_store_format_2_goes_on(scripted, tmp_path):
    provider, server = scripted(Call("read_file", {"path": "a.txt"}), "done", "done", workspace=tmp_path)
    make_repository(tmp_path, {"a.txt": "one"})
    await ask(provider, transcript=(turns := Turns()))
    start, *rest, _ = turns.turns
    # The recipe of that release, which included its wording of the tools.
    tools = json.loads(Path(transcript.__file__).with_name("format_2_tools.json").read_text())["on the host"]
    offered = [[name, *tools[name]] for name in ("list_files", "read_file", "search_files")]
    endpoint = provider.catalog.find(None).client.endpoint
    digest = transcript.fingerprint(endpoint.vendor, endpoint.name, ["", str(tmp_path), None, ""], offered, False)
    assert digest != start.state["fingerprint"]
    stored = Turns([start.model_copy(update={"state": start.state | {"fingerprint": digest}}), *rest])
    await ask(provider, transcript=stored, warn=pytest.fail)
    assert server.requests[-1].body == server.requests[-2].body


async def test_storage_is_linear_and_holds_no_key(scripted):
    def look(text: str) -> str:
        return f"{KEY} {'x' * 1000}"

    def handler(request):
        more = len(request.tool_results) < int(request.prompt)
        return Reply(KEY, calls=[Call("look", {"text": KEY})] * more, reasoning=KEY)

    provider, _ = scripted(handler, tools=[look])
    sizes = []
    for count in (5, 20):
        await ask(provider, str(count), transcript=(turns := Turns()))
        stored = "".join(turn.model_dump_json() for turn in turns.turns)
        assert KEY not in stored
        sizes.append(len(stored))
    assert sizes[1] < 4 * sizes[0]


async def test_a_call_waits_for_approval_and_a_refusal_goes_to_the_model(scripted, pay):
    asked, turns = [], Turns()

    async def approve(tool, arguments, key):
        asked.append((tool, arguments, key, turns.turns[-1].kind))
        return Approval(granted=arguments["amount"] < 10, reason="too much")

    calls = Reply(calls=[Call("pay", {"amount": 500}), Call("pay", {"amount": 5})])
    provider, server = scripted(calls, "done", "done", tools=[pay], approve=["pay"])
    await ask(provider, approve=approve, transcript=turns)
    refused, paid = server.requests[1].tool_results
    assert ("refused" in refused, "too much" in refused, paid, len(pay.keys)) == (True, True, "paid 5", 1)
    assert [(tool, arguments, before) for tool, arguments, _, before in asked] == [
        ("pay", {"amount": 500}, "reply"),
        ("pay", {"amount": 5}, "reply"),
    ]
    # A run that was suspended meanwhile asks the very same question.
    turns = Turns(turns.turns[:3])
    await ask(provider, approve=approve, transcript=turns)
    assert [question[:3] for question in asked[2:]] == [asked[1][:3]]


async def test_a_stored_run_holds_the_call_until_a_person_agrees(scripted, pay, tmp_path):
    provider, server = scripted(Call("pay", {"amount": 5}), "done", tools=[pay], approve=["pay"])
    async with Engine({"m": provider}, sandbox=ProcessSandbox(warm=0), store=tmp_path / "runs.db") as engine:
        runs, run = engine.runs(), await engine.start("return await agent('Pay')", filename="pay.js")
        await until(lambda: engine.store.get(run.id).status == "suspended")
        (question,) = (await runs.get(run.id)).questions
        assert (question.tool, question.arguments, pay.keys) == ("pay", {"amount": 5}, [])
        await runs.answer(run.id, question.id, "yes")
        assert ((await run.result()).value, len(pay.keys), len(server.requests)) == ("done", 1, 2)


async def test_approval_never_fails_open(scripted, pay):
    for rule, said in [("pey", "names no tool"), ("pay(5)", "whole tools")]:
        with pytest.raises(WorkflowError, match=said):
            scripted(tools=[pay], approve=[rule])
    with pytest.raises(WorkflowError, match="approval"):
        await ask(scripted(two_payments, tools=[pay], approve=["pay"])[0])
    assert pay.keys == []
