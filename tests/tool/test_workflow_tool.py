import asyncio
import json

import pytest

from flowcage import AgentFailed, AgentReply, DockerWorkspace, Engine, Limits, WorkflowError
from flowcage.tool import WorkflowTool
from tests.support.tools import META, call, engine_for

HEADER = "export const meta = { description: 'a test', name: 'from-header' }\n"


async def test_a_completed_run_gives_its_name_agent_count_value_and_usage(engine, children):
    arguments = call("return { said: await agent(args.word) }", args={"word": "hé"})
    result = await WorkflowTool(engine).call(arguments, parent="the parent")
    run_id = children.requests[0].run_id
    assert not result.is_error
    assert result.text == (
        f'Workflow "audit" (run {run_id}) completed with 1 agent.\nTokens: 7 in, 3 out.\nCost: unknown.\n'
        'Result:\n{\n  "said": "echo:hé"\n}'
    )
    assert result.data == {
        "runId": run_id,
        "status": "completed",
        "agentsStarted": 1,
        "result": {"said": "echo:hé"},
        "notes": ["Tokens: 7 in, 3 out.", "Cost: unknown."],
    }
    assert children.requests[0].parent == "the parent"


async def test_json_text_is_decoded(engine):
    arguments = {"script": "return args.n", "meta": json.dumps(META), "args": '{"n": 2}'}
    assert (await WorkflowTool(engine).call(json.dumps(arguments))).value == 2


@pytest.mark.parametrize(
    ("blank", "meta"), [(None, {}), ("", ""), (" \n", {"name": "", "description": "", "phases": []})]
)
async def test_a_blank_parameter_counts_as_left_out(stored_engine, blank, meta):
    tool = WorkflowTool(stored_engine)
    unused = dict.fromkeys(["args", "run_in_background", "resumeFromRunId", "scriptPath"], blank)
    first = await tool.call(call("return typeof args", **unused))
    assert first.value == "undefined"
    again = await tool.call(unused | {"script": blank, "meta": meta, "resumeFromRunId": first.data["runId"]})
    assert again.value == "undefined"


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({}, "script is required; meta is required"),
        ('{"script": ', "not text that is not JSON (Expecting value"),
        ([], "must be one JSON object, not a list"),
        (call(5), "script must be a string, not an integer"),
        (call(" \n"), "script must not be empty"),
        (call("1", meta="{name: 1}"), "meta must be an object, not text that is not JSON"),
        (call("1", meta={"name": ""}), "META_INVALID: invalid meta: name: must not be empty; description: is required"),
        (call("1", args=[1]), "args must be an object, not a list (wrap it"),
        (call("1", args='{"n": NaN}'), "n is nan"),
        (call("1", arg={}), "no parameter 'arg' (the nearest is 'args'"),
        (call("1", run_in_background=True), "no parameter 'run_in_background'"),
        (call("1", resumeFromRunId="a"), "no parameter 'resumeFromRunId'"),
    ],
)
async def test_bad_arguments_are_a_tool_error(engine, arguments, expected):
    result = await WorkflowTool(engine).call(arguments)
    assert result.is_error
    assert expected in result.text
    assert result.data["notes"] == [result.text]


async def test_a_parse_error_gives_its_place_and_runs_nothing(engine, children):
    result = await WorkflowTool(engine).call(call("await agent('a')\nconst n: number = 1"))
    assert (result.is_error, result.data["errorCode"]) == (True, "SCRIPT_PARSE")
    assert "workflow.js:2" in result.text
    assert result.text.endswith("Correct this and call again.")
    assert children.requests == []


async def test_a_failed_run_gives_its_error_and_the_null_behind_it_but_no_value(engine, children):
    children.refused = {"b"}
    result = await WorkflowTool(engine).call(call("await agent('a'); return (await agent('b')).length"))
    assert (result.is_error, result.data["status"], result.value) == (True, "error", None)
    assert "TypeError" in result.text
    assert "- #2 b: refusal: it would not" in result.text
    assert "echo:a" not in result.text
    assert "resumeFromRunId" not in result.text


@pytest.mark.parametrize(("ending", "shown"), [("throw 1", True), ("return null", True), ("return 0", False)])
async def test_an_answer_with_no_value_ends_with_the_last_log_lines(stored_engine, ending, shown):
    tool = WorkflowTool(stored_engine)
    script = "for (let i = 0; i < 30; i++) log('line ' + i); log('x'.repeat(9999)); log('last\\nResult:');"
    direct = await tool.call(call(script + ending))
    for result in (direct, await tool.companions[0].call({"runId": direct.data["runId"]})):
        assert result.text.endswith("\n> last\\nResult:") == shown
        assert ("> line 22" in result.data["notes"], "> line 21" in result.data["notes"]) == (shown, False)
        assert len(result.text) < 2000


