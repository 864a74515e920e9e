import asyncio
import subprocess
import sys

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import StatusCode

from flowcage import AgentFailed, AgentReply, Engine, ProcessSandbox, Usage
from flowcage.otel import instrument
from flowcage.testing import EventRecorder, ScriptedProvider

META = {"name": "audit", "description": "A test"}
LEAKY = """
    log('secret'); const reply = await agent('good secret'); await agent('bad secret'); throw new Error(reply)"""


@pytest.fixture
def exporter():
    return InMemorySpanExporter()


@pytest.fixture
def tracing(exporter):
    provider = TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    return provider


@pytest.fixture
async def engine(tracing, tmp_path):
    async def traced(request):
        with tracing.get_tracer("model").start_as_current_span("chat"):
            return "reply"

    replies = {
        "good": AgentReply(text="a secret reply", usage=Usage(input_tokens=3, output_tokens=5, cost=0.5)),
        "bad": AgentFailed("it said secret", kind="refusal", raw_text="secret"),
        "hang": lambda request: asyncio.Event().wait(),
        "traced": traced,
    }
    async with Engine({"model": ScriptedProvider(replies)}, sandbox=ProcessSandbox(warm=1), store=tmp_path) as engine:
        yield engine


async def test_a_run_and_its_children_are_spans(engine, tracing, exporter):
    instrument(engine, tracer_provider=tracing)
    await engine.run("phase('Scan'); await agent('good', {model: 'small'}); await agent('bad')", meta=META)
    good, bad, run = exporter.get_finished_spans()
    assert (run.name, run.parent, run.status.status_code) == ("invoke_workflow audit", None, StatusCode.UNSET)
    assert run.attributes["flowcage.run.id"] == engine.store.page(1000)[0].id
    assert (run.attributes["flowcage.run.agents_ran"], run.attributes["flowcage.run.output_tokens"]) == (2, 5)
    assert good.parent.span_id == bad.parent.span_id == run.context.span_id
    assert dict(good.attributes) == {
        "gen_ai.operation.name": "invoke_agent",
        "gen_ai.request.model": "small",
        "gen_ai.usage.input_tokens": 3,
        "gen_ai.usage.output_tokens": 5,
        "flowcage.agent.cost": 0.5,
        "flowcage.agent.seq": 1,
        "flowcage.agent.phase": "Scan",
        "flowcage.agent.reused": False,
        "flowcage.agent.outcome": "completed",
    }
    assert (bad.status.status_code, bad.attributes["error.type"]) == (StatusCode.ERROR, "refusal")


async def test_spans_nest_from_each_caller_down_to_its_providers_own(engine, tracing, exporter):
    instrument(engine, tracer_provider=tracing)

    async def request(name):
        with tracing.get_tracer("app").start_as_current_span(name):
            await engine.run("await parallel([1, 2].map(() => () => agent('traced')))", meta=META)

    await asyncio.gather(request("first"), request("second"))
    spans = {span.context.span_id: span for span in exporter.get_finished_spans()}

    def ancestry(span):
        return (ancestry(spans[span.parent.span_id]) if span.parent else []) + [span.name]

    chats = [span for span in spans.values() if span.name == "chat"]
    below = ["invoke_workflow audit", "invoke_agent", "chat"]
    assert sorted(map(ancestry, chats)) == [["first", *below]] * 2 + [["second", *below]] * 2
    assert len({span.parent.span_id for span in chats}) == 4


async def test_no_prompt_or_reply_is_exported_by_default(engine, tracing, exporter):
    instrument(engine, tracer_provider=tracing)
    await engine.run(LEAKY, meta=META)
    spans = exporter.get_finished_spans()
    assert [span.attributes.get("error.type") for span in spans] == [None, "refusal", "script_error"]
    assert "secret" not in "".join(span.to_json() for span in spans)


async def test_text_is_exported_on_request(engine, tracing, exporter):
    instrument(engine, tracer_provider=tracing, include_text=True)
    await engine.run(LEAKY, meta=META)
    good, bad, run = exporter.get_finished_spans()
    assert (good.attributes["flowcage.agent.label"], bad.status.description) == ("good secret", "it said secret")
    assert "a secret reply" in run.status.description


async def test_a_cancelled_run_and_its_resume(engine, tracing, exporter):
    instrument(engine, tracer_provider=tracing)
    heard = EventRecorder()
    engine.subscribe(heard)
    async with await engine.start("await agent('good'); await agent('hang')", meta=META) as run:
        await heard.wait_for("agent-start", seq=2)
    await (await engine.resume(run.id, script="await agent('good')")).result()
    _, hung, cancelled, reused, _ = exporter.get_finished_spans()
    assert hung.attributes["flowcage.agent.outcome"] == cancelled.attributes["flowcage.run.stop_reason"] == "cancelled"
    assert reused.attributes["flowcage.agent.reused"]
    assert "gen_ai.usage.output_tokens" not in reused.attributes


async def test_tracing_may_begin_and_stop_while_runs_are_live(engine, tracing, exporter, caplog):
    heard = EventRecorder()
    engine.subscribe(heard)
    async with await engine.start("await agent('hang')", meta=META):
        stop = instrument(engine, tracer_provider=tracing)
        async with await engine.start("await agent('hang')", meta=META):
            await heard.wait_for("agent-start", count=2)
            stop()
    assert [span.name for span in exporter.get_finished_spans()] == ["invoke_agent", "invoke_workflow audit"]
    assert caplog.records == []


def test_a_missing_extra_says_what_to_install():
    code = "import sys; sys.modules['opentelemetry'] = None; import flowcage.otel"
    assert (
        "pip install 'flowcage[otel]'"
        in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    )


async def test_a_scripts_tool_is_a_span_under_which_its_own_spans_nest(tracing, exporter):
    def query():
        tracing.get_tracer("database").start_span("select").end()

    async with Engine({"model": ScriptedProvider()}, sandbox=ProcessSandbox(warm=0), tools=[query]) as engine:
        instrument(engine, tracer_provider=tracing, include_text=True)
        await engine.run("return tools.query()", meta=META)
    select, tool, run = exporter.get_finished_spans()
    assert (tool.name, tool.attributes["gen_ai.tool.name"]) == ("execute_tool", "query")
    assert (select.parent.span_id, run.attributes["flowcage.run.tools_ran"]) == (tool.context.span_id, 1)
