"""A drain costs nothing, and children add up to their run whatever interrupts them."""

import asyncio
import threading
from collections import Counter
from contextlib import asynccontextmanager

import pytest

from flowcage import AgentReply, Engine, Limits, Quote, Usage
from flowcage.testing.model_server import Call, Error, Hang, Reply
from tests.support.billing import PRICES, limit_of
from tests.support.engines import META, until
from tests.support.memory_runner import MemorySandbox, script
from tests.support.model_children import scripted as scripted
from tests.support.repositories import make_repository
from tests.support.vendors import with_usage
from tests.support.workspaces import bubblewrap as bubblewrap

pytestmark = pytest.mark.usefixtures("each_backend")
ONE = script(lambda js: js.all([js.agent("child")]))
FOUR = script(lambda js: js.all([js.agent(f"child {n}") for n in range(4)]))
USAGE, EACH = {"prompt_tokens": 100, "completion_tokens": 20}, 600e-6
# A drain that waited for its deadline would outlast the test's own.
PATIENT = 3600


@asynccontextmanager
async def worker(provider, folder, **settings):
    limits = Limits(suspend_after_ms=10, max_concurrent_agents=4)
    engine = Engine({"m": provider}, sandbox=MemorySandbox(), store=folder, limits=limits, **settings)
    async with engine, engine.work(drain_seconds=PATIENT):
        yield engine.runs()


def taking(turns, tool="look"):
    def handler(request):
        reply = Reply(calls=[Call(tool)]) if len(request.tool_results) < turns else Reply("done")
        return with_usage(request, USAGE, reply, model="m-2027")

    return handler


def look() -> str:
    """Look at something."""
    return "seen"


async def children_of(runs, run_id):
    """Each child's cost and model, by its events and by the view that `show` prints."""
    ends = [event async for event in runs.events(run_id) if event.type == "workflow/agent-end"]
    calls = (await runs.view(run_id)).latest.calls.values()
    told = [(pytest.approx(end.usage.cost), end.model) for end in sorted(ends, key=lambda end: end.seq)]
    assert [(call.usage.cost, call.model) for call in calls] == told
    return [(call.usage.cost, call.model) for call in calls]


@pytest.mark.parametrize("settings", [{}, {"max_concurrent_requests": 2}])
async def test_a_drain_begins_no_request_and_no_tool_and_repeats_none(scripted, tmp_path, settings):
    release, looked, in_flight = threading.Event(), [], settings.get("max_concurrent_requests", 4)

    def look() -> str:
        looked.append(1)
        return "seen"

    provider, server = scripted(
        lambda request: release.wait(60) and taking(3)(request), tools=[look], prices=PRICES, **settings
    )
    async with worker(provider, tmp_path) as runs:
        run_id = (await runs.submit(FOUR, meta=META, max_cost=1)).id
        await until(lambda: len(server.requests) == in_flight)
        asyncio.get_running_loop().call_soon(release.set)
    assert (len(server.requests), looked) == (in_flight, [])
    async with worker(provider, tmp_path) as runs:
        result = await runs.wait(run_id)
        assert await children_of(runs, run_id) == [(pytest.approx(4 * EACH), "m-2027")] * 4
    assert (result.value, result.lost_cost, len(looked)) == (["done"] * 4, 0, 12)
    assert set(Counter((each.prompt, len(each.tool_results)) for each in server.requests).values()) == {1}
    assert result.usage.cost == pytest.approx(16 * EACH)


async def test_a_child_that_steps_aside_leaves_the_models_slot_to_one_that_must_finish(scripted, tmp_path):
    release, folder = threading.Event(), make_repository(tmp_path / "project", {"a.txt": "one"})
    text = script(lambda js: js.all([js.agent("in a worktree", isolation="worktree"), js.agent("plain")]))

    def handler(request):
        if any(each.prompt == "in a worktree" and each.tool_results for each in server.requests):
            release.wait(60)
        return taking(4 if request.prompt == "in a worktree" or not release.is_set() else 0)(request)

    provider, server = scripted(handler, tools=[look], workspace=folder, max_concurrent_requests=1)
    async with worker(provider, tmp_path) as runs:
        await runs.submit(text, meta=META, dialect="claude-code")
        await until(lambda: any(each.prompt == "in a worktree" and each.tool_results for each in server.requests))
        asyncio.get_running_loop().call_soon(release.set)
    assert sum(each.prompt == "in a worktree" for each in server.requests) == 5


async def test_a_drain_keeps_a_childs_cache_breakpoint_and_the_limit_that_was_too_low(scripted, tmp_path):
    release, document = threading.Event(), "A line of the document.\n" * 1000
    text = script(lambda js: js.all([js.agent(document + name * 3000) for name in "ab"]))

    def handler(request):
        if request.prompt.endswith("a") or limit_of(request) > 8192:
            return "done"
        return release.wait(60) and Reply("Hal", finish="length", usage=(10, 8192))

    provider, server = scripted(handler, model="anthropic:claude-haiku-4-5")
    async with worker(provider, tmp_path) as runs:
        run_id = (await runs.submit(text, meta=META, max_cost=10)).id
        await until(lambda: len(server.requests) == 2)
        asyncio.get_running_loop().call_soon(release.set)
    async with worker(scripted(model="anthropic:claude-haiku-4-5", base_url=server.url)[0], tmp_path) as runs:
        assert (await runs.wait(run_id)).value == ["done"] * 2
    before, after = (each for each in server.requests if each.prompt.endswith("b"))
    assert (after.messages, len(after.messages[0]["content"])) == (before.messages, 2)


