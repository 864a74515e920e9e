"""`max_cost` and `budget`, with a provider that reserves each request and keeps its own bill."""

import asyncio
import random

import pytest

from flowcage import AgentFailed, AgentReply, Engine, Quote, Scope, Turn, Usage, WorkflowError
from tests.support.bench import meddle, refused
from tests.support.engines import META, never
from tests.support.memory_runner import MemorySandbox, script

SIXTEEN = script(lambda js: js.all([js.agent(f"child {n}") for n in range(16)]))
ONE = script(lambda js: js.all([js.agent("child")]))
QUOTE = Quote(model="asked", input_cost=0.01, output_price=0.00001, most_output_tokens=20_000)


class Model:
    """Each child takes `turns` requests, and goes on from its transcript."""

    def __init__(self, turns=10):
        self.turns, self.bill, self.requests, self.chance = turns, 0, 0, random.Random(1)

    async def __call__(self, request):
        earlier, total = await request.transcript.earlier(), Usage()
        if not earlier:
            await request.transcript.add(Turn(kind="start"))
        for _ in range(max(0, len(earlier) - 1), self.turns):
            reservation = await request.meter.reserve(QUOTE)
            tokens = min(1000, reservation.output_limit or 1000)
            usage = Usage(input_tokens=10, output_tokens=tokens, cost=0.01 + tokens * 0.00001)
            self.bill, self.requests = self.bill + usage.cost, self.requests + 1
            await asyncio.sleep(self.chance.uniform(0, 0.002))
            reservation.settle(usage, "answered")
            request.report.usage(total := total + usage)
            await request.transcript.add(Turn(kind="reply", text="more", usage=usage))
        return AgentReply(text="done", usage=total)


@pytest.mark.parametrize("ceiling", [0.1, 1.0, 2.5])
async def test_a_run_fills_its_ceiling_never_passes_it_and_goes_on_under_a_higher_one(bench, ceiling):
    model = Model()
    stopped = await bench.run(SIXTEEN, {"child": model}, max_cost=ceiling)
    assert (stopped.error_code, stopped.error_limit, stopped.lost_cost) == ("COST_LIMIT", "max_cost", 0)
    assert 0.75 * ceiling <= model.bill <= ceiling + 1e-9
    assert (await bench.resume({"child": model})).error_code == "COST_LIMIT"
    assert model.bill <= ceiling + 1e-9
    done = await bench.resume({"child": model}, max_cost=10)
    assert (done.value, model.requests, done.warnings) == (["done"] * 16, 160, ())
    assert done.total_usage.cost == done.usage_by_model["answered"].cost == pytest.approx(model.bill)
    assert done.usage.cost == pytest.approx(model.bill - stopped.usage.cost)
    assert bench.store.spend(bench.id).total.cost == pytest.approx(model.bill)
    assert [turn.kind for turn in bench.store.transcript(bench.id, 16)] == ["start", *["reply"] * 10]


async def test_a_request_whose_answer_is_lost_counts_in_full(bench):
    sent = asyncio.Event()

    async def lose(request):
        await request.meter.reserve(QUOTE)
        assert bench.store.spend(bench.id).lost_cost == pytest.approx(0.21)
        sent.set()
        await never(request)

    async with await bench.start(ONE, {"child": lose}, max_cost=0.25):
        await sent.wait()
    model = Model()
    result = await bench.resume({"child": model})
    assert (result.error_code, result.lost_cost) == ("COST_LIMIT", pytest.approx(0.21))
    assert "$0.2100 set aside for requests that got no whole answer" in result.error
    assert 0 < model.bill <= 0.04 + 1e-9


async def test_a_child_that_only_reports_is_checked_before_the_next_starts(bench):
    async def in_a_row(js):
        return [await js.agent(f"child {n}") for n in range(5)]

    dear = {"child": AgentReply(text="ok", usage=Usage(output_tokens=1, cost=0.4))}
    result = await bench.run(script(in_a_row), dear, max_cost=1)
    assert (result.error_code, len(bench.asked), result.usage.cost) == ("COST_LIMIT", 3, pytest.approx(1.2))
    assert "over max_cost" in result.warnings[0]
    silent = await bench.run(ONE, max_cost=1)
    assert (silent.error_code, silent.error_limit, silent.usage.cost) == ("INVALID_ARGUMENT", "max_cost", None)


@pytest.mark.parametrize("bad", [0, -1, "5", True, float("inf"), float("nan")])
async def test_a_ceiling_must_be_a_positive_number(bench, bad):
    with refused("INVALID_ARGUMENT", "positive number of US dollars"):
        await bench.start(ONE, max_cost=bad)


