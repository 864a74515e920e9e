"""Runs that are submitted, wait for people, outlive their workers and belong to tenants."""

import asyncio
import logging
import time
from contextlib import asynccontextmanager

import pytest

from flowcage import (
    AgentFailed,
    AgentReply,
    BubblewrapWorkspace,
    Engine,
    Limits,
    ProcessSandbox,
    Runs,
    RunStore,
    Scope,
    Turn,
    Usage,
    WorkflowError,
)
from flowcage.seam.clock import Clock
from flowcage.store import crashes, queue
from flowcage.testing import EventRecorder, ScriptedProvider
from tests.support.bench import meddle, refused
from tests.support.engines import META, echo, never, until
from tests.support.memory_runner import MemorySandbox, script
from tests.support.processes import runner_groups
from tests.support.stores import all_runs, begin, commands_of

pytestmark = pytest.mark.usefixtures("each_backend")
ONE = script(lambda js: js.all([js.agent("a")]))


@asynccontextmanager
async def service(folder, replies=None, *, sandbox=None, scopes=None, drain_seconds=25, clock=None, **limits):
    """An engine at work. Its provider is `engine.model`, and its events are `engine.heard`."""
    model = ScriptedProvider({**(replies or {}), "": echo})
    limits = Limits(**{"suspend_after_ms": 10, **limits})
    settings = {"sandbox": sandbox or MemorySandbox(), "limits": limits, "scopes": scopes, "project": folder}
    async with Engine({"m": model}, store=folder, clock=clock, **settings) as engine:
        engine.model, engine.heard = model, EventRecorder()
        engine.subscribe(engine.heard)
        async with engine.work(drain_seconds=drain_seconds):
            yield engine


def asked(engine):
    return [request.prompt for request in engine.model.requests]


async def submit(runs, text, **options):
    return (await runs.submit(text, **{"meta": META, "dialect": "claude-code", **options})).id


async def when(runs, run_id, status):
    await until(lambda: runs.store.get(run_id).status == status)
    return await runs.get(run_id)


async def story(runs, run_id):
    """The run's events, which must be numbered with no gap, and must pair."""
    events, released = [event async for event in runs.events(run_id, follow=True)], EventRecorder()
    assert [event.number for event in events] == list(range(1, len(events) + 1))
    released.events = events
    released.assert_paired()
    return released


async def test_a_submitted_run_waits_for_a_worker_and_its_key_gives_the_same_run(tmp_path):
    async with Runs(tmp_path, scope="acme") as runs:
        first, again = await asyncio.gather(*(runs.submit(ONE, meta=META, key="order") for _ in range(2)))
        assert (first.id, first.status, first.scope) == (again.id, "queued", "acme")
        with refused("INVALID_ARGUMENT", f"belongs to run {first.id}"):
            await runs.submit(ONE, meta=META, key="order", args=1)
        assert (await Runs(tmp_path, scope="other").submit(ONE, meta=META, key="order")).id != first.id
        async with service(tmp_path):
            assert (await runs.wait(first.id)).value == ["a"]
        assert (await runs.submit(ONE, meta=META, key="order")).status == "completed"
        assert [record.id for record in await runs.list()] == [first.id]


async def test_lists_are_paged_and_filtered(tmp_path):
    runs = Runs(tmp_path)
    ids = [await submit(runs, ONE) for _ in range(7)]
    for run_id in ids[::2]:
        await runs.cancel(run_id, "not needed")
    for status, expected in [(None, ids), ("cancelled", ids[::2]), ("queued", ids[1::2]), ("running", [])]:
        found, page = [], await runs.list(status=status, limit=2)
        while found.extend(page) or page.cursor:
            page = await runs.list(status=status, limit=2, cursor=page.cursor)
        assert [record.id for record in found] == expected[::-1]
    assert "not needed" in (await runs.wait(ids[0])).error
    for bad in ({"status": "done"}, {"limit": 0}, {"cursor": "x"}):
        with refused("INVALID_ARGUMENT", "|".join(bad)):
            await runs.list(**bad)


