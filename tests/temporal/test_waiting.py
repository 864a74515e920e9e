"""What a run that cannot start yet costs in Temporal, which bills each attempt, timer and signal."""

import asyncio
from collections import Counter
from datetime import timedelta

import pytest
from temporalio.client import Client

from flowcage import Engine, Limits, ProcessSandbox, Scope
from flowcage.seam.clock import Clock
from flowcage.seam.errors import unavailable
from flowcage.temporal import shares, start_run
from tests.support.engines import echo, until
from tests.temporal.site import activities, asleep, eventually, failure, kinds

pytestmark = [pytest.mark.opt_in("temporal"), pytest.mark.timeout(240, func_only=True)]

WAITED_ONCE = {"attempts": 1, "timers": 1, "signals": 0}
WOKEN_ONCE = {"attempts": 2, "timers": 1, "signals": 1}


class Scopes(dict):
    """Each scope's share, which a test may change."""

    def __init__(self, site, **by_name):
        super().__init__(by_name)
        self._providers = {"m": site.model}

    async def __call__(self, name):
        return Scope(self._providers, max_concurrent_runs=self[name])


async def billed(handle):
    events = (await handle.fetch_history()).events
    history = Counter(await kinds(handle))
    ended = sum(event.activity_task_started_event_attributes.attempt for event in events)
    return {
        "attempts": ended + sum(one.attempt for one in await activities(handle)),
        "timers": history["TIMER_STARTED"],
        "signals": history["WORKFLOW_EXECUTION_SIGNALED"],
    }


async def fill(site, scope="acme"):
    gate = site.gate("first")
    await site.begin("return agent('first')", scope)
    await gate.reached.wait()
    return gate


async def line_up(site, *prompts):
    waiting = [await site.begin(f"return agent('{prompt}')", "acme") for prompt in prompts]
    await asyncio.gather(*(asleep(handle) for _, handle in waiting))
    return waiting


async def test_each_free_place_wakes_one_run_in_order(site):
    prompts = ["a", "b", "c", "d", "e"]
    async with site.worker(scopes=Scopes(site, acme=1)):
        first, second = await fill(site), site.gate("a")
        waiting = await line_up(site, *prompts)
        first.opened.set()
        await second.reached.wait()
        assert [await billed(handle) for _, handle in waiting] == [WOKEN_ONCE] + [WAITED_ONCE] * 4
        second.opened.set()
        assert [await site.value(*one) for one in waiting] == prompts
    assert site.asked == ["first", *prompts]
    assert [await billed(handle) for _, handle in waiting] == [WOKEN_ONCE] * 5


async def test_a_run_is_woken_after_the_worker_that_saw_it_wait_has_gone(site):
    scopes = Scopes(site, acme=1)
    other = await Client.connect(site.client.service_client.config.target_host)
    # The place is held from another task queue, so that this one can be left with no worker.
    async with site.worker(scopes=scopes, client=other, task_queue="elsewhere-" + site.queue) as elsewhere:
        gate, first = site.gate("first"), await site.submit("return agent('first')", "acme")
        holder = await start_run(site.client, first, task_queue=elsewhere.task_queue)
        await gate.reached.wait()
        async with site.worker(scopes=scopes):
            [waiting] = await line_up(site, "second")
        gate.opened.set()
        await holder.result()
    async with site.worker(scopes=scopes):
        assert await site.value(*waiting) == "second"
    assert await billed(waiting[1]) == WOKEN_ONCE


async def test_runs_that_temporal_will_not_start_do_not_block_the_line(site):
    async with site.worker(scopes=Scopes(site, acme=1)):
        gate = await fill(site)
        await site.submit("return agent('never handed over')", "acme")
        _, delayed = await site.begin("return agent('delayed')", "acme", start_delay=timedelta(days=1))
        await start_run(site.client, await site.submit("return agent('unserved')", "acme"), task_queue="nobody's")
        [waiting] = await line_up(site, "second")
        gate.opened.set()
        await site.value(*waiting)
    assert site.asked == ["first", "second"]
    assert await kinds(delayed) == ["WORKFLOW_EXECUTION_STARTED"]


