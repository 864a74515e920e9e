import json

import pytest

from flowcage import Limits
from flowcage.store.run_store import RunStore
from flowcage.tool import WorkflowTool
from tests.support.tools import META, call, engine_for

HELD = call("phase('Scan'); return [await agent('a'), await agent('hold')]", run_in_background=True)


def tools(engine, **settings):
    tool = WorkflowTool(engine, **settings)
    return tool, *tool.companions


def test_the_companions_are_named_after_the_tool(children, tmp_path):
    offered = tools(engine_for(children, store=tmp_path), name="fan_out")
    assert [tool.name for tool in offered] == ["fan_out", "fan_out_result", "fan_out_cancel"]
    assert "fan_out_result" in offered[0].description


async def test_a_background_run_is_waited_for_and_collected(stored_engine, children):
    workflow, result, _ = tools(stored_engine)
    started = await workflow.call(HELD)
    run = {"runId": started.data["runId"]}
    assert f"Call workflow_result with {json.dumps(run)}" in started.text
    await children.holding.wait()
    waiting = await result.call(run | {"waitSeconds": 1})
    assert (waiting.is_error, waiting.data["status"]) == (False, "running")
    assert "phase Scan; agents: 1 done, 0 failed" in waiting.text
    children.release.set()
    collected = await result.call(run)
    assert collected.data["result"] == ["echo:a", "echo:hold"]
    assert "Tokens: 14 in, 6 out." in collected.text


async def test_a_script_that_cannot_start_fails_at_once_in_the_background_too(stored_engine):
    result = await WorkflowTool(stored_engine).call(call("return (", run_in_background=True))
    assert result.data["errorCode"] == "SCRIPT_PARSE"


async def test_the_parts_of_a_cut_result_add_up_to_it(stored_engine):
    workflow, result, _ = tools(stored_engine, max_result_chars=40)
    part = first = await workflow.call(call("return { z: 'é😀\\ud800'.repeat(9), a: [1.5, 1e21, null] }"))
    text = part.data["resultText"]
    while "nextOffset" in part.data:
        told = part.text.rpartition("call workflow_result with ")[2].removesuffix(".]")
        part = await result.call(told)
        text += part.data["resultText"]
    assert json.loads(text.encode()) == first.value == {"z": "é😀\ud800" * 9, "a": [1.5, 1e21, None]}
    beyond = await result.call({"runId": first.data["runId"], "offset": len(text)})
    assert beyond.is_error
    assert f"which has {len(text)} characters" in beyond.text


async def test_a_cancelled_run_resumes_from_its_id_alone(stored_engine, children):
    workflow, result, cancel = tools(stored_engine)
    run = {"runId": (await workflow.call(HELD)).data["runId"]}
    await children.holding.wait()
    assert (await workflow.call({"resumeFromRunId": run["runId"]})).data["errorCode"] == "RUN_ACTIVE"
    cancelled = await cancel.call(run)
    assert (cancelled.is_error, cancelled.data["status"]) == (False, "cancelled")
    await children.stopped.wait()
    collected = await result.call(run)
    assert collected.is_error
    assert "the model called workflow_cancel" in collected.text

    children.release.set()
    resumed = await workflow.call({"resumeFromRunId": run["runId"]})
    assert resumed.value == ["echo:a", "echo:hold"]
    assert "reused from the earlier attempt: 1. Run now: 1." in resumed.text
    assert children.prompts == ["a", "hold", "hold"]
    assert "had already ended (completed)" in (await cancel.call(run)).text


@pytest.mark.parametrize("dialect", ["harness", "claude-code"])
async def test_a_failed_run_resumes_with_a_corrected_script(stored_engine, children, dialect):
    workflow = WorkflowTool(stored_engine, dialect=dialect)
    header, meta = ("", {"meta": META}) if dialect == "harness" else (f"export const meta = {json.dumps(META)}\n", {})
    failed = await workflow.call({"script": header + "return (await agent(args.x)).uper()", "args": {"x": "a"}, **meta})
    run_id = failed.data["runId"]
    assert f'"resumeFromRunId": "{run_id}"' in failed.text
    fixed = {"script": header + "return (await agent(args.x)).toUpperCase()", "resumeFromRunId": run_id}
    assert (await workflow.call(fixed)).value == "ECHO:A"
    assert children.prompts == ["a"]