async def test_a_budget_is_checked_between_turns_and_an_overshoot_is_reported(bench):
    model = Model()
    result = await bench.run(SIXTEEN, {"child": model}, budget=1500)
    assert (result.error_code, result.error_limit) == ("BUDGET_EXCEEDED", "budget")
    assert 1500 < result.usage.output_tokens <= 1500 + 16 * 1000
    assert "over its budget of 1500" in result.warnings[0]


@script
async def UNTIL_SPENT(js):
    rounds = 0
    while js.spent < 30:
        await js.agent(f"round {(rounds := rounds + 1)}")
    return rounds


async def test_what_a_script_read_from_its_budget_is_replayed(bench):
    assert (await bench.run(UNTIL_SPENT, budget=30)).value == 3
    assert ((await bench.resume()).value, bench.asked) == (3, [])
    assert ((await bench.resume(budget=30)).value, bench.asked) == (3, [])
    assert ((await bench.resume(budget=300)).value, bench.asked) == (3, [])


async def test_a_budget_covers_all_attempts(bench):
    async def in_a_row(js):
        return [await js.agent(f"child {n}") for n in range(5)]

    await bench.run(script(in_a_row), budget=20)
    assert ((await bench.resume()).error_code, bench.asked) == ("BUDGET_EXCEEDED", [])
    await bench.resume(budget=40)
    assert bench.asked == ["child 2", "child 3"]


@pytest.mark.parametrize(
    ("failure", "goes_on"),
    [(AgentFailed(kind="rate_limit"), True), (RuntimeError("down"), True), (AgentFailed(kind="turn_limit"), False)],
)
async def test_a_failed_child_goes_on_from_its_turns_unless_they_were_the_trouble(bench, failure, goes_on):
    seen = []

    async def child(request):
        seen.append([turn.state for turn in await request.transcript.earlier()])
        await request.transcript.add(Turn(kind="start", state={"half": "\ud83d", "none": None}))
        return failure

    await bench.run(ONE, {"child": child})
    await bench.resume({"child": child})
    assert seen == [[], [{"half": "\ud83d", "none": None}] * goes_on]


async def test_a_scopes_ceiling_holds_over_its_runs_and_over_engines(tmp_path, each_backend):
    models = {"small": Model(3), "large": Model(3)}

    async def scopes(name):
        return Scope({"m": models[name]}, max_cost={"small": 1.0, "large": 100.0}[name])

    def engine():
        return Engine({}, sandbox=MemorySandbox(), store=tmp_path, scopes=scopes)

    async with engine() as one, engine() as other, one.work(), other.work():
        records = [await one.runs(name).submit(SIXTEEN, meta=META) for name in ["small"] * 4 + ["large"]]
        results = [await one.runs().wait(record.id) for record in records]
        assert "COST_LIMIT" in [result.error_code for result in results[:4]]
        assert results[4].stop_reason == "completed"
        assert 0.75 <= models["small"].bill <= 1 + 1e-9
        assert (await one.runs("small").usage()).total.cost <= models["small"].bill + 1e-9
        for record in records[:4]:
            await one.runs().remove(record.id)
        late = await one.runs("small").submit(SIXTEEN, meta=META)
        assert "its scope's max_cost" in (await one.runs().wait(late.id)).error
        assert models["small"].bill <= 1 + 1e-9


async def test_a_model_with_no_price_is_refused_at_the_start(tmp_path):
    class Unpriced(Model):
        def check_prices(self):
            raise WorkflowError("CONFIG_INVALID", "no price")

    async with Engine({"m": Unpriced(1)}, sandbox=MemorySandbox()) as engine:
        with refused("CONFIG_INVALID", "no price"):
            await engine.start(ONE, meta=META, max_cost=1)
        assert (await engine.run(ONE, meta=META)).usage.cost == pytest.approx(0.02)


async def test_a_reservation_that_is_cancelled_half_way_costs_its_scope_nothing(tmp_path, each_backend):
    async def impatient(request):
        for steps in range(1, 40):
            asking = asyncio.create_task(request.meter.reserve(QUOTE))
            for _ in range(steps):
                await asyncio.sleep(0)
            asking.cancel()
            await asyncio.wait([asking])
            if not asking.cancelled():
                asking.result().settle(Usage())
        return AgentReply(text="nothing sent")

    async def scopes(name):
        return Scope({"m": impatient}, max_cost=1)

    async with Engine({}, sandbox=MemorySandbox(), store=tmp_path, scopes=scopes) as engine, engine.work():
        result = await engine.runs().wait((await engine.runs("acme").submit(ONE, meta=META)).id)
    assert (result.value, result.lost_cost) == (["nothing sent"], 0)
    assert meddle(engine.store, "SELECT coalesce(sum(cost), 0) FROM scopes") == [(pytest.approx(0, abs=1e-9),)]
