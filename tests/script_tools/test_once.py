"""A tool that has finished is not called again, whatever happens to its run."""

import asyncio
import itertools
import logging
import os
import queue
import threading

import pytest

from flowcage import (
    AgentFailed,
    AgentReply,
    BubblewrapWorkspace,
    Engine,
    ProcessSandbox,
    ScriptTool,
    WorkflowError,
    current_request,
)
from tests.support.engines import until
from tests.support.repositories import make_repository
from tests.support.script_tools import CAUGHT, OPTIONS, finished, open_question, resumed


class Desk:
    """Its tool notes each call, and then waits until the desk `is_open`."""

    def __init__(self):
        self.calls, self.entered, self.is_open = [], asyncio.Event(), asyncio.Event()
        self.is_open.set()

    async def file(self, title: str = "") -> int:
        self.calls.append(current_request().tool_call_key)
        self.entered.set()
        await self.is_open.wait()
        return len(self.calls)


@pytest.fixture
def desk():
    return Desk()


async def test_an_unknown_tool_loses_nothing_and_only_redo_by_number_repeats(engine_with, desk):
    script = "return [await agent('a'), await tools.file({ title: 'a' }), await tools.flie({ title: 'b' })]"
    async with engine_with(desk.file) as engine:
        run_id, failed = await finished(engine, script)
        assert failed.error_code == "INVALID_ARGUMENT"
        assert "did you mean file?" in failed.error
        mended = await resumed(engine, run_id, script=script.replace("flie", "file"))
        assert (mended.value, mended.agents_reused, mended.tools_reused, mended.tools_ran) == (["a", 1, 2], 1, 1, 1)
        assert (await resumed(engine, run_id, redo="all")).value == ["a", 1, 2]
        assert (await resumed(engine, run_id, redo=[2])).value == ["a", 3, 2]
    assert desk.calls[0] == desk.calls[2] != desk.calls[1]
    async with engine_with() as engine:
        assert (await resumed(engine, run_id)).value == ["a", 3, 2]


async def test_the_order_of_its_arguments_makes_no_new_call(engine_with):
    rows = []

    def add_row(sheet: str, row: dict[str, int]) -> int:
        rows.append(list(row))
        return len(rows)

    async with engine_with(add_row) as engine:
        run_id, _ = await finished(engine, "return tools.add_row({ sheet: 's', row: { z: 1, a: 2 } })")
        await resumed(engine, run_id, script="return tools.add_row({ row: { z: 1, a: 2 }, sheet: 's' })")
    assert rows == [["z", "a"]]


EACH_ITEM = (
    "const item = async (name) => (await agent(name)) && (name == 'a' || await agent(name + 2)) && tools.ticket()\n"
)


@pytest.mark.parametrize(
    "loop",
    ["parallel([...'abc'].map(name => () => item(name)))", "[await item('a'), await item('b'), await item('c')]"],
)
async def test_an_item_that_had_failed_takes_no_other_items_result(tmp_path, loop):
    numbers, failing = itertools.count(1), {"a"}

    def ticket() -> int:
        return next(numbers)

    async def child(request):
        if request.prompt in failing:
            raise AgentFailed("down")
        return AgentReply(text="fine")

    async with Engine(
        {"p": child}, sandbox=ProcessSandbox(warm=0), store=tmp_path / "runs.db", tools=[ticket]
    ) as engine:
        run_id, first = await finished(engine, f"{EACH_ITEM}return {loop}")
        assert (await resumed(engine, run_id)).value == first.value
        failing.clear()
        for _ in range(2):
            assert (await resumed(engine, run_id)).value == [3, *first.value[1:]]


async def test_an_item_that_an_edit_adds_takes_no_other_items_result(engine_with, desk):
    script = "return parallel(args.map(name => async () => (name == 'new' || await agent(name)) && tools.file()))"
    async with engine_with(desk.file) as engine:
        run_id, _ = await finished(engine, script.replace("args", "['old']"))
        assert (await resumed(engine, run_id, script=script.replace("args", "['old', 'new']"))).value == [1, 2]


async def test_a_call_that_follows_another_answer_after_an_edit_is_not_repeated(engine_with, desk):
    script = "return [await agent(args), await tools.file({ title: args }), await tools.file(), await tools.file()]"
    async with engine_with(desk.file) as engine:
        run_id, _ = await finished(engine, script.replace("args", "'a'"))
        edited = await resumed(engine, run_id, script=script.replace("args", "'b'"))
    assert edited.value == ["b", 4, 2, 3]
    assert any("no longer makes a tool's call, call 2 of attempt 1" in warning for warning in edited.warnings)