async def test_resuming_a_completed_run_retries_only_what_it_lost(stored_engine, children):
    workflow = WorkflowTool(stored_engine)
    children.refused = {"b"}
    first = await workflow.call(call("return [await agent('a'), await agent('b')]"))
    assert "To retry only the failed agents" in first.text
    children.refused = set()
    assert (await workflow.call({"resumeFromRunId": first.data["runId"]})).value == ["echo:a", "echo:b"]
    assert children.prompts == ["a", "b", "b"]


async def test_closing_the_engine_cancels_a_background_run_and_the_next_one_resumes_it(children, tmp_path):
    async with engine_for(children, store=tmp_path) as engine:
        run_id = (await WorkflowTool(engine, budget=4).call(HELD)).data["runId"]
        await children.holding.wait()
    assert children.stopped.is_set()
    children.release.set()
    async with engine_for(children, store=tmp_path, limits=Limits(max_total_agents=5)) as engine:
        workflow, result, _ = tools(engine)
        assert "the engine was closed" in (await result.call({"runId": run_id})).text
        assert (await workflow.call({"resumeFromRunId": run_id})).value == ["echo:a", "echo:hold"]
    assert RunStore(tmp_path).plan(run_id).budget is None


async def test_a_run_of_another_engine_with_the_same_scope_can_be_cancelled(children, tmp_path):
    store = RunStore(tmp_path, scope="ada")
    async with engine_for(children, store=store) as one, engine_for(children, store=store) as other:
        run_id = (await WorkflowTool(one).call(HELD)).data["runId"]
        await children.holding.wait()
        assert (await tools(other)[2].call({"runId": run_id})).data["status"] == "cancelled"


async def test_a_model_reaches_only_whole_ids_of_its_own_scope(children, tmp_path):
    ada, bob, unscoped = (RunStore(tmp_path, scope=scope) for scope in ("ada", "bob", None))
    async with engine_for(children, store=ada) as engine:
        run_id = (await WorkflowTool(engine).call(HELD)).data["runId"]
        await children.holding.wait()
        refusals = set()
        for store, given in [(bob, run_id), (unscoped, run_id), (ada, run_id[:8]), (ada, "0" * 16)]:
            async with engine_for(children, store=store) as asking:
                workflow, result, cancel = tools(asking)
                for tool, key in [(workflow, "resumeFromRunId"), (result, "runId"), (cancel, "runId")]:
                    refusals.add((await tool.call({key: given})).text.replace(given, "ID"))
        assert ada.get(run_id).status == "running"
    [refusal] = refusals
    assert refusal.startswith("RUN_NOT_FOUND: this tool has no run 'ID'")


@pytest.mark.parametrize(
    ("which", "arguments", "expected"),
    [
        (0, {"meta": META}, "script is required, unless resumeFromRunId is given"),
        (0, call("1", run_in_background="yes"), "run_in_background must be a boolean"),
        (1, {"runId": "a", "waitSeconds": 31}, "waitSeconds must be at most 30"),
        (1, {"runId": "a", "offset": -1}, "offset must be at least 0"),
        (1, {"runId": "a", "offset": True}, "offset must be an integer, not a boolean"),
        (2, {"run_id": "a"}, "runId is required; there is no parameter 'run_id' (the nearest is 'runId'"),
    ],
)
async def test_bad_arguments_are_a_tool_error(stored_engine, which, arguments, expected):
    result = await tools(stored_engine)[which].call(arguments)
    assert result.is_error
    assert expected in result.text


async def test_a_damaged_store_is_a_tool_error(children, tmp_path):
    (tmp_path / "runs.db").write_text("not a database, " * 100)
    result = await tools(engine_for(children, store=tmp_path))[1].call({"runId": "0" * 16})
    assert result.data["errorCode"] == "STORE_FAILED"
