"""No listener can affect a run or another listener."""

import asyncio

import anyio
import pytest

from flowcage.engine import listeners
from flowcage.testing import EventRecorder
from tests.support.engines import META, never, watched_engine

SCRIPT = "phase('p'); log('l'); return await agent('x')"
ORDER = [f"workflow/{name}" for name in ("start", "phase", "log", "agent-start", "agent-end", "end")]


class Unusual(BaseException):
    pass


async def test_sync_and_async_listeners_hear_the_same_order():
    heard = []

    async def slow(event):
        await asyncio.sleep(0.01)
        heard.append(event.type)

    async with watched_engine() as (engine, events):
        engine.subscribe(slow)
        await engine.run(SCRIPT, meta=META)
    assert heard == [event.type for event in events.events] == ORDER


@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
@pytest.mark.parametrize("error", [ValueError, asyncio.CancelledError, Unusual])
async def test_a_listener_that_raises_is_logged_and_keeps_hearing(error, is_async, caplog):
    heard, later = [], EventRecorder()

    def broken(event):
        heard.append(event.type)
        raise error

    async def broken_later(event):
        await asyncio.sleep(0)
        broken(event)

    async with watched_engine() as (engine, _):
        engine.subscribe(broken_later if is_async else broken)
        engine.subscribe(later)
        assert (await engine.run(SCRIPT, meta=META)).value == "x"
    assert heard == [event.type for event in later.events] == ORDER
    assert sum("raised" in message for message in caplog.messages) == len(ORDER)


async def test_a_listener_that_hangs_holds_up_no_run_and_is_dropped_at_the_close(caplog):
    async with watched_engine(dispose_grace_ms=50) as (engine, _):
        engine.subscribe(lambda event: anyio.sleep_forever())
        assert (await engine.run(SCRIPT, meta=META)).value == "x"
    assert "still busy" in caplog.text


async def test_a_listener_that_falls_far_behind_is_dropped(monkeypatch, caplog):
    monkeypatch.setattr(listeners, "_MOST_BEHIND", 100)
    async with watched_engine(dispose_grace_ms=600_000) as (engine, events):
        engine.subscribe(lambda event: anyio.sleep_forever())
        await engine.run("for (let n = 0; n < 200; n++) log('x')", meta=META)
    assert len(events.of("log")) == 200
    assert caplog.text.count("events behind") == 1


async def test_unsubscribing_takes_effect_at_once_and_may_be_repeated():
    heard = []

    def until_the_log(event):
        heard.append(event.type)
        if event.type == "workflow/log":
            unsubscribe()

    async with watched_engine() as (engine, _):
        unsubscribe = engine.subscribe(until_the_log)
        await engine.run(SCRIPT, meta=META)
        unsubscribe()
    assert heard == ORDER[:3]


async def test_a_listener_that_cancels_leaves_one_order_for_everybody():
    later = EventRecorder()
    async with watched_engine(never) as (engine, events):
        run = await engine.start(SCRIPT, meta=META)
        engine.subscribe(lambda event: event.type == "workflow/agent-start" and run.cancel())
        engine.subscribe(later)
        assert (await run.result()).stop_reason == "cancelled"
    assert [event.type for event in events.events] == ORDER
    assert later.events == events.events[1:]


def test_no_event_is_made_for_a_listener_that_has_left():
    heard_by = listeners.Listeners()
    unsubscribe = heard_by.add(print)
    assert heard_by.subscriptions
    unsubscribe()
    assert not heard_by.subscriptions