async def test_a_plain_tool_that_goes_on_after_its_timeout_still_has_its_key(engine_with):
    may_go_on, keys = threading.Event(), queue.Queue()

    def slow() -> None:
        may_go_on.wait()
        keys.put(current_request().tool_call_key)

    async with engine_with(ScriptTool(slow, timeout_seconds=0.01)) as engine:
        assert "timeout_seconds" in (await engine.run("await tools.slow()", **OPTIONS)).error
    may_go_on.set()
    assert "tool-" in keys.get(timeout=30)


async def test_a_tool_that_raised_is_tried_again_with_the_same_key_and_approval(engine_with):
    keys = []

    def flaky() -> str:
        keys.append(current_request().tool_call_key)
        if len(keys) == 1:
            raise ConnectionError("down")
        return "up"

    async with engine_with(ScriptTool(flaky, approve=True)) as engine:
        async with await engine.start("return tools.flaky()", **OPTIONS) as run:
            await engine.runs().answer(run.id, (await open_question(engine, run.id)).id, True)
            assert "ConnectionError: down" in (await run.result()).error
        assert (await resumed(engine, run.id)).value == "up"
    assert keys == [keys[0]] * 2


@pytest.mark.parametrize(
    ("result", "code", "fault"),
    [
        ("x" * 5000, "SIZE_LIMIT", "over the limit max_value_bytes"),
        (object(), "AGENT_RESULT", "Unable to serialize"),
        (float("nan"), "AGENT_RESULT", "is nan"),
        (2**60, "AGENT_RESULT", "which JavaScript rounds"),
    ],
    ids=["long", "object", "nan", "rounded"],
)
async def test_a_result_that_the_script_cannot_have_does_not_repeat_the_call(engine_with, result, code, fault):
    results = [result, "fine"]

    def give():
        return results.pop(0)

    async with engine_with(give, limits={"max_value_bytes": 1000}) as engine:
        run_id, first = await finished(engine, "return tools.give()")
        for ending in first, await resumed(engine, run_id):
            assert ending.error_code == code
            assert "it has run" in ending.error
            assert fault in ending.error
        assert (await resumed(engine, run_id, redo=[1])).value == "fine"


async def test_the_call_is_on_the_disk_before_the_tool_runs_and_its_result_before_the_next_step(
    engine_with, monkeypatch
):
    story, fsync = [], os.fsync
    monkeypatch.setattr(os, "fsync", lambda descriptor: (fsync(descriptor), story.append("flushed")))

    def step():
        story.append("ran")

    async with engine_with(step) as engine:
        engine.subscribe(lambda event: story.append(event.type))
        await finished(engine, "await tools.step(); log('next')")
    start, ran, following = map(story.index, ("workflow/agent-start", "ran", "workflow/log"))
    assert "flushed" in story[start:ran]
    assert "flushed" in story[ran:following]


@pytest.mark.usefixtures("each_backend")
async def test_an_approval_outlasts_the_engine_and_only_a_worker_with_the_tool_goes_on(engine_with, desk, caplog):
    held = ScriptTool(desk.file, approve=True)
    async with engine_with(held) as engine:
        run = await engine.start("return tools.file({ title: 'a' })", **OPTIONS)
        question = await open_question(engine, run.id)
        await run.leave()
    assert (question.text, question.arguments) == ("May the script call the tool file?", {"title": "a"})
    assert desk.calls == []

    async with engine_with() as lacking, lacking.work():
        with caplog.at_level(logging.WARNING, "flowcage"):
            await lacking.runs().answer(run.id, question.id, "yes")
            await until(lambda: "the run began with the tools file" in caplog.text)
        with pytest.raises(WorkflowError, match="began with the tools file"):
            await lacking.adopt(run.id)
    async with engine_with(held) as worker, worker.work():
        assert (await worker.runs().wait(run.id)).value == 1


