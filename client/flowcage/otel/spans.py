"""Spans for runs and their children. A span lasts only while its run is here: a suspension may take days."""

from collections.abc import Callable, Mapping

from opentelemetry import context, trace

from flowcage.seam.events import (
    AgentEndEvent,
    AgentProgressEvent,
    AgentStartEvent,
    ContinuedEvent,
    EndEvent,
    Event,
    StartEvent,
    SuspendedEvent,
)
from flowcage.seam.spending import Usage
from flowcage.seam.text import one_line


class Spans:
    def __init__(self, tracer: trace.Tracer, include_text: bool, runs_here: Callable[[str], bool]) -> None:
        self._runs_here = runs_here
        self._began: dict[str, float] = {}
        self._tracer = tracer
        self._include_text = include_text
        self._runs: dict[str, trace.Span] = {}
        self._children: dict[tuple[str, int], trace.Span] = {}

    def see(self, event: Event) -> None:
        match event:
            case StartEvent() | ContinuedEvent() if event.run.id not in self._runs and self._runs_here(event.run.id):
                self._start_run(event)
            case SuspendedEvent() if event.run.id in self._runs:
                self._suspend(event)
            case AgentStartEvent() if event.run.id in self._runs:
                self._start_child(event)
            case AgentProgressEvent(usage=Usage() as usage) if (event.run.id, event.seq) in self._children:
                _set_usage(self._children[event.run.id, event.seq], usage)
            case AgentEndEvent() if event.run.id in self._runs:
                self._end_child(event)
            case EndEvent() if event.run.id in self._runs:
                self._end_run(event)

    def end_all(self) -> None:
        for span in [*self._children.values(), *self._runs.values()]:
            span.end()
        self._children.clear()
        self._runs.clear()
        self._began.clear()

    def _start_run(self, event: StartEvent | ContinuedEvent) -> None:
        name = one_line(event.run.meta.name)
        known = {
            "gen_ai.operation.name": "invoke_workflow",
            "gen_ai.workflow.name": name,
            "flowcage.run.id": event.run.id,
        }
        # This event comes in the task that called `start`, so the current span is the caller's.
        self._runs[event.run.id] = self._tracer.start_span(f"invoke_workflow {name}", attributes=known)
        self._began[event.run.id] = event.time
        if isinstance(event, ContinuedEvent):
            self._runs[event.run.id].set_attribute("flowcage.run.continued", True)

    def _suspend(self, event: SuspendedEvent) -> None:
        for key in [key for key in self._children if key[0] == event.run.id]:
            (child := self._children.pop(key)).set_attribute("flowcage.agent.outcome", "suspended")
            child.end()
        del self._began[event.run.id]
        (span := self._runs.pop(event.run.id)).set_attribute("flowcage.run.suspended", event.reason)
        span.end()

    def _start_child(self, event: AgentStartEvent | AgentEndEvent, began: int | None = None) -> None:
        parent = trace.set_span_in_context(self._runs[event.run.id])
        span = self._tracer.start_span(
            "invoke_agent", parent, attributes={"gen_ai.operation.name": "invoke_agent"}, start_time=began
        )
        self._children[event.run.id, event.seq] = span
        known = {
            "gen_ai.request.model": event.model,
            "flowcage.agent.seq": event.seq,
            "flowcage.agent.phase": event.phase,
            "flowcage.agent.reused": event.reused,
            "flowcage.agent.label": event.label if self._include_text else None,
        }
        _set(span, known)
        if not event.reused and began is None:
            # This event comes in the child's own task, which ends with it. The provider's spans now nest under ours.
            context.attach(trace.set_span_in_context(span))

    def _end_child(self, event: AgentEndEvent) -> None:
        if (event.run.id, event.seq) not in self._children:
            # It started before the run was continued.
            self._start_child(event, int(self._began[event.run.id] * 1e9))
        span = self._children.pop((event.run.id, event.seq))
        span.set_attribute("flowcage.agent.outcome", event.outcome)
        if event.requested_model is not None:
            _set(span, {"gen_ai.request.model": event.requested_model, "gen_ai.response.model": event.model})
        if event.usage:
            _set_usage(span, event.usage)
        if event.failure is not None:
            self._mark_failed(span, event.failure.kind, event.failure.reason)
        span.end()

    def _end_run(self, event: EndEvent) -> None:
        span = self._runs.pop(event.run.id)
        del self._began[event.run.id]
        # The totals are not under `gen_ai.usage`, or a sum over a trace would count them twice.
        counts = event.model_dump(include={"stop_reason", "agents_started", "agents_ran", "agents_reused"})
        counts["losses"] = event.losses
        _set(span, {f"flowcage.run.{name}": value for name, value in (counts | event.usage.model_dump()).items()})
        _set(
            span, {"flowcage.run.total_cost": event.total_usage.cost, "flowcage.run.lost_cost": event.lost_cost or None}
        )
        if event.stop_reason == "error":
            self._mark_failed(span, event.error_code or "script_error", event.error)
        span.end()

    def _mark_failed(self, span: trace.Span, kind: str, message: str | None) -> None:
        span.set_attribute("error.type", str(kind))
        span.set_status(trace.StatusCode.ERROR, message if self._include_text else None)


def _set_usage(span: trace.Span, usage: Usage) -> None:
    """A cost that is not known is left out."""
    known = {
        "gen_ai.usage.input_tokens": usage.input_tokens,
        "gen_ai.usage.output_tokens": usage.output_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cache_read_tokens or None,
        "gen_ai.usage.cache_creation.input_tokens": usage.cache_write_tokens or None,
        "flowcage.agent.cost": usage.cost,
    }
    _set(span, known)


def _set(span: trace.Span, attributes: Mapping[str, str | float | None]) -> None:
    span.set_attributes({name: value for name, value in attributes.items() if value is not None})
