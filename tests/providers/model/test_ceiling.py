"""Whole runs under a ceiling, against a server that keeps its own bill."""

import os
import random
import signal
import subprocess
import sys
import threading
import time
from collections import Counter

import anyio
import pytest

from flowcage import Engine, ProcessSandbox, RunStore, WorkflowError
from flowcage.testing.model_server import ModelServer
from tests.support.billing import Billing
from tests.support.model_children import scripted as scripted
from tests.support.paying_host import CEILING, CHILDREN, SCRIPT, STEPS, engine_at, worker
from tests.support.processes import ROOT
from tests.support.stores import all_runs

pytestmark = [pytest.mark.usefixtures("scripted"), pytest.mark.slow]
VALUE = [f"child {number} is done" for number in range(CHILDREN)]


def turns_asked(requests):
    return [(request.prompt, len(request.tool_results)) for request in requests]


def work_done(folder):
    log = folder / "work.log"
    return [tuple(line.split("\t")) for line in log.read_text().splitlines()] if log.exists() else []


@pytest.mark.parametrize(("ceiling", "output_tokens"), [(0.06, 200), (0.15, 200), (0.3, 900)])
async def test_sixteen_children_use_most_of_the_ceiling_and_go_on_under_a_higher_one(tmp_path, ceiling, output_tokens):
    with ModelServer(bill := Billing(worker, output_tokens=output_tokens)) as server:
        async with engine_at(server.url, tmp_path) as engine:
            async with await engine.start(SCRIPT, filename="work.js", max_cost=ceiling) as run:
                stopped = await run.result()
            assert stopped.error_code == "COST_LIMIT"
            assert 0.75 * ceiling <= bill.dollars <= ceiling
            assert (stopped.usage.cost, stopped.lost_cost) == (pytest.approx(bill.dollars), 0)
            async with await engine.resume(run.id, max_cost=5) as run:
                result = await run.result()
    assert result.value == VALUE
    assert result.usage_by_model["m"].cost == pytest.approx(bill.dollars)
    assert result.usage.cost == pytest.approx(bill.dollars - stopped.usage.cost)
    # Only a reply that the ceiling cut off is asked for again.
    assert len(server.requests) - CHILDREN * (STEPS + 1) <= (output_tokens > 256)
    assert len(work_done(tmp_path)) == CHILDREN * STEPS


async def test_a_model_with_no_price_is_refused_at_the_start(scripted):
    provider, server = scripted()
    async with Engine({"m": provider}, sandbox=ProcessSandbox(warm=0)) as engine:
        with pytest.raises(WorkflowError, match="none is known for m"):
            await engine.start(SCRIPT, filename="work.js", max_cost=1)
        assert server.requests == []
        assert (await engine.run(SCRIPT, filename="work.js")).total_usage.cost is None


@pytest.mark.parametrize("seed", range(20))
async def test_a_kill_repeats_nothing_that_had_finished_and_the_bill_stays_under_the_ceiling(tmp_path, seed):
    """The points are spread over the run. An even seed's is in or just after a tool, an odd seed's in a request."""
    chance, lock, is_killed = random.Random(seed), threading.Lock(), False
    share = ((seed * 7 + 10) % 20 + chance.random()) / 20
    step, delay = 1 + int(share * 2 * CHILDREN * STEPS * 0.95), chance.choice([0, 0, 0.001, 0.004])

    def handler(request):
        nonlocal is_killed
        with lock:
            if seed % 2 and not is_killed and len(server.requests) > share * CHILDREN * (STEPS + 1):
                is_killed = True
                os.kill(host.pid, signal.SIGKILL)
        return worker(request)

    with ModelServer(bill := Billing(handler)) as server:
        point = [] if seed % 2 else [str(step), str(delay)]
        with subprocess.Popen(
            [sys.executable, "-m", "tests.support.paying_host", server.url, tmp_path, *point], cwd=ROOT
        ) as host:
            assert await anyio.to_thread.run_sync(host.wait) == -signal.SIGKILL
        store = RunStore(tmp_path / "runs.db")
        (killed,), worked_before, killed_at = all_runs(store), work_done(tmp_path), time.time()
        async with engine_at(server.url, tmp_path) as engine:
            # A takeover goes on with the attempt, and a resume begins another.
            go_on = engine.adopt if seed % 4 > 1 else engine.resume
            async with await go_on(killed.id) as run:
                result = await run.result()

    assert result.value == VALUE
    assert (
        result.total_usage.cost - 1e-9 <= bill.dollars <= result.total_usage.cost + result.lost_cost + 1e-9 <= CEILING
    )
    attempts = (await engine.runs().view(run.id)).attempts.values()
    assert sum(attempt.usage.cost or 0 for attempt in attempts) == pytest.approx(result.total_usage.cost)
    asked, worked = turns_asked(server.requests), work_done(tmp_path)
    for seq in range(1, CHILDREN + 1):
        child, turns = f"child {seq - 1}", store.transcript(run.id, seq)
        before = Counter(turn.kind for turn in turns if turn.time < killed_at)
        # The conversation never goes back, and only the request whose reply was not yet stored comes twice.
        own = [turn for prompt, turn in asked if prompt == child]
        assert own == sorted(own)
        assert [turn for turn, times in Counter(own).items() for _ in range(times - 1)] in ([], [before["reply"]])
        # Only a call that was cut off is made again, by the model, and under the same key.
        calls = [call for call in worked if call[0].startswith(f"{child} ")]
        assert len(set(calls)) == STEPS
        repeated = [call for call, times in Counter(calls).items() for _ in range(times - 1)]
        cut_off = [call for call in worked_before if call in calls][-1:] * (before["tool_call"] > before["tool_result"])
        assert repeated in ([], cut_off)
    assert len({key for _, key in worked}) == CHILDREN * STEPS