@pytest.mark.parametrize("options", [{}, {"isolation": "worktree"}])
async def test_a_child_that_is_put_aside_in_a_workspace_finds_its_files_again(scripted, tmp_path, bubblewrap, options):
    release, workspace = threading.Event(), bubblewrap(make_repository(tmp_path / "project", {"a.txt": "one"}))
    commands = ["echo first >> log", "echo second >> log", "cat log"]

    def handler(request):
        if (done := len(request.tool_results)) == 1:
            release.wait(60)
        return Call("Bash", {"command": commands[done]}) if done < 3 else request.tool_results[-1]

    provider, server = scripted(handler)
    async with worker(provider, tmp_path, workspace=workspace) as runs:
        text = script(lambda js: js.all([js.agent("child", **options)]))
        run_id = (await runs.submit(text, meta=META, dialect="claude-code")).id
        await until(lambda: len(server.requests) == 2)
        asyncio.get_running_loop().call_soon(release.set)
    assert len(server.requests) == 2
    async with worker(provider, tmp_path, workspace=workspace) as runs:
        result = await runs.wait(run_id)
    assert ("first\nsecond" in result.value[0], len(server.requests), result.warnings) == (True, 4, ())


async def test_a_drain_does_not_wait_for_a_retry(scripted, tmp_path):
    provider, server = scripted(Error(429, retry_after=500), prices=PRICES)
    async with worker(provider, tmp_path) as runs:
        run_id = (await runs.submit(ONE, meta=META, max_cost=1)).id
        await until(lambda: server.requests)
    async with worker(scripted(base_url=server.url, prices=PRICES)[0], tmp_path) as runs:
        server.handler = lambda request: "done"
        result = await runs.wait(run_id)
    assert (result.value, result.lost_cost) == (["done"], 0)


async def test_a_child_that_would_have_to_start_again_is_left_to_finish(tmp_path):
    begun, release, requests = asyncio.Event(), asyncio.Event(), []

    async def child(request):
        for _ in range(3):
            requests.append(reservation := await request.meter.reserve(Quote(model="m")))
            begun.set()
            await release.wait()
            reservation.settle(Usage(output_tokens=1))
        return AgentReply(text="done")

    async with worker(child, tmp_path) as runs:
        run_id = (await runs.submit(ONE, meta=META)).id
        await begun.wait()
        asyncio.get_running_loop().call_soon(release.set)
    async with worker(child, tmp_path) as runs:
        assert ((await runs.wait(run_id)).value, len(requests)) == (["done"], 3)


@pytest.mark.parametrize("ending", ["answer", "cancel"])
async def test_a_child_keeps_what_it_used_before_a_wait(scripted, tmp_path, ending):
    provider, _ = scripted(taking(1), tools=[look], approve=["look"], prices=PRICES)
    async with worker(provider, tmp_path) as runs:
        run_id = (await runs.submit(ONE, meta=META)).id
        await until(lambda: runs.store.get(run_id).status == "suspended")
        [question] = (await runs.get(run_id)).questions
        await (runs.answer(run_id, question.id, "yes") if ending == "answer" else runs.cancel(run_id))
        result = await runs.wait(run_id)
        assert await children_of(runs, run_id) == [(pytest.approx(result.usage.cost), "m-2027")]
    assert result.usage.cost == pytest.approx(EACH * (2 if ending == "answer" else 1))


async def test_a_restarted_child_keeps_what_its_first_try_used(scripted, tmp_path):
    hang = Hang()
    provider, server = scripted(
        lambda request: hang if len(server.requests) == 2 else taking(1)(request), tools=[look], prices=PRICES
    )
    async with worker(provider, tmp_path) as runs:
        run_id = (await runs.submit(ONE, meta=META)).id
        await until(hang.started.is_set)
        await runs.restart_child(run_id, 1)
        result = await runs.wait(run_id)
        assert await children_of(runs, run_id) == [(pytest.approx(3 * EACH), "m-2027")]
    assert result.usage.cost == pytest.approx(3 * EACH)


async def test_a_child_that_goes_on_and_makes_no_request_keeps_its_model(scripted, tmp_path):
    provider, _ = scripted(taking(9), tools=[look], prices=PRICES)
    async with Engine({"m": provider}, store=tmp_path, sandbox=MemorySandbox()) as engine:
        async with await engine.start(ONE, meta=META, max_cost=0.01) as run:
            await run.result()
        async with await engine.resume(run.id) as run:
            assert (await run.result()).error_code == "COST_LIMIT"
        assert (await engine.runs().view(run.id)).latest.calls[1].model == "m-2027"


async def test_a_reply_with_no_usage_still_names_its_model(scripted, tmp_path):
    provider, _ = scripted(lambda request: with_usage(request, None, model="m-2027"))
    async with worker(provider, tmp_path) as runs:
        await runs.wait(run_id := (await runs.submit(ONE, meta=META)).id)
        assert (await runs.view(run_id)).latest.calls[1].model == "m-2027"


async def test_an_end_names_the_model_that_was_asked_and_the_one_that_answered_also_when_reused(scripted, tmp_path):
    provider, _ = scripted(taking(0), aliases={"opus": "large"})
    async with Engine({"m": provider}, store=tmp_path, sandbox=MemorySandbox()) as engine:
        engine.subscribe(lambda event: event.type == "workflow/agent-end" and ends.append(event))
        ends, text = [], script(lambda js: js.all([js.agent("child", model="opus")]))
        async with await engine.start(text, meta=META) as run:
            await run.result()
        async with await engine.resume(run.id) as run:
            await run.result()
    assert [(end.requested_model, end.model) for end in ends] == [("large", "m-2027"), (None, "m-2027")]