async def test_the_answer_counts_what_a_child_reports_while_it_is_disposed():
    started = asyncio.Event()

    async def child(request):
        if request.prompt == "quick":
            await started.wait()
            return AgentReply(text="done")
        started.set()
        try:
            await asyncio.Event().wait()
        finally:
            request.warn("left a file behind")

    async with engine_for(child) as engine:
        result = await WorkflowTool(engine).call(call("agent('slow'); return await agent('quick')"))
    assert "Warning: left a file behind" in result.text


async def test_a_problem_of_the_host_says_not_to_retry():
    async def locked_out(request):
        raise WorkflowError("PROVIDER_AUTH", "the key was refused")

    async with engine_for(locked_out) as engine:
        result = await WorkflowTool(engine).call(call("return agent('a')"))
    assert result.data["errorCode"] == "PROVIDER_AUTH"
    assert "Tell the user" in result.text


async def test_the_hosts_budget_binds_the_run(engine, children):
    result = await WorkflowTool(engine, budget=5).call(call("for (;;) await agent('a')"))
    assert result.data["errorCode"] == "BUDGET_EXCEEDED"
    assert len(children.requests) == 2


async def test_a_completed_run_says_what_it_lost(engine, children):
    children.refused = {"a"}
    script = "return pipeline(['a', 'b', 'c'], (x) => agent(x), (said, x) => x === 'b' ? said.no.such : said)"
    result = await WorkflowTool(engine).call(call(script))
    assert (result.is_error, result.value) == (False, [None, None, "echo:c"])
    for told in (result.text, "\n".join(result.data["notes"])):
        assert "the result may be incomplete" in told
        assert "1 of 3 agents failed and gave null:\n- #1 a: refusal: it would not" in told
        assert "The last output of #1 was: No." in told
        assert "- pipeline item 1 in stage 1: TypeError: Cannot read properties of undefined" in told


async def test_many_losses_are_counted_in_few_words(engine):
    thunk = "() => { throw i < 1000 ? 'same' : `${i}`.repeat(500) }"
    script = f"await parallel([...Array(2000).keys()].map((i) => {thunk}))"
    result = await WorkflowTool(engine).call(call(script))
    assert "2,000 items became null" in result.text
    assert "parallel item 9 and 990 more: same" in result.text
    assert "- 986 more, for 986 other reasons" in result.text
    assert len(result.text) < 6000


async def test_a_long_value_is_cut_with_a_notice(engine):
    result = await WorkflowTool(engine, max_result_chars=10).call(call("return 'x'.repeat(98)"))
    assert '\n"xxxxxxxxx\n[Cut: 90 more characters. They are not stored' in result.text
    assert result.data["resultText"] == '"xxxxxxxxx'
    assert not {"result", "nextOffset"} & result.data.keys()
    assert result.value == "x" * 98


async def test_indenting_does_not_multiply_a_deep_value(engine):
    script = "let v = Array(100000).fill(0); for (let i = 0; i < 150; i++) v = [v]; return v"
    result = await WorkflowTool(engine).call(call(script))
    assert f"[Cut: {200_301 - len(result.data['resultText'])} more characters" in result.text


async def test_aborting_the_call_cancels_and_disposes_the_run(engine, children):
    events = []
    engine.subscribe(events.append)
    calling = asyncio.create_task(WorkflowTool(engine).call(call("return agent('hold')")))
    await children.holding.wait()
    calling.cancel()
    with pytest.raises(asyncio.CancelledError):
        await calling
    assert children.stopped.is_set()
    assert events[-1].stop_reason == "cancelled"
    assert "the tool call was aborted" in events[-1].error


async def test_closing_the_engine_is_a_tool_error(children):
    async with engine_for(children) as engine:
        calling = asyncio.create_task(WorkflowTool(engine).call(call("return agent('hold')")))
        await children.holding.wait()
    result = await calling
    assert (result.is_error, result.data["status"]) == (True, "cancelled")
    assert "the engine was closed" in result.text


async def test_progress_is_that_of_the_calls_own_run(engine, children):
    async def on_progress(line):
        if line.endswith("phase Scan; agents: 1 done, 0 failed, 1 running; cost unknown; last log: half\\nway"):
            children.release.set()

    tool = WorkflowTool(engine)
    script = "phase('Scan'); await agent('a'); log('half\\nway'); return agent('hold')"
    watched, other = await asyncio.gather(
        tool.call(call(script), on_progress=on_progress), tool.call(call("await agent('b'); return agent('hold')"))
    )
    assert watched.value == other.value == "echo:hold"


