"""What the children of all runs share at one model: its slots, its tokens a minute and its cache."""

import asyncio
import gc
import threading
import weakref

import anyio
import pytest

from flowcage import AgentFailed
from flowcage.seam.spending import Meter
from flowcage.testing.model_server import Error, Reply
from tests.support.engines import until
from tests.support.model_children import ask
from tests.support.model_children import scripted as scripted
from tests.support.reports import Reports

DOCUMENT = "A long document. " * 1000


async def held_back(provider, prompt, **options):
    """A child that has got as far as waiting."""
    report = Reports()
    task = asyncio.create_task(ask(provider, prompt, report=report, **options))
    await report.until(lambda: report.is_waiting and any(text.startswith("waiting") for text in report.activities))
    return task


@pytest.fixture
def gate():
    yield (gate := threading.Event())
    gate.set()


async def test_runs_take_turns_at_a_models_slots(scripted, gate):
    provider, server = scripted(lambda request: gate.wait(60) and "ok", max_concurrent_requests=1, aliases={"too": "m"})
    first = asyncio.create_task(ask(provider, "a0", run_id="a"))
    await until(lambda: server.requests)
    tasks = [
        await held_back(provider, name, run_id=name[0], model="too") for name in ["a1", "a2", "a3", "c1", "b1", "b2"]
    ]
    tasks.pop(3).cancel()
    assert len(server.requests) == 1
    gate.set()
    await asyncio.gather(first, *tasks)
    assert [request.prompt for request in server.requests] == ["a0", "a1", "b1", "a2", "b2", "a3"]


async def test_tokens_a_minute_hold_over_runs(scripted, monkeypatch):
    loop, skipped = asyncio.get_running_loop(), []
    real_time = loop.time
    monkeypatch.setattr(loop, "time", lambda: real_time() + sum(skipped))
    provider, server = scripted(lambda request: Reply("ok", usage=(100, 900)), max_tokens_per_minute=2500)
    for run_id in "ab":
        await ask(provider, run_id=run_id)
    third = await held_back(provider, "hello", run_id="c")
    assert len(server.requests) == 2
    skipped.append(60)
    await third
    skipped.append(60)
    assert (await ask(provider, "larger than a whole minute's " * 1000)).text == "ok"


@pytest.mark.parametrize("leader_fails", [False, True])
async def test_one_child_goes_first_with_a_long_prefix(scripted, gate, leader_fails):
    followers = threading.Barrier(2 if leader_fails else 3, timeout=60)

    def handler(request):
        if request.prompt.endswith("leader"):
            return gate.wait(60) and (Error(400) if leader_fails else "ok")
        if request.prompt.startswith(DOCUMENT) and not (leader_fails and len(server.requests) == 3):
            followers.wait()
        return "ok"

    provider, server = scripted(handler)
    leader = asyncio.create_task(ask(provider, DOCUMENT + "leader"))
    await until(lambda: server.requests)
    tasks = [await held_back(provider, DOCUMENT + name, run_id=name) for name in "abc"]
    await ask(provider, "Another. " * 1000)
    assert len(server.requests) == 2
    gate.set()
    assert [reply.text for reply in await asyncio.gather(*tasks)] == ["ok"] * 3
    assert isinstance((await asyncio.gather(leader, return_exceptions=True))[0], AgentFailed) == leader_fails


async def test_nobody_stays_behind_a_leader_that_is_held_up(scripted, monkeypatch):
    class AtItsCeiling(Meter):
        async def reserve(self, quote):
            arrived.set()
            await anyio.sleep_forever()

    monkeypatch.setattr("flowcage.models.prompt_cache._SECONDS_TO_BE_SENT", 0.01)
    monkeypatch.setattr("flowcage.models.prompt_cache._LONGEST_WAIT", 3600)
    arrived, (provider, _) = asyncio.Event(), scripted("ok")
    leader = asyncio.create_task(ask(provider, DOCUMENT, meter=AtItsCeiling()))
    await arrived.wait()
    assert (await ask(provider, DOCUMENT)).text == "ok"
    leader.cancel()
    await asyncio.wait([leader])


async def test_a_prefix_that_is_remembered_does_not_keep_its_child_alive(scripted):
    provider, _ = scripted("ok")
    watched = weakref.ref(report := Reports())
    await ask(provider, DOCUMENT, report=report)
    del report
    gc.collect()
    assert watched() is None
