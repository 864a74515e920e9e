"""Rate limits, outages, and the failures that must stop a run rather than null every item."""

import asyncio
import logging
import math
import socket
import threading
import traceback
from contextlib import nullcontext

import anyio
import pytest

from flowcage.models.account import Account
from flowcage.models.rate_limits import RateLimiter
from flowcage.models.receipts import Receipt
from flowcage.models.settings import CatalogSettings
from flowcage.providers.model.failures import FAILURES_BEFORE_PROBE
from flowcage.seam.agents import AgentFailed
from flowcage.seam.errors import WorkflowError
from flowcage.seam.spending import Meter
from flowcage.testing.model_server import Error, Reply
from tests.support.model_children import APIS, COUNT, KEY, ask
from tests.support.model_children import scripted as scripted
from tests.support.model_children import skipped_seconds as skipped_seconds
from tests.support.reports import Reports


@pytest.mark.parametrize("model", APIS)
async def test_retry_after_is_honoured(scripted, skipped_seconds, model):
    provider, server = scripted(Error(429, retry_after=41), Error(503, retry_after=7), "through", model=model)
    assert (await ask(provider)).text == "through"
    assert (skipped_seconds, len(server.requests)) == ([41, 7], 3)


async def test_a_retry_after_of_zero_still_backs_off(scripted, skipped_seconds):
    provider, _ = scripted(Error(429, retry_after=0), Error(429, retry_after=0), "through")
    await ask(provider)
    assert 0 < skipped_seconds[0] < skipped_seconds[1]


async def test_a_reply_that_the_server_broke_off_is_retried_and_never_passed_on(scripted, skipped_seconds):
    half = Reply("The answer is", finish="insufficient_system_resource")
    provider, server = scripted(half, "whole", half, half, model="deepseek:deepseek-flash", max_retries=1)
    reply = await ask(provider)
    assert (reply.text, reply.usage.output_tokens, len(server.requests[1].messages)) == ("whole", 10, 1)
    with pytest.raises(AgentFailed, match="broke off the reply: insufficient_system_resource") as caught:
        await ask(provider)
    assert caught.value.raw_text == "The answer is"


@pytest.mark.parametrize(("status", "kind"), [(429, "rate_limit"), (500, "error"), (529, "error"), (408, "timeout")])
async def test_backoff_grows_until_the_retries_run_out(scripted, skipped_seconds, status, kind):
    provider, server = scripted(lambda request: Error(status, "not now"), max_retries=4)
    with pytest.raises(AgentFailed, match=rf"failed 5 times \(HTTP {status}: not now\)") as caught:
        await ask(provider)
    assert (caught.value.kind, caught.value.usage, len(server.requests)) == (kind, None, 5)
    assert len(set(skipped_seconds)) == 4
    assert skipped_seconds == sorted(skipped_seconds)


@pytest.mark.parametrize("model", ["m", "anthropic:claude-sonnet-4-6"])
@pytest.mark.parametrize(
    ("status", "retry_after", "code", "fix"),
    [
        (401, None, "PROVIDER_AUTH", "check the key in TEST_MODEL_KEY"),
        (402, None, "QUOTA_EXHAUSTED", "add credit"),
        (429, 86400, "QUOTA_EXHAUSTED", "try again in 86400 s"),
        (404, None, "AGENT_RESULT", "check the name"),
    ],
)
async def test_what_would_fail_every_child_is_fatal_at_once(scripted, caplog, model, status, retry_after, code, fix):
    caplog.set_level(logging.INFO)
    provider, server = scripted(Error(status, f"you sent {KEY}", retry_after=retry_after), model=model)
    with pytest.raises(WorkflowError, match=fix) as caught:
        await ask(provider)
    assert (caught.value.code, len(server.requests)) == (code, 1)
    assert "you sent [redacted]" in caught.value.message
    assert caught.value.__context__ is None
    assert KEY not in "".join(traceback.format_exception(caught.value)) + caplog.text


async def test_a_429_for_quota_is_not_retried(scripted):
    provider, _ = scripted(Error(429, code="insufficient_quota"))
    with pytest.raises(WorkflowError) as caught:
        await ask(provider)
    assert caught.value.code == "QUOTA_EXHAUSTED"


async def test_a_server_that_wants_a_key_says_how_to_send_one(scripted):
    provider, _ = scripted(Error(401), api_key_env=None)
    with pytest.raises(WorkflowError, match=r"no key was sent.*--api-key-env NAME.*api_key_env"):
        await ask(provider)


@pytest.mark.parametrize("model", ["m", "anthropic:claude-sonnet-4-6"])
async def test_an_unreachable_server_is_fatal_after_a_short_try(scripted, skipped_seconds, model):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        provider, _ = scripted(model=model, base_url=f"http://127.0.0.1:{unheard.getsockname()[1]}/v1")
        with pytest.raises(WorkflowError, match="cannot be reached"):
            await ask(provider)
    assert len(skipped_seconds) == 2


async def lose(provider, count, **options):
    for _ in range(count):
        with pytest.raises(AgentFailed, match="not this one"):
            await ask(provider, "bad", **options)


async def test_a_server_that_rejects_everything_stops_the_run_that_lost_ten_children_in_a_row(scripted):
    provider, server = scripted(lambda request: "fine" if request.prompt == "good" else Error(400, "not this one"))
    async with provider.for_run() as one, provider.for_run() as other:
        for _ in range(2):
            await ask(one, "good")
            await lose(one, FAILURES_BEFORE_PROBE - 1)
        await lose(other, FAILURES_BEFORE_PROBE - 1)
        await ask(other, "good")
        assert {request.prompt for request in server.requests} == {"good", "bad"}
        with pytest.raises(WorkflowError, match=r"10 children in a row.*not this one"):
            await ask(one, "bad")