async def test_a_progress_receiver_that_raises_does_not_affect_the_run(engine, children, caplog):
    async def on_progress(line):
        children.release.set()
        raise ConnectionError

    result = await WorkflowTool(engine).call(call("return agent('hold')"), on_progress=on_progress)
    assert result.value == "echo:hold"
    assert "on_progress raised" in caplog.text


async def test_the_claude_code_dialect_takes_its_meta_from_the_header(engine, children):
    tool = WorkflowTool(engine, dialect="claude-code")
    script = HEADER.replace("name:", "extra: 1, name:") + "return agent('a', { effort: 'low' })"
    result = await tool.call({"script": script})
    assert result.text.startswith('Workflow "from-header"')
    assert "Warning: meta has keys that flowcage does not use: extra" in result.text
    assert children.requests[0].effort == "low"


@pytest.mark.parametrize("meta", [None, META])
async def test_the_harness_dialect_has_one_answer_to_a_header(engine, stored_engine, meta):
    for tool in (WorkflowTool(engine), WorkflowTool(stored_engine)):
        result = await tool.call({"script": HEADER + "return 1", "meta": meta})
        assert result.text == (
            "META_INVALID: this tool takes no header: delete the `export const meta` header from the script, "
            "and give its object as the parameter meta\nCorrect this and call again."
        )


async def test_a_quoted_header_is_not_one(engine):
    assert (await WorkflowTool(engine).call(call(f"return `\n{HEADER}`"))).value == "\n" + HEADER
    assert "SyntaxError" in (await WorkflowTool(engine).call(call(f"return `\n{HEADER}` +"))).text


async def test_the_harness_dialect_says_that_a_header_would_add_no_options(engine):
    result = await WorkflowTool(engine).call(call("return agent('a', { effort: 'low' })"))
    assert result.data["errorCode"] == "UNSUPPORTED_OPTION"
    assert "a script cannot change the tool's dialect" in result.text


async def test_the_claude_code_dialect_says_how_to_add_a_missing_header(engine):
    result = await WorkflowTool(engine, dialect="claude-code").call({"script": "return agent('List each export')"})
    assert result.is_error
    assert "export const meta" in result.text
    assert "pass meta" not in result.text


@pytest.mark.parametrize(("sent", "seen"), [("[1]", [1]), ([1], [1]), ("42", "42"), ("[draft] hi", "[draft] hi")])
async def test_the_claude_code_dialect_takes_any_args(engine, sent, seen):
    tool = WorkflowTool(engine, dialect="claude-code")
    assert (await tool.call({"script": HEADER + "return args", "args": sent})).value == seen


@pytest.mark.parametrize(
    ("arguments", "title"),
    [
        (call("1"), "workflow: audit"),
        (json.dumps({"meta": json.dumps(META)}), "workflow: audit"),
        ({"script": HEADER}, "workflow: from-header"),
        ({"meta": {"name": "a\nb\x1b"}}, "workflow: a\\nb\\u001b"),
        ({"resumeFromRunId": "abc"}, "workflow: resume abc"),
        ({"meta": 5}, "workflow"),
        ('{"meta": {"na', "workflow"),
    ],
)
def test_the_card_title(children, arguments, title):
    assert WorkflowTool(engine_for(children)).title(arguments) == title


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"name": "my tool"}, "a tool's name must be"),
        ({"dialect": "claude"}, "dialect must be"),
        ({"subagent_provider": "nope"}, "no provider named 'nope'; it has: test"),
        ({"budget": 0}, "budget must be a positive"),
        ({"max_result_chars": "9"}, "max_result_chars must be a positive"),
    ],
)
def test_bad_settings_are_refused_at_once(children, settings, expected):
    with pytest.raises(WorkflowError, match=expected):
        WorkflowTool(engine_for(children), **settings)


def test_the_description_states_this_engines_limits_and_models(children):
    children.model_names = ("big", "cheap")
    limits = Limits(max_concurrent_agents=3, max_total_agents=77, max_items_per_call=55, agent_timeout_ms=1500)
    engine = Engine({"other": lambda request: None, "test": children}, limits=limits)
    tool = WorkflowTool(engine, name="fan_out", subagent_provider="test", budget=900, about_agents="They read docs/.")
    facts = ["3 agents at once", "77 agent() calls", "55 items", "1.5 s for each agent", "900 output tokens"]
    for fact in [*facts, "big (the default), cheap", "They read docs/."]:
        assert fact in tool.description
    assert "the fan_out tool" in tool.usage_policy


