import pytest

from flowcage.tool import WorkflowTool
from tests.support.tools import engine_for

AUDIT = "export const meta = {name: 'audit', description: 'd'}\nreturn await agent(args)"


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    folder = tmp_path / ".claude" / "workflows"
    folder.mkdir(parents=True)
    (folder / "weekly-audit.mjs").write_text(AUDIT)
    return folder


async def test_saved_workflows_are_listed_and_run_by_name(children, saved, tmp_path):
    (saved / "сводка.js").write_text("return typeof budget")
    async with engine_for(children, project=tmp_path) as engine:
        tool = WorkflowTool(engine, dialect="claude-code")
        assert '["weekly-audit", "сводка"]' in tool.input_schema["properties"]["name"]["description"]
        assert tool.input_schema["required"] == []
        assert tool.title({"name": "weekly-audit"}) == "workflow: weekly-audit"
        assert (await tool.call({"name": "weekly-audit", "script": "", "args": "hi"})).value == "echo:hi"
        assert (await tool.call({"name": "сводка"})).value == "object"
        assert "name" not in WorkflowTool(engine).input_schema["properties"]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({}, "script is required, unless name is given"),
        ({"name": "weekly"}, "the saved ones are weekly-audit"),
        ({"name": "../workflows/weekly-audit"}, "no saved workflow is named"),
        ({"name": "weekly-audit", "script": AUDIT}, "not both"),
    ],
)
async def test_a_bad_choice_of_workflow_is_a_tool_error(children, saved, tmp_path, arguments, expected):
    result = await WorkflowTool(engine_for(children, project=tmp_path), dialect="claude-code").call(arguments)
    assert (result.is_error, expected in result.text) == (True, True)


async def test_a_resume_by_name_takes_the_file_as_it_is_now(children, saved, tmp_path):
    async with engine_for(children, project=tmp_path, store=tmp_path / "runs.db") as engine:
        tool = WorkflowTool(engine, dialect="claude-code")
        run_id = (await tool.call({"name": "weekly-audit", "args": "hi"})).data["runId"]
        (saved / "weekly-audit.mjs").write_text(AUDIT + " + '!'")
        assert (await tool.call({"name": "weekly-audit", "resumeFromRunId": run_id})).value == "echo:hi!"
    assert children.prompts == ["hi"]


async def test_a_models_own_script_is_not_blamed_on_the_saved_file(children, saved, tmp_path):
    async with engine_for(children, project=tmp_path, store=tmp_path / "runs.db") as engine:
        tool = WorkflowTool(engine, dialect="claude-code")
        run_id = (await tool.call({"name": "weekly-audit", "args": "hi"})).data["runId"]
        broken = await tool.call({"script": AUDIT + " +", "resumeFromRunId": run_id})
    assert broken.text.startswith("SCRIPT_PARSE: workflow.js:")