async def test_a_script_that_does_not_parse_fails_alone(tmp_path, caplog):
    async with service(tmp_path, sandbox=ProcessSandbox(warm=0)) as engine:
        runs = engine.runs()
        bad, good = [await submit(runs, text) for text in ("return (", "return 1")]
        assert ((await runs.wait(bad)).error_code, (await runs.wait(good)).value) == ("SCRIPT_PARSE", 1)
        assert f"run {bad} could not start" in caplog.text
        async with await engine.resume(bad, script="return 2") as run:
            assert (await run.result()).value == 2


ASKS = """export const meta = {name: 'asks', description: 'd'}
phase('Draft'); log('begun')
const draft = await agent('draft ' + Math.random() + Date.now())
const [lost, dropped] = await parallel([() => agent('fail'), () => { throw Error('dropped') }])
const count = await ask('How many of ' + draft + '?', {schema: {type: 'integer', minimum: 1}})
const name = await ask('Which name?')
log('answered')
return [draft, lost, count, name, await agent('last'), budget.spent()]"""


async def test_a_run_that_asks_holds_nothing_and_goes_on_exactly_on_another_worker(tmp_path):
    paid = AgentReply(text="draft", usage=Usage(output_tokens=7))
    runs = Runs(tmp_path)
    run_id = (await runs.submit(ASKS, budget=100)).id
    async with service(tmp_path, {"draft": paid, "fail": AgentFailed()}, sandbox=ProcessSandbox(warm=0)) as engine:
        [question] = (await when(runs, run_id, "suspended")).questions
        await until(lambda: not runner_groups() and not engine._starter.runs)
    assert (question.text, (await runs.get(run_id)).meta.name) == ("How many of draft?", "asks")
    for name, answer, cause in [(question.id, 0, "breaks the schema"), ("nope", 1, "no question 'nope'")]:
        with refused("INVALID_ARGUMENT", cause):
            await runs.answer(run_id, name, answer)
    await runs.answer(run_id, question.id, 3)
    with refused("INVALID_ARGUMENT", "answered already"):
        await runs.answer(run_id, question.id, 4)
    async with service(tmp_path, {"last": paid}, sandbox=ProcessSandbox(warm=0)) as engine:
        second = (await engine.heard.wait_for("question")).question
        with refused("INVALID_ARGUMENT", "its answer is text"):
            await runs.answer(run_id, second.id, 5)
        await runs.answer(run_id, second.id, "north")
        result = await runs.wait(run_id)
        assert (result.value, asked(engine)) == (["draft", None, 3, "north", "draft", 14], ["last"])
        assert (result.agents_ran, result.agents_reused, result.usage.output_tokens) == (3, 0, 14)
        assert (len(result.failures), result.dropped_count, (await runs.get(run_id)).attempt) == (1, 1, 1)
        events = await story(runs, run_id)
        assert [event.message for event in events.of("log")] == ["begun", "answered"]
        assert [len(events.of(kind)) for kind in ("phase", "dropped", "agent-start", "question", "answer")] == [
            1,
            1,
            3,
            2,
            2,
        ]
        async with await engine.resume(run_id, keep_failures=True) as run:
            assert (await run.result()).value[2:4] == [3, "north"]


async def test_a_caller_just_goes_on_waiting_and_may_cancel_a_suspended_run(tmp_path):
    async def asks(js):
        return [await js.agent("a"), await js.ask("Well?"), await js.agent("b")]

    async with service(tmp_path) as engine:
        runs = engine.runs()
        one, other = [await engine.start(script(asks), meta=META, parent=name) for name in ("one", "other")]
        record, _ = await when(runs, one.id, "suspended"), await when(runs, other.id, "suspended")
        await runs.answer(one.id, record.questions[0].id, "yes")
        other.cancel("no need")
        assert ((await one.result()).value, (await other.result()).error) == (
            ["a", "yes", "b"],
            "the run was cancelled: no need",
        )
        assert (engine.model.requests[-1].parent, (await runs.get(other.id)).questions) == ("one", ())
        closed = await engine.start(script(asks), meta=META)
        await when(runs, closed.id, "suspended")
    assert "the engine was closed" in (await closed.result()).error
    engine.heard.assert_paired()


