"""Several requests at once, costs that a child reports while it runs, and each child's share of its run."""

import asyncio
import json
import sys

import pytest

from flowcage import (
    AcpProvider,
    AgentFailed,
    AgentReply,
    CommandProvider,
    Engine,
    Limits,
    ProcessSandbox,
    Quote,
    Scope,
    Usage,
)
from flowcage.testing import EventRecorder
from tests.support.engines import META, never, until
from tests.support.memory_runner import MemorySandbox, script
from tests.support.processes import ROOT
from tests.support.workspaces import kind as kind
from tests.support.workspaces import project as project

ONE = script(lambda js: js.all([js.agent("child")]))
EIGHT = script(lambda js: js.all([js.agent(f"child {n}") for n in range(8)]))
DEAR = Quote(model="m", input_cost=0.59, output_price=0.00001, most_output_tokens=1000)
CENT = Usage(input_tokens=100, output_tokens=10, cost=0.01)


async def run(text, child, *, grace=5000, **options):
    limits = Limits(dispose_grace_ms=grace, max_concurrent_agents=8)
    async with Engine({"m": child}, sandbox=MemorySandbox(), limits=limits) as engine:
        return await engine.run(text, meta=META, **options)


async def test_a_childs_requests_are_in_flight_together_as_far_as_they_fit():
    async def child(request):
        first, second = await asyncio.gather(request.meter.reserve(DEAR), request.meter.reserve(DEAR))
        third = asyncio.create_task(request.meter.reserve(DEAR))
        await asyncio.sleep(0)
        assert not third.done()
        first.settle(CENT)
        for reservation in (await third, second):
            assert reservation.output_limit == 1000
            reservation.settle(CENT)
        return AgentReply(text="done")

    result = await run(ONE, child, max_cost=1.3, budget=100)
    assert (result.value, result.usage.cost, result.lost_cost) == (["done"], pytest.approx(0.03), 0)


@pytest.mark.parametrize("says_so", [True, False])
async def test_a_request_that_its_child_gave_up_counts_in_full_and_holds_nobody_up(says_so):
    async def child(request):
        lost = await request.meter.reserve(DEAR)
        if says_so:
            lost.lose(Usage(input_tokens=100, cost=0.1))
        (again := await request.meter.reserve(DEAR)).settle(CENT)
        return AgentReply(text=str(again.output_limit))

    result = await run(ONE, child, max_cost=1.195, grace=10)
    assert (result.value, result.usage) == (["500"], result.total_usage)
    assert result.usage.cost + result.lost_cost == pytest.approx(0.61)


@pytest.mark.parametrize("reserved", [0.05, 0.5])
async def test_a_server_that_ignores_the_limit_does_not_pass_the_ceiling_with_the_last_request(reserved):
    async def child(request):
        quote = Quote(model="m", input_cost=0, output_price=reserved / 10_000, most_output_tokens=10_000)
        while True:
            (await request.meter.reserve(quote)).settle(Usage(output_tokens=1, cost=0.3))

    result = await run(ONE, child, max_cost=1)
    assert (result.error_code, result.usage.cost) == ("COST_LIMIT", pytest.approx(0.9))
    assert "the next request could cost $0.3000" in result.error


async def test_a_provider_that_reports_no_cost_is_paid_for_one_child():
    started = []

    async def child(request):
        started.append(request.seq)
        await asyncio.sleep(0)
        if len(started) == 1:
            raise AgentFailed("this one tells nothing")
        return AgentReply(text="ok", usage=Usage(output_tokens=5))

    result = await run(EIGHT, child, max_cost=1)
    assert (result.error_code, result.error_limit, len(started)) == ("INVALID_ARGUMENT", "max_cost", 2)


async def test_the_first_cost_lets_the_other_children_start():
    everyone = asyncio.Barrier(8)

    async def child(request):
        request.report.usage(Usage(cost=0))
        await everyone.wait()
        return AgentReply(text="ok", usage=CENT)

    assert (await run(EIGHT, child, max_cost=1)).value == ["ok"] * 8


async def test_a_run_can_be_suspended_while_its_first_child_waits_for_a_person(tmp_path):
    async def child(request):
        if request.seq == 1:
            await request.approve("deploy", {}, "once")
        return AgentReply(text="ok", usage=CENT)

    limits = Limits(suspend_after_ms=10)
    async with Engine({"m": child}, sandbox=MemorySandbox(), store=tmp_path, limits=limits) as engine, engine.work():
        run_id = (await (runs := engine.runs()).submit(EIGHT, meta=META, max_cost=1)).id
        await until(lambda: runs.store.get(run_id).status == "suspended")
        await runs.answer(run_id, (await runs.get(run_id)).questions[0].id, "yes")
        assert (await runs.wait(run_id)).value == ["ok"] * 8


