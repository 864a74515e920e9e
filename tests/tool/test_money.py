import pytest

from flowcage import AgentReply, Engine, ProcessSandbox, Usage, WorkflowError, WorkflowTool

SCRIPT = (
    "export const meta = {name: 'steps', description: 'Steps'}\nfor (let n = 0; n < 5; n++) await agent('Step ' + n)"
)


@pytest.mark.parametrize(("limit", "code"), [({"budget": 200}, "BUDGET_EXCEEDED"), ({"max_cost": 0.5}, "COST_LIMIT")])
async def test_the_hosts_limit_covers_every_resume(tmp_path, limit, code):
    paid = []

    async def child(request):
        paid.append(request.prompt)
        return AgentReply(text="ok", usage=Usage(output_tokens=100, cost=0.25))

    async with Engine({"c": child}, sandbox=ProcessSandbox(warm=0), store=tmp_path / "runs.db") as engine:
        tool = WorkflowTool(engine, dialect="claude-code", **limit)
        first = await tool.call({"script": SCRIPT})
        assert (first.data["errorCode"], "Cost: $0.5000." in first.text) == (code, True)
        resume = {"resumeFromRunId": first.data["runId"]}
        again = await tool.call(resume)
        assert (again.data["errorCode"], "Only the user can raise" in again.text) == (code, True)
        assert (await tool.call(resume | dict.fromkeys(limit, 99999))).data["errorCode"] == "INVALID_ARGUMENT"
        assert len(paid) == 2
        raised = WorkflowTool(engine, dialect="claude-code", **{name: 10 * most for name, most in limit.items()})
        assert "All attempts: 0 tokens in and 500 out, $1.25." in (await raised.call(resume)).text
        with pytest.raises(WorkflowError, match="positive number"):
            WorkflowTool(engine, max_cost=0)
