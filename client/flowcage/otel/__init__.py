"""OpenTelemetry spans and metrics for an engine. Needs the `otel` extra."""

from collections.abc import Callable

from flowcage.engine.engine import Engine
from flowcage.runs.client import Runs
from flowcage.seam.errors import invalid, needs_extra

with needs_extra("otel", "tracing"):
    from opentelemetry.metrics import MeterProvider, get_meter_provider
    from opentelemetry.trace import TracerProvider, get_tracer

    from flowcage.otel.metrics import Metrics
    from flowcage.otel.spans import Spans

__all__ = ["instrument"]


def instrument(
    engine: Engine,
    *,
    tracer_provider: TracerProvider | None = None,
    meter_provider: MeterProvider | None = None,
    include_text: bool = False,
) -> Callable[[], None]:
    """Trace each run that `engine` starts from now on, and measure the engine, until the returned function is called.

    `include_text` adds labels and error messages to the spans, which may quote prompts and replies.
    """
    tracer = get_tracer("flowcage", tracer_provider=tracer_provider)
    if isinstance(engine, Engine):
        measures = engine._measures
        spans = Spans(tracer, include_text, lambda run_id: measures.runs_here(run_id))
        runs = None if engine.store is None else Runs(engine.store)
        stop_metrics = Metrics.of(meter_provider or get_meter_provider()).add(measures, runs)
        stops = [engine.subscribe(spans.on_event), spans.end_all, stop_metrics]
    elif meter_provider is not None:
        raise invalid(f"only an Engine has metrics; leave out meter_provider for a {type(engine).__name__}")
    else:
        spans = Spans(tracer, include_text, lambda run_id: True)
        stops = [engine.subscribe(spans.on_event), spans.end_all]

    def stop() -> None:
        while stops:
            stops.pop(0)()

    return stop