async def test_a_child_that_goes_on_spending_is_stopped_at_the_ceiling():
    async def child(request):
        for tenths in range(1, 1000):
            request.report.usage(Usage(output_tokens=tenths, cost=tenths / 10))
            for _ in range(5):
                await asyncio.sleep(0)

    result = await run(ONE, child, max_cost=1)
    assert (result.error_code, result.usage.cost) == ("COST_LIMIT", pytest.approx(1.1))


async def test_an_answer_that_follows_its_report_is_kept():
    async def child(request):
        request.report.usage(Usage(cost=2))
        await asyncio.sleep(0.01)
        return AgentReply(text="paid for")

    assert (await run(ONE, child, max_cost=1)).value == ["paid for"]


async def test_a_reported_cost_stops_a_child_at_its_scopes_ceiling(tmp_path, each_backend):
    async def child(request):
        request.report.usage(Usage(cost=2))
        await never(request)

    async def scopes(name):
        return Scope({"m": child}, max_cost=1)

    async with Engine({}, sandbox=MemorySandbox(), store=tmp_path, scopes=scopes) as engine, engine.work():
        result = await engine.runs().wait((await engine.runs("acme").submit(ONE, meta=META)).id)
    assert (result.error_code, "its scope's max_cost" in result.error) == ("COST_LIMIT", True)


def reports(dollars):
    return f"""echo '{{"output_tokens": {dollars}, "cost": {dollars}, "model": "big"}}' > "$FLOWCAGE_USAGE_FILE\""""


async def run_program(provider, prompt="go", *, engine=None, **options):
    heard = EventRecorder()
    async with Engine({"m": provider}, sandbox=ProcessSandbox(warm=0), **(engine or {})) as host:
        host.subscribe(heard)
        result = await host.run(f"return await agent({json.dumps(prompt)})", meta=META, **options)
    [end] = heard.of("agent-end")
    return result, end


async def test_a_command_on_the_host_is_stopped_at_the_ceiling_and_its_last_report_counts(tmp_path):
    (tmp_path / "agent.sh").write_text(
        f"last() {{ {reports(3)}; exit; }}; trap last TERM; {reports(2)}; sleep 99 & wait"
    )
    provider = CommandProvider(["sh", str(tmp_path / "agent.sh")])
    result, end = await run_program(provider, engine={"store": tmp_path / "runs.db"}, max_cost=1)
    assert (result.error_code, result.usage_by_model["big"].cost, end.model) == ("COST_LIMIT", 3, "big")
    async with Engine({"m": provider}, sandbox=MemorySandbox(), store=tmp_path / "runs.db") as engine:
        view = await engine.runs().view(end.run.id)
    assert view.latest.calls[1].usage.cost == 3


async def test_a_command_in_a_workspace_is_stopped_at_the_ceiling(kind, project):
    provider = CommandProvider(["sh", "-c", f"{reports(2)}; sleep 99"])
    result, end = await run_program(provider, engine={"workspace": kind(project)}, max_cost=1)
    assert (result.error_code, result.usage.cost, end.usage.cost) == ("COST_LIMIT", 2, 2)


async def test_what_a_command_in_a_workspace_reported_last_counts_after_a_cancel(kind, project, monkeypatch):
    monkeypatch.setattr("flowcage.providers.command._USAGE_POLL_SECONDS", 3600)
    inner, has_written = CommandProvider(["sh", "-c", f"{reports(2)}; echo; sleep 99"]), asyncio.Event()

    class Watched:
        def open(self, request):
            request.report.activity = lambda text="": has_written.set()
            return inner.open(request)

    async with Engine({"m": Watched()}, sandbox=ProcessSandbox(warm=0), workspace=kind(project)) as engine:
        async with await engine.start("return await agent('go')", meta=META) as started:
            await has_written.wait()
        assert (await started.result()).total_usage.cost == 2


@pytest.mark.slow
async def test_an_acp_agent_is_stopped_at_the_ceiling_and_names_its_model():
    provider = AcpProvider([sys.executable, str(ROOT / "tests" / "support" / "acp_agent.py")])
    result, end = await run_program(provider, '["cost", 2]\n["await_cancel"]', max_cost=1)
    assert (result.error_code, result.usage.cost, list(result.usage_by_model)) == ("COST_LIMIT", 2, [end.model])
    assert end.model


async def test_a_child_that_both_reports_and_reserves_is_counted_once():
    async def child(request):
        request.report.usage(Usage(cost=0))
        (await request.meter.reserve(DEAR)).settle(CENT)
        request.report.usage(CENT)
        request.report.model("big")
        return AgentReply(text="ok", usage=CENT)

    result = await run(ONE, child, max_cost=1)
    assert result.usage == result.total_usage == CENT