async def test_a_run_may_be_left_and_adopted(tmp_path):
    async with Engine({"m": echo}, sandbox=MemorySandbox(), store=tmp_path) as engine:
        engine.subscribe(heard := EventRecorder())
        run = await engine.start(script(lambda js: js.all([js.agent("a"), js.ask("Well?")])), meta=META)
        question = (await heard.wait_for("question")).question
        with refused("RUN_ACTIVE", run.id):
            await engine.adopt(run.id)
        await run.leave()
    async with Engine({"m": echo}, sandbox=MemorySandbox(), store=tmp_path) as engine:
        assert (await engine.runs().get(run.id)).status in ("queued", "suspended")
        await engine.runs().answer(run.id, question.id, "yes")
        assert (await (await engine.adopt(run.id)).result()).value == ["a", "yes"]


async def test_a_question_expires_and_an_answer_is_then_late(tmp_path):
    async with service(tmp_path, clock=Clock(shortest_suspension=0)) as engine:
        runs = engine.runs()
        run_id = await submit(runs, script(lambda js: js.all([js.ask("Quick?", timeout_ms=300), js.ask("Slow?")])))
        expired = await engine.heard.wait_for("answer", expired=True)
        with refused("INVALID_ARGUMENT", "too late"):
            await runs.answer(run_id, expired.question_id, "yes")
        [slow] = (await runs.get(run_id)).questions
        await runs.answer(run_id, slow.id, "at last")
        assert (await runs.wait(run_id)).value == [None, "at last"]


async def test_a_long_timer_and_the_deadline_keep_their_times_over_a_wake(tmp_path):
    async def naps(js):
        nap = js.sleep(3_600_000)
        await js.ask("Still there?")
        return await nap

    async with service(tmp_path, run_timeout_ms=7_200_000) as engine:
        runs = engine.runs()
        run_id = await submit(runs, script(naps))
        first = await when(runs, run_id, "suspended")
        await runs.answer(run_id, first.questions[0].id, "yes")
        second = await engine.heard.wait_for("suspended", reason="timer")
        assert second.until == pytest.approx(first.wakes_at, abs=0.02)
        assert 3500 < first.wakes_at - time.time() < 3600
        meddle(runs.store, "UPDATE attempts SET started_at = started_at - 7200")
        meddle(runs.store, "UPDATE runs SET due_at = 1")
        assert (await runs.wait(run_id)).error_limit == "run_timeout_ms"


async def test_a_quota_with_a_known_end_is_waited_out(tmp_path):
    quota = WorkflowError("QUOTA_EXHAUSTED", "back soon", retry_after=0)
    async with service(tmp_path, {"a": [quota, "in the end"]}) as engine:
        result = await engine.run(ONE, meta=META)
        assert (result.value, result.failures, result.agents_ran) == (["in the end"], (), 1)
        assert [event.reason for event in engine.heard.of("suspended")] == ["quota"]
    engine.heard.assert_paired()


@pytest.mark.parametrize(("answer", "told"), [(True, "True "), ("no: too risky", "False too risky")])
async def test_a_tool_call_waits_for_approval_with_nothing_held(tmp_path, answer, told):
    async def careful(request):
        if not await request.transcript.earlier():
            await request.transcript.add(Turn(kind="start"))
        approval = await request.approve("delete_rows", {"table": "users"}, "call-1")
        return f"{approval.granted} {approval.reason}"

    async with service(tmp_path, {"a": careful}, agent_timeout_ms=5000) as engine:
        runs = engine.runs()
        run_id = await submit(runs, ONE)
        [question] = (await when(runs, run_id, "suspended")).questions
        assert (question.tool, question.arguments, question.seq) == ("delete_rows", {"table": "users"}, 1)
        with refused("INVALID_ARGUMENT", "true or 'yes'"):
            await runs.answer(run_id, question.id, "yes, but not that table")
        await runs.answer(run_id, question.id, answer)
        assert (await runs.wait(run_id)).value == [told]
        assert len((await story(runs, run_id)).of("agent-start")) == 1
        assert len(await runs.transcript(run_id, 1)) == 1


