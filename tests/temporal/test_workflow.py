"""Runs under a real Temporal server, in real sandboxes."""

import asyncio

import pytest
from temporalio.client import Client, WorkflowExecutionStatus
from temporalio.common import Priority
from temporalio.exceptions import CancelledError

from flowcage import AgentFailed, DockerSandbox, Scope, WorkflowError
from flowcage.seam.clock import Clock
from flowcage.temporal.workflow import RunOrder
from tests.support.engines import until
from tests.support.processes import runner_groups
from tests.support.stores import commands_of
from tests.temporal.parent import Parent
from tests.temporal.server import LONG_HISTORY
from tests.temporal.site import activities, asleep, eventually, failure, kinds, retried_for

pytestmark = [pytest.mark.opt_in("temporal"), pytest.mark.timeout(240, func_only=True)]

ASKS = "return [await agent('before'), await ask('Go on?'), await agent('after')]"


async def answer(site, run, text="yes"):
    """Through the store alone, as the command line or the web page would."""
    [question] = await until(lambda: site.runs.store.get(run.id).questions)
    await site.runs.answer(run.id, question.id, text)


@pytest.mark.docker
async def test_a_fan_out_runs_once_however_often_it_is_started(site):
    script = "return parallel(args.map((word) => () => agent(word)))"
    run, stray = await site.submit(script, args=["a", "b", "c"]), await site.submit("return agent('stray')")
    first, again = await site.start(run), await site.start(run)
    assert first.result_run_id == again.result_run_id
    async with site.worker(sandbox=DockerSandbox(warm=0)):
        assert await site.value(run, first) == ["a", "b", "c"]
        assert await site.value(run, await site.start(run)) == ["a", "b", "c"]
    assert sorted(site.asked) == ["a", "b", "c"]
    # The queue is Temporal's: a run that it was not given is not served.
    assert (await site.runs.get(stray.id)).status == "queued"


async def test_a_suspended_run_holds_no_activity_and_an_answer_wakes_it(site):
    async with site.worker(slots=1):
        run, handle = await site.begin(ASKS)
        await asleep(handle)
        assert ((await site.runs.get(run.id)).status, runner_groups()) == ("suspended", [])
        assert await site.value(*await site.begin("return 'the only slot is free'")) == "the only slot is free"
        await answer(site, run)
        assert await site.value(run, handle) == ["before", "yes", "after"]
    assert site.asked == ["before", "after"]
    assert (await site.runs.get(run.id)).attempt == 1


async def test_an_answer_that_came_while_no_worker_was_up_is_not_lost(site):
    async with site.worker():
        run, handle = await site.begin(ASKS)
        await asleep(handle)
    await answer(site, run)
    async with site.worker():
        assert await site.value(run, handle) == ["before", "yes", "after"]


async def test_a_scripts_timer_is_temporals(site):
    async with site.worker(clock=Clock(shortest_suspension=0)):
        run, handle = await site.begin("return await ask('Anybody?', {timeoutMs: 8000})")
        assert await site.value(run, handle) is None
    history = await kinds(handle)
    assert (history.count("TIMER_FIRED"), history.count("ACTIVITY_TASK_COMPLETED")) == (1, 2)


async def test_a_pause_holds_a_run_before_it_begins_and_between_children(site):
    gate = site.gate("first")
    run = await site.submit("return [await agent('first'), await agent('second')]")
    await site.runs.pause(run.id)
    async with site.worker():
        handle = await site.start(run)
        await asleep(handle)
        assert site.asked == []
        await site.runs.unpause(run.id)
        await gate.reached.wait()
        await site.runs.pause(run.id)
        await until(lambda: not commands_of(site.runs.store, run.id))
        gate.opened.set()
        await site.when(run, "suspended")
        await asleep(handle)
        assert site.asked == ["first"]
        await site.runs.unpause(run.id)
        assert await site.value(run, handle) == ["first", "second"]


async def assert_cancelled(site, run, handle):
    assert isinstance(await failure(handle), CancelledError)
    assert (await handle.describe()).status == WorkflowExecutionStatus.CANCELED
    assert "its Temporal workflow was cancelled" in (await site.runs.wait(run.id)).error


