"""Which calls a resume pays for."""

import pytest

from flowcage import AgentFailed, AgentReply, Limits, WorkflowError
from tests.support.bench import META, Bench, refused
from tests.support.engines import never

THREE = "return [await agent('a'), await agent('b'), await agent('c')]"


async def test_a_finished_run_resumes_for_free(bench):
    first = await bench.run(THREE)
    again = await bench.resume()
    assert again.value == first.value == ["a#1", "b#2", "c#3"]
    assert bench.asked == []
    assert (first.agents_started, first.agents_ran, first.agents_reused, first.usage.output_tokens) == (3, 3, 0, 30)
    assert (again.agents_started, again.agents_ran, again.agents_reused, again.usage.output_tokens) == (3, 0, 3, 0)
    assert [event.label for event in bench.attempt.of("agent-end", reused=True, outcome="completed")] == ["a", "b", "c"]


async def test_the_beginning_of_the_id_is_enough_for_another_engine(bench, tmp_path):
    first = await bench.run("return [args, await agent('a')]", args={"n": [1, None]})
    async with Bench(tmp_path) as other:
        other.id = bench.id[:6]
        assert (await other.resume()).value == first.value
        assert other.attempt.of("start")[0].run.model_dump(exclude_defaults=True) == {"id": bench.id, "meta": META}


async def test_calls_are_found_in_any_order(bench):
    await bench.run(THREE)
    result = await bench.resume(
        script="return [await agent('c'), ...await parallel(['b', 'a'].map(p => () => agent(p)))]"
    )
    assert (result.value, bench.asked) == (["c#3", "b#2", "a#1"], [])


async def test_identical_calls_each_keep_their_own_reply(bench):
    script = "return await parallel(Array.from({length: args}, () => () => agent('vote')))"
    first = await bench.run(script, args=3)
    more = await bench.resume(args=5)
    assert more.value == [*first.value, "vote#4", "vote#5"]
    assert len(set(more.value)) == 5
    assert (await bench.resume(args=2)).value == first.value[:2]
    assert (await bench.resume(args=5)).value == more.value


async def test_of_identical_calls_only_the_failed_one_runs(bench):
    script = "return await parallel([1, 2, 3].map(() => () => agent('vote')))"
    assert (await bench.run(script, {"vote": ["yes", AgentFailed(), "no"]})).value == ["yes", None, "no"]
    assert (await bench.resume()).value == ["yes", "vote#1", "no"]


@pytest.mark.parametrize("failure", [AgentFailed("no"), RuntimeError("broken")])
async def test_a_failed_call_runs_again(bench, failure):
    script = "return [await agent('a'), await agent('b').catch(() => null), await agent('c')]"
    assert (await bench.run(script, {"b": failure})).value == ["a#1", None, "c#2"]
    result = await bench.resume()
    assert (result.value, result.failures, bench.asked) == (["a#1", "b#3", "c#2"], (), ["b"])


async def test_an_unfinished_call_runs_again(bench):
    async with await bench.start(THREE, {"b": never}):
        await bench.attempt.wait_for("agent-start", label="b")
    assert (await bench.resume()).value == ["a#1", "b#2", "c#3"]


async def test_only_what_affects_the_reply_counts_as_a_change(bench):
    script = "return await parallel(args.map(options => () => agent('a', options)))"
    await bench.run(script, args=[{"model": "m", "effort": "low", "label": "old", "phase": "Old"}])
    same = {"effort": "low", "model": "m", "label": "new", "phase": "New"}
    changes = {"model": "n", "effort": "high", "provider": "p", "agentType": "t", "isolation": "worktree"}
    changes["schema"] = {"type": "object"}
    result = await bench.resume(args=[*({**same, name: value} for name, value in changes.items()), same])
    assert (result.agents_ran, result.value[-1]) == (len(changes), "a#1")
    assert [(event.label, event.phase) for event in bench.attempt.of("agent-end", reused=True)] == [("new", "New")]


async def test_an_edit_reruns_what_it_changes_and_is_kept(bench):
    script = "const a = await agent('a'); return [await agent('b ' + a), await agent('c')]"
    await bench.run(script)
    edited = await bench.resume(script=script.replace("'a'", "'A'"))
    assert (edited.value, bench.asked) == (["b A#4#5", "c#3"], ["A", "b A#4"])
    assert ((await bench.resume()).value, bench.asked) == (edited.value, [])
    assert ((await bench.resume(script=script)).value, bench.asked) == (["b a#1#2", "c#3"], [])


async def test_a_script_that_threw_is_mended_without_paying_again(bench):
    assert (await bench.run("return (await agent('a')).nope()")).stop_reason == "error"
    assert ((await bench.resume(script="return await agent('a')")).value, bench.asked) == ("a#1", [])