@pytest.mark.parametrize("is_continued", [False, True])
async def test_a_restarted_child_may_ask_for_the_same_approval(tmp_path, is_continued):
    asking = []

    async def careful(request):
        asking.append(request)
        return str((await request.approve("delete_rows", {}, "call-1")).granted)

    replies, runs = {"a": careful}, Runs(tmp_path)
    run_id = await submit(runs, script(lambda js: js.all([js.agent("a"), js.agent("busy")])))
    if is_continued:
        async with service(tmp_path, {**replies, "busy": never}, drain_seconds=0) as engine:
            await engine.heard.wait_for("question")
    finish = asyncio.Event()

    async def busy(request):
        await finish.wait()
        return "done"

    async with service(tmp_path, {**replies, "busy": busy}):
        await until(lambda: len(asking) == 1 + is_continued and runs.store.get(run_id).questions)
        await runs.restart_child(run_id, 1)
        await until(lambda: len(asking) == 2 + is_continued)
        finish.set()
        [question] = (await when(runs, run_id, "suspended")).questions
        await runs.answer(run_id, question.id, True)
        assert (await runs.wait(run_id)).value == ["True", "done"]


async def test_a_questions_schema_may_mention_a_ref_but_not_hold_one(tmp_path):
    text = "return await ask('How much?', {schema: args, timeoutMs: 1})"
    async with service(tmp_path, sandbox=ProcessSandbox(warm=0)) as engine:
        mentions = await engine.run(text, meta=META, args={"type": "integer", "description": "The $refund"})
        holds = await engine.run(text, meta=META, args={"$ref": "#/$defs/a", "$defs": {"a": {}}})
        draft = await engine.run(text, meta=META, args={"$schema": "http://json-schema.org/draft-07/schema#"})
    assert (mentions.stop_reason, holds.error_code) == ("completed", "UNSUPPORTED_SCHEMA")
    assert ["with no $ref or $schema" in result.error for result in (holds, draft)] == [True, True]


async def test_without_a_store_nobody_can_be_asked():
    async with Engine({"m": lambda request: request.approve("t", {}, "1")}, sandbox=MemorySandbox()) as engine:
        assert "needs a stored run" in (await engine.run(script(lambda js: js.all([js.ask("?")])), meta=META)).error
        assert "only a stored run" in (await engine.run(ONE, meta=META)).error


async def test_a_drain_lets_children_commit_and_leaves_the_rest(tmp_path):
    finish = asyncio.Event()

    async def slow(request):
        await finish.wait()
        return "slow"

    text = script(lambda js: js.all([js.agent(name) for name in ("fail", "slow", "stuck", "queued")]))
    replies = {"fail": AgentFailed(), "slow": slow, "stuck": never}
    async with service(tmp_path, replies, drain_seconds=0.5, max_concurrent_agents=2) as engine:
        run_id = await submit(runs := engine.runs(), text)
        await engine.heard.wait_for("agent-start", label="stuck")
        asyncio.get_running_loop().call_soon(finish.set)
    assert (asked(engine), (await runs.get(run_id)).status) == (["fail", "slow", "stuck"], "queued")
    async with service(tmp_path) as engine:
        assert ((await runs.wait(run_id)).value, asked(engine)) == (
            [None, "slow", "stuck", "queued"],
            ["stuck", "queued"],
        )
    assert len((await story(runs, run_id)).of("agent-start")) == 4


async def test_pause_and_the_stop_and_restart_of_one_child(tmp_path):
    text = script(lambda js: js.all([js.agent(name) for name in ("stop", "restart", "unwanted", "later")]))
    async with service(tmp_path, {"stop": never, "restart": [never, "second try"]}, max_concurrent_agents=2) as engine:
        runs = Runs(tmp_path)
        run_id = await submit(runs, text)
        await until(lambda: len(runs.store.events(run_id)) == 5)
        # First, or the restarted child could finish and let the queued ones start.
        await runs.pause(run_id)
        await runs.restart_child(run_id, 2)
        await runs.stop_child(run_id, 3)
        await runs.stop_child(run_id, 1)
        assert (await when(runs, run_id, "suspended")).paused
        assert asked(engine) == ["stop", "restart"]
        for seq, cause in [(1, "has ended"), (9, "no child 9")]:
            with refused("INVALID_ARGUMENT", cause):
                await runs.stop_child(run_id, seq)
        await runs.unpause(run_id)
        result = await runs.wait(run_id)
        assert result.value == [None, "second try", None, "later"]
        assert {failure.reason for failure in result.failures} == {"a person stopped it"}
        await story(runs, run_id)
        with refused("INVALID_ARGUMENT", "has ended"):
            await runs.pause(run_id)


