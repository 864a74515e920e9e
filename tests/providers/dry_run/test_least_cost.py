from datetime import UTC, datetime

import pytest
from genai_prices.data_snapshot import get_snapshot
from pydantic_ai.usage import RequestUsage

from flowcage import (
    AgentRequest,
    CodingAgentProvider,
    DryRunProvider,
    Engine,
    ModelProvider,
    ProcessSandbox,
    RunStore,
    WorkflowTool,
)
from flowcage.forecast import make_forecast
from flowcage.models.prices import PriceList
from flowcage.providers.dry_run.least_cost import least_cost_of, least_tokens
from flowcage.seam.routing import routed
from flowcage.testing.model_server import ModelServer

URL = "http://127.0.0.1:9/v1"
SCRIPT = "export const meta = {name: 'n', description: 'd'}\nreturn await agent('one two')"


def priced(url=URL, **settings):
    prices = {"m": {"input": 1e6, "output": 0}, "dear": {"input": 1e7, "output": 0}}
    return ModelProvider("m", base_url=url, allow=["dear"], prices=prices, **settings)


def test_no_listed_model_can_cost_less():
    checked = 0
    for model in (model for provider in get_snapshot().providers for model in provider.models):
        prices = PriceList(model)
        if vars(model.get_prices(datetime.now(UTC))).get("input_mtok") is None:
            continue
        for tokens, cached in [(10, 0), (10, 10), (300_000, 0), (300_000, 300_000)]:
            cost = prices.cost(RequestUsage(input_tokens=tokens, cache_read_tokens=cached, output_tokens=1), {})
            assert prices.lower_bound(tokens, [{}]) <= cost * (1 + 1e-9), model.id
            checked += cost > 0
    assert checked > 400


@pytest.mark.parametrize(("text", "tokens"), [(" " * 500 + "-=_" * 500, 0), ("don't stop", 2), ('{"a":[1,2]}', 3)])
def test_only_words_count_as_tokens(text, tokens):
    assert least_tokens(text) == tokens


def test_the_model_and_the_instructions_are_those_of_the_call():
    types = {
        "critic": {"prompt": "Be very harsh", "model": "dear"},
        "coder": {"prompt": "Code", "model": "dear", "provider": "codex"},
    }
    providers = {"main": priced(agent_types=types), "codex": CodingAgentProvider("codex", model=priced())}

    def least(**options):
        return least_cost_of(AgentRequest(prompt="one two", **options), routed("main", providers))

    assert [least(), least(model="dear"), least(model="unknown")] == [2, 20, None]
    assert [least(agent_type="critic"), least(agent_type="critic", model="m"), least(agent_type="coder")] == [50, 5, 30]


async def test_a_forecast_is_for_the_last_dry_run_and_counts_only_real_runs_of_its_scope(tmp_path):
    sandbox = ProcessSandbox(warm=0)
    with ModelServer() as server:
        dry = DryRunProvider(like=priced(server.url))
        for scope in ("theirs", None):
            store = RunStore(tmp_path / "runs.db", scope=scope)
            async with Engine({"dry": dry, "real": priced(server.url)}, sandbox=sandbox, store=store) as engine:
                real = await engine.run(SCRIPT, subagent_provider="real")
                told = await WorkflowTool(engine, dialect="claude-code", max_cost=1).call({"script": SCRIPT})
    assert (told.is_error, "$" in told.text, "Cost: unknown" in told.text) == (False, False, True)
    forecast = await make_forecast(dry, "n", engine.runs())
    assert (forecast.least_cost, forecast.priced_calls) == (2, 1)
    assert [run.cost for run in forecast.earlier_runs] == [real.total_usage.cost]