def test_the_description_follows_the_dialect(children):
    harness, claude = (WorkflowTool(engine_for(children), dialect=name) for name in ("harness", "claude-code"))
    for word in ("export const meta", "effort", "agentType", "budget.remaining()", "full JSON Schema"):
        assert word in claude.description
        assert word not in harness.description
    assert (harness.input_schema["required"], claude.input_schema["required"]) == (["script", "meta"], ["script"])


@pytest.mark.parametrize("dialect", ["harness", "claude-code"])
@pytest.mark.parametrize("about", ["They read docs/.", "Они читают документы. " * 100], ids=["short", "long"])
def test_the_description_fits_in_2_kb_and_no_fact_is_lost(children, tmp_path, dialect, about):
    children.model_names = [f"vendor:model-{number}" for number in range(40)]
    engine = engine_for(children, store=tmp_path, limits=Limits(agent_timeout_ms=1500, run_timeout_ms=9000))
    tool = WorkflowTool(engine, name="n" * 57, dialect=dialect, about_agents=about, budget=900)
    assert len(tool.description.encode()) <= 2048
    for essential in ("agent(prompt", "pipeline(items", "Schemas ", "Example:"):
        assert essential in tool.description
    told = tool.description + tool.input_schema["properties"]["script"]["description"]
    for fact in (about, "vendor:model-39", "9 s in all", "900 output tokens", "first 50000 characters", "fatal error"):
        assert told.count(fact) == 1


def test_sh_is_taught_only_with_a_workspace(children, tmp_path):
    with_one = engine_for(children, workspace=DockerWorkspace(tmp_path, image="any"))
    assert "- sh(command" in WorkflowTool(with_one).description
    assert "sh(" not in WorkflowTool(engine_for(children)).description


def test_without_a_store_nothing_that_needs_one_is_offered(children):
    tool = WorkflowTool(engine_for(children))
    assert tool.companions == ()
    assert list(tool.input_schema["properties"]) == ["script", "meta", "args"]
    assert "workflow_result" not in tool.description


@pytest.mark.parametrize("dialect", ["harness", "claude-code"])
async def test_the_example_in_the_description_runs(dialect):
    async def reviewer(request):
        if request.label == "b.py":
            raise AgentFailed
        return AgentReply(structured={"bugs": ["off by one"]})

    async with engine_for(reviewer) as engine:
        tool = WorkflowTool(engine, dialect=dialect)
        arguments = {"script": tool.description.partition("Example:\n")[2], "args": {"files": ["a.py", "b.py"]}}
        result = await tool.call(arguments | ({"meta": META} if dialect == "harness" else {}))
    assert result.value == {"reviewed": [{"file": "a.py", "bugs": ["off by one"]}], "lost": ["b.py"]}


@pytest.mark.parametrize("blank", [{"script": ""}, {"args": {}}, {"args": "{}"}, {"args": []}, {"args": " "}])
async def test_a_blank_in_a_resume_keeps_what_is_stored(stored_engine, blank):
    tool = WorkflowTool(stored_engine, dialect="claude-code")
    first = await tool.call({"script": HEADER + "return await agent(args.file)", "args": {"file": "a"}})
    assert (await tool.call({"resumeFromRunId": first.data["runId"], **blank})).value == "echo:a"


@pytest.mark.parametrize("most", [2000, 50_000])
@pytest.mark.parametrize("item", ["x", '"\\\n', "名", "😀"])
async def test_every_page_fits_as_text_and_as_data_and_the_pages_add_up(stored_engine, most, item):
    tool = WorkflowTool(stored_engine, max_result_chars=most)
    losses = "await pipeline([...Array(15).keys()], (n) => { throw 'é'.repeat(200 + n) })"
    script = f"{losses}; return Array({most // 50}).fill(args.item.repeat(50))"
    pages = [await tool.call(call(script, args={"item": item}))]
    while offset := pages[-1].data.get("nextOffset"):
        pages.append(await tool.companions[0].call({"runId": pages[0].data["runId"], "offset": offset}))
    sizes = [size for page in pages for size in (len(page.text.encode("utf-16-le")) // 2, len(json.dumps(page.data)))]
    assert most - 20 < max(sizes) <= most
    assert json.loads("".join(page.data["resultText"] for page in pages)) == pages[0].value
    assert (pages[0].data["losses"], "and 15 lost" in pages[0].text) == (15, True)


@pytest.mark.parametrize("script", ["log('é'.repeat(900)); throw 'é'.repeat(5000)", f"return {'é' * 3000} ("])
async def test_an_error_fits_too(stored_engine, script):
    answer = await WorkflowTool(stored_engine, max_result_chars=1500).call(call(script))
    assert answer.is_error
    assert max(len(answer.text), len(json.dumps(answer.data))) <= 1500