async def test_a_run_that_keeps_killing_its_worker_is_given_up(tmp_path):
    runs = Runs(tmp_path)
    run_id = await submit(runs, ONE)
    for _ in range(crashes.MOST_CRASHES):
        begin(runs.store, run_id, if_due=True).release()
        assert (await runs.get(run_id)).status == "interrupted"
        assert queue.Queue(runs.store).requeue_orphans()
    assert (await runs.wait(run_id)).error_code == "RUN_ABANDONED"


async def test_an_interrupted_run_goes_before_those_that_have_not_begun(tmp_path):
    runs = Runs(tmp_path)
    drained = await submit(runs, ONE)
    async with service(tmp_path, {"a": never}, drain_seconds=0, max_concurrent_runs=1) as engine:
        await engine.heard.wait_for("agent-start")
        fresh = await submit(runs, ONE)
    assert [due.run_id for due in queue.Queue(runs.store).due(2)] == [drained, fresh]


async def test_a_share_also_holds_for_runs_that_callers_start_and_wait_for(tmp_path):
    model, limits = ScriptedProvider({"a": never}), Limits(suspend_after_ms=10)

    async def scopes(name):
        return Scope({"m": model}, max_concurrent_runs=1)

    store = RunStore(tmp_path, scope="acme", clock=Clock(retry=0.1))
    async with Engine({}, sandbox=MemorySandbox(), limits=limits, scopes=scopes, store=store) as engine:
        runs = engine.runs()
        asking = await engine.start(script(lambda js: js.all([js.ask("?")])), meta=META)
        [question] = (await when(runs, asking.id, "suspended")).questions
        busy = await engine.start(ONE, meta=META)
        with refused("RUN_ACTIVE", r"max_concurrent_runs \(1\)"):
            await engine.start(ONE, meta=META)
        await runs.answer(asking.id, question.id, "yes")
        answered = time.time()
        await until(lambda: asking.done or (store.get(asking.id).wakes_at or 0) > answered)
        assert not asking.done
        busy.cancel()
        assert (await asking.result()).value == ["yes"]


async def test_keep_days_removes_only_runs_that_ended_long_ago(tmp_path):
    runs = Runs(tmp_path)
    old, recent, waiting = [await submit(runs, ONE) for _ in range(3)]
    await asyncio.gather(runs.cancel(old), runs.cancel(recent), runs.pause(waiting))
    meddle(runs.store, "UPDATE runs SET created_at = 1")
    meddle(runs.store, f"UPDATE attempts SET ended_at = 2 WHERE run_id = '{old}'")
    async with Engine({"m": echo}, sandbox=MemorySandbox(), store=tmp_path) as engine, engine.work(keep_days=1):
        await until(lambda: len(all_runs(runs.store)) == 2)
    assert {record.id for record in await runs.list()} == {recent, waiting}


async def test_scopes_take_turns_and_keep_to_their_shares(tmp_path):
    order, running, peak = [], [], []

    def provider(name):
        async def answer(request):
            order.append(name)
            running.append(name)
            peak.append(running.count("capped"))
            await asyncio.sleep(0.01)
            running.remove(name)
            return AgentReply(text=name)

        return answer

    async def scopes(name):
        return Scope({"own": provider(name)}, max_concurrent_runs=1 if name == "capped" else None)

    names = ["busy"] * 12 + ["capped"] * 3 + ["quiet"]
    ids = [await submit(Runs(tmp_path, scope=name), ONE) for name in names]
    async with service(tmp_path, scopes=scopes, max_concurrent_runs=3) as engine:
        assert [(await engine.runs().wait(run_id)).value for run_id in ids] == [[name] for name in names]
    assert (set(order[:3]), max(peak)) == ({"busy", "capped", "quiet"}, 1)


