from flowcage import AgentReply, Limits
from flowcage.tool import RalphTool, WorkflowTool
from tests.support.tools import Children, call, engine_for

SOON = Limits(suspend_after_ms=10)


async def test_a_run_that_asks_is_reported_and_only_a_person_can_answer(tmp_path):
    async with engine_for(Children(), store=tmp_path, limits=SOON) as engine:
        tool = WorkflowTool(engine)
        result_tool, cancel_tool = tool.companions
        assert "ask(text" in tool.input_schema["properties"]["script"]["description"]
        asking = await tool.call(call("return await agent(await ask('Which\\nfile?'))"))
        run = {"runId": asking.data["runId"]}
        assert (asking.is_error, asking.data["status"]) == (False, "suspended")
        assert "> Which\\nfile?\nThese questions are for the user alone" in asking.text
        assert (await result_tool.call(run)).text == asking.text
        assert (await result_tool.call(run | {"answer": "mine"})).is_error
        assert (await tool.call({"resumeFromRunId": run["runId"]})).data["errorCode"] == "RUN_ACTIVE"

        [question] = (await engine.runs().get(run["runId"])).questions
        await engine.runs().answer(run["runId"], question.id, "a.py")
        assert (await result_tool.call(run)).value == "echo:a.py"

        other = await tool.call(call("await ask('Well?')"))
        assert (await cancel_tool.call({"runId": other.data["runId"]})).data["status"] == "cancelled"


async def test_ralph_reports_a_tool_call_that_waits_for_approval(tmp_path):
    async def careful(request):
        return AgentReply(text=str(await request.approve("delete_rows", {}, "call-1")))

    async with engine_for(careful, store=tmp_path, limits=SOON) as engine:
        waiting = await RalphTool(engine).call({"objective": "tidy up"})
        assert (waiting.data["status"], "delete_rows" in waiting.text) == ("suspended", True)
