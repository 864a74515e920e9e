"""Metrics, and the spans of a run that is suspended or moves."""

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from flowcage import AgentReply, Engine, Limits, ModelProvider, Usage
from flowcage.otel import instrument, metrics
from flowcage.testing.model_server import Error, ModelServer, in_turn
from tests.support.engines import META, echo, never, until
from tests.support.memory_runner import MemorySandbox, script

ONE = script(lambda js: js.all([js.agent("a")]))


class Telemetry:
    def __init__(self):
        self.reader, self.exporter = InMemoryMetricReader(), InMemorySpanExporter()
        self.providers = {"meter_provider": MeterProvider([self.reader]), "tracer_provider": TracerProvider()}
        self.providers["tracer_provider"].add_span_processor(SimpleSpanProcessor(self.exporter))

    def engine(self, provider, store=None, **limits):
        limits = Limits(suspend_after_ms=10, **limits)
        engine = Engine({"m": provider}, sandbox=MemorySandbox(), store=store, limits=limits)
        self.stop = instrument(engine, **self.providers)
        return engine

    def points(self, name):
        """Each value of a metric, by its attributes' values in the order of their names."""
        [scope] = self.reader.get_metrics_data().resource_metrics[0].scope_metrics
        points = [point for metric in scope.metrics if metric.name == name for point in metric.data.data_points]
        return {" ".join(value for _, value in sorted(point.attributes.items())): point.value for point in points}

    def spans(self, *names):
        finished = self.exporter.get_finished_spans()
        return [tuple(span.attributes.get(f"flowcage.{name}") for name in names) for span in finished]


async def test_requests_retries_and_spend_are_counted_by_scope(tmp_path):
    seen = Telemetry()
    with ModelServer(in_turn(Error(429, retry_after=0.01), "fine")) as server:
        model = ModelProvider("m", base_url=server.url, prices={"m": {"input": 1, "output": 4}})
        async with seen.engine(model, tmp_path) as engine, engine.work():
            runs = engine.runs("acme")
            run = await runs.submit(ONE, meta=META)
            await runs.wait(run.id)
            await (await engine.resume(run.id)).result()
    assert seen.points("flowcage.requests") == {"m refused acme": 1, "m answered acme": 1}
    assert seen.points("flowcage.retries") == {"m acme": 1}
    assert seen.points("flowcage.tokens") == {"m acme input": 10, "m acme output": 5}
    assert seen.points("flowcage.cost") == {"m acme": pytest.approx(30e-6)}


async def test_a_script_cannot_make_series_without_end(monkeypatch):
    async def paid(request):
        request.report.usage(Usage(output_tokens=1))
        return AgentReply(usage=Usage(output_tokens=3))

    monkeypatch.setattr(metrics, "_MOST_MODELS", 1)
    seen = Telemetry()
    async with seen.engine(paid) as engine:
        await engine.run(script(lambda js: js.all([js.agent(name, model=name) for name in "abc"])), meta=META)
        seen.stop()
        await engine.run(ONE, meta=META)
    assert seen.points("flowcage.tokens") == {"a output": 3, "other output": 6}


async def test_the_queue_and_the_pools_of_several_engines_are_measured(tmp_path):
    seen = Telemetry()
    async with seen.engine(echo, tmp_path), seen.engine(never, tmp_path, max_concurrent_runs=1) as engine:
        for _ in range(3):
            await engine.runs("acme").submit(ONE, meta=META)
        async with engine.work(drain_seconds=0):
            await until(lambda: seen.points("flowcage.queue.runs") == {"acme running": 1, "acme queued": 2})
            assert seen.points("flowcage.queue.wait")["acme"] > 0
            assert (seen.points("flowcage.pool.sandboxes")["used"], seen.points("flowcage.pool.waiting")) == (
                1,
                {"": 0},
            )


async def test_spans_end_at_a_suspension_and_belong_to_the_engine_that_goes_on(tmp_path, caplog):
    async def careful(request):
        return AgentReply(text=str((await request.approve("tool", {}, "1")).granted))

    first, second = Telemetry(), Telemetry()
    async with first.engine(careful, tmp_path) as engine:
        run, runs = await engine.start(ONE, meta=META), engine.runs()
        await until(lambda: len(first.spans()) == 2)
        # Held back until the other engine has finished the run, which this one then only hears of.
        engine._worker._waking[run.id] = None
        async with second.engine(careful, tmp_path) as worker, worker.work():
            await runs.answer(run.id, (await runs.get(run.id)).questions[0].id, True)
            await runs.wait(run.id)
        del engine._worker._waking[run.id]
        assert (await run.result()).value == ["True"]
    names = ("agent.outcome", "run.suspended", "run.continued", "run.stop_reason")
    assert first.spans(*names) == [("suspended", None, None, None), (None, "question", None, None)]
    assert second.spans(*names) == [("completed", None, None, None), (None, None, True, "completed")]
    assert caplog.records == []