async def test_a_tenant_has_its_own_limits_and_learns_nothing_of_the_host(tmp_path, caplog):
    (tmp_path / ".flowcage/workflows").mkdir(parents=True)
    (tmp_path / ".flowcage/workflows/merger-plans.js").write_text("return 1")

    async def broken(request):
        logging.getLogger("flowcage").warning("from a provider")
        raise ConnectionError("http://10.1.2.3 refused SECRET_KEY")

    async def scopes(name):
        return {"acme": Scope({"m": broken}, Limits(memory_mb=64))}[name]

    prying = "return await Promise.all([agent('a'), workflow('x')].map(call => call.catch(error => error.message)))"
    async with service(tmp_path, sandbox=ProcessSandbox(warm=1), scopes=scopes, max_concurrent_runs=1) as engine:
        acme = engine.runs("acme")
        run_id = await submit(acme, prying)
        result = await acme.wait(run_id)
        assert not [word for word in ("10.1", "SECRET", "merger", str(tmp_path)) if word in str(result.value)]
        assert "SECRET_KEY" in result.failures[0].reason
        assert [record.run_id for record in caplog.records if record.message == "from a provider"] == [run_id]
        hungry = await submit(acme, "await 1; const all = []; for (;;) all.push(Array(1e5).fill(1.5))")
        assert "(64" in (await acme.wait(hungry)).error
        with refused("INVALID_ARGUMENT", "no scope 'nobody'"):
            await submit(engine.runs("nobody"), "return 1")
        stray = await submit(Runs(tmp_path, scope="nobody"), "return 1")
        assert "no scope 'nobody'" in (await engine.runs().wait(stray)).error
        with refused("RUN_NOT_FOUND", "this scope has no run"):
            await acme.get(stray)


async def test_a_run_that_began_in_a_cage_is_left_alone_by_a_worker_without_it(tmp_path, caplog):
    (tmp_path / "files").mkdir()
    settings = {"sandbox": MemorySandbox(), "store": tmp_path, "workspace": BubblewrapWorkspace(tmp_path / "files")}
    async with Engine({"m": echo}, **settings) as caged:
        run = await caged.start(ONE, meta=META)
        await run.leave(0)
        meddle(caged.store, "DELETE FROM entries")
        async with service(tmp_path) as loose:
            await until(lambda: "can go on only with the same" in caplog.text)
        assert (asked(loose), (await caged.runs().get(run.id)).status) == ([], "queued")


async def test_a_worker_without_a_runs_provider_neither_fails_it_nor_spends_a_sandbox(tmp_path, caplog):
    runs = Runs(tmp_path)
    run_id = await submit(runs, script(lambda js: js.all([js.ask("Go?")])), subagent_provider="m")
    async with service(tmp_path):
        [question] = (await when(runs, run_id, "suspended")).questions
    await runs.answer(run_id, question.id, "yes")
    sandbox, launches = MemorySandbox(), []
    sandbox.launch = launches.append
    async with Engine({"other": echo}, sandbox=sandbox, store=tmp_path) as engine, engine.work():
        await until(lambda: "is left for another process" in caplog.text)
    assert ("the provider 'm'" in caplog.text, launches, (await runs.get(run_id)).summary) == (True, [], None)


async def test_what_is_asked_of_a_paused_run_holds_and_a_refused_resume_changes_nothing(tmp_path):
    finish = asyncio.Event()

    async def first(request):
        await finish.wait()
        return "first"

    async with service(tmp_path, {"a": first}, max_concurrent_agents=1) as engine:
        run_id = await submit(runs := engine.runs(), script(lambda js: js.all([js.agent("a"), js.agent("b")])))
        await engine.heard.wait_for("agent-start")
        await runs.pause(run_id)
        await until(lambda: not commands_of(runs.store, run_id))
        finish.set()
        await when(runs, run_id, "suspended")
        await runs.stop_child(run_id, 2)
        with refused("INVALID_ARGUMENT", "budget"):
            await engine.resume(run_id, budget=-1)
        assert (await runs.get(run_id)).paused
        await runs.unpause(run_id)
        assert ((await runs.wait(run_id)).value, asked(engine)) == (["first", None], ["a"])


