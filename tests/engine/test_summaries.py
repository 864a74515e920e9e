"""A run has one summary, whoever ends it, and its events tell each call's kind."""

import pytest

from flowcage import AgentFailed, AgentReply, BubblewrapWorkspace, Limits, Provider, Usage
from tests.support.bench import Bench
from tests.support.repositories import make_repository
from tests.support.workspaces import workspace_kind

EVERY_KIND_OF_LOSS = """
for (let n = 0; n < 2; n++) await pipeline(Array(2500).fill(), (row) => row.name.trim())
await sh('touch made')
if (await agent('flaky') === null) await agent('flaky')
await agent('fails')
await agent('cannot start').catch(() => {})
await agent('last')
await ask('First?')
return await ask('Go on?')"""


class Children(Provider):
    def __init__(self):
        self.has_failed = False

    def open(self, request):
        if request.prompt == "cannot start":
            raise OSError("no such program")
        return super().open(request)

    async def __call__(self, request):
        if request.prompt == "fails" or not self.has_failed:
            self.has_failed = True
            raise AgentFailed("no", usage=Usage(output_tokens=1))
        request.warn("mind this")
        return AgentReply(text="fine", usage=Usage(output_tokens=1))


@pytest.fixture
def workspace(tmp_path):
    workspace_kind("bubblewrap")
    return BubblewrapWorkspace(make_repository(tmp_path / "project", {"a.txt": "a\n"}))


@pytest.mark.parametrize(
    "state",
    [
        "live",
        "suspended",
        *(pytest.param(state, marks=pytest.mark.slow) for state in ("continued", "continued and suspended")),
    ],
)
async def test_a_cancel_gives_the_same_summary_in_every_state(tmp_path, workspace, state):
    limits = Limits(suspend_after_ms=600_000 if state == "live" else 1)
    async with Bench(tmp_path, provider=Children(), workspace=workspace, limits=limits) as bench:
        runs, run = bench.engine.runs(), await bench.start(EVERY_KIND_OF_LOSS)
        first = await bench.attempt.wait_for("question")
        if state != "live":
            await bench.attempt.wait_for("suspended")
        if state == "continued":
            bench.engine.subscribe(lambda event: event.type == "workflow/continued" and run.cancel())
        if state.startswith("continued"):
            await runs.answer(run.id, first.question.id, "yes")
        if state == "continued and suspended":
            await bench.attempt.wait_for("suspended", count=2)
        if state != "continued":
            await runs.cancel(run.id)
        result = await run.result()
        view = await runs.view(run.id)

    assert (result.stop_reason, result.dropped_count, len(result.dropped)) == ("cancelled", 5000, 4096)
    assert (result.agents_started, result.agents_ran, result.commands_started, result.commands_ran) == (5, 4, 1, 1)
    assert ([failure.seq for failure in result.failures], result.recovered) == ([2, 4, 5], (2,))
    assert (result.warnings, result.usage.output_tokens, result.losses) == (("mind this",), 4, 5002)
    assert view.so_far().model_dump() == result.model_dump(exclude={"value", "changes"})


async def test_a_command_is_not_counted_as_an_agent_whatever_its_label(tmp_path, workspace):
    async with Bench(tmp_path, workspace=workspace) as bench:
        first = await bench.run("await sh('true'); await agent('Review', {label: '$ true'}); await sh('false')")
        again = await bench.resume()
    for name in ("agent-start", "agent-end"):
        assert [event.kind for event in bench.heard.of(name, label="$ true")] == ["command", "agent"] * 2
    assert (first.agents_started, first.agents_ran, first.commands_started, first.commands_ran) == (1, 1, 2, 2)
    assert (again.agents_reused, again.commands_reused, again.agents_ran, again.commands_ran) == (1, 2, 0, 0)


@pytest.mark.parametrize(
    ("ending", "seq"),
    [
        ("await look('rice')", 2),
        ("await look('rice').catch(() => {}); throw caught", 1),
        ("await parallel([() => look('rice')])", 2),
        ("await look('rice').catch(() => {}); throw new Error(caught.message)", None),
    ],
)
async def test_the_error_names_the_call_that_threw_it_and_not_one_that_failed_alike(tmp_path, ending, seq):
    script = f"""const look = (what) => agent(what, {{label: 'look up'}})
        const caught = await look('tea').catch((error) => error); {ending}"""
    async with Bench(tmp_path) as bench:
        down = ConnectionError("the price list is down")
        result = await bench.run(script, {"tea": down, "rice": down})
    assert (result.stop_reason, result.error_seq) == ("error", seq)


async def test_a_run_that_was_left_says_so_and_what_it_has_done(tmp_path):
    async with Bench(tmp_path) as bench:
        run = await bench.start("await agent('a'); await ask('Well?')")
        await bench.attempt.wait_for("question")
        record = await run.leave()
        result = await run.result()
    assert (record.id, record.status in ("queued", "suspended"), len(record.questions)) == (run.id, True, 1)
    assert (result.stop_reason, result.error, result.agents_ran, result.usage.output_tokens) == ("left", None, 1, 10)