async def test_a_run_that_was_answered_waits_for_its_scope_too(site):
    async with site.worker(scopes=Scopes(site, acme=1)):
        run, handle = await site.begin("return ask('Go on?')", "acme")
        await asleep(handle)
        gate = await fill(site)
        await site.runs.answer(run.id, (await site.runs.get(run.id)).questions[0].id, "yes")

        async def waits_again():
            return (await billed(handle))["timers"] == 2

        await eventually(waits_again)
        gate.opened.set()
        assert await site.value(run, handle) == "yes"
    assert await billed(handle) == {"attempts": 3, "timers": 2, "signals": 2}


async def test_a_waiting_run_can_be_cancelled_removed_and_paused(site):
    async with site.worker(scopes=Scopes(site, acme=1)):
        gate = await fill(site)
        cancelled, removed, paused, last = await line_up(site, "cancelled", "removed", "paused", "last")
        await site.runs.cancel(cancelled[0].id)
        await site.runs.remove(removed[0].id)
        await site.runs.pause(paused[0].id)
        assert [(await failure(handle)).type for _, handle in (cancelled, removed)] == ["CANCELLED", "RUN_NOT_FOUND"]
        gate.opened.set()
        await site.value(*last)
        await site.runs.unpause(paused[0].id)
        await site.value(*paused)
    assert site.asked == ["first", "last", "paused"]


async def test_waiting_runs_follow_a_change_of_their_scope(site, monkeypatch):
    monkeypatch.setattr(shares, "_SHARE_KEPT_SECONDS", 0)
    scopes = Scopes(site, acme=1)
    async with site.worker(scopes=scopes, drain_seconds=0):
        await fill(site)
        for share in (2, None):
            waiting = await line_up(site, "a", "b")
            scopes["acme"] = share
            assert [await site.value(*one) for one in waiting] == ["a", "b"]
            scopes["acme"] = 1
        [(_, handle)] = await line_up(site, "c")
        del scopes["acme"]
        assert (await failure(handle)).type == "INVALID_ARGUMENT"


async def assert_backs_off(handle):
    """Waits for three retries of the workflow's activity."""
    delays = {}

    async def has_seen_them():
        for one in await activities(handle):
            if one.last_failure.application_failure_info.type == "NOT_NOW":
                delays[one.attempt] = one.last_failure.application_failure_info.next_retry_delay.seconds
        return len(delays) == 3

    await eventually(has_seen_them)
    assert delays == {attempt: 2 ** (attempt - 2) for attempt in delays}


@pytest.mark.parametrize("status", ["queued", "suspended"])
async def test_a_run_whose_sandbox_cannot_start_backs_off(site, monkeypatch, status):
    async def refuse(*_, **__):
        raise unavailable("no sandbox today")

    run = await site.submit("return ask('Go on?', {timeoutMs: 600000})")
    async with site.worker(clock=Clock(retry=0.5), sandbox=ProcessSandbox(warm=0)):
        if status == "suspended":
            await asleep(await site.start(run))
        with monkeypatch.context() as broken:
            broken.setattr(ProcessSandbox, "launch", refuse)
            if status == "suspended":
                await site.runs.answer(run.id, (await site.runs.get(run.id)).questions[0].id, "yes")
            handle = await site.start(run)
            await assert_backs_off(handle)
        if status == "queued":
            [question] = await until(lambda: site.runs.store.get(run.id).questions)
            await site.runs.answer(run.id, question.id, "yes")
        assert await site.value(run, handle) == "yes"


async def test_a_run_that_needs_other_settings_backs_off_and_lets_others_pass(site):
    run = await site.submit("return agent(await ask('What?'))", "acme")
    settings = {"sandbox": ProcessSandbox(warm=0), "limits": Limits(suspend_after_ms=10)}
    async with Engine({"another": echo}, store=site.store, **settings) as engine, engine.work():
        [question] = (await site.when(run, "suspended")).questions
    await site.runs.answer(run.id, question.id, "foreign")
    async with site.worker(scopes=Scopes(site, acme=1)):
        gate = await fill(site)
        foreign = await site.start(run)
        await asleep(foreign)
        [waiting] = await line_up(site, "second")
        gate.opened.set()
        await assert_backs_off(foreign)
        assert await site.value(*waiting) == "second"
    assert site.asked == ["first", "second"]


async def test_a_run_that_another_process_has_backs_off(site):
    gate = site.gate("busy")
    async with site.engine() as engine, site.worker():
        run = await engine.start("return agent('busy')", filename="busy.js")
        await gate.reached.wait()
        handle = await site.start(await site.runs.get(run.id))
        await assert_backs_off(handle)
        gate.opened.set()
        await handle.result()