async def test_a_run_stopped_by_its_cap_finishes_with_a_higher_one(bench):
    assert (await bench.run(THREE, max_total_agents=2)).error_code == "AGENT_CAP"
    assert ((await bench.resume()).error_code, bench.asked) == ("AGENT_CAP", [])
    assert ((await bench.resume(max_total_agents=3)).value, bench.asked) == (["a#1", "b#2", "c#3"], ["c"])


async def test_a_run_stopped_by_its_budget_finishes_with_a_higher_one(bench):
    assert ((await bench.run(THREE, budget=10)).error_code, bench.asked) == ("BUDGET_EXCEEDED", ["a"])
    assert ((await bench.resume(budget=30)).value, bench.asked) == (["a#1", "b#2", "c#3"], ["b", "c"])


async def test_reused_calls_are_given_although_the_budget_is_spent(bench):
    await bench.run(THREE + ".concat(budget.spent())", budget=100)
    assert (await bench.resume(budget=1)).value == ["a#1", "b#2", "c#3", 30]


async def test_a_run_stopped_by_a_quota_finishes_over_several_resumes(tmp_path):
    script = "return await parallel(Array.from({length: 10}, (_, n) => () => agent('p' + n)))"
    async with Bench(tmp_path, limits=Limits(max_concurrent_agents=1)) as bench:

        def three_a_day(request):
            return bench.reply(request) if len(bench.asked) <= 3 else WorkflowError("QUOTA_EXHAUSTED", "used up")

        results = [await bench.run(script, {"p": three_a_day})]
        results += [await bench.resume({"p": three_a_day}) for _ in range(3)]
    assert [result.error_code for result in results] == [*["QUOTA_EXHAUSTED"] * 3, None]
    assert [result.agents_reused for result in results] == [0, 3, 6, 9]
    assert results[-1].value == [f"p{n}#{n + 1}" for n in range(10)]
    assert bench.store.get(bench.id).attempt == 4


async def test_lone_surrogates_and_nuls_come_back_as_they_were(bench):
    odd = "\0a\ud800b😀"
    script = f"""/* {odd} */ phase(args); log(args)
        const replies = [await agent('text' + args, {{label: args, model: args}}), await agent('fail' + args)]
        return [args, ...replies, await agent('object', {{schema: {{type: 'object', description: '\\0'}}}})]"""
    replies = {
        "text": AgentReply.model_construct(text=odd),
        "fail": AgentFailed(odd, raw_text=odd),
        "object": {"z": "\0😀", "a": 1},
    }
    first = await bench.run(script, replies, args=odd, filename=odd, meta={"name": "a\0", "description": "\0"})
    again = await bench.resume(replies)
    assert again.value == first.value == [odd, odd, None, {"z": "\0😀", "a": 1}]
    assert list(again.value[3]) == ["z", "a"]
    assert bench.asked == ["fail\0a\ufffdb😀"]
    assert "text\0a\ufffdb😀" in [call.prompt for _, call in bench.store.calls(bench.id)]
    assert [stored.event for stored in bench.store.events(bench.id)] == bench.heard.events


async def test_long_replies_are_reused(bench):
    script = "return (await parallel([1, 2, 3, 4].map(n => () => agent('p' + n)))).map(text => text.length)"
    await bench.run(script, {"p": "é" * 600_000})
    assert ((await bench.resume()).value, bench.asked) == ([600_000] * 4, [])


async def test_redo_runs_a_call_again_with_those_that_depend_on_its_reply(bench):
    script = "const a = await agent('a'); return [await agent('b ' + a), await agent('c')]"
    await bench.run(script)
    result = await bench.resume(redo=[1])
    assert (result.value, bench.asked) == (["b a#4#5", "c#3"], ["a", "b a#4"])
    reasons = [event.reason for event in bench.attempt.of("agent-start")]
    assert sorted(reasons, key=str) == ["--redo named it", None, "no earlier attempt made this call"]
    assert ((await bench.resume()).value, bench.asked) == (result.value, [])


@pytest.mark.parametrize(("redo", "left"), [([2], ["b"]), ("all", ["b", "c"])])
async def test_a_reply_that_redo_gave_up_does_not_come_back(bench, redo, left):
    await bench.run(THREE)
    async with await bench.restart({"b": never}, redo=redo):
        await bench.attempt.wait_for("agent-start", label="b")
    await bench.resume(keep_failures=True)
    assert bench.asked == left


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"redo": [4]}, "has no child 4"),
        ({"redo": 3}, "a list of calls' numbers"),
        ({"redo": "3"}, "a list of calls' numbers"),
        ({"redo": [True]}, "a list of calls' numbers"),
        ({"redo": "all", "keep_replies": True}, "choose one"),
        ({"reuse": "last"}, "reuse starts a new run"),
    ],
)
async def test_a_choice_that_makes_no_sense_changes_nothing(bench, options, said):
    await bench.run(THREE)
    with refused("INVALID_ARGUMENT", said):
        await bench.resume(**options)
    assert (bench.store.get(bench.id).attempt, (await bench.resume()).agents_reused) == (1, 3)