async def test_temporals_cancel_ends_a_run_in_any_state_with_no_free_slot(site):
    gate = site.gate("busy")
    unborn = await site.begin("return agent('unborn')")
    await unborn[1].cancel()
    async with site.worker(slots=1):
        await assert_cancelled(site, *unborn)
        suspended = await site.begin("return ask('Well?')")
        await asleep(suspended[1])
        # No heartbeat is due before the test ends, so none can carry the cancel.
        running = await site.begin("return agent('busy')", heartbeat_seconds=3600)
        await gate.reached.wait()
        queued = await site.begin("return agent('queued')")
        await eventually(lambda: activities(queued[1]))
        for run, handle in (suspended, queued, running):
            await handle.cancel()
            await assert_cancelled(site, run, handle)
        assert (gate.stopped.is_set(), site.asked) == (True, ["busy"])


async def test_a_cancel_or_removal_in_the_store_ends_the_workflow(site):
    gate = site.gate("busy")
    async with site.worker():
        suspended, removed, running = [await site.begin(f"return {call}('busy')") for call in ("ask", "ask", "agent")]
        await asyncio.gather(asleep(suspended[1]), asleep(removed[1]), gate.reached.wait())
        await site.runs.cancel(suspended[0].id)
        await site.runs.cancel(running[0].id)
        await site.runs.remove(removed[0].id)
        codes = [(await failure(handle)).type for _, handle in (suspended, running, removed)]
    assert codes == ["CANCELLED", "CANCELLED", "RUN_NOT_FOUND"]


async def test_a_terminated_workflow_leaves_its_run_to_be_started_again(site):
    gate = site.gate("busy")
    async with site.worker(drain_seconds=0):
        run, handle = await site.begin("return [await agent('paid'), await agent('busy')]", heartbeat_seconds=5)
        await gate.reached.wait()
        await handle.terminate()
        await site.when(run, "queued")
        gate.opened.set()
        assert await site.value(run, await site.start(run)) == ["paid", "busy"]
    assert site.asked.count("paid") == 1


async def test_a_worker_that_shuts_down_drains_and_the_next_goes_on(site, monkeypatch):
    from flowcage.engine.run.live import LiveRun

    gate, drain = site.gate("in flight"), LiveRun.drain
    monkeypatch.setattr(LiveRun, "drain", lambda run, seconds: (drain(run, seconds), gate.opened.set()))
    async with site.worker():
        run, handle = await site.begin("return [await agent('in flight'), await agent('next')]")
        await gate.reached.wait()
    assert ((await site.runs.get(run.id)).status, site.asked) == ("queued", ["in flight"])
    async with site.worker():
        assert await site.value(run, handle) == ["in flight", "next"]
    assert site.asked == ["in flight", "next"]


async def test_the_history_holds_nothing_that_a_run_says(site, monkeypatch):
    site.model.replies = {"fails": AgentFailed("CANARY failure"), "": "CANARY reply"}
    talks = """log('CANARY log'); phase('CANARY phase'); await agent('CANARY fails')
        return [args, await agent('CANARY prompt', {label: 'CANARY label'}), await ask('CANARY question')]"""
    meta = {"name": "CANARY", "description": "CANARY"}
    async with site.worker():
        run = await site.runs.submit(talks, meta=meta, dialect="claude-code", args="CANARY args", key="CANARY key")
        with monkeypatch.context() as broken:
            broken.setattr("flowcage.store.queue.Queue.find", lambda *_: int("canary fault".upper()))
            handle = await site.start(run)
            seen = [(await retried_for(handle)).SerializeToString()]
        await asleep(handle)
        await answer(site, run, "CANARY answer")
        assert await site.value(run, handle) == ["CANARY args", "CANARY reply", "CANARY answer"]
        others = [(await site.begin(script))[1] for script in ("throw new Error('CANARY error')", "CANARY CANARY")]
        assert [(await failure(other)).type for other in others] == ["SCRIPT_ERROR", "SCRIPT_PARSE"]
    seen += [event.SerializeToString() for one in (handle, *others) async for event in one.fetch_history_events()]
    assert run.id.encode() in b"".join(seen)
    assert b"ValueError" in seen[0]
    assert b"CANARY" not in b"".join(seen)