async def test_a_call_that_had_no_room_has_none_after_a_wake_either(tmp_path):
    async def crowded(js):
        kept, crowded_out = js.agent("a" * 600), js.agent("b" * 600)
        try:
            outcome = await crowded_out
        except WorkflowError as error:
            outcome = error.code
        return [len(await kept), await js.ask(outcome)]

    async with service(tmp_path, max_queued_bytes=1000) as engine:
        run_id = await submit(runs := engine.runs(), script(crowded))
        await runs.answer(run_id, (await when(runs, run_id, "suspended")).questions[0].id, "fine")
        assert ((await runs.wait(run_id)).value, len(asked(engine))) == ([600, "fine"], 1)


async def test_a_run_that_ends_as_it_wakes_keeps_its_totals(tmp_path):
    async def asks_last(js):
        return [await js.agent("a"), await js.agent("fail"), await js.ask("Well?")]

    async with service(tmp_path, {"fail": AgentFailed()}, run_timeout_ms=3_600_000) as engine:
        await when(runs := engine.runs(), run_id := await submit(runs, script(asks_last)), "suspended")
        meddle(runs.store, "UPDATE attempts SET started_at = 1")
        meddle(runs.store, "UPDATE runs SET due_at = 1")
        result = await runs.wait(run_id)
    assert (result.error_code, result.agents_started, result.agents_ran, len(result.failures)) == ("TIMEOUT", 2, 2, 1)


async def test_a_stopped_childs_approval_is_no_longer_asked_for(tmp_path):
    text = script(lambda js: js.all([js.agent("a"), js.agent("b")]))
    async with service(tmp_path, {"a": lambda request: request.approve("t", {}, "1"), "b": never}) as engine:
        run_id = await submit(runs := engine.runs(), text)
        await engine.heard.wait_for("question")
        await runs.stop_child(run_id, 1)
        await until(lambda: not runs.store.get(run_id).questions)
        await runs.cancel(run_id)
        await story(runs, run_id)


async def test_a_run_that_waits_for_a_sandbox_to_wake_in_can_be_cancelled(tmp_path):
    async with service(tmp_path, {"a": never}, max_concurrent_runs=1) as engine:
        run = await engine.start(script(lambda js: js.all([js.ask("Well?")])), meta=META)
        record = await when(runs := engine.runs(), run.id, "suspended")
        async with await engine.start(ONE, meta=META):
            await runs.answer(run.id, record.questions[0].id, "yes")
            await when(runs, run.id, "running")
            await run.dispose()
    assert (await runs.get(run.id)).status == "cancelled"


async def test_a_tenants_run_is_not_run_on_the_hosts_settings_nor_held_up_by_anothers_look_up(tmp_path, caplog):
    async def scopes(name):
        return await never(None) if name == "slow" else Scope({"own": echo})

    run_id = await submit(Engine({}, store=tmp_path, scopes=scopes).runs("acme"), ONE)
    async with service(tmp_path) as plain:
        await until(lambda: "needs Engine(scopes=...)" in caplog.text)
    await submit(Runs(tmp_path, scope="slow"), ONE)
    meddle(plain.store, f"UPDATE runs SET due_at = {time.time()} WHERE id = '{run_id}'")
    async with service(tmp_path, scopes=scopes) as engine:
        assert ((await engine.runs().wait(run_id)).value, asked(plain), asked(engine)) == (["a"], [], [])


async def test_a_run_sleeps_for_a_month_by_the_clock_that_it_is_given(tmp_path):
    month, skipped = 30 * 86400, []
    async with service(tmp_path, clock=Clock(now=lambda: time.time() + sum(skipped))) as engine:
        runs = engine.runs()
        run_id = await submit(runs, script(lambda js: js.all([js.sleep(month * 1000)])))
        asleep = await when(runs, run_id, "suspended")
        assert asleep.wakes_at == pytest.approx(asleep.started_at + month, abs=600)
        skipped.append(month)
        assert (await runs.wait(run_id)).stop_reason == "completed"