@pytest.mark.parametrize("options", [{}, {"schema": COUNT}])
async def test_prompts_or_schemas_that_are_always_rejected_never_stop_a_run(scripted, options):
    def handler(request):
        is_bad = request.tools["structured_output"] == COUNT if options else request.prompt == "bad"
        return Error(400, "not this one") if is_bad else "OK"

    provider, server = scripted(handler)
    await lose(provider, 25, **options)
    assert sum(request.prompt != "bad" for request in server.requests) == 2


async def test_the_trivial_request_also_gives_way_on_what_the_server_does_not_take(scripted):
    def handler(request):
        if request.prompt == "bad":
            return Error(400, "not this one")
        return "OK" if request.body["tool_choice"] == "auto" else Error(400, "tool_choice cannot be forced")

    provider, server = scripted(handler)
    await lose(provider, FAILURES_BEFORE_PROBE, schema=COUNT)
    assert len(server.requests) == FAILURES_BEFORE_PROBE + 2


async def test_a_403_is_about_the_key_only_if_a_harmless_prompt_gets_one_too(scripted):
    provider, server = scripted(lambda request: Error(403, "not this one") if request.prompt == "bad" else "OK")
    await lose(provider, 1)
    server.handler = lambda request: Error(403)
    with pytest.raises(WorkflowError, match="check the key in TEST_MODEL_KEY") as caught:
        await ask(provider)
    assert caught.value.code == "PROVIDER_AUTH"


async def test_a_server_that_rejects_all_tools_stops_a_run_that_needs_them(scripted):
    provider, _ = scripted(lambda request: Error(400, "not this one") if request.tools else "OK")
    await lose(provider, FAILURES_BEFORE_PROBE - 1, schema=COUNT)
    with pytest.raises(WorkflowError, match="10 children in a row"):
        await ask(provider, schema=COUNT)


async def test_the_pause_for_another_childs_429_is_not_this_childs_time(scripted, monkeypatch):
    provider, _ = scripted(Error(429, retry_after=500), "fine", "fine")
    loop, skipped, limited, other = asyncio.get_running_loop(), [], Reports(), Reports()
    real_time, paused, where = loop.time, asyncio.Event(), []

    async def sleep(seconds):
        where.append((limited.is_waiting, other.is_waiting))
        if not paused.is_set():
            paused.set()
            await second
        skipped.append(seconds)

    async def after_the_429():
        await paused.wait()
        return await ask(provider, report=other)

    monkeypatch.setattr(loop, "time", lambda: real_time() + sum(skipped))
    monkeypatch.setattr(anyio, "sleep", sleep)
    second = asyncio.create_task(after_the_429())
    await ask(provider, report=limited)
    assert where == [(False, False), (False, True)]


async def test_a_crowd_thins_out_and_gets_through(scripted):
    """The server refuses the first 8 together, then holds requests until 4 are in flight."""
    first_wave, later_waves, lock = threading.Barrier(8), threading.Barrier(4), threading.Lock()
    arrived, in_flight, peaks = 0, 0, []

    def handler(request):
        nonlocal arrived, in_flight
        with lock:
            arrived += 1
            number = arrived
        if number <= 8:
            first_wave.wait(30)
            return Error(429, retry_after=0.001)
        with lock:
            in_flight += 1
            peaks.append(in_flight)
        later_waves.wait(30)
        with lock:
            in_flight -= 1
        return request.prompt

    provider, _ = scripted(handler)
    replies = await asyncio.gather(*(ask(provider, str(number)) for number in range(8)))
    assert [reply.text for reply in replies] == list("01234567")
    assert peaks[:4] == [1, 2, 3, 4]


def turn_at(limiter):
    account = Account(meter=Meter(), report=Reports(), warn=pytest.fail, busy=nullcontext, queue="")
    return limiter.acquire(account, "m", lambda: 1, Receipt())


async def test_the_limiter_halves_once_for_a_burst_and_recovers():
    limiter = RateLimiter(CatalogSettings("m"))
    async with anyio.create_task_group() as tasks:
        all_in = anyio.Event()

        async def refused(task_status):
            async with turn_at(limiter) as turn:
                task_status.started()
                await all_in.wait()
                limiter.slow_down(turn)

        for _ in range(8):
            await tasks.start(refused)
        all_in.set()
    limits = [limiter.concurrency]
    for _ in range(30):
        limiter.note_answer()
        limits.append(limiter.concurrency)
    assert list(dict.fromkeys(limits)) == [4, 5, 6, 7, 8, math.inf]


async def test_a_pause_holds_back_every_child(skipped_seconds):
    limiter = RateLimiter(CatalogSettings("m"))
    limiter.pause(500)
    limiter.pause(1)
    async with turn_at(limiter):
        [waited] = skipped_seconds
    assert waited > 1


def test_one_provider_serves_several_event_loops(scripted):
    provider, _ = scripted(lambda request: Error(429, retry_after=500) if request.prompt == "first" else "fine")

    async def abandon_while_paused():
        child = asyncio.create_task(ask(provider, "first"))
        with pytest.MonkeyPatch.context() as patch:
            real_sleep = anyio.sleep
            patch.setattr(anyio, "sleep", lambda seconds: (child.cancel(), real_sleep(seconds))[1])
            await asyncio.wait([child])
        assert child.cancelled()

    def in_a_new_loop(coroutine):
        results = []
        thread = threading.Thread(target=lambda: results.append(asyncio.run(coroutine)), daemon=True)
        thread.start()
        thread.join(60)
        [result] = results
        return result

    in_a_new_loop(abandon_while_paused())
    assert in_a_new_loop(ask(provider, "second")).text == "fine"