async def test_a_scope_with_a_backlog_does_not_hold_up_another(site):
    gate = site.gate("blocker")
    async with site.worker(slots=1):
        await site.begin("return agent('blocker')")
        await gate.reached.wait()
        handles = []
        for scope in ["flood"] * 8 + ["small" * 20]:
            handles.append((await site.begin(f"return agent('{scope[:5]}')", scope))[1])
            await eventually(lambda: activities(handles[-1]))
        urgent = (await site.begin("return agent('urgent')", "flood", priority=Priority(priority_key=1)))[1]
        await eventually(lambda: activities(urgent))
        gate.opened.set()
        await asyncio.gather(*(handle.result() for handle in handles))
    assert max(site.asked.index("small"), site.asked.index("urgent")) <= 4, site.asked


async def test_a_scope_keeps_to_its_share_over_two_workers(site):
    gate = site.gate("first")

    async def scopes(name):
        return Scope({"m": site.model}, max_concurrent_runs=1) if name == "acme" else None

    other = await Client.connect(site.client.service_client.config.target_host)
    async with site.worker(scopes=scopes), site.worker(scopes=scopes, client=other):
        first = await site.begin("return agent('first')", "acme")
        await gate.reached.wait()
        second = await site.begin("return agent('second')", "acme")
        await asleep(second[1])
        assert (await failure((await site.begin("return 1", "nobody"))[1])).type == "INVALID_ARGUMENT"
        assert site.asked == ["first"]
        gate.opened.set()
        assert [await site.value(*first), await site.value(*second)] == ["first", "second"]


async def test_a_run_that_wakes_often_keeps_a_short_history_and_its_fairness_key(site):
    async with site.worker():
        run, handle = await site.begin("let s = ''; while (s.length < 5) s += await ask('More?'); return s", "acme")
        for letter in "abcde":
            await site.when(run, "suspended")
            await asleep(handle)
            await answer(site, run, letter)
            await until(lambda: (now := site.runs.store.get(run.id)).questions or now.summary)
        assert await site.value(run, handle) == "abcde"
    started, *rest = (await handle.fetch_history()).events
    assert started.workflow_execution_started_event_attributes.continued_execution_run_id
    assert started.workflow_execution_started_event_attributes.priority.fairness_key == "acme"
    assert len(rest) < 2 * LONG_HISTORY


async def test_a_users_workflow_has_a_run_as_its_child(site):
    async def start_parent(run):
        return await site.client.start_workflow(Parent.run, args=[run.id, site.queue], id=run.id, task_queue=site.queue)

    async with site.worker(workflows=[Parent]):
        run = await site.submit(ASKS)
        parent = await start_parent(run)
        await site.when(run, "suspended")
        await answer(site, run)
        assert await parent.result() == "completed"
        assert await (await start_parent(await site.submit("("))).result() == "SCRIPT_PARSE"
        mistaken = await site.client.start_workflow(Parent.run, args=[7, site.queue], id="7", task_queue=site.queue)
        assert (await failure(mistaken)).type == "INVALID_ARGUMENT"

        run = await site.submit(ASKS)
        parent = await start_parent(run)
        await site.when(run, "suspended")
        await parent.terminate()
        assert (await site.runs.wait(run.id)).stop_reason == "cancelled"


async def test_mistakes_are_named(site):
    run = await site.submit("return 1")
    with pytest.raises(WorkflowError, match="needs the record"):
        await site.start(run.id)
    with pytest.raises(WorkflowError, match="heartbeat_seconds"):
        await site.start(run, heartbeat_seconds=0)

    async def by_hand(run_id, name):
        return await failure(
            await site.client.start_workflow("flowcage.run", RunOrder(run_id), id=name, task_queue=site.queue)
        )

    async with site.worker():
        assert f"must be flowcage-{run.id}" in (await by_hand(run.id, "mine")).message
        for wrong in ("f" * 16, run.id[:8]):
            assert (await by_hand(wrong, f"flowcage-{wrong}")).type == "RUN_NOT_FOUND"
    assert (await site.runs.get(run.id)).status == "queued"