async def test_a_refusal_throws_and_stands_until_the_call_is_redone(engine_with, desk):
    refused = "AGENT_RESULT: tools.file() failed: a person refused the call (only --redo 1 asks again): not today"
    async with engine_with(ScriptTool(desk.file, approve=True)) as engine:
        async with await engine.start(f"{CAUGHT}return caught(tools.file())", **OPTIONS) as run:
            await engine.runs().answer(run.id, (await open_question(engine, run.id)).id, "no: not today")
            assert (await run.result()).value == refused
        assert (await resumed(engine, run.id)).value == refused
    async with engine_with(desk.file) as engine:
        assert (await resumed(engine, run.id)).value == refused
    assert desk.calls == []
    async with engine_with(ScriptTool(desk.file, approve=True)) as engine:
        for count in 1, 2:
            async with await engine.resume(run.id, redo=[1]) as again:
                await engine.runs().answer(run.id, (await open_question(engine, run.id)).id, True)
                assert (await again.result()).value == count


async def test_without_a_store_a_tool_that_needs_approval_is_not_called(engine_with, desk):
    async with engine_with(ScriptTool(desk.file, approve=True), store=None) as engine:
        result = await engine.run("return tools.file()", **OPTIONS)
    assert "needs a person's approval" in result.error
    assert desk.calls == []


async def test_a_tool_that_is_running_when_the_run_stops_may_finish(engine_with, desk):
    desk.is_open.clear()
    async with engine_with(desk.file) as engine:
        async with await engine.start("return tools.file()", **OPTIONS) as run:
            await desk.entered.wait()
            run.cancel()
            desk.is_open.set()
            cancelled = await run.result()
        assert cancelled.warnings == ("tools.file() had begun when the run stopped, and was left to finish",)
        assert (await resumed(engine, run.id)).value == 1
    assert len(desk.calls) == 1


async def test_a_tool_that_outlasts_the_grace_is_called_again_with_a_warning(engine_with, desk):
    desk.is_open.clear()
    impatient = engine_with(desk.file, limits={"dispose_grace_ms": 200})
    async with impatient, await impatient.start("return tools.file()", **OPTIONS) as run:
        await desk.entered.wait()
        run.cancel()
        assert "was cut off" in (await run.result()).warnings[0]
    desk.is_open.set()
    async with engine_with(desk.file) as engine:
        assert "called again with the same key" in (await resumed(engine, run.id)).warnings[0]
    assert desk.calls == [desk.calls[0]] * 2


async def test_a_person_can_stop_a_tool_that_hangs(engine_with, desk):
    desk.is_open.clear()
    async with engine_with(desk.file) as engine, await engine.start("return [await tools.file()]", **OPTIONS) as run:
        await desk.entered.wait()
        await engine.runs().stop_child(run.id, 1)
        result = await run.result()
    assert (result.value, result.warnings) == ([None], ())


@pytest.mark.parametrize("drain_seconds", [25, 0])
async def test_a_drain_lets_a_tool_finish_and_starts_no_other(engine_with, desk, drain_seconds):
    desk.is_open.clear()
    async with engine_with(desk.file) as engine, engine.work(drain_seconds=drain_seconds):
        run = await engine.runs().submit("return [await tools.file(), await tools.file()]", **OPTIONS)
        await desk.entered.wait()
        [live] = engine._starter.runs

        async def open_once_drained():
            await until(lambda: live._slots.is_draining and (drain_seconds or live.state.name == "SUSPENDING"))
            desk.is_open.set()

        opening = asyncio.create_task(open_once_drained())
    await opening
    assert len(desk.calls) == 1
    async with engine_with(desk.file) as engine, engine.work():
        result = await engine.runs().wait(run.id)
    assert (result.value, result.warnings) == ([1, 2], ())


async def test_a_run_that_starts_over_on_a_new_disk_waits_for_its_tool_beyond_the_grace(engine_with, desk):
    desk.is_open.clear()
    engine = engine_with(desk.file, limits={"dispose_grace_ms": 0})
    async with engine, await engine.start("return tools.file()", **OPTIONS) as run:
        await desk.entered.wait()
        [live] = engine._starter.runs
        live._start_over()
        await until(live._session.removed.done)
        desk.is_open.set()
        assert (await run.result()).value == 1


@pytest.mark.slow
async def test_changed_files_rerun_a_command_but_not_the_tool_after_it(engine_with, desk, tmp_path):
    project = make_repository(tmp_path / "project", {"a.txt": "a"})
    script = "await sh('echo 1 > b.txt'); return [(await sh('cat b.txt')).stdout, await tools.file()]"
    async with engine_with(desk.file, workspace=BubblewrapWorkspace(project)) as engine:
        run_id, first = await finished(engine, script)
        edited = await resumed(engine, run_id, script=script.replace("echo 1", "echo 2"))
    assert (first.value, edited.value) == (["1\n", 1], ["2\n", 1])
