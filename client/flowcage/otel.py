"""OpenTelemetry spans for runs and their children. Needs the `otel` extra."""

from collections.abc import Callable, Mapping

from flowcage.seam.engine import WorkflowEngine
from flowcage.seam.errors import needs_extra
from flowcage.seam.events import AgentEndEvent, AgentStartEvent, EndEvent, Event, StartEvent
from flowcage.seam.text import one_line

with needs_extra("otel", "tracing"):
    from opentelemetry import context, trace

__all__ = ["instrument"]


def instrument(
    engine: WorkflowEngine, *, tracer_provider: trace.TracerProvider | None = None, include_text: bool = False
) -> Callable[[], None]:
    """Trace each run that `engine` starts from now on, until the returned function is called.

    `include_text` adds labels and error messages, which may quote prompts and replies.
    """
    spans = _Spans(trace.get_tracer("flowcage", tracer_provider=tracer_provider), include_text)
    unsubscribe = engine.subscribe(spans.see)

    def stop() -> None:
        unsubscribe()
        spans.end_all()

    return stop


class _Spans:
    def __init__(self, tracer: trace.Tracer, include_text: bool) -> None:
        self._tracer = tracer
        self._include_text = include_text
        self._runs: dict[str, trace.Span] = {}
        self._children: dict[tuple[str, int], trace.Span] = {}

    def see(self, event: Event) -> None:
        match event:
            case StartEvent():
                self._start_run(event)
            case AgentStartEvent() if event.run.id in self._runs:
                self._start_child(event)
            case AgentEndEvent() if event.run.id in self._runs:
                self._end_child(event)
            case EndEvent() if event.run.id in self._runs:
                self._end_run(event)

    def end_all(self) -> None:
        for span in [*self._children.values(), *self._runs.values()]:
            span.end()
        self._children.clear()
        self._runs.clear()

    def _start_run(self, event: StartEvent) -> None:
        name = one_line(event.run.meta.name)
        known = {
            "gen_ai.operation.name": "invoke_workflow",
            "gen_ai.workflow.name": name,
            "flowcage.run.id": event.run.id,
        }
        # This event comes in the task that called `start`, so the current span is the caller's.
        self._runs[event.run.id] = self._tracer.start_span(f"invoke_workflow {name}", attributes=known)

    def _start_child(self, event: AgentStartEvent) -> None:
        parent = trace.set_span_in_context(self._runs[event.run.id])
        span = self._tracer.start_span("invoke_agent", parent, attributes={"gen_ai.operation.name": "invoke_agent"})
        self._children[event.run.id, event.seq] = span
        known = {
            "gen_ai.request.model": event.model,
            "flowcage.agent.seq": event.seq,
            "flowcage.agent.phase": event.phase,
            "flowcage.agent.reused": event.reused,
            "flowcage.agent.label": event.label if self._include_text else None,
        }
        _set(span, known)
        if not event.reused:
            # This event comes in the child's own task, which ends with it. The provider's spans now nest under ours.
            context.attach(trace.set_span_in_context(span))

    def _end_child(self, event: AgentEndEvent) -> None:
        span = self._children.pop((event.run.id, event.seq))
        span.set_attribute("flowcage.agent.outcome", event.outcome)
        if usage := event.usage:
            span.set_attribute("gen_ai.usage.input_tokens", usage.input_tokens)
            span.set_attribute("gen_ai.usage.output_tokens", usage.output_tokens)
        if event.failure is not None:
            self._mark_failed(span, event.failure.kind, event.failure.reason)
        span.end()

    def _end_run(self, event: EndEvent) -> None:
        span = self._runs.pop(event.run.id)
        # The totals are not under `gen_ai.usage`, or a sum over a trace would count them twice.
        counts = event.model_dump(include={"stop_reason", "agents_started", "agents_ran", "agents_reused"})
        _set(span, {f"flowcage.run.{name}": value for name, value in (counts | event.usage.model_dump()).items()})
        if event.stop_reason == "error":
            self._mark_failed(span, event.error_code or "script_error", event.error)
        span.end()

    def _mark_failed(self, span: trace.Span, kind: str, message: str | None) -> None:
        span.set_attribute("error.type", str(kind))
        span.set_status(trace.StatusCode.ERROR, message if self._include_text else None)


def _set(span: trace.Span, attributes: Mapping[str, str | int | None]) -> None:
    span.set_attributes({name: value for name, value in attributes.items() if value is not None})
