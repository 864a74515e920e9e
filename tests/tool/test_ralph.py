import pytest

from flowcage import AgentFailed, AgentReply, Limits, WorkflowError
from flowcage.tool import RalphTool
from tests.support.tools import engine_for


def report(status, summary="did some", evidence=(), steps=(), blocker=""):
    return {"status": status, "summary": summary, "evidence": [*evidence], "nextSteps": [*steps], "blocker": blocker}


GOING = report("continue", "first half", steps=["second half"])
DONE = report("complete", evidence=["tests pass"])


class Rounds:
    def __init__(self, *reports):
        self.reports, self.prompts = iter(reports), []

    async def __call__(self, request):
        self.prompts.append(request.prompt)
        reply = next(self.reports)
        if reply is None:
            raise AgentFailed("out of turns", kind="turn_limit")
        return AgentReply(structured=reply)


async def loop(rounds, **arguments):
    async with engine_for(rounds) as engine:
        return await RalphTool(engine).call({"objective": "port the parser", **arguments})


async def test_each_round_sees_the_objective_its_number_and_only_the_previous_report():
    rounds = Rounds(GOING, report("continue", " nearly\n", steps=[" test "]), DONE)
    result = await loop(rounds)
    assert result.data["result"] == {"status": "complete", "rounds": 3, "report": DONE}
    assert "After 3 rounds, the last agent claims that the objective is met" in result.text
    for number, prompt in enumerate(rounds.prompts, 1):
        assert "port the parser" in prompt
        assert f"round {number} of at most 256" in prompt
    assert "first half" in rounds.prompts[1]
    assert "first half" not in rounds.prompts[2]
    assert '"summary":"nearly","evidence":[],"nextSteps":["test"]' in rounds.prompts[2]


@pytest.mark.parametrize(
    ("last", "status"), [(report("blocked", blocker="needs a key"), "blocked"), (GOING, "budget-limited")]
)
async def test_the_other_endings_are_results(last, status):
    result = await loop(Rounds(GOING, last), maxRounds=2)
    assert (result.is_error, result.value) == (False, {"status": status, "rounds": 2, "report": last})


@pytest.mark.parametrize(
    ("bad", "fault"),
    [
        (None, "turn_limit: out of turns"),
        (DONE | {"summary": " "}, "its summary is empty"),
        (DONE | {"evidence": [" "]}, "an entry of its evidence or nextSteps is empty"),
        (report("continue"), "continue but has no nextSteps"),
        (report("complete"), "complete but has no evidence"),
        (DONE | {"nextSteps": ["more"]}, "complete but has nextSteps"),
        (report("blocked"), "blocked but has no blocker"),
        (GOING | {"blocker": "x"}, "continue but has a blocker"),
        (DONE | {"summary": "x" * 16_384}, "over 16384 characters"),
    ],
)
async def test_a_bad_round_is_an_error_without_retry(bad, fault):
    rounds = Rounds(GOING, bad, DONE)
    result = await loop(rounds)
    assert result.is_error
    for told in (fault, "round 2", 'The last good report: {"status":"continue","summary":"first half"'):
        assert told in result.text
    assert len(rounds.prompts) == 2


async def test_the_text_is_bounded():
    result = await loop(Rounds(report("complete", "half \ud83d", evidence=["e"] * 4000)))
    assert len(result.text) == 16_384
    assert "half \ufffd" in result.text
    assert result.data["result"]["report"]["summary"] == "half \ufffd"
    assert result.text.endswith("left out.]")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"objective": " "}, "objective must not be empty"),
        ({"maxRounds": 0}, "maxRounds must be at least 1"),
        ({"maxRounds": 257}, "maxRounds must be at most 256"),
        ({"maxRounds": 1.5}, "maxRounds must be an integer"),
    ],
)
async def test_bad_arguments_are_a_tool_error(arguments, expected):
    assert expected in (await loop(Rounds(), **arguments)).text


async def test_the_rounds_are_bounded_by_the_host_and_by_the_engine():
    async with engine_for(Rounds(GOING, GOING), limits=Limits(max_total_agents=2)) as engine:
        assert (await RalphTool(engine).call({"objective": "x"})).value["rounds"] == 2
        assert "at most 1" in (await RalphTool(engine, max_rounds=1).call({"objective": "x", "maxRounds": 2})).text
        with pytest.raises(WorkflowError, match="max_rounds must be at most 256"):
            RalphTool(engine, max_rounds=257)


async def test_the_workflow_runs_without_the_tool():
    async with engine_for(Rounds(DONE)) as engine:
        assert (await engine.run(RalphTool.script, args="port the parser")).value["status"] == "complete"
        assert "needs args.objective" in (await engine.run(RalphTool.script)).error
        assert "not rounds" in (await engine.run(RalphTool.script, args={"objective": "x", "rounds": 2})).error
